"""A step that raises a sum of terms, with no branch on a value, so that it batches and traces."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup.stats.densities import derivatives

Terms: TypeAlias = Callable[[Tensor], Tensor]

_PROBES = 13  # enough to find a step length to a factor of 2, from 2⁻⁶³ to 2³
_ROUNDING = 16 * torch.finfo(torch.float64).eps


def step(terms: Terms, vector: Tensor, size: int, count: Tensor) -> tuple[Tensor, Tensor]:
    """The best point along four directions, and the `size` terms at `vector`.

    Newton's direction does most of the work. That of Berndt, Hall, Hall and Hausman (1974) takes the
    curvature from the terms' gradients, which a kink does not hide. The direction that curves upward
    most leaves a saddle. Parameter number `count` alone can move when the others are at an edge.
    """
    values, gradient, scores, hessian = derivatives(terms, vector, vector.new_ones(size))
    outer = scores @ scores.T
    newton, upward = _solve(-hessian, gradient)
    curvature = torch.where(hessian.diagonal() == 0, outer.diagonal(), hessian.diagonal().abs())
    turn = torch.arange(len(vector), device=vector.device) == count % len(vector)
    alone = torch.where(turn, gradient / curvature, 0)
    directions = torch.stack([newton, _solve(outer, gradient)[0], upward, alone]).nan_to_num(0, 0, 0)

    # One parameter's gain can pay for throwing another so far that it no longer has any effect. So each moves
    # only about as far as its effect stays alike, except in Newton's step where the sum is concave.
    reach = (outer.diagonal() * size).sqrt() / hessian.diagonal().abs()
    excess = (2 * directions.abs() / reach).nan_to_num(0, 0, 0).amax(1).clamp(min=1)
    excess = torch.cat([torch.where((upward == 0).all(), 1, excess[:1]), excess[1:]])
    directions = directions / excess[:, None]

    noise = _ROUNDING * values.abs().sum()
    points, gains = torch.func.vmap(lambda d: _search(terms, vector, values, d, gradient @ d, noise))(directions)
    # Within rounding Newton's point wins, for it goes on converging after the sum has stopped changing.
    gains = torch.cat([gains[:1] + 4 * noise, gains[1:]])
    return points.index_select(0, gains.argmax()[None])[0], values


def is_stationary(terms: Terms, vector: Tensor, size: int) -> bool:
    """Whether the gradient is small beside its sampling error (Rao's score test), or is only rounding."""
    _, gradient, scores, hessian = derivatives(terms, vector, vector.new_ones(size))
    newton = _solve(-hessian, gradient)[0]
    settled = (newton.abs() <= 1e-10 * vector.abs()).all() and (hessian.diagonal() < 0).all()
    return bool(settled or gradient @ _solve(scores @ scores.T, gradient)[0] < 0.05)


def _solve(matrix: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """|matrix|⁻¹·gradient, and the uphill direction of the lowest eigenvalue if that is negative."""
    scales = matrix.diagonal().abs().sqrt()
    scales = torch.where(scales > 0, scales, 1)
    # A unit diagonal removes the units. NaN would make `eigh` raise for every run.
    values, vectors = torch.linalg.eigh((matrix / scales / scales[:, None]).nan_to_num(0, 0, 0))
    vectors, sizes = vectors / scales[:, None], values.abs().clamp(min=1e-14)
    slopes = gradient @ vectors
    upward = torch.where(slopes[0] < 0, -1, 1) * (values[0] < -1e-8) * vectors[:, 0] / sizes[0].sqrt()
    return vectors @ (slopes / sizes), upward


def _search(
    terms: Terms, vector: Tensor, values: Tensor, direction: Tensor, slope: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """The point at the longest length 2ᵏ that gains a good share of what the slope promises, and that gain.

    The best point on the line would be worse: it can lie far out on a plateau, from which no step returns.
    """
    good, bad, power = torch.full_like(slope, -64), torch.full_like(slope, 4), torch.zeros_like(slope)
    point, gained = vector, torch.zeros_like(slope)
    for _ in range(_PROBES):
        length = power.exp2()
        trial = vector + length * direction
        gain = (terms(trial) - values).sum()
        enough = gain >= 0.3 * length * slope + torch.where(power > 0, noise, -noise)
        passed = enough & gain.isfinite() & trial.isfinite().all()
        point, gained = torch.where(passed, trial, point), torch.where(passed, gain, gained)
        good, bad = torch.where(passed, power, good), torch.where(passed, bad, power)
        # Bisect, but go down from 1 gradually: the gain of a very short step is lost in rounding.
        middle = ((good + bad) / 2).floor()
        power = torch.where(bad > 0, middle, torch.maximum(middle, 2 * bad - 1))
    return point, gained
