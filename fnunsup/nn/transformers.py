"""Embeddings, attention and transformers over sequences [n, time, width] (Vaswani et al., 2017)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar
from fnunsup.nn._arguments import check_channels, in_bounds, sequence_mask, zero_padded
from fnunsup.nn._functional import product
from fnunsup.nn.layers import dropout, gelu, linear
from fnunsup.nn.net import Layer, Net, init_parts, residual, sequential
from fnunsup.nn.norms import fused_layer_norm
from fnunsup.nn.shapes import patchify
from fnunsup.random import Key
from fnunsup.tree import Tree


def embedding(count: int, width: int, *, std: Scalar = 1.0, dtype: torch.dtype | None = None) -> Net:
    """A trained vector for each integer from 0 to `count` − 1, normal at the start. It adds a last axis.

    Args:
        width: The length of each vector.
        std: The standard deviation of the initial values.
        dtype: That of the params, by default torch's default dtype.
    """
    count, width = _checks.count("count", count), _checks.count("width", width)
    _checks.within("std", std, 0)

    def init(key: Key) -> Tree:
        weight = random.normal(key, (count, width), dtype=dtype)
        return {"weight": (std * weight).to(weight.dtype)}

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        if x.is_floating_point():
            raise TypeError(f"`embedding` takes integers from 0 to {count - 1}, not {x.dtype}")
        return F.embedding(in_bounds(x, count), params["weight"])

    return Net(init, apply)


def positions(length: int, width: int, *, dtype: torch.dtype | None = None) -> Net:
    """Add a trained vector to each of up to `length` positions. They start as sines and cosines of the position."""
    length, width = _checks.count("length", length), _checks.count("width", width)

    def init(key: Key) -> Tree:
        time, feature = (torch.arange(n, dtype=torch.float64, device=key.device) for n in (length, width))
        angles = time[:, None] * 10_000 ** (-(feature - feature % 2) / width) + feature % 2 * (math.pi / 2)
        return {"weight": angles.sin().to(dtype or torch.get_default_dtype())}

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        _check_sequences("positions", x, width)
        if x.shape[1] > length:
            raise ValueError(f"`positions` was built for a `length` of {length}, but got {x.shape[1]} steps")
        return x.to(params["weight"].dtype) + params["weight"][: x.shape[1]]

    return Net(init, apply)


def attention(width: int, heads: int, *, causal: bool = False, dtype: torch.dtype | None = None) -> Net:
    """Multi-head self-attention, softmax(QKᵀ/√d)·V. If `causal`, no position sees a later one.

    The params are two `linear` layers: "qkv", to the queries, keys and values side by side, and "out".

    Args:
        width: The features at each position.
        heads: The number of heads, which must divide `width`.
        dtype: That of the params, by default torch's default dtype.
    """
    width, heads = _width_and_heads(width, heads)
    qkv, out = linear(width, 3 * width, dtype=dtype), linear(width, width, dtype=dtype)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        _check_sequences("attention", x, width)
        q, k, v = rearrange(qkv.apply(params["qkv"], x), "n t (part h d) -> part (n h) t d", part=3, h=heads)
        mixed = product(attention_scores(q, k, causal).softmax(-1), v)
        return out.apply(params["out"], rearrange(mixed, "(n h) t d -> n t (h d)", h=heads))

    return Net(lambda key: init_parts({"qkv": qkv, "out": out}, key), apply)


def cross_attention(width: int, heads: int, *, token_size: int | None = None, dtype: torch.dtype | None = None) -> Net:
    """A net of `(x, tokens, mask)`, in which each position of `x`, [n, time, width], attends to its row's tokens.

    The tokens are embeddings, [n, length, token_size]. The mask, [n, length], is true or 1 for a token and false
    or 0 for padding, as a tokenizer's `attention_mask` is; `(x, tokens)` has no padding. What the padding holds
    never matters, even NaN. A row that is all padding attends to nothing, and gives the bias of "out".

    The params are three `linear` layers: "q", to the queries, "kv", to the keys and values side by side, and "out".

    Args:
        width: The features at each position of `x` and of the output.
        heads: The number of heads, which must divide `width`.
        token_size: The features of each token, by default `width`.
        dtype: That of the params, by default torch's default dtype.

    >>> net = cross_attention(8, 2, token_size=3)
    >>> x, tokens, mask = torch.ones(1, 5, 8), torch.ones(1, 2, 3), torch.tensor([[True, False]])
    >>> net.apply(net.init(random.key(0)), (x, tokens, mask)).shape
    torch.Size([1, 5, 8])
    """
    size = width if token_size is None else token_size
    attend = zero_padded_attention(width, heads, size, dtype)

    def apply(params: Tree, inputs: Any, key: Key | None = None) -> Tensor:
        if not isinstance(inputs, tuple) or len(inputs) not in (2, 3):
            raise TypeError("`cross_attention` takes the tuple (x, tokens, mask), or without padding (x, tokens)")
        x, tokens, mask = inputs[0], inputs[1], inputs[2] if len(inputs) == 3 else None
        _check_sequences("cross_attention", x, width)
        mask = sequence_mask(tokens, mask, len(x), size)
        return attend.apply(params, (x, zero_padded(tokens, mask), mask))

    return Net(attend.init, apply)


def zero_padded_attention(width: int, heads: int, token_size: int, dtype: torch.dtype | None) -> Net:
    """`cross_attention` for tokens that are checked and `zero_padded`, so that many layers share one copy of them."""
    width, heads = _width_and_heads(width, heads)
    parts = {
        "q": linear(width, width, dtype=dtype),
        "kv": linear(_checks.count("token_size", token_size), 2 * width, dtype=dtype),
        "out": linear(width, width, dtype=dtype),
    }

    def apply(params: Tree, inputs: Any, key: Key | None = None) -> Tensor:
        x, tokens, mask = inputs
        q = rearrange(parts["q"].apply(params["q"], x), "n t (h d) -> n h t d", h=heads)
        kv = parts["kv"].apply(params["kv"], tokens) * mask[..., None]
        k, v = rearrange(kv, "n s (part h d) -> part n h s d", part=2, h=heads)
        scores = attention_scores(q, k, causal=False)
        # Not −∞, with which a row of mere padding would be NaN. As it is, that row gets the mean of zeros.
        padding = (~mask).to(scores.dtype)[:, None, None] * torch.finfo(scores.dtype).min
        mixed = product((scores + padding).softmax(-1), v)
        return parts["out"].apply(params["out"], rearrange(mixed, "n h t d -> n t (h d)"))

    return Net(lambda key: init_parts(parts, key), apply)


def attention_scores(queries: Tensor, keys: Tensor, causal: bool, scale: float | None = None) -> Tensor:
    """Written out, because torch's fused attention neither batches over runs nor has a second derivative."""
    scores = product(queries * (queries.shape[-1] ** -0.5 if scale is None else scale), keys.mT)
    if not causal:
        return scores
    return scores + torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device).triu(1)


def transformer(
    width: int,
    depth: int,
    heads: int,
    *,
    hidden: int | None = None,
    causal: bool = False,
    dropout_rate: Scalar | None = None,
    dtype: torch.dtype | None = None,
) -> Net:
    """`depth` pre-norm blocks of attention and a GELU MLP (`hidden` wide, by default 4·width), then a layer norm.

    It knows nothing of order unless it is `causal`, so put `positions` before it. Dropout acts on each branch's output.

    Args:
        width: The features at each position.
        heads: The number of attention heads, which must divide `width`.
        dropout_rate: The probability of dropping a unit in training. By default there is no dropout.
        dtype: That of the params, by default torch's default dtype.
    """
    width, depth = _checks.count("width", width), _checks.count("depth", depth)
    hidden = 4 * width if hidden is None else _checks.count("hidden", hidden)
    norm = fused_layer_norm(width, dtype)
    drop = [] if dropout_rate is None else [dropout(dropout_rate)]
    mixing = residual(norm, attention(width, heads, causal=causal, dtype=dtype), *drop)
    dense = residual(norm, linear(width, hidden, dtype=dtype), gelu, linear(hidden, width, dtype=dtype), *drop)
    return sequential(*[mixing, dense] * depth, norm)


def vit(
    shape: Sequence[int],
    patch: int,
    width: int,
    depth: int,
    heads: int,
    *,
    pool: bool = True,
    hidden: int | None = None,
    dropout_rate: Scalar | None = None,
    dtype: torch.dtype | None = None,
) -> Net:
    """A vision transformer (Dosovitskiy et al., 2021) for images of `shape` (channels, height, width).

    It gives the mean of the patches' outputs, [n, width], or without `pool` all of them, [n, patches, width].

    Args:
        patch: The side of a square patch, which must divide the height and the width.
        width, depth, heads, hidden, dropout_rate, dtype: As in `transformer`.

    >>> net = vit((1, 28, 28), 7, width=16, depth=1, heads=2)
    >>> net.apply(net.init(random.key(0)), torch.zeros(5, 1, 28, 28)).shape
    torch.Size([5, 16])
    """
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ValueError(f"`shape` must be that of one image, (channels, height, width), not {shape}")
    patch = _checks.count("patch", patch)
    channels, *sides = (_checks.count("shape", size) for size in shape)
    if any(side % patch for side in sides):
        raise ValueError(f"`patch` must divide the height and width {sides}, but is {patch}")

    def cut(x: Tensor) -> Tensor:
        check_channels("vit", x, channels, 2)
        if list(x.shape[2:]) != sides:
            raise ValueError(f"`vit` was built for images of `shape` {tuple(shape)}, but got {tuple(x.shape[1:])}")
        return patchify(x, patch)

    layers: list[Layer] = [
        cut,
        linear(channels * patch**2, width, dtype=dtype),
        positions(math.prod(sides) // patch**2, width, dtype=dtype),
        transformer(width, depth, heads, hidden=hidden, dropout_rate=dropout_rate, dtype=dtype),
    ]
    return sequential(*layers, *([lambda x: x.mean(1)] if pool else []))


def _width_and_heads(width: int, heads: int) -> tuple[int, int]:
    width, heads = _checks.count("width", width), _checks.count("heads", heads)
    if width % heads:
        raise ValueError(f"`heads` must divide the width {width}, but is {heads}")
    return width, heads


def _check_sequences(layer: str, x: Tensor, width: int) -> None:
    if x.ndim != 3 or x.shape[2] != width:
        raise ValueError(f"`{layer}` was built for data of shape [n, time, {width}], but got {tuple(x.shape)}")
