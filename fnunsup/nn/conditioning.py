"""Nets whose input is the pair `(x, vector)`, where the vector holds a condition such as a class or a time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar
from fnunsup.nn._arguments import floating, planes, with_sequence
from fnunsup.nn.layers import dropout, linear
from fnunsup.nn.net import Net, forward, from_update, init_parts, layer_keys, zeroed
from fnunsup.nn.transformers import zero_padded_attention
from fnunsup.random import Key
from fnunsup.tree import Tree


def conditional(net: Net, *, before: Net | None = None) -> Net:
    """A net of `(x, vector)`: `net` on `x` with the vector appended along axis 1.

    So rows get more features, and images and signals get more channels, each constant. The params are
    those of `net`. With `before`, `x` goes through that net first, and the params are the list of both.

    >>> from fnunsup import random
    >>> from fnunsup.nn import linear
    >>> net = conditional(linear(4 + 3, 2))
    >>> net.apply(net.init(random.key(0)), (torch.zeros(5, 4), torch.ones(5, 3))).shape
    torch.Size([5, 2])
    """

    def init(key: Key) -> Tree:
        return init_parts(net if before is None else [before, net], key)

    def update(params: Tree, pair: Any, key: Key | None) -> tuple[Tensor, Tree]:
        if not isinstance(pair, tuple):
            raise TypeError("a conditional net takes (x, vector); build the model with `classes` or `condition_size`")
        x, vector = pair
        if before is None:
            return forward(net, params, _appended(x, vector), key)
        before_key, net_key = layer_keys(key, 2)
        x, first = forward(before, params[0], x, before_key)
        y, second = forward(net, params[1], _appended(x, vector), net_key)
        return y, [first, second]

    return from_update(init, update, bool(net.update or (before and before.update)))


def modulated_mlp(
    features: int,
    hidden: Sequence[int],
    context: int,
    *,
    embedding: int = 64,
    token_size: int = 0,
    heads: int = 4,
    dropout_rate: Scalar | None = None,
    dtype: torch.dtype | None = None,
) -> Net:
    """A net of `(x, vector)`, from [rows, features] and [rows, context] to [rows, features]. It starts at 0.

    The vector, through one layer of width `embedding`, scales and shifts each hidden layer (FiLM; Perez et
    al., 2018). Layers of equal width are residual. The vector also gates a path from each input straight
    to its output, so that noise in more features than the hidden layers have can still be removed.

    Args:
        features: The width of `x` and of the output.
        hidden: The width of each hidden layer.
        context: The width of the vector.
        token_size: Above 0, the net takes `(x, vector, tokens, mask)`. The vector's embedding then adds what it
            reads by `cross_attention` from the tokens, which are embeddings of this size.
        heads: Those of the cross-attention. They must divide `embedding`.
        dropout_rate: The probability of dropping a unit in training. By default there is no dropout.
        dtype: That of the params, by default torch's default dtype.

    >>> net = modulated_mlp(4, [16, 16], context=3)
    >>> net.apply(net.init(random.key(0)), (torch.ones(5, 4), torch.ones(5, 3))).shape
    torch.Size([5, 4])
    """
    sizes = [_checks.count("features", features), *_checks.widths("hidden", hidden)]
    embedding = _checks.count("embedding", embedding)
    parts: dict[str, Any] = {
        "embed": linear(_checks.count("context", context), embedding, dtype=dtype),
        "layers": [linear(inputs, outputs, dtype=dtype) for inputs, outputs in pairwise(sizes)],
        "films": [linear(embedding, 2 * width, dtype=dtype) for width in sizes[1:]],
        "gate": zeroed(linear(embedding, features, dtype=dtype)),
        "output": zeroed(linear(sizes[-1], features, dtype=dtype)),
    }
    if _checks.count("token_size", token_size, 0):
        parts["attention"] = zero_padded_attention(embedding, heads, token_size, dtype)
    drop = None if dropout_rate is None else dropout(dropout_rate)

    def apply(params: Tree, inputs: Any, key: Key | None = None) -> Tensor:
        x, vector, sequence = with_sequence(inputs, token_size)
        embedded = parts["embed"].apply(params["embed"], vector)
        if sequence:
            embedded = embedded + parts["attention"].apply(params["attention"], (embedded[:, None], *sequence))[:, 0]
        embedded, h = F.silu(embedded), x
        for i, (layer, film) in enumerate(zip(parts["layers"], parts["films"], strict=True)):
            scale, shift = film.apply(params["films"][i], embedded).chunk(2, dim=1)
            y = F.silu(layer.apply(params["layers"][i], h) * (1 + scale) + shift)
            if drop and key is not None:
                y = drop.apply({}, y, random.fold_in(key, i))
            h = h + y if i and y.shape == h.shape else y
        y = parts["output"].apply(params["output"], h)
        return y + parts["gate"].apply(params["gate"], embedded) * x.to(embedded.dtype)

    return Net(lambda key: init_parts(parts, key), apply)


def _appended(x: Tensor, vector: Tensor) -> Tensor:
    x = floating(x)
    return torch.cat([x, planes(vector.to(x.dtype), x).expand(-1, -1, *x.shape[2:])], 1)
