"""Optional keyed changes of a batch: augmentations and corruptions."""

from typing import TypeAlias

from torch import Tensor

from fnunsup.data.augment.combining import Augmentation, check
from fnunsup.random import Key

Change: TypeAlias = Augmentation


def check_changes(**changes: Change | None) -> None:
    for name, change in changes.items():
        if change is not None:
            check(change, f"`{name}`")


def changed(change: Change | None, key: Key, x: Tensor) -> Tensor:
    return x if change is None else change(key, x)
