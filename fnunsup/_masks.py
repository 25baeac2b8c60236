"""Masking, for dropout and the augmentations."""

import torch
from torch import Tensor

from fnunsup import _checks


def zero_where(hidden: Tensor, x: Tensor) -> Tensor:
    """`torch.where(hidden, 0, x)`, which on a CPU branches at each element, and so is slow on random masks."""
    if not (x.is_cpu and x.is_floating_point() and _checks.readable()):
        return torch.where(hidden, 0, x)
    shown = (~hidden).to(torch.uint8)  # which converts to floats faster than bool does
    if shown.shape == x.shape and x.stride()[-1:] > (1,):
        shown = torch.zeros_like(x, dtype=torch.uint8) + shown  # passes are vectorised only over one layout
    # The gradient of ReLU is such a choice without a branch. Unlike a product, it also hides NaN and ∞.
    return torch.ops.aten.threshold_backward(x, shown.to(x.dtype).expand_as(x), 0)
