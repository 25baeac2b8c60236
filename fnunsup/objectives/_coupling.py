"""Refusing a function whose result for one row depends on other rows, where it must not."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import epsilon

_GOLDEN = (5**0.5 - 1) / 2
_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)


def check_slopes(name: str, result: Tensor, pull_back: Callable[[Tensor], Sequence[Tensor]]) -> None:
    """The `result` of half of the rows must send no gradient to the inputs of the others, beyond rounding."""
    if not _checks.readable():
        return
    # With no period, since minibatch deviation couples only rows that are a fixed stride apart.
    chosen = torch.arange(len(result), dtype=torch.float64, device=result.device).square() * _GOLDEN % 1 < 0.5
    (slopes,) = pull_back(chosen.to(result.dtype).view(-1, *[1] * (result.ndim - 1)).expand_as(result))
    sizes = slopes.detach().abs().reshape(len(chosen), -1).amax(1)
    if _checks.anywhere((sizes > min(1e-3, 1e3 * epsilon(slopes)) * sizes.max()) & ~chosen):
        raise ValueError(
            f"`{name}` couples the rows of a batch, as batch norm does in training, so a row has no slope of its own; "
            "run it in inference mode, or give it layer norm"
        )


@contextlib.contextmanager
def refused(message: str) -> Iterator[None]:
    """Inside, `declare` raises this error."""
    token = _refusal.set(message)
    try:
        yield
    finally:
        _refusal.reset(token)


def declare(name: str) -> None:
    """For an objective that couples rows through a threshold, which a test of its values may never cross."""
    if message := _refusal.get():
        raise ValueError(f"{message}. Here `{name}` couples them")
