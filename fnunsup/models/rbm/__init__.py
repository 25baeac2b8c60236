"""The restricted Boltzmann machine, by contrastive divergence (Hinton, 2002) or persistent CD (Tieleman, 2008).

    binary:    p(x, h) ∝ exp(b·x + c·h + xᵀWh)
    Gaussian:  p(x, h) ∝ exp(−½‖v‖² + c·h + vᵀWh),    v = (x − b) / σ

With the free energy F(x) = −log Σₕ, log p(x) = −F(x) − log Z. Training lowers F on the data and raises it on
Gibbs chains. The metric "loss" is the difference of the two, which does not measure the fit: use `log_prob`.
A small machine needs no chains, because its states can be listed, so `fit` follows its exact gradient.

>>> coins = Params(torch.zeros(3, 2), torch.zeros(3), torch.zeros(2))
>>> log_prob(coins, torch.tensor([[0, 1, 1]])).exp()
tensor([0.1250], dtype=torch.float64)
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, optim, random, tree
from fnunsup._numerics import Scalar, float_dtype, map_rows, widen
from fnunsup._sizes import check_draw, check_room
from fnunsup.data import as_matrix, standardize
from fnunsup.models._shared import annealing, binary_states
from fnunsup.models._shared.annealing import ASCENT_STEPS, Estimate, MeanField, Path
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.models.rbm import _binary
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.descent import descend
from fnunsup.train.engine.step import on_device_of, run_keys
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

MAX_EXACT_UNITS = 20
_GIBBS_STEPS = 5
_MAX_EVALUATED_UNITS = 12  # for the exact log-likelihood in `evaluate`, which runs often
_MAX_COLLAPSED_UNITS = 64  # the largest layer that is annealed with the other summed out
_MIN_LOG_SCALE = -3.0  # in standard deviations of the column; a constant column would send σ to 0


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


@_columns.matched("params", "x")
def free_energy(params: Machine, x: Any) -> Tensor:
    """F(x) for each row, in float64.

    Args:
        x: Values of the visible units, [rows, visible].
    """
    exact = tree.map(Tensor.double, params)
    return _per_row(lambda block: _free_energy(exact, block), params, x)


def log_partition(params: Machine) -> Tensor:
    """log Z, exactly, for a machine with a binary layer of at most `MAX_EXACT_UNITS` units."""
    if (n := _enumerated_units(params)) > MAX_EXACT_UNITS:
        raise ValueError(
            f"the exact log Z needs a binary layer of at most {MAX_EXACT_UNITS} units, but the smallest has {n}; "
            "estimate it with rbm.ais(params, key).log_z, which `log_prob` takes as `log_z`"
        )
    return _marginal_table(params).logsumexp(0)


def ais(params: Machine, key: Key, *, chains: int = 512, tol: float = 0.02, max_steps: int = 16_000) -> Estimate:
    """log Z by annealed importance sampling, for a machine of any size. It warns if the estimate is unreliable.

    If the chains miss modes, `standard_error` is at least the shortfall in log Z that the warning reports. A binary
    layer of at most 64 units is annealed with the other layer summed out. Larger machines use block Gibbs steps.

    Args:
        chains: The number of chains, at least 16.
        tol: The standard error to reach, in nats.
        max_steps: The most annealing steps of a pass. Passes grow until `tol` is reached.
    """
    return annealing.estimate(on_device_of(key, params), _annealing_path(params), chains, tol, max_steps)


@_columns.matched("params", "x")
def log_prob(params: Machine, x: Any, *, log_z: Scalar | None = None) -> Tensor:
    """log p(x) for each row, in float64.

    Args:
        x: Values of the visible units, [rows, visible].
        log_z: An estimate such as `ais(params, key).log_z`, which a large machine needs. By default it is exact.
    """
    if not isinstance(params, GaussianParams):
        binary_states.check("x", _rows(params, x))
    if log_z is not None and (isinstance(log_z, Estimate) or torch.as_tensor(log_z).ndim):
        raise ValueError("`log_z` must be one number, such as rbm.ais(params, key).log_z")
    return -(log_partition(params) if log_z is None else log_z) - free_energy(params, x)


@_columns.matched("params", "x")
def transform(params: Machine, x: Any) -> Tensor:
    """The probability that each hidden unit is on, given each row.

    Args:
        x: Values of the visible units, [rows, visible].
    """
    return _per_row(lambda block: _hidden_logits(params, block).sigmoid(), params, x)


@_columns.matched("params", "x")
def gibbs(params: Machine, key: Key, x: Any, steps: int = 1) -> Tensor:
    """The visible units after block Gibbs sampling.

    Args:
        x: Where the chains start, [rows, visible].
        steps: The number of rounds of drawing h given x, then x given h.
    """
    return _gibbs(params, on_device_of(key, params), _rows(params, x), _checks.count("steps", steps))


def sample(params: Machine, key: Key, n: int, *, steps: int = 1000) -> Tensor:
    """Independent draws of the visible units. They are exact if a binary layer has at most `MAX_EXACT_UNITS` units.

    Args:
        n: The number of draws.
        steps: For a larger machine, the annealing steps of the chain behind each draw.
    """
    n, steps = _checks.count("n", n), _checks.count("steps", steps)
    check_draw(n, len(params.visible_bias), params.weights.device)
    state_key, visible_key = random.split(on_device_of(key, params))
    if _enumerated_units(params) <= MAX_EXACT_UNITS:
        states, hidden = binary_states.sample(state_key, _marginal_table(params), n), _enumerates_hidden(params)
    else:
        states = annealing.sample(state_key, _annealing_path(params), n, steps)
        hidden = _anneals_hidden(params)
    states = states.to(params.weights.dtype)
    return _sample_visible(params, visible_key, states) if hidden else states


@_columns.matched("params", "x")
def evaluate(params: Machine, key: Key, x: Tensor) -> Info:
    """Each row's "reconstruction_error", its "pseudo_likelihood" if binary, and "log_likelihood" if that is cheap.

    Args:
        x: Held-out rows, [rows, visible].
    """
    x, (data_key, unit_key) = _rows(params, x, "held_out"), random.split(on_device_of(key, params))
    params, dtype = tree.map(Tensor.double, params), float_dtype(x)
    info = {"reconstruction_error": (_visible_means(params, transform(params, x)) - widen(x)).square().sum(1)}
    if not isinstance(params, GaussianParams):
        # Σᵢ log p(xᵢ | the other units), estimated from one unit of each row.
        x, visible = random.bernoulli(data_key, x), x.shape[1]
        other = x ^ (random.randint(unit_key, (len(x), 1), 0, visible) == torch.arange(visible, device=x.device))
        info["pseudo_likelihood"] = visible * F.logsigmoid(free_energy(params, other) - free_energy(params, x))
    if _enumerated_units(params) <= _MAX_EVALUATED_UNITS:
        info["log_likelihood"] = log_prob(params, x)
    return {name: value.to(dtype) for name, value in info.items()}


def algorithm(
    hidden: int,
    optimizer: optim.Optimizer,
    *,
    visible: str = "binary",
    k: int = _GIBBS_STEPS,
    persistent: bool = True,
    chains: int = 128,
) -> Algorithm:
    """Persistent contrastive divergence, or CD-k.

    Args:
        hidden: The number of hidden units.
        optimizer: One from `fu.optim`.
        visible: "binary" units take values between 0 and 1 as probabilities, and draw from them anew at each step.
            "gaussian" units learn σ, and learn in standard units, so one optimizer suits any offset and scale.
        k: The Gibbs steps in each training step.
        persistent: Keep the chains in the carry from step to step. If False, they start from the batch.
        chains: The number of persistent chains.

    >>> import fnunsup as fu
    >>> cd = algorithm(2, fu.optim.adam(0.05), k=1, persistent=False)
    >>> fu.fit(fu.random.key(0), cd, torch.eye(4), steps=5, progress=False).params.weights.shape
    torch.Size([4, 2])
    """
    hidden, k, chains = _checks.count("hidden", hidden), _checks.count("k", k), _checks.count("chains", chains)
    _checks.choice("visible", visible, ("binary", "gaussian"))

    def contrast(params: Machine, key: Key, batch: tuple[Tensor, ...]) -> tuple[Tensor, Info]:
        x, negatives, mean = batch
        params = _centered(params, mean, -1)
        return _free_energy(params, x) - _free_energy(params, negatives).mean(), {}

    descent = descend(contrast, None, optimizer)

    def init(key: Key, data: Tensor, params: Machine | None = None) -> State:
        x, (weight_key, chain_key, draw_key) = as_matrix(data, "data"), random.split(key, 3)
        numbers = 8 * (x.shape[1] + chains) * hidden / (1 if visible == "gaussian" else 2)  # binary units are float32
        check_room(numbers, x.device, f"a machine of {x.shape[1]:,} × {hidden:,} units", "lower `hidden`")
        mean, scale = standardize.fit(x)
        if params is None:
            params = _initial(weight_key, x, hidden, visible, mean, scale)
        elif params.weights.shape != (x.shape[1], hidden) or isinstance(params, Params) != (visible == "binary"):
            raise ValueError(f"`params` must be those of a {visible} machine with weights {(x.shape[1], hidden)}")
        rows = _rows(params, x, "data")[random.randint(chain_key, chains if persistent else 0, 0, len(x))]
        if visible == "binary":
            rows = random.bernoulli(draw_key, rows).to(params.weights.dtype)
        else:
            rows, params = (rows.double() - mean) / scale, tree.map(Tensor.double, params)
        return State(params, {"descent": descent.init(key, x, params).carry, "chains": rows, "frame": (mean, scale)})

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (params, carry), (data_key, chain_key) = state, random.split(key)
        mean, scale = carry["frame"]
        if visible == "binary":
            x = random.bernoulli(data_key, batch).to(params.weights.dtype)
        else:
            params, x = _in_units(params, -mean / scale, 1 / scale), (batch.double() - mean) / scale
        negatives = _gibbs(params, chain_key, carry["chains"] if persistent else x, k)
        before = State(_centered(params, mean), carry["descent"])
        (params, moments), info = descent.step(key, before, (x, negatives, mean))
        params = _centered(params, mean, -1)
        if isinstance(params, GaussianParams):
            params = _in_units(params._replace(log_scales=params.log_scales.clamp(min=_MIN_LOG_SCALE)), mean, scale)
        return State(params, {**carry, "descent": moments, **({"chains": negatives} if persistent else {})}), info

    description = _describe.call("rbm", hidden, optimizer, visible=visible, k=k, persistent=persistent, chains=chains)
    return Algorithm(init, step, evaluate, description)


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    hidden: int,
    *,
    visible: str = "binary",
    exact: bool | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    **options: Any,
) -> Machine:
    """A machine trained as in `algorithm` by Adam, whose rate falls to 0 along a cosine, or a small one by L-BFGS.

    Args:
        x: Rows, [rows, visible].
        hidden, visible: As in `algorithm`.
        exact: Whether to follow the exact gradient on all rows by L-BFGS, with a weak normal prior on the weights. That
            needs zeros and ones, and a layer of few units. By default it does where that is faster, unless `lr`,
            `batch_size` or one of the `options` is given.
        lr: Adam's first rate. By default it is 0.02 for binary units. Gaussian ones are unbounded, so their rate
            falls with their number.
        batch_size: The rows in each step of Adam, by default 128.
        steps: The number of steps, by default 2,000 of Adam or at most 150 of L-BFGS.
        **options: The other options of `algorithm`.

    >>> x = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])
    >>> params = fit(random.key(0), x, 2)
    >>> bool(log_prob(params, x).min() > log_prob(params, torch.tensor([[1, 0, 1, 0]])))
    True
    """
    x = as_matrix(x).detach()
    refuse_transforms((key, x))
    hidden, steps = _checks.count("hidden", hidden), None if steps is None else _checks.count("steps", steps)
    by_chains = visible != "binary" or lr is not None or batch_size is not None or bool(options)
    if exact and by_chains:
        raise ValueError("`exact` is for binary units, and takes no `lr`, `batch_size` or options of the chains")
    if exact or (exact is None and not by_chains and _binary.exact_pays(x, hidden)):
        return _fit_exactly(on_device_of(key, x), x, hidden, steps or 150)
    if lr is None:
        lr = min(0.04, 0.08 / x.shape[1] ** 0.5) if visible == "gaussian" else 0.02
    _checks.within("lr", lr, 0, open_low=True)
    steps, size = steps or 2000, min(128 if batch_size is None else _checks.count("batch_size", batch_size), len(x))
    optimizer = optim.adam(optim.cosine(lr, steps))
    training = algorithm(hidden, optimizer, visible=visible, **options)

    def trained(training: Algorithm) -> Any:
        run = api.fit(key, training, x, steps=steps, batch_size=size, progress="delayed")
        if run.status == "diverged":
            raise ValueError(f"training diverged after {run.record['steps_taken']} steps; lower `lr`")
        return run.params

    if visible == "gaussian" or not options.get("persistent", True):
        return trained(training)
    keys = run_keys(on_device_of(key, x))  # the start of `training`, and then a cheaper form of its step
    params, carry = training.init(keys.init, x)
    mean, k, draws = carry["frame"][0], options.get("k", _GIBBS_STEPS), not binary_states.is_binary(x)
    start, noise_key = _binary.joined(*_centered(params, mean)), random.fold_in(keys.init, 0)
    theta = trained(_binary.persistent(noise_key, start, carry["chains"], mean, optimizer, k, draws=draws))
    return _centered(Params(*_binary.parts(theta)), mean, -1)


def _fit_exactly(key: Key, x: Tensor, hidden: int, steps: int) -> Machine:
    binary_states.check("x", x)
    if (smaller := min(x.shape[1], hidden)) > MAX_EXACT_UNITS:
        raise ValueError(f"`exact` needs a layer of at most {MAX_EXACT_UNITS} units, but the smaller has {smaller}")
    check_room(32 * x.shape[1] * hidden, x.device, f"a machine of {x.shape[1]:,} × {hidden:,} units", "lower `hidden`")
    mean, scale = standardize.fit(x)
    weights, *biases = _initial(key, x, hidden, "binary", mean, scale)
    start = _binary.joined(20 * weights, *biases)  # no noise of chains will help it off the saddle at 0
    return _centered(Params(*_binary.parts(_binary.fitted_exactly(start, x, mean, steps))), mean, -1)


def _initial(key: Key, x: Tensor, hidden: int, visible: str, mean: Tensor, scale: Tensor) -> Machine:
    """Nearly the best model of independent columns."""
    dtype = torch.float64 if visible == "gaussian" or x.dtype == torch.float64 else torch.float32
    weights = 0.01 * random.normal(key, (x.shape[1], hidden), dtype=dtype)
    if visible == "gaussian":
        return GaussianParams(weights, mean, weights.new_zeros(hidden), scale.log())
    return Params(weights, ((mean * len(x) + 1) / (len(x) + 2)).logit().to(dtype), weights.new_zeros(hidden))


def _centered(params: Machine, mean: Tensor, sign: int = 1) -> Machine:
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


def _in_units(params: GaussianParams, origin: Tensor, unit: Tensor) -> GaussianParams:
    """The model of origin + unit·x."""
    return params._replace(visible_bias=origin + unit * params.visible_bias, log_scales=params.log_scales + unit.log())


def _rows(params: Machine, x: Any, name: str = "x") -> Tensor:
    x = as_matrix(x, name, features=len(params.weights))
    if not isinstance(params, GaussianParams):
        binary_states.check(name, x, probabilities=True)
    return x


def _per_row(fn: Callable[[Tensor], Tensor], params: Machine, x: Any) -> Tensor:
    """`fn` of the checked rows `x`, a block at a time."""
    return map_rows(fn, _rows(params, x), (1 << 20) // max(params.weights.shape))


# What follows from the energy. These take rows that are already checked.


def _standard(params: Machine, x: Tensor) -> Tensor:
    """v: the visible units themselves if they are binary, and (x − b) / σ if they are Gaussian."""
    if isinstance(params, GaussianParams):
        return ((widen(x) - params.visible_bias) / params.log_scales.exp()).to(params.weights.dtype)
    return x.to(params.weights.dtype)


def _free_energy(params: Machine, x: Tensor) -> Tensor:
    v = _standard(params, x)
    own = 0.5 * v.square().sum(1) if isinstance(params, GaussianParams) else -(v @ params.visible_bias)
    return own - F.softplus(v @ params.weights + params.hidden_bias).sum(1)


def _hidden_logits(params: Machine, x: Tensor) -> Tensor:
    return _standard(params, x) @ params.weights + params.hidden_bias


def _visible_means(params: Machine, h: Tensor) -> Tensor:
    if isinstance(params, GaussianParams):
        return params.visible_bias + params.log_scales.exp() * (h @ params.weights.T)
    return (params.visible_bias + h @ params.weights.T).sigmoid()


def _sample_visible(params: Machine, key: Key, h: Tensor) -> Tensor:
    means = _visible_means(params, h)
    if isinstance(params, GaussianParams):
        return means + params.log_scales.exp() * random.normal(key, means.shape, dtype=means.dtype)
    return random.bernoulli(key, means).to(means.dtype)


def _gibbs(params: Machine, key: Key, x: Tensor, steps: int) -> Tensor:
    for hidden_key, visible_key in random.split(key, 2 * steps).reshape(steps, 2):
        x = _sample_visible(params, visible_key, binary_states.bernoulli(hidden_key, _hidden_logits(params, x)))
    return x


def _hidden_log_weight(params: Machine, h: Tensor) -> Tensor:
    """log Z·p(h), with the visible units summed out."""
    inputs = h @ params.weights.T
    if isinstance(params, GaussianParams):
        volume = params.log_scales.sum() + 0.5 * len(params.weights) * math.log(2 * math.pi)
        return h @ params.hidden_bias + 0.5 * inputs.square().sum(1) + volume
    return h @ params.hidden_bias + F.softplus(inputs + params.visible_bias).sum(1)


def _enumerated_units(params: Machine) -> int:
    """The size of the smaller binary layer."""
    return len(params.hidden_bias) if isinstance(params, GaussianParams) else min(params.weights.shape)


def _enumerates_hidden(params: Machine) -> bool:
    return _enumerated_units(params) == len(params.hidden_bias)


def _marginal(params: Machine, states: Tensor) -> Tensor:
    """log Z·p for states of the smaller binary layer."""
    return _hidden_log_weight(params, states) if _enumerates_hidden(params) else -_free_energy(params, states)


def _marginal_table(params: Machine) -> Tensor:
    """log Z·p for every state of the smaller binary layer, in float64."""
    params, units = tree.map(Tensor.double, params), _enumerated_units(params)
    numbers = torch.arange(1 << units, device=params.weights.device)
    size = (1 << 18) // max(params.weights.shape)
    return map_rows(lambda block: _marginal(params, binary_states.to_bits(block, units).double()), numbers, size)


# The paths along which `ais` and `sample` anneal a machine.


def _annealing_path(params: Machine) -> Path:
    """From independent units to the machine. Beyond `_MAX_COLLAPSED_UNITS` it moves by block Gibbs steps."""
    params = tree.map(Tensor.double, params)
    if _enumerated_units(params) <= _MAX_COLLAPSED_UNITS:
        return _collapsed_path(params)
    weights, visible_bias, hidden_bias = params[:3]

    def binary_log_weight(v: Tensor, beta: float) -> Tensor:
        return beta * (v @ visible_bias) + F.softplus(beta * (v @ weights + hidden_bias)).sum(1)

    def binary_move(key: Key, v: Tensor, beta: float, field: Tensor) -> Tensor:
        hidden_key, visible_key = random.split(key)
        h = binary_states.bernoulli(hidden_key, beta * (v @ weights + hidden_bias))
        return binary_states.bernoulli(visible_key, h @ (beta * weights.T) + (beta * visible_bias + field))

    def gaussian_move(key: Key, h: Tensor, beta: float, field: Tensor) -> Tensor:
        hidden_key, visible_key = random.split(key)
        cooled = math.sqrt(beta) * weights  # summing out v squares it
        v = h @ cooled.T + random.normal(visible_key, (len(h), len(weights)), dtype=h.dtype)
        return binary_states.bernoulli(hidden_key, v @ cooled + (beta * hidden_bias + field))

    if isinstance(params, GaussianParams):
        return Path(lambda h, beta: beta * _hidden_log_weight(params, h), gaussian_move, _mean_field(params))
    return Path(binary_log_weight, binary_move, _mean_field(params))


def _anneals_hidden(params: Machine) -> bool:
    """Whether the states on the annealing path are the hidden units."""
    collapsed = _enumerated_units(params) <= _MAX_COLLAPSED_UNITS
    return _enumerates_hidden(params) if collapsed else isinstance(params, GaussianParams)


def _collapsed_path(params: Machine) -> Path:
    """Anneal the smaller layer with the other summed out, a unit at a time.

    Where a wide layer holds a narrow one in place, block Gibbs steps freeze early and can miss the main mode.
    """
    places = torch.arange(_enumerated_units(params), device=params.weights.device)

    def move(key: Key, states: Tensor, beta: float, field: Tensor) -> Tensor:
        current = beta * _marginal(params, states) + (states * field).sum(1)
        for unit_key, flip_key in random.split(key, 2 * math.ceil(len(places) / 8)).reshape(-1, 2):
            chosen = random.randint(unit_key, (len(states), 1), 0, len(places)) == places
            other = torch.where(chosen, 1 - states, states)
            proposed = beta * _marginal(params, other) + (other * field).sum(1)
            taken = random.bernoulli(flip_key, (proposed - current).sigmoid())
            states, current = torch.where(taken[:, None], other, states), torch.where(taken, proposed, current)
        return states

    return Path(lambda states, beta: beta * _marginal(params, states), move, _mean_field(params))


def _mean_field(params: Machine) -> MeanField:
    """Mean-field ascent over the hidden units."""

    def visible(h: Tensor) -> Tensor:
        return _visible_means(params, h)

    def hidden(x: Tensor) -> Tensor:
        return _hidden_logits(params, x).sigmoid()

    def ascend(h: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(ASCENT_STEPS):
            h = hidden(visible(h))
        x = visible(h)
        gaussian = isinstance(params, GaussianParams)
        entropy = _hidden_log_weight(params, 0 * h) if gaussian else binary_states.entropy(x)
        return h, entropy - _free_energy(params, x)

    if _anneals_hidden(params):
        return MeanField(len(params.hidden_bias), ascend, torch.positive, torch.positive)
    return MeanField(len(params.hidden_bias), ascend, visible, hidden)
