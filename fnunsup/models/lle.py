"""Locally linear embedding (Roweis and Saul, 2000).

Weights W that sum to 1 rebuild each row from its neighbours. The embedding minimises ‖Y − WY‖², with
columns that are centred, uncorrelated and of variance 1.

>>> x = random.uniform(random.key(0), (50, 3))
>>> transform(fit(x, 2), x[:5] + 0.01).shape
torch.Size([5, 2])
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import float_dtype, map_rows
from fnunsup.data import as_matrix
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.models._shared.axes import fix_signs
from fnunsup.models._shared.manifolds import DisconnectedGraphError, check_connected, neighbor_graph
from fnunsup.tree import summarized

if TYPE_CHECKING:
    from scipy.sparse import csr_array

__all__ = ["DisconnectedGraphError", "Params", "fit", "transform"]

MAX_ROWS = 10_000  # the sparse factor fills in when the data has many dimensions
_SHIFT = 1e-12  # makes the matrix invertible, and changes no eigenvector


@summarized
class Params(NamedTuple):
    """The embedding, and what `transform` needs: the training rows, `neighbors` and `ridge`."""

    embedding: Float[Tensor, "rows k"]
    points: Float[Tensor, "rows features"]
    neighbors: Int[Tensor, ""]
    ridge: Float[Tensor, ""]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """The coordinates of new rows, by the weights that rebuild them. A row that was fitted keeps its own.

    Args:
        x: Rows, [rows, features].
    """
    x = as_matrix(x, features=params.points.shape[1])
    indices, squares = nearest_neighbors(params.points, int(params.neighbors), queries=x)
    weights, around = _weights(x, params.points, indices, params.ridge), params.embedding[indices].double()
    y = torch.where(squares[:, :1] == 0, around[:, 0], (weights[..., None] * around).sum(1))
    return y.to(float_dtype(x))


@_columns.fitted_on("x")
def fit(x: Any, k: int = 2, *, neighbors: int = 10, ridge: float = 1e-3, max_rows: int = MAX_ROWS) -> Params:
    """Embed the rows. A neighbour graph that is in pieces raises `DisconnectedGraphError`.

    Any two groups with no neighbour outside themselves count as pieces, and the error labels the rows between them
    −1. Each axis has variance 1, and the sign that makes its largest coordinate positive.

    Args:
        x: Rows, [rows, features].
        k: The number of coordinates, below `neighbors`.
        neighbors: The number of nearest rows that rebuild each row.
        ridge: The regulariser of the weights, relative to the spread of each row's neighbours.
        max_rows: More rows than this are refused.

    >>> angles = torch.linspace(0, 3, 30)
    >>> y = fit(torch.stack([angles.cos(), angles.sin()], 1), 1, neighbors=4).embedding
    >>> len(y.flatten().diff().sign().unique())  # the arc is laid out in order
    1
    """
    x = as_matrix(x).detach()
    _checks.row_limit("x", len(x), max_rows)
    _checks.within("ridge", ridge, 0, open_low=True)
    if _checks.count("k", k) >= _checks.count("neighbors", neighbors):
        raise ValueError(f"`k` is {k}, but {neighbors} `neighbors` span only {neighbors - 1} dimensions; raise them")
    indices, _ = nearest_neighbors(x, neighbors)
    own_ridge = torch.tensor(ridge, dtype=torch.float64, device=x.device)
    graph = neighbor_graph(indices, _weights(x, x, indices, own_ridge))
    # Each group that no weight leaves has a zero eigenvalue, even if other rows lean on several groups.
    check_connected(graph, directed=True)
    vectors = torch.as_tensor(_smoothest(graph, k), device=x.device)
    embedding = (fix_signs(vectors.T).T * len(x) ** 0.5).to(float_dtype(x)).contiguous()
    return Params(embedding, x.clone(), torch.tensor(neighbors, device=x.device), own_ridge)


def _weights(x: Tensor, points: Tensor, indices: Tensor, ridge: Tensor) -> Tensor:
    """For each row of `x`, the weights of `points[indices]` that rebuild it best and sum to 1."""
    neighbors = indices.shape[1]

    def solved(block: tuple[Tensor, Tensor]) -> Tensor:
        rows, near = block
        gaps = points.index_select(0, near.flatten()).view(*near.shape, -1).double() - rows[:, None].double()
        gram = gaps @ gaps.mT
        spread = gram.diagonal(0, 1, 2).sum(1)[:, None, None]
        gram = gram / torch.where(spread > 0, spread, 1) + ridge * torch.eye(neighbors, device=x.device)
        weights = torch.linalg.solve(gram, torch.ones_like(gram[..., :1]))[..., 0]
        return weights / weights.sum(1, keepdim=True)

    return map_rows(solved, (x, indices), (1 << 20) // (neighbors * max(neighbors, x.shape[1])))


def _smoothest(weights: "csr_array", k: int) -> np.ndarray:
    """The eigenvectors of (I − W)ᵀ(I − W) with the least eigenvalues, apart from the constant one."""
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import LinearOperator, eigsh, splu

    rows = weights.shape[0]
    residual = eye_array(rows) - weights
    matrix = (residual.T @ residual + _SHIFT * eye_array(rows)).tocsc()
    factor = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})

    def inverse(v: np.ndarray) -> np.ndarray:
        v = factor.solve(v - v.mean())
        return v - v.mean()

    start = random.normal(random.key(0, device="cpu"), rows, dtype=torch.float64).numpy()
    return eigsh(LinearOperator(matrix.shape, inverse, dtype=float), k, v0=start, rng=0)[1][:, ::-1].copy()
