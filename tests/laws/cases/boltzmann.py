import fnunsup as fu
from fnunsup.models import boltzmann, rbm
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(48, 5)[0]
bits = (x > 0).float()


def general(lr):
    return boltzmann.algorithm(2, fu.optim.sgd(lr))


def persistent(lr):
    return rbm.algorithm(3, fu.optim.sgd(lr), k=1, chains=8)


def gaussian():
    return rbm.algorithm(3, fu.optim.sgd(0.1), visible="gaussian", k=2, persistent=False)


CASES = [
    Case("boltzmann", general, bits, {"lr": [0.1, 0.3]}, rises="log_likelihood"),
    Case("rbm", persistent, x.sigmoid(), {"lr": [0.1, 0.3]}, batch_size=16),
    Case("rbm-gaussian", gaussian, x, offset_free="loss"),
]
