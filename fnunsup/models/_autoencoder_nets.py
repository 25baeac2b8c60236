"""The networks of an autoencoder, the usual way to build them, and their use on data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fnunsup import _checks, _columns, nn, objectives, random
from fnunsup.data.arrays import as_array
from fnunsup.models._inputs import blockwise, check_unit_range, rows_at_once, scaled_floats
from fnunsup.nn.net import Layer
from fnunsup.objectives.reconstruction import LOSSES
from fnunsup.random import Key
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
    _checks.choice("loss", loss, LOSSES)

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


@_columns.matched("params", "x")
def encode(model: Model, params: Params, x: Any) -> Tensor:
    """The code of each row."""
    return blockwise(lambda x: model.encoder.apply(params.encoder, scaled_floats(model, x)), as_array(x, "x"))


def decode(model: Model, params: Params, z: Any) -> Tensor:
    """The rows that codes stand for, in the units of the data over `divide_by`."""
    z = as_array(z, "z")
    rows = rows_at_once(64 * z[0].numel())  # a row is many times the size of its code
    return blockwise(lambda z: _mean(model, model.decoder.apply(params.decoder, z)), z, rows=rows)


@_columns.matched("params", "x")
def reconstruct(model: Model, params: Params, x: Any) -> Tensor:
    """`decode` of `encode`."""
    return blockwise(lambda x: _mean(model, round_trip(model, params, scaled_floats(model, x))), as_array(x, "x"))


@_columns.matched("params", "x")
def error(model: Model, params: Params, x: Any) -> Tensor:
    """The reconstruction error of each row, as a mean over its features."""

    def errors(x: Tensor) -> Tensor:
        x = scaled_floats(model, x)
        return objectives.reconstruction_error(round_trip(model, params, x), x, model.loss)

    return blockwise(errors, as_array(x, "x"))


def check_data(model: Model, x: Tensor, name: str) -> None:
    _checks.one_array(name, x)
    if model.loss == "cross_entropy":
        check_unit_range(model, x, name, "the cross-entropy", "loss='mse'")


def round_trip(model: Model, params: Params, x: Tensor) -> Tensor:
    """The decoder's output for scaled rows, in inference mode."""
    return model.decoder.apply(params.decoder, model.encoder.apply(params.encoder, x))


def _mean(model: Model, output: Tensor) -> Tensor:
    return output.sigmoid() if model.loss == "cross_entropy" else output
