"""Multidimensional scaling: points whose distances d match a table of dissimilarities δ.

`classical` matches inner products, in closed form. `fit` lowers the metric "stress" by SMACOF (de Leeuw,
1977). Metric stress is √(Σ (d − δ)² / Σ δ²). Non-metric stress uses only the order of δ: it is Kruskal's
(1964) √(Σ (d − d̂)² / Σ d²), where d̂ is the non-decreasing function of δ that is closest to d.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import concatenated, float_dtype, row_blocks, safe_sqrt, widen
from fnunsup.data import as_matrix
from fnunsup.data.arrays import column_order, rows_as_columns
from fnunsup.models import _gram
from fnunsup.models import _mds_isotonic as isotonic
from fnunsup.models._embedding import oriented, points_of, start_from
from fnunsup.models._shared.restarts import best_restart
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

MAX_ROWS = 10_000
MAX_SMACOF_ROWS = 5_000
_SLACK = 1e-3  # of the largest distance: what a table computed in float32 may be off by


@summarized
class Params(NamedTuple):
    embedding: Float[Tensor, "rows k"]


def classical(distances: Any, k: int, *, max_rows: int = MAX_ROWS) -> Float[Tensor, "rows k"]:
    """Coordinates on the `k` principal axes. An axis whose eigenvalue is not positive is zero.

    >>> classical(torch.tensor([[0.0, 4.0], [4.0, 0.0]]), 1).flatten()
    tensor([ 2., -2.])
    """
    table = _table(distances, max_rows)
    return _gram.coordinates(_symmetric(table), k, 4 * torch.finfo(table.dtype).eps).to(table.dtype)


def eigenvalues(distances: Any, *, max_rows: int = MAX_ROWS) -> Float[Tensor, " rows"]:
    """All those of classical scaling, falling, in float64. Negative ones show that no points have these distances."""
    return torch.linalg.eigvalsh(_gram.gram(_symmetric(_table(distances, max_rows)))).flip(0)


def transform(coordinates: Any, distances: Any, new: Any) -> Float[Tensor, "new k"]:
    """Add points to `coordinates = classical(distances, k)`. Each row of `new` has one's distances to the old."""
    y = points_of(coordinates, "coordinates")
    table = _table(distances, len(distances))
    new = as_matrix(_columns.aligned(new, _labels(distances), "new", "distances"), "new")
    if not len(y) == len(table) == new.shape[1] or _checks.anywhere(widen(new) < 0):
        raise ValueError(f"`distances` and `new` need a column of distances ≥ 0 for each of the {len(y)} `coordinates`")
    mean_squares, y = _symmetric(table).square().mean(0), y.double()
    # The formula holds only for eigenvectors, which it gives back. A sample of the old points shows that.
    some = slice(None, None, max(1, len(y) // 256))
    error = (_gram.placed(y, mean_squares, table[some]) - y[some]).abs().max()
    if _checks.anywhere(error > 10 * _SLACK * table.max()):
        raise ValueError(
            "`coordinates` are not those of classical(distances, k), and only such a map takes new points; "
            "for a map from `fit`, fit old and new points together"
        )
    return _gram.placed(y, mean_squares, new).to(float_dtype(new))


def stress(params: Any, distances: Any, *, metric: bool = True) -> Tensor:
    """The stress of `Params` or of bare coordinates, in float64: 0 for a perfect fit."""
    table, y = _symmetric(_table(distances, len(distances))), points_of(params, "params")
    y = start_from(y, len(table), y.shape[1], "params")
    if isinstance(params, Params):
        y = y[column_order(_columns.names_of(params), _labels(distances), "params", "distances")]
    return _stress_and_move(y, table, () if metric else isotonic.levels(table))[0]


def algorithm(k: int = 2, *, metric: bool = True, max_rows: int = MAX_SMACOF_ROWS) -> Algorithm:
    """SMACOF from random points, on a whole table. The "stress" of a step is that of the params that it returns."""
    k = _checks.count("k", k)

    def init(key: Key, distances: Tensor, params: Params | None = None) -> State:
        table = _symmetric(_table(distances, max_rows))
        if params is None:
            y = random.normal(key, (len(table), k), dtype=torch.float64) * table.mean()
        else:
            y = start_from(params.embedding, len(table), k, "params")
        levels = () if metric else isotonic.levels(table)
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
    """The least stress of all restarts, on its principal axes. The first starts from classical scaling."""
    table = _table(distances, max_rows).detach()
    first, start = int(random.split(key, 1)), _gram.coordinates(_symmetric(table), k)
    best = best_restart(
        key,
        algorithm(k, metric=metric, max_rows=max_rows),
        table,
        restarts=restarts,
        steps=steps,
        stop=plateau("stress", "min", tol=tol),
        score=lambda params: stress(params, table, metric=metric),
        params=lambda config: Params(start) if config["seed"] == first else None,
        chunk=max(1, (1 << 22) // table.numel()),
    )
    return _columns.named(Params(oriented(best.embedding).to(table.dtype)), _labels(distances))


def _stress_and_move(y: Tensor, table: Tensor, levels: Any) -> tuple[Tensor, Tensor]:
    """The stress of `y`, and the way from it to its Guttman transform."""
    d = torch.cdist(y, y, compute_mode="donot_use_mm_for_euclid_dist")
    if isinstance(levels, Tensor):
        fitted = isotonic.closest(levels, d)
        value = torch.where(d.sum() == 0, table.sum().sign(), _share(d - fitted, d))  # one point fits no order
        target = fitted * _share(table, fitted)  # a fixed length, or the points would shrink to nothing
    else:
        value, target = _share(d - table, table), table
    ratios = target / torch.where(d > 0, d, torch.inf)
    return value, (ratios.sum(1, keepdim=True) * y - ratios @ y) / len(y) - y


def _share(part: Tensor, whole: Tensor) -> Tensor:
    top, bottom = (x.flatten() @ x.flatten() for x in (part, whole))
    return safe_sqrt(top / torch.where(bottom == 0, 1, bottom))


def _symmetric(table: Tensor) -> Tensor:
    table = (table.double() + table.T).mul_(0.5)
    table.diagonal().zero_()
    return table


def _labels(distances: Any) -> _columns.Names | None:
    """Of the points, in the order of the rows."""
    return _columns.names_of(rows_as_columns(distances))


def _table(distances: Any, max_rows: int) -> Tensor:
    if getattr(distances, "ndim", None) == 1:
        raise ValueError("`distances` must be square; expand a result of pdist with scipy.spatial.distance.squareform")
    table = as_matrix(rows_as_columns(distances), "distances")
    if table.shape[0] != table.shape[1]:
        raise ValueError(
            f"`distances` must be square, not {tuple(table.shape)}; for rows x, pass fu.metrics.pairwise_distances(x)"
        )
    _checks.row_limit("distances", len(table), max_rows)
    table = widen(table)
    slack, size = _SLACK * table.max(), len(next(row_blocks(table)))
    pairs = zip(table.split(size), table.T.split(size), strict=True)
    skew = concatenated(((a - b).abs().amax(1) for a, b in pairs), len(table))
    for wrong, problem in (
        (table.min() < 0, "has negative entries; pass distances, not similarities"),
        (table.diagonal().max() > slack, "is not 0 on its diagonal; pass distances, with rows in the columns' order"),
        (skew.max() > slack, "is not symmetric; average it with its transpose"),
    ):
        if _checks.anywhere(wrong):
            raise ValueError(f"`distances` {problem}")
    return table
