"""Spectral clustering against a dense eigendecomposition, published labels, and graphs in pieces."""

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.sparse import csr_array
from sklearn.cluster import KMeans
from sklearn.datasets import make_circles
from sklearn.neighbors import kneighbors_graph

import fnunsup as fu
from fnunsup.metrics import adjusted_rand
from fnunsup.models import spectral_clustering
from fnunsup.models._shared import fuzzy_graph
from tests.helpers import assert_equal, blobs, normal

KEY = fu.random.key(0)
RINGS, SIDES = map(torch.tensor, make_circles(400, factor=0.4, noise=0.07, random_state=0))


def dense_solution(x, k):
    weights = csr_array((directed := kneighbors_graph(x.double(), 10)) + directed.T)
    degrees = np.diag(weights.sum(1))
    return weights, *scipy.linalg.eigh(degrees - weights.toarray(), degrees, subset_by_index=(0, k - 1))


@pytest.mark.parametrize("shape", [(60, 3), (500, 2), (900, 30)], ids=["dense", "inverted", "lanczos"])
def test_each_solver_gives_the_dense_eigenvectors(shape):
    weights, values, vectors = dense_solution(normal(0, *shape), 5)
    own_values, own_vectors = fuzzy_graph.eigenmap(weights, 5)
    np.testing.assert_allclose(own_values, values, atol=1e-8)
    np.testing.assert_allclose(np.abs(own_vectors.T * weights.sum(1) @ vectors), np.eye(5), atol=1e-4)


def test_fewer_pieces_than_k_give_k_means_on_the_dense_eigenvectors_though_each_eigenvalue_is_repeated():
    piece = (4096 * torch.cat([normal(0, 150, 2), normal(1, 150, 2) + torch.tensor([5, 0])])).round()
    x = torch.cat([piece, piece + 2**20, piece - 2**20])
    weights, _, vectors = dense_solution(x, 6)
    assert fuzzy_graph.pieces(weights)[0] == 3
    assert (
        adjusted_rand(spectral_clustering.fit(KEY, x, 6), KMeans(6, n_init=5, random_state=0).fit(vectors).labels_) == 1
    )


def test_rings_at_any_offset_and_units_numbered_by_first_row():
    wanted = SIDES.ne(SIDES[0]).long()
    for x in RINGS, RINGS.float() + 1000, RINGS * 1e-200, RINGS.numpy() * 1e200:
        assert_equal(spectral_clustering.fit(KEY, x, 2), wanted)


def test_surplus_pieces_join_the_cluster_beside_them():
    specks = torch.tensor([[1.5, 0], [0, 0]]).repeat_interleave(8, 0) + 0.001 * normal(0, 16, 2)
    rings, sides = map(torch.tensor, make_circles(400, factor=0.3, noise=0.01, random_state=0))
    labels = spectral_clustering.fit(KEY, torch.cat([rings, specks]), 2, neighbors=7)
    assert adjusted_rand(labels, torch.cat([sides, torch.arange(16) // 8])) == 1


def test_many_pieces_merge_into_their_groups_of_unequal_size():
    groups = torch.tensor([0] * 2 + [1] * 6 + [2] * 22)
    centers = 100 * torch.eye(3)[groups] + 5 * normal(0, 30, 3)
    x = centers.repeat(8, 1) + 0.01 * normal(1, 240, 3)
    assert adjusted_rand(spectral_clustering.fit(KEY, x, 3, neighbors=5), groups.repeat(8)) == 1
    assert spectral_clustering.fit(KEY, x, 1, neighbors=5).unique().tolist() == [0]


def test_copies_of_a_row_are_no_cluster_of_their_own():
    labels = spectral_clustering.fit(KEY, torch.cat([RINGS, RINGS[:1].repeat(100, 1)]), 2)
    assert adjusted_rand(labels, torch.cat([SIDES, SIDES[:1].repeat(100)])) == 1


def test_cosine_clusters_directions():
    x, labels = blobs(90, 12, 3, spread=10)
    assert (
        adjusted_rand(spectral_clustering.fit(KEY, x * (3 * normal(0, 90, 1)).exp(), 3, metric="cosine"), labels) == 1
    )


def test_it_goes_through_stability_and_choose_k():
    options = {"criteria": ["silhouette", "stability"], "resamples": 3}
    comparison = fu.evaluate.choose_k(
        KEY, blobs(90, 2, 3, spread=30)[0], [3, 5], method=spectral_clustering.fit, **options
    )
    assert comparison.best == {"silhouette": 3, "stability": 3}


def test_as_many_clusters_as_distinct_rows_and_no_more():
    x = torch.tensor([[0.0], [1.0], [0.0], [5.0]])
    assert spectral_clustering.fit(KEY, x, 3).tolist() == [0, 1, 0, 2]
    with pytest.raises(ValueError, match="`k` is 4, but the data has only 3 distinct rows"):
        spectral_clustering.fit(KEY, x, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("chainlink", 1), ("aggregation", 0.98), ("s1", 0.97)])
def test_published_labels(name, least, real_data):
    x, labels = (np.loadtxt(real_data / "clustering" / f"{name}.{kind}.gz") for kind in ("data", "labels0"))
    assert adjusted_rand(spectral_clustering.fit(KEY, x, int(labels.max())), labels) >= least
