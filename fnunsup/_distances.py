"""Squared Euclidean distances between rows, at the speed of a matrix product.

‖x − y‖² = ‖x‖² + ‖y‖² − 2·x·y loses its digits when the rows are much closer to each other than to the origin.
So each function here takes the product about a central point. They differ in what they do with the pairs that
are still too close:

- `squared_by_product` leaves them, which is enough for a smooth kernel.
- `squared`, `squared_tile` and `squared_to_rows` subtract them directly, so equal rows are at distance 0.
- `nearest_blocks` finds each row's nearest centre in float32, and repeats the close calls in float64.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import lower_median, row_blocks

_CANCELLED = 2.0**-20  # a squared distance above this share of the squared norm keeps nine digits


def squared_by_product(x: Tensor, y: Tensor, origin: Tensor | None = None) -> Float[Tensor, "x_rows y_rows"]:
    """Plain tensor operations, with errors relative to the distances from `origin`, by default the median of `y`."""
    origin = lower_median(y.detach(), 0) if origin is None else origin
    x, y = x - origin, y - origin
    return (x.square().sum(1, keepdim=True) + y.square().sum(1) - 2 * x @ y.T).clamp(min=0)


def squared_by_differences(x: Tensor, y: Tensor) -> Float[Tensor, "x_rows y_rows"]:
    """Exact, but it holds [x_rows, y_rows, features], so it is for a few centres in a few dimensions."""
    return (x[:, None] - y).square().sum(2)


def squared(x: Tensor, y: Tensor) -> Float[Tensor, "x_rows y_rows"]:
    """In float64, to nine digits. It works under `vmap`, and has derivatives of any order."""
    rough, norms = _expanded(x, y)
    exact = _Repair.apply(rough.detach(), norms.detach(), x.detach(), y.detach())
    return exact + (rough - rough.detach())  # the value of the one and the derivatives of the other


@torch.no_grad()
def squared_tile(x: Tensor, y: Tensor) -> Float[Tensor, "x_rows y_rows"]:
    """The values of `squared`, for passes over checked data that need no gradient and no `vmap`."""
    return _repair(*_expanded(x, y), x, y)


def squared_to_rows(points: Tensor, x: Tensor, norms: Tensor) -> Float[Tensor, "runs points rows"]:
    """From each run's few `points` to its rows `x`, for a caller that asks many times about the same rows.

    Both are in float64 and already centred, and `norms` holds ‖x‖² as [runs, 1, rows].
    """
    squares = torch.baddbmm(norms + points.square().sum(2, keepdim=True), points, x.mT, alpha=-2)
    for piece in (squares.amin(1) <= 1e-6 * norms[:, 0]).nonzero().split(max(1, (1 << 19) // points[0].numel())):
        run, row = piece.unbind(1)
        squares[run, :, row] = points[run].sub_(x[run, row, None]).square_().sum(2)
    return squares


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


# Elements of a block of rows, of its (run, row) pairs, and of the scores that should stay in the cache.
_BLOCK, _PAIRS, _TILE = 1 << 21, 1 << 17, 3 << 19
# How many times smaller than ‖x‖² a squared distance may be and still have enough digits.
_CANCELLATION = {torch.float32: 2.0**8, torch.float64: 2.0**24}


class Frame(NamedTuple):
    """The centres as seen from a point amid the rows, in the dtype of the product."""

    origin: Tensor  # [sets, 1, features]
    weights: Tensor  # −2c, [sets, runs × k, features]
    biases: Tensor  # ‖c‖², [sets, runs, k, 1]


class Block(NamedTuple):
    """Consecutive rows and their nearest centres. The last three are [sets, runs, rows]."""

    frame: Frame
    x: Tensor
    shifted: Tensor  # x − origin
    labels: Tensor
    distances: Tensor  # squared
    cancelled: Tensor  # where `distances` and `shifted` are too coarse, and `differences` must be used


def nearest_blocks(x: Tensor, centers: Tensor) -> Iterator[Block]:
    """Nearest centres for all runs, a block of rows at a time, as float64 differences would give them.

    `x` is [sets, rows, features], and `centers` is [sets, runs, k, features] in float64. Each row's rounding error
    is estimated, and whatever it could have spoilt is done again: a close call between two centres, or a distance
    far smaller than the terms that it came from. No run's bits depend on the values of another.
    """
    sets, runs, k, features = centers.shape
    frame = _frame(x, centers, torch.float32 if _float32_pays(x, k) else torch.float64)
    size = max(256, min(_BLOCK // (sets * features), _PAIRS // (sets * runs)) // 128 * 128)
    at_zero = not frame.origin.any()
    for block in x.split(size, 1):
        shifted = block.to(frame.origin.dtype)
        shifted = (shifted if at_zero else shifted - frame.origin).contiguous()
        labels, distances, tied, cancelled = _screen(frame, shifted)
        if shifted.dtype == torch.float32 and tied.count_nonzero() > block.shape[1] // 32:
            _rescreen(block, centers, labels, tied)
        for group, run, row in _pairs(tied, k * features):
            gaps = centers[group, run].sub_(block[group, row, None].double())
            labels[group, run, row] = gaps.square_().sum(2).argmin(1)
        yield Block(frame, block, shifted, labels, distances, cancelled)


def differences(block: Block, centers: Tensor) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
    """The indices (set, run, row) of the cancelled pairs, and each one's x − c in float64, in pieces."""
    for group, run, row in _pairs(block.cancelled, centers.shape[3]):
        yield (group, run, row), block.x[group, row].double().sub_(centers[group, run, block.labels[group, run, row]])


def _frame(x: Tensor, centers: Tensor, dtype: torch.dtype) -> Frame:
    sample = x[:, :: -(-x.shape[1] // 32)].to(dtype)
    origin = lower_median(sample, 1)  # no outlier can drag it away
    spreads = lower_median((sample.double() - origin).square_().sum(2, keepdim=True), 1)
    # Rows that are about as near to zero need no shift, which saves a copy of each.
    origin = origin * (origin.double().square().sum(2, keepdim=True) > 2 * spreads)
    shifted = centers - origin[:, None]
    return Frame(origin, (-2 * shifted).flatten(1, 2).to(dtype), shifted.square().sum(3, keepdim=True).to(dtype))


def _screen(frame: Frame, shifted: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Labels and squared distances by the product, then where each of the two cannot be trusted."""
    (sets, runs, k, _), (_, rows, features) = frame.biases.shape, shifted.shape
    precision = torch.finfo(shifted.dtype)
    underflow = precision.tiny / precision.eps
    norms = torch.linalg.vector_norm(shifted, dim=2).square_()[:, None]
    # Rounding errors add up like a random walk. A centre that might win has ‖c‖ ≤ ‖x‖ + the distance, so
    # the margin need not grow with the centres that are far away.
    error = 2 * (math.sqrt(features) + 4) * precision.eps
    margins = 5 * error * norms + underflow
    size = min(rows, max(128, _TILE // (sets * runs * k) // 64 * 64))
    buffer = shifted.new_empty(sets * runs * k * size)
    indices = torch.arange(k, 2 * k, dtype=shifted.dtype, device=shifted.device)[:, None]
    lowest, found = [], []
    for tile, margin in zip(shifted.mT.split(size, 2), margins[:, None].split(size, 3), strict=True):
        scores = buffer[: sets * runs * k * tile.shape[2]].view(sets, runs, k, -1)
        if sets == 1:  # a batched product would first copy the transposed rows
            torch.mm(frame.weights[0], tile[0], out=scores.view(runs * k, -1))
        else:
            torch.bmm(frame.weights, tile, out=scores.flatten(1, 2))
        lowest.append(scores.add_(frame.biases).amin(2, keepdim=True))
        # `argmin` is not vectorised. Instead each contender adds k + its index, so one alone gives a sum in [k, 2k).
        found.append(scores.le_(margin.add(lowest[-1], alpha=1 + error)).mul_(indices).sum(2))
    sums = torch.cat(found, 2).sub_(k)
    labels = sums.clamp(0, k - 1)
    distances = torch.cat(lowest, 3)[:, :, 0].add_(norms).nan_to_num_(0, 0, 0)
    # Comparisons are vectorised only when their result has the dtype of their arguments.
    cancelled = distances.clone().le_(norms / _CANCELLATION[shifted.dtype] + underflow)
    return labels.long(), distances.double(), sums.ne_(labels).bool(), cancelled.bool()


def _rescreen(x: Tensor, centers: Tensor, labels: Tensor, tied: Tensor) -> None:
    """For runs with many close calls, a float64 product costs less than their differences would."""
    for group, run in (tied.sum(2) > x.shape[1] // 32).nonzero().tolist():
        rows = tied[group, run].nonzero()[:, 0]
        own = x[None, group, rows].double()
        frame = _frame(own, centers[None, None, group, run], torch.float64)
        new_labels, _, still_tied, _ = _screen(frame, own - frame.origin)
        labels[group, run, rows], tied[group, run, rows] = new_labels[0, 0], still_tied[0, 0]


def _pairs(marked: Tensor, elements_each: int) -> Iterator[tuple[Tensor, ...]]:
    if marked.view(torch.uint8).amax():  # several times as fast as `any`
        yield from (piece.unbind(1) for piece in marked.nonzero().split(max(1, (1 << 19) // elements_each)))


def _float32_pays(x: Tensor, k: int) -> bool:
    """Whether the job is large, float32 holds the rows exactly, and its products are not set to be cut short."""
    if x[0].numel() * k < 1 << 20 or x.dtype.itemsize > (4 if x.is_floating_point() else 2):
        return False
    probe = torch.full((64, 64), 1 + 2.0**-20, dtype=torch.float32, device=x.device)
    return bool((probe @ torch.eye(64, dtype=torch.float32, device=x.device) > 1).all())
