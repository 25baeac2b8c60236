"""The cells of a table, by column name and line number."""

import contextlib
import csv
import io
import itertools
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame, Index, Series

MISSING = ["", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "\\n", "-", "–", "—", "?"]
WORDS = {
    **dict.fromkeys(MISSING, np.nan),
    **{"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "inf": np.inf, "+inf": np.inf, "-inf": -np.inf},
}
ERROR = "#ERROR!"  # stands for any error cell of a sheet
HEAD = 200  # lines in which to look for the separator and the header
VALUE = re.compile(r"[-+−$€£¥]*[.,]?\d[\d\s.,:/'+\-eETZ]*[%$€£¥]?")  # a number, a date or a time
_FIELD_LIMIT = threading.Lock()
_SPACED_NAMES = re.compile(r'"[^"]*"(?:(?: "[^"]*")+\n|\n"[^"]*" [^\s,;|])')  # as R's write.table starts a file
_GROUPED = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
Rows = dict[int, list[str]]  # the stripped cells of each line


class Number(str):
    """A cell that the file stores as a number, so that no decimal mark applies to it."""


class Date(str):
    """A cell that the file stores as a date, so that no `time_format` applies to it."""


class Marks(NamedTuple):
    words: frozenset[str]
    values: tuple[float, ...]


class Missing(NamedTuple):
    """What `na_values` adds to the usual marks of a missing value."""

    everywhere: Marks
    by_column: Mapping[str, Marks]

    def of(self, name: str) -> Marks:
        return self.by_column.get(plain(name), self.everywhere) if self.by_column else self.everywhere


class Layout(NamedTuple):
    """The options of `read_table` that bear on the cells. The name of an unnamed column of row names is ""."""

    times: list[str]
    texts: list[str]
    row_names: list[str]
    columns: Collection[str] | None
    separator: str
    header: int | None
    names: Sequence[str] | None
    skip: Sequence[int]
    missing: Missing

    @property
    def labels(self) -> list[str]:
        return [*self.times, *self.texts, *self.row_names]

    @property
    def needed(self) -> list[str]:
        return [*self.labels, *(self.columns or ())]

    def is_numeric(self, name: str) -> bool:
        return name != "" and name not in self.labels and (self.columns is None or name in self.columns)


class Table(NamedTuple):
    """A file of any format, before its text is parsed."""

    cells: "DataFrame"  # by line, the columns that are not in `numbers`
    numbers: "DataFrame"  # those that are read already
    empty: np.ndarray  # where `numbers` had nothing
    order: list[str]  # all the names
    row_names: list[str]  # the columns that become the index
    decimal: str | None = None  # the mark that `numbers` settled
    kept: Mapping[str, Any] = {}  # columns of `cells` as the file stores them
    stored_index: "Index | None" = None


def read(rows: Rows, layout: Layout) -> "DataFrame":
    """The cells by line and name. Titles, empty rows and columns, and repeated headers are left out."""
    return with_names(*below_header(rows, layout), layout)


def split(content: bytes, layout: Layout) -> Rows:
    return checked(_split(content.decode(), layout.separator), layout)


def head(content: bytes, layout: Layout) -> Rows:
    """Enough rows to find the header in, or a ValueError."""
    rows = split(top := first_lines(content, HEAD + 20), layout)
    if len(top) < len(content) and sum(map(any, rows.values())) < HEAD:
        raise ValueError("the head of the file has many empty lines")
    return rows


def first_lines(content: bytes, n: int) -> bytes:
    return b"".join(itertools.islice(io.BytesIO(content), n))


def below_header(rows: Rows, layout: Layout) -> tuple["DataFrame", dict[int, str]]:
    """The cells by line and position, and the names of the positions. `layout.header` has been found."""
    header, names = layout.header, layout.names
    filled = {line: row for line, row in rows.items() if any(row)}
    if names is None:
        if header not in filled:
            raise ValueError(f"`header` is line {header}, which is empty or not in the file")
        names = filled[header]
        top = trimmed(names)
        filled = {line: row for line, row in filled.items() if row[0] != top[0] or trimmed(row) != top}
    if not (body := {line: row for line, row in filled.items() if line > (header or 0)}):
        raise ValueError(f"there are no rows below the header on line {header}")
    first, last = min(body), max(body)
    named = {i: name for i, name in enumerate(names) if name}
    is_marked = any(body[first][i] in layout.missing.of(name).words for i, name in named.items() if body[first][i:])
    if not "".join(body[first]).strip("-–—") and not is_marked:
        raise ValueError(
            f"line {first} has only dashes, which may be units or missing values; "
            f"pass skip=[{first}], or the dash as `na_values`"
        )
    if (left := min(named, default=0) - 1) >= 0 and any(any(row[left : left + 1]) for row in body.values()):
        named = {left: ""} | named
    named = respelled(named, layout.needed)
    if len(named) == 1 and (empty := [line for line in rows if (header or 0) < line < last and not any(rows[line])]):
        if "" not in layout.missing.of(*named.values()).words:
            raise ValueError(
                f"line {empty[0]} is empty, which in a single column may be a missing value; "
                f"pass na_values='' if it is, or else skip=[{empty[0]}]"
            )
        body = dict(sorted((body | {line: [""] * len(names) for line in empty}).items()))
    _check_widths(body, named, set(layout.texts), layout.separator)
    return _padded(body), named


def with_names(cells: "DataFrame", named: dict[int, str], layout: Layout) -> "DataFrame":
    for i in cells:
        if i not in named and (filled := cells[i].to_numpy() != "").any():
            raise ValueError(
                f"line {cells.index[np.argmax(filled)]} has {cells[i][filled].iloc[0][:60]!r} in column {i + 1}, which "
                f"has no name {f'on line {layout.header}' if layout.header else 'in `names`'}; name it, or quote the "
                "cell that holds a separator"
            )
    return cells.reindex(columns=list(named), fill_value="").rename(columns=named)


def shapes(cells: Sequence[str] | np.ndarray) -> list[str]:
    """The cells with 0 for every digit. A column of IDs, dates or numbers has only a few distinct shapes."""
    joined = "\0".join(cells).encode(errors="replace").translate(_ZEROS).decode()
    first = joined[: len(cells[0])] if len(cells) else ""
    if joined + "\0" == (first + "\0") * len(cells):
        return [first] * len(cells)
    return own if len(own := joined.split("\0")) == len(cells) else list(cells)


def where(column: "Series", wrong: np.ndarray) -> str:
    """The first of the `wrong` cells, for a message."""
    first = int(np.argmax(wrong))
    return f"line {column.index[first]}, column {column.name!r}: {str(column.iloc[first])[:60]!r}"


def text(column: "Series") -> np.ndarray:
    """The cells, each in its first spelling: an é is one character or two, and must not make two machines of one."""
    if "".join(cells := column.to_numpy()).isascii():
        return cells
    codes, distinct = column.factorize()
    first: dict[str, str] = {}
    return np.array([first.setdefault(unicodedata.normalize("NFC", cell), cell) for cell in distinct], object)[codes]


@contextlib.contextmanager
def cells_of_any_length() -> Iterator[None]:
    """`csv` has one limit on the length of a cell for the whole process."""
    with _FIELD_LIMIT:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


def separator_of(content: bytes, needed: Sequence[str]) -> str:
    """The mark that most lines have equally many of. A comma loses ties, since it may be a decimal mark.

    `csv.Sniffer` gives up on a short file with a title, and on a single column.
    """
    if _SPACED_NAMES.match(top := first_lines(content, HEAD).decode()):
        return " "
    lines = re.sub(r'"[^"]*"', "", top).split("\n")

    def agreeing(mark: str) -> int:
        return max(Counter(line.count(mark) for line in lines if mark in line).values(), default=0)

    best = max("\t;|,", key=agreeing)
    if agreeing(best):
        return best
    # Without quotes, R's table shows by its short header. A date or a number such as 1 234 567 is one cell, though.
    header, *rows = filter(None, lines) if any(lines) else [""]
    is_short = " " in header and {row.count(" ") for row in rows} == {header.count(" ") + 1}
    is_one_column = plain(header) in map(plain, needed) or all(map(_GROUPED.fullmatch, rows))
    return " " if is_short and not is_one_column else ","


@cells_of_any_length()
def _split(content: str, separator: str) -> Rows:
    """The cells of each line. `pandas.read_csv` tells neither the line nor how many cells it has."""
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError(f"`separator` must be one character, and no quote or line end, not {separator!r}")
    lines = io.StringIO(content + "\n\n").readlines()  # so that a quote left open on the last line spans lines too
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = {}, 1
    try:
        for row in reader:
            if reader.line_num > line:  # a stray quote would swallow the lines up to the next one
                next(csv.reader(lines[line - 1 : reader.line_num], reader.dialect, strict=True))
            rows[line], line = [*map(str.strip, row)], reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {line} opens a quote that is never closed") from None
    return rows


def checked(rows: Rows, layout: Layout) -> Rows:
    """The rows without those of `skip`."""
    skip = set(layout.skip)
    rows = {line: row for line, row in rows.items() if line not in skip}
    widths = {line: len(row) for line, row in rows.items() if any(row)}
    if not widths:
        raise ValueError("the file is empty")
    widest = max(widths, key=widths.__getitem__)
    if len(widths) * widths[widest] > 10 * sum(widths.values()) + 1_000_000:  # memory would grow as the file squared
        raise ValueError(
            f"line {widest} has {widths[widest]} cells, but most have about {np.median([*widths.values()]):.0f}; "
            f"correct it, or pass skip=[{widest}]"
        )
    return rows


def _padded(rows: Rows) -> "DataFrame":
    import pandas

    cells = np.array(list(itertools.zip_longest(*rows.values(), fillvalue="")), object)
    return pandas.DataFrame(cells.T, np.fromiter(rows, int), dtype=object, copy=False)


def trimmed(row: list[str]) -> list[str]:
    return row[: next(end for end in range(len(row), 0, -1) if row[end - 1])]


def plain(name: object) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", str(name))).strip().casefold()


def respelled(named: dict[int, str], wanted: Sequence[str]) -> dict[int, str]:
    """The names by position, with those that the caller asked for in the caller's spelling."""
    named, needed = dict(named), dict.fromkeys(wanted)
    if repeated := [name for name, count in Counter(named.values()).items() if count > 1]:
        raise ValueError(f"the header has {repeated} more than once; rename them")
    exact, alike = set(named.values()), defaultdict(list)
    for i, name in named.items() if set(needed) - exact else ():
        alike[plain(name)].append(i)
    for name in needed:
        if name not in exact:
            if len(places := alike[plain(name)]) != 1:
                raise ValueError(f"there is no single column {name!r}; the columns are {list(named.values())}")
            if named[places[0]] in needed:
                raise ValueError(f"{named[places[0]]!r} and {name!r} are one column; name it once")
            named[places[0]] = name
    return named


def _check_widths(rows: Rows, named: dict[int, str], texts: set[str], separator: str) -> None:
    """A short line may have lost any of its cells. Spreadsheets do leave out empty ones, so it may end before text."""
    least = 1 + max((i for i, name in named.items() if name not in texts), default=0)
    if short := next((line for line, row in rows.items() if len(row) < least), None):
        raise ValueError(
            f"line {short} has {len(rows[short])} cells between {separator!r}, but there are {len(named)} "
            f"columns; complete it, or pass skip=[{short}]"
        )
