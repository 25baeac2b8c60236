import itertools

import pytest
import torch
from sklearn import manifold

from fnunsup.metrics import _search, distances
from fnunsup.metrics.neighborhoods import continuity, nearest_neighbors, neighbor_agreement, trustworthiness
from tests.helpers import assert_close, assert_equal, normal
from tests.memory import largest_tensor

x = normal(0, 200, 6, dtype=torch.float64)


@pytest.mark.parametrize("k", [1, 5, 99])
def test_scores_are_scikit_learns_in_blocks_of_bounded_size(k, monkeypatch):
    monkeypatch.setattr(distances, "_BLOCK", 6000)
    monkeypatch.setattr(distances, "TILE", 128)
    score, largest = largest_tensor(lambda: trustworthiness(x, x[:, :2], k))
    assert largest <= 6000
    assert score.item() == pytest.approx(manifold.trustworthiness(x, x[:, :2], n_neighbors=k), abs=1e-12)
    assert continuity(x, x[:, :2], k).item() == pytest.approx(manifold.trustworthiness(x[:, :2], x, n_neighbors=k))
    assert_close(trustworthiness(x.numpy(), x[:, :2], k, per_row=True).mean(), score)


def test_ties_neither_fault_a_copy_nor_flatter_a_collapse():
    whole = x.round()
    assert trustworthiness(whole, whole * 3 + 1) == continuity(whole, whole) == 1
    assert continuity(x, torch.zeros(200, 2)) < 0.7
    assert trustworthiness(x, torch.zeros(200, 2)) < 0.7


@pytest.mark.parametrize("rows", [torch.arange(30.0) + 30000, torch.arange(30, dtype=torch.uint8)])
def test_neighbours_survive_offsets_and_unsigned_integers(rows):
    indices, squares = nearest_neighbors(rows[:, None], 3)
    assert indices[[0, 5]].tolist() == [[1, 2, 3], [4, 6, 3]]
    assert squares[0].tolist() == [1, 4, 9]
    assert nearest_neighbors(rows[:, None], 2, queries=rows[5:6, None])[0].tolist() == [[5, 4]]


MANY = normal(2, 900, 12, dtype=torch.float64)
HARD = {
    "float32": MANY.float(),
    "far from the origin": MANY + 1e7,
    "tight clusters far apart": MANY + 1e6 * (torch.arange(900) % 3)[:, None],
    "ties": MANY.round(),
    "bytes": (MANY.abs() * 60).to(torch.uint8),
    "more copies than neighbours": MANY[torch.arange(900) % 40],
    "tiny": MANY * 1e-30,
    "one huge row": torch.cat([MANY[1:], MANY[:1] * 1e37]).float(),
}


@pytest.mark.parametrize("rows", HARD.values(), ids=HARD)
@pytest.mark.parametrize("of_queries", [False, True])
def test_neighbours_among_many_rows_are_those_of_brute_force(rows, of_queries):
    queries = rows[100:300] if of_queries else None
    squares = ((rows if queries is None else queries).double()[:, None] - rows.double()).square().sum(2)
    if queries is None:
        squares.fill_diagonal_(torch.inf)
    wanted = squares.sort(stable=True)
    indices, found = nearest_neighbors(rows, 7, queries=queries)
    assert_equal(indices, wanted.indices[:, :7])
    torch.testing.assert_close(found, wanted.values[:, :7], rtol=1e-8, atol=0)


def test_ties_do_not_cost_a_copy_of_the_rows_in_float64(monkeypatch):
    seen, search = [], _search.full_search
    monkeypatch.setattr(_search, "full_search", lambda rows, *others: seen.append(rows.dtype) or search(rows, *others))
    nearest_neighbors(HARD["more copies than neighbours"].float(), 7)
    assert seen == [torch.float32]


def test_neighbours_among_many_rows_batch_and_have_gradients():
    stack = torch.stack([MANY, MANY.flip(0)])
    indices, _ = nearest_neighbors(MANY, 2)
    assert_equal(torch.func.vmap(lambda rows: nearest_neighbors(rows, 2)[0])(stack)[0], indices)
    gradient = torch.func.grad(lambda rows: nearest_neighbors(rows, 2)[1].sum())(MANY)
    assert_close(gradient, torch.func.grad(lambda rows: (rows[indices] - rows[:, None]).square().sum())(MANY))


def test_embeddings_batch():
    stack = normal(1, 3, 200, 2)
    for score in trustworthiness, continuity:
        assert_equal(torch.func.vmap(score, (None, 0))(x, stack), torch.stack([score(x, y) for y in stack]))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="below half"):
        trustworthiness(x, x, 100)
    with pytest.raises(ValueError, match="same rows"):
        continuity(x, x[1:])
    with pytest.raises(ValueError, match="at most 199"):
        nearest_neighbors(x, 200)


def test_agreement_is_the_mean_overlap_over_pairs_of_embeddings():
    maps = [x[:, :2] + 0.1 * normal(seed, 200, 2) for seed in range(3)] + [x[:, :3]]
    lists = [[set(row) for row in torch.cdist(y, y).argsort()[:, 1:8].tolist()] for y in maps]
    shares = [[len(p & q) / 7 for p, q in zip(a, b, strict=True)] for a, b in itertools.combinations(lists, 2)]
    assert_close(neighbor_agreement(maps, 7), torch.tensor(shares).double().mean(0))
    for unit in 1e-200, 1e200:
        assert_equal(neighbor_agreement([unit * y.double() for y in maps], 7), neighbor_agreement(maps, 7))


def test_turned_and_scaled_embeddings_agree_fully_even_where_many_rows_coincide():
    y = torch.cat([x[:, :2], x[:1, :2].repeat(40, 1)])
    assert neighbor_agreement(torch.stack([y, -4 * y.flip(1)]), 5).tolist() == [1] * 240


@pytest.mark.parametrize(
    ("embeddings", "message"),
    [([x], "two or more"), (x, "two or more"), ([x, x[:99]], "different numbers of rows"), ([x[:51]] * 2, "lower it")],
)
def test_agreement_refuses(embeddings, message):
    with pytest.raises(ValueError, match=message):
        neighbor_agreement(embeddings)
