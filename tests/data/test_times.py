import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnunsup.data import segments, splits

ZONED = "%Y-%m-%d %H:%M %Z"


def table(times):
    return "t;x\n" + "".join(f"{time};1\n" for time in times)


@pytest.mark.parametrize("word", ["now", "today", "Now", "yesterday", "NaT"])
@pytest.mark.parametrize(
    ("first", "time_format"), [("2024-01-31", None), ("2024-01-31", "%Y-%m-%d"), ("10:00", "%H:%M"), ("5", "s")]
)
def test_no_time_is_read_off_the_clock(read, word, first, time_format):
    with pytest.raises(ValueError, match=r"line 3.*not a date"):
        read(table([first, word]), time="t", time_format=time_format)


@pytest.mark.parametrize(
    ("times", "time_format", "message"),
    [
        (["2024-07-01 10:00 CET"], ZONED, "winter time in summer"),
        (["2024-01-01 10:00 EST", "2024-07-01 10:00 EST"], ZONED, "line 3.*winter time in summer"),
        (["2024-07-01 10:00 IST"], ZONED, "not a date"),
        (["2024-07-01 10:00 localtime"], ZONED, "not a date"),
        (["2024-07-01 10:00 Europe/BERLIN"], ZONED, "capitals"),
        (["2024-03-31 02:30 Europe/Berlin"], ZONED, "skips or repeats"),
        (["2024-10-27 02:30 Europe/Berlin"], ZONED, "skips or repeats"),
        (["23:59", "00:01"], "%H:%M", "line 3.*no whole date"),
        (["00:10", "00:05", "23:55", "23:50"], "%H:%M", "line 4.*no whole date"),
        (["Mon 10:00", "Tue 11:00"], "%a %H:%M", "skips a field"),
        (["2024-02-05"], "%Y-%M-%d", "skips a field"),
        (["Thu 01/02/2024"], "%a %m/%d/%Y", "not on that day of the week"),
        (["Tuesday, 13 Feb 2024", "Monday, 14 Feb 2024"], None, "line 3.*not on that day of the week"),
        (["Dec 31", "Jan 01"], "%b %d", "line 3.*no whole date"),
        (["Feb 28", "Mar 01"], "%b %d", "line 3.*29 February"),
        (["2024111"], "%Y%m%d", "not a date"),
        (["2024-01-01 105"], "%Y-%m-%d %H%M", "not a date"),
        (["2024-01-01 01:00"], "%Y-%m-%d %I:%M", "use %I with %p"),
        (["2024-01-01 01:00 PM"], "%Y-%m-%d %H:%M %p", "use %I with %p"),
        (["2024 2024"], "%Y %Y", "each field once"),
        (["15/03/55"], "%d/%m/%y", "this century or the last; pass `first_year`"),
        (["12/31/68", "1/1/69"], None, "line 2.*this century or the last"),
        (["5-Jan-82", "5-Jan-47", "5-Jan-99"], None, "line 3.*this century or the last"),
        (["2024-02-13 10:00-11:00", "2024-02-13 11:00-12:00"], None, "stretch of time"),
        (["2024-02-13 10:00+130"], None, "not a date"),
        (["45,322"], "excel", "thousands separator"),
        (["59"], "excel", "before March 1900"),
        (["0.99", "0.01"], "excel", "line 3.*no whole date"),
        (["inf"], "s", "not a date"),
    ],
)
def test_an_instant_in_doubt_is_refused(read, times, time_format, message):
    with pytest.raises(ValueError, match=message):
        read(table(times), time="t", time_format=time_format)


@pytest.mark.parametrize(
    ("time", "options", "expected"),
    [
        ("2024-01-01 10:00 CET", {"time_format": ZONED}, "2024-01-01 09:00"),
        ("2024-07-01 10:00 Europe/Berlin", {"time_format": ZONED}, "2024-07-01 08:00"),
        ("2024-02-13 03:00-05:00", {}, "2024-02-13 08:00"),
        ("10:30", {"time_format": "%H:%M"}, "1900-01-01 10:30"),
        ("15/03/55", {"time_format": "%d/%m/%y", "first_year": 1930}, "1955-03-15"),
        ("3/15/29 10:00:00.5", {"first_year": 1930}, "2029-03-15 10:00:00.5"),
        ("15-Mar-75", {"first_year": 2000}, "2075-03-15"),
        ("1955-03-15", {"first_year": 2000}, "1955-03-15"),
        ("1707818400.123456789", {"time_format": "s"}, "2024-02-13 10:00:00.123456789"),
        ("1707818400123456789", {"time_format": "ns"}, "2024-02-13 10:00:00.123456789"),
        ("45.322", {"time_format": "excel", "decimal": ","}, "2024-01-31"),
        ("1,250", {"time_format": "s", "decimal": ","}, "1970-01-01 00:00:01.25"),
    ],
)
def test_an_instant_that_is_settled_is_exact(read, time, options, expected):
    assert read(table([time]), time="t", **options)["t"][0] == pd.Timestamp(expected)


@pytest.mark.parametrize("gap", ["1,5h", "1 5h", "P1M", "PT1.5H", "10:30", np.timedelta64(5)])
def test_a_length_of_time_in_doubt_is_refused(gap):
    with pytest.raises(TypeError, match="`gap` must be a number, or"):
        splits.by_time(pd.date_range("2024", periods=100, freq="D"), gap=gap)


@pytest.mark.parametrize("gap", ["1.5h", "1h 30min", "90 minutes", "01:30:00", "0 days 01:30:00", "PT1H30M"])
def test_a_length_of_time_has_many_spellings(gap):
    time = pd.Timestamp("2024") + pd.to_timedelta([0, 90, 181], "min")
    assert segments(time, max_gap=gap).tolist() == [0, 0, 1]


@pytest.mark.parametrize("time", [[0, np.inf], np.array([0, 2**63 + 1], np.uint64), pd.to_datetime(["1700", "2200"])])
def test_times_that_cannot_be_subtracted_are_refused(time):
    with pytest.raises(ValueError, match="infinite, or too far apart"):
        segments(time)


@given(st.lists(st.sampled_from([0, 1, 2, 7, 60, 1000]), min_size=1, max_size=20), st.integers(1, 8))
def test_later_rows_never_change_a_segment(steps, repeats):
    time = np.cumsum([0, *np.repeat(steps, repeats)])
    whole = segments(time).tolist()
    for rows in range(1, len(time), repeats):
        assert segments(time[:rows]).tolist() == whole[:rows]


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ([0, 1, 900, 901, 902], [0, 0, 1, 1, 1]),
        ([0, 900, 901, 902, 903], [0, 0, 1, 1, 1]),
        ([0, 10, 21, 29, 40, 60], [0] * 6),
    ],
)
def test_an_early_gap_ends_a_segment_as_soon_as_it_shows(time, expected):
    assert segments(time).tolist() == expected


@pytest.mark.parametrize(
    ("time", "time_format"),
    [
        ("Thu 01/02/2024", "%a %d/%m/%Y"),
        ("Thursday, 1 Feb 2024", None),
        ("Feb 1, 2024", None),
        ("Wed, 31 Jan 2024 23:00 -0100", None),
        ("2024 032", "%Y %j"),
        ("2024-W05-4", "%G-W%V-%u"),
        ("2024-02", "%Y-%m"),
    ],
)
def test_weekdays_and_weeks_that_fit_are_read(read, time, time_format):
    assert read(table([time]), time="t", time_format=time_format)["t"][0] == pd.Timestamp("2024-02-01")
