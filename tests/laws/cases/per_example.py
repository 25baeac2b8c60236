import fnunsup as fu
from fnunsup import per_example
from fnunsup.models import vae
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(24, 4)[0]


def dense(max_norm, noise):
    gradient = per_example.clipped(max_norm, noise=noise, method="dense")
    return vae.algorithm(vae.mlp(4, [], 2), fu.optim.sgd(0.1), gradient=gradient)


def general(max_norm):
    net = fu.nn.linear(4, 4)

    def loss(params, key, x):
        errors = net.apply(params, x + fu.random.normal(key, x.shape)) - x
        return errors.square().sum(1) + params["weight"].square().sum(), {}

    gradient = per_example.clipped(max_norm, chunk=5)
    return fu.descend(loss, lambda key, x: net.init(key), fu.optim.sgd(0.1), gradient=gradient)


CASES = [
    Case("clipped-dense", dense, x.sigmoid(), {"max_norm": [0.5, 2], "noise": [0.3]}, batch_size=12),
    Case("clipped-general", general, x, {"max_norm": [0.1, 1]}, batch_size=8),
]
