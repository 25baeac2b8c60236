"""The net of a diffusion model, the usual ways to build it, and how it is called on a time and a condition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, nn, optim, tree
from fnunsup._numerics import float_dtype
from fnunsup.data import as_tensors
from fnunsup.data._features import feature_names
from fnunsup.models import _conditioning, _mirrors, _standard_units, noise_schedules
from fnunsup.models._standard_units import Units
from fnunsup.objectives.denoising import TARGETS
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.tree import Tree, summarized

COSINE = noise_schedules.cosine()
_FREQUENCIES = 16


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
    return checked(Model(net, (features,), schedule, target, classes, condition_size))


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
    channels, *size = _mirrors.row_shape(shape)
    net = nn.unet(channels, widths, context_size(classes, condition_size), axes=len(size), **layers)
    return checked(Model(net, tuple(shape), schedule, target, classes, condition_size))


def init(model: Model, key: Key, data: Tree) -> Params:
    """Fresh weights, and the units and range of the training `data`."""
    units = _standard_units.fit(examples(model, as_tensors(data), "data"))
    key = on_device_of(key, units)
    net, zero = model.net.init(key), torch.zeros((), dtype=torch.int64, device=key.device)
    return _columns.named(
        Params(net, optim.start_average(net), Buffers(units, zero, zero.clone())), feature_names(data)
    )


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
    return next((float_dtype(x) for x in tree.leaves(params.net) if x.is_floating_point()), torch.float32)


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


def examples(model: Model, data: Tree, name: str) -> Tensor:
    """The `x` of data that suits the model."""
    x = _conditioning.check(model, data, name)
    if x.shape[1:] != tuple(model.shape):
        raise ValueError(
            f"the model is for examples of shape {tuple(model.shape)}, but `{name}` is {tuple(x.shape)}; "
            "reshape the data, or build the model for its shape"
        )
    return x
