"""Barlow Twins (Zbontar et al., 2021): make the correlation matrix C of two views' codes the identity.

It minimises Σᵢ (1 − Cᵢᵢ)² + λ·Σᵢ≠ⱼ Cᵢⱼ². The loss belongs to a whole batch, so it has no per-example gradients.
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
    redundancy: Scalar = 0.005,
    training: bool = True,
) -> tuple[Tensor, Info, Params]:
    """The loss of the batch, the "similarity" and "spread" of its codes, and the networks' new state."""
    z1, z2, new = _siamese.codes(model, params, key, batch, augment, training)
    return objectives.barlow_twins(z1, z2, redundancy=redundancy), _siamese.agreement(z1, z2), new


def algorithm(model: Model, optimizer: optim.Optimizer, augment: Views, *, redundancy: Scalar = 0.005) -> Algorithm:
    """Train on two views from `augment(key, x)`, or from a pair of such functions. `redundancy` is λ."""

    def barlow_twins(params: Params, key: Key, batch: Tensor, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, redundancy=redundancy, training=training)

    return _siamese.descent(barlow_twins, lambda key, data: init(model, key), optimizer, augment)
