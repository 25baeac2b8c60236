"""A residual network of basic blocks (He et al., 2016)."""

from collections.abc import Sequence
from functools import partial

import torch

from fnunsup import _checks
from fnunsup.nn.convnets import cnn
from fnunsup.nn.layers import relu
from fnunsup.nn.net import Layer, Net, residual, sequential
from fnunsup.nn.shapes import global_avg_pool


def resnet(
    channels: Sequence[int],
    blocks: int | Sequence[int] = 2,
    *,
    kernel: int = 3,
    stride: int = 1,
    norm: str | None = "batch",
    pool: Layer | None = global_avg_pool,
    dtype: torch.dtype | None = None,
) -> Net:
    """One convolution, stages of residual blocks, and then `pool`. It takes images of any size, and has no head.

    A block is relu(x + norm(conv(relu(norm(conv(x)))))). Each stage after the first halves the size, and its first
    block has a 1 × 1 convolution for a shortcut. `resnet([3, 64, 128, 256, 512])` is the ResNet-18 for small images.

    Args:
        channels: Those of the image, and then those of each stage.
        blocks: The number in each stage: one number, or one for each stage.
        kernel, stride: Those of the first convolution. Raise them for large images.
        norm: "batch", "group", "layer" or None.
        pool: The default gives [n, channels[-1]]; `flatten` keeps the positions apart, and None gives the feature map.
        dtype: That of the params, by default torch's default dtype.

    >>> from fnunsup import random
    >>> net = resnet([1, 8, 16], blocks=1)
    >>> net.apply(net.init(random.key(0)), torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 16])
    """
    widths = _checks.widths("channels", channels)[1:]
    if not widths:
        raise ValueError(f"`channels` must list the image's channels and those of one stage at least, not {channels}")
    counts = blocks if isinstance(blocks, Sequence) else [blocks] * len(widths)
    if len(counts) != len(widths):
        raise ValueError(f"`blocks` must be one number, or one for each of the {len(widths)} stages, not {blocks}")
    activated = partial(cnn, norm=norm, pool=None, dtype=dtype)
    normed = partial(activated, activation=lambda x: x)

    def block(inputs: int, width: int, stride: int) -> Net:
        shortcut = None if stride == 1 else normed([inputs, width], kernel=1, stride=stride)
        body = activated([inputs, width], stride=stride), normed([width, width], stride=1)
        return sequential(residual(*body, shortcut=shortcut), relu)

    layers: list[Layer] = [activated(channels[:2], kernel=kernel, stride=stride)]
    for stage, (width, count) in enumerate(zip(widths, counts, strict=True)):
        layers.append(block(widths[stage - 1], width, 2) if stage else block(width, width, 1))
        layers += [block(width, width, 1)] * (_checks.count("blocks", count) - 1)
    return sequential(*layers, *([] if pool is None else [pool]))
