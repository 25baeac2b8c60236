"""Spectral biclustering (Kluger, Basri, Chang and Gerstein, 2003), for a shuffled checkerboard.

Once the effects of single rows and columns are taken out, a checkerboard of a × b blocks has rank
min(a, b) − 1, and its singular vectors are constant on each cluster. k-means on them gives the labels.
With row sums r, column sums c and total t, what is decomposed is

    "scale":   (xᵢⱼ − rᵢ·cⱼ / t) / √(rᵢ·cⱼ)                 for counts and intensities
    "center":  xᵢⱼ − row mean − column mean + grand mean    for logarithms and other signed values

It is a direct method, so it has no `algorithm`.

>>> x = 1 + 8 * torch.eye(2).repeat(2, 3)
>>> biclusters(fit(random.key(0), x, 2)).rows.shape
torch.Size([4, 4])
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import epsilon
from fnunsup.data import as_matrix
from fnunsup.models import kmeans
from fnunsup.random import Key
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    """Clusters are numbered so that the means of blocks (0, 0), (1, 1), ... have the highest sum."""

    row_labels: Int[Tensor, " rows"]
    column_labels: Int[Tensor, " columns"]


class Biclusters(NamedTuple):
    """Which rows and which columns belong to each bicluster."""

    rows: Bool[Tensor, "biclusters rows"]
    columns: Bool[Tensor, "biclusters columns"]


@_columns.fitted_on("params")
def biclusters(params: Params, *, diagonal: bool = False) -> Biclusters:
    """The rows and the columns in each block of the checkerboard, line by line.

    Args:
        diagonal: Give only the blocks on the diagonal.
    """
    rows, columns = (labels == torch.arange(int(labels.max()) + 1).to(labels)[:, None] for labels in params)
    if diagonal:
        return Biclusters(rows[: len(columns)], columns[: len(rows)])
    return Biclusters(rows.repeat_interleave(len(columns), 0), columns.repeat(len(rows), 1))


@_columns.fitted_on("x")
def fit(key: Key, x: Any, k: int | Sequence[int], *, normalize: str = "auto", restarts: int = 10) -> Params:
    """A cluster for each row and for each column.

    Args:
        x: The matrix, [rows, columns].
        k: The number of clusters on both sides, or a pair (row clusters, column clusters).
        normalize: "scale" or "center"; "auto", which is "center" if any value is negative and otherwise "scale";
            or "none", with which rows or columns that differ only in their level count as different.
        restarts: Those of k-means.

    >>> labels = fit(random.key(0), 1 + 8 * torch.eye(2).repeat(2, 3), 2).row_labels
    >>> (labels == labels[0]).tolist()
    [True, False, True, False]
    """
    given = as_matrix(x).detach()
    matrix = given.double()
    rounding = max(1e-14, epsilon(given))
    counts = _counts(k, matrix)
    _checks.choice("normalize", normalize, ("auto", "scale", "center", "none"))
    if normalize in ("auto", "scale"):
        _refuse_zero_lines(matrix, x)
    if normalize == "auto":
        normalize = "center" if matrix.min() < 0 else "scale"
    residual, row_weights, column_weights = _normalized(matrix, normalize, rounding)
    svd_key, row_key, column_key = random.split(key, 3).to(matrix.device)
    left, right = _coordinates(svd_key, residual, min(counts) - (normalize != "none"))

    def clusters(key: Key, points: Tensor, k: int) -> Tensor:
        return kmeans.assign(kmeans.fit(key, points, k, restarts=restarts), points)

    rows = clusters(row_key, left * row_weights, counts[0])
    return _paired(residual, rows, clusters(column_key, right * column_weights, counts[1]))


def _counts(k: Any, x: Tensor) -> list[int]:
    counts = [_checks.count("k", count, 2) for count in (k if isinstance(k, Sequence) else (k, k))]
    if len(counts) != 2:
        raise ValueError(f"`k` must be one count or a pair (row clusters, column clusters), not {k!r}")
    if counts[0] > x.shape[0] or counts[1] > x.shape[1]:
        raise ValueError(f"`k` asks for {counts[0]} × {counts[1]} clusters, but `x` is {tuple(x.shape)}; lower `k`")
    return counts


def _refuse_zero_lines(matrix: Tensor, given: Any) -> None:
    for kind, labels, axis in ("row", "index", 1), ("column", "columns", 0):
        if zero := (~matrix.any(axis)).nonzero().flatten().tolist():
            name = f" ({getattr(given, labels)[zero[0]]!r})" if hasattr(given, "iloc") else ""
            others = f", as are {len(zero) - 1} more" if len(zero) > 1 else ""
            raise ValueError(
                f"{kind} {zero[0]}{name} of `x` is all zero{others}, so it has no profile to cluster; "
                "drop it, or use normalize='center' if zero is an ordinary value"
            )


def _normalized(x: Tensor, normalize: str, rounding: float) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """The matrix to decompose, with largest entry 1, and the factors that make its vectors constant on clusters."""
    row_weights: Tensor | float = 1.0
    column_weights: Tensor | float = 1.0
    if normalize == "scale":
        if x.min() < 0:
            raise ValueError("normalize='scale' divides by sums, but `x` has negative values; use 'center'")
        rows, columns = x.sum(1, keepdim=True), x.sum(0, keepdim=True)
        residual = (x - rows / rows.sum() * columns) / rows.sqrt() / columns.sqrt()
        row_weights, column_weights = (rows / rows.mean()).rsqrt(), (columns / columns.mean()).rsqrt().T
        size = float((x / rows.sqrt() / columns.sqrt()).max())
    else:
        residual, size = x - x.mean(), float(x.abs().max())
        if normalize == "center":
            residual = residual - residual.mean(0) - residual.mean(1, keepdim=True)
    if (largest := residual.abs().max()) <= rounding * size:
        raise ValueError(
            "`x` has no blocks: the levels of its rows and columns explain all of it; "
            "use normalize='none' to cluster by level"
        )
    return residual / largest, row_weights, column_weights


def _coordinates(key: Key, matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The leading singular vectors, each times its singular value so that a vector of noise counts for little."""
    if min(matrix.shape) <= max(200, 10 * rank):
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        left, values, right = left[:, :rank], values[:rank], right[:rank]
    else:
        from scipy.sparse.linalg import aslinearoperator, eigsh

        # Not `svds`, which restarts from unseeded vectors when the matrix has a lower rank than is asked for.
        operator = aslinearoperator(matrix.cpu().numpy())
        start = random.normal(key, matrix.shape[1], dtype=torch.float64).cpu().numpy()
        basis = matrix.new_tensor(eigsh(operator.T @ operator, rank, v0=start, rng=0)[1])
        left, values, right = torch.linalg.svd(matrix @ basis, full_matrices=False)
        right = right @ basis.T
    return left * values, right.T * values


def _paired(residual: Tensor, rows: Tensor, columns: Tensor) -> Params:
    """Renumber the clusters so that the blocks on the diagonal have the highest sum of means."""
    from scipy.optimize import linear_sum_assignment

    labels = [own.unique(return_inverse=True)[1] for own in (rows, columns)]  # duplicates can leave a cluster empty
    in_rows, in_columns = (torch.nn.functional.one_hot(own).double() for own in labels)
    heights = (in_rows / in_rows.sum(0)).T @ residual @ (in_columns / in_columns.sum(0))
    matched = linear_sum_assignment(heights.cpu().numpy(), maximize=True)
    orders = [[*own, *(i for i in range(n) if i not in own)] for own, n in zip(matched, heights.shape, strict=True)]
    return Params(*(own.new_tensor(order).argsort()[own] for own, order in zip(labels, orders, strict=True)))
