"""What the layers share: checks of their input, and the start of their weights."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fnunsup import random
from fnunsup.random import Key
from fnunsup.tree import Tree

AXES = {1: "time", 2: "height, width"}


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
            f"`{layer}` was built for data of shape [n, {channels}, {AXES[axes] if axes else '...'}], "
            f"channels first, but got {tuple(x.shape)}"
        )


def uniform_init(shape: Sequence[int], biases: int, fan_in: int, dtype: torch.dtype | None) -> Callable[[Key], Tree]:
    """A weight and, unless `biases` is 0, a bias, both uniform within ±1/√fan_in."""
    shapes: Mapping[str, Sequence[int]] = {"weight": shape, "bias": (biases,)} if biases else {"weight": shape}
    bound = fan_in**-0.5

    def init(key: Key) -> Tree:
        return {
            name: random.uniform(k, shape, low=-bound, high=bound, dtype=dtype)
            for (name, shape), k in zip(shapes.items(), random.split(key, len(shapes)), strict=True)
        }

    return init


def scale_and_bias(key: Key, size: int, dtype: torch.dtype | None) -> Tree:
    scale = torch.ones(size, dtype=dtype, device=key.device)
    return {"scale": scale, "bias": torch.zeros_like(scale)}
