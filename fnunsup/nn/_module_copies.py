"""Copies of a module that share nothing with it but what is asked for."""

import copy
import itertools
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter


class Copy(NamedTuple):
    module: Module
    parts: list[Any]  # every object in it that can change: layers, containers, tensors


def tensors(module: Module) -> dict[str, Tensor]:
    """The parameters and buffers, a tied one under its first name."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def unregistered(module: Module) -> dict[str, Tensor]:
    """The tensors that are plain attributes."""
    return {
        dotted(prefix, name): x
        for prefix, layer in module.named_modules()
        for name, x in vars(layer).items()
        if isinstance(x, Tensor)
    }


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def copy_with(module: Module, change: Callable[[Tensor], Tensor] = lambda x: x, others: Iterable[Tensor] = ()) -> Copy:
    """New layers around `change` of each tensor, and of `others`, which lie deeper. Ties hold."""
    memo: dict[Any, Any] = {
        id(x): change(x) for x in (*unregistered(module).values(), *tensors(module).values(), *others)
    }
    new = copy.deepcopy(module, memo)
    del memo[id(memo)]  # the originals
    memo.pop("torch", None)
    # An object's own dict is filled from a copy, so `memo` does not have it.
    parts = [*memo.values(), *(vars(x) for x in memo.values() if hasattr(x, "__dict__") and not isinstance(x, Tensor))]
    for part in parts:
        if isinstance(part, dict | list):
            for place, x in list(part.items() if isinstance(part, dict) else enumerate(part)):
                if isinstance(x, FunctionType) and x.__closure__:
                    part[place] = _rebound(x, memo)
    return Copy(new, parts)


def cloned(x: Tensor, device: str | None = None) -> Tensor:
    data = x.detach().to(device=device, copy=True)
    return Parameter(data, x.requires_grad) if isinstance(x, Parameter) else data


def _rebound(fn: FunctionType, copies: dict[Any, Any]) -> FunctionType:
    """A lambda or hook from a constructor would go on using the original's `self`, with its mode and its state."""

    def own(name: str, cell: CellType) -> CellType:
        if cell == CellType() or id(x := cell.cell_contents) not in copies:
            return cell
        has_weights = isinstance(x, Module) and any(weight.requires_grad for weight in x.parameters(recurse=False))
        return cell if has_weights and name != "self" else CellType(copies[id(x)])  # `Guard` refuses such weights

    cells = tuple(map(own, fn.__code__.co_freevars, fn.__closure__ or ()))
    new = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
    new.__kwdefaults__, new.__dict__ = fn.__kwdefaults__, fn.__dict__
    return new
