"""From `seeds`, `grid` and `static` to the config of each run."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, tree

Config: TypeAlias = dict[str, Any]


def seed_list(seeds: int | Iterable[int]) -> list[int]:
    if isinstance(seeds, Integral) or not isinstance(seeds, Iterable):
        return list(range(_checks.count("seeds", seeds)))
    return [_checks.count("seeds", seed, minimum=-(2**63)) for seed in _values("`seeds`", seeds)]


def axes(argument: str, options: Mapping[str, Iterable[Any]] | None) -> dict[str, list[Any]]:
    """The values of each name in `grid` or `static`."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"`{argument}` must be a dict from names to lists of values, not {type(options).__name__}")
    return {name: _values(f"`{argument}[{name!r}]`", values) for name, values in (options or {}).items()}


def product(axes: Mapping[str, Sequence[Any]]) -> list[Config]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def grid_tensor(name: str, values: Sequence[Any]) -> Tensor:
    """The values that a name in `grid` takes, stacked."""
    try:
        if any(isinstance(value, Tensor | np.ndarray) for value in values):
            return torch.stack([torch.as_tensor(value) for value in values])
        tensor = torch.tensor(values)
        # Whole numbers become floats, as they do in Python's arithmetic: on integer tensors, 10**-3 is 0.
        exact = tensor.dtype == torch.int64 and tensor.abs().max() <= 2**24
        return tensor.to(torch.get_default_dtype()) if exact else tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"`grid[{name!r}]` must hold numbers, or arrays of one shape; move it to `static`, which takes any values"
        ) from error


def check_names(make: Callable[..., Any], grid: Iterable[str], static: Iterable[str]) -> None:
    if not callable(make):
        raise TypeError(
            "`make` must be a function that returns an Algorithm; for a fixed one, pass `lambda: algorithm`"
        )
    names = [*grid, *static]
    if "seed" in names:
        raise ValueError("'seed' cannot be a name in `grid` or `static`; use `seeds`")
    if len(set(names)) < len(names):
        raise ValueError(f"{sorted(set(grid) & set(static))} is in both `grid` and `static`; keep it in one")
    signature = inspect.signature(make)
    try:
        signature.bind_partial(**dict.fromkeys(names))  # first, so that a misspelt name is what is reported
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(
            f"the names in `grid` and `static`, {names}, do not fit `make{signature}`: {error}; "
            "give each argument of `make` its values under its own name"
        ) from None


def same(a: Any, b: Any) -> bool:
    """Whether two config values are equal, be they numbers, arrays, lists or functions."""
    if a is b:
        return True
    if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b)


def is_plain(value: Any) -> bool:
    """Whether a config value is data, and not an object such as a function."""
    return all(isinstance(x, int | float | str | Tensor | np.ndarray | np.generic | None) for x in tree.leaves(value))


def _values(label: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{label} must be a list of values, such as [{values!r}]")
    listed = [x.item() if isinstance(x, Tensor | np.generic) and x.ndim == 0 else x for x in values]
    if not listed:
        raise ValueError(f"{label} is empty; give it at least one value")
    if all(isinstance(x, int | float) for x in listed):
        repeats = len(set(listed)) < len(listed)
    else:
        repeats = any(itertools.starmap(same, itertools.combinations(listed, 2)))
    if repeats:
        raise ValueError(f"{label} repeats a value, which would count the same run twice; list each once")
    return listed
