"""The `Optimizer` type, chaining, gradient clipping, and params in half precision."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _describe, tree
from fnunsup._numerics import Scalar, cast, safe_sqrt, widen
from fnunsup.tree import Tree


class Optimizer(NamedTuple):
    """`init(params)` gives a state; `update(grads, state, params)` gives `(updates, state)`.

    The updates are added to the params.
    """

    init: Callable[[Tree], Tree]
    update: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
    description: str = "custom"


class _Clipping(Optimizer):
    """It gives gradients, which are not yet steps of the params."""


def check_optimizer(name: str, value: object) -> None:
    if not isinstance(value, Optimizer):
        raise TypeError(f"`{name}` must come from fu.optim, such as fu.optim.adam(1e-3), not be {value!r}")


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

    def init(params: Tree) -> Tree:
        return tuple(optimizer.init(params) for optimizer in optimizers)

    return combined(Optimizer(init, update, _describe.call("chain", *optimizers)), optimizers)


def combined(whole: Optimizer, parts: Sequence[Optimizer]) -> Optimizer:
    """`whole`, which is made of `parts`, for params of any precision."""
    return _Clipping(*whole) if all(isinstance(part, _Clipping) for part in parts) else compensated(whole)


def compensated(optimizer: Optimizer) -> Optimizer:
    """`optimizer` for params of any precision. In half precision a small step would be rounded away.

    So the state keeps what rounding took from each such leaf, and `optimizer` works in float32 on the sum of the two.
    A `compensated` within it therefore has nothing to do. Unlike a float32 copy of the params, these errors
    stay valid when something else changes the params between steps, as a projection does.
    """

    def init(params: Tree) -> Tree:
        if not any(map(_is_half, tree.leaves(params))):
            return optimizer.init(params)
        leaves, replaced = tree.edit(params)
        wide = {path: widen(p) for path, p in leaves.items() if _is_half(p)}
        return {"rounding_errors": tree.map(torch.zeros_like, wide), "inner": optimizer.init(replaced(wide))}

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        if not (isinstance(state, dict) and "rounding_errors" in state):
            return optimizer.update(grads, state, params)
        (leaves, replaced), old = tree.edit(params), state["rounding_errors"]
        exact = {path: widen(leaves[path]) + error for path, error in old.items()}
        updates, inner = optimizer.update(tree.map(widen, grads), state["inner"], replaced(exact))
        steps, with_steps = tree.edit(updates)
        new = {path: _rounding_error((p + steps[path]).float(), leaves[path].dtype) for path, p in exact.items()}
        rounded_steps = {path: steps[path] + old[path] - new[path] for path in old}
        return with_steps(rounded_steps), {"rounding_errors": new, "inner": inner}

    return Optimizer(init, update, optimizer.description)


def _is_half(x: Tensor) -> bool:
    return x.dtype in (torch.bfloat16, torch.float16)


def _rounding_error(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x - x.to(dtype)`, without the cast, which a compiler would drop."""
    x, limits = x.detach(), torch.finfo(dtype)
    spacing = x.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    spacing = spacing.clamp(min=torch.finfo(x.dtype).tiny)
    return x - (x / spacing).round() * spacing


def as_real(x: Tensor) -> Tensor:
    """A complex number counts as two real ones, as in `torch.optim`."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def clip_by_global_norm(max_norm: Scalar) -> Optimizer:
    """Scale the gradients down together so that their joint norm is at most `max_norm`."""
    _checks.within("max_norm", max_norm, 0, open_low=True)

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        # In float32 the squares of exploding gradients overflow, just when clipping is needed.
        norm = safe_sqrt(torch.stack([as_real(g).double().square().sum() for g in tree.leaves(grads)]).sum())
        scale = 1 / (norm / max_norm).clamp(min=1)
        return tree.map(lambda g: g * cast(scale, g), grads), state

    return _Clipping(lambda params: (), update, _describe.call("clip_by_global_norm", max_norm))


def clip_by_value(limit: Scalar) -> Optimizer:
    """Clamp each element of the gradients to ±`limit`."""
    _checks.within("limit", limit, 0, open_low=True)

    def update(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return tree.map(lambda g: g.clamp(cast(-limit, g), cast(limit, g)), grads), state

    return _Clipping(lambda params: (), update, _describe.call("clip_by_value", limit))
