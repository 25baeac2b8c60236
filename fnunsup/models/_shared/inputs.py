"""How data reaches a network: checked, scaled, augmented, and in blocks of bounded size."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import concatenated, row_slices, value_range
from fnunsup.data.augment import Augmentation, check
from fnunsup.objectives._arguments import unit_range
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, State
from fnunsup.tree import Tree

_ROWS_AT_ONCE = 1 << 11
_VALUES_AT_ONCE = 1 << 18  # of the input; a network's activations can be a hundred times as many


class Scaling(Protocol):
    """Any model with this field, which lets images stay uint8 until a batch of them is used."""

    @property
    def divide_by(self) -> float: ...


def scaled(model: Scaling, x: Tensor) -> Tensor:
    """`x` over the model's `divide_by`. If that is 1, integers stay integers, since they may be tokens."""
    _checks.within("divide_by", model.divide_by, 0, open_low=True)
    return x if model.divide_by == 1 else x / model.divide_by


def scaled_floats(model: Scaling, x: Tensor) -> Tensor:
    return scaled(model, x if x.is_floating_point() else x.to(torch.get_default_dtype()))


def augmented(augmentation: Augmentation | None, key: Key, x: Tensor) -> Tensor:
    return x if augmentation is None else augmentation(key, x)


def blockwise(fn: Callable[..., Tensor], x: Tensor, *others: Tensor | None, rows: int | None = None) -> Tensor:
    """`fn(x, *others)`, for `rows` rows at a time or as many as suit their size.

    Unlike `map_rows`, it passes None on, and never copies a single block, which in a traced step would be an operation.
    """
    rows = rows or rows_at_once(x.shape[1:].numel())
    blocks = row_slices(len(x), rows)
    results = (fn(x[block], *(None if other is None else other[block] for other in others)) for block in blocks)
    return concatenated(results, len(x)) if len(blocks) > 1 else next(results)


def rows_at_once(values_per_row: int) -> int:
    return max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // values_per_row))


def with_check(algorithm: Algorithm, check_data: Callable[[Tree], object]) -> Algorithm:
    """`algorithm`, with `check_data(data)` called on all the training rows when it starts, even from given params."""

    def start(key: Key, data: Tree, params: Tree = None) -> State:
        check_data(data)
        return algorithm.init(key, data, params)

    return algorithm._replace(init=start)


def check_unit_range(model: Scaling, x: Tensor, name: str, needed_by: str, alternative: str) -> None:
    """Refuse data outside [0, 1]. A compiled step cannot read values, so this is for all the data, before training."""
    if _checks.readable():
        ends = torch.tensor(value_range(_checks.plain(x).detach()), dtype=torch.float64, device="cpu")
        remedy = f"rescale them (for uint8 images, with divide_by=255), or use {alternative}"
        unit_range(name, scaled(model, ends), needed_by, remedy)


def check_augmentations(**optional: Augmentation | None) -> None:
    for name, augmentation in optional.items():
        if augmentation is not None:
            check(augmentation, f"`{name}`")
