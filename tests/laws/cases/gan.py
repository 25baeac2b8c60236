import fnunsup as fu
from fnunsup.models import gan
from tests.helpers import blobs
from tests.laws.case import Case


def make(lr):
    return gan.algorithm(gan.mlp(2, [8], 2), fu.optim.sgd(lr, momentum=0.5), critic_steps=2)


CASES = [Case("gan", make, blobs(48, 2)[0], {"lr": [1e-2, 3e-2]}, batch_size=16, compile=True)]
