"""Argument checks whose errors name the argument and the remedy."""

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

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


def count_up_to(name: str, value: Any, most: int, of: str = "rows") -> int:
    """A `count` that the data limits."""
    if count(name, value) > most:
        raise ValueError(f"`{name}` is {value}, but the data has only {most} {of}; lower `{name}`")
    return int(value)


def widths(name: str, values: Any) -> list[int]:
    if not isinstance(values, Sequence):
        raise TypeError(f"`{name}` must be a list of layer widths, such as [128], not {type(values).__name__}")
    return [count(name, value) for value in values]


def one_array(name: str, data: Any) -> None:
    if not isinstance(data, Tensor):
        raise TypeError(f"this model takes one array as `{name}`, not a {type(data).__name__}; pass only the features")


def within(
    name: str, value: Any, low: float, high: float = math.inf, *, open_low: bool = False, open_high: bool = True
) -> None:
    """A number in [low, high), or a tensor that holds one for each run."""
    if isinstance(value, Tensor):
        numbers: Sequence[Any] = bounds(value) or []
    elif isinstance(value, Real) and not math.isnan(value):
        numbers = [value]
    else:
        raise TypeError(f"`{name}` must be a number or a tensor, not {value!r}")
    for number in numbers:
        below = number <= low if open_low else number < low
        if below or (number >= high if open_high and high < math.inf else number > high):
            interval = f"{'(' if open_low else '['}{low}, {high}{')' if open_high else ']'}"
            raise ValueError(f"`{name}` must be in {interval}, not {number:g}")


def share(name: str, value: Any) -> None:
    """A number in [0, 1], or a tensor that holds one for each run."""
    within(name, value, 0, 1, open_high=False)


def rate(value: Any) -> None:
    """The share of the newest batch in a running average: None, a schedule, or a number in (0, 1]."""
    if value is not None and not callable(value):
        within("rate", value, 0, 1, open_low=True, open_high=False)


def choice(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"`{name}` must be one of {list(options)}, not {value!r}")


def same_shape(**tensors: Tensor) -> None:
    """Refuse what would otherwise broadcast to a wrong answer."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError("shapes must match, but " + ", ".join(f"`{n}` is {s}" for n, s in shapes.items()))


def probabilities(name: str, values: Tensor, shape: tuple[int, ...]) -> None:
    """Distributions along the last axis. NaN passes, because it marks a failed run."""
    if values.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, not {tuple(values.shape)}")
    if anywhere((values < 0).any(-1) | ((values.sum(-1) - 1).abs() > 1e-4)):
        raise ValueError(f"`{name}` must hold probabilities, not their logarithms, that sum to 1 along the last axis")


def params_of(module: str, params: Any, kind: Any, name: str = "params") -> None:
    """Refuse the params of another method. `kind` is the named tuple that `module` has for its own."""
    if not isinstance(params, kind):
        wanted, given = (
            f"{own.__name__}({', '.join(own._fields)})" if hasattr(own, "_fields") else own.__name__
            for own in (kind, type(params))
        )
        raise TypeError(f"`{name}` must be {module}.{wanted}, not {given}")


def all_rows(batch: int, rows: int, instead: str = "") -> None:
    """Refuse a minibatch in a step that needs all rows. `instead` is how the method does learn from minibatches."""
    if batch != rows:
        remedy = f"leave out `batch_size`, or {instead}" if instead else "leave out `batch_size`"
        raise ValueError(f"a step got {batch} of the {rows} rows, but needs them all; {remedy}")


def row_limit(name: str, rows: int, max_rows: int, instead: str = "fit a sample", *, memory: bool = True) -> None:
    """Refuse too many rows for a method whose `memory`, or else only its time, grows with their square."""
    if rows > count("max_rows", max_rows):
        cost = f"memory grows as n², to {8e-9 * rows**2:.1f} GB or more" if memory else "time grows as n²"
        raise ValueError(
            f"`{name}` has {rows:,} rows, above `max_rows`, {max_rows:,}, and {cost}; {instead}, or raise `max_rows`"
        )


class Bounds(NamedTuple):
    """As tensors: a step that only compares them can be replayed, and one that reads a number cannot."""

    low: Tensor
    high: Tensor

    def __str__(self) -> str:
        return str((self.low.item(), self.high.item()))


def bounds(x: Tensor) -> Bounds | None:
    """The least and greatest value of all runs, or None where values cannot be read."""
    if not readable() or not x.numel():
        return None
    return Bounds(*(end.double() if x.is_floating_point() else end.long() for end in plain(x.detach()).aminmax()))


def anywhere(wrong: Tensor) -> bool:
    """Whether `wrong` is true at any place, in any run. It is not while a step is being traced."""
    return readable() and bool(plain(wrong).any())


def untransformed(*tensors: Tensor) -> bool:
    """Whether no `vmap`, gradient or trace is at work, so that values may choose the way to a result."""
    return readable() and all(plain(x) is x and not x.requires_grad for x in tensors)


def plain(x: Tensor) -> Tensor:
    """The values behind `x`, of all runs, outside `vmap` and `grad`. Only for raising errors."""
    return torch.func.debug_unwrap(x)


def readable() -> bool:
    """Whether tensors have values to check, which they lack while a step is being traced."""
    return not torch.compiler.is_compiling() and get_proxy_mode() is None
