"""Small convolutional networks for images and signals."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from fnunsup import _checks
from fnunsup.nn.activations import relu
from fnunsup.nn.convolutions import conv1d, conv2d
from fnunsup.nn.layers import layer_norm
from fnunsup.nn.net import Layer, Net, sequential
from fnunsup.nn.norms import batch_norm, group_norm
from fnunsup.nn.shapes import global_avg_pool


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

    >>> from fnunsup import random
    >>> net = cnn([1, 8, 16])
    >>> net.apply(net.init(random.key(0)), torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 16])
    """
    layers: list[Layer] = []
    for inputs, outputs, step in _blocks(channels, stride):
        convolution = conv2d(inputs, outputs, kernel, stride=step, bias=norm != "batch", dtype=dtype)
        layers += [convolution, *_norm(norm, outputs, dtype), activation]
    return sequential(*layers, *([] if pool is None else [pool]))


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
    layers: list[Layer] = []
    for i, (inputs, outputs, step) in enumerate(_blocks(channels, stride)):
        convolution = conv1d(
            inputs, outputs, kernel, stride=step, dilation=growth**i, bias=norm != "batch", causal=causal, dtype=dtype
        )
        layers += [convolution, *_norm(norm, outputs, dtype), activation]
    return sequential(*layers, *([] if pool is None else [pool]))


def _blocks(channels: Sequence[int], stride: int | Sequence[int]) -> list[tuple[int, int, int]]:
    pairs = list(pairwise(_checks.widths("channels", channels)))
    if not pairs:
        raise ValueError(f"`channels` must list the input's channels and those of one block at least, not {channels}")
    strides = stride if isinstance(stride, Sequence) else [stride] * len(pairs)
    if len(strides) != len(pairs):
        raise ValueError(f"`stride` must be one number, or one for each of the {len(pairs)} blocks, not {stride}")
    return [(*pair, step) for pair, step in zip(pairs, strides, strict=True)]


def _norm(kind: str | None, channels: int, dtype: torch.dtype | None) -> list[Layer]:
    if kind is None:
        return []
    _checks.choice("norm", kind, ("group", "batch", "layer"))
    if kind == "batch":
        return [batch_norm(channels, dtype=dtype)]
    if kind == "layer":
        norm = layer_norm(channels, dtype=dtype)
        return [Net(norm.init, lambda params, x, key=None: norm.apply(params, x.movedim(1, -1)).movedim(-1, 1))]
    # Up to 8 groups of at least 4 channels, so that a 1 × 1 map still has something to standardise.
    groups = math.gcd(channels // 4, 8) if channels % 4 == 0 else 1
    return [group_norm(groups, channels, dtype=dtype)]
