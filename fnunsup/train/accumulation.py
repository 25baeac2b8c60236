"""Gradient accumulation: the gradient of a large batch in the memory of a small one."""

import functools
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _describe, _operators, random, tree
from fnunsup._numerics import row_slices, running_sum, widen
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, Loss, mean_gradient
from fnunsup.train.protocol import per_row
from fnunsup.tree import Tree


def accumulated(microbatch_size: int, gradient: Gradient = mean_gradient) -> Gradient:
    """A `gradient=` for `descend` that takes a batch in parts, and holds the activations of only one at a time.

    The parts' gradients are weighted by their rows, so a loss that treats each row alone gets the gradient of the
    whole batch. One that couples rows, as negatives and batch norm do, sees only the rows of a part.
    Each part has its own key, and starts from the buffers that the part before it left.

    Args:
        microbatch_size: The rows in a part. The last part may have fewer.
        gradient: The gradient of each part. `per_example.clipped` adds its noise once, to the sum.

    >>> def loss(w, key, x):
    ...     return w * x, {}
    >>> accumulated(2)(loss, torch.ones(()), random.key(0), torch.tensor([1.0, 2.0, 6.0]))[0]
    tensor(3.)
    """
    size = _checks.count("microbatch_size", microbatch_size)
    if not callable(gradient):
        raise TypeError(f"`gradient` must be a function like fu.mean_gradient, not {gradient!r}")
    of_part, add_noise = getattr(gradient, "noise_apart", (gradient, None))

    def accumulate(loss: Loss, params: Tree, key: Key, batch: Tree) -> tuple[Tree, tuple[Any, ...]]:
        if (rows := tree.rows(batch)) <= size:
            return gradient(loss, params, key, batch)
        parts = row_slices(rows, size)
        total, losses, infos, new = None, [], [], list[Tree]()
        for part, own_key in zip(parts, random.split(key, len(parts)), strict=True):
            own = tree.take(batch, part)
            if total is not None and not _checks.readable():
                own, own_key = _after(total, own, own_key)
            share = tree.rows(own) / rows
            grads, (own_losses, info, *new) = of_part(_resumed(loss, params, *new), params, own_key, own)
            grads = tree.map(lambda g, share=share: share * widen(g), grads)
            total = grads if total is None else tree.map(torch.add, total, grads)
            del grads  # or they would stay in memory through the next part
            losses.append(own_losses if own_losses.ndim else own_losses.expand(tree.rows(own)))
            infos.append(per_row(info, tree.rows(own)))
        total = add_noise(total, key, rows) if add_noise else total
        info = tree.map(lambda *values: torch.cat(values), *infos)
        return tree.map(lambda g, p: g.to(p.dtype), total, params), (torch.cat(losses), info, *new)

    inner = [] if gradient is mean_gradient else [gradient]
    accumulate.description = _describe.call("accumulated", size, *inner)  # type: ignore[attr-defined]
    return accumulate


def _after(total: Tree, batch: Tree, key: Key) -> tuple[Tree, Key]:
    """The same batch and key, once `total` is known. A compiler would otherwise work on all parts at once."""
    zero = running_sum(map(_operators.zero_after, tree.leaves(total)))
    return tree.take(batch, torch.arange(tree.rows(batch), device=zero.device) + zero), key + zero


def _resumed(loss: Loss, params: Tree, new: Tree = ()) -> Loss:
    """`loss`, from the untrained leaves that its last call gave back as `new`."""
    given = tree.paths(params)
    state = {path: x for path, x in tree.paths(new).items() if path not in given or "buffers" in path.split("/")}
    if not state:
        return loss

    @functools.wraps(loss)
    def resumed(params: Tree, key: Key, batch: Tree) -> tuple[Tensor, ...]:
        # `descend` passes only the trained leaves, by path, and its loss takes any others beside them.
        return loss(tree.replace(params, state) if state.keys() <= given.keys() else params | state, key, batch)

    return resumed
