"""Annealed importance sampling (Neal, 2001) over binary states.

Chains start from independent units with logits a, and pass through p_β(s) ∝ exp((1 − β)·a·s + f(s, β)) as
β goes from 0 to 1. The mean of their importance weights is an unbiased estimate of Z.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, random
from fnunsup.models import _binary_states
from fnunsup.models._restarts import ConvergenceWarning
from fnunsup.random import Key

_FIRST_STEPS = 250


class Search(NamedTuple):
    """Mean-field ascent, which finds modes too narrow for the chains to fall into."""

    starts: Callable[[Key], Tensor]
    ascend: Callable[[Tensor], tuple[Tensor, Tensor]]  # states -> the means reached, and their lower bounds on log Z


class Path(NamedTuple):
    """`log_weight(s, β)` is f, which at β = 0 is the same for all s. `move(key, s, β, (1 − β)·a)` keeps p_β."""

    logits: Tensor  # a, in float64
    log_weight: Callable[[Tensor, float], Tensor]
    move: Callable[[Key, Tensor, float, Tensor], Tensor]
    search: Search | None = None


class Estimate(NamedTuple):
    log_z: Tensor
    standard_error: Tensor
    steps: int  # of the last pass, which alone gives the estimate


def annealed(key: Key, path: Path, chains: int, steps: int) -> tuple[Tensor, Tensor]:
    """The final states of the chains, and their log importance weights."""
    logits, keys = path.logits, random.split(key, steps + 1)
    states = _binary_states.flipped(keys[0], logits.expand(chains, -1))
    log_weights = F.softplus(logits).sum() + path.log_weight(states, 0.0)
    # Steps are shortest at the start, where large weights change p_β fastest.
    betas = [(i / steps) ** 2 for i in range(steps + 1)]
    for own_key, before, beta in zip(keys[1:], betas[:-1], betas[1:], strict=True):
        gain = path.log_weight(states, beta) - path.log_weight(states, before) - (beta - before) * (states @ logits)
        log_weights = log_weights + gain
        states = path.move(own_key, states, beta, (1 - beta) * logits)
    return states, log_weights


def estimate(key: Key, path: Path, chains: int, tol: float, max_steps: int) -> Estimate:
    """Passes of ever more steps, until the standard error is below `tol` and the pass before agrees.

    Each pass starts from units with about the means that the one before found. With a `search`, the first
    is also run from the best mode, and the higher counts, since a pass errs low.
    """
    chains, max_steps = _checks.count("chains", chains, 16), _checks.count("max_steps", max_steps, 2)
    _checks.within("tol", tol, 0, open_low=True)
    steps, previous = min(_FIRST_STEPS, max_steps // 2), math.inf
    starts = [path.logits]
    if path.search:
        modes, bounds = path.search.ascend(path.search.starts(random.fold_in(key, 0)))
        starts.append(_near(modes[bounds.argmax()]))
    while True:
        passes = (annealed(random.fold_in(key, steps), path._replace(logits=a), chains, steps) for a in starts)
        states, log_weights = max(passes, key=lambda result: float(result[1].logsumexp(0)))
        log_z, shares = log_weights.logsumexp(0) - math.log(chains), log_weights.softmax(0)
        error, change = shares.std() * math.sqrt(chains), abs(float(log_z) - previous)
        if error <= tol and change <= 5 * tol:
            if path.search:
                _warn_of_missed(modes, bounds - log_z, path.search.ascend(states)[0], tol)
            return Estimate(log_z, error, steps)
        if steps == max_steps:
            warnings.warn(
                f"after {steps} steps log Z has a standard error of {error:.2g} and last changed by {change:.2g}, "
                f"against a `tol` of {tol}; it is probably too low, so raise `max_steps` or `chains`",
                ConvergenceWarning,
                stacklevel=3,
            )
            return Estimate(log_z, error, steps)
        starts = [_near(shares @ states)]
        steps, previous = min(max_steps, steps * (4 if error > 2 * tol and previous < math.inf else 2)), float(log_z)


def _near(means: Tensor) -> Tensor:
    """Logits for means that are kept away from 0 and 1, so that other modes stay within reach."""
    return (0.05 + 0.9 * means).logit()


def _warn_of_missed(modes: Tensor, log_shares: Tensor, reached: Tensor, tol: float) -> None:
    """The standard error cannot show a mode in which no chain ended."""
    missed = torch.cdist(modes, reached, p=math.inf).amin(1) > 0.25
    if (gap := float(torch.where(missed, F.softplus(log_shares), 0).max())) > 2 * tol:
        warnings.warn(
            f"no chain reached one of the machine's modes, so log Z is probably too low by {gap:.2g} nats or more, "
            "whatever its standard error; read likelihoods as upper limits, or raise `chains`",
            ConvergenceWarning,
            stacklevel=4,
        )
