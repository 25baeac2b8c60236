"""The cells of a text table, by column name and line number."""

import contextlib
import csv
import io
import itertools
import re
import statistics
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MISSING = ["", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "\\n", "-", "–", "—", "?"]
WORDS = {
    **dict.fromkeys(MISSING, np.nan),
    **{"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "inf": np.inf, "+inf": np.inf, "-inf": -np.inf},
}
_HEAD = 200  # lines in which to look for the separator and the header
_FIELD_LIMIT = threading.Lock()
_VALUE = re.compile(r"[-+−$€£¥]*[.,]?\d[\d\s.,:/'+\-eETZ]*[%$€£¥]?")  # a number, a date or a time
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
Rows = dict[int, list[str]]  # the stripped cells of each line


class Layout(NamedTuple):
    """The options of `read_table` that bear on the cells. `needed` has every name that the caller gave."""

    needed: Sequence[str]
    texts: Sequence[str]
    separator: str
    header: int | None
    names: Sequence[str] | None
    skip: Sequence[int]


def read(content: bytes, layout: Layout) -> "DataFrame":
    """The stripped cells. Titles, empty rows, repeated headers and unnamed columns are left out."""
    rows = _split(content.decode(), layout.separator, set(layout.skip))
    _check_shape(rows)
    layout = layout._replace(header=header_line(rows, layout))
    return with_names(*below_header(rows, layout), layout)


def head(content: bytes, layout: Layout) -> Rows:
    """Enough rows for `header_line`, or a ValueError."""
    top = first_lines(content, _HEAD + 20)
    rows = _split(top.decode(), layout.separator, set(layout.skip))
    _check_shape(rows)
    if len(top) < len(content) and sum(map(any, rows.values())) < _HEAD:
        raise ValueError("the head of the file has many empty lines")
    return rows


def first_lines(content: bytes, n: int) -> bytes:
    return b"".join(itertools.islice(io.BytesIO(content), n))


def below_header(rows: Rows, layout: Layout) -> tuple["DataFrame", dict[int, str]]:
    """The cells by line and position, and the names of the positions. `layout.header` has been found."""
    header, names = layout.header, layout.names
    empty = np.array([line for line, row in rows.items() if not any(row)], int)
    cells, widths = _padded({line: row for line, row in rows.items() if any(row)})
    if names is None:
        if header not in cells.index:
            raise ValueError(f"`header` is line {header}, which is empty or not in the file")
        top = cells.loc[header].to_numpy()
        cells, names = cells[(cells.index > header) & (cells.to_numpy() != top).any(1)], list(top)
    elif header:
        cells = cells[cells.index > header]
    if cells.empty:
        raise ValueError(f"there are no rows below the header on line {header}")
    if not "".join(cells.to_numpy()[0]).strip("-–—"):
        raise ValueError(
            f"line {cells.index[0]} has only dashes, which may be units or missing values; "
            f"write NA there, or pass skip=[{cells.index[0]}]"
        )
    named = _respelled(names, dict.fromkeys(layout.needed))
    _check_widths(widths[cells.index], named, set(layout.texts), layout.separator)
    if cells.shape[1] == 1 and len(empty := empty[(empty > (header or 0)) & (empty < cells.index[-1])]):
        raise ValueError(
            f"line {empty[0]} is empty, which in a single column may be a missing value; "
            f"write NA there, or pass skip=[{empty[0]}]"
        )
    return cells, named


def with_names(cells: "DataFrame", named: dict[int, str], layout: Layout) -> "DataFrame":
    for column in cells:
        if column not in named and any(cells[column].to_numpy()):
            _check_unnamed(cells[column], layout.header)
    return cells.reindex(columns=list(named), fill_value="").rename(columns=named)


def shapes(cells: np.ndarray) -> list[str]:
    """The cells with 0 for every digit. A column of IDs, dates or numbers has only a few distinct shapes."""
    joined = "\0".join(cells).encode(errors="replace").translate(_ZEROS).decode()
    first = joined[: len(cells[0])] if len(cells) else ""
    if joined + "\0" == (first + "\0") * len(cells):
        return [first] * len(cells)
    return own if len(own := joined.split("\0")) == len(cells) else list(cells)


def where(column: "Series", wrong: np.ndarray) -> str:
    """The first of the `wrong` cells, for a message."""
    first = int(np.argmax(wrong))
    return f"line {column.index[first]}, column {column.name!r}: {column.iloc[first][:60]!r}"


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


def in_utf8(path: Path, encoding: str | None) -> tuple[bytes, bool]:
    """The text in UTF-8 with line feeds, and whether the file itself is in UTF-8."""
    from charset_normalizer import from_bytes

    if encoding:
        try:
            return path.read_text(encoding).removeprefix("\ufeff").encode(), False
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"`encoding` {encoding!r} cannot read it ({error}); correct that, or leave it out"
            ) from None
    content, is_utf8 = path.read_bytes(), True
    if not content.isascii() or b"\0" in content:
        # With a sample of one character, the first encoding that fits wins. By looks, UTF-8's Süd can lose to SÃ¼d.
        tried = ["utf_8", "utf_16", "cp1252"]
        match = from_bytes(content, cp_isolation=tried, threshold=10, steps=1, chunk_size=1).best()
        if match is None or "\0" in str(match):
            raise ValueError("it is not text in the expected encoding; save it as CSV in UTF-8, or pass `encoding`")
        content, is_utf8 = str(match).encode(), match.encoding == "utf_8"
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content, is_utf8


def separator_of(content: bytes) -> str:
    """The mark that most lines have equally many of. A comma loses ties, since it may be a decimal mark.

    `csv.Sniffer` gives up on a short file with a title, and on a single column.
    """
    lines = re.sub(r'"[^"]*"', "", first_lines(content, _HEAD).decode()).split("\n")

    def agreeing(mark: str) -> int:
        return max(Counter(line.count(mark) for line in lines if mark in line).values(), default=0)

    best = max("\t;|,", key=agreeing)
    return best if agreeing(best) else ","


@cells_of_any_length()
def _split(content: str, separator: str, skip: set[int]) -> Rows:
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
    return {line: row for line, row in rows.items() if line not in skip}


def _check_shape(rows: Rows) -> None:
    widths = {line: len(row) for line, row in rows.items() if any(row)}
    if not widths:
        raise ValueError("the file is empty")
    widest = max(widths, key=widths.__getitem__)
    if len(widths) * widths[widest] > 10 * sum(widths.values()) + 1_000_000:  # memory would grow as the file squared
        raise ValueError(
            f"line {widest} has {widths[widest]} cells, but most have about {np.median([*widths.values()]):.0f}; "
            f"correct it, or pass skip=[{widest}]"
        )


def _padded(rows: Rows) -> tuple["DataFrame", "Series"]:
    """The rows at one width, and how many cells each had."""
    import pandas

    widths = pandas.Series([*map(len, rows.values())], index=list(rows))
    cells = np.array(list(itertools.zip_longest(*rows.values(), fillvalue="")), object)
    return pandas.DataFrame(cells.T, widths.index, dtype=object, copy=False), widths


def header_line(rows: Rows, layout: Layout) -> int | None:
    """The first line with all the needed names, or else the first full line without a number or a date."""
    if layout.header or layout.names is not None:
        return layout.header
    top = dict(itertools.islice(((line, row) for line, row in rows.items() if any(row)), _HEAD))
    if wanted := set(map(_plain, layout.needed)):
        for line, row in top.items():
            if wanted <= set(map(_plain, row)):
                return line
    filled = {line: len(row) - row.count("") for line, row in top.items()}
    usual = max(statistics.multimode([*filled.values()][len(top) // 2 :]))

    def values(line: int) -> int:
        # "NA,yes" is a row of data, though one such word can be a name, as Na is among other elements.
        if all(cell.lower() in WORDS for cell in top[line]):
            return filled[line]
        return sum(bool(_VALUE.fullmatch(cell)) for cell in top[line])

    full = [line for line, row in top.items() if filled[line] + (row[0] == "") >= usual]
    for line, following in itertools.zip_longest(full, full[1:]):
        if values(line) == 0:
            # Text, a blank line and more text are a note and then the header. Units follow the header directly.
            if following is None or following == line + 1 or values(following):
                return line
            continue
        if values(line) == filled[line] or filled[line] > 2:  # more than a note such as "Exported: 2024-01-31"
            break
    first = next(line for line in top if filled[line] >= usual)
    raise ValueError(
        f"found no header, since line {first} has numbers or dates; pass header={first} if those are the column "
        "names, `names` if the file has none, or separator=';' for one column with decimal commas"
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _respelled(names: Sequence[str], needed: Collection[str]) -> dict[int, str]:
    """The names by position, with those that the caller asked for in the caller's spelling."""
    named = {i: name for i, name in enumerate(names) if name}
    if repeated := [name for name, count in Counter(named.values()).items() if count > 1]:
        raise ValueError(f"the header has {repeated} more than once; rename them")
    exact, alike = set(named.values()), defaultdict(list)
    for i, name in named.items() if set(needed) - exact else ():
        alike[_plain(name)].append(i)
    for name in needed:
        if name not in exact:
            if len(places := alike[_plain(name)]) != 1:
                raise ValueError(f"there is no single column {name!r}; the columns are {list(named.values())}")
            if named[places[0]] in needed:
                raise ValueError(f"{named[places[0]]!r} and {name!r} are one column; name it once")
            named[places[0]] = name
    return named


def _check_widths(widths: "Series", named: dict[int, str], texts: set[str], separator: str) -> None:
    """A short line may have lost any of its cells. Spreadsheets do leave out empty ones, so it may end before text."""
    least = 1 + max((i for i, name in named.items() if name not in texts), default=0)
    if len(short := widths[widths < least]):
        raise ValueError(
            f"line {short.index[0]} has {short.iloc[0]} cells between {separator!r}, but there are {len(named)} "
            f"column names; complete it, or pass skip=[{short.index[0]}]"
        )


def _check_unnamed(column: "Series", header: int | None) -> None:
    """Such a column may hold only the row numbers that pandas and R write first."""
    cells = column.to_numpy()
    whole = column.name == 0 and all(re.fullmatch("[0-9]{1,18}", shape) for shape in set(shapes(cells)))
    if not (whole and (np.diff(cells.astype(int)) == 1).all()):
        filled = cells != ""
        raise ValueError(
            f"line {column.index[np.argmax(filled)]} has {column[filled].iloc[0][:60]!r} in column {column.name + 1}, "
            f"which has no name {f'on line {header}' if header else 'in `names`'}; name it, or quote the cell "
            "that holds a separator"
        )
