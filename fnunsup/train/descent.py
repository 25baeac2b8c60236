"""Gradient descent on any loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _describe, _shards, tree
from fnunsup.optim import Optimizer, apply_updates
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Evaluate, Info, Init, State, as_info, averaged, per_row, starting_params
from fnunsup.tree import Tree

Loss: TypeAlias = Callable[..., tuple[Any, ...]]
Gradient: TypeAlias = Callable[[Loss, Tree, Key, Tree], tuple[Tree, tuple[Any, ...]]]


def mean_gradient(loss: Loss, params: Tree, key: Key, batch: Tree) -> tuple[Tree, tuple[Any, ...]]:
    """The gradient of the mean of the losses, and all that `loss(params, key, batch)` returned."""

    def mean_loss(params: Tree) -> tuple[Tensor, tuple[Any, ...]]:
        result = loss(params, key, batch)
        return _shards.weighted(result[0].mean()), result

    grads, result = torch.func.grad(mean_loss, has_aux=True)(params)
    return _shards.summed(grads), result


def descend(
    loss: Loss,
    init: Init | None,
    optimizer: Optimizer,
    *,
    wrt: str | Sequence[str] | None = None,
    gradient: Gradient = mean_gradient,
    schedules: Mapping[str, Callable[[Tensor], Any]] | None = None,
    evaluate: Evaluate | None = None,
) -> Algorithm:
    """Minimise `loss(params, key, batch, **scheduled) -> (losses, info)` from `init(key, data)`.

    Integer leaves, leaves under a "buffers" key and leaves outside the path prefixes `wrt` are not
    trained. They take their new values from an optional third result of the loss, which may be a
    partial tree. Each of `schedules` gets the number of steps that this algorithm has taken.

    Unless `evaluate` is given, held-out data gets the loss and its info. A loss with schedules has no
    fixed meaning, so it has no such default.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`optimizer` must come from fu.optim, such as fu.optim.adam(1e-3), not be {optimizer!r}")

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        params = starting_params(init, key, data, params)
        count = torch.zeros((), dtype=torch.int64, device=key.device)
        return State(params, {"count": count, "optimizer": optimizer.init(trained_leaves(tree.paths(params), wrt))})

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params, carry = state
        leaves, replaced = tree.edit(params)
        trained = trained_leaves(leaves, wrt)
        dtype = torch.promote_types(next(iter(trained.values())).dtype, torch.float32)
        scheduled = {name: _rounded(schedule(carry["count"]), dtype) for name, schedule in (schedules or {}).items()}

        def trained_loss(leaves: Tree, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
            with _shards.in_loss():
                losses, info, new = checked_result(loss(replaced(leaves), key, batch, **scheduled))
            if losses.ndim == 0 or gradient is not mean_gradient:
                _shards.refuse("a loss of the whole batch, or a `gradient` other than the mean,")
            return losses, info, {path: x for path, x in tree.paths(new).items() if path not in trained}

        grads, (losses, info, untrained) = gradient(trained_loss, trained, key, batch)
        updates, moments = optimizer.update(grads, carry["optimizer"], trained)
        params = replaced({**untrained, **apply_updates(trained, updates)})
        return State(params, {"count": carry["count"] + 1, "optimizer": moments}), _with_loss(losses, info, averaged)

    def evaluate_loss(params: Tree, key: Key, data: Tree) -> Info:
        losses, info, _ = checked_result(loss(params, key, data))
        return _with_loss(losses, info, lambda info: per_row(info, tree.rows(data)))

    description = _describe.call("descend", loss, optimizer, wrt=wrt, gradient=gradient, schedules=schedules)
    return Algorithm(start, step, evaluate or (None if schedules else evaluate_loss), description)


def trained_leaves(leaves: dict[str, Tensor], wrt: str | Sequence[str] | None = None) -> dict[str, Tensor]:
    """Of the leaves of params by path, those that take gradients."""
    if wrong := [path for path, x in leaves.items() if not isinstance(x, Tensor)]:
        raise TypeError(f"params must hold only tensors, but those at {wrong} are not; close over other values")
    leaves = {path: x for path, x in leaves.items() if x.is_floating_point() and "buffers" not in path.split("/")}
    if not leaves:
        raise ValueError("params have nothing to train: no floating-point leaf outside 'buffers'")
    if wrt is None:
        return leaves
    prefixes = tuple(f"{prefix.strip('/')}/" for prefix in ([wrt] if isinstance(wrt, str) else wrt))
    if not prefixes or not all(any(f"{path}/".startswith(prefix) for path in leaves) for prefix in prefixes):
        raise ValueError(f"each of `wrt`={wrt!r} must be the start of a path in params; they are {list(leaves)}")
    return {path: x for path, x in leaves.items() if f"{path}/".startswith(prefixes)}


def checked_result(result: Any) -> tuple[Tensor, Info, Tree]:
    """What a loss returned, as `(losses, info, new_params)`."""
    if not isinstance(result, tuple) or len(result) not in (2, 3) or not isinstance(result[0], Tensor):
        raise TypeError("`loss` must return (losses, info) or (losses, info, new_params); info may be {}")
    if result[0].ndim > 1:
        raise ValueError(
            f"`loss` must give one value per row, not shape {tuple(result[0].shape)}; "
            "sum over the features, and look for accidental broadcasting"
        )
    return result[0], as_info(result[1]), result[2] if len(result) == 3 else {}


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    """Under vmap a float64 scalar would promote what it meets, which it does not in `fit`."""
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _with_loss(losses: Tensor, info: Info, reduce: Callable[[Info], Info]) -> Info:
    if "loss" in info:
        raise ValueError("the info of `loss` has an entry 'loss', which `descend` adds itself; rename or drop it")
    return reduce({"loss": losses, **info})
