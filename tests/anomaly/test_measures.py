import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from sklearn.metrics import brier_score_loss, confusion_matrix, f1_score

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import calibration, thresholds
from tests.helpers import normal


def marks(text):
    return [character == "#" for character in text]


def test_pointwise_agrees_with_scikit_learn_in_each_group():
    labels, group = normal(0, 300) > 0.5, torch.arange(300) % 3
    alarms = labels + normal(1, 300) > 0.7
    for name, row in anomaly.pointwise(alarms, labels, by=group).iterrows():
        own = labels[group == name], alarms[group == name]
        tn, fp, fn, tp = confusion_matrix(*own).ravel()
        assert row.tolist() == pytest.approx([tp, fp, fn, tn, f1_score(*own), fp / (fp + tn), fn / (tp + fn)])


def test_no_point_adjustment_and_no_made_up_rates():
    assert anomaly.pointwise(marks("#..."), marks("####")).f1.item() == 0.4
    assert anomaly.pointwise([0, 0], [0, 0])[["f1", "miss_rate"]].isna().all(axis=None)


@pytest.mark.parametrize("time", [np.arange(20) * 3600, pd.date_range("2024-03-01", periods=20, freq="h", unit="s")])
def test_events_counted_by_hand(time):
    labels = marks("....#####.....###...")
    alarms = marks("#.#...####..#.......")
    found = anomaly.eventwise(alarms, labels, time).iloc[0]
    assert found.tolist()[:9] == pytest.approx([2, 1, 0.5, 7200, 7200, 3, 0.5, 6, 4 / 12])
    assert anomaly.eventwise(alarms, labels, time, join=1).false_alarms.item() == 2
    warned = anomaly.eventwise(alarms, labels, time, early=7200).iloc[0]
    assert warned[["recall", "delay", "lead", "false_alarms"]].tolist() == [1, -7200, 5 * 3600, 1]


def test_machines_are_kept_apart_and_downtime_is_not_counted():
    table = pd.DataFrame(
        {
            "machine": list("aaaaabbbb"),
            "time": [0, 10, 20, 9000, 9010, 0, 60, 120, 180],
            "label": marks("....##..."),
            "alarm": marks("....#..#."),
        }
    ).sort_values("time")
    found = anomaly.eventwise(table.alarm, table.label, table.time, machine=table.machine, by=table.machine)
    assert found.recall.to_dict() == {"a": 1, "b": 0}
    assert (found.days * 86_400).tolist() == pytest.approx([40, 180])
    assert found.false_alarms.tolist() == [0, 1]


def test_stray_alarms_in_a_long_fault_are_no_better_than_chance():
    minutes = np.arange(1440)
    labels, alarms = (minutes >= 600) & (minutes < 900), minutes % 150 == 40
    found = anomaly.eventwise(alarms, labels, 60 * minutes).iloc[0]
    assert (alarms & labels).sum() == 2 and found.recall == 1
    assert found.chance_recall == pytest.approx(1 - math.comb(1140, 10) / math.comb(1440, 10))
    warned = anomaly.eventwise(alarms, labels, 60 * minutes, early=3600).iloc[0]
    assert warned.chance_recall == pytest.approx(1 - math.comb(1080, 10) / math.comb(1440, 10))


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(1, 6))
def test_chance_recall_is_that_of_all_orders_of_the_runs_and_quiet_rows(alarms, width):
    pieces = []
    for on, rows in itertools.groupby(alarms):
        length = len(list(rows))
        pieces += [[True] * length] if on else [[False]] * length
    circles = (np.concatenate(order) for order in itertools.permutations(pieces))
    hits = [np.r_[circle, circle][start : start + width].any() for circle in circles for start in range(6)]
    found = anomaly.eventwise(alarms, np.arange(6) < width, range(6))
    assert found.chance_recall.item() == pytest.approx(np.mean(hits))


def test_each_machine_has_its_own_chance_and_joined_alarms_move_together():
    alarms, labels, machine = marks("#.#......." + "....."), marks("....##...." + ".##.."), list("a" * 10 + "b" * 5)
    found = anomaly.eventwise(alarms, labels, range(15), machine=machine, by=machine, join=1)
    assert found.chance_recall.tolist() == pytest.approx([4 / 10, 0])


def test_a_gap_after_the_first_row_is_downtime():
    assert anomaly.eventwise([0] * 5, [0] * 5, [0, 900, 901, 902, 903]).days.item() * 86_400 == pytest.approx(5)


def test_always_alarming_does_not_look_good():
    found = anomaly.eventwise([1] * 6, marks("##..#."), range(6)).iloc[0]
    assert (found.recall, found.chance_recall, found.false_time) == (1, 1, 1)
    none = anomaly.eventwise([0, 0], [0, 0], [0, 1]).iloc[0]
    assert math.isnan(none.recall) and none.false_per_day == 0


def test_calibration_recovers_the_true_probability_in_any_units():
    scores = normal(0, 40_000).double()
    labels = fu.random.bernoulli(fu.random.key(1), (2 * scores).sigmoid())
    params = calibration.fit(1e-20 * scores[:20_000], labels[:20_000])
    p = calibration.probability(params, 1e-20 * scores[20_000:])
    assert (p - (2 * scores[20_000:]).sigmoid()).abs().mean() < 0.015
    found = calibration.measure(p, labels[20_000:]).iloc[0]
    assert found.ece < 0.015 and found.brier == pytest.approx(brier_score_loss(labels[20_000:], p))
    assert calibration.probability(params, [math.nan]).isnan().all()


def test_calibration_error_by_hand():
    found = calibration.measure([0.25, 0.25, 1, 1, 0.5, 0.5], [0, 1, 1, 0, 0, 1], by=list("aaaabb"))
    assert found.ece.to_dict() == {"a": 0.375, "b": 0}


def bursty(seed, rows=2000):
    return lfilter([0.19**0.5], [1, -0.9], normal(seed, rows).numpy())


def test_bursts_are_not_drift():
    checks = [anomaly.drift(bursty(2 * seed), bursty(2 * seed + 1), 2.0, factor=1) for seed in range(30)]
    assert sum(check.stale for check in checks) <= 1


@pytest.mark.parametrize("shift, scale", [(1.5, 1), (0, 2.5), (-1.5, 1)])
def test_a_threshold_that_floods_or_has_gone_deaf_is_stale(shift, scale):
    reference, recent = bursty(0), bursty(1) * scale + shift
    threshold = thresholds.by_rate(reference, 0.01)
    found = anomaly.drift(reference, recent, threshold)
    assert found.stale and found.observed_rate == (recent > threshold).mean()


def test_a_small_shift_is_not_stale_however_certain():
    found = anomaly.drift(normal(0, 100_000), normal(1, 100_000) + 0.1, 2.0)
    assert found.p_value < 0.01 and not found.stale
    with pytest.raises(ValueError, match="each needs 50"):
        anomaly.drift(normal(0, 100), normal(1, 20), 2.0)
