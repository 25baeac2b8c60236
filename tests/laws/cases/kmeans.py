from fnunsup.models import kmeans
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(60, spread=1.5)[0]

CASES = [
    Case("kmeans", lambda: kmeans.algorithm(4), x, falls="j", offset_free="j", compile=True),
    Case("kmeans-stepwise", lambda rate: kmeans.algorithm(4, rate=rate), x, {"rate": [0.2, 0.6]}, batch_size=20),
    Case("kmeans-split-merge", lambda: kmeans.split_merge(3), x, falls="j"),
]
