"""What the layers do to their input: check it, and bring it into shape."""

from typing import Any

import torch
from torch import Tensor

from fnunsup._masks import zero_where
from fnunsup._numerics import widen

_AXES = {1: "time", 2: "height, width"}


def check_width(layer: str, x: Tensor, width: int) -> None:
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"`{layer}` was built for {width} features but got data of shape {tuple(x.shape)}; "
            "build the model with the width of the data"
        )


def check_channels(layer: str, x: Tensor, channels: int, axes: int | None = None) -> None:
    """[n, channels, ...], with that many further axes if `axes` is given."""
    if x.shape[1:2] != (channels,) or axes not in (None, x.ndim - 2):
        raise ValueError(
            f"`{layer}` was built for data of shape [n, {channels}, {_AXES[axes] if axes else '...'}], "
            f"channels first, but got {tuple(x.shape)}"
        )


def unpaired(pair: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError(f"this net takes the pair (x, vector), not a {type(pair).__name__}")
    x, vector = pair
    if vector.ndim != 2 or len(vector) != len(x):
        raise ValueError(f"the vector must be [rows, context] with the {len(x)} rows of `x`, not {tuple(vector.shape)}")
    return x, vector


def with_sequence(inputs: Any, token_size: int) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """`x`, the vector, and `(tokens, mask)` with zeros for padding. With no `token_size`, that pair is empty."""
    if not token_size:
        return *unpaired(inputs), ()
    if not isinstance(inputs, tuple) or len(inputs) != 4:
        raise TypeError("a net with `token_size` takes the tuple (x, vector, tokens, mask)")
    x, vector = unpaired(inputs[:2])
    mask = sequence_mask(inputs[2], inputs[3], len(x), token_size)
    return x, vector, (zero_padded(inputs[2], mask), mask)


def sequence_mask(tokens: Tensor, mask: Tensor | None, rows: int, token_size: int) -> Tensor:
    """The `mask` of `tokens` as booleans, or an error if either has the wrong form. None means no padding."""
    if tokens.ndim != 3 or (len(tokens), tokens.shape[2]) != (rows, token_size):
        raise ValueError(
            f"the tokens must be embeddings of shape [{rows}, length, {token_size}], which is "
            f"[rows, length, `token_size`], not {tuple(tokens.shape)}"
        )
    if mask is None:
        return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    if mask.shape != tokens.shape[:2] or mask.is_floating_point():  # floats may be meant to be added to the scores
        raise ValueError(
            f"the mask must be booleans or integers of shape {tuple(tokens.shape[:2])}, true for a token and false "
            f"for padding, but is {mask.dtype} of shape {tuple(mask.shape)}"
        )
    return mask.bool()


def zero_padded(tokens: Tensor, mask: Tensor) -> Tensor:
    """A weight of 0 would not do: a NaN in the padding would still reach the sums and the gradients."""
    return zero_where(~mask[..., None], tokens)


def in_bounds(indices: Tensor, count: int) -> Tensor:
    """`indices`, or an error. Under vmap an embedding past the end of its table would read the next run's."""
    return torch.arange(count, device=indices.device).gather(0, indices.long().flatten()).view(indices.shape)


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else widen(x)


def planes(by_channel: Tensor, x: Tensor) -> Tensor:
    """[channels] or [n, channels], shaped to broadcast against `x` of [n, channels, ...]."""
    return by_channel.reshape(*by_channel.shape, *[1] * (x.ndim - 2))
