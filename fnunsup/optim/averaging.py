"""The exponential moving average of params, for a target network or a smoother generator."""

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup._numerics import Scalar, cast, widen
from fnunsup.tree import Tree


def start_average(params: Tree) -> Tree:
    """A copy of `params` with floats of at least 32 bits, since half precision rounds a small step away."""
    return tree.map(lambda x: (widen(x) if x.is_floating_point() else x).clone(), params)


def moving_average(average: Tree, params: Tree, decay: Scalar) -> Tree:
    """decay·average + (1 − decay)·params, for an `average` from `start_average`. Integer leaves are copied.

    >>> moving_average(start_average(torch.zeros(1)), torch.ones(1), 0.75)
    tensor([0.2500])
    """
    _checks.share("decay", decay)

    def leaf(old: Tensor, new: Tensor) -> Tensor:
        _checks.same_shape(average=old, params=new)
        if not (new.is_floating_point() or new.is_complex()):
            return new
        old = widen(old)
        return torch.lerp(old, new.to(old.dtype), cast(1 - decay, old))

    return tree.map(leaf, average, params)
