"""The arithmetic of batch norm, group norm and layer norm.

The kernels are a few plain passes, which suit either layout. Torch's own for channels last sum row by row in float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup._numerics import widen
from fnunsup.nn import _kernels
from fnunsup.nn._arguments import planes
from fnunsup.nn._kernels import Tensors, laid_out


@dataclass
class Norm(_kernels.Operation):
    """Of `x`, a scale and a bias. It keeps the means and the inverse deviations."""

    eps: float
    argument_axes, kept_axes = (1, 0, 0), (1, 1)

    def sums(self, x: Tensor) -> Tensor:
        """Over the values of each channel that are standardised together, with the axes kept."""
        raise NotImplementedError

    def means(self, sums: Tensor, x: Tensor) -> Tensor:
        """For each channel, the mean over all that is standardised with it."""
        raise NotImplementedError

    def statistics(self, mean: Tensor, variance: Tensor, x: Tensor) -> Tensors:
        """The results after the first."""
        return ()

    def kernel(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        mean = self.means(self.sums(x), x)
        centered = x - mean
        variance = self.means(self.sums(centered * centered), x)
        inverse = (variance + self.eps).rsqrt()
        y = torch.addcmul(planes(bias, x), centered, inverse * planes(scale, x))
        return y, *self.statistics(mean, variance, x), mean, inverse

    def backward_kernel(self, slope: Tensor, *args: Tensor, needed: Sequence[bool]) -> Tensors:
        x, scale, _, mean, inverse = args
        slope = laid_out(slope, like=x)
        centered, scale = x - mean, planes(scale, x)
        of_bias, of_scale = self.sums(slope), self.sums(slope * centered) * inverse
        shift, tilt = (self.means(scale * sums, x) * -inverse for sums in (of_bias, of_scale))
        of_x = torch.addcmul(torch.addcmul(shift, centered, tilt * inverse), slope, scale * inverse)
        return of_x, of_scale.sum(0).flatten(), of_bias.sum(0).flatten()


@dataclass
class OverBatch(Norm):
    """Gives the output, and the mean and unbiased variance of each channel."""

    result_axes = 1, 0, 0

    def formula(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        # Torch's own statistics lack the derivatives that `grad` through `unroll` needs.
        wide, axes = widen(x), (0, *range(2, x.ndim))
        mean = wide.mean(axes, keepdim=True)
        variance = (wide - mean).square().sum(axes) / (x.numel() // x.shape[1] - 1)
        # Under vmap, torch's backward pass fails on a half-precision input with float32 weights.
        like_weights = x.to(torch.promote_types(x.dtype, scale.dtype))
        return (
            F.batch_norm(like_weights, None, None, scale, bias, True, eps=self.eps).to(x.dtype),
            mean.flatten(),
            variance,
        )

    def sums(self, x: Tensor) -> Tensor:
        return x.sum((0, *range(2, x.ndim)), keepdim=True)

    def means(self, sums: Tensor, x: Tensor) -> Tensor:
        return sums / (x.numel() // x.shape[1])

    def statistics(self, mean: Tensor, variance: Tensor, x: Tensor) -> Tensors:
        count = x.numel() // x.shape[1]
        return mean.flatten().clone(), variance.flatten() * (count / (count - 1))


@dataclass
class OverGroups(Norm):
    """Gives the output alone."""

    width: int  # the channels in a group

    def formula(self, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
        return (F.group_norm(x.contiguous(), x.shape[1] // self.width, scale, bias, self.eps),)

    def sums(self, x: Tensor) -> Tensor:
        return x.sum(tuple(range(2, x.ndim)), keepdim=True)

    def means(self, sums: Tensor, x: Tensor) -> Tensor:
        groups = sums.unflatten(1, (-1, self.width))
        return groups.mean(2, keepdim=True).expand_as(groups).flatten(1, 2) / x.shape[2:].numel()


@dataclass
class _OverFeatures(_kernels.Operation):
    """Of `x` alone. Torch's kernel is slow on short rows, and under vmap its backward pass standardises them again."""

    eps: float
    argument_axes = result_axes = (None,)
    kept_axes = None, None

    def formula(self, x: Tensor) -> Tensors:
        return (F.layer_norm(x, x.shape[-1:], eps=self.eps),)

    def kernel(self, x: Tensor) -> Tensors:
        # From the row's first value, because the rounding of a plain mean would be all that a constant row gives.
        centered = x - (first := x[..., :1])
        centered -= (shift := centered.mean(-1, keepdim=True))
        inverse = (torch.linalg.vector_norm(centered, 2, -1, True).square() / x.shape[-1] + self.eps).rsqrt()
        return centered.mul_(inverse).contiguous(), first + shift, inverse

    def backward_kernel(self, slope: Tensor, x: Tensor, *kept: Tensor, needed: Sequence[bool]) -> Tensors:
        slope, x, mean, inverse = map(Tensor.contiguous, (slope, x, *kept))  # an outer vmap may have expanded them
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(slope, x, x.shape[-1:], mean, inverse, None, None, [True, False, False])[:1]


def layer_norm(x: Tensor, shape: Sequence[int], scale: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm`, by the kernels where they pay. For one run, torch's own also does the scale and the bias."""
    is_plain = tuple(shape) == scale.shape == x.shape[-1:] and x.dtype == scale.dtype
    if not (is_plain and _kernels.pay(x) and _kernels.runs_of(scale) > 1):
        return F.layer_norm(x, shape, scale, bias, eps)
    y = _kernels.apply(_OverFeatures(eps), x)[0] * scale
    return y if bias is None else y + bias


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """A norm's scale and bias, with neutral ones for those that it lacks."""
    if scale is None:
        scale = torch.ones(x.shape[1], dtype=x.dtype if bias is None else bias.dtype, device=x.device)
    return scale, torch.zeros_like(scale) if bias is None else bias


def standardize(norm: Norm, x: Tensor, scale: Tensor, bias: Tensor) -> Tensors:
    """`norm.formula`, by the kernels where they pay."""
    if x.dtype == scale.dtype and _kernels.pay(x):
        return _kernels.apply(norm, x, scale, bias)
    return norm.formula(x, scale, bias)
