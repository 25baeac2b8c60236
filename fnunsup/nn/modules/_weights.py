"""Fresh weights for a module."""

import contextlib
import functools
import math
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _python_dispatch

from fnunsup.nn.modules._workers import cloned, copy_with, tensors
from fnunsup.random import Key

_REMEDY = "pass `pretrained=True` to keep the module's weights, or a function that builds it, such as its class"

T = TypeVar("T")

_borrowing = threading.Lock()


def started(start: Callable[[int], Module], seed: int) -> Module:
    """`start(seed)` in another thread. Constructors fail under vmap, grad and tracing, none of which reach there."""
    # By this name, `train.turns` lets a constructor fit a model during the turn of the sweep that waits for it.
    with ThreadPoolExecutor(1, "fnunsup-worker") as pool:
        return pool.submit(start, seed).result()


def built(build: Callable[[], Module], seed: int) -> Module:
    module = _with_seed(build, seed)
    if not isinstance(module, Module):
        raise TypeError(f"`module` must be an nn.Module or a function that builds one, but it gave {module!r}")
    if any(x.device.type != "cpu" for x in tensors(module).values()):
        raise ValueError("the function `module` must build on the CPU; the params go to the device of their key")
    return module


def fresh(start: Callable[[int], Module], names: list[str], key: Key) -> dict[str, Tensor]:
    """The named tensors of the module that `start` gives for `key`."""

    def draw(key: Key) -> tuple[Tensor, ...]:
        found = tensors(started(start, int(key)))
        return tuple(found[name].detach().to(key.device, copy=True) for name in names)

    return dict(zip(names, _ForEachKey.apply(draw, key), strict=True)) if names else {}


def reset(module: Module, seed: int) -> Module:
    """A copy on the CPU after each layer's `reset_parameters`, but for the layers that are frozen."""
    new = copy_with(module, lambda x: cloned(x, "cpu")).module
    frozen = {inner for layer in new.modules() if _is_frozen(layer) for inner in layer.modules()}
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    # Backwards, so that a layer overrides its children, and a tied weight starts as its first owner's does.
    layers = reversed([layer for layer in new.modules() if layer not in frozen])
    methods = [getattr(x, "reset_parameters", None) or getattr(x, "_reset_parameters", None) for x in layers]
    with torch.no_grad():
        for name in trained:
            new.get_parameter(name).fill_(math.nan)  # shows what no layer resets
        _with_seed(lambda: [method() for method in methods if method], seed)
        for name, old in trained.items():
            _complete(name, new.get_parameter(name), old)
    if unlike := [name for name, old in trained.items() if _differ_in_scale(new.get_parameter(name), old)]:
        warnings.warn(
            f"`from_module` replaces the values of {unlike[:3]}, which look trained or specially initialised, "
            f"with their layers' default start; {_REMEDY}",
            stacklevel=1,
        )
    return new


def _is_frozen(layer: Module) -> bool:
    return {x.requires_grad for x in layer.parameters()} == {False}


def _complete(name: str, new: Tensor, old: Tensor) -> None:
    if not new.isnan().any():
        return
    if (old != old.flatten()[0]).any():
        raise ValueError(f"no `reset_parameters` method gives {name!r} a fresh start for each seed; {_REMEDY}")
    new.copy_(old)  # a constant, such as a temperature


def _differ_in_scale(new: Tensor, old: Tensor) -> bool:
    """By more than two draws from one distribution would."""
    small, large = sorted(float(x.detach().abs().double().norm()) for x in (new, old))
    return old.numel() >= 16 and large > small * math.exp(0.05 + 6 / math.sqrt(old.numel()))


class _ForEachKey(torch.autograd.Function):
    """`draw(key)` on plain keys, one at a time under vmap: torch's initialisers write in place and branch on values."""

    @staticmethod
    def forward(draw: Callable[[Key], tuple[Tensor, ...]], key: Key) -> tuple[Tensor, ...]:
        return draw(key)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is differentiated."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, draw: Any, keys: Key) -> tuple[tuple[Tensor, ...], int]:
        runs = [_ForEachKey.apply(draw, key) for key in keys.unbind(in_dims[1])]
        return tuple(torch.stack(own) for own in zip(*runs, strict=True)), 0


def _with_seed(build: Callable[[], T], seed: int) -> T:
    """What `build()` gives after `torch.manual_seed(seed)`, while other threads go on using the global generator."""
    return _OwnGenerator(seed).run(build)


class _OwnGenerator(_python_dispatch.TorchDispatchMode):
    """Gives each draw a generator of its own. Where that cannot do, it borrows the global one and puts it back."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator, self._undo = torch.Generator().manual_seed(seed), contextlib.ExitStack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would spend a second on importing the compiler

    def run(self, build: Callable[[], T]) -> T:
        with self._undo:
            _python_dispatch._push_mode(self)  # `with self` would also set flags that all threads share
            self._undo.callback(_python_dispatch._pop_mode)
            self._undo.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._watch)
            return build()

    def _watch(self, frame: Any, event: str, callee: Any) -> None:
        """`torch.manual_seed` in a constructor is no operator, so only a profiler sees it coming."""
        if event == "c_call" and getattr(callee, "__self__", None) is torch.default_generator:
            self._borrow()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = kwargs.get("generator")
        if given is None and torch.Tag.nondeterministic_seeded in func.tags:
            if overload := _with_generator(func):
                return overload(*args, **kwargs | {"generator": self._generator})
            self._borrow()
        elif given is not None and given._cdata == torch.default_generator._cdata:  # type: ignore[attr-defined]
            self._borrow()
        return func(*args, **kwargs)

    def _borrow(self) -> None:
        own, self._generator = self._generator, torch.default_generator
        if own is not torch.default_generator:
            self._undo.enter_context(_borrowing)
            self._undo.enter_context(torch.random.fork_rng(devices=[]))
            torch.set_rng_state(own.get_state())


@functools.cache
def _with_generator(func: Any) -> Any:
    """The overload of an operator that takes the same arguments and a `generator` keyword, or None."""

    def others(overload: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in overload._schema.arguments if x.name != "generator"]

    for overload in (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads()):
        takes_one = any(x.name == "generator" and x.kwarg_only for x in overload._schema.arguments)
        if takes_one and others(overload) == others(func):
            return overload
    return None
