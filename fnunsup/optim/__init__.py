"""Optimizers as pure functions. Every rate may be a number, a tensor with a value per run, or a schedule."""

from fnunsup.optim.averaging import moving_average, start_average
from fnunsup.optim.optimizer import Optimizer, apply_updates, chain, clip_by_global_norm, clip_by_value
from fnunsup.optim.parts import partition, reset_moments
from fnunsup.optim.rules import adam, adamw, lars, muon, rmsprop, sgd
from fnunsup.optim.schedules import Schedule, cosine, linear, warmup, warmup_cosine

__all__ = [
    "Optimizer",
    "Schedule",
    "adam",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine",
    "lars",
    "linear",
    "moving_average",
    "muon",
    "partition",
    "reset_moments",
    "rmsprop",
    "sgd",
    "start_average",
    "warmup",
    "warmup_cosine",
]
