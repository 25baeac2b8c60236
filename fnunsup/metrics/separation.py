"""How compact and well separated the clusters of a labeling are, in Euclidean distance and linear memory.

Every distinct label is a cluster, so drop DBSCAN's noise first: `x[labels >= 0]`.
"""

import math
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup._distances import squared_tile
from fnunsup._numerics import cached_rows, concatenated, float_dtype, map_rows, row_slices, sum_by
from fnunsup.data import as_matrix
from fnunsup.data.columns import encode

_TILE = 512  # rows on each side of a block of distances, which then stays in the cache


def silhouette(x: Any, labels: Any) -> Float[Tensor, " rows"]:
    """(b − a) / max(a, b) for each row, in [−1, 1]; higher is better (Rousseeuw, 1987).

    `a` is the row's mean distance to the rest of its cluster, and `b` that to the nearest other cluster.
    A row alone in its cluster scores 0. Time grows with the square of the rows.

    Args:
        x: [rows, features].
        labels: Each row's cluster, as whole numbers or text.

    >>> silhouette(torch.tensor([[0.0], [2.0], [10.0]]), [0, 0, 1])
    tensor([0.8000, 0.7500, 0.0000])
    """
    x, codes, sizes = _clusters(x, labels, at_least=2)

    def scores(block: tuple[Tensor, Tensor]) -> Tensor:
        rows, own = block
        sums = sizes.new_zeros(len(sizes), len(rows))
        for others in row_slices(len(x), 2 * _TILE):
            _add_by(sums, codes[others], squared_tile(x[others], rows).sqrt_())
        a = sums.gather(0, own[None])[0] / (sizes[own] - 1)
        b = sums.div_(sizes[:, None]).scatter_(0, own[None], math.inf).amin(0)
        return torch.where((sizes[own] > 1) & (a != b), (b - a) / torch.maximum(a, b), 0)

    return map_rows(scores, (x, codes), _TILE).to(float_dtype(x))


def davies_bouldin(x: Any, labels: Any) -> float:
    """The mean over clusters of the worst (rᵢ + rⱼ) / ‖cᵢ − cⱼ‖; lower is better (Davies and Bouldin, 1979).

    `r` is the mean distance to the centroid `c`. Two clusters with one centroid give infinity.
    """
    x, codes, sizes = _clusters(x, labels, at_least=2)
    centroids, squares = _scatter(x, codes, sizes)
    radii = sum_by(codes, squares.sqrt(), len(sizes)) / sizes

    def worst(block: Tensor) -> Tensor:
        gaps = squared_tile(centroids[block], centroids).sqrt_()
        ratios = torch.where(gaps > 0, (radii[block, None] + radii) / gaps, math.inf)
        return ratios.scatter_(1, block[:, None], 0).amax(1)

    return float(map_rows(worst, torch.arange(len(sizes), device=x.device), _TILE // 4).mean())


def calinski_harabasz(x: Any, labels: Any) -> float:
    """The variance between clusters over that within them; higher is better (Caliński and Harabasz, 1974)."""
    x, codes, sizes = _clusters(x, labels, at_least=2)
    if len(sizes) == len(x):
        raise ValueError("`labels` gives each row its own cluster, which leaves no variance within; use fewer")
    centroids, squares = _scatter(x, codes, sizes)
    between = sizes @ (centroids - sizes @ centroids / len(x)).square().sum(1)
    return float(between / (len(sizes) - 1) / (squares.sum() / (len(x) - len(sizes)))) if between > 0 else 0.0


def within_squares(x: Any, labels: Any) -> float:
    """The sum of squared distances from rows to the centroids of their clusters, which k-means minimises."""
    return float(_scatter(*_clusters(x, labels, at_least=1))[1].sum())


def _add_by(sums: Tensor, codes: Tensor, values: Tensor) -> None:
    """`sum_by` in place, since there may be about as many clusters as rows."""
    if sums.is_cpu:
        sums.index_add_(0, codes, values)
    else:
        sums.index_put_((codes,), values, accumulate=True)


def _clusters(x: Any, labels: Any, *, at_least: int) -> tuple[Tensor, Tensor, Tensor]:
    """The checked rows, the cluster of each from 0, and the clusters' sizes in float64."""
    x = as_matrix(x).detach()
    codes = torch.as_tensor(encode(labels, "labels", len(x)).codes, device=x.device)
    sizes = codes.bincount().double()
    if len(sizes) < at_least:
        raise ValueError("`labels` has only one cluster, and this score compares clusters; pass two or more")
    return x, codes, sizes


def _scatter(x: Tensor, codes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The centroids, relative to the first row, and each row's squared distance from its own."""
    blocks = [(x[rows], codes[rows]) for rows in row_slices(len(x), cached_rows(x))]
    # Sums are taken about a member of each cluster, so a cluster of equal rows has no scatter at all.
    rows = torch.arange(len(x), device=x.device)
    members = x[rows.new_zeros(len(sizes)).scatter_reduce_(0, codes, rows, "amax")].double()
    shifts = torch.zeros_like(members)

    def gaps(block: Tensor, own: Tensor) -> Tensor:
        return block.to(torch.float64, copy=True).sub_(members.index_select(0, own))

    for block, own in blocks:
        _add_by(shifts, own, gaps(block, own))
    shifts /= sizes[:, None]
    squares = (gaps(block, own).sub_(shifts.index_select(0, own)).square_().sum(1) for block, own in blocks)
    return members - x[0].double() + shifts, concatenated(squares, len(x))
