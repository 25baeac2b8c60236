"""Latent diffusion (Rombach et al., 2022): a diffusion model or flow of the codes of a trained autoencoder.

The params are those of `diffusion`, which hold the mean and scale of the training rows' codes.
`algorithm` encodes every batch afresh. For data that does not change it is faster to encode once, and
fit `diffusion.algorithm(model.prior, ...)` to `encode(model, data)`; the result is the same.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _columns, optim, tree
from fnunsup.data import as_tensors
from fnunsup.data._features import in_fitted_order
from fnunsup.data.arrays import to_tensor
from fnunsup.models import _conditioning, diffusion
from fnunsup.models._inputs import blockwise, rows_at_once
from fnunsup.models.diffusion import Params
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree


class Model(NamedTuple):
    """`encode(x)` gives codes of the `prior`'s shape, and `decode(z)` gives data. Neither is trained.

    Of a tuple from `encode`, such as a VAE's mean and log-variance, the first entry is the code. With
    `conditional_autoencoder`, both get the prior's condition as a second argument.
    """

    encode: Callable[..., Any]
    decode: Callable[..., Tensor]
    prior: diffusion.Model
    conditional_autoencoder: bool = False


def encode(model: Model, data: Tree) -> Tree:
    """`data` with codes in place of its examples, computed in chunks. A condition is kept."""
    return _encoded(model, as_tensors(_in_encoders_order(model, data)), "data")


@_columns.matched("params", "condition")
def sample(model: Model, params: Params, key: Key, n: int, condition: Any = None, **options: Any) -> Tensor:
    """`n` decoded samples of the prior. `options` are those of `diffusion.sample`."""
    z = diffusion.sample(model.prior, params, key, n, condition, **options)
    inputs = [z]
    if model.conditional_autoencoder:
        vectors = _conditioning.for_rows(model.prior, condition, n, z.device)
        inputs += [] if vectors is None else [vectors.argmax(1) if model.prior.classes else vectors]
    example = _frozen(model.decode, *tree.take(inputs, slice(1)))
    return blockwise(partial(_frozen, model.decode), *inputs, rows=rows_at_once(example.numel()))


def evaluate(model: Model, params: Params, key: Key, data: Tree) -> Info:
    """`diffusion.evaluate` on the codes of `data`."""
    data = in_fitted_order(_in_encoders_order(model, data), params, "data")
    return diffusion.evaluate(model.prior, params, key, _encoded(model, as_tensors(data, "held_out"), "held_out"))


def algorithm(model: Model, optimizer: optim.Optimizer, **options: Any) -> Algorithm:
    """`diffusion.algorithm`, with its `options`, on the codes of each batch."""
    prior = diffusion.algorithm(model.prior, optimizer, **options)

    def start(key: Key, data: Tree, params: Params | None = None) -> State:
        return prior.init(key, _encoded(model, data, "data"), params)

    return prior._replace(
        init=start,
        step=lambda key, state, batch: prior.step(key, state, _encoded(model, batch, "data")),
        evaluate=lambda params, key, data: evaluate(model, params, key, data),
    )


def _in_encoders_order(model: Model, data: Tree) -> Tree:
    """`encode` gets tensors, so the column names in `partial(vae.encode, model, params)` are applied here."""
    for bound in getattr(model.encode, "args", ()):
        data = in_fitted_order(data, bound, "data")
    return data


def _encoded(model: Model, data: Tree, name: str) -> Tree:
    x, vectors = _conditioning.split(model.prior, data, name)
    if model.conditional_autoencoder and vectors is None:
        raise ValueError("a `conditional_autoencoder` needs a prior with `classes` or `condition_size`")
    inputs = [x, data[1]] if model.conditional_autoencoder else [x]
    z = blockwise(partial(_frozen, model.encode), *inputs)
    if z.shape != (len(x), *model.prior.shape):
        raise ValueError(
            f"`encode` gave {tuple(z.shape)} for {len(x)} rows, but the prior is for codes of shape "
            f"{tuple(model.prior.shape)}; build it for the shape of one code"
        )
    return z if vectors is None else (z, data[1])


def _frozen(fn: Callable[..., Any], *inputs: Tensor) -> Tensor:
    if isinstance(fn, torch.nn.Module) and any(layer.training for layer in fn.modules()):
        raise ValueError("the autoencoder is a module in training mode, where dropout and BatchNorm act; call .eval()")
    with torch.no_grad():  # a torch.nn autoencoder would keep the activations of every block
        result = fn(*inputs)
    return to_tensor(result[0] if isinstance(result, tuple) else result, "the autoencoder's output")
