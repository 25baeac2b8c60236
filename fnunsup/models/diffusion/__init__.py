"""Denoising diffusion (Ho et al., 2020) and flow matching (Lipman et al., 2023).

A net learns to predict, from x_t = √ᾱ[t]·x0 + √(1 − ᾱ[t])·noise, the noise ("eps"), the data ("x0") or
√ᾱ·noise − √(1 − ᾱ)·x0 ("v"). With target "flow", x_t = (1 − t)·x0 + t·noise and it predicts noise − x0.
One of the `samplers` then goes from noise to data, using a moving average of the weights.

The model standardises each feature or channel by the training rows, so data can be in any units. The
metrics are "loss" and "val/loss", squared errors in those standard units. In flattened images, no pixel is scaled
by less than an eighth of the range from black to white. A column that spans under 1/512 of that range is not
taken for a pixel, and keeps its own scale.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 2)), mlp(2, [16])
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), x, steps=3, progress=False)
>>> sample(model, run.params, key, 5, steps=10).shape
torch.Size([5, 2])
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, nn, objectives, optim, random, tree
from fnunsup._numerics import Scalar, float_dtype
from fnunsup.data._features import feature_names, in_fitted_order
from fnunsup.data.arrays import as_tensors, to_tensor
from fnunsup.models import noise_schedules, samplers
from fnunsup.models._shared import conditioning, convnets
from fnunsup.models._shared.inputs import blockwise, rows_at_once, with_check
from fnunsup.models.diffusion import conditions, standard_units, timesteps
from fnunsup.models.diffusion.conditions import Condition
from fnunsup.models.diffusion.standard_units import Units
from fnunsup.objectives.denoising import TARGETS
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = [
    "Buffers",
    "Model",
    "Params",
    "Units",
    "algorithm",
    "context_size",
    "denoiser",
    "evaluate",
    "from_diffusers",
    "init",
    "loss",
    "mlp",
    "restore",
    "sample",
    "standardize",
    "unet",
]

_COSINE = noise_schedules.cosine()
_TOKEN_VALUES = 16  # that take as much memory in a net as one value of an example does
# The first of each kind is the default.
_SAMPLERS: dict[str, Any] = {"dpm_solver": samplers.dpm_solver, "ddim": samplers.ddim, "ddpm": samplers.ddpm}
_FLOW_SAMPLERS: dict[str, Any] = {"midpoint": samplers.midpoint, "euler": samplers.euler}


class Model(NamedTuple):
    """`net` maps the pair `(x_t, context)` to a prediction of `target`, in the `shape` of one example.

    The context is [rows, `context_size(...)`]: a sinusoidal embedding of the time, then any class or vector.

    Attributes:
        schedule: ᾱ at each time; see `noise_schedules`.
        target: "v", "eps" or "x0", or "flow" for flow matching, which does not use the schedule.
        classes, condition_size: With either, data is `(x, condition)`.
        token_size: With this instead, the condition is a padded sequence, such as a text: `(tokens, mask)`, as in
            `nn.cross_attention`. The net then gets `(x_t, context, tokens, mask)`, with zeros for padding.
    """

    net: nn.Net
    shape: tuple[int, ...]
    schedule: Tensor = _COSINE
    target: str = "v"
    classes: int = 0
    condition_size: int = 0
    token_size: int = 0


class Buffers(NamedTuple):
    """The units of the training data, and counts of the training steps."""

    units: Units
    steps: Tensor
    unconditional_steps: Tensor  # those in which conditions were dropped, as guidance needs


@summarized
class Params(NamedTuple):
    """The weights that are trained, their moving average, and what is known of the data and the training."""

    net: Tree
    average: Tree
    buffers: Buffers


def mlp(
    features: int,
    hidden: Sequence[int],
    *,
    schedule: Tensor = _COSINE,
    target: str = "v",
    classes: int = 0,
    condition_size: int = 0,
    token_size: int = 0,
    **layers: Any,
) -> Model:
    """A model of rows.

    Args:
        features: The width of a row.
        hidden: The widths of the hidden layers.
        schedule, target, classes, condition_size, token_size: As in `Model`.
        **layers: Options of `nn.modulated_mlp`.
    """
    net = nn.modulated_mlp(features, hidden, context_size(classes, condition_size), token_size=token_size, **layers)
    return _checked(Model(net, (features,), schedule, target, classes, condition_size, token_size))


def unet(
    shape: Sequence[int],
    widths: Sequence[int],
    *,
    schedule: Tensor = _COSINE,
    target: str = "v",
    classes: int = 0,
    condition_size: int = 0,
    token_size: int = 0,
    **layers: Any,
) -> Model:
    """A model of images or signals.

    Args:
        shape: That of one example, (channels, height, width) or (channels, time).
        widths: The number of channels at each level of the U-Net.
        schedule, target, classes, condition_size, token_size: As in `Model`.
        **layers: Options of `nn.unet`.
    """
    channels, *size = convnets.row_shape(shape)
    context = context_size(classes, condition_size)
    net = nn.unet(channels, widths, context, axes=len(size), token_size=token_size, **layers)
    return _checked(Model(net, tuple(shape), schedule, target, classes, condition_size, token_size))


def from_diffusers(
    net: nn.Net, shape: Sequence[int], *, schedule: Tensor = _COSINE, target: str = "v", classes: int = 0
) -> Model:
    """A model whose denoiser takes `(x, timesteps)`, as the `UNet2DModel` of diffusers does.

    A timestep is an index into the schedule, or for a flow 1,000 times the time.

    Args:
        net: Such as `nn.from_module(build_unet, output="sample")`.
        shape, schedule, target: As in `Model`.
        classes: With these, the net also gets each row's class, or `classes` for a row whose class is dropped. So
            build the U-Net with `num_class_embeds=classes + 1`.
    """
    if not isinstance(net, nn.Net):
        raise TypeError(
            f"`net` must be a Net, such as fu.nn.from_module(unet, output='sample'), not {type(net).__name__}"
        )
    model = _checked(Model(net, shape, schedule, target, classes))  # type: ignore[arg-type]
    return model._replace(net=timesteps.with_timesteps(net, None if target == "flow" else len(schedule), classes))


def context_size(classes: int = 0, condition_size: int = 0) -> int:
    """The length of the vector that a denoiser's net gets beside x_t.

    Args:
        classes, condition_size: As in `Model`.
    """
    width = conditioning.width(classes, condition_size)
    return 2 * timesteps.FREQUENCIES + (width + 1 if width else 0)


def init(model: Model, key: Key, data: Tree) -> Params:
    """Fresh weights, and the units and range of the data.

    Args:
        data: The training examples, or `(x, condition)` for a conditional model.
    """
    units = standard_units.fit(_examples(model, as_tensors(data), "data"))
    key = on_device_of(key, units)
    net, zero = model.net.init(key), torch.zeros((), dtype=torch.int64, device=key.device)
    return _columns.named(
        Params(net, optim.start_average(net), Buffers(units, zero, zero.clone())), feature_names(data)
    )


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    *,
    min_snr: Scalar | None = None,
    condition_dropout: Scalar = 0.1,
) -> tuple[Tensor, Info, Tree]:
    """The training loss of each row at a random time, and the net's new state.

    Args:
        batch: The examples, or `(x, condition)` for a conditional model.
        min_snr, condition_dropout: As in `algorithm`.
    """
    noise_key, net_key = random.split(on_device_of(key, batch))
    losses, net = _losses(model, params, params.net, batch, noise_key, net_key, min_snr, condition_dropout)
    return losses, {}, {"net": net}


def evaluate(model: Model, params: Params, key: Key, data: Tree) -> Info:
    """The unweighted loss of each row at a random time, with the averaged weights in inference mode.

    Args:
        data: The examples, or `(x, condition)` for a conditional model.
    """
    data = as_tensors(in_fitted_order(data, params, "data"), "held_out")
    key = on_device_of(key, _examples(model, data, "held_out"))
    return {"loss": _losses(model, params, _weights(params, averaged=True), data, key)[0]}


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
    x, condition = conditions.split(model, batch)
    x = standard_units.standardized(params.buffers.units, x).to(_dtype(params))
    noise = random.normal(noise_key, x.shape, dtype=x.dtype)
    if condition := conditions.flagged(condition):
        condition = conditions.dropped(condition, random.bernoulli(dropout_key, dropout, (len(x), 1)))

    def predict(x_t: Tensor, t: Tensor) -> Tensor:
        nonlocal net
        output, net = _forward(model, net, x_t, t, condition, net_key)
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


def _forward(
    model: Model, net: Tree, x: Tensor, t: Tensor, condition: Condition, key: Key | None
) -> tuple[Tensor, Tree]:
    """The net's prediction and its new state. `t` is an index into the schedule, or for a flow a time in [0, 1]."""
    progress = t.to(x.dtype) if model.target == "flow" else (t + 1).to(x.dtype) / len(model.schedule)
    time = timesteps.embedded(progress)
    if model.token_size:
        inputs: Any = x, torch.cat(time, 1), condition[0].to(x.dtype), condition[1]
        return nn.forward(model.net, net, inputs, key)
    context = torch.cat([*time, *(vector.to(x.dtype) for vector in condition)], 1)
    return conditioning.forward(model.net, net, x, context, key)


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
    """New examples, in the units of the data.

    Args:
        n: How many.
        condition, guidance, averaged: As in `denoiser`.
        sampler: "dpm_solver" (the default), "ddim" or "ddpm"; for a flow, "midpoint" (the default) or "euler".
            Or a function like those in `samplers`.
        clip: Keep the samples within the range of the training rows.
        **options: Those of the sampler: `steps`, and DDIM's `eta`.
    """
    model, units, dtype = _checked(model), params.buffers.units, _dtype(params)
    if not isinstance(clip, bool):
        raise TypeError(f"`clip` must be True or False, not {clip!r}; the range is that of the training rows")
    solve = sampler if callable(sampler) else _named_sampler(model, sampler)
    denoise = denoiser(model, params, condition, guidance=guidance, averaged=averaged)
    key, shape = on_device_of(key, units), (_checks.count("n", n), *model.shape)
    ends = tuple(standard_units.standardized(units, end) for end in (units.low, units.high))
    options["clip"] = ends if clip else None
    if model.target == "flow":
        x = restore(params, solve(denoise, key, shape, **options))
    else:
        x = restore(params, solve(denoise, model.schedule, key, shape, target=model.target, **options))
    # Changing units rounds, and a pixel of −1e-8 is no longer a probability.
    return x.clamp(units.low.to(dtype), units.high.to(dtype)) if clip else x


@_columns.matched("params", "condition")
def denoiser(
    model: Model, params: Params, condition: Any = None, *, guidance: Scalar = 1.0, averaged: bool = True
) -> samplers.Denoise:
    """The plain `denoise(x_t, t)` that samplers and objectives take. It works in standard units.

    Args:
        condition: For a conditional model, a class, a vector or `(tokens, mask)` for each row, or one for all.
        guidance: The scale of classifier-free guidance; see `samplers.guided`. At 0 no condition is needed.
        averaged: Use the moving average of the weights, and not the latest ones.
    """
    net, buffers = _weights(params, averaged), params.buffers
    is_conditional = conditions.is_conditional(model)

    def predict(x: Tensor, t: Tensor, *given: Tensor) -> Tensor:
        return _forward(model, net, x, t, given, None)[0]

    def conditional(x: Tensor, t: Tensor) -> Tensor:
        given = conditions.for_rows(model, condition, x)
        token_values = given[0].shape[1:].numel() if model.token_size else 0
        return blockwise(predict, x, t, *given, rows=rows_at_once(x.shape[1:].numel() + token_values // _TOKEN_VALUES))

    def unconditional(x: Tensor, t: Tensor) -> Tensor:
        return blockwise(predict, x, t, *conditions.absent(model, x))

    fixed = None if isinstance(guidance, Tensor) else guidance
    if fixed == 1:
        return conditional
    if not is_conditional:
        raise ValueError("`guidance` needs a conditional model, with `classes`, `condition_size` or `token_size`")
    never_dropped = (buffers.steps > 0) & (buffers.unconditional_steps == 0)
    if _checks.anywhere(never_dropped & (guidance != 1)):
        raise ValueError("`guidance` other than 1 needs a model that was trained with `condition_dropout` above 0")
    return unconditional if fixed == 0 else samplers.guided(conditional, unconditional, guidance)


@_columns.matched("params", "x")
def standardize(params: Params, x: Any) -> Tensor:
    """Data in the standard units in which `denoiser` works.

    Args:
        x: The examples, in the units of the training data.
    """
    return standard_units.standardized(params.buffers.units, as_tensors(x, "x")).to(_dtype(params))


def restore(params: Params, z: Tensor) -> Tensor:
    """The inverse of `standardize`.

    Args:
        z: Examples in standard units.
    """
    return standard_units.restored(params.buffers.units, to_tensor(z, "z")).to(_dtype(params))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    min_snr: Scalar | None = None,
    condition_dropout: Scalar = 0.1,
    average: Scalar = 0.999,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """A gradient step on `loss`, and then a step of the moving average of the weights.

    Args:
        optimizer: One of `fu.optim`.
        min_snr: The γ of `objectives.min_snr_weight`, by which the loss is then weighted.
        condition_dropout: The share of the rows that lose their condition. Guidance needs it above 0.
        average: The decay of the average. After n steps it is at most n / (n + 9), so the initial weights have
            no share in the average.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> training = algorithm(mlp(4, [8], classes=2), fu.optim.adam(), min_snr=5.0)
    >>> sorted(fu.unroll(fu.random.key(0), training, (torch.eye(4), torch.tensor([0, 0, 1, 1])), steps=1)[1])
    ['loss']
    """
    model = _checked(model)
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

    both = alternate(
        partial(init, model),
        descent=descend(denoising, None, optimizer, wrt="net", gradient=gradient),
        average=map_params(follow),
        prefix=False,
        evaluate=partial(evaluate, model),
    )
    return with_check(both, lambda data: _examples(model, data, "data"))


def _named_sampler(model: Model, name: str | None) -> Callable[..., Tensor]:
    known = _FLOW_SAMPLERS if model.target == "flow" else _SAMPLERS
    name = name or next(iter(known))
    _checks.choice("sampler", name, known)
    return known[name]


def _weights(params: Params, averaged: bool) -> Tree:
    """The average is kept in float32 at least, and is used in the dtype of the net."""
    return tree.map(lambda mean, net: mean.to(net.dtype), params.average, params.net) if averaged else params.net


def _dtype(params: Params) -> torch.dtype:
    """The dtype of noisy data: the net's, but float32 at least."""
    return next((float_dtype(x) for x in tree.leaves(params.net) if x.is_floating_point()), torch.float32)


def _checked(model: Model) -> Model:
    _checks.choice("target", model.target, (*TARGETS, "flow"))
    if not isinstance(model.shape, tuple | list) or not model.shape:
        raise TypeError(f"`shape` must be that of one example, such as (64,) or (1, 8, 8), not {model.shape!r}")
    conditions.is_conditional(model)
    noise_schedules.checked(model.schedule, model.target)
    return model._replace(shape=tuple(_checks.count("shape", size) for size in model.shape))


def _examples(model: Model, data: Tree, name: str) -> Tensor:
    """The `x` of `data`, or an error if the data does not suit the model."""
    x = conditions.check(model, data, name)
    if x.shape[1:] != tuple(model.shape):
        raise ValueError(
            f"the model is for examples of shape {tuple(model.shape)}, but `{name}` is {tuple(x.shape)}; "
            "reshape the data, or build the model for its shape"
        )
    return x
