"""Invent an objective, test it and ablate it: a Cauchy loss for an autoencoder whose training digits have spikes."""

import argparse
import json
from pathlib import Path

import fnunsup as fu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seeds and steps")
parser.add_argument("--out", type=Path, default=Path("out/own_objective"), help="folder for metrics.json")
args = parser.parse_args()


def cauchy(guess, x, scale):  # the squared error, as the scale grows
    return scale**2 * ((guess - x) / scale).square().log1p().sum(1)


def experiment(scale):
    return fu.descend(
        lambda params, key, x: (cauchy(net.apply(params, x), x, scale), {}),
        lambda key, x: net.init(key),
        fu.optim.adam(3e-3),
        evaluate=lambda params, key, x: {"error": (net.apply(params, x) - x).square().sum(1)},
    )


x, net = fu.data.digits().x, fu.nn.mlp([64, 24, 64])
fu.testing.check_objective(cauchy, x[:5], x[5:10], 0.5, invariant={"swapping": lambda a, b, scale: (b, a, scale)})
spiky = x[:1500] + 3 * fu.random.bernoulli(fu.random.key(0), 0.1, (1500, 64))
size = {"seeds": 3, "steps": 150} if args.quick else {"seeds": 8, "steps": 1000}
runs = fu.sweep(experiment, spiky, held_out=x[1500:], grid={"scale": [0.3, 1, 100]}, batch_size=64, **size)
table, gains = runs.summary("val/error"), runs.compare("val/error", "min", baseline={"scale": 100})
print(table.round(3).to_string(index=False), gains.round(3).to_string(index=False), sep="\n")
args.out.mkdir(parents=True, exist_ok=True)
(args.out / "metrics.json").write_text(json.dumps({f"scale={row.scale:g}": row.mean for row in table.itertuples()}))
