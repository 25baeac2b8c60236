"""Measure the memory that a step takes."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fnunsup import _checks, tree
from fnunsup.train.backends import turns
from fnunsup.tree import Tree


class Observer(TorchDispatchMode):
    """A mode that sees every kernel. Torch would spend seconds on importing its compiler, to hide the mode from it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Meter(Observer):
    """The most bytes that the tensors made inside it held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._now = 0

    def __enter__(self) -> "Meter":
        # Torch saves and restores a flag of the whole process around every mode.
        self._turn = turns.exclusive()
        self._turn.__enter__()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._turn.__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in storages((args, kwargs))}
        for address, storage in {own.data_ptr(): own for own in storages(result)}.items():
            if address not in given:  # not a view, and not in place
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change: int) -> None:
        self._now += change
        self.peak = max(self.peak, self._now)


def storages(values: Tree) -> list[torch.UntypedStorage]:
    """Those of the dense tensors among `values`. A tracer's stand-ins have none that takes room."""
    tensors = [_checks.plain(x) for x in tree.leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]
    return [own for x in tensors if (own := x.untyped_storage()).device.type != "meta"]
