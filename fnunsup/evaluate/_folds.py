"""The training rows on which a probe chooses its settings, kept apart from the rows next to them.

Consecutive rows may be related, as overlapping windows are, and one that is trained on gives its neighbour away.
A fold then holds runs of consecutive rows of each class, and the related rows on either side of them are left out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import centered_blocks, concatenated
from fnunsup.data.rows import column_means
from fnunsup.evaluate._dependence import reach, residuals
from fnunsup.random import Key

FOLDS = 5
VALIDATION_ROWS = 2000  # enough to choose one setting
_RUN = 4  # the least length of a held run, in reaches, where a class has several
_PAIRS = 500  # of consecutive rows, which show whether a column is sorted
_DIRECTIONS = 32  # random ones, along which rows are compared


class Order(NamedTuple):
    codes: Tensor
    places: Tensor  # of each row within its class
    sizes: Tensor  # of each row's class
    reach: int  # how many places on each side of a row are related to it


class Fold(NamedTuple):
    """Masks of the rows to fit and of those to score. The rows between them are in neither."""

    kept: Tensor
    held: Tensor


def by_class(key: Key, codes: Tensor) -> Tensor:
    """The rows sorted by class, in random order within each."""
    order = random.permutation(key, len(codes)).to(codes.device)
    return order[codes[order].argsort(stable=True)]


def order_of(x: Tensor, codes: Tensor) -> Order:
    counts, rows = codes.bincount(), codes.argsort(stable=True)
    places = rows.argsort() - (counts.cumsum(0) - counts)[codes]
    sketches = _sketches(x, ~_sorted_columns(x, codes, rows))
    return Order(codes, places, counts[codes], max(reach(residuals(z, codes)[rows]) for z in sketches))


def folds(key: Key, order: Order) -> list[Fold]:
    """Disjoint fifths of every class, random unless rows are related: as many as it takes to hold `VALIDATION_ROWS`.

    The only row of a class is held by none, so every fold keeps every class.
    """
    if order.reach:
        every = [_runs(order, i) for i in random.permutation(key, FOLDS).tolist()]
    else:
        dealt = torch.where(order.sizes > 1, by_class(key, order.codes).argsort() % FOLDS, -1)
        every = [Fold(dealt != i, dealt == i) for i in range(FOLDS)]
    return [fold for fold in every if fold.held.any()][: math.ceil(FOLDS * VALIDATION_ROWS / len(order.places))]


def fifth(key: Key, order: Order) -> Fold:
    """A fifth of each class, in runs that include its last rows if rows are related, and otherwise random.

    It holds a row of each class that has one to spare, or it would favour a classifier that never predicts it.
    """
    if order.reach:
        return _runs(order, FOLDS - 1)
    ranks = by_class(key, order.codes).argsort()
    firsts = order.codes.bincount().cumsum(0)[order.codes] - order.sizes
    lacking = -firsts % FOLDS >= order.sizes
    held = (order.sizes > 1) & torch.where(lacking, ranks == firsts, ranks % FOLDS == 0)
    return Fold(~held, held)


def around(order: Order, rows: Tensor) -> Tensor:
    """For each of `rows`, the mask of itself and its related rows, up to a third of its class on each side.

    It covers the same share of every class, so that the rows which are left keep the classes in proportion.
    """
    rows, numbers = rows[:, None], torch.arange(len(order.places), device=rows.device)
    shares, gaps = (order.places.double() + 0.5) / order.sizes, (order.sizes[rows] // 3).clamp(max=order.reach)
    widths = gaps.double() / order.sizes[rows]
    beside = (numbers >= rows - gaps // 2) & (numbers <= rows + gaps // 2)
    return beside | ((shares > shares[rows] - widths) & (shares < shares[rows] + widths))


def _runs(order: Order, i: int) -> Fold:
    """Fifth `i` of each stretch of a class. Many stretches put every part of a long class in every fold."""
    stretches = (order.sizes // (FOLDS * _RUN * order.reach)).clamp(min=1)
    places, sizes = order.places * stretches, order.sizes  # scaled so that a stretch is `sizes` long
    start, end = sizes * i // FOLDS, sizes * (i + 1) // FOLDS
    gaps = (sizes // FOLDS).minimum(order.reach * stretches)  # two fifths are always left to fit
    past = (places - start + gaps) % sizes  # the start of the last gap
    in_class = (places - past + gaps >= 0) & (places - past + gaps < sizes * stretches)  # is the run after that gap
    near, held = in_class & (past < end - start + 2 * gaps), (past >= gaps) & (past < end - start + gaps)
    return Fold((sizes == 1) | ~near, (sizes > 1) & held)


def _sorted_columns(x: Tensor, codes: Tensor, rows: Tensor) -> Tensor:
    """The mask of those that only rise or only fall along each class. Sorting by one relates no rows."""
    pairs = rows.unfold(0, 2, max(1, len(rows) // _PAIRS))
    earlier, later = x[pairs[codes[pairs[:, 0]] == codes[pairs[:, 1]]].T].double()
    return (earlier < later).any(0) != (earlier > later).any(0)


def _sketches(x: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Random projections of these `columns` of the rows, and the ranks of their sums and lengths.

    Overlapping windows of a rough signal are shifted copies, which are alike only in the second.
    """
    directions = random.normal(random.key(0, device=x.device), (x.shape[1], _DIRECTIONS), dtype=torch.float64)
    blocks = (block.mul_(columns) for block in centered_blocks(x, column_means(x)))
    z, *sizes = concatenated(((block @ directions, block.sum(1), block.norm(dim=1)) for block in blocks), len(x))
    return z, torch.stack([torch.searchsorted(own.sort().values, own) for own in sizes], 1).double()
