"""The Python values that a function can reach, which a trace of it would freeze."""

import argparse
import array
import contextlib
import dis
import functools
import itertools
import logging
import operator
import random
import sys
import types
import zlib
from collections import Counter, UserDict, deque
from collections.abc import Hashable, Iterable, Iterator
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fnunsup import _checks

# Nearer values are found first. Beyond these numbers lies data, of which a container's length is noted.
_WIDEST, _MOST = 256, 10_000
_UNWATCHED = types.ModuleType, torch.Tensor, logging.Logger
TOO_MANY = "too many objects"
_CUT = "", -1
_LARGEST = 1 << 28  # bytes of an array that a thorough snapshot reads whole
_LIBRARIES = {"fnunsup", "torch", "numpy", "einops", *sys.stdlib_module_names}  # whose globals are no state of a step
_SAMPLE = 512  # values of an array


class Noted(NamedTuple):
    kind: str  # "value", "code", "generator", "size" or "tensor"
    value: Hashable
    users: bool = False  # whether the user's own code refers to it


# By a variable's name, and the number of those with that name that were found before it.
Snapshot: TypeAlias = dict[tuple[str, int], Noted]


class Globals:
    """As a root of a snapshot: what some code that has run, or a module that it uses, has under the names in it."""

    def __init__(self, namespace: dict[str, Any], code: types.CodeType, modules: tuple[Any, ...] = ()) -> None:
        self._namespace, self._code, self._modules = namespace, code, modules

    def parts(self) -> Iterator[tuple[str, Any]]:
        names = sorted(_words(self._code)) if self._modules else _globals(self._code)
        values = [(name, self._namespace[name]) for name in names if name in self._namespace]
        imports = [] if self._modules else [x for name, x in _instructions(self._code) if name == "IMPORT_NAME"]
        for name, value in [*values, *((name, sys.modules.get(name)) for name in imports)]:
            if not isinstance(value, types.ModuleType):
                yield name, value
            elif not is_library(value.__name__) and value not in self._modules:
                yield name, Globals(vars(value), self._code, (*self._modules, value))


def is_library(module: object) -> bool:
    return module != "__main__" and str(module).partition(".")[0] in _LIBRARIES


def snapshot(root: Any, *, settings_only: bool = False, thorough: bool = False) -> Snapshot:
    """What `root` closes over, and what the user's own functions and objects among that refer to.

    With `settings_only` it leaves out what may be a log or be unused: the user's lists, and the entries and
    attributes that the user's function does not name. A `thorough` one also looks into the objects of other libraries.
    """
    found: Snapshot = {}
    counts, seen = Counter[str](), {}
    waiting: deque[tuple[str, Any, frozenset[str] | None]] = deque([("", root, None)])
    for _ in range(_MOST):
        if not waiting:
            break
        name, value, words = waiting.popleft()  # `words` are those of the user's function that refers to it
        if noted := _noted(value, settings_only, words is not None):
            found[name, counts[name]] = noted._replace(users=words is not None or noted.users)
            counts[name] += 1
        if thorough and isinstance(value, Iterator):  # nothing shows how far most of them have come
            found[_CUT] = Noted("size", f"the iterator {name!r}")
        if thorough and (contents := _contents(value)) is not None:
            found[f"the contents of {name}", counts[name]] = Noted("value", contents)
        if id(value) in seen or (settings_only and isinstance(value, torch.nn.Module)):
            continue
        seen[id(value)], parts = value, _parts(name, value, thorough)
        if isinstance(value, types.FunctionType):
            words = _words(value.__code__) if _is_users(value.__globals__.get("__name__")) else None
        elif settings_only and words is not None and not isinstance(value, tuple | functools.partial):
            parts = [part for part in parts if part[0].rstrip("']").replace("['", ".").rpartition(".")[2] in words]
        waiting.extend((*part, words) for part in parts)
    return found | ({_CUT: Noted("size", TOO_MANY)} if waiting and thorough else {})


def unwatched(found: Snapshot) -> Hashable:
    """What a thorough snapshot could not look into, if anything."""
    return found[_CUT].value if _CUT in found else None


def changed(before: Snapshot, after: Snapshot, *kinds: str) -> list[str]:
    """The names of the variables that differ, of the given `kinds` or of any."""
    differing = [(key[0], noted) for key, noted in (before | after).items() if before.get(key) != after.get(key)]
    return list(dict.fromkeys(name for name, noted in differing if not kinds or noted.kind in kinds))


def _noted(value: Any, settings_only: bool, users: bool) -> Noted | None:
    if isinstance(value, Real):
        return Noted("value", str(value).removesuffix(".0"))
    if isinstance(value, str | np.generic | None):
        return Noted("value", str(value))
    if isinstance(value, types.BuiltinFunctionType):
        return Noted("code", value.__name__)
    if isinstance(value, types.FunctionType):
        own = _is_users(value.__globals__.get("__name__"))
        return Noted("code", _listing(value.__code__) if own else value.__code__.co_name, own)
    if isinstance(value, torch.nn.Module) and settings_only:
        return Noted("code", repr(value))
    if isinstance(value, torch.Tensor):
        return Noted("tensor", sample(value) if settings_only and users else id(value))
    if hasattr(type(value), "iloc"):
        return Noted("value", str(value.iloc[:: 1 + value.size // _SAMPLE].to_numpy().tolist()))
    if isinstance(value, np.ndarray):
        return Noted("value", str(value.flat[:: 1 + value.size // _SAMPLE].tolist()))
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


def _contents(value: Any) -> Hashable:
    """Something that changes with what lies in a tensor, or in a container that is too long to be walked."""
    if isinstance(value, torch.Tensor):
        dense = value.layout == torch.strided and _checks.plain(value) is value
        return (value._version, value.data_ptr()) if dense and not value.is_inference() else None
    if isinstance(value, bytearray | array.array):
        return zlib.crc32(value)
    if isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= _LARGEST and value.dtype != object:
        return zlib.crc32(np.ascontiguousarray(value.ravel("K")).view(np.uint8).data)
    if isinstance(value, set | deque) or (isinstance(value, list | dict) and len(value) > _WIDEST):
        items = value.values() if isinstance(value, dict) else value
        return hash(tuple(x if type(x) in (int, float) else id(x) for x in itertools.islice(items, _MOST)))
    return None


def sample(x: torch.Tensor, values: int = _SAMPLE) -> str:
    """Evenly spaced values of a tensor, by which it is told from another."""
    if x.layout != torch.strided or x.is_meta or not x.numel() or _checks.plain(x) is not x:
        return str(x.shape)
    return str(x.detach().take(torch.arange(0, x.numel(), 1 + x.numel() // values, device=x.device)).tolist())


def _parts(name: str, value: Any, thorough: bool) -> Iterable[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        return _variables(value)
    if isinstance(value, Globals):
        return list(value.parts())
    if thorough and isinstance(value, types.ModuleType) and _is_users(value.__name__):
        variables = [(key, x) for key, x in vars(value).items() if not (key.startswith("__") or callable(x))]
        return [(f"{name}.{key}", x) for key, x in variables]
    if thorough and isinstance(value, staticmethod | classmethod | property):
        return [(name, value.fget if isinstance(value, property) else value.__func__)]
    if isinstance(value, functools.partial):
        return [(name, value.func), (name, value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [(name, value.__self__), (name, getattr(value, "__func__", None))]
    if isinstance(value, types.GeneratorType):
        return list(value.gi_frame.f_locals.items()) if value.gi_frame else []
    if isinstance(value, list | tuple | dict | UserDict):
        items = value.items() if isinstance(value, dict | UserDict) else enumerate(value)
        attributes = [(f"{name}.{key}", x) for key, x in getattr(value, "__dict__", {}).items() if thorough]
        return attributes + ([(f"{name}[{key!r}]", x) for key, x in list(items)] if len(value) <= _WIDEST else [])
    if isinstance(value, type):
        kinds = [kind for kind in value.__mro__ if _is_users(kind.__module__)]
        return [(f"{kind.__name__}.{key}", x) for kind in kinds for key, x in vars(kind).items()]
    if isinstance(value, types.SimpleNamespace | argparse.Namespace | torch.nn.Module) or _is_users(
        type(value).__module__
    ):
        own = {key: getattr(value, key, None) for key in _slots(value.__class__)} | getattr(value, "__dict__", {})
        return [(name, type(value)), *((f"{name}.{key}", x) for key, x in own.items())]
    if thorough and not isinstance(value, _UNWATCHED):
        return [(f"{name}.{key}", x) for key, x in getattr(value, "__dict__", {}).items()]
    return []


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [key for key, own in members if isinstance(own, types.MemberDescriptorType) and key != "__dict__"]


def _variables(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code, defaults = fn.__code__, fn.__defaults__ or ()
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    yield from (fn.__kwdefaults__ or {}).items()
    if not _is_users(fn.__globals__.get("__name__")):
        return
    yield from ((f"{fn.__name__}.{name}", x) for name, x in list(vars(fn).items()))
    for name in filter(fn.__globals__.__contains__, _globals(code)):
        value = fn.__globals__[name]
        if not isinstance(value, types.ModuleType):
            yield name, value
        elif _is_users(value.__name__):
            yield from ((f"{name}.{key}", vars(value)[key]) for key in sorted(_words(code) & vars(value).keys()))


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Those of `code` and of the functions that it defines, with their arguments."""
    own = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    inner = (_instructions(x) if isinstance(x, types.CodeType) else [(name, x)] for name, x in own)
    return list(itertools.chain.from_iterable(inner))


def _globals(code: types.CodeType) -> list[str]:
    return list(dict.fromkeys(x for name, x in _instructions(code) if name.endswith("_GLOBAL")))


def _words(code: types.CodeType) -> frozenset[str]:
    """The names and texts in it."""
    return frozenset(x for _, x in _instructions(code) if isinstance(x, str))


def _listing(code: types.CodeType) -> str:
    """What it does, whatever its layout, its comments and the names of its variables."""
    shown = ("CONST", "ATTR", "METHOD", "_OP", "SMALL_INT")
    steps = [(name, x) for name, x in _instructions(code) if name != "NOP" and not isinstance(x, frozenset)]
    return str([(name, x) if name.endswith(shown) else name for name, x in steps])


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether a module is neither ours nor installed."""
    package, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return module == "__main__" or not (package in {"fnunsup", *sys.stdlib_module_names} or "-packages" in file)
