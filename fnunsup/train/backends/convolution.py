"""Convolutions and their gradients as contractions of windows, with the channels last. They stand in for torch's.

In the equations, n is the row, g the group, i and o are its input and output channels, and for each axis of the image
there is a position (x, y, z), a tap of the kernel (u, v, w), and a phase within the stride (p, q, r).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format

from fnunsup.train.backends import contraction
from fnunsup.train.backends.contraction import contract

_LEAST_CHANNELS = 4  # of a group's inputs or outputs; oneDNN has kernels for fewer, with the groups in a vector


class _Options(NamedTuple):
    """Those of torch's operators, in their order."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    """`aten.convolution`, or NotImplemented."""
    if not (geometry := _geometry(x, weight, options := _Options(*rest))):
        return NotImplemented
    if options.transposed:
        sides = zip(x.shape[2:], geometry.sides(), options.output_padding, strict=True)
        sizes = [(n - 1) * stride - 2 * pad + step * (k - 1) + 1 + more for n, (k, stride, pad, step), more in sides]
        y = geometry.scattered(x, weight, sizes)
    else:
        y = geometry.gathered(x, weight)
    return _laid_out(y if bias is None else y + bias.view(-1, *[1] * (x.ndim - 2)), x, weight)


def convolution_backward(slope: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    """`aten.convolution_backward`, or NotImplemented."""
    options, wanted = _Options(*rest[:-1]), rest[-1]
    if not (geometry := _geometry(x, weight, options)):
        return NotImplemented
    of_x = of_weight = None
    if wanted[1]:  # first, since it keeps the slope in memory for the others
        of_weight = geometry.weight_gradient(slope, x) if options.transposed else geometry.weight_gradient(x, slope)
    if wanted[0] and options.transposed:
        of_x = geometry.gathered(slope, weight)
    elif wanted[0]:
        of_x = geometry.scattered(slope, weight, x.shape[2:])
    gradients = (y if y is None else _laid_out(y, x, weight) for y in (of_x, of_weight))
    return *gradients, slope.sum((0, *range(2, x.ndim))) if wanted[2] else None


class _Geometry(NamedTuple):
    """Of a convolution that is not transposed."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def sides(self) -> list[tuple[int, int, int, int]]:
        return list(zip(self.kernel, self.stride, self.padding, self.dilation, strict=True))

    def gathered(self, x: Tensor, weight: Tensor) -> Tensor:
        """The convolution."""
        at, taps, _ = self._letters()
        y = self._over_windows(f"n{at}gi{taps},goi{taps}->n{at}go", x, weight.unflatten(0, (self.groups, -1)))
        return y.flatten(-2).movedim(-1, 1)

    def weight_gradient(self, x: Tensor, slope: Tensor) -> Tensor:
        from torch._inductor.inductor_prims import force_stride_order

        at, taps, _ = self._letters()
        gradient = self._over_windows(f"n{at}gi{taps},n{at}go->g{taps}io", x, self._grouped(slope))
        gradient = gradient.movedim((-1, -2), (1, 2))
        # In the weight's layout at once, or the optimizer's moments would be transposed there and back.
        return force_stride_order(gradient, make_contiguous_strides_for(gradient.shape)).flatten(0, 1)

    def scattered(self, y: Tensor, weight: Tensor, sizes: Sequence[int]) -> Tensor:
        """Its adjoint, with a result of those `sizes`. Each phase is a convolution of `y` with every stride-th tap."""
        margins, weight_margins, kept = [], [], []
        split: list[int] = []
        windows: list[int] = []
        for size, old, (kernel, stride, pad, dilation) in zip(sizes, y.shape[2:], self.sides(), strict=True):
            # Zeros before the kernel let the result start with a whole stride, if they need no more taps.
            lead = -pad % stride if -pad % stride <= -kernel % stride else 0
            first, skipped = divmod(pad + lead, stride)
            count, positions = -(-kernel // stride), -(-(skipped + size) // stride)
            margins.append((dilation * (count - 1) - first, first + positions - old))
            weight_margins.append((lead, count * stride - lead - kernel))
            split += count, stride
            windows += count, 1, dilation
            kept.append(slice(skipped, skipped + size))
        weight = _padded(weight, weight_margins).reshape(self.groups, -1, weight.shape[1], *split)
        at, taps, phases = self._letters()
        equation = f"n{at}go{taps},goi{_woven(taps, phases)}->n{_woven(at, phases)}gi"
        padded = _padded(self._grouped(y), [*margins, (0, 0), (0, 0)])
        x = contract(equation, padded, weight.flip(tuple(range(3, weight.ndim, 2))), windows)
        x = x.view(len(x), *(x.shape[axis : axis + 2].numel() for axis in range(1, x.ndim, 2)))
        return x[:, *kept].movedim(-1, 1)

    def _over_windows(self, equation: str, x: Tensor, other: Tensor) -> Tensor:
        padded = _padded(self._grouped(x), [(pad, pad) for pad in (*self.padding, 0, 0)])
        windows = [n for side in zip(self.kernel, self.stride, self.dilation, strict=True) for n in side]
        return contract(equation, padded, other, windows)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).unflatten(-1, (self.groups, -1))

    def _letters(self) -> list[str]:
        return [letters[: len(self.kernel)] for letters in ("xyz", "uvw", "pqr")]


def _geometry(x: Tensor, weight: Tensor, options: _Options) -> _Geometry | None:
    """None if torch's own is faster, or the dilation is of a rare kind."""
    sides = options.stride, options.padding, options.dilation
    if x.ndim != weight.ndim or any(len(side) != x.ndim - 2 for side in (*sides, options.output_padding)):
        return None
    geometry = _Geometry(weight.shape[2:], *sides, options.groups)
    for stride, dilation, more in zip(options.stride, options.dilation, options.output_padding, strict=True):
        if min(stride, dilation) > 1 or (options.transposed and more >= stride):
            return None
    enough = max(len(weight) // options.groups, weight.shape[1]) >= _LEAST_CHANNELS
    return geometry if enough and contraction.suits(x, weight, len(x) * x.shape[2:].numel() * weight.numel()) else None


def _padded(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """Along the last axes. A negative margin cuts."""
    amounts = [amount for margin in reversed(margins) for amount in margin]
    return F.pad(x, amounts) if any(amounts) else x


def _woven(first: str, second: str) -> str:
    return "".join(map(str.__add__, first, second))


def _laid_out(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """As torch's result would be, on which later views rely. The compiler makes no such copy."""
    formats = [own for own in map(suggest_memory_format, (x, weight)) if own != torch.contiguous_format]
    return y.contiguous(memory_format=formats[0] if formats else torch.contiguous_format)
