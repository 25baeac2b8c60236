"""The maximum mean discrepancy between two batches (Gretton et al., 2012)."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._distances import squared_by_product
from fnunsup._numerics import Scalar, float_dtype
from fnunsup._sizes import check_room
from fnunsup.objectives import _arguments

Bandwidth: TypeAlias = Scalar | Sequence[Scalar]

# Each is a function of u = ‖a − b‖² / (2·bandwidth²), less the kernel's value at 0, which is 1. The constant
# cancels in the MMD, and would take the digits with it when the bandwidth is wide.
_KERNELS = {"gaussian": lambda u: torch.expm1(-u), "inverse_quadratic": lambda u: -u / (1 + u)}


def mmd(
    x: Float[Tensor, "x_rows *features"],
    y: Float[Tensor, "y_rows *features"],
    bandwidth: Bandwidth,
    *,
    kernel: str = "gaussian",
    unbiased: bool = True,
) -> Float[Tensor, ""]:
    """The squared MMD, E k(x, x′) + E k(y, y′) − 2·E k(x, y), as one number to be minimised.

    With u = ‖a − b‖² / (2·bandwidth²), k is exp(−u) for "gaussian", and 1 / (1 + u) for "inverse_quadratic", whose
    gradient reaches further. A list of bandwidths gives the mean of their kernels. The unbiased estimate pairs no row
    with itself, and can be negative. All pairs are held at once: for whole data sets use `fu.metrics.mmd`.
    With `distribute="batches"` both are gathered from all ranks, so each needs a row for each row of the batch.

    >>> mmd(torch.zeros(3, 1), torch.ones(2, 1), 1.0)  # 2 − 2·exp(−½)
    tensor(0.7869)
    """
    _arguments.tensors(x=x, y=y)
    similarity = radial_kernel(kernel, bandwidth)
    if x.shape[1:] != y.shape[1:] or 0 in (x.ndim, y.ndim):
        raise ValueError(f"`x` and `y` must have rows of one shape, but are {tuple(x.shape)} and {tuple(y.shape)}")
    x, y = _collectives.all_gather(x), _collectives.all_gather(y)
    if min(len(x), len(y)) <= unbiased:
        raise ValueError(f"`x` and `y` need {1 + unbiased} or more rows each, not {len(x)} and {len(y)}")
    rows = max(len(x), len(y))
    check_room(4 * rows**2, x.device, f"the MMD of {rows:,} rows", "use smaller batches, or fu.metrics.mmd")
    dtype = torch.promote_types(float_dtype(x), float_dtype(y))
    x, y = x.reshape(len(x), -1).double(), y.reshape(len(y), -1).double()

    def among(a: Tensor) -> Tensor:
        itself = torch.eye(len(a), dtype=torch.bool, device=a.device)
        return similarity(squared_by_product(a, a).masked_fill(itself, 0)).sum() / (len(a) * (len(a) - unbiased))

    return (among(x) + among(y) - 2 * similarity(squared_by_product(x, y)).mean()).to(dtype)


def radial_kernel(kernel: str, bandwidth: Bandwidth) -> Callable[[Tensor], Tensor]:
    """The kernel less 1, as a function of squared distances in float64."""
    _checks.choice("kernel", kernel, _KERNELS)
    widths = list(bandwidth) if isinstance(bandwidth, Sequence) else [bandwidth]
    if not widths:
        raise ValueError("`bandwidth` is empty; give a number, or a list of them")
    for width in widths:
        _arguments.one_number("bandwidth", width)
        _checks.within("bandwidth", width, 0, open_low=True)
    scales = [2 * (width.double() if isinstance(width, Tensor) else float(width)) ** 2 for width in widths]
    return lambda squares: torch.stack([_KERNELS[kernel](squares / scale) for scale in scales]).mean(0)
