"""Squared Euclidean distances between rows, at the speed of a matrix product.

‖x − y‖² = ‖x‖² + ‖y‖² − 2·x·y loses its digits when the rows are much closer to each other than to the origin.
So each function here takes the product about a central point. They differ in what they do with the pairs that
are still too close:

- `squared_by_product` leaves them, which is enough for a smooth kernel.
- `squared` and `squared_tile` subtract them directly, so equal rows are at distance 0.
- `nearest_blocks` finds each row's nearest centre in float32, and repeats the close calls in float64.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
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
    origin, features = _origin(y), x.shape[1]

    def lifted(rows: Tensor) -> Tensor:
        """As in `_expanded`, but in one array: on wide rows, fresh memory costs more than the product."""
        result = rows.new_empty(len(rows), features + 2, dtype=torch.float64)
        centered = result[:, :features].copy_(rows).sub_(origin)
        result[:, -2], result[:, -1] = 1, torch.einsum("ij,ij->i", centered, centered)
        return result

    left, right = lifted(x), lifted(y)
    left[:, :features] *= -2
    left[:, -2], left[:, -1] = left[:, -1], 1
    return _repair(left @ right.T, left[:, -2:-1], x, y)


def _origin(y: Tensor) -> Tensor:
    """A median ignores outliers, and keeps whole numbers whole, so their distances are exact."""
    return lower_median(y[:: max(1, len(y) // 7)].detach().double(), 0)


def _expanded(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances as one product, and the squared norms of `x` that their errors are relative to."""
    origin = _origin(y)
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
            for pairs in row_blocks(cancelled.nonzero(), max(1, (1 << 17) // x.shape[-1])):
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
_BLOCK, _PAIRS, _TILE = 1 << 21, 1 << 17, 3 << 18
_GPU_SCALE = 64  # of those three, since a GPU needs large kernels more than it needs its cache
_FEW_CENTERS = 32  # with more, laying them out as a grid pays
# How many times smaller than ‖x‖² a squared distance may be and still have enough digits.
_CANCELLATION = {torch.float32: 2.0**8, torch.float64: 2.0**24}


class Frame(NamedTuple):
    """The centres as seen from a point amid the rows, in the dtype of the product."""

    origin: Tensor  # [sets, 1, features]
    weights: Tensor  # −2c, [sets, runs, k, features]
    biases: Tensor  # ‖c‖², [sets, runs, k, 1]


class Block(NamedTuple):
    """Consecutive rows and their nearest centres. The last three are [sets, runs, rows]."""

    frame: Frame
    x: Tensor
    shifted: Tensor  # x − origin, until the next block overwrites it
    labels: Tensor
    distances: Tensor  # squared
    cancelled: Tensor  # where `distances` and `shifted` are too coarse, and `differences` must be used


def nearest_blocks(x: Tensor, centers: Tensor) -> Iterator[Block]:
    """Nearest centres for all runs, a block of rows at a time, as float64 differences would give them.

    `x` is [sets, rows, features], and `centers` is [sets, runs, k, features] in float64. Each row's rounding error
    is estimated, and whatever it could have spoilt is done again: a close call between two centres, or a distance
    far smaller than the terms that it came from. No run's bits depend on the values of another.
    """
    _, runs, k, _ = centers.shape
    dtype = torch.float32 if _float32_pays(x, k) else torch.float64
    frame = frame_of(centers, origin_of(x, dtype), dtype)
    size = block_size(x, runs)
    for block, rows in zip(x.split(size, 1), shifted_blocks(x, frame.origin, dtype, size), strict=True):
        norms = squared_norms(rows)
        lowest, guesses = screen(frame, rows, norms)
        labels = guesses.clamp(0, k - 1)
        tied, labels = guesses.ne_(labels).bool(), labels.long()
        if _any(tied):
            pairs = tied.nonzero(as_tuple=True)
            labels[pairs] = settled(block, centers, *pairs, rescreen=dtype == torch.float32)
        distances = lowest.add_(norms).nan_to_num_(0, 0, 0)
        # Comparisons are vectorised only when their result has the dtype of their arguments.
        cancelled = distances.clone().le_(norms / _CANCELLATION[dtype] + _underflow(dtype))
        yield Block(frame, block, rows, labels, distances.double(), cancelled.bool())


def nearest_by_differences(x: Tensor, centers: Tensor) -> Tensor:
    """The labels of `nearest_blocks`, for jobs too small to repay its setting up."""
    gaps = x.double().mT.contiguous()[:, None, :, :, None] - centers.mT.contiguous()[:, :, :, None]
    return gaps.square_().sum(2).argmin(3)


def differences(block: Block, centers: Tensor) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
    """The indices (set, run, row) of the cancelled pairs, and each one's x − c in float64, in pieces."""
    for piece in block.cancelled.nonzero().split(_piece_size(centers[0, 0, 0])) if _any(block.cancelled) else ():
        group, run, row = piece.unbind(1)
        yield (group, run, row), block.x[group, row].double().sub_(centers[group, run, block.labels[group, run, row]])


def block_size(x: Tensor, runs: int, *, copied: bool = True) -> int:
    """In rows. A block that is only a view of `x` may be larger, which spares small operations."""
    (sets, _, features), elements, pairs = x.shape, _BLOCK * (1 if copied else 4), _PAIRS * (1 if copied else 2)
    return max(256, min(elements // (sets * features), pairs // (sets * runs)) * device_scale(x) // 128 * 128)


def origin_of(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A point amid the rows of each set."""
    sample = x[:, :: -(-x.shape[1] // 32)].to(dtype)
    origin = lower_median(sample, 1)  # no outlier can drag it away
    spreads = lower_median((sample.double() - origin).square_().sum(2, keepdim=True), 1)
    # Rows that are about as near to zero need no shift, which saves a copy of each.
    return origin * (origin.double().square().sum(2, keepdim=True) > 2 * spreads)


def frame_of(centers: Tensor, origin: Tensor, dtype: torch.dtype) -> Frame:
    centers = centers - origin[:, None]
    return Frame(origin, (-2 * centers).to(dtype), centers.square_().sum(3, keepdim=True).to(dtype))


def shifted_blocks(x: Tensor, origin: Tensor, dtype: torch.dtype, size: int) -> Iterator[Tensor]:
    """`x − origin` in contiguous blocks of rows. Each overwrites the last, as fresh ones would break up the heap."""
    is_shifted, buffers = bool(origin.any()), {}

    def room(block: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in buffers:
            buffers[dtype] = block.new_empty(block.numel(), dtype=dtype)
        return buffers[dtype][: block.numel()].view(block.shape)

    for block in x.split(size, 1):
        if is_shifted:
            own = room(block, origin.dtype)
            block = torch.sub(block if block.dtype == own.dtype else own.copy_(block), origin, out=own)
        yield block if block.dtype == dtype and block.is_contiguous() else room(block, dtype).copy_(block)


def squared_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=2).square_()[:, None]


def with_ones(rows: Tensor, centers: int) -> Tensor:
    """With a column of ones the product adds the biases itself. That pays if a row is narrower than its scores."""
    return torch.nn.functional.pad(rows, (0, 1), value=1) if 2 * rows.shape[2] < centers else rows


def screen(frame: Frame, rows: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's lowest score ‖c‖² − 2·x·c, and its label as a float. A close call gets a label outside [0, k).

    `rows` are shifted, and may be `with_ones`. Both results are [sets, runs, rows].
    """
    sets, runs, k, features = frame.weights.shape
    if runs > (together := max(1, _TILE * device_scale(rows) // (256 * sets * k))):  # or a tile would outgrow the cache
        groups = zip(frame.weights.split(together, 1), frame.biases.split(together, 1), strict=True)
        parts = [screen(Frame(frame.origin, *group), rows, norms) for group in groups]
        return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts], 1)
    # Rounding errors add up like a random walk. A centre that might win has ‖c‖ ≤ ‖x‖ + the distance, so
    # the margin need not grow with the centres that are far away.
    error = 2 * (math.sqrt(features) + 4) * torch.finfo(rows.dtype).eps
    margins = norms.mul(5 * error).add_(_underflow(rows.dtype))[:, None]

    # `argmin` is not vectorised. Instead each contender adds its code, which is a large number plus its label.
    # With many centres, the lines and columns of a grid of them contend, each by its lowest score.
    height = 1 if k <= _FEW_CENTERS else math.isqrt(k)
    width = -(-k // height)
    slots, weights, biases = height * width, frame.weights, frame.biases
    if slots > k:
        weights = torch.nn.functional.pad(weights, (0, 0, 0, slots - k))
        biases = torch.nn.functional.pad(biases, (0, 0, 0, slots - k), value=math.inf)
    codes = torch.arange(slots, 2 * slots, dtype=rows.dtype, device=rows.device)[:, None]
    codes, large = (codes, slots) if height == 1 else (torch.cat([codes[:width], codes[::width]]), 2 * slots)

    rows = with_ones(rows, runs * k) if rows.shape[2] == features else rows
    weights = (weights if rows.shape[2] == features else torch.cat([weights, biases], 3)).flatten(1, 2)
    size = min(rows.shape[1], max(128, _TILE * device_scale(rows) // (sets * runs * slots) // 64 * 64))
    buffer, lowest, labels = rows.new_empty(sets * runs * slots * size), [], []
    for tile, margin in zip(rows.mT.split(size, 2), margins.split(size, 3), strict=True):
        scores = buffer[: sets * runs * slots * tile.shape[2]].view(sets, runs, slots, -1)
        if sets == 1:  # a batched product would first copy the transposed rows
            torch.mm(weights[0], tile[0], out=scores.view(runs * slots, -1))
        else:
            torch.bmm(weights, tile, out=scores.flatten(1, 2))
        if rows.shape[2] == features:
            scores += biases
        if height > 1:
            grid = scores.unflatten(2, (height, width))
            scores = torch.cat([grid.amin(2), grid.amin(3)], 2)
        lowest.append(scores.amin(2, keepdim=True))
        labels.append(scores.le_(margin.add(lowest[-1], alpha=1 + error)).mul_(codes).sum(2))
    if len(labels) > 1:
        lowest, labels = [torch.cat(lowest, 3)], [torch.cat(labels, 2)]
    return lowest[0][:, :, 0], labels[0].sub_(large)


def settled(x: Tensor, centers: Tensor, group: Tensor, run: Tensor, row: Tensor, *, rescreen: bool) -> Tensor:
    """The labels of the close calls at the indices (set, run, row), which must be sorted, by differences.

    With `rescreen`, a run that has many of them first tries a float64 product, which costs less.
    """
    size, runs = _piece_size(centers[0, 0]), centers.shape[1]
    if len(row) <= size:
        return centers[group, run].sub_(x[group, row, None].double()).square_().sum(2).argmin(1)
    if not rescreen:
        pieces = zip(group.split(size), run.split(size), row.split(size), strict=True)
        return torch.cat([settled(x, centers, *piece, rescreen=False) for piece in pieces])
    owners, counts = (group * runs + run).unique_consecutive(return_counts=True)
    labels = []
    for owner, rows in zip(owners.tolist(), row.split(counts.tolist()), strict=True):
        own = x[None, owner // runs, rows].double(), centers[None, None, owner // runs, owner % runs]
        if len(rows) <= size:
            labels.append((own[1][0] - own[0][0, :, None]).square_().sum(2).argmin(1))
        else:
            labels += [block.labels[0, 0] for block in nearest_blocks(*own)]
    return torch.cat(labels)


def where(compare: str, a: Tensor, b: Tensor) -> Tensor:
    """The flat indices at which "not_equal" or "less_equal" holds. NumPy finds them several times as fast as torch."""
    if a.is_cpu:
        return torch.from_numpy(np.flatnonzero(getattr(np, compare)(a.numpy(), b.numpy())))
    return getattr(torch, compare)(a, b).flatten().nonzero()[:, 0]


def exact_products(device: torch.device) -> bool:
    """Whether float32 products are not set to be cut short."""
    probe = torch.full((64, 64), 1 + 2.0**-20, dtype=torch.float32, device=device)
    return bool((probe @ torch.eye(64, dtype=torch.float32, device=device) > 1).all())


def _float32_pays(x: Tensor, k: int) -> bool:
    """Whether the job is large, and float32 holds the rows exactly and takes their products in full."""
    large = x[0].numel() * k >= 1 << 20
    return large and x.dtype.itemsize <= (4 if x.is_floating_point() else 2) and exact_products(x.device)


def _underflow(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).tiny / torch.finfo(dtype).eps


def device_scale(x: Tensor) -> int:
    return 1 if x.is_cpu else _GPU_SCALE


def _piece_size(each: Tensor) -> int:
    return max(1, (1 << 17) * device_scale(each) // each.numel())


def _any(marked: Tensor) -> bool:
    return bool(marked.view(torch.uint8).amax())  # several times as fast as `any`
