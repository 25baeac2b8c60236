import itertools

import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity

from fnunsup.metrics import recall_at_k
from tests.helpers import normal
from tests.memory import largest_tensor


def test_both_ways_are_top_k_accuracies_and_take_bounded_memory():
    z1 = normal(0, 1100, 6)
    z2 = (z1 + 0.3 * normal(1, 1100, 6)) * normal(2, 1100, 1).exp()
    found, largest = largest_tensor(lambda: recall_at_k(z1.numpy(), z2, [1, 5]))
    cosines = cosine_similarity(z1.double(), z2.double())
    for recalls, scores in zip(found, (cosines, cosines.T), strict=True):
        assert recalls.tolist() == pytest.approx([top_k_accuracy_score(range(1100), scores, k=k) for k in (1, 5)])
    assert largest < 1100**2


def test_ties_count_as_the_mean_over_all_orders():
    z1, z2 = torch.eye(3)[[0, 0, 1, 2, 2]], torch.eye(3)[[0, 1, 1, 1, 0]]
    for k in 1, 2, 4:
        hits = [
            i in sorted(order, key=lambda j: -z1[i] @ z2[j])[:k]
            for order in itertools.permutations(range(5))
            for i in range(5)
        ]
        assert recall_at_k(z1, z2, k).first_to_second.item() == pytest.approx(sum(hits) / len(hits))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_collapsed_embeddings_score_chance(scale):
    z = scale * normal(0, 1, 333).expand(50, -1)
    for recalls in recall_at_k(z, z, [1, 10, 99]):
        assert recalls.tolist() == pytest.approx([0.02, 0.2, 1])


def test_rows_of_a_group_are_not_rivals():
    z = torch.eye(3).repeat(2, 1)
    assert list(recall_at_k(z, z)) == [0.5, 0.5]
    assert list(recall_at_k(z, z, groups=torch.arange(6) % 3)) == [1, 1]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [(2, {}, "shapes must match"), (3, {"k": 0}, "`k` must be"), (3, {"groups": torch.arange(2)}, "each of 3 rows")],
)
def test_bad_input_is_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        recall_at_k(torch.eye(3), torch.eye(3)[:rows], **options)
