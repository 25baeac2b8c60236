"""The `Net` type, and how nets compose."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor
from torch.nn import Module

from fnunsup import random
from fnunsup.random import Key
from fnunsup.tree import Tree


class Net(NamedTuple):
    """`init(key)` gives params, and `apply(params, x, key=None)` the output; no key means inference.

    A net with state keeps it in its params under a "buffers" key, and has
    `update(params, x, key) -> (y, new_params)` for training.
    """

    init: Callable[[Key], Tree]
    apply: Callable[..., Tensor]
    update: Callable[[Tree, Tensor, Key], tuple[Tensor, Tree]] | None = None


Layer: TypeAlias = Net | Callable[[Tensor], Tensor]


def forward(net: Net, params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
    """The output and new params of any net, with state or without."""
    if net.update is None or key is None:
        return net.apply(params, x, key), params
    return net.update(params, x, key)


def activation(fn: Callable[[Tensor], Tensor]) -> Net:
    """A net without params, from a function of one tensor."""
    if not callable(fn):
        raise TypeError(f"a layer must be a Net or a function of one tensor, such as torch.tanh, not {fn!r}")
    if isinstance(fn, Module) and fn.state_dict():
        raise TypeError(f"the weights of a torch.nn.{type(fn).__name__} would never be trained; use a layer of fu.nn")
    return Net(lambda key: {}, lambda params, x, key=None: fn(x))


def sequential(*layers: Layer) -> Net:
    """Nets or plain functions applied in order. The params are a list, and each layer gets its own key."""
    nets = [layer if isinstance(layer, Net) else activation(layer) for layer in layers]

    def init(key: Key) -> Tree:
        return [net.init(k) for net, k in zip(nets, random.split(key, len(nets)), strict=True)]

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        keys = [None] * len(nets) if key is None else random.split(key, len(nets)).unbind()
        new_params = []
        for net, own_params, own_key in zip(nets, params, keys, strict=True):
            x, new = forward(net, own_params, x, own_key)
            new_params.append(new)
        return x, new_params

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        return update(params, x, key)[0]

    return Net(init, apply, update if any(net.update for net in nets) else None)
