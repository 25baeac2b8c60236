"""Barlow Twins (Zbontar et al., 2021): make the cross-correlation C of two views' embeddings the identity.

It minimises Σᵢ (1 − Cᵢᵢ)² + λ·Σᵢ≠ⱼ Cᵢⱼ². The loss belongs to a whole batch, so it has no per-example gradients.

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

from fnunsup import objectives, optim, random
from fnunsup._numerics import Scalar
from fnunsup.models._shared import siamese
from fnunsup.models._shared.encoders import Model, Params, encode, init
from fnunsup.models._shared.siamese import Views, with_head
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info

__all__ = ["Model", "Params", "algorithm", "encode", "init", "loss", "with_head"]


def loss(
    model: Model,
    params: Params,
    key: Key,
    batch: Tensor,
    augment: Views,
    *,
    redundancy: Scalar = 0.005,
    training: bool = True,
) -> tuple[Tensor, Info, Params]:
    """The loss of the batch, the "similarity" and "spread" of its embeddings, and the networks' new state.

    Args:
        batch: The examples.
        augment, redundancy: As in `algorithm`.
        training: False puts the networks in inference mode.
    """
    view_key, layer_key = random.split(key)
    # Both views pass as one batch, so that batch norm cannot tell them apart.
    views = torch.cat(siamese.views(model, augment, view_key, batch))
    z, new = siamese.embed(model, params, views, layer_key if training else None)
    z1, z2 = z[: len(batch)], z[len(batch) :]
    return objectives.barlow_twins(z1, z2, redundancy=redundancy), siamese.agreement(z1, z2), new


def algorithm(model: Model, optimizer: optim.Optimizer, augment: Views, *, redundancy: Scalar = 0.005) -> Algorithm:
    """Gradient descent on `loss`.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)`, which makes a view, or a pair of such functions, one for each view.
        redundancy: λ, the weight of the correlations between different dimensions.

    >>> import fnunsup as fu
    >>> model, views = with_head(fu.nn.linear(4, 4), 4), fu.data.augment.jitter(0.1)
    >>> training = algorithm(model, fu.optim.adam(), views, redundancy=0.01)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['loss', 'similarity', 'spread']
    """
    siamese.check_views(augment)

    def barlow_twins(params: Params, key: Key, batch: Tensor, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, redundancy=redundancy, training=training)

    evaluate = siamese.held_out(barlow_twins)
    return descend(siamese.by_row(barlow_twins), lambda key, data: init(model, key), optimizer, evaluate=evaluate)
