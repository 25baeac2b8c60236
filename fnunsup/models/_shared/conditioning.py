"""What the conditional generative models share.

A model has `classes` or `condition_size`, or neither. With one of them its data is the pair
`(x, condition)`, the condition being integer classes [rows] or vectors [rows, condition_size].
Classes become one-hot vectors. Each of the model's nets then gets the pair `(x, vector)` as its
input; `nn.conditional` makes such a net from an ordinary one.
"""

from numbers import Real
from typing import Any, Protocol

import torch
from torch import Tensor

from fnunsup import _checks, nn
from fnunsup._numerics import widen
from fnunsup.data import as_tensors
from fnunsup.data.arrays import is_sparse, to_tensor
from fnunsup.random import Key
from fnunsup.tree import Tree


class Conditioned(Protocol):
    """Any model with these two fields. 0 means that it takes no such condition."""

    @property
    def classes(self) -> int: ...
    @property
    def condition_size(self) -> int: ...


def width(classes: int, condition_size: int) -> int:
    """The length of the vector that the nets get, which is 0 without a condition."""
    classes, condition_size = _checks.count("classes", classes, 0), _checks.count("condition_size", condition_size, 0)
    if classes and condition_size:
        raise ValueError("give `classes` or `condition_size`, not both; to use both, put one-hot classes in the vector")
    return classes + condition_size


def check(model: Conditioned, data: Tree, name: str = "data") -> Tensor:
    """The `x` of data that suits the model. This reads the values, so it is for `init` and `evaluate`."""
    x, condition = _parts(model, data, name)
    if condition is not None:
        _check_classes(model, condition, f"the condition in `{name}`")
    return as_tensors(x, name)


def split(model: Conditioned, data: Tree, name: str = "data") -> tuple[Tensor, Tensor | None]:
    """`x` and the condition's vectors, or None. This reads no values, so it is for a step."""
    x, condition = _parts(model, data, name)
    return x, None if condition is None else _vectors(model, condition)


def for_rows(model: Conditioned, condition: Any, rows: int, device: torch.device) -> Tensor | None:
    """The vectors for a user's `condition` argument: one for each of `rows`, or a class or vector for all."""
    if not width(model.classes, model.condition_size):
        if condition is not None:
            raise ValueError("this model takes no `condition`; build it with `classes` or `condition_size`")
        return None
    if condition is None:
        raise ValueError(f"this model needs a `condition`: {_wanted(model)}, or one for all rows")
    if isinstance(condition, Real | list | tuple | range):
        condition = torch.tensor(condition)
    condition = to_tensor(condition, "condition").to(device)
    if condition.shape == (() if model.classes else (model.condition_size,)):
        condition = condition.expand(rows, *condition.shape)
    _check_shape(model, condition, rows, "`condition`")
    _check_classes(model, as_tensors(condition, "condition"), "`condition`")
    return _vectors(model, condition)


def forward(net: nn.Net, params: Tree, x: Tensor, vector: Tensor | None, key: Key | None = None) -> tuple[Tensor, Tree]:
    """`nn.forward` on `x`, or on the pair `(x, vector)` if there is a vector."""
    inputs: Any = x if vector is None else (x, vector)
    try:
        return nn.forward(net, params, inputs, key)
    except (AttributeError, TypeError) as error:
        if vector is None or "tuple" not in str(error):
            raise
        raise TypeError(
            "each net of a conditional model gets the pair (x, vector); wrap an ordinary one in fu.nn.conditional"
        ) from error


def amplified(model: Conditioned, net: nn.Net, gain: float) -> nn.Net:
    """`net`, with one-hot classes multiplied by `gain`, so that they count for as much as its many other inputs."""

    def amplify(pair: Any) -> Any:
        return (pair[0], gain * pair[1]) if isinstance(pair, tuple) else pair  # `net` refuses anything else

    return nn.sequential(amplify, net) if model.classes else net


def _parts(model: Conditioned, data: Tree, name: str) -> tuple[Tensor, Tensor | None]:
    parts = data if isinstance(data, tuple | list) else [data]
    if any(is_sparse(part) or (hasattr(part, "__array__") and not isinstance(part, Tensor)) for part in parts):
        data = as_tensors(data, name)  # `fit` has done this, but a direct call of `evaluate` or `loss` has not
    if not width(model.classes, model.condition_size):
        if not isinstance(data, Tensor):
            raise TypeError(
                f"this model takes one array as `{name}`, not a {type(data).__name__}; pass only the features, "
                "or build the model with `classes` or `condition_size`"
            )
        return data, None
    if not isinstance(data, tuple | list) or len(data) != 2 or not all(isinstance(part, Tensor) for part in data):
        raise TypeError(f"this model needs `{name}` to be the pair (x, condition), with {_wanted(model)}")
    x, condition = data
    _check_shape(model, condition, len(x), f"the condition in `{name}`")
    return x, condition


def _vectors(model: Conditioned, condition: Tensor) -> Tensor:
    if model.classes:
        return widen(condition.long()[:, None] == torch.arange(model.classes, device=condition.device))
    return condition if condition.is_floating_point() else condition.float()


def _wanted(model: Conditioned) -> str:
    if model.classes:
        return f"an integer class from 0 to {model.classes - 1} for each row"
    return f"a vector of {model.condition_size} numbers for each row"


def _check_shape(model: Conditioned, condition: Tensor, rows: int, label: str) -> None:
    shape = (rows,) if model.classes else (rows, model.condition_size)
    if condition.shape != shape or (model.classes and condition.is_floating_point()):
        raise ValueError(
            f"{label} must hold {_wanted(model)}, in shape {shape}, "
            f"but is {condition.dtype} of shape {tuple(condition.shape)}"
        )


def _check_classes(model: Conditioned, condition: Tensor, label: str) -> None:
    if model.classes and (span := _checks.bounds(condition.long())):
        low, high = span
        if low < 0 or high >= model.classes:
            raise ValueError(
                f"{label} has classes from {low} to {high}, but the model's are 0 to {model.classes - 1}; "
                "number them from 0, or raise `classes`"
            )
