from fnunsup.models import som
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(60)[0]


def batch(radius):
    return som.algorithm((3, 2), radius=radius, anneal=5)


def online(rate):
    return som.algorithm((3, 2), anneal=5, rate=rate, init="random")


CASES = [
    Case("som", batch, x, {"radius": [0.5, 1.0]}, offset_free="distortion"),
    Case("som-online", online, x, {"rate": [0.1, 0.5]}, batch_size=6),
]
