"""`read_table`, the one reader of users' tables.

A file of any format becomes a `_cells.Table`. Its times and numbers are then parsed, and its rows checked for totals.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import _checks
from fnunsup.data._csv import _bulk, _cells, _dates, _files, _header, _missing, _numbers, _row_names, _stored, _totals

if TYPE_CHECKING:
    from pandas import DataFrame


def read_table(
    path: str | PathLike[str],
    *,
    time: str | Sequence[str] | None = None,
    text: str | Sequence[str] = (),
    columns: str | Sequence[str] | None = None,
    index: str | Sequence[str] | None = None,
    na_values: str | float | Sequence[str | float] | Mapping[str, Any] | None = None,
    sheet: str | int | None = None,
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
    """A CSV, TSV, gzip, Excel, Parquet or `.npy` file as a DataFrame. What is ambiguous is refused, never guessed.

    Row names become the index. Every other column but `time` and `text` must hold numbers, and becomes float64 with
    NaN where a value is missing. Parquet keeps its index and the dtypes of its numbers, and `.npy` is memory-mapped.
    A column of percentages becomes shares, and one of money loses its currency sign. Names match whatever their
    case, and come back as they are spelled in the call. A sign without a number, such as `$-`, is refused.

    Args:
        path: The file. Its suffix gives the format: `.gz`, `.xlsx`, `.xlsm`, `.parquet`, `.pq`, `.npy`, or else text.
        time: The column of dates and times. Those with a zone are given in UTC. Columns such as
            ("date", "clock") are joined into one, which has the name of the first.
        text: Columns to keep as they are written, at any length, such as a machine's name or an ID.
        columns: The columns of numbers to read, by default all the others.
        index: The columns of row names. By default it is a first column that has no name, or that holds distinct
            words. Here and in `time` and `text`, "" stands for the column without a name.
        na_values: More marks of a missing number, such as -999 or "n.d.": one, a list, or a dict of them by column.
            A number matches however it is written.
        sheet: The name of a sheet, or its position from 0, for a workbook in which several hold numbers.
        separator: By default a tab, ";", "|" or ",", whichever the lines agree on, or the space of R's `write.table`.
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

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "ions.csv").write_text(",Na,Cl\\nwell,1.5,n.d.\\nriver,0.25,3\\n")
    ...     read_table(Path(folder, "ions.csv"), na_values="n.d.")
             Na   Cl
    well   1.50  NaN
    river  0.25  3.0
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if decimal is not None:
        _checks.choice("decimal", decimal, (".", ","))
    if first_year is not None:
        _checks.count("first_year", first_year, 1678)
    _checks.choice("totals", totals, ("refuse", "keep"))
    if isinstance(sheet, bool) or not isinstance(sheet, str | int | None):
        raise TypeError(f"`sheet` must be the name or the position of one sheet, not {sheet!r}")
    if sheet is not None and suffix not in _files.EXCEL:
        raise ValueError(f"`sheet` is for Excel workbooks, but {path} does not end in {' or '.join(_files.EXCEL)}")
    layout = _cells.Layout(
        times=_listed("time", time),
        texts=_listed("text", text),
        row_names=_listed("index", index),
        columns=None if columns is None else dict.fromkeys(_listed("columns", columns)),
        separator=separator or ",",
        header=header,
        names=_listed("names", names) or None,
        skip=np.ravel(skip).tolist(),
        missing=_missing.from_option(na_values),
    )
    try:
        if suffix == ".npy":
            return _mapped(path, layout)
        if suffix in _files.PARQUET:
            table = _stored.read(_files.parquet(path), layout)
        elif suffix in _files.EXCEL:
            table = _cell_by_cell(_stored.rows(_files.sheets(path, sheet), layout), layout)
        else:
            content, source = _files.text(path, encoding)
            layout = layout._replace(separator=separator or _cells.separator_of(content, layout.needed))
            table = _from_text(content, source, layout, decimal)
        style = _dates.Style(dayfirst, time_format, first_year, decimal, _usual_decimal(layout))
        return _parsed(table, layout, style, refuse_totals=totals == "refuse")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _from_text(content: bytes, source: Path | None, layout: _cells.Layout, decimal: str | None) -> _cells.Table:
    with contextlib.suppress(ValueError):
        return _bulk.read(content, source, layout, decimal, _usual_decimal(layout))
    table = _cell_by_cell(_cells.split(content, layout), layout, content)
    name, *others = table.order
    if not others and " " in name and layout.is_numeric(name) and table.cells[name].str.contains(" ").all():
        raise ValueError("the columns seem to be separated by spaces; pass separator=' '")
    return table


def _cell_by_cell(rows: _cells.Rows, layout: _cells.Layout, content: bytes = b"") -> _cells.Table:
    import pandas

    cells = _cells.read(*_header.find(rows, layout, content))
    numbers, order = pandas.DataFrame(index=range(len(cells))), list(cells)
    return _cells.Table(
        cells, numbers, np.empty(numbers.shape, bool), order, _row_names.columns_of(cells, order, layout)
    )


def _parsed(table: _cells.Table, layout: _cells.Layout, style: _dates.Style, *, refuse_totals: bool) -> "DataFrame":
    import pandas

    cells, times, missing = table.cells, layout.times, layout.missing
    _missing.check_names(missing, table.order)
    for name in times[1:]:
        cells[times[0]] += " " + cells[name]
    labels = {name: _dates.parse(cells[name], style) for name in times[:1]}

    numbers = table.numbers
    percentages: list[str] = []
    if numeric := [name for name in cells if layout.is_numeric(name) and name not in table.row_names]:
        written = _missing.blanked(cells[numeric], missing)
        more, percentages = _numbers.parse(written, table.decimal or style.decimal, usual=style.usual_decimal)
        numbers = pandas.concat([numbers, more], axis=1) if numbers.size else more
    numbers = _missing.masked(numbers, missing)
    for name in percentages:
        numbers[name] /= 100
    if refuse_totals and numbers.size:
        _check_totals(table, numbers, cells.drop(columns=times), style.decimal or style.usual_decimal)

    row_names, names = table.row_names, [name for name in table.order if name not in table.row_names]
    if "" in row_names and "" not in layout.needed:
        _row_names.check_filled(cells[""])
        if _row_names.only_count(cells[""], names):
            row_names = row_names[1:]
    for name in layout.texts:
        labels[name] = table.kept[name] if name in table.kept else _cells.text(cells[name])
        if marks := missing.by_column.get(_cells.plain(name)):
            labels[name] = pandas.Series(labels[name]).mask(_missing.is_marked(cells[name].to_numpy(), marks))
    for name in set(row_names) - set(labels):
        labels[name] = table.kept[name] if name in table.kept else _row_names.parse(cells[name], names)

    found = pandas.concat([numbers, pandas.DataFrame(labels)], axis=1) if labels else numbers
    order = [name for name in table.order if name in labels or (name in numbers and layout.is_numeric(name))]
    found = found if order == list(found) else found[order]
    if table.stored_index is not None:
        found.index = table.stored_index
    if row_names:
        found = found.set_index(row_names, append=table.stored_index is not None)
        found.index.names = [None if name == "" else name for name in found.index.names]
    return found


def _check_totals(table: _cells.Table, numbers: "DataFrame", cells: "DataFrame", mark: str) -> None:
    """Columns that are not read count too: a total shows in them as well, and its label is among them."""
    import pandas

    labels, values = cells.loc[:, ~cells.columns.isin(numbers.columns)], numbers.to_numpy(float, na_value=np.nan)
    if (unread := _numbers.where_possible(labels.loc[:, ~labels.columns.isin(table.row_names)], mark)).size:
        values = np.column_stack([values, unread])
    texts = labels.to_numpy()
    if table.stored_index is not None and table.stored_index.dtype.kind in "OU":
        texts = np.column_stack([texts, np.array([*map(str, table.stored_index)], object)])
    empty = np.column_stack([table.empty, cells.to_numpy() == ""]) if cells.size else table.empty
    _totals.check(empty, pandas.DataFrame(texts, cells.index, dtype=object), values)


def _usual_decimal(layout: _cells.Layout) -> str:
    return "," if layout.separator == ";" else "."


def _listed(option: str, names: str | Sequence[str] | None) -> list[str]:
    if not isinstance(names, Iterable | None):
        raise TypeError(f"`{option}` must be a column's name or a list of names, not {names!r}")
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _mapped(path: Path, layout: _cells.Layout) -> "DataFrame":
    import pandas

    if layout.needed:
        raise ValueError("a .npy file is read whole, and has no `time`, `text`, `index` or `columns`")
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, TokenError, SyntaxError, TypeError, OverflowError) as error:  # its header is Python text
        raise ValueError(f"it is no whole .npy file of numbers ({error}); write it again with numpy.save") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise ValueError(
            f"a table is [rows, columns] of numbers, but this is {array.dtype} of shape {array.shape}; "
            "open it with numpy.load(path, mmap_mode='r')"
        )
    table = pandas.DataFrame(array, columns=layout.names, copy=False)
    _missing.check_names(layout.missing, list(table))
    return _missing.masked(table, layout.missing)
