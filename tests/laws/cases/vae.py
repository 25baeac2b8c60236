import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(48, 6)[0]


def annealed(beta, lr):
    return vae.algorithm(vae.mlp(6, [8], 2), fu.optim.adam(lr), beta=beta, anneal=5)


def regularized(rate):
    model = vae.mlp(6, [8], 2, likelihood="gaussian", norm=True, dropout_rate=rate)
    optimizer = fu.optim.chain(fu.optim.clip_by_global_norm(1), fu.optim.adamw(fu.optim.warmup_cosine(1e-2, 2, 10)))
    return vae.algorithm(model, optimizer)


CASES = [
    Case("vae", annealed, x.sigmoid(), {"beta": [0.5, 2], "lr": [1e-2]}, batch_size=16, compile=True),
    Case("vae-dropout", regularized, x, {"rate": [0.0, 0.3]}, batch_size=20),
]
