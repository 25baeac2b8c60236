"""Columns with one entry for each row, checked, as NumPy arrays."""

from typing import Any

import numpy as np

from fnunsup.data.arrays import check_one_per_row, to_tensor
from fnunsup.data.columns import ages, by_name, changes, column


def numbers(x: Any, name: str, rows: int | None = None, *, nan: bool = False) -> np.ndarray:
    """A float64 column, in which NaN is refused unless `nan`."""
    values = to_tensor(np.asarray(x) if isinstance(x, list | tuple) else x, name).double().numpy(force=True)
    check_one_per_row(values.shape, name, rows)
    if not nan and (wrong := np.flatnonzero(np.isnan(values))).size:
        raise ValueError(f"`{name}` is NaN in {wrong.size} rows, first in row {wrong[0]}; leave those rows out")
    return values


def flags(x: Any, name: str, rows: int | None = None) -> np.ndarray:
    values = numbers(x, name, rows)
    if (wrong := np.flatnonzero((values != 0) & (values != 1))).size:
        raise ValueError(f"`{name}` must be 0 or 1, or False or True, but row {wrong[0]} is {values[wrong[0]]:g}")
    return values == 1


def check_both_kinds(faulty: np.ndarray, purpose: str) -> None:
    if faulty.all() or not faulty.any():
        raise ValueError(f"`labels` must have both faults and normal rows {purpose}")


def groups(by: Any, rows: int, name: str = "by") -> tuple[np.ndarray, Any]:
    """Each row's group number, and a sorted pandas index of the groups. `by` is None, a column, or several by name."""
    import pandas

    if by is None:
        return np.zeros(rows, np.int64), pandas.Index(["all"])
    named = by_name(by)
    columns = [column(values, name, rows) for values in named.values()]
    codes, index = pandas.factorize(pandas.MultiIndex.from_arrays(columns) if len(named) > 1 else columns[0], sort=True)
    return codes.astype(np.int64), index.set_names(list(named))


def members(codes: np.ndarray) -> list[np.ndarray]:
    """The rows of each group, in their order."""
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def timeline(segments: Any, rows: int, name: str = "segments") -> tuple[np.ndarray, np.ndarray]:
    """An order that brings each segment's rows together, and in that order the count of rows before each in its own."""
    codes = groups(segments, rows, name)[0]
    order = np.argsort(codes, kind="stable")
    return order, ages(changes(codes[order]))


def stretches(on: np.ndarray, starts: np.ndarray, join: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The first and last row of each run of True, bridging up to `join` False rows but never one of `starts`."""
    rows = np.flatnonzero(on)
    if not rows.size:
        return rows, rows
    breaks = np.flatnonzero((np.diff(rows) > join + 1) | (np.diff(np.cumsum(starts)[rows]) > 0))
    return rows[np.r_[0, breaks + 1]], rows[np.r_[breaks, -1]]


def check_forward(clock: np.ndarray, order: np.ndarray, starts: np.ndarray) -> None:
    if (wrong := np.flatnonzero((np.diff(clock[order]) < 0) & ~starts[1:])).size:
        raise ValueError(
            f"`time` runs backwards at row {order[wrong[0] + 1]}; sort the rows by time, or say which `machine` each is"
        )
