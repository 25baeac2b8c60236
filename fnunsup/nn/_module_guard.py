"""The tensors that a module must not read or write during a call, because params would not follow."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks

_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__set__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|.shift)__")
_RESHAPING = {"squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"}
_CASTS = {Tensor.to, Tensor.type_as}
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
}


class Guard:
    def __init__(self, stale: Mapping[int, str], read_only: Iterable[tuple[str, Tensor]]) -> None:
        """`stale` says, by a tensor's `id`, why it cannot be read. `read_only` is gone through at the first write."""
        self._stale, self._read_only = stale, read_only

    def check(self, func: Any, args: Any, kwargs: Mapping[str, Any], operands: list[Tensor]) -> None:
        for x in operands:
            if id(x) in self._stale and func not in _DESCRIBING and (x is operands[0] or func not in _CASTS):
                raise ValueError(self._stale[id(x)])
        if kwargs.get("out") is not None:
            self.check_write(*tensors_in([kwargs["out"]]))
        elif (kwargs.get("inplace") or _writes(getattr(func, "__name__", ""))) and not _changes_nothing(func, args):
            self.check_write(*(tensors_in(args[:1]) or operands[:1]))

    def check_write(self, *targets: Tensor) -> None:
        for x in targets:
            if name := self._names.get(storage(x)):
                raise ValueError(cannot_change(name))

    @functools.cached_property
    def _names(self) -> dict[torch.UntypedStorage | None, str]:
        return {place: name for name, x in self._read_only if (place := storage(x)) is not None}


def cannot_change(name: str) -> str:
    return (
        f"the module changes {name!r}, but only a buffer that is in the params can change; compute a new tensor, "
        "as in `self.weight * self.mask`, keep state in a finite buffer, or constrain weights with fu.map_params"
    )


def storage(x: Tensor) -> torch.UntypedStorage | None:
    """What a tensor shares with its views."""
    return _checks.plain(x).untyped_storage() if x.layout == torch.strided else None


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """Also those in a list, as `torch.cat` takes them."""
    found = []
    for x in arguments:
        if isinstance(x, Tensor):
            found.append(x)
        elif type(x) in (list, tuple):
            found += tensors_in(x)
    return found


@functools.cache
def _writes(name: str) -> bool:
    return bool(_IN_PLACE.fullmatch(name)) and name not in _RESHAPING


def _changes_nothing(func: Any, args: Any) -> bool:
    """As when a `train` method freezes what is frozen already."""
    if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
        return args[0].requires_grad == (*args, True)[1]
    return func == Tensor.grad.__set__  # type: ignore[union-attr]
