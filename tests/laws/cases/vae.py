import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import blobs
from tests.laws.case import Case

x, labels = blobs(48, 6)


def annealed(beta, lr):
    return vae.algorithm(vae.mlp(6, [8], 2), fu.optim.adam(lr), beta=beta, anneal=5)


def regularized(rate):
    model = vae.mlp(6, [8], 2, likelihood="gaussian", norm=True, dropout_rate=rate)
    optimizer = fu.optim.chain(fu.optim.clip_by_global_norm(1), fu.optim.adamw(fu.optim.warmup_cosine(1e-2, 2, 10)))
    return vae.algorithm(model, optimizer)


def conditional(free_bits):
    model = vae.cnn((1, 6), [2], 2, classes=3)
    return vae.algorithm(model, fu.optim.adam(), free_bits=free_bits, augment=fu.random.bernoulli, active_units=True)


def weighted(beta):
    model = vae.mlp(6, [], 2, likelihood="categorical", categories=3)
    return vae.algorithm(model, fu.optim.adam(1e-2), beta=beta, samples=3)


CASES = [
    Case("vae", annealed, x.sigmoid(), {"beta": [0.5, 2], "lr": [1e-2]}, batch_size=16, compile=True),
    Case("vae-dropout", regularized, x, {"rate": [0.0, 0.3]}, batch_size=20),
    Case("vae-conditional", conditional, (x.sigmoid()[:, None], labels), {"free_bits": [0.0, 0.5]}, batch_size=16),
    Case("vae-weighted", weighted, x.long() % 3, {"beta": [0.5, 1]}, batch_size=16),
]
