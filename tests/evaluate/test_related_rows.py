"""The probes choose their settings as rows from a fresh recording would have them, however the rows are related."""

from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fnunsup as fu
from fnunsup.evaluate import _folds, fine_tune, knn_probe, linear_probe
from tests.helpers import normal

KEY, SEEDS = fu.random.key(0), range(3)


def windows(seed, rows=1200, features=40, length=20, signal=1.5):
    """The means of overlapping windows, whose label changes every 60 rows and moves the first feature."""
    y = torch.arange(rows) // 60 % 2
    x = normal(seed, rows + length - 1, features).unfold(0, length, 1).sum(2) / length**0.5
    return x + signal * y[:, None] * (torch.arange(features) == 0), y


def independent(seed, rows=300):
    y = torch.arange(rows) % 3
    return normal(seed, rows, 30) + 0.3 * normal(77, 3, 30)[y], y


def by_label(pair):
    return fu.tree.take(pair, pair[1].argsort(stable=True))


def shuffled(pair):
    return fu.tree.take(pair, fu.random.permutation(KEY, len(pair[1])))


@pytest.mark.parametrize("arranged", [tuple, by_label])
@pytest.mark.parametrize("draw", [windows, independent])
def test_the_penalty_is_near_that_of_a_fresh_recording(draw, arranged):
    def exponent(seed, **options):
        return np.log10(linear_probe(KEY, arranged(draw(seed)), draw(50), **options).penalty)

    errors = [exponent(seed) - exponent(seed, validation=draw(60, 3000)) for seed in SEEDS]
    assert abs(np.mean(errors)) <= 0.7


@pytest.mark.parametrize("arranged", [tuple, by_label])
def test_a_window_is_not_classified_by_those_that_it_overlaps(arranged):
    def error(train):
        own, fresh = (knn_probe(KEY, train, test, validation=rows).tuning.accuracy for rows in (None, test))
        return own[0] - fresh[0]

    test = windows(50, 2000)
    assert -0.15 < np.mean([error(arranged(windows(seed))) for seed in SEEDS]) < 0.05
    assert error(shuffled(windows(0))) > 0.25  # the leak is there to be found


def test_fine_tuning_validates_apart_from_its_windows_and_then_trains_on_all(monkeypatch):
    runs = []
    monkeypatch.setattr(fu.evaluate.fine_tuning, "fit", lambda *a, **k: runs.append(fu.fit(*a, **k)) or runs[-1])
    train, options = windows(0, 600, signal=0), {"optimizer": fu.optim.adam(0.02), "steps": 100}
    tuned = fine_tune(KEY, train, train, encoder=fu.nn.mlp([40, 32, 16]), **options)
    assert runs[0].curve("val/accuracy")[1][-1] < 0.8  # the labels are noise, which a leak would let it predict
    read_at, scores = runs[0].curve("val/score")
    assert (tuned.run.record["steps"], tuned.run.record["data_shapes"]["data/1"]) == (read_at[scores.argmax()], [600])


@pytest.mark.parametrize("seed", SEEDS)
def test_no_fold_keeps_a_window_that_overlaps_one_of_its_class_that_it_holds(seed):
    x, y = windows(seed, 2000)
    for kept, held in _folds.folds(KEY, _folds.order_of(x, y)):
        assert kept.sum() > 1400
        for label in 0, 1:
            assert ((kept & (y == label)).nonzero() - (held & (y == label)).nonzero().T).abs().min() >= 20


@pytest.mark.parametrize("shape", [(30, 1), (300, 1), (60, 500), (3000, 5)])
def test_independent_rows_lose_none_to_gaps(shape):
    y = torch.arange(shape[0]) * 3 // shape[0]
    assert [_folds.order_of(normal(seed, *shape) + 5 * y[:, None], y).reach for seed in range(10)] == [0] * 10


def test_raw_windows_of_white_noise_are_found_to_be_related():
    x = normal(0, 1049).unfold(0, 50, 1)
    assert _folds.order_of(x, torch.arange(1000) // 250 % 2).reach >= 50


def test_intervals_over_related_test_rows_hold_the_true_accuracy():
    def holds(seed):
        x, y = windows(seed, features=1)
        row = fu.evaluate.by_subgroup(y, (x[:, 0] > 0.75).long(), 0 * y).iloc[0]
        return row.low < truth < row.high, row.balanced_low < truth < row.balanced_high

    truth = NormalDist().cdf(0.75)
    assert (np.mean([holds(seed) for seed in range(100)], 0) >= 0.88).all()


def test_an_attribute_is_not_read_from_windows_that_say_nothing_of_it():
    def by_sign(key, train, test):
        return SimpleNamespace(predictions=(test[0][:, 0] > 0).long())

    def p_value(seed, signal):
        rows = windows(seed, features=1, signal=signal)
        return fu.evaluate.sensitive_probe(KEY, rows, rows, probe=by_sign, permutations=39).p_value[0]

    assert np.mean([p_value(seed, 0) <= 0.05 for seed in range(40)]) <= 0.1
    assert np.median([p_value(seed, 2) for seed in range(5)]) <= 0.05
