"""Denoising diffusion (Ho et al., 2020) and flow matching (Lipman et al., 2023).

A net learns to predict, from x_t = √ᾱ[t]·x0 + √(1 − ᾱ[t])·noise, the noise ("eps"), the data ("x0") or
√ᾱ·noise − √(1 − ᾱ)·x0 ("v"). With target "flow", x_t = (1 − t)·x0 + t·noise and it predicts noise − x0.
A sampler then walks from noise to data, using a moving average of the weights.

The model standardises each feature or channel by the training rows, so data can be in any units. The
metrics are "loss" and "val/loss", squared errors in those standard units.
"""

from functools import partial

import torch
from torch import Tensor

from fnunsup import _checks, objectives, optim, random
from fnunsup._numerics import Scalar
from fnunsup.data import as_tensors
from fnunsup.data._features import in_fitted_order
from fnunsup.models import _conditioning, _denoisers, _standard_units
from fnunsup.models._algorithms import with_average, with_check
from fnunsup.models._denoisers import Buffers, Model, Params, context_size, init, mlp, unet
from fnunsup.models._diffusion_sampling import denoiser, restore, sample, standardize
from fnunsup.models._standard_units import Units
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree

__all__ = [
    "Buffers",
    "Model",
    "Params",
    "Units",
    "algorithm",
    "context_size",
    "denoiser",
    "evaluate",
    "init",
    "loss",
    "mlp",
    "restore",
    "sample",
    "standardize",
    "unet",
]


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    *,
    min_snr: Scalar | None = None,
    condition_dropout: Scalar = 0.1,
) -> tuple[Tensor, Info, Tree]:
    """The training loss of each row at a random time, and the net's new state."""
    noise_key, net_key = random.split(on_device_of(key, batch))
    losses, net = _losses(model, params, params.net, batch, noise_key, net_key, min_snr, condition_dropout)
    return losses, {}, {"net": net}


def evaluate(model: Model, params: Params, key: Key, data: Tree) -> Info:
    """The unweighted loss of each row at a random time, with the averaged weights in inference mode."""
    data = as_tensors(in_fitted_order(data, params, "data"), "held_out")
    key = on_device_of(key, _denoisers.examples(model, data, "held_out"))
    return {"loss": _losses(model, params, _denoisers.weights(params, averaged=True), data, key)[0]}


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    min_snr: Scalar | None = None,
    condition_dropout: Scalar = 0.1,
    average: Scalar = 0.999,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """A step on the loss, weighted by `objectives.min_snr_weight` if `min_snr` gives its γ, and one of the average.

    A share `condition_dropout` of the rows lose their condition, which is what allows guidance. After n
    steps the average decays by min(`average`, n / (n + 9)), so it never holds the initial weights.
    """
    model = _denoisers.checked(model)
    _checks.within("condition_dropout", condition_dropout, 0, 1)
    _checks.within("average", average, 0, 1)
    if min_snr is not None:
        _checks.within("min_snr", min_snr, 0, open_low=True)

    def denoising(params: Params, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
        return loss(model, params, key, batch, min_snr=min_snr, condition_dropout=condition_dropout)

    def follow(params: Params, key: Key, batch: Tree) -> Params:
        units, steps, unconditional_steps = params.buffers
        moved = optim.moving_average(params.average, params.net, (steps.double() / (steps + 9)).clamp(max=average))
        return Params(params.net, moved, Buffers(units, steps + 1, unconditional_steps + (condition_dropout > 0)))

    descent = descend(denoising, None, optimizer, wrt="net", gradient=gradient, evaluate=partial(evaluate, model))
    both = with_average(descent, partial(init, model), follow)
    return with_check(both, lambda data: _denoisers.examples(model, data, "data"))


def _losses(
    model: Model,
    params: Params,
    net: Tree,
    batch: Tree,
    key: Key,
    net_key: Key | None = None,
    min_snr: Scalar | None = None,
    dropout: Scalar = 0.0,
) -> tuple[Tensor, Tree]:
    """The loss of each row at a random time with the weights `net`, and their new state."""
    if min_snr is not None and model.target == "flow":
        raise ValueError("`min_snr` weights the targets 'eps', 'x0' and 'v'; leave it out for a flow")
    time_key, noise_key, dropout_key = random.split(key, 3)
    x, vector = _conditioning.split(model, batch)
    x = _standard_units.standardized(params.buffers.units, x).to(_denoisers.dtype(params))
    noise = random.normal(noise_key, x.shape, dtype=x.dtype)
    if (vector := _denoisers.flagged(vector)) is not None:
        vector = torch.where(random.bernoulli(dropout_key, dropout, (len(x), 1)), 0, vector)

    def predict(x_t: Tensor, t: Tensor) -> Tensor:
        nonlocal net
        output, net = _denoisers.forward(model, net, x_t, t, vector, net_key)
        return output

    if model.target == "flow":
        t = random.uniform(time_key, len(x), dtype=x.dtype)
        return objectives.flow_matching(predict, x, t, noise), net
    schedule, t = model.schedule.to(x.device), random.randint(time_key, len(x), 0, len(model.schedule))
    losses = objectives.noise_prediction(predict, x, t, schedule, noise, target=model.target)
    if min_snr is not None:
        snr = schedule[t] / (1 - schedule[t])
        # Sampling starts where there is no signal, so that time must not go without weight.
        weights = torch.where(snr == 0, 1, objectives.min_snr_weight(snr, min_snr, target=model.target))
        losses = losses * weights.to(x.dtype)
    return losses, net
