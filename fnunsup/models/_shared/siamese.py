"""The parts common to the methods that compare two augmented views of each example."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, nn, optim, random
from fnunsup._numerics import widen
from fnunsup.data.augment import Augmentation, check
from fnunsup.models._shared.encoders import Model, Networks, Params, checked_encoder, on_features
from fnunsup.models._shared.inputs import scaled
from fnunsup.objectives._arguments import unit_rows
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.protocol import Evaluate, Info, per_row
from fnunsup.tree import Tree

Views: TypeAlias = Augmentation | tuple[Augmentation, Augmentation]
Loss: TypeAlias = Callable[..., tuple[Tensor, Info, Tree]]


def with_head(encoder: nn.Net, features: int, *, hidden: int = 256, width: int = 128, divide_by: float = 1) -> Model:
    """An encoder with a projection head: linear, batch norm, ReLU, linear.

    Args:
        encoder: A net from examples to [n, features].
        features: The width of its output.
        hidden, width: The widths of the head's hidden layer and of the embeddings that it gives.
        divide_by: Data is divided by it. Use 255 for uint8 images.
    """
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


def grouped(batch: Tree) -> tuple[Tensor, Tensor | None]:
    """The rows and their groups, from `x` or `(x, groups)`."""
    if isinstance(batch, Tensor):
        return batch, None
    # A labelled data set is a pair too, and its batches are lists. Its labels must not slip into training unasked.
    if type(batch) is not tuple or len(batch) != 2:
        raise TypeError(f"`data` must be `x` or the plain tuple `(x, groups)`, not this {type(batch).__name__}")
    return batch[0], batch[1]


def views(model: Networks, augment: Views, key: Key, x: Tensor) -> tuple[Tensor, Tensor]:
    """Two independent augmentations of each row of `x`."""
    _checks.one_array("data", x)
    x = scaled(model, x)
    (first, second), (first_key, second_key) = _both(augment), random.split(key)
    return first(first_key, x), second(second_key, x)


def embed(model: Networks, params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Params]:
    """The embeddings head(encoder(x)), and the networks' new state. Without a key they are in inference mode."""
    encoder_key, head_key = (None, None) if key is None else random.split(key)
    features, encoder = nn.forward(model.encoder, params.encoder, x, encoder_key)
    if features.ndim != 2:
        raise ValueError(
            f"the encoder must give [n, features], not {tuple(features.shape)}; end it with a pooling or nn.flatten"
        )
    embeddings, head = nn.forward(model.head, params.head, features, head_key)
    return embeddings, Params(encoder, head)


def agreement(z1: Tensor, z2: Tensor) -> Info:
    """The "similarity" and "spread" of each example.

    The first is the cosine of its two embeddings. The second is the squared distance of its normalised embedding
    from the batch's mean, which is 0 for every row when the embeddings have collapsed.
    """
    first, second = unit_rows(widen(z1.detach())), unit_rows(widen(z2.detach()))
    return {
        "similarity": (first * second).sum(1),
        "spread": (first - _collectives.all_gather(first).mean(0)).square().sum(1),
    }


def by_row(loss: Loss) -> Loss:
    """`loss` with one value for each row, so that a loss of the whole batch is repeated.

    `descend` refuses a scalar loss when ranks share a batch, but these losses have gathered the rows of all ranks.
    """

    @functools.wraps(loss)
    def repeated(params: Tree, key: Key, batch: Tree) -> tuple[Tensor, Info, Tree]:
        losses, info, new = loss(params, key, batch)
        return losses.expand(len(grouped(batch)[0])), info, new

    return repeated


def held_out(loss: Loss) -> Evaluate:
    """The held-out metrics: `loss` and its info with `training=False`."""

    def evaluate(params: Tree, key: Key, data: Tree) -> Info:
        losses, info, _ = loss(params, key, data, training=False)
        return per_row({"loss": losses, **info}, len(grouped(data)[0]))

    return evaluate


def start_target(online: Params, key: Key) -> dict[str, Any]:
    """The buffers of a target network, which starts as a copy of the online one."""
    return {"target": optim.start_average(online), "steps": torch.zeros((), dtype=torch.int64, device=key.device)}


def update_target(params: Tree, decay: Rate) -> Tree:
    """`params` after target ← decay·target + (1 − decay)·online."""
    target, steps = params.buffers["target"], params.buffers["steps"]
    target = optim.moving_average(target, Params(params.encoder, params.head), value_at(decay, steps))
    return params._replace(buffers={**params.buffers, "target": target, "steps": steps + 1})


def check_views(augment: Views) -> None:
    for augmentation in _both(augment):
        check(augmentation)


def _both(augment: Views) -> tuple[Augmentation, Augmentation]:
    if isinstance(augment, list) or (isinstance(augment, tuple) and len(augment) != 2):
        raise TypeError("`augment` must be one function, or a tuple of one for each view; chain several with compose")
    return augment if isinstance(augment, tuple) else (augment, augment)
