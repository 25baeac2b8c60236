"""What EM adds to the variances, so that a Gaussian on rows with no spread still has a density."""

import math

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import Scalar, centered_blocks, concatenated, row_blocks, running_sum
from fnunsup.models._gaussian_start import Scales
from fnunsup.models._gaussians import RIDGE, ROUNDING, Gaussian, diagonal, precisions

_LEVELS = 256  # the most values of a discrete column
_SPAN = 8


def check_ridge(ridge: Scalar | None) -> None:
    if ridge is not None:
        _checks.within("ridge", ridge, 0, open_low=True)


def variance_floor(x: Tensor, kind: str, scales: Scales, ridge: Scalar | None) -> Tensor:
    """For each column, `ridge` times its local variance. Without a `ridge` it is too little to widen any cluster.

    That is no more than rounding, except in the columns where Gaussians are bound to be flat. There all
    must share one variance well above rounding, or rounding would decide between them.
    """
    if ridge is not None:
        return ridge * scales.local
    x, matrices = x.detach(), kind in ("full", "tied")
    blocks = x.split(max(1, (1 << 17) // len(x)), 1)
    levels, densest, largest = concatenated(map(_survey, blocks), x.shape[1])
    local = torch.where(scales.constant, scales.local, scales.local.minimum(densest))
    rounding = (ROUNDING * largest).square().clamp(min=torch.finfo(torch.float64).tiny).minimum(RIDGE * local)
    flat = discrete = scales.constant | (levels <= min(_LEVELS, len(x) // 4))
    if matrices:  # a continuous column can follow a discrete one as closely as it likes
        flat = scales.constant | discrete.all() | _dependent(x, scales)
    floor = torch.where(flat, RIDGE * local, torch.where(discrete, ROUNDING * local, rounding))
    return floor.min().expand_as(floor) if kind == "spherical" else floor


def _survey(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's number of distinct values, the variance of a Gaussian as dense as they get, and their size."""
    values = _sorted((columns if columns.dtype == torch.float32 else columns.double()).T.contiguous())
    largest = values[:, [0, -1]].double().abs().amax(1)
    repeats = values.diff() <= values[:, 1:].abs().mul_(ROUNDING)
    levels = len(columns) - repeats.sum(1)
    values[:, 1:].masked_fill_(repeats, torch.inf)
    distinct = torch.nn.functional.pad(_sorted(values), (0, _SPAN), value=torch.inf).double()
    narrowest = (distinct[:, _SPAN:] - distinct[:, :-_SPAN]).nan_to_num_(torch.inf, torch.inf).amin(1)
    return levels, (narrowest * levels / _SPAN).square() / (2 * math.pi), largest


def _sorted(x: Tensor) -> Tensor:
    if x.is_cpu and _checks.untransformed(x):  # NumPy's is vectorised, and ten times as fast
        return torch.from_numpy(np.sort(x.numpy()))
    return x.sort().values


def _dependent(x: Tensor, scales: Scales) -> Tensor:
    """The columns that others determine to within rounding, such as a total and its parts."""
    covariance = running_sum(block.T @ block for block in centered_blocks(x, scales.mean)) / len(x)
    # By the values and not the dtype, so that widening float32 data changes nothing.
    inexact = running_sum((block != block.float()).sum(0) for block in map(Tensor.double, row_blocks(x)))
    half_unit = torch.finfo(torch.float32).eps / 2 * (inexact == 0)
    rounding = ROUNDING * scales.variances + half_unit**2 * (scales.variances + scales.mean.square())
    blurred = Gaussian(scales.mean[None], (covariance + torch.diag_embed(rounding))[None])
    shares = rounding * diagonal(precisions(blurred)[0])[0]  # a flat direction shares 1 among its columns
    return ~(shares < 0.25 / x.shape[1])
