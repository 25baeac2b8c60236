"""Arithmetic on earlier rows. A row's result has the same bits wherever in the array it lies.

`age` counts the rows before each in its segment, as [rows, 1] or for each sensor.
"""

import torch
from torch import Tensor


def prediction_errors(weights: Tensor, u: Tensor, age: Tensor) -> Tensor:
    """u[t] − Σₖ wₖ·u[t − k], where a segment's first row stands for those before it, and itself gets 0."""
    now = torch.arange(len(u), device=u.device)[:, None]
    pasts = (u.gather(0, (now - age.clamp(max=lag)).expand_as(u)) for lag in range(1, len(weights) + 1))
    return torch.where(age > 0, u - sum(weight * past for weight, past in zip(weights, pasts, strict=True)), 0)


def trailing_sums(x: Tensor, length: int, age: Tensor) -> Tensor:
    """The sum of the segment's last `length` rows, by doubling.

    It is not a running sum, in which one wild reading would cost all later rows their digits.
    """
    if length == 1:
        return x
    half = trailing_sums(x, length // 2, age)
    total = half + torch.where(age >= length // 2, half.roll(length // 2, 0), 0)
    return total + torch.where(age >= length - 1, x.roll(length - 1, 0), 0) if length % 2 else total
