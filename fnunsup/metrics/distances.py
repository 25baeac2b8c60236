"""Euclidean distances at the speed of a matrix product, without its cancellation."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _distances
from fnunsup._numerics import float_dtype, map_rows, safe_sqrt
from fnunsup.data import as_matrix
from fnunsup.metrics._failed_runs import nan_for_failed_runs

MAX_PAIRS = 20_000**2


@_columns.matched("x", "y")
@nan_for_failed_runs
def pairwise_distances(
    x: Any, y: Any = None, *, squared: bool = False, max_pairs: int = MAX_PAIRS
) -> Float[Tensor, "x_rows y_rows"]:
    """The distance from each row of `x` to each row of `y`, or of `x` itself.

    Equal rows are at distance 0, with gradient 0. It works under `vmap`, and has derivatives of any order.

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
        squares = _distances.squared(rows, y)
        return (squares if squared else safe_sqrt(squares)).to(dtype)

    return map_rows(distances, x, max(256, (1 << 20) // len(y)))
