"""A column of text as times, with day and month never swapped."""

from typing import TYPE_CHECKING

import numpy as np

from fnunsup.data._cells import where

if TYPE_CHECKING:
    from pandas import Series

_UNITS = {unit: {"unit": unit} for unit in ("s", "ms", "us", "ns")} | {"excel": {"unit": "D", "origin": "1899-12-30"}}
_YEAR_LAST = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})(?!\d),?(.*)$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th|\.)?"
_DAY_AND_MONTH = rf"(?:[a-z]+,? )?(?:{_DAY}[ /-]?{_MONTH}|{_MONTH} {_DAY}(?!\d)),?[ /-]?"
_DATE = rf"\d{{4}}[./-](?:0?[1-9]|1[0-2])[./-]\d\d?|\d{{8}}(?=T)|{_DAY_AND_MONTH}\d{{4}}"
_HALF_DAY = r"(?:\s?[ap]\.?m\.?)?"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?|(?<=T)\d{4}(?:\d\d(?:\.\d+)?)?"
_ZONE = r" ?(?:z|utc|gmt|[-+]\d\d?(?::?\d\d)?)"
# A whole date in a known order, then at most a time and a zone. pandas would guess at anything else: it takes
# 2024-13-01 for a day in January and 10-30-15 for a time with a zone, and completes a date from today's.
_PLAIN = rf"(?i)^({_DATE})(?:(?:T|,? +| at | ?- ?)(?:(?:{_CLOCK}){_HALF_DAY}({_ZONE})?|\d\d?{_HALF_DAY}))?$"


def parse(column: "Series", dayfirst: bool | None, time_format: str | None) -> np.ndarray:
    import pandas

    if time_format in _UNITS:
        numbers = pandas.to_numeric(column.str.replace(",", "."), errors="coerce")
        times = _converted(numbers, **_UNITS[time_format])
        times = times.dt.round("ms") if time_format == "excel" else times
    elif time_format:
        if "%" not in time_format:  # pandas' "mixed" would swap day and month from one line to the next
            raise ValueError(f"`time_format` must be like '%d/%m/%Y' or one of {list(_UNITS)}, not {time_format!r}")
        times = _converted(column, format=time_format)
    else:
        times = _any_spelling(column, dayfirst)
    if (wrong := times.isna().to_numpy()).any():
        line = column.index[np.argmax(wrong)]
        raise ValueError(
            f"{where(column, wrong)} is not a date{f' in the format {time_format!r}' if time_format else ''}; "
            f"correct it, pass skip=[{line}], or give `time_format`, such as '%H:%M:%S', 's' for seconds, or 'excel'"
        )
    return times.dt.tz_localize(None).to_numpy()


def _converted(values: "Series", **options: str) -> "Series":
    """Nanoseconds in UTC, and NaT for what they cannot hold, such as the stand-in 9999-12-31."""
    import pandas

    times = pandas.to_datetime(values, errors="coerce", utc=True, **options)
    return times.where(times.dt.year.between(1678, 2261)).dt.as_unit("ns")


def _any_spelling(column: "Series", dayfirst: bool | None) -> "Series":
    # pandas would read UTC+2 as POSIX does, as two hours behind UTC.
    text = _year_first(column, dayfirst).str.replace(r"(?i)(?:utc|gmt) ?(?=[-+]\d)", "", regex=True)
    # It would also take the century of 5-Jan-75 from today's date.
    text = text.str.replace(rf"(?i)^({_DAY_AND_MONTH})(\d\d)(?!\d)", lambda m: m[1] + _whole_year(m[2]), regex=True)
    parts = text.str.extract(_PLAIN)
    text, zoned = text.where(parts[0].notna(), ""), parts[1].notna()[parts[0].notna()]
    if zoned.nunique() > 1:
        odd = (zoned != zoned.iloc[0]).reindex(column.index, fill_value=False).to_numpy()
        raise ValueError(f"{where(column, odd)} and the first time do not both have a zone; give all one, or none")
    return _converted(text, format="mixed")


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
