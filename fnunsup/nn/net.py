"""The `Net` type, and how nets compose."""

from collections.abc import Callable, Sequence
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
        raise TypeError(f"the weights of a torch.nn.{type(fn).__name__} would never be trained; use fu.nn.from_module")
    return Net(lambda key: {}, lambda params, x, key=None: fn(x))


def sequential(*layers: Layer) -> Net:
    """Nets or plain functions applied in order. The params are a list, and each layer gets its own key."""
    nets = [_as_net(layer) for layer in layers]

    def init(key: Key) -> Tree:
        return [net.init(k) for net, k in zip(nets, random.split(key, len(nets)), strict=True)]

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        new_params = []
        for net, own_params, own_key in zip(nets, params, _keys(key, len(nets)), strict=True):
            x, new = forward(net, own_params, x, own_key)
            new_params.append(new)
        return x, new_params

    return from_update(init, update, any(net.update for net in nets))


def residual(*layers: Layer, shortcut: Layer | None = None) -> Net:
    """x + layers(x), or shortcut(x) + layers(x) where the layers change the shape (He et al., 2016)."""
    paths = {"body": sequential(*layers), "shortcut": _as_net(shortcut or (lambda x: x))}

    def init(key: Key) -> Tree:
        return {name: net.init(k) for (name, net), k in zip(paths.items(), random.split(key), strict=True)}

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        (change, body), (kept, skip) = (
            forward(net, params[name], x, k) for (name, net), k in zip(paths.items(), _keys(key, 2), strict=True)
        )
        if change.shape != kept.shape:
            raise ValueError(
                f"`residual` cannot add its layers' output of shape {tuple(change.shape)} to {tuple(kept.shape)}; "
                "give it a `shortcut` that makes the same shape"
            )
        return kept.to(change.dtype) + change, {"body": body, "shortcut": skip}

    return from_update(init, update, any(net.update for net in paths.values()))


def from_update(init: Callable[[Key], Tree], update: Callable[..., tuple[Tensor, Tree]], stateful: bool) -> Net:
    """The net whose `update` also serves for inference, when its key is None."""

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        return update(params, x, key)[0]

    return Net(init, apply, update if stateful else None)


def _keys(key: Key | None, n: int) -> Sequence[Key | None]:
    return [None] * n if key is None else random.split(key, n).unbind()


def _as_net(layer: Layer) -> Net:
    return layer if isinstance(layer, Net) else activation(layer)
