"""The two kinds of restricted Boltzmann machine, and what follows from their energies.

v stands for the visible units x themselves if they are binary, and for (x − b) / σ if they are Gaussian.
"""

import math
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import random, tree
from fnunsup._numerics import concatenated, widen
from fnunsup.models import _binary_states
from fnunsup.random import Key
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    """A machine with binary visible units."""

    weights: Float[Tensor, "visible hidden"]
    visible_bias: Float[Tensor, " visible"]
    hidden_bias: Float[Tensor, " hidden"]


@summarized
class GaussianParams(NamedTuple):
    """A machine with Gaussian visible units, whose standard deviations given h are σ = exp(log_scales)."""

    weights: Float[Tensor, "visible hidden"]
    visible_bias: Float[Tensor, " visible"]
    hidden_bias: Float[Tensor, " hidden"]
    log_scales: Float[Tensor, " visible"]


Machine: TypeAlias = Params | GaussianParams


def hidden_logits(params: Machine, x: Tensor) -> Tensor:
    return _standard(params, x) @ params.weights + params.hidden_bias


def visible_means(params: Machine, h: Tensor) -> Tensor:
    if isinstance(params, GaussianParams):
        return params.visible_bias + params.log_scales.exp() * (h @ params.weights.T)
    return (params.visible_bias + h @ params.weights.T).sigmoid()


def visible_drawn(params: Machine, key: Key, h: Tensor) -> Tensor:
    means = visible_means(params, h)
    if isinstance(params, GaussianParams):
        return means + params.log_scales.exp() * random.normal(key, means.shape, dtype=means.dtype)
    return random.bernoulli(key, means).to(means.dtype)


def gibbs(params: Machine, key: Key, x: Tensor, steps: int) -> Tensor:
    for hidden_key, visible_key in random.split(key, 2 * steps).reshape(steps, 2):
        x = visible_drawn(params, visible_key, _binary_states.flipped(hidden_key, hidden_logits(params, x)))
    return x


def free_energy(params: Machine, x: Tensor) -> Tensor:
    v = _standard(params, x)
    own = 0.5 * v.square().sum(1) if isinstance(params, GaussianParams) else -(v @ params.visible_bias)
    return own - F.softplus(v @ params.weights + params.hidden_bias).sum(1)


def hidden_log_weight(params: Machine, h: Tensor) -> Tensor:
    """log Z·p(h), with the visible units summed out."""
    inputs = h @ params.weights.T
    if isinstance(params, GaussianParams):
        volume = params.log_scales.sum() + 0.5 * len(params.weights) * math.log(2 * math.pi)
        return h @ params.hidden_bias + 0.5 * inputs.square().sum(1) + volume
    return h @ params.hidden_bias + F.softplus(inputs + params.visible_bias).sum(1)


def centered(params: Machine, mean: Tensor, sign: int = 1) -> Machine:
    """The biases that go with the energy (x − mean)ᵀW(h − ½), or with a `sign` of −1 the usual ones again.

    In that form (Montavon and Müller, 2012) a step in the weights does not also shift every unit's mean input.
    """
    weights, visible_bias, hidden_bias = params[:3]
    shift = sign / 2 * weights.sum(1)
    if isinstance(params, GaussianParams):  # the shifted bias is itself the mean
        return params._replace(
            visible_bias=visible_bias + params.log_scales.exp() * shift, hidden_bias=hidden_bias + shift @ weights
        )
    return Params(weights, visible_bias + shift, hidden_bias + sign * mean.to(weights) @ weights)


def enumerated_units(params: Machine) -> int:
    """The size of the smaller binary layer."""
    return len(params.hidden_bias) if isinstance(params, GaussianParams) else min(params.weights.shape)


def enumerates_hidden(params: Machine) -> bool:
    return enumerated_units(params) == len(params.hidden_bias)


def table(params: Machine) -> Tensor:
    """log Z·p for every state of the smaller binary layer, in float64."""
    params, units = tree.map(Tensor.double, params), enumerated_units(params)
    numbers = torch.arange(1 << units, device=params.weights.device)
    blocks = numbers.split(max(1, (1 << 18) // max(params.weights.shape)))
    return concatenated((marginal(params, _binary_states.decoded(own, units).double()) for own in blocks), len(numbers))


def marginal(params: Machine, states: Tensor) -> Tensor:
    """log Z·p for states of the smaller binary layer."""
    return hidden_log_weight(params, states) if enumerates_hidden(params) else -free_energy(params, states)


def _standard(params: Machine, x: Tensor) -> Tensor:
    if isinstance(params, GaussianParams):
        return ((widen(x) - params.visible_bias) / params.log_scales.exp()).to(params.weights.dtype)
    return x.to(params.weights.dtype)
