"""Data of any shape at mean 0 and variance 1 in each feature or channel, which is what a noise schedule assumes.

A nearly constant feature gets less variance: dividing by its tiny deviation would make its rare changes huge.
"""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup._numerics import centered_blocks, lower_median, row_blocks, running_sum

_REACH = 8  # the most standard units that a nearly constant feature spans
_RESTING = 0.9  # the share of its values that such a feature has at one end of its range
_FEWEST_PIXELS, _MOST_LEVELS = 16, 512


class Units(NamedTuple):
    """Of the training rows, in float64, for each index of axis 1."""

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor


def fit(x: Tensor) -> Units:
    """The mean, scale and range of each feature or channel of `x`, a block of rows at a time."""
    axes, count = [0, *range(2, x.ndim)], x[:, 0].numel()
    low = reduce(torch.minimum, (block.amin(axes, keepdim=True)[0] for block in row_blocks(x))).double()
    high = reduce(torch.maximum, (block.amax(axes, keepdim=True)[0] for block in row_blocks(x))).double()
    # Sums about the least value are exact for a constant feature.
    mean = low + running_sum(block.sum(axes, keepdim=True)[0] for block in centered_blocks(x, low)) / count
    squares = running_sum(block.square().sum(axes, keepdim=True)[0] for block in centered_blocks(x, mean))
    ends = torch.stack([low, high])[:, None]
    at_ends = running_sum(
        (block == ends).sum([axis + 1 for axis in axes], keepdim=True)[:, 0] for block in row_blocks(x)
    )
    own_range = torch.where(at_ends.amax(0) >= _RESTING * count, high - low, 0)
    least_scale = own_range.maximum(_range_of_pixels(low, mean, high, graded=at_ends.sum(0) < count)) / _REACH
    return Units(mean, (squares / count).sqrt().maximum(least_scale), low, high)


def standardized(units: Units, x: Tensor) -> Tensor:
    """`x` in standard units, as float64."""
    return (x.double() - units.mean) / torch.where(units.scale == 0, 1, units.scale)


def restored(units: Units, z: Tensor) -> Tensor:
    """`z` in the units of the data, as float64."""
    return z.double() * torch.where(units.low == units.high, 0, units.scale) + units.mean


def _range_of_pixels(low: Tensor, mean: Tensor, high: Tensor, graded: Tensor) -> Tensor:
    """For each feature, the range from black to white if it is a pixel of a flattened image, and otherwise 0.

    A border pixel that hardly changes in training may cover that whole range in new rows. The rows count as images
    if most features have about the same least and greatest value and are `graded`, which means that they take values
    in between, as the binary columns of a table do not. A feature is then a pixel if it touches black or white, or
    lies near one in dequantised data, and is either constant or changes by half a grey level at least.
    """
    black, white = lower_median(low, 0), lower_median(high, 0)
    span = white - black
    typical = (graded & ((low - black).abs().maximum((high - white).abs()) <= span / 8)).sum()
    is_image = (typical >= _FEWEST_PIXELS) & (2 * typical > len(low))
    in_shades = (low == high) | ((high - low) * _MOST_LEVELS >= span)
    rests = (low == black) | (high == white)
    dequantized = 2 * rests.sum() <= len(low)
    rests |= dequantized & ((mean - black).abs().minimum((mean - white).abs()) <= span / 32)
    return torch.where(is_image & rests & in_shades, span, 0)
