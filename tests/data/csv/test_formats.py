import datetime
import decimal
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fnunsup.data import read_table

TIMES = pd.to_datetime(["2024-02-01 09:05:00.25", "2024-02-12 13:00:30.00", "2024-02-13 00:00:00.00"]).as_unit("ns")
LOG = pd.DataFrame({"time": TIMES, "machine": ["007", "Süd", "NA"], "flow": [1.234, -999, np.nan], "on": [0.0, 1, 0]})
SAVE = {"csv.gz": "to_csv", "CSV.GZ": "to_csv", "xlsx": "to_excel", "XLSX": "to_excel", "Parquet": "to_parquet"}


@pytest.fixture(params=SAVE)
def saved(request, tmp_path):
    def saved(table, **options):
        getattr(table, SAVE[request.param])(path := tmp_path / f"x.{request.param.lower()}", **options)
        return path.rename(tmp_path / f"table.{request.param}")

    return saved


@pytest.fixture
def book(tmp_path):
    def book(rows=None, **sheets):
        workbook = openpyxl.Workbook()  # its first sheet stays empty
        for name, own in (sheets or {"data": rows}).items():
            sheet = workbook.create_sheet(name)
            for row in own:
                sheet.append(row)
        workbook.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return book


def test_the_options_apply_to_every_format(saved):
    path = saved(LOG, index=False)
    found = read_table(path, time="Time", text="machine", na_values=-999)
    pd.testing.assert_frame_equal(found, LOG.replace(-999, np.nan).rename(columns={"time": "Time"}), check_exact=True)
    assert read_table(path, columns="on", skip=2).to_dict() == {"on": {0: 1, 1: 0}}
    assert read_table(path, names=[*"tmfo"], header=1, columns="o", index="m").to_dict() == {
        "o": {"007": 0, "Süd": 1, "NA": 0}
    }
    dated = read_table(saved(LOG.set_index("time")), time="time", text="machine")
    pd.testing.assert_frame_equal(dated, LOG)


def test_the_checks_apply_to_every_format(saved):
    with pytest.raises(ValueError, match=r"line 2, column 'time'.* is not a number"):
        read_table(saved(LOG, index=False), text="machine")
    with pytest.raises(ValueError, match=r"line 3, column 'time'.* is not a date"):
        read_table(saved(LOG.assign(time=TIMES.where([True, False, True])), index=False), time="time", text="machine")
    table = pd.DataFrame({"a": [1.0, 3, 4], "b": [2.0, 4, 6]}, ["p", "q", "Total"])
    with pytest.raises(ValueError, match=r"line 4 is the total.*skip=\[4\]"):
        read_table(saved(table))
    pd.testing.assert_frame_equal(read_table(saved(table), skip=4), table[:2])


def test_a_damaged_or_absent_file_is_named(saved):
    path = saved(LOG)
    for content in path.read_bytes()[:-20], b"a,b\n1,2\n":
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"{path.name}: it cannot be opened as"):
            read_table(path)
    path.unlink()
    with pytest.raises(FileNotFoundError):
        read_table(path)


@pytest.mark.parametrize(("name", "module"), [("x.xlsx", "openpyxl"), ("x.parquet", "pyarrow")])
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, name, module):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tables\]"'):
        read_table(tmp_path / name)


def test_a_sheet_as_people_save_it(book):
    day = datetime.datetime
    rows = [
        [],
        [None, "Pump 3"],
        [None, "Day", None, "Clock", "flow", "on"],
        [None, day(2024, 2, 1), None, datetime.time(9, 5), 1.234, True],
        [],
        [None, day(2024, 2, 13), None, datetime.time(0, 0), " 1.002,5", False],
    ]
    assert read_table(book(rows), time=["day", "clock"]).to_dict("list") == {
        "day": [day(2024, 2, 1, 9, 5), day(2024, 2, 13)],
        "flow": [1.234, 1002.5],
        "on": [1, 0],
    }
    rows = [[None, "Title"], [None, "a", "b"], [None, 1, 2], [None, 5, 3]]
    assert read_table(book(rows)).to_dict("list") == {"a": [1, 5], "b": [2, 3]}


def test_options_for_text_leave_real_numbers_and_dates_alone(book):
    rows = [["t", "x"], [datetime.datetime(2024, 2, 1), 1.234], ["03/02/2024", "1.234"]]
    table = read_table(book(rows), time="t", time_format="%d/%m/%Y", decimal=",")
    assert table["t"].dt.strftime("%F").tolist() == ["2024-02-01", "2024-02-03"]
    assert table["x"].tolist() == [1.234, 1234]
    with pytest.raises(ValueError, match="line 3, column 'x': '1,234' may have a decimal mark"):
        read_table(book([["x"], [2.5], ["1,234"]]))


def test_an_error_cell_is_refused_until_it_is_called_missing(book):
    path = book([["a", "b"], [1, "#DIV/0!"], [2, 5]])
    with pytest.raises(ValueError, match=r"line 2, column 'b'.* is an error cell.*na_values"):
        read_table(path)
    np.testing.assert_array_equal(read_table(path, na_values="#DIV/0!"), [[1, np.nan], [2, 5]])


def test_the_sheet_with_numbers_is_read_and_several_need_a_choice(book):
    notes, may, june = [["Read me"]], [["x"], [5]], [["x"], [6]]
    assert read_table(book(notes=notes, may=may))["x"].tolist() == [5]
    path = book(notes=notes, may=may, june=june)
    assert read_table(path, sheet="june")["x"].tolist() == read_table(path, sheet=3)["x"].tolist() == [6]
    for options, message in [({}, r"\['may', 'june'\].*sheet="), ({"sheet": "july"}, "july"), ({"sheet": 0}, "empty")]:
        with pytest.raises(ValueError, match=message):
            read_table(path, **options)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(3),
        pd.RangeIndex(1, 4),
        pd.Index(["007", "7", "x"], name="id"),
        TIMES.tz_localize("Europe/Berlin"),
        pd.MultiIndex.from_arrays([[*"ppq"], [1, 2, 1]], names=["site", None]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_parquet_keeps_its_index_dtypes_and_values(tmp_path, index):
    columns = {
        "single": np.array([0.1, np.nan, -7], np.float32),
        "id64": [2**62 + 1, 5, -3],
        "flag": [True, False, True],
        "count": pd.array([4, None, 1], "Int16"),
        "kind": pd.Categorical([" a", None, " a"]),
    }
    (table := pd.DataFrame(columns, index)).to_parquet(path := tmp_path / "x.parquet")
    pd.testing.assert_frame_equal(read_table(path, text="kind"), table, check_exact=True)
    marked = read_table(path, text="kind", na_values=[-3, 4])
    assert marked["id64"].dropna().tolist() == [2**62 + 1, 5] and marked["count"].dropna().tolist() == [1]


def test_other_types_in_parquet(tmp_path):
    columns = {
        "t": TIMES.tz_localize("Europe/Berlin"),
        "day": TIMES.date,
        "price": [decimal.Decimal("1.250"), None, decimal.Decimal("7.000")],
        "written": ["1,5", "n.d.", None],
        "single": np.array([-999.9, 1, 5], np.float32),
        "id": [7, 8, 11],
        "lists": [[1], [], [2, 3]],
    }
    pd.DataFrame(columns).to_parquet(path := tmp_path / "x.parquet")
    table = read_table(path, time="t", text="id", columns=["price", "written", "single"], na_values=["n.d.", -999.9])
    assert (table.pop("t") == TIMES - pd.Timedelta("1h")).all() and table.pop("id").tolist() == ["7", "8", "11"]
    np.testing.assert_array_equal(table, [[1.25, 1.5, np.nan], [np.nan, np.nan, 1], [7, np.nan, 5]])
    assert (read_table(path, time="day", time_format="%d.%m.%Y", columns=[])["day"] == TIMES.floor("D")).all()
    (plain := pd.DataFrame(np.eye(2))).to_parquet(path)
    pd.testing.assert_frame_equal(read_table(path), plain)
