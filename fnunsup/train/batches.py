"""The order of minibatches, as a function of key and step alone."""

import torch
from torch import Tensor

from fnunsup import random
from fnunsup.random import Key

_ROUNDS = 3


def batch_indices(key: Key, step: Tensor, rows: Tensor, batch_size: int) -> Tensor:
    """The rows of one batch: a stretch of a keyed permutation that is new each epoch.

    An epoch has `rows // batch_size` steps, and the rows left over differ from one epoch to the next.
    """
    per_epoch = rows // batch_size
    positions = step % per_epoch * batch_size + torch.arange(batch_size, device=key.device)
    return shuffled(random.fold_in(key, step // per_epoch), positions, rows)


def shuffled(key: Key, positions: Tensor, n: Tensor) -> Tensor:
    """Where a keyed permutation of range(n) sends `positions`, in time and memory that do not depend on n.

    This is a Feistel network on a nearly square grid of n cells, whose last line may be short. Each
    round turns every column, then every line, by an amount hashed from its index.
    """
    keys = random.split(key, 2 * _ROUNDS + 1)
    width = n.double().sqrt().ceil().long()
    full_lines, last_width = n // width, n % width
    line, column = positions // width, positions % width
    for i in range(_ROUNDS):
        line = _turned(line, random.fold_in(keys[2 * i], column), full_lines + (column < last_width))
        column = _turned(
            column, random.fold_in(keys[2 * i + 1], line), torch.where(line < full_lines, width, last_width)
        )
    # The short line mixes less than the others; one turn of the whole makes every row equally likely.
    return (line * width + column + (keys[-1] & (2**62 - 1))) % n


def _turned(index: Tensor, word: Tensor, length: Tensor) -> Tensor:
    """(index + a random amount) mod length, without a division."""
    moved = index + (((word & (2**31 - 1)) * length) >> 31)
    return torch.where(moved < length, moved, moved - length)
