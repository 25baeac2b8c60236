"""Data of any shape at mean 0 and variance 1 in each feature or channel, which is what a noise schedule assumes."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup._numerics import centered_blocks, row_blocks, running_sum


class Units(NamedTuple):
    """Of the training rows, in float64, for each index of axis 1. A constant one has `scale` 0."""

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor


def fit(x: Tensor) -> Units:
    axes, count = [0, *range(2, x.ndim)], x[:, 0].numel()
    low = reduce(torch.minimum, (block.amin(axes, keepdim=True)[0] for block in row_blocks(x))).double()
    high = reduce(torch.maximum, (block.amax(axes, keepdim=True)[0] for block in row_blocks(x))).double()
    # Sums about the least value are exact for a constant feature.
    mean = low + running_sum(block.sum(axes, keepdim=True)[0] for block in centered_blocks(x, low)) / count
    squares = running_sum(block.square().sum(axes, keepdim=True)[0] for block in centered_blocks(x, mean))
    return Units(mean, (squares / count).sqrt(), low, high)


def standardized(units: Units, x: Tensor) -> Tensor:
    """`x` in standard units, as float64."""
    return (x.double() - units.mean) / torch.where(units.scale == 0, 1, units.scale)


def restored(units: Units, z: Tensor) -> Tensor:
    """`z` in the units of the data, as float64."""
    return z.double() * units.scale + units.mean
