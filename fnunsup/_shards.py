"""What a step needs when ranks share each batch, and each holds a slice of its rows.

Outside such a step every function here gives back what it was given.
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


class Shard(NamedTuple):
    """This rank's place among the consecutive slices of a batch."""

    sizes: Sequence[int]  # the rows of each rank
    rank: int
    add: Callable[[Tensor], Tensor]  # the sum of a plain tensor over all ranks
    in_loss: bool = False

    @property
    def rows(self) -> range:
        first = sum(self.sizes[: self.rank])
        return range(first, first + self.sizes[self.rank])


_current: ContextVar[Shard | None] = ContextVar("shard", default=None)
current = _current.get


@contextlib.contextmanager
def using(shard: Shard | None) -> Iterator[None]:
    token = _current.set(shard)
    try:
        yield
    finally:
        _current.reset(token)


def in_loss() -> contextlib.AbstractContextManager[None]:
    """Inside, a random draw whose first axis is this rank's rows is their part of the draw for the whole batch."""
    shard = current()
    return using(shard._replace(in_loss=True)) if shard else contextlib.nullcontext()


def resized(rows: Callable[[int], int]) -> contextlib.AbstractContextManager[None]:
    """Inside, the batch is one of which a rank with n rows so far has `rows(n)`."""
    shard = current()
    return using(shard._replace(sizes=[*map(rows, shard.sizes)])) if shard else contextlib.nullcontext()


def positions(shape: Sequence[int], device: torch.device) -> Tensor:
    """The place in its key's stream of each element of a draw. The first axis may hold several views in turn."""
    shard = current()
    if not (shard and shard.in_loss and math.prod(shape) > 0 and shape and shape[0] % len(shard.rows) == 0):
        return torch.arange(math.prod(shape), device=device).reshape(tuple(shape))
    rows, width = shard.rows, math.prod(shape[1:])
    views = torch.arange(shape[0] // len(rows), device=device) * (sum(shard.sizes) * width)
    return (views[:, None] + torch.arange(rows.start * width, rows.stop * width, device=device)).reshape(tuple(shape))


def whole(rows: int) -> int:
    """The rows of the whole batch, of which this rank has `rows`."""
    shard = current()
    return sum(shard.sizes) if shard else rows


def summed(values: Tree) -> Tree:
    """Each leaf summed over the ranks, in one message for each dtype. It works under `vmap` and `grad`."""
    if not (shard := current()):
        return values
    leaves, rebuild = tree.flatten(values)
    for dtype in dict.fromkeys(x.dtype for x in leaves):
        places = [i for i, x in enumerate(leaves) if x.dtype == dtype]
        total = _Sum.apply(torch.cat([leaves[i].flatten() for i in places]), shard.add)
        for i, part in zip(places, total.split([leaves[i].numel() for i in places]), strict=True):
            leaves[i] = part.view_as(leaves[i])
    return rebuild(leaves)


def weighted(means: Tree) -> Tree:
    """Means over this rank's rows, scaled so that their sums over the ranks are the means over the batch."""
    shard = current()
    return tree.map(lambda x: x * (len(shard.rows) / sum(shard.sizes)), means) if shard else means


def gathered(x: Tensor) -> Tensor:
    """The rows of all ranks, in the order of the batch. Gradients go back to the rank that holds each row."""
    if not (shard := current()):
        return x
    if len(x) != len(own := shard.rows):
        raise ValueError(f"with distribute='batches' this needs all {len(own)} rows of a rank's slice, not {len(x)}")
    before, after = (x.new_zeros(rows, *x.shape[1:]) for rows in (own.start, sum(shard.sizes) - own.stop))
    return summed(torch.cat([before, x, after]))


def refuse(what: str) -> None:
    if current():
        raise ValueError(f"{what} cannot be shared among ranks with distribute='batches'; use distribute='runs'")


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
