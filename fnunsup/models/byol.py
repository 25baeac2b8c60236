"""BYOL (Grill et al., 2020): from one view, predict the code that a moving average of the network gives the other.

It minimises 2 − 2·cos(predictor(z), z′), averaged over both directions, where z′ comes from the target network.
Constant codes would have no loss either, so watch "spread": it is 0 when they have collapsed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import nn, objectives, optim, random
from fnunsup.models import _encoders, _siamese
from fnunsup.models._encoders import encode
from fnunsup.models._siamese import Views
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, mean_gradient
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized

__all__ = ["Model", "Params", "algorithm", "encode", "init", "loss", "with_head"]


class Model(NamedTuple):
    """As `simclr.Model`, with a predictor from codes to codes."""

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
    """As `simclr.with_head`, with a predictor that is built like the head."""
    head = _siamese.with_head(encoder, features, hidden=hidden, width=width, divide_by=divide_by).head
    return Model(encoder, head, _siamese.head(width, hidden, width), divide_by)


def init(model: Model, key: Key) -> Params:
    online = _encoders.init(model, key)
    return Params(*online, model.predictor.init(random.fold_in(key, 0)), _siamese.start_target(online, key))


def loss(
    model: Model, params: Params, key: Key, batch: Tensor, augment: Views, *, training: bool = True
) -> tuple[Tensor, Info, Params]:
    """The loss of each row, the "similarity" and "spread" of its codes, and the online networks' new state."""
    view_key, *keys = random.split(key, 4)
    online_key, predictor_key, target_key = keys if training else [None] * 3
    both, rows = torch.cat(_siamese.views(model, augment, view_key, batch)), len(batch)
    codes, online = _siamese.project(model, params, both, online_key)
    predictions, predictor = nn.forward(model.predictor, params.predictor, codes, predictor_key)
    targets = _siamese.project(model, params.buffers["target"], both, target_key)[0]
    # Buffers are not trained anyway, and a stopped gradient would falsify those taken through `unroll`.
    losses = objectives.byol(predictions, targets.roll(rows, 0), stop_gradient=False)
    info = _siamese.agreement(codes[:rows], codes[rows:])
    return 0.5 * (losses[:rows] + losses[rows:]), info, Params(*online, predictor, params.buffers)


def algorithm(
    model: Model, optimizer: optim.Optimizer, augment: Views, *, decay: Rate = 0.99, gradient: Gradient = mean_gradient
) -> Algorithm:
    """Train on two views from `augment`. After each step the target keeps the share `decay`, a number or a schedule."""

    def byol(params: Params, key: Key, batch: Tensor, training: bool = True) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment, training=training)

    online = _siamese.descent(byol, None, optimizer, augment, gradient)
    return _siamese.with_target(online, lambda key, data: init(model, key), decay)
