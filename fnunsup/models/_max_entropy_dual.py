"""The dual of a maximum-entropy problem, as sums over nodes."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup.models._max_entropy_quadrature import CELLS, Interval, Window
from fnunsup.tree import summarized

# From values of x to [rows, features], or to a list of columns, as in `lambda x: [x, x**2]`.
Features: TypeAlias = Callable[[Tensor], Any]


class Model(NamedTuple):
    features: Features | None
    support: Interval | Tensor


@summarized
class Params(NamedTuple):
    multipliers: Tensor  # λ
    moments: Tensor  # m
    entropy: Tensor  # H, in nats
    window: Any  # where the quadrature has its nodes; () for a discrete model


def flat(moments: Tensor, window: Any) -> Params:
    return Params(torch.zeros_like(moments), moments, moments.new_zeros(()), window)


def masses(model: Model, params: Params, cells: int = CELLS) -> tuple[Tensor, Tensor]:
    centered, log_widths = table(model, params, cells)
    return centered, (centered @ params.multipliers + log_widths).softmax(0)


def mismatch(model: Model, params: Params) -> float:
    """On other nodes than the fit's, so that a solution which only its own nodes support is found out."""
    return float(newton(*masses(model, params, 3 * CELLS + 1))[1])


def feature_values(model: Model, x: Tensor) -> Tensor:
    if model.features is None:
        return x.new_zeros(len(x), 1)  # a constraint that every distribution meets
    values = model.features(x)
    values = torch.stack([column.double() for column in values], -1) if isinstance(values, list | tuple) else values
    if values.shape[:1] != x.shape[:1] or values.ndim > 2:
        raise ValueError(f"`features` must give [rows, features] or a list of columns, not {tuple(values.shape)}")
    return values.reshape(len(x), -1).double()


def table(model: Model, params: Params, cells: int = CELLS) -> tuple[Tensor, Tensor]:
    """T − m at each node, and the logarithm of the width that the node stands for."""
    support = model.support
    if isinstance(support, Interval):
        x, log_widths = support.nodes(Window(*params.window), cells)
    else:
        x, log_widths = support.to(params.moments.device), params.moments.new_zeros(len(support))
    values = feature_values(model, x)
    if values.shape[1] != len(params.moments):
        raise ValueError(f"`features` gives {values.shape[1]} values, but `moments` has {len(params.moments)}")
    if _checks.anywhere(values.isnan().any(1) & x.isfinite().reshape(len(x), -1).all(1)):
        raise ValueError("`features` gives NaN on the support; narrow the support to where they are defined")
    usable = (values.abs() < 1e150).all(1)  # others have overflowed, or have been rounded onto a pole at an end
    return torch.where(usable[:, None], values - params.moments, 0), torch.where(usable, log_widths, -torch.inf)


def newton(centered: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's direction for λ, and the mismatch."""
    sizes = (mass @ centered.square()).sqrt()
    sizes = torch.where(sizes > 0, sizes, 1)
    residual = mass @ centered / sizes
    # The covariance's factor, not the covariance, which would square the condition number.
    spread = (mass.sqrt()[:, None] * (centered / sizes - residual)).nan_to_num(0, 0, 0)
    _, deviations, axes = torch.linalg.svd(spread, full_matrices=False)
    inverse = torch.where(deviations > 1e-11, 1 / deviations, 0)  # a redundant feature adds no direction
    whitened = axes @ residual * inverse
    return -(whitened * inverse) @ axes / sizes, torch.maximum(whitened.norm(), residual.abs().max())


def share_of_ends(model: Model, params: Params) -> float:
    """The most that the first or last usable node adds to the mass, or to any moment."""
    centered, log_widths = table(model, params)
    mass = (centered @ params.multipliers + log_widths).softmax(0)[:, None]
    shares = torch.cat([mass, mass * centered.abs()], 1)[log_widths.isfinite()]
    return float((shares[[0, -1]] / shares.sum(0)).nan_to_num().max())
