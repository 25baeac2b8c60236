import math

import numpy as np
import pandas
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn import metrics as peer

from fnunsup import metrics
from tests.helpers import blobs, normal
from tests.memory import largest_tensor

SCORES = [metrics.silhouette, metrics.davies_bouldin, metrics.calinski_harabasz]


def test_a_singleton_scores_zero():
    scores = metrics.silhouette(torch.tensor([[0.0], [2], [10]]), torch.tensor([0, 0, 1]))
    torch.testing.assert_close(scores, torch.tensor([0.8, 0.75, 0]))


@pytest.mark.parametrize("k", [3, 700])
@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1, 30000), (1e-25, 0)])
def test_float32_gets_scikit_learns_float64_answer(k, unit, offset):
    x, labels = blobs(1300, 4, k)
    x = unit * x + offset
    exact = ((x.double() - offset) / unit).numpy()
    expected = peer.silhouette_samples(cdist(exact, exact), labels, metric="precomputed")
    np.testing.assert_allclose(metrics.silhouette(x, labels), expected, atol=1e-6)
    assert metrics.davies_bouldin(x, labels) == pytest.approx(peer.davies_bouldin_score(exact, labels))
    assert metrics.calinski_harabasz(x, labels) == pytest.approx(peer.calinski_harabasz_score(exact, labels))
    within = sum(exact[labels == i].var(0).sum() * int((labels == i).sum()) for i in range(k))
    assert metrics.within_squares(x, labels) / unit**2 == pytest.approx(within)


@pytest.mark.parametrize("score", SCORES)
def test_unsigned_pixels_in_a_frame_with_text_labels(score):
    x = np.random.default_rng(0).integers(256, size=(30, 4), dtype=np.uint8)
    expected = score(x.astype(float), np.arange(30) % 3)
    np.testing.assert_allclose(score(pandas.DataFrame(x), ["a", "b", "c"] * 10), expected, rtol=1e-6)


def test_clusters_of_equal_rows():
    x, labels = torch.tensor([[0.1], [0.1], [0.1], [0.7], [0.7], [0.7]], dtype=torch.float64), [0, 0, 0, 1, 1, 1]
    assert metrics.silhouette(x, labels).tolist() == [1] * 6
    assert metrics.davies_bouldin(x, labels) == 0
    assert metrics.calinski_harabasz(x, labels) == math.inf
    assert metrics.silhouette(torch.ones(6, 2), labels).tolist() == [0] * 6
    assert metrics.calinski_harabasz(torch.ones(6, 2), labels) == 0


def test_clusters_with_one_centroid_get_the_worst_davies_bouldin():
    assert metrics.davies_bouldin(torch.tensor([[-1.0], [1], [-2], [2]]), [0, 0, 1, 1]) == math.inf


@pytest.mark.parametrize("score", SCORES)
def test_memory_is_linear_even_with_many_clusters(score):
    rows = 4000
    _, elements = largest_tensor(lambda: score(normal(0, rows, 2), torch.arange(rows) // 2))
    assert rows <= elements <= 256 * rows


@pytest.mark.parametrize("score", SCORES)
def test_refusals(score):
    with pytest.raises(ValueError, match="only one cluster"):
        score(normal(0, 4, 2), [1, 1, 1, 1])
    with pytest.raises(ValueError, match="each of the 4 rows"):
        score(normal(0, 4, 2), [0, 1, 1])


@pytest.mark.parametrize("score", [metrics.within_squares, metrics.davies_bouldin, metrics.calinski_harabasz])
def test_booleans_count_as_zeros_and_ones(score):
    x = torch.tensor([[0.0, 0], [0, 1], [1, 1], [1, 0]])
    assert score(x.bool(), [0, 0, 1, 1]) == score(x, [0, 0, 1, 1])
