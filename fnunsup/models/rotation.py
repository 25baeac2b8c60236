"""Rotation prediction (Gidaris, Singh and Komodakis, 2018).

Each image is shown in all four quarter turns, and a linear head on the encoder's features minimises the
cross-entropy of the turn. The metrics are "loss" and "accuracy", which are log 4 and ¼ by chance.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup.models._blockwise import blockwise, checked
from fnunsup.models._changes import Change, changed, check_changes
from fnunsup.objectives.pretext import rotation_prediction
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.protocol import Algorithm, Info
from fnunsup.tree import Tree, summarized


class Model(NamedTuple):
    """`encoder` takes square images to [n, features].

    Each batch is divided by `divide_by`, so that uint8 images need no float copy: use 255.
    """

    encoder: nn.Net
    features: int
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    encoder: Tree
    head: Tree


def init(model: Model, key: Key) -> Params:
    encoder_key, head_key = random.split(key)
    return Params(model.encoder.init(encoder_key), _head(model).init(head_key))


def encode(model: Model, params: Params, x: Any) -> Tensor:
    """The features of each image."""
    return blockwise(lambda x: model.encoder.apply(params.encoder, x / model.divide_by), checked(x))


def predict(model: Model, params: Params, x: Any) -> Tensor:
    """The number of quarter turns counterclockwise, 0 to 3, by which each image seems to be off upright."""
    return _head(model).apply(params.head, encode(model, params, x)).argmax(1)


def algorithm(model: Model, optimizer: optim.Optimizer, *, augment: Change | None = None) -> Algorithm:
    """Train on upright images. `augment` is `fn(key, x)`, applied before the turns."""
    check_changes(augment=augment)
    _checks.within("divide_by", model.divide_by, 0, open_low=True)

    def scored(params: Params, x: Tensor, key: Key | None) -> tuple[Tensor, Info, Params]:
        encoder = params.encoder

        def classify(images: Tensor) -> Tensor:
            nonlocal encoder
            features, encoder = nn.forward(model.encoder, params.encoder, images, key)
            return _head(model).apply(params.head, features)

        losses, accuracy = rotation_prediction(classify, x)
        return losses, {"accuracy": accuracy}, Params(encoder, params.head)

    def loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info, Params]:
        _checks.one_array("data", x)
        augment_key, encoder_key = random.split(key)
        return scored(params, changed(augment, augment_key, x / model.divide_by), encoder_key)

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        _checks.one_array("held_out", x)
        losses, info, _ = scored(params, x / model.divide_by, None)
        return {"loss": losses, **info}

    return descend(loss, lambda key, data: init(model, key), optimizer, evaluate=evaluate)


def _head(model: Model) -> nn.Net:
    return nn.linear(_checks.count("features", model.features), 4)
