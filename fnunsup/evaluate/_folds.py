"""The training rows on which a probe chooses its settings, kept apart from the rows next to them.

Consecutive rows may be related, as overlapping windows are, and one that is trained on gives its neighbour away.
So a fold is a run of consecutive rows of each class, and related rows on either side of it are left out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import centered_blocks, concatenated
from fnunsup.data.rows import column_means
from fnunsup.evaluate._dependence import autocorrelations, residuals
from fnunsup.random import Key

FOLDS = 5
VALIDATION_ROWS = 2000  # enough to choose one setting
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
    lags = max(len(autocorrelations(residuals(z, codes)[rows])) for z in _sketches(x))
    return Order(codes, places, counts[codes], 2 * lags)  # centring hides the longer lags


def folds(key: Key, order: Order) -> list[Fold]:
    """Disjoint fifths of every class: as many as it takes to hold `VALIDATION_ROWS`.

    The only row of a class is held by none, so every fold keeps every class.
    """
    every = [_fold(order, i) for i in random.permutation(key, FOLDS).tolist()]
    return [fold for fold in every if fold.held.any()][: math.ceil(FOLDS * VALIDATION_ROWS / len(order.places))]


def fifth(key: Key, order: Order) -> Fold:
    """The last fifth of each class if rows are related, and otherwise a random one.

    It holds a row of each class that has one to spare, or it would favour a classifier that never predicts it.
    """
    if order.reach:
        return _fold(order, FOLDS - 1)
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


def _fold(order: Order, i: int) -> Fold:
    _, places, sizes, reach = order
    start, end = sizes * i // FOLDS, sizes * (i + 1) // FOLDS
    gaps = (sizes // FOLDS).clamp(max=reach)  # two fifths are always left to fit
    return Fold(
        (sizes == 1) | (places < start - gaps) | (places >= end + gaps),
        (sizes > 1) & (places >= start) & (places < end),
    )


def _sketches(x: Tensor) -> tuple[Tensor, Tensor]:
    """Random projections of the rows, and the ranks of their sums and lengths.

    Overlapping windows of a rough signal are shifted copies, which are alike only in the second.
    """
    directions = random.normal(random.key(0, device=x.device), (x.shape[1], _DIRECTIONS), dtype=torch.float64)
    blocks = centered_blocks(x, column_means(x))
    z, *sizes = concatenated(((block @ directions, block.sum(1), block.norm(dim=1)) for block in blocks), len(x))
    return z, torch.stack([torch.searchsorted(own.sort().values, own) for own in sizes], 1).double()
