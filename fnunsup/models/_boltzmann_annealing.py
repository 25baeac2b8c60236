"""Annealed importance sampling (Neal, 2001) over binary states.

Chains start from a mixture Σₘ πₘ·qₘ(s) of independent units: one broad component, and one at each mode that
a search has found. They pass through p_β(s) ∝ Σₘ πₘ·qₘ(s)^(1 − β)·exp(f(s, β)) as β goes from 0 to 1. The
mean of their importance weights is an unbiased estimate of Z.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import sum_by
from fnunsup.models import _binary_states
from fnunsup.models._boltzmann_modes import MeanField, Modes, picked, search
from fnunsup.models._shared.restarts import warn_caller
from fnunsup.random import Key

CHAINS = 512
_FIRST_STEPS = 250
_NEGLIGIBLE = 12  # nats below the best mode
_SPARE = 0.02  # the share of the chains that is spread evenly over the components, whatever they seem to weigh


class Path(NamedTuple):
    """`log_weight(s, β)` is f, which at β = 0 is the same for all s. `move(key, s, β, a)` keeps exp(f + a·s)."""

    log_weight: Callable[[Tensor, float], Tensor]
    move: Callable[[Key, Tensor, float, Tensor], Tensor]
    mean_field: MeanField


class Start(NamedTuple):
    """The broad component comes first."""

    shares: Tensor  # π
    logits: Tensor  # [components, units]


class Chains(NamedTuple):
    states: Tensor
    log_weights: Tensor
    origins: Tensor  # the component that each started from


class Estimate(NamedTuple):
    log_z: Tensor
    standard_error: Tensor
    steps: int  # of the last pass, which alone gives the estimate


def estimate(key: Key, path: Path, chains: int, tol: float, max_steps: int) -> Estimate:
    """Passes of ever more steps, until the standard error is below `tol` and the pass before agrees."""
    chains, max_steps = _checks.count("chains", chains, 16), _checks.count("max_steps", max_steps, 2)
    _checks.within("tol", tol, 0, open_low=True)
    steps, previous = min(_FIRST_STEPS, max_steps // 2), math.inf
    modes = search(random.fold_in(key, 0), path.mean_field, max(CHAINS, chains))
    start = _around(modes, path.mean_field, chains // 2)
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


def drawn(key: Key, path: Path, n: int, steps: int) -> Tensor:
    """The states of `n` chains, which start at each mode about as often as trial passes say that they should."""
    search_key, *trial_keys, last_key = random.split(key, 4)
    start = _around(search(search_key, path.mean_field, CHAINS), path.mean_field, CHAINS // 2)
    for own_key in trial_keys:
        trial = _annealed(own_key, path, start, CHAINS, min(steps, _FIRST_STEPS))
        start = start._replace(shares=_reweighted(start.shares, trial))
    return _annealed(last_key, path, start, n, steps).states


def _annealed(key: Key, path: Path, start: Start, chains: int, steps: int) -> Chains:
    (origin_key, state_key), *keys = random.split(key, 2 * (steps + 1)).reshape(-1, 2)
    log_shares, normalizers = start.shares.log(), F.softplus(start.logits).sum(1)

    def components(key: Key, shares: Tensor) -> Tensor:
        return picked(shares.cumsum(-1), random.uniform(key, chains, dtype=torch.float64))

    origins = components(origin_key, start.shares)
    states = _binary_states.flipped(state_key, start.logits[origins])
    log_weights = path.log_weight(states, 0.0)
    # Steps are shortest at the start, where large weights change p_β fastest.
    betas = [(i / steps) ** 2 for i in range(steps + 1)]
    for (component_key, move_key), before, beta in zip(keys, betas[:-1], betas[1:], strict=True):
        log_q = states @ start.logits.T - normalizers
        old, new = (log_shares + (1 - own) * log_q for own in (before, beta))
        gain = path.log_weight(states, beta) - path.log_weight(states, before) + new.logsumexp(1) - old.logsumexp(1)
        log_weights = log_weights + gain
        states = path.move(move_key, states, beta, (1 - beta) * start.logits[components(component_key, new.softmax(1))])
    return Chains(states, log_weights, origins)


def _around(modes: Modes, field: MeanField, most: int) -> Start:
    """Half of the chains start from fair coins, and half at the `most` best modes."""
    means, bounds = modes.means[:most], modes.bounds[:most]
    kept = bounds > bounds[0] - _NEGLIGIBLE
    if _checks.untransformed(bounds):  # the rest get no chains, and would only take time
        means, bounds, kept = means[kept], bounds[kept], kept[kept]
    shares = 0.4 * bounds.softmax(0) * kept + 0.1 * kept / kept.sum()
    logits = _near(field.to_states(means))
    return Start(torch.cat([1 - shares.sum(0, keepdim=True), shares]), F.pad(logits, (0, 0, 1, 0)))


def _adapted(start: Start, chains: Chains) -> Start:
    """With new shares, and the broad component about where its own chains ended."""
    shares = _reweighted(start.shares, chains)
    weights = torch.where(chains.origins == 0, chains.log_weights, -torch.inf).softmax(0)
    broad = _near(weights @ chains.states) if (chains.origins == 0).any() else start.logits[0]
    return Start((1 - _SPARE) * shares + _SPARE / len(shares), torch.cat([broad[None], start.logits[1:]]))


def _reweighted(shares: Tensor, chains: Chains) -> Tensor:
    """Each share times the mean weight of its chains, which counts for less the fewer chains hold the weight."""
    weights = len(chains.origins) * chains.log_weights.softmax(0)
    totals = sum_by(chains.origins, torch.stack([weights, torch.ones_like(weights)], 1), len(shares))
    totals = totals + weights.square().mean()
    shares = shares * totals[:, 0] / totals[:, 1]
    return shares / shares.sum()


def _near(means: Tensor) -> Tensor:
    """Logits for means that are kept away from 0 and 1, so that other modes stay within reach."""
    return (0.05 + 0.9 * means).logit()


def _shortfall(modes: Modes, started: int, field: MeanField, chains: Chains) -> Tensor:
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
