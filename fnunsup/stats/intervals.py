"""Estimates and paired comparisons with confidence intervals, in closed form: nothing here is random.

An estimate takes a score for each seed, or an array whose first axis is the seeds. One seed gives no
interval, so its ends are NaN.

>>> [round(x, 2) for x in mean([1, 2, 3, 4, 5])]
[3.0, 1.04, 4.96]
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fnunsup import _checks
from fnunsup.data.arrays import to_numpy


class Estimate(NamedTuple):
    """Floats, or arrays if the scores had more axes than the seeds'."""

    value: Any
    low: Any
    high: Any


def mean(scores: Any, *, level: float = 0.95) -> Estimate:
    """The mean, with Student's t interval.

    Args:
        scores: One for each seed, or an array whose first axis is the seeds.
        level: The confidence level of the interval.
    """
    return _estimate(scores, level, lambda ordered: _trimmed_mean(ordered, 0, level))


def interquartile_mean(scores: Any, *, level: float = 0.95) -> Estimate:
    """The mean without the n // 4 lowest and highest scores, with the interval of Tukey and McLaughlin (1963).

    Args:
        scores: One for each seed, or an array whose first axis is the seeds.
        level: The confidence level of the interval.
    """
    return _estimate(scores, level, lambda ordered: _trimmed_mean(ordered, len(ordered) // 4, level))


def median(scores: Any, *, level: float = 0.95) -> Estimate:
    """The median, with an interval between order statistics (Hettmansperger and Sheather, 1986).

    With too few seeds for that, five or fewer at 95%, it spans the scores and the t interval.

    Args:
        scores: One for each seed, or an array whose first axis is the seeds.
        level: The confidence level of the interval.
    """
    return _estimate(scores, level, lambda ordered: _median(ordered, level))


STATISTICS = {"mean": mean, "median": median, "iqm": interquartile_mean}


def estimate(scores: Any, statistic: str = "mean", *, level: float = 0.95) -> Estimate:
    """The "mean", "median" or "iqm", by name."""
    _checks.choice("statistic", statistic, STATISTICS)
    return STATISTICS[statistic](scores, level=level)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95, not {level}")


def as_scores(scores: Any, name: str) -> np.ndarray:
    """Float64, with a first axis of seeds."""
    if isinstance(scores, list | tuple):
        scores = [to_numpy(score) for score in scores]
    values = np.asarray(to_numpy(scores) if isinstance(scores, Tensor) else scores, dtype=np.float64)
    if values.ndim == 0:
        raise ValueError(f"`{name}` must hold a score for each seed, not be one number; pass a list")
    return values


class Comparison(NamedTuple):
    difference: float  # the mean of score minus baseline, whatever the mode
    low: float
    high: float
    p_value: float  # two-sided; below 1 - level just when the interval leaves out zero
    improvement: float  # the share of seeds on which the score is the better one; a tie counts half
    improvement_low: float
    improvement_high: float
    pairs: int
    failures: int  # seeds left out, because either score is not finite


def paired(scores: Any, baseline: Any, mode: str, *, level: float = 0.95, comparisons: int = 1) -> Comparison:
    """Compare `scores[i]` with `baseline[i]` by the paired t test. `mode` says whether "min" or "max" is better.

    The intervals and the p-value are corrected, by Bonferroni's rule, for being one of `comparisons`.
    The interval of the probability of improvement is Clopper and Pearson's.
    """
    from scipy.special import betaincinv, stdtr

    _checks.choice("mode", mode, ("min", "max"))
    check_level(level)
    alpha = (1 - level) / _checks.count("comparisons", comparisons)
    ours, theirs = as_scores(scores, "scores"), as_scores(baseline, "baseline")
    if ours.ndim != 1 or ours.shape != theirs.shape:
        raise ValueError(
            f"`scores` and `baseline` must hold one score for each of the same seeds, but have shapes {ours.shape} "
            f"and {theirs.shape}; mark a failed run with NaN"
        )
    if hasattr(scores, "iloc") and hasattr(baseline, "iloc") and not scores.index.equals(baseline.index):
        raise ValueError("`scores` and `baseline` have different indexes; align them, or pass arrays to pair in order")
    complete = np.isfinite(ours) & np.isfinite(theirs)
    differences = ours[complete] - theirs[complete]
    n, failures = len(differences), int((~complete).sum())
    difference, low, high = mean(differences, level=1 - alpha)
    wins = float((np.sign(differences if mode == "max" else -differences) + 1).sum() / 2)
    if n < 2:
        return Comparison(difference, low, high, math.nan, wins if n else math.nan, math.nan, math.nan, n, failures)

    error = differences.std(ddof=1) / math.sqrt(n)
    p_value = 2 * stdtr(n - 1, -abs(difference) / error) if error else difference == 0
    least = float(betaincinv(wins, n - wins + 1, alpha / 2)) if wins > 0 else 0.0
    most = float(betaincinv(wins + 1, n - wins, 1 - alpha / 2)) if wins < n else 1.0
    return Comparison(difference, low, high, min(1.0, float(comparisons * p_value)), wins / n, least, most, n, failures)


def _estimate(scores: Any, level: float, of_ordered: Callable[[np.ndarray], Estimate]) -> Estimate:
    check_level(level)
    values = as_scores(scores, "scores")
    if not np.isfinite(values).all():
        raise ValueError("`scores` has NaN or infinite values; leave out the runs that failed, and report their number")
    if len(values) < 2:
        missing = np.full(values.shape[1:], np.nan)
        result = Estimate(values[0] if len(values) else missing, missing, missing)
    else:
        result = of_ordered(np.sort(values, axis=0))
    return Estimate(*map(float, result)) if values.ndim == 1 else result


def _trimmed_mean(ordered: np.ndarray, cut: int, level: float) -> Estimate:
    from scipy.special import stdtrit

    kept = ordered[cut : len(ordered) - cut]
    winsorized = ordered.clip(kept[0], kept[-1]) - kept[0]
    error = winsorized.std(0) * math.sqrt(len(ordered) / (len(kept) * (len(kept) - 1)))
    center, margin = kept[0] + (kept - kept[0]).mean(0), stdtrit(len(kept) - 1, (1 + level) / 2) * error
    return Estimate(center, center - margin, center + margin)


def _median(ordered: np.ndarray, level: float) -> Estimate:
    from scipy.special import bdtr

    n, center = len(ordered), np.median(ordered, axis=0)
    # coverage[i] is that of the interval which leaves out i scores at each end, for any continuous distribution.
    coverage = 1 - 2 * bdtr(np.arange(n // 2 + 1), n, 0.5)
    k = int((coverage >= level).sum())
    if k == 0:
        _, low, high = _trimmed_mean(ordered, 0, level)
        return Estimate(center, np.minimum(low, ordered[0]), np.maximum(high, ordered[-1]))
    share = (coverage[k - 1] - level) / (coverage[k - 1] - coverage[k])
    inward = (n - k) * share / (k + (n - 2 * k) * share)
    low, high = (x[k - 1] + inward * (x[k] - x[k - 1]) for x in (ordered, ordered[::-1]))
    return Estimate(center, np.minimum(low, center), np.maximum(high, center))
