"""Euclidean distances between all pairs of rows, whole or a block at a time, with no digits lost to cancellation."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _distances
from fnunsup._numerics import concatenated, float_dtype, map_rows, safe_sqrt
from fnunsup.data import as_matrix
from fnunsup.metrics._arguments import nan_for_failed_runs

MAX_PAIRS = 20_000**2
TILE = 1024  # rows on each side of a block of pairs
TIED = 1 + 1e-8  # squared distances within this factor differ only by rounding
_BLOCK = 1 << 23  # distances held at once
_CACHED = 1 << 19  # numbers that stay in the cache from one pass to the next


@_columns.matched("x", "y")
@nan_for_failed_runs
def pairwise_distances(
    x: Any, y: Any = None, *, squared: bool = False, max_pairs: int = MAX_PAIRS
) -> Float[Tensor, "x_rows y_rows"]:
    """The distance from each row of `x` to each row of `y`, or of `x` itself.

    Equal rows are at distance 0, with gradient 0. It works under `vmap`, and has derivatives of any order.

    Args:
        squared: Whether to give the squares of the distances.
        max_pairs: The size of the largest result that is allowed, as a guard against running out of memory.

    >>> pairwise_distances(torch.tensor([[30000.0], [30003.0]]))[0]
    tensor([0., 3.])
    """
    x = as_matrix(x)
    y = x if y is None else as_matrix(y, "y")
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"`x` has {x.shape[1]} features and `y` has {y.shape[1]}; give both the same columns")
    if len(x) * len(y) > _checks.count("max_pairs", max_pairs):
        raise ValueError(
            f"{len(x):,} × {len(y):,} distances exceed `max_pairs`, {max_pairs:,}; "
            "pass blocks of rows as `x`, or raise `max_pairs` if they fit in memory"
        )
    dtype = torch.promote_types(float_dtype(x), float_dtype(y))

    def distances(rows: Tensor) -> Tensor:
        squares = _squared(rows, y)
        root = Tensor.sqrt_ if _checks.untransformed(squares) else safe_sqrt
        return (squares if squared else root(squares)).to(dtype)

    return map_rows(distances, x, max(min(256, 4 * x.shape[1]), _CACHED // len(y)))


def squared_rows(x: Tensor, *others: Tensor, features: int = 0) -> Iterator[Tensor]:
    """For consecutive blocks of `x`, the squared distances in float64 to all rows of `others`, side by side.

    With `features`, the blocks are those of an `x` of that width, so that two sets of blocks can be zipped.
    """
    features, width = features or x.shape[1], sum(map(len, others))
    tiles = [tile for y in others for tile in y.split(max(TILE, _CACHED // features))]
    # Each block centres every tile anew, which takes a few rows for each feature to repay.
    for rows in x.split(max(1, min(TILE, _BLOCK // width, max(_CACHED // width, 4 * features)))):
        yield concatenated((_squared(rows, tile) for tile in tiles), width, 1)


def _squared(x: Tensor, y: Tensor) -> Tensor:
    return _distances.squared_tile(x, y) if _checks.untransformed(x, y) else _distances.squared(x, y)
