"""Isomap (Tenenbaum, de Silva and Langford, 2000): classical scaling of the shortest paths between neighbours."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import concatenated, float_dtype, row_blocks, running_sum
from fnunsup.data import as_matrix
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.models import _gram
from fnunsup.models._neighbor_graph import DisconnectedGraphError, check_connected, neighbor_graph
from fnunsup.tree import summarized

__all__ = ["DisconnectedGraphError", "Params", "fit", "transform"]

MAX_ROWS = 10_000


@summarized
class Params(NamedTuple):
    embedding: Float[Tensor, "rows k"]
    points: Float[Tensor, "rows features"]
    geodesics: Float[Tensor, "rows rows"]
    neighbors: Int[Tensor, ""]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """The coordinates of new rows, which join the graph at their nearest neighbours."""
    x, rows = as_matrix(x, features=params.points.shape[1]), len(params.points)
    indices, squares = nearest_neighbors(params.points, int(params.neighbors), queries=x)
    mean_squares = running_sum(block.square().sum(0) for block in row_blocks(params.geodesics)) / rows
    size = max(1, (1 << 21) // (rows * indices.shape[1]))
    placed = (
        _gram.placed(params.embedding, mean_squares, (params.geodesics[near] + gaps[..., None]).amin(1))
        for near, gaps in zip(indices.split(size), squares.sqrt().split(size), strict=True)
    )
    return concatenated(placed, len(x)).to(float_dtype(x))


@_columns.fitted_on("x")
def fit(x: Any, k: int = 2, *, neighbors: int = 10, max_rows: int = MAX_ROWS) -> Params:
    """Two rows are joined if either is among the other's `neighbors`. A graph in pieces is refused."""
    from scipy.sparse.csgraph import dijkstra

    x = as_matrix(x).detach()
    _checks.row_limit("x", len(x), max_rows)
    indices, squares = nearest_neighbors(x, neighbors)
    graph = neighbor_graph(indices, squares.sqrt())
    check_connected(graph, directed=False)
    geodesics = torch.as_tensor(dijkstra(graph, directed=False), device=x.device)
    embedding = _gram.coordinates(geodesics, k).to(float_dtype(x))
    return Params(embedding, x.clone(), geodesics, torch.tensor(neighbors, device=x.device))
