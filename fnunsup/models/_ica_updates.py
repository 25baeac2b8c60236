"""The updates of ICA. Each gives a matrix to apply to the present sources, from moments of those sources."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.models._sphering import orthonormal

_BLOCK = 1 << 16  # source values of one run at a time, so that a batch of runs stays in the cache
_MOMENTUM = 0.85


class Move(NamedTuple):
    matrix: Tensor
    direction: Tensor  # of the move before damping, whose entries are angles


class Pace(NamedTuple):
    """The control of step lengths. It changes the path and not the fixed points."""

    damping: Tensor
    direction: Tensor  # of the last move
    velocity: Tensor


def fastica(components: Tensor, x: Tensor, damping: Tensor, contrast: str) -> Move:
    """w ← E[y·g(wᵀy)] − E[g′(wᵀy)]·w for every source, then the nearest rotation (Hyvärinen, 1999)."""

    def sums(y: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        if contrast == "kurtosis":
            return (y * y * y) @ block, torch.full_like(y[:, 0], 3 * len(block))
        g = y.sigmoid_()  # tanh y = 2·sigmoid(2y) − 1, which torch computes several times faster
        return 2 * (g @ block) - block.sum(0), 4 * (g.sum(1) - torch.linalg.vector_norm(g, dim=1).square())

    products, slopes = _means(sums, components if contrast == "kurtosis" else 2 * components, x)
    update = products @ components.T - torch.diag_embed(slopes)
    update = torch.where(update.diagonal()[:, None] < 0, -update, update)  # so that no source flips each step
    identity = torch.eye(len(update), dtype=update.dtype, device=update.device)
    rotation = orthonormal(update * (damping + (1 - damping) * identity))
    return Move(rotation, (rotation - identity) / damping)


def infomax(components: Tensor, x: Tensor, damping: Tensor) -> Move:
    """The natural gradient I − E[φ(y)·yᵀ], with φ(y) = y ± tanh y (Lee, Girolami and Sejnowski, 1999).

    It is divided by the curvature that independent sources would have, which leaves no rate to tune.
    """

    def sums(y: Tensor, block: Tensor) -> tuple[Tensor, ...]:
        g = 2 * (2 * y).sigmoid() - 1
        slope = 1 - g * g
        return y @ y.T, g @ y.T, slope.sum(1), (slope * y * y).sum(1)

    second, products, slopes, weighted = _means(sums, components, x)
    variances, identity = second.diagonal(), torch.eye(len(second), dtype=second.dtype, device=second.device)
    kinds = torch.where(slopes * variances < products.diagonal(), -1, 1)  # −1 for a sub-Gaussian source
    gradient = identity - second - kinds[:, None] * products
    # Entries (i, j) and (j, i) have the Hessian [[h_ij, 1], [1, h_ji]], here kept positive.
    h = (1 + kinds * slopes)[:, None] * variances
    h = h + (1e-3 - (h + h.T - ((h - h.T).square() + 4).sqrt()) / 2).clamp(min=0)
    pairs = (h.T * gradient - gradient.T) / (h * h.T - 1)
    direction = torch.where(identity == 1, gradient / (1 + variances + kinds * weighted), pairs)
    # Far from a solution that curvature is wrong. No row or column moves by more than a half.
    size = torch.maximum(direction.norm(dim=1, keepdim=True), direction.norm(dim=0, keepdim=True))
    direction = direction / (2 * size).clamp(min=1)
    return Move(identity + damping * direction, direction)


def paced(move: Move, pace: Pace, orthogonal: bool) -> tuple[Tensor, Pace]:
    """The move's matrix with momentum, and the next pace.

    Real sources are not quite independent. The plain updates then cycle, which damping ends, or creep,
    which momentum ends. Neither acts while the moves shrink quickly.
    """
    matrix, direction = move
    size, before = direction.square().sum(), pace.direction.square().sum()
    cycles = (direction * pace.direction).sum() < -0.7 * before
    creeps = ((direction * pace.velocity).sum() > 0) & (size > 0.25 * before) & (direction.abs().max() < 0.1)
    push = torch.where(creeps, _MOMENTUM * pace.velocity, 0)
    push = (push - push.T) / 2 if orthogonal else push
    identity = torch.eye(len(push), dtype=push.dtype, device=push.device)
    # Cayley's transform, which is a rotation if `push` is skew.
    matrix = torch.linalg.inv_ex(identity - push / 2)[0] @ (identity + push / 2) @ matrix
    damping = torch.where(cycles, pace.damping / 2, pace.damping * 1.1).clamp(0.02, 1)
    return matrix, Pace(damping, direction, push + pace.damping * direction)


def _means(sums: Callable[[Tensor, Tensor], tuple[Tensor, ...]], components: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    """Of `sums(sources, rows)` over blocks of rows, which are in the dtype of `x` and add up in float64."""
    components, total = components.to(x.dtype), None
    for block in x.split(max(256, _BLOCK // len(components))):
        own = sums(components @ block.T, block)
        total = [part.double() for part in own] if total is None else list(map(torch.add, total, own))
    return tuple(tree.map(lambda part: part / len(x), total))
