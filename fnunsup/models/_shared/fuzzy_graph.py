"""The weighted graph of nearest neighbours that UMAP draws and spectral clustering cuts (McInnes et al., 2018).

Row i gives its neighbour j the membership vᵢⱼ = exp(−(dᵢⱼ − ρᵢ) / σᵢ), where ρᵢ is the distance to its nearest one,
and σᵢ makes them add up to log₂(neighbors + 1). An edge weighs vᵢⱼ + vⱼᵢ − vᵢⱼ·vⱼᵢ. Equal rows are one node, or else
the copies of a row would be each other's only neighbours.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import cached_rows, map_rows
from fnunsup._sizes import check_room
from fnunsup.data.rows import distinct_rows, unit_rows
from fnunsup.models._shared import neighbor_search
from fnunsup.models._shared.manifolds import neighbor_graph

if TYPE_CHECKING:
    from scipy.sparse import csr_array

METRICS = ("euclidean", "cosine")
_DENSE_NODES = 100
_NARROW = 8  # times √nodes: the bandwidth of a graph like a curve or a sheet, whose factors stay sparse
_SHIFT = 1e-10
_TOLERANCE = 1e-7


class Graph(NamedTuple):
    weights: "csr_array"  # symmetric, [nodes, nodes]
    rows: Int[Tensor, " nodes"]  # the first row of each node
    nodes: Int[Tensor, " rows"]  # the node of each row


def points_of(x: Tensor, metric: str, name: str = "x") -> Tensor:
    """Rows whose Euclidean distances are in the order of `metric`."""
    _checks.choice("metric", metric, METRICS)
    if metric != "cosine":
        return x
    unit_rows(x.any(1, keepdim=True), name)  # which names a row of zeros by its place in the whole
    return map_rows(lambda block: unit_rows(block, name), x, cached_rows(x))


def build(points: Tensor, neighbors: int, metric: str, *, fuzzy: bool = True) -> Graph:
    """The graph of what `points_of` gave. With too few distinct rows, each is a neighbour of all others.

    Unless it is `fuzzy`, an edge weighs 1 for each of its ends that has the other as a neighbour.
    """
    from scipy.sparse import csr_array

    rows, nodes = distinct_rows(points)
    if not (neighbors := min(_checks.count("neighbors", neighbors), len(rows) - 1)):
        return Graph(csr_array(np.ones((1, 1))), rows, nodes)
    what = f"a graph with {neighbors:,} neighbours for each of {len(rows):,} rows"
    check_room(16 * len(rows) * neighbors, points.device, what, "lower `neighbors`")
    indices, squares = neighbor_search.search(points, rows, neighbors)
    directed = neighbor_graph(indices, memberships(squares, metric) if fuzzy else torch.ones_like(squares))
    weights = directed + directed.T
    return Graph((weights - directed * directed.T if fuzzy else weights).tocsr(), rows, nodes)


def memberships(squares: Tensor, metric: str) -> Tensor:
    """vᵢⱼ, from the squared Euclidean distances of each point's neighbours, nearest first."""
    distances = squares if metric == "cosine" else squares.sqrt()  # 1 − cos is half the square
    gaps, mean = distances - distances[:, :1], distances.mean(1, keepdim=True)
    gaps = gaps / torch.where(mean > 0, mean, 1)
    # Bisect log(1 / σ). As in umap-learn, σ is at least a thousandth of the mean distance.
    log_rate, reach = torch.full_like(mean, math.log(1e3) - 16), 16.0
    while (reach := reach / 2) > 1e-5:
        total = (gaps * -log_rate.exp()).clamp_(min=-30).exp_().sum(1, keepdim=True)
        log_rate += reach * (total - math.log2(gaps.shape[1] + 1)).sign()
    return (gaps * -log_rate.exp()).clamp_(min=-30).exp_()


def pieces(weights: "csr_array") -> tuple[int, np.ndarray]:
    """The number of connected pieces, and the piece of each node."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(weights, directed=False)


def eigenmap(weights: "csr_array", count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` least eigenvalues of (D − W)·u = λ·D·u, rising, and their vectors, with uᵀ·D·u = 1.

    W is the `weights` of a connected graph, and D has its degrees. The first vector is constant.
    """
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import LinearOperator, eigsh, splu

    size, roots = weights.shape[0], weights.sum(1) ** -0.5
    walk = weights.copy()
    walk.data *= roots.repeat(np.diff(walk.indptr)) * roots[walk.indices]
    options: dict[str, Any] = {"which": "LA", "rng": 0, "tol": _TOLERANCE}
    if size <= max(_DENSE_NODES, 4 * count):
        values, vectors = np.linalg.eigh(walk.toarray())
    elif _bandwidth(weights) <= _NARROW * math.sqrt(size):
        # The eigenvalues of such a graph lie too close for Lanczos' method, and inverting sets them apart.
        shifted = ((1 + _SHIFT) * eye_array(size) - walk).T  # by columns, as it is symmetric
        factors = splu(shifted, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        inverses, vectors = eigsh(LinearOperator(walk.shape, factors.solve, dtype=float), count, **options)
        values = 1 + _SHIFT - 1 / inverses
    else:
        values, vectors = eigsh(walk, count, ncv=min(size, max(40, 3 * count)), **options)
    order = np.argsort(-values)[:count]
    return 1 - values[order], roots[:, None] * vectors[:, order]


def _bandwidth(weights: "csr_array") -> float:
    """The root mean square of how far back a node's edges reach, in a breadth-first order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    places = reverse_cuthill_mckee(weights, symmetric_mode=True).argsort()
    reaches = (places - np.minimum.reduceat(places[weights.indices], weights.indptr[:-1])).clip(min=0)
    return math.sqrt(np.mean(reaches.astype(float) ** 2))
