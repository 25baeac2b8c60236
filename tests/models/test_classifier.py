import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import fnunsup as fu
from fnunsup.models import classifier
from fnunsup.objectives import class_cross_entropy
from fnunsup.testing import check_objective
from tests.helpers import assert_close, assert_equal, normal

KEY = fu.random.key(0)
Y = (torch.arange(400) % 10 == 0).long()  # one row in ten
X = normal(0, 400, 2) + Y[:, None]
IDENTITY = fu.nn.activation(lambda x: x)
ENCODER = fu.nn.sequential(fu.nn.linear(2, 4, bias=False), fu.nn.batch_norm(4), fu.nn.tanh)
MODEL = classifier.with_head(ENCODER, 4, 2)


def fit(algorithm, data=(X, Y), **options):
    return fu.fit(KEY, algorithm, data, progress=False, **options)


def test_encode_gives_the_features_in_inference_mode_without_the_head():
    model = MODEL._replace(divide_by=2)
    params = fit(classifier.algorithm(model, fu.optim.adam(0.1)), steps=3).params
    linear, norm, *_ = params.encoder
    layer = torch.nn.BatchNorm1d(4).eval()
    layer.weight.data, layer.bias.data = norm["scale"], norm["bias"]
    layer.running_mean, layer.running_var = norm["buffers"]["mean"], norm["buffers"]["variance"]
    features = classifier.encode(model, params, X.numpy())
    assert_close(features, layer(X / 2 @ linear["weight"]).tanh().detach())
    assert_close(classifier.logits(model, params, X), features @ params.head["weight"] + params.head["bias"])


def test_the_objective():
    def reference(logits, labels, weights):
        return F.cross_entropy(logits, labels, weights, reduction="none")

    labels = torch.tensor([0, 2, 1, 2, 2])
    check_objective(class_cross_entropy, normal(0, 5, 3), labels, torch.tensor([2.0, 3, 0.5]), reference=reference)


@pytest.mark.parametrize("weights", [None, "balanced", [1, 3]])
def test_a_head_alone_finds_weighted_logistic_regression(weights):
    model = classifier.with_head(IDENTITY, 2, 2)
    algorithm = classifier.algorithm(model, fu.optim.sgd(1.0, momentum=0.6), class_weights=weights)
    params = fit(algorithm, steps=60).params
    by_class = dict(enumerate(weights)) if isinstance(weights, list) else weights
    peer = LogisticRegression(C=1e10, class_weight=by_class, tol=1e-8).fit(X.double().numpy(), Y.numpy())
    np.testing.assert_allclose(classifier.probabilities(model, params, X.numpy()), peer.predict_proba(X), atol=1e-3)


def test_held_out_scores_are_of_the_whole_set_in_inference_mode():
    algorithm = classifier.algorithm(MODEL, fu.optim.adam(0.05), class_weights="balanced")
    run = fit(algorithm, (X, Y.bool()), held_out=(X, Y.byte()), steps=20, batch_size=16)
    predictions = classifier.predict(MODEL, run.params, X)
    assert run.final("val/balanced_accuracy") == pytest.approx(balanced_accuracy_score(Y, predictions))
    assert run.final("val/accuracy") == pytest.approx((predictions == Y).double().mean().item())


def test_what_moves_in_a_frozen_slowed_and_free_encoder():
    start = classifier.init(MODEL, KEY, ENCODER.init(fu.random.key(7)))
    frozen, slowed, free = (
        fit(classifier.algorithm(MODEL, fu.optim.sgd(1.0), **options), params=start, steps=1).params
        for options in ({"frozen": True}, {"encoder_rate": 0.25}, {})
    )
    assert_equal(frozen.encoder, ENCODER.init(fu.random.key(7)))
    assert not torch.equal(frozen.head["weight"], start.head["weight"])
    weight = start.encoder[0]["weight"]
    assert_close(4 * (slowed.encoder[0]["weight"] - weight), free.encoder[0]["weight"] - weight)
    assert_equal(slowed.head, free.head)
    assert_close(free.encoder[1]["buffers"]["mean"], 0.1 * (X @ weight).mean(0))


def test_each_run_of_a_sweep_has_its_own_encoder_data_and_class_weights():
    def make():
        return classifier.algorithm(MODEL, fu.optim.adam(0.01), class_weights="balanced")

    def data(config):
        return fu.tree.take((X, Y), slice((21, 40)[config["seed"]]))

    def params(config):
        return classifier.init(MODEL, KEY, ENCODER.init(fu.random.key(5 + config["seed"])))

    options = {"steps": 5, "batch_size": 8, "held_out": (X[:50], Y[:50]), "progress": False}
    runs = fu.sweep(make, data, params=params, seeds=2, **options)
    for run, expected in zip(runs, [[21 / 36, 21 / 6], [40 / 72, 40 / 8]], strict=True):
        assert run.params.buffers["class_weights"].tolist() == pytest.approx(expected)
        alone = fu.fit(
            fu.random.key(run.config["seed"]), make(), data(run.config), params=params(run.config), **options
        )
        assert_close((run.params, run.evals), (alone.params, alone.evals))


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({}, {"data": X}, "`data` must be the pair"),
        ({}, {"data": (X, Y.float())}, "`data` must hold integer classes"),
        ({}, {"data": (X, Y - 1)}, "`data` must hold classes from 0 to 1, not from -1 to 0"),
        ({}, {"held_out": (X, Y + 1)}, "`held_out` must hold classes from 0 to 1"),
        ({}, {"params": ENCODER.init(KEY)}, "classifier.init"),
        ({"class_weights": [1, 2, 3]}, {}, "each of 2 classes"),
        ({"class_weights": [1, -2]}, {}, "`class_weights` must be in"),
        ({"frozen": torch.tensor(1.0)}, {}, "`static`"),
    ],
)
def test_bad_input(options, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(classifier.algorithm(MODEL, fu.optim.adam(), **options), steps=1, **inputs)
