"""SimCLR (Chen et al., 2020): tell each example's other view from the rest of the batch.

With z = head(encoder(augment(x))), a view i whose partner is j has the loss
−log [exp(cos(zᵢ, zⱼ)/τ) / Σₖ≠ᵢ exp(cos(zᵢ, zₖ)/τ)]. The data is `x`, or `(x, groups)` with an integer for
each row: rows of one group are not each other's negatives.
"""

from torch import Tensor

from fnunsup import _checks, objectives, optim
from fnunsup._numerics import Scalar
from fnunsup.models import _siamese
from fnunsup.models._encoders import Model, Params, encode, init
from fnunsup.models._siamese import Views, with_head
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, mean_gradient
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
    """The loss of each row, the "similarity" and "spread" of its codes, and the networks' new state."""
    x, groups = _siamese.grouped(batch)
    z1, z2, new = _siamese.codes(model, params, key, x, augment, training)
    return objectives.nt_xent(z1, z2, temperature, groups=groups), _siamese.agreement(z1, z2), new


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    augment: Views,
    *,
    temperature: Scalar = 0.2,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Train on two views from `augment(key, x)`, or from a pair of such functions."""
    _checks.within("temperature", temperature, 0, open_low=True)

    def simclr(params: Params, key: Key, batch: Tree, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, temperature=temperature, training=training)

    return _siamese.descent(simclr, lambda key, data: init(model, key), optimizer, augment, gradient)
