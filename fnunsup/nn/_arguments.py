"""What the layers do to their input: check it, and bring it into shape."""

from typing import Any

import torch
from torch import Tensor

from fnunsup._numerics import widen

_AXES = {1: "time", 2: "height, width"}


def check_width(layer: str, x: Tensor, width: int) -> None:
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"`{layer}` was built for {width} features but got data of shape {tuple(x.shape)}; "
            "build the model with the width of the data"
        )


def check_channels(layer: str, x: Tensor, channels: int, axes: int | None = None) -> None:
    """[n, channels, ...], with that many further axes if `axes` is given."""
    if x.shape[1:2] != (channels,) or axes not in (None, x.ndim - 2):
        raise ValueError(
            f"`{layer}` was built for data of shape [n, {channels}, {_AXES[axes] if axes else '...'}], "
            f"channels first, but got {tuple(x.shape)}"
        )


def unpaired(pair: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError(f"this net takes the pair (x, vector), not a {type(pair).__name__}")
    x, vector = pair
    if vector.ndim != 2 or len(vector) != len(x):
        raise ValueError(f"the vector must be [rows, context] with the {len(x)} rows of `x`, not {tuple(vector.shape)}")
    return x, vector


def in_bounds(indices: Tensor, count: int) -> Tensor:
    """`indices`, or an error. Under vmap an embedding past the end of its table would read the next run's."""
    return torch.arange(count, device=indices.device).gather(0, indices.long().flatten()).view(indices.shape)


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else widen(x)


def planes(by_channel: Tensor, x: Tensor) -> Tensor:
    """[channels] or [n, channels], shaped to broadcast against `x` of [n, channels, ...]."""
    return by_channel.reshape(*by_channel.shape, *[1] * (x.ndim - 2))
