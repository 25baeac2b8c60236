"""Metrics on all of the held-out data, in bounded memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from fnunsup import random, tree
from fnunsup.random import Key
from fnunsup.train.engine.batches import shuffled
from fnunsup.train.protocol import Evaluate, Info, as_info, averaged, per_row
from fnunsup.tree import Tree

_ROWS_AT_ONCE = 1 << 13  # over all runs; it changes speed and memory, never a figure


def evaluate(measure: Evaluate, params: Tree, key: Key, data: Tree, *, size: int, runs: int) -> Info:
    """The mean of each metric over every row, in float64.

    `measure` sees `size` shuffled rows at a time, as in a training batch, so a loss that couples rows
    means what it did in training. If it gives something other than a value per row, such as a scalar,
    that is a measure of the whole set and is taken on all rows at once.
    """
    rows = tree.rows(data)

    def measured(key: Key, data: Tree) -> Info:
        return {name: x.to(key.device) for name, x in as_info(measure(params, key, data)).items()}

    if rows <= size:
        return averaged(tree.map(Tensor.double, measured(key, data)))
    # Two row counts tell a value per row from one that merely has the length of a batch.
    larger = measured(key, tree.take(data, slice(size + 1)))
    whole_set = {name for name, value in larger.items() if value.shape[:1] != (size + 1,)}
    order_key, count = random.key(0, device=key.device), torch.full((), rows, device=key.device)

    def total(start: Tensor) -> Info:
        # The last batch reaches back to be full, and the rows that it repeats are not counted again.
        places = start.clamp(max=rows - size) + torch.arange(size, device=key.device)
        info = measured(random.fold_in(key, start), tree.take(data, shuffled(order_key, places, count)))
        whole_set.update(name for name, value in info.items() if value.shape[:1] != (size,))
        return {name: torch.where(places >= start, x.double(), 0).sum() for name, x in per_row(info, size).items()}

    starts, together = torch.arange(0, rows, size, device=key.device), _ROWS_AT_ONCE // (size * runs)
    if together > 1 and runs > 1:
        totals = torch.func.vmap(total, chunk_size=together)(starts)
    else:
        totals = tree.stack([total(start) for start in starts])
    means = {name: value.sum() / rows for name, value in totals.items()}
    if whole_set:
        info = averaged(measured(key, data))
        means.update({name: info[name].double() for name in whole_set})
    return means


def in_parts(measure: Evaluate, slices: Callable[[int], list[slice]]) -> Evaluate:
    """`measure` on each of `slices(rows)` in turn. A measure of the whole set still gets the whole."""

    def joined(params: Tree, key: Key, data: Tree) -> Info:
        parts = [tree.take(data, rows) for rows in slices(tree.rows(data)) if rows.start < rows.stop]
        if len(parts) == 1:
            return measure(params, key, data)
        infos = [as_info(measure(params, random.fold_in(key, i), part)) for i, part in enumerate(parts)]
        by_row = {
            name: torch.cat([info[name] for info in infos])
            for name in infos[0]
            if all(info[name].shape[:1] == (tree.rows(part),) for info, part in zip(infos, parts, strict=True))
        }
        return by_row if len(by_row) == len(infos[0]) else measure(params, key, data) | by_row

    return joined
