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


def test_a_frozen_sensor_is_found_each_time_it_freezes_and_across_missing_readings():
    x = normal(0, 1000).numpy()
    x[100:160], x[700:750], x[720] = 1.5, x[700], np.nan
    found = audit(table(range(1000), x, b=range(1000)), time="t")
    assert findings(found) == {("data", "missing values", "a"): (1, 720), ("data", "frozen sensor", "a"): (109, 100)}
    assert "stuck at 1.5" in found.detail.tolist()


def test_coarse_sensors_labels_and_settings_are_not_frozen_until_they_stand_out():
    rows, noise = np.arange(3000), normal(0, 3000).numpy()
    log = table(rows, noise, coarse=(noise / 3).round(), label=rows // 100 == 7, setting=rows // 900, slow=rows // 40)
    assert audit(log, time="t").empty
    log.loc[2000:2999, "coarse"] = 5
    assert findings(audit(log, time="t")) == {("data", "frozen sensor", "coarse"): (1000, 2000)}
    log.loc[:49, "a"] = 0
    assert findings(audit(log)) == {("data", "frozen sensor", "a"): (50, 0)}  # without times, only a fine column


def test_a_sensor_freezes_within_its_machine():
    log = table(np.arange(400) // 2, normal(0, 400).numpy(), b=range(400), machine=list("xy") * 200)
    log.loc[301::2, "a"] = 0
    assert findings(audit(log, time="t", group="machine")) == {("data", "frozen sensor", "a"): (50, 301)}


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
