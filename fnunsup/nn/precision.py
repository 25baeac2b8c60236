"""Mixed precision (Micikevicius et al., 2018), for one network at a time."""

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup._numerics import widen
from fnunsup.nn.net import Net, forward, from_update
from fnunsup.random import Key
from fnunsup.tree import Tree


def mixed_precision(net: Net) -> Net:
    """`net` with its matrix products and convolutions in bfloat16, which keeps about three digits.

    The params are those of `net`. They, their gradients and the output stay float32, and so do the
    objective's sums and the optimizer.
    """
    if not isinstance(net, Net):
        raise TypeError(f"`net` must be a Net, such as model.encoder, not {type(net).__name__}")

    def update(params: Tree, x: Tensor, key: Key | None) -> tuple[Tensor, Tree]:
        device = tree.leaves(x)[0].device.type
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            y, new = forward(net, params, x, key)
        return widen(y), tree.map(lambda old, own: own.to(old.dtype), params, new)

    return from_update(net.init, update, net.update is not None)
