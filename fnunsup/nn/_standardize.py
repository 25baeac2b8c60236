"""The arithmetic of batch norm and group norm, and a way to run it as one kernel for all runs.

Under `vmap` and `grad`, torch splits `F.batch_norm` and `F.group_norm` into many passes over the data. The custom
autograd functions here treat the runs as more channels of one call, in the layout that vmap's convolutions give and
take, which makes an eager sweep of a CNN on large inputs up to twice as fast. Small inputs, GPUs and compiled steps
use torch's own functions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from fnunsup import _checks
from fnunsup._numerics import widen

Tensors: TypeAlias = tuple[Tensor, ...]

_VALUES_PER_THREAD = 1 << 18  # below this, the passes cost less than the Python of an autograd.Function
_ALL_GRADIENTS = [True] * 3


@dataclass
class OverBatch:
    """Gives the output, and the mean and unbiased variance of each channel."""

    eps: float

    def formula(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        # Torch's own statistics lack the derivatives that `grad` through `unroll` needs.
        wide, axes = widen(x), (0, *range(2, x.ndim))
        mean = wide.mean(axes, keepdim=True)
        variance = (wide - mean).square().sum(axes) / (x.numel() // x.shape[1] - 1)
        return F.batch_norm(x, None, None, scale, bias, True, eps=self.eps), mean.flatten(), variance

    def kernel(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        mean, variance = torch.zeros_like(scale), torch.zeros_like(scale)  # a momentum of 1 overwrites them
        y, *moments = torch.native_batch_norm(x, scale, bias, mean, variance, True, 1.0, self.eps)
        return y, mean, variance, *moments

    def backward_kernel(self, slope: Tensor, x: Tensor, scale: Tensor, *moments: Tensor) -> Tensors:
        backward = torch.ops.aten.native_batch_norm_backward
        return backward(slope, x, scale, None, None, *moments, True, self.eps, _ALL_GRADIENTS)


@dataclass
class OverGroups:
    """Gives the output alone."""

    width: int  # the channels in a group
    eps: float

    def formula(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        return (F.group_norm(x.contiguous(), x.shape[1] // self.width, scale, bias, self.eps),)

    def kernel(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        return torch.native_group_norm(x, scale, bias, *self._sizes(x), self.eps)

    def backward_kernel(self, slope: Tensor, x: Tensor, scale: Tensor, *moments: Tensor) -> Tensors:
        return torch.ops.aten.native_group_norm_backward(slope, x, *moments, scale, *self._sizes(x), _ALL_GRADIENTS)

    def _sizes(self, x: Tensor) -> tuple[int, int, int, int]:
        return len(x), x.shape[1], x.shape[2:].numel(), x.shape[1] // self.width


Norm: TypeAlias = OverBatch | OverGroups


def standardize(norm: Norm, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
    """`norm.formula`, by the kernels where they pay."""
    if x.dtype == scale.dtype and _kernels_pay(x):
        return _Forward.apply(norm, x, scale, bias)[:-2]
    return norm.formula(x, scale, bias)


def _kernels_pay(x: Tensor) -> bool:
    """For large images and signals in an eager step on a CPU, with one derivative at most."""
    if not _checks.readable() or not x.is_cpu or x.ndim < 3 or x.dtype.itemsize < 4 or _in_forward_mode():
        return False
    derivatives = 0
    while (inner := torch.func.debug_unwrap(x, recurse=False)) is not x:
        derivatives += inner.ndim == x.ndim  # a level of `vmap` would add an axis
        x = inner
    return derivatives < 2 and x.numel() > _VALUES_PER_THREAD * torch.get_num_threads()


def _in_forward_mode() -> bool:
    """The kernels have no forward derivative."""
    return forward_ad._current_level >= 0


class _Forward(torch.autograd.Function):
    """The results of `norm.formula`, and then the means and inverse deviations that the backward kernel takes."""

    @staticmethod
    def forward(norm: Norm, *args: Tensor) -> Tensors:
        return norm.kernel(*(x.contiguous() for x in args))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.norm, *args = inputs
        ctx.save_for_backward(*args, *output[-2:])
        ctx.mark_non_differentiable(*output[-2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        of_output, *of_statistics = slopes[:-2]
        if of_output is not None and all(slope is None for slope in of_statistics) and not _in_forward_mode():
            return None, *_Backward.apply(ctx.norm, of_output, *ctx.saved_tensors)
        results, pull_back = _vjp(ctx.norm.formula, *ctx.saved_tensors[:-2])
        pairs = zip(results, slopes[:-2], strict=True)
        return None, *pull_back(tuple(torch.zeros_like(y) if slope is None else slope for y, slope in pairs))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], norm: Norm, *args: Tensor) -> tuple[Tensors, tuple[int, ...]]:
        return _unfolded(_Forward.apply(norm, *_folded(args, axes[1:], info.batch_size)), info.batch_size)


class _Backward(torch.autograd.Function):
    """The gradients of `x`, scale and bias. Their own derivatives come from `norm.formula`."""

    @staticmethod
    def forward(norm: Norm, *args: Tensor) -> Tensors:
        slope, x, scale, _, *moments = (x.contiguous() for x in args)
        return norm.backward_kernel(slope, x, scale, *moments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
        ctx.norm, *args = inputs
        ctx.save_for_backward(*args[:-2])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        def gradients(slope: Tensor, *args: Tensor) -> Tensors:
            return _vjp(lambda *args: ctx.norm.formula(*args)[0], *args)[1](slope)

        return None, *_vjp(gradients, *ctx.saved_tensors)[1](slopes), None, None

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], norm: Norm, *args: Tensor) -> tuple[Tensors, tuple[int, ...]]:
        return _unfolded(_Backward.apply(norm, *_folded(args, axes[1:], info.batch_size)), info.batch_size)


def _vjp(fn: Callable[..., Any], *args: Tensor) -> Any:
    """On views, since `torch.func.vjp` fails on a tensor that was saved by a transform which has ended."""
    return torch.func.vjp(fn, *(x.view_as(x) for x in args))


def _folded(args: Tensors, axes: tuple[int | None, ...], runs: int) -> list[Tensor]:
    """With the channels of each run in turn. They are the only axis of a vector, and else the second."""
    stacks = (x.expand(runs, *x.shape) if at is None else x.movedim(at, 0) for x, at in zip(args, axes, strict=True))
    return [x.flatten() if x.ndim == 2 else x.transpose(0, 1).flatten(1, 2) for x in stacks]


def _unfolded(results: Tensors, runs: int) -> tuple[Tensors, tuple[int, ...]]:
    """With an axis of runs before the channels, and where that is."""
    axes = tuple(min(1, y.ndim - 1) for y in results)
    return tuple(y.unflatten(axis, (runs, -1)) for y, axis in zip(results, axes, strict=True)), axes
