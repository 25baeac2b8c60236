import itertools
import math
from fractions import Fraction

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as peer

from fnunsup import metrics
from tests.helpers import normal

SCORES = [metrics.adjusted_rand, metrics.normalized_mutual_info, metrics.matched_accuracy]
labelings = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=30).map(np.transpose)


@settings(max_examples=100)
@given(labelings)
def test_scores_against_scikit_learn_and_enumeration(pair):
    a, b = pair
    assert metrics.adjusted_rand(a, b) == pytest.approx(peer.adjusted_rand_score(a, b))
    assert metrics.normalized_mutual_info(a, b) == pytest.approx(peer.normalized_mutual_info_score(a, b))
    best = max((np.array(names)[a] == b).mean() for names in itertools.permutations(range(5)))
    assert metrics.matched_accuracy(a, b) == metrics.matched_accuracy(b, a) == pytest.approx(best)
    aligned = metrics.align_labels(a, b).numpy()
    assert (aligned == b).mean() == pytest.approx(best)
    assert peer.adjusted_rand_score(aligned, a) == 1


def test_zero_entropy():
    same, other = [0] * 1000, [0] * 999 + [1]
    assert metrics.normalized_mutual_info(same, other) == metrics.adjusted_rand(same, other) == 0
    assert [score(same, same) for score in SCORES] == [1, 1, 1]


def test_a_million_rows_do_not_overflow():
    rows = torch.arange(1_000_000, dtype=torch.int32)
    a, b = rows // 500_000, rows // 250_000
    in_a, in_b, every = 2 * math.comb(500_000, 2), 4 * math.comb(250_000, 2), math.comb(1_000_000, 2)
    chance = Fraction(in_a * in_b, every)
    assert metrics.adjusted_rand(a, b) == float((in_b - chance) / (Fraction(in_a + in_b, 2) - chance))
    assert metrics.normalized_mutual_info(a, b) == pytest.approx(2 / 3, rel=1e-12)


def test_as_many_clusters_as_rows_need_no_square_table():
    rows = np.arange(60_000)
    assert [score(rows, rows[::-1]) for score in SCORES] == [1, 1, 1]
    assert metrics.matched_accuracy(rows, rows // 2) == 0.5


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "b", "a", "c"],
        np.array(["b", "b", "a", "c"]),
        pandas.Series(["b", "b", "a", "c"], dtype="category"),
        pandas.Series([7, 7, -1, 2**60], dtype="Int64"),
        torch.tensor([255, 255, 0, 1], dtype=torch.uint8),
        torch.tensor([2.0, 2, 0, 1], dtype=torch.bfloat16),
    ],
)
def test_kinds_of_labels(labels):
    assert [score(labels, [0, 0, 1, 2]) for score in SCORES] == [1, 1, 1]
    assert metrics.align_labels(labels, [0, 0, 1, 2]).tolist()[:2] == [0, 0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "each of the 3 rows"),
        (torch.eye(3), "each of the 3 rows"),
        ([0, math.nan, 1], "missing"),
        (["a", math.nan, "b"], "missing"),
        (torch.tensor([0.1, 0.7, 0.2]), "whole numbers"),
        ([0.1, 0.7, 0.2], "whole numbers"),
        (list(torch.tensor([0, 0, 1])), "tensors"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises((ValueError, TypeError), match=f"`b`.*{message}"):
        metrics.adjusted_rand([0, 0, 1], labels)


def test_alignment_keeps_noise_and_numbers_extra_clusters_anew():
    assert metrics.align_labels([1, 1, 0, 2, -1], [5, 5, 3, 5, 3]).tolist() == [5, 5, 3, 6, -1]
    assert metrics.align_labels([0, 0, 0, 1], [-1, -1, 4, 2]).tolist() == [4, 4, 4, 2]
    assert metrics.align_labels([-1, 3], [-1, -1]).tolist() == [-1, 0]


def test_centres_are_paired_for_the_least_total_not_greedily():
    result = metrics.align_components(torch.tensor([[4.0], [1.5], [90]]), torch.tensor([[0.0], [2]]), by="position")
    assert result.order.tolist() == [1, 0]
    assert result.components.tolist() == [[1.5], [4]]
    assert result.distances.tolist() == [1.5, 2]


def test_directions_recover_order_and_sign_at_any_length():
    reference, order = normal(0, 4, 9), torch.tensor([2, 0, 3, 1])
    factors = torch.tensor([-1e-20, 5, -1, 1e20])
    result = metrics.align_components((factors[:, None] * reference)[order], reference, by="direction")
    assert result.order.tolist() == order.argsort().tolist()
    assert result.signs.tolist() == [-1, 1, -1, 1]
    torch.testing.assert_close(result.components / factors.abs()[:, None], reference)
    assert result.distances.max() < 1e-6


def test_components_that_cannot_be_aligned():
    with pytest.raises(ValueError, match="row 1 of `components`"):
        metrics.align_components(torch.tensor([[1.0, 0], [0, 0]]), torch.eye(2), by="direction")
    with pytest.raises(ValueError, match="fewer rows as `reference`"):
        metrics.align_components(torch.eye(3)[:2], torch.eye(3), by="position")
