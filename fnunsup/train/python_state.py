"""The Python values that a function can reach, which a trace of it would freeze."""

import argparse
import contextlib
import functools
import operator
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

_WIDEST = 1000  # a larger container is data, and only its length is noted


class Noted(NamedTuple):
    kind: str  # "value", "generator", "size" or "tensor"
    value: Hashable


# By a variable's name, and the number of those with that name that were found before it.
Snapshot: TypeAlias = dict[tuple[str, int], Noted]


def snapshot(root: Any, *, constants_only: bool = False) -> Snapshot:
    """What `root` closes over, and what the user's own functions and objects among that refer to.

    With `constants_only` it stays out of the user's lists, dicts and objects, which may hold anything.
    """
    found: Snapshot = {}
    counts, seen = Counter[str](), {}
    waiting = deque([("", root, False)])
    while waiting:
        name, value, users = waiting.popleft()
        if noted := _noted(value):
            found[name, counts[name]] = noted
            counts[name] += 1
        if id(value) in seen or (constants_only and users and not isinstance(value, _IMMUTABLE)):
            continue
        seen[id(value)] = value
        users = _is_users(value.__globals__.get("__name__")) if isinstance(value, types.FunctionType) else users
        waiting.extend((*part, users) for part in _parts(name, value))
    return found


def changed(before: Snapshot, after: Snapshot, *kinds: str) -> list[str]:
    """The names of the variables that differ, of the given `kinds` or of any."""
    differing = [(key[0], noted) for key, noted in (before | after).items() if before.get(key) != after.get(key)]
    return list(dict.fromkeys(name for name, noted in differing if not kinds or noted.kind in kinds))


_IMMUTABLE = (types.FunctionType, functools.partial, tuple)


def _noted(value: Any) -> Noted | None:
    if isinstance(value, Number | str | np.generic | None):
        return Noted("value", str(value))
    if isinstance(value, types.BuiltinFunctionType):
        return Noted("value", value.__name__)
    if isinstance(value, torch.Tensor):
        return Noted("tensor", id(value))
    if isinstance(value, np.ndarray):
        return Noted("value", value.tobytes()) if value.size <= _WIDEST else None
    if isinstance(value, np.random.Generator):
        return Noted("generator", repr(value.bit_generator.state))
    if isinstance(value, np.random.RandomState):
        return Noted("generator", repr(value.get_state(legacy=False)))
    if type(value) is random.Random:
        return Noted("generator", value.getstate())
    if isinstance(value, torch.Generator):
        return Noted("generator", value.get_state().numpy().tobytes())
    if isinstance(value, list | dict | set | deque):
        return Noted("size", len(value))
    if type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator):
        return Noted("size", (repr(value), operator.length_hint(value)))
    return None


def _parts(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        return _variables(value)
    if isinstance(value, functools.partial):
        return [(name, value.func), (name, value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [(name, value.__self__), (name, getattr(value, "__func__", None))]
    if isinstance(value, types.GeneratorType):
        return list(value.gi_frame.f_locals.items()) if value.gi_frame else []
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", x) for key, x in list(items)] if len(value) <= _WIDEST else []
    if isinstance(value, type):
        own = [kind for kind in value.__mro__ if _is_users(kind.__module__)]
        return [(f"{kind.__name__}.{key}", x) for kind in own for key, x in vars(kind).items()]
    if isinstance(value, types.SimpleNamespace | argparse.Namespace | torch.nn.Module) or _is_users(
        type(value).__module__
    ):
        attributes = getattr(value, "__dict__", {}).items()
        return [(name, type(value)), *((f"{name}.{key}", x) for key, x in list(attributes))]
    return []


def _variables(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    yield fn.__name__, (fn.__defaults__, tuple((fn.__kwdefaults__ or {}).values()))
    if not _is_users(fn.__globals__.get("__name__")):
        return
    names = list(dict.fromkeys(_names(fn.__code__)))
    yield from ((f"{fn.__name__}.{name}", x) for name, x in list(vars(fn).items()))
    for name in filter(fn.__globals__.__contains__, names):
        value = fn.__globals__[name]
        if not isinstance(value, types.ModuleType):
            yield name, value
        elif _is_users(value.__name__):
            yield from ((f"{name}.{key}", vars(value)[key]) for key in names if key in vars(value))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether a module is neither ours nor installed."""
    package, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return module == "__main__" or not (package in {"fnunsup", *sys.stdlib_module_names} or "-packages" in file)
