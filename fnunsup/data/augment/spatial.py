"""Crops, flips, blur and cutout: what acts along the axes of an image or a signal."""

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data.augment import _batch
from fnunsup.data.augment._batch import IMAGES, SIGNALS, Augmentation, draw, positions
from fnunsup.data.augment.combining import sometimes
from fnunsup.random import Key


def crop_resize(strength: Scalar = 0.5, *, aspect: Scalar = 4 / 3) -> Augmentation:
    """Keep a share of the area, or of a signal's length, between 1 − `strength` and 1, and stretch it back.

    The crop lies inside the image, and changes its proportions by a factor of at most `aspect`.
    Interpolation is linear.
    """
    _checks.within("strength", strength, 0, 1)
    _checks.within("aspect", aspect, 1)

    def apply(key: Key, x: Tensor) -> Tensor:
        area_key, aspect_key, first_key, second_key = random.split(key, 4)
        area = draw(area_key, x, 1 - strength, 1)
        if x.ndim == SIGNALS:
            return _stretched(first_key, x, 2, area)
        # Beyond a ratio of 1 / area, the longer side would not fit.
        ratio = (1 / area).clamp(max=cast(aspect, x)) ** draw(aspect_key, x, -1, 1)
        x = _stretched(first_key, x, 2, (area / ratio).sqrt())
        return _stretched(second_key, x, 3, (area * ratio).sqrt())

    return _batch.in_floats("crop_resize", apply, SIGNALS, IMAGES)


def flip(rate: Scalar = 0.5, *, axis: int = -1) -> Augmentation:
    """With probability `rate`, mirror an image left to right, or reverse a signal. `axis=-2` turns it upside down."""

    def mirror(key: Key, x: Tensor) -> Tensor:
        if axis not in (*range(2, x.ndim), *range(2 - x.ndim, 0)):
            raise ValueError(
                f"`flip` needs an `axis` after the rows and channels, but got {axis} for shape {tuple(x.shape)}; "
                "images are [n, channels, height, width] and signals [n, channels, time]"
            )
        return x.flip(axis)

    return sometimes(rate, mirror)


def blur(sigma: Scalar = 1.0) -> Augmentation:
    """Gaussian blur of an image, with a standard deviation between 0 and `sigma` pixels. Edges do not darken."""
    _checks.within("sigma", sigma, 0)

    def apply(key: Key, x: Tensor) -> Tensor:
        # A matrix for each axis has no kernel size, which could not follow a swept `sigma`.
        spread = draw(key, x, 0, sigma).clamp(min=0.01)

        def weights(side: int) -> Tensor:
            places = torch.arange(side, dtype=x.dtype, device=x.device)
            return (-0.5 * ((places[:, None] - places) / spread).square()).softmax(-1)

        return weights(x.shape[2]) @ x @ weights(x.shape[3]).mT

    return _batch.in_floats("blur", apply, IMAGES)


def cutout(size: Scalar = 0.5, *, value: Scalar = 0) -> Augmentation:
    """Fill a box, or a span of a signal, with `value` in all channels. `size` is its share of each side."""
    _checks.share("size", size)

    def apply(key: Key, x: Tensor) -> Tensor:
        share = torch.as_tensor(size, dtype=torch.float32, device=x.device)
        hidden = torch.ones((), dtype=torch.bool, device=x.device)
        for axis, own_key in enumerate(random.split(key, x.ndim - 2), start=2):
            length = (share * x.shape[axis]).round().long()
            start = random.randint(own_key, (len(x), *[1] * (x.ndim - 1)), 0, x.shape[axis] - length + 1)
            hidden = hidden & (positions(x, axis) >= start) & (positions(x, axis) < start + length)
        return _batch.filled(hidden, value, x)

    return _batch.checked("cutout", apply, SIGNALS, IMAGES)


def _stretched(key: Key, x: Tensor, axis: int, share: Tensor) -> Tensor:
    """A random stretch of `axis`, each row's `share` of it, resampled to the full length."""
    side = x.shape[axis]
    start = draw(key, x) * (1 - share) * side
    source = (start + share * (positions(x, axis) + 0.5) - 0.5).clamp(0, side - 1)
    before = source.detach().long()
    after = (before + 1).clamp(max=side - 1)
    return torch.lerp(x.gather(axis, before.expand_as(x)), x.gather(axis, after.expand_as(x)), source - before)
