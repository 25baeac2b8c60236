"""Masking, for dropout and the augmentations."""

import torch
from torch import Tensor

from fnunsup import _checks


def zero_where(hidden: Tensor, x: Tensor) -> Tensor:
    """`torch.where(hidden, 0, x)`, which on a CPU branches at each element, and so is slow on random masks."""
    if x.is_cpu and x.is_floating_point() and _checks.readable():
        # The gradient of ReLU is such a choice without a branch. Unlike a product, it also hides NaN and ∞.
        return torch.ops.aten.threshold_backward(x, (~hidden).to(torch.uint8).to(x.dtype).expand_as(x), 0)
    return torch.where(hidden, 0, x)
