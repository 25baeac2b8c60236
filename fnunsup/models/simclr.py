"""SimCLR (Chen et al., 2020): pick each example's other view out of the rest of the batch.

With the embeddings z = head(encoder(augment(x))), a view i whose partner is j has the loss
−log [exp(cos(zᵢ, zⱼ)/τ) / Σₖ≠ᵢ exp(cos(zᵢ, zₖ)/τ)]. The data is `x`, or `(x, groups)` with an integer for
each row: rows of one group are not each other's negatives.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 10)), with_head(fu.nn.mlp([10, 16, 8]), 8)
>>> training = algorithm(model, fu.optim.adam(), fu.data.augment.jitter(0.1))
>>> run = fu.fit(key, training, x, steps=3, progress=False)
>>> encode(model, run.params, x).shape
torch.Size([64, 8])
"""

import torch
from torch import Tensor

from fnunsup import _checks, objectives, optim, random
from fnunsup._numerics import Scalar
from fnunsup.models._shared import siamese
from fnunsup.models._shared.encoders import Model, Params, encode, init
from fnunsup.models._shared.siamese import Views, with_head
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree

__all__ = ["Model", "Params", "algorithm", "encode", "init", "loss", "with_head"]


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tree,
    augment: Views,
    *,
    temperature: Scalar = 0.2,
    training: bool = True,
) -> tuple[Tensor, Info, Params]:
    """The loss of each row, the "similarity" and "spread" of its embeddings, and the networks' new state.

    Args:
        batch: `x`, or `(x, groups)`.
        augment, temperature: As in `algorithm`.
        training: False puts the networks in inference mode.
    """
    x, groups = siamese.grouped(batch)
    view_key, layer_key = random.split(key)
    # Both views pass as one batch, so that batch norm cannot tell them apart.
    views = torch.cat(siamese.views(model, augment, view_key, x))
    z, new = siamese.embed(model, params, views, layer_key if training else None)
    z1, z2 = z[: len(x)], z[len(x) :]
    return objectives.nt_xent(z1, z2, temperature, groups=groups), siamese.agreement(z1, z2), new


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    augment: Views,
    *,
    temperature: Scalar = 0.2,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Gradient descent on `loss`.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)`, which makes a view, or a pair of such functions, one for each view.
        temperature: τ. A lower one gives more weight to the nearest negatives.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> model, views = with_head(fu.nn.linear(4, 4), 4), fu.data.augment.jitter(0.1)
    >>> training = algorithm(model, fu.optim.adam(), views, temperature=0.5)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['loss', 'similarity', 'spread']
    """
    _checks.within("temperature", temperature, 0, open_low=True)
    siamese.check_views(augment)

    def simclr(params: Params, key: Key, batch: Tree, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, temperature=temperature, training=training)

    objective, evaluate = siamese.by_row(simclr), siamese.held_out(simclr)
    return descend(objective, lambda key, data: init(model, key), optimizer, gradient=gradient, evaluate=evaluate)
