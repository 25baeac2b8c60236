"""Augmentations made of augmentations."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import Scalar
from fnunsup.data.augment import _batch
from fnunsup.data.augment._batch import Augmentation
from fnunsup.random import Key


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
    _checks.share("rate", rate)
    check(augmentation)

    def apply(key: Key, x: Tensor) -> Tensor:
        choice_key, own_key = random.split(key)
        changed = augmentation(own_key, x)
        if changed.shape != x.shape:
            raise ValueError(f"`augmentation` must keep the shape {tuple(x.shape)}, but gave {tuple(changed.shape)}")
        return torch.where(_batch.draw(choice_key, x) < rate, changed, x)

    return _batch.checked("sometimes", apply)


def check(augmentation: Augmentation, name: str = "an augmentation") -> None:
    """Refuse what is no function of two arguments, and a factory that was passed without being called."""
    if not callable(augmentation) or _is_factory(augmentation) or not _takes_two_arguments(augmentation):
        raise TypeError(
            f"{name} must be a function of (key, x), like the result of augment.flip(), not {augmentation!r}"
        )


def _is_factory(fn: Any) -> bool:
    return str(getattr(fn, "__module__", "")).startswith("fnunsup.data.augment") and "<locals>" not in fn.__qualname__


def _takes_two_arguments(fn: Any) -> bool:
    try:
        inspect.signature(getattr(fn, "forward", fn), follow_wrapped=False).bind("key", "x")
    except TypeError:
        return False
    except ValueError:  # a builtin has no signature
        pass
    return True
