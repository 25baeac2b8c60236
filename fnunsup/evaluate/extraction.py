"""Features of many rows in bounded memory, and of several sets of rows under one feature function."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _columns, tree
from fnunsup._numerics import row_slices
from fnunsup._sizes import check_room
from fnunsup.data import as_tensors
from fnunsup.data.arrays import as_array, with_columns
from fnunsup.tree import Tree

Features: TypeAlias = Callable[[Tensor], Tensor] | None


@torch.no_grad()
def features(fn: Callable[[Tree], Tree], x: Tree, *, batch_size: int = 256) -> Tree:
    """`fn(x)`, computed for `batch_size` rows at a time and without gradients.

    `fn` must treat each row alone: call a net without a key, and put a module in `eval()` mode.

    >>> features(lambda rows: rows.sum(1), torch.ones(3, 2), batch_size=2)
    tensor([2., 2., 2.])
    """
    if isinstance(fn, torch.nn.Module) and any(part.training for part in fn.modules()):
        raise ValueError("`fn` is a module in training mode, where dropout and BatchNorm act; pass fn.eval()")
    columns = [_columns.names_of(leaf) for leaf in tree.leaves(x)]
    x, batch_size = as_tensors(x, "x"), _checks.count("batch_size", batch_size)
    rows, result = tree.rows(x), None
    for block in row_slices(rows, batch_size):
        leaves, rebuild = tree.flatten(tree.take(x, block))
        part, size = fn(rebuild(list(map(with_columns, leaves, columns)))), len(leaves[0])
        for leaf in tree.leaves(part):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (size,):
                got = f"shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
                raise ValueError(f"`fn` must give a tensor with a row for each of its {size} rows, not {got}")
        if result is None:
            for leaf in tree.leaves(part):
                what, remedy = f"the result of `fn` for {rows:,} rows", "pool its features, or pass fewer rows"
                check_room(rows * leaf[0].nbytes / 8, leaf.device, what, remedy)
            result = tree.map(lambda leaf: leaf.new_empty(rows, *leaf.shape[1:]), part)
        for whole, leaf in zip(tree.leaves(result), tree.leaves(part), strict=True):
            if whole.shape[1:] != leaf.shape[1:]:
                raise ValueError("`fn` gave rows whose shape depends on the batch; it must treat each row alone")
            whole[block] = leaf
    return result


def described(features: Features, name: str | None) -> str:
    """What to record as the features. A figure means nothing without it, so an unnamed function is refused."""
    if features is None:
        return name or "raw values"
    if not callable(features):
        raise TypeError(f"`features` must be a function of a batch of rows, not {type(features).__name__}")
    name = name or getattr(features, "__name__", "<unnamed>")
    if name.startswith("<"):
        raise ValueError("say which `features` these are, as in name='last hidden layer of my CNN'")
    return name


def matrices(fn: Features, **sets: Any) -> list[Tensor]:
    """Each set as [rows, features], once it is clear that they hold the same kind of row."""
    source = next((name for name, x in sets.items() if _columns.names_of(x)), "")
    columns = _columns.names_of(sets.get(source))
    tensors = {name: as_array(_columns.aligned(x, columns, name, source), name).detach() for name, x in sets.items()}
    if len({x.shape[1:] for x in tensors.values()}) > 1:
        shapes = ", ".join(f"`{name}` is {tuple(x.shape)}" for name, x in tensors.items())
        raise ValueError(f"the sets must have rows of one shape, but {shapes}; reshape them")
    pixels = [name for name, x in tensors.items() if x.dtype == torch.uint8 and x.max() > 127]
    shares = [name for name, x in tensors.items() if x.is_floating_point() and x.max() <= 2]
    if pixels and shares:
        raise ValueError(f"`{pixels[0]}` is uint8, but `{shares[0]}` is on a scale of 1; divide the first by 255")
    if fn is not None:
        tensors = {name: features(fn, with_columns(x, columns)) for name, x in tensors.items()}
    return [as_array(x.reshape(len(x), -1), f"features({name})") for name, x in tensors.items()]
