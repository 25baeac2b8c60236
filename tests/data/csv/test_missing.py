import numpy as np
import pytest

from fnunsup.data import read_table

NAN = np.nan


@pytest.mark.parametrize("gap", ["", "\n"], ids=["in bulk", "cell by cell"])
@pytest.mark.parametrize(
    ("lines", "na_values", "expected"),
    [
        (["-999;1.5", "-999.0;-9.99e2", "-999.000;999"], -999, [[NAN, 1.5], [NAN, NAN], [NAN, 999]]),
        (["-999,0;1,5", "-999,000;-999", "2;-999.0"], "-999", [[NAN, 1.5], [NAN, NAN], [2, NAN]]),
        (["9.999;1,5", "9,999;2"], 9.999, [[9999, 1.5], [NAN, 2]]),
        (["n.d.;1", "N.D.;NA", "2;-1"], ["n.d.", -1, None], [[NAN, 1], [NAN, NAN], [2, NAN]]),
        (["0;0", "x;5"], {"A": [0, "x"]}, [[NAN, 0], [NAN, 5]]),
        (["-1;1", "-100%;2", "-1%;7"], -1, [[NAN, 1], [-1, 2], [NAN, 7]]),
        (["--;--", "1;2"], "--", [[NAN, NAN], [1, 2]]),
        (["1e20;1", "100000000000000000000;3"], 1e20, [[NAN, 1], [NAN, 3]]),
    ],
)
def test_marks_become_nan(read, gap, lines, na_values, expected):
    np.testing.assert_array_equal(read("a;b\n" + f"\n{gap}".join(lines), na_values=na_values), expected)


def test_text_is_missing_only_where_the_dict_names_it(read):
    content = "site,x\n-999,-999\nn,2\n"
    assert read(content, text="site", na_values=-999)["site"].tolist() == ["-999", "n"]
    assert read(content, text="site", na_values={"site": -999}).isna().to_numpy().tolist() == [[1, 0], [0, 0]]


def test_a_log_keeps_the_times_at_which_every_reading_is_missing(read):
    table = read("t,a,b\n2024-01-01,,\n2024-01-02,1,\n2024-01-03,,2\n", time="t")
    np.testing.assert_array_equal(table[["a", "b"]], [[NAN, NAN], [1, NAN], [NAN, 2]])


def test_an_empty_line_of_a_single_column_can_be_a_missing_value(read):
    np.testing.assert_array_equal(read('a\n1\n\n""\n3\n\n', na_values="")["a"], [1, NAN, NAN, 3])


def test_a_mark_does_not_hide_a_total(read):
    with pytest.raises(ValueError, match="line 6 is the total"):
        read("a,b\n12.5,20.1\n-999,41.7\n33.2,-999\n51.9,7.4\n97.6,69.2\n", na_values=-999)


def test_a_mapped_array_takes_marks_and_its_file_stays_as_it_is(tmp_path):
    np.save(path := tmp_path / "x.npy", x := np.array([[1, -999.9]], np.float32))
    np.testing.assert_array_equal(read_table(path, na_values=-999.9), [[1, NAN]])
    np.testing.assert_array_equal(np.load(path), x)


def test_wrong_marks_are_named(read):
    with pytest.raises(ValueError, match=r"'n\.d\.' is not a number.*`na_values`"):
        read("a,b\n1,n.d.\n2,3\n", na_values={"a": "n.d."})
    with pytest.raises(ValueError, match=r"`na_values` names \['c'\]"):
        read("a,b\n1,2\n", na_values={"c": 0})
    with pytest.raises(TypeError, match="`na_values` must be"):
        read("a,b\n1,2\n", na_values=[[0]])
