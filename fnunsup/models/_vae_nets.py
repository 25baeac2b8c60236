"""The networks of a VAE, and the usual ways to build them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, nn, random
from fnunsup._numerics import Scalar
from fnunsup.models import _conditioning, _mirrors
from fnunsup.nn.net import Layer
from fnunsup.objectives.variational import LIKELIHOODS, Likelihood
from fnunsup.random import Key
from fnunsup.tree import Tree, summarized


class Model(NamedTuple):
    """The encoder gives 2·`latent` numbers per row: the means, then the log-variances.

    Attributes:
        likelihood: "bernoulli", "gaussian", "categorical" or a function; see `objectives.log_likelihood`.
        divide_by: Each batch is divided by it, so that uint8 images need no float copy: use 255.
        std: The standard deviation of a Gaussian likelihood.
        categories: How many values a feature has under a categorical likelihood.
        classes, condition_size: With either, data is `(x, condition)`, and each net gets `(input, vector)`.
    """

    encoder: nn.Net
    decoder: nn.Net
    latent: int
    likelihood: Likelihood = "bernoulli"
    divide_by: float = 1
    std: Scalar = 1
    categories: int = 0
    classes: int = 0
    condition_size: int = 0


@summarized
class Params(NamedTuple):
    encoder: Tree
    decoder: Tree


def init(model: Model, key: Key) -> Params:
    encoder_key, decoder_key = random.split(key)
    return Params(model.encoder.init(encoder_key), model.decoder.init(decoder_key))


def mlp(features: int, hidden: Sequence[int], latent: int, **options: Any) -> Model:
    """An MLP encoder and its mirror image. `options` are fields of `Model`, and options of `nn.mlp`."""
    layers = {name: options.pop(name) for name in list(options) if name not in Model._fields}
    model, extra = _without_nets(latent, options)
    hidden, outputs = _checks.widths("hidden", hidden), _checks.count("features", features) * (model.categories or 1)
    encoder = nn.mlp([outputs + extra, *hidden, 2 * latent], **layers)
    return _with_nets(model, encoder, nn.mlp([latent + extra, *reversed(hidden), outputs], **layers))


def cnn(
    shape: Sequence[int],
    channels: Sequence[int],
    latent: int,
    *,
    activation: Layer = nn.relu,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Model:
    """Convolutions that halve the size for each of `channels`, and their mirror image.

    `shape` is (channels, height, width) or (channels, time). `options` are fields of `Model`.
    """
    model, extra = _without_nets(latent, options)
    own, *size = _mirrors.row_shape(shape)
    own *= model.categories or 1
    encoder = _mirrors.down([own + extra, *size], channels, 2 * latent, activation, dtype)
    return _with_nets(model, encoder, _mirrors.up(latent + extra, channels, [own, *size], activation, dtype))


def with_encoder(model: Model, net: nn.Net, params: Tree, width: int) -> Model:
    """`model` with an encoder that starts as the trained `net`, followed by a new linear layer.

    `net` maps `x` to `width` features. Its params are "encoder/0" of the VAE's, and the new layer's "encoder/1".
    """
    extra = _conditioning.width(model.classes, model.condition_size)
    trained, head = net._replace(init=lambda key: params), nn.linear(width + extra, 2 * model.latent)
    return model._replace(encoder=nn.conditional(head, before=trained) if extra else nn.sequential(trained, head))


def check_settings(model: Model) -> None:
    _checks.count("latent", model.latent)
    _checks.within("std", model.std, 0, open_low=True)
    if not callable(model.likelihood):
        _checks.choice("likelihood", model.likelihood, LIKELIHOODS)
    if model.likelihood == "categorical":
        _checks.count("categories", model.categories, 2)
    elif model.categories:
        raise ValueError("`categories` needs likelihood='categorical'; to condition on labels, give `classes`")
    if model.likelihood != "gaussian" and not has_unit_std(model):
        raise ValueError("`std` needs likelihood='gaussian'")


def has_unit_std(model: Model) -> bool:
    return not isinstance(model.std, Tensor) and model.std == 1


def _without_nets(latent: int, fields: dict[str, Any]) -> tuple[Model, int]:
    """The checked settings, and the length of the condition's vector."""
    model = Model(nn.sequential(), nn.sequential(), latent, **fields)
    check_settings(model)
    return model, _conditioning.width(model.classes, model.condition_size)


def _with_nets(model: Model, encoder: nn.Net, decoder: nn.Net) -> Model:
    """Categories enter one-hot, and leave as logits, along axis 1 of the nets."""

    def one_hot(x: Tensor) -> Tensor:
        return (x[..., None] == torch.arange(model.categories, device=x.device)).movedim(-1, 2).flatten(1, 2)

    before = nn.activation(one_hot) if model.categories else None
    if model.categories:
        decoder = nn.sequential(decoder, lambda y: y.unflatten(1, (-1, model.categories)).movedim(2, -1))
    if model.classes or model.condition_size:
        return model._replace(encoder=nn.conditional(encoder, before=before), decoder=nn.conditional(decoder))
    return model._replace(encoder=nn.sequential(before, encoder) if before else encoder, decoder=decoder)
