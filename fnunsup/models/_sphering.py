"""Linear maps to uncorrelated coordinates of variance 1, in which ICA and projection pursuit search."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup._numerics import row_blocks, running_sum, widen
from fnunsup.data import as_matrix
from fnunsup.models import pca
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    mean: Float[Tensor, " features"]
    components: Float[Tensor, "k features"]  # coordinates = components @ (x − mean)
    mixing: Float[Tensor, "features k"]  # x ≈ mean + mixing @ coordinates


def transform(params: Params, x: Any) -> Tensor:
    """Each row's coordinates along the components."""
    x = as_matrix(x, features=len(params.mean))
    mean, components, _ = tree.map(Tensor.double, params)
    return torch.cat([((block - mean) @ components.T).to(widen(x[:1]).dtype) for block in row_blocks(x)])


def inverse_transform(params: Params, coordinates: Any) -> Tensor:
    """The rows that best fit these coordinates, in least squares. With all components it undoes `transform`."""
    y = as_matrix(coordinates, "coordinates", features=len(params.components))
    return (params.mean + y.double() @ params.mixing.double().T).to(widen(y[:1]).dtype)


def sphere(x: Tensor, k: int | None, name: str = "k") -> Params:
    """The first `k` principal components with variance 1, over n, or all of them for None.

    A direction in which `x` has only rounding errors is zero. To ask for one by `k` is an error.
    """
    rows, features = x.shape
    if k is None and rows <= features + 1:
        raise ValueError(f"with {rows} rows of {features} features any pattern is some projection; set `{name}`")
    if k is not None and _checks.count(name, k) > min(rows - 1, features):
        raise ValueError(f"`{name}` is {k}, but the data has {rows} rows and {features} features; lower it")
    first = x[0].double()
    squares = running_sum((block - first).square().sum(0) for block in row_blocks(x)) / rows
    if k in (None, features):  # no direction is dropped, so the columns' units need not matter
        scales = torch.where(squares > 0, squares, 1).sqrt()
        mean, axes, variances = pca.fit((x - first) / scales, features)
        mean = first + mean * scales
    else:
        scales, (mean, axes, variances) = torch.ones_like(first), pca.fit(x, k)
    precision = torch.finfo(x.dtype if x.is_floating_point() else torch.float64).eps
    rounding = (axes / scales).square() @ torch.where(squares > 0, squares + mean.square(), 0) * precision**2
    real = (variances > torch.maximum(rounding, 1e-13 * variances[0]))[:, None]
    if _checks.readable() and (rank := int(_checks.plain(real.sum()).min())) < (k or 1):
        remedy = f"lower `{name}` from {k}" if rank else "pass rows that differ"
        raise ValueError(f"the data varies in only {rank} directions, beyond rounding; {remedy}")
    spreads = torch.where(real, variances[:, None] * (1 - 1 / rows), 1).sqrt()
    return Params(mean, real * axes / spreads / scales, (real * axes * spreads * scales).T)


def without_null(params: Params) -> Params:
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
    """About its own mean, not that in the params, so that runs which share data share one copy."""
    x = x.double()
    return x - x.mean(0)


def orthonormal(rows: Tensor) -> Tensor:
    """The nearest orthonormal rows, or NaN where `svd` would raise for every run."""
    left, _, right = torch.linalg.svd(rows.nan_to_num(0, 0, 0), full_matrices=False)
    return left @ right + 0 * rows


def check_full_batch(batch: Tensor, rows: int) -> None:
    if len(batch) != rows:
        raise ValueError(f"a step got {len(batch)} of the {rows} rows, but needs them all; leave out `batch_size`")
