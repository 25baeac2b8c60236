"""Rotation prediction (Gidaris, Singh and Komodakis, 2018).

Each image is shown in all four quarter turns, and a linear head on the encoder's features minimises the
cross-entropy of the turn. The metrics are "loss" and "accuracy", which are log 4 and ¼ by chance.

>>> import fnunsup as fu
>>> key, encoder = fu.random.key(0), fu.nn.sequential(fu.nn.flatten, fu.nn.mlp([64, 16, 8]))
>>> images, model = fu.random.uniform(key, (32, 1, 8, 8)), with_head(encoder, 8)
>>> run = fu.fit(key, algorithm(model, fu.optim.adam()), images, steps=3, progress=False)
>>> encode(model, run.params, images).shape
torch.Size([32, 8])
"""

from functools import partial
from typing import Any

from torch import Tensor

from fnunsup import _checks, nn, optim, random
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models._shared.encoders import Model, Params, checked_encoder, init, on_features
from fnunsup.models._shared.inputs import augmented, blockwise, check_augmentations, scaled_floats
from fnunsup.objectives.pretext import rotation_prediction
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.protocol import Algorithm, Info

__all__ = ["Model", "Params", "algorithm", "encode", "evaluate", "init", "loss", "predict", "with_head"]


def with_head(encoder: nn.Net, features: int, *, divide_by: float = 1) -> Model:
    """An encoder with a linear head that has a logit for each turn.

    Args:
        encoder: A net from square images to [n, features].
        features: The width of its output.
        divide_by: Data is divided by it. Use 255 for uint8 images.
    """
    return Model(checked_encoder(encoder), on_features(features, 4), divide_by)


def loss(
    model: Model, params: Params, key: Key, batch: Tensor, *, augment: Augmentation | None = None
) -> tuple[Tensor, Info, Params]:
    """The loss and accuracy of each image, and the networks' new state.

    Args:
        batch: Upright images.
        augment: As in `algorithm`.
    """
    _checks.one_array("data", batch)
    augment_key, *layer_keys = random.split(key, 3)
    return _scored(model, params, augmented(augment, augment_key, scaled_floats(model, batch)), *layer_keys)


def evaluate(model: Model, params: Params, key: Key, data: Any) -> Info:
    """The loss and accuracy of each image, in inference mode.

    Args:
        data: Upright images.
    """
    losses, info, _ = _scored(model, params, scaled_floats(model, as_array(data, "held_out")), None, None)
    return {"loss": losses, **info}


def _scored(
    model: Model, params: Params, x: Tensor, encoder_key: Key | None, head_key: Key | None
) -> tuple[Tensor, Info, Params]:
    encoder, head = params

    def classify(images: Tensor) -> Tensor:
        nonlocal encoder, head
        features, encoder = nn.forward(model.encoder, encoder, images, encoder_key)
        logits, head = nn.forward(model.head, head, features, head_key)
        return logits

    losses, accuracy = rotation_prediction(classify, x)
    return losses, {"accuracy": accuracy}, Params(encoder, head)


def encode(model: Model, params: Params, x: Any) -> Tensor:
    """The encoder's features of each image.

    Args:
        x: The images.
    """
    return blockwise(lambda x: model.encoder.apply(params.encoder, scaled_floats(model, x)), as_array(x, "x"))


def predict(model: Model, params: Params, x: Any) -> Tensor:
    """The number of quarter turns counterclockwise, 0 to 3, by which each image seems to be off upright.

    Args:
        x: The images.
    """
    return model.head.apply(params.head, encode(model, params, x)).argmax(1)


def algorithm(
    model: Model, optimizer: optim.Optimizer, *, augment: Augmentation | None = None, gradient: Gradient = mean_gradient
) -> Algorithm:
    """Gradient descent on `loss`. The training images must be upright.

    Args:
        optimizer: One of `fu.optim`.
        augment: `fn(key, x)`, applied before the turns.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> key, model = fu.random.key(0), with_head(fu.nn.sequential(fu.nn.flatten), 16)
    >>> sorted(fu.unroll(key, algorithm(model, fu.optim.adam()), fu.random.uniform(key, (8, 1, 4, 4)), steps=1)[1])
    ['accuracy', 'loss']
    """
    check_augmentations(augment=augment)

    def rotation(params: Params, key: Key, batch: Tensor) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, augment=augment)

    return descend(
        rotation, lambda key, data: init(model, key), optimizer, gradient=gradient, evaluate=partial(evaluate, model)
    )
