"""The general Boltzmann machine (Ackley, Hinton and Sejnowski, 1985), in which any two units may be joined.

    p(s) = exp(½·sᵀWs + b·s) / Z,    s = (visible, hidden) in {0, 1},    ∂ log p / ∂Wᵢⱼ = ⟨sᵢsⱼ⟩_data − ⟨sᵢsⱼ⟩_model

Both averages are exact sums over all states, so a machine has at most `MAX_UNITS` units. The metric
"log_likelihood" is per row. Params are always float64.

>>> coins = Params(torch.zeros(2, 2), torch.zeros(2), torch.zeros(0))
>>> log_prob(coins, torch.tensor([[0, 1]])).exp()
tensor([0.2500], dtype=torch.float64)
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, optim, random, tree
from fnunsup._numerics import row_blocks, running_sum
from fnunsup._sizes import check_draw
from fnunsup.data import as_matrix
from fnunsup.models._shared import annealing, binary_states
from fnunsup.models._shared.annealing import ASCENT_STEPS, Estimate, MeanField
from fnunsup.models._shared.restarts import best_restart
from fnunsup.random import Key
from fnunsup.train.descent import descend
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

MAX_UNITS = 20
_MOST_SMOOTHING = 1e-3
_RIDGE = 1e-12  # keeps the Hessian definite in spite of rounding
_HALVINGS = 12  # lengths to try for a step of Newton's method


@summarized
class Params(NamedTuple):
    """`weights` is symmetric with a zero diagonal, and has the visible units first."""

    weights: Float[Tensor, "units units"]
    visible_bias: Float[Tensor, " visible"]
    hidden_bias: Float[Tensor, " hidden"]


def energy(params: Params, states: Any) -> Tensor:
    """−½·sᵀWs − b·s for each state.

    Args:
        states: States of all the units, [rows, visible + hidden].
    """
    weights, biases = _parts(_checked(params))
    return -_log_weights(weights, biases, _states(params, states))


def log_partition(params: Params) -> Tensor:
    """log Z, exactly."""
    return _joint_table(_checked(params)).flatten().logsumexp(0)


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row, exactly.

    Args:
        x: Zeros and ones, [rows, visible].
    """
    x = as_matrix(x, features=len(params.visible_bias))
    binary_states.check("x", x)
    return _log_prob(_checked(params), x)


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Float[Tensor, "rows hidden"]:
    """The probability that each hidden unit is on, given each row.

    Args:
        x: Zeros and ones, [rows, visible].
    """
    x = as_matrix(x, features=len(params.visible_bias))
    binary_states.check("x", x)
    posterior = _joint_table(_checked(params)).softmax(1)
    return (posterior @ binary_states.all_states(len(params.hidden_bias), posterior))[binary_states.to_numbers(x)]


def sample(params: Params, key: Key, n: int) -> Tensor:
    """Exact and independent draws of the visible units.

    Args:
        n: The number of draws.
    """
    check_draw(n := _checks.count("n", n), len(params.visible_bias), params.weights.device)
    return binary_states.sample(key, _joint_table(_checked(params)).logsumexp(1), n).double()


def gibbs(params: Params, key: Key, states: Any, steps: int = 1) -> Tensor:
    """States of all the units after Gibbs sampling. It works for a machine of any size.

    Args:
        states: Where the chains start, [rows, visible + hidden].
        steps: The number of passes, each of which redraws every unit in turn.
    """
    weights, biases = _parts(_checked(params))
    states = _states(params, states)
    for own_key in random.split(on_device_of(key, states), _checks.count("steps", steps)):
        states = _gibbs_pass(own_key, weights, biases, states)
    return states


def ais(params: Params, key: Key, *, chains: int = 512, tol: float = 0.02, max_steps: int = 16_000) -> Estimate:
    """log Z by annealed importance sampling, for a machine of any size. It warns if the estimate is unreliable.

    If the chains miss modes, `standard_error` is at least the shortfall in log Z that the warning reports.

    Args:
        chains: The number of chains, at least 16.
        tol: The standard error to reach, in nats.
        max_steps: The most annealing steps of a pass. Passes grow until `tol` is reached.
    """
    weights, biases = _parts(_checked(params))
    path = annealing.Path(
        lambda states, beta: beta * _log_weights(weights, biases, states),
        lambda key, states, beta, field: _gibbs_pass(key, beta * weights, beta * biases + field, states),
        MeanField(
            len(biases), lambda means: _mean_field_ascent(weights, biases, means), torch.positive, torch.positive
        ),
    )
    return annealing.estimate(on_device_of(key, weights), path, chains, tol, max_steps)


def algorithm(hidden: int, optimizer: optim.Optimizer) -> Algorithm:
    """Gradient ascent of the exact log-likelihood.

    Args:
        hidden: The number of hidden units. With none this is the Ising model, whose log-likelihood is concave.
        optimizer: One from `fu.optim`.

    >>> import fnunsup as fu
    >>> x = torch.tensor([[0, 0], [1, 1]])
    >>> run = fu.fit(fu.random.key(0), algorithm(0, fu.optim.adam(0.1)), x, steps=20, progress=False)
    >>> bool(run.params.weights[0, 1] > 0)  # the two units agree
    True
    """
    hidden = _checks.count("hidden", hidden, 0)

    def initial(key: Key, x: Tensor) -> Params:
        units = x.shape[1] + hidden
        upper = 0.3 * random.normal(key, (units, units), dtype=torch.float64).triu(1)
        weights = upper + upper.T
        biases = -0.5 * weights.sum(1)  # every unit starts on half of the time
        return Params(weights, biases[: x.shape[1]], biases[x.shape[1] :])

    def loss(params: Params, key: Key, x: Tensor) -> tuple[Tensor, Info]:
        values = _log_prob(params, x)
        return -values, {"log_likelihood": values}

    descent = descend(loss, initial, optimizer, evaluate=lambda params, key, x: {"log_likelihood": log_prob(params, x)})

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x = as_matrix(data, "data", features=params and len(params.visible_bias))
        _check_size(x.shape[1], hidden)
        binary_states.check("data", x)
        if params is not None and len(params.hidden_bias) != hidden:
            raise ValueError(f"`params` has {len(params.hidden_bias)} hidden units, but `hidden` is {hidden}")
        return descent.init(key, x, params and tree.map(Tensor.double, _checked(params)))

    return descent._replace(init=init, description=_describe.call("boltzmann", hidden, optimizer))


@_columns.fitted_on("x")
def fit(key: Key, x: Any, hidden: int = 0, *, restarts: int = 4, steps: int = 5000, tol: float = 1e-4) -> Params:
    """The most likely of all restarts of Adam, or without hidden units the one maximum, by Newton's method.

    Args:
        x: Zeros and ones, [rows, visible].
        hidden: The number of hidden units.
        restarts: The number of random starts. With no hidden units there is one run.
        steps: The most steps of a run.
        tol: A run has converged when 50 steps, or one of Newton's, gain less than this many nats per row.

    >>> x = torch.tensor([[1], [1], [1], [1], [0]])
    >>> round(float(log_prob(fit(random.key(0), x), x[:1]).exp()), 1)
    0.8
    """
    x = as_matrix(x)
    _checks.within("tol", tol, 0)
    return best_restart(
        key,
        algorithm(hidden, optim.adam(0.1, b2=0.99)) if _checks.count("hidden", hidden, 0) else _newton(tol),
        x,
        restarts=restarts if hidden else 1,
        steps=steps,
        stop=plateau("log_likelihood", "max", tol=tol, patience=50 if hidden else 1),
        score=lambda params: log_prob(params, x).sum(),
    )


def _newton(smoothing: float) -> Algorithm:
    """Newton's method without hidden units. The carry has the ⟨sᵢsⱼ⟩ of the data, which is all that it needs of them.

    If two units never show one of their four patterns, the maximum is at infinity. So a share `smoothing` of the rows
    counts as tosses of fair coins, which keeps the weights finite and no state impossible.
    """

    def init(key: Key, x: Tensor, params: None = None) -> State:
        _check_size(x.shape[1], 0)
        binary_states.check("data", x)
        moments = running_sum(block.T @ block for block in map(Tensor.double, row_blocks(x))) / len(x)
        coins = (1 + torch.eye(len(moments), device=x.device).double()) / 4
        return State(_visible_only(torch.zeros_like(moments)), moments.lerp(coins, min(smoothing, _MOST_SMOOTHING)))

    return Algorithm(init, _newton_step)


def _newton_step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
    """The Hessian is minus the covariance of the sᵢsⱼ. The step has the best of a few lengths."""
    params, moments = state
    units, table = len(moments), _joint_table(params).flatten()
    i, j = torch.triu_indices(units, units, device=table.device)
    # With sums over supersets, entry n is the chance that all the units in the bits of n are on.
    all_on = table.softmax(0)
    for unit in range(units):
        off, on = all_on.view(1 << unit, 2, -1).unbind(1)
        all_on = torch.stack([off + on, on], 1).flatten()
    pairs = (1 << units - 1 - i) | (1 << units - 1 - j)
    means, identity = all_on[pairs], torch.eye(len(pairs), device=table.device)
    covariance = all_on[pairs[:, None] | pairs] - means[:, None] * means + _RIDGE * identity
    upper = torch.zeros_like(moments).index_put((i, j), torch.linalg.solve(covariance, moments[i, j] - means))

    direction = _visible_only(upper)
    change, lengths = _joint_table(direction).flatten(), 0.5 ** torch.arange(_HALVINGS, device=table.device).double()
    log_z = torch.stack([(table + length * change).logsumexp(0) for length in lengths])
    length = lengths.gather(0, (lengths * (upper * moments).sum() - log_z).argmax()[None])
    value = ((params.weights / 2 + params.visible_bias.diag()) * moments).sum() - table.logsumexp(0)
    return State(tree.map(lambda old, move: old + length * move, params, direction), moments), {"log_likelihood": value}


def _visible_only(upper: Tensor) -> Params:
    """From a triangle of weights that has the biases on its diagonal."""
    return Params(upper.triu(1) + upper.triu(1).T, upper.diagonal().clone(), upper.new_zeros(0))


def _log_prob(params: Params, x: Tensor) -> Tensor:
    return _joint_table(params).logsumexp(1).log_softmax(0).gather(0, binary_states.to_numbers(x))


def _joint_table(params: Params) -> Float[Tensor, "visible_states hidden_states"]:
    """Minus the energy of every state. It is built from two halves, so no list of all states is made."""
    _check_size(len(params.visible_bias), len(params.hidden_bias))
    weights, biases = _parts(params)
    half = len(biases) // 2
    first, second = binary_states.all_states(half, biases), binary_states.all_states(len(biases) - half, biases)
    table = first @ weights[:half, half:] @ second.T + _log_weights(weights[half:, half:], biases[half:], second)
    table = table + _log_weights(weights[:half, :half], biases[:half], first)[:, None]
    return table.reshape(1 << len(params.visible_bias), -1)


def _log_weights(weights: Tensor, biases: Tensor, states: Tensor) -> Tensor:
    """Minus the energy of each state."""
    return ((0.5 * states @ weights + biases) * states).sum(1)


def _parts(params: Params) -> tuple[Tensor, Tensor]:
    """The weights, in a form whose gradient is symmetric with a zero diagonal, and all the biases."""
    upper = 0.5 * (params.weights + params.weights.T).double().triu(1)
    return upper + upper.T, torch.cat([params.visible_bias, params.hidden_bias]).double()


def _gibbs_pass(key: Key, weights: Tensor, biases: Tensor, states: Tensor) -> Tensor:
    thresholds = random.uniform(key, states.shape, dtype=torch.float64).logit() - biases
    for i, chosen in enumerate(torch.eye(len(weights), dtype=torch.bool, device=states.device)):
        states = torch.where(chosen, (states @ weights[i] > thresholds[:, i])[:, None], states)
    return states


def _mean_field_ascent(weights: Tensor, biases: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Mean-field ascent, a unit at a time, and the bounds on log Z that it reaches."""
    means = means.T.clone(memory_format=torch.contiguous_format)
    for i in list(range(len(biases))) * ASCENT_STEPS:
        means[i] = (weights[i] @ means + biases[i]).sigmoid()
    return means.T, _log_weights(weights, biases, means.T) + binary_states.entropy(means.T)


def _states(params: Params, states: Any) -> Tensor:
    """Checked states of all the units. A DataFrame has the visible ones first, and they are matched by name."""
    visible, names = len(params.visible_bias), _columns.names_of(params)
    values = as_matrix(states, "states", features=visible + len(params.hidden_bias)).double()
    if names is None or _columns.names_of(states) is None:
        return values
    ordered = as_matrix(_columns.aligned(states.iloc[:, :visible], names, "states"), "states")
    return torch.cat([ordered.double(), values[:, visible:]], 1)


def _check_size(visible: int, hidden: int) -> None:
    if visible + hidden > MAX_UNITS:
        raise ValueError(
            f"the general machine sums over all states, so it takes at most {MAX_UNITS} units, not {visible} visible "
            f"and {hidden} `hidden`; use fewer, or the restricted machine in fnunsup.models.rbm"
        )


def _checked(params: Params) -> Params:
    weights, units = params.weights, len(params.visible_bias) + len(params.hidden_bias)
    if weights.shape != (units, units):
        raise ValueError(f"`params` has {units} biases, so its weights cannot be {tuple(weights.shape)}")
    if _checks.anywhere((weights - _parts(params)[0]).abs() > 1e-6 * weights.abs().max()):
        raise ValueError("the weights of `params` must be symmetric with a zero diagonal; use w.triu(1) + w.triu(1).T")
    return params
