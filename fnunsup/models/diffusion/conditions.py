"""A diffusion model's condition as a tuple: empty, `(vectors,)`, or `(tokens, mask)` for a model with `token_size`.

Classes and vectors are those of the other generative models. A sequence is dropped by making all of it padding.
"""

from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup.data import as_tensors
from fnunsup.data.arrays import to_tensor
from fnunsup.models._shared import conditioning
from fnunsup.nn._arguments import sequence_mask, zero_padded
from fnunsup.tree import Tree

Condition: TypeAlias = tuple[Tensor, ...]


class Conditioned(conditioning.Conditioned, Protocol):
    @property
    def token_size(self) -> int: ...


def is_conditional(model: Conditioned) -> bool:
    """It refuses a model with two kinds of condition."""
    width = conditioning.width(model.classes, model.condition_size)
    if _checks.count("token_size", model.token_size, 0) and width:
        raise ValueError("give `token_size` without `classes` or `condition_size`; to use both, add a token for them")
    return bool(width or model.token_size)


def check(model: Conditioned, data: Tree, name: str) -> Tensor:
    """The `x` of data that suits the model. This reads the classes, so it is for `init` and `evaluate`."""
    return split(model, data, name)[0] if model.token_size else conditioning.check(model, data, name)


def split(model: Conditioned, data: Tree, name: str = "data") -> tuple[Tensor, Condition]:
    """`x` and its condition. This reads no values, so it is for a step."""
    if not model.token_size:
        x, vectors = conditioning.split(model, data, name)
        return x, () if vectors is None else (vectors,)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"this model needs `{name}` to be (x, (tokens, mask)), or without padding (x, tokens)")
    x, (tokens, mask) = to_tensor(data[0], name), _pair(data[1], name)
    return x, (tokens, sequence_mask(tokens, mask, len(x), model.token_size))


def for_rows(model: Conditioned, condition: Any, x: Tensor) -> Condition:
    """What the net gets for a user's `condition` argument, which is one for each row of `x` or one for all."""
    if not model.token_size:
        vectors = conditioning.for_rows(model, condition, len(x), x.device)
        return flagged(() if vectors is None else (vectors,))
    if condition is None:
        raise ValueError("this model needs a `condition`: the pair (tokens, mask), for each row or one for all rows")
    tokens, mask = (part if part is None else part.to(x.device) for part in _pair(condition, "condition"))
    assert tokens is not None
    if tokens.ndim == 2:
        tokens, mask = tokens[None], mask if mask is None else mask[None]
    mask = sequence_mask(tokens, mask, 1 if tokens.shape[:1] == (1,) else len(x), model.token_size)
    tokens = as_tensors(zero_padded(tokens, mask), "condition")
    return tokens.expand(len(x), -1, -1), mask.expand(len(x), -1)


def flagged(condition: Condition) -> Condition:
    """Each vector with a 1 appended, so that a dropped condition, which is all zeros, differs from a zero one."""
    if len(condition) != 1:
        return condition
    return (torch.cat([condition[0], torch.ones_like(condition[0][:, :1])], 1),)


def dropped(condition: Condition, lost: Tensor) -> Condition:
    """A `flagged` condition, without that of the rows where `lost`, [rows, 1], is true."""
    if len(condition) == 1:
        return (torch.where(lost, 0, condition[0]),)
    mask = condition[1] & ~lost
    return zero_padded(condition[0], mask), mask  # zeros too, since a user's net may attend to a row of mere padding


def absent(model: Conditioned, x: Tensor) -> Condition:
    """A dropped condition for each row of `x`."""
    if model.token_size:
        return x.new_zeros(len(x), 1, model.token_size), x.new_zeros(len(x), 1, dtype=torch.bool)
    return (x.new_zeros(len(x), conditioning.width(model.classes, model.condition_size) + 1),)


def _pair(condition: Any, name: str) -> tuple[Tensor, Tensor | None]:
    if not isinstance(condition, tuple | list):
        return to_tensor(condition, name), None
    if len(condition) != 2:
        raise TypeError(f"the sequences in `{name}` must be the pair (tokens, mask), not {len(condition)} things")
    return to_tensor(condition[0], name), to_tensor(condition[1], name)
