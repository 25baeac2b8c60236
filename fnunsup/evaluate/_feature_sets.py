"""Several sets of rows in the space of one feature function."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _columns
from fnunsup.data.arrays import as_array, with_columns
from fnunsup.evaluate.extraction import features as in_chunks

Features: TypeAlias = Callable[[Tensor], Tensor] | None


def described(features: Features, name: str | None) -> str:
    """What to record as the features. A figure means nothing without it, so an unnamed function is refused."""
    if features is None:
        return name or "raw values"
    if not callable(features):
        raise TypeError(f"`features` must be a function of a batch of rows, not {type(features).__name__}")
    name = name or getattr(features, "__name__", "<unnamed>")
    if name.startswith("<"):
        raise ValueError("say which `features` these are, as in name='last hidden layer of my CNN'")
    return name


def matrices(features: Features, **sets: Any) -> list[Tensor]:
    """Each set as [rows, features], once it is clear that they hold the same kind of row."""
    source = next((name for name, x in sets.items() if _columns.names_of(x)), "")
    columns = _columns.names_of(sets.get(source))
    tensors = {name: as_array(_columns.aligned(x, columns, name, source), name).detach() for name, x in sets.items()}
    if len({x.shape[1:] for x in tensors.values()}) > 1:
        shapes = ", ".join(f"`{name}` is {tuple(x.shape)}" for name, x in tensors.items())
        raise ValueError(f"the sets must have rows of one shape, but {shapes}; reshape them")
    pixels = [name for name, x in tensors.items() if x.dtype == torch.uint8 and x.max() > 127]
    shares = [name for name, x in tensors.items() if x.is_floating_point() and x.max() <= 2]
    if pixels and shares:
        raise ValueError(f"`{pixels[0]}` is uint8, but `{shares[0]}` is on a scale of 1; divide the first by 255")
    if features is not None:
        tensors = {name: in_chunks(features, with_columns(x, columns)) for name, x in tensors.items()}
    return [as_array(x.reshape(len(x), -1), f"features({name})") for name, x in tensors.items()]
