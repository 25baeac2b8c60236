"""The k-means objective, and the bound that EM raises."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import widen


def kmeans_j(centers: Float[Tensor, "k features"], x: Float[Tensor, "rows features"]) -> Tensor:
    """Each row's squared distance to its nearest centre. Their sum is J, to be minimised."""
    return (widen(x) - widen(centers)[nearest_center(centers, x)]).square().sum(1)


def nearest_center(centers: Float[Tensor, "k features"], x: Float[Tensor, "rows features"]) -> Int[Tensor, " rows"]:
    """The index of each row's nearest centre."""
    if x.ndim != 2 or centers.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"`centers` and `x` must be [k, features] and [rows, features], "
            f"not {tuple(centers.shape)} and {tuple(x.shape)}"
        )
    # Only the centres are shifted: no term holds the offset squared, and runs still share one `x`.
    centers = centers.detach().double()
    origin = centers[0]
    shifted = centers - origin
    return ((shifted * (0.5 * shifted + origin)).sum(1) - x.detach().double() @ shifted.T).argmin(1)


def em_bound(log_joint: Float[Tensor, "rows k"], q: Float[Tensor, "rows k"]) -> Tensor:
    """Σ_z q(z)·(log p(x, z) − log q(z)) for each row, to be maximised.

    `q` holds probabilities. The bound equals log p(x) when `q` is the posterior and is lower otherwise.
    States with q = 0 add nothing, even where `log_joint` is −∞.
    """
    _checks.same_shape(log_joint=log_joint, q=q)
    q, unused = widen(q), q == 0
    return (q * (torch.where(unused, 0, widen(log_joint)) - torch.where(unused, 1, q).log())).sum(-1)
