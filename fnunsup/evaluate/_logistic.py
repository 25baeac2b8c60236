"""Multinomial logistic regression by preconditioned L-BFGS.

A pass over the data is the whole cost. On correlated features `torch.optim.LBFGS` needs hundreds of passes and
takes no preconditioner, so it is several times slower and stops short of the minimum. Here the first guess of the
curvature is the Hessian itself along the leading principal axes, from a sample of rows, and one number for each
class elsewhere. Products are in the dtype of the data, and all else is in float64.

Coefficients are [classes, features + 1], with the bias last.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import row_slices

_BLOCK = 1 << 19  # elements, so that a block is still in the cache for its second product
_MEMORY = 20
_SAMPLE = 4096
_UNKNOWNS = 1024  # of the dense part of the preconditioner


class Problem(NamedTuple):
    x: Tensor  # centred
    codes: Tensor
    weights: Tensor  # of rows; they sum to 1
    axes: Tensor  # [features, few], orthonormal


def leading_axes(x: Tensor, classes: int) -> Tensor:
    """Roughly the leading principal axes: as many as make the preconditioner cost a few passes."""
    unknowns = min(_UNKNOWNS, (16 * x.shape[1] * classes * max(1, len(x) / _SAMPLE)) ** 0.5)
    count = min(*x.shape, int(unknowns // classes))
    sample = x[:: max(1, len(x) // _SAMPLE)]
    axes = random.normal(random.key(0, device=x.device), (x.shape[1], count), dtype=x.dtype)
    for _ in range(3):
        axes = torch.linalg.qr(sample.T @ (sample @ axes)).Q
    return torch.linalg.qr(axes.double()).Q


def log_loss(problem: Problem, coefficients: Tensor) -> float:
    return _objective(problem, coefficients, 0.0)[0]


def solve(problem: Problem, penalty: float, start: Tensor, *, tol: float, steps: int) -> tuple[Tensor, bool]:
    """The coefficients, and whether the decrease still expected fell below `tol` of the objective."""
    point = start
    value, gradient, spread = _objective(problem, point, penalty)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_MEMORY)
    curved_at = float("inf")
    for _ in range(steps):
        if value < 0.8 * curved_at:  # the curvature moves with the fit, and what was learnt of it is stale
            precondition, curved_at = _preconditioner(problem, point, penalty, spread), value
            history.clear()
        direction = -_two_loops(gradient, history, precondition)
        slope = _dot(gradient, direction)
        if -slope <= 2 * tol * value:
            return point, True
        for length in (0.25**i for i in range(20)):
            new_value, new_gradient, spread = _objective(problem, point + length * direction, penalty)
            # Near the end, rounding hides the decrease but not the slope (Hager and Zhang, 2005).
            level = new_value <= value * (1 + 1e-6) and _dot(new_gradient, direction) <= -0.8 * slope
            if level or new_value <= value + 1e-4 * length * slope:
                break
        else:
            break
        move, change = length * direction, new_gradient - gradient
        if (curvature := _dot(move, change)) > 0:
            history.append((move, change, curvature))
        point, value, gradient = point + move, new_value, new_gradient
    return point, False


def _objective(problem: Problem, coefficients: Tensor, penalty: float) -> tuple[float, Tensor, Tensor]:
    """The value, its gradient, and for each row the chance that two draws of its class differ."""
    weight, bias = coefficients[:, :-1], coefficients[:, -1]
    narrow, gradient = weight.to(problem.x.dtype).contiguous(), torch.zeros_like(coefficients)
    size = max(256, _BLOCK // sum(weight.shape))
    value, spreads = penalty / 2 * weight.square().sum(), torch.empty_like(problem.weights)
    for rows in row_slices(len(spreads), size):
        x, codes, weights = (part[rows] for part in problem[:3])
        log_p = ((narrow @ x.T).double() + bias[:, None]).log_softmax(0)
        value -= log_p.gather(0, codes[None])[0] @ weights
        p = log_p.clamp_(min=-50).exp_()  # denormal numbers would slow the product
        spreads[rows] = 1 - p.square().sum(0)
        errors = p.mul_(weights).scatter_add_(0, codes[None], -weights[None])
        gradient[:, :-1] += errors.to(x.dtype) @ x
        gradient[:, -1] += errors.sum(1)
    gradient[:, :-1] += penalty * weight
    return float(value), gradient, spreads


def _preconditioner(
    problem: Problem, coefficients: Tensor, penalty: float, spread: Tensor
) -> Callable[[Tensor], Tensor]:
    """A function that multiplies by an approximate inverse of the Hessian."""
    axes, classes = problem.axes, len(coefficients)
    rows, weights = _telling_rows(problem.weights, spread)
    x = problem.x[rows]
    p = ((x @ coefficients[:, :-1].T.to(x.dtype)).double() + coefficients[:, -1]).softmax(1).clamp(min=1e-12)
    variances = (weights[:, None] * p * (1 - p)).clamp(min=1e-20).to(x.dtype).T
    if classes > _UNKNOWNS:  # too many even for the biases to have a dense part
        each = torch.stack([variances @ x.square().mean(1) + penalty, variances.sum(1) + 1e-10], 1).double()
        diagonal = torch.cat([each[:, :1].expand(-1, x.shape[1]), each[:, 1:]], 1)
        return lambda gradient: _centered(_centered(gradient) / diagonal)
    z = torch.cat([x @ axes.to(x.dtype), torch.ones_like(x[:, :1])], 1)
    shares = (weights.sqrt()[:, None] * p).to(x.dtype)[:, :, None] * z[:, None]
    hessian = -(shares.flatten(1).T @ shares.flatten(1)).double()
    own = hessian.view(classes, z.shape[1], classes, z.shape[1]).diagonal(dim1=0, dim2=2)
    own.copy_(torch.stack([z.T @ (variance[:, None] * z) for variance in variances], -1))
    ridge = torch.cat([axes.new_full(axes.shape[1:], penalty), axes.new_full((1,), 1e-10)])
    hessian.diagonal().mul_(1 + 1e-4).add_(ridge.repeat(classes))  # definite in spite of rounding
    factor = torch.linalg.cholesky(hessian)
    left = (x.square().sum(1) - z[:, :-1].square().sum(1)).clamp(min=0) / max(1, len(axes) - axes.shape[1])
    elsewhere = (variances @ left).double()[:, None] + penalty

    def precondition(gradient: Tensor) -> Tensor:
        gradient = _centered(gradient)
        along = gradient[:, :-1] @ axes
        half = torch.linalg.solve_triangular(factor, torch.cat([along, gradient[:, -1:]], 1).view(-1, 1), upper=False)
        solved = torch.linalg.solve_triangular(factor.T, half, upper=True).view(classes, -1)
        weight = gradient[:, :-1] / elsewhere + (solved[:, :-1] - along / elsewhere) @ axes.T
        return _centered(torch.cat([weight, solved[:, -1:]], 1))

    return precondition


def _centered(coefficients: Tensor) -> Tensor:
    """Adding one vector to every class changes no probability, so the solution sums to zero over classes."""
    return coefficients - coefficients.mean(0)


def _telling_rows(weights: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """A systematic sample that favours rows near a boundary, and weights that undo the favour."""
    if len(weights) <= _SAMPLE:
        return torch.arange(len(weights), device=weights.device), weights
    chances = weights * spread.clamp(min=1e-12).sqrt()
    chances = (chances * _SAMPLE / chances.sum()).clamp(max=1)
    rows = (chances.cumsum(0) + 0.5).floor().diff(prepend=chances.new_zeros(1)).nonzero()[:, 0]
    return rows, weights[rows] / chances[rows]


def _two_loops(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]], precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """The L-BFGS estimate of the inverse Hessian, times `gradient` (Nocedal, 1980)."""
    result, shares = gradient.clone(), []
    for move, change, curvature in reversed(history):
        shares.append(_dot(move, result) / curvature)
        result.sub_(change, alpha=shares[-1])
    result = precondition(result)
    if history:
        _, change, curvature = history[-1]
        result *= curvature / _dot(change, precondition(change))
    for (move, change, curvature), share in zip(history, reversed(shares), strict=True):
        result.add_(move, alpha=share - _dot(change, result) / curvature)
    return result


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())
