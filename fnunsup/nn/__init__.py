"""Networks as pairs of pure functions over params."""

from fnunsup.nn.conditioning import conditional, modulated_mlp
from fnunsup.nn.convnets import cnn, temporal_cnn
from fnunsup.nn.convolutions import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from fnunsup.nn.layers import dropout, gelu, leaky_relu, linear, mlp, relu, sigmoid, silu, tanh
from fnunsup.nn.lora import lora, merge_lora
from fnunsup.nn.modules import from_module, to_module
from fnunsup.nn.net import Net, activation, forward, residual, sequential
from fnunsup.nn.norms import batch_norm, group_norm, layer_norm
from fnunsup.nn.precision import mixed_precision
from fnunsup.nn.resnet import resnet
from fnunsup.nn.shapes import avg_pool, flatten, global_avg_pool, max_pool, patchify, unflatten, unpatchify
from fnunsup.nn.spectral import spectral_norm
from fnunsup.nn.transformers import attention, cross_attention, embedding, positions, transformer, vit
from fnunsup.nn.unet import unet

__all__ = [
    "Net",
    "activation",
    "attention",
    "avg_pool",
    "batch_norm",
    "cnn",
    "conditional",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_attention",
    "dropout",
    "embedding",
    "flatten",
    "forward",
    "from_module",
    "gelu",
    "global_avg_pool",
    "group_norm",
    "layer_norm",
    "leaky_relu",
    "linear",
    "lora",
    "max_pool",
    "merge_lora",
    "mixed_precision",
    "mlp",
    "modulated_mlp",
    "patchify",
    "positions",
    "relu",
    "residual",
    "resnet",
    "sequential",
    "sigmoid",
    "silu",
    "spectral_norm",
    "tanh",
    "temporal_cnn",
    "to_module",
    "transformer",
    "unet",
    "unflatten",
    "unpatchify",
    "vit",
]
