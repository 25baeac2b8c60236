"""Where images may lie in memory with their channels last, which a CPU's convolutions are fastest with.

Shapes never change, only strides. But `Tensor.view` fails on such strides, so they exist only inside a scope that
a container of layers opens, and whatever leaves it for other code is in torch's usual layout again.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.nn import _kernels
from fnunsup.tree import Tree


@dataclass
class _Scope:
    used: bool = False


_scope: ContextVar[_Scope | None] = ContextVar("layout", default=None)


def scoped(fn: Callable[..., tuple[Any, Tree]], *args: Any) -> tuple[Any, Tree]:
    """`fn(*args)`, for a function that takes any layout from the layers that it calls, and gives `(y, new_params)`."""
    if _scope.get():
        return fn(*args)
    scope = _Scope()
    y, params = _within(scope, fn, *args)
    return _all_usual(y) if scope.used else y, params


def unscoped(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for a function that may rely on the usual layout."""
    return _within(None, fn, *(_all_usual(args) if in_use() else args))


def resumable() -> Callable[..., Any]:
    """A function of `(fn, *args)` that calls `fn` in the state that the scope has now."""
    now = (scope := _scope.get()) and replace(scope)
    return lambda fn, *args: _within(now and replace(now), fn, *args)


def takes_any(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is one of our layers, or a function of torch."""
    module = str(fn.__module__) if isinstance(fn, FunctionType | BuiltinFunctionType) else ""
    return module.startswith("fnunsup.nn.") or module in ("torch", "torch._C._nn", "torch.nn.functional")


def claim() -> bool:
    """Whether a layer may give its result with the channels last. If so, it is taken to have done it."""
    if scope := _scope.get():
        scope.used = True
    return scope is not None


def in_use() -> bool:
    scope = _scope.get()
    return scope is not None and scope.used


def release() -> None:
    """Take back the claims of a call whose results were dropped."""
    if scope := _scope.get():
        scope.used = False


def usual(x: Tensor) -> Tensor:
    """`x.contiguous()`, whose gradient goes back in the layout of `x`."""
    return _kernels.apply(_Usual(), x)[0] if not x.is_contiguous() and _kernels.pay(x) else x.contiguous()


class _Usual(_kernels.Operation):
    argument_axes = result_axes = (None,)

    def formula(self, x: Tensor) -> _kernels.Tensors:
        return (x.clone(memory_format=torch.contiguous_format),)

    def backward_kernel(self, slope: Tensor, x: Tensor, *, needed: Sequence[bool]) -> _kernels.Tensors:
        return (torch.empty_like(x).copy_(slope),)


def _within(scope: _Scope | None, fn: Callable[..., Any], *args: Any) -> Any:
    token = _scope.set(scope)
    try:
        return fn(*args)
    finally:
        _scope.reset(token)


def _all_usual(values: Any) -> Any:
    return tree.map(lambda x: usual(x) if isinstance(x, Tensor) else x, values)
