"""Small convolutional networks for images and signals."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from fnunsup import _checks
from fnunsup.nn.convolutions import conv1d, conv2d
from fnunsup.nn.layers import relu
from fnunsup.nn.net import Layer, Net, sequential
from fnunsup.nn.norms import batch_norm, channel_layer_norm, default_group_norm
from fnunsup.nn.shapes import global_avg_pool

_NORMS: dict[str, Callable[..., Net]] = {"group": default_group_norm, "batch": batch_norm, "layer": channel_layer_norm}


def cnn(
    channels: Sequence[int],
    *,
    kernel: int = 3,
    stride: int | Sequence[int] = 2,
    norm: str | None = "group",
    activation: Layer = relu,
    pool: Layer | None = global_avg_pool,
    dtype: torch.dtype | None = None,
) -> Net:
    """Blocks of convolution, norm and activation through `channels`, the image's first, and then `pool`.

    `stride` is one number, or one for each block. `norm` is "group", "batch", "layer" or None. The default
    `pool` gives [n, channels[-1]]; `flatten` keeps the positions apart, and None gives the feature map.

    Args:
        kernel: The side of every convolution's kernel.
        activation: A net, or a function of one tensor.
        dtype: That of the params, by default torch's default dtype.

    >>> from fnunsup import random
    >>> net = cnn([1, 8, 16])
    >>> net.apply(net.init(random.key(0)), torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 16])
    """

    def convolution(block: int, inputs: int, outputs: int, **options: Any) -> Net:
        return conv2d(inputs, outputs, kernel, **options)

    return _stack(convolution, channels, stride, norm, activation, pool, dtype)


def temporal_cnn(
    channels: Sequence[int],
    *,
    kernel: int = 3,
    stride: int | Sequence[int] = 1,
    growth: int = 2,
    causal: bool = False,
    norm: str | None = None,
    activation: Layer = relu,
    pool: Layer | None = None,
    dtype: torch.dtype | None = None,
) -> Net:
    """`cnn` for signals [n, channels, time], with a dilation that each block multiplies by `growth`.

    By default it keeps the length, and an output of b blocks sees 1 + (kernel − 1)·(2ᵇ − 1) steps: those
    around it or, if `causal`, those up to it. `pool=global_avg_pool` gives one vector per signal.
    """
    growth = _checks.count("growth", growth)
    if causal and norm in ("group", "batch"):
        raise ValueError(f"`norm`={norm!r} averages over time, so a `causal` net would see the future; use 'layer'")

    def convolution(block: int, inputs: int, outputs: int, **options: Any) -> Net:
        return conv1d(inputs, outputs, kernel, dilation=growth**block, causal=causal, **options)

    return _stack(convolution, channels, stride, norm, activation, pool, dtype)


def _stack(
    convolution: Callable[..., Net],
    channels: Sequence[int],
    stride: int | Sequence[int],
    norm: str | None,
    activation: Layer,
    pool: Layer | None,
    dtype: torch.dtype | None,
) -> Net:
    pairs = list(pairwise(_checks.widths("channels", channels)))
    if not pairs:
        raise ValueError(f"`channels` must list the input's channels and those of one block at least, not {channels}")
    strides = stride if isinstance(stride, Sequence) else [stride] * len(pairs)
    if len(strides) != len(pairs):
        raise ValueError(f"`stride` must be one number, or one for each of the {len(pairs)} blocks, not {stride}")
    if norm is not None:
        _checks.choice("norm", norm, _NORMS)
    layers: list[Layer] = []
    for block, (inputs, outputs) in enumerate(pairs):
        layers.append(convolution(block, inputs, outputs, stride=strides[block], bias=norm != "batch", dtype=dtype))
        if norm is not None:
            layers.append(_NORMS[norm](outputs, dtype=dtype))
        layers.append(activation)
    return sequential(*layers, *([] if pool is None else [pool]))
