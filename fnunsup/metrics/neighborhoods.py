"""Nearest neighbours, and how well an embedding keeps them (Venna and Kaski, 2001).

Distances are taken for a block of rows at a time, so memory grows with the rows and time with their
square. Distances that agree to eight digits are tied, and of tied rows the earlier counts as nearer.
"""

from collections.abc import Iterator
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import concatenated
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.metrics._arguments import nan_for_failed_runs
from fnunsup.metrics.distances import squared_rows

_ROW_BITS = 24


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

    def nearest(squares: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        indices = keys.topk(neighbors, largest=False).indices
        return indices, squares.gather(1, indices)

    return concatenated(starmap(nearest, ranked_blocks(x, queries)), rows)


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


def ranked_blocks(x: Tensor, queries: Tensor | None = None, *, features: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Squared distances from blocks of rows to all of `x`, and distinct integers in the same order."""
    if len(x) > 1 << _ROW_BITS:
        raise ValueError(f"`x` has {len(x):,} rows, above the limit of {1 << _ROW_BITS:,}; pass a sample")
    columns, start = torch.arange(len(x), device=x.device), 0
    for squares in squared_rows(x if queries is None else queries, x, features=features):
        # The bits of positive floats sort as they do. The lowest are rounded off, to make room for the column.
        keys = squares.detach().view(torch.int64) + (1 << _ROW_BITS - 1)
        keys &= -1 << _ROW_BITS
        keys |= columns
        if queries is None:
            keys.diagonal(start).fill_(torch.iinfo(torch.int64).max)
        start += len(keys)
        yield squares, keys
