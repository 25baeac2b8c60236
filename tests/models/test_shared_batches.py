"""The network methods on ranks that share each batch. Threads stand in for the ranks, which is quick."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fnunsup as fu
from fnunsup import _collectives, nn
from fnunsup.data import augment
from fnunsup.models import (
    autoencoder,
    barlow_twins,
    byol,
    clip,
    dec,
    gan,
    mae,
    masked_tokens,
    moco,
    rotation,
    simclr,
    vae,
    vicreg,
)
from tests.helpers import assert_close, assert_equal, normal

KEY, X, IMAGES = fu.random.key(0), normal(0, 20, 4), normal(1, 20, 1, 4, 4)
SGD, NOISE = fu.optim.sgd(0.02), augment.jitter(0.3)
SIZES = [1, 4, 6]


def on_ranks(fn):
    barrier, parts = threading.Barrier(len(SIZES), timeout=60), {}

    def on_rank(rank):
        def add(x):
            parts[rank] = x
            barrier.wait()
            total = sum(parts[i] for i in range(len(SIZES)))
            barrier.wait()
            return total

        try:
            with _collectives.bound(_collectives.Axis(SIZES, rank, add)):
                return fn()
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(SIZES)) as pool:
        return list(pool.map(on_rank, range(len(SIZES))))


def two_views(method, **options):
    encoder = nn.sequential(nn.linear(4, 5), nn.dropout(0.2))
    return method.algorithm(method.with_head(encoder, 5, hidden=12, width=3), SGD, NOISE, **options)


SPARSE = autoencoder.mlp(4, [], 3, code_activation=torch.sigmoid)
TURNS = rotation.with_head(nn.sequential(nn.flatten, nn.dropout(0.5)), 16)
TOWERS = clip.Model(nn.sequential(nn.linear(4, 3), nn.dropout(0.2)), nn.resnet([1, 3], 1), temperature=0.5)
CASES = {
    "autoencoder": (
        autoencoder.algorithm(SPARSE, SGD, corrupt=NOISE, sparsity=1, activity=0.1, contraction=1),
        X,
        None,
    ),
    "dec": (dec.algorithm(SPARSE, SGD, augment=NOISE), X, dec.Params(*autoencoder.init(SPARSE, KEY), X[:2, :3])),
    "masked tokens": (masked_tokens.algorithm(masked_tokens.cnn(2, 3, [1]), SGD), (X > 0).long(), None),
    "mae": (mae.algorithm(mae.vit((1, 4, 4), 2, 4, 1, 1), SGD, augment=augment.cutout()), IMAGES, None),
    "rotation": (rotation.algorithm(TURNS, SGD), IMAGES, None),
    "simclr": (two_views(simclr), (X, torch.arange(20) // 3), None),
    "moco": (two_views(moco), (X, torch.arange(20) // 3), None),
    "moco without groups": (two_views(moco), X, None),
    "clip": (clip.algorithm(TOWERS, SGD, augment=NOISE), (X, IMAGES), None),
    "siglip": (clip.algorithm(TOWERS._replace(loss="sigmoid", bias=-2), SGD), (X, IMAGES, torch.arange(20) // 3), None),
    "byol": (two_views(byol), X, None),
    "vicreg": (two_views(vicreg), X, None),
    "barlow twins": (two_views(barlow_twins), X, None),
}


@pytest.mark.parametrize(("algorithm", "data", "params"), CASES.values(), ids=CASES)
def test_uneven_ranks_train_as_one_process_does(algorithm, data, params):
    def train():
        return fu.unroll(KEY, algorithm, data, steps=2, batch_size=sum(SIZES), params=params)

    alone, (first, *others) = train(), on_ranks(train)
    assert_close(first, alone)
    for other in others:
        assert_equal(other, first)


UNLIKE = X[: sum(SIZES)] * torch.tensor([0.1] * 5 + [3] * 6)[:, None]  # the ranks' means differ widely


def free_bits():
    """The floor lies between the ranks' own means of one dimension's KL."""
    model = vae.mlp(4, [], 2, likelihood="gaussian")
    params = fu.unroll(KEY, vae.algorithm(model, fu.optim.sgd(0)), UNLIKE, steps=1)[0].params
    kl = fu.objectives.kl_per_dimension(*vae.encode(model, params, UNLIKE))[:, 0]
    return vae.algorithm(model, SGD, free_bits=float(kl[:5].mean() + kl.mean()) / 2)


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
def test_ranks_with_unlike_rows_take_the_step_of_one_process(make):
    algorithm = make()

    def train():
        return fu.unroll(KEY, algorithm, UNLIKE, steps=1)[0]

    assert_close(on_ranks(train), [train()] * len(SIZES))


def test_mocos_splits_are_refused():
    with pytest.raises(ValueError, match="`splits` above 1 cannot be shared"):
        on_ranks(lambda: fu.unroll(KEY, two_views(moco, splits=2), X, steps=1, batch_size=sum(SIZES)))
