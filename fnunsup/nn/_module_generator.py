"""Building a module from a seed, while other threads go on using torch's global generator."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch

T = TypeVar("T")

_borrowing = threading.Lock()


def with_seed(build: Callable[[], T], seed: int) -> T:
    """What `build()` gives after `torch.manual_seed(seed)`."""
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
