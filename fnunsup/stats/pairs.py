"""Whether one method beats another on the same seeds."""

import math
from typing import Any, NamedTuple

import numpy as np

from fnunsup import _checks
from fnunsup.stats.intervals import as_scores, check_level, mean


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
