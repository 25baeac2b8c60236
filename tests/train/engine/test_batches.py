import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.func import vmap

from fnunsup import random
from fnunsup.train.engine.batches import batch_indices, batches_ahead, shuffled

KEY = random.key(0)


def orders(n, count):
    return vmap(lambda key: shuffled(key, torch.arange(n), torch.tensor(n)))(random.split(KEY, count))


@given(st.integers(1, 3000))
def test_the_shuffle_is_a_permutation(n):
    assert (orders(n, 3).sort().values == torch.arange(n)).all()


@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 10**9))
def test_an_epoch_repeats_no_row(batch_size, extra, epoch):
    rows = batch_size + extra
    steps = epoch * (rows // batch_size) + torch.arange(rows // batch_size)
    seen = vmap(lambda step: batch_indices(KEY, step, torch.tensor(rows), batch_size))(steps)
    assert len(seen.unique()) == seen.numel()
    assert 0 <= seen.min() <= seen.max() < rows


@given(st.integers(1, 30), st.integers(0, 150), st.integers(0, 10**6), st.integers(1, 200), st.booleans())
def test_batches_ahead_are_those_of_each_step(size, extra, first, count, ragged):
    keys, rows = random.split(KEY, 2), torch.tensor([size + extra, size + extra + ragged])
    ahead = batches_ahead(keys, rows, range(first, first + count), size, range(size))
    assert 1 <= len(ahead) <= count
    for run in range(2):
        of_steps = vmap(lambda step, run=run: batch_indices(keys[run], step, rows[run], size))
        assert ahead[:, run].equal(of_steps(first + torch.arange(len(ahead))))


@pytest.mark.parametrize("n", [5, 10, 37])
def test_neighbouring_positions_get_any_pair_of_rows_equally_often(n):
    first, second = orders(n, 20_000)[:, :2].T
    counts = (first * n + second).bincount(minlength=n * n).view(n, n)[~torch.eye(n, dtype=torch.bool)]
    assert stats.chisquare(counts).pvalue > 1e-4


def test_batches_of_sorted_data_vary_as_random_samples_do():
    rows, size = 1500, 64
    batches = vmap(lambda step: batch_indices(KEY, step, torch.tensor(rows), size))(torch.arange(6000))
    for feature in torch.arange(rows).double(), (torch.arange(rows) % 39).double():  # 39 is the grid's width
        expected = feature.var() / size * (1 - size / rows)
        assert feature[batches].mean(1).var() == pytest.approx(expected.item(), rel=0.08)
    assert batches.flatten().bincount().min() > 0.9 * 6000 * size / rows  # no row is always the one left over


def test_a_trillion_rows_cost_nothing():
    index = batch_indices(KEY, torch.tensor(5), torch.tensor(10**12 + 1), 4096)
    assert stats.kstest(index.double() / 1e12, "uniform").pvalue > 1e-4
