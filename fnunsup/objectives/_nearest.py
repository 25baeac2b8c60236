"""Nearest centres for all runs at the speed of a float32 product, with the answer of float64 differences.

The product gives ‖x − c‖² as ‖x‖² − 2x·c + ‖c‖², which loses digits. So each row's rounding error is
estimated, and whatever it could have spoilt is done again: a close call between two centres, or a
distance far smaller than the terms that it came from. No run's bits depend on the values of another.

`x` is [sets, rows, features] and `centers` is [sets, runs, k, features], in float64.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup._numerics import lower_median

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


def blocks(x: Tensor, centers: Tensor) -> Iterator[Block]:
    """Match the rows a block at a time."""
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
    codes = torch.arange(k, 2 * k, dtype=shifted.dtype, device=shifted.device)[:, None]
    lowest, found = [], []
    for tile, margin in zip(shifted.mT.split(size, 2), margins[:, None].split(size, 3), strict=True):
        scores = buffer[: sets * runs * k * tile.shape[2]].view(sets, runs, k, -1)
        if sets == 1:  # a batched product would first copy the transposed rows
            torch.mm(frame.weights[0], tile[0], out=scores.view(runs * k, -1))
        else:
            torch.bmm(frame.weights, tile, out=scores.flatten(1, 2))
        lowest.append(scores.add_(frame.biases).amin(2, keepdim=True))
        # `argmin` is not vectorised. Instead each contender adds k + its index, so one alone gives a sum in [k, 2k).
        found.append(scores.le_(margin.add(lowest[-1], alpha=1 + error)).mul_(codes).sum(2))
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
