"""The self-organising map (Kohonen, 1982): prototypes on a grid, where neighbours learn together.

With c(x) the unit nearest to x, and h(c, j) = exp(−(grid distance from c to j)² / 2·radius²):

    batch:   mⱼ ← Σᵢ h(c(xᵢ), j)·xᵢ / Σᵢ h(c(xᵢ), j)
    online:  mⱼ ← mⱼ + rate·h(c(x), j)·(x − mⱼ)

The metrics are "quantization_error" and "distortion", per row. Params are always float64.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, _describe, objectives, optim, random
from fnunsup._numerics import Scalar, concatenated, safe_sqrt
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.models import _som_grid as grid
from fnunsup.models._shared.restarts import best_restart
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

RADIUS = 0.75


@summarized
class Params(NamedTuple):
    prototypes: Float[Tensor, "height width features"]


def assign(params: Params, x: Any) -> Int[Tensor, " rows"]:
    """Each row's nearest unit, numbered line by line."""
    units = params.prototypes.flatten(0, 1)
    return _by_blocks(params, x, lambda block: objectives.nearest_center(units, block))


def transform(params: Params, x: Any) -> Int[Tensor, "rows 2"]:
    """The line and column of each row's nearest unit."""
    return grid.position(assign(params, x), params.prototypes.shape[1])


def quantization_error(params: Params, x: Any) -> Tensor:
    """Each row's distance to its nearest prototype."""
    units = params.prototypes.flatten(0, 1).double()
    return _by_blocks(params, x, lambda block: safe_sqrt(objectives.kmeans_j(units, block)))


def topographic_error(params: Params, x: Any) -> Tensor:
    """1 for each row whose two nearest units share neither an edge nor a corner, and 0 for the others."""
    units = params.prototypes.flatten(0, 1).double()

    def errors(block: Tensor) -> Tensor:
        nearest = torch.cdist(block - units[0], units - units[0]).topk(2, largest=False).indices
        first, second = grid.position(nearest, params.prototypes.shape[1]).unbind(1)
        return (first - second).abs().amax(1) > 1

    return _by_blocks(params, x, errors).double()


def distortion(params: Params, x: Any, radius: Scalar = RADIUS) -> Tensor:
    """Each row's squared distance to the prototypes, averaged with the weights h(c(x), j). A twist raises it."""
    _checks.within("radius", radius, 0, open_low=True)
    means, spreads = grid.neighborhoods(params.prototypes.double(), radius)

    def distortions(block: Tensor) -> Tensor:
        unit = objectives.nearest_center(params.prototypes.flatten(0, 1), block)
        return (block - means[unit]).square().sum(1) + spreads[unit]

    return _by_blocks(params, x, distortions)


def u_matrix(params: Params) -> Float[Tensor, "height width"]:
    """Each prototype's mean distance to the up to four that share an edge with it. Ridges part clusters."""

    def around(down: Tensor, across: Tensor) -> Tensor:
        return F.pad(down, (0, 0, 0, 1)) + F.pad(down, (0, 0, 1, 0)) + F.pad(across, (0, 1)) + F.pad(across, (1, 0))

    gaps = [params.prototypes.double().diff(dim=axis).norm(dim=2) for axis in (0, 1)]
    return around(*gaps) / around(*map(torch.ones_like, gaps))


@_columns.fitted_on("x")
def pca_start(x: Any, shape: Sequence[int]) -> Params:
    """A flat grid through the mean, out to one standard deviation along the first two principal axes.

    The first axis goes along the longer side, or down the lines of a square.
    """
    x, (height, width) = as_matrix(x), grid.checked(shape)
    _check_size(x, height, width)
    return Params(grid.on_principal_plane(x, height, width))


def algorithm(
    shape: Sequence[int], *, radius: Rate = RADIUS, anneal: Scalar = 50, rate: Rate | None = None, init: str = "pca"
) -> Algorithm:
    """The batch map of `shape` (height, width), or with a `rate` the online map, from "pca" or "random" rows.

    The radius shrinks geometrically from half the longer side to `radius` over `anneal` steps; or `radius`
    is a schedule. Online, the pulls of a minibatch's rows add up, but never past their weighted mean.
    """
    height, width = grid.checked(shape)
    _checks.choice("init", init, ("pca", "random"))
    _checks.within("anneal", anneal, 0)
    if not callable(radius):
        _checks.within("radius", radius, 0, open_low=True)
    _checks.rate(rate)

    def radius_at(count: Tensor) -> Scalar:
        if callable(radius):
            return radius(count)
        done = optim.linear(0, 1, anneal)(count)
        return (max(height, width) / 2) ** (1 - done) * radius**done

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
        hits, pulls, info = grid.tally(prototypes, x.split(_block_rows(state.params)), sigma)
        # Σᵢ h·(xᵢ − mⱼ), from the pulls Σ(xᵢ − m_c) of each unit, about an origin so that no offset cancels.
        shifted = prototypes - prototypes[0, 0]
        weights = grid.smoothed(hits, sigma)
        pulls = grid.smoothed(pulls + hits * shifted, sigma) - weights * shifted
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
    """The map with the least distortion of all restarts; online if there is a `batch_size`.

    The radius shrinks during the first quarter of `steps`, or online the first half, and the run then stops
    once the distortion falls by less than the share `tol`. Batch maps from "pca" are all alike, so restart
    those from "random".
    """
    x, (height, width) = as_matrix(x).detach(), grid.checked(shape)
    _checks.within("radius", radius, 0, open_low=True)
    if batch_size is None:
        steps = 200 if steps is None else _checks.count("steps", steps)
        anneal, rate, every = steps // 4, None, 1
    else:
        size = _checks.count("batch_size", batch_size)
        steps = max(400, 200 * height * width // size) if steps is None else _checks.count("steps", steps)
        anneal, every = steps // 2, max(1, steps // 40)
        rate = optim.cosine(0.5, anneal, end=0.02)
    return best_restart(
        key,
        algorithm(shape, radius=radius, anneal=anneal, rate=rate, init=init),
        x,
        restarts=restarts,
        steps=steps,
        stop=plateau("distortion", "min", tol=tol, relative=True, patience=3, after=anneal),
        score=lambda params: distortion(params, x, radius).sum(),
        batch_size=batch_size,
        every=every,
    )


def _check_size(x: Tensor, height: int, width: int) -> None:
    numbers = 8 * height * width * x.shape[1] + 2 * max(height, width) ** 2
    what = f"a map of {height:,} × {width:,} units and {x.shape[1]:,} features"
    check_room(numbers, x.device, what, "make `shape` smaller, or reduce the features with PCA")


def _block_rows(params: Params) -> int:
    """As many rows as keep both them and their distances to all units small."""
    height, width, features = params.prototypes.shape
    return max(1, (1 << 20) // max(height * width, features))


@_columns.matched("params", "x")
def _by_blocks(params: Params, x: Any, fn: Callable[[Tensor], Tensor]) -> Tensor:
    x = as_matrix(x, features=params.prototypes.shape[2])
    return concatenated((fn(block.double()) for block in x.split(_block_rows(params))), len(x))
