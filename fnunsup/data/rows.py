"""Passes over the rows of a checked matrix, in float64."""

import torch
from torch import Tensor

from fnunsup._numerics import row_blocks, running_sum


def mean_about(x: Tensor, origin: Tensor) -> Tensor:
    """The mean of `x` less the float64 row `origin`. Taken about a row of the data, it loses nothing to an offset."""
    return running_sum((block.double() - origin).sum(0) for block in row_blocks(x)) / len(x)


def column_means(x: Tensor) -> Tensor:
    """Exact for a constant column."""
    first = x[0].double()
    return first + mean_about(x, first)


def column_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance over n. A column that varies only by rounding has variance 0."""
    means = column_means(x)
    variances = running_sum((block.double() - means).square().sum(0) for block in row_blocks(x)) / len(x)
    # A column that holds both 0.3 and 0.1 + 0.2 is constant: scaling it would turn rounding into a feature.
    return means, torch.where(variances <= (2 * torch.finfo(torch.float64).eps * means).square(), 0, variances)


def unit_rows(x: Tensor, name: str) -> Tensor:
    """The rows of `x` at length 1, in float64. Errors call it `name`."""
    x = x.double()
    sizes = x.abs().amax(1, keepdim=True)
    if len(zero := (sizes == 0).nonzero()):
        raise ValueError(f"row {zero[0, 0].item()} of `{name}` is all zeros, so it has no direction; drop that row")
    return torch.nn.functional.normalize(x / sizes, dim=1)
