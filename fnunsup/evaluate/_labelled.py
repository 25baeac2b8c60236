"""What the probes share: labelled rows, class weights and scores."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fnunsup import _columns
from fnunsup.data.arrays import as_array
from fnunsup.data.columns import encode

Pair: TypeAlias = tuple[Any, Any]
ClassWeights: TypeAlias = str | Mapping[Any, float] | None


class Labelled(NamedTuple):
    x: Tensor
    codes: Tensor  # indices into the training set's classes, or −1 for another label
    labels: np.ndarray
    columns: _columns.Names | None = None


def unpacked(pair: Pair, name: str) -> Pair:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"`{name}` must be the pair (features, labels), not a {type(pair).__name__}")
    return pair[0], pair[1]


def training(pair: Pair) -> tuple[Labelled, np.ndarray]:
    """The checked training set, and its classes in order."""
    table, labels = unpacked(pair, "train")
    x = as_array(table, "train").detach()
    classes, codes = encode(labels, "train", len(x))
    if len(classes) < 2:
        raise ValueError(f"`train` has only the label {classes.tolist()[0]!r}; a probe needs two classes or more")
    return Labelled(x, torch.as_tensor(codes, device=x.device), classes[codes], _columns.names_of(table)), classes


def held_out(pair: Pair, name: str, train: Labelled, classes: np.ndarray) -> Labelled:
    table, labels = unpacked(pair, name)
    x = as_array(_columns.aligned(table, train.columns, name, "train"), name).detach()
    if x.shape[1:] != train.x.shape[1:]:
        raise ValueError(f"`{name}` has rows of shape {tuple(x.shape[1:])}, but `train` has {tuple(train.x.shape[1:])}")
    names, codes = encode(labels, name, len(x))
    known = _places(names, classes)
    if (known < 0).all():
        raise ValueError(f"no label of `{name}`, {_some(names)}, is among those of `train`, {_some(classes)}")
    return Labelled(x, torch.as_tensor(known[codes], device=x.device), names[codes])


def validating(pair: Pair, train: Labelled, classes: np.ndarray) -> Labelled:
    rows = held_out(pair, "validation", train, classes)
    if (unknown := rows.labels[(rows.codes < 0).cpu().numpy()]).size:
        raise ValueError(f"`validation` has the label {unknown.tolist()[0]!r}, which `train` lacks; drop those rows")
    return rows


def flat(x: Any, width: int | None = None) -> Tensor:
    """Rows of any shape as a matrix."""
    x = as_array(x).detach()
    x = x.reshape(len(x), -1)
    if width is not None and x.shape[1] != width:
        raise ValueError(f"`x` has {x.shape[1]} features, but the probe was fitted on {width}")
    return x


def decoded(codes: Tensor, classes: np.ndarray) -> Any:
    """Labels as the user gave them: a tensor for numbers, and an array for text."""
    labels = classes[codes.cpu().numpy()]
    return torch.as_tensor(labels, device=codes.device) if classes.dtype.kind in "biuf" else labels


def weights_of(class_weights: ClassWeights, codes: Tensor, classes: np.ndarray) -> Tensor:
    """A weight for each class, such that the rows have mean weight 1."""
    counts = codes.bincount(minlength=len(classes)).double()
    if class_weights is None:
        weights = torch.ones_like(counts)
    elif isinstance(class_weights, Mapping):
        if set(class_weights) != set(classes.tolist()) or not all(0 < w < math.inf for w in class_weights.values()):
            raise ValueError(f"`class_weights` must give a positive weight to each label of `train`, {_some(classes)}")
        weights = counts.new_tensor([class_weights[label] for label in classes.tolist()])
    elif isinstance(class_weights, str) and class_weights == "balanced":
        weights = 1 / counts
    else:
        raise ValueError(f"`class_weights` must be None, 'balanced' or a dict by label, not {class_weights!r:.60}")
    return weights * len(codes) / (weights @ counts)


def correct(labels: Any, predictions: Any) -> tuple[np.ndarray, np.ndarray]:
    """Whether each prediction is right, and each row's class as a code."""
    classes, codes = encode(labels, "labels")
    return recoded(predictions, classes, len(codes)) == codes, codes


def recoded(predictions: Any, classes: np.ndarray, rows: int) -> np.ndarray:
    """Each prediction's index into `classes`, or −1."""
    names, codes = encode(predictions, "predictions", rows)
    if isinstance(names[0], str) != isinstance(classes[0], str):
        raise ValueError(f"`predictions`, {_some(names)}, are of another kind than the labels, {_some(classes)}")
    return _places(names, classes)[codes]


def recalls(right: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share that is right, and the rows, of each class that occurs."""
    counts = np.bincount(codes)
    return np.bincount(codes, right)[counts > 0] / counts[counts > 0], counts[counts > 0]


def scores(labels: Any, predictions: Any) -> tuple[float, float]:
    """Accuracy, and balanced accuracy: the mean recall of the classes in `labels`."""
    right, codes = correct(labels, predictions)
    return float(right.mean()), float(recalls(right, codes)[0].mean())


def score_text(probe: Any) -> str:
    return f"accuracy={probe.accuracy:.4f}, balanced_accuracy={probe.balanced_accuracy:.4f}"


def _places(names: np.ndarray, classes: np.ndarray) -> np.ndarray:
    index = {label: i for i, label in enumerate(classes.tolist())}
    return np.array([index.get(label, -1) for label in names.tolist()])


def _some(labels: np.ndarray) -> str:
    return ", ".join(map(repr, labels[:5].tolist())) + (" and more" if len(labels) > 5 else "")
