"""UMAP: its graph and its search against brute force, its maps by what they keep, and the sharing of the graph."""

import gc
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness

import fnunsup as fu
from fnunsup.models import umap
from fnunsup.models._shared import fuzzy_graph, neighbor_search
from fnunsup.models.umap import _edges
from tests.helpers import assert_close, assert_equal, blobs, normal

KEY = fu.random.key(0)
X, LABELS = blobs(150, 12, 3, spread=10)


def nearest_labels(y, labels, queries=None):
    return labels[fu.metrics.nearest_neighbors(y, 1, queries=queries)[0][:, 0]]


@pytest.fixture(scope="module")
def fitted():
    return umap.fit(KEY, X, steps=40)


@pytest.fixture
def searches(monkeypatch):
    """The number of rows in each search for neighbours."""
    found, search = [], neighbor_search.search
    monkeypatch.setattr(neighbor_search, "search", lambda x, *others: found.append(len(x)) or search(x, *others))
    return found


# The graph


@pytest.mark.parametrize("features", [3, 12])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_graph_follows_the_paper(metric, features):
    x = normal(0, 40, features, dtype=torch.float64)
    distances, directed = cdist(x, x, metric), np.zeros((40, 40))
    for i, row in enumerate(distances):
        near = row.argsort()[1:8]
        gaps = row[near] - row[near[0]]
        sigma = brentq(lambda sigma, gaps=gaps: np.exp(-gaps / sigma).sum() - math.log2(8), 1e-6, 100)
        directed[i, near] = np.exp(-gaps / sigma)
    weights = fuzzy_graph.build(fuzzy_graph.points_of(x, metric), 7, metric).weights
    np.testing.assert_allclose(weights.toarray(), directed + directed.T - directed * directed.T, atol=1e-4)


def hard_sets(rows):
    return {
        "isotropic": normal(0, rows, 30),
        "sparse": normal(1, rows, 60).abs() * (normal(2, rows, 60) > 1),
        "many clusters": 3 * normal(3, rows // 10, 20).repeat(10, 1) + normal(4, rows, 20),
        "far apart": 1e5 * normal(5, 5, 12).repeat(rows // 5, 1) + normal(6, rows, 12),
        "outlier": torch.cat([normal(7, rows - 1, 12), torch.full((1, 12), 1e30)]),
    }


@pytest.mark.parametrize("name", hard_sets(10))
def test_the_search_among_many_rows_finds_nine_in_ten_neighbours_and_their_distances(name):
    x, sample = hard_sets(5000)[name], torch.arange(0, 5000, 20)
    indices, squares = neighbor_search.search(x, torch.arange(5000), 10)
    distances = torch.tensor(cdist(x[sample], x)).scatter(1, sample[:, None], math.inf)
    found = distances.gather(1, indices[sample])
    assert (found <= distances.kthvalue(10, keepdim=True).values).double().mean() > 0.9
    assert (indices.sort().values.diff() > 0).all()
    assert_close(squares[sample].sqrt() / squares[0, 0].sqrt(), found / found[0, 0], rtol=1e-3)


@pytest.mark.parametrize("name", hard_sets(10))
def test_the_search_for_new_rows_is_exact(name):
    x, queries = hard_sets(4300)[name].roll(100, 0).split(4200)
    indices, squares = neighbor_search.search_for(x, queries, 5)
    distances, wanted = torch.tensor(cdist(queries, x)).topk(5, largest=False)
    assert_equal(indices, wanted)
    assert_close(squares.sqrt() / squares[0, 0].sqrt(), distances / distances[0, 0])


# The map


@pytest.mark.parametrize("options", [{}, {"init": "spectral"}, {"init": "random"}, {"metric": "cosine"}, {"k": 10}])
def test_a_map_of_digits_keeps_their_neighbours(options):
    x = fu.data.digits().x[:400]
    y = umap.fit(KEY, x, steps=60, **options).embedding
    assert y.shape == (400, options.get("k", 2))
    assert trustworthiness(x, y) > 0.97  # PCA has 0.85


@pytest.mark.slow
def test_all_digits_over_seeds_come_near_the_figure_of_umap_learn():
    x = fu.data.digits().x
    runs = fu.sweep(umap.algorithm, x, seeds=3, steps=200, progress=False)
    assert np.mean([trustworthiness(x, run.params.embedding) for run in runs]) > 0.989 - 0.005
    assert all(run.history["loss"][-20:].mean() < run.history["loss"][:20].mean() for run in runs)


@pytest.mark.parametrize("init", ["pca", "spectral", "random"])
def test_the_pieces_of_a_graph_stay_apart(init):
    x, labels = blobs(200, 12, 10, spread=30)
    assert_equal(nearest_labels(umap.fit(KEY, x, neighbors=5, init=init, steps=40).embedding, labels), labels)


def test_min_dist_and_repulsion_spread_the_points():
    def make(min_dist, repulsion):
        return umap.algorithm(min_dist=min_dist, repulsion=repulsion, epochs=30)

    grid = [{"min_dist": a, "repulsion": b} for a, b in [(0.0, 1.0), (0.8, 1.0), (0.0, 20.0)]]
    runs = fu.sweep(make, X, grid=grid, seeds=1, steps=30, progress=False)
    tight, *loose = (fu.metrics.nearest_neighbors(run.params.embedding, 1)[1].median().sqrt() for run in runs)
    assert min(loose) > 1.5 * tight


def test_copies_of_a_row_share_its_place_and_change_nothing(fitted):
    y = umap.fit(KEY, torch.cat([X, X[:3].repeat(40, 1)]), steps=40).embedding
    assert_equal(y[150:], y[:3].repeat(40, 1))
    assert_equal(nearest_labels(y[:150], LABELS), LABELS)


@pytest.mark.parametrize("init", ["pca", "spectral"])
@pytest.mark.parametrize("x", [X[:1], X[:2], X[:3], X[:1].T, torch.ones(9, 3), X[:20] > 0, X[:20].abs().byte()])
def test_tiny_and_odd_inputs(x, init):
    params = umap.fit(KEY, x, 3, init=init, steps=3)
    assert params.embedding.isfinite().all() and len(params.embedding.unique(dim=0)) == len(x.unique(dim=0))
    assert_equal(umap.transform(params, x), params.embedding)


@pytest.mark.parametrize("rows", [100, pytest.param(4200, marks=pytest.mark.slow)])
def test_offsets_units_and_dtypes_leave_the_map_as_it_is(rows):
    x = (normal(0, rows, 10) * 64).round()
    wanted = umap.fit(KEY, x.double(), steps=1).embedding
    for moved in x + 2**20, x * 2.0**-100, x.double() * 2.0**900, x.long() + 2**40:
        assert_equal(umap.fit(KEY, moved, steps=1).embedding.double(), wanted)


def test_cosine_ignores_the_length_of_a_row():
    lengths = 2.0 ** fu.random.randint(KEY, (150, 1), -9, 9)
    plain, scaled = (umap.fit(KEY, x, metric="cosine", steps=3) for x in (X, X * lengths))
    assert_equal(plain.embedding, scaled.embedding)
    assert_equal(umap.transform(plain, X[:5] + 1), umap.transform(scaled, 4 * (X[:5] + 1)))


# Seeds


def test_a_sweep_builds_one_graph_and_no_run_holds_it(searches):
    x = normal(11, 300, 20)
    runs = fu.sweep(lambda: umap.algorithm(epochs=3), x, seeds=4, chunk=2, steps=3, progress=False)
    assert searches == [300]
    assert sum(leaf.numel() for leaf in fu.tree.leaves(runs[0].state)) < 300 * 3 + 20
    assert_equal(runs[3].params.embedding, umap.fit(fu.random.key(3), x, steps=3).embedding)
    assert_equal(*(fu.metrics.neighbor_agreement(own) for own in (runs, runs.map(lambda run: run.params.embedding))))
    assert not runs[0].params.embedding.equal(runs[1].params.embedding)


@pytest.mark.parametrize("chunk", [2, 4])
def test_runs_on_their_own_data_have_their_own_graphs_however_few_are_kept(chunk, searches, monkeypatch):
    def data(config):
        return normal(config["seed"] + 100 * chunk, 30, 4)

    monkeypatch.setattr(_edges, "_KEPT_BYTES", 0)
    runs = fu.sweep(lambda: umap.algorithm(epochs=6), data, seeds=4, chunk=chunk, steps=6, progress=False)
    assert len(searches) <= 3 * 4
    assert_equal(runs[1].params.embedding, umap.fit(fu.random.key(1), data({"seed": 1}), steps=6).embedding)


def test_a_large_graph_is_built_once_and_freed_with_its_rows(searches, monkeypatch):
    monkeypatch.setattr(_edges, "_KEPT_BYTES", 0)
    x = normal(13, 30, 4)
    runs = fu.sweep(umap.algorithm, x, seeds=4, chunk=2, steps=30, progress=False)
    assert searches == [30] and len(_edges._kept) == 1
    del x
    gc.collect()
    assert not _edges._kept and len(runs) == 4


def test_rows_that_are_changed_in_place_get_a_new_graph(searches):
    x = normal(12, 30, 4)
    params = umap.fit(KEY, x, steps=1)
    x[0] += 1
    umap.fit(KEY, x, steps=1)
    assert searches == [30, 30] and not params.points.equal(x)


@pytest.mark.slow
def test_a_checkpoint_resumes_and_the_traced_step_is_the_eager_one(tmp_path, uncompiled):
    def train(steps, **options):
        return fu.fit(KEY, umap.algorithm(epochs=6), X, steps=steps, progress=False, **options).params

    train(3, checkpoint=tmp_path)
    assert_equal(train(6, checkpoint=tmp_path), train(6))
    assert_equal(train(6, compile=True), train(6))


# New rows


def test_new_rows_land_in_their_cluster_each_on_its_own_also_after_loading(fitted, tmp_path):
    new = X + 0.7 * normal(5, *X.shape)
    placed = umap.transform(fitted, new)
    assert_equal(nearest_labels(fitted.embedding, LABELS, placed), LABELS)
    assert_close(torch.cat([umap.transform(fitted, row) for row in new[:4].split(1)]), placed[:4], rtol=1e-6)
    fu.save(tmp_path / "map.npz", fitted)
    assert_equal(umap.transform(fu.load(tmp_path / "map.npz"), new), placed)


def test_a_row_between_two_clusters_joins_one_of_them(fitted):
    between = (X[LABELS == 0].mean(0) + X[LABELS == 1].mean(0))[None] / 2
    assert torch.cdist(umap.transform(fitted, between), fitted.embedding).min() < 0.5


def test_copies_of_a_training_row_count_once_for_a_new_row():
    new = X[:3] + 0.7 * normal(5, 3, 12)
    plain, copied = (umap.fit(KEY, x, steps=1) for x in (X, torch.cat([X, X[:3].repeat(70, 1)])))
    copied = copied._replace(embedding=torch.cat([plain.embedding, plain.embedding[:3].repeat(70, 1)]))
    assert_equal(umap.transform(copied, new), umap.transform(plain, new))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_run_places_new_rows_as_fit_does_once_it_is_given_its_training_rows(metric):
    table = pd.DataFrame(torch.cat([X, X[:9]]).numpy(), columns=list("abcdefghijkl"))
    params = fu.sweep(lambda: umap.algorithm(metric=metric, epochs=2), table, seeds=2, steps=2, progress=False)[
        0
    ].params
    wanted, turned = umap.transform(umap.fit(KEY, table, metric=metric, steps=2), table + 1), table.iloc[:, ::-1]
    assert_equal(umap.transform(params, turned + 1, training=turned), wanted)
    assert_equal(umap.transform(params, table, training=table.to_numpy()), params.embedding)
    with pytest.raises(ValueError, match="pass those as `training`"):
        umap.transform(params, table)
    with pytest.raises(ValueError, match="`training` is not the 159 rows"):
        umap.transform(params, table, training=table[::-1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: umap.fit(KEY, X, 0), "`k` must be at least 1"),
        (lambda: umap.fit(KEY, X, steps=0), "`steps` must be at least 1"),
        (lambda: umap.fit(KEY, X, neighbors=0), "`neighbors` must be at least 1"),
        (lambda: umap.fit(KEY, X, min_dist=2), "`min_dist` must be in"),
        (lambda: umap.fit(KEY, X, metric="manhattan"), "`metric` must be one of"),
        (lambda: umap.fit(KEY, X, init="tsne"), "`init` must be one of"),
        (lambda: umap.fit(KEY, X.index_fill(0, torch.tensor(7), 0), metric="cosine"), "row 7 of `x` is all zeros"),
        (lambda: fu.fit(KEY, umap.algorithm(), X, steps=1, batch_size=8), "leave out `batch_size`"),
        (lambda: umap.transform(umap.fit(KEY, X, steps=1), X[:, :2]), "`x` has 2 features"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
