"""Where images and signals may lie in memory with their channels last, which a CPU's convolutions are fastest with.

Shapes never change, only strides. But `Tensor.view` fails on such strides, so they exist only inside a scope that
a container of layers opens, and whatever leaves it for other code is in torch's usual layout again.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor

from fnunsup import tree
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
    return _usual(y) if scope.used else y, params


def unscoped(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, for a function that may rely on the usual layout."""
    return _within(None, fn, *(_usual(args) if in_use() else args))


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


def channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_channels_last(x: Tensor, channel_axis: int = 1) -> bool:
    """Whether neighbouring positions are further apart than neighbouring channels."""
    return x.stride(-1) > x.stride(channel_axis) if x.shape[channel_axis] > 1 else x.stride(-1) > 1


def _within(scope: _Scope | None, fn: Callable[..., Any], *args: Any) -> Any:
    token = _scope.set(scope)
    try:
        return fn(*args)
    finally:
        _scope.reset(token)


def _usual(values: Any) -> Any:
    return tree.map(lambda x: x.contiguous() if isinstance(x, Tensor) else x, values)
