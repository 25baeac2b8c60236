"""A way to run a layer by kernels of our choice, once for all runs, forward and backward.

Under `vmap` and `grad`, torch splits a norm or SiLU into many passes over the data, and moves the axis of runs back and
forth between convolutions and pooling. The autograd functions here treat the runs as more channels of one call, in
whatever layout they come. Small inputs, GPUs and higher derivatives use the layer's formula. So does every trace:
that keeps a checkpoint's identity, and the compiler has kernels of its own.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fnunsup import _checks

Tensors: TypeAlias = tuple[Tensor, ...]
Axes: TypeAlias = Sequence[int | None]

_LEAST_VALUES = 1 << 16  # of all runs; below this, the passes cost less than the Python of an autograd.Function

graph_is_read = ContextVar("graph_is_read", default=False)


class Operation:
    """A function of `x` and any weights. The runs are merged into an axis of each tensor, or with None go in front."""

    argument_axes: ClassVar[Axes] = (1,)
    result_axes: ClassVar[Axes] = (1,)
    kept_axes: ClassVar[Axes] = ()

    def formula(self, *args: Any, **options: Any) -> Tensors:
        """The results, by functions that every transform of torch supports."""
        raise NotImplementedError

    def kernel(self, *args: Any, **options: Any) -> Tensors:
        """For plain tensors: the results, and then what it keeps for the backward kernel.

        A kept tensor with no entry in `kept_axes` is passed on whole, and not split by run.
        """
        return self.formula(*args)

    def backward_kernel(self, *args: Any, **options: Any) -> tuple[Tensor | None, ...]:
        """Each argument's gradient, from the slope of the first result, the arguments, and what was kept.

        The option `needed` says for each argument whether None would not do.
        """
        raise NotImplementedError

    def merged(self, runs: int) -> Self:
        """The operation on the channels of that many runs."""
        return self


def apply(operation: Operation, *args: Tensor) -> Tensors:
    """`operation.formula`, by its kernels."""
    return _Forward.apply(operation, *args)[: len(operation.result_axes)]


def pay(x: Tensor, growth: float = 1) -> bool:
    """For large images and signals on a CPU, with one derivative at most. The result has `growth` times the values."""
    if x.ndim < 3 or not x.is_cpu or not x.is_floating_point() or x.dtype.itemsize < 4:
        return False
    if not _checks.readable() or _in_forward_mode():
        return False
    derivatives = 0
    while (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        derivatives += inner.ndim == x.ndim  # a level of `vmap` would add an axis
        x = inner
    return derivatives < 2 and x.numel() * max(1, growth) > _LEAST_VALUES


@contextlib.contextmanager
def reading_graph() -> Iterator[None]:
    """For per-example gradients, which see through torch's SiLU and product in autograd's graph, but not a kernel."""
    token = graph_is_read.set(True)
    try:
        yield
    finally:
        graph_is_read.reset(token)


def runs_of(x: Tensor) -> int:
    """How many values of `x` there are under `vmap`."""
    return max(1, _checks.plain(x).numel() // max(1, x.numel()))


def channels_last(x: Tensor) -> Tensor:
    moved = x.movedim(1, -1).contiguous()
    return moved.view(-1).view(moved.shape).movedim(-1, 1)  # torch also reads the stride of a single channel


def is_channels_last(x: Tensor, channel_axis: int = 1) -> bool:
    """Whether neighbouring positions are further apart than neighbouring channels."""
    return x.stride(-1) > x.stride(channel_axis) if x.shape[channel_axis] > 1 else x.stride(-1) > 1


def laid_out(x: Tensor, *, like: Tensor) -> Tensor:
    """With its channels last if those of `like` are. A pass over tensors that differ in this is not vectorised."""
    if is_channels_last(x) == is_channels_last(like):
        return x
    return channels_last(x) if is_channels_last(like) else x.contiguous()


def _in_forward_mode() -> bool:
    """The kernels have no forward derivative."""
    return forward_ad._current_level >= 0


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *args: Tensor) -> Tensors:
        # Autograd refuses a write, such as that of `relu_`, into a result that is a view.
        return tuple(y.detach() for y in operation.kernel(*args))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.operation, *args = inputs
        kept = output[len(ctx.operation.result_axes) :]
        ctx.save_for_backward(*args, *kept)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        needed, slopes = ctx.needs_input_grad[1:], slopes[: len(ctx.operation.result_axes)]
        if slopes[0] is not None and all(slope is None for slope in slopes[1:]) and not _in_forward_mode():
            return None, *_Backward.apply(ctx.operation, needed, slopes[0], *ctx.saved_tensors)
        results, pull_back = _vjp(ctx.operation.formula, *ctx.saved_tensors[: len(needed)])
        pairs = zip(results, slopes, strict=True)
        return None, *pull_back(tuple(torch.zeros_like(y) if slope is None else slope for y, slope in pairs))

    @staticmethod
    def vmap(info: Any, at: Axes, operation: Operation, *args: Tensor) -> tuple[Any, Axes]:
        runs = info.batch_size
        results = _Forward.apply(operation.merged(runs), *_merged(args, at[1:], operation.argument_axes, runs))
        axes = *operation.result_axes, *operation.kept_axes
        (split, places), whole = _split(results[: len(axes)], axes, runs), results[len(axes) :]
        return (*split, *whole), (*places, *[None] * len(whole))


class _Backward(torch.autograd.Function):
    """The gradients of the arguments. Their own derivatives come from the formula."""

    @staticmethod
    def forward(operation: Operation, needed: Sequence[bool], *args: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(operation.backward_kernel(*args, needed=needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.operation, needed, *args = inputs
        ctx.save_for_backward(*args[: 1 + len(needed)])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        def gradients(slope: Tensor, *args: Tensor) -> Tensors:
            return _vjp(lambda *args: ctx.operation.formula(*args)[0], *args)[1](slope)

        results, pull_back = _vjp(gradients, *ctx.saved_tensors)
        pairs = zip(results, slopes, strict=True)
        found = pull_back(tuple(torch.zeros_like(y) if slope is None else slope for y, slope in pairs))
        return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))

    @staticmethod
    def vmap(info: Any, at: Axes, operation: Operation, needed: Sequence[bool], *args: Tensor) -> tuple[Any, Axes]:
        runs, own = info.batch_size, operation.argument_axes[: len(needed)]
        axes = operation.result_axes[0], *own, *operation.kept_axes
        merged = *_merged(args, at[2:], axes, runs), *args[len(axes) :]
        return _split(_Backward.apply(operation.merged(runs), needed, *merged), own, runs)


def _vjp(fn: Callable[..., Any], *args: Tensor) -> Any:
    """On views, since `torch.func.vjp` fails on a tensor that was saved by a transform which has ended."""
    return torch.func.vjp(fn, *(x.view_as(x) for x in args))


def _merged(args: Tensors, at: Axes, axes: Axes, runs: int) -> Iterator[Tensor]:
    """With each run's part in turn along its one of `axes`. The runs are now `at` an axis of their own, or shared."""
    for x, place, axis in zip(args, at, axes, strict=False):
        x = (x.expand(runs, *x.shape) if place is None else x.movedim(place, 0)).movedim(0, axis or 0)
        if axis == 1 and x.ndim > 3 and is_channels_last(x, 2):  # so that a copy keeps the layout
            yield x.movedim((1, 2), (-2, -1)).flatten(-2).movedim(-1, 1)
        else:
            yield x if axis is None else x.flatten(axis, axis + 1)


def _split(results: Sequence[Tensor | None], axes: Axes, runs: int) -> tuple[Any, Axes]:
    """With an axis of runs again, and where that is: in front, the only place that all of vmap's rules get right."""
    pairs = zip(results, axes, strict=True)
    split = [y if y is None or axis is None else y.unflatten(axis, (runs, -1)).movedim(axis, 0) for y, axis in pairs]
    return tuple(split), tuple(None if y is None else 0 for y in split)
