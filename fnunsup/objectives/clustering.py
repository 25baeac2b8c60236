"""The k-means objective, and the bound that EM raises."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup._distances import nearest_blocks
from fnunsup._numerics import widen
from fnunsup._operators import over_runs
from fnunsup.objectives import _arguments


def kmeans_j(centers: Float[Tensor, "k features"], x: Float[Tensor, "rows features"]) -> Tensor:
    """Each row's squared distance to its nearest centre. Their sum is J, to be minimised."""
    nearest = nearest_center(centers, x)
    return (widen(x) - widen(centers)[nearest]).square().sum(1)


def nearest_center(centers: Float[Tensor, "k features"], x: Float[Tensor, "rows features"]) -> Int[Tensor, " rows"]:
    """The index of each row's nearest centre, as float64 differences give it. The lowest index wins a tie."""
    _arguments.tensors(centers=centers, x=x)
    if x.ndim != 2 or centers.shape[1:] != x.shape[1:] or not centers.numel():
        raise ValueError(
            f"`centers` and `x` must be [k, features] and [rows, features] with k ≥ 1, "
            f"not {tuple(centers.shape)} and {tuple(x.shape)}"
        )
    return _labels(x, centers.double())[0]


def _labels_all(x: Tensor, centers: Tensor) -> list[Tensor]:
    (labels,), start = _labels_shapes(x, centers), 0
    for block in nearest_blocks(x, centers) if labels.numel() else ():
        labels[..., start : start + block.x.shape[1]] = block.labels
        start += block.x.shape[1]
    return [labels]


def _labels_shapes(x: Tensor, centers: Tensor) -> list[Tensor]:
    return [x.new_empty((*centers.shape[:2], x.shape[1]), dtype=torch.int64)]


_labels = over_runs("nearest_center", _labels_all, _labels_shapes)


def em_bound(log_joint: Float[Tensor, "rows k"], q: Float[Tensor, "rows k"]) -> Tensor:
    """Σ_z q(z)·(log p(x, z) − log q(z)) for each row, to be maximised.

    `q` holds probabilities, which are scaled to sum to 1. The bound equals log p(x) when `q` is the posterior and is
    lower otherwise. States with q = 0 add nothing, even where `log_joint` is −∞.
    """
    _arguments.matching(log_joint=log_joint, q=q)
    return expected_log_ratio(log_joint, _arguments.distributions("q", q))


def expected_log_ratio(log_joint: Tensor, q: Tensor) -> Tensor:
    """`em_bound`, for a `q` that is known to be a distribution."""
    q, unused = widen(q), q == 0
    return (q * (torch.where(unused, 0, widen(log_joint)) - torch.where(unused, 1, q).log())).sum(-1)
