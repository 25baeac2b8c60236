from fnunsup.metrics import pairwise_distances
from fnunsup.models import mds, tsne, umap
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(40, spread=1.5)[0]


def short_tsne(perplexity):
    return tsne.algorithm(perplexity=perplexity, neighbors=20, exaggerated_steps=4)


def short_umap(min_dist, lr):
    return umap.algorithm(neighbors=5, min_dist=min_dist, lr=lr, epochs=10)


CASES = [
    Case("umap", short_umap, x, {"min_dist": [0.1, 0.4], "lr": [0.7]}, offset_free="loss"),
    Case("tsne", short_tsne, x, {"perplexity": [4.0, 7.0]}, offset_free="kl"),
    Case("smacof", mds.algorithm, pairwise_distances(x), falls="stress"),
    Case("smacof-non-metric", lambda: mds.algorithm(metric=False), pairwise_distances(x), falls="stress"),
]
