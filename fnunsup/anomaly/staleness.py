"""Whether a threshold still fits the scores."""

from typing import Any, NamedTuple

import numpy as np

from fnunsup import _checks
from fnunsup.anomaly import _series

_BLOCKS, _MOST_BLOCKS, _SHORTEST_BLOCK = 10, 200, 5


class Drift(NamedTuple):
    stale: bool
    p_value: float
    expected_rate: float  # of reference scores above the threshold
    observed_rate: float
    expected_high: float  # the share of reference scores above their own upper quartile
    observed_high: float


def drift(reference: Any, recent: Any, threshold: float, *, factor: float = 2.0, significance: float = 0.01) -> Drift:
    """Compare `recent` normal scores, in time order, with the `reference` ones that gave `threshold`.

    It is stale if the share of scores above it, or above the reference's upper quartile, has risen or fallen by
    more than `factor`, with p below `significance`. The quartile shows a threshold that has gone deaf, which rare
    alarms cannot. Scores come in bursts, so the permutation test swaps whole blocks, a tenth of the shorter series
    each; bursts must be shorter than those. `reference` must not be the model's training scores, which are too low.
    """
    from scipy.stats import permutation_test

    old, new = _series.numbers(reference, "reference"), _series.numbers(recent, "recent")
    _checks.within("threshold", threshold, -np.inf)
    _checks.within("factor", factor, 1)
    _checks.within("significance", significance, 0.002, 1)  # the test cannot give a smaller p
    size = min(len(old), len(new)) // _BLOCKS
    if size < _SHORTEST_BLOCK:
        raise ValueError(
            f"`reference` and `recent` have {len(old)} and {len(new)} scores; each needs {_BLOCKS * _SHORTEST_BLOCK}"
        )
    rates, p_values, stale = [], [], False
    for cut in float(threshold), np.quantile(old, 0.75, method="higher"):
        before, after = old > cut, new > cut
        blocks = _block_counts(before, size), _block_counts(after, size)
        test = permutation_test(blocks, lambda a, b, axis: a.mean(axis) - b.mean(axis), n_resamples=3999, rng=0)
        p_values.append(min(1.0, 2 * float(test.pvalue)))  # two tests
        rates += [float(before.mean()), float(after.mean())]
        stale |= p_values[-1] < significance and max(rates[-2:]) > factor * min(rates[-2:])
    return Drift(stale, min(p_values), *rates)


def _block_counts(above: np.ndarray, size: int) -> np.ndarray:
    counts = above[len(above) % size :].reshape(-1, size).sum(1).astype(float)
    return counts[np.linspace(0, len(counts) - 1, min(len(counts), _MOST_BLOCKS)).astype(int)]
