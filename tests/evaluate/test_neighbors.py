import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

import fnunsup as fu
from fnunsup.evaluate import knn_probe
from tests.helpers import blobs, normal
from tests.memory import largest_tensor

KEY = fu.random.key(0)
X, Y = blobs(200, 4, 2, spread=0.7)
TRAIN, TEST = (X[:120], Y[:120]), (X[120:], Y[120:])


def peer(k, metric="euclidean"):
    return KNeighborsClassifier(k, metric=metric).fit(TRAIN[0].double().numpy(), TRAIN[1].numpy())


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_it_agrees_with_scikit_learn(metric):
    probe = knn_probe(KEY, TRAIN, TEST, k=7, metric=metric)
    np.testing.assert_allclose(probe.probabilities(TEST[0]), peer(7, metric).predict_proba(TEST[0]))
    assert probe.predictions.tolist() == probe.predict(TEST[0]).tolist() == peer(7, metric).predict(TEST[0]).tolist()
    assert probe.accuracy == peer(7, metric).score(*TEST)


def test_k_is_chosen_by_leaving_one_out_or_on_given_rows_and_never_on_the_test_set():
    ks = [1, 5, 21]
    left_out = [(peer(k).predict(None) == TRAIN[1].numpy()).mean() for k in ks]
    for test in TEST, (TEST[0], 1 - TEST[1]):
        probe = knn_probe(KEY, TRAIN, test, k=[*ks, 500])
        assert probe.tuning.accuracy.tolist() == pytest.approx(left_out) and probe.k == ks[np.argmax(left_out)]
    given = knn_probe(KEY, TRAIN, TRAIN, validation=TEST, k=ks)
    assert given.tuning.accuracy.tolist() == pytest.approx([peer(k).score(*TEST) for k in ks])


def test_a_row_is_never_its_own_neighbour_even_among_copies():
    train = torch.tensor([0.0, 0, 9, 9]), torch.tensor([0, 1, 0, 1])
    assert knn_probe(KEY, train, train, k=[1, 2]).tuning.accuracy.tolist() == [0, 0]


def test_ties_weights_and_offsets():
    train = torch.tensor([0.0, 3, 10]) + 30_000, ["b", "a", "a"]
    test = torch.tensor([1.0, 2]) + 30_000, ["b", "a"]
    assert knn_probe(KEY, train, test, k=2).predictions.tolist() == ["b", "a"]
    assert knn_probe(KEY, train, test, k=3).predictions.tolist() == ["a", "a"]
    assert knn_probe(KEY, train, test, k=3, class_weights={"a": 1, "b": 3}).predictions.tolist() == ["b", "b"]


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr("fnunsup.metrics.distances._BLOCK", 50_000)
    monkeypatch.setattr("fnunsup.metrics._search._BLOCK", 50_000)
    monkeypatch.setattr("fnunsup.metrics._search.QUERIES", 64)
    rows = normal(0, 600, 2), torch.arange(600) % 3
    assert largest_tensor(lambda: knn_probe(KEY, rows, rows))[1] <= 50_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 121}, "allow at most 120"),
        ({"metric": "dot"}, "`metric` must be one of"),
        ({"metric": "cosine", "test": (0 * X, Y)}, "row 0 of `test` is all zeros"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        knn_probe(KEY, **{"train": TRAIN, "test": TEST, **change})
