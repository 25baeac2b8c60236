"""Latent diffusion (Rombach et al., 2022): a diffusion model or flow of the latents of a trained autoencoder.

The params are those of `diffusion`, which hold the mean and scale of the training rows' latents.
`algorithm` encodes every batch afresh. For data that does not change it is faster to encode once, and
fit `diffusion.algorithm(model.prior, ...)` to `encode(model, data)`; the result is the same.

>>> import fnunsup as fu
>>> key, pca = fu.random.key(0), fu.models.pca
>>> x = fu.random.normal(key, (64, 10))
>>> linear = pca.fit(x, 2)  # the simplest autoencoder
>>> model = Model(partial(pca.transform, linear), partial(pca.inverse_transform, linear), diffusion.mlp(2, [16]))
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), x, steps=3, progress=False)
>>> sample(model, run.params, key, 5, steps=10).shape
torch.Size([5, 10])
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
from fnunsup.models import diffusion
from fnunsup.models._shared import conditioning
from fnunsup.models._shared.inputs import blockwise, rows_at_once
from fnunsup.models.diffusion import Params, conditions
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree


class Model(NamedTuple):
    """`encode(x)` gives latents of the `prior`'s shape, and `decode(z)` gives data. Neither is trained.

    If `encode` gives a tuple, such as a VAE's mean and log-variance, its first entry is used. With
    `conditional_autoencoder`, both get the prior's condition as a second argument.
    """

    encode: Callable[..., Any]
    decode: Callable[..., Tensor]
    prior: diffusion.Model
    conditional_autoencoder: bool = False


def evaluate(model: Model, params: Params, key: Key, data: Tree) -> Info:
    """`diffusion.evaluate` on the latents.

    Args:
        data: The examples, or `(x, condition)` for a conditional model.
    """
    data = in_fitted_order(_in_encoders_order(model, data), params, "data")
    return diffusion.evaluate(model.prior, params, key, _encoded(model, as_tensors(data, "held_out"), "held_out"))


def encode(model: Model, data: Tree) -> Tree:
    """`data` with latents in place of its examples, computed a block of rows at a time. A condition is kept.

    Args:
        data: The examples, or `(x, condition)` for a conditional model.
    """
    return _encoded(model, as_tensors(_in_encoders_order(model, data)), "data")


@_columns.matched("params", "condition")
def sample(model: Model, params: Params, key: Key, n: int, condition: Any = None, **options: Any) -> Tensor:
    """Samples of the prior, decoded.

    Args:
        n, condition: As in `diffusion.sample`.
        **options: Its other options.
    """
    z = diffusion.sample(model.prior, params, key, n, condition, **options)
    inputs = [z]
    if model.conditional_autoencoder:
        vectors = conditioning.for_rows(model.prior, condition, n, z.device)
        inputs += [] if vectors is None else [vectors.argmax(1) if model.prior.classes else vectors]
    example = _frozen(model.decode, *tree.take(inputs, slice(1)))
    return blockwise(partial(_frozen, model.decode), *inputs, rows=rows_at_once(example.numel()))


def algorithm(model: Model, optimizer: optim.Optimizer, **options: Any) -> Algorithm:
    """`diffusion.algorithm` on the latents of each batch.

    Args:
        optimizer: One of `fu.optim`.
        **options: Those of `diffusion.algorithm`.

    >>> import fnunsup as fu
    >>> model = Model(lambda x: x[:, :2], lambda z: z.repeat(1, 2), diffusion.mlp(2, [8]))
    >>> sorted(fu.unroll(fu.random.key(0), algorithm(model, fu.optim.adam()), torch.eye(4), steps=1)[1])
    ['loss']
    """
    prior = diffusion.algorithm(model.prior, optimizer, **options)

    def start(key: Key, data: Tree, params: Params | None = None) -> State:
        return prior.init(key, _encoded(model, data, "data"), params)

    return prior._replace(
        init=start,
        step=lambda key, state, batch: prior.step(key, state, _encoded(model, batch, "data")),
        evaluate=lambda params, key, data: evaluate(model, params, key, data),
    )


def _in_encoders_order(model: Model, data: Tree) -> Tree:
    """`data` in the column order of any params that are bound to `encode`, as in `partial(vae.encode, model, params)`.

    `encode` cannot do this itself, since it gets tensors, which have no column names.
    """
    for bound in getattr(model.encode, "args", ()):
        data = in_fitted_order(data, bound, "data")
    return data


def _encoded(model: Model, data: Tree, name: str) -> Tree:
    x, condition = conditions.split(model.prior, data, name)
    if model.conditional_autoencoder and (model.prior.token_size or not condition):
        raise ValueError("a `conditional_autoencoder` needs a prior with `classes` or `condition_size`")
    inputs = [x, data[1]] if model.conditional_autoencoder else [x]
    z = blockwise(partial(_frozen, model.encode), *inputs)
    if z.shape != (len(x), *model.prior.shape):
        raise ValueError(
            f"`encode` gave {tuple(z.shape)} for {len(x)} rows, but the prior is for latents of shape "
            f"{tuple(model.prior.shape)}; build it for the shape of one example's latents"
        )
    return (z, data[1]) if condition else z


def _frozen(fn: Callable[..., Any], *inputs: Tensor) -> Tensor:
    if isinstance(fn, torch.nn.Module) and any(layer.training for layer in fn.modules()):
        raise ValueError("the autoencoder is a module in training mode, where dropout and BatchNorm act; call .eval()")
    with torch.no_grad():  # a torch.nn autoencoder would keep the activations of every block
        result = fn(*inputs)
    return to_tensor(result[0] if isinstance(result, tuple) else result, "the autoencoder's output")
