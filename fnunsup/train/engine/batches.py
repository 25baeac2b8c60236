"""The order of minibatches, as a function of key and step alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import vmap

from fnunsup import random, tree
from fnunsup.random import Key
from fnunsup.train.backends.recording import LARGEST_KEPT
from fnunsup.tree import Tree

LONGEST_BLOCK = 1000  # steps
BLOCK_SECONDS = 1.0
HELD_BYTES = 64 << 20  # of a stream or a data set
_INDICES, _CUDA_INDICES = 1 << 19, 1 << 23  # of batch rows, worked out at once
_PIECES = 4  # of that size in a block of steps
_ROUNDS = 4
_ODD = 0x2545F4914F6CDD1D  # the multiplier of Vigna's xorshift64*


class Batches(NamedTuple):
    """Those of a block of steps. Each has `size` rows, of which this rank may take only a part."""

    indices: Tensor  # [steps, runs, rows]
    data: Tree
    size: int


def steps_that_fit(like: Tree, rows: int) -> int:
    """For how many steps to hold data that is read as it is needed, if each takes `rows` rows."""
    return max(1, min(LONGEST_BLOCK, HELD_BYTES // 4 // (rows * sum(x[0].nbytes for x in tree.leaves(like)))))


def buffer_like(like: Tree, rows: int) -> Tree:
    """Room for rows that change between steps. It is large enough for a replay to read it afresh."""
    return tree.map(lambda x: x.new_empty(max(rows, LARGEST_KEPT // x[0].nbytes + 1), *x.shape[1:])[:rows], like)


class Lookahead:
    """The batches of several runs, worked out many steps ahead. Each run has a key and a number of `rows`.

    A batch has `size` rows, of which this rank takes a `part`. No step from `last` on will be asked for.
    """

    def __init__(self, keys: Key, rows: Tensor, size: int, part: range, last: int) -> None:
        self._keys, self._rows, self._size, self._part, self._last = keys, rows, size, part, last
        self._first, self._known = 0, rows.new_empty(0, len(rows), len(part))

    def take(self, first: int, steps: int) -> Tensor:
        """The indices of the batches from step `first` on, as [steps, runs, rows]. It may give fewer steps."""
        # Piece by piece, since working them out takes ten times their room.
        most = max(1, (_CUDA_INDICES if self._rows.is_cuda else _INDICES) // (len(self._rows) * len(self._part)))
        steps = min(steps, _PIECES * most)
        pieces = [self._known[first - self._first :]]
        while (known := first + sum(map(len, pieces))) < first + steps:
            upcoming = range(known, min(known + most, known + LONGEST_BLOCK, self._last))
            pieces.append(batches_ahead(self._keys, self._rows, upcoming, self._size, self._part))
        self._first, self._known = first, torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return self._known[:steps]


def batch_indices(key: Key, step: Tensor, rows: Tensor, batch_size: int, part: range | None = None) -> Tensor:
    """The rows of one batch, or of a `part` of it: a slice of a keyed permutation that is new each epoch.

    An epoch has `rows // batch_size` steps, and the rows left over differ from one epoch to the next.
    A batch of all the rows keeps their order, on which params for each row depend.
    """
    per_epoch, part = rows // batch_size, part or range(batch_size)
    positions = step % per_epoch * batch_size + torch.arange(part.start, part.stop, device=key.device)
    return torch.where(rows == batch_size, positions, shuffled(random.fold_in(key, step // per_epoch), positions, rows))


def batches_ahead(keys: Key, rows: Tensor, steps: range, batch_size: int, part: range) -> Tensor:
    """`batch_indices` of stacked runs for `steps`, or for the first of them, as [steps, runs, rows of the part].

    They take a hundred small operations, which would cost an eager step as much as a small model does, and
    the compiler more than the rest of the step.
    """
    n = int(rows[0])
    per_epoch = n // batch_size
    if len(part) == batch_size < n and per_epoch <= len(steps) and (rows == n).all():
        epochs = torch.arange(steps.start // per_epoch, steps.stop // per_epoch, device=keys.device)
        orders = vmap(lambda epoch: vmap(lambda key: _all_shuffled(random.fold_in(key, epoch), n))(keys))(epochs)
        batches = orders[..., : per_epoch * batch_size].unflatten(2, (per_epoch, batch_size)).transpose(1, 2)
        return batches.flatten(0, 1)[steps.start % per_epoch :].contiguous()

    def of_step(step: Tensor) -> Tensor:
        return vmap(lambda key, own: batch_indices(key, step, own, batch_size, part))(keys, rows)

    return vmap(of_step)(torch.arange(steps.start, steps.stop, device=keys.device)).contiguous()


def shuffled(key: Key, positions: Tensor, n: Tensor) -> Tensor:
    """Where a keyed permutation of range(n) sends `positions`, in time and memory that do not depend on n.

    This is a Feistel network on a nearly square grid of n cells, whose last line may be short. Each
    round turns every column, then every line, by an amount hashed from its index.
    """
    last_key, *keys = random.split(key, 2 * _ROUNDS + 1)
    width = n.double().sqrt().ceil().long()
    full_lines, last_width = n // width, n % width
    line, column = positions // width, positions % width
    for line_key, column_key in zip(keys[::2], keys[1::2], strict=True):
        line = (line + _hashed(line_key, column)) % (full_lines + (column < last_width))
        column = (column + _hashed(column_key, line)) % torch.where(line < full_lines, width, last_width)
    # The short line mixes less than the others; one turn of the whole makes every row equally likely.
    return (line * width + column + (last_key >> 2)) % n


def _all_shuffled(key: Key, n: int) -> Tensor:
    """`shuffled` for all of range(n). Turning the grid itself, last round first, takes one hash for a whole line."""
    last_key, *keys = random.split(key, 2 * _ROUNDS + 1)
    width = math.isqrt(n - 1) + 1
    full_lines, last_width = divmod(n, width)
    line, column = torch.arange(-(-n // width), device=key.device)[:, None], torch.arange(width, device=key.device)
    heights, widths = full_lines + (column < last_width), torch.where(line < full_lines, width, last_width)

    def turned(places: Tensor, by: Tensor, size: Tensor) -> Tensor:
        places = places % size + (by % size - size)
        return places.add_(places.clamp(-1, 0).bitwise_and_(size))  # a remainder, with no division for each cell

    grid = turned(line * width + column, last_key >> 2, column.new_full((), n))
    for line_key, column_key in zip(keys[-2::-2], keys[::-2], strict=True):
        grid = grid.gather(1, turned(column, _hashed(column_key, line), widths))
        grid = grid.gather(0, turned(line, _hashed(line_key, column), heights))
    return grid.flatten()[:n]


def _hashed(key: Key, index: Tensor) -> Tensor:
    """Half the operations of `fold_in`, which counts in eager steps. The rounds make up for it."""
    word = (key ^ index) * _ODD
    return ((word ^ (word >> 32)) * _ODD) >> 24
