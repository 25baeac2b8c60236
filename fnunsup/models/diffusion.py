"""Denoising diffusion (Ho et al., 2020) and flow matching (Lipman et al., 2023).

A net learns to predict, from x_t = √ᾱ[t]·x0 + √(1 − ᾱ[t])·noise, the noise ("eps"), the data ("x0") or
√ᾱ·noise − √(1 − ᾱ)·x0 ("v"). With target "flow", x_t = (1 − t)·x0 + t·noise and it predicts noise − x0.
A sampler then walks from noise to data, using a moving average of the weights.

The model standardises each feature or channel by the training rows, so data can be in any units. The
metrics are "loss" and "val/loss", squared errors in those standard units.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup._numerics import Scalar
from fnunsup.data import as_tensors
from fnunsup.models import _conditioning, _denoisers, _standard_units, samplers
from fnunsup.models._algorithms import with_average
from fnunsup.models._denoisers import COSINE, Buffers, Model, Params, context_size
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.step import on_device_of
from fnunsup.tree import Tree

_SAMPLERS: dict[str, Any] = {"dpm_solver": samplers.dpm_solver, "ddim": samplers.ddim, "ddpm": samplers.ddpm}
_FLOW_SAMPLERS: dict[str, Any] = {"midpoint": samplers.midpoint, "euler": samplers.euler}


def mlp(
    features: int,
    hidden: Sequence[int],
    *,
    schedule: Tensor = COSINE,
    target: str = "v",
    classes: int = 0,
    condition_size: int = 0,
    **layers: Any,
) -> Model:
    """A model of rows. `layers` are options of `nn.modulated_mlp`."""
    net = nn.modulated_mlp(features, hidden, context_size(classes, condition_size), **layers)
    return _denoisers.checked(Model(net, (features,), schedule, target, classes, condition_size))


def unet(
    shape: Sequence[int],
    widths: Sequence[int],
    *,
    schedule: Tensor = COSINE,
    target: str = "v",
    classes: int = 0,
    condition_size: int = 0,
    **layers: Any,
) -> Model:
    """A model of images or signals of one `shape`. `layers` are options of `nn.unet`."""
    if not isinstance(shape, Sequence) or len(shape) not in (2, 3):
        raise ValueError(f"`shape` must be (channels, height, width) or (channels, time), not {shape}")
    net = nn.unet(shape[0], widths, context_size(classes, condition_size), axes=len(shape) - 1, **layers)
    return _denoisers.checked(Model(net, tuple(shape), schedule, target, classes, condition_size))


def init(model: Model, key: Key, data: Tree) -> Params:
    """Fresh weights, and the units and range of the training `data`."""
    units = _standard_units.fit(_denoisers.examples(model, as_tensors(data), "data"))
    key = on_device_of(key, units)
    net, zero = model.net.init(key), torch.zeros((), dtype=torch.int64, device=key.device)
    return Params(net, optim.start_average(net), Buffers(units, zero, zero.clone()))


def standardize(params: Params, x: Any) -> Tensor:
    """Data in the standard units in which `denoiser` works."""
    return _standard_units.standardized(params.buffers.units, as_tensors(x, "x")).to(_denoisers.dtype(params))


def restore(params: Params, z: Tensor) -> Tensor:
    """The inverse of `standardize`."""
    return _standard_units.restored(params.buffers.units, z).to(_denoisers.dtype(params))


def denoiser(
    model: Model, params: Params, condition: Any = None, *, guidance: Scalar = 1.0, averaged: bool = True
) -> samplers.Denoise:
    """The plain `denoise(x_t, t)` that samplers and objectives take. It works in standard units.

    `condition` is one for each row, or one for all. With `guidance` 0 it is not needed.
    """
    net, buffers = _denoisers.weights(params, averaged), params.buffers
    width = _conditioning.width(model.classes, model.condition_size)

    def conditional(x: Tensor, t: Tensor) -> Tensor:
        vector = _conditioning.for_rows(model, condition, len(x), x.device)
        return _denoisers.in_chunks(model, net, x, t, _denoisers.flagged(vector))

    def unconditional(x: Tensor, t: Tensor) -> Tensor:
        return _denoisers.in_chunks(model, net, x, t, x.new_zeros(len(x), width + 1))

    fixed = None if isinstance(guidance, Tensor) else guidance
    if fixed == 1:
        return conditional
    if not width:
        raise ValueError("`guidance` needs a conditional model; build it with `classes` or `condition_size`")
    if (
        _checks.readable()
        and _checks.plain((buffers.steps > 0) & (buffers.unconditional_steps == 0) & (guidance != 1)).any()
    ):
        raise ValueError("`guidance` other than 1 needs a model that was trained with `condition_dropout` above 0")
    return unconditional if fixed == 0 else samplers.guided(conditional, unconditional, guidance)


def sample(
    model: Model,
    params: Params,
    key: Key,
    n: int,
    condition: Any = None,
    *,
    sampler: str | Callable[..., Tensor] | None = None,
    guidance: Scalar = 1.0,
    clip: bool = True,
    averaged: bool = True,
    **options: Any,
) -> Tensor:
    """`n` samples in the units of the data and, if `clip`, within the range of the training rows.

    `sampler` is "dpm_solver" (the default), "ddim" or "ddpm"; for a flow, "midpoint" (the default) or "euler";
    or a function like those in `samplers`. `options` go to it: `steps`, and DDIM's `eta`.
    """
    model, units, dtype = _denoisers.checked(model), params.buffers.units, _denoisers.dtype(params)
    if not isinstance(clip, bool):
        raise TypeError(f"`clip` must be True or False, not {clip!r}; the range is that of the training rows")
    if not callable(sampler):
        known = _FLOW_SAMPLERS if model.target == "flow" else _SAMPLERS
        _checks.choice("sampler", sampler := sampler or next(iter(known)), known)
    walk = sampler if callable(sampler) else known[sampler]
    denoise = denoiser(model, params, condition, guidance=guidance, averaged=averaged)
    key, shape = on_device_of(key, units), (_checks.count("n", n), *model.shape)
    options["clip"] = (
        tuple(_standard_units.standardized(units, end) for end in (units.low, units.high)) if clip else None
    )
    if model.target == "flow":
        x = restore(params, walk(denoise, key, shape, **options))
    else:
        x = restore(params, walk(denoise, model.schedule, key, shape, target=model.target, **options))
    # Changing units rounds, and a pixel of −1e-8 is no longer a probability.
    return x.clamp(units.low.to(dtype), units.high.to(dtype)) if clip else x


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    *,
    min_snr: Scalar | None = None,
    condition_dropout: Scalar = 0.0,
) -> tuple[Tensor, Info, Tree]:
    """The training loss of each row at a random time, and the net's new state."""
    key = on_device_of(key, batch)
    losses, net = _denoisers.loss(model, params, params.net, batch, min_snr, condition_dropout, *random.split(key))
    return losses, {}, {"net": net}


def evaluate(model: Model, params: Params, key: Key, data: Tree) -> Info:
    """The unweighted loss of each row at a random time, with the averaged weights in inference mode."""
    data = as_tensors(data, "held_out")
    key = on_device_of(key, _denoisers.examples(model, data, "held_out"))
    return {"loss": _denoisers.loss(model, params, _denoisers.weights(params, True), data, None, 0.0, key, None)[0]}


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

    descent = descend(denoising, None, optimizer, wrt="net", gradient=gradient)
    parts = with_average(descent, lambda key, data: init(model, key, data), follow)

    def start(key: Key, data: Tree, params: Params | None = None) -> State:
        _denoisers.examples(model, data, "data")
        return parts.init(key, data, params)

    return parts._replace(init=start, evaluate=lambda params, key, data: evaluate(model, params, key, data))
