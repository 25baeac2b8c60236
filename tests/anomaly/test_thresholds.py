import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fnunsup import anomaly
from fnunsup.anomaly import thresholds
from tests.helpers import normal


def test_mean_plus_three_sigma():
    threshold = thresholds.k_sigma(torch.tensor([0.08, 0.10, 0.12, 0.11, 0.09]))
    assert threshold == pytest.approx(0.1 + 3 * math.sqrt(2e-4))
    assert anomaly.alarms([0.14, 0.18], threshold).tolist() == [False, True]


def test_sigma_survives_offsets_constants_and_excused_rows():
    assert thresholds.k_sigma(torch.tensor([7001.0, 7002, 7003]), 1) == pytest.approx(7002 + (2 / 3) ** 0.5, abs=1e-9)
    assert thresholds.k_sigma([0.1] * 3, 0) == 0.1
    assert thresholds.k_sigma([-math.inf, 0, 2], 1) == 2


def test_a_rate_holds_on_new_scores():
    draws = normal(0, 3000, 40)
    exceeded = [row[-1] > thresholds.by_rate(row[:-1], 0.05) for row in draws]
    assert np.mean(exceeded) == pytest.approx(0.05, abs=0.012)  # an interpolated quantile gives 0.072
    assert thresholds.by_rate(np.arange(1, 100), 0.29) == 71  # 100 × 0.29 rounds to just under 29


def test_a_threshold_from_more_scores_than_torch_quantile_takes():
    assert thresholds.by_rate(torch.arange(2**24 + 1, dtype=torch.int32), 0.5) == 2**23


@given(st.lists(st.tuples(st.sampled_from([-math.inf, -1, 0, 1, 1 + 2**-52, 5, math.inf]), st.booleans())))
def test_no_threshold_costs_less(rows):
    scores, labels = map(np.array, zip(*rows, (0, True), (1, False), strict=True))

    def cost(threshold):
        return 3 * (labels & (scores <= threshold)).sum() + 2 * (~labels & (scores > threshold)).sum()

    assert cost(thresholds.by_cost(scores, labels, miss=3, false_alarm=2)) == min(map(cost, [-math.inf, *scores]))


def test_costs_move_the_threshold():
    scores, labels = [1, 2, 3, 4], [0, 1, 0, 1]
    assert thresholds.by_cost(scores, labels, miss=5, false_alarm=1) == 1.5
    assert thresholds.by_cost(scores, labels, miss=1, false_alarm=5) == 3.5


def test_one_for_each_machine_and_regime():
    by = pd.DataFrame({"machine": list("abababab"), "regime": [0, 0, 0, 0, 1, 1, 1, 1]}, index=range(8, 0, -1))
    scores = [0, 10, 2, 30, 5, 7, 5, 9]
    found = thresholds.per_group(thresholds.k_sigma, by, scores, k=1)
    assert found == {("a", 0): 2, ("a", 1): 5, ("b", 0): 30, ("b", 1): 9}
    assert thresholds.for_rows(found, {"machine": ["b", "a"], "regime": torch.tensor([1, 0])}).tolist() == [9, 2]
    costs = thresholds.per_group(
        thresholds.by_cost, by.machine, scores, [0, 0, 0, 1, 1, 0, 1, 0], miss=1, false_alarm=1
    )
    assert costs == {"a": 3.5, "b": 20}


def test_a_group_is_chosen_for_without_its_labels():
    labels, groups = torch.arange(60) % 2, torch.arange(60) // 20
    good_on_0 = torch.where(groups == 0, labels, 0.0)
    candidates = {"a": good_on_0, "b": torch.where(groups == 0, 0, labels * 4.0)}
    chosen = anomaly.choose_on_others(candidates, labels, groups)
    assert chosen[0] == ("b", 2, 1)
    assert anomaly.choose_on_others(candidates, torch.where(groups == 0, 1 - labels, labels), groups)[0] == chosen[0]
    assert anomaly.choose(candidates, labels) == ("b", 2, pytest.approx(0.8))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: thresholds.k_sigma([1, math.nan, 2]), "NaN in 1 rows, first in row 1"),
        (lambda: thresholds.k_sigma([1.0]), "at least two"),
        (lambda: thresholds.by_rate([], 0.1), "one value for each row"),
        (lambda: thresholds.by_rate(np.arange(50), 0.01), "pass 99"),
        (lambda: thresholds.by_rate(np.arange(50), 5), "`rate`"),
        (lambda: thresholds.by_cost([1, 2], [0, 0], miss=1, false_alarm=1), "both faults and normal"),
        (lambda: thresholds.by_cost([1, 2], [-1, 1], miss=1, false_alarm=1), "row 0 is -1"),
        (lambda: thresholds.per_group(thresholds.k_sigma, list("aab"), [1, 2, 3]), "group 'b'"),
        (lambda: thresholds.for_rows({"a": 1}, ["a", "new"]), "new"),
        (lambda: anomaly.choose_on_others({0: [1, 2]}, [0, 1], ["a", "a"]), "no others"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
