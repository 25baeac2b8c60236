"""The sensors and times of a log, checked, as float64 arrays."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data.times import ticks

if TYPE_CHECKING:
    from pandas import DataFrame, Series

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
    if not len(log):
        raise ValueError("`log` has no rows; pass the machine's healthy history")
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
                "read it with read_table, or make the rest missing with pandas.to_numeric(column, errors='coerce')"
            ) from None
    x[np.isinf(x)] = np.nan
    return x


def times(log: "DataFrame", time: Any) -> tuple[np.ndarray, str]:
    """The times as numbers, and their kind. Only times of one kind can be compared."""
    import pandas

    column = log[time].infer_objects()
    if column.dtype.kind not in "iufmM":
        column = _parsed(column, time)
    clock = ticks(column)[0].astype(np.float64)
    if (wrong := np.flatnonzero(np.diff(clock) < 0)).size:
        raise ValueError(
            f"{time!r} runs backwards at row {wrong[0] + 1} of `log`; sort the rows by time, give each machine its "
            "own detector, and use UTC or a time zone if the clocks go back in autumn"
        )
    if column.dtype.kind == "M":
        return clock, f"dates {'with' if pandas.DatetimeIndex(column[:1]).tz else 'without'} a time zone"
    return clock, "durations" if column.dtype.kind == "m" else "numbers"


def _parsed(column: "Series", time: Any) -> "Series":
    """Dates from text that starts with the year. Any other order of day and month would be a guess."""
    import pandas

    text = column.astype(str)
    known = text[column.notna().to_numpy()]
    zoned = known.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[-+]\d\d(?::?\d\d)?)$")
    if zoned.any() and not zoned.all():
        raise ValueError(f"{time!r} of `log` has times both with and without a time zone; convert them to one kind")
    dates = pandas.to_datetime(text, format="ISO8601", utc=bool(zoned.any()), errors="coerce")
    wrong = column.notna() & (dates.isna() | ~text.str.match(r"\d{4}-\d\d-\d\d", na=False))
    if wrong.any():
        raise TypeError(
            f"{time!r} of `log` must hold dates, numbers or text such as '2024-05-31 14:00', but has "
            f"{column.iloc[wrong.argmax()]!r}; convert it with pandas.to_datetime(column, format=...)"
        )
    return dates


def _holds_numbers(column: "Series") -> bool:
    """Text that is mostly numbers is a sensor too, so that a stray "Bad" or a decimal comma does not drop it."""
    import pandas

    if column.dtype.kind != "O" or isinstance(column.dtype, pandas.CategoricalDtype):
        return column.dtype.kind in "biuf"
    distinct = column.dropna().astype(str).drop_duplicates().head(1000).str.replace(",", ".")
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
