"""What a trained diffusion model is used for: its denoiser as a plain function, and samples."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import Scalar
from fnunsup.data import as_tensors
from fnunsup.models import _conditioning, _denoisers, _standard_units, samplers
from fnunsup.models._denoisers import Model, Params
from fnunsup.models._inputs import blockwise
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of

_SAMPLERS: dict[str, Any] = {"dpm_solver": samplers.dpm_solver, "ddim": samplers.ddim, "ddpm": samplers.ddpm}
_FLOW_SAMPLERS: dict[str, Any] = {"midpoint": samplers.midpoint, "euler": samplers.euler}


@_columns.matched("params", "x")
def standardize(params: Params, x: Any) -> Tensor:
    """Data in the standard units in which `denoiser` works."""
    return _standard_units.standardized(params.buffers.units, as_tensors(x, "x")).to(_denoisers.dtype(params))


def restore(params: Params, z: Tensor) -> Tensor:
    """The inverse of `standardize`."""
    return _standard_units.restored(params.buffers.units, z).to(_denoisers.dtype(params))


@_columns.matched("params", "condition")
def denoiser(
    model: Model, params: Params, condition: Any = None, *, guidance: Scalar = 1.0, averaged: bool = True
) -> samplers.Denoise:
    """The plain `denoise(x_t, t)` that samplers and objectives take. It works in standard units.

    `condition` is one for each row, or one for all. With `guidance` 0 it is not needed.
    """
    net, buffers = _denoisers.weights(params, averaged), params.buffers
    width = _conditioning.width(model.classes, model.condition_size)

    def predict(x: Tensor, t: Tensor, vector: Tensor | None) -> Tensor:
        return _denoisers.forward(model, net, x, t, vector, None)[0]

    def conditional(x: Tensor, t: Tensor) -> Tensor:
        vector = _conditioning.for_rows(model, condition, len(x), x.device)
        return blockwise(predict, x, t, _denoisers.flagged(vector))

    def unconditional(x: Tensor, t: Tensor) -> Tensor:
        return blockwise(predict, x, t, x.new_zeros(len(x), width + 1))

    fixed = None if isinstance(guidance, Tensor) else guidance
    if fixed == 1:
        return conditional
    if not width:
        raise ValueError("`guidance` needs a conditional model; build it with `classes` or `condition_size`")
    never_dropped = (buffers.steps > 0) & (buffers.unconditional_steps == 0)
    if _checks.anywhere(never_dropped & (guidance != 1)):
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
    walk = sampler if callable(sampler) else _named_sampler(model, sampler)
    denoise = denoiser(model, params, condition, guidance=guidance, averaged=averaged)
    key, shape = on_device_of(key, units), (_checks.count("n", n), *model.shape)
    ends = tuple(_standard_units.standardized(units, end) for end in (units.low, units.high))
    options["clip"] = ends if clip else None
    if model.target == "flow":
        x = restore(params, walk(denoise, key, shape, **options))
    else:
        x = restore(params, walk(denoise, model.schedule, key, shape, target=model.target, **options))
    # Changing units rounds, and a pixel of −1e-8 is no longer a probability.
    return x.clamp(units.low.to(dtype), units.high.to(dtype)) if clip else x


def _named_sampler(model: Model, name: str | None) -> Callable[..., Tensor]:
    """The default is the first of its kind."""
    known = _FLOW_SAMPLERS if model.target == "flow" else _SAMPLERS
    name = name or next(iter(known))
    _checks.choice("sampler", name, known)
    return known[name]
