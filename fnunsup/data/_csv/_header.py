"""The line of the column names."""

import itertools
import statistics

from fnunsup.data._csv import _cells
from fnunsup.data._csv._cells import HEAD, VALUE, WORDS, Layout, Rows, plain
from fnunsup.data._csv._row_names import are_names, are_row_numbers

# At the start of a short header, these name the first column, so it is some other name that is lacking.
_LABELS = {"day", "epoch", "id", "index", "iteration", "name", "row", "sample", "step", "time", "trial"}


def find(rows: Rows, layout: Layout, content: bytes = b"") -> tuple[Rows, Layout]:
    """The rows with "" for the corner that a short header lacks, and the layout with its line."""
    if layout.names is not None:
        return rows, layout
    top = dict(itertools.islice(((line, row) for line, row in rows.items() if any(row)), HEAD))
    if line := _short_header(top, layout, content):
        return rows | {line: ["", *rows[line]]}, layout._replace(header=line)
    return rows, layout._replace(header=layout.header or _full_header(top, layout))


def _full_header(top: Rows, layout: Layout) -> int:
    """The first line with all the needed names, or else the first full line without a number or a date."""
    if found := _line_with_needed(top, layout):
        return found
    filled = {line: len(row) - row.count("") for line, row in top.items()}
    usual = max(statistics.multimode([*filled.values()][len(top) // 2 :]))
    left = min(row.index(next(filter(None, row))) for line, row in top.items() if filled[line] >= usual)
    cornered = {line for line, row in top.items() if not any(row[: left + 1])}  # above row names
    full = [line for line in top if filled[line] + (line in cornered) >= usual]
    for line, following in itertools.zip_longest(full, full[1:]):
        if not (values := _values(top[line])):
            # Text, a blank line and more text are a note and then the header. Units follow the header directly.
            if following is None or following == line + 1 or _values(top[following]):
                return line
            continue
        if line in cornered and following:
            names, below = [*filter(None, top[line])], [top[own][left] for own in full if own > line]
            if are_names(below) or are_row_numbers(below) or names == below or names == [*map(str, range(len(names)))]:
                return line
        if values == filled[line] or filled[line] > 2:  # more than a note such as "Exported: 2024-01-31"
            break
    first = next(line for line in top if filled[line] >= usual)
    if (above := first - 1) in cornered and filled[above] > 1:
        raise ValueError(
            f"found no header, since line {above} has no names above its first columns and line {first} has numbers "
            f"or dates; pass header={above} if line {above} holds the column names, with `names` if it lacks several"
        )
    raise ValueError(
        f"found no header, since line {first} has numbers or dates; pass header={first} if those are the column "
        "names, `names` if the file has none, or separator=';' for one column with decimal commas"
    )


def _short_header(top: Rows, layout: Layout, content: bytes) -> int | None:
    """The line of a header that has no cell above the row names, as R's `write.table` writes it."""
    rows = {line: _cells.trimmed(row) for line, row in top.items()}
    width = max(statistics.multimode([*map(len, rows.values())][len(rows) // 2 :]))
    named = layout.header or _line_with_needed(top, layout)
    line = named or next(line for line, row in rows.items() if len(row) >= width - 1)
    names, below = rows.get(line, []), [row for own, row in rows.items() if own > line and len(row) == width]
    if not 0 < len(names) == width - 1 or not all(names) or line + 1 not in rows or not below:
        return None
    if "" in layout.needed:
        return line
    quoted, labels_quoted = (_starts_with_quote(content, own) for own in (line, line + 1))
    is_title = not all(_values(row) or _values(row[1:]) for row in [rows[line + 1], *below[:10]])
    if not named and (is_title or (_values(names) and not quoted)):
        return None
    if width == 2 and layout.separator == "," and not labels_quoted:  # as is one column with decimal commas
        return None
    labels = [row[0] for row in below]
    is_last_unnamed = len(top[line]) >= len(top[line + 1])
    is_first_name_theirs = (
        plain(names[0]) in map(plain, layout.texts)
        and not are_row_numbers(labels)
        and all(VALUE.fullmatch(row[1]) for row in below)
    )
    look_like_labels = are_row_numbers(labels) or (width > 2 and are_names(labels))
    are_labels = labels_quoted or (look_like_labels and plain(names[0]) not in _LABELS)
    if are_labels and len(set(labels)) == len(labels) and not (is_last_unnamed or is_first_name_theirs):
        return line
    raise ValueError(
        f"line {line} has one name fewer than the lines below it have cells; pass index='' if they start with row "
        "names, add the missing name, or pass `header` or `names` if the line is a title"
    )


def _starts_with_quote(content: bytes, line: int) -> bool:
    return content.startswith(b'"', len(_cells.first_lines(content, line - 1)))


def _line_with_needed(top: Rows, layout: Layout) -> int | None:
    wanted = set(map(plain, layout.needed)) - {""}
    return next((line for line, row in top.items() if wanted <= set(map(plain, row))), None) if wanted else None


def _values(row: list[str]) -> int:
    """The numbers and dates. "NA,yes" is a row of data, though one such word can be a name, as Na is."""
    if all(cell.lower() in WORDS for cell in row):
        return len(row) - row.count("")
    return sum(bool(VALUE.fullmatch(cell)) for cell in row)
