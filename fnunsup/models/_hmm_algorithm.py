"""The params of `hmm`, and Baum-Welch."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _describe, random, tree
from fnunsup._numerics import Scalar
from fnunsup._sizes import check_room
from fnunsup.models import _gaussians, _hmm_emissions
from fnunsup.models._gaussian_floor import check_ridge
from fnunsup.models._hmm_emissions import FAMILIES, Emissions, ratio_or_old
from fnunsup.models._markov_layout import Layout
from fnunsup.models._markov_scan import LOG, RAREST, SCALED, Arithmetic, Chain, can_scale
from fnunsup.models._markov_sequences import Packed, as_line, check_order, in_order
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.stats.densities import in_float64
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    initial: Float[Tensor, " states"]
    transitions: Float[Tensor, "states states"]  # from the row's state to the column's
    emissions: Emissions


def checked(params: Params, x: Tensor | None, states: int | None = None, family: Any = None) -> tuple[Params, Any]:
    """`params` in float64, and their family of emissions."""
    _checks.params_of("hmm", params, Params)
    own = FAMILIES.get(type(params.emissions))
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


def check_size(x: Tensor, states: int, kind: str | None, ridge: Scalar | None) -> None:
    """Refuse a fit that cannot work. `kind` is that of Gaussian emissions."""
    what = f"a fit of {states:,} states to {len(x):,} steps"
    check_room(states * (10 * states + 3 * len(x)), x.device, what, "lower `states`, or fit fewer steps")
    if kind:
        _gaussians.check_size(x, states, kind, "states", regularized=ridge is not None)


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

    A probability that is 0 in the starting params stays 0.

    Args:
        emission: "gaussian", "poisson" or "categorical".
        covariance: For Gaussian emissions, as in `gmm.algorithm`. So are `ridge` and `expand`.
        symbols: For categorical emissions; by default one more than the highest in the data.
        rate: Gives stepwise EM for minibatches of whole sequences, which must be of one length.
    """
    states = _checks.count("states", states)
    check_ridge(ridge)
    families: dict[str, Any] = {
        "gaussian": _hmm_emissions.GaussianFamily(_gaussians.kind_of(covariance), ridge, expand, rate is not None),
        "poisson": _hmm_emissions.PoissonFamily(),
        "categorical": _hmm_emissions.CategoricalFamily(None if symbols is None else _checks.count("symbols", symbols)),
    }
    _checks.choice("emission", emission, families)
    if symbols is not None and emission != "categorical":
        raise ValueError(f"`symbols` is for categorical emissions, but `emission` is {emission!r}")
    family = families[emission]

    def em_in(frame: Any, arithmetic: Arithmetic) -> Algorithm:
        def e_step(params: Params, key: Key, data: Any) -> tuple[Any, Info]:
            if isinstance(data, Packed):
                _collectives.refuse("packed sequences, which a slice would cut,")
            chain, pieces = _forward(params, family, data, arithmetic)
            firsts = chain.layout.first.flatten().double().split([len(x) for x in pieces])
            parts, moves = chain.smooth(
                lambda i, q: (q @ firsts[i], family.statistics(params.emissions, frame, pieces[i], q))
            )
            starts, emitted = tree.map(lambda *terms: sum(terms), *parts)
            return (starts, moves, emitted), {"log_likelihood": chain.log_likelihood() / chain.layout.steps}

        def m_step(params: Params, statistics: Any, rows: Tensor) -> Params:
            starts, moves, emitted = statistics
            chain = [starts / starts.sum(), ratio_or_old(moves, moves.sum(1, keepdim=True), params.transitions)]
            initial, transitions = (p.clamp(min=RAREST) if arithmetic is SCALED else p for p in chain)
            return Params(initial, transitions, family.update(params.emissions, frame, emitted))

        return em(None, e_step, m_step, rate=rate, block=None)

    def init(key: Key, data: Any, params: Params | None = None) -> State:
        x = _packed(data)[0].values
        if rate is not None and isinstance(data, Packed):
            raise ValueError(
                "`rate` draws whole sequences as rows, so give it [sequences, time, features], not packed ones"
            )
        if params is None:
            _checks.count_up_to("states", states, len(x), "steps")
        check_size(x, states, family.kind if emission == "gaussian" else None, ridge)
        # Zeros in a start, or those that a minibatch leaves, can make the data impossible while the params stay
        # finite. The carry then keeps the log-likelihood, so that such a run diverges.
        watched = rate is not None or (params is not None and _has_zeros(params))
        if params is None:
            family.check(None, states, x)
            params, scaled = _random_params(key, x, states, family), True
        else:
            params = checked(params, x, states, family)[0]
            scaled = can_scale(params.initial, params.transitions)
        frame = family.frame(params.emissions, x)
        carry = em_in(frame, SCALED if scaled else LOG).init(key, data, params).carry
        # The choice of arithmetic is kept as a shape, so that `step` can branch on it without reading a value.
        carry = (frame, carry, torch.empty(int(scaled), 0, device=key.device))
        return State(params, (*carry, params.initial.new_zeros(())) if watched else carry)

    def step(key: Key, state: State, batch: Any) -> tuple[State, Info]:
        frame, carry, scaled, *watched = state.carry
        method = em_in(frame, SCALED if len(scaled) else LOG)
        (params, carry), info = method.step(key, State(state.params, carry), batch)
        watched = [_collectives.psum(info["log_likelihood"]) for _ in watched]
        return State(params, (frame, carry, scaled, *watched)), info

    def evaluate(params: Params, key: Key, data: Any) -> Info:
        ordered = None
        if isinstance(data, Packed):
            # Held-out data that is longer than the training data is also tried in shuffled pieces, whose
            # figures are dropped for that of the whole. So disorder gives NaN here, not an error.
            ordered = in_order(data.positions)
            data = Packed(data.values, torch.where(ordered, data.positions, 0))
        values = _packed(data)[0].values
        params, own = checked(params, values)
        chain, _ = _forward(params, own, data, SCALED if can_scale(params.initial, params.transitions) else LOG)
        increments = chain.log_increments()
        if ordered is not None:  # packed rows are steps, which cannot be scored apart, so they get one figure
            return {"log_likelihood": torch.where(ordered, increments.mean(), torch.nan)}
        return {"log_likelihood": increments.reshape(len(data), -1).mean(1)}

    own = {"covariance": covariance, "ridge": ridge, "expand": expand or None} if emission == "gaussian" else {}
    description = _describe.call("hmm", states, emission=emission, **own, symbols=symbols, rate=rate)
    return Algorithm(init, step, evaluate, description)


def _has_zeros(params: Params) -> bool:
    _checks.params_of("hmm", params, Params)
    chances = params[:2] if isinstance(params.emissions, _gaussians.Gaussian) else params
    return any(_checks.anywhere(p == 0) for p in tree.leaves(in_float64(chances)))


def _forward(params: Params, family: Any, data: Any, arithmetic: Arithmetic) -> tuple[Chain, tuple[Tensor, ...]]:
    """The forward pass, and the observations in the pieces of its layout."""
    (values, positions), period = _packed(data)
    layout = Layout(positions == 0, len(params.initial), period, scaled=arithmetic is SCALED)
    pieces = layout.pieces(values)
    log_likelihoods = (family.log_likelihoods(params.emissions, x) for x in pieces)
    return Chain(params.initial, params.transitions, log_likelihoods, layout, arithmetic), pieces


def _packed(data: Any) -> tuple[Packed, int | None]:
    """The steps, and the length of every sequence if the shape of `data` tells it."""
    if isinstance(data, Packed):
        check_order(data.positions)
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
