"""What the augmentations share: their checks, and a draw for each row."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.data.arrays import to_tensor
from fnunsup.random import Key

Augmentation: TypeAlias = Callable[[Key, Tensor], Tensor]

SIGNALS, IMAGES = 3, 4  # their numbers of axes
_LAYOUTS = {
    SIGNALS: "signals [n, channels, time]",
    IMAGES: "images [n, channels, height, width]",
}


def checked(name: str, fn: Augmentation, *layouts: int) -> Augmentation:
    """`fn` on a tensor in one of `layouts`, if any are named, and with its key on the same device."""

    def apply(key: Key, x: Any) -> Tensor:
        x = to_tensor(x, "x")
        if x.ndim < 2 or (layouts and x.ndim not in layouts):
            wanted = " or ".join(_LAYOUTS[layout] for layout in layouts) or "a batch [n, ...] with two axes or more"
            raise ValueError(f"`{name}` takes {wanted}, not shape {tuple(x.shape)}; reshape `x`")
        return fn(random.checked(key).to(x.device), x)

    return apply


def in_floats(name: str, fn: Augmentation, *layouts: int) -> Augmentation:
    """As `checked`, computed in float32 or wider. Floats keep their dtype, and integers become float32."""

    def apply(key: Key, x: Tensor) -> Tensor:
        x = x if x.is_floating_point() else x.float()
        return fn(key, widen(x)).to(x.dtype)

    return checked(name, apply, *layouts)


def draw(key: Key, x: Tensor, low: Scalar = 0.0, high: Scalar = 1.0) -> Tensor:
    """A uniform number for each row, shaped to broadcast against `x`."""
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return random.uniform(key, (len(x), *[1] * (x.ndim - 1)), low=low, high=high, dtype=dtype)


def filled(hidden: Tensor, value: Scalar, x: Tensor) -> Tensor:
    """`x` with `value` where `hidden`. Integers would wrap or truncate a value that they cannot hold."""
    if not x.is_floating_point() and _checks.readable():
        wanted = _checks.plain(torch.as_tensor(value))
        if (wanted.to(x.dtype).double() != wanted.double()).any():
            raise ValueError(f"`x` of dtype {x.dtype} cannot hold `value`={wanted.tolist()}; give it a wider dtype")
    return torch.where(hidden, cast(value, x), x)


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along `axis`, shaped to broadcast against `x`."""
    return torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis))
