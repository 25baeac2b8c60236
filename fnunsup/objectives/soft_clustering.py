"""The objective of deep embedded clustering (Xie, Girshick and Farhadi, 2016), and its two distributions."""

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._distances import squared_by_differences
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.objectives import _arguments
from fnunsup.objectives.clustering import expected_log_ratio


def student_assignments(
    centers: Float[Tensor, "k latent"], z: Float[Tensor, "rows latent"], alpha: Scalar = 1.0
) -> Float[Tensor, "rows k"]:
    """log q, where q_ij ∝ (1 + ‖z_i − c_j‖²/α)^(−(α + 1)/2) sums to 1 over the centres."""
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
    """
    log_q = student_assignments(centers, z, alpha)
    _arguments.matching(assignments=log_q, targets=targets)
    return -expected_log_ratio(log_q, _arguments.distributions("targets", targets))
