"""`na_values`: the caller's own marks of a missing value. A word matches a cell's text, and a number its value."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data._csv._cells import ERROR, Marks, Missing, plain
from fnunsup.data._csv._numbers import number

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def from_option(na_values: Any) -> Missing:
    if isinstance(na_values, Mapping):
        return Missing(_marks(()), {plain(name): _marks(own) for name, own in na_values.items()})
    return Missing(_marks(na_values), {})


def check_names(missing: Missing, names: Sequence[str]) -> None:
    if missing.by_column and (unknown := sorted(set(missing.by_column) - set(map(plain, names)))):
        raise ValueError(f"`na_values` names {unknown}, but the columns are {list(names)}")


def blanked(cells: "DataFrame", missing: Missing) -> "DataFrame":
    """The cells with NA for each mark, so that a bare -999 may stand among percentages or decimal commas."""
    if not any(any(missing.of(name)) for name in cells):
        return cells
    return cells.apply(lambda column: column.mask(is_marked(column.to_numpy(), missing.of(column.name)), "NA"))


def is_marked(cells: np.ndarray, marks: Marks) -> np.ndarray:
    # With three decimals, the mark may group thousands, so those are left to `masked`.
    spelled = [f"{value:.{n}f}" for value in marks.values for n in (0, 1, 2, 4, 5, 6) if round(value, n) == value]
    words = {*map(str.lower, marks.words), *spelled, *(cell.replace(".", ",") for cell in spelled)}
    return np.array([cell.lower() in words for cell in cells], bool)


def masked(table: "DataFrame", missing: Missing) -> "DataFrame":
    """The numbers with NaN for each mark. They are compared in their own dtype, as float32 has no exact -999.9."""
    for name in table if missing.by_column or missing.everywhere.values else ():
        for value in missing.of(name).values:
            if (found := (table[name] == value).to_numpy(bool, na_value=False)).any():
                table[name] = _with_room_for_nan(table[name]).mask(found)
    return table


def _with_room_for_nan(column: "Series") -> "Series":
    """Parquet's integers as float64, or as pandas' nullable integers if they have too many digits for that."""
    if column.dtype.kind == "f":
        return column
    floats = column.astype(float)
    return column.convert_dtypes() if floats.abs().max() >= 2**53 else floats


def _marks(given: Any) -> Marks:
    words, values = set(), []
    for mark in given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]:
        if isinstance(mark, str):
            word = mark.strip()
            words |= {word, ERROR} if word.startswith("#") else {word}  # pandas does not tell error cells apart
            read = [number(word, own) for own in ".,"] if any(map(str.isdigit, word)) else []
            values += [value for value in read if value is not None][:1]
        elif isinstance(mark, numbers.Real):
            values.append(float(mark))
        elif mark is not None:
            raise TypeError(f"`na_values` must be a number, a word, a list of them or a dict by column, not {mark!r}")
    return Marks(frozenset(words), tuple(values))
