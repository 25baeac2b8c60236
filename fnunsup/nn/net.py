"""The `Net` type, and how nets compose."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from fnunsup import _dropped, random, tree
from fnunsup.nn import _layout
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
    if _layout.takes_any(net.apply) and (net.update is None or _layout.takes_any(net.update)):
        return _forward(net, params, x, key)
    return _layout.unscoped(lambda x: _forward(net, params, x, key), x)


def _forward(net: Net, params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
    if net.update is not None and key is not None:
        return _reported(net.update)(params, x, key)
    if watch := _dropped.current():
        watch.note_pass(params, params)
    return net.apply(params, x, key), params


def activation(fn: Callable[[Tensor], Tensor]) -> Net:
    """A net without params, from a function of one tensor."""
    if not callable(fn):
        raise TypeError(f"a layer must be a Net or a function of one tensor, such as torch.tanh, not {fn!r}")
    if isinstance(fn, Module) and fn.state_dict():
        raise TypeError(f"the weights of the module {type(fn).__name__} would never be trained; use fu.nn.from_module")
    if _layout.takes_any(fn):
        return Net(lambda key: {}, lambda params, x, key=None: fn(x))
    return Net(lambda key: {}, lambda params, x, key=None: _layout.unscoped(fn, x))


def sequential(*layers: Layer) -> Net:
    """Nets or plain functions applied in order. The params are a list, and each layer gets its own key."""
    nets = [_as_net(layer) for layer in layers]

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        new_params = []
        for net, own_params, own_key in zip(nets, params, layer_keys(key, len(nets)), strict=True):
            x, new = forward(net, own_params, x, own_key)
            new_params.append(new)
        return x, new_params

    return from_update(lambda key: init_parts(nets, key), update, any(net.update for net in nets))


def residual(*layers: Layer, shortcut: Layer | None = None) -> Net:
    """x + layers(x), or shortcut(x) + layers(x) where the layers change the shape (He et al., 2016)."""
    body, bypass = sequential(*layers), _as_net(shortcut or (lambda x: x))

    def init(key: Key) -> Tree:
        return init_parts({"body": body, "shortcut": bypass}, key)

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        body_key, bypass_key = layer_keys(key, 2)
        change, new_body = forward(body, params["body"], x, body_key)
        kept, new_bypass = forward(bypass, params["shortcut"], x, bypass_key)
        if change.shape != kept.shape:
            raise ValueError(
                f"`residual` cannot add its layers' output of shape {tuple(change.shape)} to {tuple(kept.shape)}; "
                "give it a `shortcut` that makes the same shape"
            )
        return kept.to(change.dtype) + change, {"body": new_body, "shortcut": new_bypass}

    return from_update(init, update, bool(body.update or bypass.update))


def from_update(init: Callable[[Key], Tree], update: Callable[..., tuple[Tensor, Tree]], stateful: bool) -> Net:
    """The net whose `update` also serves for inference, when its key is None. It has to take any layout of images."""
    update = _reported(update) if stateful else update

    def scoped(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        return _layout.scoped(update, params, x, key)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        return scoped(params, x, key)[0]

    return Net(init, apply, scoped if stateful else None)


def _reported(update: Callable[..., tuple[Tensor, Tree]]) -> Callable[..., tuple[Tensor, Tree]]:
    """So that the trial step can tell if the new state is dropped."""

    def reporting(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        y, new_params = update(params, x, key)
        if key is not None and (watch := _dropped.current()):
            watch.note_pass(params, new_params)
        return y, new_params

    return reporting


def zeroed(net: Net) -> Net:
    """`net` with params that start at 0."""
    return net._replace(init=lambda key: tree.map(torch.zeros_like, net.init(key)))


def init_parts(parts: Any, key: Key) -> Tree:
    """The params of nets in dicts and lists, in the same structure."""
    if isinstance(parts, Net):
        return parts.init(key)
    if isinstance(parts, dict):
        return dict(zip(parts, init_parts(list(parts.values()), key), strict=True))
    return [init_parts(part, k) for part, k in zip(parts, random.split(key, len(parts)), strict=True)]


def layer_keys(key: Key | None, n: int) -> Sequence[Key | None]:
    """A key for each of `n` layers, or in inference none."""
    return [None] * n if key is None else random.split(key, n).unbind()


def _as_net(layer: Layer) -> Net:
    return layer if isinstance(layer, Net) else activation(layer)
