"""Changes of colour, for grey or RGB images with values in [0, 1]."""

import math

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar
from fnunsup.data.augment import _batch
from fnunsup.data.augment._batch import IMAGES, Augmentation, draw
from fnunsup.data.augment.combining import sometimes
from fnunsup.random import Key


def color_jitter(
    brightness: Scalar = 0.4, contrast: Scalar = 0.4, saturation: Scalar = 0.4, hue: Scalar = 0.1
) -> Augmentation:
    """Scale brightness, contrast and saturation by factors within 1 ± each strength, in that order, then turn the hue.

    The hue turns about the grey axis by up to ± `hue` of a full circle. Each result is clipped to [0, 1].
    Grey images have no saturation or hue.
    """
    for name, strength in ("brightness", brightness), ("contrast", contrast), ("saturation", saturation), ("hue", hue):
        _checks.share(name, strength)

    def apply(key: Key, x: Tensor) -> Tensor:
        _check_range(x)
        keys = random.split(key, 4)
        x = _away_from(keys[0], x, 0.0, brightness)
        x = _away_from(keys[1], x, _luma(x).mean((2, 3), keepdim=True), contrast)
        if x.shape[1] == 1:
            return x
        x = _away_from(keys[2], x, _luma(x), saturation)
        angle = 2 * math.pi * draw(keys[3], x, -hue, hue)
        across = (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
        return (x + (angle.cos() - 1) * (x - x.mean(1, keepdim=True)) + angle.sin() * across).clamp(0, 1)

    return _batch.in_floats("color_jitter", apply, IMAGES)


def grayscale(rate: Scalar = 0.2) -> Augmentation:
    """With probability `rate`, put an image's luma in all of its channels."""
    return sometimes(rate, _batch.in_floats("grayscale", lambda key, x: _luma(x).expand_as(x), IMAGES))


def _away_from(key: Key, x: Tensor, anchor: Scalar, strength: Scalar) -> Tensor:
    return (x + draw(key, x, -strength, strength) * (x - anchor)).clamp(0, 1)


def _luma(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    if x.shape[1] != 3:
        raise ValueError(
            f"colour needs images [n, 1 or 3, height, width], not shape {tuple(x.shape)}; "
            "if the channels come last, use x.permute(0, 3, 1, 2)"
        )
    red, green, blue = x.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue  # ITU-R BT.601


def _check_range(x: Tensor) -> None:
    """Clipping would wipe out standardised or 8-bit images without a word."""
    if _checks.readable() and x.numel():
        low, high = torch.stack(_checks.plain(x.detach()).aminmax()).tolist()
        if low < -0.01 or high > 1.01:  # interpolation may overshoot by rounding
            raise ValueError(
                f"`color_jitter` needs values in [0, 1], but `x` has some from {low:g} to {high:g}; "
                "divide 8-bit images by 255, and standardise or add noise after it"
            )
