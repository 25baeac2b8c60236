"""Features of many rows, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from fnunsup import _checks, _columns, tree
from fnunsup._sizes import check_room
from fnunsup.data import as_tensors
from fnunsup.data.arrays import with_columns
from fnunsup.tree import Tree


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
    for start in range(0, rows, batch_size):
        leaves, rebuild = tree.flatten(tree.take(x, slice(start, start + batch_size)))
        part, size = fn(rebuild(list(map(with_columns, leaves, columns)))), min(batch_size, rows - start)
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
            whole[start : start + size] = leaf
    return result
