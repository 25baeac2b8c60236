"""Random changes to a batch, as functions `fn(key, x) -> x`.

Each row gets its own draw. Every strength may be a `grid` tensor, and a strength of 0 changes nothing.
Images are [n, channels, height, width], signals [n, channels, time] and tables [n, features].

>>> from fnunsup import random
>>> view = compose(crop_resize(0.5), flip(), sometimes(0.8, color_jitter()))
>>> view(random.key(0), random.uniform(random.key(1), (5, 3, 8, 8))).shape
torch.Size([5, 3, 8, 8])
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._masks import zero_where
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.data.arrays import to_tensor
from fnunsup.random import Key

__all__ = [
    "Augmentation",
    "blur",
    "color_jitter",
    "compose",
    "crop_resize",
    "cutout",
    "flip",
    "grayscale",
    "jitter",
    "mask",
    "scale",
    "sometimes",
]

Augmentation: TypeAlias = Callable[[Key, Tensor], Tensor]

_SIGNALS, _IMAGES = 3, 4  # their numbers of axes
_LAYOUTS = {
    _SIGNALS: "signals [n, channels, time]",
    _IMAGES: "images [n, channels, height, width]",
}


def compose(*augmentations: Augmentation) -> Augmentation:
    """Each in turn, with its own key."""
    for augmentation in augmentations:
        check(augmentation)

    def apply(key: Key, x: Tensor) -> Tensor:
        for augmentation, own_key in zip(augmentations, random.split(key, len(augmentations)), strict=True):
            x = augmentation(own_key, x)
        return x

    return apply


def sometimes(rate: Scalar, augmentation: Augmentation) -> Augmentation:
    """Change each row with probability `rate`, and leave the others as they are."""
    _checks.share("rate", rate)
    check(augmentation)

    def apply(key: Key, x: Tensor) -> Tensor:
        choice_key, own_key = random.split(key)
        changed = augmentation(own_key, x)
        if changed.shape != x.shape:
            raise ValueError(f"`augmentation` must keep the shape {tuple(x.shape)}, but gave {tuple(changed.shape)}")
        return torch.where(_draw(choice_key, x) < rate, changed, x)

    return _checked("sometimes", apply)


def check(augmentation: Augmentation, name: str = "an augmentation") -> None:
    """Refuse what is no function of two arguments, and a factory that was passed without being called."""
    if not callable(augmentation) or _is_factory(augmentation) or not _takes_two_arguments(augmentation):
        raise TypeError(
            f"{name} must be a function of (key, x), like the result of augment.flip(), not {augmentation!r}"
        )


def mask(rate: Scalar, *, value: Scalar = 0) -> Augmentation:
    """Replace each element by `value` with probability `rate`. The rest is not rescaled, and tokens stay integers."""
    _checks.share("rate", rate)

    def apply(key: Key, x: Tensor) -> Tensor:
        return _filled(random.bernoulli(key, rate, x.shape), value, x)

    return _checked("mask", apply)


def jitter(std: Scalar) -> Augmentation:
    """Add Gaussian noise to each element. `std` is in the units of the data, so standardise them first."""
    _checks.within("std", std, 0)
    return _in_floats("jitter", lambda key, x: x + cast(std, x) * random.normal(key, x.shape, dtype=x.dtype))


def scale(std: Scalar) -> Augmentation:
    """Multiply each channel of each row, or each entry of a table, by its own gain from N(1, std²)."""
    _checks.within("std", std, 0)

    def apply(key: Key, x: Tensor) -> Tensor:
        return x * (1 + cast(std, x) * random.normal(key, (*x.shape[:2], *[1] * (x.ndim - 2)), dtype=x.dtype))

    return _in_floats("scale", apply)


def crop_resize(strength: Scalar = 0.5, *, aspect: Scalar = 4 / 3) -> Augmentation:
    """Keep a share of the area, or of a signal's length, between 1 − `strength` and 1, and stretch it back.

    The crop lies inside the image, and changes its proportions by a factor of at most `aspect`.
    Interpolation is linear.
    """
    _checks.within("strength", strength, 0, 1)
    _checks.within("aspect", aspect, 1)

    def apply(key: Key, x: Tensor) -> Tensor:
        area_key, aspect_key, first_key, second_key = random.split(key, 4)
        area = _draw(area_key, x, 1 - strength, 1)
        if x.ndim == _SIGNALS:
            return _stretched(first_key, x, 2, area)
        # Beyond a ratio of 1 / area, the longer side would not fit.
        ratio = (1 / area).clamp(max=cast(aspect, x)) ** _draw(aspect_key, x, -1, 1)
        x = _stretched(first_key, x, 2, (area / ratio).sqrt())
        return _stretched(second_key, x, 3, (area * ratio).sqrt())

    return _in_floats("crop_resize", apply, _SIGNALS, _IMAGES)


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
        spread = _draw(key, x, 0, sigma).clamp(min=0.01)

        def weights(side: int) -> Tensor:
            # An exponential for each distance, not for each pair. Under vmap, the gradient of `unfold` is slow.
            if _is_eager_on_cpu(x) and not spread.requires_grad:
                distances = torch.arange(1 - side, side, dtype=x.dtype, device=x.device)
                rows = (-0.5 * (distances / spread[..., 0]).square()).softmax(-1).unfold(-1, side, 1).flip(-2)
                return rows / rows.sum(-1, keepdim=True)
            places = torch.arange(side, dtype=x.dtype, device=x.device)
            return (-0.5 * ((places[:, None] - places) / spread).square()).softmax(-1)

        return weights(x.shape[2]) @ x @ weights(x.shape[3]).mT

    return _in_floats("blur", apply, _IMAGES)


def cutout(size: Scalar = 0.5, *, value: Scalar = 0) -> Augmentation:
    """Fill a box, or a span of a signal, with `value` in all channels. `size` is its share of each side."""
    _checks.share("size", size)

    def apply(key: Key, x: Tensor) -> Tensor:
        share = torch.as_tensor(size, dtype=torch.float32, device=x.device)
        hidden = torch.ones((), dtype=torch.bool, device=x.device)
        for axis, own_key in enumerate(random.split(key, x.ndim - 2), start=2):
            length = (share * x.shape[axis]).round().long()
            start = random.randint(own_key, (len(x), *[1] * (x.ndim - 1)), 0, x.shape[axis] - length + 1)
            hidden = hidden & (_positions(x, axis) >= start) & (_positions(x, axis) < start + length)
        return _filled(hidden, value, x)

    return _checked("cutout", apply, _SIGNALS, _IMAGES)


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
        angle = 2 * math.pi * _draw(keys[3], x, -hue, hue)
        across = (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
        return (x + (angle.cos() - 1) * (x - x.mean(1, keepdim=True)) + angle.sin() * across).clamp(0, 1)

    return _in_floats("color_jitter", apply, _IMAGES)


def grayscale(rate: Scalar = 0.2) -> Augmentation:
    """With probability `rate`, put an image's luma in all of its channels."""
    return sometimes(rate, _in_floats("grayscale", lambda key, x: _luma(x).expand_as(x), _IMAGES))


def _checked(name: str, fn: Augmentation, *layouts: int) -> Augmentation:
    """`fn` on a tensor in one of `layouts`, if any are named, and with its key on the same device."""

    def apply(key: Key, x: Any) -> Tensor:
        x = to_tensor(x, "x")
        if x.ndim < 2 or (layouts and x.ndim not in layouts):
            wanted = " or ".join(_LAYOUTS[layout] for layout in layouts) or "a batch [n, ...] with two axes or more"
            raise ValueError(f"`{name}` takes {wanted}, not shape {tuple(x.shape)}; reshape `x`")
        return fn(random.checked(key).to(x.device), x)

    return apply


def _in_floats(name: str, fn: Augmentation, *layouts: int) -> Augmentation:
    """As `checked`, computed in float32 or wider. Floats keep their dtype, and integers become float32."""

    def apply(key: Key, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.float()
        return fn(key, widen(x)).to(x.dtype)

    return _checked(name, apply, *layouts)


def _draw(key: Key, x: Tensor, low: Scalar = 0.0, high: Scalar = 1.0) -> Tensor:
    """A uniform number for each row, shaped to broadcast against `x`."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return random.uniform(key, (len(x), *[1] * (x.ndim - 1)), low=low, high=high, dtype=dtype)


def _filled(hidden: Tensor, value: Scalar, x: Tensor) -> Tensor:
    """`x` with `value` where `hidden`. Integers would wrap or truncate a value that they cannot hold."""
    if not x.is_floating_point() and _checks.readable():
        wanted = _checks.plain(torch.as_tensor(value))
        if (wanted.to(x.dtype).double() != wanted.double()).any():
            raise ValueError(f"`x` of dtype {x.dtype} cannot hold `value`={wanted.tolist()}; give it a wider dtype")
    if type(value) is int and value == 0 and _checks.readable():
        return zero_where(hidden, x)
    return torch.where(hidden, cast(value, x), x)


def _positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along `axis`, shaped to broadcast against `x`."""
    return torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis))


def _is_factory(fn: Any) -> bool:
    return str(getattr(fn, "__module__", "")).startswith("fnunsup.data.augment") and "<locals>" not in fn.__qualname__


def _takes_two_arguments(fn: Any) -> bool:
    try:
        inspect.signature(getattr(fn, "forward", fn), follow_wrapped=False).bind("key", "x")
    except TypeError:
        return False
    except ValueError:  # a builtin has no signature
        pass
    return True


def _stretched(key: Key, x: Tensor, axis: int, share: Tensor) -> Tensor:
    """A random stretch of `axis`, each row's `share` of it, resampled to the full length."""
    side = x.shape[axis]
    start = _draw(key, x) * (1 - share) * side
    source = (start + share * (_positions(x, axis) + 0.5) - 0.5).clamp(0, side - 1)
    before = source.detach().long()
    after = (before + 1).clamp(max=side - 1)
    return torch.lerp(_taken(x, axis, before), _taken(x, axis, after), source - before)


def _taken(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`gather`, which copies the lines of an image pixel by pixel, where `embedding` copies each at once."""
    if axis == x.ndim - 1 or not _is_eager_on_cpu(x):
        return x.gather(axis, index.expand_as(x))
    first_lines = torch.arange(x.shape[:2].numel(), device=x.device).view(*x.shape[:2], 1) * x.shape[2]
    return torch.embedding(x.flatten(0, 2), first_lines + index[..., 0])


def _is_eager_on_cpu(x: Tensor) -> bool:
    """A trace keeps the plain formulas, which a compiler fuses."""
    return x.is_cpu and x.numel() > 0 and _checks.readable()


def _away_from(key: Key, x: Tensor, anchor: Scalar, strength: Scalar) -> Tensor:
    return (x + _draw(key, x, -strength, strength) * (x - anchor)).clamp(0, 1)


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
    if span := _checks.bounds(x):
        low, high = span
        if low < -0.01 or high > 1.01:  # interpolation may overshoot by rounding
            raise ValueError(
                f"`color_jitter` needs values in [0, 1], but `x` has some from {low:g} to {high:g}; "
                "divide 8-bit images by 255, and standardise or add noise after it"
            )
