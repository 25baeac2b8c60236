"""The objectives of k-means, of EM, and of deep embedded clustering (Xie, Girshick and Farhadi, 2016)."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._distances import nearest_blocks, nearest_by_differences, squared_by_differences
from fnunsup._numerics import Scalar, cast, widen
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


def student_assignments(
    centers: Float[Tensor, "k latent"], z: Float[Tensor, "rows latent"], alpha: Scalar = 1.0
) -> Float[Tensor, "rows k"]:
    """log q, where q_ij ∝ (1 + ‖z_i − c_j‖²/α)^(−(α + 1)/2) sums to 1 over the centres.

    Args:
        centers: The cluster centres c.
        z: The embeddings.
        alpha: The degrees of freedom of the Student's t kernel.
    """
    _arguments.tensors(centers=centers, z=z)
    _arguments.one_number("alpha", alpha)
    _checks.within("alpha", alpha, 0, open_low=True)
    if z.ndim != 2 or centers.shape[1:] != z.shape[1:]:
        raise ValueError(
            f"`centers` and `z` must be [k, latent] and [rows, latent], not {list(centers.shape)} and {list(z.shape)}"
        )
    squares = squared_by_differences(widen(z), widen(centers))
    alpha = cast(alpha, squares)
    return (-(alpha + 1) / 2 * (squares / alpha).log1p()).log_softmax(1)


def sharpened_targets(log_q: Float[Tensor, "rows k"], frequencies: Float[Tensor, " k"]) -> Float[Tensor, "rows k"]:
    """p_ij ∝ q_ij² / f_j, with no gradient.

    f_j is the sum or mean of q_ij over *all* the data. One taken from a minibatch would push each batch toward
    clusters of equal size, and for a single row it would give p = q.
    """
    _arguments.tensors(log_q=log_q, frequencies=frequencies)
    if log_q.ndim != 2 or frequencies.shape != log_q.shape[1:]:
        raise ValueError(
            f"`log_q` must be [rows, k] and `frequencies` [k], not {list(log_q.shape)} and {list(frequencies.shape)}"
        )
    log_q = widen(log_q)
    log_f = frequencies.to(log_q.dtype).clamp(min=torch.finfo(log_q.dtype).tiny).log()
    return (2 * log_q - log_f).softmax(1).detach()


def cluster_kl(
    centers: Float[Tensor, "k latent"],
    z: Float[Tensor, "rows latent"],
    targets: Float[Tensor, "rows k"],
    alpha: Scalar = 1.0,
) -> Tensor:
    """KL(targets ‖ q) for each row, to be minimised, with q from `student_assignments`.

    Each row of `targets` is scaled to sum to 1.

    Args:
        centers, z, alpha: As in `student_assignments`.
    """
    log_q = student_assignments(centers, z, alpha)
    _arguments.matching(assignments=log_q, targets=targets)
    return -expected_log_ratio(log_q, _arguments.distributions("targets", targets))


def _labels_all(x: Tensor, centers: Tensor) -> list[Tensor]:
    if x.shape[1] * centers.numel() <= 1 << 16:
        return [nearest_by_differences(x, centers)]
    (labels,), start = _labels_shapes(x, centers), 0
    for block in nearest_blocks(x, centers) if labels.numel() else ():
        labels[..., start : start + block.x.shape[1]] = block.labels
        start += block.x.shape[1]
    return [labels]


def _labels_shapes(x: Tensor, centers: Tensor) -> list[Tensor]:
    return [x.new_empty((*centers.shape[:2], x.shape[1]), dtype=torch.int64)]


_labels = over_runs("nearest_center", _labels_all, _labels_shapes)
