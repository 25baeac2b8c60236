import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import residuals, review, thresholds
from fnunsup.models import gmm, pca
from tests.helpers import assert_equal, normal

SENSORS = ["flow", "heat", "load", "amps"]
TABLE = pd.DataFrame(normal(0, 60, 4).numpy() * [1, 2, 3, 4] + [0, 10, 20, 30], columns=SENSORS)
PLANE = pca.fit(TABLE, 2)
orders = st.permutations(SENSORS)


@pytest.fixture(scope="module")
def fitted():
    mixture = gmm.fit(fu.random.key(0), TABLE, 1, restarts=1)
    scores = {anomaly.t_squared: PLANE, anomaly.q_residual: PLANE, anomaly.mixture: mixture}
    return scores | {residuals.transform: residuals.fit(TABLE)}


@given(orders)
def test_scores_are_the_same_in_any_order_of_columns(fitted, order):
    for fn, params in fitted.items():
        assert_equal(fn(params, TABLE[order]), fn(params, TABLE.to_numpy()))
        with pytest.raises(ValueError, match=r"lacks \['flow'\]"):
            fn(params, TABLE[order].rename(columns={"flow": "speed"}))


@given(orders)
def test_an_event_names_the_sensor_that_moved_in_any_order(fitted, order):
    faulty = TABLE.assign(heat=TABLE.heat + 100 * (TABLE.index == 7))[order]
    values, shares = anomaly.at_rows(anomaly.mixture(fitted[anomaly.mixture], faulty), np.arange(60), 60)
    for own in shares, pd.DataFrame(shares.numpy(), columns=SENSORS)[order]:
        for sensors in None, order, SENSORS:
            assert anomaly.events(values, 100, shares=own, sensors=sensors).sensor.tolist() == ["heat"]


@given(orders)
def test_a_model_hidden_in_a_function_is_not_given_other_columns(order):
    def projected(params, x):
        return pca.inverse_transform(params, pca.transform(params, x))

    if order == SENSORS:
        expected = anomaly.q_residual(PLANE, TABLE).values / 4
        np.testing.assert_allclose(anomaly.reconstruction(lambda x: projected(PLANE, x), TABLE).values, expected)
    else:
        with pytest.raises(ValueError, match="put them in the order"):
            anomaly.reconstruction(lambda x: projected(PLANE, x), TABLE[order])
    with pytest.raises(ValueError, match="must have the columns"):
        anomaly.reconstruction(lambda x: projected(PLANE, x), TABLE[order].add_prefix("new "))
    np.testing.assert_allclose(anomaly.reconstruction(torch.zeros_like, TABLE[order]).values, TABLE.pow(2).mean(axis=1))


def test_thresholds_by_two_columns_take_them_in_any_order():
    by = pd.DataFrame({"machine": [0, 0, 1, 1], "regime": [0, 1, 0, 1]})
    limits, swapped = thresholds.per_group(np.max, by, [1, 2, 3, 4]), ["regime", "machine"]
    assert thresholds.for_rows(limits, by[swapped]).tolist() == [1, 2, 3, 4]
    queue = pd.DataFrame({"machine": ["0"], "regime": ["1"], "peak": [9.0], "verdict": ["false alarm"]})
    raised = review.next_thresholds(queue, limits, swapped, miss=1, false_alarm=1)
    assert thresholds.for_rows(raised, by[swapped]).tolist() == [1, 9, 3, 4]


def test_thresholds_by_two_columns_are_a_tree_and_can_be_stored(tmp_path):
    by = pd.DataFrame({"machine": [0, 1] * 4, "regime": [0] * 4 + [1] * 4})
    found = anomaly.thresholds.per_group(anomaly.thresholds.k_sigma, by, np.arange(8.0), k=0)
    assert fu.tree.map(lambda x: 2 * x, found) == {(0, 0): 2, (1, 0): 4, (0, 1): 10, (1, 1): 12}
    fu.save(tmp_path / "thresholds.safetensors", found)
    assert fu.load(tmp_path / "thresholds.safetensors") == found
    torch.save(found, tmp_path / "thresholds.pt")
    rows = anomaly.thresholds.for_rows(torch.load(tmp_path / "thresholds.pt"), by[["regime", "machine"]])
    assert rows.tolist() == [1, 2, 1, 2, 5, 6, 5, 6]
