"""Activations, dense layers and dropout. Any function of one tensor also works as a layer."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._masks import zero_where
from fnunsup._numerics import Scalar, cast
from fnunsup.nn import _functional
from fnunsup.nn._arguments import check_width, floating
from fnunsup.nn.net import Layer, Net, activation, sequential
from fnunsup.nn.norms import layer_norm
from fnunsup.random import Key
from fnunsup.tree import Tree

relu = activation(torch.relu)
gelu = activation(F.gelu)
silu = activation(_functional.silu)
tanh = activation(torch.tanh)
sigmoid = activation(torch.sigmoid)


def leaky_relu(slope: Scalar = 0.01) -> Net:
    """x where it is positive and slope·x elsewhere. The slope can be swept."""
    return activation(lambda x: torch.where(x > 0, x, cast(slope, x) * x))


def linear(inputs: int, outputs: int, *, bias: bool = True, dtype: torch.dtype | None = None) -> Net:
    """x @ weight + bias, with `weight` of shape [inputs, outputs] and the input cast to its dtype.

    Both start uniform within ±1/√inputs, as in `torch.nn.Linear`.

    Args:
        inputs, outputs: The numbers of features.
        bias: Whether to add one.
        dtype: That of the params, by default torch's default dtype.
    """
    inputs, outputs = _checks.count("inputs", inputs), _checks.count("outputs", outputs)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        check_width("linear", x, inputs)
        y = x.to(params["weight"].dtype) @ params["weight"]
        return y + params["bias"] if bias else y

    return Net(uniform_init((inputs, outputs), outputs if bias else 0, inputs, dtype), apply)


def dropout(rate: Scalar) -> Net:
    """With a key, zero each element with probability `rate` and rescale the rest. Without one, do nothing."""
    _checks.within("rate", rate, 0, 1)

    def apply(params: Tree, x: Tensor, key: Key | None = None) -> Tensor:
        if key is None:
            return x
        x = floating(x)
        return zero_where(random.bernoulli(random.checked(key).to(x.device), rate, x.shape), x / cast(1 - rate, x))

    return Net(lambda key: {}, apply)


def mlp(
    sizes: Sequence[int],
    *,
    activation: Layer = relu,
    norm: bool = False,
    dropout_rate: Scalar | None = None,
    dtype: torch.dtype | None = None,
) -> Net:
    """Linear layers through `sizes`, input first.

    Each hidden layer is followed by layer norm (if `norm`), the activation, and dropout (if it has a rate).

    Args:
        sizes: The widths of the input, of each hidden layer and of the output.
        activation: A net, or a function of one tensor.
        norm: Whether the hidden layers have layer norm.
        dropout_rate: The probability of dropping a unit in training. By default there is no dropout.
        dtype: That of the params, by default torch's default dtype.

    >>> net = mlp([4, 16, 2])
    >>> net.apply(net.init(random.key(0)), torch.zeros(5, 4)).shape
    torch.Size([5, 2])
    """
    if len(sizes) < 2:
        raise ValueError(f"`sizes` must list the input and output widths at least, not {sizes}")
    layers: list[Layer] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers.append(linear(inputs, outputs, dtype=dtype))
        if norm:
            layers.append(layer_norm(outputs, dtype=dtype))
        layers.append(activation)
        if dropout_rate is not None:
            layers.append(dropout(dropout_rate))
    return sequential(*layers, linear(sizes[-2], sizes[-1], dtype=dtype))


def uniform_init(shape: Sequence[int], biases: int, fan_in: int, dtype: torch.dtype | None) -> Callable[[Key], Tree]:
    """A weight and, unless `biases` is 0, a bias, both uniform within ±1/√fan_in."""
    shapes: Mapping[str, Sequence[int]] = {"weight": shape, "bias": (biases,)} if biases else {"weight": shape}
    bound = fan_in**-0.5

    def init(key: Key) -> Tree:
        return {
            name: random.uniform(k, shape, low=-bound, high=bound, dtype=dtype)
            for (name, shape), k in zip(shapes.items(), random.split(key, len(shapes)), strict=True)
        }

    return init
