"""A column of text as times, refused where its instant is in doubt."""

import re
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple
from zoneinfo import ZoneInfoNotFoundError

import numpy as np

from fnunsup.data._csv._cells import Date, shapes, where

if TYPE_CHECKING:
    from pandas import Series

_LONGEST = 100  # characters
_UNITS = {"s": (10**9, 0), "ms": (10**6, 0), "us": (10**3, 0), "ns": (1, 0), "excel": (86_400 * 10**9, 25_569)}
_COUNT = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d\d?)?")
_NO_TIME = -(2**63)
_SHORTHANDS = {"c": "abdHMSY", "x": "mdy", "X": "HMS"}
_PERIODS = {"mbBj": "365D", "d": "31D", "HI": "1D", "M": "1h", "S": "1min"}  # after which a format's fields start anew
_LADDER = "YyG", "mbBjUWV", "djUWV", "HI", "M", "S"  # the letters that give the year, the month and so on
_WEEKDAY = r"(?i)\b(mon|tue|wed|thu|fri|sat|sun)(?:s|day|sday|nesday|rsday|urday)?\b"
_ZONE_NAME = r"(?<![A-Za-z])(?:UTC|GMT|[CEMW]ET|[EHM]ST|[A-Z][A-Za-z]+/[A-Z])"
_STANDARD_TIMES = {
    **{"WET": "Europe/Lisbon", "CET": "Europe/Paris", "MET": "Europe/Paris", "EET": "Europe/Athens"},
    **{"EST": "America/New_York", "MST": "America/Denver"},
}
_DOUBTED_YEAR = 2040
_SHORT_YEAR_LAST = r"\d{1,2}[./-] ?\d{1,2}[./-] ?\d{2}(?!\d)"
_YEAR_LAST = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})(?!\d),?(.*)$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th|\.)?"
_DAY_AND_MONTH = rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?:{_DAY}[ /-]?{_MONTH}|{_MONTH} {_DAY}(?!\d)),?[ /-]?"
_SHORT_YEAR = rf"(?i)^({_DAY_AND_MONTH})(\d\d)(?!\d)"
_DATE = rf"\d{{4}}[./-](?:0?[1-9]|1[0-2])[./-]\d\d?|\d{{8}}(?=T)|{_DAY_AND_MONTH}\d{{4}}"
_HALF_DAY = r"(?:\s?[ap]\.?m\.?)?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?|(?<=T)\d{4}(?:\d\d(?:\.\d+)?)?"
_DIGITAL_CLOCK = r"00?:00(?::00(?:\.0{1,9})?)?"  # as a shape
_ZONE = r" ?(?:z|utc|gmt|[-+](?:\d(?::[0-5]\d)?|(?:0\d|1[0-4])(?::?[0-5]\d)?))"
# A whole date in a known order, then at most a time and a zone. pandas would guess at anything else: it takes
# 2024-13-01 for a day in January and 10-30-15 for a time with a zone, and completes a date from today's.
_PLAIN = rf"(?i)^({_DATE})(?:(?:T|,? +| at | ?- ?)(?:(?:{_CLOCK}){_HALF_DAY}({_ZONE})?|\d\d?{_HALF_DAY}))?$"


class Style(NamedTuple):
    """The options of `read_table` that bear on times, and the decimal mark that goes with the separator."""

    dayfirst: bool | None
    time_format: str | None
    first_year: int | None
    decimal: str | None
    usual_decimal: str


def parse(column: "Series", style: Style) -> np.ndarray:
    import pandas

    time_format = style.time_format
    if column.dtype.kind == "M":
        times = _converted(column)
    elif time_format and (stored := np.array([type(cell) is Date for cell in column.to_numpy()])).any():
        parts = (column[stored], style._replace(time_format=None)), (column[~stored], style)
        times = pandas.concat([_from_text(*part) for part in parts if len(part[0])]).sort_index()
    else:
        times = _from_text(column, style)
    if (wrong := times.isna().to_numpy()).any():
        cause = f"is not a date{f' in the format {time_format!r}' if time_format else ''}"
        if time_format and "%Z" in time_format:
            cause += ", or is one that its zone skips or repeats when the clocks change"
        raise ValueError(
            f"{where(column, wrong)} {cause}; correct it, pass skip=[{column.index[np.argmax(wrong)]}], "
            "or give `time_format`, such as '%H:%M:%S', 's' for seconds, or 'excel'"
        )
    return times.dt.tz_localize(None).to_numpy()


def _from_text(column: "Series", style: Style) -> "Series":
    # pandas reads "now" and "today" off the clock, whatever the format.
    usable = all(len(shape) <= _LONGEST and shape not in ("now", "today") for shape in set(shapes(column.to_numpy())))
    text = column if usable else column.where((column.str.len() <= _LONGEST) & ~column.isin(["now", "today"]), "")
    if style.time_format in _UNITS:
        return _counted(text, *_UNITS[style.time_format], style)
    return _formatted(text, style.time_format, style.first_year) if style.time_format else _any_spelling(text, style)


def _refuse(column: "Series", wrong: Any, cause: str) -> None:
    if (wrong := np.asarray(wrong, bool)).any():
        raise ValueError(f"{where(column, wrong)} {cause}")


def _converted(values: "Series", **options: str) -> "Series":
    """Nanoseconds in UTC, and NaT for what they cannot hold, such as the stand-in 9999-12-31."""
    import pandas

    times = pandas.to_datetime(values, errors="coerce", utc=True, **options)
    return times.where(times.dt.year.between(1678, 2261)).dt.as_unit("ns")


def _counted(column: "Series", unit: int, origin: int, style: Style) -> "Series":
    """Numbers of a `unit` in nanoseconds, with `origin` at 1970. A float would lose the digits of a fraction."""
    import pandas

    marked = column.str.contains("[.,]")
    grouped = column.str.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}")
    if marked.any() and (grouped == marked).all():
        mark = column[marked].iloc[0][-4]
        if style.decimal is None and "," in (mark, style.usual_decimal):
            _refuse(
                column, grouped, "may have a decimal mark or a thousands separator; pass decimal='.' or decimal=','"
            )
        if style.decimal not in (None, mark):
            column = column.str.replace(mark, "")

    def nanoseconds(cell: str) -> int:
        count = round((Decimal(cell.replace(",", ".")) - origin) * unit) if _COUNT.fullmatch(cell) else _NO_TIME
        return count if abs(count) < 2**63 else _NO_TIME

    counts = np.array([nanoseconds(cell) for cell in column], np.int64)
    times = _converted(pandas.Series(counts.view("M8[ns]"), column.index))
    if not origin:
        return times
    # Excel counts a 29 February 1900 that never was, and other spreadsheets do not. Below 1 there is only a clock.
    days = (times >= "1899-12-31") & (times < "1900-03-01")
    _refuse(column, days, "is before March 1900, where spreadsheets number their days differently; write whole dates")
    _check_no_rollover(column, times.where(times < "1899-12-31"), "1D")
    return times.dt.round("ms")


def _formatted(column: "Series", time_format: str, first_year: int | None) -> "Series":
    fields = _fields(time_format)
    # With no marks between them, fields need their zeros: 2024111 is in January or in November.
    runs = re.findall(r"(?:%[YymdHIMSj])+", time_format)
    widths = (sum({"Y": 4, "j": 3}.get(field, 2) for field in run[1::2]) if run[2:] else 1 for run in runs)
    padded = column.map(re.compile("".join(rf"(?>.*?\d{{{width},}})" for width in widths)).match).notna()
    if "Z" in fields:  # pandas would take "localtime" from the machine
        padded &= column.str.contains(_ZONE_NAME)
    try:
        times = _converted(column.where(padded, ""), format=time_format)
    except ZoneInfoNotFoundError as error:
        raise ValueError(f"column {column.name!r}: {error.args[0]}; correct its capitals") from None
    if "Z" in fields:
        _check_standard_time(column, times)
    if "y" in fields:
        times = _in_century(column, times, first_year)
    if fields & set("YyG"):
        if fields & set("aA") and not fields & set("zZ"):
            _check_weekdays(column, times)
    else:
        period = next(length for own, length in _PERIODS.items() if fields & set(own))
        _check_no_rollover(column, times, period)
        if fields & set("mbB") and times.min().month < 3:
            _refuse(column, times.dt.month > 2, "has no year to say whether 29 February came before it; add the year")
    return times


def _fields(time_format: str) -> set[str]:
    """The format's letters, if it reads a time in only one way."""
    letters = re.findall("%(.)", time_format.replace("%%", ""))
    letters = list("".join(_SHORTHANDS.get(letter, letter) for letter in letters))
    fields = set(letters)
    # pandas' "mixed" would swap day and month from one line to the next.
    if not fields & set("YyG" + "".join(_PERIODS)) or len(fields) < len(letters):
        raise ValueError(
            f"`time_format` must be like '%d/%m/%Y', with each field once, or one of {list(_UNITS)}, "
            f"not {time_format!r}"
        )
    if ("I" in fields) != ("p" in fields):
        raise ValueError(
            f"`time_format` {time_format!r} would take the afternoon for the morning; use %I with %p, or %H without it"
        )
    given = "".join("x" if fields & set(own) else " " for own in _LADDER)
    if " " in given.strip() or (fields & set("aAuw") and given[2] == " "):
        raise ValueError(
            f"`time_format` {time_format!r} skips a field that the others need, such as the day for a weekday; "
            "%m is the month, and %M the minute"
        )
    return fields


def _check_standard_time(column: "Series", times: "Series") -> None:
    """In July, one program's CET is an hour ahead of UTC and another's is two."""
    for name, zone in _STANDARD_TIMES.items():
        own = times[column.str.contains(rf"\b{name}\b") & times.notna()]
        summer = [bool(time.dst()) for time in own.dt.tz_convert(zone)]
        _refuse(column[own.index], summer, "names winter time in summer; write its offset, such as +01:00, and use %z")


def _check_weekdays(column: "Series", times: "Series") -> None:
    """pandas passes over a weekday, though a wrong one shows that the day, the month or the century is misread."""
    written = column.str.extract(_WEEKDAY)[0].dropna().str.lower()
    own = times[written.index]
    wrong = own.notna() & (own.dt.day_name().str[:3].str.lower() != written)
    _refuse(column[written.index], wrong, "is not on that day of the week; correct it, `time_format` or `first_year`")


def _check_no_rollover(column: "Series", times: "Series", period: str) -> None:
    """Without its date, a clock that turns back by over half of its `period` has probably gone round."""
    import pandas

    steps = times.diff() / pandas.Timedelta(period)
    newest_first = (steps < 0).sum() > (steps > 0).sum()
    turns = (steps < -0.5) | (newest_first & (steps > 0.5))
    _refuse(column, turns, "may follow the line above, but has no whole date to say so; add the day or the year")


def _in_century(column: "Series", times: "Series", first_year: int | None) -> "Series":
    """`times` whose years had two digits, and were read as 1969 to 2068, moved into the years from `first_year`."""
    import pandas

    if first_year is None:
        known = times.dropna()
        late, in_order = times.dt.year >= _DOUBTED_YEAR, known.is_monotonic_increasing
        if not in_order or known.dt.year.min() >= _DOUBTED_YEAR:
            _refuse(column, late, "may be in this century or the last; pass `first_year`, such as 1930 or 2000")
        return times
    shifts = -((times.dt.year - first_year) // 100) * 100
    moved = times.dt.as_unit("us")
    for shift in shifts.dropna().unique():
        moved = moved.mask(shifts == shift, moved + pandas.DateOffset(years=int(shift)))
    same_day = moved.dt.day == times.dt.day  # 1900 had no 29 February
    return _converted(moved.where(same_day)) + (times - times.dt.floor("us"))


def _any_spelling(column: "Series", style: Style) -> "Series":
    if (times := _usual_spelling(column, style)) is not None:
        return times
    # pandas would read UTC+2 as POSIX does, as two hours behind UTC.
    text = _year_first(column, style.dayfirst).str.replace(r"(?i)(?:utc|gmt) ?(?=[-+]\d)", "", regex=True)
    # It would also take the century of 5-Jan-75 from today's date.
    text = text.str.replace(_SHORT_YEAR, lambda match: match[1] + _whole_year(match[2]), regex=True)
    parts = text.str.extract(_PLAIN)
    text, zoned = text.where(parts[0].notna(), ""), parts[1].notna()[parts[0].notna()]
    if zoned.nunique() > 1:
        cause = "and the first time do not both have a zone; give all one, or none"
        _refuse(column[zoned.index], zoned != zoned.iloc[0], cause)
    if zoned.any():
        _check_not_ranges(column)
    times = _converted(text, format="mixed")
    if (text != column).any():  # a year may have been completed
        short = column.str.match(_SHORT_YEAR) | column.str.match(_SHORT_YEAR_LAST)
        times = times.mask(short, _in_century(column, times.where(short), style.first_year)) if short.any() else times
    if not zoned.any() and column.iloc[0][:1].isalpha():
        _check_weekdays(column, times)
    return times


def _usual_spelling(column: "Series", style: Style) -> "Series | None":
    """The times, if all are in digits, with whole years and at most a clock. No cell then needs a look of its own."""
    cells = column.to_numpy()
    forms = set(shapes(cells))
    if all(re.fullmatch(rf"0000-00-00(?:[ T]{_DIGITAL_CLOCK})?", form) for form in forms):
        text = column
    elif all(re.fullmatch(r"0000-00-00[ T]00:00:00(?:\.0{1,9})?(?:Z|[-+]00:00)", form) for form in forms):
        if not all(re.fullmatch(_ZONE, zone) for zone in {cell[-6:] for cell in cells if cell[-1] != "Z"}):
            return None
        text = column
    elif all(re.fullmatch(rf"00?[./-]00?[./-]0000(?: {_DIGITAL_CLOCK})?", form) for form in forms):
        # Days repeat, and each is put in order once. A refusal comes from `_any_spelling`, which quotes the whole cell.
        days = [cell.partition(" ")[0] for cell in cells]
        distinct = [*dict.fromkeys(days)]
        try:
            ordered = dict(
                zip(distinct, _year_first(type(column)(distinct, dtype=object), style.dayfirst), strict=True)
            )
        except ValueError:
            return None
        pairs = zip(days, cells, strict=True)
        text = type(column)([ordered[day] + cell[len(day) :] for day, cell in pairs], column.index, object)
    else:
        return None
    times = _converted(text, format="ISO8601")
    return times if times.notna().all() else None


def _check_not_ranges(column: "Series") -> None:
    """10:00-11:00 is also ten o'clock in a zone eleven hours behind UTC."""
    parts = column.str.extract(r"(?<![\d:])(\d\d?):(\d\d) ?-(\d\d?):(\d\d)$").astype(float)
    minutes = (parts[2] - parts[0]) * 60 + parts[3] - parts[1]
    if minutes.between(1, 180).all() and (parts[2].nunique() > 1 or parts[3].nunique() > 1):
        _refuse(column, minutes > 0, "may be a stretch of time or have a zone; keep its start, or give `time_format`")


def _year_first(column: "Series", dayfirst: bool | None) -> "Series":
    """Dates such as 31/01/2024 as 2024-01-31, all read in one order."""
    parts = column.str.extract(_YEAR_LAST).dropna()
    if parts.empty:
        return column
    dates, first, second, year = column[parts.index], parts[0].astype(int), parts[1].astype(int), parts[2]
    if dayfirst is None:
        days_lead, months_lead, short = (first > 12).to_numpy(), (second > 12).to_numpy(), (year.str.len() == 2)
        if days_lead.any() and months_lead.any():
            raise ValueError(f"{where(dates, days_lead)} has the day first, but {where(dates, months_lead)} the month")
        if short.any() and not months_lead.any():
            raise ValueError(
                f"{where(dates, short.to_numpy())} may start with the day, the month or the year; "
                "pass `dayfirst` if the year is last, or else `time_format`"
            )
        marks = dates.str.extract(r"(\D)")[0]  # 13.02.2024 says nothing of 01/02/2024, which another program wrote
        if (unsure := ((first != second) & ~marks.isin(marks[days_lead | months_lead])).to_numpy()).any():
            raise ValueError(
                f"{where(dates, unsure)} may have the day or the month first, and no other date written like it "
                "says which; pass dayfirst=True or dayfirst=False"
            )
        dayfirst = days_lead.any()
    day, month = (parts[0], parts[1]) if dayfirst else (parts[1], parts[0])
    year = year.map(_whole_year)
    return (year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[3]).reindex(column.index).fillna(column)


def _whole_year(digits: str) -> str:
    """Two digits are a year from 1969 to 2068, as in `strptime`."""
    return digits if len(digits) == 4 else ("20" if digits < "69" else "19") + digits
