"""Networks as pairs of pure functions over params."""

from fnunsup.nn.activations import gelu, leaky_relu, relu, sigmoid, silu, tanh
from fnunsup.nn.conditioning import conditional
from fnunsup.nn.layers import dropout, layer_norm, linear, mlp
from fnunsup.nn.net import Net, activation, forward, sequential

__all__ = [
    "Net",
    "activation",
    "conditional",
    "dropout",
    "forward",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "linear",
    "mlp",
    "relu",
    "sequential",
    "sigmoid",
    "silu",
    "tanh",
]
