"""Exact nearest neighbours of new rows among stored ones, whatever other rows are asked about.

Rows that fill few dimensions go into a k-d tree. Others are screened by float32 products, the best few are measured
in float64, and a row whose screening could have missed a neighbour goes to `nearest_neighbors`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup import _distances
from fnunsup._numerics import map_rows
from fnunsup.data.rows import distinct_rows
from fnunsup.metrics.neighborhoods import nearest_neighbors, ranking_keys, smallest
from fnunsup.train.backends.cpu import fast_products
from fnunsup.tree import summarized

# From rows to the indices of their neighbours in `Index.rows`, nearest first, and the distances to them.
Search: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]

_TREE_FEATURES = 15
_SPARE = 3  # candidates beyond the neighbours, which show that none was missed
_QUERIES, _TILE = 128, 1 << 15  # rows on the two sides of a product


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
    """A row that occurred several times is a neighbour that many times."""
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


def _by_tree(rows: Tensor, neighbors: int) -> Search:
    from scipy.spatial import KDTree

    tree = KDTree(rows.numpy(force=True), leafsize=32, balanced_tree=False)

    def search(z: Tensor) -> tuple[Tensor, Tensor]:
        workers = torch.get_num_threads() if len(z) > _QUERIES else 1
        found = tree.query(z.numpy(force=True), neighbors, workers=workers)
        distances, indices = (torch.as_tensor(own, device=z.device).view(len(z), -1) for own in found)
        return indices, distances

    return search


def _by_products(rows: Tensor, neighbors: int) -> Search:
    dtype = torch.float32 if _distances.exact_products(rows.device) else torch.float64
    count, features = min(neighbors + _SPARE, len(rows)), rows.shape[1]
    lifted = rows.new_empty(len(rows), features + 1, dtype=dtype)  # so that one product gives ‖y‖² − 2·z·y
    lifted[:, :-1], lifted[:, -1] = rows, torch.linalg.vector_norm(rows, dim=1).square()
    tiles = lifted.tensor_split(-(-len(rows) // max(_TILE, 4 * count)))
    error = 2 * (math.sqrt(features) + 4) * torch.finfo(dtype).eps  # rounding errors add up like a random walk

    def screen(z: Tensor) -> tuple[Tensor, Tensor]:
        left, start, scores, indices = torch.nn.functional.pad(-2 * z.to(dtype), (0, 1), value=1), 0, [], []
        for tile in tiles:
            own, columns = smallest(left @ tile.T, count)
            scores.append(own)
            indices.append(columns + start)
            start += len(tile)
        best, places = torch.cat(scores, 1).topk(count, largest=False)
        return torch.cat(indices, 1).gather(1, places), best[:, -1]

    def measure(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        z, indices = pair
        gaps = rows.index_select(0, indices.flatten()).view(*indices.shape, -1).sub_(z[:, None])
        distances = torch.linalg.vector_norm(gaps, dim=2)
        order = ranking_keys(distances.square(), indices).argsort(1)[:, :neighbors]
        return indices.gather(1, order), distances.gather(1, order)

    def search(z: Tensor) -> tuple[Tensor, Tensor]:
        size = max(1, (1 << 18) // (count * features))
        with fast_products():
            candidates, limits = map_rows(screen, z, max(_QUERIES, (1 << 20) // len(rows)))
        indices, distances = map_rows(measure, (z, candidates), size)
        # A missed neighbour would lie within `reach` of z, and so within ‖z‖ + `reach` of the origin.
        norms, reach = torch.linalg.vector_norm(z, dim=1), distances[:, -1]
        sure = (limits + norms**2 > reach**2 + error * (2 * norms + reach) ** 2) & limits.isfinite()
        if count < len(rows) and not sure.all():
            again = z[~sure]
            found = nearest_neighbors(rows, neighbors, queries=again)[0]
            indices[~sure], distances[~sure] = map_rows(measure, (again, found), size)
        return indices, distances

    return search
