import numpy as np
import pandas as pd
import pytest
import torch

from fnunsup.data import audit
from tests.helpers import normal


def table(seconds, a, **others):
    return pd.DataFrame({"t": pd.Timestamp("2024-01-01") + pd.to_timedelta(seconds, unit="s"), "a": a, **others})


def findings(frame):
    return {(row.split, row.problem, row.column): (row.rows, row.first_row) for row in frame.itertuples()}


def test_every_planted_problem_is_found_and_no_other():
    train = table([0, 1, 2, 3, 60, 61], [1, 2, 2, np.nan, 5, np.inf], b=7.0, label=[0, 0, 1, 0, 0, 0])
    test = table([61, 63, 62, 63], [8, 9, 5, 10], b=[1.0, 2.0, 7.0, 3.0], label=0).set_axis(list("wxyz"))
    found = audit({"train": train, "test": test}, time="t", ignore="label")
    assert findings(found) == {
        ("train", "missing values", "a"): (1, 3),
        ("train", "infinite values", "a"): (1, 5),
        ("train", "constant column", "b"): (6, 0),
        ("train", "duplicate rows", ""): (1, 2),
        ("train", "gaps in time", "t"): (1, 4),
        ("test", "duplicate rows across splits", ""): (1, 2),
        ("test", "repeated times", "t"): (1, 3),
        ("test", "time goes backwards", "t"): (1, 2),
        ("test", "splits overlap in time", "t"): (1, 0),
    }
    assert "the longest is 57 s" in found.detail.tolist()


def test_machines_have_their_own_clocks():
    both = table([0, 0, 1, 1, 2, 2], range(6), machine=list("xyxyxy"))
    assert audit(both, time="t", group="machine").empty
    assert audit({"train": both[::2], "test": both[1::2]}, time="t", group="machine").empty
    assert findings(audit(both, time="t")) == {("data", "repeated times", "t"): (3, 1)}


def test_empty_text_is_missing():
    assert findings(audit(table([0, 1, 2], range(3), machine=["x", "", "y"]))) == {
        ("data", "missing values", "machine"): (1, 1)
    }


@pytest.mark.parametrize("cast", [torch.clone, torch.Tensor.bfloat16, lambda x: x.half().numpy()])
def test_images_are_compared_whole(cast):
    x = cast(normal(0, 20, 1, 3, 3))
    assert audit({"train": x[:10], "test": x[10:]}).empty
    assert findings(audit({"train": x[:12], "test": x[10:]})) == {("test", "duplicate rows across splits", ""): (2, 0)}


def test_bad_input():
    with pytest.raises(ValueError, match="no column 'clock'"):
        audit(table([0], [1]), time="clock")
    with pytest.raises(ValueError, match="split 'test' has the columns"):
        audit({"train": np.ones((2, 2)), "test": np.ones((2, 3))})
    with pytest.raises(TypeError, match="`train` must be one table or array, not a tuple"):
        audit({"train": (np.ones((2, 2)), np.ones(2))})
    with pytest.raises(ValueError, match="column 'a' more than once"):
        audit(pd.DataFrame([[1, 2]], columns=["a", "a"]))


def test_a_gap_after_the_first_row_is_found_where_it_is():
    found = audit(pd.DataFrame({"t": [0, 900, 901, 902, 903], "x": range(5)}), time="t")
    assert found[["problem", "first_row", "detail"]].values.tolist() == [["gaps in time", 1, "the longest is 900"]]
