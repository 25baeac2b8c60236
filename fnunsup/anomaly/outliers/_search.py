"""Exact nearest neighbours of new rows among stored ones, whatever other rows are asked about.

Rows that fill few dimensions go into a k-d tree. Others are searched by matrix products.
"""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup.data.rows import distinct_rows
from fnunsup.metrics._search import QUERIES, Search
from fnunsup.models._shared.neighbor_search import exact_searcher
from fnunsup.tree import summarized

_TREE_FEATURES = 15


@summarized
class Index(NamedTuple):
    """Equal rows are stored once, since they slow both kinds of search."""

    rows: Float[Tensor, "distinct features"]
    places: Int[Tensor, " rows"]  # of each training row in `rows`
    tree: Bool[Tensor, ""]


def index_of(z: Tensor) -> Index:
    """For float64 rows about the origin."""
    first, places = distinct_rows(z)
    rows = z if len(first) == len(z) else z[first]
    return Index(rows, places, torch.tensor(_tree_pays(rows), device=z.device))


def searcher(index: Index, neighbors: int) -> Search:
    """It gives distances, not their squares. A row that occurred several times is a neighbour that many times."""
    search = (_by_tree if index.tree else _by_products)(index.rows, min(neighbors, len(index.rows)))
    if len(index.rows) == len(index.places):
        return search
    copies, ranks = index.places.bincount(), torch.arange(neighbors, device=index.rows.device)

    def with_copies(z: Tensor) -> tuple[Tensor, Tensor]:
        indices, distances = search(z)
        chosen = torch.searchsorted(copies[indices].cumsum(1), ranks.repeat(len(z), 1), right=True)
        return indices.gather(1, chosen), distances.gather(1, chosen)

    return with_copies


def leave_one_out(index: Index, neighbors: int) -> tuple[Tensor, Tensor]:
    """The neighbours of each of `index.rows` among the other training rows, its own copies included."""
    indices, distances = searcher(index, neighbors + 1)(index.rows)
    return indices[:, 1:], distances[:, 1:]


def _tree_pays(rows: Tensor) -> bool:
    """A tree's work doubles with each dimension that the rows fill, as estimated by Levina and Bickel (2004)."""
    if rows.shape[1] > _TREE_FEATURES or len(rows) < 512:
        return False
    if rows.shape[1] <= 4:
        return True
    distances = _by_products(rows, 12)(rows[:: len(rows) // 64])[1]
    dimensions = 1 / (distances[:, -1:] / distances[:, 1:-1]).log().mean()
    return bool(dimensions + 7 < math.log2(len(rows)))


def _by_products(rows: Tensor, neighbors: int) -> Search:
    exact = exact_searcher(rows, neighbors)

    def search(z: Tensor) -> tuple[Tensor, Tensor]:
        indices, squares = exact(z)
        return indices, squares.sqrt_()

    return search


def _by_tree(rows: Tensor, neighbors: int) -> Search:
    from scipy.spatial import KDTree

    tree = KDTree(rows.numpy(force=True), leafsize=32, balanced_tree=False)

    def search(z: Tensor) -> tuple[Tensor, Tensor]:
        workers = torch.get_num_threads() if len(z) > QUERIES else 1
        found = tree.query(z.numpy(force=True), neighbors, workers=workers)
        distances, indices = (torch.as_tensor(own, device=z.device).view(len(z), -1) for own in found)
        return indices, distances

    return search
