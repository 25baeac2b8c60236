"""Estimates with confidence intervals."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fnunsup import _checks


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean(scores: ArrayLike, *, level: float = 0.95) -> Estimate:
    """The mean with Student's t interval. One score gives no interval: its ends are NaN."""
    from scipy.special import stdtrit

    _checks.within("level", level, 0, 1, open_low=True)
    values = np.asarray(scores, dtype=np.float64)
    if len(values) < 2:
        return Estimate(float(values[0]) if len(values) else math.nan, math.nan, math.nan)
    center = float(values.mean())
    margin = float(stdtrit(len(values) - 1, (1 + level) / 2) * values.std(ddof=1) / math.sqrt(len(values)))
    return Estimate(center, center - margin, center + margin)
