"""Convolutional nets from images or signals down to vectors and back up, which autoencoders and the GAN share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from fnunsup import _checks, nn
from fnunsup.nn.net import Layer


def halving(
    shape: Sequence[int], channels: Sequence[int], activation: Layer, dtype: torch.dtype | None
) -> tuple[list[Layer], int]:
    """A convolution that halves the size for each of `channels`, then `flatten`; and the width of the result."""
    smallest = _smallest(shape, channels)
    convolution = nn.conv1d if len(shape) == 2 else nn.conv2d
    layers: list[Layer] = []
    for before, after in pairwise([shape[0], *channels]):
        layers += [convolution(before, after, 4, stride=2, dtype=dtype), activation]
    return [*layers, nn.flatten], math.prod(smallest)


def down(
    shape: Sequence[int], channels: Sequence[int], outputs: int, activation: Layer, dtype: torch.dtype | None
) -> nn.Net:
    """From rows of `shape` to `outputs` numbers."""
    layers, width = halving(shape, channels, activation, dtype)
    return nn.sequential(*layers, nn.linear(width, outputs, dtype=dtype))


def up(
    inputs: int,
    channels: Sequence[int],
    shape: Sequence[int],
    activation: Layer,
    dtype: torch.dtype | None,
    *,
    batch_norm: bool = False,
) -> nn.Net:
    """The mirror image of `down`, with a linear output."""
    smallest = _smallest(shape, channels)
    convolution = nn.conv_transpose1d if len(shape) == 2 else nn.conv_transpose2d
    layers: list[Layer] = [nn.linear(inputs, math.prod(smallest), dtype=dtype), nn.unflatten(*smallest)]
    for before, after in pairwise([*reversed(channels), shape[0]]):
        layers += [nn.batch_norm(before, dtype=dtype)] if batch_norm else []
        layers += [activation, convolution(before, after, 4, stride=2, dtype=dtype)]
    return nn.sequential(*layers)


def patch_grid(shape: Sequence[int], patch: int) -> list[int]:
    """The number of patches down and across an image."""
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ValueError(f"`shape` is that of one image, (channels, height, width), not {shape}")
    size, patch = _checks.widths("shape", shape)[1:], _checks.count("patch", patch)
    if any(side % patch for side in size):
        raise ValueError(f"`patch`={patch} must divide the image's size {tuple(size)}; change it, or pad the images")
    return [side // patch for side in size]


def to_pixels(width: int, channels: int, patch: int, dtype: torch.dtype | None) -> list[Layer]:
    """A sub-pixel convolution (Shi et al., 2016): each place of a feature map gives all the pixels of its patch."""
    return [nn.conv2d(width, channels * patch**2, 1, dtype=dtype), lambda y: torch.pixel_shuffle(y, patch)]


def row_shape(shape: Sequence[int]) -> list[int]:
    if not isinstance(shape, Sequence) or len(shape) not in (2, 3):
        raise ValueError(f"`shape` is that of one row, (channels, height, width) or (channels, time), not {shape}")
    return _checks.widths("shape", shape)


def _smallest(shape: Sequence[int], channels: Sequence[int]) -> list[int]:
    if not _checks.widths("channels", channels):
        raise ValueError("`channels` must list the width of one convolution at least, such as [16, 32]")
    factor = 2 ** len(channels)
    if any(size % factor for size in shape[1:]):
        raise ValueError(
            f"{len(channels)} convolutions halve the size {len(channels)} times, so {factor} must divide "
            f"{tuple(shape[1:])}; pad the data, or shorten `channels`"
        )
    return [channels[-1], *(size // factor for size in shape[1:])]
