"""Networks applied to any number of rows, in bounded memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnunsup.data.arrays import as_tensors, to_tensor

_ELEMENTS = 1 << 18  # of the input; a network's activations can be a hundred times as many


def checked(x: Any, name: str = "x") -> Tensor:
    """One array, of any shape, as a finite tensor."""
    return as_tensors(to_tensor(x, name), name)


def blockwise(fn: Callable[..., Tensor], x: Tensor, *others: Tensor, width: int = 1) -> Tensor:
    """`fn(x, *others)`, a block of rows at a time. `width` is the count of numbers that an element of `x` becomes."""
    rows = max(1, _ELEMENTS // (width * x.shape[1:].numel()))
    return torch.cat([fn(*blocks) for blocks in zip(*(array.split(rows) for array in (x, *others)), strict=True)])
