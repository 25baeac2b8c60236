import torch

from fnunsup.models import kmeans
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(60, spread=1.5)[0]
with_zeros = x * (torch.arange(len(x)) % 9 > 0)[:, None]

CASES = [
    Case("kmeans", lambda: kmeans.algorithm(4), x, falls="j", offset_free="j", compile=True),
    Case("kmeans-stepwise", lambda rate: kmeans.algorithm(4, rate=rate), x, {"rate": [0.2, 0.6]}, batch_size=20),
    Case("kmeans-split-merge", lambda: kmeans.split_merge(3), x, falls="j"),
    Case("kmeans-cosine", lambda: kmeans.algorithm(4, metric="cosine"), with_zeros, falls="j", compile=True),
    Case("kmeans-cosine-online", lambda: kmeans.online(4, metric="cosine"), with_zeros, batch_size=20),
]
