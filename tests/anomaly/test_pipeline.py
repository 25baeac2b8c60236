"""The parts together: no leak from the test rows or the future, no clock, and what the simulated fleet shows."""

import functools

import pandas as pd
import pytest
import torch

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import residuals, thresholds
from fnunsup.data import augment, standardize
from fnunsup.models import autoencoder, gmm, pca
from tests.helpers import assert_equal, normal

KEY = fu.random.key(0)
MODEL = autoencoder.mlp((3, 4), [8], 2)


def detect(x):
    """Fit on rows 0–199 and set thresholds on rows 200–299."""
    part = torch.bucketize(torch.arange(len(x)), torch.tensor([199, 299]))
    drift = residuals.fit(x[part == 0])
    z = residuals.transform(drift, x, length=5, segments=part)
    windows, last = fu.data.windows(z, 4, segments=part)
    corrupt = augment.compose(augment.mask(0.2), augment.jitter(0.5))
    algorithm = autoencoder.algorithm(MODEL, fu.optim.adam(1e-2), corrupt=corrupt)
    net = fu.fit(KEY, algorithm, windows[part[last] == 0], steps=10, batch_size=32, progress=False).params
    plane, mixture = pca.fit(z[part == 0], 2), gmm.fit(KEY, z[part == 0], 1, restarts=1)
    rebuilt = anomaly.reconstruction(functools.partial(autoencoder.reconstruct, MODEL, net), windows)
    scores = [anomaly.at_rows(rebuilt, last, len(x)), anomaly.mixture(mixture, z)]
    scores += [anomaly.t_squared(plane, z), anomaly.q_residual(plane, z)]
    levels = torch.stack([anomaly.sustained(own.values, 2, 3, segments=part) for own in scores])
    limits = [thresholds.k_sigma(level[203:300], 8) for level in levels]
    alarms = [anomaly.alarms(level, limit, missing="quiet") for level, limit in zip(levels, limits, strict=True)]
    return (drift, net, plane, mixture, torch.tensor(limits)), levels, torch.stack(alarms)


@pytest.fixture(scope="module")
def case():
    x = normal(0, 500, 3)
    x[400:450] += torch.tensor([90.0, -50, 70])
    return x, *detect(x)


def test_later_rows_change_nothing_fitted_and_no_earlier_score(case):
    x, fitted, levels, _ = case
    for start in 300, 420:
        refitted, changed, _ = detect(torch.cat([x[:start], 100 * normal(1, 500 - start, 3)]))
        assert_equal(refitted, fitted)
        assert_equal(changed[:, :start].nan_to_num(), levels[:, :start].nan_to_num())
        assert (changed[:, start + 5] != levels[:, start + 5]).all()


def test_inserting_normal_rows_only_shifts_the_alarms(case):
    x, _, _, alarms = case
    shifted = detect(torch.cat([x[:350], normal(2, 137, 3), x[350:]]))[2]
    assert alarms[:, 410:450].all()
    assert [(own.nonzero() + 137).tolist() for own in alarms] == [own.nonzero().tolist() for own in shifted]


def test_the_fleet_is_as_described():
    fleet = fu.data.fleet(KEY)
    pd.testing.assert_frame_equal(fleet[fleet.machine == "pump 1"], fu.data.fleet(KEY, machines=1))
    faults = anomaly.events(fleet.fault, 0.5, time=fleet.time, machine=fleet.machine)
    assert (
        len(faults) == 12 and faults.alarms.between(72, 144).all() and faults.start.min() >= pd.Timestamp("2024-01-15")
    )
    assert len(fleet) == 6 * 28 * 144 and not fu.data.fleet(KEY, machines=1, days=1, faults=0).fault.any()
    with pytest.raises(ValueError, match="need 8 `days`"):
        fu.data.fleet(KEY, days=7)


def test_on_the_simulated_fleet_context_removes_false_alarms_and_keeps_the_lead():
    pump = fu.data.fleet(KEY, machines=1, days=40)
    x = torch.tensor(pump.loc[:, "vibration":"current"].to_numpy())
    z = standardize.transform(standardize.fit(x[:1440]), x)
    scores = anomaly.mixture(gmm.fit(KEY, z[:1440], 2, restarts=2), z).values
    level = anomaly.sustained(scores, 2, regime=pump.regime, settle=6)
    threshold = thresholds.by_rate(level[1440:2880], 0.001)
    aware, blind = (
        anomaly.eventwise(anomaly.alarms(own, threshold), pump.fault, pump.time).iloc[0]
        for own in (level, anomaly.sustained(scores, 2))
    )
    assert aware.recall == 1 and aware.lead > 6 * 3600
    assert aware.false_per_day < 0.2 and blind.false_per_day > 1
