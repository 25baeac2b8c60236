"""The supervised loss, for fine-tuning."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import widen
from fnunsup.objectives import _arguments


def class_cross_entropy(
    logits: Float[Tensor, "rows classes"],
    labels: Int[Tensor, " rows"],
    weights: Float[Tensor, " classes"] | None = None,
) -> Float[Tensor, " rows"]:
    """−weights[label] · log softmax(logits)[label], for each row.

    >>> class_cross_entropy(torch.zeros(2, 2), torch.tensor([0, 1]), torch.tensor([1.0, 10.0]))
    tensor([0.6931, 6.9315])
    """
    _arguments.tensors(logits=logits, labels=labels)
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"`logits` must be [rows, classes] and `labels` [rows], not {tuple(logits.shape)} and {tuple(labels.shape)}"
        )
    check_labels(labels, logits.shape[1], "labels")
    losses = -widen(logits).log_softmax(1).gather(1, labels.long()[:, None])[:, 0]
    if weights is None:
        return losses
    _arguments.tensors(weights=weights)
    if weights.shape != logits.shape[1:]:
        raise ValueError(
            f"`weights` must have one entry for each of {logits.shape[1]} classes, not {tuple(weights.shape)}"
        )
    return weights.to(losses.dtype)[labels.long()] * losses


def check_labels(labels: Tensor, classes: int, name: str) -> None:
    if labels.is_floating_point():
        raise TypeError(f"`{name}` must hold integer classes, not {labels.dtype}; convert them with .long()")
    if (bounds := _checks.bounds(labels.to(torch.int64))) and not 0 <= bounds[0] <= bounds[1] < classes:
        raise ValueError(f"`{name}` must hold classes from 0 to {classes - 1}, not from {bounds[0]} to {bounds[1]}")
