"""Sheets and Parquet files, whose values have types, in the form that a text file is read into."""

import datetime
import numbers
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup.data._csv import _cells, _row_names

if TYPE_CHECKING:
    from pandas import DataFrame


def rows(sheets: "dict[str | int, DataFrame]", layout: _cells.Layout) -> _cells.Rows:
    """The cells of the one sheet that holds numbers or dates. Others may hold notes."""
    cells = {name: sheet.to_numpy(object, na_value=_cells.ERROR) for name, sheet in sheets.items() if sheet.size}
    tables = [name for name, own in cells.items() if any(_cells.VALUE.fullmatch(_cell(cell)) for cell in own.flat)]
    if len(tables := tables or list(cells)) > 1:
        raise ValueError(f"it has the sheets {tables}; choose one, as in sheet={tables[0]!r}")
    lines = enumerate(cells[tables[0]].tolist() if tables else [], 1)
    return _cells.checked({line: [*map(_cell, row)] for line, row in lines}, layout)


def read(frame: "DataFrame", layout: _cells.Layout) -> _cells.Table:
    """Numbers stay as they are stored. The first row is line 2, as it would be in a CSV file."""
    import pandas

    if layout.names is not None:
        if len(layout.names) != frame.shape[1]:
            raise ValueError(f"`names` has {len(layout.names)} names, but there are {frame.shape[1]} columns")
        frame = frame.set_axis(layout.names, axis=1)
    if frame.columns.nlevels > 1:
        raise ValueError("its columns have several levels of names; pass `names`")
    # A level of the index that the caller names is read as any column is.
    wanted = set(map(_cells.plain, layout.needed)) - set(map(_cells.plain, frame))
    for level, name in reversed([*enumerate(frame.index.names)]):
        if _cells.plain(name or "") in wanted:
            frame = frame.rename_axis([own or "" for own in frame.index.names]).reset_index(level)
    has_index = frame.index.names != [None] or not frame.index.equals(pandas.RangeIndex(len(frame)))
    lines = pandas.RangeIndex(2, len(frame) + 2)
    if (skipped := lines.isin(layout.skip)).any():
        frame, lines = frame[~skipped], lines[~skipped]
    if frame.empty:
        raise ValueError("the file is empty")
    order = list(_cells.respelled(dict(enumerate(frame)), layout.needed).values())
    index, frame = frame.index if has_index else None, frame.set_axis(order, axis=1).set_axis(lines)

    kinds = {name: dtype.kind for name, dtype in frame.dtypes.items()}
    numeric = [name for name in order if kinds[name] in "biuf" and name not in layout.labels]
    cells = pandas.DataFrame(index=lines)
    for name in frame.columns.difference(numeric, sort=False):
        if kinds[name] == "M" and layout.times == [name]:
            cells[name] = frame[name]
        else:
            cells[name] = pandas.Series(map(_cell, frame[name].astype(object).fillna("")), lines, object)
    names = layout.row_names if has_index else _row_names.columns_of(cells, order, layout)
    kept = {name: frame[name].array for name in names if name not in (*layout.times, *layout.texts)}
    kept |= {name: frame[name].array for name in layout.texts if kinds[name] in "OU"}
    table = frame[numeric].reset_index(drop=True)
    return _cells.Table(cells, table, table.isna().to_numpy(), order, names, kept=kept, stored_index=index)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, datetime.date):  # a day without its midnight can be joined to a column of clock times
        return _cells.Date(str(value).removesuffix(" 00:00:00"))
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool | np.bool_):
        return _cells.Number(value)
    return str(value)
