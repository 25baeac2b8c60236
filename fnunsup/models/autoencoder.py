"""Autoencoders: undercomplete, denoising (Vincent et al., 2008), sparse, and contractive (Rifai et al., 2011).

With h = encode(corrupt(x)), they minimise error(decode(h), x) + sparsity·‖h‖₁ + contraction·‖J‖², where J is the
encoder's Jacobian at the uncorrupted x. The error is a mean over features. The metrics are "error" and each penalty
in use, without its weight.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup._numerics import Scalar, cast, value_range
from fnunsup.models._blockwise import blockwise, checked
from fnunsup.models._changes import Change, changed, check_changes
from fnunsup.nn.net import Layer
from fnunsup.objectives import reconstruction
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree, summarized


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
    """An MLP encoder and its mirror image, which are linear if `hidden` is empty.

    `features` is the width of a row, or its shape, such as (1, 28, 28). `layers` are options of `nn.mlp`.
    """
    shape = _checks.widths("features", features if isinstance(features, Sequence) else [features])
    sizes = [math.prod(shape), *_checks.widths("hidden", hidden), _checks.count("latent", latent)]
    _checks.choice("loss", loss, reconstruction.LOSSES)
    _checks.within("divide_by", divide_by, 0, open_low=True)

    def flatten(x: Tensor) -> Tensor:
        if list(x.shape[1:]) != shape:
            raise ValueError(f"the model was built for `features` of shape {shape}, but rows have {list(x.shape[1:])}")
        return x.flatten(1)

    encoder = nn.sequential(flatten, nn.mlp(sizes, **layers), *([] if code_activation is None else [code_activation]))
    decoder = nn.sequential(nn.mlp(sizes[::-1], **layers), lambda output: output.unflatten(-1, shape))
    return Model(encoder, decoder, loss, divide_by)


def init(model: Model, key: Key) -> Params:
    encoder_key, decoder_key = random.split(key)
    return Params(model.encoder.init(encoder_key), model.decoder.init(decoder_key))


def encode(model: Model, params: Params, x: Any) -> Tensor:
    """The code of each row."""
    return blockwise(lambda x: model.encoder.apply(params.encoder, scaled(model, x)), checked(x))


def decode(model: Model, params: Params, z: Any) -> Tensor:
    """The rows that codes stand for, in the units of the data over `divide_by`."""
    return blockwise(lambda z: _mean(model, model.decoder.apply(params.decoder, z)), checked(z, "z"), width=64)


def reconstruct(model: Model, params: Params, x: Any) -> Tensor:
    """`decode` of `encode`."""
    return blockwise(lambda x: _mean(model, _output(model, params, scaled(model, x))), checked(x))


def error(model: Model, params: Params, x: Any) -> Tensor:
    """The reconstruction error of each row, as a mean over its features."""
    return blockwise(lambda x: _error(model, params, *[scaled(model, x)] * 2), checked(x))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    corrupt: Change | None = None,
    augment: Change | None = None,
    sparsity: Scalar | None = None,
    activity: Scalar | None = None,
    contraction: Scalar | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Train to reconstruct. Held-out data gets "error" on clean rows, and with `corrupt` also "denoising_error".

    Args:
        corrupt: `fn(key, x)`, which changes the input and not the target.
        augment: `fn(key, x)`, which comes first and changes both.
        sparsity: The weight of the code's L1 norm, or with `activity`, of `objectives.kl_sparsity`.
        activity: The wanted mean of each unit of a code in [0, 1].
        contraction: The weight of the encoder's squared Jacobian, estimated without bias in one backward pass.
    """
    weights = {name: w for name, w in {"sparsity": sparsity, "contraction": contraction}.items() if w is not None}
    for name, weight in weights.items():
        _checks.within(name, weight, 0)
    if activity is not None:
        _checks.within("activity", activity, 0, 1, open_low=True)
        if sparsity is None:
            raise ValueError("`activity` is the target of the sparsity penalty; give that a weight with `sparsity`")
    check_changes(corrupt=corrupt, augment=augment)

    def penalties(params: Params, key: Key, x: Tensor, code: Tensor, encoder_key: Key | None) -> Info:
        info = {}
        if activity is not None:
            info["sparsity"] = reconstruction.kl_sparsity(code, activity).expand(len(x))
        elif sparsity is not None:
            info["sparsity"] = reconstruction.l1_sparsity(code)
        if contraction is not None:
            signs = 2 * random.bernoulli(key, 0.5, code.shape).to(code.dtype) - 1
            info["contraction"] = reconstruction.contraction(
                lambda x: nn.forward(model.encoder, params.encoder, x, encoder_key)[0], x, signs
            )
        return info

    def loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Params]:
        augment_key, corrupt_key, encoder_key, decoder_key, signs_key, jacobian_key = random.split(key, 6)
        x = changed(augment, augment_key, scaled(model, x))
        code, encoder = nn.forward(model.encoder, params.encoder, changed(corrupt, corrupt_key, x), encoder_key)
        output, decoder = nn.forward(model.decoder, params.decoder, code, decoder_key)
        errors = reconstruction.reconstruction_error(output, x, model.loss)
        info = penalties(params, signs_key, x, code, jacobian_key)
        losses = sum((cast(weights[name], errors) * value for name, value in info.items()), errors)
        return losses, {"error": errors, **info}, Params(encoder, decoder)

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        check_data(model, x, "held_out")
        (corrupt_key, signs_key), x = random.split(key), scaled(model, x)
        code = model.encoder.apply(params.encoder, x)
        info = {"error": reconstruction.reconstruction_error(model.decoder.apply(params.decoder, code), x, model.loss)}
        if corrupt is not None:
            info["denoising_error"] = _error(model, params, corrupt(corrupt_key, x), x)
        return info | penalties(params, signs_key, x, code, None)

    descent = descend(loss, lambda key, data: init(model, key), optimizer, gradient=gradient, evaluate=evaluate)

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        check_data(model, data, "data")
        return descent.init(key, data, params)

    return descent._replace(init=start)


def scaled(model: Model, x: Tensor) -> Tensor:
    """A batch as the encoder takes it."""
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return x if model.divide_by == 1 else x / model.divide_by


def check_data(model: Model, x: Tensor, name: str) -> None:
    _checks.one_array(name, x)
    if model.loss == "cross_entropy" and _checks.readable():
        bounds = torch.tensor(value_range(_checks.plain(x).detach()), dtype=torch.float64)
        remedy = "rescale them (for uint8 images, with divide_by=255), or use loss='mse'"
        reconstruction.check_unit_range(name, bounds / model.divide_by, "the cross-entropy", remedy)


def _output(model: Model, params: Params, x: Tensor) -> Tensor:
    return model.decoder.apply(params.decoder, model.encoder.apply(params.encoder, x))


def _error(model: Model, params: Params, given: Tensor, wanted: Tensor) -> Tensor:
    return reconstruction.reconstruction_error(_output(model, params, given), wanted, model.loss)


def _mean(model: Model, output: Tensor) -> Tensor:
    return output.sigmoid() if model.loss == "cross_entropy" else output
