"""Small numerical pieces that several layers share."""

import functools
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

# A hyperparameter: a number, or the tensor that `sweep` passes for a `grid` value.
Scalar: TypeAlias = float | Tensor


def widen(x: Tensor) -> Tensor:
    """`x` as float32 at least, because integers wrap and half precision overflows."""
    if x.dtype in (torch.int32, torch.int64, torch.uint32, torch.uint64):
        return x.double()  # float32 would round anything above 2**24
    return x.to(torch.promote_types(x.dtype, torch.float32))


def cast(value: Scalar, like: Tensor) -> Scalar:
    """A hyperparameter in the dtype of `like`, so that it never promotes the result."""
    return value.to(like.dtype) if isinstance(value, Tensor) else value


def row_sums(x: Tensor) -> Tensor:
    """Sum over every axis but the first."""
    return x.flatten(1).sum(1) if x.ndim > 1 else x


def safe_sqrt(x: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0."""
    zero = x == 0
    return torch.where(zero, 0, torch.where(zero, 1, x).sqrt())


def row_blocks(x: Tensor, elements: int = 1 << 20) -> Iterator[Tensor]:
    """Consecutive rows of `x` as views of bounded size, for passes that must not copy all of it."""
    size = max(1, elements // max(1, x[0].numel()))
    return (x[start : start + size] for start in range(0, len(x), size))


def running_sum(terms: Iterable[Tensor]) -> Tensor:
    """Small results that are all kept between the temporaries of blocks would fragment the heap."""
    return functools.reduce(torch.add, terms)


def value_range(x: Tensor) -> tuple[float, float]:
    """The least and the greatest value, a block at a time."""
    lows, highs = zip(*([*map(float, widen(block).aminmax())] for block in row_blocks(x)), strict=True)
    return min(lows), max(highs)
