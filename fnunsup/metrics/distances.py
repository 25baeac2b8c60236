"""Euclidean distances at the speed of a matrix product, without its cancellation.

‖x − y‖² = ‖x‖² + ‖y‖² − 2·x·y loses its digits when the rows are much closer to each other than to the
origin. So it is taken in float64 about a central point, and the pairs that are still too close are
subtracted directly.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import concatenated, float_dtype, lower_median, row_blocks, safe_sqrt
from fnunsup.data import as_matrix
from fnunsup.metrics._failed_runs import nan_for_failed_runs

MAX_PAIRS = 20_000**2
_CANCELLED = 2.0**-20  # a squared distance above this share of the squared norm keeps nine digits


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
        rough, norms = _expanded(rows, y)
        exact = _Repair.apply(rough.detach(), norms.detach(), rows.detach(), y.detach())
        squares = exact + (rough - rough.detach())  # the value of the one and the derivatives of the other
        return (squares if squared else safe_sqrt(squares)).to(dtype)

    return concatenated(map(distances, x.split(max(256, (1 << 20) // len(y)))), len(x))


@torch.no_grad()
def squared_tile(x: Tensor, y: Tensor) -> Float[Tensor, "x_rows y_rows"]:
    """Squared distances in float64, for passes over checked data that need no gradient and no `vmap`."""
    return _repair(*_expanded(x, y), x, y)


def _expanded(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances as one product, and the squared norms of `x` that their errors are relative to."""
    # A median ignores outliers, and keeps whole numbers whole, so their distances are exact.
    origin = lower_median(y[:: max(1, len(y) // 7)].detach().double(), 0)
    x, y = x.double() - origin, y.double() - origin
    x_norms, y_norms = x.square().sum(1, keepdim=True), y.square().sum(1, keepdim=True)
    left = torch.cat([-2 * x, x_norms, torch.ones_like(x_norms)], 1)
    return left @ torch.cat([y, torch.ones_like(y_norms), y_norms], 1).T, x_norms


def _repair(squares: Tensor, norms: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Overwrite the entries of `squares` that cancelled. All four may have the same leading axes."""
    if _checks.readable():
        limits = _CANCELLED * norms
        if not (squares.amin(-1, keepdim=True) < limits).any():
            return squares
        cancelled = squares < limits
        if cancelled.count_nonzero() <= squares.numel() // 8:  # beyond that, gathering rows costs more than it saves
            for pairs in row_blocks(cancelled.nonzero(), (1 << 20) // x.shape[-1]):
                *runs, i, j = pairs.T
                squares[*runs, i, j] = (x[*runs, i].double() - y[*runs, j].double()).square().sum(1)
            return squares
    return torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist").square()


class _Repair(torch.autograd.Function):
    """`_repair` under `vmap`, which cannot select entries by their values."""

    @staticmethod
    def forward(squares: Tensor, norms: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _repair(squares.clone(), norms, x, y)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        stacked = (
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(inputs, axes, strict=True)
        )
        return _Repair.apply(*stacked), 0
