"""How `lora` gets the weights of the modules in a net: uncopied, and with the layers that hold them."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TypeAlias

from torch import Tensor
from torch.nn import Module

from fnunsup.nn.modules._workers import dotted

# By the `id` of a lent tensor, it and the layer under each of its names. A tied weight has several.
Loans: TypeAlias = dict[int, tuple[Tensor, dict[str, Module]]]

_loans: ContextVar[Loans | None] = ContextVar("loans", default=None)


@contextlib.contextmanager
def lending() -> Iterator[Loans]:
    """Inside, the `init` of a module's net gives all of the module's own tensors."""
    loans: Loans = {}
    token = _loans.set(loans)
    try:
        yield loans
    finally:
        _loans.reset(token)


def lent(module: Module, own: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The module's `own` tensors, if they are asked for."""
    if (loans := _loans.get()) is None:
        return None
    found: Loans = {id(x): (x.detach(), {}) for x in own.values()}
    for prefix, layer in module.named_modules(remove_duplicate=False):
        for name, x in (layer._parameters | layer._buffers).items():
            if x is not None:
                found[id(x)][1][dotted(prefix, name)] = layer
    loans.update({id(loan[0]): loan for loan in found.values()})
    return {name: found[id(x)][0] for name, x in own.items()}
