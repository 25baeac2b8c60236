"""Rotations of factor loadings, which change how the factors read and leave the model alone."""

import torch
from torch import Tensor

from fnunsup import _checks

_SWEEPS = 200


def varimax_rotation(loadings: Tensor) -> Tensor:
    """The orthogonal matrix that maximises the variance of each column's squares (Kaiser, 1958).

    Each pair of columns is turned by its best angle, which has a closed form, so no saddle holds it.
    """
    rows, k = loadings.shape
    own = torch.arange(k, device=loadings.device)
    both = torch.cat([loadings, torch.eye(k, dtype=loadings.dtype, device=loadings.device)])
    present = (loadings != 0).any(1).sum().clamp(min=1)  # a constant column has no say
    for _ in range(_SWEEPS):
        turned = both.new_zeros(())
        for total in range(k):  # disjoint pairs turn together, and k rounds meet every pair
            partner = (total - own) % k
            a, b = both[:rows], both[:rows, partner]
            u, v = a * a - b * b, 2 * a * b
            sine = 2 * ((u * v).sum(0) - u.sum(0) * v.sum(0) / present)
            cosine = (u * u - v * v).sum(0) - (u.sum(0).square() - v.sum(0).square()) / present
            angles = torch.where(own < partner, torch.atan2(sine, cosine) / 4, 0)
            angles = angles - angles[partner]
            both, turned = both * angles.cos() + both[:, partner] * angles.sin(), turned + angles.abs().sum()
        if _checks.readable() and not (_checks.plain(turned) > 1e-10).any():
            break
    return both[rows:]


def procrustes_rotation(loadings: Tensor, target: Tensor) -> Tensor:
    """The orthogonal matrix that brings `loadings` closest to `target`."""
    left, _, right = torch.linalg.svd(loadings.mT @ target)
    return left @ right
