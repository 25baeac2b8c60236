"""The cells of a text table, by column name and line number."""

import contextlib
import csv
import io
import itertools
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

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


def read(
    path: Path,
    needed: Sequence[str],
    texts: Sequence[str],
    separator: str | None,
    header: int | None,
    names: Sequence[str] | None,
    skip: Sequence[int],
    encoding: str | None,
) -> tuple["DataFrame", str]:
    """The stripped cells and their separator. Titles, empty rows, repeated headers and unnamed columns are left out."""
    content = _decoded(path, encoding)
    separator = separator or _separator(content)
    rows = _split(content, separator, set(skip))
    empty = np.array([line for line, row in rows.items() if not any(row)], int)
    cells, widths = _padded({line: row for line, row in rows.items() if any(row)})
    del content, rows
    if names is None:
        header = header or _header_line(cells.iloc[:_HEAD], needed)
        if header not in cells.index:
            raise ValueError(f"`header` is line {header}, which is empty or not in the file")
        top = cells.loc[header]
        cells, names = cells[(cells.index > header) & (cells != top).any(axis=1)], list(top)
    elif header:
        cells = cells[cells.index > header]
    if cells.empty:
        raise ValueError(f"there are no rows below the header on line {header}")
    if cells.iloc[0].str.fullmatch("[-–—]*").all():
        raise ValueError(
            f"line {cells.index[0]} has only dashes, which may be units or missing values; "
            f"write NA there, or pass skip=[{cells.index[0]}]"
        )
    named = _respelled(names, dict.fromkeys(needed))
    _check_widths(widths[cells.index], named, set(texts), separator)
    if cells.shape[1] == 1 and len(empty := empty[(empty > (header or 0)) & (empty < cells.index[-1])]):
        raise ValueError(
            f"line {empty[0]} is empty, which in a single column may be a missing value; "
            f"write NA there, or pass skip=[{empty[0]}]"
        )
    for column in cells.columns[(cells != "").any()].difference(list(named)):
        _check_unnamed(cells[column], header)
    return cells.reindex(columns=list(named), fill_value="").rename(columns=named), separator


def where(column: "Series", wrong: np.ndarray) -> str:
    """The first of the `wrong` cells, for a message."""
    first = int(np.argmax(wrong))
    return f"line {column.index[first]}, column {column.name!r}: {column.iloc[first][:60]!r}"


def text(column: "Series") -> np.ndarray:
    """The cells, each in its first spelling: an é is one character or two, and must not make two machines of one."""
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


def _decoded(path: Path, encoding: str | None) -> str:
    from charset_normalizer import from_path

    if encoding:
        try:
            return path.read_text(encoding).removeprefix("\ufeff")
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"`encoding` {encoding!r} cannot read it ({error}); correct that, or leave it out"
            ) from None
    # With a sample of one character, the first encoding that fits wins. By its looks, UTF-8's Süd can lose to SÃ¼d.
    match = from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10, steps=1, chunk_size=1).best()
    if match is None or "\0" in str(match):
        raise ValueError("it is not text in the expected encoding; save it as CSV in UTF-8, or pass `encoding`")
    return io.StringIO(str(match), newline=None).read()


def _separator(content: str) -> str:
    """The mark that most lines have equally many of. A comma loses ties, since it may be a decimal mark.

    `csv.Sniffer` gives up on a short file with a title, and on a single column.
    """
    lines = re.sub(r'"[^"]*"', "", "\n".join(content.split("\n", _HEAD)[:_HEAD])).split("\n")

    def agreeing(mark: str) -> int:
        return max(Counter(line.count(mark) for line in lines if mark in line).values(), default=0)

    best = max("\t;|,", key=agreeing)
    return best if agreeing(best) else ","


@cells_of_any_length()
def _split(content: str, separator: str, skip: set[int]) -> dict[int, list[str]]:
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
            rows[line], line = [cell.strip() for cell in row], reader.line_num + 1
    except csv.Error:
        raise ValueError(f"line {line} opens a quote that is never closed") from None
    return {line: row for line, row in rows.items() if line not in skip}


def _padded(rows: dict[int, list[str]]) -> tuple["DataFrame", "Series"]:
    """The rows at one width, and how many cells each had."""
    import pandas

    if not rows:
        raise ValueError("the file is empty")
    widths = pandas.Series([*map(len, rows.values())], index=list(rows))
    if len(widths) * widths.max() > 10 * widths.sum() + 1_000_000:  # memory would grow as the square of the file
        raise ValueError(
            f"line {widths.idxmax()} has {widths.max()} cells, but most have about {widths.median():.0f}; "
            f"correct it, or pass skip=[{widths.idxmax()}]"
        )
    cells = np.array(list(itertools.zip_longest(*rows.values(), fillvalue="")), object)
    return pandas.DataFrame(cells.T, widths.index, dtype=object, copy=False), widths


def _header_line(head: "DataFrame", needed: Sequence[str]) -> int:
    """The first line with all the `needed` names, or else the first full line without a number or a date."""
    filled = (head != "").sum(axis=1)
    if wanted := set(map(_plain, needed)):
        for line, row in head.iterrows():
            if wanted <= set(map(_plain, row)):
                return line
    usual = filled.iloc[len(head) // 2 :].mode().max()
    values = head.apply(lambda row: sum(bool(_VALUE.fullmatch(cell)) for cell in row), axis=1)
    # "NA,yes" is a row of data, though one such word can be a name, as Na is among other elements.
    values = values.mask(head.apply(lambda row: all(cell.lower() in WORDS for cell in row), axis=1), filled)
    full = head.index[filled + (head[0] == "") >= usual]
    for line, following in itertools.zip_longest(full, full[1:]):
        if values[line] == 0:
            # Text, a blank line and more text are a note and then the header. Units follow the header directly.
            if following is None or values[following] or following == line + 1:
                return line
            continue
        if values[line] == filled[line] or filled[line] > 2:  # more than a note such as "Exported: 2024-01-31"
            break
    first = head.index[np.argmax(filled >= usual)]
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
    for i, name in named.items():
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
    filled = (column != "").to_numpy()
    counts = column.name == 0 and column.str.fullmatch("[0-9]{1,18}").all() and (np.diff(column.astype(int)) == 1).all()
    if not counts:
        raise ValueError(
            f"line {column.index[np.argmax(filled)]} has {column[filled].iloc[0][:60]!r} in column {column.name + 1}, "
            f"which has no name {f'on line {header}' if header else 'in `names`'}; name it, or quote the cell "
            "that holds a separator"
        )
