"""The distribution of greatest entropy whose features T have given means m (Jaynes, 1957).

It is p(x) = exp(λ·(T(x) − m) − H), where λ minimises the convex dual H(λ) = log ∫ exp(λ·(T − m)) dx,
whose minimum is the entropy. The metric "entropy" is that dual, and "mismatch" is how far the means
are from m, in standard deviations. Params are always float64.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import concatenated, row_blocks
from fnunsup.data.arrays import as_array, as_matrix
from fnunsup.models import _max_entropy_dual as dual
from fnunsup.models._max_entropy_dual import Features, Model, Params
from fnunsup.models._max_entropy_quadrature import CELLS, Interval, focused
from fnunsup.models._max_entropy_quadrature import Window as Window
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau

_LENGTHS = (1, 2, 0, *(2.0**-k for k in (1, 2, 3, 4, 6, 8, 12, 16, 24)))
_WIDENINGS = (3, 3, 3, 1e2, 1e6, 1e20)  # slowly at first: light tails are ill-conditioned far out


class NoSolutionError(ValueError):
    """No distribution has these moments, or none of those that do has the greatest entropy."""


def continuous(features: Features | None = None, low: float = -math.inf, high: float = math.inf) -> Model:
    """Densities of one variable from `low` to `high`."""
    if not low < high:
        raise ValueError(f"`low` must be below `high`, but they are {low} and {high}")
    return Model(features, Interval(float(low), float(high)))


@_columns.fitted_on("points")
def discrete(features: Features | None, points: Any) -> Model:
    """Distributions on `points`, which are numbers or rows."""
    points = as_array(points, "points").double()
    if len(points.unique(dim=0)) < len(points):
        raise ValueError("`points` repeats a point, which would count it twice; list each once")
    return Model(features, points)


@_columns.matched("model", "x")
def log_prob(model: Model, params: Params, x: Any) -> Tensor:
    """log p(x) for each row, which is −∞ outside the support."""
    x, support = as_array(x, "x").double(), model.support
    shape = () if isinstance(support, Interval) else support.shape[1:]
    x = x[:, 0] if not shape and x.shape[1:] == (1,) else x
    if x.shape[1:] != shape:
        raise ValueError(f"`x` must have shape {('rows', *shape)}, not {tuple(x.shape)}")
    values = (dual.feature_values(model, x) - params.moments) @ params.multipliers - params.entropy
    if isinstance(support, Interval):
        return torch.where((x >= support.low) & (x <= support.high), values, -torch.inf)
    # In float32, so that 0.1 is the same point in either precision.
    points, rows = support.to(x.device).float().reshape(len(support), -1), x.float().reshape(len(x), -1)
    inside = ((block[:, None] == points).all(2).any(1) for block in row_blocks(rows, (1 << 22) // len(points)))
    return torch.where(concatenated(inside, len(rows)), values, -torch.inf)


def sample(model: Model, params: Params, key: Key, n: int) -> Tensor:
    """`n` draws, which on an interval follow the density to within a node's cell."""
    n, (cell_key, place_key) = _checks.count("n", n, 0), random.split(on_device_of(key, params))
    cumulative = dual.masses(model, params)[1].cumsum(0)
    cells = torch.searchsorted(cumulative[:-1], random.uniform(cell_key, (n,), dtype=torch.float64))
    if not isinstance(model.support, Interval):
        return model.support.to(cells.device)[cells]
    return model.support.place(params.window, (cells + random.uniform(place_key, (n,), dtype=torch.float64)) / CELLS)[0]


def algorithm(model: Model) -> Algorithm:
    """Newton's method on the dual, at fixed nodes. The data are rows of features, whose mean is m; one row will do."""

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        moments, support = as_matrix(data, "data").double().mean(0), model.support
        if params is not None:
            return State(params._replace(moments=moments), ())
        if isinstance(support, Interval) and not support.bounded:
            raise ValueError("on an unbounded support the nodes must be searched for; use max_entropy.fit, or bound it")
        return State(dual.flat(moments, support.survey(moments.device) if isinstance(support, Interval) else ()), ())

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        centered, log_widths = dual.table(model, state.params)
        energies = centered @ state.params.multipliers + log_widths
        direction, mismatch = dual.newton(centered, energies.softmax(0))
        # A long step could put all the mass on one node, which leaves no curvature to come back by.
        lengths = direction.new_tensor(_LENGTHS) / mismatch.clamp(min=1)
        duals = (energies + lengths[:, None] * (centered @ direction)).logsumexp(1)
        choice = torch.cat([duals[:1] - 1e-13, duals[1:]]).argmin()[None]  # the full step wins a tie within rounding
        entropy = duals.gather(0, choice)[0]
        multipliers = state.params.multipliers + lengths.gather(0, choice) * direction
        params = state.params._replace(multipliers=multipliers, entropy=entropy)
        return State(params, ()), {"entropy": entropy, "mismatch": mismatch}

    return Algorithm(init, step, description=_describe.call("max_entropy", model.features))


def fit(model: Model, moments: Any = None) -> Params:
    """The params at which the features have the means `moments`, or a `NoSolutionError`."""
    if (moments is None) != (model.features is None):
        raise ValueError("`moments` must hold the mean of each of the model's `features`; give both or neither")
    refuse_transforms(moments)
    target = _target(model, 0 if moments is None else moments)
    params = _search(model, model.support, target) if isinstance(model.support, Interval) else _solve(model, target, ())
    rounding = torch.finfo(torch.float64).eps * (params.multipliers * target).abs().sum()
    if not (dual.mismatch(model, params) < 1e-2 and rounding < 1e-2):
        raise NoSolutionError(
            f"found no distribution on the support with `moments` {target.tolist()}; check that they are "
            "possible together (E[x²] must exceed E[x]²), and centre features that have a large offset"
        )
    return params


def _target(model: Model, moments: Any) -> Tensor:
    """`moments` as a checked float64 vector, on their own device or that of the support."""
    device = next((x.device for x in (moments, model.support) if isinstance(x, Tensor) and not x.is_cpu), None)
    values = moments.to_numpy().tolist() if hasattr(moments, "iloc") else moments
    return as_array(torch.as_tensor(values, dtype=torch.float64, device=device).reshape(-1), "moments")


def _search(model: Model, support: Interval, moments: Tensor) -> Params:
    """Solve on nodes that are moved until they hold the tails and resolve the bulk."""
    # A feature is above its mean in places and below it in others, so the mass is about where it crosses.
    survey = support.survey(moments.device)
    surveyed, log_widths = dual.table(model, dual.flat(moments, survey))
    usable = log_widths.isfinite()
    crossings = ((surveyed > 0).diff(dim=0) & (usable[1:] & usable[:-1])[:, None]).nonzero()[:, 0]
    window, factors = support.around((crossings + 1).double() / CELLS), list(_WIDENINGS)
    for _ in range(4):
        params = _solve(model, moments, window)
        while not support.bounded and factors and dual.share_of_ends(model, params) > 1e-12:
            params = _solve(model, moments, support.widened(params.window, factors.pop(0)))
        if dual.share_of_ends(model, params) > 1e-6 or dual.mismatch(model, params) < 1e-9:
            break
        window = focused(params.window, dual.masses(model, params)[1])

    # Beyond the nodes the density must not rise again, but for a multiplier that is zero within rounding.
    x, far = support.nodes(params.window)[0], support.nodes(survey)[0]
    beyond = usable & ((far < x.min()) | (far > x.max()))
    centered, mass = dual.masses(model, params)
    significant = params.multipliers.abs() * (mass @ centered.abs()) > 1e-7
    for multipliers in params.multipliers, params.multipliers * significant:
        lost = (surveyed @ multipliers + log_widths - params.entropy)[beyond].exp().sum()
        if lost < 1e-6 and dual.share_of_ends(model, params) <= 1e-6:
            return params._replace(multipliers=multipliers)
    raise NoSolutionError(
        f"no distribution with `moments` {moments.tolist()} has the greatest entropy, or none has them: "
        "the mass escapes to an end of the support; change the support or the constraints"
    )


def _solve(model: Model, moments: Tensor, window: Any) -> Params:
    start, stop = dual.flat(moments, window), plateau("entropy", "min", tol=1e-13, patience=3)
    run = api.fit(random.key(0), algorithm(model), moments[None], params=start, steps=300, stop=stop, progress=False)
    return run.params
