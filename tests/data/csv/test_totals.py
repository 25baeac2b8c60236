import re

import numpy as np
import pandas as pd
import pytest

ROWS = "p,1,2\nq,3,4\nr,5,7\n"


def refused(lines):
    return pytest.raises(ValueError, match=rf"total or the mean.*skip={re.escape(str(lines))}, or totals='keep'")


@pytest.mark.parametrize("label", ["Total", "Gesamt", "合計", "Итого", "Iyonke", "Everyone", "s", ""])
@pytest.mark.parametrize("options", [{"text": "name"}, {"columns": ["a", "b"]}])
def test_a_total_is_refused_whatever_its_label(read, label, options):
    content = f"name,a,b\n{ROWS}{label},9,13\n"
    with refused([5]):
        read(content, **options)
    assert read(content, skip=[5], **options)["a"].tolist() == [1, 3, 5]
    assert read(content, totals="keep", **options)["a"].tolist() == [1, 3, 5, 9]


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        (ROWS + "\n,9,13", [6]),
        ("Total,9,13\n" + ROWS, [2]),
        ("Iyonke,91,134\np,10,23\nq,34,40\nr,47,71", [2]),
        (ROWS + "Total,9,", [5]),
        (ROWS + "Total,9,4.3", [5]),
        (ROWS + "Total,20,31", [5]),
        ("p,1,2\nq,3,4\nSumme,4,6", [4]),
        ("p,1,2\nq,3,4\n,4,6", [4]),
        ("p,1,2\nTotal,1,2", [3]),
        ("p,1.24,33.3%\nq,3.11,33.3%\nr,5.78,33.3%\nx,10.14,100%", [5]),
        ("p,1.24,2.51\nq,3.11,NA\nr,15.78,7.13\ns,8.2,9.9\nx,28,20", [6]),
        ("p,-120,15\nq,345,-70\nr,58,22\nx,283,-33", [5]),
        (ROWS + "Subtotal,9,13\ns,2,2\nSubtotal,2,2\nGrand total,11,15", [5, 7, 8]),
        (ROWS + "x,9,13\ns,2,2\nt,4,5\ny,6,7\nz,15,20", [5, 8, 9]),
        (ROWS + "x,9,13\ns,2,2\nt,4,5\nu,1,1\ny,7,8", [5, 9]),
        ("p,1,2\nq,3,5\nx,4,7\ns,2,2\nt,7,5\ny,9,7\nz,13,14", [4, 7, 8]),
        (ROWS + "Mean,3,4.33", [5]),
        (ROWS + "Grand Total,3,4.33", [5]),
        ("p,-123,5\nq,341,-9\nr,-218,4\nTotal,0,0", [5]),
        (ROWS + "Total,9,13\nMittelwert,3,4.3", [5, 6]),
        (ROWS + "s,4,1\nt,8,9\nu,2,3\nx,3.8333,4.3333", [8]),
    ],
)
def test_totals_subtotals_and_means_are_named_by_line(read, rows, lines):
    with refused(lines):
        read(f"name,a,b\n{rows}\n", text="name")


def test_a_total_is_seen_without_labels_and_in_columns_that_are_not_read(read):
    for content in "a,b\n1,2\n3,4\n5,7\n9,13\n", "a\n12.5\n30.1\n25.7\n68.3\n":
        with refused([5]):
            read(content)
    with refused([5]):
        read("name;cost;rate\np;10,5 €;0,2\nq;31,2 €;0,5\nr;7,9 €;0,4\nx;49,6 €;0,42\n", columns="rate")


def test_skipping_one_subtotal_does_not_hide_the_next(read):
    with refused([9]):
        read(f"name,a,b\n{ROWS}x,9,13\ns,21,32\nt,14,25\nu,17,11\ny,52,68\n", text="name", skip=5)


HONEST = {
    "a count": np.arange(1, 4)[:, None],
    "a count from zero": np.arange(8).reshape(2, 4).T,
    "a multiplication table": np.outer([1, 2, 3], range(1, 10)),
    "lines through zero": np.outer([1, 2, 3, 4], [9.81, 3.14159, 27.7]).round(2),
    "powers of two": np.c_[2 ** np.arange(12), 3 * 2 ** np.arange(12)],
    "halvings": 0.5 ** np.arange(20)[:, None],
    "Fibonacci": np.array([[1], [1], [2], [3], [5], [8], [13]]),
    "a small sum": np.array([[1, 2], [3, 4], [4, 6]]),
    "a sum in one column": np.array([[1, 2], [3, 4], [5, 7], [9, 3]]),
    "bits": np.array([[0, 0, 1], [0, 1, 0], [1, 0, 0], [1, 1, 1]]),
    "zeros": np.zeros((5, 3)),
    "a repeated row": np.tile([1.25, 7.31], (2, 1)),
    "corners and the centre": np.array([[0, 0], [0, 1], [1, 0], [1, 1], [0.5, 0.5]]),
    "rare spikes": np.r_[np.diag(np.arange(20) + 4.37), np.zeros((1000, 20))],
}


@pytest.mark.parametrize("x", HONEST.values(), ids=HONEST)
def test_rows_that_add_up_by_chance_are_data(read, x):
    np.testing.assert_array_equal(read(pd.DataFrame(x).add_prefix("c").to_csv(index=False)), x)


def test_a_name_alone_makes_no_total(read):
    assert len(read("firm,a,b\nShell,51,7\nBP,32,9\nTotal,40,6\n", text="firm")) == 3
    assert len(read("sector,a\nRetail,38\nFood,24\nMedia,30\nEnergy,12\n", text="sector")) == 4


@pytest.mark.parametrize("kinds", [["Poor", "Average", "Good"], ["Shell", "Total", "BP"]])
@pytest.mark.parametrize("seed", range(5))
def test_a_category_that_sounds_like_a_total_is_data(read, kinds, seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"kind": rng.choice(kinds, 300), "a": rng.integers(0, 100, 300)})
    content = table.to_csv(index=False)
    assert len(read(content, text="kind")) == 300
    with refused([302]):
        read(f"{content}Sum,{table['a'].sum()}\n", text="kind")


@pytest.mark.parametrize("seed", range(10))
def test_a_rounded_total_is_found_and_the_same_table_without_it_is_read(read, seed):
    rng = np.random.default_rng(seed)
    x = rng.gamma(2, 10, (rng.integers(3, 300), rng.integers(2, 5))) - 20 * (seed % 2)
    content = pd.DataFrame(np.r_[x, x.sum(0, keepdims=True)]).add_prefix("c").to_csv(index=False, float_format="%.2f")
    with refused([len(x) + 2]):
        read(content)
    assert len(read(content, skip=len(x) + 2)) == len(x)
