"""Whether a sensor's history is still on its way somewhere."""

import numpy as np

_BLOCKS = 30  # their means are nearly independent where the readings are not


def block_means(x: np.ndarray, blocks: int) -> np.ndarray:
    return np.array([block.mean() for block in np.array_split(x, blocks)])


def still_trending(x: np.ndarray, tolerance: float) -> bool:
    """Whether the readings have moved by more than `tolerance`, end beyond their earlier range, and keep their pace.

    A cycle comes back to its range, and a warm-up that is clearly slowing will stay near where it ends.
    """
    means = block_means(x - x[0], _BLOCKS)
    if np.ptp(means) <= tolerance:
        return False
    third, half = 2 * _BLOCKS // 3, _BLOCKS // 2
    means = means * np.sign(_slope(means[third:])[0])
    (whole, whole_error), (last, last_error) = _slope(means), _slope(means[third:])
    (early, early_error), (late, late_error) = _slope(means[:half]), _slope(means[half:])
    end = means[third:].mean() + last * (_BLOCKS - third - 1) / 2
    moves = last > 5 * last_error or whole > 8 * whole_error
    beyond = end > means[:third].mean() + 2.5 * means[:third].std()
    slows = last + 3 * last_error < 0.85 * whole or late + 3 * np.hypot(early_error, late_error) < 0.85 * early
    return bool(moves and beyond and not slows)


def _slope(y: np.ndarray) -> tuple[float, float]:
    """That of the least-squares line, and its standard error."""
    (slope, _), covariance = np.polyfit(np.arange(len(y)), y, 1, cov=True)
    return slope, np.sqrt(covariance[0, 0])
