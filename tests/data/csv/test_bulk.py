"""What lies far below the head of a file, where pandas' C parser reads, is judged as it is in the head."""

import numpy as np
import pandas as pd
import pytest

from fnunsup.data._csv import _cells

VALUES = np.random.default_rng(0).normal(size=(1500, 2))


@pytest.fixture(params=[17, 3], ids="{} decimals".format)  # short numbers take a quicker way
def values(request):
    return VALUES.round(request.param)


def ending(values, *lines):
    return "\n".join(["a,b", *(f"{a!r},{b!r}" for a, b in values.tolist()), *lines]) + "\n"


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"quoting": 1, "lineterminator": "\r\n"}])
def test_a_clean_file_is_not_read_cell_by_cell_and_keeps_every_bit(read, monkeypatch, options):
    times = pd.date_range("2024-01-01", periods=len(VALUES), freq="h", unit="ns")
    table = pd.DataFrame({"time": times, "a": VALUES[:, 0], "name": "Süd, 2", "b": VALUES[:, 1].round(1)})
    table.loc[1400, "a"] = np.nan
    monkeypatch.delattr(_cells, "read")
    found = read(table.to_csv(**options), time="time", text="name")
    pd.testing.assert_frame_equal(found, table, check_exact=True)


def test_a_single_column_can_be_written_to(read):
    table = read("a\n1.5\n4\n2\n")
    table.iloc[0, 0] = 3
    assert table["a"].tolist() == [3, 4, 2]


@pytest.mark.parametrize(
    ("lines", "last"), [(["a,b", "1,2"], [1, 2]), ([",", "", "1,2"], [1, 2]), (["yes,-inf"], [1, -np.inf])]
)
def test_an_irregular_end_is_read(read, values, lines, last):
    np.testing.assert_array_equal(read(ending(values, *lines)), [*values, last])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["1"], "line 1502 has 1 cells"),
        (["1,2,3"], "line 1502 has '3' in column 3"),
        (["1,Infinity"], "line 1502, column 'b'.* is not a number"),
        (["1,1e400"], "line 1502.* more digits"),
        (["1,9007199254740993"], "line 1502.* more digits"),
        (["1,0.1", "2,0.100000000000000001"], "line 1503.* more digits"),
        (["1,0", "2,-1e-400"], "line 1503.* more digits"),
        (["1,7", "2,007"], "line 1503.* leading zeros"),
        (["1,2,3", "1"], "line 150[23] has"),
        (["{:.3f},{:.3f}".format(*VALUES.round(3).sum(0))], "line 1502 is the total"),
    ],
)
def test_a_doubtful_end_is_refused(read, values, lines, message):
    with pytest.raises(ValueError, match=message):
        read(ending(values, *lines))
