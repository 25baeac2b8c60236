"""Columns of text as numbers, under one convention for the whole file."""

import contextlib
import math
import re
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnunsup.data._csv._cells import ERROR, MISSING, WORDS, Number, where

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_SPACES = " '’\u00a0\u202f"  # which group thousands, as does the mark that is not the decimal one
OTHER = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[-+−]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in OTHER.items()
}
_TO_PLAIN = {mark: str.maketrans(f"{mark}−", ".-", other + _SPACES) for mark, other in OTHER.items()}
_EXACT = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX, traps=[])
SAFE_DIGITS = 15  # float64 keeps any number that has no more


class _Attempt(NamedTuple):
    values: np.ndarray  # [rows, columns]
    wrong: np.ndarray  # where a cell is neither a number nor a word for a missing one


def parse(cells: "DataFrame", decimal: str | None, *, usual: str) -> tuple["DataFrame", list[str]]:
    """The numbers without their signs, and the columns of percentages.

    Without `decimal`, the mark is the one under which every cell is a number. `usual` goes with the separator.
    """
    import pandas

    cells, signs = _unsigned(cells)
    texts = cells.to_numpy(copy=True)
    stored = np.fromiter((type(cell) is Number for cell in texts.flat), bool).reshape(texts.shape)
    written = cells.mask(stored, "") if stored.any() else cells

    def read(mark: str) -> _Attempt:
        attempt = _read(written, mark)
        attempt.values[stored] = texts[stored].astype(float)
        return attempt

    attempts = []
    for mark in decimal or ".,":
        attempts.append(read(mark))
        if not attempts[-1].wrong.any():
            break
    else:
        raise ValueError(_not_numbers(cells, min(attempts, key=lambda attempt: attempt.wrong.sum())))
    values = attempts[-1].values
    if decimal is None and _other_may_be_meant(written.to_numpy(), mark, usual):
        _check_same_values(cells, values, read(OTHER[mark]))
    texts[stored] = [cell.replace(".", mark) for cell in texts[stored]]
    for name, column, own in zip(cells, texts.T, values.T, strict=True):
        check_digits(pandas.Series(column, cells.index, object, name), own, mark)
    return pandas.DataFrame(values, columns=list(cells), copy=False), [name for name in cells if signs[name] == "%"]


def settles(cell: str, mark: str) -> bool:
    """Whether a number shows that `mark` is the decimal one, as 1.25 does and 1.250 does not."""
    return number(cell, OTHER[mark]) is None


def where_possible(cells: "DataFrame", mark: str) -> np.ndarray:
    """Columns that need not be numbers, with NaN for any other cell. Those with none at either end are left out."""
    if not cells.size:
        return np.empty(cells.shape)
    cells = _unsigned(cells)[0]
    ends = cells.iloc[np.r_[:10, -10:0] if len(cells) > 20 else slice(None)]
    counts = {own: np.isfinite(_read(ends, own).values).sum(0) for own in (mark, OTHER[mark])}
    mark = max(counts, key=lambda own: counts[own].sum())
    return _read(cells.loc[:, counts[mark] > 0], mark).values


def _unsigned(cells: "DataFrame") -> tuple["DataFrame", dict[str, str]]:
    signs = {name: _shared_sign(column) for name, column in cells.items()}
    return cells.apply(lambda column: _without(column, signs[column.name])) if any(signs.values()) else cells, signs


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
    bare = column.str.replace(rf"^([-+−]?)[{sign}]\s*|[{sign}]$", r"\1", n=1, regex=True).str.rstrip()
    return bare.where(column.str.contains(r"\d"), column)


def _other_may_be_meant(texts: np.ndarray, mark: str, usual: str) -> bool:
    """Whether the file leaves open that the other mark is the decimal one, though all cells can be read with `mark`."""
    if mark == "." and all(number(cell, ",") is not None for cell in texts.flat):
        return mark != usual or any("," in cell for cell in texts.flat)
    # One 2.5 typed among 1,234 and 2,345 must not make thousands of them. A number such as 1,234.5 does.
    grouped = [cell for cell in texts.flat if usual in cell] if mark != usual else []
    return bool(grouped) and all(number(cell, usual) is not None for cell in grouped)


def _check_same_values(cells: "DataFrame", values: np.ndarray, other: _Attempt) -> None:
    """A cell such as 1,234 is a thousand times more under one mark than under the other."""
    if (unsure := (other.values != values) & ~other.wrong & ~np.isnan(values)).any():
        i = np.argmax(unsure.any(0))
        raise ValueError(
            f"{where(cells.iloc[:, i], unsure[:, i])} may have a decimal mark or a thousands "
            "separator, and the other numbers do not settle which; pass decimal='.' or decimal=','"
        )


def check_digits(column: "Series", values: np.ndarray, mark: str) -> None:
    """No whole number may change, and no two cells that differ by more than their spelling may become one value."""
    texts, remedy = column.to_numpy(), "name the column in `text`, or leave it out of `columns`"
    lengths, starts = np.fromiter(map(len, texts), int, len(texts)), texts.astype("U1")
    padded = (starts == "0") & (lengths > 1) & (values >= 1)
    extreme = np.isinf(values) | ((values == 0) & (lengths > 5))
    ranked = np.sort(values) if (padded | extreme | (lengths > SAFE_DIGITS)).any() else values[:0]
    shared = np.isin(values, ranked[1:][ranked[1:] == ranked[:-1]])
    suspect = np.isinf(values) | ((lengths > SAFE_DIGITS) & (np.abs(values) > 2**52))
    suspect |= shared & np.isin(values, values[padded | extreme | (lengths > SAFE_DIGITS)])

    spellings: dict[float, list[str]] = {}
    for cell, value in dict(zip(texts[suspect], values[suspect].tolist(), strict=True)).items():
        if cell.lower() not in WORDS:
            spellings.setdefault(value, []).append(cell)
    for value, own in spellings.items():
        if len(own) == 1 and abs(value) <= 2**52:
            continue
        written = {cell: _EXACT.create_decimal(cell.lower().translate(_TO_PLAIN[mark])) for cell in own}
        merges = len(set(written.values())) > 1
        for cell, exact in written.items():
            whole = abs(value) > 2**52 and "e" not in cell.lower() and exact == exact.to_integral_value()
            if math.isinf(value) or ((merges or whole) and not _is_print_of(exact, value)):
                raise ValueError(f"{where(column, texts == cell)} has more digits than float64 holds; {remedy}")
        codes = [cell for cell in own if cell.isdecimal()]
        if value and len({cell.lstrip("0") for cell in codes}) < len(codes):
            raise ValueError(
                f"{where(column, texts == codes[1])} and {codes[0][:60]!r} differ only in leading zeros, which a "
                f"number loses; write them alike, {remedy}"
            )


def _is_print_of(exact: Decimal, value: float) -> bool:
    """Whether `exact` is `value` in its shortest digits, or rounded to more of them, as 0.10000000000000001 is 0.1."""
    rounded = Context(len(exact.as_tuple().digits), Emin=MIN_EMIN, Emax=MAX_EMAX).create_decimal_from_float(value)
    return exact in (Decimal(repr(value)), rounded)


def number(cell: str, mark: str) -> float | None:
    cell = cell.lower()
    return float(cell.translate(_TO_PLAIN[mark])) if _PATTERNS[mark].fullmatch(cell) else WORDS.get(cell)


def _read(cells: "DataFrame", mark: str) -> _Attempt:
    """Sensors repeat themselves, so each distinct cell is read once."""
    values, wrong = np.empty(cells.shape), np.empty(cells.shape, bool)
    for i, name in enumerate(cells):
        codes, distinct = cells[name].factorize()
        numbers, unread = _read_each(distinct.to_numpy(), mark)
        values[:, i], wrong[:, i] = numbers[codes], unread[codes]
    return _Attempt(values, wrong)


def _read_each(texts: np.ndarray, mark: str) -> _Attempt:
    joined = "".join(texts)
    if mark == "." and joined.isascii() and not joined.encode().translate(None, b"0123456789.eE+-"):
        with contextlib.suppress(ValueError):  # with only these characters, `float` takes what `number` takes
            return _Attempt(np.where(texts == "", "nan", texts).astype(float), np.zeros(len(texts), bool))
    numbers = [number(cell, mark) for cell in texts]
    return _Attempt(np.array(numbers, float), np.array([own is None for own in numbers]))


def _not_numbers(cells: "DataFrame", attempt: _Attempt) -> str:
    i = np.argmax(attempt.wrong.any(0))
    column, wrong = cells.iloc[:, i], attempt.wrong[:, i]
    first = np.argmax(wrong)
    texts = list(cells.columns[np.isnan(attempt.values).all(0) & attempt.wrong.any(0)])
    if column.iloc[first] == ERROR:
        cause = f"is an error cell, such as #DIV/0! or #N/A; correct it, or pass na_values={ERROR!r} to read it as NaN"
    elif any(number(column.iloc[first], mark) is not None for mark in ".,"):
        cause = "has the other decimal mark; write all numbers alike, or correct `decimal`"
    elif column.name in texts:
        cause = (
            f"is not a number, nor is any cell of {texts}; "
            "name each such column in `time`, `text` or `index`, leave it out of `columns`, or remove its units"
        )
    else:
        line = column.index[first]
        cause = (
            "is not a number; correct it, pass it as `na_values` if it marks a missing value, "
            f"or pass skip=[{line}] if the line holds units, a note or totals"
        )
    return f"{where(column, wrong)} {cause}"
