from fnunsup.models import nmf, pca
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(40, features=5, spread=2.0)[0]

CASES = [
    Case("oja", lambda rate: pca.algorithm(2, rate=rate), x, {"rate": [0.1, 0.5]}, batch_size=20, offset_free="error"),
    Case("nmf", lambda: nmf.algorithm(2), x.abs(), falls="loss"),
    Case("nmf-kl", lambda: nmf.algorithm(2, loss="kl"), x.abs(), falls="loss"),
]
