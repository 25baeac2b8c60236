"""How many of a distribution's known modes a set of samples reaches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import Scalar, row_blocks
from fnunsup.data.arrays import as_matrix, to_tensor


class ModeCoverage(NamedTuple):
    shares: Tensor  # [modes]: the share of all samples that is near each mode
    covered: Tensor  # the number of modes with at least `min_share`
    quality: Tensor  # the share of samples that is near some mode
    full: Tensor  # whether every mode is covered, and the quality is at least `min_quality`


@_columns.matched("centers", "samples")
def mode_coverage(
    samples: Any,
    centers: Any,
    std: Scalar,
    *,
    sigmas: Scalar | None = None,
    min_share: float | None = None,
    min_quality: float = 0.8,
) -> ModeCoverage:
    """Count each sample for its nearest centre, if it lies within `sigmas`·`std` of it. This works under `vmap`.

    A sample that is not finite is near no mode. By default `sigmas` is 3, or more where that would hold under 97% of
    true samples, as it does beyond three features; and `min_share` is 0.02, or half a mode's even share if less.

    >>> mode_coverage(torch.tensor([[0.0], [0.1], [0.2], [3]]), torch.tensor([[0.0], [5]]), std=0.1).shares.tolist()
    [0.75, 0.0]
    """
    samples, centers = to_tensor(samples, "samples"), as_matrix(centers, "centers").double()
    if samples.shape[1:] != centers.shape[1:] or not len(samples):
        raise ValueError(
            f"`samples` must be [rows, {centers.shape[1]}], like `centers`, and not empty, "
            f"but is {tuple(samples.shape)}"
        )
    if sigmas is None:
        from scipy.special import chdtri

        sigmas = max(3, chdtri(centers.shape[1], 0.03) ** 0.5)
    min_share = min(0.02, 0.5 / len(centers)) if min_share is None else min_share
    _checks.within("std", std, 0, open_low=True)
    _checks.within("sigmas", sigmas, 0, open_low=True)
    _checks.within("min_share", min_share, 0, 1, open_low=True, open_high=False)
    _checks.within("min_quality", min_quality, 0, 1, open_low=True, open_high=False)
    centers, modes = centers.to(samples.device), torch.arange(len(centers), device=samples.device)
    counts = torch.zeros_like(modes)
    for block in row_blocks(samples, (1 << 20) // len(centers)):
        distance, nearest = torch.linalg.vector_norm(block.double()[:, None] - centers, dim=2).min(1)
        counts = counts + ((nearest[:, None] == modes) & (distance <= sigmas * std)[:, None]).sum(0)
    shares, quality = counts.double() / len(samples), counts.sum().double() / len(samples)
    covered = (shares >= min_share).sum()
    return ModeCoverage(shares, covered, quality, (covered == len(centers)) & (quality >= min_quality))
