"""From `seeds`, `grid` and `static` to the config of each run."""

import dis
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.data.arrays import to_numpy

Config: TypeAlias = dict[str, Any]

_LENGTH = re.compile(r"(^|_)(steps?|epochs?|iters?|iterations?|batch)(_size)?$")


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
    """The values that a name in `grid` takes, stacked. None of them depends on what the others are."""
    arrays = any(isinstance(value, Tensor | np.ndarray) for value in values)
    try:
        if arrays:
            tensors = [torch.as_tensor(value) for value in values]
            stacked = torch.stack(tensors)
        elif all(isinstance(x, bool) for x in tree.leaves(list(values))):
            return torch.tensor(values)
        else:
            # Whole numbers become floats, as they do in Python's arithmetic: on integer tensors, 10**-3 is 0.
            stacked = torch.tensor(values, dtype=torch.float64).to(torch.get_default_dtype())
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"`grid[{name!r}]` must hold numbers, or arrays of one shape; move it to `static`, which takes any values"
        ) from error
    if not arrays:
        _check_rounding(name, values, stacked)
    elif len(dtypes := {str(x.dtype) for x in tensors}) > 1:
        raise ValueError(f"the arrays in `grid[{name!r}]` have the dtypes {sorted(dtypes)}; convert them to one")
    return stacked


def _check_rounding(name: str, values: Sequence[Any], rounded: Tensor) -> None:
    """Refuse numbers that rounding turns into each other, or into something else than their label says."""
    advice = "put it in `static`, which keeps every digit, or sweep over another number, such as its logarithm"
    first: dict[tuple[float, ...], Any] = {}
    for value, row in zip(values, rounded.reshape(len(values), -1).tolist(), strict=True):
        if not same(other := first.setdefault(tuple(row), value), value):
            raise ValueError(f"`grid[{name!r}]` has {other} and {value}, which are equal in {rounded.dtype}; {advice}")
        for exact, held in zip(tree.leaves(value), row, strict=True) if other is value else ():
            # 1 − x matters for a decay, and every digit for a whole number that is not a round one.
            complement = abs(1 - exact) if abs(1 - exact) > 1e-14 else 1  # np.linspace may miss 1 by a last digit
            lost = abs(held - exact) > 0.1 * min(abs(exact), complement)
            if lost or (isinstance(exact, Integral) and exact not in (held, float(f"{held:.6e}"))):
                raise ValueError(f"`grid[{name!r}]` has {exact}, which would be {held} in {rounded.dtype}; {advice}")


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


def check_used(
    make: Callable[..., Any], axes: Mapping[str, Sequence[Any]], options: Any, inputs: Sequence[Any]
) -> None:
    """Refuse an axis that would label runs with an option that they were not trained with.

    `inputs` are the functions of the config, which may be what reads a name.
    """
    texts = {x for fn in inputs if inspect.isfunction(fn) for x in fn.__code__.co_consts if isinstance(x, str)}
    for name, values in axes.items():
        unread = name not in texts and _ignores(make, name)
        given = getattr(options, name, None)
        if name in ("steps", "batch_size") or (
            unread and (_LENGTH.search(name) or (hasattr(options, name) and not inputs))
        ):
            if not all(same(value, given) for value in values):
                raise ValueError(
                    f"{name!r} in `grid` or `static` only reaches `make`, so it would label the runs without setting "
                    f"how they train: all get steps={options.steps}, batch_size={options.batch_size} and the other "
                    "options of this call. Make one sweep for each value, or rename it if it means something else"
                )
        elif unread and not inputs and len(values) > 1:
            warnings.warn(f"`make` never reads {name!r}, so the runs of its values differ only in label", stacklevel=3)


def _ignores(make: Callable[..., Any], name: str) -> bool:
    """Whether `make` is a plain function whose code never mentions the argument that receives `name`."""
    if not inspect.isfunction(make) or {"locals", "vars"} & set(make.__code__.co_names):
        return False
    arguments = inspect.getfullargspec(make)
    receiver = name if name in arguments.args + arguments.kwonlyargs else arguments.varkw
    used = [step.argval for step in dis.get_instructions(make) if step.opcode in dis.haslocal + dis.hasfree]
    return receiver not in tree.leaves(used)


def same(a: Any, b: Any) -> bool:
    """Whether two config values are equal, be they numbers, arrays, lists, dicts or functions. NaN equals NaN."""
    if a is b:
        return True
    if isinstance(a, Tensor | np.ndarray) or isinstance(b, Tensor | np.ndarray):
        if not all(isinstance(x, Tensor | np.ndarray) for x in (a, b)):
            return same(*(x.tolist() if isinstance(x, Tensor | np.ndarray) else x for x in (a, b)))
        a, b = to_numpy(a), to_numpy(b)
        return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    try:
        return bool(a == b) or (isinstance(a, Real) and a != a and b != b)
    except (ValueError, RuntimeError):  # objects that hold arrays, and so have no one truth value
        return False


def is_plain(value: Any) -> bool:
    """Whether a config value is data, and not an object such as a function."""
    return all(isinstance(x, int | float | str | Tensor | np.ndarray | np.generic | None) for x in tree.leaves(value))


def _values(label: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{label} must be a list of values, such as [{values!r}]")
    listed = [x.item() if isinstance(x, Tensor | np.ndarray | np.generic) and x.ndim == 0 else x for x in values]
    if not listed:
        raise ValueError(f"{label} is empty; give it at least one value")
    if all(isinstance(x, int | float) for x in listed):
        repeats = len({x if x == x else None for x in listed}) < len(listed)
    else:
        repeats = any(itertools.starmap(same, itertools.combinations(listed, 2)))
    if repeats:
        raise ValueError(f"{label} repeats a value, which would count the same run twice; list each once")
    return listed
