"""Pretrain a small CNN on Fashion-MNIST without labels, and probe its features beside pixels and the untrained CNN."""

import functools

import matplotlib.pyplot as plt
import torch
from _experiment import make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup import nn
from fnunsup.data import augment

parser = make_parser(__doc__, quick="a few steps and images", fashion_mnist=True)
parser.add_argument("--method", default="simclr", choices=["simclr", "moco", "byol", "vicreg", "barlow_twins"])
parser.add_argument("--steps", type=int, default=2000, help="training steps, of 128 images each")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
fit_once, _ = training_on(args.device)

train, test = fu.data.fashion_mnist(args.data)
steps, counts, repeats = args.steps, [60, 600, 6000, 60000], 3
if args.quick:
    train, test = fu.tree.take((train, test), slice(600))
    steps, counts, repeats = 10, [600], 1
init_key, train_key, probe_key, view_key = fu.random.split(fu.random.key(args.seed), 4)


def block(inputs, outputs, kernel, padding):
    convolution = nn.conv2d(inputs, outputs, kernel, stride=2, padding=padding, bias=False)
    return nn.sequential(convolution, nn.batch_norm(outputs), nn.relu)


# 64 channels at 3 × 3 places: fewer features than there are pixels, with some of the layout kept.
encoder = nn.sequential(block(1, 16, 5, 2), block(16, 48, 3, 1), block(48, 64, 3, 0), nn.flatten)
view = augment.compose(augment.crop_resize(0.4), augment.flip(), augment.color_jitter())
method = getattr(fu.models, args.method)
model = method.with_head(encoder, 576, width=64)
start = method.init(model, init_key)

fit = functools.partial(fit_once, train_key, data=train.x, params=start, batch_size=128)
optimizer = fu.optim.adam(fu.optim.warmup_cosine(4e-3, steps // 25, steps))
run = fit(method.algorithm(model, optimizer, view), steps=steps)
# At a rate of 0 the weights stay as they began, while batch norm gets the statistics of the images.
calibrated = fit(method.algorithm(model, fu.optim.sgd(0), augment.compose()), steps=min(steps, 60), progress=False)


def label_curve(features, **options):
    probe = functools.partial(fu.evaluate.linear_probe, **options)
    pairs = [(features(x), y) for x, y in (train, test)]
    return fu.evaluate.label_curve(probe_key, *pairs, counts, repeats=repeats, probe=probe)


curves = {
    "probe": label_curve(lambda x: method.encode(model, run.params, x)),
    "untrained": label_curve(lambda x: method.encode(model, calibrated.params, x)),
    "uncalibrated": label_curve(lambda x: method.encode(model, start, x)),
    "pixel": label_curve(lambda x: x, standardize=False),  # pixels share a unit, and the corners barely vary
}
metrics = {}
for name, curve in curves.items():
    metrics[f"{name}_accuracy"] = curve.accuracy.iloc[-1]  # with all the labels
    metrics |= {f"{name}_accuracy_{row.labels}": row.accuracy for row in curve.itertuples()}
print_metrics(metrics)
write_metrics(args.out, metrics)

names = [f"CNN after {args.method}", "untrained CNN", "untrained CNN, batch norm not calibrated", "pixels"]
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
fu.plot.label_curves(dict(zip(names, curves.values(), strict=True)), ax=left)
left.set(title="Linear probes, with 95% intervals over draws of labels", ylabel="test accuracy")
right.plot(run.history["loss"], color=left.lines[0].get_color(), linewidth=0.6)
right.set(title="Pretraining", xlabel="step", ylabel="training loss")
figure.savefig(args.out / "accuracy.png", dpi=110)

images = train.x[:10]
ax = fu.plot.images(torch.cat([images, *(view(key, images) for key in fu.random.split(view_key, 3))]))
ax.set_title("Training images (top row), and three views of each")
ax.figure.savefig(args.out / "views.png", dpi=110, bbox_inches="tight")
