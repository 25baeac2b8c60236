"""What the manifold methods share: kernel PCA, MDS, Isomap, LLE and t-SNE.

They give a point for each row, from the eigenvectors of a Gram matrix (Torgerson, 1952; Gower, 1968), from a
graph of nearest neighbours, or from both.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import safe_sqrt
from fnunsup._operators import per_run
from fnunsup.data import as_matrix
from fnunsup.models._shared.axes import fix_signs

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_DENSE_ROWS = 500
_NULL = 1e-12  # of the largest eigenvalue


def checked_embedding(embedding: Any, rows: int, k: int, name: str) -> Tensor:
    """`embedding` in float64, checked to have `k` coordinates for each row. `name` is the caller's argument."""
    y = as_matrix(embedding, name)
    if y.shape != (rows, k):
        raise ValueError(f"`{name}` has shape {tuple(y.shape)}; it needs {k} coordinates for each of the {rows} rows")
    return y.double()


def oriented(y: Tensor) -> Tensor:
    """`y` centred and turned to its principal axes, each with its farthest point on the positive side."""
    y = y - y.mean(0)
    return fix_signs(torch.linalg.eigh(y.T @ y).eigenvectors.flip(1).T @ y.T).T.contiguous()


def gram(distances: Tensor) -> Tensor:
    """The inner products of centred points with these distances D: −½·J·D²·J in float64, where J centres."""
    squares = distances.double().square()
    means = squares.mean(0)
    return (squares - means).sub_(means[:, None] - means.mean()).mul_(-0.5)


def classical_scaling(distances: Tensor, k: int, precision: float = 0.0) -> Tensor:
    """`k` coordinates for each point, in float64. An axis is zero unless its eigenvalue is clearly positive.

    `precision` is the relative rounding error of the distances.
    """
    rows = len(distances)
    if _checks.count("k", k) >= rows:
        raise ValueError(f"`k` is {k}, but {rows} points span at most {rows - 1} dimensions; lower `k`")
    values, vectors = leading_eigenpairs(gram(distances), k)
    lengths = safe_sqrt(torch.where(values > max(_NULL, precision) * values[0].abs(), values, 0))
    return (fix_signs(vectors.T).T * lengths).contiguous()


def place_new_points(y: Tensor, mean_squares: Tensor, distances: Tensor) -> Tensor:
    """New points from their `distances` to the points `y`, which have these mean squared distances to each other."""
    y = y.double() - y.double().mean(0)
    values = y.square().sum(0)
    products = mean_squares - distances.double().square()
    return (products - products.mean(1, keepdim=True)) @ y / (2 * torch.where(values > 0, values, 1))


def leading_eigenpairs(matrix: Tensor, k: int, *, dense: bool = False) -> tuple[Tensor, Tensor]:
    """The `k` largest eigenvalues, falling, and their vectors. Only `dense`, which takes time n³, has a derivative."""
    if dense or len(matrix) <= max(_DENSE_ROWS, 20 * k):
        values, vectors = torch.linalg.eigh(matrix)
    else:
        values, vectors = _lanczos(matrix, matrix.new_zeros(k))
    return values[-k:].flip(0), vectors[:, -k:].flip(1)


def _lanczos_eigenpairs(matrix: Tensor, slots: Tensor) -> list[Tensor]:
    """As many of the largest eigenvalues as `slots` has entries, rising, and their vectors, in time n²."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    scale = float(matrix.norm())  # the solver's tolerance has units, and it gives up on a zero matrix
    if scale == 0:
        return [x.zero_() for x in _shapes(matrix, slots)]
    operator = LinearOperator(
        matrix.shape, lambda v: (matrix @ matrix.new_tensor(v) / scale).cpu().numpy(), dtype=float
    )
    start = random.normal(random.key(0, device="cpu"), len(matrix), dtype=torch.float64).numpy()
    try:
        values, vectors = eigsh(operator, len(slots), which="LA", v0=start, rng=0)
    except ArpackError:
        return [x[..., -len(slots) :].contiguous() for x in torch.linalg.eigh(matrix)]
    return [scale * matrix.new_tensor(values), matrix.new_tensor(vectors).contiguous()]


def _shapes(matrix: Tensor, slots: Tensor) -> list[Tensor]:
    return [matrix.new_empty(len(slots)), matrix.new_empty(len(matrix), len(slots))]


_lanczos = per_run(
    "largest_eigenpairs", _lanczos_eigenpairs, _shapes, what=f"classical scaling of more than {_DENSE_ROWS} rows"
)


class DisconnectedGraphError(ValueError):
    """The neighbour graph is in pieces, whose places relative to each other are undefined.

    `labels` has the piece of each row, or −1 for a row between pieces.
    """

    labels: Tensor


def neighbor_graph(indices: Tensor, values: Tensor) -> "csr_array":
    """The sparse matrix with `values[i]` in the columns `indices[i]` of row i. A zero is still an edge."""
    from scipy.sparse import csr_array

    rows, neighbors = indices.shape
    columns, starts = indices.flatten().int().cpu().numpy(), neighbors * np.arange(rows + 1, dtype=np.int32)
    return csr_array((values.detach().flatten().cpu().numpy(), columns, starts), shape=(rows, rows), copy=True)


def check_connected(graph: "csr_array", *, directed: bool) -> None:
    """Refuse a graph with several pieces. If `directed`, a piece is a group that no edge leaves."""
    from scipy.sparse.csgraph import connected_components

    neighbors = int(graph.indptr[1])
    count, labels = connected_components(graph, directed=directed, connection="strong")
    sources = labels.repeat(neighbors)
    closed = np.setdiff1d(np.arange(count), sources[sources != labels[graph.indices]])
    if len(closed) > 1:
        sizes = sorted(np.bincount(labels)[closed].tolist(), reverse=True)
        listed = ", ".join(map(str, sizes[:5])) + (", …" if len(sizes) > 5 else "")
        error = DisconnectedGraphError(
            f"the graph of {neighbors} nearest neighbours is disconnected: {len(closed)} groups, of {listed} rows, "
            "have no neighbour outside themselves; raise `neighbors`, drop repeated rows, or embed each group alone"
        )
        error.labels = torch.as_tensor(np.where(np.isin(labels, closed), closed.searchsorted(labels), -1))
        raise error
