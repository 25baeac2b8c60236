"""A column of text as times, with day and month never swapped."""

import warnings
from typing import TYPE_CHECKING

import numpy as np

from fnunsup.data._cells import where

if TYPE_CHECKING:
    from pandas import Series

_UNITS = {unit: {"unit": unit} for unit in ("s", "ms", "us", "ns")} | {"excel": {"unit": "D", "origin": "1899-12-30"}}
_YEAR_LAST = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})(?!\d),?(.*)$"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_IN_WORDS = rf"(?:[a-z]+,? )?(?:{_DAY}[ /-]?{_MONTH}|{_MONTH} {_DAY}),?[ /-]?\d\d+(?![\d:])"
# A whole date in a known order. pandas would complete any other from today's date, or guess.
_PLAIN = rf"(?i)\d{{4}}[./-]\d\d?[./-]\d|\d{{8}}T|{_IN_WORDS}"
_ZONED = r"(?i):\d\d(?:[.,]\d+)? ?(?:[ap]m ?)?(?:z|utc|gmt|[-+]\d\d)|T\d{4,6}(?:z|[-+]\d\d)"


def parse(column: "Series", dayfirst: bool | None, time_format: str | None) -> np.ndarray:
    import pandas

    if time_format in _UNITS:
        numbers = pandas.to_numeric(column.str.replace(",", "."), errors="coerce")
        times = pandas.to_datetime(numbers, errors="coerce", utc=True, **_UNITS[time_format])
        times = times.dt.round("ms") if time_format == "excel" else times
    elif time_format:
        times = pandas.to_datetime(column, format=time_format, errors="coerce", utc=True)
    else:
        times = _any_spelling(column, dayfirst)
    if (wrong := times.isna().to_numpy()).any():
        line = column.index[np.argmax(wrong)]
        raise ValueError(
            f"{where(column, wrong)} is not a date{f' in the format {time_format!r}' if time_format else ''}; "
            f"correct it, pass skip=[{line}], or give `time_format`, such as '%H:%M:%S', 's' for seconds, or 'excel'"
        )
    return times.dt.tz_localize(None).dt.as_unit("ns").to_numpy()


def _any_spelling(column: "Series", dayfirst: bool | None) -> "Series":
    import pandas

    text = _year_first(column, dayfirst)
    text = text.where(text.str.match(_PLAIN), "")
    zoned = text[text != ""].str.contains(_ZONED)
    if zoned.nunique() > 1:
        odd = (zoned != zoned.iloc[0]).reindex(column.index, fill_value=False).to_numpy()
        raise ValueError(f"{where(column, odd)} and the first time do not both have a zone; give all one, or none")
    times = pandas.to_datetime(text, format="ISO8601", errors="coerce", utc=True).dt.as_unit("ns")
    # The general parser, which is slow, would also take 2024-13-01 for the 13th of January.
    others = times.isna() & ~text.str.match(r"\d{4}[./-](?:1[3-9]|[2-9]\d)")
    with warnings.catch_warnings(action="ignore"):  # about zones that it does not know, which give NaT
        times[others] = pandas.to_datetime(text[others], format="mixed", errors="coerce", utc=True).dt.as_unit("ns")
    return times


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
        if not days_lead.any() and not months_lead.any() and (first != second).any():
            raise ValueError(
                f"{where(dates, (first != second).to_numpy())} may have the day or the month first, and no other "
                "date says which; pass dayfirst=True or dayfirst=False"
            )
        dayfirst = days_lead.any()
    day, month = (parts[0], parts[1]) if dayfirst else (parts[1], parts[0])
    year = year.map(lambda digits: digits if len(digits) == 4 else ("20" if digits < "69" else "19") + digits)
    return (year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[3]).reindex(column.index).fillna(column)
