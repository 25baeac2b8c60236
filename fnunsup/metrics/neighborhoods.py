"""Nearest neighbours, and how well an embedding keeps them (Venna and Kaski, 2001).

Distances are taken for a block of rows at a time, so memory grows with the rows and time with their
square. Distances that agree to eight digits are tied, and of tied rows the earlier counts as nearer.
"""

import math
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import concatenated, map_rows, value_range
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.metrics._arguments import nan_for_failed_runs
from fnunsup.metrics._search import GROUP, full_search, ranked_blocks, screened_searcher, tree_search

_SCREENED_QUERIES = 128  # fewer do not repay the copy of `x` in float32
_SCREENED_SIZE = 1e15  # the squares of larger entries could overflow in float32


@_columns.matched("x", "queries")
def nearest_neighbors(x: Any, neighbors: int, *, queries: Any = None) -> tuple[Tensor, Tensor]:
    """The indices of each row's nearest other rows, nearest first, and their squared distances in float64.

    With `queries`, they are the rows of `x` nearest to each query.

    >>> nearest_neighbors(torch.tensor([[0.0], [1.0], [5.0]]), 1)[0].flatten()
    tensor([1, 0, 1])
    """
    x = as_matrix(x)
    queries = None if queries is None else as_matrix(queries, "queries", features=x.shape[1])
    most = len(x) - (queries is None)
    if _checks.count("neighbors", neighbors) > most:
        raise ValueError(f"`neighbors` is {neighbors}, but {len(x)} rows allow at most {most}; lower it")
    rows = len(x if queries is None else queries)
    check_room(2 * rows * neighbors, x.device, f"a list of {neighbors:,} for {rows:,} rows", "lower `neighbors`")
    given = [x] if queries is None else [x, queries]
    pays = rows >= _SCREENED_QUERIES and len(x) >= 2 * GROUP * max(neighbors, GROUP)
    if not (pays and _checks.untransformed(*given) and all(_is_moderate(own) for own in given)):
        return full_search(x, neighbors, queries)
    if queries is not None:
        return screened_searcher(x, neighbors)(queries)
    indices, squares = screened_searcher(x, neighbors + 1)(x)
    # A row is among its own nearest, unless too many copies of it come earlier.
    others = indices != torch.arange(rows, device=x.device)[:, None]
    others[:, -1] &= ~others.all(1)
    return indices[others].view(rows, -1), squares[others].view(rows, -1)


def _is_moderate(x: Tensor) -> bool:
    return all(abs(end) < _SCREENED_SIZE for end in value_range(x))


@nan_for_failed_runs
def trustworthiness(x: Any, embedding: Any, neighbors: int = 5, *, per_row: bool = False) -> Tensor:
    """How far neighbours in the embedding are also near in `x`: 1 at best, and about 0.5 by chance.

    It is 1 − 2 / (n·k·(2n − 3k − 1)) Σᵢ Σⱼ max(0, rᵢⱼ − k), where j runs over the k nearest rows to i in
    the embedding, and rᵢⱼ is the rank of j by its distance from i in `x`. The mean of `per_row` is the whole.

    Args:
        x, embedding: The same rows, before and after the embedding.
        neighbors: k, which must be below half of the rows.
        per_row: Whether to give each row's score in place of their mean.
    """
    x, embedding = _checked(x, embedding, neighbors)
    scores = _rank_scores(x, embedding, neighbors)
    return scores if per_row else scores.mean()


@nan_for_failed_runs
def continuity(x: Any, embedding: Any, neighbors: int = 5, *, per_row: bool = False) -> Tensor:
    """How far neighbours in `x` stay near in the embedding: trustworthiness with the two exchanged."""
    x, embedding = _checked(x, embedding, neighbors)
    scores = _rank_scores(embedding, x, neighbors)
    return scores if per_row else scores.mean()


def neighbor_agreement(embeddings: Sequence[Any], neighbors: int = 50) -> Tensor:
    """For each row, the share of its nearest rows that two embeddings have in common, averaged over all pairs.

    It is 1 where every seed gives a row the same neighbours, and neighbors / rows by chance. Rows that lie on each
    other in every embedding count as one. The search is by a k-d tree, which is fast in a few dimensions.

    Args:
        embeddings: Two or more embeddings of the same rows: arrays, params that have an `embedding`, or their runs.
        neighbors: How many nearest rows to compare.

    >>> first, second = torch.tensor([[0.0], [1.0], [3.0]]), torch.tensor([[0.0], [2.0], [3.0]])
    >>> neighbor_agreement([first, second], 1).tolist()
    [1.0, 0.0, 1.0]
    """
    maps = as_embeddings(embeddings)
    distinct, copies = torch.cat(maps, 1).unique(dim=0, return_inverse=True)
    if _checks.count("neighbors", neighbors) >= len(distinct) - 1:
        raise ValueError(
            f"`neighbors` is {neighbors}, but each row has only {len(distinct) - 1} others at distinct places, so all "
            "would agree; lower it"
        )
    what = f"a list of {neighbors:,} for {len(distinct):,} rows in {len(maps)} embeddings"
    check_room((len(maps) + 4) * len(distinct) * neighbors, distinct.device, what, "lower `neighbors`")
    maps = list(distinct.split([y.shape[1] for y in maps], 1))
    # In units of a power of two, so that no square overflows or vanishes, and ties stay ties.
    lists = [tree_search(y / 2.0 ** (math.frexp(y.abs().max())[1] - 1), neighbors)[0].int() for y in maps]

    def shared(block: list[Tensor]) -> Tensor:
        """A neighbour that c embeddings name is shared by c·(c − 1) / 2 pairs. Sorted, its copies are side by side."""
        named = np.sort(torch.cat(block, 1).cpu().numpy())  # several times as fast as torch's
        return torch.as_tensor(sum((named[:, gap:] == named[:, :-gap]).sum(1) for gap in range(1, len(maps))))

    counts = map_rows(shared, lists, (1 << 18) // (len(maps) * neighbors)).to(copies.device)
    return counts[copies].double() / (neighbors * math.comb(len(maps), 2))


def as_embeddings(embeddings: Sequence[Any]) -> list[Tensor]:
    """The argument of `neighbor_agreement`, as checked matrices in float64."""
    is_one = hasattr(embeddings, "_fields") or getattr(embeddings, "ndim", 3) != 3
    if is_one or not isinstance(embeddings, Sized) or len(embeddings) < 2:
        raise ValueError("`embeddings` must list two or more embeddings of the same rows, such as one for each seed")
    maps = []
    for i, given in enumerate(embeddings):
        if getattr(given, "status", None) == "diverged":
            raise ValueError(f"`embeddings[{i}]` is a run that diverged; leave it out")
        given = getattr(given, "params", given)
        maps.append(as_matrix(getattr(given, "embedding", given), f"embeddings[{i}]").detach().double())
    if len(lengths := sorted({len(y) for y in maps})) > 1:
        raise ValueError(f"`embeddings` have different numbers of rows, {lengths}; give all the same rows")
    return maps


def _checked(x: Any, embedding: Any, neighbors: int) -> tuple[Tensor, Tensor]:
    x, embedding = as_matrix(x).detach(), as_matrix(embedding, "embedding").detach()
    if len(x) != len(embedding):
        raise ValueError(f"`x` has {len(x)} rows and `embedding` has {len(embedding)}; give both the same rows")
    if 2 * _checks.count("neighbors", neighbors) >= len(x):
        raise ValueError(f"`neighbors` is {neighbors}, but must be below half of the {len(x)} rows; lower it")
    return x, embedding


def _rank_scores(ranked: Tensor, chosen: Tensor, k: int) -> Tensor:
    """For each row, the score of the ranks in `ranked` of its neighbours in `chosen`."""

    def excess(keys: Tensor, others: Tensor) -> Tensor:
        limits = keys.gather(1, others.topk(k, largest=False).indices).sort().values
        # A row counts towards the rank of every neighbour from its own place among them onwards.
        places = torch.searchsorted(limits, keys + torch.zeros_like(limits[:, :1]))  # batched as `limits` is
        counts = places.new_zeros(len(keys), k + 1).scatter_add(1, places, places.new_ones(()).expand_as(places))
        return (counts.cumsum(1)[:, :k] - k).clamp(min=0).sum(1)

    features = max(ranked.shape[1], chosen.shape[1])
    pairs = zip(ranked_blocks(ranked, features=features), ranked_blocks(chosen, features=features), strict=True)
    totals = concatenated((excess(keys, others) for (_, keys), (_, others) in pairs), len(ranked))
    return 1 - totals.double() * 2 / (k * (2 * len(ranked) - 3 * k - 1))
