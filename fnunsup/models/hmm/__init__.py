"""Hidden Markov models with categorical, Gaussian or Poisson emissions, fitted by Baum-Welch (Rabiner, 1989).

p(x) = Σ_s π(s₁)·Πₜ A(sₜ₋₁, sₜ)·Πₜ p(xₜ | sₜ). `x` is [sequences, time, features], a list of [time, features]
of any lengths, or one such sequence. Params are always float64. For emissions of your own, see `markov`.

>>> counts = torch.tensor([1, 0, 2, 1, 30, 28, 32, 30])
>>> fit(random.key(0), counts, 2, emission="poisson").emissions.rates.flatten().sort().values.round().tolist()
[1.0, 30.0]
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, _describe, random, tree
from fnunsup._numerics import Scalar
from fnunsup._sizes import check_room
from fnunsup.models import markov
from fnunsup.models._shared import chains, gaussians, racing
from fnunsup.models._shared.chains import LOG, SCALED, Arithmetic, Chain, Packed, as_line, can_scale
from fnunsup.models._shared.gaussian_fitting import Collapse, CollapseWarning, Rows, check_ridge, likeliest
from fnunsup.models._shared.gaussians import Gaussian
from fnunsup.models._shared.restarts import in_one_order, warn_unless_converged
from fnunsup.models.hmm import _emissions
from fnunsup.models.hmm._emissions import Categorical, Emissions, Poisson, ratio_or_old
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.stats.densities import in_float64
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Run
from fnunsup.tree import summarized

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

_SHORT = 1 << 17  # restarts × steps × states³, up to which `chains.smooth_short` is the faster


@summarized
class Params(NamedTuple):
    initial: Float[Tensor, " states"]
    transitions: Float[Tensor, "states states"]  # from the row's state to the column's
    emissions: Emissions


def log_prob(params: Params, x: Any) -> Float[Tensor, " sequences"]:
    """log p(x) for each sequence, in float64, since a long one needs the digits.

    Args:
        x: [sequences, time, features], a list of [time, features], or one such sequence.
    """
    return markov.log_prob(*_chain(params, x))


def posterior(params: Params, x: Any) -> markov.Posterior:
    """The probabilities of the states at each step, by the forward-backward algorithm.

    Args:
        x: [sequences, time, features], a list of [time, features], or one such sequence.
    """
    return markov.forward_backward(*_chain(params, x))


def viterbi(params: Params, x: Any) -> Any:
    """The most probable path of states: [sequences, time], a list of [time], or [time], as `x` is.

    Args:
        x: [sequences, time, features], a list of [time, features], or one such sequence.
    """
    return markov.viterbi(*_chain(params, x))


def simulate(params: Params, key: Key, n: int, length: int) -> tuple[Tensor, Tensor]:
    """Sequences drawn from the model, [n, length, features], and the states behind them, [n, length].

    Args:
        n: The number of sequences.
        length: The steps of each.
    """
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
    states = chains.follow(torch.where(first, chosen(params.initial)[:, :, None], moves).flatten(0, 1))
    return family.draw(params.emissions, emission_key, states).unflatten(0, shape), states.reshape(shape)


def sample(params: Params, key: Key, n: int, length: int) -> Tensor:
    """Sequences drawn from the model, [n, length, features]. Poisson rates above 1e10 are refused.

    Args:
        n: The number of sequences.
        length: The steps of each.
    """
    return simulate(params, key, n, length)[0]


def pack(x: Any) -> Packed:
    """One sequence, or several of any lengths, as data for `fu.fit` and `fu.sweep`. It keeps column names.

    Args:
        x: [sequences, time, features], a list of [time, features], or one such sequence.
    """
    packed, parts = as_line(x).packed, x if type(x) in (list, tuple) else [x]
    return _columns.named(packed, next(filter(None, map(_columns.names_of, parts)), None))


def algorithm(
    states: int,
    *,
    emission: str = "gaussian",
    covariance: str = "full",
    symbols: int | None = None,
    ridge: Scalar | None = None,
    rate: Rate | None = None,
    expand: bool = False,
) -> Algorithm:
    """Baum-Welch, on [sequences, time, features] or on what `pack` gives. "log_likelihood" is per step of time.

    A probability that is 0 in the starting params stays 0, and a state that no step visits keeps its params.

    Args:
        states: The number of hidden states.
        emission: "gaussian", "poisson" or "categorical".
        covariance, ridge, expand: For Gaussian emissions, as in `gmm.algorithm`.
        symbols: For categorical emissions; by default one more than the highest in the data, up to 2²⁰.
        rate: Gives stepwise EM for minibatches of whole sequences, which must be of one length.

    >>> import fnunsup as fu
    >>> counts = pack(torch.tensor([1, 0, 2, 1, 30, 28, 32, 30]))
    >>> run = fu.fit(random.key(0), algorithm(2, emission="poisson"), counts, steps=5, progress=False)
    >>> sorted(run.params.emissions.rates.flatten().round().tolist())
    [1.0, 30.0]
    """
    family = _family(emission, covariance, symbols, ridge, expand, rate)
    own = {"covariance": covariance, "ridge": ridge, "expand": expand or None} if emission == "gaussian" else {}
    description = _describe.call("hmm", states, emission=emission, **own, symbols=symbols, rate=rate)
    return _algorithm(_checks.count("states", states), family, rate)._replace(description=description)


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

    Args:
        x: [sequences, time, features], a list of [time, features], or one such sequence.
        states, emission, covariance, symbols, ridge: As in `algorithm`.
        restarts: The number of runs, each from its own starting point. Those that cannot win stop early.
        init: Where to start, in place of the restarts: `Params`, or a list with those of each run.
        steps: The most steps of Baum-Welch in a run.
        tol: A run has converged when a step gains no more than this many nats per observation. With 0 it takes
            all `steps`.

    >>> counts = torch.tensor([1, 0, 2, 1, 30, 28, 32, 30])
    >>> path = viterbi(fit(random.key(0), counts, 2, emission="poisson"), counts)
    >>> (path != path[0]).long().tolist()
    [0, 0, 0, 0, 1, 1, 1, 1]
    """
    x, init, names = in_one_order(x, init)
    line, kind = as_line(x), gaussians.kind_of(covariance)
    values = line.packed.values.detach()
    data = values.unflatten(0, (-1, line.period)) if line.period else Packed(values, line.packed.positions)
    _check_size(values, _checks.count("states", states), _family(emission, kind, symbols, ridge))
    collapse = Collapse(Rows(values), kind, ridge)

    def owed(params: Params) -> float:
        if not isinstance(params.emissions, Gaussian):
            return 0
        return collapse.gain(params.emissions, torch.full_like(params.initial, 1 / states))

    size = states * (10 * states + 3 * len(values)) + gaussians.step_size(
        values, states, kind if emission == "gaussian" else "diagonal"
    )

    short = init is None and _checks.count("restarts", restarts) * len(values) * states**3 <= _SHORT

    def train(expand: bool) -> Run:
        method = _algorithm(states, _family(emission, kind, symbols, ridge, expand), None, short=short)
        options: dict[str, Any] = {"restarts": restarts, "init": init, "steps": steps, "tol": tol}
        start, step = map(torch.inference_mode(), racing.start_and_step(method, data, "log_likelihood"))
        rules = racing.Rules(start, step, _onward, lambda own: own.transitions.diagonal(0, 1, 2), size, horizon=1000)
        return likeliest(key, method, data, "log_likelihood", collapse=owed, rules=rules, **options)

    expand = emission == "gaussian" and gaussians.expanding_pays(kind, values)
    run = train(expand)
    if expand and not gaussians.expanding_is_accurate(run.params.emissions, values):
        run = train(False)
    warn_unless_converged(run)
    params = run.params
    if owed(params) > 0:
        remedy = "lower `states`, or pass a `ridge`, such as 1e-3"
        params = params._replace(emissions=collapse.warn_and_widen(params.emissions, remedy))
    return _columns.named(params, names)


def _algorithm(states: int, family: Any, rate: Rate | None, *, short: bool = False) -> Algorithm:
    """`short` is for a few runs on a short line, where the number of operations counts and not their size."""
    baum_welch = {arithmetic: _baum_welch(family, arithmetic, rate, short) for arithmetic in (SCALED, LOG)}

    def init(key: Key, data: Any, params: Params | None = None) -> State:
        x = _packed(data)[0].values
        if rate is not None and isinstance(data, Packed):
            raise ValueError(
                "`rate` draws whole sequences as rows, so give it [sequences, time, features], not packed ones"
            )
        if params is None:
            _checks.count_up_to("states", states, len(x), "steps")
        _check_size(x, states, family)
        # Zeros in a start, or those that a minibatch leaves, can make the data impossible while the params stay
        # finite. The carry then keeps the log-likelihood, so that such a run diverges.
        watched = rate is not None or (params is not None and _has_zeros(params))
        if params is None:
            family.check(None, states, x)
            params, scaled = _random_params(key, x, states, family), True
        else:
            params = _checked(params, x, states, family)[0]
            scaled = can_scale(params.initial, params.transitions)
        carry = baum_welch[SCALED if scaled else LOG].init(key, data, params).carry
        # The choice of arithmetic is kept as a shape, so that `step` can branch on it without reading a value.
        carry = (*carry, torch.empty(int(scaled), 0, device=key.device))
        return State(params, (*carry, params.initial.new_zeros(())) if watched else carry)

    def step(key: Key, state: State, batch: Any) -> tuple[State, Info]:
        scaled, *watched = state.carry[2:]
        method = baum_welch[SCALED if len(scaled) else LOG]
        (params, carry), info = method.step(key, State(state.params, state.carry[:2]), batch)
        watched = [_collectives.psum(info["log_likelihood"]) for _ in watched]  # ranks must keep equal states
        return State(params, (*carry, scaled, *watched)), info

    return Algorithm(init, step, _evaluate)


def _family(
    emission: str,
    covariance: str,
    symbols: int | None,
    ridge: Scalar | None,
    expand: bool = False,
    rate: Rate | None = None,
) -> Any:
    check_ridge(ridge)
    families = {
        "gaussian": _emissions.GaussianFamily(gaussians.kind_of(covariance), ridge, expand, rate is not None),
        "poisson": _emissions.PoissonFamily(),
        "categorical": _emissions.CategoricalFamily(None if symbols is None else _checks.count("symbols", symbols)),
    }
    _checks.choice("emission", emission, families)
    if symbols is not None and emission != "categorical":
        raise ValueError(f"`symbols` is for categorical emissions, but `emission` is {emission!r}")
    return families[emission]


def _baum_welch(family: Any, arithmetic: Arithmetic, rate: Rate | None, short: bool) -> Algorithm:
    """EM, whose statistics are the expected first states, transitions and emissions."""

    def constants(params: Params, data: Any) -> Any:
        return family.constants(params.emissions, _packed(data)[0].values)

    def e_step(params: Params, key: Key, data: Any, fixed: Any) -> tuple[Any, Info]:
        if isinstance(data, Packed):
            _collectives.refuse("packed sequences, which a slice would cut,")
        if short and arithmetic is SCALED:
            x, positions = _packed(data)[0]
            logs, first = family.log_likelihoods(params.emissions, x), positions == 0
            q, moves, total = chains.smooth_short(params.initial, params.transitions, logs, first)
            emitted = family.statistics(params.emissions, fixed, x, q)
            return (q @ first.double(), moves, emitted), {"log_likelihood": total / len(x)}
        chain, pieces = _forward(params, family, data, arithmetic)
        firsts = chain.layout.first.flatten().double().split([len(x) for x in pieces])
        parts, moves = chain.smooth(
            lambda i, q: (q @ firsts[i], family.statistics(params.emissions, fixed, pieces[i], q))
        )
        starts, emitted = tree.map(lambda *terms: sum(terms), *parts)
        return (starts, moves, emitted), {"log_likelihood": chain.log_likelihood() / chain.layout.steps}

    def m_step(params: Params, statistics: Any, rows: Tensor, fixed: Any) -> Params:
        starts, moves, emitted = statistics
        chain = [starts / starts.sum(), ratio_or_old(moves, moves.sum(1, keepdim=True), params.transitions)]
        initial, transitions = (p.clamp(min=chains.RAREST) if arithmetic is SCALED else p for p in chain)
        return Params(initial, transitions, family.update(params.emissions, fixed, emitted))

    return em(None, e_step, m_step, rate=rate, block=None, constants=constants)


def _onward(now: Params, before: Params, momenta: Tensor) -> Params:
    def onward(move: Any, *parts: Any) -> Any:
        return tree.map(lambda *pair: move(*pair, momenta), *parts)

    moves = {Gaussian: racing.onward, Poisson: racing.onward_by_factor, Categorical: racing.onward_probabilities}
    initial, transitions = (
        p.clamp(min=chains.RAREST) for p in onward(racing.onward_probabilities, now[:2], before[:2])
    )
    emissions = onward(moves[type(now.emissions)], now.emissions, before.emissions)
    return Params(initial, transitions, emissions)


def _evaluate(params: Params, key: Key, data: Any) -> Info:
    ordered = None
    if isinstance(data, Packed):
        # Held-out data that is longer than the training data is also tried in shuffled pieces, whose
        # figures are dropped for that of the whole. So disorder gives NaN here, not an error.
        ordered = chains.in_order(data.positions)
        data = Packed(data.values, torch.where(ordered, data.positions, 0))
    values = _packed(data)[0].values
    params, family = _checked(params, values)
    chain, _ = _forward(params, family, data, SCALED if can_scale(params.initial, params.transitions) else LOG)
    increments = chain.log_increments()
    if ordered is not None:  # packed rows are steps, which cannot be scored apart, so they get one figure
        return {"log_likelihood": torch.where(ordered, increments.mean(), torch.nan)}
    return {"log_likelihood": increments.reshape(len(data), -1).mean(1)}


def _forward(params: Params, family: Any, data: Any, arithmetic: Arithmetic) -> tuple[Chain, tuple[Tensor, ...]]:
    """The forward pass, and the observations in the pieces of its layout."""
    (values, positions), period = _packed(data)
    layout = chains.Layout(positions == 0, len(params.initial), period, scaled=arithmetic is SCALED)
    pieces = layout.pieces(values)
    log_likelihoods = (family.log_likelihoods(params.emissions, x) for x in pieces)
    return Chain(params.initial, params.transitions, log_likelihoods, layout, arithmetic), pieces


def _packed(data: Any) -> tuple[Packed, int | None]:
    """The steps, and the length of every sequence if the shape of `data` tells it."""
    if isinstance(data, Packed):
        chains.check_order(data.positions)
        return data, None
    if not isinstance(data, Tensor) or data.ndim != 3:
        raise ValueError("`data` must be [sequences, time, features]; pass one sequence, or a list, as hmm.pack(data)")
    return as_line(data, finite=False).packed, data.shape[1]


def _random_params(key: Key, x: Tensor, states: int, family: Any) -> Params:
    """Transitions are part random and part staying put, in a proportion that differs between restarts."""
    stay_key, move_key, emission_key = random.split(key, 3)
    stay = random.uniform(stay_key, high=0.9, dtype=torch.float64)
    moves = random.uniform(move_key, (states, states), low=0.1, dtype=torch.float64)
    transitions = (1 - stay) * moves / moves.sum(1, keepdim=True) + stay * torch.eye(states, device=key.device).double()
    return Params(moves.new_full((states,), 1 / states), transitions, family.init(emission_key, x, states))


def _chain(params: Params, x: Any) -> tuple[Tensor, Tensor, Any]:
    """The arguments of the functions of `markov`."""
    line = as_line(in_one_order(x, params, "params")[0])
    params, family = _valid(params, line.packed.values)
    steps, states = len(line.packed.values), len(params.initial)
    what = f"inference of {states:,} states at {steps:,} steps"
    check_room(4 * steps * states, params.initial.device, what, "pass fewer or shorter sequences at a time")
    log_likelihoods = family.log_likelihoods(params.emissions, line.packed.values)
    if _checks.anywhere(log_likelihoods.isnan()):
        raise ValueError("`params` give no density; check for NaN, and that the covariances are positive definite")
    return params.initial, params.transitions, line.restore(log_likelihoods.T)


def _checked(params: Params, x: Tensor | None, states: int | None = None, family: Any = None) -> tuple[Params, Any]:
    """`params` in float64, and their family of emissions."""
    _checks.params_of("hmm", params, Params)
    own = _emissions.FAMILIES.get(type(params.emissions))
    name = type(params.emissions).__name__
    if own is None:
        raise TypeError(f"`params.emissions` must be hmm.Categorical, hmm.Gaussian or hmm.Poisson, not {name}")
    if not isinstance(family, own | None):
        raise TypeError(f"the start has {name} emissions, which must agree with `emission`; pass {name.lower()!r}")
    params, family = in_float64(params), own() if family is None else family
    states = states or params.initial.numel()
    _checks.probabilities("initial", params.initial, (states,))
    _checks.probabilities("transitions", params.transitions, (states, states))
    family.check(params.emissions, states, x)
    return params, family


def _valid(params: Params, x: Tensor | None) -> tuple[Params, Any]:
    """As `_checked`, and with the values of the covariances tested too, which a step must not do."""
    params, family = _checked(params, x)
    if isinstance(params.emissions, Gaussian):
        gaussians.check_covariances(params.emissions.covariances)
    return params, family


def _check_size(x: Tensor, states: int, family: Any) -> None:
    """Refuse a fit that cannot work."""
    what = f"a fit of {states:,} states to {len(x):,} steps"
    check_room(states * (10 * states + 3 * len(x)), x.device, what, "lower `states`, or fit fewer steps")
    if isinstance(family, _emissions.GaussianFamily):
        gaussians.check_size(x, states, family.kind or "full", "states", regularized=family.ridge is not None)


def _has_zeros(params: Params) -> bool:
    _checks.params_of("hmm", params, Params)
    chances = params[:2] if isinstance(params.emissions, Gaussian) else params
    return any(_checks.anywhere(p == 0) for p in tree.leaves(in_float64(chances)))
