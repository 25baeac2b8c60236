"""What the methods that compare two views of each example share."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, nn, optim, random
from fnunsup._numerics import widen
from fnunsup.data.augment import Augmentation
from fnunsup.data.augment.combining import check
from fnunsup.models._algorithms import with_average
from fnunsup.models._encoders import Model, Networks, Params, checked_encoder, on_features
from fnunsup.models._inputs import (
    scaled,
)
from fnunsup.objectives._codes import unit_rows
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info, Init, per_row
from fnunsup.tree import Tree

Views: TypeAlias = Augmentation | tuple[Augmentation, Augmentation]


def with_head(encoder: nn.Net, features: int, *, hidden: int = 256, width: int = 128, divide_by: float = 1) -> Model:
    """An encoder of `features` outputs, and a head: linear, batch norm, ReLU, and linear to `width`."""
    return Model(checked_encoder(encoder), head(features, hidden, width), divide_by)


def head(features: int, hidden: int, width: int) -> nn.Net:
    hidden, width = _checks.count("hidden", hidden), _checks.count("width", width)
    layers = (
        on_features(features, hidden, bias=False),
        nn.batch_norm(hidden),
        nn.relu,
        nn.linear(hidden, width, bias=False),
    )
    return nn.sequential(*layers)


def project(model: Networks, params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Params]:
    """The codes of `x` and the networks' new state. No key means inference."""
    encoder_key, head_key = (None, None) if key is None else random.split(key)
    features, encoder = nn.forward(model.encoder, params.encoder, x, encoder_key)
    if features.ndim != 2:
        raise ValueError(
            f"the encoder must give [n, features], not {tuple(features.shape)}; end it with a pooling or nn.flatten"
        )
    codes, head = nn.forward(model.head, params.head, features, head_key)
    return codes, Params(encoder, head)


def views(model: Networks, augment: Views, key: Key, x: Tensor) -> tuple[Tensor, Tensor]:
    _checks.one_array("data", x)
    x = scaled(model, x)
    (first, second), (first_key, second_key) = _both(augment), random.split(key)
    return first(first_key, x), second(second_key, x)


def codes(
    model: Networks, params: Tree, key: Key, x: Tensor, augment: Views, training: bool
) -> tuple[Tensor, Tensor, Params]:
    """The codes of two views. They pass as one batch, so batch norm cannot tell them apart."""
    view_key, layer_key = random.split(key)
    both, new = project(model, params, torch.cat(views(model, augment, view_key, x)), layer_key if training else None)
    return both[: len(x)], both[len(x) :], new


def grouped(batch: Tree) -> tuple[Tensor, Tensor | None]:
    """The rows and their groups, from `x` or `(x, groups)`."""
    if isinstance(batch, Tensor):
        return batch, None
    # A Dataset is a pair too, but its labels must not slip into training unasked.
    if type(batch) not in (tuple, list) or len(batch) != 2:
        raise TypeError(f"`data` must be `x` or the plain tuple `(x, groups)`, not this {type(batch).__name__}")
    return batch[0], batch[1]


def agreement(z1: Tensor, z2: Tensor) -> Info:
    """The cosine of each example's two codes, and the squared distance of its direction from the batch's mean."""
    first, second = unit_rows(widen(z1.detach())), unit_rows(widen(z2.detach()))
    return {
        "similarity": (first * second).sum(1),
        "spread": (first - _collectives.all_gather(first).mean(0)).square().sum(1),
    }


def descent(
    loss: Callable[..., tuple[Tensor, Info, Tree]],
    init: Init | None,
    optimizer: optim.Optimizer,
    augment: Views,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """`descend` on `loss(params, key, batch, training=True)`, with held-out data in inference mode."""
    for augmentation in _both(augment):
        check(augmentation)

    @functools.wraps(loss)
    def by_row(params: Tree, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
        # `descend` shares no scalar loss among ranks, but ours have gathered the rows of all of them.
        losses, info, new = loss(params, key, batch)
        return losses.expand(len(grouped(batch)[0])), info, new

    def evaluate(params: Tree, key: Key, data: Tree) -> Info:
        losses, info, _ = loss(params, key, data, training=False)
        return per_row({"loss": losses, **info}, len(grouped(data)[0]))

    return descend(by_row, init, optimizer, gradient=gradient, evaluate=evaluate)


def start_target(online: Params, key: Key) -> dict[str, Any]:
    return {"target": optim.start_average(online), "steps": torch.zeros((), dtype=torch.int64, device=key.device)}


def with_target(online: Algorithm, init: Init, decay: Rate) -> Algorithm:
    """Each step of `online`, and then one of the moving average that `start_target` put in the params' buffers."""
    if not callable(decay):
        _checks.share("decay", decay)

    def follow(params: Tree, key: Key, batch: Tree) -> Tree:
        target, steps = params.buffers["target"], params.buffers["steps"]
        target = optim.moving_average(target, Params(params.encoder, params.head), value_at(decay, steps))
        return params._replace(buffers={**params.buffers, "target": target, "steps": steps + 1})

    return with_average(online, init, follow)


def _both(augment: Views) -> tuple[Augmentation, Augmentation]:
    if isinstance(augment, list) or (isinstance(augment, tuple) and len(augment) != 2):
        raise TypeError("`augment` must be one function, or a tuple of one for each view; chain several with compose")
    return augment if isinstance(augment, tuple) else (augment, augment)
