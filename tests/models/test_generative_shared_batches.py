"""A step whose rows are shared among ranks must be the step of one process. The ranks here are threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import fnunsup as fu
from fnunsup import _shards
from fnunsup.models import gan, vae
from tests.helpers import assert_close, normal

KEY, SGD, SIZES = fu.random.key(0), fu.optim.sgd(0.1), [3, 4]
X = normal(0, 7, 4) * torch.tensor([0.1, 0.1, 0.1, 3, 3, 3, 3])[:, None]  # the ranks' means differ widely


def on_ranks(algorithm, state):
    barrier, parts = Barrier(len(SIZES), timeout=60), {}

    def step(rank):
        def add(x):
            parts[rank] = x
            barrier.wait()
            total = parts[0] + parts[1]
            barrier.wait()
            return total

        with _shards.using(_shards.Shard(SIZES, rank, add)):
            return algorithm.step(KEY, state, X.split(SIZES)[rank])[0]

    with ThreadPoolExecutor(len(SIZES)) as pool:
        return list(pool.map(step, range(len(SIZES))))


def free_bits():
    """The floor lies between the ranks' own means of one dimension's KL."""
    model = vae.mlp(4, [], 2, likelihood="gaussian")
    params = vae.algorithm(model, SGD).init(KEY, X).params
    kl = fu.objectives.kl_per_dimension(*vae.encode(model, params, X))[:, 0]
    return vae.algorithm(model, SGD, free_bits=float(kl[:3].mean() + kl.mean()) / 2)


def weighted_with_dropout():
    return vae.algorithm(vae.mlp(4, [8], 2, likelihood="gaussian", dropout_rate=0.5), SGD, samples=3)


def codes_matched_to_a_prior():
    def loss(weight, key, x):
        codes = x @ weight
        return fu.objectives.mmd(codes, fu.random.normal(key, codes.shape), 1.0).expand(len(x)), {}

    return fu.descend(loss, lambda key, x: fu.random.normal(key, (4, 2)), SGD)


def penalized_gan():
    model = gan.mlp(4, [5], 2, spectral_norm=True)
    return gan.algorithm(model, SGD, loss="wasserstein", gradient_penalty=1, r1=1, average=0.9)


@pytest.mark.parametrize("make", [free_bits, weighted_with_dropout, codes_matched_to_a_prior, penalized_gan])
def test_two_ranks_take_the_step_of_one_process(make):
    algorithm = make()
    state = algorithm.init(KEY, X)
    assert_close(on_ranks(algorithm, state), [algorithm.step(KEY, state, X)[0]] * 2)
