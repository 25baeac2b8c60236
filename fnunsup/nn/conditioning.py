"""Nets whose input is the pair `(x, vector)`, as conditional models give it."""

from typing import Any

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import widen
from fnunsup.nn.net import Net, forward
from fnunsup.random import Key
from fnunsup.tree import Tree


def conditional(net: Net, *, before: Net | None = None) -> Net:
    """A net of `(x, vector)`: `net` on `x` with the vector appended along axis 1.

    So rows get more features, and images and signals get more channels, each constant. The params are
    those of `net`. With `before`, `x` goes through that net first, and the params are the list of both.

    >>> from fnunsup.nn import linear
    >>> net = conditional(linear(4 + 3, 2))
    >>> net.apply(net.init(random.key(0)), (torch.zeros(5, 4), torch.ones(5, 3))).shape
    torch.Size([5, 2])
    """

    def init(key: Key) -> Tree:
        if before is None:
            return net.init(key)
        before_key, net_key = random.split(key)
        return [before.init(before_key), net.init(net_key)]

    def update(params: Tree, pair: Any, key: Key | None) -> tuple[Tensor, Tree]:
        if not isinstance(pair, tuple):
            raise TypeError("a conditional net takes (x, vector); build the model with `classes` or `condition_size`")
        x, vector = pair
        if before is None:
            return forward(net, params, _appended(x, vector), key)
        before_key, net_key = (None, None) if key is None else random.split(key)
        x, first = forward(before, params[0], x, before_key)
        y, second = forward(net, params[1], _appended(x, vector), net_key)
        return y, [first, second]

    def apply(params: Tree, pair: Any, key: Key | None = None) -> Tensor:
        return update(params, pair, key)[0]

    return Net(init, apply, update if net.update or (before and before.update) else None)


def _appended(x: Tensor, vector: Tensor) -> Tensor:
    x = x if x.is_floating_point() else widen(x)
    planes = vector.to(x.dtype).reshape(*vector.shape, *[1] * (x.ndim - 2))
    return torch.cat([x, planes.expand(-1, -1, *x.shape[2:])], 1)
