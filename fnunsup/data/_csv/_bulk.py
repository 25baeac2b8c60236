"""Columns of plain numbers, read by pandas' C parser without making a string of each cell.

The head of the file settles the header and the names, by the rules of `_cells`. This module decides nothing itself.
At anything irregular it raises a ValueError, and the caller reads the file cell by cell, which gives the message.
"""

import functools
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fnunsup.data._csv import _cells, _header, _numbers, _row_names

if TYPE_CHECKING:
    from pandas import DataFrame

_MISSING = {spell(word) for word in _cells.MISSING for spell in (str.lower, str.upper, str.title)} | {"NaN"}
_COMMA = re.compile(r"(?m)^[-+]?[0-9]*,")  # in a number, and not in a name
_SAMPLE = 500  # cells, which show the decimal mark and the columns that hold plain numbers
_BLOCK = 1 << 18  # bytes that are searched at a time, so that they stay in the cache
_WINDOW = 32  # bytes of a cell that are compared at once
_QUOTE, _LINE_END, _SPACE, _ZERO = b'"\n 0'


class _Spans(NamedTuple):
    """Where cells lie among the bytes of the file, without their quotes."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def at(self, index: object) -> "_Spans":
        return _Spans(self.data, self.starts[index], self.lengths[index])  # type: ignore[call-overload]

    def texts(self) -> list[str]:
        return [self.data[i : i + n].tobytes().decode().strip() for i, n in zip(self.starts, self.lengths, strict=True)]


def read(content: bytes, path: Path | None, layout: _cells.Layout, decimal: str | None, usual: str) -> _cells.Table:
    """`path` is a file with that `content`, if there is one. pandas reads a file on several threads."""
    import pandas

    rows, layout = _header.find(_cells.head(content, layout), layout, content)
    width = max(map(len, rows.values()))
    last = (layout.header or 0) + len(layout.skip) + 2 + _SAMPLE // width
    sample, named = _cells.below_header({line: row for line, row in rows.items() if line <= last}, layout)
    first = sample.index[0]
    _require(layout.separator in "\t;|, " and all(line < first for line in layout.skip))
    _require(layout.separator != " " or (b"  " not in content and b"\n " not in content))  # several count as one
    start = len(_cells.first_lines(content, first - 1))
    _require(not content.startswith("\ufeff".encode(), start))  # pandas would drop it
    content = content if content.endswith(b"\n") and not content.endswith(b"\n\n") else content.rstrip(b"\n") + b"\n"
    spans = functools.cache(lambda: _spans(content, start, layout.separator, width))

    numeric = [i for i, name in named.items() if layout.is_numeric(name)]
    words = {i: _MISSING | own if (own := layout.missing.of(named[i]).words) else _MISSING for i in numeric}
    plain, mark = _plain_columns(dict(zip(numeric, sample.to_numpy().T[numeric].tolist(), strict=True)), words, decimal)
    if decimal is None and not mark == usual == ".":
        shown = sample.to_numpy()[:, plain].flat
        _require(any(_numbers.settles(cell, mark) for cell in shown) or content.find(mark.encode(), start) < 0)
    others = sorted(set(range(width)) - set(plain))
    source, above = (path, first - 1) if path else (io.BytesIO(content[start:]), 0)
    simple_lines = _simple_lines(content, start, layout.separator, width)
    shape = simple_lines or len(spans().starts), width
    spaced = not simple_lines and layout.separator != " " and content.find(b" ", start) >= 0
    table = _parsed(source, above, layout.separator, mark, {i: words[i] for i in plain}, others, spaced=spaced)
    _require(table.shape == shape)
    lines = pandas.RangeIndex(first, first + len(table))
    numbers = pandas.DataFrame(table[plain].to_numpy(copy=True), copy=False) if others else table  # in one block
    numbers.columns = [named[i] for i in plain]
    values = numbers.to_numpy().T  # a row for each column
    cells = pandas.DataFrame({i: [*map(str.strip, table[i].to_numpy())] for i in others}, lines, dtype=object)

    _check_no_row([""] * width, cells, values, plain, mark)
    if layout.names is None:
        _check_no_row(rows[layout.header or 0] + [""] * width, cells, values, plain, mark)
    empty = np.zeros(values.shape, bool)
    may_underflow = (values == 0).any() and any(content.find(e, start) >= 0 for e in (b"e", b"E"))
    # NaN, which a short line leaves too, fails the comparisons.
    if not simple_lines or may_underflow or not (values.min() >= -(2**52) and values.max() <= 2**52):
        _check_digits(spans(), plain, values, mark)
        across, down = np.unravel_index(np.flatnonzero(np.isnan(values)), values.shape)
        data, starts, lengths = spans().at((down, np.array(plain)[across]))
        empty[across, down] = (lengths == 0) | (data[starts + lengths - 1] == _SPACE)

    cells = _cells.with_names(cells, {i: name for i, name in named.items() if i in others or i >= width}, layout)
    order = list(named.values())
    row_names = _row_names.columns_of(cells, order, layout)
    for name in cells:
        if layout.is_numeric(name) and name not in row_names:  # such as yes and no, or percentages
            _require(_numbers.OTHER[mark] not in "".join(cells[name].to_numpy()))
    return _cells.Table(cells, numbers, empty.T, order, row_names, mark)


def _require(regular: object) -> None:
    if not regular:
        raise ValueError("the file must be read cell by cell")


def _simple_lines(content: bytes, start: int, separator: str, width: int) -> int:
    """The number of lines from `start` on, or 0 if the cells need a closer look, for which `_spans` must find them.

    They need one if the lines do not have `width` cells on average, or if any cell has a quote, a space, a leading
    zero or many digits.
    """
    data, lines, cells = np.frombuffer(content, np.uint8, offset=start), 0, 0
    for offset in range(0, len(data), _BLOCK):
        block = data[offset : offset + _BLOCK + _WINDOW]
        line_ends = block == _LINE_END
        near_end = ends = line_ends | (block == ord(separator))
        for places in 1, 2, 4, 8:  # SAFE_DIGITS in all
            near_end = near_end[:-places] | near_end[places:]
        padded = (block[:-1] == _ZERO) & (block[1:] - _ZERO < 10)
        padded[1:] &= ends[:-2]
        if not near_end.all() or padded[1 if offset else 0 :].any() or ((block <= _QUOTE) > ends).any():
            return 0
        lines += int(np.count_nonzero(line_ends[:_BLOCK]))
        cells += int(np.count_nonzero(ends[:_BLOCK]))
    return lines if cells == lines * width else 0


def _spans(content: bytes, start: int, separator: str, width: int) -> _Spans:
    """The cells from `start` on, [rows, width], if each row is one whole line and each quote encloses a whole cell."""
    data, quoted = np.frombuffer(content, np.uint8, offset=start), content.find(b'"', start) >= 0

    def marks(offset: int) -> tuple[np.ndarray, np.ndarray]:
        block = data[offset : offset + _BLOCK]
        found = (block == _LINE_END) | (block == ord(separator))
        places = np.flatnonzero(found | (block == _QUOTE) if quoted else found)
        return places + offset, block[places]

    ends, kinds = map(np.concatenate, zip(*map(marks, range(0, len(data), _BLOCK)), strict=True))
    rows = np.count_nonzero(kinds == _LINE_END)
    if quoted:
        quotes = ends[is_quote := kinds == _QUOTE]
        beside = data[np.r_[quotes[::2] - 1, quotes[1::2] + 1]]
        _require(((beside == _QUOTE) | (beside == _LINE_END) | (beside == ord(separator))).all())
        outside = ~(is_quote | np.logical_xor.accumulate(is_quote))
        ends, kinds = ends[outside], kinds[outside]
    _require(len(ends) == rows * width and (kinds[width - 1 :: width] == _LINE_END).all())
    starts = np.r_[-1, ends[:-1]]
    starts += 1
    lengths = np.subtract(ends, starts, out=ends)
    if quoted:
        enclosed = data[starts] == _QUOTE
        starts, lengths = starts + enclosed, lengths - 2 * enclosed
    return _Spans(data, starts.reshape(rows, width), lengths.reshape(rows, width))


def _plain_columns(
    sample: dict[int, list[str]], missing: dict[int, set[str]], decimal: str | None
) -> tuple[list[int], str]:
    """The columns whose first cells are all numbers without grouping or units, and their decimal mark."""
    mark = decimal or ("," if any(_COMMA.search("\n".join(cells)) for cells in sample.values()) else ".")
    number = re.compile(rf"[-+]?[0-9]*[{mark}]?[0-9]+(?:[eE][-+]?[0-9]+)?").fullmatch
    plain = [i for i, cells in sample.items() if all(number(cell) or cell in missing[i] for cell in cells)]
    _require(plain)
    return plain, mark


def _parsed(
    source: Path | io.BytesIO,
    above: int,
    separator: str,
    mark: str,
    missing: dict[int, set[str]],
    texts: list[int],
    *,
    spaced: bool,
) -> "DataFrame":
    import pandas

    # Before pandas 3.1, the default parser could be wrong in the last digit.
    is_exact = tuple(map(int, pandas.__version__.split(".")[:2])) >= (3, 1)
    return pandas.read_csv(
        source,
        compression=None,
        skiprows=above,
        sep=separator,
        decimal=mark,
        header=None,
        dtype=dict.fromkeys(missing, np.dtype(float)) | dict.fromkeys(texts, np.dtype(object)) if texts else float,
        na_values=_MISSING if not texts and all(own is _MISSING for own in missing.values()) else missing,
        keep_default_na=False,
        skipinitialspace=spaced,  # it slows the parser
        low_memory=len(missing) + len(texts) < 100,  # the pieces of a wide file would have too few rows
        **({} if is_exact else {"float_precision": "round_trip"}),
    )


def _check_no_row(row: list[str], cells: "DataFrame", values: np.ndarray, plain: list[int], mark: str) -> None:
    """No line may be this one, which is empty or the header, since those are left out."""
    alike = np.arange(len(cells))
    for i, column in zip(plain, values, strict=True):
        value = _numbers.number(row[i], mark)
        if value is None or not len(
            alike := alike[np.isnan(column[alike]) if np.isnan(value) else column[alike] == value]
        ):
            return
    _require(not (cells.to_numpy()[alike] == np.array([row[i] for i in cells], object)).all(1).any())


def _check_digits(spans: _Spans, plain: list[int], values: np.ndarray, mark: str) -> None:
    """Apply `_numbers.check_digits` to the few cells that it could refuse. `values` has a row for each column."""
    import pandas

    initials = spans.data[spans.starts]
    padded = (initials == _ZERO) & (spans.lengths > 1) | (initials <= _SPACE) & (spans.lengths > 0)
    unusual = padded.T[plain] & (values >= 1)
    unusual |= (spans.lengths > _numbers.SAFE_DIGITS).T[plain]
    if (zero := values == 0).any():
        unusual |= zero & (spans.lengths > 5).T[plain]
    huge = (values > 2**52) | (values < -(2**52))
    for i in np.flatnonzero((unusual | huge).any(1)):
        if huge[i].any() or not np.diff(np.sort(values[i])).all():
            column = spans.at(np.s_[:, plain[i]])
            if len(rows := _respelled(column, values[i], huge[i])):
                _numbers.check_digits(pandas.Series(column.at(rows).texts(), dtype=object), values[i, rows], mark)


def _respelled(spans: _Spans, values: np.ndarray, also: np.ndarray) -> np.ndarray:
    """The rows that spell a value otherwise than another row does, with such another, and those of `also`."""
    import pandas

    codes, distinct = pandas.factorize(values.view(np.int64))  # 0 and −0 are apart
    models = np.empty(len(distinct), int)
    models[codes[::-1]] = np.arange(len(codes))[::-1]  # the first row with each value
    data, starts, lengths = spans.data, spans.starts.copy(), spans.lengths.copy()
    size = min(_WINDOW, (lengths.max() + 7) // 8 * 8)
    _require(len(data) >= size)
    # The first bytes of each cell as a few integers, with zeros in place of those beyond its end.
    windows = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))
    masks = (255 * np.tri(size + 1, size, -1, np.uint8)).view(np.uint64)
    words = windows[starts.clip(max=len(windows) - 1)].view(np.uint64).reshape(len(starts), -1)
    words &= masks.take(lengths, 0, mode="clip")
    cut = (lengths > size) | (starts >= len(windows))
    differs = cut | cut[models][codes]
    for own in words.T:
        differs |= own != own[models][codes]
    differs[models[codes[differs]]] = differs[models[distinct << 1 == 0]] = True
    return np.flatnonzero(differs | also)
