import csv
import mmap
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup.data import read_table

TIMES = pd.to_datetime(["2024-02-01 09:05:00", "2024-02-12 13:00:30", "2024-02-13 00:00:00"]).as_unit("ns")
EXPECTED = pd.DataFrame(
    {"time": TIMES, "machine": ["007", "Süd, 2", "NA"], "flow": [1234.5, -0.25, np.nan], "fault": [0.0, 1.0, 0.0]}
)
CLEAN = """time,machine,flow,fault
2024-02-01 09:05:00,007,1234.5,0
2024-02-12 13:00:30,"Süd, 2",-0.25,1
2024-02-13 00:00:00,NA,,0
"""
GERMAN = """time;machine;flow;fault
01.02.2024 09:05;007;1.234,5;0
12.02.2024 13:00:30;Süd, 2;-0,25;1
13.02.2024 00:00;NA;;0
"""
AMERICAN = """Time, Machine, flow, fault
2/1/24 9:05 AM, 007, "1,234.5", FALSE
2/12/24 1:00:30 PM, "Süd, 2", −2.5E-01, TRUE
2/13/24 12:00 AM, NA, #N/A, FALSE
"""
LINES = CLEAN.splitlines(keepends=True)


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "spaces, capitals and twelve hours": AMERICAN,
    "tabs": GERMAN.replace(";", "\t"),
    "separator hint": "sep=;\n" + GERMAN,
    "crlf with a mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "titles": "Plant report,,,\nExported:,2024-03-01\n\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "joined files": "".join([*LINES[:2], LINES[0], *LINES[2:]]),
    "row numbers": "".join(f"{i or ''},{line}" for i, line in enumerate(LINES)),
    "zones": CLEAN.replace("09:05:00", "10:05:00+01:00").replace(":30,", ":30Z,").replace("00:00:00", "02:00+02:00"),
    "month names": CLEAN.replace("2024-02-01", "01-Feb-24").replace("2024-02-12", "Feb 12 2024"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(read, content):
    pd.testing.assert_frame_equal(read(content, time="time", text="machine"), EXPECTED)


@pytest.mark.parametrize("title", ["", "Pump 3\n", "Pump 3,\nExported:,2024-03-01\n\n", "Site,North\n\n"])
def test_the_header_is_found_without_being_named(read, title):
    assert read(title + "a,b\n1,2\n3,4\n5,6\n").to_dict("list") == {"a": [1, 3, 5], "b": [2, 4, 6]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,oops\n", "line 4, column 'b': 'oops' is not a number"),
        ('a,b\n1,"x\ny"\n2,z\n', "line 2, column 'b'.*name each such column"),
        ("a,b,c,d\nx,1,NA,y\nx,2,z,y\n", r"nor is any cell of \['a', 'c', 'd'\]"),
        ("a,b\n1,70\n2,65%\n", "line 3, column 'b': '65%' is not a number"),
        ("a,b\n1,$5\n2,€5\n", "line 2, column 'b': '.5' is not a number"),
        ("5%,$2\n6%,$3\n", "found no header"),
        ("a,b\n1,€\n2,€\n", "line 2, column 'b': '€' is not a number"),
        ("a,b\n%,$\n5%,$3\n", r"line 2, column 'a': '%' is not a number.*skip=\[2\]"),
        ("a,b\n1,$5.00\n2,$-\n", "line 3, column 'b': '.-' is not a number"),
        ("1,NA\nNA,?\n3,4\n", "found no header"),
        ("yes,no\n3,4\n", "found no header"),
        ('a,b\n1,"x\n2,"y\n3,z\n', "line 2 opens a quote"),
        ("a,b\n-,-\n1,2\n", r"line 2 has only dashes.*skip=\[2\]"),
        pytest.param('a,b\n1,2\n3,"4\n' + "5,6\n" * 40_000, "line 3 opens a quote", id="a long open quote"),
        ("a,b\nm/s,bar\n1,2\n", r"line 2, column 'a': 'm/s'.*skip=\[2\]"),
        ("a,b\n1,2 bar\n3,4 bar\n", "column 'b'.*remove its units"),
        ("a;b\n1,5;2,5\n1.5;3\n", "line 3, column 'a': '1.5' has the other decimal mark"),
        ("a;b\n1;1.234\n2;987\n", "line 2, column 'b': '1.234' may have a decimal mark or a thousands"),
        ('a,b\n1,"1,234"\n', "'1,234' may have a decimal mark"),
        ("a;b\n1,234;2,345\n2.5;3,456\n", "line 2, column 'a': '1,234' may have a decimal mark"),
        ('a,b\n1.234,2.345\n"2,5",3.456\n', "line 2, column 'a': '1.234' may have a decimal mark"),
        ("a\n1\n\n3\n\n", "line 3 is empty, which in a single column may be a missing value"),
        ("a\n1,5\n2,5\n", "separator=';' for one column"),
        ("a,b,c\n1,2,3\n4,6\n7,8,9\n", "line 3 has 2 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3 has '5' in column 3, which has no name"),
        (",b\nx,2\n,4\ny,9\n", "line 3 has no row name"),
        ('a,b\n1,2\n3,"4\n5,6\n', "line 3 opens a quote"),
        ("1,2\n3,4\n", "found no header"),
        ("a b\n100 200\n300 400\n", "separated by spaces"),
        ("a,a\n1,2\n", "more than once"),
        ("a,b\n", "no rows below the header"),
        ("\n\n", "empty"),
        ("", "empty"),
        (b"PK\x03\x04\x00\x00\x81", "not text"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024", "02/02/2024"], "line 2.*day or the month first"),
        (["01.02.2024", "01.03.2024"], "day or the month first"),
        (["13/02/2024", "02/14/2024"], "line 2.*day first, but line 3"),
        (["13.02.2024", "02/01/2024"], "line 3.*no other date written like it"),
        (["2024-02-13 10-30-15"], "line 2.*not a date"),
        (["2024-02-13 10:00 CET"], "line 2.*not a date"),
        (["32-Jan-24"], "line 2.*not a date"),
        (["Feb 2024"], "line 2.*not a date"),
        (["2024-02-13", "9999-12-31"], "line 3.*not a date"),
        (["24-02-01", "24-02-02"], "the day, the month or the year"),
        (["2024-01-12", "2024-13-01"], "line 3.*not a date"),
        (["10:00:01", "10:00:02"], "not a date"),
        (["Feb 12 10:00:01", "Feb 12 10:00:02"], "not a date"),
        (["20240131", "20240201"], "time_format"),
        (["2024-01-12", ""], "line 3.*not a date"),
        (["2024-01-12 10:00+01:00", "2024-01-12 11:00"], "line 3.*zone"),
    ],
)
def test_dates_are_never_guessed(read, times, message):
    with pytest.raises(ValueError, match=message):
        read("t,x\n" + "".join(f"{time},1\n" for time in times), time="t")


@pytest.mark.parametrize(
    ("time", "options", "expected"),
    [
        ("01/02/2024", {"dayfirst": True}, "2024-02-01"),
        ("01/02/2024", {"dayfirst": False}, "2024-01-02"),
        ("20240131", {"time_format": "%Y%m%d"}, "2024-01-31"),
        ("2024-02-13 10:00 UTC+2", {}, "2024-02-13 08:00"),
        ("2024-02-13 10:00:00 GMT-05:30", {}, "2024-02-13 15:30"),
        ("Tue Feb 13 2024 10:00:00 GMT+0100", {}, "2024-02-13 09:00"),
        ("20240213T100000Z", {}, "2024-02-13 10:00"),
        ("2024/2/3 9:05:00.25", {}, "2024-02-03 09:05:00.25"),
        ("13.02.2024 - 10:05", {}, "2024-02-13 10:05"),
        ("13 February 2024 at 3 PM", {}, "2024-02-13 15:00"),
        ("86401", {"time_format": "s"}, "1970-01-02 00:00:01"),
        ("45322.5", {"time_format": "excel"}, "2024-01-31 12:00"),
    ],
)
def test_options_settle_a_date(read, time, options, expected):
    assert read(f"t,x\n{time},1\n", time="t", **options)["t"][0] == pd.Timestamp(expected)


def test_a_stated_order_is_not_given_up(read):
    with pytest.raises(ValueError, match=r"line 3.*not a date"):
        read("t,x\n01/02/2024 1:00 PM,1\n01/13/2024 1:00 PM,1\n", time="t", dayfirst=True)


@pytest.mark.parametrize(
    ("time", "time_format", "message"),
    [("01/02/2024", "mixed", "`time_format` must be"), ("1707818400000", "s", "line 2.*not a date in the format 's'")],
)
def test_a_format_that_guesses_or_does_not_fit_is_refused(read, time, time_format, message):
    with pytest.raises(ValueError, match=message):
        read(f"t,x\n{time},1\n", time="t", time_format=time_format)


def test_a_date_and_a_clock_are_joined(read):
    table = read("Date;x;Clock\n13.02.2024;1,5;10:05\n", time=("date", "clock"))
    assert table.to_dict("list") == {"date": [pd.Timestamp("2024-02-13 10:05")], "x": [1.5]}


def test_options_settle_numbers_and_layout(read):
    assert read("a;b\n1;1.234\n", decimal=",")["b"][0] == 1234
    assert read("a;b\n1;1.234\n", decimal=".")["b"][0] == read("a,b\n1,1.234\n")["b"][0] == 1.234
    assert read("a;b\n0,5;1.234\n")["b"][0] == 1234
    assert read("1,2\n3,4\n", names=["a", "b"])["a"].tolist() == [1, 3]
    assert read("a;b\n1,234.5;2,345\n")["b"][0] == read('a,b\n0.5,"2,345"\n')["b"][0] == 2345
    assert read("a,b\n1,2\n", names=["x", "y", "z"], header=1, text="z").iloc[0].tolist() == [1, 2, ""]
    assert read("é\n1\n\n3\n\n", skip=3, encoding="utf-8-sig").to_dict("list") == {"é": [1, 3]}
    assert read("1,2\n3,4\n", header=1).to_dict("list") == {"1": [3], "2": [4]}
    assert read("a,b\nm/s,bar\n1,2\n", skip=[2]).to_dict("list") == {"a": [1], "b": [2]}
    assert read(CLEAN, columns="FAULT").to_dict("list") == {"FAULT": [0, 1, 0]}
    with pytest.raises(ValueError, match="no single column 'clock'; the columns are"):
        read(CLEAN, time="clock")


@pytest.mark.parametrize(
    "content",
    [
        'share,cost\n65.5%,"$49,068.24"\nNA,-$5.00\n100%,$-0.50\n',
        "share;cost\n65,5 %;49.068,24\u00a0€\n;-5,00 €\n100 %;-0,50 €\n",
    ],
)
def test_percentages_become_shares_and_money_loses_its_sign(read, content):
    np.testing.assert_array_equal(read(content), [[0.655, 49068.24], [np.nan, -5], [1, -0.5]])


def test_a_first_row_of_words_is_not_taken_for_the_header(read):
    table = read("Na,NO2\n\nNA,yes\n1,no\n")
    assert list(table) == ["Na", "NO2"]
    np.testing.assert_array_equal(table, [[np.nan, 1], [1, 0]])


@pytest.mark.parametrize("spelling", ["%d-%b-%y", "%b %d, %y %H:%M", "%m/%d/%y"])
def test_a_year_of_two_digits_does_not_depend_on_today(read, spelling):
    days = pd.to_datetime(["1969-01-15", "1975-03-05", "2005-01-05", "2068-12-31"])
    content = "t;v\n" + "".join(f"{day:{spelling}};1\n" for day in days)
    assert list(read(content, time="t", separator=";")["t"]) == list(days)


def test_every_digit_survives(read):
    x = np.random.default_rng(0).normal(size=(50, 3)) * 10.0 ** np.arange(-20, 40, 20)
    assert (read(pd.DataFrame(x, columns=list("abc")).to_csv()).to_numpy() == x).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["89440000000000000011", "89440000000000000029"], "line 2.*more digits than float64.*`text`"),
        (["9007199254740992", "9007199254740993"], "line 3.*more digits"),
        (["1", "-9 007 199 254 740 993.0"], "line 3.*more digits"),
        (["0.12345678901234567891", "0.12345678901234567892"], "line 2.*more digits"),
        (["1", "12E345"], "line 3.*more digits"),
        (["1e-400", "0"], "line 2.*more digits"),
        (["1", "1e" + "9" * 30], "line 3.*more digits"),
        (["1", "9" * 5000], "line 3.*more digits"),
        (["007", "8", "7"], "line 4.*'7' and '007' differ only in leading zeros"),
    ],
)
def test_cells_that_a_number_would_merge_or_change_are_refused_and_kept_as_text(read, cells, message):
    content = "id,x\n" + "".join(f"{cell},1\n" for cell in cells)
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, text="id")["id"].tolist() == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["01", "02", "12", "02"],
        ["0.1", "0.10000000000000001", "1.000000000000000056e-01", "0.1000000000000000000"],
        ["9007199254740992", "1" + "0" * 23, f"{1e23:.0f}", "6.02214076e23"],
        ["3.14159265358979323846264", "3.14159265358979323846264", "inf", "-inf"],
        ["0", "00", "0.000000", "-0.00000e+00"],
    ],
)
def test_other_spellings_of_a_number_lose_nothing(read, cells):
    assert read("v,x\n" + "".join(f"{cell},1\n" for cell in cells))["v"].tolist() == [float(cell) for cell in cells]


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_cell_can_have_any_length(read, quote):
    limit, note = csv.field_size_limit(), "word " * 28_000 + "end"
    assert read(f"a,note\n1,{quote}{note}{quote}\n2,x\n", text="note")["note"].tolist() == [note, "x"]
    with pytest.raises(ValueError, match=r"line 2, column 'note': 'word word.{50,60}' is not a number"):
        read(f"a,note\n1,{quote}{note}{quote}\n2,x\n")
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["Süd", "°C", "½", "€", "Ø"])
def test_a_short_file_keeps_its_letters(read, word, encoding):
    table = read(f"{word};a\n{word};1\nx;3\n{word}{word};7".encode(encoding), text=word)
    assert table[word].tolist() == [word, "x", word * 2]


def test_an_accent_in_two_spellings_is_one_name(read):
    assert read("Ge\u0301rant,x\nSüd,1\nSu\u0308d,2\n", text="Gérant")["Gérant"].tolist() == ["Süd", "Süd"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a\n1\n", {"text": ["a", "A"]}, "'a' and 'A' are one column"),
        ("a\n1\n", {"encoding": "none"}, "`encoding` 'none' cannot read it"),
        (b"a\n\xd4\n", {"encoding": "utf-8"}, "`encoding` 'utf-8' cannot read it"),
        ("a\n1\n", {"separator": '"'}, "`separator` must be"),
        ("a\n1\n", {"sheet": 0}, "`sheet` is for Excel"),
        pytest.param("a,b\n" + "1,2\n" * 2000 + "," * 2000 + "1", {}, "line 2002 has 2001 cells", id="a wide line"),
        pytest.param("a,b\n1,$1" + " " * 200_000 + "x\n", {}, "not a number", id="spaces in a price"),
    ],
)
def test_odd_input_gets_a_clear_error(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize(("old", "new"), [(b"(3,)", b"03,)"), (b"False", b"Fal5e"), (b"(3,)", b"(9,)")])
def test_a_damaged_npy_gets_a_clear_error(tmp_path, old, new):
    np.save(path := tmp_path / "x.npy", np.zeros(3))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=r"no whole \.npy file"):
        read_table(path)


PIECES = [*'",;\n\0-.%€0²', "", "e999", "9" * 25, "now", "Total", "+14:00", "Feb"]


@settings(max_examples=100)
@given(
    st.sampled_from([CLEAN, GERMAN, AMERICAN]),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 9), st.sampled_from(PIECES)), max_size=3),
)
def test_a_damaged_file_gives_a_table_or_an_error_that_names_its_place(read, content, edits):
    for start, length, piece in edits:
        content = content[:start] + piece + content[start + length :]
    try:
        table = read(content, time="time", text="machine")
    except ValueError as error:
        assert re.search(r"table\.csv: .*(line \d|column|header|not text)", str(error))
    else:
        assert table["time"].notna().all() and (table.drop(columns=["time", "machine"]).dtypes == np.float64).all()


def test_npy_is_mapped_and_never_copied(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.save(tmp_path / "x.npy", x)
    table = read_table(tmp_path / "x.npy")
    owner = values = table.to_numpy()
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    assert fu.data.as_matrix(table).data_ptr() == values.ctypes.data
    assert (values == x).all()

    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(ValueError, match=r"objects\.npy"):
        read_table(tmp_path / "objects.npy")


@pytest.mark.slow
def test_skab_reads_as_pandas_reads_it_when_told_the_format(real_data):
    paths = sorted((real_data / "skab").glob("*/*.csv"))
    assert len(paths) == 35
    for path in paths:
        expected = pd.read_csv(path, sep=";", parse_dates=["datetime"], float_precision="round_trip")
        pd.testing.assert_frame_equal(read_table(path, time="datetime"), expected, check_dtype=False, check_exact=True)
