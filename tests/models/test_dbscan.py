import math

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.metrics import adjusted_rand_score

from fnunsup.models import dbscan
from tests.helpers import blobs, normal
from tests.memory import numpy_peak


def oracle(x, eps, min_samples, metric="euclidean"):
    return DBSCAN(eps, min_samples=min_samples, metric="precomputed").fit_predict(cdist(x, x, metric)).tolist()


@pytest.mark.parametrize(("features", "eps"), [(1, 0.004), (2, 0.25), (5, 1.2), (40, 6.8)])
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1, 30000), (1e-25, 0), (1e25, 0)])
def test_the_very_labels_of_scikit_learn(features, eps, unit, offset):
    x = unit * blobs(1500, features, 4)[0] + offset
    labels = dbscan.fit(x, eps * unit, 5)
    assert labels.tolist() == oracle(x, eps * unit, 5)
    assert labels.min() == -1 and labels.max() >= 2


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([1, 2**0.5, 3**0.5, 2, 5]), st.integers(1, 9))
def test_grids_with_ties_duplicates_and_shared_borders_across_many_leaves(seed, features, eps, min_samples):
    rng = np.random.default_rng(seed)
    x = rng.integers(round(300 ** (1 / features) * 1.5), size=(300, features)).astype(float)
    x[rng.random(300) < 0.1] += 1e12  # far enough that no product in the tile has a digit left
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dbscan, "_LEAF", 9)
        assert dbscan.fit(x, eps, min_samples).tolist() == oracle(x, eps, min_samples)


@pytest.mark.parametrize("features", [3, 60, 1100])
def test_pairs_that_float32_cannot_tell_from_the_radius(features):
    rng = np.random.default_rng(0)
    firsts, directions = 30 * rng.normal(size=(20, features)), rng.normal(size=(20, features))
    lengths = 1 + 1e-9 * (-1) ** np.arange(20)[:, None]
    x = np.concatenate([firsts, firsts + lengths * directions / np.linalg.norm(directions, axis=1, keepdims=True)])
    assert (dbscan.fit(x, 1, 2) >= 0).tolist() == [False, True] * 20


def test_cosine():
    x = blobs(700, 6, 5)[0] * normal(5, 700, 1).exp()
    assert dbscan.fit(x, 0.004, 4, metric="cosine").tolist() == oracle(x, 0.004, 4, "cosine")


def test_unsigned_integers_in_a_frame():
    x = pandas.DataFrame({"value": np.array([10, 30, 250, 255, 0], np.uint8)})
    assert dbscan.fit(x, 10, 2).tolist() == [0, -1, 1, 1, 0]


def test_extremes():
    assert dbscan.fit(torch.ones(1, 2), 1, 1).tolist() == [0]
    assert dbscan.fit(torch.ones(3, 2), 1, 4).tolist() == [-1] * 3
    assert dbscan.fit(torch.eye(3), math.inf, 3).tolist() == [0] * 3


@pytest.mark.parametrize(("features", "spread", "eps"), [(2, 0, 0.5), (2, 1e-4, 0.5), (2, 1, 1e9), (20, 1, 7)])
def test_fifty_thousand_mutual_neighbours_take_linear_memory(features, spread, eps):
    x = 3 + spread * normal(0, 50_000, features)
    dbscan.fit(x[:9], eps, 5)  # imports are not counted
    labels, peak = numpy_peak(lambda: dbscan.fit(x, eps, 5))
    assert labels.unique().tolist() == [0]
    assert peak < 60e6  # a list of neighbours would take 20 GB


@pytest.mark.parametrize(("features", "metric"), [(2, "euclidean"), (30, "euclidean"), (3, "cosine")])
def test_k_distances(features, metric):
    x = normal(0, 2200, features) + 100
    x[:7], x[7:9] = x[50], x[51]
    expected = np.sort(cdist(x, x, metric))[:, 4]
    np.testing.assert_allclose(dbscan.k_distances(x, 5, metric=metric), expected, rtol=1e-7, atol=1e-15)


def test_a_k_distance_is_the_least_eps_that_makes_a_core():
    x = normal(0, 200, 3)
    least = dbscan.k_distances(x, 6).min().item()
    assert dbscan.fit(x, least, 6).max() == 0
    assert dbscan.fit(x, least * (1 - 1e-12), 6).max() == -1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0}, "eps"),
        ({"eps": math.nan}, "eps"),
        ({"eps": 1, "min_samples": 0}, "min_samples"),
        ({"eps": 1, "metric": "cosine"}, "row 1 of `x`"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dbscan.fit(torch.tensor([[1.0, 0], [0, 0]]), **options)


@pytest.mark.slow
def test_recovers_chainlink(real_data):
    x, truth = (np.loadtxt(real_data / f"clustering/chainlink.{part}.gz") for part in ("data", "labels0"))
    assert adjusted_rand_score(dbscan.fit(x, 0.15, 5), truth) == 1
