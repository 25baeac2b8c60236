"""The networks of a GAN, the usual ways to build them, and sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, nn, random
from fnunsup.models import _conditioning, _mirrors
from fnunsup.models._inputs import (
    blockwise,
)
from fnunsup.nn.net import Layer
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.tree import Tree, summarized

_LEAKY = nn.leaky_relu(0.2)


class Model(NamedTuple):
    """The generator maps `latent` standard normals to a row, and the critic maps a row to one logit.

    Attributes:
        divide_by: Each batch is divided by it, so that uint8 images need no float copy: use 255.
        classes, condition_size: With either, data is `(x, condition)`, and each net gets `(input, vector)`.
    """

    generator: nn.Net
    critic: nn.Net
    latent: int
    divide_by: float = 1
    classes: int = 0
    condition_size: int = 0


@summarized
class Params(NamedTuple):
    """If training averages the generator, `average` holds that "generator" and the number of "steps" in it."""

    generator: Tree
    critic: Tree
    average: Tree = ()


def init(model: Model, key: Key) -> Params:
    generator_key, critic_key = random.split(key)
    return Params(model.generator.init(generator_key), model.critic.init(critic_key))


def mlp(
    features: int,
    hidden: Sequence[int],
    latent: int,
    *,
    output: Layer | None = None,
    spectral_norm: bool = False,
    **options: Any,
) -> Model:
    """An MLP generator and its mirror image as the critic.

    `output` ends the generator, as `nn.sigmoid` does for data in [0, 1]. `spectral_norm` applies to the
    critic. `options` are fields of `Model`, and options of `nn.mlp`.
    """
    layers = {name: options.pop(name) for name in list(options) if name not in Model._fields}
    layers.setdefault("activation", _LEAKY)
    model, extra = _without_nets(latent, options)
    features, hidden = _checks.count("features", features), _checks.widths("hidden", hidden)
    generator = nn.mlp([latent + extra, *hidden, features], **layers)
    return _with_nets(model, generator, nn.mlp([features + extra, *hidden[::-1], 1], **layers), output, spectral_norm)


def cnn(
    shape: Sequence[int],
    channels: Sequence[int],
    latent: int,
    *,
    output: Layer | None = None,
    spectral_norm: bool = False,
    activation: Layer = _LEAKY,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Model:
    """A critic whose convolutions halve the size for each of `channels`, and its mirror image as the generator.

    `shape` is (channels, height, width) or (channels, time). The rest is as in `mlp`.
    """
    model, extra = _without_nets(latent, options)
    own, *size = _mirrors.row_shape(shape)
    critic = _mirrors.down([own + extra, *size], channels, 1, activation, dtype)
    generator = _mirrors.up(latent + extra, channels, shape, activation, dtype)
    return _with_nets(model, generator, critic, output, spectral_norm)


@_columns.matched("params", "condition")
def sample(model: Model, params: Params, key: Key, n: int, condition: Any = None, *, averaged: bool = True) -> Tensor:
    """`n` rows, from the averaged generator if there is one and `averaged` is left on.

    `condition` is a class or vector for each sample, or one for all.
    """
    key = on_device_of(key, params)
    vector = _conditioning.for_rows(model, condition, _checks.count("n", n), key.device)
    return generate(model, averaged_generator(params) if averaged else params.generator, key, n, vector)


def averaged_generator(params: Params) -> Tree:
    """The generator itself if training kept no average."""
    return params.average["generator"] if params.average else params.generator


def generate(model: Model, generator: Tree, key: Key, n: int, vector: Tensor | None) -> Tensor:
    noise = random.normal(key, (n, model.latent))
    return blockwise(lambda *own: _conditioning.forward(model.generator, generator, *own)[0], noise, vector)


def _without_nets(latent: int, fields: dict[str, Any]) -> tuple[Model, int]:
    """The checked settings, and the length of the condition's vector."""
    model = Model(nn.sequential(), nn.sequential(), _checks.count("latent", latent), **fields)
    return model, _conditioning.width(model.classes, model.condition_size)


def _with_nets(model: Model, generator: nn.Net, critic: nn.Net, output: Layer | None, spectral_norm: bool) -> Model:
    generator = generator if output is None else nn.sequential(generator, output)
    critic = nn.spectral_norm(critic) if spectral_norm else critic
    if model.classes or model.condition_size:
        generator, critic = nn.conditional(generator), nn.conditional(critic)
    return model._replace(generator=generator, critic=critic)
