"""The sensors and times of a log, checked, as float64 arrays."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data.times import ticks

if TYPE_CHECKING:
    from pandas import DataFrame

RESULTS = "score", "alarm", "sensor"


def check_columns(log: Any, names: Sequence[Any]) -> None:
    import pandas

    if not isinstance(log, pandas.DataFrame):
        raise TypeError(f"`log` must be a DataFrame, not {type(log).__name__}; one row of a log is log.iloc[[i]]")
    if absent := [name for name in names if name not in log.columns]:
        hint = "; make its index a column with reset_index()" if log.index.name in absent else ""
        raise ValueError(f"`log` lacks the columns {absent}, and has {list(log.columns)}{hint}")
    if not log.columns.is_unique:
        raise ValueError(f"`log` has the column {log.columns[log.columns.duplicated()][0]!r} more than once; rename it")


def sensors_of(log: "DataFrame", time: Any, sensors: Any, ignore: Any) -> tuple[Any, ...]:
    """The columns to watch: those in `sensors`, or else all that look like readings."""
    sensors, ignore = ([own] if isinstance(own, str) else own for own in (sensors, ignore))
    check_columns(log, [time, *(() if sensors is None else sensors), *ignore])
    if time in RESULTS:
        raise ValueError(f"`time` is {time!r}, which is a column of the results; rename it")
    chosen = [name for name in log.columns.tolist() if name != time and name not in list(ignore)]
    if sensors is not None:
        chosen = [name for name in chosen if name in list(sensors)]
    else:
        chosen = _without_labels(log, [name for name in chosen if _holds_numbers(log[name])])
    if not chosen:
        raise ValueError(
            f"`log` has no sensor to watch among {list(log.columns)}; name columns of numbers in `sensors`"
        )
    return tuple(chosen)


def readings(log: "DataFrame", sensors: Sequence[Any]) -> np.ndarray:
    """[rows, sensors], with NaN for a reading that is missing or infinite."""
    x = np.empty((len(log), len(sensors)))
    for i, name in enumerate(sensors):
        try:
            if (column := log[name]).dtype.kind not in "biufO":
                raise TypeError(f"its dtype is {column.dtype}")
            x[:, i] = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the sensor {name!r} of `log` must hold numbers ({error}); "
                "make the rest missing with pandas.to_numeric(column, errors='coerce')"
            ) from None
    x[np.isinf(x)] = np.nan
    return x


def times(log: "DataFrame", time: Any) -> tuple[np.ndarray, str]:
    """The times as numbers, and their kind. Only times of one kind can be compared."""
    column = log[time].infer_objects()
    clock = ticks(column)[0].astype(np.float64)
    if (wrong := np.flatnonzero(np.diff(clock) < 0)).size:
        raise ValueError(
            f"{time!r} runs backwards at row {wrong[0] + 1} of `log`; sort the rows by time, give each machine its "
            "own detector, and use UTC or a time zone if the clocks go back in autumn"
        )
    zone = "with" if getattr(column.dtype, "tz", None) else "without"
    return clock, {"M": f"dates {zone} a time zone", "m": "durations"}.get(column.dtype.kind, "numbers")


def _holds_numbers(column: Any) -> bool:
    """Text that is mostly numbers is a sensor too, so that a stray "Bad" does not silently drop it."""
    import pandas

    if column.dtype.kind != "O" or isinstance(column.dtype, pandas.CategoricalDtype):
        return column.dtype.kind in "biuf"
    distinct = column.dropna().astype(str).drop_duplicates()[:1000]
    return len(distinct) > 2 and bool(pandas.to_numeric(distinct, errors="coerce").notna().mean() > 0.5)


def _without_labels(log: "DataFrame", names: list[Any]) -> list[Any]:
    own = {name: x[~np.isnan(x)] for name, x in zip(names, readings(log, names).T, strict=True)}
    steps = {name: np.diff(x) for name, x in own.items() if len(x) > 10}
    if counters := [name for name, step in steps.items() if step.min() >= 0 and (step > 0).mean() > 0.5]:
        raise ValueError(
            f"{counters} of `log` only ever rise, as a clock, a counter or a sensor that is still trending does; "
            "put them in `ignore`, or watch their differences"
        )
    if labels := [name for name, x in own.items() if len(x) and ((x == 0) | (x == 1)).all()]:
        warnings.warn(
            f"{labels} of `log` hold only 0 or 1, so they are taken for labels and not watched; "
            "put them in `ignore`, or name the columns to watch in `sensors`",
            stacklevel=4,
        )
    return [name for name in names if name not in labels]
