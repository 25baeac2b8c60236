"""Isomap (Tenenbaum, de Silva and Langford, 2000): classical scaling of the shortest paths between neighbours.

>>> corner = torch.tensor([[0.0, 2.0], [0.0, 1.0], [0.0, 0.0], [1.0, 0.0], [2.0, 0.0]])
>>> transform(fit(corner, 1, neighbors=2), torch.tensor([[0.0, 1.5]]))
tensor([[1.5000]])
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import float_dtype, map_rows, row_blocks, running_sum
from fnunsup.data import as_matrix
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.models._shared import manifolds
from fnunsup.models._shared.manifolds import DisconnectedGraphError
from fnunsup.tree import summarized

__all__ = ["DisconnectedGraphError", "Params", "fit", "transform"]

MAX_ROWS = 10_000


@summarized
class Params(NamedTuple):
    """The embedding, and what `transform` needs: the training rows, their shortest paths, and `neighbors`."""

    embedding: Float[Tensor, "rows k"]
    points: Float[Tensor, "rows features"]
    geodesics: Float[Tensor, "rows rows"]
    neighbors: Int[Tensor, ""]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """The coordinates of new rows, which join the graph at their nearest neighbours.

    Args:
        x: Rows, [rows, features].
    """
    x, rows = as_matrix(x, features=params.points.shape[1]), len(params.points)
    indices, squares = nearest_neighbors(params.points, int(params.neighbors), queries=x)
    mean_squares = running_sum(block.square().sum(0) for block in row_blocks(params.geodesics)) / rows

    def placed(block: tuple[Tensor, Tensor]) -> Tensor:
        near, gaps = block
        paths = (params.geodesics[near] + gaps[..., None]).amin(1)
        return manifolds.place_new_points(params.embedding, mean_squares, paths)

    return map_rows(placed, (indices, squares.sqrt()), (1 << 21) // (rows * indices.shape[1])).to(float_dtype(x))


@_columns.fitted_on("x")
def fit(x: Any, k: int = 2, *, neighbors: int = 10, max_rows: int = MAX_ROWS) -> Params:
    """Embed the rows. A neighbour graph that is in pieces raises `DisconnectedGraphError`.

    Each axis has the sign that makes its largest coordinate positive.

    Args:
        x: Rows, [rows, features].
        k: The number of coordinates.
        neighbors: Two rows are joined if either is among this many nearest neighbours of the other.
        max_rows: More rows than this are refused, because the params hold a rows × rows matrix.

    >>> corner = torch.tensor([[0.0, 2.0], [0.0, 1.0], [0.0, 0.0], [1.0, 0.0], [2.0, 0.0]])
    >>> fit(corner, 1, neighbors=2).embedding.flatten().diff()
    tensor([-1., -1., -1., -1.])
    """
    from scipy.sparse.csgraph import dijkstra

    x = as_matrix(x).detach()
    _checks.row_limit("x", len(x), max_rows)
    indices, squares = nearest_neighbors(x, neighbors)
    graph = manifolds.neighbor_graph(indices, squares.sqrt())
    manifolds.check_connected(graph, directed=False)
    geodesics = torch.as_tensor(dijkstra(graph, directed=False), device=x.device)
    embedding = manifolds.classical_scaling(geodesics, k).to(float_dtype(x))
    return Params(embedding, x.clone(), geodesics, torch.tensor(neighbors, device=x.device))
