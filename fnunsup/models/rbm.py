"""The restricted Boltzmann machine, by contrastive divergence (Hinton, 2002) or persistent CD (Tieleman, 2008).

    binary:    p(x, h) ∝ exp(b·x + c·h + xᵀWh)
    Gaussian:  p(x, h) ∝ exp(−½‖v‖² + c·h + vᵀWh),    v = (x − b) / σ

With the free energy F(x) = −log Σₕ, log p(x) = −F(x) − log Z. Training lowers F on the data and raises it on
Gibbs chains. The metric "loss" is the difference of the two, which does not measure the fit: use `log_prob`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, _columns, _describe, optim, random, tree
from fnunsup._numerics import Scalar, concatenated, float_dtype, widen
from fnunsup._sizes import check_draw, check_room
from fnunsup.data import as_matrix, standardize
from fnunsup.models import _binary_states
from fnunsup.models import _boltzmann_annealing as annealing
from fnunsup.models import _rbm_paths as paths
from fnunsup.models import _rbm_units as units
from fnunsup.models._boltzmann_annealing import Estimate
from fnunsup.models._rbm_units import GaussianParams, Machine, Params
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.descent import descend
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State

MAX_EXACT_UNITS = 20
_MAX_EVALUATED_UNITS = 12  # `evaluate` runs often
_MIN_LOG_SCALE = -3.0  # in standard deviations of the column; a constant column would send σ to 0


@_columns.matched("params", "x")
def transform(params: Machine, x: Any) -> Tensor:
    """The probability that each hidden unit is on, given each row."""
    return _by_blocks(lambda block: units.hidden_logits(params, block).sigmoid(), params, x)


@_columns.matched("params", "x")
def free_energy(params: Machine, x: Any) -> Tensor:
    """F(x) for each row, in float64."""
    exact = tree.map(Tensor.double, params)
    return _by_blocks(lambda block: units.free_energy(exact, block), params, x)


@_columns.matched("params", "x")
def gibbs(params: Machine, key: Key, x: Any, steps: int = 1) -> Tensor:
    """The visible units after `steps` rounds of drawing h given x, then x given h."""
    return units.gibbs(params, on_device_of(key, params), _rows(params, x), _checks.count("steps", steps))


def log_partition(params: Machine) -> Tensor:
    """log Z, exactly, for a machine with a binary layer of at most `MAX_EXACT_UNITS` units."""
    if (n := units.enumerated_units(params)) > MAX_EXACT_UNITS:
        raise ValueError(
            f"the exact log Z needs a binary layer of at most {MAX_EXACT_UNITS} units, but the smallest has {n}; "
            "estimate it with rbm.ais(params, key).log_z, which `log_prob` takes as `log_z`"
        )
    return units.table(params).logsumexp(0)


def ais(params: Machine, key: Key, *, chains: int = 512, tol: float = 0.02, max_steps: int = 16_000) -> Estimate:
    """log Z by annealed importance sampling, to a standard error of `tol` nats. It works at any size."""
    return annealing.estimate(on_device_of(key, params), paths.path(params), chains, tol, max_steps)


@_columns.matched("params", "x")
def log_prob(params: Machine, x: Any, *, log_z: Scalar | None = None) -> Tensor:
    """log p(x) for each row, in float64. It is exact unless `log_z` is given, which a large machine needs."""
    if not isinstance(params, GaussianParams):
        _binary_states.check("x", _rows(params, x))
    if log_z is not None and (isinstance(log_z, Estimate) or torch.as_tensor(log_z).ndim):
        raise ValueError("`log_z` must be one number, such as rbm.ais(params, key).log_z")
    return -(log_partition(params) if log_z is None else log_z) - free_energy(params, x)


def sample(params: Machine, key: Key, n: int, *, steps: int = 1000) -> Tensor:
    """`n` independent draws: exact up to `MAX_EXACT_UNITS`, and beyond it from chains annealed for `steps`."""
    n, steps = _checks.count("n", n), _checks.count("steps", steps)
    check_draw(n, len(params.visible_bias), params.weights.device)
    state_key, visible_key = random.split(on_device_of(key, params))
    if units.enumerated_units(params) <= MAX_EXACT_UNITS:
        states, hidden = _binary_states.drawn(state_key, units.table(params), n), units.enumerates_hidden(params)
    else:
        states = annealing.drawn(state_key, paths.path(params), n, steps)
        hidden = paths.anneals_hidden(params)
    states = states.to(params.weights.dtype)
    return units.visible_drawn(params, visible_key, states) if hidden else states


@_columns.matched("params", "x")
def evaluate(params: Machine, key: Key, x: Tensor) -> Info:
    """Each row's "reconstruction_error", its "pseudo_likelihood" if binary, and "log_likelihood" if that is cheap."""
    x, (data_key, unit_key) = _rows(params, x, "held_out"), random.split(on_device_of(key, params))
    params, dtype = tree.map(Tensor.double, params), float_dtype(x)
    info = {"reconstruction_error": (units.visible_means(params, transform(params, x)) - widen(x)).square().sum(1)}
    if not isinstance(params, GaussianParams):
        # Σᵢ log p(xᵢ | the other units), estimated from one unit of each row.
        x, visible = random.bernoulli(data_key, x), x.shape[1]
        other = x ^ (random.randint(unit_key, (len(x), 1), 0, visible) == torch.arange(visible, device=x.device))
        info["pseudo_likelihood"] = visible * F.logsigmoid(free_energy(params, other) - free_energy(params, x))
    if units.enumerated_units(params) <= _MAX_EVALUATED_UNITS:
        info["log_likelihood"] = log_prob(params, x)
    return {name: value.to(dtype) for name, value in info.items()}


def algorithm(
    hidden: int,
    optimizer: optim.Optimizer,
    *,
    visible: str = "binary",
    k: int = 5,
    persistent: bool = True,
    chains: int = 128,
) -> Algorithm:
    """Each step runs `k` Gibbs steps: on `chains` that persist in the carry, or for CD-k from the batch.

    Binary units take values between 0 and 1 as probabilities, and draw from them anew at each step.
    Gaussian units learn σ, and learn in standard units, so neither offsets nor scales need a new optimizer.
    """
    hidden, k, chains = _checks.count("hidden", hidden), _checks.count("k", k), _checks.count("chains", chains)
    _checks.choice("visible", visible, ("binary", "gaussian"))

    def contrast(params: Machine, key: Key, batch: tuple[Tensor, ...]) -> tuple[Tensor, Info]:
        x, fantasies, mean = batch
        params = units.centered(params, mean, -1)
        return units.free_energy(params, x) - units.free_energy(params, fantasies).mean(), {}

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
        fantasies = units.gibbs(params, chain_key, carry["chains"] if persistent else x, k)
        before = State(units.centered(params, mean), carry["descent"])
        (params, moments), info = descent.step(key, before, (x, fantasies, mean))
        params = units.centered(params, mean, -1)
        if isinstance(params, GaussianParams):
            params = _in_units(params._replace(log_scales=params.log_scales.clamp(min=_MIN_LOG_SCALE)), mean, scale)
        return State(params, {**carry, "descent": moments, **({"chains": fantasies} if persistent else {})}), info

    description = _describe.call("rbm", hidden, optimizer, visible=visible, k=k, persistent=persistent, chains=chains)
    return Algorithm(init, step, evaluate, description)


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    hidden: int,
    *,
    visible: str = "binary",
    lr: float | None = None,
    batch_size: int = 128,
    steps: int = 2000,
    **options: Any,
) -> Machine:
    """A machine after `steps` of Adam, whose rate falls from `lr` to 0. `options` are those of `algorithm`.

    By default `lr` is 0.02 for binary units. Gaussian ones are unbounded, so their rate falls with their number.
    """
    x = as_matrix(x).detach()
    refuse_transforms((key, x))
    if lr is None:
        lr = min(0.04, 0.08 / x.shape[1] ** 0.5) if visible == "gaussian" else 0.02
    _checks.within("lr", lr, 0, open_low=True)
    training = algorithm(
        hidden, optim.adam(optim.cosine(lr, _checks.count("steps", steps))), visible=visible, **options
    )
    size = min(_checks.count("batch_size", batch_size), len(x))
    run = api.fit(key, training, x, steps=steps, batch_size=size, progress=False)
    if run.status == "diverged":
        raise ValueError(f"training diverged after {run.record['steps_taken']} steps; lower `lr`")
    return run.params


def _rows(params: Machine, x: Any, name: str = "x") -> Tensor:
    x = as_matrix(x, name, features=len(params.weights))
    if not isinstance(params, GaussianParams):
        _binary_states.check(name, x, probabilities=True)
    return x


def _by_blocks(fn: Callable[[Tensor], Tensor], params: Machine, x: Any) -> Tensor:
    x = _rows(params, x)
    return concatenated(map(fn, x.split(max(1, (1 << 20) // max(params.weights.shape)))), len(x))


def _initial(key: Key, x: Tensor, hidden: int, visible: str, mean: Tensor, scale: Tensor) -> Machine:
    """Nearly the best model of independent columns."""
    dtype = torch.float64 if visible == "gaussian" or x.dtype == torch.float64 else torch.float32
    weights = 0.01 * random.normal(key, (x.shape[1], hidden), dtype=dtype)
    if visible == "gaussian":
        return GaussianParams(weights, mean, weights.new_zeros(hidden), scale.log())
    return Params(weights, ((mean * len(x) + 1) / (len(x) + 2)).logit().to(dtype), weights.new_zeros(hidden))


def _in_units(params: GaussianParams, origin: Tensor, unit: Tensor) -> GaussianParams:
    """The model of origin + unit·x."""
    return params._replace(visible_bias=origin + unit * params.visible_bias, log_scales=params.log_scales + unit.log())
