"""Collectives over the rows of a batch, for a step whose ranks each hold a slice of them (`distribute="batches"`).

They mean what they do in JAX over a named axis. The engine binds that axis, with `bound`, around each step.
Anywhere else there is one slice, the whole batch, and each collective gives back what it was given.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.tree import Tree


class Axis(NamedTuple):
    """The consecutive slices of a batch, and which of them is this rank's."""

    sizes: Sequence[int]  # the rows of each rank
    rank: int
    add: Callable[[Tensor], Tensor]  # the sum of a plain tensor over all ranks
    draws_by_row: bool = False

    @property
    def rows(self) -> range:
        first = sum(self.sizes[: self.rank])
        return range(first, first + self.sizes[self.rank])


_axis: ContextVar[Axis | None] = ContextVar("axis", default=None)


@contextlib.contextmanager
def bound(axis: Axis | None) -> Iterator[None]:
    token = _axis.set(axis)
    try:
        yield
    finally:
        _axis.reset(token)


def resized(rows: Callable[[int], int]) -> contextlib.AbstractContextManager[None]:
    """Inside, the batch is one of which a rank with n rows so far has `rows(n)`."""
    axis = _axis.get()
    return bound(axis._replace(sizes=[*map(rows, axis.sizes)])) if axis else contextlib.nullcontext()


def is_shared() -> bool:
    return _axis.get() is not None


def refuse(what: str) -> None:
    if is_shared():
        raise ValueError(f"{what} cannot be shared among ranks with distribute='batches'; use distribute='runs'")


def axis_index() -> int:
    axis = _axis.get()
    return axis.rank if axis else 0


def own_rows(rows: int) -> range:
    """Where this rank's slice lies in the batch. Unshared, that is all of its `rows`."""
    axis = _axis.get()
    return axis.rows if axis else range(rows)


def total_rows(rows: int) -> int:
    """The rows of the whole batch, of which this rank has `rows`."""
    axis = _axis.get()
    return sum(axis.sizes) if axis else rows


def psum(values: Tree) -> Tree:
    """Each leaf summed over the ranks, in one message for each dtype. It works under `vmap` and `grad`."""
    if not (axis := _axis.get()):
        return values
    leaves, rebuild = tree.flatten(values)
    for dtype in dict.fromkeys(x.dtype for x in leaves):
        alike = [i for i, x in enumerate(leaves) if x.dtype == dtype]
        total = _Sum.apply(torch.cat([leaves[i].flatten() for i in alike]), axis.add)
        for i, part in zip(alike, total.split([leaves[i].numel() for i in alike]), strict=True):
            leaves[i] = part.view_as(leaves[i])
    return rebuild(leaves)


def weighted(means: Tree) -> Tree:
    """Means over this rank's rows, scaled so that their `psum` is the means over the batch."""
    axis = _axis.get()
    return tree.map(lambda x: x * (len(axis.rows) / sum(axis.sizes)), means) if axis else means


def pmean(means: Tree) -> Tree:
    """The means over the batch, from those over each rank's rows."""
    return psum(weighted(means))


def all_gather(x: Tensor) -> Tensor:
    """The rows of all ranks, in the order of the batch. Gradients go back to the rank that holds each row."""
    if not (axis := _axis.get()):
        return x
    if len(x) != len(own := axis.rows):
        raise ValueError(f"with distribute='batches' this needs all {len(own)} rows of a rank's slice, not {len(x)}")
    before, after = (x.new_zeros(rows, *x.shape[1:]) for rows in (own.start, sum(axis.sizes) - own.stop))
    return psum(torch.cat([before, x, after]))


def drawing_by_row() -> contextlib.AbstractContextManager[None]:
    """Inside, which is in a loss or an E-step, random draws follow the rule of `draw_positions`."""
    axis = _axis.get()
    return bound(axis._replace(draws_by_row=True)) if axis else contextlib.nullcontext()


def draw_positions(shape: Sequence[int], device: torch.device) -> Tensor:
    """The place in its key's stream of each element of a draw.

    The rule for draws: one whose first axis is this rank's rows, or several views of them in turn, is this rank's
    part of the draw for the whole batch. Any other draw is the same on every rank.
    """
    axis = _axis.get()
    if not (axis and axis.draws_by_row and math.prod(shape) > 0 and shape and shape[0] % len(axis.rows) == 0):
        return torch.arange(math.prod(shape), device=device).reshape(tuple(shape))
    rows, width = axis.rows, math.prod(shape[1:])
    views = torch.arange(shape[0] // len(rows), device=device) * (sum(axis.sizes) * width)
    return (views[:, None] + torch.arange(rows.start * width, rows.stop * width, device=device)).reshape(tuple(shape))


class _Sum(torch.autograd.Function):
    """A collective that meets `vmap` or `grad` without rules of its own is silently wrong."""

    @staticmethod
    def forward(x: Tensor, add: Callable[[Tensor], Tensor]) -> Tensor:
        return add(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.add = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, ctx.add), None

    @staticmethod
    def vmap(info: Any, axes: tuple[int, None], x: Tensor, add: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        return _Sum.apply(x.movedim(axes[0], 0), add), 0
