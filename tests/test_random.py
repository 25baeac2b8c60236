import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.func import vmap

from fnunsup import random, tree
from fnunsup.train import compilation
from tests.helpers import assert_equal

KEY = random.key(0)
SIGNIFICANCE = 1e-4


def splitmix64(state, n):
    """The published sequential generator, in Python's unbounded integers."""
    for _ in range(n):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_bits_are_splitmix64():
    words = [word % 2**64 for word in random.bits(torch.tensor(0), 1001).tolist()[1:]]
    assert words[0] == 0xE220A8397B1DCDAF  # the generator's known first output from state 0
    assert words == list(splitmix64(0, 1000))


@pytest.mark.parametrize("seed", [0, 1, -1, 12345, 2**63 - 1, -(2**63)])
def test_a_key_gives_back_its_seed(seed):
    assert random.seed_of(random.key(seed)) == seed


def chain(n):
    keys = [KEY]
    for _ in range(n - 1):
        keys.append(random.split(keys[-1])[0])
    return torch.stack(keys)


FAMILIES = {
    "seeds": lambda n: random.key(torch.arange(n)),
    "split": lambda n: random.split(KEY, n),
    "fold_in": lambda n: random.fold_in(KEY, torch.arange(n)),
    "fold_in by powers of two": lambda n: random.fold_in(KEY, torch.arange(n) << 32),
    "a chain of splits": chain,
    "seeds by steps": lambda n: vmap(lambda k: random.fold_in(k, torch.arange(n // 16)))(random.key(torch.arange(16))),
    "split beside fold_in": lambda n: torch.stack(
        [random.split(KEY, n // 2), random.fold_in(KEY, torch.arange(n // 2))], 1
    ),
    "parent beside child": lambda n: vmap(lambda k: torch.stack([k, random.split(k)[0]]))(random.split(KEY, n // 2)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_streams_are_independent(family):
    n, length = 256, 2048
    keys = FAMILIES[family](n).flatten()
    assert len(vmap(lambda k: random.bits(k, length))(keys).unique()) == n * length  # no stream overlaps another
    u = vmap(lambda k: random.uniform(k, length, dtype=torch.float64))(keys).numpy()
    correlations = np.corrcoef(u)[np.triu_indices(n, 1)] * math.sqrt(length)
    assert stats.kstest(correlations, "norm").pvalue > SIGNIFICANCE
    for a, b in (u[::2], u[1::2]), (u[:, ::2], u[:, 1::2]):  # neighbouring keys, then neighbouring counters
        counts = np.histogram2d(a.ravel(), b.ravel(), 32, [[0, 1], [0, 1]])[0]
        assert SIGNIFICANCE < stats.chisquare(counts.ravel()).pvalue < 1 - SIGNIFICANCE


def test_each_bit_of_the_index_flips_half_the_bits_of_the_key():
    base = random.bits(KEY, 4096)
    flips = random.fold_in(KEY, base)[:, None] ^ random.fold_in(KEY, base[:, None] ^ (1 << torch.arange(64)))
    shares = ((flips[:, :, None] >> torch.arange(64)) & 1).double().mean(0)
    assert (shares - 0.5).abs().max() < 5 * 0.5 / math.sqrt(4096)


def test_continuous_distributions():
    assert stats.kstest(random.uniform(KEY, 200_000, low=-2, high=3), stats.uniform(-2, 5).cdf).pvalue > SIGNIFICANCE
    z = random.normal(KEY, 1_000_000)
    assert stats.kstest(z, "norm").pvalue > SIGNIFICANCE
    assert stats.binomtest(int((z.abs() > 3.5).sum()), len(z), 2 * stats.norm.sf(3.5)).pvalue > SIGNIFICANCE


def test_discrete_distributions():
    n, p = 60_000, torch.tensor([0.5, 0.125, 0.375, 0])
    assert stats.binomtest(int(random.bernoulli(KEY, 0.03, n).sum()), n, 0.03).pvalue > SIGNIFICANCE
    assert random.bernoulli(KEY, torch.tensor([0.0, 1.0])).tolist() == [False, True]
    counts = random.randint(KEY, n, -3, 4).add(3).bincount()
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE
    counts = random.categorical(KEY, p.log(), n).bincount(minlength=4)
    assert counts[3] == 0
    assert stats.chisquare(counts[:3], n * p[:3]).pvalue > SIGNIFICANCE
    orders, counts = vmap(lambda k: random.permutation(k, 4))(random.split(KEY, 12_000)).unique(
        dim=0, return_counts=True
    )
    assert len(orders) == 24
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_uniform_excludes_both_ends(dtype, monkeypatch):
    monkeypatch.setattr(random, "bits", lambda key, shape: torch.tensor([0, -1]))
    low, high = random.uniform(KEY, 2, dtype=dtype)
    assert 0 < low < high < 1
    assert random.normal(KEY, 2, dtype=dtype).isfinite().all()


def draws(key):
    sized = {n: random.bits(random.fold_in(key, n), n) for n in (1, 3, 17, 64, 100, 512, 1000, 4099)}
    return sized, [
        random.split(key, 100),
        random.uniform(key, (7, 143), low=-1, high=2),
        random.normal(key, (5, 2001)),
        random.bernoulli(key, 0.3, 100),
        random.randint(key, 100, 0, 7),
        random.categorical(key, torch.arange(3.0), 100),
        random.permutation(key, 100),
        random.bits(random.key(5), 100),  # a key that is a constant of the graph
    ]


def test_bernoulli_is_a_uniform_draw_below_p():
    draws = random.uniform(KEY, 1000, dtype=torch.float64)
    assert not random.bernoulli(KEY, draws).any()
    assert random.bernoulli(KEY, draws.nextafter(torch.ones_like(draws))).all()


def test_bits_are_the_same_eager_batched_and_compiled():
    def alone_and_batched(keys):
        return draws(keys[0]), vmap(draws)(keys)

    keys = random.split(KEY, 3)
    expected = draws(keys[0]), tree.stack([draws(key) for key in keys])
    assert_equal(alone_and_batched(keys), expected)
    program, rebuild = compilation.compiled(alone_and_batched, keys)
    assert_equal(rebuild(program(keys)), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.normal(0, 3), "`key` must come from"),
        (lambda: random.split(random.split(KEY)), "stack of keys"),
        (lambda: random.key(0.5), "`seed` must be an integer"),
        (lambda: random.key(2**64), "`seed` must be an integer"),
        (lambda: random.randint(KEY, 3, 2, 2), "`high - low`"),
        (lambda: random.uniform(KEY, (-1,)), "`shape`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
