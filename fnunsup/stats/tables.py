"""A DataFrame as Markdown, LaTeX or CSV, in which no label is read as markup or as a formula.

An index is written only if it has a name or holds something other than row numbers.
"""

import csv
import html
import math
import re
import unicodedata
from collections.abc import Callable
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from fnunsup import _checks
from fnunsup.stats.rounding import Cell, exponent, shortened

if TYPE_CHECKING:
    from pandas import DataFrame

SETTINGS = "settings"  # in a frame's `attrs`, the columns that label its rows

_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x85\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@]")
_BOOLEAN_OR_DATE = re.compile(r"(?i)true$|false$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d")
_LATEX = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # at the start of a row, the previous row's \\ would take them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # pdfLaTeX has Greek only in mathematics, and there no omicron.
    **{
        char: "$\\" + unicodedata.name(char).split()[-1].lower().replace("lamda", "lambda") + "$"
        for char in "αβγδεζηθικλμνξπρστυφχψω"
    },
}


def to_markdown(frame: "DataFrame", *, digits: int = 4) -> str:
    """A pipe table. Numbers have `digits` significant digits, or more if a row's `low` and `high` need them."""
    header, rows = _cells(frame, digits)
    lines = [[_markdown(name) for name in header], *_formatted(header, rows, digits, _markdown)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    right = _numeric_columns(header, rows)
    lines.insert(1, ["-" * (width - 1) + (":" if r else "-") for width, r in zip(widths, right, strict=True)])
    justify = [str.rjust if r else str.ljust for r in right]
    return "".join(
        "| " + " | ".join(pad(cell, width) for pad, cell, width in zip(justify, line, widths, strict=True)) + " |\n"
        for line in lines
    )


def to_latex(frame: "DataFrame", *, digits: int = 4) -> str:
    """A `tabular` for the booktabs package, with numbers as in `to_markdown`."""
    import pandas

    header, rows = _cells(frame, digits)
    text = pandas.DataFrame(_formatted(header, rows, digits, _latex), columns=[*map(_latex, header)])
    alignment = "".join("r" if right else "l" for right in _numeric_columns(header, rows))
    return text.to_latex(index=False, escape=False, column_format=alignment)


def to_csv(frame: "DataFrame") -> str:
    """Numbers in full, and text in quotes. Text that a spreadsheet would run as a formula gets a leading '."""
    import pandas

    header, rows = _cells(frame)
    cells = [[spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    inert = pandas.DataFrame(cells, columns=[*map(spreadsheet_text, header)], dtype=object)
    return inert.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def markdown_text(text: str) -> str:
    """A paragraph or a heading, in which nothing starts a list, a heading, a rule or a block of code."""
    escaped = _markdown(text.strip()).replace("#", "\\#").replace("&\\#92;", "&#92;")
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", escaped)


def spreadsheet_text(value: Any, *, reversible: bool = False) -> str:
    """`value` as text, with a leading apostrophe if a spreadsheet would run it as a formula.

    With `reversible`, text that a spreadsheet might turn into a number, a date or a truth value gets one too, and
    `from_spreadsheet_text` gives any text back exactly.
    """
    text = str(value)
    if not reversible or not text:
        return "'" + text if _FORMULA.match(text) else text
    ending = "'" if text[-1].isspace() or text.endswith("'") else ""  # readers strip a space that ends a cell
    return text if text[0].isalpha() and not ending and not _BOOLEAN_OR_DATE.match(text) else f"'{text}{ending}"


def from_spreadsheet_text(text: str) -> str:
    return text[1:].removesuffix("'") if text.startswith("'") else text


def _cells(frame: "DataFrame", digits: int | None = None) -> tuple[list[str], list[list[Any]]]:
    """The header, and rows whose cells are int, float, str, or None where a value is missing.

    With `digits`, the long floats of settings are cut to that many, or to as many as tell them apart.
    """
    import pandas

    if not isinstance(frame, pandas.DataFrame):
        raise TypeError(f"`frame` must be a DataFrame, such as runs.summary(metric), not {type(frame).__name__}")
    settings = frame.attrs.get(SETTINGS, ()) if digits is not None else ()
    if any(name is not None for name in frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)

    def cell(value: Any) -> Any:
        if pandas.isna(value) is True:
            return None
        if isinstance(value, bool) or not isinstance(value, Real):
            return value if isinstance(value, Cell) else str(value)
        return int(value) if isinstance(value, Integral) else float(value)

    header = [" ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name in frame.columns]
    rows = [[*map(cell, row)] for row in frame.itertuples(index=False, name=None)]
    for i in (i for i, name in enumerate(header) if name in settings):
        short = shortened((row[i] for row in rows if isinstance(row[i], float)), _checks.count("digits", digits))
        for row in rows:
            row[i] = short.get(row[i], row[i]) if isinstance(row[i], float) else row[i]
    return header, rows


def _numeric_columns(header: list[str], rows: list[list[Any]]) -> list[bool]:
    return [not any(type(row[i]) is str for row in rows) for i in range(len(header))]


def _formatted(header: list[str], rows: list[list[Any]], digits: int, escape: Callable[[str], str]) -> list[list[str]]:
    lines = [_formatted_row(header, row, digits, escape) for row in rows]
    # Settings such as 0.99999 and 1 must not read alike. Unlike measurements, they are short when written in full.
    for i in range(len(header)):
        printed_as: dict[str, set[Any]] = {}
        for row, line in zip(rows, lines, strict=True):
            printed_as.setdefault(line[i], set()).add(row[i])
        for row, line in zip(rows, lines, strict=True):
            if isinstance(row[i], float) and len(printed_as[line[i]]) > 1 and float(f"{row[i]:.8g}") == row[i]:
                line[i] = f"{row[i]:.8g}"
    return lines


def _formatted_row(header: list[str], row: list[Any], digits: int, escape: Callable[[str], str]) -> list[str]:
    least = _checks.count("digits", digits)
    named = dict(zip(header, row, strict=True))
    low, high = named.get("low"), named.get("high")
    if isinstance(low, float) and isinstance(high, float) and 0 < high - low < math.inf:
        least = max(least, exponent(max(abs(low), abs(high))) - exponent(high - low) + 2)

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            whole = exponent(cell) + 1 if 1 <= abs(cell) < 1e9 else 0  # 12345.6 is 12346, not 1.235e+04
            return f"{cell:.{max(least, whole)}g}"
        return escape(cell) if isinstance(cell, str) else "" if cell is None else str(cell)

    return [*map(text, row)]


def _markdown(text: str) -> str:
    if isinstance(text, Cell):
        return str(text)
    # Renderers disagree on a backslash before a pipe, but all read an entity.
    escaped = html.escape(text, quote=False).replace("\\", "&#92;")
    return _LINE_BREAK.sub("<br>", re.sub(r"[`*_\[\]|~$]", r"\\\g<0>", escaped))


def _latex(text: str) -> str:
    if isinstance(text, Cell):
        return _latex_cell(text)
    escaped = "".join(_LATEX.get(char, char) for char in _LINE_BREAK.sub(" ", text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # no ligatures: -- is not a dash


def _latex_cell(cell: Cell) -> str:
    number, _, power = cell.number.partition("e")
    number = number.replace("-", "$-$").replace("±", r"$\pm$") + (rf"$\times$10$^{{{power}}}$" if power else "")
    note = cell.replace("**", "").removeprefix(cell.number)
    return (rf"\textbf{{{number}}}" if cell.bold else number) + note
