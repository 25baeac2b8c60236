import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist, squareform
from sklearn.isotonic import IsotonicRegression
from sklearn.manifold import smacof

import fnunsup as fu
from fnunsup.metrics import pairwise_distances
from fnunsup.models import mds, pca
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
x = normal(0, 25, 4, dtype=torch.float64)
table = pairwise_distances(x)


@pytest.mark.parametrize("rows", [25, 600])
def test_classical_scaling_is_pca_and_places_new_points_like_it(rows):
    data = normal(1, rows, 4, dtype=torch.float64)
    distances, params = pairwise_distances(data), pca.fit(data, 2)
    y, scores = mds.classical(distances, 2), pca.transform(params, data)
    signs = (y * scores).sum(0).sign()
    assert_close(y, scores * signs)
    assert (y.amax(0) > -y.amin(0)).all()
    assert_close(mds.transform(y, distances, pairwise_distances(x, data)), pca.transform(params, x) * signs)
    assert_close(torch.func.vmap(mds.classical, (0, None))(torch.stack([distances, 2 * distances]), 2)[1], 2 * y)


@pytest.mark.parametrize("rows", [12, 600])
def test_a_ring_has_two_equal_axes_and_no_third(rows):
    angles = torch.arange(rows) * 2 * torch.pi / rows
    ring = pairwise_distances(torch.stack([angles.cos(), angles.sin()], 1))
    y = mds.classical(ring, 3)
    assert_close(pairwise_distances(y), ring)
    assert not y[:, 2].any()
    assert not mds.classical(0 * ring, 2).any()


@pytest.mark.parametrize("metric", [True, False])
def test_the_stress_of_a_step_is_that_of_its_output(metric):
    tied = (3 * table).round()
    run = fu.fit(KEY, mds.algorithm(metric=metric), tied, steps=1, progress=False)
    d, given = pdist(run.params.embedding), squareform(tied)
    fitted = given if metric else IsotonicRegression().fit_transform(given, d)
    wanted = np.linalg.norm(d - fitted) / np.linalg.norm(given if metric else d)
    assert run.final("stress") == pytest.approx(wanted)
    assert mds.stress(run.params, tied, metric=metric).item() == pytest.approx(wanted)


def test_steps_are_scikit_learns():
    start = normal(1, 25, 2, dtype=torch.float64)
    run = fu.fit(KEY, mds.algorithm(), table, steps=5, params=mds.Params(start), progress=False)
    assert_close(run.params.embedding, torch.tensor(smacof(table.numpy(), init=start.numpy(), n_init=1, max_iter=5)[0]))


@pytest.mark.parametrize("rows", [25, 300])
def test_fit_ends_where_scikit_learn_gains_no_more(rows):
    distances = pairwise_distances(normal(2, rows, 3, dtype=torch.float64) * torch.tensor([3, 2, 1]))
    y = mds.fit(KEY, distances, tol=1e-9).embedding
    further = smacof(distances.numpy(), init=y.numpy(), n_init=1, max_iter=20, eps=1e-15)[0]
    assert_close(mds.stress(y, distances), mds.stress(further, distances), rtol=1e-6)
    assert mds.stress(y, distances) < mds.stress(mds.classical(distances, 2), distances)


def test_non_metric_scaling_undoes_a_monotone_distortion():
    true = pairwise_distances(x[:, :2])
    y = mds.fit(KEY, true**3, metric=False, restarts=2).embedding
    assert np.corrcoef(pdist(y), pdist(x[:, :2]))[0, 1] > 0.999
    assert mds.stress(mds.Params(0 * y), true, metric=False) == 1


@pytest.mark.parametrize("metric", [True, False])
def test_units_and_equal_rows_change_nothing(metric):
    repeated = pairwise_distances(torch.cat([x[:10], x[:2]]))
    wanted = mds.fit(KEY, repeated, metric=metric, restarts=2).embedding
    got = mds.fit(KEY, repeated.float() * 1e-20, metric=metric, restarts=2).embedding
    assert_close(got * 1e20, wanted.float(), atol=1e-3)
    assert not mds.fit(KEY, torch.zeros(4, 4), metric=metric).embedding.any()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(x, "square"), (-table, "negative"), (table + 1, "diagonal"), (table.triu(), "symmetric"), (table[:2, :2], "`k`")],
)
def test_what_is_not_a_table_of_distances_is_named(wrong, message):
    for call in mds.classical, lambda *arguments: mds.fit(KEY, *arguments):
        with pytest.raises(ValueError, match=message):
            call(wrong, 2)


def test_limits_and_minibatches_are_refused():
    with pytest.raises(ValueError, match="max_rows"):
        mds.fit(KEY, table, max_rows=24)
    with pytest.raises(ValueError, match="batch_size"):
        fu.fit(KEY, mds.algorithm(), table, steps=1, batch_size=10)


def test_a_batch_of_all_rows_keeps_each_row_with_its_point():
    assert_close(*(fu.unroll(KEY, mds.algorithm(), table, steps=3, batch_size=size) for size in (None, len(table))))


@pytest.mark.slow
def test_eurodist_gives_the_published_map(real_data):
    roads = fu.data.read_table(real_data / "tables/eurodist.csv")
    y, values = mds.classical(roads, 2), mds.eigenvalues(roads)
    assert y[0].abs().tolist() == pytest.approx([2290.275, 1798.803], abs=1e-3)
    assert values[:2].tolist() == pytest.approx([19538377.09, 11856555.33], abs=0.01)
    assert values[-1] < 0
    assert mds.stress(mds.fit(KEY, roads), roads) < mds.stress(mds.Params(y), roads)
    assert not mds.classical(roads, 20)[:, -1].any()


def test_only_a_classical_map_takes_new_points():
    y = mds.classical(table, 2)
    for other in mds.fit(KEY, table, restarts=1), y / y.std(0), y.flip(0):
        with pytest.raises(ValueError, match="not those of classical"):
            mds.transform(other, table, table[:3])
    assert_close(mds.transform(-y.float(), table, table[:3]), -y[:3], atol=1e-5)
    both = torch.func.vmap(mds.transform)(*(torch.stack([a, 2 * a]) for a in (y, table, table[:3])))
    assert_close(both[1], 2 * y[:3])


def test_the_stress_of_classical_coordinates():
    y = mds.classical(table, 2)
    assert_close(mds.stress(y, table), (pairwise_distances(y) - table).norm() / table.norm())


def test_condensed_distances_get_the_right_remedy():
    with pytest.raises(ValueError, match="squareform"):
        mds.classical(pdist(x), 2)
