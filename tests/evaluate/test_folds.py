"""The probes choose their settings as rows from a fresh recording would have them, however the rows are related."""

from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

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


def test_fine_tuning_validates_apart_from_its_windows_and_then_trains_on_all():
    x, y = train = windows(0, 600, signal=0)
    options = {"encoder": fu.nn.mlp([40, 32, 16]), "optimizer": fu.optim.adam(0.02), "steps": 100}
    tuned = fine_tune(KEY, train, train, **options)
    kept, held = ((x[side], y[side]) for side in _folds.fifth(fu.random.split(KEY, 3)[0], _folds.order_of(x, y)))
    choosing = fine_tune(KEY, kept, train, validation=held, **options).run
    assert choosing.curve("val/accuracy")[1][-1] < 0.8  # the labels are noise, which a leak would let it predict
    steps, scores = choosing.curve("val/score")
    assert (tuned.run.record["steps"], tuned.run.record["data_shapes"]["data/1"]) == (steps[scores.argmax()], [600])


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


def test_windows_under_noise_are_found_to_be_related():
    pairs = (windows(seed, length=50) for seed in SEEDS)
    assert all(_folds.order_of(x + normal(9, *x.shape), y).reach >= 50 for x, y in pairs)


@pytest.mark.parametrize("probe", [linear_probe, knn_probe])
def test_digits_that_are_sorted_within_their_parity_score_as_if_shuffled(probe):
    x, digits = map(torch.tensor, load_digits(return_X_y=True))

    def loss(seed):
        rows, others = fu.random.permutation(fu.random.key(seed), len(x)).split(1000)
        trains = ((x[own], digits[own] % 2) for own in (rows, rows[digits[rows].argsort(stable=True)]))
        mixed, in_order = (probe(KEY, train, (x[others], digits[others] % 2)).accuracy for train in trains)
        return mixed - in_order

    assert np.mean([loss(seed) for seed in SEEDS]) < 0.005


@pytest.mark.parametrize(("groups", "size", "features"), [(4, 300, 20), (10, 100, 1), (60, 25, 30), (6, 15, 10)])
def test_rows_that_are_sorted_into_groups_are_not_related(groups, size, features):
    group = torch.arange(groups * size) // size
    tables = (normal(seed, len(group), features) + 3 * normal(seed + 50, groups, features)[group] for seed in range(10))
    assert [_folds.order_of(x, group % 2).reach for x in tables] == [0] * 10


@pytest.mark.parametrize("descending", [False, True])
def test_rows_that_are_sorted_by_a_column_are_not_related(descending):
    x = normal(0, 1000, 4) * torch.tensor([100, 1, 1, 1])
    assert _folds.order_of(x[x[:, 0].argsort(descending=descending)], torch.arange(1000) % 2).reach == 0


@pytest.mark.parametrize("rows", [7, 203, 3001])
def test_runs_cover_a_class_once_with_a_gap_on_each_side(rows):
    y, places = torch.zeros(rows, dtype=torch.int64), torch.arange(rows)
    folds = _folds.folds(KEY, _folds.order_of(normal(0, rows, 2), y)._replace(reach=10))
    assert (sum(fold.held.long() for fold in folds) <= 1).all()
    for kept, held in folds:
        gaps = (places[:, None] - places[held]).abs().amin(1)
        assert torch.equal(kept, gaps > min(10, rows // 5))
        assert abs(held.sum() - rows / 5) <= 15


def test_windows_of_sorted_groups_put_every_group_in_every_fold():
    group = torch.arange(12_000) // 3000
    x = windows(0, 12_000, length=5, signal=0)[0] + normal(9, 4, 40)[group]
    for side in _folds.folds(KEY, _folds.order_of(x, group % 2))[0]:
        assert group[side].bincount(minlength=4).min() > 300


def test_intervals_are_no_wider_for_test_rows_that_are_sorted_into_groups():
    def width(right):
        row = fu.evaluate.by_subgroup(torch.ones(len(right), dtype=torch.int64), right.long(), 0 * right).iloc[0]
        return row.high - row.low

    for seed in SEEDS:
        right = normal(seed, 2000) < torch.linspace(-0.5, 2, 10).repeat_interleave(200)
        assert width(right) == pytest.approx(width(right[fu.random.permutation(KEY, 2000)]))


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
