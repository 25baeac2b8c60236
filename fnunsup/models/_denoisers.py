"""A diffusion model and its params, how its net is called on a time and a condition, and its loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, nn, objectives, random, tree
from fnunsup._numerics import Scalar, widen
from fnunsup.models import _conditioning, _standard_units, noise_schedules
from fnunsup.models._standard_units import Units
from fnunsup.objectives.denoising import TARGETS
from fnunsup.random import Key
from fnunsup.tree import Tree, summarized

COSINE = noise_schedules.cosine()
_FREQUENCIES = 16
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 1 << 11, 1 << 18


class Model(NamedTuple):
    """`net` maps the pair `(x_t, context)` to a prediction of `target`, in the `shape` of one example.

    The context is [rows, `context_size(...)`]: waves of the time, then any condition. `target` is "v",
    "eps" or "x0", or "flow" for flow matching, which does not use the `schedule`.
    """

    net: nn.Net
    shape: tuple[int, ...]
    schedule: Tensor = COSINE
    target: str = "v"
    classes: int = 0
    condition_size: int = 0


class Buffers(NamedTuple):
    units: Units
    steps: Tensor
    unconditional_steps: Tensor  # those in which conditions were dropped, as guidance needs


@summarized
class Params(NamedTuple):
    """The weights that are trained, their moving average, and what is known of the data and the training."""

    net: Tree
    average: Tree
    buffers: Buffers


def context_size(classes: int = 0, condition_size: int = 0) -> int:
    """The length of the vector that a denoiser's net gets beside x_t."""
    width = _conditioning.width(classes, condition_size)
    return 2 * _FREQUENCIES + (width + 1 if width else 0)


def checked(model: Model) -> Model:
    _checks.choice("target", model.target, (*TARGETS, "flow"))
    if not isinstance(model.shape, tuple | list) or not model.shape:
        raise TypeError(f"`shape` must be that of one example, such as (64,) or (1, 8, 8), not {model.shape!r}")
    _conditioning.width(model.classes, model.condition_size)
    noise_schedules.checked(model.schedule, model.target)
    return model._replace(shape=tuple(_checks.count("shape", size) for size in model.shape))


def weights(params: Params, averaged: bool) -> Tree:
    """The average is kept in float32 at least, and is used in the dtype of the net."""
    return tree.map(lambda mean, net: mean.to(net.dtype), params.average, params.net) if averaged else params.net


def dtype(params: Params) -> torch.dtype:
    """That of noisy data: the net's, but float32 at least."""
    return next((widen(x).dtype for x in tree.leaves(params.net) if x.is_floating_point()), torch.float32)


def flagged(vector: Tensor | None) -> Tensor | None:
    """Conditions with a 1 appended, so that all zeros can mean none, even where 0 is a condition."""
    return None if vector is None else torch.cat([vector, torch.ones_like(vector[:, :1])], 1)


def forward(
    model: Model, net: Tree, x: Tensor, t: Tensor, vector: Tensor | None, key: Key | None
) -> tuple[Tensor, Tree]:
    """The net's prediction at the objective's `t`, and its new state."""
    progress = t.to(x.dtype) if model.target == "flow" else (t + 1).to(x.dtype) / len(model.schedule)
    angles = progress[:, None] * torch.logspace(0, 2, _FREQUENCIES, dtype=x.dtype, device=x.device)
    context = [angles.sin(), angles.cos(), *([] if vector is None else [vector.to(x.dtype)])]
    return _conditioning.forward(model.net, net, x, torch.cat(context, 1), key)


def in_chunks(model: Model, net: Tree, x: Tensor, t: Tensor, vector: Tensor | None) -> Tensor:
    """The net's prediction in inference mode, with activations for a bounded number of rows at a time."""
    size = chunk_size(math.prod(model.shape))
    parts = [slice(start, start + size) for start in range(0, len(x), size)]
    return torch.cat([forward(model, net, x[i], t[i], None if vector is None else vector[i], None)[0] for i in parts])


def chunk_size(values_per_row: int) -> int:
    return max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // values_per_row))


def loss(
    model: Model,
    params: Params,
    net: Tree,
    batch: Tree,
    min_snr: Scalar | None,
    dropout: Scalar,
    key: Key,
    net_key: Key | None,
) -> tuple[Tensor, Tree]:
    """The loss of each row at a random time with the weights `net`, and their new state."""
    if min_snr is not None and model.target == "flow":
        raise ValueError("`min_snr` weights the targets 'eps', 'x0' and 'v'; leave it out for a flow")
    time_key, noise_key, dropout_key = random.split(key, 3)
    x, vector = _conditioning.split(model, batch)
    x = _standard_units.standardized(params.buffers.units, x).to(dtype(params))
    noise = random.normal(noise_key, x.shape, dtype=x.dtype)
    if (vector := flagged(vector)) is not None:
        vector = torch.where(random.bernoulli(dropout_key, dropout, (len(x), 1)), 0, vector)

    def predict(x_t: Tensor, t: Tensor) -> Tensor:
        nonlocal net
        output, net = forward(model, net, x_t, t, vector, net_key)
        return output

    if model.target == "flow":
        t = random.uniform(time_key, len(x), dtype=x.dtype)
        return objectives.flow_matching(predict, x, t, noise), net
    schedule, t = model.schedule.to(x.device), random.randint(time_key, len(x), 0, len(model.schedule))
    losses = objectives.noise_prediction(predict, x, t, schedule, noise, target=model.target)
    if min_snr is not None:
        losses = losses * objectives.min_snr_weight(schedule[t] / (1 - schedule[t]), min_snr, target=model.target).to(
            x.dtype
        )
    return losses, net


def examples(model: Model, data: Tree, name: str) -> Tensor:
    """The `x` of data that suits the model."""
    x = _conditioning.check(model, data, name)
    if x.shape[1:] != tuple(model.shape):
        raise ValueError(
            f"the model is for examples of shape {tuple(model.shape)}, but `{name}` is {tuple(x.shape)}; "
            "reshape the data, or build the model for its shape"
        )
    return x
