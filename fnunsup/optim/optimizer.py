"""The `Optimizer` type, chaining and gradient clipping."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fnunsup import _checks, _describe, tree
from fnunsup._numerics import Scalar, cast, safe_sqrt
from fnunsup.tree import Tree


class Optimizer(NamedTuple):
    """`init(params)` gives a state; `update(grads, state, params)` gives `(updates, state)`.

    The updates are added to the params.
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
    description: str = "custom"


def apply_updates(params: Tree, updates: Tree) -> Tree:
    return tree.map(lambda p, u: (p + u).to(p.dtype), params, updates)


def chain(*optimizers: Optimizer) -> Optimizer:
    """Pass each one's updates to the next as its gradients: `chain(clip_by_global_norm(1), adam(1e-3))`."""

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        new_state = []
        for optimizer, own_state in zip(optimizers, state, strict=True):
            grads, own_state = optimizer.update(grads, own_state, params)
            new_state.append(own_state)
        return grads, tuple(new_state)

    return Optimizer(
        lambda params: tuple(optimizer.init(params) for optimizer in optimizers),
        update,
        _describe.call("chain", *optimizers),
    )


def clip_by_global_norm(max_norm: Scalar) -> Optimizer:
    """Scale the gradients down together so that their joint norm is at most `max_norm`."""
    _checks.within("max_norm", max_norm, 0, open_low=True)

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        # In float32 the squares of exploding gradients overflow, just when clipping is needed.
        norm = safe_sqrt(torch.stack([g.double().square().sum() for g in tree.leaves(grads)]).sum())
        scale = 1 / (norm / max_norm).clamp(min=1)
        return tree.map(lambda g: g * cast(scale, g), grads), state

    return Optimizer(lambda params: (), update, _describe.call("clip_by_global_norm", max_norm))


def clip_by_value(limit: Scalar) -> Optimizer:
    """Clamp each element of the gradients to ±`limit`."""
    _checks.within("limit", limit, 0, open_low=True)

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return tree.map(lambda g: g.clamp(cast(-limit, g), cast(limit, g)), grads), state

    return Optimizer(lambda params: (), update, _describe.call("clip_by_value", limit))
