"""Runs of equal readings, and when one is so long that the sensor must be frozen."""

import numpy as np

from fnunsup.data.columns import changes

_SHORTEST, _FACTOR, _FEWEST_RUNS = 10, 4, 30


def run_lengths(values: np.ndarray) -> np.ndarray:
    return np.diff(np.flatnonzero(changes(values)), append=len(values))


def longest_allowed(healthy: np.ndarray) -> float:
    """The longest run that fits these `healthy` lengths. A sensor that seldom changes may stay as long as it likes."""
    return float(_allowed(healthy.max())) if len(healthy) >= _FEWEST_RUNS else np.inf


def frozen(values: np.ndarray) -> np.ndarray:
    """Which values are in runs that the sensor's other runs do not allow. Nine in ten runs are taken to be healthy."""
    lengths = run_lengths(values)
    ranked = np.sort(lengths)
    suspects = np.arange(max(_FEWEST_RUNS, int(0.9 * len(ranked))), len(ranked))
    apart = suspects[ranked[suspects] > _allowed(ranked[suspects - 1])]
    return np.repeat(lengths >= (ranked[apart[0]] if len(apart) else np.inf), lengths)


def _allowed(longest: np.ndarray) -> np.ndarray:
    return np.maximum(_SHORTEST, _FACTOR * longest)
