"""Gradient descent on any loss."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _collectives, _describe, _dropped, tree
from fnunsup.optim import Optimizer, apply_updates
from fnunsup.optim.optimizer import check_optimizer, compensated
from fnunsup.random import Key
from fnunsup.train.engine import failures
from fnunsup.train.protocol import Algorithm, Evaluate, Info, Init, State, as_info, averaged, per_row, starting_params
from fnunsup.tree import Tree

Loss: TypeAlias = Callable[..., tuple[Any, ...]]
Gradient: TypeAlias = Callable[[Loss, Tree, Key, Tree], tuple[Tree, tuple[Any, ...]]]


def mean_gradient(loss: Loss, params: Tree, key: Key, batch: Tree) -> tuple[Tree, tuple[Any, ...]]:
    """The gradient of the mean of the losses, and all that `loss(params, key, batch)` returned."""

    def mean_loss(params: Tree) -> tuple[Tensor, tuple[Any, ...]]:
        result = loss(params, key, batch)
        return _collectives.weighted(result[0].mean()), result

    grads, result = torch.func.grad(mean_loss, has_aux=True)(params)
    return _collectives.psum(grads), result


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

    Integer leaves, leaves under a "buffers" key and leaves outside `wrt` are not trained. They take their new
    values from an optional third result of the loss, which may be a partial tree.

    Args:
        loss: It gives a loss for each row, and a dict of other metrics.
        init: It gives the starting params. It may be None in a part of `alternate`.
        optimizer: One from `fu.optim`.
        wrt: One or more path prefixes to train, such as "critic". By default all leaves are trained.
        gradient: A function like `mean_gradient`, such as `accumulated` or `per_example.clipped`.
        schedules: Functions of the number of steps that this algorithm has taken. The loss gets each one's value
            under its name.
        evaluate: `evaluate(params, key, data) -> info` gives the held-out metrics, by default the loss and its info.
            A loss with schedules has no fixed meaning, so it has no such default.

    >>> import fnunsup as fu
    >>> def loss(params, key, batch):
    ...     return (batch - params["mean"]).square(), {}
    >>> algorithm = fu.descend(loss, lambda key, data: {"mean": torch.zeros(())}, fu.optim.sgd(0.25))
    >>> fu.fit(fu.random.key(0), algorithm, torch.tensor([1.0, 3.0]), steps=30, progress=False).params
    {'mean': tensor(2.)}
    """
    check_optimizer("optimizer", optimizer)
    optimizer = compensated(optimizer)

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

        if watch := _dropped.current():
            watch.note_params(leaves, trained)

        def trained_loss(leaves: Tree, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
            with _collectives.drawing_by_row():
                losses, info, new = _whole_result(lambda p: loss(p, key, batch, **scheduled), replaced(leaves), trained)
            if losses.ndim == 0 or gradient is not mean_gradient:
                _collectives.refuse("a loss of the whole batch, or a `gradient` other than the mean,")
            return losses, info, {path: x for path, x in tree.paths(new).items() if path not in trained}

        trained_loss.count = carry["count"]  # type: ignore[attr-defined]  # so that a `gradient` can check a loss once
        grads, (losses, info, untrained) = gradient(trained_loss, trained, key, batch)
        updates, moments = optimizer.update(grads, carry["optimizer"], trained)
        new = {**untrained, **apply_updates(trained, updates)}
        if watch:
            watch.note_stored(leaves, untrained)
        failures.note("the loss", losses)
        failures.note("the gradient of {}", grads)
        failures.note("the new value of {}", new)
        params = replaced(new)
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
    inexact = {path: x for path, x in leaves.items() if x.is_floating_point() or x.is_complex()}
    leaves = {path: x for path, x in inexact.items() if "buffers" not in path.split("/")}
    if not leaves:
        raise ValueError("params have nothing to train: no floating-point leaf outside 'buffers'")
    if wrt is not None:
        prefixes = tuple(f"{prefix.strip('/')}/" for prefix in ([wrt] if isinstance(wrt, str) else wrt))
        if not prefixes or not all(any(f"{path}/".startswith(prefix) for path in leaves) for prefix in prefixes):
            raise ValueError(f"each of `wrt`={wrt!r} must be the start of a path in params; they are {list(leaves)}")
        leaves = {path: x for path, x in leaves.items() if f"{path}/".startswith(prefixes)}
    if wrong := [path for path, x in leaves.items() if x.is_complex()]:
        raise TypeError(
            f"the params at {wrong} are complex, and only real ones can be trained; hold each as "
            "torch.view_as_real(weight), and take torch.view_as_complex of it in the loss"
        )
    return leaves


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


def _whole_result(loss: Callable[[Tree], Any], params: Tree, trained: Collection[str]) -> tuple[Tensor, Info, Tree]:
    """`checked_result` of `loss(params)`. The trial step refuses a new value that `descend` would not store."""
    if not (watch := _dropped.current()):
        return checked_result(loss(params))
    given, replaced = tree.edit(params)
    result = checked_result(loss(params))
    new, assigned = tree.paths(result[2]), tree.paths(params)
    untrained = [path for path in given if path not in trained and path not in new]
    if wrong := [path for path in untrained if assigned.get(path, given[path]) is not given[path]]:
        raise ValueError(f"`loss` assigns to {wrong} in its params, which has no effect; return (losses, info, params)")
    remade = [path for path in trained if path in new and not _dropped.same_tensor(given[path], new[path])]
    remade = [path for path in remade if not watch.handed_through(new[path])]
    wrong = [path for path in remade if not _is_copy(given[path], new[path])]
    if remade and not wrong:
        # An average that starts at its target has not moved yet. On other params it differs from a mere copy.
        shifted = {path: given[path] + (i + 1) / 16 for i, path in enumerate(trained)}
        with contextlib.suppress(*failures.ERRORS):
            new = tree.paths(checked_result(loss(replaced(shifted)))[2])
            wrong = [path for path in remade if not _is_copy(shifted[path], new[path])]
    if wrong:
        raise ValueError(
            f"`loss` returns new values for {wrong[:4]}, but the optimizer trains those leaves, so the values would be "
            "dropped; put them under a 'buffers' key or leave them out of `wrt`, or change them with fu.map_params"
        )
    return result


def _is_copy(old: Tensor, new: Tensor) -> bool:
    """Also by way of half precision."""
    return not all(_dropped.differs(old.to(dtype), new) for dtype in (old.dtype, torch.bfloat16, torch.float16))


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    """Under vmap a float64 scalar would promote what it meets, which it does not in `fit`."""
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def _with_loss(losses: Tensor, info: Info, reduce: Callable[[Info], Info]) -> Info:
    if "loss" in info:
        raise ValueError("the info of `loss` has an entry 'loss', which `descend` adds itself; rename or drop it")
    return reduce({"loss": losses, **info})
