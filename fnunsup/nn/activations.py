"""The usual activations as nets. Any function of one tensor also works as a layer."""

import torch
import torch.nn.functional as F

from fnunsup._numerics import Scalar, cast
from fnunsup.nn.net import Net, activation

relu = activation(torch.relu)
gelu = activation(F.gelu)
silu = activation(F.silu)
tanh = activation(torch.tanh)
sigmoid = activation(torch.sigmoid)


def leaky_relu(slope: Scalar = 0.01) -> Net:
    """x where it is positive and slope·x elsewhere. The slope can be swept."""
    return activation(lambda x: torch.where(x > 0, x, cast(slope, x) * x))
