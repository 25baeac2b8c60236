"""What the methods with linear axes share: the maps to and from coordinates, and the convention for signs."""

from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import centered_blocks, concatenated, float_dtype, row_blocks
from fnunsup.data import as_matrix
from fnunsup.data.sparse import Sparse, as_rows

_TIE = 1e-4  # the accuracy of float32 results, so that rounding does not decide a sign


def project(x: Any, mean: Tensor, components: Tensor) -> Tensor:
    """(x − mean)·componentsᵀ, computed in float64 and given in the dtype of `x`."""
    x, weights = as_rows(x, features=len(mean)), components.double().T
    if isinstance(x, Sparse):
        if _checks.plain(weights) is not weights:
            raise ValueError("`x` is sparse, and cannot be transformed under vmap or grad; pass dense rows")
        return (x.double() @ weights - mean.double() @ weights).to(float_dtype(x))
    if x.numel() * min(x.shape) < 1 << 20 or not _checks.untransformed(x, mean, weights):
        return concatenated(((block @ weights).to(float_dtype(x)) for block in centered_blocks(x, mean)), len(x))
    # A block stays in the cache, unless it needs more rows to repay reading the weights. BLAS prefers a wide product.
    blocks = row_blocks(x, min(1 << 21, max(1 << 18, 16 * weights.numel())))
    parts = (weights.T @ block.to(torch.float64, copy=True).sub_(mean).T for block in blocks)
    return concatenated((part.to(float_dtype(x)).T for part in parts), len(x))


def restore(z: Any, mean: Tensor | float, basis: Tensor) -> Tensor:
    """mean + z·basis, computed in float64 and given in the dtype of `z`."""
    z = as_matrix(z, "z", features=len(basis))
    return (z.double() @ basis.double() + mean).to(float_dtype(z))


def fix_signs(components: Tensor) -> Tensor:
    """`components` with each row's entry of largest magnitude positive. Of tied entries, the first counts."""
    return components * signs(components)


def signs(components: Tensor) -> Tensor:
    """The factor of each row in `fix_signs`, as [..., rows, 1], for flipping what goes with the rows."""
    sizes = components.abs()
    tied = sizes >= (1 - _TIE) * sizes.amax(-1, keepdim=True)
    first = tied.to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where(components.gather(-1, first) < 0, -1, 1).to(components.dtype)
