import torch

import fnunsup as fu
from fnunsup.models import autoencoder, dec, kmeans, sparse_autoencoder
from tests.helpers import blobs
from tests.laws.case import Case

x = blobs(48, 6)[0]


def noisy(std):
    return lambda key, x: x + std * fu.random.normal(key, x.shape)


def denoising(std, weight):
    model = autoencoder.mlp(6, [8], 2, activation=torch.tanh, dropout_rate=0.1)
    return autoencoder.algorithm(model, fu.optim.adam(1e-2), corrupt=noisy(std), sparsity=weight, contraction=weight)


def sparse(activity):
    model = autoencoder.mlp(6, [], 8, loss="cross_entropy", code_activation=torch.sigmoid)
    return autoencoder.algorithm(model, fu.optim.adam(1e-2), sparsity=0.1, activity=activity)


def top_k(k, aux_weight):
    model = sparse_autoencoder.Model(6, 12, k)
    return sparse_autoencoder.algorithm(model, fu.optim.adam(1e-2), aux_weight=aux_weight, dead_after=16)


def clustering(interval, weight):
    model = autoencoder.mlp(6, [8], 2)
    algorithm = dec.algorithm(model, fu.optim.adam(1e-2), interval=interval, augment=noisy(0.1), reconstruction=weight)

    def start(key, data, params=None):  # `dec.init` restarts k-means, which it cannot do under vmap
        if params is None:
            nets_key, centers_key = fu.random.split(key)
            nets = autoencoder.init(model, nets_key)
            params = dec.Params(*nets, *kmeans.plus_plus(centers_key, autoencoder.encode(model, nets, data), 3))
        return algorithm.init(key, data, params)

    return algorithm._replace(init=start)


CASES = [
    Case("autoencoder", denoising, x, {"std": [0.1, 0.5], "weight": [0.01]}, batch_size=16),
    Case("autoencoder-sparse", sparse, x.sigmoid(), {"activity": [0.05, 0.2]}, batch_size=16),
    Case("sparse-autoencoder", top_k, x, {"k": [1, 3], "aux_weight": [0.1]}, batch_size=16),
    Case("dec", clustering, x, {"interval": [1, 4], "weight": [0.1]}, batch_size=16),
]
