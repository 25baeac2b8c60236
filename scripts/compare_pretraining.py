"""SimCLR, MoCo, BYOL, VICReg and Barlow Twins on Fashion-MNIST, with one encoder, one set of views and equal steps.

Seed s of each method has the same first encoder and the same batches, so the differences from SimCLR are paired.
"""

import functools

from _experiment import make_parser, training_on, with_intervals, write_metrics
from _pretraining import METHODS, encode, model_of, pretraining

import fnunsup as fu

parser = make_parser(__doc__, quick="a few steps and images", fashion_mnist=True)
parser.add_argument("--steps", type=int, default=500, help="training steps, of 128 images each")
args = parser.parse_args()
_, sweep = training_on(args.device)

train, test = fu.data.fashion_mnist(args.data)
steps, seeds, labels = (5, 2, 300) if args.quick else (args.steps, 3, 6000)
if args.quick:
    train, test = fu.tree.take((train, test), slice(labels))


def accuracy(run):
    pairs = ((encode(run.params, x), y) for x, y in (fu.tree.take(train, slice(labels)), test))
    return fu.evaluate.linear_probe(fu.random.key(0), *pairs).accuracy


def start(config):
    return getattr(fu.models, config["method"]).init(model_of(config["method"]), fu.random.key(config["seed"]))


experiment = functools.partial(pretraining, steps=steps)
runs = sweep(experiment, train.x, static={"method": METHODS}, params=start, seeds=seeds, steps=steps, batch_size=128)
scores = {method: [accuracy(run) for run in runs.select(method=method)] for method in METHODS}
metrics = with_intervals({f"{method}_accuracy": own for method, own in scores.items()})
for method in METHODS[1:]:
    gap = fu.stats.paired(scores[method], scores["simclr"], "max", comparisons=len(METHODS) - 1)
    print(f"{method} - simclr  {gap.difference:+.4f}  ({gap.low:+.4f} to {gap.high:+.4f})")
    metrics |= {f"{method}_gap": gap.difference, f"{method}_gap_low": gap.low, f"{method}_gap_high": gap.high}
write_metrics(args.out, metrics)
