"""Watch a sweep as it trains: run this, then `tensorboard --logdir out/tensorboard`. It needs tensorboard."""

import argparse
import functools
import json
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

import fnunsup as fu
from fnunsup.models import vae

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few steps")
parser.add_argument("--out", type=Path, default=Path("out/tensorboard"), help="folder for the logs and metrics.json")
args = parser.parse_args()


def name(config):
    return "/".join(f"{key}={value}" for key, value in config.items())


@functools.cache
def writer(run_name):
    return SummaryWriter(args.out / run_name)


def log(config, step, metrics):
    for metric, value in metrics.items():
        writer(name(config)).add_scalar(metric, value, step)
    writer(name(config)).flush()


def experiment(beta):
    return vae.algorithm(vae.mlp(64, hidden=[128], latent=8), fu.optim.adam(3e-3), beta=beta)


x = fu.data.digits().x
length = {"steps": 20, "every": 10} if args.quick else {"steps": 2000}
runs = fu.sweep(
    experiment, x[:1500], held_out=x[1500:], seeds=2, grid={"beta": [1, 4]}, batch_size=64, callback=log, **length
)
(args.out / "metrics.json").write_text(json.dumps({name(run.config): run.final("val/elbo") for run in runs}, indent=2))
