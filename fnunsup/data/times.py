"""Times and lengths of time, in whatever form they come, as numbers."""

import bisect
import datetime
import re
import statistics
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from fnunsup.data.columns import column

# Seconds, or the units of a numeric time; or a length of time, such as "10min".
Span: TypeAlias = float | str | datetime.timedelta | np.timedelta64

_GAP, _FIRST_STEPS = 5, 100
# pandas would read "1,5h" and "1 5h" as 15 hours, "P1M" as a minute, and "PT1.5H" as over five hours.
_LENGTH = re.compile(
    r"[-+]?(?:(?:\d+(?:\.\d+)?|\.\d+) ?[a-zA-Zµ]+,? ?)*(?:\d+:\d\d:\d\d(?:\.\d+)?)?"
    r"|P(?:\d+[WD])*(?:T(?:\d+[HM])*(?:\d+(?:\.\d+)?S)?)?"
)


def ticks(time: Any, rows: int | None = None) -> tuple[np.ndarray, float]:
    """The times as numbers, and how many of those make a second, or a unit of numeric time."""
    import pandas

    series, per_second = column(time, "time", rows), 1.0
    if series.dtype.kind in "mM":
        index = pandas.DatetimeIndex if series.dtype.kind == "M" else pandas.TimedeltaIndex  # which take Arrow's too
        values, per_second = index(series).as_unit("ns").asi8, 1e9
    elif series.dtype.kind in "iuf":
        values = series.array
    else:
        raise TypeError(f"`time` must hold dates or numbers, not {series.dtype}; see read_table(time=...)")
    low, high = float(values.min()), float(values.max())
    if not max(high, high - low) < (np.inf if series.dtype.kind == "f" else 2**63):
        raise ValueError("`time` has values that are infinite, or too far apart to subtract; drop the stand-ins")
    return np.asarray(values, np.float64 if series.dtype.kind == "f" else np.int64), per_second


def span(value: Span, name: str, per_second: float) -> float:
    """A length of time in ticks."""
    import pandas

    if isinstance(value, Real) and not isinstance(value, np.timedelta64):
        length = float(value) * per_second
    elif per_second == 1 or not _has_plain_units(value):
        raise TypeError(f"`{name}` must be a number, or for dates a length such as '10min', not {value!r}")
    else:
        length = pandas.Timedelta(value).as_unit("ns").value
    if not length >= 0:
        raise ValueError(f"`{name}` must not be negative or NaN, but is {value!r}")
    return length


def _has_plain_units(value: Span) -> bool:
    if isinstance(value, np.timedelta64):
        return np.datetime_data(value.dtype)[0] != "generic"
    return not isinstance(value, str) or bool(_LENGTH.fullmatch(value.strip()))


def longest_step(steps: np.ndarray, max_gap: Span | None, per_second: float) -> float | np.ndarray:
    """How long each step may be within a segment. The default looks only back, so later rows cannot change it.

    It is five times the median of the steps before, up to the first 100. The first step has none to be judged by:
    where a later median shows that the segment holds a gap, the limit is 0, so that the segment ends there.
    """
    if max_gap is not None:
        return span(max_gap, "max_gap", per_second)
    limits, longest = np.full(len(steps), longest_step_in_hindsight(steps, None, per_second)), 0.0
    seen: list[float] = []
    for i in np.flatnonzero(steps > 0)[:_FIRST_STEPS].tolist():
        step, before = float(steps[i]), _GAP * statistics.median(seen) if seen else np.inf
        bisect.insort(seen, step)
        limits[i] = 0 if longest > _GAP * statistics.median_low(seen) else before
        longest = 0 if step > limits[i] else max(longest, step)
    return limits


def longest_step_in_hindsight(steps: np.ndarray, max_gap: Span | None, per_second: float) -> float:
    """One limit for all steps, for a summary of a whole log. By default it is where `longest_step` settles."""
    if max_gap is not None:
        return span(max_gap, "max_gap", per_second)
    first = steps[steps > 0][:_FIRST_STEPS]
    return _GAP * float(np.median(first)) if len(first) else np.inf
