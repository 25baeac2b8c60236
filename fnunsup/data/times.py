"""Times and lengths of time, in whatever form they come, as numbers."""

import datetime
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from fnunsup.data.columns import column

# Seconds, or the units of a numeric time; or a length of time, such as "10min".
Span: TypeAlias = float | str | datetime.timedelta | np.timedelta64


def ticks(time: Any, rows: int | None = None) -> tuple[np.ndarray, float]:
    """The times as numbers, and how many of those make a second, or a unit of numeric time."""
    series = column(time, "time", rows)
    if series.dtype.kind in "mM":
        return series.dt.as_unit("ns").astype("int64").to_numpy(), 1e9
    if series.dtype.kind not in "iuf":
        raise TypeError(f"`time` must hold dates or numbers, not {series.dtype}; see read_table(time=...)")
    return series.to_numpy(np.float64 if series.dtype.kind == "f" else np.int64), 1


def span(value: Span, name: str, per_second: float) -> float:
    """A length of time in ticks."""
    import pandas

    if isinstance(value, Real) and not isinstance(value, np.timedelta64):
        length = float(value) * per_second
    elif per_second == 1 or (isinstance(value, str) and not any(map(str.isalpha, value)) and ":" not in value):
        raise TypeError(f"`{name}` must be a number, or for dates a length such as '10min', not {value!r}")
    else:
        length = pandas.Timedelta(value).as_unit("ns").value
    if not length >= 0:
        raise ValueError(f"`{name}` must not be negative or NaN, but is {value!r}")
    return length


def longest_step(steps: np.ndarray, max_gap: Span | None, per_second: float) -> float:
    """The longest step that is not a gap. The default is fixed by the first 100, so later rows cannot change it."""
    if max_gap is not None:
        return span(max_gap, "max_gap", per_second)
    first = steps[steps > 0][:100]
    return 5 * float(np.median(first)) if len(first) else np.inf
