"""Nets whose input is the pair `(x, vector)`, as conditional models give it."""

from typing import Any

import torch
from torch import Tensor

from fnunsup.nn._arguments import floating, planes
from fnunsup.nn.net import Net, forward, from_update, init_parts, layer_keys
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


def _appended(x: Tensor, vector: Tensor) -> Tensor:
    x = floating(x)
    return torch.cat([x, planes(vector.to(x.dtype), x).expand(-1, -1, *x.shape[2:])], 1)
