"""Exact searches for nearest rows. Each gives their indices, nearest first, and their squared distances in float64."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _distances
from fnunsup._numerics import concatenated, lower_median, map_rows
from fnunsup.metrics.distances import TIED, squared_rows

Search: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]

GROUP = 16  # columns that `smallest` takes together
QUERIES, _TILE = 128, 1 << 15  # rows on the two sides of a product, in the screened search
UNDERFLOW = 1e-25
CACHED = 1 << 17  # numbers held at once in plain passes
_BLOCK = 1 << 20  # scores held at once, unless `QUERIES` rows against a tile are more
_SPARE = 3  # candidates beyond the neighbours, which show that none was missed
_ROW_BITS = 24
_THREADED_ROWS = 4096


def full_search(x: Tensor, neighbors: int, queries: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Every pair is measured in float64. It works under `vmap` and `grad`."""

    def nearest(squares: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        indices = smallest(keys, neighbors)[1]
        return indices, squares.gather(1, indices)

    return concatenated(starmap(nearest, ranked_blocks(x, queries)), len(x if queries is None else queries))


def screened_searcher(x: Tensor, neighbors: int, move: Callable[[Tensor], Tensor] = Tensor.double) -> Search:
    """Rows are screened by float32 products, and the best few are measured in float64.

    A query for which rounding could have hidden a neighbour goes to `full_search`. `move` gives rows in float64, with
    squares that float32 can hold.
    """
    _check_rows(x)
    dtype = torch.float32 if _distances.exact_products(x.device) else torch.float64
    count, features = min(neighbors + _SPARE, len(x)), x.shape[1]
    error = 2 * (math.sqrt(features) + 4) * torch.finfo(dtype).eps  # rounding errors add up like a random walk
    origin = lower_median(move(x[:: 1 + len(x) // 64]), 0)

    def lifted(block: Tensor) -> Tensor:
        """So that one product gives ‖y‖² − 2·z·y."""
        rows = move(block) - origin
        return torch.cat([rows.to(dtype), squared_norms(rows).to(dtype)[:, None]], 1)

    tiles = map_rows(lifted, x, max(1, CACHED // features)).tensor_split(-(-len(x) // max(_TILE, 4 * count)))

    def screen(queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z, start, scores, indices = move(queries) - origin, 0, [], []
        left = torch.nn.functional.pad(-2 * z.to(dtype), (0, 1), value=1)
        for tile in tiles:
            own, columns = smallest(left @ tile.T, count)
            scores.append(own)
            indices.append(columns + start)
            start += len(tile)
        best, places = torch.cat(scores, 1).topk(count, largest=False)
        return torch.cat(indices, 1).gather(1, places), best[:, -1], squared_norms(z).sqrt()

    def measure(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        queries, indices = pair
        gaps = move(x.index_select(0, indices.flatten())).view(*indices.shape, -1).sub_(move(queries)[:, None])
        squares = gaps.square_().sum(2)
        order = _ranking_keys(squares, indices).argsort(1)[:, :neighbors]
        return indices.gather(1, order), squares.gather(1, order)

    def search(queries: Tensor) -> tuple[Tensor, Tensor]:
        size = max(1, 2 * CACHED // (count * features))
        candidates, limits, norms = map_rows(screen, queries, max(QUERIES, _BLOCK // len(x)))
        indices, squares = map_rows(measure, (queries, candidates), size)
        # A missed neighbour would lie within `reach` of z, and so within ‖z‖ + `reach` of the origin.
        reach = (TIED * squares[:, -1]).sqrt()
        sure = (limits + norms**2 > reach**2 + error * (2 * norms + reach) ** 2 + UNDERFLOW) & limits.isfinite()
        if count < len(x) and not sure.all():
            again = queries[~sure]
            # The full search widens a tile at a time, which saves a copy of `x`.
            rows, asked = (x, again) if move is Tensor.double else (move(x), move(again))
            found = full_search(rows, neighbors, asked)[0]
            indices[~sure], squares[~sure] = map_rows(measure, (again, found), size)
        return indices, squares

    return search


def tree_search(x: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """In time n·log n for a few features, but with no rule for ties. `x` is float64."""
    from scipy.spatial import KDTree

    points, workers = x.cpu().numpy(), torch.get_num_threads() if len(x) > _THREADED_ROWS else 1
    found = KDTree(points).query(points, neighbors + 1, workers=workers)
    distances, indices = (torch.as_tensor(own, device=x.device) for own in found)
    # A row comes first among its own neighbours, unless another is at distance 0 too.
    is_self = indices[:, 1:] == torch.arange(len(x), device=x.device)[:, None]
    return torch.where(is_self, indices[:, :1], indices[:, 1:]), distances[:, 1:].square()


def ranked_blocks(x: Tensor, queries: Tensor | None = None, *, features: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Squared distances from blocks of rows to all of `x`, and distinct integers in the same order."""
    _check_rows(x)
    columns, start = torch.arange(len(x), device=x.device), 0
    for squares in squared_rows(x if queries is None else queries, x, features=features):
        keys = _ranking_keys(squares, columns)
        if queries is None:
            keys.diagonal(start).fill_(torch.iinfo(torch.int64).max)
        start += len(keys)
        yield squares, keys


def _check_rows(x: Tensor) -> None:
    if len(x) > 1 << _ROW_BITS:
        raise ValueError(f"`x` has {len(x):,} rows, above the limit of {1 << _ROW_BITS:,}; pass a sample")


def _ranking_keys(squares: Tensor, columns: Tensor) -> Tensor:
    """Integers in the order of the float64 `squares`, and where those are tied, of their `columns`."""
    # The bits of positive floats sort as they do. The lowest are rounded off, to make room for the column.
    keys = squares.detach().view(torch.int64) + (1 << _ROW_BITS - 1)
    keys &= -1 << _ROW_BITS
    keys |= columns
    return keys


def smallest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` is not vectorised. So it sees only the least of each group of columns, and then the best groups."""
    groups, rest = divmod(scores.shape[1], GROUP)
    if groups < 2 * count:
        return scores.topk(count, largest=False)
    least = scores[:, : groups * GROUP].unflatten(1, (GROUP, groups)).amin(1)
    best = least.topk(count, largest=False, sorted=False).indices
    steps = torch.arange(GROUP, device=scores.device)
    columns = (best[:, :, None] + groups * steps).flatten(1)
    columns = torch.cat([columns, (groups * GROUP + steps[:rest]).expand(len(scores), -1)], 1)
    values, places = scores.gather(1, columns).topk(count, largest=False)
    return values, columns.gather(1, places)


def squared_norms(z: Tensor) -> Tensor:
    return torch.linalg.vector_norm(z, dim=1).square_()
