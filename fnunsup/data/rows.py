"""Passes over the rows of a checked matrix, in float64."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import row_blocks, running_sum


def counted(x: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Without the rows of weight 0, whose values then cannot matter. Under `vmap` and `grad` the rows stay."""
    if weights is None or not _checks.untransformed(weights) or (kept := weights > 0).all():
        return x, weights
    return x[kept], weights[kept]


def row_mean(fn: Callable[[Tensor], Tensor], x: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean over the rows of `fn(x)`, taken a block at a time. `weights` are those of `as_weights`."""
    if weights is None:
        return running_sum(fn(block).sum(0) for block in row_blocks(x)) / len(x)
    blocks = list(row_blocks(x))
    shares = (weights / weights.sum()).split([len(block) for block in blocks])
    return running_sum(own @ fn(block) for block, own in zip(blocks, shares, strict=True))


def mean_about(x: Tensor, origin: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean of `x` less the float64 row `origin`. Taken about a row of the data, it loses nothing to an offset."""
    return row_mean(lambda block: block.double() - origin, x, weights)


def column_means(x: Tensor, weights: Tensor | None = None) -> Tensor:
    """Exact for a constant column."""
    first = x[0 if weights is None else weights.argmax()].double()
    return first + mean_about(x, first, weights)


def known_values(x: Tensor) -> Tensor:
    """For each column, one of its values that is not NaN."""
    return torch.stack([block.nan_to_num(-torch.inf).amax(0) for block in row_blocks(x.detach())]).amax(0)


def column_moments(x: Tensor, weights: Tensor | None = None, *, missing: bool = False) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance over n. A column that varies only by rounding has variance 0.

    With `missing`, each column's are those of its values that are not NaN.
    """
    if missing:
        known = row_mean(lambda block: (~block.isnan()).double(), x, weights)

        def moment(origin: Tensor, power: int) -> Tensor:
            return row_mean(lambda block: (block.double() - origin).nan_to_num(0) ** power, x, weights) / known

        means = known_values(x).double()
        for _ in range(2):  # that value may be an outlier, about which the first pass loses digits
            means = means + moment(means, 1)
        variances = moment(means, 2)
    else:
        means = column_means(x, weights)
        variances = row_mean(lambda block: (block.double() - means).square(), x, weights)
    # A column that holds both 0.3 and 0.1 + 0.2 is constant: scaling it would turn rounding into a feature.
    return means, torch.where(variances <= (2 * torch.finfo(torch.float64).eps * means).square(), 0, variances)


def unit_rows(x: Tensor, name: str) -> Tensor:
    """The rows of `x` at length 1, in float64. Errors call it `name`."""
    x = x.double()
    sizes = x.abs().amax(1, keepdim=True)
    if len(zero := (sizes == 0).nonzero()):
        raise ValueError(f"row {zero[0, 0].item()} of `{name}` is all zeros, so it has no direction; drop that row")
    return torch.nn.functional.normalize(x / sizes, dim=1)


def distinct_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The first of each set of equal rows, and each row's set. Hashes spare a sorted copy of the data."""
    numbers: dict[bytes, int] = {}
    # −0 + 0 is 0. Flattened, a single column has the stride that a view as bytes needs.
    blocks = ((own + 0).cpu().flatten().view(torch.uint8).view(len(own), -1).numpy() for own in row_blocks(x))
    nodes = np.array([numbers.setdefault(hashlib.sha256(row).digest(), len(numbers)) for own in blocks for row in own])
    rows = np.unique(nodes, return_index=True)[1]
    return torch.as_tensor(rows, device=x.device), torch.as_tensor(nodes, device=x.device)
