import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.preprocessing import StandardScaler

import fnunsup as fu
from fnunsup.evaluate import _folds, features, linear_probe
from fnunsup.models._shared.restarts import ConvergenceWarning
from tests.helpers import assert_equal, blobs, normal

KEY = fu.random.key(0)
X, Y = blobs(300, 6, 4, spread=0.8)
Y = Y.clamp(max=2)  # one class is twice the others
TRAIN, TEST = (X[:200], Y[:200]), (X[200:], Y[200:])


def peer(train, x, penalty, class_weight=None, solver="newton-cholesky"):
    scaler = StandardScaler().fit(train[0].double().numpy())
    binary = 2 if len(train[1].unique()) == 2 else 1  # it then fits the difference of our two columns
    C = binary / (penalty * len(train[0]))
    model = LogisticRegression(C=C, class_weight=class_weight, solver=solver, tol=1e-10)
    model.fit(scaler.transform(train[0].double().numpy()), train[1].numpy())
    return model.predict_proba(scaler.transform(x.double().numpy()))


def test_features_come_in_batches_without_gradients():
    sizes, weight = [], normal(0, 6, 2).requires_grad_()
    result = features(lambda x: sizes.append(len(x)) or {"z": x @ weight}, X.numpy(), batch_size=128)
    assert sizes == [128, 128, 44] and not result["z"].requires_grad
    torch.testing.assert_close(result["z"], X @ weight)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.mean(0), "a row for each"),
        (lambda x: x @ x.T, "depends on the batch"),
        (torch.nn.Dropout(), "eval"),
    ],
)
def test_features_must_be_of_each_row_alone(fn, message):
    with pytest.raises(ValueError, match=message):
        features(fn, X)


@pytest.mark.parametrize("penalty", [1e-5, 1e-2, 10])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("class_weights", [None, "balanced"])
def test_it_agrees_with_scikit_learn(penalty, classes, class_weights):
    train, test = ((x, y.clamp(max=classes - 1)) for x, y in (TRAIN, TEST))
    probe = linear_probe(KEY, train, test, penalty=penalty, class_weights=class_weights)
    expected = peer(train, test[0], penalty, class_weights)
    np.testing.assert_allclose(probe.probabilities(test[0]), expected, atol=3e-4)
    assert probe.accuracy == (expected.argmax(1) == test[1].numpy()).mean()
    assert probe.balanced_accuracy == pytest.approx(balanced_accuracy_score(test[1], expected.argmax(1)))


@pytest.mark.parametrize("rows", [30, 4200], ids=["wider than long", "sampled curvature"])
def test_it_converges_in_few_passes_on_correlated_and_constant_features(rows):
    x, y = fu.data.digits()
    train = x.repeat(3, 1)[:rows], y.repeat(3)[:rows]
    probe = linear_probe(KEY, train, (x, y), penalty=1e-3, steps=100, tol=1e-10)
    np.testing.assert_allclose(probe.probabilities(x), peer(train, x, 1e-3), atol=1e-3)


def test_many_classes_and_few_features():
    x, y = blobs(400, 2, 40)
    probe = linear_probe(KEY, (x, y), (x, y), penalty=1e-2)
    np.testing.assert_allclose(probe.probabilities(x), peer((x, y), x, 1e-2), atol=3e-4)


def test_the_penalty_is_the_best_on_the_validation_rows():
    train = X[:40], Y[:40]
    probe = linear_probe(KEY, train, TEST, validation=(X[40:200], Y[40:200]))
    penalties = [10 ** (i / 2) for i in range(-8, 3)]
    losses = {penalty: log_loss(Y[40:200], peer(train, X[40:200], penalty)) for penalty in penalties}
    assert probe.penalty == min(losses, key=losses.get)
    np.testing.assert_allclose(probe.tuning.log_loss, probe.tuning.penalty.map(losses), rtol=0.01)


def test_noise_gets_a_strong_penalty_and_separable_classes_a_weak_one():
    noise, clear = (normal(5, 200, 50), Y[:200]), blobs(200, spread=20)
    assert linear_probe(KEY, noise, noise).penalty >= 1
    assert linear_probe(KEY, clear, clear).penalty <= 1e-5


def test_the_test_set_changes_nothing_fitted():
    probe, other = (linear_probe(KEY, TRAIN, test) for test in (TEST, (3 * TEST[0] + 1, TEST[1].roll(1))))
    assert_equal(probe.params, other.params)
    assert probe.tuning.equals(other.tuning) and probe.accuracy > other.accuracy


def test_folds_are_disjoint_stratified_and_leave_every_class():
    codes = torch.tensor([0] * 50 + [1] * 10 + [2] * 2 + [3])
    folds = _folds.folds(KEY, _folds.order_of(X[:63], codes)._replace(reach=0))
    assert sum(held.long() for _, held in folds).tolist() == [1] * 62 + [0]
    for kept, held in folds:
        assert codes[held].bincount()[:2].tolist() == [10, 2] and codes[kept].bincount().all()
        assert torch.equal(kept, ~held)
    assert len(_folds.folds(KEY, _folds.order_of(normal(0, 10_000, 1), torch.arange(10_000) % 2))) == 1


@pytest.mark.parametrize("seed", range(3))
def test_nearly_constant_features_are_magnified_only_if_they_tell_the_labels(seed):
    x, y = blobs(1200, 5, seed=seed, spread=1.0)
    noise = normal(seed + 10, 1200, 150)

    def accuracy(z, **options):
        return linear_probe(KEY, (z[:150], y[:150]), (z[150:], y[150:]), **options).accuracy

    faint_noise, faint_signal = torch.cat([x, 1e-4 * noise], 1), torch.cat([1e-4 * x, noise[:, :3]], 1)
    assert accuracy(faint_noise) > accuracy(x) - 0.02 > accuracy(faint_noise, standardize=True)
    assert accuracy(faint_signal) == accuracy(faint_signal, standardize=True) > accuracy(x) - 0.05


def test_over_a_thousand_classes():
    x, y = normal(0, 1100, 2), torch.arange(1100) % 1030
    probe = linear_probe(KEY, (x, y), (x, y), penalty=1e-2)
    np.testing.assert_allclose(probe.probabilities(x), peer((x, y), x, 1e-2), rtol=5e-3)


@pytest.mark.parametrize("standardize", [True, False])
def test_offsets_and_units_change_nothing(standardize):
    x = torch.cat([(16 * X).round(), torch.zeros(300, 1)], 1)
    rows = [x, x + 2**20, x * 2**-40, (x + 128).to(torch.uint8), x.double(), x.half()]
    probes = [linear_probe(KEY, (z, Y), (z, Y), standardize=standardize, penalty=0.01) for z in rows]
    for probe, z in zip(probes, rows, strict=True):
        torch.testing.assert_close(probe.probabilities(z), probes[0].probabilities(x), atol=1e-4, rtol=0)
    assert probes[0].params.scale[:6].unique().numel() == (6 if standardize else 1)


def test_text_labels_tables_and_a_class_that_training_lacks():
    names = np.array(["ok", "leak", "worn"])
    labels = ["new", *names[TEST[1]][1:]]
    train, test = (pd.DataFrame(TRAIN[0].numpy()), pd.Series(names[TRAIN[1]])), (TEST[0].numpy(), labels)
    probe = linear_probe(KEY, train, test, penalty=0.01, class_weights={"ok": 2, "leak": 2, "worn": 1})
    expected = names[peer(TRAIN, TEST[0], 0.01, "balanced").argmax(1)]
    assert probe.classes.tolist() == ["leak", "ok", "worn"]
    assert probe.predictions.tolist() == probe.predict(TEST[0]).tolist() == expected.tolist()
    assert probe.accuracy == (expected == np.array(labels)).mean()


def test_one_label_for_each_class_and_collapsed_features():
    x, y = blobs(spread=20)
    probe = linear_probe(KEY, (x[:3], y[:3]), (x, y))
    assert probe.accuracy == 1 and probe.tuning.empty
    probe = linear_probe(KEY, (torch.ones(300, 2, 2), Y), (torch.ones(300, 2, 2), Y))
    assert (probe.accuracy, probe.balanced_accuracy) == pytest.approx((1 / 2, 1 / 3))
    np.testing.assert_allclose(probe.probabilities(torch.ones(1, 4)), [[0.25, 0.25, 0.5]], atol=1e-4)


def test_it_warns_if_it_did_not_converge():
    with pytest.warns(ConvergenceWarning, match="raise `steps`") as caught:
        linear_probe(KEY, TRAIN, TEST, steps=2)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": X}, "`train` must be the pair"),
        ({"train": (X, Y[:5])}, "`train` must have one value for each of the 300 rows"),
        ({"train": (X, 0 * Y)}, "two classes"),
        ({"train": (X, X[:, 0])}, "not whole numbers"),
        ({"test": (X / 0, Y)}, "`test` has NaN"),
        ({"test": (X[:, :2], Y)}, "`test` has rows of shape"),
        ({"test": (X, Y.numpy().astype(str))}, "no label of `test`"),
        ({"validation": (X, Y + 1)}, "`validation` has the label 3"),
        ({"penalty": 0}, "`penalty` must be in"),
        ({"class_weights": {0: 1}}, "a positive weight to each label"),
        ({"class_weights": "even"}, "`class_weights` must be"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear_probe(KEY, **{"train": TRAIN, "test": TEST, **change})


@pytest.mark.slow
def test_fashion_pixels(fashion_folder):
    train, test = fu.data.fashion_mnist(fashion_folder)
    assert linear_probe(KEY, train, test).accuracy == pytest.approx(0.844, abs=0.005)
    few = train.x[:600].flatten(1), train.y[:600]
    probe = linear_probe(KEY, few, (test.x.flatten(1), test.y), standardize=True)
    assert probe.accuracy == pytest.approx(0.785, abs=0.015)
    expected = peer(few, test.x.flatten(1), probe.penalty, solver="newton-cg")
    assert np.abs(probe.probabilities(test.x).numpy() - expected).max() < 2e-3
