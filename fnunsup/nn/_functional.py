"""Torch's convolution, pooling, SiLU and product for the layers and `from_module`, by kernels where they pay."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import widen
from fnunsup.nn import _kernels, _layout
from fnunsup.nn._kernels import Tensors, channels_last, is_channels_last, laid_out

_BLOCK = 8  # channels; oneDNN is slow on groups with fewer outputs
_NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}

aten = torch.ops.aten


def convolution(name: str, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """Torch's function of that `name`, such as "conv2d"."""
    convolve, transposed = getattr(F, name), "transpose" in name
    if type(weight) not in (Tensor, torch.nn.Parameter):  # one with an adapter has its own way to convolve
        return convolve(x, weight, bias, **options)
    if _convolution_pays(x, weight, transposed, options) and _layout.claim():
        sides = {option: _sides(options.get(option, usual), x.ndim - 2) for option, usual in _NEUTRAL.items()}
        operation = _Convolution(**sides, transposed=transposed, groups=options.get("groups", 1))
        return _kernels.apply(operation, x, weight, *([] if bias is None else [bias]))[0]
    if not transposed and options.get("groups", 1) == 1 and x.ndim == weight.ndim and _too_narrow(weight):
        return convolve(x, _widened(weight), bias if bias is None else _widened(bias), **options)[:, : len(weight)]
    return convolve(x, weight, bias, **options)


def channelwise(fn: Callable[[Tensor], Tensor], x: Tensor, growth: float = 1) -> Tensor:
    """`fn(x)`, where `fn` treats every channel alike and apart, as pooling and resizing do."""
    if _layout.in_use() and _kernels.pay(x, growth):
        return _kernels.apply(_Channelwise(fn), x)[0]
    return fn(x)


def spatial_mean(x: Tensor) -> Tensor:
    """[n, channels], from [n, channels, ...]."""
    if _layout.in_use():  # the gradient of a sum is a mere view, where that of a mean would be in the usual layout
        return (widen(x).sum(tuple(range(2, x.ndim))) / x.shape[2:].numel()).to(x.dtype)
    return x.flatten(2).mean(2)


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Along the channels."""
    if _layout.in_use() and all(x.ndim == parts[0].ndim > 2 for x in parts):
        return torch.cat([x.movedim(1, -1) for x in parts], -1).movedim(-1, 1)
    return torch.cat(list(parts), 1)


def silu(x: Tensor) -> Tensor:
    return _kernels.apply(_Silu(), x)[0] if _kernels.pay(x) and not _kernels.graph_is_read.get() else F.silu(x)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for stacks of matrices such as attention has."""
    alike = a.shape[:-2] == b.shape[:-2] and a.dtype == b.dtype and a.numel() and b.numel()
    if not alike or torch.is_autocast_enabled("cpu") or _kernels.graph_is_read.get():
        return a @ b
    return _kernels.apply(_Product(), a, b)[0] if _kernels.pay(a, b.shape[-1] / a.shape[-1]) else a @ b


@dataclasses.dataclass
class _Convolution(_kernels.Operation):
    """Of `x`, a weight and perhaps a bias. Each run is a group. The fields are in the order of torch's operator."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    argument_axes = 1, 0, 0

    def merged(self, runs: int) -> Self:
        return dataclasses.replace(self, groups=self.groups * runs)

    def formula(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensors:
        return (torch.convolution(x, weight, bias, *vars(self).values()),)

    def kernel(self, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensors:
        if self._suits_rows_inside(x, weight):
            return (_rows_outside(self._with_rows().kernel(_rows_inside(x), weight[..., None], *bias)[0]),)
        arranged = _arrangement(x, weight)
        return self.formula(arranged(x), arranged(weight), *bias)

    def backward_kernel(self, slope: Tensor, *args: Tensor, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
        x, weight, *bias = args
        if self._suits_rows_inside(x, weight):
            inside = _rows_inside(slope), _rows_inside(x), weight[..., None]
            of_x, of_weight, *of_bias = self._with_rows().backward_kernel(*inside, *bias, needed=needed)
            return (
                of_x if of_x is None else _rows_outside(of_x),
                of_weight if of_weight is None else of_weight[..., 0],
                *of_bias,
            )
        slope, x, weight = map(_arrangement(x, weight), (slope, x, weight))
        mirrored = needed[1] and self._is_narrowing(weight)
        wanted = [needed[0], needed[1] and not mirrored, False]
        of_x, of_weight, _ = aten.convolution_backward(slope, x, weight, None, *vars(self).values(), wanted)
        if mirrored:
            of_weight = self._mirrored_weight_gradient(slope, x, weight)
        of_bias = [slope.sum((0, *range(2, x.ndim))) for _ in bias]
        of_x = laid_out(of_x, like=args[0]) if needed[0] else None
        return of_x, of_weight.contiguous() if needed[1] else None, *of_bias

    def _suits_rows_inside(self, x: Tensor, weight: Tensor) -> bool:
        """oneDNN's inner loop goes along the last axis, which should be long and have no stride.

        Once the rows lie inside they stay there, which saves a copy at each later layer.
        """
        if x.ndim != 4 or self.transposed or weight.numel() > x.numel():
            return False
        if self.groups == 1:  # torch would not give oneDNN one group of one volume
            return False
        gains = self.stride[-1] > 1 or x.stride(0) < x.stride(-1)
        return gains and len(weight) // self.groups >= _BLOCK and len(x) >= 2 * x.shape[-1]

    def _with_rows(self) -> Self:
        sides: dict[str, Any] = {name: [*getattr(self, name), size] for name, size in _NEUTRAL.items()}
        return dataclasses.replace(self, **sides)

    def _is_narrowing(self, weight: Tensor) -> bool:
        """As a decoder's last layer is."""
        is_plain = not self.transposed and {*self.stride, *self.dilation} == {1}
        fits = all(pad < size for pad, size in zip(self.padding, weight.shape[2:], strict=True))
        return is_plain and fits and len(weight) // self.groups < _BLOCK <= weight.shape[1]

    def _mirrored_weight_gradient(self, slope: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """By the convolution from the outputs back to the inputs, whose kernel is the mirror image."""

        def swapped(weight: Tensor) -> Tensor:
            return weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)

        padding = [size - 1 - pad for pad, size in zip(self.padding, weight.shape[2:], strict=True)]
        options = vars(dataclasses.replace(self, padding=padding)).values()
        gradient = aten.convolution_backward(x, slope, swapped(weight), None, *options, [False, True, False])[1]
        return swapped(gradient).flip(tuple(range(2, x.ndim)))


@dataclasses.dataclass
class _Channelwise(_kernels.Operation):
    """Torch would merge the runs with the rows, at the cost of a copy there and one back."""

    fn: Callable[[Tensor], Tensor]

    def formula(self, x: Tensor) -> Tensors:
        return (self.fn(x),)

    def kernel(self, x: Tensor) -> Tensors:
        return (laid_out(self.fn(channels_last(x) if is_channels_last(x) else x), like=x),)

    def backward_kernel(self, slope: Tensor, x: Tensor, *, needed: Sequence[bool]) -> Tensors:
        (of_x,) = torch.func.vjp(self.kernel, x)[1]((slope,))  # a replay or a compiler calls `fn` only once
        return (laid_out(of_x, like=x),)


class _Silu(_kernels.Operation):
    """Under `grad`, torch takes six passes for the gradient, so as to have its derivative."""

    argument_axes = result_axes = (None,)

    def formula(self, x: Tensor) -> Tensors:
        return (F.silu(x),)

    def backward_kernel(self, slope: Tensor, x: Tensor, *, needed: Sequence[bool]) -> Tensors:
        return (aten.silu_backward(slope, x),)


class _Product(_kernels.Operation):
    """oneDNN takes twice as long if the left factor is transposed, so the gradient transposes a copy of a small one."""

    argument_axes, result_axes = (None, None), (None,)

    def formula(self, a: Tensor, b: Tensor) -> Tensors:
        return (a @ b,)

    def kernel(self, a: Tensor, b: Tensor) -> Tensors:
        return (a.contiguous() @ (b.mT.contiguous().mT if b.stride(-2) == 1 else b.contiguous()),)

    def backward_kernel(self, slope: Tensor, a: Tensor, b: Tensor, *, needed: Sequence[bool]) -> Tensors:
        slope, a = slope.contiguous(), a.contiguous()
        of_b = self.kernel(a.mT, slope)[0] if a.numel() <= slope.numel() else self.kernel(slope.mT, a)[0].mT
        return self.kernel(slope, b.mT)[0], of_b


def _convolution_pays(x: Tensor, weight: Tensor, transposed: bool, options: dict[str, Any]) -> bool:
    """Not for signals, whose short kernels save less than the change of layout costs."""
    if not 3 < x.ndim == weight.ndim or x.dtype != weight.dtype or not x.numel() or torch.is_autocast_enabled("cpu"):
        return False
    if isinstance(options.get("padding"), str) or _batched_axes(x) > _batched_axes(weight):
        return False  # with shared weights, torch makes one larger batch
    strides = math.prod(_sides(options.get("stride", 1), x.ndim - 2))
    outputs = weight.shape[1] * strides if transposed else len(weight) / max(1, strides)
    shares = max(1, _kernels.runs_of(weight) // _kernels.runs_of(x))  # the runs that get each `x`
    return _kernels.pay(x, shares * max(1, outputs / x.shape[1]))


def _batched_axes(x: Tensor) -> int:
    return _checks.plain(x).ndim - x.ndim


def _sides(size: int | Sequence[int], axes: int) -> list[int]:
    sizes = list(size) if isinstance(size, Sequence) else [size]
    return sizes * axes if len(sizes) == 1 else sizes


def _rows_inside(images: Tensor) -> Tensor:
    """As one volume, [1, channels, height, width, rows]."""
    return images.movedim(0, -1)[None]


def _rows_outside(volume: Tensor) -> Tensor:
    return volume[0].movedim(-1, 0)


def _arrangement(x: Tensor, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Channels last, unless it is the weights that take most time to rearrange."""
    return channels_last if weight.numel() <= x.numel() else Tensor.contiguous


def _too_narrow(weight: Tensor) -> bool:
    """Filling the outputs of each run up with zeros pays if its inputs are whole blocks."""
    outputs, inputs, *_, kernel = weight.shape
    if outputs >= _BLOCK or inputs % _BLOCK or kernel == 1 or not _checks.readable():
        return False
    return weight.is_cpu and weight.dtype == torch.float32 and _kernels.runs_of(weight) > 1


def _widened(weight: Tensor) -> Tensor:
    return torch.cat([weight, weight.new_zeros(_BLOCK - len(weight), *weight.shape[1:])])
