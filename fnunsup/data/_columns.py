"""Times and groups of rows, in whatever form they come, as checked arrays."""

import datetime
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

# Seconds, or the units of a numeric time; or a length of time, such as "10min".
Span: TypeAlias = float | str | datetime.timedelta | np.timedelta64


def column(values: Any, name: str, rows: int | None = None) -> Any:
    """One value for each row, none of them missing, as a pandas Series."""
    import pandas

    values = values.detach().cpu().numpy() if isinstance(values, Tensor) else values
    if np.ndim(values) != 1 or not len(values) or rows not in (None, len(values)):
        wanted = "each row" if rows is None else f"each of the {rows} rows"
        raise ValueError(f"`{name}` must have one value for {wanted}, not shape {np.shape(values)}")
    series = pandas.Series(values).reset_index(drop=True)
    if series.isna().any():
        raise ValueError(f"`{name}` is missing in row {series.isna().argmax()}; drop that row or fill it in")
    return series


def group_column(groups: Any, rows: int | None = None) -> Any:
    """As `column`. An empty name is missing too: a spreadsheet's merged cell names only its first row."""
    series = column(groups, "groups", rows)
    return column(series.mask(series.isin([""])), "groups")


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
