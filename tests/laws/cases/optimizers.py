import fnunsup as fu
from fnunsup import optim
from fnunsup.models import autoencoder
from tests.helpers import blobs
from tests.laws.case import Case


def partitioned(lr):
    rules = {"encoder": optim.muon(lr, others=optim.adam(lr, resettable=True)), "*/bias": None}
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.partition(rules, optim.lars(10 * lr)))
    descent = autoencoder.algorithm(autoencoder.mlp(3, [], 2), optimizer, gradient=fu.accumulated(10))

    def step(key, state, batch):
        (params, carry), info = descent.step(key, state, batch)
        return fu.State(params, optim.reset_moments(carry, params, {"encoder/*/bias": batch[0, :2] > 0})), info

    return descent._replace(step=step)


CASES = [Case("optimizers", partitioned, blobs()[0], grid={"lr": [0.01, 0.03]}, batch_size=16)]
