import functools
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn import datasets
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import StandardScaler

import fnunsup as fu
from fnunsup.anomaly import outliers, thresholds
from tests.helpers import assert_close, assert_equal, normal, run_script
from tests.memory import largest_tensor

KEY = fu.random.key(0)
NEIGHBOR_METHODS = "combined", "knn", "lof"
each_method = pytest.mark.parametrize("method", outliers.METHODS)


def rows(seed, *shape):
    return normal(seed, *shape, dtype=torch.float64)


def fit(x, method, **options):
    return outliers.fit(KEY, x, method=method, **options, **({"steps": 10} if method == "dte" else {}))


def scores(x, new, method, **options):
    return outliers.score(fit(x, method, **options), new)


def far_clusters(seed, n):
    """Too tight for float32 products to tell their rows apart."""
    return 1e-5 * rows(seed, n, 20) + (torch.arange(n) % 2)[:, None]


TABLES = {
    "tree": (rows(0, 700, 3).exp(), 2 * rows(1, 60, 3)),
    "products": (rows(0, 1300, 20), 2 * rows(1, 60, 20)),
    "wide": (rows(0, 40, 90), rows(1, 20, 90)),
    "few": (rows(0, 4, 2), rows(1, 5, 2)),
    "copies": (rows(0, 60, 4).repeat_interleave(torch.arange(60) % 8 + 1, 0), rows(0, 90, 4)),
    "copies in a tree": (torch.cat([rows(0, 600, 2), rows(0, 9, 2).repeat(40, 1)]), rows(0, 620, 2)[::10]),
    "far clusters": (far_clusters(0, 200), far_clusters(1, 30)),
}
each_table = pytest.mark.parametrize(("x", "new"), TABLES.values(), ids=TABLES)


def standardized(x, new):
    scaler = StandardScaler().fit(x.numpy())
    return scaler.transform(x.numpy()), scaler.transform(new.numpy())


# Against oracles


@each_table
def test_knn_is_the_distance_to_the_fifth_neighbour(x, new):
    (z, queries), k, params = standardized(x, new), min(5, len(x) - 1), fit(x, "knn")
    np.testing.assert_allclose(outliers.score(params, new), np.sort(cdist(queries, z))[:, k - 1], 1e-7, 1e-12)
    np.testing.assert_allclose(outliers.normal_scores(params), np.sort(cdist(z, z))[:, k], 1e-7)


def test_knn_merges_the_tiles_of_many_rows_in_bounded_memory():
    x, new = rows(0, 34_000, 16), rows(1, 600, 16)
    found, largest = largest_tensor(lambda: scores(x, new, "knn"))
    z, queries = standardized(x, new[::20])
    np.testing.assert_allclose(found[::20], np.sort(cdist(queries, z))[:, 4], 1e-7)
    assert largest < len(x) * len(new) / 4


@each_table
@pytest.mark.filterwarnings("ignore:Duplicate values")
def test_lof_is_scikit_learns(x, new):
    (z, queries), params = standardized(x, new), fit(x, "lof")
    peer = LocalOutlierFactor(min(20, len(x) - 1), novelty=True, algorithm="kd_tree").fit(z)
    np.testing.assert_allclose(outliers.score(params, new), -peer.score_samples(queries), 1e-5)
    np.testing.assert_allclose(outliers.normal_scores(params), -peer.negative_outlier_factor_, 1e-5)


@pytest.mark.parametrize("table", ["tree", "wide", "few", "copies"])
def test_the_default_follows_its_definition(table):
    x, new = (own.numpy() for own in TABLES[table])
    (n, d), gaps = x.shape, abs(x - np.quantile(x, 0.5, 0, method="lower"))
    z, queries = (own / (gaps.mean(0) / np.sqrt((gaps > 0).mean(0))) for own in (x, new))

    def departure(row, others):
        distances = np.linalg.norm(others - row, axis=1)
        near = np.argsort(distances)[: min(30, n - 1)]
        weights = distances[near[-1]] ** 2 - distances[near] ** 2
        return distances[near[:5]].mean(), row - np.average(others[near], 0, weights)

    def length(residual, covariance):
        return math.sqrt(residual @ np.linalg.solve(covariance, residual))

    own = [departure(row, np.delete(z, i, 0)) for i, row in enumerate(z)]
    covariance = sum(np.outer(r, r) for _, r in own) / n
    covariance += math.sqrt(d / n) * covariance.diagonal().mean() * np.eye(d)
    left_out = np.array([(distance, length(r, covariance - np.outer(r, r) / n)) for distance, r in own])
    medians = [np.quantile(part[part > 0], 0.5, method="lower") for part in left_out.T]
    parts = np.array([(distance, length(r, covariance)) for distance, r in (departure(row, z) for row in queries)])

    params = outliers.fit(KEY, x)
    np.testing.assert_allclose(outliers.score(params, new), (parts / medians).max(1), 1e-4)
    np.testing.assert_allclose(outliers.normal_scores(params), (left_out / medians).max(1), 1e-4)


# What the scores are for


def test_the_default_sees_a_small_step_off_a_curve_and_a_hole_in_a_ring():
    def sheet(seed, n, step=0):
        x = rows(seed, n, 6)
        return torch.column_stack([x[:, :5], x[:, 0] + x[:, 1] + 0.01 * x[:, 5] + step])

    new, labels = torch.cat([sheet(1, 200), sheet(2, 200, step=1)]), np.arange(400) >= 200
    combined, knn = (roc_auc_score(labels, scores(sheet(0, 1000), new, method)) for method in ("combined", "knn"))
    assert combined > 0.9 > 0.8 > knn

    ring = torch.nn.functional.normalize(rows(0, 300, 2)) + 0.01 * rows(1, 300, 2)
    params = outliers.fit(KEY, ring)
    assert outliers.score(params, torch.zeros(1, 2)) > outliers.normal_scores(params).max()


@pytest.mark.parametrize("method", NEIGHBOR_METHODS)
def test_scores_keep_their_order_in_the_far_tail(method):
    new = 10.0 ** torch.tensor([1.0, 2, 4, 9, 30, 60], dtype=torch.float64)[:, None] * rows(1, 1, 20)
    found = scores(rows(0, 100, 20), torch.cat([new, new[:1] * 1e300]), method)
    assert (found.diff() > 0).all()
    assert found.isfinite().all()


@pytest.mark.parametrize("method", NEIGHBOR_METHODS)
@pytest.mark.parametrize(("n", "features"), [(400, 4), (100, 150)])
def test_normal_scores_give_about_the_rate_that_was_asked_for(method, n, features):
    rates = []
    for seed in range(4):
        x = rows(seed, n + 500, features) @ rows(9, features, features)
        params = fit(x[:n], method)
        cut = thresholds.by_rate(outliers.normal_scores(params), 0.1)
        rates.append((outliers.score(params, x[n:]) > cut).double().mean())
    assert 0.05 < np.mean(rates) < 0.16


def test_dte_learns_that_rows_off_a_line_are_noisy():
    x = rows(0, 900, 1) * torch.tensor([1.0, 100, -0.01]) + 1000
    off = x[600:] + 0.7 * x.std(0) * rows(1, 300, 3)
    params = outliers.fit(KEY, x[:600], method="dte", steps=150)
    cut = thresholds.by_rate(outliers.normal_scores(params), 0.1)
    assert len(outliers.normal_scores(params)) == 60
    assert (outliers.score(params, x[600:]) > cut).double().mean() < 0.25
    assert (outliers.score(params, off) > cut).double().mean() > 0.85


# Laws


@each_method
@pytest.mark.parametrize("features", [3, 20])
def test_a_score_does_not_depend_on_the_other_rows_even_among_ties(method, features):
    x, new = (2 * rows(0, 900, features)).round(), (2 * rows(1, 40, features)).round()
    params = fit(x, method)
    alone = torch.cat([outliers.score(params, row[None]) for row in new])
    assert_close(outliers.score(params, torch.cat([new, 1e6 * new]))[:40], alone, 1e-12, 0)


@each_method
def test_units_offset_and_dtype_do_not_matter(method):
    x = (64 * rows(0, 260, 4)).round()
    moved = ((x + torch.tensor([1e6, 0, -3e5, 7])) * 2.0 ** torch.tensor([0, -80, 80, 3])).float()
    assert_close(scores(moved[:200], moved[200:], method), scores(x[:200], x[200:], method))


def test_the_default_ignores_which_of_tied_rows_is_the_last_neighbour():
    x = (2 * rows(0, 1100, 3)).round()
    assert_close(scores(0.3 * x[:1000].flip(0), 0.3 * x[1000:], "combined"), scores(x[:1000], x[1000:], "combined"))


def test_the_default_ignores_a_constant_column_until_it_changes_in_any_units():
    def with_column(x, value):
        return torch.column_stack([x, torch.full((len(x),), value, dtype=x.dtype)])

    x, new = rows(0, 100, 3), rows(1, 10, 3).float()
    params = fit(with_column(x, 1e-9), "combined")
    assert_close(outliers.score(params, with_column(new, 1e-9)), scores(x, new, "combined"))  # despite float32
    assert (outliers.score(params, with_column(new, 2e-9)) > outliers.normal_scores(params).max()).all()


ODD = {
    "two rows": rows(0, 2, 3),
    "equal rows": torch.ones(50, 3),
    "two kinds of rows": torch.eye(2, 3).repeat(50, 1),
    "flags": rows(0, 80, 3) > 1,
    "whole numbers": (rows(0, 80, 3) * 3).long(),
    "equal columns": rows(0, 80, 1).expand(-1, 3),
    "one column": rows(0, 80, 1).half(),
}


@each_method
@pytest.mark.parametrize("x", ODD.values(), ids=ODD)
def test_odd_tables_get_finite_scores(method, x):
    params = fit(x, method)
    own, far = outliers.score(params, x), outliers.score(params, x.double() + 1000)
    assert torch.cat([own, far, outliers.normal_scores(params)]).isfinite().all()
    assert method in ("dte", "lof") or far.min() > own.max()


@each_method
def test_params_repeat_save_and_keep_their_columns(method, tmp_path):
    x, new = (pd.DataFrame(rows(seed, 50, 3).numpy(), columns=list("abc")) for seed in range(2))
    params, before = fit(x, method), x.copy()
    assert_equal(fit(x, method), params)
    fu.save(tmp_path / "params", params)
    loaded = fu.load(tmp_path / "params")
    assert_equal(outliers.score(loaded, new[list("cab")]), outliers.score(params, new.to_numpy()))
    assert_equal(outliers.normal_scores(loaded), outliers.normal_scores(params))
    assert x.equals(before)


@each_method
def test_a_second_device_gives_the_scores_of_the_cpu(method, second_device):
    x, new = TABLES["copies in a tree" if method == "knn" else "copies"]
    there = scores(x.to(second_device), new.to(second_device), method)
    assert_close(there.cpu(), scores(x, new, method))


def test_max_rows_fits_a_sample_that_the_key_draws():
    x = torch.arange(200.0)[:, None]
    first, second = (outliers.fit(fu.random.key(seed), x, method="knn", neighbors=1, max_rows=50) for seed in range(2))
    kept = outliers.score(first, x) == 0
    assert kept.sum() == 50
    assert kept[100:].sum() > 10
    assert not kept.equal(outliers.score(second, x) == 0)


X = rows(0, 10, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X, "forest"), "`method` must be one of"),
        (lambda: fit(X[:1], "knn"), "`x` has one row"),
        (lambda: fit(X.log(), "knn"), "`x` has NaN"),
        (lambda: fit(X, "lof", neighbors=10), "`neighbors` is 10, but the data has only 9 other rows"),
        (lambda: fit(X, "dte", neighbors=3), "'dte' takes no `neighbors`"),
        (lambda: fit(X, "knn", steps=3), "'knn' takes no `steps`"),
        (lambda: fit(X, "knn", max_rows=1), "`max_rows` must be at least 2"),
        (lambda: outliers.fit(0, X), "`key` must come from"),
        (lambda: scores(X, X[:, :1], "knn"), "`x` has 1 features, but the model has 2"),
        (lambda: outliers.score(fu.data.standardize.fit(X), X), "`params` must be outliers.Params"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


# On real data


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wine", "breast_cancer", "digits", "fashion_mnist"])
def test_the_default_is_as_good_as_knn_with_one_class_against_the_rest(name, request):
    if name == "fashion_mnist":
        x, y = (own.numpy() for own in fu.data.fashion_mnist(request.getfixturevalue("fashion_folder"))[1])
    else:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, found = x.reshape(len(x), -1), {"combined": [], "knn": []}
    for label in np.unique(y):
        for seed in range(1 if name == "fashion_mnist" else 5):
            order = np.random.default_rng(seed).permutation(len(y))
            train = order[y[order] == label][::2]
            test = order[~np.isin(order, train)][:1500]
            for method, own in found.items():
                own.append(100 * roc_auc_score(y[test] != label, scores(x[train], x[test], method)))
    print(name, {method: round(float(np.mean(own)), 1) for method, own in found.items()})
    assert np.mean(found["combined"]) > np.mean(found["knn"]) - 0.5


@pytest.mark.slow
def test_the_script_reproduces_the_published_column_and_stops_if_it_cannot(real_data, tmp_path):
    run = functools.partial(run_script, "outliers.py", tmp_path, "--quick", "--data")
    metrics = run(real_data)
    assert metrics["knn_reproduced"] == metrics["sets"] == 2
    assert metrics["dte/mean/low"] < metrics["dte/mean/auroc"] < metrics["dte/mean/high"]

    shutil.copy(real_data / "adbench/yeast.npz", tmp_path)
    (pd.read_csv(real_data / "adbench/published.csv", index_col=0) + 0.01).to_csv(tmp_path / "published.csv")
    with pytest.raises(AssertionError, match="The KNN column differs"):
        run(tmp_path)
