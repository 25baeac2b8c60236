"""Cluster Fashion-MNIST by k-means on SimCLR features that are smoothed over their neighbours, beside DEC, over seeds.

Every method is fitted on the training images without their labels, and scored on the test images.
"""

import functools

import matplotlib.pyplot as plt
import pandas as pd
import torch
from _experiment import make_parser, training_on, with_intervals, write_metrics
from _pretraining import encode, pretraining
from torch.nn.functional import embedding_bag, normalize

import fnunsup as fu
from fnunsup.models import autoencoder, dec, kmeans, pca
from fnunsup.plot import COLORS

args = make_parser(__doc__, quick="a few images and steps", fashion_mnist=True).parse_args()
_, sweep = training_on(args.device)
K, WIDTH, NEIGHBORS, ROUNDS = 10, 64, 10, 24
seeds, steps, rows = (2, 20, 1000) if args.quick else (3, 2000, None)
train, test = (fu.tree.take(part, slice(rows)) for part in fu.data.fashion_mnist(args.data))
keys = [fu.random.key(seed) for seed in range(seeds)]


def features(params):
    """Of the training and the test images: principal components, half whitened, with a mean square of 1 in each row."""
    both = [normalize(encode(params, x)) for x in (train.x, test.x)]
    axes = pca.fit(both[0], WIDTH)
    return [WIDTH**0.5 * normalize(pca.transform(axes, x) / axes.variances**0.25).float() for x in both]


def smoothed(x, x_test):
    """Each row becomes the mean of its nearest training rows, again and again, which draws each cluster together."""
    near, near_test = (fu.metrics.nearest_neighbors(x, NEIGHBORS, queries=own)[0] for own in (None, x_test))
    for _ in range(1 if args.quick else ROUNDS):
        x = normalize(embedding_bag(near, x))
    return x, normalize(embedding_bag(near_test, x))


def by_kmeans(pairs):
    """The clusters of the test rows, from each seed's pair of training and test rows."""
    return [kmeans.assign(kmeans.fit(key, x, K), x_test) for key, (x, x_test) in zip(keys, pairs, strict=True)]


encoders = sweep(functools.partial(pretraining, "simclr", steps), train.x, seeds=seeds, steps=steps, batch_size=128)
pairs = [features(run.params) for run in encoders]

model, noise = autoencoder.mlp(WIDTH, [128], 10), fu.data.augment.jitter(1.0)
options = {"data": lambda config: pairs[config["seed"]][0], "seeds": seeds, "steps": steps, "batch_size": 256}
denoise = autoencoder.algorithm(model, fu.optim.adam(fu.optim.cosine(5e-3, steps)), corrupt=noise)
pretrained = sweep(lambda: denoise, **options)
starts = [dec.init(model, keys[seed], run.params, pairs[seed][0], K) for seed, run in enumerate(pretrained)]
refine = dec.algorithm(model, fu.optim.adam(fu.optim.cosine(2e-3, steps)), interval=100, augment=noise)
refined = [run.params for run in sweep(lambda: refine, params=lambda config: starts[config["seed"]], **options)]


def by_dec(each):
    return [dec.assign(model, params, x_test) for params, (_, x_test) in zip(each, pairs, strict=True)]


def evened(images):
    """Half the size, with dark pixels lifted and one overall brightness, so that shape counts for more than shade."""
    return normalize(torch.nn.functional.avg_pool2d(images.sqrt(), 2).flatten(1))


methods = {  # by the prefix of their metrics
    "kmeans_": ("k-means,\nraw pixels", by_kmeans(seeds * [(train.x.flatten(1), test.x.flatten(1))])),
    "evened_kmeans_": ("k-means,\nevened pixels", by_kmeans(seeds * [(evened(train.x), evened(test.x))])),
    "features_kmeans_": ("k-means,\nfeatures", by_kmeans(pairs)),
    "autoencoder_": ("DEC's start,\nfeatures", by_dec(starts)),
    "dec_": ("DEC,\nfeatures", by_dec(refined)),
    "": ("k-means,\nsmoothed\nfeatures", by_kmeans([smoothed(*pair) for pair in pairs])),
}
measures = {"accuracy": fu.metrics.matched_accuracy, "nmi": fu.metrics.normalized_mutual_info}
scores = pd.DataFrame(
    {
        prefix + name: [measure(clusters, test.y) for clusters in by_seed]
        for prefix, (_, by_seed) in methods.items()
        for name, measure in measures.items()
    }
)
write_metrics(args.out, with_intervals(scores.to_dict("list")))

figure, axes = plt.subplots(1, 2, figsize=(15, 3.8), layout="constrained")
for ax, name, label in zip(axes, measures, ["accuracy", "NMI"], strict=True):
    own, names = scores[[prefix + name for prefix in methods]], [title for title, _ in methods.values()]
    dots = ax.plot(names, own.T.to_numpy(), "o", color=COLORS[0], alpha=0.6)
    means = ax.plot(names, own.mean().to_numpy(), "_", color=COLORS[3], markersize=30, markeredgewidth=2)
    ax.set(ylabel=f"{label} on the test images", xmargin=0.15)
figure.legend([dots[0], means[0]], ["one seed", "mean"], loc="outside right upper", markerscale=0.7)
figure.savefig(args.out / "scores.png", dpi=110)

clusters = methods[""][1][0]
ax = fu.plot.images(torch.cat([test.x[clusters == k][:12] for k in range(K)]), columns=12)
ax.set_title("Smoothed features, seed 0: a row of the first test images of each cluster")
ax.figure.savefig(args.out / "clusters.png", dpi=130)
