"""A small U-Net (Ronneberger et al., 2015) with the modulated residual blocks of diffusion models."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar
from fnunsup.nn._arguments import planes, with_sequence
from fnunsup.nn._functional import channelwise, silu
from fnunsup.nn.convolutions import conv1d, conv2d
from fnunsup.nn.layers import dropout, linear
from fnunsup.nn.net import Net, from_update, init_parts, layer_keys, zeroed
from fnunsup.nn.norms import default_group_norm, fused_layer_norm
from fnunsup.nn.transformers import zero_padded_attention
from fnunsup.random import Key
from fnunsup.tree import Tree


def unet(
    channels: int,
    widths: Sequence[int],
    context: int,
    *,
    axes: int = 2,
    embedding: int = 64,
    token_size: int = 0,
    heads: int = 4,
    dropout_rate: Scalar | None = None,
    dtype: torch.dtype | None = None,
) -> Net:
    """A net of `(x, vector)`, from images and [n, context] to images of the same shape. It starts at 0.

    Each of `widths` is a level at half the size of the one before, rounded up, so any size works. A level
    has one block on the way down and, but for the last, one on the way up. The vector, through one layer
    of width `embedding`, scales and shifts every block. With `axes=1` it takes signals [n, channels, time].

    Args:
        channels: Those of the input and of the output.
        context: The width of the vector.
        token_size: Above 0, the net takes `(x, vector, tokens, mask)`, and every block ends in `cross_attention`
            from its pixels to the tokens, which are embeddings of this size.
        heads: Those of the cross-attention. They must divide each of `widths`.
        dropout_rate: The probability of dropping a unit in training. By default there is no dropout.
        dtype: That of the params, by default torch's default dtype.

    >>> from fnunsup import random
    >>> net = unet(1, [8, 16], context=3)
    >>> net.apply(net.init(random.key(0)), (torch.ones(5, 1, 7, 9), torch.ones(5, 3))).shape
    torch.Size([5, 1, 7, 9])
    """
    channels, embedding = _checks.count("channels", channels), _checks.count("embedding", embedding)
    if not (widths := _checks.widths("widths", widths)):
        raise ValueError("`widths` must list the channels of one level at least, such as [32, 64]")
    if axes not in (1, 2):
        raise ValueError(f"`axes` must be 1 for signals or 2 for images, not {axes}")
    conv = partial(conv1d if axes == 1 else conv2d, dtype=dtype)
    block = partial(_block, conv=conv, embedding=embedding, dropout_rate=dropout_rate, dtype=dtype)
    if _checks.count("token_size", token_size, 0):
        block = partial(_attending_block, block=block, heads=heads, token_size=token_size, dtype=dtype)
    parts: dict[str, Any] = {
        "embed": linear(_checks.count("context", context), embedding, dtype=dtype),
        "input": conv(channels, widths[0], 3),
        "down": [block(width) for width in widths],
        "halve": [conv(fine, coarse, 3, stride=2) for fine, coarse in pairwise(widths)],
        "narrow": [conv(coarse, fine, 1) for fine, coarse in pairwise(widths)],
        "up": [block(width) for width in widths[:-1]],
        "output": zeroed(conv(widths[0], channels, 3)),
        "gate": zeroed(linear(embedding, channels, dtype=dtype)),
    }

    def update(params: Tree, given: Any, key: Key | None) -> tuple[Tensor, Tree]:
        x, vector, sequence = with_sequence(given, token_size)
        embedded = silu(parts["embed"].apply(params["embed"], vector))
        condition = embedded, *sequence
        keys = iter(layer_keys(key, 2 * len(widths)))

        def through(name: str, level: int, *inputs: Any) -> Tensor:
            return parts[name][level].apply(params[name][level], *inputs)

        h, skips = through("down", 0, (parts["input"].apply(params["input"], x), *condition), next(keys)), []
        for level in range(1, len(widths)):
            skips.append(h)
            h = through("down", level, (through("halve", level - 1, h), *condition), next(keys))
        for level, skip in reversed(list(enumerate(skips))):
            h = skip + channelwise(partial(F.interpolate, size=skip.shape[2:]), through("narrow", level, h), 2**axes)
            h = through("up", level, (h, *condition), next(keys))
        # No norm here or on the residual path: it would hide an image's overall brightness from the output.
        gate = planes(parts["gate"].apply(params["gate"], embedded), x)
        return parts["output"].apply(params["output"], silu(h)) + gate * x.to(gate.dtype), params

    return from_update(lambda key: init_parts(parts, key), update, stateful=False)


def _block(width: int, *, conv: Any, embedding: int, dropout_rate: Scalar | None, dtype: torch.dtype | None) -> Net:
    """h + conv(silu(film(norm(conv(silu(h)))))), as a net of `(h, embedded)`."""
    parts = {
        "first": conv(width, width, 3),
        "norm": default_group_norm(width, dtype),
        "film": linear(embedding, 2 * width, dtype=dtype),
        "second": conv(width, width, 3),
    }
    drop = None if dropout_rate is None else dropout(dropout_rate)

    def apply(params: Tree, pair: Any, key: Key | None = None) -> Tensor:
        h, embedded = pair
        scale, shift = planes(parts["film"].apply(params["film"], embedded), h).chunk(2, dim=1)
        y = parts["norm"].apply(params["norm"], parts["first"].apply(params["first"], silu(h)))
        y = silu(y * (1 + scale) + shift)
        return h + parts["second"].apply(params["second"], drop.apply({}, y, key) if drop else y)

    return Net(lambda key: init_parts(parts, key), apply)


def _attending_block(width: int, *, block: Any, heads: int, token_size: int, dtype: torch.dtype | None) -> Net:
    """`block`, and then h + attention(norm(h), tokens) (Rombach et al., 2022), of `(h, embedded, tokens, mask)`."""
    parts = {
        "block": block(width),
        "norm": fused_layer_norm(width, dtype),
        "attention": zero_padded_attention(width, heads, token_size, dtype),
    }

    def apply(params: Tree, inputs: Any, key: Key | None = None) -> Tensor:
        h = parts["block"].apply(params["block"], inputs[:2], key)
        pixels = parts["norm"].apply(params["norm"], h.movedim(1, -1).flatten(1, -2))
        read = parts["attention"].apply(params["attention"], (pixels, *inputs[2:]))
        return h + read.unflatten(1, h.shape[2:]).movedim(-1, 1)

    return Net(lambda key: init_parts(parts, key), apply)
