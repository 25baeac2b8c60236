import math

import pytest
import torch
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import fnunsup as fu
from fnunsup import evaluate
from fnunsup.evaluate import clusterers
from fnunsup.models import dbscan, kmeans
from tests.helpers import assert_equal, blobs, normal

KEY = fu.random.key(0)
X, TRUTH = blobs(120, 2, 3, spread=30)


@pytest.mark.parametrize("method", ["kmeans", "gmm"])
def test_true_clusters_always_come_back(method):
    result = evaluate.stability(KEY, X.numpy(), 3, method=method, resamples=4)
    assert adjusted_rand_score(result.labels, TRUTH) == 1
    assert result.adjusted_rand.tolist() == [1] * 4
    assert result.jaccard.tolist() == [1] * 3
    assert result.failures == 0


def test_the_halves_of_a_split_cluster_do_not():
    x = blobs(240, 10, 3, spread=30)[0]
    result = evaluate.stability(KEY, x, 4, resamples=6)
    whole = result.labels.bincount() == 80
    assert result.jaccard[whole].mean() > result.jaccard[~whole].mean() + 0.1
    assert result.adjusted_rand.mean() < 0.9


def test_scores_by_hand_for_a_method_that_merges_two_clusters():
    x, labels = torch.arange(8.0)[:, None], [7, 7, 9, 9, 9, 9, -1, -1]
    result = evaluate.stability(KEY, x, method=lambda key, x: x[:, 0] > 5, labels=labels, fraction=1, resamples=2)
    assert result.jaccard.tolist() == pytest.approx([1, 2 / 6, 4 / 6])
    assert result.adjusted_rand.tolist() == pytest.approx([adjusted_rand_score(labels, [0] * 6 + [1] * 2)] * 2)
    assert result.labels.tolist() == labels


def test_resamples_differ_hold_no_row_twice_and_get_noise_in_each_columns_units():
    x, seen = normal(0, 2000, 3) * torch.tensor([1e-6, 1e6, 0]), []

    def record(key, x):
        seen.append((key.item(), x))
        return x[:, 0] > 0

    evaluate.stability(KEY, x, method=record, resamples=2, fraction=0.5)
    assert [len(rows.unique(dim=0)) for _, rows in seen] == [2000, 1000, 1000]
    assert len({key for key, _ in seen}) == 3 and not torch.equal(seen[1][1], seen[2][1])
    result = evaluate.stability(KEY, x, method=record, resamples=1, fraction=1, noise=0.1)
    torch.testing.assert_close((seen[-1][1] - x).std(0), 0.1 * x.std(0), rtol=0.05, atol=0)
    flipped = math.atan(0.1) / math.pi  # the chance that the noise changes a normal number's sign
    assert result.adjusted_rand.item() == pytest.approx((1 - 2 * flipped) ** 2, abs=0.05)


def test_dbscan_as_a_function():
    result = evaluate.stability(KEY, X, method=lambda key, x: dbscan.fit(x, 3, 3), resamples=3)
    assert result.adjusted_rand.tolist() == [1] * 3


def test_scikit_learns_hdbscan_as_a_function():
    def hdbscan(key, x):
        return HDBSCAN(min_cluster_size=15, copy=True).fit_predict(x.numpy())

    strays = 500 * torch.cat([torch.eye(2), -torch.eye(2)])
    result = evaluate.stability(KEY, torch.cat([X, strays]), method=hdbscan, resamples=3)
    assert result.labels[120:].tolist() == [-1] * 4 and adjusted_rand_score(result.labels[:120], TRUTH) == 1
    assert result.adjusted_rand.tolist() == [1] * 3 and result.jaccard.tolist() == [1] * 4


def test_a_cluster_that_dissolves_into_noise_has_not_come_back():
    found = torch.where(TRUTH == 2, -1, TRUTH)
    options = {"method": lambda key, x: found, "resamples": 1, "fraction": 1}
    result = evaluate.stability(KEY, X, labels=TRUTH, **options)
    assert result.jaccard.tolist() == [1, 1, 0]
    apart = torch.where(TRUTH == 2, 3 + torch.arange(120), TRUTH)
    assert result.adjusted_rand.item() == pytest.approx(adjusted_rand_score(TRUTH, apart))


def test_choose_k_takes_noise_for_noise_too():
    def with_noise(key, x, k):
        return torch.where(x[:, 0] > X[:, 0].median(), -1, (x[:, 1] > X[:, 1].median()).long())

    table = evaluate.choose_k(KEY, X, [2], method=with_noise, criteria=["stability"], resamples=2).table
    assert table["stability"].tolist() == [1]


def test_a_column_that_varies_only_by_rounding_gets_no_noise():
    x, seen = torch.tensor([[0.0, 0.3], [1e-3, 0.1 + 0.2]], dtype=torch.float64).repeat(10, 1), []

    def by_parity(key, rows):
        seen.append(rows)
        return torch.arange(len(rows)) % 2

    fu.evaluate.stability(fu.random.key(0), x, method=by_parity, noise=0.1, resamples=2)
    assert (torch.cat(seen)[:, 1] - 0.3).abs().max() < 1e-15


def test_the_sweep_equals_a_loop_of_fits_whatever_the_chunks(monkeypatch):
    x, algorithm = normal(0, 60, 2, dtype=torch.float64), kmeans.algorithm(4)

    def loop(key, x):
        keys = [fu.random.key(seed) for seed in fu.random.split(key, 2).tolist()]
        fits = [fu.fit(own, algorithm, x, steps=3, progress=False).params for own in keys]
        return kmeans.assign(min(fits, key=lambda params: kmeans.cost(params, x)), x)

    batched = evaluate.Clusterer(algorithm, kmeans.assign, kmeans.cost, steps=3, restarts=2)
    expected = evaluate.stability(KEY, x, method=loop, resamples=3, noise=0.1)
    assert_equal(evaluate.stability(KEY, x, method=batched, resamples=3, noise=0.1), expected)
    monkeypatch.setattr(clusterers, "_ELEMENTS", 1)
    assert_equal(evaluate.stability(KEY, x, method=batched, resamples=3, noise=0.1), expected)


def test_a_resample_that_diverges_is_counted_and_left_out():
    def step(key, state, x):  # fails on any resample that holds the first row
        return fu.State(state.params / x.min(), ()), {}

    algorithm = fu.Algorithm(lambda key, x, params=None: fu.State(torch.ones(()), ()), step)
    fragile = evaluate.Clusterer(algorithm, lambda params, x: x[:, 0] > 9, lambda params, x: params, steps=1)
    x = torch.arange(20.0)[:, None]
    result = evaluate.stability(KEY, x, method=fragile, labels=x[:, 0] > 9, fraction=0.5, resamples=10)
    assert 0 < result.failures < 10
    assert result.adjusted_rand.tolist() == [1] * (10 - result.failures)
    with pytest.raises(ValueError, match="diverged"):
        evaluate.stability(KEY, x, method=fragile)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`k`"),
        ({"k": 100}, "only 96 rows"),
        ({"k": 2, "fraction": 1.5}, "fraction"),
        ({"k": 2, "noise": math.nan}, "noise"),
        ({"k": 2, "method": "ward"}, "method"),
        ({"k": 2, "method": lambda key, x: x[:, 0] > 0}, "`k` goes only"),
        ({"method": kmeans.algorithm(2)}, "Clusterer"),
        ({"method": lambda key, x: TRUTH}, "each of the 96 rows"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate.stability(KEY, X, **options)


def test_a_clustering_that_is_all_noise_is_not_called_stable():
    with pytest.raises(ValueError, match="one label"):
        evaluate.stability(fu.random.key(0), normal(0, 30, 2), method=lambda key, x: dbscan.fit(x, 1e-6, 3))


def test_many_clear_clusters_are_stable():
    truth = 7 * torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
    x, labels = truth.repeat(15, 1) + normal(0, 960, 2), torch.arange(960) % 64
    assert evaluate.stability(KEY, x, 64, labels=labels, resamples=4).adjusted_rand.min() > 0.99
