"""Hidden Markov models with categorical, Gaussian or Poisson emissions, fitted by Baum-Welch (Rabiner, 1989).

p(x) = Σ_s π(s₁)·Πₜ A(sₜ₋₁, sₜ)·Πₜ p(xₜ | sₜ). `x` is [sequences, time, features], a list of [time, features]
of any lengths, or one such sequence. Params are always float64. For emissions of your own, see `markov`.

>>> counts = torch.tensor([1, 0, 2, 1, 30, 28, 32, 30])
>>> fit(random.key(0), counts, 2, emission="poisson").emissions.rates.flatten().sort().values.round().tolist()
[1.0, 30.0]
"""

import functools
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._sizes import check_room
from fnunsup.models import _gaussians, markov
from fnunsup.models._gaussian_collapse import owed_to_floor, widened
from fnunsup.models._gaussian_floor import variance_floor
from fnunsup.models._gaussian_passes import expanding_is_accurate, expanding_pays
from fnunsup.models._gaussian_restarts import CollapseWarning, likeliest, warn_of_faults
from fnunsup.models._gaussian_start import measure
from fnunsup.models._gaussians import Gaussian
from fnunsup.models._hmm_algorithm import Params, algorithm, check_size, checked
from fnunsup.models._hmm_emissions import Categorical, Poisson
from fnunsup.models._markov_scan import follow
from fnunsup.models._markov_sequences import Packed, as_line, pack
from fnunsup.models._shared.restarts import in_one_order
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.results.runs import Run

__all__ = [
    "Categorical",
    "CollapseWarning",
    "Gaussian",
    "Packed",
    "Params",
    "Poisson",
    "algorithm",
    "fit",
    "log_prob",
    "pack",
    "posterior",
    "sample",
    "simulate",
    "viterbi",
]


def log_prob(params: Params, x: Any) -> Float[Tensor, " sequences"]:
    """log p(x) for each sequence, in float64, since a long one needs the digits."""
    return markov.log_prob(*_chain(params, x))


def posterior(params: Params, x: Any) -> markov.Posterior:
    """The probabilities of the states at each step, by the forward-backward algorithm."""
    return markov.forward_backward(*_chain(params, x))


def viterbi(params: Params, x: Any) -> Any:
    """The most probable path of states: [sequences, time], a list of [time], or [time], as `x` is."""
    return markov.viterbi(*_chain(params, x))


def simulate(params: Params, key: Key, n: int, length: int) -> tuple[Tensor, Tensor]:
    """`n` sequences, [n, length, features], and the states behind them, [n, length]."""
    params, family = _valid(params, None)
    shape = _checks.count("n", n), _checks.count("length", length)
    what = f"a draw of {n * length:,} steps of {len(params.initial):,} states"
    check_room(3 * n * length * len(params.initial), params.initial.device, what, "lower `n` or `length`")
    state_key, emission_key = random.split(on_device_of(key, params))
    # One uniform number settles where each state would go next, so the steps can be composed in parallel.
    levels = random.uniform(state_key, (*shape, 1), dtype=torch.float64)

    def chosen(probabilities: Tensor) -> Tensor:
        cumulative = probabilities.cumsum(0)
        return (levels * cumulative[-1] > cumulative).sum(2)

    moves = torch.stack([chosen(row) for row in params.transitions], 2)
    first = torch.arange(length, device=levels.device)[:, None] == 0
    states = follow(torch.where(first, chosen(params.initial)[:, :, None], moves).flatten(0, 1))
    return family.draw(params.emissions, emission_key, states).unflatten(0, shape), states.reshape(shape)


def sample(params: Params, key: Key, n: int, length: int) -> Tensor:
    """`n` sequences, [n, length, features]."""
    return simulate(params, key, n, length)[0]


def fit(
    key: Key,
    x: Any,
    states: int,
    *,
    emission: str = "gaussian",
    covariance: str = "full",
    symbols: int | None = None,
    ridge: float | None = None,
    restarts: int = 10,
    init: Params | list[Params] | None = None,
    steps: int = 1000,
    tol: float = 1e-8,
) -> Params:
    """The most likely restart, of those in which no Gaussian has collapsed.

    `init` is where to start, or a list with a start for each restart. `tol` is in nats per step of time,
    and 0 takes all `steps`. The other options are those of `algorithm`.
    """
    x, init, names = in_one_order(x, init)
    line, kind = as_line(x), _gaussians.kind_of(covariance)
    values = line.packed.values.detach()
    data = values.unflatten(0, (-1, line.period)) if line.period else Packed(values, line.packed.positions)
    check_size(values, _checks.count("states", states), kind if emission == "gaussian" else None, ridge)
    scales = measure(values)
    floor = functools.cache(lambda: variance_floor(values, kind, scales, ridge))

    def collapse(params: Params) -> float:
        if not isinstance(params.emissions, Gaussian):
            return 0
        equal = torch.full_like(params.initial, 1 / states)
        return float(owed_to_floor(params.emissions, equal, values, scales.local, ridge, floor))

    def train(expand: bool) -> Run:
        method = algorithm(states, emission=emission, covariance=kind, symbols=symbols, ridge=ridge, expand=expand)
        options: dict[str, Any] = {"restarts": restarts, "init": init, "steps": steps, "tol": tol}
        return likeliest(key, method, data, "log_likelihood", collapse=collapse, **options)

    expand = emission == "gaussian" and expanding_pays(kind, values)
    run = train(expand)
    if expand and not expanding_is_accurate(run.params.emissions, values):
        run = train(False)
    params, collapsed = run.params, collapse(run.params) > 0
    warn_of_faults(run, collapsed=collapsed, remedy="lower `states`, or pass a `ridge`, such as 1e-3")
    if collapsed and ridge is None:
        params = params._replace(emissions=widened(params.emissions, floor(), scales.local))
    return _columns.named(params, names)


def _valid(params: Params, x: Tensor | None) -> tuple[Params, Any]:
    params, family = checked(params, x)
    if isinstance(params.emissions, Gaussian):
        _gaussians.check_covariances(params.emissions.covariances)
    return params, family


def _chain(params: Params, x: Any) -> tuple[Tensor, Tensor, Any]:
    line = as_line(in_one_order(x, params, "params")[0])
    params, family = _valid(params, line.packed.values)
    steps, states = len(line.packed.values), len(params.initial)
    what = f"inference of {states:,} states at {steps:,} steps"
    check_room(4 * steps * states, params.initial.device, what, "pass fewer or shorter sequences at a time")
    log_likelihoods = family.log_likelihoods(params.emissions, line.packed.values)
    if _checks.anywhere(log_likelihoods.isnan()):
        raise ValueError("`params` give no density; check for NaN, and that the covariances are positive definite")
    return params.initial, params.transitions, line.restore(log_likelihoods.T)
