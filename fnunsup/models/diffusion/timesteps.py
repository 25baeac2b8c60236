"""The time as our nets get it, a sinusoidal embedding, and as those of diffusers do, a timestep."""

from typing import Any

import torch
from torch import Tensor

from fnunsup.nn.net import Net, forward, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree

FREQUENCIES = 16
_FLOW_STEPS = 1000  # the scale that the time embedding of diffusers is made for


def embedded(progress: Tensor) -> list[Tensor]:
    """The sines and the cosines, for a `progress` from 0 at the data to 1 at pure noise."""
    angles = progress[:, None] * torch.logspace(0, 2, FREQUENCIES, dtype=progress.dtype, device=progress.device)
    return [angles.sin(), angles.cos()]


def with_timesteps(net: Net, steps: int | None, classes: int) -> Net:
    """A net of `(x, context)`, from one of `(x, timesteps, labels)`. A flow has no number of `steps`."""

    def update(params: Tree, pair: Any, key: Key | None) -> tuple[Tensor, Tree]:
        x, context = pair
        progress = torch.atan2(context[:, 0], context[:, FREQUENCIES])  # the first frequency is 1
        inputs: Any = x, _FLOW_STEPS * progress if steps is None else (steps * progress).round().long() - 1
        if classes:
            labels, is_given = context[:, 2 * FREQUENCIES : -1].argmax(1), context[:, -1] > 0
            inputs = *inputs, torch.where(is_given, labels, classes)
        y, params = forward(net, params, inputs, key)
        return y.to(x.dtype), params

    return from_update(net.init, update, net.update is not None)
