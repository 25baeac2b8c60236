import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats as peer

from fnunsup import stats

STATISTICS = ["mean", "median", "iqm"]


def coverage(scores, statistic, truth, level=0.95):
    _, low, high = stats.estimate(scores, statistic, level=level)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("seeds", [5, 10, 30])
def test_coverage_of_normal_scores(statistic, seeds):
    covered = coverage(np.random.default_rng(seeds).normal(3, 2, (seeds, 100_000)), statistic, 3)
    print(f"{statistic}, {seeds} seeds: {covered:.1%}")
    assert 0.93 <= covered <= 0.97


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("level", [0.8, 0.95, 0.99])
def test_no_number_of_seeds_covers_much_too_little(statistic, level):
    for seeds in range(2, 17):
        scores = np.random.default_rng(seeds).normal(size=(seeds, 20_000))
        assert level - 0.03 < coverage(scores, statistic, 0, level) < level + 0.04, seeds


def test_the_median_also_covers_for_skewed_scores():
    assert 0.94 < coverage(np.random.default_rng(0).lognormal(size=(10, 20_000)), "median", 1) < 0.96


def test_against_scipy():
    x = np.random.default_rng(0).exponential(size=11)
    np.testing.assert_allclose(stats.mean(x), [x.mean(), *peer.ttest_1samp(x, 0).confidence_interval()])
    exact = 1 - 2 * peer.binom.cdf(2, 11, 0.5)
    np.testing.assert_allclose(stats.median(x, level=exact), np.sort(x)[[5, 2, 8]])
    # Yuen's test against a constant is the one-sample test of a trimmed mean.
    with pytest.warns(RuntimeWarning):
        yuen = peer.ttest_ind(x, np.ones(11), trim=0.25, equal_var=False).confidence_interval()
    np.testing.assert_allclose(stats.interquartile_mean(x), [peer.trim_mean(x, 0.25), yuen.low + 1, yuen.high + 1])


@pytest.mark.parametrize("statistic", STATISTICS)
def test_one_seed_none_and_equal_scores(statistic):
    np.testing.assert_equal(stats.estimate([2.0], statistic), (2, math.nan, math.nan))
    np.testing.assert_equal(stats.estimate([], statistic), (math.nan,) * 3)
    assert stats.estimate([0.1] * 7, statistic) == (0.1, 0.1, 0.1)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_any_container_order_or_global_seed_gives_one_answer(statistic):
    x = torch.tensor([7003.0, 7001, 7002, 7009, 7004, 7000, 7001], requires_grad=True)
    before = np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    answers = {stats.estimate(s, statistic) for s in (x, list(x), x.flip(0), x.tolist(), pd.Series(x.tolist()))}
    assert len(answers) == 1
    assert before == (np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean([1, math.nan]), "NaN"),
        (lambda: stats.median(3.0), "a score for each seed"),
        (lambda: stats.mean([1, 2], level=95), "such as 0.95"),
        (lambda: stats.estimate([1, 2], "mode"), "`statistic`"),
        (lambda: stats.paired([1, 2], [1], "max"), "same seeds"),
        (lambda: stats.paired([1, 2], [1, 3], "higher"), "`mode`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_paired_against_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 12)) + np.array([[1], [0]])
    got = stats.paired([*a, math.nan, 0], [*b, 0, math.inf], "max", comparisons=2)
    t, wins = peer.ttest_rel(a, b), peer.binomtest(int((a > b).sum()), 12)
    wanted = (a - b).mean(), *t.confidence_interval(0.975), 2 * t.pvalue, wins.statistic, *wins.proportion_ci(0.975)
    np.testing.assert_allclose(got, [*wanted, 12, 2])
    lower = stats.paired(a, b, "min", comparisons=2)
    assert (lower.difference, lower.improvement) == pytest.approx((got.difference, 1 - got.improvement))


def test_ties_and_a_single_pair():
    assert stats.paired([1, 2, 3], [1, 2, 3], "max")[:5] == (0, 0, 0, 1, 0.5)
    np.testing.assert_equal(stats.paired([3], [1], "max"), (2, *[math.nan] * 3, 1, math.nan, math.nan, 1, 0))


def test_series_in_another_order_are_not_paired_by_position():
    scores = pd.Series([1.0, 2.0, 4.0])
    with pytest.raises(ValueError, match="different indexes"):
        stats.paired(scores, scores[::-1], "max")
