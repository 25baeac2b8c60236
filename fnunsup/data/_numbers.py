"""Columns of text as numbers, under one convention for the whole file."""

import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnunsup.data._cells import MISSING, WORDS, where

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_SPACES = " '’\u00a0\u202f"  # which group thousands, as does the mark that is not the decimal one
_OTHER = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[-+−]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in _OTHER.items()
}
_TO_PLAIN = {mark: str.maketrans(f"{mark}−", ".-", other + _SPACES) for mark, other in _OTHER.items()}


class _Reading(NamedTuple):
    values: np.ndarray  # [rows, columns]
    wrong: np.ndarray  # where a cell is neither a number nor a word for a missing one


def parse(cells: "DataFrame", decimal: str | None, *, usual: str) -> dict[str, np.ndarray]:
    """Without `decimal`, the mark is the one under which every cell is a number. `usual` goes with the separator."""
    if not len(cells.columns):
        return {}
    signs = {name: _shared_sign(cells[name]) for name in cells}
    cells = cells.apply(lambda column: _without(column, signs[column.name]))
    if cells.shape[1] == 1 and " " in cells.columns[0] and cells.iloc[:, 0].str.contains(" ").all():
        raise ValueError("the columns seem to be separated by spaces; pass separator=' '")
    readings = []
    for mark in decimal or ".,":
        readings.append(_read(cells, mark))
        if not readings[-1].wrong.any():
            break
    else:
        raise ValueError(_not_numbers(cells, min(readings, key=lambda reading: reading.wrong.sum())))
    values = readings[-1].values
    if decimal is None and _other_may_be_meant(cells.to_numpy(), mark, usual):
        _check_same_values(cells, values, _read(cells, _OTHER[mark]))
    return {name: own / 100 if signs[name] == "%" else own for name, own in zip(cells, values.T, strict=True)}


def _shared_sign(column: "Series") -> str:
    """The per cent or currency sign that all values have, if there is one. Among others, a lone 5% is no number."""
    written = (cell for cell in column if cell.lower() not in MISSING)
    first = next(written, "")
    sign = next((sign for sign in "%$€£¥" if sign in first), "")
    return sign if sign and all(sign in cell for cell in written) else ""


def _without(column: "Series", sign: str) -> "Series":
    """Only a number loses its sign. A bare € is a unit, and $- is a spreadsheet's zero: neither is a missing value."""
    if not sign:
        return column
    bare = column.str.replace(rf"^([-+−]?)[{sign}]\s*|\s*[{sign}]$", r"\1", n=1, regex=True)
    return bare.where(column.str.contains(r"\d"), column)


def _other_may_be_meant(texts: np.ndarray, mark: str, usual: str) -> bool:
    """Whether the file leaves open that the other mark is the decimal one, though all cells can be read with `mark`."""
    if mark == "." and all(_number(cell, ",") is not None for cell in texts.flat):
        return mark != usual or any("," in cell for cell in texts.flat)
    # One 2.5 typed among 1,234 and 2,345 must not make thousands of them. A number such as 1,234.5 does.
    grouped = [cell for cell in texts.flat if usual in cell] if mark != usual else []
    return bool(grouped) and all(_number(cell, usual) is not None for cell in grouped)


def _check_same_values(cells: "DataFrame", values: np.ndarray, other: _Reading) -> None:
    """A cell such as 1,234 is a thousand times more under one mark than under the other."""
    if (unsure := (other.values != values) & ~other.wrong & ~np.isnan(values)).any():
        i = np.argmax(unsure.any(0))
        raise ValueError(
            f"{where(cells.iloc[:, i], unsure[:, i])} may have a decimal mark or a thousands "
            "separator, and the other numbers do not settle which; pass decimal='.' or decimal=','"
        )


def _number(cell: str, mark: str) -> float | None:
    cell = cell.lower()
    return float(cell.translate(_TO_PLAIN[mark])) if _PATTERNS[mark].fullmatch(cell) else WORDS.get(cell)


def _read(cells: "DataFrame", mark: str) -> _Reading:
    """Sensors repeat themselves, so each distinct cell is read once."""
    values, wrong = np.empty(cells.shape), np.empty(cells.shape, bool)
    for i, name in enumerate(cells):
        codes, distinct = cells[name].factorize()
        numbers = [_number(cell, mark) for cell in distinct]
        values[:, i], wrong[:, i] = np.array(numbers, float)[codes], np.array([n is None for n in numbers])[codes]
    return _Reading(values, wrong)


def _not_numbers(cells: "DataFrame", reading: _Reading) -> str:
    i = np.argmax(reading.wrong.any(0))
    column, wrong = cells.iloc[:, i], reading.wrong[:, i]
    first = np.argmax(wrong)
    texts = list(cells.columns[np.isnan(reading.values).all(0) & reading.wrong.any(0)])
    if any(_number(column.iloc[first], mark) is not None for mark in ".,"):
        cause = "has the other decimal mark; write all numbers alike, or correct `decimal`"
    elif column.name in texts:
        cause = (
            f"is not a number, nor is any cell of {texts}; "
            "name each such column in `time` or `text`, leave it out of `columns`, or remove its units"
        )
    else:
        line = column.index[first]
        cause = f"is not a number; correct it, or pass skip=[{line}] if the line holds units, a note or totals"
    return f"{where(column, wrong)} {cause}"
