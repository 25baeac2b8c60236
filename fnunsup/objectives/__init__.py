"""Objectives: functions of tensors and plain callables that give one value per example.

They take no params and no keys, and noise is an argument, so each can be tested alone and used in
ordinary `nn.Module` code. Integer and half-precision inputs are computed in float32 or wider."""

from fnunsup.objectives.adversarial import critic_loss, generator_loss, gradient_penalty, minimax, r1_penalty
from fnunsup.objectives.classification import class_cross_entropy
from fnunsup.objectives.clustering import (
    cluster_kl,
    em_bound,
    kmeans_j,
    nearest_center,
    sharpened_targets,
    student_assignments,
)
from fnunsup.objectives.contrastive import clip, info_nce, nt_xent, siglip
from fnunsup.objectives.denoising import (
    convert_prediction,
    diffusion_time,
    flow_matching,
    min_snr_weight,
    noise_prediction,
)
from fnunsup.objectives.dictionary import top_k_errors
from fnunsup.objectives.discrepancy import mmd
from fnunsup.objectives.invariance import barlow_twins, byol, vicreg, vicreg_terms
from fnunsup.objectives.pretext import masked_cross_entropy, masked_mse, rotation_prediction
from fnunsup.objectives.reconstruction import contraction, kl_sparsity, l1_sparsity, reconstruction_error
from fnunsup.objectives.variational import (
    elbo,
    free_bits_kl,
    gaussian_kl,
    importance_weighted_bound,
    kl_per_dimension,
    log_likelihood,
)

__all__ = [
    "barlow_twins",
    "byol",
    "class_cross_entropy",
    "clip",
    "cluster_kl",
    "contraction",
    "convert_prediction",
    "critic_loss",
    "diffusion_time",
    "elbo",
    "em_bound",
    "flow_matching",
    "free_bits_kl",
    "gaussian_kl",
    "generator_loss",
    "gradient_penalty",
    "importance_weighted_bound",
    "info_nce",
    "kl_per_dimension",
    "kl_sparsity",
    "kmeans_j",
    "l1_sparsity",
    "log_likelihood",
    "masked_cross_entropy",
    "masked_mse",
    "min_snr_weight",
    "minimax",
    "mmd",
    "nearest_center",
    "noise_prediction",
    "nt_xent",
    "r1_penalty",
    "reconstruction_error",
    "rotation_prediction",
    "sharpened_targets",
    "siglip",
    "student_assignments",
    "top_k_errors",
    "vicreg",
    "vicreg_terms",
]
