"""Data of any shape at mean 0 and variance 1 in each feature or channel, which is what a noise schedule assumes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup._numerics import row_blocks


class Units(NamedTuple):
    """Of the training rows, in float64, for each index of axis 1. A constant one has `scale` 0."""

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor


def fit(x: Tensor) -> Units:
    axes, count = [0, *range(2, x.ndim)], x[:, 0].numel()
    low = torch.stack([block.amin(axes, keepdim=True)[0] for block in row_blocks(x)]).amin(0).double()
    high = torch.stack([block.amax(axes, keepdim=True)[0] for block in row_blocks(x)]).amax(0).double()
    # Sums about the least value are exact for a constant feature.
    mean = low + sum((block - low).sum(axes, keepdim=True)[0] for block in map(Tensor.double, row_blocks(x))) / count
    squares = [(block.double() - mean).square().sum(axes, keepdim=True)[0] for block in row_blocks(x)]
    return Units(mean, (torch.stack(squares).sum(0) / count).sqrt(), low, high)


def standardized(units: Units, x: Tensor) -> Tensor:
    """`x` in standard units, as float64."""
    return (x.double() - units.mean) / torch.where(units.scale == 0, 1, units.scale)


def restored(units: Units, z: Tensor) -> Tensor:
    """`z` in the units of the data, as float64."""
    return z.double() * units.scale + units.mean
