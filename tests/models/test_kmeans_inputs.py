"""k-means with sparse rows, with weights, and in its cosine form."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from torch.func import vmap
from torch.nn.functional import normalize

import fnunsup as fu
from fnunsup.data import sparse as sparse_rows
from fnunsup.data.sparse import as_csr
from fnunsup.models import kmeans
from fnunsup.models.kmeans import _data, _seeding, _sparse, _sphere, _tally
from tests.helpers import assert_close, assert_equal, blobs, normal

KEY = fu.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore::fnunsup.models.ConvergenceWarning")
forms = pytest.mark.parametrize("form", [lambda x: x, lambda x: csr(x)], ids=["dense", "sparse"])
metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def csr(x):
    return scipy.sparse.csr_array(x.numpy())


def texts(rows=200, features=60, seed=0):
    """Three topics, about eight words in a row, and no row without one."""
    x = normal(seed, rows, features, dtype=torch.float64)
    x = (x + 0.8 * (torch.arange(features) % 3 == torch.arange(rows)[:, None] % 3) - 1.5).clamp(min=0)
    x[:, 0] += ~x.any(1)
    return x


def counts(rows, seed=0):
    return fu.random.randint(fu.random.key(seed), rows, 0, 4)


def distances(centers, x, metric):
    if metric == "cosine":
        return 1 - normalize(x.double()) @ normalize(centers.double()).T
    return (x.double()[:, None] - centers.double()).square().sum(2)


def lloyd(centers, x, steps, metric, weights=None):
    x = normalize(x.double()) if metric == "cosine" else x.double()
    for _ in range(steps):
        members = torch.eye(len(centers)).double()[distances(centers, x, metric).argmin(1)].T
        members = members if weights is None else members * weights
        centers = normalize(members @ x) if metric == "cosine" else members @ x / members.sum(1, keepdim=True)
    return centers


@pytest.fixture
def never_repeated(monkeypatch):
    monkeypatch.setattr(_data, "_REPEATED_ROWS", 0)


# All forms


@forms
@metrics
@pytest.mark.parametrize(("weighted", "scale"), [(False, 1), (True, 1), (True, 1e-25), (False, 1e25)])
def test_steps_labels_and_cost_are_those_of_brute_force(form, metric, weighted, scale, monkeypatch):
    monkeypatch.setattr(_sparse, "_SCORES", 1)  # so that there are two blocks
    x, weights = texts(300).float(), normal(1, 300, dtype=torch.float64).exp() if weighted else None
    start = x[:6] + 0.01 * normal(2, 6, 60)
    params = kmeans.fit(KEY, form(scale * x), 6, init=scale * start, steps=4, metric=metric, weights=weights)
    assert params.centers.dtype == torch.float32
    centers = params.centers / (1 if metric == "cosine" else scale)
    assert_close(centers, lloyd(start, x, 4, metric, weights).float(), atol=1e-6)
    nearest, labels = distances(centers, x, metric).min(1)
    assert_equal(kmeans.assign(params, form(scale * x)), labels)
    j = float(kmeans.cost(params, form(scale * x), weights=weights)) / (1 if metric == "cosine" else scale**2)
    assert j == pytest.approx(float(nearest @ weights if weighted else nearest.sum()), rel=1e-6)


@forms
def test_weighted_steps_agree_with_scikit_learn(form):
    x, weights = texts(), normal(1, 200, dtype=torch.float64).exp().numpy()
    start = x[:5] + 0.01 * normal(2, 5, 60)
    peer = KMeans(5, init=start.numpy(), n_init=1, tol=0).fit(csr(x), sample_weight=weights)
    params = kmeans.fit(KEY, form(x), 5, init=start, weights=weights)
    assert_close(params.centers, torch.from_numpy(peer.cluster_centers_), atol=1e-12)
    assert float(kmeans.cost(params, form(x), weights=weights)) == pytest.approx(peer.inertia_, rel=1e-12)


@forms
@metrics
def test_fewer_distinct_rows_than_centres(form, metric):
    x = texts(3).repeat(20, 1)
    params = kmeans.fit(KEY, form(x), 5, metric=metric, weights=normal(0, 60).exp())
    assert 0 <= kmeans.cost(params, form(x)) < 1e-20


# Sparse rows


@metrics
@pytest.mark.parametrize("weighted", [False, True])
def test_a_small_sparse_matrix_gets_the_whole_dense_fit(metric, weighted):
    x, options = texts(), {"metric": metric, "weights": normal(1, 200).exp() if weighted else None}
    assert_close(kmeans.plus_plus(KEY, csr(x), 7, **options), kmeans.plus_plus(KEY, x, 7, **options))
    assert_close(kmeans.fit(KEY, csr(x), 7, **options), kmeans.fit(KEY, x, 7, **options), atol=1e-12)


@metrics
def test_rows_that_share_no_word_with_any_centre_go_where_dense_ones_do(metric):
    x = normalize(texts(features=40) * (normal(1, 200, 40) > 0.5))
    x = x[x.any(1)]
    assert ((x @ x[:4].T).amax(1) == 0).sum() > 20
    dense, sparse = (kmeans.fit(KEY, own, 4, init=x[:4], steps=1, metric=metric) for own in (x, csr(x)))
    assert_close(sparse, dense, atol=1e-12)


def test_every_kind_of_sparse_matrix_and_of_start():
    x = (3 * texts()).round().long()
    wanted = kmeans.fit(KEY, x, 3, init=x[:3])
    for own in csr(x).tocsc(), scipy.sparse.coo_matrix(x.numpy()), x.to_sparse(), as_csr(csr(x)):
        for init in wanted, csr(x)[:3], [x[:3].to_sparse(), x[:3]]:
            assert_close(kmeans.fit(KEY, own, 3, init=init), wanted, atol=1e-12)
        assert_equal(kmeans.assign(wanted, own), kmeans.assign(wanted, x))


def test_a_csr_tensor_may_give_a_place_twice_and_in_any_order():
    parts = torch.tensor([0, 3, 3, 5]), torch.tensor([1, 0, 1, 0, 0]), torch.tensor([1.0, 4, 2, 5, 7])
    x, origin = sparse_rows.csr(*parts, (3, 2)), kmeans.Params(torch.zeros(1, 2))
    assert kmeans.cost(origin, x) == 4**2 + 3**2 + 12**2
    assert x.col_indices().tolist() == [1, 0, 1, 0, 0] and x.values().tolist() == [1, 4, 2, 5, 7]
    tidy = as_csr(x)
    assert as_csr(tidy).values().data_ptr() == tidy.values().data_ptr()
    with pytest.raises(TypeError, match="not whole rows"):
        kmeans.cost(origin, torch.eye(2).to_sparse(1))


def test_centres_are_zero_where_all_their_rows_are():
    x = texts(features=300) * (normal(1, 200, 300) > 0.5)
    params = kmeans.fit(KEY, csr(x), 8, restarts=2)
    members = torch.eye(8).double()[kmeans.assign(params, csr(x))]
    assert_equal(params.centers != 0, members.T @ x > 0)


def test_a_matrix_that_would_take_80_gb_if_it_were_dense():
    rows, group = np.arange(10_000), np.arange(10_000) % 2
    places = np.tile(rows, 2), np.concatenate([999_999 * group, 1 + 7 * rows])
    x = scipy.sparse.csr_array((np.repeat([5.0, 1.0], 10_000), places))
    params = kmeans.fit(KEY, x, 2, restarts=3)
    assert len(set((kmeans.assign(params, x).numpy() ^ group).tolist())) == 1
    assert float(kmeans.cost(params, x)) == pytest.approx(10_000 - 2)


@metrics
def test_the_default_fit_of_a_large_sparse_matrix_finds_every_topic(metric):
    rng, topics = np.random.default_rng(0), np.arange(1000) % 20
    words = np.c_[10 * topics[:, None] + rng.integers(10, size=(1000, 10)), rng.integers(200, 2400, (1000, 30))]
    x = scipy.sparse.csr_array((np.ones(words.size), (np.arange(1000).repeat(40), words.ravel())))
    labels = kmeans.assign(kmeans.fit(KEY, x, 20, metric=metric), x)
    assert adjusted_rand_score(topics, labels) > 0.99


@pytest.mark.parametrize("gaps", [False, True])
def test_an_offset_in_a_sparse_column_does_no_harm(gaps, monkeypatch):
    monkeypatch.setattr(_sparse, "_FEW_TIES", 0)
    x = texts()
    x[:, 5] += 1e9 * (torch.arange(200) % 5 > 0 if gaps else 1)
    start = x[:6] + 0.01 * normal(2, 6, 60)
    params = kmeans.fit(KEY, csr(x), 6, init=start, steps=4)
    assert_close(params.centers, lloyd(start, x, 4, "euclidean"), rtol=1e-14, atol=1e-12)
    assert_close(kmeans.cost(params, csr(x)), distances(params.centers, x, "euclidean").amin(1).sum(), rtol=1e-9)


def test_sparse_runs_in_groups_and_seeds_from_float32(monkeypatch):
    x = csr(texts())
    wanted = kmeans.fit(KEY, x, 5, search=False)
    monkeypatch.setattr(_data, "_CENTER_VALUES", 3 * 5 * 60)
    monkeypatch.setattr(_seeding, "_SMALL_PRODUCTS", 0)
    assert_close(kmeans.fit(KEY, x, 5, search=False), wanted)


def test_sparse_input_is_checked():
    x, params = csr(texts()), kmeans.Params(torch.ones(2, 60))
    assert not kmeans.fit(KEY, scipy.sparse.csr_array((5, 4)), 2).centers.any()
    with pytest.raises(ValueError, match="59 features"):
        kmeans.assign(params, x[:, :59])
    with pytest.raises(ValueError, match="`k`"):
        kmeans.fit(KEY, x[:3], 4)
    with pytest.raises(ValueError, match="overflow"):
        kmeans.fit(KEY, 1e200 * x, 4)
    with pytest.raises(ValueError, match="vmap"):
        vmap(lambda own: kmeans.cost(own, x))(fu.tree.stack([params, params]))
    with pytest.raises(TypeError, match="sparse"):
        fu.fit(KEY, kmeans.algorithm(2), x, steps=1)


# Weights


@forms
@metrics
def test_the_default_fit_of_a_small_table_is_that_of_repeated_rows(form, metric):
    x, weights = texts(80), counts(80)
    repeated = kmeans.fit(KEY, form(x.repeat_interleave(weights, 0)), 6, metric=metric)
    assert_close(kmeans.fit(KEY, form(x), 6, weights=weights, metric=metric), repeated, atol=1e-12)


@forms
@metrics
def test_seeds_steps_and_empty_clusters_count_weights_as_repeats(form, metric, never_repeated):
    x, weights = texts(80), counts(80)
    far = torch.cat([x[:2] + 0.01, -100 - normal(0, 5, 60).abs()])
    for options in {"init": far, "steps": 1}, {"init": far}, {"search": False}:
        repeated = kmeans.fit(KEY, form(x.repeat_interleave(weights, 0)), 7, metric=metric, **options)
        weighted = kmeans.fit(KEY, form(x), 7, weights=weights, metric=metric, **options)
        assert_close(weighted, repeated, atol=1e-12)


@forms
def test_weight_0_drops_a_row_and_the_scale_of_weights_changes_nothing(form):
    x, weights = texts(80), normal(1, 80, dtype=torch.float64).exp() * (counts(80) > 0)
    x[weights == 0] = 1e200
    kept, far = weights > 0, torch.cat([texts(2) + 0.01, -100 - normal(0, 4, 60).abs()])
    for options in {"restarts": 2}, {"init": far}:
        wanted = kmeans.fit(KEY, form(x[kept]), 6, weights=weights[kept], **options)
        for scale in 1e-200, 1e200:
            assert_close(kmeans.fit(KEY, form(x), 6, weights=scale * weights, **options), wanted, atol=1e-12)
    assert_close(kmeans.cost(wanted, form(x), weights=weights), kmeans.cost(wanted, x[kept], weights=weights[kept]))


@forms
def test_a_heavy_row_leaves_nothing_behind_in_a_light_cluster(form):
    x, weights = torch.tensor([[0.1], [0.3], [5.1], [6.0]]).double(), torch.tensor([1e-20, 3e-20, 0.7, 0.9]).double()
    tally = _data.prepared(as_csr(own) if scipy.sparse.issparse(own := form(x)) else x, weights, None, False).tally(
        1, 2
    )
    tally(torch.tensor([[[5.0], [6.0]]]).double())
    own = tally(torch.tensor([[[0.0], [6.0]]]).double())
    assert float(own.residuals[0, 0] / own.counts[0, 0]) == pytest.approx(0.25)


@pytest.mark.parametrize(("kept", "labels"), [(0, 1 << 25), (1 << 23, 0)])
def test_weights_on_data_too_large_to_keep(kept, labels, monkeypatch):
    monkeypatch.setattr(_tally, "_KEPT_ELEMENTS", kept)
    monkeypatch.setattr(_tally, "_KEPT_LABELS", labels)
    x, weights = normal(0, 1500, 130) + 1e3, normal(1, 1500, dtype=torch.float64).exp()
    params = kmeans.fit(KEY, x, 4, init=x[:4], steps=3, weights=weights)
    assert_close(params.centers, lloyd(x[:4], x, 3, "euclidean", weights).float(), rtol=1e-7, atol=0)


@pytest.mark.parametrize("sample", [16, 1 << 14])
def test_seeds_are_drawn_in_proportion_to_weight(sample, monkeypatch):
    monkeypatch.setattr(_seeding, "_SAMPLE_ROWS", sample)
    x, weights = torch.arange(4.0).repeat(25)[:, None], torch.tensor([0.1, 0, 0.6, 0.3]).repeat(25)
    seeds = vmap(lambda key: kmeans.plus_plus(key, x, 1, weights=weights).centers[0, 0])(fu.random.split(KEY, 300))
    assert_close(seeds.long().bincount() / 300, weights[:4], rtol=0, atol=0.08)
    assert set(kmeans.plus_plus(KEY, x, 5, weights=weights).centers[:, 0].tolist()) == {0, 2, 3}


def test_seeding_finds_a_light_cluster_that_its_sample_misses(monkeypatch):
    monkeypatch.setattr(_seeding, "_SAMPLE_ROWS", 64)
    x = torch.cat([normal(0, 500, 2), 1e4 + normal(1, 500, 2), -1e4 + normal(2, 500, 2)])
    weights = torch.tensor([1, 1e-5, 1e-15]).repeat_interleave(500)
    assert (kmeans.plus_plus(KEY, x, 2, weights=weights).centers[:, 0] / 1e4).round().tolist() == [0, 1]


def test_the_search_spends_its_centres_where_the_weight_is():
    x = 10 * torch.arange(12.0).repeat_interleave(20)[:, None] + 0.1 * normal(0, 240, 1)
    weights = torch.where(torch.arange(240) < 120, 1e-3, 1e-12)
    params = kmeans.fit(KEY, x, 6, weights=weights, init=x[120::20], search=True)
    assert sorted((params.centers[:, 0] / 10).round().tolist()) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("weights", "message"), [([1, 1], "each of the 3"), ([1, -1, 1], "negative"), ([0.5, 0, 0], "only 1 rows count")]
)
def test_weights_are_checked(weights, message):
    with pytest.raises(ValueError, match=message):
        kmeans.fit(KEY, texts(3), 3, weights=weights)


# The cosine form


@forms
def test_lengths_and_rows_of_zeros_change_nothing(form):
    x = texts()
    other = torch.zeros(400, 60).double()
    other[1::2] = x * (100 * normal(1, 200, 1, dtype=torch.float64)).exp()
    wanted, params = (kmeans.fit(KEY, form(own), 5, metric="cosine", restarts=2) for own in (x, other))
    assert_close(params, wanted, atol=1e-12)
    assert_close(kmeans.cost(params, form(other)), kmeans.cost(params, x))
    labels = kmeans.assign(params, form(other))
    assert_equal(labels[1::2], kmeans.assign(params, x))
    assert not labels[::2].any()


@pytest.mark.parametrize("offset", [0, 1e4])
def test_the_copy_of_large_data_keeps_small_angles(offset, monkeypatch):
    monkeypatch.setattr(_sphere, "_SMALL", 0)
    monkeypatch.setattr(_tally, "_KEPT_ELEMENTS", 0)
    x = normal(0, 600, 130) + offset
    params = kmeans.fit(KEY, x, 4, init=x[:4], steps=3, metric="cosine")
    assert_close(params.centers, lloyd(x[:4], x, 3, "cosine").float(), rtol=0, atol=3e-8)


def test_the_algorithms_take_the_steps_of_brute_force_past_rows_of_zeros():
    x = texts()
    start, data = kmeans.Params(x[:4] + 0.01 * normal(2, 4, 60)), torch.cat([torch.zeros(100, 60), x])
    run = fu.fit(KEY, kmeans.algorithm(4, metric="cosine"), data, params=start, steps=3, progress=False)
    assert isinstance(run.params, kmeans.CosineParams)
    assert_close(run.params.centers, lloyd(start.centers, x, 3, "cosine"), atol=1e-12)
    assert float(run.history["j"][0]) == pytest.approx(float(distances(start.centers, x, "cosine").amin(1).sum()) / 300)
    searched = fu.fit(KEY, kmeans.split_merge(4, metric="cosine"), data, params=run.params, steps=3, progress=False)
    assert float(searched.history["j"][0]) == pytest.approx(float(kmeans.cost(run.params, x)) / 300)
    assert kmeans.cost(searched.params, x) < kmeans.cost(run.params, x)
    assert kmeans.plus_plus(KEY, data, 50, metric="cosine").centers.any(1).all()


def test_an_online_centre_points_along_the_sum_of_all_rows_that_it_has_won():
    x = normal(0, 60, 3, dtype=torch.float64) + 0.5
    x[::7] = 0
    run = fu.fit(KEY, kmeans.online(1, metric="cosine"), x, steps=10, batch_size=6, progress=False)
    assert_close(run.params.centers, normalize(normalize(x).sum(0, keepdim=True)))


def test_opposite_rows_keep_a_centre_of_length_1():
    params = kmeans.fit(KEY, torch.tensor([[2.0, 0], [-1, 0]]), 1, metric="cosine")
    assert params.centers.abs().tolist() == [[1, 0]]


def test_cosine_params_keep_their_metric_and_columns_in_a_file(tmp_path):
    table = pd.DataFrame(blobs(90, 3)[0].numpy(), columns=list("abc"))
    params = kmeans.fit(KEY, table, 3, metric="cosine")
    fu.save(tmp_path / "params", params)
    loaded = fu.load(tmp_path / "params")
    assert isinstance(loaded, kmeans.CosineParams)
    assert_close(kmeans.cost(loaded, 8 * table[list("cab")]), kmeans.cost(params, table))


def test_the_cosine_form_is_checked():
    x = texts()
    params = kmeans.plus_plus(KEY, x, 2, metric="cosine")
    for call, message in [
        (lambda: kmeans.fit(KEY, x, 2, metric="manhattan"), "`metric` must be one of"),
        (lambda: kmeans.fit(KEY, x, 2, init=params), 'pass metric="cosine"'),
        (lambda: kmeans.algorithm(2).init(KEY, x, params), 'pass metric="cosine"'),
        (lambda: kmeans.fit(KEY, x, 2, init=0 * x[:2], metric="cosine"), "`init` has a centre that is all zeros"),
        (lambda: kmeans.fit(KEY, 0 * x, 2, metric="cosine"), "no direction"),
        (lambda: kmeans.fit(KEY, torch.eye(3)[:, :2], 3, metric="cosine"), "only 2 rows count"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
