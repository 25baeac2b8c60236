"""Optional keyed changes of a batch: augmentations and corruptions."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from fnunsup.random import Key

Change: TypeAlias = Callable[[Key, Tensor], Tensor]


def check_changes(**changes: Change | None) -> None:
    for name, change in changes.items():
        if change is not None and not callable(change):
            raise TypeError(f"`{name}` must be a function fn(key, x), as from fu.data.augment, not {change!r}")


def changed(change: Change | None, key: Key, x: Tensor) -> Tensor:
    return x if change is None else change(key, x)
