import csv

import numpy as np
import pandas as pd
import pytest

import fnunsup as fu
from fnunsup.data._csv import _cells

GENES = pd.DataFrame({"a": [1.5, -2.25, 7.0], "b c": [4.0, np.nan, 0.5]}, ["TP53", "1007_s_at", "HLA, B"])
R = {"quoting": csv.QUOTE_NONNUMERIC, "na_rep": "NA"}
WRITERS = {
    "to_csv": {},
    "write.csv": R,
    "write.csv2": {"sep": ";", "decimal": ",", **R},
    "write.table": {"sep": " ", "index_label": False, **R},
    "write.table with decimal commas": {"sep": " ", "decimal": ",", "index_label": False, **R},
    "write.table with col.names=NA": {"sep": " ", **R},
    "write.table with commas": {"index_label": False, **R},
    "write.table without quotes": {"sep": "\t", "index_label": False, "na_rep": "NA"},
}


@pytest.mark.parametrize("options", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("end", ["", "\n"], ids=["in bulk", "cell by cell"])
def test_row_names_become_the_index_and_row_numbers_are_skipped(read, options, end):
    def saved(table):
        return table[:2].to_csv(**options) + end + table[2:].to_csv(header=False, **options)

    pd.testing.assert_frame_equal(read(saved(GENES)), GENES)
    for numbers in ["1", "2", "3"], [0, 1, 2]:
        pd.testing.assert_frame_equal(read(saved(GENES.set_axis(numbers))), GENES.reset_index(drop=True))


@pytest.mark.parametrize("index", [[7, 3, 12], [1999, 2000, 2001], [0.5, 1.0, 2.5], ["007", "7", "NA"], [*"xyx"]])
def test_an_unnamed_index_comes_back(read, index):
    pd.testing.assert_frame_equal(read(GENES.set_axis(index).to_csv()), GENES.set_axis(index))


def test_a_named_first_column_of_words_is_the_index_unless_an_option_says_otherwise(read):
    content = GENES.rename_axis("gene").to_csv()
    pd.testing.assert_frame_equal(read(content), GENES.rename_axis("gene"))
    pd.testing.assert_frame_equal(read(content, text="gene"), GENES.reset_index(names="gene"))
    assert read(content, columns="a").to_dict() == {"a": {0: 1.5, 1: -2.25, 2: 7}}


def test_options_choose_the_index(read):
    content = "id,site,x\n1,n,5\n2,n,9\n"
    assert list(read(content, text="site")) == ["id", "site", "x"]
    assert read(content, index=["site", "ID"]).to_dict() == {"x": {("n", 1): 5, ("n", 2): 9}}
    assert read(",x\n1,5\n2,9\n", index="").to_dict() == {"x": {1: 5, 2: 9}}
    assert read("x,y\n7,5,1\n3,9,2\n", index="").to_dict() == {"x": {7: 5, 3: 9}, "y": {7: 1, 3: 2}}
    dated = GENES.set_axis(pd.to_datetime(["2024-01-31", "2024-02-02", "2024-03-01"]).as_unit("ns"))
    pd.testing.assert_frame_equal(read(dated.to_csv(), time=""), dated)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('"x"\n"1" 2.5\n"2" 4\n', {}, {"x": {0: 2.5, 1: 4}}),
        ('"x" "y"\n1 2.5\n3 4\n', {}, {"x": {0: 1, 1: 3}, "y": {0: 2.5, 1: 4}}),
        ('"2019" "2021"\n"p" 1 2\n', {}, {"2019": {"p": 1}, "2021": {"p": 2}}),
        ('"kind" "x"\n"p" "a b" 2\n', {"text": "kind"}, {"kind": {"p": "a b"}, "x": {"p": 2}}),
        ("x y\np 1 2\n", {}, {"x": {"p": 1}, "y": {"p": 2}}),
        ("full name\nAda M Lee\n", {"text": "full name"}, {"full name": {0: "Ada M Lee"}}),
        ("Title\t\t\n\nx\ty\np\t1\t2\nq\t5\t3\n", {}, {"x": {"p": 1, "q": 5}, "y": {"p": 2, "q": 3}}),
        (",0,1\n0,1.5,2\n1,4,7\n", {}, {"0": {"0": 1.5, "1": 4}, "1": {"0": 2, "1": 7}}),
        (",0,1\n0,1.5,2\n", {}, {"0": {0: 1.5}, "1": {0: 2}}),
        (",400,410\np,1,2\n", {}, {"400": {"p": 1}, "410": {"p": 2}}),
        ("x,y\n1,2,\n5,3,\n", {}, {"x": {0: 1, 1: 5}, "y": {0: 2, 1: 3}}),
    ],
)
def test_headers_above_row_names(read, content, options, expected):
    assert read(content, **options).to_dict() == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("x,y\n7.5,5,1\n3.5,9,2\n", {}, "line 1 has one name fewer.*index=''"),
        ("x,y,\np,5,1\nq,9,2\n", {}, "one name fewer"),
        ("name,flow\np,1,5\nq,2,5\n", {"text": "name"}, "one name fewer"),
        ("Title\nname\t2020\np\t1\n", {}, "one name fewer"),
        ("p,x\n2 bar,1\n3 bar,5\n", {}, "remove its units"),
        ("t,x\n2024-01-31,1\n2024-02-01,5\n", {}, "`time`"),
        ("p,x\nlow,1\nn.d.,5\n3,9\n", {}, "'low' is not a number"),
        ("p,x\nlow,1\nlow,5\n", {}, "`text` or `index`"),
        ("net amount\n1 234 567\n2 345 678\n", {}, "separator=' '"),
        (",a,b\np,1,2\nq,3,4\nr,5,7\nTotal,9,13\n", {}, "line 5 is the total"),
        (",a,b\n0,1,2\n1,3,4\n2,5,7\n,9,13\n", {}, "line 5 is the total"),
    ],
)
def test_doubtful_row_names_are_refused(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize("options", [{"index_label": "gene"}, WRITERS["write.table"]])
def test_row_names_and_marks_do_not_make_a_file_irregular(read, monkeypatch, options):
    x = np.random.default_rng(0).normal(size=(900, 2))
    table = pd.DataFrame(x, [f"g,{i}" for i in range(900)], ["a", "b"])
    table.iloc[800, 0] = np.nan
    monkeypatch.delattr(_cells, "read")
    found = read(table.to_csv(**options | {"na_rep": "n.d."}), na_values="n.d.")
    pd.testing.assert_frame_equal(found, table, check_exact=True, check_names=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["golub", "eurodist"])
def test_published_tables_open_with_no_option(real_data, name):
    path = real_data / "tables" / f"{name}.csv"
    expected = pd.read_csv(path, index_col=0).astype(float)
    pd.testing.assert_frame_equal(fu.data.read_table(path), expected, rtol=1e-15)


@pytest.mark.parametrize("text", ["epoch,loss\n1,0.9,7\n2,0.5,8\n", "Name,loss\nada,0.9,7\nbob,0.5,8\n"])
def test_a_short_header_that_names_its_first_column_is_not_shifted(tmp_path, text):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match="one name fewer"):
        fu.data.read_table(path)
    assert fu.data.read_table(path, index="")["loss"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('"","2019","2020"\n"3",1.5,2\n"8",3,5\n', {}),
        (",,a,b\nx,1,1.5,2\nx,2,3,5\n", {"names": ["group", "run", "a", "b"], "index": ["group", "run"]}),
    ],
)
def test_the_advice_for_a_header_with_a_corner_loses_no_row(tmp_path, text, options):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match="pass header=1"):
        fu.data.read_table(path)
    assert fu.data.read_table(path, header=1, **options).to_numpy().tolist() == [[1.5, 2], [3, 5]]
