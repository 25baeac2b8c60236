"""Projection pursuit (Friedman and Tukey, 1974): the view of the data that an index finds most interesting.

It maximises index((x − mean)·componentsᵀ) over projections whose `k` coordinates are uncorrelated with
variance 1, so that the index sees only shape. `Params` are those of ICA, and are always float64.

>>> x = random.normal(random.key(0), (200, 2))
>>> x[:, 1] = x[:, 1].sign()  # two clusters, which only the second column shows
>>> int(fit(random.key(1), x, restarts=2).components.abs().argmax())
1
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import row_slices
from fnunsup.data import as_matrix
from fnunsup.metrics.independence import LOGCOSH_MEAN, LOGCOSH_VARIANCE, negentropy
from fnunsup.models._shared import racing, whitening
from fnunsup.models._shared.axes import signs
from fnunsup.models._shared.whitening import Params, inverse_transform, orthonormal, transform
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau

__all__ = ["Params", "algorithm", "fit", "holes", "inverse_transform", "non_gaussianity", "transform"]

Index: TypeAlias = Callable[[Tensor], Tensor]


def non_gaussianity(y: Tensor) -> Tensor:
    """The log-cosh negentropy of each coordinate, which finds both clusters and heavy tails.

    Args:
        y: The projected rows, [rows, k].
    """
    return negentropy(y, method="logcosh")


def holes(y: Tensor) -> Tensor:
    """An index that is high if few rows are near the centre, and 0 for a Gaussian (Cook, Buja and Cabrera, 1993).

    Args:
        y: The projected rows, [rows, k].
    """
    return 1 - 2 ** (y.shape[1] / 2) * (-0.5 * y.square().sum(1)).exp().mean()


def algorithm(k: int = 1, *, index: Index = non_gaussianity, dimensions: int | None = None) -> Algorithm:
    """Gradient ascent over orthonormal frames, with Barzilai and Borwein's step. The metric "index" never falls.

    Args:
        k: The number of coordinates.
        index: A differentiable function of the projected rows, [rows, k] in float64. It gives a scalar to
            maximise, or one value for each coordinate, which are summed.
        dimensions: The number of principal components within which to search. By default it is all of them.

    >>> import fnunsup as fu
    >>> x = fu.random.uniform(fu.random.key(0), (100, 3))
    >>> fu.fit(fu.random.key(1), algorithm(2, index=holes), x, steps=3, progress=False).params.components.shape
    torch.Size([2, 3])
    """
    k = _checked(k, index)

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        data = as_matrix(data, "data")
        basis = whitening.whiten(data, dimensions, "dimensions")
        real = basis.components.any(1)
        if _checks.readable():
            _check_rank(k, int(_checks.plain(real.sum()).min()))
        if params is None:
            frame = random.normal(key, (k, len(real)), dtype=torch.float64) * real
        elif params.components.shape == (k, len(basis.mean)):
            frame = params.components.double() @ basis.mixing
        else:
            raise ValueError(f"`params` must have components of shape {(k, len(basis.mean))}")
        frame, zeros = orthonormal(frame), torch.zeros_like(frame)
        # No step moves to a view whose index is NaN, but a start can be one. Its run must then fail.
        value = _total(index, transform(_in_basis(frame.nan_to_num(0, 0, 0), basis), data.double()))
        frame = torch.where(value.isfinite(), frame, torch.nan)
        carry = {"basis": basis, "moved": zeros, "gradient": zeros, "angle": frame.new_full((), 0.5)}
        return State(_in_basis(frame, basis), carry | {"rows": frame.new_empty(len(data), 0)})

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        params, carry = state
        _checks.all_rows(len(batch), len(carry["rows"]))
        x, basis = whitening.centered(batch), carry["basis"]

        def value_of(frame: Tensor) -> Tensor:
            # An index may refuse NaN, which would stop the other runs too.
            return _total(index, x @ (frame.nan_to_num(0, 0, 0) @ basis.components).T) + 0 * frame.sum()

        frame = params.components @ basis.mixing
        gradient, value = torch.func.grad_and_value(value_of)(frame)
        gradient = gradient - (gradient @ frame.T + frame @ gradient.T) / 2 @ frame  # along the constraint
        size = gradient.norm().clamp(min=1e-300)
        curvature = (carry["moved"] * (carry["gradient"] - gradient)).sum()
        angle = torch.where(curvature > 0, carry["moved"].square().sum() / curvature * size, carry["angle"])
        angles = angle.clamp(1e-12, 1) * frame.new_tensor([1, 1 / 4, 1 / 32])
        trials = orthonormal(frame + angles[:, None, None] * gradient / size)
        better = torch.func.vmap(value_of)(trials) > value
        first = better.byte().argmax()[None]
        new = torch.where(better.any(), trials.index_select(0, first)[0], frame + 0 * gradient)
        angle = torch.where(better.any(), 4 * angles.index_select(0, first)[0], angles[-1] / 8)
        carry = carry | {"moved": new - frame, "gradient": gradient, "angle": angle}
        return State(_in_basis(new, basis), carry), {"index": value}

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        return {"index": _total(index, transform(params, x.double()))}

    description = _describe.call("projection_pursuit", k, index=index, dimensions=dimensions)
    return Algorithm(init, step, evaluate, description)


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    k: int = 1,
    *,
    index: Index = non_gaussianity,
    dimensions: int | None = None,
    restarts: int = 16,
    steps: int = 1000,
    tol: float = 1e-12,
) -> Params:
    """The best projection of all restarts.

    As far as the index allows, the best coordinate comes first and each column of `mixing` has its
    largest entry positive.

    Args:
        x: Rows, [rows, features].
        k, index, dimensions: As in `algorithm`.
        restarts: The number of random starts.
        steps: The most steps of a run.
        tol: A run has converged when five steps in a row raise the index by no more than this share.

    >>> x = random.uniform(random.key(0), (100, 3))
    >>> transform(fit(random.key(1), x, index=holes, restarts=2, tol=1e-4), x).shape
    torch.Size([100, 1])
    """
    x, k = as_matrix(x).detach(), _checked(k, index)
    basis = whitening.without_null(whitening.whiten(x, dimensions, "dimensions"))
    z = transform(basis, x.double())
    _check_rank(k, z.shape[1])
    if index is not non_gaussianity and not torch.func.grad(lambda y: _total(index, y))(z[:, :k]).any():
        raise ValueError("`index` has no gradient; compute it with differentiable torch operations, and do not detach")
    frame = racing.winner(
        on_device_of(key, z),
        _rules(z, k, index),
        restarts=_checks.count("restarts", restarts),
        steps=steps,
        stop=plateau("index", "max", tol=tol, patience=5, relative=True),
    ).frame
    return _canonical(_in_basis(frame, basis), z @ frame.T, index)


class _Climb(NamedTuple):
    """The stacked restarts of `fit`."""

    frame: Tensor  # [runs, k, dimensions]
    value: Tensor  # of the index, [runs, 1, 1]
    gradient: Tensor  # along the constraint
    rate: Tensor  # the next step, as a multiple of the gradient


def _rules(z: Tensor, k: int, index: Index) -> racing.Rules:
    """The ascent of `algorithm` on white rows, with one trial a step. After a failed trial the rate falls."""

    def measured(frames: Tensor) -> tuple[Tensor, Tensor]:
        if index is non_gaussianity:
            gradient, value = _non_gaussianity_slopes(frames, z)
        else:  # an index may refuse NaN, which would stop the other runs too
            slopes = torch.func.grad_and_value(lambda frame: _total(index, z @ frame.T))
            gradient, value = racing.each(slopes, frames.nan_to_num(0, 0, 0))
        overlaps = gradient.bmm(frames.mT)
        gradient = torch.baddbmm(gradient, overlaps + overlaps.mT, frames, alpha=-0.5)
        return torch.where(_dot(gradient, gradient).isfinite(), value.view(-1, 1, 1), torch.nan), gradient

    def start(keys: Key) -> _Climb:
        frames = orthonormal(racing.each(lambda key: random.normal(key, (k, z.shape[1]), dtype=torch.float64), keys))
        value, gradient = measured(frames)
        return _Climb(frames, value, gradient, 0.5 / _dot(gradient, gradient).sqrt().clamp_min(1e-300))

    def step(now: _Climb) -> tuple[_Climb, Tensor]:
        rate = torch.minimum(now.rate, _dot(now.gradient, now.gradient).clamp_min(1e-300).rsqrt())  # 45° at most
        frames = torch.addcmul(now.frame, rate, now.gradient)
        frames = orthonormal(frames) if k > 1 else frames * _dot(frames, frames).rsqrt()
        (value, gradient), moved = measured(frames), frames - now.frame
        curvature = _dot(moved, now.gradient - gradient)
        trial = frames, value, gradient, torch.where(curvature > 0, _dot(moved, moved) / curvature, 4 * rate)
        better = value > now.value
        new = _Climb(*(torch.where(better, a, b) for a, b in zip(trial, (*now[:3], rate / 6), strict=True)))
        return new, new.value.view(-1)

    size = k * (8 * z.shape[1] + 256 if index is non_gaussianity else 16 * len(z))
    return racing.Rules(start, step, None, None, size, horizon=math.inf)


def _non_gaussianity_slopes(frames: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and the value of the default index in closed form, for a stack of frames and white rows."""
    doubled = 2 * frames.flatten(0, 1)
    sums = products = z.new_zeros(())
    for rows in row_slices(len(z), max(64, (1 << 16) // len(doubled))):
        y = doubled.mm(z[rows].T)
        sums = sums + torch.nn.functional.logsigmoid(y).sum(1, keepdim=True)
        products = products + y.sigmoid_().mm(z[rows])
    # With s = sigmoid(2y), log cosh y = y − log 2s and tanh y = 2s − 1. The rows have mean 0.
    gaps = sums / -len(z) - (math.log(2) + LOGCOSH_MEAN)
    gradient = gaps * products * (2 / len(z) / LOGCOSH_VARIANCE)
    return gradient.view_as(frames), gaps.square().view(len(frames), -1).sum(1) / (2 * LOGCOSH_VARIANCE)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


def _checked(k: int, index: Index) -> int:
    if not callable(index):
        raise TypeError(f"`index` must be a function of the projected rows, not {index!r}")
    return _checks.count("k", k)


def _check_rank(k: int, rank: int) -> None:
    if rank < k:
        raise ValueError(f"`k` is {k}, but there are only {rank} directions to search; lower it")


def _canonical(params: Params, y: Tensor, index: Index) -> Params:
    """The conventional signs and order, wherever they do not lower the index of the coordinates `y`."""
    k = y.shape[1]
    value, flips, order = _total(index, y), y.new_ones(k), torch.arange(k, device=y.device)

    def keeps_value(y: Tensor) -> bool:
        return bool(_total(index, y) >= value - 1e-9 * value.abs())

    for i in (signs(params.mixing.T)[:, 0] < 0).nonzero()[:, 0]:
        if keeps_value(y * (flipped := torch.where(order == i, -1, flips))):
            flips = flipped
    ranking = index(y * flips).expand(k).argsort(descending=True, stable=True)
    order = ranking if keeps_value((y * flips)[:, ranking]) else order
    return whitening.arranged(params, order, flips[order])


def _in_basis(frame: Tensor, basis: Params) -> Params:
    """The params of a `frame` of orthonormal rows in the whitened coordinates of `basis`."""
    return Params(basis.mean, frame @ basis.components, basis.mixing @ frame.T)


def _total(index: Index, y: Tensor) -> Tensor:
    value = index(y)
    if not isinstance(value, Tensor) or value.shape not in ((), y.shape[1:]) or not value.is_floating_point():
        got = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(
            f"`index` must give a floating-point tensor, a scalar or one value per coordinate, not {got}; "
            "compute it with torch, and average over the rows"
        )
    return value.sum()
