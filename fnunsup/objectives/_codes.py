"""What the losses on two views' codes share."""

import torch
from torch import Tensor

from fnunsup._numerics import widen
from fnunsup.objectives import _arguments


def pair(**views: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices of one shape, in one dtype that is float32 or wider."""
    _arguments.matching(**views)
    first, second = map(widen, views.values())
    if first.ndim != 2 or not first.numel():
        raise ValueError(f"`{'` and `'.join(views)}` must be [rows, width], not {tuple(first.shape)}")
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def unit_rows(z: Tensor) -> Tensor:
    """Each row at length 1. A zero row stays zero."""
    # Dividing by the largest entry first keeps the squares in range, with no epsilon to bias short rows.
    largest = z.detach().abs().amax(1, keepdim=True)
    z = z / torch.where(largest == 0, 1, largest)
    return z * torch.where(largest == 0, 1, z.square().sum(1, keepdim=True)).rsqrt()
