"""Linear maps to uncorrelated coordinates of variance 1, in which ICA and projection pursuit search."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import centered_blocks, epsilon, running_sum
from fnunsup.models import pca
from fnunsup.models._shared.axes import project, restore
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    """A linear map from rows to k coordinates, and the map back."""

    mean: Float[Tensor, " features"]
    components: Float[Tensor, "k features"]  # coordinates = components @ (x − mean)
    mixing: Float[Tensor, "features k"]  # x ≈ mean + mixing @ coordinates


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """Each row's coordinates along the components.

    Args:
        x: Rows, [rows, features].
    """
    return project(x, params.mean, params.components)


def inverse_transform(params: Params, z: Any) -> Tensor:
    """The rows that best fit the coordinates, in least squares. With all components it undoes `transform`.

    Args:
        z: Coordinates, [rows, k].
    """
    return restore(z, params.mean, params.mixing.T)


def whiten(x: Tensor, k: int | None, name: str = "k") -> Params:
    """The map to the first `k` principal components, or to all for None, each with variance 1 (dividing by n).

    A direction in which `x` has only rounding errors gets a zero component, and is an error if `k` asks for it.
    `name` is what the caller calls `k`.
    """
    rows, features = x.shape
    if k is None and rows <= features + 1:
        raise ValueError(f"with {rows} rows of {features} features any pattern is some projection; set `{name}`")
    if k is not None and _checks.count(name, k) > min(rows - 1, features):
        raise ValueError(f"`{name}` is {k}, but the data has {rows} rows and {features} features; lower it")
    first = x[0].double()
    squares = running_sum(block.square().sum(0) for block in centered_blocks(x, first)) / rows
    if k in (None, features):  # no direction is dropped, so the columns' units need not matter
        scales = torch.where(squares > 0, squares, 1).sqrt()
        mean, axes, variances = pca.fit((x.double() - first) / scales, features)
        mean = first + mean * scales
    else:
        scales, (mean, axes, variances) = torch.ones_like(first), pca.fit(x, k)
    rounding = (axes / scales).square() @ torch.where(squares > 0, squares + mean.square(), 0) * epsilon(x) ** 2
    real = (variances > torch.maximum(rounding, 1e-13 * variances[0]))[:, None]
    if _checks.readable() and (rank := int(_checks.plain(real.sum()).min())) < (k or 1):
        remedy = f"lower `{name}` from {k}" if rank else "pass rows that differ"
        raise ValueError(f"the data varies in only {rank} directions, beyond rounding; {remedy}")
    spreads = torch.where(real, variances[:, None] * (1 - 1 / rows), 1).sqrt()
    return Params(mean, real * axes / spreads / scales, (real * axes * spreads * scales).T)


def without_null(params: Params) -> Params:
    """Drop the components that `whiten` left at zero. The data then sets a shape, so this is for `fit` alone."""
    refuse_transforms(params)
    real = params.components.any(1)
    return Params(params.mean, params.components[real], params.mixing[:, real])


def composed(outer: Params, inner: Params) -> Params:
    """`outer`, which was fitted to the coordinates of `inner`, as a map of the original rows."""
    return Params(
        inner.mean + inner.mixing @ outer.mean, outer.components @ inner.components, inner.mixing @ outer.mixing
    )


def arranged(params: Params, order: Tensor, signs: Tensor) -> Params:
    """Component i is `signs[i]` times component `order[i]`."""
    return Params(params.mean, signs[:, None] * params.components[order], signs * params.mixing[:, order])


def centered(x: Tensor) -> Tensor:
    """`x` less its own mean. Subtracting the mean in each run's params would copy shared data for every run."""
    x = x.double()
    return x - x.mean(0)


def orthonormal(rows: Tensor) -> Tensor:
    """The nearest matrix with orthonormal rows. NaN gives NaN, where `svd` would raise for the whole batch."""
    left, _, right = torch.linalg.svd(rows.nan_to_num(0, 0, 0), full_matrices=False)
    return left @ right + 0 * rows
