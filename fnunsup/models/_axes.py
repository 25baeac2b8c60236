"""The sign convention of every method whose directions are defined only up to sign."""

import torch
from torch import Tensor

_TIE = 1e-4  # the accuracy of float32 results, so that rounding does not decide a sign


def fix_signs(components: Tensor) -> Tensor:
    """`components` with each row's entry of largest magnitude positive. Of tied entries, the first counts."""
    return components * signs(components)


def signs(components: Tensor) -> Tensor:
    """The factor of each row in `fix_signs`, as [..., rows, 1], for flipping what goes with the rows."""
    sizes = components.abs()
    tied = sizes >= (1 - _TIE) * sizes.amax(-1, keepdim=True)
    first = tied.to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where(components.gather(-1, first) < 0, -1, 1).to(components.dtype)
