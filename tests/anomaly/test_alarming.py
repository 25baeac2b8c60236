import math

import numpy as np
import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup import anomaly
from tests.helpers import normal


@pytest.mark.parametrize("need, of", [(1, 1), (3, 3), (2, 5), (1, 4)])
def test_persistence_is_a_count_within_each_machine(need, of):
    scores, machine = normal(0, 200), (normal(1, 200) > 0).long()
    found = anomaly.alarms(anomaly.sustained(scores, need, of, segments=machine), 0.2)
    counted = [(scores[: i + 1][machine[: i + 1] == machine[i]][-of:] > 0.2).sum() >= need for i in range(200)]
    assert found.tolist() == counted


def test_persistence_across_blocks_of_rows():
    scores = normal(0, 3000).double()
    expected = pd.Series(scores).rolling(501).median().to_numpy()
    np.testing.assert_array_equal(anomaly.sustained(scores, 251, 501)[500:], expected[500:])


def test_a_change_of_regime_is_excused_but_a_fault_that_outlasts_it_is_not():
    regime = list("aaabbbbaaaaa")
    scores = [9, 0, 0, 9, 9, 0, 0, 9, 9, 9, 9, 0]
    on = anomaly.alarms(anomaly.sustained(scores, regime=regime, settle=2), 5)
    assert on.nonzero().flatten().tolist() == [0, 9, 10]
    another_machine = anomaly.sustained([0, 9], regime=["a", "b"], settle=2, segments=[0, 1])
    assert another_machine.tolist() == [0, 9]


def test_a_missing_score_is_never_silently_quiet():
    level = anomaly.sustained([9, 9, math.nan, 9, 0, 0], 2, 3)
    for call in anomaly.alarms, anomaly.events:
        with pytest.raises(ValueError, match="first in row 2"):
            call(level, 5)
    assert anomaly.alarms(level, 5, missing="alarm").tolist() == [0, 1, 1, 1, 0, 0]
    assert anomaly.alarms(level, 5, missing="quiet").tolist() == [0, 1, 0, 1, 0, 0]
    with pytest.raises(ValueError, match="`threshold` is NaN"):
        anomaly.alarms([1.0], math.nan)
    assert anomaly.events([9, 0, math.nan], 5, missing="alarm").first_row.tolist() == [2, 0]


def test_events_are_ranked_and_stay_on_their_machine():
    scores = [6, 0, 7, 0, 0, 8, 20, 0]
    time = pd.date_range("2024-01-01", periods=8, freq="h", tz="Europe/Rome")
    shares = torch.tensor([[0.9, 0.1]] * 5 + [[0.25, 0.75]] * 3)
    table = anomaly.events(
        scores, [5] * 6 + [19.5] * 2, time=time, machine=list("aaaaaabb"), shares=shares, sensors=["p", "q"], join=1
    )
    columns = ["machine", "first_row", "last_row", "alarms", "peak", "excess", "sensor"]
    assert table[columns].to_numpy().tolist() == [
        ["a", 5, 5, 1, 8, 3, "q"],
        ["a", 0, 2, 2, 7, 2, "p"],
        ["b", 6, 6, 1, 20, 0.5, "q"],
    ]
    assert (table.start[1], table.end[1], table.share[0]) == (time[0], time[2], 0.75)
    quiet = anomaly.events(scores, 99, time=time, machine=list("aaaaaabb"), shares=shares)
    assert quiet.empty and list(quiet) == list(table)


def test_events_of_interleaved_machines():
    table = anomaly.events([9, 0, 9, 0, 9, 7], 5, machine=list("ababab"), time=[0, 0, 1, 1, 2, 2])
    assert table[["machine", "first_row", "last_row"]].to_numpy().tolist() == [["a", 0, 4], ["b", 5, 5]]
    with pytest.raises(ValueError, match="backwards at row 2"):
        anomaly.events([9, 9, 9], 5, time=[0, 1, 0])


def test_a_timeline_marks_each_alarm_with_its_sensor():
    shares = torch.tensor([[1.0, 0], [1, 0], [0, 1], [math.nan] * 2])
    ax = fu.plot.timeline([0, 9, 9, math.nan], 5, labels=[0, 1, 1, 0], shares=shares, sensors=["$a_", "b"])
    ax.figure.canvas.draw()
    marks = {line.get_label(): list(line.get_xdata()) for line in ax.lines[2:]}
    assert marks == {r"alarm: \$a_": [1], "alarm: b": [2], "no score": [3]}


def test_times_that_are_text_stay_text():
    ax = fu.plot.timeline([0, 9], 5, time=["$a^$", "b"])
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_xticklabels()] == [r"\$a^\$", "b"]
