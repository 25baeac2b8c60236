"""Columns of text as numbers, under one convention for the whole file."""

import re
from typing import TYPE_CHECKING

import numpy as np

from fnunsup.data._cells import where

if TYPE_CHECKING:
    from pandas import DataFrame

_MISSING = ["", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "\\n", "-", "–", "—", "?"]
_WORDS = {
    **dict.fromkeys(_MISSING, np.nan),
    **{"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "inf": np.inf, "+inf": np.inf, "-inf": -np.inf},
}
_SPACES = " '’\u00a0\u202f"  # which group thousands, as does the mark that is not the decimal one
_OTHER = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[-+−]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_TO_PLAIN = {mark: str.maketrans(f"{mark}−", ".-", other + _SPACES) for mark, other in _OTHER.items()}


def parse(cells: "DataFrame", decimal: str | None, *, point_is_usual: bool) -> dict[str, np.ndarray]:
    """Without `decimal`, the mark is the one under which every cell is a number."""
    if not len(cells.columns):
        return {}
    if cells.shape[1] == 1 and " " in cells.columns[0] and cells.iloc[:, 0].str.contains(" ").all():
        raise ValueError("the columns seem to be separated by spaces; pass separator=' '")
    readings = {}
    for mark in decimal or ".,":
        readings[mark] = _read(cells, mark)
        if not readings[mark][1].any():
            break
    else:
        raise ValueError(_not_numbers(cells, min((wrong for _, wrong in readings.values()), key=np.sum)))
    values = readings[mark][0]
    if decimal is None and (unsure := _unsure(cells, values, mark, "." if point_is_usual else ",")).any():
        column = np.argmax(unsure.any(0))
        raise ValueError(
            f"{where(cells.iloc[:, column], unsure[:, column])} may have a decimal mark or a thousands "
            "separator, and the other numbers do not settle which; pass decimal='.' or decimal=','"
        )
    return dict(zip(cells, values.T, strict=True))


def _unsure(cells: "DataFrame", values: np.ndarray, mark: str, usual: str) -> np.ndarray:
    """The cells, such as 1,234, that are a thousand times more or less under the other mark, if it may be meant."""
    other, texts = _OTHER[mark], cells.to_numpy()
    if mark == "." and all(_number(cell, ",") is not None for cell in texts.flat):
        doubted = mark != usual or any("," in cell for cell in texts.flat)
    else:
        # One 2.5 typed among 1,234 and 2,345 must not make thousands of them. A number such as 1,234.5 does.
        grouped = [cell for cell in texts.flat if other in cell] if mark != usual else []
        doubted = bool(grouped) and all(_number(cell, other) is not None for cell in grouped)
    if not doubted:
        return np.zeros(cells.shape, bool)
    others, wrong = _read(cells, other)
    return (others != values) & ~wrong & ~np.isnan(values)


def _number(cell: str, mark: str) -> float | None:
    cell = cell.lower()
    return float(cell.translate(_TO_PLAIN[mark])) if _PATTERNS[mark].fullmatch(cell) else _WORDS.get(cell)


def _read(cells: "DataFrame", mark: str) -> tuple[np.ndarray, np.ndarray]:
    """The values, and which cells have none. Sensors repeat themselves, so each distinct cell is read once."""
    values, wrong = np.empty(cells.shape), np.empty(cells.shape, bool)
    for i, name in enumerate(cells):
        codes, distinct = cells[name].factorize()
        numbers = [_number(cell, mark) for cell in distinct]
        values[:, i], wrong[:, i] = np.array(numbers, float)[codes], np.array([n is None for n in numbers])[codes]
    return values, wrong


def _not_numbers(cells: "DataFrame", wrong: np.ndarray) -> str:
    i = np.argmax(wrong.any(0))
    column, first = cells.iloc[:, i], np.argmax(wrong[:, i])
    line = column.index[first]
    if any(_number(column.iloc[first], mark) is not None for mark in ".,"):
        cause = "has the other decimal mark; write all numbers alike, or correct `decimal`"
    elif (wrong[:, i] | (column == "")).all():
        cause = "is not a number; name the column in `time` or `text`, leave it out of `columns`, or remove its units"
    else:
        cause = f"is not a number; correct it, or pass skip=[{line}] if the line holds units, a note or totals"
    return f"{where(column, wrong[:, i])} {cause}"
