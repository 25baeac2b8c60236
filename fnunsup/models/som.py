"""The self-organising map (Kohonen, 1982): prototypes on a grid, where neighbours learn together.

With c(x) the unit nearest to x, and h(c, j) = exp(−(grid distance from c to j)² / 2·radius²):

    batch:   mⱼ ← Σᵢ h(c(xᵢ), j)·xᵢ / Σᵢ h(c(xᵢ), j)
    online:  mⱼ ← mⱼ + rate·h(c(x), j)·(x − mⱼ)

The metrics are "quantization_error" and "distortion", per row. Params are always float64.

>>> x = torch.linspace(0, 1, 40)[:, None]
>>> assign(fit(random.key(0), x, (1, 4), steps=40), x[::13]).tolist()
[0, 1, 2, 3]
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, _describe, objectives, optim, random
from fnunsup._numerics import Scalar, concatenated, map_rows, numeric, running_sum, safe_sqrt, sum_by
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_moments
from fnunsup.models import pca
from fnunsup.models._shared import racing
from fnunsup.models._shared.restarts import best_restart, refuse_transforms
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

RADIUS = 0.75


@summarized
class Params(NamedTuple):
    """The prototype of each unit of the grid."""

    prototypes: Float[Tensor, "height width features"]


def assign(params: Params, x: Any) -> Int[Tensor, " rows"]:
    """Each row's nearest unit, numbered line by line.

    Args:
        x: Rows, [rows, features].
    """
    units = params.prototypes.flatten(0, 1)
    return _per_row(params, x, lambda block: objectives.nearest_center(units, block))


def transform(params: Params, x: Any) -> Int[Tensor, "rows 2"]:
    """The line and column of each row's nearest unit.

    Args:
        x: Rows, [rows, features].
    """
    return _position(assign(params, x), params.prototypes.shape[1])


def quantization_error(params: Params, x: Any) -> Tensor:
    """Each row's distance to its nearest prototype.

    Args:
        x: Rows, [rows, features].
    """
    units = params.prototypes.flatten(0, 1).double()
    return _per_row(params, x, lambda block: safe_sqrt(objectives.kmeans_j(units, block)))


def topographic_error(params: Params, x: Any) -> Tensor:
    """1 for each row whose two nearest units share neither an edge nor a corner, and 0 for the others.

    Args:
        x: Rows, [rows, features].
    """
    units = params.prototypes.flatten(0, 1).double()

    def errors(block: Tensor) -> Tensor:
        nearest = torch.cdist(block - units[0], units - units[0]).topk(2, largest=False).indices
        first, second = _position(nearest, params.prototypes.shape[1]).unbind(1)
        return (first - second).abs().amax(1) > 1

    return _per_row(params, x, errors).double()


def distortion(params: Params, x: Any, radius: Scalar = RADIUS) -> Tensor:
    """Each row's squared distance to the prototypes, averaged with the weights h(c(x), j). A twisted map has more.

    Args:
        x: Rows, [rows, features].
        radius: The width of h, in units of the grid.
    """
    _checks.within("radius", radius, 0, open_low=True)
    means, spreads = _neighborhoods(params.prototypes.double(), radius)

    def distortions(block: Tensor) -> Tensor:
        unit = objectives.nearest_center(params.prototypes.flatten(0, 1), block)
        return (block - means[unit]).square().sum(1) + spreads[unit]

    return _per_row(params, x, distortions)


def u_matrix(params: Params) -> Float[Tensor, "height width"]:
    """Each prototype's mean distance to the up to four that share an edge with it. Ridges separate clusters."""

    def around(down: Tensor, across: Tensor) -> Tensor:
        return F.pad(down, (0, 0, 0, 1)) + F.pad(down, (0, 0, 1, 0)) + F.pad(across, (0, 1)) + F.pad(across, (1, 0))

    gaps = [params.prototypes.double().diff(dim=axis).norm(dim=2) for axis in (0, 1)]
    return around(*gaps) / around(*map(torch.ones_like, gaps))


@_columns.fitted_on("x")
def pca_start(x: Any, shape: Sequence[int]) -> Params:
    """A flat grid through the mean, out to one standard deviation along the first two principal axes.

    The first axis goes along the longer side, or down the lines of a square.

    Args:
        x: Rows, [rows, features].
        shape: The grid's (height, width).
    """
    x, (height, width) = as_matrix(x), _checked_shape(shape)
    _check_size(x, height, width)
    mean, components, variances = pca.fit(x, min(2, x.shape[1]))
    axes = components * (variances[:, None] * (1 - 1 / len(x))).sqrt()
    # Units that start equal stay equal, so on a line of data the short side fills the gaps of the long one.
    flat = len(axes) == 1 or axes[1].norm() <= 1e-6 * axes[0].norm()
    second = torch.where(torch.as_tensor(flat, device=x.device), axes[0] / max(height, width), axes[-1])
    down, across = (axes[0], second) if height >= width else (second, axes[0])
    lines, columns = (
        (2 * torch.arange(n, dtype=mean.dtype, device=mean.device) - (n - 1)) / max(1, n - 1) for n in (height, width)
    )
    return Params(mean + lines[:, None, None] * down + columns[:, None] * across)


def algorithm(
    shape: Sequence[int], *, radius: Rate = RADIUS, anneal: Scalar = 50, rate: Rate | None = None, init: str = "pca"
) -> Algorithm:
    """The batch map, or with a `rate` the online map.

    Online, the pulls of a minibatch's rows add up, but never move a prototype past their weighted mean.

    Args:
        shape: The grid's (height, width), or (1, n) for a chain.
        radius: The final width of h, in units of the grid; or a schedule, which replaces the annealing.
        anneal: The steps over which the radius shrinks geometrically from half the longer side to `radius`.
        rate: The online learning rate, a number in (0, 1] or a schedule.
        init: "pca" starts from `pca_start`, and "random" from random rows.

    >>> import fnunsup as fu
    >>> x = fu.random.uniform(fu.random.key(0), (100, 2))
    >>> run = fu.fit(fu.random.key(1), algorithm((3, 4), rate=0.1), x, steps=10, batch_size=10, progress=False)
    >>> run.params.prototypes.shape
    torch.Size([3, 4, 2])
    """
    height, width = _checked_shape(shape)
    _checks.choice("init", init, ("pca", "random"))
    _checks.within("anneal", anneal, 0)
    if not callable(radius):
        _checks.within("radius", radius, 0, open_low=True)
    _checks.rate(rate)

    def radius_at(count: Tensor) -> Scalar:
        if callable(radius):
            return radius(count)
        return _annealed(shape, radius, optim.linear(0, 1, anneal)(count))

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        x = as_matrix(data, "data")
        _check_size(x, height, width)
        if params is None and init == "pca":
            params = pca_start(x, shape)
        elif params is None:
            params = Params(x[random.randint(key, (height, width), 0, len(x))])
        if params.prototypes.shape != (wanted := (height, width, x.shape[1])):
            raise ValueError(f"`params` has shape {tuple(params.prototypes.shape)}, but `shape` and data give {wanted}")
        # The row count is kept as a shape, so that `step` can check it without reading a value.
        rows = torch.empty(len(x) if rate is None else 0, 0, device=key.device)
        return State(Params(params.prototypes.double()), {"count": torch.zeros_like(key), "rows": rows})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        (prototypes,), carry = state
        if rate is None:
            _checks.all_rows(len(x), len(carry["rows"]), "give it a `rate` to learn online")
        sigma = radius_at(carry["count"])
        hits, pulls, info = _tally(prototypes, x.split(_block_rows(state.params)), sigma)
        # Σᵢ h·(xᵢ − mⱼ), from the pulls Σ(xᵢ − m_c) of each unit, about an origin so that no offset cancels.
        shifted = prototypes - prototypes[0, 0]
        weights = _smoothed(hits, sigma)
        pulls = _smoothed(pulls + hits * shifted, sigma) - weights * shifted
        least = 1e-200 if rate is None else 1 / value_at(rate, carry["count"])
        moved = prototypes + pulls / torch.maximum(weights, least + torch.zeros_like(weights))
        return State(Params(moved), {**carry, "count": carry["count"] + 1}), info

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        return {"quantization_error": quantization_error(params, x), "topographic_error": topographic_error(params, x)}

    description = _describe.call("som", shape, radius=radius, anneal=anneal, rate=rate, init=init)
    return Algorithm(start, step, evaluate, description)


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    shape: Sequence[int],
    *,
    radius: float = RADIUS,
    batch_size: int | None = None,
    restarts: int = 1,
    init: str = "pca",
    steps: int | None = None,
    tol: float = 1e-5,
) -> Params:
    """The map with the least distortion of all restarts.

    Args:
        x: Rows, [rows, features].
        shape, radius, init: As in `algorithm`, but `radius` is a number.
        batch_size: With one, the map learns online from minibatches.
        restarts: The number of runs. Batch maps from "pca" are all alike, so restart those from "random".
        steps: The most steps of a run. By default it is 200, and online 200 rows for each unit but at least 400
            steps. The radius shrinks during the first quarter of them, or online the first half.
        tol: After that, a run has converged when the distortion stops falling by more than this share.

    >>> x = random.uniform(random.key(0), (100, 2))
    >>> u_matrix(fit(random.key(1), x, (3, 4), steps=60)).shape
    torch.Size([3, 4])
    """
    x, (height, width) = as_matrix(x).detach(), _checked_shape(shape)
    _checks.within("radius", radius, 0, open_low=True)
    if batch_size is None:
        steps = 200 if steps is None else _checks.count("steps", steps)
        anneal, rate, every = steps // 4, None, 1
    else:
        size = _checks.count("batch_size", batch_size)
        steps = max(400, 200 * height * width // size) if steps is None else _checks.count("steps", steps)
        anneal, every = steps // 2, max(1, steps // 40)
        rate = optim.cosine(0.5, anneal, end=0.02)
    method = algorithm(shape, radius=radius, anneal=anneal, rate=rate, init=init)
    stop = plateau("distortion", "min", tol=tol, relative=True, patience=3, after=anneal)
    if batch_size is None and _checks.count("restarts", restarts) == 1:
        refuse_transforms(x)
        rules = _batch_rules(method, x, (height, width), radius, anneal)
        return Params(racing.winner(on_device_of(key, x), rules, restarts=1, steps=steps, stop=stop)[0])
    return best_restart(
        key,
        method,
        x,
        restarts=restarts,
        steps=steps,
        stop=stop,
        score=lambda params: distortion(params, x, radius).sum(),
        batch_size=batch_size,
        every=every,
        alone=True,
    )


def _batch_rules(method: Algorithm, x: Tensor, shape: tuple[int, int], radius: float, anneal: int) -> racing.Rules:
    """The batch steps of `method` for a single run, computed faster from just the sum of each unit's rows.

    The state is the prototypes and the count of steps, and the metric is minus the total distortion.
    """
    _check_size(x, *shape)
    origin, variances = column_moments(x)
    squares, cells = float(variances.sum()) * len(x), (*shape, x.shape[1] + 1)
    lines = (torch.arange(n, dtype=torch.float64, device=x.device) for n in shape)
    exponents = [-0.5 * (i[:, None] - i).square() for i in lines]

    def start(keys: Key) -> tuple[Tensor, Tensor]:
        params, carry = method.init(keys[0], x)
        return params.prototypes[None], carry["count"][None]

    @torch.inference_mode()
    def step(state: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
        (prototypes,), count = state
        done = min(1, int(count) / anneal) if anneal else 1
        down, across = ((own / _annealed(shape, radius, done) ** 2).exp() for own in exponents)
        units, shifted = prototypes.flatten(0, 1), prototypes - origin
        totals = running_sum(
            sum_by(objectives.nearest_center(units, block), F.pad(block - origin, (0, 1), value=1), len(units))
            for block in map(numeric, x.split(_block_rows(Params(prototypes))))
        ).view(shape[0], -1)
        sums, weights = (across @ (down @ totals).view(cells)).tensor_split([-1], 2)
        moved = prototypes.addcdiv(sums.addcmul(weights, shifted, value=-1), weights.clamp(min=1e-200))
        if int(count) + 1 < anneal:
            return (moved[None], count + 1), count.new_zeros(1)  # `stop` does not look yet
        sums, weights = ((across / across.sum(0)) @ ((down / down.sum(0)) @ totals).view(cells)).tensor_split([-1], 2)
        return (moved[None], count + 1), (shifted * (2 * sums - weights * shifted)).sum()[None] - squares

    return racing.Rules(start, step, None, None, math.prod(cells))


def _annealed(shape: Sequence[int], radius: Scalar, done: Scalar) -> Scalar:
    return (max(shape) / 2) ** (1 - done) * radius**done


def _tally(prototypes: Tensor, blocks: Sequence[Tensor], radius: Scalar) -> tuple[Tensor, Tensor, Info]:
    """The number of rows that each unit wins, the sum of their differences from it, and the metrics."""
    units = prototypes.flatten(0, 1)
    means, spreads = _neighborhoods(prototypes, radius)
    hits, pulls = torch.zeros_like(units[:, 0]), torch.zeros_like(units)

    def tallied(block: Tensor) -> Info:
        nonlocal hits, pulls
        winners = objectives.nearest_center(units, block)
        differences = block - units[winners]
        hits = hits + sum_by(winners, torch.ones_like(differences[:, 0]), len(units))
        pulls = pulls + sum_by(winners, differences, len(units))
        return {
            "quantization_error": safe_sqrt(differences.square().sum(1)),
            "distortion": (block - means[winners]).square().sum(1) + spreads[winners],
        }

    info = concatenated((tallied(block.double()) for block in blocks), sum(map(len, blocks)))
    return hits.reshape(*prototypes.shape[:2], 1), pulls.reshape(prototypes.shape), info


def _neighborhoods(prototypes: Tensor, radius: Scalar) -> tuple[Tensor, Tensor]:
    """For each unit, line by line, the weighted mean and total variance of the prototypes around it."""
    shifted = prototypes - prototypes[0, 0]
    weights = _smoothed(torch.ones_like(shifted[..., :1]), radius)
    means = _smoothed(shifted, radius) / weights
    squares = _smoothed(shifted.square().sum(2, keepdim=True), radius) / weights
    return (means + prototypes[0, 0]).flatten(0, 1), (squares[..., 0] - means.square().sum(2)).flatten()


def _smoothed(values: Tensor, radius: Scalar) -> Tensor:
    """Σ_c h(c, j)·values[c] for each unit j, where `values` is [height, width, channels].

    A Gaussian separates by axis, so no units × units table is made.
    """
    sides = [torch.arange(n, dtype=values.dtype, device=values.device) for n in values.shape[:2]]
    down, across = ((-0.5 * ((i[:, None] - i) / radius).square()).exp() for i in sides)
    return across @ (down @ values.flatten(1)).reshape(values.shape)


def _position(units: Tensor, width: int) -> Tensor:
    return torch.stack([units // width, units % width], -1)


@_columns.matched("params", "x")
def _per_row(params: Params, x: Any, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`fn` of the checked rows `x` in float64, a block at a time."""
    x = as_matrix(x, features=params.prototypes.shape[2])
    return map_rows(lambda block: fn(block.double()), x, _block_rows(params))


def _block_rows(params: Params) -> int:
    """As many rows as keep both them and their distances to all units small."""
    height, width, features = params.prototypes.shape
    return max(1, (1 << 20) // max(height * width, features))


def _checked_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 2:
        raise TypeError(f"`shape` must be (height, width), such as (10, 10), or (1, 20) for a chain, not {shape!r}")
    height, width = (_checks.count("shape", side) for side in shape)
    if height * width < 2:
        raise ValueError("`shape` has one unit, but a map needs at least two")
    return height, width


def _check_size(x: Tensor, height: int, width: int) -> None:
    numbers = 8 * height * width * x.shape[1] + 2 * max(height, width) ** 2
    what = f"a map of {height:,} × {width:,} units and {x.shape[1]:,} features"
    check_room(numbers, x.device, what, "make `shape` smaller, or reduce the features with PCA")
