"""Whether an encoder has collapsed, from its features alone.

Alignment and uniformity (Wang and Isola, 2020) take each row as a direction; rows of zeros share one of their
own. All three measures work in float64 on blocks of rows, and under `vmap`.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import concatenated, row_blocks, safe_sqrt
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_means
from fnunsup.metrics._arguments import nan_for_failed_runs
from fnunsup.metrics.distances import TILE


@_columns.matched("z1", "z2")
@nan_for_failed_runs
def alignment(z1: Any, z2: Any, *, alpha: float = 2.0) -> Tensor:
    """The mean of ‖u₁ − u₂‖^α over the directions of two views of each row: 0 if they agree.

    A collapsed encoder is perfectly aligned, so read it beside `uniformity`.
    """
    z1, z2 = as_matrix(z1, "z1").detach(), as_matrix(z2, "z2").detach()
    _checks.same_shape(z1=z1, z2=z2)
    _checks.within("alpha", alpha, 0, open_low=True)
    pairs = zip(row_blocks(z1), row_blocks(z2), strict=True)
    return concatenated(((_directions(a) - _directions(b)).norm(dim=1) for a, b in pairs), len(z1)).pow(alpha).mean()


@nan_for_failed_runs
def uniformity(z: Any, *, t: float = 2.0) -> Tensor:
    """log mean exp(−t·‖uᵢ − uⱼ‖²) over the directions of all pairs of rows, in time that grows with their square.

    It is 0 if all rows point one way, and near −2t if they cover a sphere of many dimensions.

    >>> uniformity(torch.eye(3))
    tensor(-4., dtype=torch.float64)
    """
    z = as_matrix(z, "z").detach()
    _checks.within("t", t, 0, open_low=True)
    if len(z) < 2:
        raise ValueError("`z` has one row, but uniformity is a mean over pairs; pass two or more")
    tiles = z.split(TILE)

    def log_sums() -> Iterator[Tensor]:
        for i, rows in enumerate(map(_directions, tiles)):
            itself = torch.eye(len(rows), dtype=torch.bool, device=z.device)
            yield (2 * t * rows @ rows.T).masked_fill(itself, -math.inf).logsumexp((0, 1))
            yield from ((2 * t * rows @ _directions(other).T).logsumexp((0, 1)) + math.log(2) for other in tiles[:i])

    return (functools.reduce(torch.logaddexp, log_sums()) - math.log(len(z) * (len(z) - 1)) - 2 * t).clamp(max=0)


@nan_for_failed_runs
def effective_rank(z: Any, *, center: bool = False) -> Tensor:
    """exp of the entropy of the singular values' shares (Roy and Vetterli, 2007; RankMe, Garrido et al., 2023).

    It is r for r equally strong directions, near 1 for features that hardly vary about their mean, and 0 for
    zeros. With `center` it describes the variation about the mean, however faint.

    >>> round(effective_rank(torch.eye(3)).item(), 6)
    3.0
    """
    z = as_matrix(z, "z").detach()
    origin = column_means(z) if center else 0.0
    if len(z) >= z.shape[1]:
        blocks = (block.double() - origin for block in row_blocks(z))
    else:
        blocks = (block.T for block in [z.double() - origin])
    squares = torch.linalg.eigvalsh(sum(block.T @ block for block in blocks))
    values = safe_sqrt(torch.where(squares > 1e-14 * squares[-1], squares, 0))  # the rest is rounding
    return torch.where(values[-1] > 0, torch.special.entr(values / values.sum()).sum().exp(), 0)


def _directions(z: Tensor) -> Tensor:
    z = z.double()
    sizes = z.abs().amax(1, keepdim=True)
    z = torch.cat([z / torch.where(sizes > 0, sizes, 1), (sizes == 0).double()], 1)
    return z / z.norm(dim=1, keepdim=True)
