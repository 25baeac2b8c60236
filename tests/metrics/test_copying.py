import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from fnunsup.metrics import copying_score, distances, membership_auc
from tests.helpers import normal
from tests.memory import largest_tensor


def test_copying_score_by_brute_force():
    train, held_out, samples = normal(0, 1040, 3), normal(1, 25, 3), normal(2, 1050, 3)  # more than one tile
    gaps = cdist(samples, torch.cat([train, held_out]))
    ordered = np.sort(gaps)
    votes = (1 - ordered[:, 0] / ordered[:, 2]) ** 2 * np.where(gaps.argmin(1) < 1040, 1, -1040 / 25)
    assert copying_score(train, held_out, samples, 2).item() == pytest.approx(votes.mean())


def test_copying_score_averages_to_zero_over_all_splits_of_repeated_rows():
    rows, samples = normal(0, 5, 2)[[0, 0, 0, 1, 2, 3, 4]], normal(0, 5, 2)[[0, 1, 1]] * 0.9
    splits = torch.tensor([[*pair, *{*range(7)} - {*pair}] for pair in itertools.combinations(range(7), 2)])
    scores = torch.func.vmap(lambda rows: copying_score(rows[2:], rows[:2], samples, 2))(rows[splits])
    assert abs(scores.mean()) < 1e-12
    assert scores.std() > 0.1


@pytest.mark.parametrize(("n", "m"), [(1000, 200), (200, 1000)])
@pytest.mark.parametrize("share", [0, 0.2, 1])
def test_copying_score_is_the_share_of_copies_whatever_the_sizes(n, m, share):
    train, copies = normal(0, n, 50), int(200 * share)
    samples = torch.cat([train[:copies], normal(2, 200 - copies, 50)])
    assert copying_score(train, normal(1, m, 50), samples).item() == pytest.approx(share, abs=0.01)


def test_a_row_in_both_sets_is_no_evidence():
    rows = normal(0, 20, 3)
    assert copying_score(rows, rows, rows).item() == pytest.approx(0, abs=1e-12)


def test_copying_score_in_any_units():
    sets = [(normal(seed, 30, 4) * 20 + 128).byte() for seed in range(3)]
    expected = copying_score(*(x.double() for x in sets)).item()
    for change in (lambda x: x), (lambda x: x.float() + 1e7), (lambda x: x * 2.0**-90):
        assert copying_score(*map(change, sets)).item() == pytest.approx(expected)


def test_copying_score_holds_no_matrix_of_all_pairs(monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK", 50_000)
    assert largest_tensor(lambda: copying_score(*normal(0, 3, 600, 2)))[1] <= 50_000


def test_membership_auc_is_scikit_learns_with_ties():
    train, held_out = (normal(0, 80) * 2).round(), (normal(1, 30) * 2 + 1).round()
    expected = roc_auc_score([1] * 80 + [0] * 30, -torch.cat([train, held_out]))
    assert membership_auc(train, held_out.numpy()).item() == pytest.approx(expected)
    assert membership_auc(torch.zeros(3), torch.zeros(9)) == 0.5


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="one value for each row"):
        membership_auc(torch.tensor(0.3), torch.ones(4))
    with pytest.raises(ValueError, match="`held_out` has NaN"):
        membership_auc(torch.ones(4), torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="`neighbors`"):
        copying_score(*normal(0, 3, 2, 2))
