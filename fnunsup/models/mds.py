"""Multidimensional scaling: points whose distances d match a table of dissimilarities δ.

`classical` matches inner products, in closed form. `fit` lowers the metric "stress" by SMACOF (de Leeuw,
1977). Metric stress is √(Σ (d − δ)² / Σ δ²). Non-metric stress uses only the order of δ: it is Kruskal's
(1964) √(Σ (d − d̂)² / Σ d²), where d̂ is the non-decreasing function of δ that is closest to d.

>>> distances = torch.tensor([[0.0, 3.0, 4.0], [3.0, 0.0, 5.0], [4.0, 5.0, 0.0]])
>>> round(float(stress(classical(distances, 2), distances)), 4)
0.0
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import float_dtype, map_rows, row_slices, safe_sqrt, sum_by, widen
from fnunsup._operators import per_run
from fnunsup.data import as_matrix
from fnunsup.data.arrays import column_order, rows_as_columns
from fnunsup.models._shared import manifolds
from fnunsup.models._shared.restarts import Heat, best_restart
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

MAX_ROWS = 10_000
MAX_SMACOF_ROWS = 5_000
_LARGE = 300  # rows, from which `fit` drops the restarts that lag behind
_SLACK = 1e-3  # of the largest distance: what a table computed in float32 may be off by


@summarized
class Params(NamedTuple):
    """A point for each row of the table."""

    embedding: Float[Tensor, "rows k"]


def stress(params: Any, distances: Any, *, metric: bool = True) -> Tensor:
    """The stress of a map, in float64: 0 for a perfect fit.

    Args:
        params: `Params`, or bare coordinates.
        distances: The square table of dissimilarities.
        metric: Compare the values of the dissimilarities, or if False only their order.
    """
    table, y = _symmetric(_checked_table(distances)), _points(params, "params")
    y = manifolds.checked_embedding(y, len(table), y.shape[1], "params")
    if isinstance(params, Params):
        y = y[column_order(_columns.names_of(params), _labels(distances), "params", "distances")]
    return _stress_and_move(y, table, () if metric else _levels(table))[0]


def classical(distances: Any, k: int, *, max_rows: int = MAX_ROWS) -> Float[Tensor, "rows k"]:
    """Coordinates on the principal axes, in closed form. An axis whose eigenvalue is not positive is zero.

    Args:
        distances: A square, symmetric table with a zero diagonal.
        k: The number of axes.
        max_rows: A larger table is refused.

    >>> classical(torch.tensor([[0.0, 4.0], [4.0, 0.0]]), 1).flatten()
    tensor([ 2., -2.])
    """
    table = _checked_table(distances, max_rows)
    return manifolds.classical_scaling(_symmetric(table), k, 4 * torch.finfo(table.dtype).eps).to(table.dtype)


def eigenvalues(distances: Any, *, max_rows: int = MAX_ROWS) -> Float[Tensor, " rows"]:
    """All eigenvalues of classical scaling, falling, in float64.

    Negative ones show that no points in a Euclidean space have these distances.

    Args:
        distances, max_rows: As in `classical`.
    """
    return torch.linalg.eigvalsh(manifolds.gram(_symmetric(_checked_table(distances, max_rows)))).flip(0)


def transform(coordinates: Any, distances: Any, new: Any) -> Float[Tensor, "new k"]:
    """Add points to a map from `classical`.

    Args:
        coordinates: The result of `classical(distances, k)`.
        distances: The table of the old points.
        new: The distances from each new point to the old ones, [new, old].
    """
    y = _points(coordinates, "coordinates")
    table = _checked_table(distances)
    new = as_matrix(_columns.aligned(new, _labels(distances), "new", "distances"), "new")
    if not len(y) == len(table) == new.shape[1] or _checks.anywhere(widen(new) < 0):
        raise ValueError(f"`distances` and `new` need a column of distances ≥ 0 for each of the {len(y)} `coordinates`")
    mean_squares, y = _symmetric(table).square().mean(0), y.double()
    # The formula holds only for classical coordinates, so check that it reproduces a sample of the old points.
    some = slice(None, None, max(1, len(y) // 256))
    error = (manifolds.place_new_points(y, mean_squares, table[some]) - y[some]).abs().max()
    if _checks.anywhere(error > 10 * _SLACK * table.max()):
        raise ValueError(
            "`coordinates` are not those of classical(distances, k), and only such a map takes new points; "
            "for a map from `fit`, fit old and new points together"
        )
    return manifolds.place_new_points(y, mean_squares, new).to(float_dtype(new))


def algorithm(k: int = 2, *, metric: bool = True, max_rows: int = MAX_SMACOF_ROWS) -> Algorithm:
    """SMACOF from random points, on a whole table. The "stress" of a step is that of the params that it returns.

    Args:
        k: The number of coordinates.
        metric: Match the values of the dissimilarities, or if False only their order.
        max_rows: A larger table is refused.

    >>> import fnunsup as fu
    >>> run = fu.fit(fu.random.key(0), algorithm(), 1 - torch.eye(3), steps=30, progress=False)
    >>> round(float(run.history["stress"][-1]), 2)
    0.0
    """
    k = _checks.count("k", k)

    def init(key: Key, distances: Tensor, params: Params | None = None) -> State:
        table = _symmetric(_checked_table(distances, max_rows))
        if params is None:
            y = _random_points(key, table, k)
        else:
            y = manifolds.checked_embedding(params.embedding, len(table), k, "params")
        levels = () if metric else _levels(table)
        return State(Params(y), {"move": _stress_and_move(y, table, levels)[1], "levels": levels})

    def step(key: Key, state: State, distances: Tensor) -> tuple[State, Info]:
        y, levels = state.params.embedding + state.carry["move"], state.carry["levels"]
        _checks.all_rows(len(distances), len(y))
        value, move = _stress_and_move(y, _symmetric(distances), levels)
        return State(Params(y), {"move": move, "levels": levels}), {"stress": value}

    return Algorithm(init, step, description=_describe.call("mds", k, metric=metric))


def fit(
    key: Key,
    distances: Any,
    k: int = 2,
    *,
    metric: bool = True,
    restarts: int = 4,
    steps: int = 1000,
    tol: float = 1e-6,
    max_rows: int = MAX_SMACOF_ROWS,
) -> Params:
    """The map with the least stress of all restarts, on its principal axes.

    Each axis has the sign that makes its largest coordinate positive. The steps are those of `algorithm` with
    momentum. From 300 rows, only the two runs that lead after 30 steps go on.

    Args:
        distances: A square, symmetric table with a zero diagonal.
        k, metric, max_rows: As in `algorithm`.
        restarts: The number of runs. The first starts from classical scaling, and the others from random points.
        steps: The most steps of a run.
        tol: A run has converged when three steps in a row lower the stress by no more than this.

    >>> distances = torch.tensor([[0.0, 3.0, 4.0], [3.0, 0.0, 5.0], [4.0, 5.0, 0.0]])
    >>> torch.pdist(fit(random.key(0), distances).embedding).round().tolist()
    [3.0, 4.0, 5.0]
    """
    given = _checked_table(distances, max_rows).detach()
    table = _symmetric(given)
    best = best_restart(
        key,
        _with_momentum(_checks.count("k", k), metric),
        table,
        restarts=restarts,
        starts=[Params(manifolds.classical_scaling(table, k)), *[None] * (_checks.count("restarts", restarts) - 1)],
        heats=[Heat(30, keep=2)] if len(table) >= _LARGE else [],
        steps=steps,
        stop=plateau("stress", "min", tol=tol, patience=3),
        score="stress",
        chunk=None if metric else max(1, (1 << 22) // table.numel()),
    )
    return _columns.named(Params(manifolds.oriented(best.embedding).to(given.dtype)), _labels(distances))


def _with_momentum(k: int, metric: bool) -> Algorithm:
    """SMACOF with Nesterov's momentum, on a table from `_symmetric`. A step that overshoots is rejected."""

    def measured(y: Tensor, table: Tensor, fixed: Tensor) -> dict[str, Tensor]:
        value, move = _metric_stress_and_move(y, table, fixed) if metric else _stress_and_move(y, table, fixed)
        return {"y": y, "stress": value, "next": y + move}

    def init(key: Key, table: Tensor, params: Params | None = None) -> State:
        y = _random_points(key, table, k) if params is None else params.embedding
        fixed = table.norm().square() if metric else _levels(table)
        now = measured(y, table, fixed)
        return State(Params(y), (now, now["next"], y.new_zeros(()), fixed))

    def step(key: Key, state: State, table: Tensor) -> tuple[State, Info]:
        now, before, streak, fixed = state.carry
        trial = measured(now["next"].lerp(before, -streak / (streak + 3)), table, fixed)
        worse = (trial["stress"] > now["stress"]) & (streak > 0)
        new = {name: torch.where(worse, now[name], trial[name]) for name in now}
        carry = new, now["next"], torch.where(worse, 0, streak + 1), fixed
        return State(Params(new["y"]), carry), {"stress": new["stress"]}

    return Algorithm(init, step)


def _random_points(key: Key, table: Tensor, k: int) -> Tensor:
    return random.normal(key, (len(table), k), dtype=torch.float64) * table.mean()


def _metric_stress_and_move(y: Tensor, table: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """`_stress_and_move` to eight digits, from products and blocks that stay in the cache. `total` is Σ δ²."""
    centered = y - y.mean(0)
    squares = centered.square().sum(1, keepdim=True)
    ones, least = torch.ones_like(squares), 1e-14 * squares + 1e-300
    left = torch.cat([-2 * centered, squares, ones], 1)
    right = torch.cat([centered, ones, squares + least], 1).T.contiguous()  # left·right is d², kept above zero

    def sums(rows: slice) -> Tensor:
        return right[:-1] @ (left[rows] @ right).rsqrt_().mul_(table[rows]).T

    both = torch.cat([sums(rows) for rows in row_slices(len(y), max(8, (1 << 16) // len(y)))], 1).T
    pull = both[:, -1:] * centered - both[:, :-1]
    errors = total + 2 * len(y) * squares.sum() - 4 * (pull * centered).sum()  # Σ δ² + Σ d² − 2·Σ δ·d
    return (errors.clamp(min=0) / torch.where(total == 0, 1, total)).sqrt(), pull / len(y) - y


def _stress_and_move(y: Tensor, table: Tensor, levels: Any) -> tuple[Tensor, Tensor]:
    """The stress of `y`, and the move from it to its Guttman transform. `levels` is () for metric scaling."""
    d = torch.cdist(y, y, compute_mode="donot_use_mm_for_euclid_dist")
    if isinstance(levels, Tensor):
        fitted = _isotonic(levels, d)[0]
        value = torch.where(d.sum() == 0, table.sum().sign(), _norm_ratio(d - fitted, d))  # all points in one place
        target = fitted * _norm_ratio(table, fitted)  # a fixed length, or the points would shrink to nothing
    else:
        value, target = _norm_ratio(d - table, table), table
    ratios = target / torch.where(d > 0, d, torch.inf)
    return value, (ratios.sum(1, keepdim=True) * y - ratios @ y) / len(y) - y


def _norm_ratio(part: Tensor, whole: Tensor) -> Tensor:
    top, bottom = (x.flatten() @ x.flatten() for x in (part, whole))
    return safe_sqrt(top / torch.where(bottom == 0, 1, bottom))


def _levels(table: Tensor) -> Tensor:
    """The rank of each entry among the distinct values, from 1. The diagonal has level 0 to itself."""
    diagonal = torch.eye(len(table), dtype=torch.bool, device=table.device)
    values, order = torch.where(diagonal, -1, table).flatten().sort()
    ranks = (values.diff(prepend=values[:1]) > 0).cumsum(0)
    return ranks.scatter(0, order, ranks).view_as(table)


def _pool_adjacent_violators(levels: Tensor, distances: Tensor) -> list[Tensor]:
    """The non-decreasing function of `levels` that is closest to `distances`. Tied dissimilarities get one value."""
    from scipy.optimize import isotonic_regression

    counts = levels.flatten().bincount()
    sums = sum_by(levels.flatten(), distances.flatten(), len(counts))
    values = isotonic_regression((sums / counts).cpu().numpy(), weights=counts.cpu().numpy()).x
    return [torch.as_tensor(values, device=levels.device).take(levels)]


_isotonic = per_run(
    "isotonic",
    _pool_adjacent_violators,
    lambda levels, distances: [distances.new_empty(distances.shape)],
    what="non-metric scaling",
)


def _symmetric(table: Tensor) -> Tensor:
    table = (table.double() + table.T).mul_(0.5)
    table.diagonal().zero_()
    return table


def _points(given: Any, name: str) -> Tensor:
    """The `embedding` of params, or bare coordinates."""
    return as_matrix(given.embedding if isinstance(given, tuple) and hasattr(given, "embedding") else given, name)


def _labels(distances: Any) -> _columns.Names | None:
    """The names of the points, in the order of the rows."""
    return _columns.names_of(rows_as_columns(distances))


def _checked_table(distances: Any, max_rows: int | None = None) -> Tensor:
    if getattr(distances, "ndim", None) == 1:
        raise ValueError("`distances` must be square; expand a result of pdist with scipy.spatial.distance.squareform")
    table = as_matrix(rows_as_columns(distances), "distances")
    if table.shape[0] != table.shape[1]:
        raise ValueError(
            f"`distances` must be square, not {tuple(table.shape)}; for rows x, pass fu.metrics.pairwise_distances(x)"
        )
    if max_rows is not None:
        _checks.row_limit("distances", len(table), max_rows)
    table = widen(table)
    slack = _SLACK * table.max()
    skew = map_rows(lambda pair: (pair[0] - pair[1]).abs().amax(1), (table, table.T), (1 << 20) // len(table))
    for wrong, problem in (
        (table.min() < 0, "has negative entries; pass distances, not similarities"),
        (table.diagonal().max() > slack, "is not 0 on its diagonal; pass distances, with rows in the columns' order"),
        (skew.max() > slack, "is not symmetric; average it with its transpose"),
    ):
        if _checks.anywhere(wrong):
            raise ValueError(f"`distances` {problem}")
    return table
