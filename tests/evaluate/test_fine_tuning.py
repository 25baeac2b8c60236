import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import fnunsup as fu
from fnunsup.evaluate import _folds, fine_tune
from tests.helpers import assert_equal, blobs, normal

KEY = fu.random.key(0)
Y = (torch.arange(400) % 10 == 0).long()  # one row in ten
X = normal(0, 400, 2) + Y[:, None]
ENCODER = fu.nn.sequential(fu.nn.linear(2, 4, bias=False), fu.nn.batch_norm(4), fu.nn.tanh)


def test_fine_tuning_with_class_weights_finds_the_rare_class():
    labels = np.array(["ok", "fault"])[Y]
    train, test = (X[:300], labels[:300]), (X[300:], labels[300:])
    options = {"encoder": ENCODER, "steps": 30, "optimizer": fu.optim.adam(0.1)}
    plain, weighted, other = (
        fine_tune(KEY, train, rows, class_weights=weights, **options)
        for rows, weights in [(test, None), (test, "balanced"), ((-test[0], np.roll(test[1], 1)), "balanced")]
    )
    assert weighted.balanced_accuracy > plain.balanced_accuracy + 0.1
    assert weighted.balanced_accuracy == pytest.approx(balanced_accuracy_score(test[1], weighted.predict(test[0])))
    assert_equal(weighted.params, other.params)


def test_fine_tuning_scales_its_inputs_as_pretraining_did():
    plain, scaled = (
        fine_tune(KEY, (X * factor, Y), (X * factor, Y), encoder=ENCODER, steps=3, divide_by=factor)
        for factor in (1, 256)
    )
    assert_equal((scaled.params, scaled.probabilities(256 * X)), (plain.params, plain.probabilities(X)))


def test_fine_tuning_keeps_the_evaluation_that_the_validation_rows_prefer():
    x, y = blobs(60, 2, 2, spread=10)
    params = ENCODER.init(fu.random.key(3))
    options = {"encoder": ENCODER, "params": params, "frozen": True, "steps": 20, "optimizer": fu.optim.adam(0.1)}
    agreeing, opposed = (fine_tune(KEY, (x, y), (x, y), validation=(x, labels), **options) for labels in (y, 1 - y))
    assert_equal(agreeing.params, agreeing.run.params)
    assert_equal(agreeing.params.encoder, params)
    assert opposed.probabilities(x)[range(60), y].mean() < agreeing.probabilities(x)[range(60), y].mean() - 0.05


def test_fine_tuning_validates_on_every_class_that_can_spare_a_row():
    y = torch.tensor([0] * 11 + [1] * 3 + [2])  # rows 0, 5 and 10 are a fifth, without class 1
    assert y[_folds.fifth(KEY, _folds.order_of(X[:15], y)).held].tolist() == [0, 0, 0, 1]
    shapes = fine_tune(KEY, (X[:15], y), (X[:15], y), encoder=ENCODER, steps=1).run.record["data_shapes"]
    assert (shapes["data/1"], shapes["held_out/1"]) == ([11], [4])
    assert not fine_tune(KEY, (X[:3], y[[0, 11, 14]]), (X[:15], y), encoder=ENCODER, steps=1).run.evals
