import math

import numpy as np
import pandas
import pytest
import torch
from scipy.cluster import hierarchy as scipy_hierarchy
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score

from fnunsup.models import agglomerative
from tests.helpers import normal
from tests.memory import numpy_peak

LINKAGES = ["single", "complete", "average", "ward"]


@pytest.mark.parametrize("linkage", LINKAGES)
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1, 1000), (1e-25, 0)])
def test_merges_and_cuts_agree_with_scipy_and_scikit_learn(linkage, unit, offset):
    x = unit * normal(0, 120, 3) + offset
    exact = (x.double() - offset).numpy()
    params, merges = agglomerative.hierarchy(x, linkage=linkage), scipy_hierarchy.linkage(exact, linkage)
    np.testing.assert_allclose(np.column_stack(params), merges)
    for k in (1, 2, 7, 120):
        expected = AgglomerativeClustering(k, linkage=linkage).fit_predict(exact)
        assert agglomerative.cut(params, k).tolist() == pandas.factorize(expected)[0].tolist()
    height = params.heights[100].item()  # a merge at exactly the height is made
    expected = scipy_hierarchy.fcluster(merges, height * (1 + 1e-12), "distance")
    assert agglomerative.fit(x, height=height, linkage=linkage).tolist() == pandas.factorize(expected)[0].tolist()


@pytest.mark.parametrize("metric", ["manhattan", "cosine"])
def test_other_metrics_and_precomputed_distances(metric):
    x = normal(0, 60, 4).double().numpy()
    expected = AgglomerativeClustering(5, linkage="average", metric=metric).fit_predict(x)
    distances = cdist(x, x, metric.replace("manhattan", "cityblock"))
    before = distances.copy()
    assert adjusted_rand_score(agglomerative.fit(x, 5, linkage="average", metric=metric), expected) == 1
    assert adjusted_rand_score(agglomerative.fit(distances, 5, linkage="average", metric="precomputed"), expected) == 1
    assert np.array_equal(distances, before)


def test_heights_by_hand():
    x = pandas.DataFrame({"value": np.array([10, 30, 250], np.uint8)})
    tops = [agglomerative.hierarchy(x, linkage=linkage).heights.tolist() for linkage in LINKAGES]
    np.testing.assert_allclose(tops, [[20, 220], [20, 240], [20, 230], [20, 230 * math.sqrt(4 / 3)]])


def test_duplicate_rows():
    assert agglomerative.fit(torch.tensor([[4.0], [4], [9]]), 2, linkage="single").tolist() == [0, 0, 1]
    assert agglomerative.fit(torch.tensor([[4.0], [9], [4]]), height=0).tolist() == [0, 1, 0]


@pytest.mark.parametrize("linkage", LINKAGES)
def test_tied_heights_still_give_k_clusters(linkage):
    params = agglomerative.hierarchy(torch.arange(12)[:, None], linkage=linkage)
    assert [len(agglomerative.cut(params, k).unique()) for k in range(1, 13)] == list(range(1, 13))


def test_no_square_matrix_is_made_beside_the_condensed_distances():
    agglomerative.fit(normal(0, 9, 2), 3)  # imports are not counted
    _, peak = numpy_peak(lambda: agglomerative.fit(normal(0, 1500, 2), 3))
    assert 4 * 1500**2 < peak < 9 * 1500**2


def test_one_row():
    assert agglomerative.fit(torch.ones(1, 2), 1).tolist() == [0]


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(1_000_000, 1), {"k": 2}, "max_rows.*8000.0 GB"),
        (torch.tensor([[1.0, 0], [0, 0]]), {"k": 2, "linkage": "average", "metric": "cosine"}, "row 1 of `x`"),
        (torch.eye(3), {"k": 2, "metric": "cosine"}, "Ward"),
        (torch.eye(3), {"k": 2, "linkage": "single", "metric": "precomputed"}, "row 0"),
        (torch.ones(3, 3).triu(1), {"k": 2, "linkage": "single", "metric": "precomputed"}, "symmetric"),
        (torch.ones(3, 2), {"k": 2, "linkage": "single", "metric": "precomputed"}, "square"),
        (torch.eye(3), {}, "either"),
        (torch.eye(3), {"k": 2, "height": 1}, "either"),
        (torch.eye(3), {"k": 4}, "only 3 rows"),
        (torch.eye(3), {"height": math.nan}, "height"),
    ],
)
def test_refusals(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        agglomerative.fit(x, **options)


@pytest.mark.slow
def test_single_linkage_recovers_chainlink(real_data):
    x, truth = (np.loadtxt(real_data / f"clustering/chainlink.{part}.gz") for part in ("data", "labels0"))
    assert adjusted_rand_score(agglomerative.fit(x, 2, linkage="single"), truth) == 1
