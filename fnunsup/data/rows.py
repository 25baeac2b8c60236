"""Rows as directions."""

import torch
from torch import Tensor


def unit_rows(x: Tensor, name: str) -> Tensor:
    """The rows of `x` at length 1, in float64. Errors call it `name`."""
    x = x.double()
    sizes = x.abs().amax(1, keepdim=True)
    if len(zero := (sizes == 0).nonzero()):
        raise ValueError(f"row {zero[0, 0].item()} of `{name}` is all zeros, so it has no direction; drop that row")
    return torch.nn.functional.normalize(x / sizes, dim=1)
