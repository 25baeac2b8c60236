"""Argument checks whose errors name the argument and the remedy."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number that sets a shape or the length of a loop."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        remedy = "; in a sweep, put it in `static`, not `grid`" if isinstance(value, Tensor) else ""
        raise TypeError(f"`{name}` must be a Python int, not {type(value).__name__}{remedy}")
    if value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {value}")
    return int(value)


def widths(name: str, values: Any) -> list[int]:
    if not isinstance(values, Sequence):
        raise TypeError(f"`{name}` must be a list of layer widths, such as [128], not {type(values).__name__}")
    return [count(name, value) for value in values]


def one_array(name: str, data: Any) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"this model takes one array as `{name}`, not a {type(data).__name__}; pass only the features")


def within(name: str, value: Any, low: float, high: float = math.inf, *, open_low: bool = False) -> None:
    """A number in [low, high), or a tensor that holds one for each run."""
    if isinstance(value, Tensor):
        numbers = plain(value).flatten().tolist() if readable() else []
    elif isinstance(value, Real) and not math.isnan(value):
        numbers = [value]
    else:
        raise TypeError(f"`{name}` must be a number or a tensor, not {value!r}")
    for number in numbers:
        if number < low or (open_low and number == low) or (number >= high and high < math.inf):
            raise ValueError(f"`{name}` must be in {'(' if open_low else '['}{low}, {high}), not {number:g}")


def choice(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}, not {value!r}")


def same_shape(**tensors: Tensor) -> None:
    """Refuse what would otherwise broadcast to a wrong answer."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError("shapes must match, but " + ", ".join(f"`{n}` is {s}" for n, s in shapes.items()))


def plain(x: Tensor) -> Tensor:
    """The values behind `x`, of all runs, outside `vmap` and `grad`. Only for raising errors."""
    return torch.func.debug_unwrap(x)


def readable() -> bool:
    """Whether tensors have values to check, which they lack while a step is being traced."""
    return not torch.compiler.is_compiling() and get_proxy_mode() is None
