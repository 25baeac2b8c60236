"""Convolutions over signals [n, channels, time] and images [n, channels, height, width].

Weights have the layout and the initial distribution of `torch.nn`'s.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks
from fnunsup.nn import _functional
from fnunsup.nn._arguments import check_channels
from fnunsup.nn.layers import uniform_init
from fnunsup.nn.net import Net
from fnunsup.random import Key
from fnunsup.tree import Tree


def conv1d(
    inputs: int,
    outputs: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int | None = None,
    dilation: int = 1,
    bias: bool = True,
    causal: bool = False,
    dtype: torch.dtype | None = None,
) -> Net:
    """`conv2d` along one axis. If `causal`, all padding goes before the start, so no output sees a later time."""
    if not causal:
        return _convolution(1, inputs, outputs, kernel, stride, padding, dilation, bias, dtype)
    if padding is not None:
        raise ValueError("a `causal` convolution sets its own padding; leave `padding` out")
    net = _convolution(1, inputs, outputs, kernel, stride, 0, dilation, bias, dtype)
    return Net(net.init, lambda params, x, key=None: net.apply(params, F.pad(x, ((kernel - 1) * dilation, 0))))


def conv2d(
    inputs: int,
    outputs: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int | None = None,
    dilation: int = 1,
    bias: bool = True,
    dtype: torch.dtype | None = None,
) -> Net:
    """From `inputs` channels to `outputs`, with `weight` of shape [outputs, inputs, kernel, kernel].

    The default padding, (kernel − 1) // 2 · dilation zeros on each side, lets an odd kernel keep the size.
    With stride 2, kernels 3 and 4 halve it.

    Args:
        inputs, outputs: The numbers of channels.
        kernel: The side of the square kernel.
        stride, padding, dilation: One integer for both axes, with the meaning that `torch.nn.Conv2d` gives it.
        bias: Whether to add one to each output channel.
        dtype: That of the params, by default torch's default dtype.
    """
    return _convolution(2, inputs, outputs, kernel, stride, padding, dilation, bias, dtype)


def conv_transpose1d(
    inputs: int,
    outputs: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int | None = None,
    output_padding: int = 0,
    dilation: int = 1,
    bias: bool = True,
    dtype: torch.dtype | None = None,
) -> Net:
    """`conv_transpose2d` along one axis."""
    return _convolution(1, inputs, outputs, kernel, stride, padding, dilation, bias, dtype, output_padding)


def conv_transpose2d(
    inputs: int,
    outputs: int,
    kernel: int,
    *,
    stride: int = 1,
    padding: int | None = None,
    output_padding: int = 0,
    dilation: int = 1,
    bias: bool = True,
    dtype: torch.dtype | None = None,
) -> Net:
    """The adjoint of `conv2d`, with `weight` of shape [inputs, outputs, kernel, kernel].

    Kernel 4 with stride 2 doubles the size. `output_padding` adds to the end of each axis, to reach an odd size.
    """
    return _convolution(2, inputs, outputs, kernel, stride, padding, dilation, bias, dtype, output_padding)


def _convolution(
    axes: int,
    inputs: int,
    outputs: int,
    kernel: int,
    stride: int,
    padding: int | None,
    dilation: int,
    bias: bool,
    dtype: torch.dtype | None,
    output_padding: int | None = None,
) -> Net:
    """Transposed if it has an `output_padding`."""
    sizes = {"inputs": inputs, "outputs": outputs, "kernel": kernel, "stride": stride, "dilation": dilation}
    inputs, outputs, kernel, stride, dilation = (_checks.count(name, size) for name, size in sizes.items())
    padding = (kernel - 1) // 2 * dilation if padding is None else _checks.count("padding", padding, minimum=0)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    name, channels = f"conv{axes}d", (outputs, inputs)
    if output_padding is not None:
        name, channels = f"conv_transpose{axes}d", (inputs, outputs)
        options["output_padding"] = _checks.count("output_padding", output_padding, minimum=0)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        check_channels(name, x, inputs, axes)
        weight = params["weight"]
        return _functional.convolution(name, x.to(weight.dtype), weight, params.get("bias"), **options)

    shape = (*channels, *[kernel] * axes)
    return Net(uniform_init(shape, outputs if bias else 0, channels[1] * kernel**axes, dtype), apply)
