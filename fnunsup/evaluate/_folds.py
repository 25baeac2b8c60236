"""Stratified parts of the training rows, on which a probe chooses its settings."""

import math

from torch import Tensor

from fnunsup import random
from fnunsup.random import Key

FOLDS = 5
VALIDATION_ROWS = 2000  # enough to choose one setting


def by_class(key: Key, codes: Tensor) -> Tensor:
    """The rows sorted by class, in random order within each."""
    order = random.permutation(key, len(codes)).to(codes.device)
    return order[codes[order].argsort(stable=True)]


def folds(key: Key, codes: Tensor) -> list[Tensor]:
    """Masks of disjoint, stratified fifths of the rows: as many as it takes to hold `VALIDATION_ROWS`.

    The only row of a class is in none, so what a fold leaves has every class.
    """
    fold = by_class(key, codes).argsort() % FOLDS
    masks = [(fold == i) & (codes.bincount()[codes] > 1) for i in range(FOLDS)]
    return [mask for mask in masks if mask.any()][: math.ceil(FOLDS * VALIDATION_ROWS / len(codes))]


def fifth(key: Key, codes: Tensor) -> Tensor:
    """The mask of the first fold, and a row of each class that it lacks and that has one to spare.

    Rows without the rare class would favour the classifier that never predicts it.
    """
    mask, counts = next(iter(folds(key, codes)), codes < 0), codes.bincount()
    lacking = (codes[mask].bincount(minlength=len(counts)) == 0) & (counts > 1)
    return mask.index_fill(0, by_class(key, codes)[(counts.cumsum(0) - counts)[lacking]], True)
