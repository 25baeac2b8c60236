"""Annealed importance sampling (Neal, 2001) over binary states, for the general and the restricted Boltzmann machine.

Chains start from a mixture Σₘ πₘ·qₘ(s) of independent units. It has one broad component, and one at each mode that
a search has found, since a mode can be too narrow for a chain ever to fall into. The chains pass through
p_β(s) ∝ Σₘ πₘ·qₘ(s)^(1 − β)·exp(f(s, β)) as β goes from 0 to 1. The mean of their importance weights is an unbiased
estimate of Z.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import sum_by
from fnunsup.models._shared import binary_states
from fnunsup.models._shared.restarts import warn_caller
from fnunsup.random import Key

ASCENT_STEPS = 30  # of mean-field ascent towards a mode
_CHAINS = 512  # in a trial pass of `sample`, and the fewest random starts of the search for modes
_FIRST_STEPS = 250  # of the first pass
_NEGLIGIBLE = 12  # nats below the best mode
_SPARE = 0.02  # the share of the chains that is spread evenly over the components, whatever they seem to weigh
_ROUNDS = 4  # of crossing the best modes


class MeanField(NamedTuple):
    """Coordinate ascent of the mean-field bound on log Z. It moves the means of some units, which set the rest."""

    units: int
    ascend: Callable[[Tensor], tuple[Tensor, Tensor]]  # means -> the means reached, and their bounds
    to_states: Callable[[Tensor], Tensor]  # the means of the annealed units
    from_states: Callable[[Tensor], Tensor]


class Path(NamedTuple):
    """What annealing needs of a machine.

    `log_weight(s, β)` is f, which at β = 0 is the same for all s. `move(key, s, β, a)` is a Markov step that leaves
    exp(f + a·s) invariant.
    """

    log_weight: Callable[[Tensor, float], Tensor]
    move: Callable[[Key, Tensor, float, Tensor], Tensor]
    mean_field: MeanField


class Estimate(NamedTuple):
    """An estimate of log Z, with its standard error, both in nats."""

    log_z: Tensor
    standard_error: Tensor
    steps: int  # of the last pass, which alone gives the estimate


def estimate(key: Key, path: Path, chains: int, tol: float, max_steps: int) -> Estimate:
    """Estimate log Z by passes of ever more steps, until the error is below `tol` and the pass before agrees."""
    chains, max_steps = _checks.count("chains", chains, 16), _checks.count("max_steps", max_steps, 2)
    _checks.within("tol", tol, 0, open_low=True)
    steps, previous = min(_FIRST_STEPS, max_steps // 2), math.inf
    modes = _find_modes(random.fold_in(key, 0), path.mean_field, max(_CHAINS, chains))
    start = _start_at_modes(modes, path.mean_field, chains // 2)
    while True:
        result = _annealed(random.fold_in(key, steps), path, start, chains, steps)
        log_z = result.log_weights.logsumexp(0) - math.log(chains)
        error, change = result.log_weights.softmax(0).std() * math.sqrt(chains), abs(float(log_z) - previous)
        if (settled := error <= tol and change <= 5 * tol) or steps == max_steps:
            break
        start = _adapted(start, result)
        steps, previous = min(max_steps, steps * (4 if error > 2 * tol and previous < math.inf else 2)), float(log_z)

    shortfall = _shortfall(modes, len(start.shares) - 1, path.mean_field, result)
    if not settled:
        warn_caller(
            f"after {steps} steps log Z has a standard error of {error:.2g} and last changed by {change:.2g}, "
            f"against a `tol` of {tol}; it is probably too low, so raise `max_steps` or `chains`"
        )
    elif shortfall > 2 * tol:
        warn_caller(
            f"the chains missed some of the machine's modes, so log Z is probably too low by {shortfall:.2g} nats "
            "or more, and likelihoods are too high; raise `chains`"
        )
    return Estimate(log_z, error.maximum(shortfall), steps)


def sample(key: Key, path: Path, n: int, steps: int) -> Tensor:
    """The states of `n` chains, which start at each mode about as often as trial passes say that they should."""
    search_key, *trial_keys, last_key = random.split(key, 4)
    start = _start_at_modes(_find_modes(search_key, path.mean_field, _CHAINS), path.mean_field, _CHAINS // 2)
    for own_key in trial_keys:
        trial = _annealed(own_key, path, start, _CHAINS, min(steps, _FIRST_STEPS))
        start = start._replace(shares=_reweighted(start.shares, trial))
    return _annealed(last_key, path, start, n, steps).states


class _Start(NamedTuple):
    """The mixture that the chains start from. The broad component comes first."""

    shares: Tensor  # π
    logits: Tensor  # [components, units]


class _Chains(NamedTuple):
    states: Tensor
    log_weights: Tensor
    origins: Tensor  # the component that each started from


class _Modes(NamedTuple):
    """Best first. A mode's bound is about the logarithm of the least that it adds to Z; that of a repeat is −∞."""

    means: Tensor
    bounds: Tensor


def _annealed(key: Key, path: Path, start: _Start, chains: int, steps: int) -> _Chains:
    (origin_key, state_key), *keys = random.split(key, 2 * (steps + 1)).reshape(-1, 2)
    log_shares, normalizers = start.shares.log(), F.softplus(start.logits).sum(1)

    def components(key: Key, shares: Tensor) -> Tensor:
        return _picked(shares.cumsum(-1), random.uniform(key, chains, dtype=torch.float64))

    origins = components(origin_key, start.shares)
    states = binary_states.bernoulli(state_key, start.logits[origins])
    log_weights = path.log_weight(states, 0.0)
    # Steps are shortest at the start, where large weights change p_β fastest.
    betas = [(i / steps) ** 2 for i in range(steps + 1)]
    for (component_key, move_key), before, beta in zip(keys, betas[:-1], betas[1:], strict=True):
        log_q = states @ start.logits.T - normalizers
        old, new = (log_shares + (1 - own) * log_q for own in (before, beta))
        gain = path.log_weight(states, beta) - path.log_weight(states, before) + new.logsumexp(1) - old.logsumexp(1)
        log_weights = log_weights + gain
        states = path.move(move_key, states, beta, (1 - beta) * start.logits[components(component_key, new.softmax(1))])
    return _Chains(states, log_weights, origins)


def _start_at_modes(modes: _Modes, field: MeanField, most: int) -> _Start:
    """Half of the chains start from fair coins, and half at the `most` best modes."""
    means, bounds = modes.means[:most], modes.bounds[:most]
    kept = bounds > bounds[0] - _NEGLIGIBLE
    if _checks.untransformed(bounds):  # the rest get no chains, and would only take time
        means, bounds, kept = means[kept], bounds[kept], kept[kept]
    shares = 0.4 * bounds.softmax(0) * kept + 0.1 * kept / kept.sum()
    logits = _soft_logits(field.to_states(means))
    return _Start(torch.cat([1 - shares.sum(0, keepdim=True), shares]), F.pad(logits, (0, 0, 1, 0)))


def _adapted(start: _Start, chains: _Chains) -> _Start:
    """The start of the next pass: new shares, and the broad component moved to where its own chains ended."""
    shares = _reweighted(start.shares, chains)
    weights = torch.where(chains.origins == 0, chains.log_weights, -torch.inf).softmax(0)
    broad = _soft_logits(weights @ chains.states) if (chains.origins == 0).any() else start.logits[0]
    return _Start((1 - _SPARE) * shares + _SPARE / len(shares), torch.cat([broad[None], start.logits[1:]]))


def _reweighted(shares: Tensor, chains: _Chains) -> Tensor:
    """Each share times the mean weight of its chains, which counts for less the fewer chains hold the weight."""
    weights = len(chains.origins) * chains.log_weights.softmax(0)
    totals = sum_by(chains.origins, torch.stack([weights, torch.ones_like(weights)], 1), len(shares))
    totals = totals + weights.square().mean()
    shares = shares * totals[:, 0] / totals[:, 1]
    return shares / shares.sum()


def _soft_logits(means: Tensor) -> Tensor:
    """Logits for means that are kept away from 0 and 1, so that other modes stay within reach."""
    return (0.05 + 0.9 * means).logit()


def _shortfall(modes: _Modes, started: int, field: MeanField, chains: _Chains) -> Tensor:
    """The nats that log Z lacks for modes in which the chains found far less than their bounds promise.

    The scatter of the weights cannot show that. The first `started` modes count one by one, and the rest as one.
    """
    means, bounds = (own[modes.bounds.isfinite()] for own in modes)
    weights, log_z = chains.log_weights.softmax(0), chains.log_weights.logsumexp(0) - math.log(len(chains.states))
    nearest = torch.cdist(field.ascend(field.from_states(chains.states))[0], means).argmin(1)
    groups = torch.arange(len(means), device=means.device).clamp(max=started)
    found = sum_by(groups[nearest], weights, started + 1)
    promised = sum_by(groups, (bounds - log_z).clamp(max=700).exp(), started + 1)
    short = (found < 0.5 * promised) & ((promised - found).square() > 16 * promised * weights.square().sum())
    return torch.where(short, promised - found, 0).sum().log1p()


def _find_modes(key: Key, field: MeanField, count: int) -> _Modes:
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
        parents = modes.means[_picked(odds, random.uniform(parent_key, (2, count), dtype=torch.float64))]
        children = torch.where(random.bernoulli(cross_key, shape=shape), parents[0], parents[1])
        children = torch.where(random.bernoulli(flip_key, min(0.5, 2 / field.units), shape), 1 - children, children)
        means, bounds = map(torch.cat, zip(modes, field.ascend(children), strict=True))
        modes = _distinct(means, bounds, 2 * count)
    return modes


def _distinct(means: Tensor, bounds: Tensor, most: int) -> _Modes:
    order = bounds.argsort(descending=True, stable=True)
    means, bounds = means[order], bounds[order]
    repeats = (torch.cdist(means, means) < 0.5).tril(-1).any(1)
    bounds = torch.where(repeats, -torch.inf, bounds)
    best = bounds.argsort(descending=True, stable=True)[:most]
    return _Modes(means[best], bounds[best])


def _picked(cumulative: Tensor, levels: Tensor) -> Tensor:
    """Indices drawn by uniform `levels` from the cumulative probabilities along the last axis."""
    return (levels[..., None] * cumulative[..., -1:] > cumulative).sum(-1)
