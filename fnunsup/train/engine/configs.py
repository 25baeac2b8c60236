"""From `seeds`, `grid` and `static` to the config of each run."""

import dis
import inspect
import itertools
import re
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.data.arrays import to_numpy

Config: TypeAlias = dict[str, Any]
Settings: TypeAlias = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

_LENGTH = re.compile(r"(^|_)(steps?|epochs?|iters?|iterations?|batch)(_size)?$")


def seed_list(seeds: int | Iterable[int]) -> list[int]:
    if isinstance(seeds, Integral) or not isinstance(seeds, Iterable):
        return list(range(_checks.count("seeds", seeds)))
    return [_checks.count("seeds", seed, minimum=-(2**63)) for seed in _values("`seeds`", seeds)]


def settings(grid: Settings | None, static: Settings | Sequence[str] | None) -> tuple[list[Config], list[str]]:
    """Every setting of a sweep, in order, and the names in it that reach `make` as tensors."""
    points = _points("grid", grid)
    plain: list[Config]
    if isinstance(static, list | tuple) and static and all(isinstance(name, str) for name in static):
        if unknown := [name for name in static if name not in points[0]]:
            raise ValueError(f"`static` lists the names {unknown}, but `grid` has only {list(points[0])}")
        batched, plain = [name for name in points[0] if name not in static], [{}]
    else:
        batched, plain = list(points[0]), _points("static", static)
    if "seed" in points[0] | plain[0]:
        raise ValueError("'seed' cannot be a name in `grid` or `static`; use `seeds`")
    if both := sorted(points[0].keys() & plain[0].keys()):
        raise ValueError(f"{both} is in both `grid` and `static`; keep it in one")
    _check_apart(points, batched)
    return [fixed | point for fixed in plain for point in points], batched


def _points(argument: str, given: Any) -> list[Config]:
    """A list of dicts as it is, or the product of a dict of lists."""
    if isinstance(given, Mapping | None):
        axes = {name: _values(f"`{argument}[{name!r}]`", values) for name, values in (given or {}).items()}
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    points = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(point, Mapping) for point in points):
        raise TypeError(
            f"`{argument}` must be a dict from names to lists of values, or a list of dicts, not {reprlib.repr(given)}"
        )
    if not points:
        raise ValueError(f"`{argument}` is an empty list; give it at least one setting")
    for number, point in enumerate(points):
        if point.keys() != points[0].keys():
            raise ValueError(
                f"`{argument}[{number}]` has the names {list(point)}, but `{argument}[0]` has {list(points[0])}; "
                "give every setting the same names"
            )
    points = [{name: _scalar(point[name]) for name in points[0]} for point in points]
    if pair := _first_repeat(points):
        raise ValueError(
            f"`{argument}` repeats the setting {points[pair[0]]}, at {pair[0]} and {pair[1]}, which would count the "
            "same run twice; list each once"
        )
    return points


def numbered(values: Iterable[Any]) -> list[int]:
    """A number for each value, which is equal for those that are the `same`."""
    known: dict[int, list[tuple[Any, int]]] = {}  # by `rough_hash`
    by_id: dict[int, tuple[Any, int]] = {}

    def number(value: Any) -> int:
        if id(value) not in by_id:
            alike = known.setdefault(rough_hash(value), [])
            if (found := next((own for other, own in alike if same(value, other)), None)) is None:
                alike.append((value, found := len(by_id)))
            by_id[id(value)] = value, found
        return by_id[id(value)][1]

    return [number(value) for value in values]


def value_keys(configs: Sequence[Config], names: Iterable[str]) -> list[tuple[int, ...]]:
    """A key for each config, which is equal for those with the `same` values of these names."""
    columns = [numbered(config[name] for config in configs) for name in names]
    return [tuple(column[row] for column in columns) for row in range(len(configs))]


def _first_repeat(points: Sequence[Config]) -> tuple[int, int] | None:
    first: dict[tuple[int, ...], int] = {}
    for place, key in enumerate(value_keys(points, points[0])):
        if (earlier := first.setdefault(key, place)) != place:
            return earlier, place
    return None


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
    if arrays and len(dtypes := {str(x.dtype) for x in tensors}) > 1:
        raise ValueError(f"the arrays in `grid[{name!r}]` have the dtypes {sorted(dtypes)}; convert them to one")
    return stacked


def _check_apart(points: Sequence[Config], batched: Sequence[str]) -> None:
    """Refuse numbers that rounding turns into something else than their label says, or two settings into one."""
    advice = "put it in `static`, which keeps every digit, or sweep over another number, such as its logarithm"
    columns = {name: [point[name] for point in points] for name in points[0]}
    held, dtype = dict(columns), torch.get_default_dtype()
    for name in batched:
        rounded = grid_tensor(name, columns[name])
        if not any(isinstance(value, Tensor | np.ndarray) for value in columns[name]):
            held[name] = [str(row) for row in rounded.reshape(len(points), -1).tolist()]
            for exact, own in zip(tree.leaves(columns[name]), rounded.flatten().tolist(), strict=True):
                # 1 − x matters for a decay, and every digit for a whole number that is not a round one.
                complement = abs(1 - exact) if abs(1 - exact) > 1e-14 else 1  # np.linspace may miss 1 by a last digit
                lost = abs(own - exact) > 0.1 * min(abs(exact), complement)
                if lost or (isinstance(exact, Integral) and exact not in (own, float(f"{own:.6e}"))):
                    raise ValueError(f"`grid[{name!r}]` has {exact}, which would be {own} in {dtype}; {advice}")
    if pair := _first_repeat([{name: own[row] for name, own in held.items()} for row in range(len(points))]):
        one, other = (points[place] for place in pair)
        name = next(name for name in batched if not same(one[name], other[name]))
        raise ValueError(f"`grid[{name!r}]` has {one[name]} and {other[name]}, which are equal in {dtype}; {advice}")


class Watched(dict[str, Any]):
    """A config that adds each name that is looked up in it to `read`."""

    def __init__(self, config: Config, read: set[str]) -> None:
        super().__init__(config)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)


def taking(make: Callable[..., Any], names: Sequence[str], optional: Collection[str]) -> Callable[..., Any]:
    """`make` as a function of all the `names`. Of the `optional` ones it gets only those that it has arguments for."""
    if not callable(make):
        raise TypeError(
            "`make` must be a function that returns an Algorithm; for a fixed one, pass `lambda: algorithm`"
        )
    signature = inspect.signature(make)
    takes_all = any(own.kind is own.VAR_KEYWORD for own in signature.parameters.values())
    taken = [name for name in names if takes_all or name not in optional or name in signature.parameters]
    try:
        signature.bind_partial(**dict.fromkeys(taken))  # first, so that a misspelt name is what is reported
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        remedy = "give each argument of `make` its values under its own name"
        for name in {"steps", "batch_size"} & set(taken) - signature.parameters.keys():
            remedy = f"to train with those values, also pass {name}=lambda config: config[{name!r}]"
        raise ValueError(
            f"the names in `grid` and `static`, {list(names)}, do not fit `make{signature}`: {error}; {remedy}"
        ) from None
    return make if len(taken) == len(names) else lambda **setting: make(**{name: setting[name] for name in taken})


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
                    "options of this call. Give `steps` or `batch_size` as a function of the config, make one sweep "
                    "for each value of another option, or rename it if it means something else"
                )
        elif unread and not inputs and len(set(numbered(values))) > 1:
            warnings.warn(f"`make` never reads {name!r}, so the runs of its values differ only in label", stacklevel=4)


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


def rough_hash(value: Any) -> int:
    """Equal for config values that are the `same`, and seldom for others, so that finding one takes no search."""
    return hash(tuple(itertools.islice(_hashes(value), 64)))


def _hashes(value: Any) -> Iterator[int]:
    if isinstance(value, Tensor | np.ndarray):
        value = value.ravel()[:64].tolist()
    if isinstance(value, Mapping):
        yield sum(hash((name, rough_hash(item))) for name, item in value.items())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _hashes(item)
    else:
        try:
            yield hash(value) if value == value else 0
        except (TypeError, ValueError, RuntimeError):  # objects with no hash, or with no one truth value
            yield 0


def is_plain(value: Any) -> bool:
    """Whether a config value is data, and not an object such as a function."""
    return all(isinstance(x, int | float | str | Tensor | np.ndarray | np.generic | None) for x in tree.leaves(value))


def _values(label: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{label} must be a list of values, such as [{values!r}]")
    listed = [_scalar(x) for x in values]
    if not listed:
        raise ValueError(f"{label} is empty; give it at least one value")
    if len(set(numbered(listed))) < len(listed):
        raise ValueError(f"{label} repeats a value, which would count the same run twice; list each once")
    return listed


def _scalar(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor | np.ndarray | np.generic) and x.ndim == 0 else x
