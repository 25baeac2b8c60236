"""VICReg (Bardes, Ponce and LeCun, 2022): make two views' codes equal, while each column varies and none correlate.

It minimises λ·invariance + μ·variance + ν·covariance, the three `objectives.vicreg_terms`, which are also
its metrics. The loss belongs to a whole batch, so it has no per-example gradients.
"""

from torch import Tensor

from fnunsup import objectives, optim
from fnunsup._numerics import Scalar
from fnunsup.models import _siamese
from fnunsup.models._encoders import Model, Params, encode, init
from fnunsup.models._siamese import Views, with_head
from fnunsup.random import Key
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
    """The loss of the batch, its unweighted terms with "similarity" and "spread", and the networks' new state."""
    z1, z2, new = _siamese.codes(model, params, key, batch, augment, training)
    terms = objectives.vicreg_terms(z1, z2)
    return terms.weighted(invariance, variance, covariance), terms._asdict() | _siamese.agreement(z1, z2), new


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    augment: Views,
    *,
    invariance: Scalar = 25.0,
    variance: Scalar = 25.0,
    covariance: Scalar = 1.0,
) -> Algorithm:
    """Train on two views from `augment(key, x)`, or from a pair of such functions."""
    weights = {"invariance": invariance, "variance": variance, "covariance": covariance}

    def vicreg(params: Params, key: Key, batch: Tensor, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, training=training, **weights)

    return _siamese.descent(vicreg, lambda key, data: init(model, key), optimizer, augment)
