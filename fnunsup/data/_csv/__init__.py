"""`read_table`, the one reader of users' tables.

It splits a file into cells, parses the times and the numbers, and looks for rows that are totals of others.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING

import numpy as np

from fnunsup import _checks
from fnunsup.data._csv import _bulk, _cells, _dates, _numbers, _totals

if TYPE_CHECKING:
    from pandas import DataFrame


def read_table(
    path: str | PathLike[str],
    *,
    time: str | Sequence[str] | None = None,
    text: str | Sequence[str] = (),
    columns: str | Sequence[str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    first_year: int | None = None,
    header: int | None = None,
    names: Sequence[str] | None = None,
    skip: int | Sequence[int] = (),
    totals: str = "refuse",
    encoding: str | None = None,
) -> "DataFrame":
    """A CSV or TSV file, or a memory-mapped `.npy`, as a DataFrame. What is ambiguous is refused, never guessed.

    Every column but `time` and `text` must hold numbers, and becomes float64 with NaN where a value is
    missing. A column of percentages becomes shares, and one of money loses its currency sign. Names match
    whatever their case, and come back as they are spelled in the call. A sign without a number, such as `$-`,
    is refused.

    Args:
        time: The column of dates and times. Those with a zone are given in UTC. Columns such as
            ("date", "clock") are joined into one, which has the name of the first.
        text: Columns to keep as they are written, at any length, such as a machine's name or an ID.
        columns: The columns of numbers to read, by default all the others.
        separator: By default a tab, ";", "|" or ",", whichever the lines agree on.
        decimal: "." or ",", for a file whose numbers fit both, as 1,234 does.
        dayfirst: Whether 01/02/2024 is in February, for a file in which no day is above 12.
        time_format: A `strptime` format, or for numbers "s", "ms", "us" or "ns" since 1970, or "excel".
        first_year: The first of the hundred years that two digits stand for, by default 1969.
        header: The line of the column names, from 1. By default titles above it are passed over.
        names: The column names, for a file that has none, or in place of those on line `header`.
        skip: Lines to leave out, from 1, such as a line of units.
        totals: "keep" reads a line that looks like the total or the mean of others as data. A label that most of
            its lines do not bear out, such as "Average" among grades, is always read as a category.
        encoding: By default UTF-8, UTF-16 or Windows-1252.
    """
    import pandas

    path = Path(path).expanduser()
    if decimal is not None:
        _checks.choice("decimal", decimal, (".", ","))
    if first_year is not None:
        _checks.count("first_year", first_year, 1678)
    _checks.choice("totals", totals, ("refuse", "keep"))
    times, texts, asked = _listed(time), _listed(text), _listed(columns)
    names, skipped = _listed(names) or None, np.ravel(skip).tolist()
    try:
        if path.suffix.lower() == ".npy":
            if times or texts or asked:
                raise ValueError("a .npy file is read whole, and has no `time`, `text` or `columns`")
            return _mapped(path, names)
        content, is_utf8 = _cells.in_utf8(path, encoding)
        separator = separator or _cells.separator_of(content)
        layout = _cells.Layout([*times, *texts, *asked], texts, separator, header, names, skipped)
        usual, not_numeric, chosen = "," if separator == ";" else ".", {*times, *texts}, set(asked)

        def is_numeric(name: str) -> bool:
            return name not in not_numeric and (columns is None or name in chosen)

        try:
            source = path if is_utf8 and path.is_file() else None
            cells, numbers, empty, order = _bulk.read(content, source, layout, is_numeric, decimal, usual)
        except ValueError:
            cells = _cells.read(content, layout)
            numbers, empty, order = None, np.empty((len(cells), 0), bool), list(cells)
        is_time, numeric = cells.columns.isin(times), np.array([*map(is_numeric, cells)], bool)
        for name in times[1:]:
            cells[times[0]] += " " + cells[name]
        style = _dates.Style(dayfirst, time_format, first_year, decimal, usual)
        parsed = {name: _dates.parse(cells[name], style) for name in times[:1]}
        if numbers is None:
            numbers = _numbers.parse(cells.loc[:, numeric], decimal, usual=usual)
        if totals == "refuse" and numbers.size:
            others, values = cells.loc[:, ~is_time & ~numeric], numbers.to_numpy()
            if (unread := _numbers.where_possible(others, decimal or usual)).size:
                values = np.column_stack([values, unread])
            _totals.check(np.column_stack([empty, cells.loc[:, ~is_time].to_numpy() == ""]), others, values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    parsed |= {name: _cells.text(cells[name]) for name in texts}
    table = pandas.concat([numbers, pandas.DataFrame(parsed)], axis=1) if parsed else numbers
    kept = set(table)
    order = [name for name in order if name in kept]
    return table if order == list(table) else table[order]


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _mapped(path: Path, names: Sequence[str] | None) -> "DataFrame":
    import pandas

    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError, SyntaxError, TypeError, OverflowError) as error:  # its header is Python text
        raise ValueError(f"it is no whole .npy file of numbers ({error}); write it again with numpy.save") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise ValueError(
            f"a table is [rows, columns] of numbers, but this is {array.dtype} of shape {array.shape}; "
            "open it with numpy.load(path, mmap_mode='r')"
        )
    return pandas.DataFrame(array, columns=names, copy=False)
