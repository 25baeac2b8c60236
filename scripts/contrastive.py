"""Pretrain a small CNN on Fashion-MNIST without labels, and probe its features beside pixels and the untrained CNN."""

import functools

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import end_search, make_parser, training_on, with_intervals, write_metrics
from _pretraining import METHODS, encode, model_of, pretraining, views

import fnunsup as fu

parser = make_parser(__doc__, quick="a few steps and images", fashion_mnist=True, search=True)
parser.add_argument("--method", default="simclr", choices=METHODS)
parser.add_argument("--steps", type=int, default=2000, help="training steps, of 128 images each")
parser.add_argument(
    "--channels", type=int, default=256, help="of the last convolution; the features are 9 times as many"
)
parser.add_argument("--seed", type=int, default=0, help="the first of three seeds")
args = parser.parse_args()
_, sweep = training_on(args.device)

train, test = fu.data.fashion_mnist(args.data)
steps, counts = 500 if args.search else args.steps, [60, 600, 6000, 60000]
seeds, key = range(args.seed, args.seed + 3), fu.random.key(0)
if args.quick:
    train, test = fu.tree.take((train, test), slice(600))
    steps, counts, seeds = 10, [600], seeds[:2]
experiment = functools.partial(pretraining, args.method, steps, channels=args.channels)
features_of = functools.partial(encode, channels=args.channels)

if args.search:
    cut = 5 * len(train.x) // 6
    train, validation = fu.tree.take(train, slice(cut)), fu.tree.take(train, slice(cut, None))

    def accuracy(run):
        return fu.evaluate.linear_probe(
            key, *((features_of(run.params, x), y) for x, y in (train, validation))
        ).accuracy

    settings = fu.search.sample(key, 4, lr=fu.search.log_uniform(5e-3, 4e-2), crop=fu.search.uniform(0.2, 0.7))
    end_search(args.out, sweep(experiment, train.x, seeds=[100], grid=settings, steps=steps, batch_size=128), accuracy)

method, model = getattr(fu.models, args.method), model_of(args.method, args.channels)
starts = {seed: method.init(model, fu.random.key(seed)) for seed in seeds}
options = {"data": train.x, "seeds": seeds, "params": lambda config: starts[config["seed"]], "batch_size": 128}
runs = sweep(experiment, steps=steps, **options)
# At a rate of 0 the weights stay as they began, while batch norm gets the statistics of the images.
still = method.algorithm(model, fu.optim.sgd(0), fu.data.augment.compose())
calibrated = sweep(lambda: still, steps=min(steps, 60), progress=False, **options)


def accuracies(seed, features, **options):
    """One for each count of labels. Each seed has its own draw of the labels, which all features share."""
    probe = functools.partial(fu.evaluate.linear_probe, **options)
    pairs = [(features(x), y) for x, y in (train, test)]
    return fu.evaluate.label_curve(fu.random.key(seed), *pairs, counts, repeats=1, probe=probe).accuracy.tolist()


def of_encoders(each):
    return [accuracies(seed, functools.partial(features_of, params)) for seed, params in zip(seeds, each, strict=True)]


by_seed = {
    "probe": of_encoders(run.params for run in runs),
    "untrained": of_encoders(run.params for run in calibrated),
    "uncalibrated": of_encoders(starts.values()),
    # Pixels share a unit, and the corners barely vary.
    "pixel": [accuracies(seed, lambda x: x, standardize=False) for seed in seeds],
}
scores = {}
for name, own in by_seed.items():
    scores |= {f"{name}_accuracy_{count}": [seed[i] for seed in own] for i, count in enumerate(counts)}
    scores[f"{name}_accuracy"] = [seed[-1] for seed in own]  # with all the labels
write_metrics(args.out, with_intervals(scores))

names = [f"CNN after {args.method}", "untrained CNN", "untrained CNN, batch norm not calibrated", "pixels"]
estimates = [fu.stats.mean(torch.tensor(own)) for own in by_seed.values()]
curves = [pd.DataFrame({"labels": counts, "accuracy": mean, "low": low, "high": high}) for mean, low, high in estimates]
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
fu.plot.label_curves(dict(zip(names, curves, strict=True)), ax=left)
left.set(title="Linear probes, with 95% intervals over seeds", ylabel="test accuracy")
fu.plot.curves(runs, "loss", ax=right).set(title="Pretraining", ylabel="training loss")
figure.savefig(args.out / "accuracy.png", dpi=110)

images = train.x[:10]
ax = fu.plot.images(torch.cat([images, *(views()(own, images) for own in fu.random.split(key, 3))]))
ax.set_title("Training images (top row), and three views of each")
ax.figure.savefig(args.out / "views.png", dpi=110, bbox_inches="tight")
