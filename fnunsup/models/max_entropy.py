"""The distribution of greatest entropy whose features T have given means m (Jaynes, 1957).

It is p(x) = exp(λ·(T(x) − m) − H), where λ minimises the convex dual H(λ) = log ∫ exp(λ·(T − m)) dx,
whose minimum is the entropy. The metric "entropy" is that dual, and "mismatch" is how far the means
are from m, in standard deviations. Params are always float64.

>>> die = discrete(lambda x: x, torch.arange(1, 7))
>>> log_prob(die, fit(die, 4.5), torch.tensor([1, 6])).exp()
tensor([0.0544, 0.3475], dtype=torch.float64)
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import map_rows
from fnunsup.data.arrays import as_array, as_matrix
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

_CELLS = 4096  # of the quadrature
_EDGE = 700.0  # nodes come within exp(−700) of a finite end
_LENGTHS = (1, 2, 0, *(2.0**-k for k in (1, 2, 3, 4, 6, 8, 12, 16, 24)))  # of Newton's step, for the line search
_WIDENINGS = (3, 3, 3, 1e2, 1e6, 1e20)  # of the window, slowly at first: light tails are ill-conditioned far out

Features: TypeAlias = Callable[[Tensor], Any]


class Interval(NamedTuple):
    """The support of a density of one variable. Either end may be infinite."""

    low: float
    high: float

    @property
    def bounded(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)


class Window(NamedTuple):
    """Where the quadrature on an `Interval` has its nodes.

    The interval is mapped to the whole line, y, by a logarithm at each finite end. From `start` to `end` the nodes are
    evenly spaced in asinh((y − center) / scale), so they resolve the bulk, long tails and a pole at an end.
    """

    start: Tensor
    end: Tensor
    center: Tensor
    scale: Tensor


class Model(NamedTuple):
    """The features and the support. `continuous` and `discrete` make one."""

    features: Features | None
    support: Interval | Tensor


@summarized
class Params(NamedTuple):
    """The multipliers λ, the moments m, the entropy H in nats, and where the quadrature has its nodes."""

    multipliers: Tensor
    moments: Tensor
    entropy: Tensor
    window: Any  # a `Window`, or () for a discrete model


class NoSolutionError(ValueError):
    """No distribution has these moments, or none of those that do has the greatest entropy."""


def continuous(features: Features | None = None, low: float = -math.inf, high: float = math.inf) -> Model:
    """The model of densities of one variable.

    Args:
        features: A function from values of x to [rows, features] or to a list of columns, as in
            `lambda x: [x, x**2]`. None sets no constraint.
        low, high: The ends of the support.
    """
    if not low < high:
        raise ValueError(f"`low` must be below `high`, but they are {low} and {high}")
    return Model(features, Interval(float(low), float(high)))


@_columns.fitted_on("points")
def discrete(features: Features | None, points: Any) -> Model:
    """The model of distributions on a finite set.

    Args:
        features: As in `continuous`.
        points: The support: distinct numbers, or distinct rows.
    """
    points = as_array(points, "points").double()
    if len(points.unique(dim=0)) < len(points):
        raise ValueError("`points` repeats a point, which would count it twice; list each once")
    return Model(features, points)


@_columns.matched("model", "x")
def log_prob(model: Model, params: Params, x: Any) -> Tensor:
    """log p(x) for each row, which is −∞ outside the support.

    Args:
        x: Numbers, or rows like those of the support.
    """
    x, support = as_array(x, "x").double(), model.support
    shape = () if isinstance(support, Interval) else support.shape[1:]
    x = x[:, 0] if not shape and x.shape[1:] == (1,) else x
    if x.shape[1:] != shape:
        raise ValueError(f"`x` must have shape {('rows', *shape)}, not {tuple(x.shape)}")
    values = (_feature_values(model, x) - params.moments) @ params.multipliers - params.entropy
    if isinstance(support, Interval):
        return torch.where((x >= support.low) & (x <= support.high), values, -torch.inf)
    # In float32, so that 0.1 is the same point in either precision.
    points, rows = support.to(x.device).float().reshape(len(support), -1), x.float().reshape(len(x), -1)
    inside = map_rows(lambda block: (block[:, None] == points).all(2).any(1), rows, (1 << 22) // points.numel())
    return torch.where(inside, values, -torch.inf)


def sample(model: Model, params: Params, key: Key, n: int) -> Tensor:
    """Draws from the distribution. On an interval they follow the density to within a cell of the quadrature.

    Args:
        n: The number of draws.
    """
    n, (cell_key, place_key) = _checks.count("n", n, 0), random.split(on_device_of(key, params))
    cumulative = _masses(model, params)[1].cumsum(0)
    cells = torch.searchsorted(cumulative[:-1], random.uniform(cell_key, (n,), dtype=torch.float64))
    if not isinstance(model.support, Interval):
        return model.support.to(cells.device)[cells]
    positions = (cells + random.uniform(place_key, (n,), dtype=torch.float64)) / _CELLS
    return _place(model.support, params.window, positions)[0]


def algorithm(model: Model) -> Algorithm:
    """Newton's method on the dual, at fixed nodes. The data are rows of features, whose mean is m; one row will do.

    An unbounded support needs starting params, such as those from `fit`, which searches for the nodes.

    >>> import fnunsup as fu
    >>> coin = discrete(lambda x: x, torch.tensor([0, 1]))
    >>> run = fu.fit(fu.random.key(0), algorithm(coin), torch.tensor([[0.8]]), steps=5, progress=False)
    >>> round(float(run.params.multipliers.exp()), 3)  # the odds
    4.0
    """

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        moments, support = as_matrix(data, "data").double().mean(0), model.support
        if params is not None:
            return State(params._replace(moments=moments), ())
        if isinstance(support, Interval) and not support.bounded:
            raise ValueError("on an unbounded support the nodes must be searched for; use max_entropy.fit, or bound it")
        return State(_uniform(moments, _survey(support, moments.device) if isinstance(support, Interval) else ()), ())

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        centered, log_widths = _node_table(model, state.params)
        energies = centered @ state.params.multipliers + log_widths
        direction, mismatch = _newton(centered, energies.softmax(0))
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
    """The params at which the features have the given means, or a `NoSolutionError`.

    Args:
        moments: The mean of each feature, or None if the model has no features.

    >>> normal = fit(continuous(lambda x: [x, x**2]), [0, 1])
    >>> round(float(normal.multipliers[1]), 6)
    -0.5
    """
    if (moments is None) != (model.features is None):
        raise ValueError("`moments` must hold the mean of each of the model's `features`; give both or neither")
    refuse_transforms(moments)
    target = _target(model, 0 if moments is None else moments)
    params = _search(model, model.support, target) if isinstance(model.support, Interval) else _solve(model, target, ())
    rounding = torch.finfo(torch.float64).eps * (params.multipliers * target).abs().sum()
    if not (_mismatch(model, params) < 1e-2 and rounding < 1e-2):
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
    survey = _survey(support, moments.device)
    surveyed, log_widths = _node_table(model, _uniform(moments, survey))
    usable = log_widths.isfinite()
    crossings = ((surveyed > 0).diff(dim=0) & (usable[1:] & usable[:-1])[:, None]).nonzero()[:, 0]
    window, factors = _window_around(support, (crossings + 1).double() / _CELLS), list(_WIDENINGS)
    for _ in range(4):
        params = _solve(model, moments, window)
        while not support.bounded and factors and _share_of_ends(model, params) > 1e-12:
            params = _solve(model, moments, _widened(support, params.window, factors.pop(0)))
        if _share_of_ends(model, params) > 1e-6 or _mismatch(model, params) < 1e-9:
            break
        window = _focused(params.window, _masses(model, params)[1])

    # Beyond the nodes the density must not rise again, but for a multiplier that is zero within rounding.
    x, far = _nodes(support, params.window)[0], _nodes(support, survey)[0]
    beyond = usable & ((far < x.min()) | (far > x.max()))
    centered, mass = _masses(model, params)
    significant = params.multipliers.abs() * (mass @ centered.abs()) > 1e-7
    for multipliers in params.multipliers, params.multipliers * significant:
        lost = (surveyed @ multipliers + log_widths - params.entropy)[beyond].exp().sum()
        if lost < 1e-6 and _share_of_ends(model, params) <= 1e-6:
            return params._replace(multipliers=multipliers)
    raise NoSolutionError(
        f"no distribution with `moments` {moments.tolist()} has the greatest entropy, or none has them: "
        "the mass escapes to an end of the support; change the support or the constraints"
    )


def _solve(model: Model, moments: Tensor, window: Any) -> Params:
    start, stop = _uniform(moments, window), plateau("entropy", "min", tol=1e-13, patience=3)
    run = api.fit(
        random.key(0), algorithm(model), moments[None], params=start, steps=300, stop=stop, progress="delayed"
    )
    return run.params


# The dual, as sums over the nodes of the quadrature or the points of a discrete support.


def _uniform(moments: Tensor, window: Any) -> Params:
    """The params with λ = 0, from which every solve starts."""
    return Params(torch.zeros_like(moments), moments, moments.new_zeros(()), window)


def _feature_values(model: Model, x: Tensor) -> Tensor:
    if model.features is None:
        return x.new_zeros(len(x), 1)  # a constraint that every distribution meets
    values = model.features(x)
    values = torch.stack([column.double() for column in values], -1) if isinstance(values, list | tuple) else values
    if values.shape[:1] != x.shape[:1] or values.ndim > 2:
        raise ValueError(f"`features` must give [rows, features] or a list of columns, not {tuple(values.shape)}")
    return values.reshape(len(x), -1).double()


def _node_table(model: Model, params: Params, cells: int = _CELLS) -> tuple[Tensor, Tensor]:
    """T − m at each node, and the logarithm of the width that the node stands for."""
    support = model.support
    if isinstance(support, Interval):
        x, log_widths = _nodes(support, Window(*params.window), cells)
    else:
        x, log_widths = support.to(params.moments.device), params.moments.new_zeros(len(support))
    values = _feature_values(model, x)
    if values.shape[1] != len(params.moments):
        raise ValueError(f"`features` gives {values.shape[1]} values, but `moments` has {len(params.moments)}")
    if _checks.anywhere(values.isnan().any(1) & x.isfinite().reshape(len(x), -1).all(1)):
        raise ValueError("`features` gives NaN on the support; narrow the support to where they are defined")
    usable = (values.abs() < 1e150).all(1)  # others have overflowed, or have been rounded onto a pole at an end
    return torch.where(usable[:, None], values - params.moments, 0), torch.where(usable, log_widths, -torch.inf)


def _masses(model: Model, params: Params, cells: int = _CELLS) -> tuple[Tensor, Tensor]:
    """T − m at each node, and the node's probability."""
    centered, log_widths = _node_table(model, params, cells)
    return centered, (centered @ params.multipliers + log_widths).softmax(0)


def _newton(centered: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's direction for λ, and the mismatch."""
    sizes = (mass @ centered.square()).sqrt()
    sizes = torch.where(sizes > 0, sizes, 1)
    residual = mass @ centered / sizes
    # The covariance's factor, not the covariance, which would square the condition number.
    spread = (mass.sqrt()[:, None] * (centered / sizes - residual)).nan_to_num(0, 0, 0)
    _, deviations, axes = torch.linalg.svd(spread, full_matrices=False)
    inverse = torch.where(deviations > 1e-11, 1 / deviations, 0)  # a redundant feature adds no direction
    whitened = axes @ residual * inverse
    return -(whitened * inverse) @ axes / sizes, torch.maximum(whitened.norm(), residual.abs().max())


def _mismatch(model: Model, params: Params) -> float:
    """The mismatch on other nodes than the fit's, which exposes a solution that holds only on its own nodes."""
    return float(_newton(*_masses(model, params, 3 * _CELLS + 1))[1])


def _share_of_ends(model: Model, params: Params) -> float:
    """The most that the first or last usable node adds to the mass, or to any moment."""
    centered, log_widths = _node_table(model, params)
    mass = (centered @ params.multipliers + log_widths).softmax(0)[:, None]
    shares = torch.cat([mass, mass * centered.abs()], 1)[log_widths.isfinite()]
    return float((shares[[0, -1]] / shares.sum(0)).nan_to_num().max())


# The quadrature on an interval, which works in any units.


def _survey(support: Interval, device: torch.device | None) -> Window:
    """A window that covers a bounded interval, or else every order of magnitude, thinly."""
    whole_line = math.isinf(support.low) and math.isinf(support.high)
    numbers = (-1e30, 1e30, 0, 1e-30) if whole_line else (-_EDGE, _EDGE if support.bounded else 70, 0, 1)
    return Window(*torch.tensor(numbers, dtype=torch.float64, device=device))


def _window_around(support: Interval, positions: Tensor) -> Window:
    """A window on the part of the survey that is at these `positions`."""
    survey = _survey(support, positions.device)
    y = _on_line(survey, positions)[0] if len(positions) else survey.center[None]
    center = y.quantile(0.5)
    if support.bounded:
        return survey._replace(center=center)
    if math.isfinite(support.low) or math.isfinite(support.high):
        return survey._replace(center=center, end=y.max() + math.log(4))
    spread = float((y - center).abs().max()) or 1.0
    return Window(center - 4 * spread, center + 4 * spread, center, center.new_tensor(spread / 10))


def _widened(support: Interval, window: Window, factor: float) -> Window:
    """The window with each infinite end `factor` times as far away."""
    start, end, center, _ = window
    if math.isfinite(support.low) or math.isfinite(support.high):
        return window._replace(end=end + math.log(factor))
    return window._replace(start=center + factor * (start - center), end=center + factor * (end - center))


def _place(support: Interval, window: Window, position: Tensor) -> tuple[Tensor, Tensor]:
    """The x at each `position` from 0 to 1 across the window, and log |dx / dposition|."""
    y, log_slope = _on_line(window, position)
    low, high = support
    if support.bounded:
        x = torch.where(y < 0, low + (high - low) * y.sigmoid(), high - (high - low) * (-y).sigmoid())
        return x, log_slope + math.log(high - low) - y.abs() - 2 * (-y.abs()).exp().log1p()
    if math.isfinite(low) or math.isfinite(high):
        return low + y.exp() if math.isfinite(low) else high - y.exp(), log_slope + y
    return y, log_slope


def _nodes(support: Interval, window: Window, cells: int = _CELLS) -> tuple[Tensor, Tensor]:
    """The middle of each cell, and the logarithm of its width."""
    position = (torch.arange(cells, dtype=torch.float64, device=window.start.device) + 0.5) / cells
    x, log_slope = _place(support, window, position)
    return x, log_slope - math.log(cells)


def _focused(window: Window, mass: Tensor) -> Window:
    """The window with its nodes densest between the quartiles of a distribution that has this `mass` in its cells."""
    cells = torch.searchsorted(mass.cumsum(0), mass.new_tensor([0.25, 0.5, 0.75]))
    lower, center, upper = _on_line(window, (cells + mass.new_tensor([0, 0.5, 1])) / len(mass))[0]
    return window._replace(center=center, scale=upper - lower)


def _on_line(window: Window, position: Tensor) -> tuple[Tensor, Tensor]:
    """The y at each `position` from 0 to 1 across the window, and log dy / dposition."""
    start, end, center, scale = window
    first, last = ((start - center) / scale).asinh(), ((end - center) / scale).asinh()
    u = first + (last - first) * position
    return center + scale * u.sinh(), (scale * (last - first) * u.cosh()).log()
