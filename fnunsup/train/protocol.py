"""The protocol that every iterative method follows."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup._numerics import row_sums, widen
from fnunsup.random import Key
from fnunsup.tree import Tree

Info: TypeAlias = dict[str, Tensor]
Init: TypeAlias = Callable[[Key, Tree], Tree]
Evaluate: TypeAlias = Callable[[Tree, Key, Tree], Info]


class State(NamedTuple):
    """`params` is the model, with its non-trained state. `carry` is what only training needs."""

    params: Tree
    carry: Tree


class Algorithm(NamedTuple):
    """An iterative method as pure functions.

    - `init(key, data, params=None) -> State`
    - `step(key, state, batch) -> (State, Info)`, with the state's shapes and dtypes unchanged
    - `evaluate(params, key, data) -> Info`, one value per row; a scalar is a measure of the whole set
    - `description` is text for the run's record
    """

    init: Callable[..., State]
    step: Callable[[Key, State, Tree], tuple[State, Info]]
    evaluate: Evaluate | None = None
    description: str = "custom"


def starting_params(init: Init | None, key: Key, data: Tree, params: Tree) -> Tree:
    if params is not None:
        return params
    if init is None:
        raise ValueError("`init` is None, which only a part of `alternate` allows; give an `init`, or pass `params`")
    try:
        inspect.signature(init).bind(key, data)
    except TypeError:
        raise TypeError(
            "`init` must be a function of (key, data); for a network, pass `lambda key, data: net.init(key)`"
        ) from None
    return init(key, data)


def as_info(info: Mapping[str, Tensor | float]) -> Info:
    """Metrics as floating-point tensors."""
    if not isinstance(info, Mapping):
        raise TypeError(f"info must be a dict of metrics, which may be empty, not {type(info).__name__}")
    return {name: widen(torch.as_tensor(value)) for name, value in info.items()}


def on_device(info: Info, device: torch.device) -> Info:
    """A metric that was a Python number is on the host. Adding it to zero spares the copy, which would wait."""
    return {name: x if x.device == device else x + x.new_zeros((), device=device) for name, x in info.items()}


def averaged(info: Info) -> Info:
    return {name: value.mean() if value.ndim else value for name, value in as_info(info).items()}


def per_row(info: Info, rows: int) -> Info:
    """One value for each row: a metric of the batch as a whole is repeated."""
    return {
        name: row_sums(value) / value[0].numel() if value.shape[:1] == (rows,) else value.mean().expand(rows)
        for name, value in as_info(info).items()
    }
