"""Which columns name the rows, and their cells as an index."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data._csv import _cells

if TYPE_CHECKING:
    from pandas import DataFrame, Series


def columns_of(cells: "DataFrame", order: Sequence[str], layout: _cells.Layout) -> list[str]:
    """The column without a name and those of `index`, or else a first column of names that no option speaks of."""
    if given := [*dict.fromkeys(["", *layout.row_names] if "" in cells else layout.row_names)]:
        return given
    first = order[0]
    is_free = len(order) > 1 and first in cells and layout.columns is None and layout.is_numeric(first)
    return [first] if is_free and are_names(cells[first].tolist()) else []


def are_names(cells: Sequence[str]) -> bool:
    """Whether the cells differ, none is a number or a date, and most are words: "2 bar" and "yes" are values."""
    if "" in cells or len(set(cells)) < len(cells):
        return False
    shapes = _cells.shapes(cells)
    words = {shape: shape[0].isalpha() and shape.lower() not in _cells.WORDS for shape in set(shapes)}
    return not any(map(_cells.VALUE.fullmatch, words)) and 2 * sum(map(words.__getitem__, shapes)) > len(cells)


def are_row_numbers(cells: Sequence[str]) -> bool:
    """Whether the cells count from 0, as pandas does, or from 1, as R does."""
    return any(
        cells[0] == str(first) and list(cells) == [*map(str, range(first, first + len(cells)))] for first in (0, 1)
    )


def parse(column: "Series", names: Sequence[str]) -> Any:
    """Numbers if that changes no cell, and else text. In a square table they stay text, as the column `names` are."""
    cells = _cells.text(column)
    if not _is_square(cells, names):
        for kind in np.int64, np.float64:
            with contextlib.suppress(ValueError, OverflowError):
                if [*map(str, (values := cells.astype(kind)).tolist())] == cells.tolist():
                    return values
    return cells


def only_count(column: "Series", names: Sequence[str]) -> bool:
    return are_row_numbers(cells := column.to_numpy()) and not _is_square(cells, names)


def check_filled(column: "Series") -> None:
    """With gaps, a column without a name may as well hold notes in the margin."""
    if (empty := column.to_numpy() == "").any():
        line = column.index[np.argmax(empty)]
        raise ValueError(
            f"line {line} has no row name, though the first column has no name and so holds them; "
            f"fill it in, name the column, or pass skip=[{line}]"
        )


def _is_square(cells: Sequence[str] | np.ndarray, names: Sequence[str]) -> bool:
    return len(cells) == len(names) and set(cells) == set(names)
