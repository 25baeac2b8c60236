"""BYOL (Grill et al., 2020): from one view, predict the embedding that a target network gives the other.

It minimises 2 − 2·cos(predictor(z), z′), averaged over both directions. z′ comes from the target network, a moving
average of the online one. Constant embeddings would have no loss either, so watch "spread": it is 0 when they
have collapsed.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> x, model = fu.random.normal(key, (64, 10)), with_head(fu.nn.mlp([10, 16, 8]), 8)
>>> training = algorithm(model, fu.optim.adam(), fu.data.augment.jitter(0.1))
>>> run = fu.fit(key, training, x, steps=3, progress=False)
>>> encode(model, run.params, x).shape
torch.Size([64, 8])
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, nn, objectives, optim, random
from fnunsup.models._shared import encoders, siamese
from fnunsup.models._shared.encoders import encode
from fnunsup.models._shared.siamese import Views
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.composition import alternate, map_params
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = ["Model", "Params", "algorithm", "encode", "init", "loss", "with_head"]


class Model(NamedTuple):
    """As `simclr.Model`, with a predictor from embeddings to embeddings."""

    encoder: nn.Net
    head: nn.Net
    predictor: nn.Net
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """`buffers` has the "target" encoder and head, and the "steps" that they have taken."""

    encoder: Tree
    head: Tree
    predictor: Tree
    buffers: Tree


def with_head(encoder: nn.Net, features: int, *, hidden: int = 256, width: int = 128, divide_by: float = 1) -> Model:
    """An encoder with a projection head and a predictor, each of them linear, batch norm, ReLU, linear.

    Args:
        encoder, features, hidden, width, divide_by: As in `simclr.with_head`.
    """
    head = siamese.with_head(encoder, features, hidden=hidden, width=width, divide_by=divide_by).head
    return Model(encoder, head, siamese.head(width, hidden, width), divide_by)


def init(model: Model, key: Key) -> Params:
    """Fresh params, with a target network that equals the online one."""
    online = encoders.init(model, key)
    return Params(*online, model.predictor.init(random.fold_in(key, 0)), siamese.start_target(online, key))


def loss(
    model: Model, params: Params, key: Key, batch: Tensor, augment: Views, *, training: bool = True
) -> tuple[Tensor, Info, Params]:
    """The loss of each row, the "similarity" and "spread" of its embeddings, and the online networks' new state.

    Args:
        batch: The examples.
        augment: As in `algorithm`.
        training: False puts the networks in inference mode.
    """
    view_key, *keys = random.split(key, 4)
    online_key, predictor_key, target_key = keys if training else [None] * 3
    both, rows = torch.cat(siamese.views(model, augment, view_key, batch)), len(batch)
    z, online = siamese.embed(model, params, both, online_key)
    predictions, predictor = nn.forward(model.predictor, params.predictor, z, predictor_key)
    targets = siamese.embed(model, params.buffers["target"], both, target_key)[0]
    # The target is not trained anyway, and stopping its gradient would make gradients through `unroll` wrong.
    losses = objectives.byol(predictions, targets.roll(rows, 0), stop_gradient=False)
    info = siamese.agreement(z[:rows], z[rows:])
    return 0.5 * (losses[:rows] + losses[rows:]), info, Params(*online, predictor, params.buffers)


def algorithm(
    model: Model, optimizer: optim.Optimizer, augment: Views, *, decay: Rate = 0.99, gradient: Gradient = mean_gradient
) -> Algorithm:
    """A gradient step on `loss`, and then a step of the target network toward the online one.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)`, which makes a view, or a pair of such functions, one for each view.
        decay: The share of its weights that the target keeps at each step, a number or a schedule.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> model, views = with_head(fu.nn.linear(4, 4), 4), fu.data.augment.jitter(0.1)
    >>> training = algorithm(model, fu.optim.adam(), views, decay=0.9)
    >>> sorted(fu.unroll(fu.random.key(0), training, torch.eye(4), steps=1)[1])
    ['loss', 'similarity', 'spread']
    """
    siamese.check_views(augment)
    if not callable(decay):
        _checks.share("decay", decay)

    def byol(params: Params, key: Key, batch: Tensor, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, training=training)

    def follow(params: Params, key: Key, batch: Tree) -> Params:
        return siamese.update_target(params, decay)

    return alternate(
        lambda key, data: init(model, key),
        descent=descend(siamese.by_row(byol), None, optimizer, gradient=gradient),
        average=map_params(follow),
        prefix=False,
        evaluate=siamese.held_out(byol),
    )
