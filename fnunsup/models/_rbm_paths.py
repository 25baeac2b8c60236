"""The paths along which a restricted Boltzmann machine is annealed."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import random, tree
from fnunsup.models import _binary_states
from fnunsup.models import _rbm_units as units
from fnunsup.models._boltzmann_annealing import Path
from fnunsup.models._boltzmann_modes import ASCENT_STEPS, MeanField
from fnunsup.models._rbm_units import GaussianParams, Machine
from fnunsup.random import Key

MAX_COLLAPSED_UNITS = 64


def anneals_hidden(params: Machine) -> bool:
    """Whether the states of `path` are the hidden units."""
    collapsed = units.enumerated_units(params) <= MAX_COLLAPSED_UNITS
    return units.enumerates_hidden(params) if collapsed else isinstance(params, GaussianParams)


def path(params: Machine) -> Path:
    """From independent units to the machine. Beyond `MAX_COLLAPSED_UNITS` it moves by block Gibbs steps."""
    params = tree.map(Tensor.double, params)
    if units.enumerated_units(params) <= MAX_COLLAPSED_UNITS:
        return _collapsed_path(params)
    weights, visible_bias, hidden_bias = params[:3]

    def binary_log_weight(v: Tensor, beta: float) -> Tensor:
        return beta * (v @ visible_bias) + F.softplus(beta * (v @ weights + hidden_bias)).sum(1)

    def binary_move(key: Key, v: Tensor, beta: float, field: Tensor) -> Tensor:
        hidden_key, visible_key = random.split(key)
        h = _binary_states.flipped(hidden_key, beta * (v @ weights + hidden_bias))
        return _binary_states.flipped(visible_key, h @ (beta * weights.T) + (beta * visible_bias + field))

    def gaussian_move(key: Key, h: Tensor, beta: float, field: Tensor) -> Tensor:
        hidden_key, visible_key = random.split(key)
        cooled = math.sqrt(beta) * weights  # summing out v squares it
        v = h @ cooled.T + random.normal(visible_key, (len(h), len(weights)), dtype=h.dtype)
        return _binary_states.flipped(hidden_key, v @ cooled + (beta * hidden_bias + field))

    if isinstance(params, GaussianParams):
        return Path(lambda h, beta: beta * units.hidden_log_weight(params, h), gaussian_move, _mean_field(params))
    return Path(binary_log_weight, binary_move, _mean_field(params))


def _mean_field(params: Machine) -> MeanField:
    """Over the hidden units."""

    def visible(h: Tensor) -> Tensor:
        return units.visible_means(params, h)

    def hidden(x: Tensor) -> Tensor:
        return units.hidden_logits(params, x).sigmoid()

    def ascend(h: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(ASCENT_STEPS):
            h = hidden(visible(h))
        x = visible(h)
        gaussian = isinstance(params, GaussianParams)
        entropy = units.hidden_log_weight(params, 0 * h) if gaussian else _binary_states.entropy(x)
        return h, entropy - units.free_energy(params, x)

    if anneals_hidden(params):
        return MeanField(len(params.hidden_bias), ascend, torch.positive, torch.positive)
    return MeanField(len(params.hidden_bias), ascend, visible, hidden)


def _collapsed_path(params: Machine) -> Path:
    """Anneal the smaller layer with the other summed out, a unit at a time.

    Where a wide layer holds a narrow one in place, block Gibbs steps freeze early and can miss the main mode.
    """
    places = torch.arange(units.enumerated_units(params), device=params.weights.device)

    def move(key: Key, states: Tensor, beta: float, field: Tensor) -> Tensor:
        current = beta * units.marginal(params, states) + (states * field).sum(1)
        for unit_key, flip_key in random.split(key, 2 * math.ceil(len(places) / 8)).reshape(-1, 2):
            chosen = random.randint(unit_key, (len(states), 1), 0, len(places)) == places
            other = torch.where(chosen, 1 - states, states)
            proposed = beta * units.marginal(params, other) + (other * field).sum(1)
            taken = random.bernoulli(flip_key, (proposed - current).sigmoid())
            states, current = torch.where(taken[:, None], other, states), torch.where(taken, proposed, current)
        return states

    return Path(lambda states, beta: beta * units.marginal(params, states), move, _mean_field(params))
