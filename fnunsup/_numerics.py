"""Small numerical pieces that several layers share."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.tree import Tree

# A hyperparameter: a number, or the tensor that `sweep` passes for a `grid` value.
Scalar: TypeAlias = float | Tensor


class Typed(Protocol):
    """A tensor, or a sparse matrix."""

    @property
    def dtype(self) -> torch.dtype: ...


def float_dtype(x: Typed) -> torch.dtype:
    """That of `x`, but float32 at least, because integers wrap and half precision overflows."""
    if x.dtype in (torch.int32, torch.int64, torch.uint32, torch.uint64):
        return torch.float64  # float32 would round anything above 2**24
    return torch.promote_types(x.dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    return x.to(float_dtype(x))


def numeric(x: Tensor) -> Tensor:
    """Values that float64 ones can be subtracted from, which booleans cannot."""
    return x.double() if x.dtype == torch.bool else x


def epsilon(x: Typed) -> float:
    """The relative rounding of the values in `x`. Integers get that of float64."""
    return torch.finfo(x.dtype if x.dtype.is_floating_point else torch.float64).eps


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


def cholesky(matrices: Tensor) -> Tensor:
    """NaN for a matrix that is not positive definite, where torch's would raise for every run."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return torch.where(failed[..., None, None] == 0, factors, torch.nan)


def sum_by(labels: Tensor, values: Tensor, count: int) -> Tensor:
    """For each of `count` labels, the sum of the rows of `values` that have it. It repeats bit for bit."""
    zeros = values.new_zeros(count, *values.shape[1:])
    if values.is_cpu:
        return zeros.scatter_add(0, labels.view(-1, *[1] * (values.ndim - 1)).expand_as(values), values)
    # On a GPU `scatter_add` and `index_add` add in whatever order the threads arrive. This sorts first.
    return zeros.index_put((labels,), values, accumulate=True)


def lower_median(x: Tensor, axis: int) -> Tensor:
    """With `axis` kept. On a GPU, torch's would warn that its indices do not repeat."""
    if x.is_cpu:
        return x.median(axis, keepdim=True).values
    return x.sort(axis).values.narrow(axis, (x.shape[axis] - 1) // 2, 1)


def row_slices(rows: int, size: int) -> list[slice]:
    """Consecutive blocks of `size` rows, of which the last may be short."""
    return [slice(start, start + size) for start in range(0, rows, size)]


def row_blocks(x: Tensor, elements: int = 1 << 20) -> Iterator[Tensor]:
    """Consecutive rows of `x` as views of bounded size, for passes that must not copy all of it."""
    return (x[rows] for rows in row_slices(len(x), max(1, elements // max(1, x[0].numel()))))


def cached_rows(x: Tensor) -> int:
    """The rows of a block that stays in a CPU's cache from one pass to the next. Traces and GPUs get larger blocks."""
    return max(1, (1 << 17 if x.is_cpu and _checks.readable() else 1 << 20) // x[0].numel())


def running_sum(terms: Iterable[Tensor]) -> Tensor:
    """Small results that are all kept between the temporaries of blocks would fragment the heap."""
    return functools.reduce(torch.add, terms)


def concatenated(blocks: Iterable[Tree], length: int, axis: int = 0) -> Tree:
    """`torch.cat` of tensors, or trees of them, that add up to `length`, without keeping them. Pass a generator.

    Each kept block would pin the freed temporaries that made it, so that memory only grows.
    """
    blocks = iter(blocks)
    first = next(blocks)
    leaves, rebuild = tree.flatten(first)
    # A graph keeps every block anyway, and would copy the whole result for each write into it.
    if not _checks.readable() or any(leaf.requires_grad for leaf in leaves):
        return tree.map(lambda *parts: torch.cat(parts, axis), first, *blocks)
    if leaves[0].shape[axis] == length:
        return rebuild([leaf.contiguous() for leaf in leaves])
    wholes, start = [leaf.new_empty(*leaf.shape[:axis], length, *leaf.shape[axis + 1 :]) for leaf in leaves], 0
    for parts in itertools.chain([leaves], map(tree.leaves, blocks)):
        for whole, part in zip(wholes, parts, strict=True):
            whole.narrow(axis, start, part.shape[axis]).copy_(part)
        start += parts[0].shape[axis]
    assert start == length
    return rebuild(wholes)


def map_rows(fn: Callable[[Tree], Tree], x: Tree, size: int) -> Tree:
    """`fn(x)`, for a function that treats each row alone, from blocks of `size` rows."""
    rows = tree.rows(x)
    return concatenated((fn(tree.take(x, block)) for block in row_slices(rows, max(1, size))), rows)


def centered_blocks(x: Tensor, mean: Tensor, elements: int = 1 << 20) -> Iterator[Tensor]:
    """The `row_blocks` of `x − mean`, in float64."""
    return (block.double() - mean for block in row_blocks(x, elements))


def value_range(x: Tensor) -> tuple[float, float]:
    """The least and the greatest value, a block at a time."""
    lows, highs = zip(*([*map(float, widen(block).aminmax())] for block in row_blocks(x)), strict=True)
    return min(lows), max(highs)
