"""A search for the modes of a machine, which can be too narrow for an annealed chain ever to fall into."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup.random import Key

ASCENT_STEPS = 30
_ROUNDS = 4


class MeanField(NamedTuple):
    """Coordinate ascent of the mean-field bound on log Z. It moves the means of some units, which set the rest."""

    units: int
    ascend: Callable[[Tensor], tuple[Tensor, Tensor]]  # means -> the means reached, and their bounds
    to_states: Callable[[Tensor], Tensor]  # the means of the annealed units
    from_states: Callable[[Tensor], Tensor]


class Modes(NamedTuple):
    """Best first. A mode's bound is about the least that it adds to Z, as a logarithm; that of a repeat is −∞."""

    means: Tensor
    bounds: Tensor


def search(key: Key, field: MeanField, count: int) -> Modes:
    """Ascend from `count` random states and from single units, then from crosses of the best modes so far."""
    (density_key, state_key, order_key), *rounds = random.split(key, 3 * (_ROUNDS + 1)).reshape(-1, 3)
    shape, places = (count, field.units), torch.arange(field.units, device=key.device)
    scattered = random.bernoulli(state_key, random.uniform(density_key, (count, 1)), shape)
    single = random.permutation(order_key, field.units)[:count, None] == places
    modes = _distinct(*field.ascend(torch.cat([scattered, single, ~single]).double()), 2 * count)
    if _checks.anywhere(~modes.bounds[0].isfinite()):
        raise ValueError("`params` must be finite for annealing; if they come from a run, see whether it diverged")
    for parent_key, cross_key, flip_key in rounds:
        odds = (0.5 * modes.bounds).softmax(0).cumsum(0)
        parents = modes.means[picked(odds, random.uniform(parent_key, (2, count), dtype=torch.float64))]
        children = torch.where(random.bernoulli(cross_key, shape=shape), parents[0], parents[1])
        children = torch.where(random.bernoulli(flip_key, min(0.5, 2 / field.units), shape), 1 - children, children)
        means, bounds = map(torch.cat, zip(modes, field.ascend(children), strict=True))
        modes = _distinct(means, bounds, 2 * count)
    return modes


def picked(cumulative: Tensor, levels: Tensor) -> Tensor:
    """Indices drawn by uniform `levels` from the cumulative probabilities along the last axis."""
    return (levels[..., None] * cumulative[..., -1:] > cumulative).sum(-1)


def _distinct(means: Tensor, bounds: Tensor, most: int) -> Modes:
    order = bounds.argsort(descending=True, stable=True)
    means, bounds = means[order], bounds[order]
    repeats = (torch.cdist(means, means) < 0.5).tril(-1).any(1)
    bounds = torch.where(repeats, -torch.inf, bounds)
    best = bounds.argsort(descending=True, stable=True)[:most]
    return Modes(means[best], bounds[best])
