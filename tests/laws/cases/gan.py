import fnunsup as fu
from fnunsup.models import gan
from tests.helpers import blobs
from tests.laws.case import Case

x, labels = blobs(48, 2)


def make(lr):
    return gan.algorithm(gan.mlp(2, [8], 2), fu.optim.sgd(lr, momentum=0.5), critic_steps=2)


def penalized(weight, decay):
    model = gan.mlp(2, [4], 2, classes=3, activation=fu.nn.tanh)

    def judge(samples, real):
        return {"quality": fu.metrics.mode_coverage(samples, x[:3], 2.0).quality}

    options = {"gradient_penalty": weight, "r1": weight, "average": decay, "judge": judge}
    return gan.algorithm(model, fu.optim.sgd(1e-2), loss="wasserstein", **options)


def spectral(lr):
    model = gan.cnn((1, 2), [2], 2, condition_size=1, spectral_norm=True)
    return gan.algorithm(model, fu.optim.sgd(lr), loss="hinge")


CASES = [
    Case("gan", make, x, {"lr": [1e-2, 3e-2]}, batch_size=16, compile=True),
    Case("gan-penalized", penalized, (x, labels), {"weight": [0.1, 1], "decay": [0.9]}, batch_size=16),
    Case("gan-spectral", spectral, (x[:, None], x[:, :1]), {"lr": [1e-2]}, batch_size=16),
]
