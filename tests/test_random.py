import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.func import grad, vmap

import fnunsup as fu
from fnunsup import random, tree
from fnunsup.train.backends import compilation
from tests.helpers import assert_equal, mean_finder

KEY = random.key(0)
SIGNIFICANCE = 1e-4


def splitmix64(state, n):
    """The published sequential generator, in Python's unbounded integers."""
    for _ in range(n):
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def key_with_bits(word):
    """A real key that happens to be small."""
    word %= 2**64
    for factor, places in reversed(random.ROUNDS):
        word = (word ^ word >> places ^ word >> 2 * places) * pow(factor, -1, 2**64) % 2**64
    return random.key(word ^ random._SEED)


def test_bits_are_splitmix64():
    words = [word % 2**64 for word in random.bits(key_with_bits(0), 1001).tolist()[1:]]
    assert words[0] == 0xE220A8397B1DCDAF  # the generator's known first output from state 0
    assert words == list(splitmix64(0, 1000))


@pytest.mark.parametrize("seed", [0, 1, -1, 12345, 2**63 - 1, -(2**63)])
def test_a_key_gives_back_its_seed(seed):
    assert random.seed_of(random.key(seed)) == seed


TAKERS = {
    "normal": lambda key: random.normal(key, 64),
    "split": random.split,
    "fold_in": lambda key: random.fold_in(key, 1),
    "permutation": lambda key: random.permutation(key, 5),
    "init": fu.nn.mlp([2, 2]).init,
    "from_module": fu.nn.from_module(lambda: torch.nn.Linear(2, 2)).init,
    "unroll": lambda key: fu.unroll(key, mean_finder(), torch.ones(4, 2), steps=1),
    "under grad": lambda key: grad(lambda x: x * random.normal(key))(torch.ones(())),
}


@pytest.mark.parametrize("name", TAKERS)
def test_a_number_is_not_taken_for_a_key(name):
    for number in 0, 1, 42, 20240101, -1, 2**32 - 1:
        with pytest.raises(ValueError, match=rf"fu.random.key\({number}\)"):
            TAKERS[name](torch.tensor(number))
    with pytest.raises(ValueError, match="plain number"):
        vmap(TAKERS[name])(torch.arange(3))


def test_a_number_is_refused_in_fit_and_in_a_loss():
    with pytest.raises(ValueError, match="plain number 42"):
        fu.fit(torch.tensor(42), mean_finder(), torch.ones(4, 2), steps=1)
    counted = fu.Algorithm(
        lambda key, x, params: fu.State(torch.zeros(()), torch.tensor(0)),
        lambda key, state, x: (fu.State(random.normal(state.carry), state.carry + 1), {}),
    )
    with pytest.raises(ValueError, match="plain number 0"):
        fu.sweep(lambda: counted, torch.ones(4, 2), seeds=2, steps=1)


def test_a_real_key_that_is_small_by_chance_is_not_refused():
    index = random.seed_of(key_with_bits(7)) ^ random._SEED ^ random._FOLD ^ int(KEY)
    small = random.fold_in(KEY, torch.tensor([0, index]))[1]
    assert small == 7
    assert_equal(vmap(random.normal)(torch.stack([KEY, small]))[1], random.normal(small))


class IntegerReads(torch.overrides.TorchFunctionMode):
    """Counts the int64 tensors that are read into Python, each of which would make a GPU wait."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.Tensor.tolist and args[0].dtype == torch.int64
        return func(*args, **(kwargs or {}))


def test_a_step_reads_no_key():
    def reads(steps):
        with IntegerReads() as mode:
            fu.sweep(lambda: mean_finder(noise=1), torch.ones(8, 2), seeds=2, steps=steps, batch_size=4, progress=False)
        return mode.count

    assert reads(40) == reads(10) > 0


@given(st.integers(-(2**63), 2**63 - 2), st.integers(0, 2**40))
def test_related_keys_share_no_numbers(seed, i):
    key = random.key(seed)
    keys = [key, random.key(seed + 1), *random.split(key), random.fold_in(key, i), random.fold_in(key, i + 1)]
    assert len(torch.cat([random.bits(own, 256) for own in keys]).unique()) == 6 * 256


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
def test_uniform_excludes_both_ends(dtype):
    keys = [key_with_bits(random.seed_of(key_with_bits(word)) ^ random._SEED) for word in (0, -1)]
    assert [random.bits(key).item() for key in keys] == [0, -1]
    low, high = (random.uniform(key, dtype=dtype) for key in keys)
    assert 0 < low < 0.01 < 0.99 < high < 1
    assert all(random.normal(key, dtype=dtype).isfinite() for key in keys)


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


@pytest.mark.parametrize("p", [0, 1e-4, 0.3, 1 - 1e-4, 1, 2, -1, math.nan])
def test_a_large_bernoulli_is_a_uniform_below_p(p):
    keys, shape = random.split(random.key(0), 2), (3, 30_001)
    exact = torch.stack([random.uniform(key, shape, dtype=torch.float64) < p for key in keys])
    assert random.bernoulli(keys[0], p, shape).equal(exact[0])
    rates = torch.full((2,), p, dtype=torch.float64)
    assert vmap(lambda key, p: random.bernoulli(key, p, shape))(keys, rates).equal(exact)


def test_a_large_normal_draw_has_the_values_of_a_batched_one():
    keys = random.split(random.key(0), 1)
    whole = torch.vmap(lambda key: random.normal(key, (1100, 1000), dtype=torch.float64))(keys)[0]
    assert torch.equal(random.normal(keys[0], (1100, 1000), dtype=torch.float64), whole)
