"""Objectives: functions of tensors and plain callables that give one value per example.

They take no params and no keys, and noise is an argument, so each can be tested alone and used in
ordinary `nn.Module` code. Integer and half-precision inputs are computed in float32 or wider."""

from fnunsup.objectives.adversarial import gradient_penalty, minimax
from fnunsup.objectives.clustering import em_bound, kmeans_j, nearest_center
from fnunsup.objectives.contrastive import nt_xent
from fnunsup.objectives.denoising import noise_prediction
from fnunsup.objectives.discrepancy import mmd
from fnunsup.objectives.variational import elbo, gaussian_kl, log_likelihood

__all__ = [
    "elbo",
    "em_bound",
    "gaussian_kl",
    "gradient_penalty",
    "kmeans_j",
    "log_likelihood",
    "minimax",
    "mmd",
    "nearest_center",
    "noise_prediction",
    "nt_xent",
]
