"""Agglomerative clustering: every row starts alone, and the two closest clusters merge until one is left.

The distance between clusters is that of their nearest rows ("single"), of their farthest ("complete"), the
mean over their pairs ("average"), or √(2·ΔJ), where ΔJ is what the merge adds to the k-means objective
("ward"). SciPy does the merging (Müllner, 2011), on all n(n − 1)/2 distances in float64.

>>> merges = hierarchy(torch.tensor([[0.0], [1.0], [5.0]]), linkage="single")
>>> merges.heights.tolist(), cut(merges, height=2.0).tolist()
([1.0, 4.0], [0, 0, 1])
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup.data import as_matrix
from fnunsup.data.arrays import rows_as_columns
from fnunsup.data.rows import unit_rows
from fnunsup.tree import summarized

MAX_ROWS = 20_000


@summarized
class Params(NamedTuple):
    """The merges, lowest first. Rows are the clusters below n, and merge i makes cluster n + i."""

    children: Int[Tensor, "merges 2"]
    heights: Float[Tensor, " merges"]
    sizes: Int[Tensor, " merges"]


def cut(params: Params, k: int | None = None, *, height: float | None = None) -> Tensor:
    """Each row's cluster, numbered in order of first row. Give either `k` or `height`.

    Args:
        k: The exact number of clusters.
        height: The distance up to which clusters merge.
    """
    rows, made = len(params.heights) + 1, merges_made(params, k, height)
    top = np.arange(rows + made)
    top[params.children[:made].numpy(force=True)] = rows + np.arange(made)[:, None]
    while not np.array_equal(higher := top[top], top):
        top = higher
    _, first, labels = np.unique(top[:rows], return_index=True, return_inverse=True)
    return torch.as_tensor(first.argsort().argsort()[labels], device=params.heights.device)


def merges_made(params: Params, k: int | None, height: float | None) -> int:
    """How many merges lie below a cut. Counting them gives `k` clusters even where heights are tied.

    Args:
        k, height: As in `cut`.
    """
    if not isinstance(params, Params):
        raise TypeError(f"`params` must come from agglomerative.hierarchy, not be a {type(params).__name__}")
    rows = len(params.heights) + 1
    _check_cut(k, height, rows)
    return rows - k if k is not None else int((params.heights <= height).sum())  # type: ignore[operator]


def hierarchy(x: Any, *, linkage: str = "ward", metric: str = "euclidean", max_rows: int = MAX_ROWS) -> Params:
    """All merges, to `cut` or to draw with `plot.dendrogram`.

    Args:
        x: Rows, [rows, features], or a square matrix of distances.
        linkage: "single", "complete", "average" or "ward".
        metric: "euclidean", "manhattan", "cosine", or "precomputed" if `x` holds distances. "cosine" refuses
            a row of zeros.
        max_rows: More rows are refused, because memory is 8·n² bytes: 3.2 GB at the default.
    """
    from scipy.cluster.hierarchy import linkage as merge

    _checks.choice("linkage", linkage, ("single", "complete", "average", "ward"))
    _checks.choice("metric", metric, ("euclidean", "manhattan", "cosine", "precomputed"))
    if linkage == "ward" and metric != "euclidean":
        raise ValueError(f"Ward's `linkage` needs Euclidean rows, but `metric` is {metric!r}; use linkage='average'")
    x = as_matrix(rows_as_columns(x) if metric == "precomputed" else x).detach()
    _checks.row_limit("x", len(x), max_rows, "cluster a sample or k-means centres, use DBSCAN")
    distances = _condensed(x, metric)
    merges = torch.as_tensor(merge(distances, linkage) if len(x) > 1 else np.empty((0, 4)), device=x.device)
    return Params(merges[:, :2].long(), merges[:, 2].clone(), merges[:, 3].long())


def fit(
    x: Any,
    k: int | None = None,
    *,
    height: float | None = None,
    linkage: str = "ward",
    metric: str = "euclidean",
    max_rows: int = MAX_ROWS,
) -> Tensor:
    """Each row's cluster: a `cut` of the `hierarchy`.

    Args:
        x, linkage, metric, max_rows: As in `hierarchy`.
        k, height: As in `cut`.

    >>> fit(torch.tensor([[4.0], [4.0], [9.0]]), 2, linkage="single")
    tensor([0, 0, 1])
    """
    _check_cut(k, height, len(as_matrix(x)))
    return cut(hierarchy(x, linkage=linkage, metric=metric, max_rows=max_rows), k, height=height)


def _check_cut(k: int | None, height: float | None, rows: int) -> None:
    if k is not None and height is None:
        _checks.count_up_to("k", k, rows)
    elif height is not None and k is None:
        _checks.within("height", height, 0)
        if math.isnan(height):
            raise ValueError("`height` is NaN; pass a distance")
    else:
        raise ValueError("pass either `k`, a number of clusters, or `height`, the distance up to which they merge")


def _condensed(x: Tensor, metric: str) -> np.ndarray:
    """The distances above the diagonal. Direct differences keep ties tied, which a matrix product would not."""
    from scipy.spatial.distance import pdist

    if metric == "precomputed":
        return _upper_triangle(x)
    if metric == "cosine":  # 1 − cos cancels at small angles, and half the squared chord does not
        distances = pdist(unit_rows(x, "x").cpu().numpy(), "sqeuclidean")
        distances /= 2
        return distances
    return pdist(x.double().cpu().numpy(), "cityblock" if metric == "manhattan" else metric)


def _upper_triangle(x: Tensor) -> np.ndarray:
    from scipy.spatial.distance import squareform

    if len(x) != x.shape[1]:
        raise ValueError(f"with metric='precomputed', `x` must be a square matrix of distances, not {tuple(x.shape)}")
    matrix = (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy()
    rounding = 1e-3 * float(matrix.max())  # float32 distances by a product are off by nearly this much
    for i, row in enumerate(matrix):
        row = row.astype(float)
        if row.min() < -rounding or row[i] > rounding or np.abs(row[i:] - matrix[i:, i]).max() > rounding:
            raise ValueError(
                f"row {i} of `x` does not hold distances; they must be symmetric, not negative, and 0 on the diagonal"
            )
    distances = squareform(matrix, checks=False).astype(float, copy=False)
    return np.maximum(distances, 0, out=distances)
