"""Augmentations made of augmentations."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import random
from fnunsup._numerics import Scalar
from fnunsup.data.augment import _batch
from fnunsup.random import Key

Augmentation: TypeAlias = Callable[[Key, Tensor], Tensor]


def compose(*augmentations: Augmentation) -> Augmentation:
    """Each in turn, with its own key."""
    for augmentation in augmentations:
        check(augmentation)

    def apply(key: Key, x: Tensor) -> Tensor:
        for augmentation, own_key in zip(augmentations, random.split(key, len(augmentations)), strict=True):
            x = augmentation(own_key, x)
        return x

    return apply


def sometimes(rate: Scalar, augmentation: Augmentation) -> Augmentation:
    """Change each row with probability `rate`, and leave the others as they are."""
    _batch.check_share("rate", rate)
    check(augmentation)

    def apply(key: Key, x: Tensor) -> Tensor:
        x = _batch.checked("sometimes", x)
        choice_key, own_key = random.split(key)
        changed = augmentation(own_key, x)
        if changed.shape != x.shape:
            raise ValueError(f"`augmentation` must keep the shape {tuple(x.shape)}, but gave {tuple(changed.shape)}")
        return torch.where(_batch.draw(choice_key, x) < rate, changed, x)

    return apply


def check(augmentation: Augmentation, name: str = "an augmentation") -> None:
    """Refuse what is no function, and a factory that was passed without being called."""
    ours = str(getattr(augmentation, "__module__", "")).startswith("fnunsup.data.augment")
    if not callable(augmentation) or (ours and "<locals>" not in augmentation.__qualname__):
        raise TypeError(
            f"{name} must be a function of (key, x), like the result of augment.flip(), not {augmentation!r}"
        )
