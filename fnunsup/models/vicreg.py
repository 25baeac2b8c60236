"""VICReg (Bardes, Ponce and LeCun, 2022): equal embeddings for two views, in dimensions that vary and are uncorrelated.

It minimises λ·invariance + μ·variance + ν·covariance, the three `objectives.vicreg_terms`, which are also
its metrics. The loss belongs to a whole batch, so it has no per-example gradients.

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
    invariance: Scalar = 25.0,
    variance: Scalar = 25.0,
    covariance: Scalar = 1.0,
    training: bool = True,
) -> tuple[Tensor, Info, Params]:
    """The loss of the batch, its unweighted terms with "similarity" and "spread", and the networks' new state.

    Args:
        batch: The examples.
        augment, invariance, variance, covariance: As in `algorithm`.
        training: False puts the networks in inference mode.
    """
    view_key, layer_key = random.split(key)
    # Both views pass as one batch, so that batch norm cannot tell them apart.
    views = torch.cat(siamese.views(model, augment, view_key, batch))
    z, new = siamese.embed(model, params, views, layer_key if training else None)
    z1, z2 = z[: len(batch)], z[len(batch) :]
    terms = objectives.vicreg_terms(z1, z2)
    return terms.weighted(invariance, variance, covariance), terms._asdict() | siamese.agreement(z1, z2), new


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    augment: Views,
    *,
    invariance: Scalar = 25.0,
    variance: Scalar = 25.0,
    covariance: Scalar = 1.0,
) -> Algorithm:
    """Gradient descent on `loss`.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)`, which makes a view, or a pair of such functions, one for each view.
        invariance: λ, the weight of the squared difference between the two views' embeddings.
        variance: μ, the weight of the penalty on a dimension whose standard deviation is below 1.
        covariance: ν, the weight of the squared covariances between dimensions.

    >>> import fnunsup as fu
    >>> model, views = with_head(fu.nn.linear(4, 4), 4), fu.data.augment.jitter(0.1)
    >>> training = algorithm(model, fu.optim.adam(), views, covariance=2.0)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['covariance', 'invariance', 'loss', 'similarity', 'spread', 'variance']
    """
    siamese.check_views(augment)
    weights = {"invariance": invariance, "variance": variance, "covariance": covariance}

    def vicreg(params: Params, key: Key, batch: Tensor, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, training=training, **weights)

    evaluate = siamese.held_out(vicreg)
    return descend(siamese.by_row(vicreg), lambda key, data: init(model, key), optimizer, evaluate=evaluate)
