"""Losses of pretext tasks: filling in what is hidden, and telling how an image was turned."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import row_sums, widen
from fnunsup.objectives import _arguments


def masked_cross_entropy(
    logits: Float[Tensor, "rows time vocabulary"], tokens: Int[Tensor, "rows time"], hidden: Bool[Tensor, "rows time"]
) -> Tensor:
    """Each row's mean of −log softmax(logits)[token] over its `hidden` positions, in nats, and 0 if it has none.

    What `logits` and `tokens` hold at the other positions has no effect.
    """
    _arguments.tensors(logits=logits)
    _arguments.matching(tokens=tokens, hidden=hidden)
    if logits.shape[:-1] != tokens.shape or tokens.is_floating_point():
        raise ValueError(
            f"`tokens` must be integers, one for each vector in `logits` of shape {tuple(logits.shape)}, "
            f"not {tokens.dtype} {tuple(tokens.shape)}"
        )
    tokens = torch.where(_flags(hidden), tokens.long(), 0)
    if (span := _checks.bounds(tokens)) and not 0 <= span[0] <= span[1] < logits.shape[-1]:
        raise ValueError(f"hidden `tokens` must be from 0 to {logits.shape[-1] - 1}, but span {span}")
    log_probs = torch.where(hidden[..., None], widen(logits), 0).log_softmax(-1)
    return masked_mean(-log_probs.gather(-1, tokens[..., None])[..., 0], hidden)


def masked_mse(prediction: Tensor, x: Float[Tensor, "rows *features"], hidden: Tensor) -> Tensor:
    """Each row's mean squared error over its `hidden` elements, and 0 if it has none.

    `hidden` has the shape of `x`, or of its first axes: [rows, patches] for [rows, patches, pixels].
    What `prediction` and `x` hold elsewhere has no effect, even NaN.
    """
    _arguments.matching(prediction=prediction, x=x)
    _arguments.tensors(hidden=hidden)
    if hidden.shape != x.shape[: max(1, hidden.ndim)]:
        raise ValueError(f"`hidden` must match the first axes of `x`, {tuple(x.shape)}, not be {tuple(hidden.shape)}")
    hidden = _flags(hidden).reshape(*hidden.shape, *[1] * (x.ndim - hidden.ndim)).expand(x.shape)
    prediction = widen(prediction)
    return masked_mean(torch.where(hidden, prediction - x.to(prediction.dtype), 0).square(), hidden)


def masked_mean(values: Tensor, hidden: Tensor) -> Tensor:
    """Each row's mean of `values` where `hidden`, and 0 if it is nowhere."""
    return row_sums(torch.where(hidden, values, 0)) / row_sums(hidden).clamp(min=1)


def rotation_prediction(
    classify: Callable[[Tensor], Tensor], x: Float[Tensor, "rows channels side side"]
) -> tuple[Tensor, Tensor]:
    """`(cross_entropy, accuracy)` of each image, as means over its four quarter turns (Gidaris et al., 2018).

    `classify` gets all 4·rows images at once, and gives 4 logits for each: for 0 to 3 turns counterclockwise.
    """
    _arguments.tensors(x=x)
    if x.ndim != 4 or x.shape[2] != x.shape[3]:
        raise ValueError(f"`x` must be square images [rows, channels, side, side], not {tuple(x.shape)}; crop or pad")
    # One turn after another, the order in which ranks that share a batch divide a draw such as dropout's.
    logits = classify(torch.cat([x.rot90(turns, (2, 3)) for turns in range(4)]))
    _arguments.tensors(classify=logits)
    if logits.shape != (4 * len(x), 4):
        raise ValueError(f"`classify` must give 4 logits for each of {4 * len(x)} images, not {tuple(logits.shape)}")
    log_probs = widen(logits).log_softmax(1).unflatten(0, (4, -1)).movedim(0, 1)
    right = log_probs.argmax(2) == torch.arange(4, device=x.device)
    return -log_probs.diagonal(dim1=1, dim2=2).mean(1), right.to(log_probs.dtype).mean(1)


def _flags(hidden: Tensor) -> Tensor:
    if hidden.dtype != torch.bool:
        raise TypeError(f"`hidden` must be a boolean tensor that is True where the loss counts, not {hidden.dtype}")
    return hidden
