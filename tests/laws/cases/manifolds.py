from fnunsup.metrics import pairwise_distances
from fnunsup.models import mds, tsne
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(40, spread=1.5)[0]


def short_tsne(perplexity):
    return tsne.algorithm(perplexity=perplexity, neighbors=20, exaggerated_steps=4)


CASES = [
    Case("tsne", short_tsne, x, {"perplexity": [4.0, 7.0]}, offset_free="kl"),
    Case("smacof", mds.algorithm, pairwise_distances(x), falls="stress"),
    Case("smacof-non-metric", lambda: mds.algorithm(metric=False), pairwise_distances(x), falls="stress"),
]
