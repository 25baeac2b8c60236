"""Each row's nearest neighbours among very many rows, by matrix products.

The search for new rows is exact. In that among the rows themselves, a few steps of k-means cut them into √n cells. The
rows of a cell are compared only with the rows that lie in it or close to its border. A sample, searched in full, shows
how many of those it takes to find 95% of the true neighbours. Nothing here depends on the caller's key.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fnunsup import _distances, random
from fnunsup._numerics import lower_median, map_rows, sum_by, value_range
from fnunsup.metrics._search import (
    CACHED,
    GROUP,
    UNDERFLOW,
    Search,
    screened_searcher,
    smallest,
    squared_norms,
    tree_search,
)
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.train.backends.cpu import fast_products

EXACT_ROWS = 4096
_TREE_FEATURES = 8  # up to here a k-d tree is exact and faster
_RECALL = 0.95
_SAMPLE = 256  # rows
_FEWEST, _MOST = 6, 128  # candidates for a cell, in cells of average size
_CANCELLED = 2.0**-13  # a squared distance below this share of the squared norm has too few digits in float32
_BLOCK = 1 << 22  # numbers held at once for a product


def search(x: Tensor, rows: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """As `nearest_neighbors(x[rows], neighbors)`, but approximate for many wide rows, and in units of its own."""
    if x.shape[1] <= _TREE_FEATURES:
        return tree_search(rescaled(x, rows), neighbors)
    if len(rows) <= max(EXACT_ROWS, 8 * neighbors):
        return nearest_neighbors(rescaled(x, rows), neighbors)
    order = random.permutation(random.key(0, device=x.device), len(rows))
    sample, is_exact = order[:_SAMPLE], _distances.exact_products(x.device)
    with fast_products():
        for dtype in (torch.float32, torch.float64) if is_exact else (torch.float64,):
            z = rescaled(x, rows, dtype)
            norms = squared_norms(z)
            truth, squares = _nearest_others(z, norms, sample, neighbors)
            if (squares[:, -1] > _CANCELLED * norms[sample] + UNDERFLOW).all():
                break
        return _by_cells(z, norms, _centers(z, order), sample, truth)


def search_for(x: Tensor, queries: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """As `nearest_neighbors` with `queries`, and as exact, but in units of its own."""
    return exact_searcher(x, neighbors, frame(x))(queries)


def exact_searcher(x: Tensor, neighbors: int, move: Callable[[Tensor], Tensor] = Tensor.double) -> Search:
    """`screened_searcher`, with the quickest products."""
    return fast_products()(screened_searcher(x, neighbors, move))


def frame(x: Tensor) -> Callable[[Tensor], Tensor]:
    """A map to float64 rows about a point amid `x`, and scaled by a power of two, so that squares keep their digits."""
    scale = 2.0 ** -max(-1000, math.frexp(max(map(abs, value_range(x))))[1])
    origin = scale * lower_median(x[:: 1 + len(x) // 64].double(), 0)
    return lambda rows: rows.to(torch.float64, copy=True).mul_(scale).sub_(origin)


def rescaled(x: Tensor, rows: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """`x[rows]` in the `frame` of `x`."""
    move = frame(x)
    return map_rows(lambda own: move(x.index_select(0, own)).to(dtype), rows, CACHED // x.shape[1])


def _centers(z: Tensor, order: Tensor) -> Tensor:
    """Of √n cells, from k-means on a sample."""
    cells = math.isqrt(len(z))
    sample = z[order[: 32 * cells]]
    centers = sample[-cells:]
    for _ in range(5):
        labels = _closest(sample, centers)[1]
        counts = labels.bincount(minlength=cells)[:, None]
        centers = torch.where(counts > 0, sum_by(labels, sample, cells) / counts, centers)
    return centers


def _closest(z: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's lowest score ‖c‖² − 2·z·c, and the centre c that has it."""
    norms = squared_norms(centers)
    return map_rows(lambda rows: tuple(_scores(rows, centers, norms).min(1)), z, _BLOCK // 4 // len(centers))


def _by_cells(z: Tensor, norms: Tensor, centers: Tensor, sample: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """`truth` has the neighbours of the rows in `sample`."""
    (lowest, labels), neighbors = _closest(z, centers), truth.shape[1]
    members = labels.argsort(stable=True).split(labels.bincount(minlength=len(centers)).tolist())

    def margins(cells: Tensor) -> Iterator[tuple[int, Tensor]]:
        """For each of the cells, how much farther each row is from its centre than from the closest one."""
        for block in cells.split(max(16, _BLOCK // len(z))):
            own = centers[block]
            excess = _scores(own, z, -lowest).add_(squared_norms(own)[:, None])
            for cell, row in zip(block.tolist(), excess, strict=True):
                yield cell, row.index_fill_(0, members[cell], -math.inf)

    ranks = []
    for cell, margin in margins(labels[sample].unique()):
        wanted = margin[truth[labels[sample] == cell].flatten()]
        ranks.append(((margin < wanted[:, None]).sum(1) - len(members[cell])).clamp(min=0))
    average = len(z) // len(centers)
    extra = int(torch.cat(ranks).double().quantile(_RECALL))
    extra = max(min(extra, _MOST * average), _FEWEST * average, 4 * neighbors)

    indices, squares = labels.new_empty(len(z), neighbors), z.new_empty(len(z), neighbors)
    for cell, margin in margins(labels.unique()):
        own = members[cell]
        count = min(len(z), -(-(len(own) + extra) // GROUP) * GROUP)
        others = margin.topk(count, largest=False, sorted=False).indices.sort().values
        near = z.index_select(0, others).sub_(centers[cell])
        found, squares[own] = _nearest_others(near, squared_norms(near), torch.searchsorted(others, own), neighbors)
        indices[own] = others[found]
    return indices, squares.double().clamp(min=0)


def _nearest_others(z: Tensor, norms: Tensor, queries: Tensor, neighbors: int) -> tuple[Tensor, Tensor]:
    """For the rows at `queries`, the nearest other rows of `z` and their squared distances."""

    def nearest(own: Tensor) -> tuple[Tensor, Tensor]:
        scores = _scores(z[own], z, norms).scatter_(1, own[:, None], math.inf)
        values, indices = smallest(scores, neighbors)
        return indices, values + norms[own, None]

    return map_rows(nearest, queries, max(128, _BLOCK // len(z)))


def _scores(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """offsets − 2·a·b, for all pairs of rows."""
    return ((-2 * a) @ b.T).add_(offsets)
