"""A head on an encoder, trained on labels: fine-tuning, or the same network from scratch.

It minimises the mean of weight[y] · −log softmax(head(encoder(x)))[y]. Data is the pair (x, y), with
classes numbered from 0. The metrics are "loss" and "accuracy", and on held-out data "balanced_accuracy".

>>> import fnunsup as fu
>>> x, y, model = torch.eye(4), torch.tensor([0, 0, 1, 1]), with_head(fu.nn.linear(4, 8), 8, classes=2)
>>> run = fu.fit(fu.random.key(0), algorithm(model, fu.optim.adam(0.1)), (x, y), steps=10, progress=False)
>>> predict(model, run.params, x)
tensor([0, 0, 1, 1])
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, nn, optim, random, tree
from fnunsup._numerics import Scalar, cast, sum_by, widen
from fnunsup.data import as_tensors
from fnunsup.data._features import in_fitted_order
from fnunsup.data.arrays import as_array
from fnunsup.data.augment import Augmentation
from fnunsup.models._shared.encoders import (
    ROWS_AT_ONCE,
    check_model,
    checked_encoder,
    encode,
    encoder_params,
    on_features,
)
from fnunsup.models._shared.inputs import augmented, blockwise, check_augmentations, scaled
from fnunsup.objectives.classification import check_labels, class_cross_entropy
from fnunsup.random import Key
from fnunsup.train.descent import Gradient, descend, mean_gradient
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree, summarized

__all__ = [
    "Model",
    "Params",
    "algorithm",
    "encode",
    "evaluate",
    "init",
    "logits",
    "loss",
    "predict",
    "probabilities",
    "with_head",
]

Batch: TypeAlias = tuple[Tensor, Tensor]
ClassWeights: TypeAlias = str | Sequence[Scalar] | Tensor | None


class Model(NamedTuple):
    """The head turns the encoder's output into [rows, classes] logits. Use the `divide_by` of its pretraining."""

    encoder: nn.Net
    head: nn.Net
    classes: int
    divide_by: float = 1


@summarized
class Params(NamedTuple):
    """`buffers` holds the "class_weights", which an algorithm sets from its own data when it starts."""

    encoder: Tree
    head: Tree
    buffers: dict[str, Tensor]


def with_head(
    encoder: nn.Net, features: int, classes: int, *, divide_by: float = 1, dtype: torch.dtype | None = None
) -> Model:
    """An encoder with a linear head.

    Args:
        encoder: A net from examples to [rows, features].
        features: The width of its output.
        classes: The number of classes.
        divide_by: Data is divided by it. Use the value that the encoder was pretrained with.
        dtype: The dtype of the head's weights.
    """
    classes = _checks.count("classes", classes, minimum=2)
    return Model(checked_encoder(encoder), on_features(features, classes, dtype=dtype), classes, divide_by)


def init(model: Model, key: Key, encoder: Tree = None) -> Params:
    """A fresh head on a pretrained or a fresh encoder. Pass the result to `fit` or `sweep` as `params`.

    Args:
        encoder: The encoder's pretrained params, or a method's whole params, whose column names the result then keeps.
    """
    names = _columns.names_of(encoder)
    encoder = encoder_params(model.encoder, key, encoder)
    key = on_device_of(key, encoder) if encoder is not None and tree.leaves(encoder) else key
    encoder_key, head_key = random.split(key)
    encoder = model.encoder.init(encoder_key) if encoder is None else encoder
    buffers = {"class_weights": torch.ones(model.classes, device=key.device)}
    return _columns.named(Params(encoder, model.head.init(head_key), buffers), names)


def loss(
    model: Model, params: Params, key: Key, batch: Batch, *, frozen: bool = False, augment: Augmentation | None = None
) -> tuple[Tensor, Info, Params]:
    """The weighted loss of each row, whether its prediction is right, and the networks' new state.

    Args:
        batch: The pair (x, y).
        frozen, augment: As in `algorithm`.
    """
    augment_key, layer_key = random.split(key)
    encoder_key, head_key = random.split(layer_key)
    x, y = augmented(augment, augment_key, scaled(model, batch[0])), batch[1]
    features, encoder = nn.forward(model.encoder, params.encoder, x, None if frozen else encoder_key)
    scores, head = nn.forward(model.head, params.head, features, head_key)
    losses = class_cross_entropy(scores, y, params.buffers["class_weights"])
    return losses, {"accuracy": scores.argmax(1) == y}, Params(encoder, head, params.buffers)


def evaluate(model: Model, params: Params, key: Key, data: Batch) -> Info:
    """Each row's loss and accuracy in inference mode, and the mean recall of the classes that occur.

    Args:
        data: The pair (x, y).
    """
    x, y = _pair(model, as_tensors(in_fitted_order(data, params, "data"), "held_out"), "held_out")
    scores = _logits(model, params, x)
    right = (scores.argmax(1) == y).double()
    counts = _counts(model, y)
    return {
        "loss": class_cross_entropy(scores, y, params.buffers["class_weights"]),
        "accuracy": right,
        "balanced_accuracy": (right / counts[y]).sum() / (counts > 0).sum(),
    }


@_columns.matched("params", "x")
def logits(model: Model, params: Params, x: Any) -> Tensor:
    """The head's output [rows, classes], in inference mode.

    Args:
        x: The examples.
    """
    return _logits(model, params, as_array(x, "x"))


def probabilities(model: Model, params: Params, x: Any) -> Tensor:
    """The probability of each class, [rows, classes].

    Args:
        x: The examples.
    """
    return widen(logits(model, params, x)).softmax(1)


def predict(model: Model, params: Params, x: Any) -> Tensor:
    """The likeliest class of each row.

    Args:
        x: The examples.
    """
    return logits(model, params, x).argmax(1)


def algorithm(
    model: Model,
    optimizer: optim.Optimizer,
    *,
    class_weights: ClassWeights = None,
    frozen: bool = False,
    encoder_rate: Scalar | None = None,
    augment: Augmentation | None = None,
    gradient: Gradient = mean_gradient,
) -> Algorithm:
    """Train on pairs (x, y). To start from a pretrained encoder, give `fit` or `sweep` the params from `init`.

    Args:
        optimizer: One of `fu.optim`.
        class_weights: "balanced", or a weight for each class. They are scaled to mean 1 over each run's data.
        frozen: Train only the head. The encoder runs in inference mode, and its statistics stay as they are.
        encoder_rate: The encoder's learning rate as a share of the head's.
        augment: `fn(key, x)`, applied to each training batch.
        gradient: Replaces the mean gradient, as in `descend`.

    >>> import fnunsup as fu
    >>> training = algorithm(with_head(fu.nn.linear(4, 8), 8, 2), fu.optim.adam(), class_weights="balanced")
    >>> training.init(fu.random.key(0), (torch.eye(4), torch.tensor([0, 0, 0, 1]))).params.buffers
    {'class_weights': tensor([0.6667, 2.0000])}
    """
    check_model(model)
    weights_of = _weigher(model, class_weights)
    check_augmentations(augment=augment)
    if not isinstance(frozen, bool):
        raise TypeError(f"`frozen` must be True or False, not {type(frozen).__name__}; in a sweep, put it in `static`")
    if encoder_rate is not None:
        _checks.within("encoder_rate", encoder_rate, 0)
        optimizer = optim.chain(optimizer, _slowed_encoder(encoder_rate))

    def weighted_cross_entropy(params: Params, key: Key, batch: Batch) -> tuple[Tensor, Info, Params]:
        return loss(model, params, key, batch, frozen=frozen, augment=augment)

    wrt, held_out = "head" if frozen else None, partial(evaluate, model)
    descent = descend(weighted_cross_entropy, None, optimizer, wrt=wrt, gradient=gradient, evaluate=held_out)

    def start(key: Key, data: Batch, params: Params | None = None) -> State:
        if params is not None and not isinstance(params, Params):
            raise TypeError("`params` must be a classifier's; make them with classifier.init(model, key, encoder)")
        weights = weights_of(_counts(model, _pair(model, data, "data")[1]))
        params = init(model, key) if params is None else params
        return descent.init(key, data, params._replace(buffers={"class_weights": weights.float()}))

    return descent._replace(init=start)


def _weigher(model: Model, class_weights: ClassWeights) -> Callable[[Tensor], Tensor]:
    """A function from the number of rows in each class to its weight."""
    balanced = isinstance(class_weights, str)
    if balanced:
        _checks.choice("class_weights", class_weights, ["balanced"])
    given: Any = [1.0] * model.classes if balanced or class_weights is None else class_weights
    if isinstance(given, dict) or not hasattr(given, "__len__") or len(given) != model.classes:
        raise ValueError(f"`class_weights` must be 'balanced' or list a weight for each of {model.classes} classes")
    for weight in given:
        _checks.within("class_weights", weight, 0, open_low=True)

    def weights_of(counts: Tensor) -> Tensor:
        weights = torch.stack([torch.as_tensor(weight).to(counts) for weight in given])
        weights = weights / counts.clamp(min=1) if balanced else weights
        return weights * counts.sum() / (weights * counts).sum()

    return weights_of


def _slowed_encoder(rate: Scalar) -> optim.Optimizer:
    def update(updates: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return {path: cast(rate, x) * x if path.startswith("encoder") else x for path, x in updates.items()}, state

    return optim.Optimizer(lambda params: (), update, _describe.call("encoder_rate", rate))


def _logits(model: Model, params: Params, x: Tensor) -> Tensor:
    def block(x: Tensor) -> Tensor:
        return model.head.apply(params.head, model.encoder.apply(params.encoder, scaled(model, x)))

    return blockwise(block, x, rows=ROWS_AT_ONCE)


def _counts(model: Model, y: Tensor) -> Tensor:
    return sum_by(y, torch.ones_like(y, dtype=torch.float64), model.classes)


def _pair(model: Model, data: Batch, name: str) -> Batch:
    if not isinstance(data, tuple | list) or len(data) != 2 or data[1].ndim != 1:
        raise TypeError(f"`{name}` must be the pair (x, y), with one class in y for each row")
    check_labels(data[1], model.classes, name)
    return data[0], data[1].long()
