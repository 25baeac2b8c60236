"""Whether a history is fit to set limits. Its `series` are each sensor's readings, without the missing ones."""

import math
import warnings
from typing import Any

import numpy as np

from fnunsup.data import _repeats

_BLOCKS = 30  # their means are nearly independent where the readings are not
_FEWEST = 16  # readings, even in a history that is trusted


def check_length(series: dict[Any, np.ndarray], rate: float, length: int, trust: bool) -> None:
    needed = max(2 * length, _FEWEST) if trust else max(math.ceil(5 / rate), 50 * length, 100)
    if short := {name: len(x) for name, x in series.items() if len(x) < needed}:
        remedy = "" if trust else ", raise `rate`, or accept more false alarms with trust_history=True"
        raise ValueError(
            f"the history is too short to set a threshold: at `rate`={rate:g} and `length`={length} a sensor needs "
            f"{needed} readings, but these have fewer: {short}; pass more rows, put those sensors in `ignore`{remedy}"
        )


def check_trends(series: dict[Any, np.ndarray], tolerances: np.ndarray) -> None:
    if moving := [name for name, own in zip(series, tolerances, strict=True) if _still_trending(series[name], own)]:
        raise ValueError(
            f"{moving} are still trending at the end of the history, so a threshold set now would not hold; pass "
            "history that goes on until they level off or covers two of their cycles, give them a `tolerance` above "
            "their drift, put them in `ignore`, or accept more false alarms with trust_history=True"
        )


def warn_of_faults(series: dict[Any, np.ndarray]) -> None:
    """A fault that is learnt as healthy leaves its sensor blind. It may be an idle machine, so it is not refused."""
    remedy = "make those readings NaN, or pass trust_history=True if they are healthy"
    if frozen := [name for name, x in series.items() if _repeats.frozen(x).any()]:
        warnings.warn(
            f"{frozen} look frozen in part of the history, so only a freeze four times as long will alarm; "
            f"data.audit finds the rows; {remedy}",
            stacklevel=3,
        )
    if wild := {name: float(x[np.abs(x - np.median(x)).argmax()]) for name, x in series.items() if _has_glitches(x)}:
        warnings.warn(
            f"the history has a few wild readings, such as {wild}, which widen those sensors' limits until they "
            f"miss most faults; {remedy}",
            stacklevel=3,
        )


def block_means(x: np.ndarray, blocks: int) -> np.ndarray:
    return np.array([block.mean() for block in np.array_split(x, blocks)])


def _still_trending(x: np.ndarray, tolerance: float) -> bool:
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


def _has_glitches(x: np.ndarray) -> bool:
    """Whether the furthest hundredth of the readings makes their spread over three times that of the rest."""
    squares = np.square(x - np.median(x))
    rest = squares[squares <= np.quantile(squares, 0.99)]
    return bool(0 < 9 * rest.mean() < squares.mean())


def _slope(y: np.ndarray) -> tuple[float, float]:
    """That of the least-squares line, and its standard error."""
    (slope, _), covariance = np.polyfit(np.arange(len(y)), y, 1, cov=True)
    return slope, np.sqrt(covariance[0, 0])
