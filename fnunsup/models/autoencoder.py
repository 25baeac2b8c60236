"""Autoencoders: undercomplete, denoising (Vincent et al., 2008), sparse, and contractive (Rifai et al., 2011).

With z = encode(corrupt(x)), they minimise error(decode(z), x) + sparsity·‖z‖₁ + contraction·‖J‖², where J is the
encoder's Jacobian at the uncorrupted x. The error is a mean over features. The metrics are "error" and each penalty
in use, without its weight.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 10)), mlp(10, [16], latent=2)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), x, steps=3, progress=False)
>>> encode(model, run.params, x).shape, error(model, run.params, x).shape
(torch.Size([64, 2]), torch.Size([64]))
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, nn, objectives, optim, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models._shared import convnets
from fnunsup.models._shared.inputs import (
    augmented,
    blockwise,
    check_augmentations,
    check_unit_range,
    rows_at_once,
    scaled_floats,
    with_check,
)
from fnunsup.nn.net import Layer
from fnunsup.objectives.reconstruction import LOSSES
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = [
    "Model",
    "Params",
    "algorithm",
    "cnn",
    "decode",
    "encode",
    "error",
    "evaluate",
    "init",
    "loss",
    "mlp",
    "reconstruct",
]


class Model(NamedTuple):
    """The decoder gives the shape of the data: values for `loss="mse"`, and logits for "cross_entropy".

    Each batch is divided by `divide_by`, so that uint8 images need no float copy: use 255.
    """

    encoder: nn.Net
    decoder: nn.Net
    loss: str = "mse"
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """The weights and state of the two networks."""

    encoder: Tree
    decoder: Tree


def mlp(
    features: int | Sequence[int],
    hidden: Sequence[int],
    latent: int,
    *,
    loss: str = "mse",
    code_activation: Layer | None = None,
    divide_by: float = 1,
    **layers: Any,
) -> Model:
    """An MLP encoder and its mirror image.

    Args:
        features: The width of a row, or its shape, such as (1, 28, 28).
        hidden: The widths of the encoder's hidden layers. With none, both networks are linear.
        latent: The number of latent dimensions.
        loss, divide_by: As in `Model`.
        code_activation: A last layer for the encoder, such as `nn.sigmoid`.
        **layers: Options of `nn.mlp`.
    """
    shape = _checks.widths("features", features if isinstance(features, Sequence) else [features])
    sizes = [math.prod(shape), *_checks.widths("hidden", hidden), _checks.count("latent", latent)]
    _checks.choice("loss", loss, LOSSES)

    def flatten(x: Tensor) -> Tensor:
        if list(x.shape[1:]) != shape:
            raise ValueError(f"the model was built for `features` of shape {shape}, but rows have {list(x.shape[1:])}")
        return x.flatten(1)

    encoder = nn.sequential(flatten, nn.mlp(sizes, **layers), *([] if code_activation is None else [code_activation]))
    decoder = nn.sequential(nn.mlp(sizes[::-1], **layers), lambda output: output.unflatten(-1, shape))
    return Model(encoder, decoder, loss, divide_by)


def cnn(
    shape: Sequence[int],
    width: int,
    channels: int,
    *,
    patch: int = 4,
    loss: str = "mse",
    divide_by: float = 1,
    dtype: torch.dtype | None = None,
) -> Model:
    """Convolutions that keep a few numbers for each patch of an image, which preserves far more detail than `mlp`.

    The latents of an image are one row: the flattened [channels, height / patch, width / patch].

    Args:
        shape: That of one image, (channels, height, width).
        width: The number of channels in the hidden layers.
        channels: The number of latents for each patch.
        patch: The side of a patch, which must divide the height and the width.
        loss, divide_by: As in `Model`.
        dtype: That of the layers.

    >>> model = cnn((1, 8, 8), 16, 3)
    >>> encode(model, init(model, random.key(0)), torch.zeros(5, 1, 8, 8)).shape
    torch.Size([5, 12])
    """
    grid = convnets.patch_grid(shape, patch)
    width, channels = _checks.count("width", width), _checks.count("channels", channels)
    _checks.choice("loss", loss, LOSSES)

    def block(kernel: int) -> nn.Net:
        return nn.residual(nn.conv2d(width, width, kernel, dtype=dtype), nn.silu)

    overlap = patch // 2  # each patch's latents also see this many pixels around it
    first = nn.conv2d(shape[0], width, patch + 2 * overlap, stride=patch, padding=overlap, dtype=dtype)
    encoder = nn.sequential(first, nn.silu, block(1), nn.conv2d(width, channels, 1, dtype=dtype), nn.flatten)
    hidden = [nn.unflatten(channels, *grid), nn.conv2d(channels, width, 3, dtype=dtype), nn.silu, block(3)]
    return Model(encoder, nn.sequential(*hidden, *convnets.to_pixels(width, shape[0], patch, dtype)), loss, divide_by)


def init(model: Model, key: Key) -> Params:
    """Fresh params of both networks."""
    encoder_key, decoder_key = random.split(key)
    return Params(model.encoder.init(encoder_key), model.decoder.init(decoder_key))


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tensor,
    *,
    corrupt: Augmentation | None = None,
    augment: Augmentation | None = None,
    **penalties: Any,
) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the networks' new state.

    Args:
        batch: The examples.
        corrupt, augment: As in `algorithm`.
        **penalties: `sparsity`, `activity` and `contraction`, as in `algorithm`.
    """
    augment_key, corrupt_key, encoder_key, decoder_key, *penalty_keys = random.split(on_device_of(key, batch), 6)
    x = augmented(augment, augment_key, scaled_floats(model, batch))
    z, encoder = nn.forward(model.encoder, params.encoder, augmented(corrupt, corrupt_key, x), encoder_key)
    output, decoder = nn.forward(model.decoder, params.decoder, z, decoder_key)
    errors = objectives.reconstruction_error(output, x, model.loss)
    info = _penalties(model, params, x, z, *penalty_keys, **penalties)
    losses = sum((cast(penalties[name], errors) * value for name, value in info.items()), errors)
    return losses, {"error": errors, **info}, Params(encoder, decoder)


@_columns.matched("params", "data")
def evaluate(
    model: Model, params: Params, key: Key, data: Any, *, corrupt: Augmentation | None = None, **penalties: Any
) -> Info:
    """The "error" of each clean row and its penalties, in inference mode.

    Args:
        data: The examples.
        corrupt: As in `algorithm`. It adds the "denoising_error".
        **penalties: `sparsity`, `activity` and `contraction`, as in `algorithm`.
    """
    x = as_array(data, "held_out")
    check_data(model, x, "held_out")
    x = scaled_floats(model, x)
    corrupt_key, signs_key = random.split(on_device_of(key, x))
    z = model.encoder.apply(params.encoder, x)
    outputs = {"error": model.decoder.apply(params.decoder, z)}
    if corrupt is not None:
        outputs["denoising_error"] = _round_trip(model, params, corrupt(corrupt_key, x))
    errors = {name: objectives.reconstruction_error(output, x, model.loss) for name, output in outputs.items()}
    return errors | _penalties(model, params, x, z, signs_key, None, **penalties)


def _penalties(
    model: Model,
    params: Params,
    x: Tensor,
    z: Tensor,
    signs_key: Key,
    encoder_key: Key | None,
    sparsity: Scalar | None = None,
    activity: Scalar | None = None,
    contraction: Scalar | None = None,
) -> Info:
    """The unweighted value of each penalty that is in use."""
    info = {}
    if sparsity is not None:
        value = objectives.l1_sparsity(z) if activity is None else objectives.kl_sparsity(z, activity)
        info["sparsity"] = value.expand(len(x))
    if contraction is not None:
        signs = 2 * random.bernoulli(signs_key, 0.5, z.shape).to(z.dtype) - 1
        info["contraction"] = objectives.contraction(
            lambda x: nn.forward(model.encoder, params.encoder, x, encoder_key)[0], x, signs
        )
    return info


@_columns.matched("params", "x")
def encode(model: Model, params: Params, x: Any) -> Tensor:
    """The latents of each row.

    Args:
        x: The examples.
    """
    return blockwise(lambda x: model.encoder.apply(params.encoder, scaled_floats(model, x)), as_array(x, "x"))


def decode(model: Model, params: Params, z: Any) -> Tensor:
    """The rows that latents stand for, in the units of the data over `divide_by`.

    Args:
        z: The latents, as `encode` gives them.
    """
    z = as_array(z, "z")
    rows = rows_at_once(64 * z[0].numel())  # a row is many times the size of its latents
    return blockwise(lambda z: _mean(model, model.decoder.apply(params.decoder, z)), z, rows=rows)


@_columns.matched("params", "x")
def reconstruct(model: Model, params: Params, x: Any) -> Tensor:
    """`decode` of `encode`.

    Args:
        x: The examples.
    """
    return blockwise(lambda x: _mean(model, _round_trip(model, params, scaled_floats(model, x))), as_array(x, "x"))


@_columns.matched("params", "x")
def error(model: Model, params: Params, x: Any) -> Tensor:
    """The reconstruction error of each row, as a mean over its features.

    Args:
        x: The examples.
    """

    def errors(x: Tensor) -> Tensor:
        x = scaled_floats(model, x)
        return objectives.reconstruction_error(_round_trip(model, params, x), x, model.loss)

    return blockwise(errors, as_array(x, "x"))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    corrupt: Augmentation | None = None,
    augment: Augmentation | None = None,
    sparsity: Scalar | None = None,
    activity: Scalar | None = None,
    contraction: Scalar | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Gradient descent on `loss`.

    Args:
        optimizer: One of `fu.optim`.
        corrupt: `fn(key, x)`, which changes the input and not the target.
        augment: `fn(key, x)`, which comes first and changes both.
        sparsity: The weight of the latents' L1 norm, or with `activity`, of `objectives.kl_sparsity`.
        activity: The wanted mean of each latent unit, for latents in [0, 1].
        contraction: The weight of the encoder's squared Jacobian, estimated without bias in one backward pass
            from one vector of random signs for each row.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> key, training = fu.random.key(0), algorithm(mlp(4, [8], 2), fu.optim.adam(), sparsity=0.1)
    >>> sorted(fu.unroll(key, training, fu.random.normal(key, (8, 4)), steps=1)[1])
    ['error', 'loss', 'sparsity']
    """
    for name, weight in ("sparsity", sparsity), ("contraction", contraction):
        if weight is not None:
            _checks.within(name, weight, 0)
    if activity is not None:
        _checks.within("activity", activity, 0, 1, open_low=True)
        if sparsity is None:
            raise ValueError("`activity` is the target of the sparsity penalty; give that a weight with `sparsity`")
    check_augmentations(corrupt=corrupt, augment=augment)
    penalties = {"sparsity": sparsity, "activity": activity, "contraction": contraction}

    def autoencoder(params: Params, key: Key, batch: Tensor) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, corrupt=corrupt, augment=augment, **penalties)

    descent = descend(
        autoencoder,
        lambda key, data: init(model, key),
        optimizer,
        gradient=gradient,
        evaluate=lambda params, key, data: evaluate(model, params, key, data, corrupt=corrupt, **penalties),
    )
    return with_check(descent, lambda data: check_data(model, data, "data"))


def check_data(model: Model, x: Tensor, name: str) -> None:
    """Refuse data that the model's loss cannot take. DEC uses this too."""
    _checks.one_array(name, x)
    if model.loss == "cross_entropy":
        check_unit_range(model, x, name, "the cross-entropy", "loss='mse'")


def _round_trip(model: Model, params: Params, x: Tensor) -> Tensor:
    """The decoder's output for scaled rows, in inference mode."""
    return model.decoder.apply(params.decoder, model.encoder.apply(params.encoder, x))


def _mean(model: Model, output: Tensor) -> Tensor:
    return output.sigmoid() if model.loss == "cross_entropy" else output
