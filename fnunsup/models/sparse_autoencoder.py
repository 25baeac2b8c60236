"""The TopK sparse autoencoder (Gao et al., 2024): many directions, of which each row uses a few.

    z = TopK((x − bias)·encoderᵀ + encoder_bias)        x ≈ z·decoder + bias

TopK keeps those of a row's k largest entries that are positive. The decoder's directions have unit length. A latent
that has not fired for `dead_after` rows is dead, and an auxiliary loss trains the dead ones to explain the error
that the others leave. The metrics are "error" and "auxiliary", both means over features, and the share that is "dead".

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 10)), Model(features=10, latents=40, k=3)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), x, steps=3, progress=False)
>>> z = encode(model, run.params, x)
>>> z.shape, (z > 0).sum(1).max()
(torch.Size([64, 40]), tensor(3))
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, objectives, optim, random
from fnunsup._numerics import Scalar, cast
from fnunsup.data.arrays import as_array
from fnunsup.data.rows import column_means
from fnunsup.models._shared.inputs import blockwise, scaled, scaled_floats, with_check
from fnunsup.objectives.dictionary import check_counts, keep_top
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import summarized

__all__ = ["Model", "Params", "algorithm", "decode", "encode", "error", "evaluate", "init", "loss", "reconstruct"]


class Model(NamedTuple):
    """Rows of `features` numbers, each made of at most `k` of the `latents` directions. `k` can be a grid value.

    Each batch is divided by `divide_by`. Learning rates carry over between data sets if that leaves a spread near 1.
    """

    features: int
    latents: int
    k: int | Tensor
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """Both matrices have a row for each latent, so the rows of `decoder` are the columns of the paper's."""

    encoder: Tensor  # [latents, features]
    encoder_bias: Tensor  # [latents]
    decoder: Tensor  # [latents, features], with rows of unit length
    bias: Tensor  # [features]
    buffers: dict[str, Tensor]  # "idle": for each latent, the rows since the batch in which it last fired


def init(model: Model, key: Key) -> Params:
    """Random directions, which the encoder starts with too, since that leaves fewer latents dead."""
    _check_model(model)
    decoder = F.normalize(random.normal(key, (model.latents, model.features)))
    idle = torch.zeros(model.latents, dtype=torch.int64, device=key.device)
    encoder_bias, bias = (torch.zeros(size, device=key.device) for size in decoder.shape)
    return Params(decoder.clone(), encoder_bias, decoder, bias, {"idle": idle})


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tensor,
    *,
    aux_weight: Scalar = 1 / 32,
    aux_k: int | Tensor | None = None,
    dead_after: Scalar = 100_000,
) -> tuple[Tensor, Info, Params]:
    """The training loss of each row, its parts, and the params with new counts of idle rows.

    Args:
        batch: The rows.
        aux_weight, aux_k, dead_after: As in `algorithm`.
    """
    idle = params.buffers["idle"]
    dead = idle >= dead_after
    errors, auxiliary, fired = objectives.top_k_errors(
        _rows(model, batch, "batch"), *params[:4], model.k, dead=dead & (aux_weight != 0), aux_k=aux_k
    )
    idle = torch.where(_collectives.psum(fired.long()) > 0, 0, idle + _collectives.total_rows(len(batch)))
    info = {"error": errors, "auxiliary": auxiliary, "dead": dead.float().mean()}
    return errors + cast(aux_weight, errors) * auxiliary, info, params._replace(buffers={"idle": idle})


@_columns.matched("params", "data")
def evaluate(model: Model, params: Params, key: Key, data: Any) -> Info:
    """The "error" of each row.

    Args:
        data: The rows.
    """
    return {"error": error(model, params, as_array(data, "held_out"))}


@_columns.matched("params", "x")
def encode(model: Model, params: Params, x: Any) -> Tensor:
    """The latents of each row, [rows, latents], of which at most k are not zero.

    Args:
        x: The rows.
    """
    _check_model(model)

    def latents(x: Tensor) -> Tensor:
        centered = (_rows(model, x, "x") - params.bias).to(params.encoder.dtype)
        return keep_top(centered @ params.encoder.T + params.encoder_bias, model.k, min(params.encoder.shape)).relu()

    return blockwise(latents, as_array(x, "x"))


def decode(model: Model, params: Params, z: Any) -> Tensor:
    """The rows that latents stand for, in the units of the data over `divide_by`.

    Args:
        z: The latents, as `encode` gives them.
    """
    if (z := as_array(z, "z")).shape[1:] != (model.latents,):
        raise ValueError(f"`z` must be [rows, {model.latents}], with a column for each latent, not {list(z.shape)}")
    return z.to(params.decoder.dtype) @ F.normalize(params.decoder) + params.bias


@_columns.matched("params", "x")
def reconstruct(model: Model, params: Params, x: Any) -> Tensor:
    """`decode` of `encode`.

    Args:
        x: The rows.
    """
    return blockwise(lambda x: decode(model, params, encode(model, params, x)), as_array(x, "x"))


@_columns.matched("params", "x")
def error(model: Model, params: Params, x: Any) -> Tensor:
    """The squared error of each row, as a mean over its features.

    Args:
        x: The rows.
    """
    return blockwise(lambda x: objectives.top_k_errors(_rows(model, x, "x"), *params[:4], model.k)[0], as_array(x, "x"))


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    aux_weight: Scalar = 1 / 32,
    aux_k: int | Tensor | None = None,
    dead_after: Scalar = 100_000,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Gradient descent on `loss`, with the directions put back to unit length after each step.

    `bias` starts at the mean of the data, or of the first batch of a stream.

    Args:
        optimizer: One of `fu.optim`.
        aux_weight: The weight of the auxiliary loss. 0 turns it off.
        aux_k: The dead latents that each row trains, by default half the number of features.
        dead_after: A latent is dead once it has not fired for this many rows. Keep it well above latents / k.
        gradient: Replaces the mean gradient, as in `descend`.
    """
    _check_model(model)
    _checks.within("aux_weight", aux_weight, 0)
    _checks.within("dead_after", dead_after, 1)
    if aux_k is not None:
        check_counts(model.latents, model.features, aux_k=aux_k)

    def start(key: Key, data: Tensor) -> Params:
        params = init(model, key)
        return params._replace(bias=scaled(model, column_means(data)).to(params.bias))

    def sparse_autoencoder(params: Params, key: Key, batch: Tensor) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, aux_weight=aux_weight, aux_k=aux_k, dead_after=dead_after)

    def unit_length(params: Params, key: Key, batch: Tensor) -> Params:
        return params._replace(decoder=F.normalize(params.decoder))

    training = alternate(
        start,
        descent=descend(sparse_autoencoder, None, optimizer, gradient=gradient),
        unit_length=map_params(unit_length),
        prefix=False,
        evaluate=lambda params, key, data: evaluate(model, params, key, data),
    )
    return with_check(training, lambda data: _check_rows(model, data, "data"))


def _check_model(model: Model) -> None:
    check_counts(_checks.count("latents", model.latents), _checks.count("features", model.features), k=model.k)


def _check_rows(model: Model, x: Tensor, name: str) -> None:
    _checks.one_array(name, x)
    if x.shape[1:] != (model.features,):
        raise ValueError(
            f"`{name}` must be [rows, {model.features}], as the model's `features` says, not {list(x.shape)}; "
            "for sequences, make each position a row with x.flatten(0, 1)"
        )


def _rows(model: Model, x: Tensor, name: str) -> Tensor:
    _check_rows(model, x, name)
    return scaled_floats(model, x)
