"""Cluster Fashion-MNIST with a denoising autoencoder and deep embedded clustering, against k-means, over seeds.

The networks see evened 14 × 14 images, and their noise swaps an image for a similar one: not the DEC paper's recipe.
Every method is fitted on the training images without their labels, and scored on the test images.
"""

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import make_parser, training_on, write_metrics

import fnunsup as fu
from fnunsup.models import autoencoder, dec, kmeans
from fnunsup.plot import COLORS

args = make_parser(__doc__, quick="a few images and steps", fashion_mnist=True).parse_args()
_, sweep = training_on(args.device)
K = 10
seeds, steps, rows = (2, 20, 1000) if args.quick else (3, 1000, None)
train, test = (fu.tree.take(part, slice(rows)) for part in fu.data.fashion_mnist(args.data))


def evened(images):
    """Half the size, with dark pixels lifted and one overall brightness, so that shape counts for more than shade."""
    small = torch.nn.functional.avg_pool2d(images.sqrt(), 2)
    return small / small.square().mean((1, 2, 3), keepdim=True).sqrt()


def look_alike(key, batch):
    """For each image, the nearest of 1,000 drawn at random. All have one length, so that is the largest product."""
    drawn = pool[fu.random.randint(key, 1000, 0, len(x))]
    return drawn[(batch.flatten(1) @ drawn.flatten(1).T).max(1).indices]


x, x_test = evened(train.x), evened(test.x)
pool = x.to(args.device)
model = autoencoder.mlp((1, 14, 14), [128, 128], 10)
options = {"seeds": seeds, "batch_size": 256}
optimizer = fu.optim.adam(fu.optim.warmup_cosine(5e-3, steps // 20, steps))
denoise = autoencoder.algorithm(model, optimizer, corrupt=look_alike)
pretrained = sweep(lambda: denoise, x, steps=steps, **options)

keys = [fu.random.key(seed) for seed in range(seeds)]
starts = [dec.init(model, key, run.params, x, K, search=False) for run, key in zip(pretrained, keys, strict=True)]
refine = dec.algorithm(model, fu.optim.adam(fu.optim.cosine(2e-3, steps // 2)), interval=50, augment=look_alike)
runs = sweep(lambda: refine, x, params=lambda config: starts[config["seed"]], steps=steps // 2, **options)


def by_kmeans(x, x_test):
    fits = [kmeans.fit(key, x.flatten(1), K, restarts=4, tol=1e-5, search=False) for key in keys]
    return [kmeans.assign(params, x_test.flatten(1)) for params in fits]


methods = {  # by the prefix of their metrics
    "kmeans_": ("k-means,\nraw pixels", by_kmeans(train.x, test.x)),
    "evened_kmeans_": ("k-means,\nevened pixels", by_kmeans(x, x_test)),
    "autoencoder_": ("autoencoder,\nthen k-means", [dec.assign(model, params, x_test) for params in starts]),
    "": ("DEC", [dec.assign(model, run.params, x_test) for run in runs]),
}
measures = {"accuracy": fu.metrics.matched_accuracy, "nmi": fu.metrics.normalized_mutual_info}
scores = pd.DataFrame(
    {
        prefix + name: [measure(clusters, test.y) for clusters in by_seed]
        for prefix, (_, by_seed) in methods.items()
        for name, measure in measures.items()
    }
)
print(scores.T.add_prefix("seed ").assign(mean=scores.mean()).round(3))
write_metrics(args.out, scores.mean().to_dict())

figure, axes = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
for ax, name, label in zip(axes, measures, ["accuracy", "NMI"], strict=True):
    own, names = scores[[prefix + name for prefix in methods]], [title for title, _ in methods.values()]
    dots = ax.plot(names, own.T.to_numpy(), "o", color=COLORS[0], alpha=0.6)
    means = ax.plot(names, own.mean().to_numpy(), "_", color=COLORS[3], markersize=30, markeredgewidth=2)
    ax.set(ylabel=f"{label} on the test images", xmargin=0.15)
figure.legend([dots[0], means[0]], ["one seed", "mean"], loc="outside right upper", markerscale=0.7)
figure.savefig(args.out / "scores.png", dpi=110)

likeliest = dec.probabilities(model, runs[0].params, x_test).topk(12, dim=0).indices.T
ax = fu.plot.images(test.x[likeliest.flatten()], columns=12)
ax.set_title("DEC, seed 0: a row of the likeliest test images for each cluster")
ax.figure.savefig(args.out / "clusters.png", dpi=130)
