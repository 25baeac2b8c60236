"""k-means: minimise J = Σᵢ min_c ‖xᵢ − c‖². The metric "j" is J per row, before the step.

`algorithm` is Lloyd's, `online` is MacQueen's, and `split_merge` leaves their local minima. All start
from greedy k-means++ (Arthur and Vassilvitskii, 2007). With `metric="cosine"` they are spherical k-means, which
minimises J = Σᵢ min_c (1 − cos(xᵢ, c)).

>>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
>>> float(cost(fit(random.key(0), x, 2), x))
1.0
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, _describe, objectives, random, tree
from fnunsup._numerics import concatenated, float_dtype, map_rows, row_blocks, running_sum, sum_by, widen
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_array, as_weights, is_sparse
from fnunsup.data.sparse import as_csr
from fnunsup.models._shared.restarts import in_one_order, refuse_transforms, warn_caller
from fnunsup.models.kmeans import _sphere
from fnunsup.models.kmeans._data import Data, are_whole, prepared
from fnunsup.models.kmeans._passes import Statistics, farthest, farthest_of, moved, statistics
from fnunsup.models.kmeans._search import draw, draw_from, proposal
from fnunsup.models.kmeans._seeding import new_centers, sparse_choices
from fnunsup.models.kmeans._sparse import SparseRows, View
from fnunsup.models.kmeans._tally import Tally
from fnunsup.optim.schedules import Rate, Schedule
from fnunsup.random import Key
from fnunsup.train.backends import cpu
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.progress import Progress
from fnunsup.train.engine.step import run_keys
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

# The split-merge search ends after four proposals in a row that fail to lower J by this share.
SEARCH_STOP = plateau("j", "min", tol=1e-4, patience=4, relative=True)


@summarized
class Params(NamedTuple):
    centers: Float[Tensor, "k features"]


@summarized
class CosineParams(NamedTuple):
    """What the cosine form gives. By this class `assign` and `cost` know that only directions count."""

    centers: Float[Tensor, "k features"]  # of length 1


@_columns.matched("params", "x")
def assign(params: Params | CosineParams, x: Any) -> Tensor:
    """The index of each row's nearest centre. With `CosineParams`, that is 0 for a row of zeros.

    Args:
        x: The rows, [rows, features], dense or sparse.
    """
    centers, x, spherical = _checked(params, x)
    if is_sparse(x):
        view = View(x, centers, spherical)
        return view.rows.labels(view.inward(centers)[None])[0]
    if spherical:
        return map_rows(lambda own: objectives.nearest_center(centers, _sphere.unit(own)), x, (1 << 19) // x.shape[1])
    return objectives.nearest_center(centers, x)


@_columns.matched("params", "x")
def cost(params: Params | CosineParams, x: Any, *, weights: Any = None) -> Tensor:
    """J, in float64. With `CosineParams` it is Σ (1 − cos), to which a row of zeros adds nothing.

    Args:
        x: The rows, [rows, features], dense or sparse.
        weights: How many times each row counts, [rows].
    """
    centers, x, spherical = _checked(params, x)
    weights, centers = as_weights(weights, len(x), x.device), centers.double()
    if is_sparse(x):
        view = View(x, centers, spherical)
        distances = view.rows.nearest(view.inward(centers))[0]
        blocks: Iterable[Tensor] = [distances * (view.rows.norms > 0) / 2 if spherical else distances]
    else:
        blocks = (_each_j(centers, block, spherical) for block in row_blocks(x, 1 << 19))
    if weights is None:
        return running_sum(block.sum() for block in blocks)
    return torch.where(weights > 0, concatenated(blocks, len(x)), 0) @ weights


@_columns.fitted_on("x")
def plus_plus(key: Key, x: Any, k: int, *, weights: Any = None, metric: str = "euclidean") -> Params | CosineParams:
    """Starting centres by greedy k-means++.

    Each is the best of 2 + ln k rows that are drawn in proportion to their squared distance from the centres so far.
    On large dense data they are drawn from a random sample, together with any rows that it leaves far from every
    centre. The sample has 16,384 rows, or fewer above 128 features, but at least 8·k.

    Args:
        x: The rows, [rows, features], dense or sparse.
        k: The number of centres.
        weights, metric: As in `fit`.
    """
    spherical, x = _is_cosine(metric), _matrix(x, "data")
    weights = as_weights(weights, len(x), x.device)
    if is_sparse(x):
        data = prepared(x, weights, None, spherical)
        chosen = sparse_choices(random.checked(key)[None], cast(SparseRows, data.rows), data.checked(k), data.weights)[
            0
        ]
        return _params(data.outward(data.rows[chosen]).to(float_dtype(x)), spherical)
    k = _checks.count_up_to("k", k, len(x))
    if not spherical:
        return Params(widen(new_centers(key, x, k, weights)))
    rows = _sphere.unit(x)
    weights = rows.any(1).double() * (1 if weights is None else weights)
    if _checks.anywhere(~weights.any()):
        raise ValueError("all rows of `data` are zero, so they have no direction")
    return CosineParams(new_centers(key, rows, k, weights).to(float_dtype(x)))


def algorithm(k: int, *, rate: Rate | None = None, metric: str = "euclidean") -> Algorithm:
    """Lloyd's algorithm, which is EM with hard assignments: each centre moves to the mean of its rows.

    A centre that has no rows moves to one of the rows that are farthest from their centres.

    Args:
        k: The number of clusters.
        rate: Needed for minibatches: a number in (0, 1], or a schedule. It is the share of the newest batch in
            the running mean of each centre's rows. A centre then counts as empty only after two epochs without a row.
        metric: As in `fit`.

    >>> import fnunsup as fu
    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> run = fu.fit(random.key(0), algorithm(2), x, steps=3, progress=False)
    >>> sorted(run.params.centers.flatten().tolist())
    [0.5, 10.5]
    """
    k, spherical = _checks.count("k", k), _is_cosine(metric)
    m_step, running = (_m_step, lambda centers, x: ()) if rate is None else (_online_m_step, _no_rows_seen)
    steps = (_cosine_e_step, functools.partial(_cosine_m_step, m_step)) if spherical else (_e_step, m_step)
    lloyd = em(None, *steps, rate=rate, block=None, has_info=True, running=running)

    # EM works on float64 centres. The carry keeps what the params' dtype rounds off, since in data with a large
    # offset that can be a whole step.
    def init(key: Key, x: Tensor, params: Any = None) -> State:
        params = _starting(key, x, k, params, metric)
        centers = params.centers.double()
        return State(params, {"rounding": torch.zeros_like(centers), **lloyd.init(key, x, centers).carry})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        size = _collectives.total_rows(len(x))
        if rate is None:
            _checks.all_rows(size, len(state.carry["rows"]), "use `kmeans.online`, or give `kmeans.algorithm` a `rate`")
        centers = state.params.centers.double() + state.carry["rounding"]
        centers, batch = (_sphere.as_centers(centers), _sphere.with_stand_ins(x)) if spherical else (centers, x)
        (centers, carry), info = lloyd.step(key, State(centers, state.carry), batch)
        params = _params(centers.to(state.params.centers.dtype), spherical)
        return State(params, {**carry, "rounding": centers - params.centers}), {"j": info["cost"] / size}

    return Algorithm(
        init, step, _evaluate, _describe.call("kmeans", k, rate=rate, metric=metric if spherical else None)
    )


def online(k: int, *, metric: str = "euclidean") -> Algorithm:
    """Each centre is the mean of all rows that it has ever won.

    With `batch_size=1` this is MacQueen's rule (1967), and with more it is mini-batch k-means (Sculley, 2010).

    Args:
        k: The number of clusters.
        metric: As in `fit`.
    """
    return algorithm(k, rate=Schedule(lambda count: 1 / (count.double() + 1), "1 / (count + 1)"), metric=metric)


def split_merge(k: int, *, metric: str = "euclidean") -> Algorithm:
    """A search on all rows: a step splits some clusters, merges as many, and keeps the result if J is lower.

    A step costs about ten of Lloyd's, so start it from centres that those have settled.

    Args:
        k: The number of clusters.
        metric: As in `fit`.
    """
    k, spherical = _checks.count("k", k), _is_cosine(metric)

    def init(key: Key, x: Tensor, params: Any = None) -> State:
        return State(_starting(key, x, k, params, metric), {"rows": torch.empty(len(x), 0, device=x.device)})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        _collectives.refuse("the split-merge search")
        _checks.all_rows(len(x), len(state.carry["rows"]))
        x, zero = _sphere.with_stand_ins(x) if spherical else (x, None)

        def tally(centers: Tensor) -> Statistics:
            if zero is None:
                return statistics(centers, x)
            return _sphere.statistics_without(_sphere.as_centers(centers), x, zero)

        old = state.params.centers
        centers = old.double()
        new = proposal(centers, x, draw(key, centers, x, _splits(k)), tally, spherical).to(old.dtype)
        before, after = tally(old).cost, tally(new).cost
        params = _params(torch.where(after < before, new, old), spherical)
        return State(params, state.carry), {"j": before / (len(x) * (2 if spherical else 1))}

    return Algorithm(
        init, step, _evaluate, _describe.call("kmeans.split_merge", k, metric=metric if spherical else None)
    )


def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    weights: Any = None,
    metric: str = "euclidean",
    restarts: int = 10,
    init: Any = None,
    steps: int = 300,
    tol: float = 1e-9,
    search: bool | None = None,
) -> Params | CosineParams:
    """The best of `restarts` runs of Lloyd's algorithm, improved by `split_merge` and settled by Lloyd's again.

    The centres are float32, unless the data is float64 or has integers of 32 or 64 bits.

    Args:
        x: The rows, [rows, features]. With a sparse matrix of SciPy's or torch's, the cost follows the non-zeros.
        k: The number of clusters.
        weights: How many times each row counts, [rows]. They need not be whole, and 0 leaves a row out.
        metric: "euclidean", or "cosine" to cluster by direction alone, which gives `CosineParams`. Rows of zeros have
            no direction, and are then left out.
        restarts: The number of runs, each from its own k-means++ centres. Unless `search` is False, those that
            fall far behind end early.
        init: Where to start, in place of the restarts: `Params` or centres, or a list or stack with those of each run.
            A DataFrame of centres is matched to `x` by its column names.
        steps: The most steps of each of the three stages.
        tol: Lloyd's algorithm has converged when a step lowers J by no more than this share.
        search: Whether to go on after the first stage. By default it does, unless `init` is given or three restarts
            end within 0.01% of the best J. On a large sparse matrix, True also makes the fit more thorough.

    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> sorted(fit(random.key(0), x, 2).centers.flatten().tolist())
    [0.5, 10.5]
    """
    _columns.check_row_order(x, weights)
    x, init, names = in_one_order(x, init)
    spherical, x = _is_cosine(metric), _matrix(x).detach()
    weights = as_weights(weights, len(x), x.device)
    refuse_transforms((key, x, weights))
    _checks.count("k", k)
    _checks.count("steps", steps)
    _checks.within("tol", tol, 0)
    random.checked(key)
    cpu.keep_freed_memory()
    given = None if init is None else _given_starts(init, x, k, spherical)
    data = prepared(x, weights, given, spherical)
    data.checked(k)
    stages = 3 if search or (search is None and init is None) else 1
    with contextlib.closing(Progress(1, Options(steps=stages * steps, progress="delayed"))) as bar:
        effort = _BRISK if search is None and data.is_large_and_sparse() else _THOROUGH
        lloyd = functools.partial(_lloyd, steps=steps, tol=tol, bar=bar, spherical=spherical)
        # A race can cost a slow starter its win, which the search tends to make up for.
        horizon = effort.horizon if init is None and stages > 1 else None
        best: _Result | None = None
        costs: list[float] = []
        for starts in _seeds(key, data, k, restarts) if given is None else data.inward(given).split(data.together(k)):
            starts = _sphere.as_centers(starts) if spherical else starts.double()
            best, costs = lloyd(data.tally(len(starts), k), starts, horizon=horizon, best=best, ended=costs)
        if best is None:
            raise ValueError("J is not finite, because the squares of `x` overflow; scale it down")
        agreed = sum(j <= (1 + SEARCH_STOP.tol) * best.cost for j in costs) >= _AGREEMENT
        if stages > 1 and k > 1 and best.cost > 0 and (search or not agreed):
            found = _searched(random.fold_in(key, 0).to(x.device), best, min(steps, effort.proposals), bar, spherical)
            best = best if found is None else lloyd(best.tally, found[None], horizon=None)[0] or best
        bar.complete()
    if not best.converged:
        warn_caller(f"not converged after {steps} steps; raise `steps`")
    centers = best.tally.cleaned(best.centers, best.before)
    if best.tally.coarse:  # its sums hold the rounding of every step, so the last one is taken afresh
        own = statistics(best.before, cast(Tensor, best.tally.x))
        centers = _stepped(best.before[None], tree.stack([own]), best.tally, spherical)[0][0]
    centers = data.outward(_sphere.unit(centers) if spherical else centers)
    return _columns.named(_params(centers.to(float_dtype(x), copy=True), spherical), names)


def _splits(k: int) -> int:
    return min(k, 2 * math.isqrt(k))


def _is_cosine(metric: str) -> bool:
    _checks.choice("metric", metric, ("euclidean", "cosine"))
    return metric == "cosine"


def _params(centers: Tensor, spherical: bool) -> Params | CosineParams:
    return CosineParams(centers) if spherical else Params(centers)


def _each_j(centers: Tensor, x: Tensor, spherical: bool) -> Tensor:
    if not spherical:
        return objectives.kmeans_j(centers, x)
    x = _sphere.unit(x)
    return objectives.kmeans_j(_sphere.unit(centers), x) * x.any(1) / 2


def _evaluate(params: Params | CosineParams, key: Key, x: Tensor) -> Info:
    return {"j": _each_j(params.centers.double(), x, isinstance(params, CosineParams))}


def _matrix(x: Any, name: str = "x", features: int | None = None) -> Tensor:
    return (as_csr if is_sparse(x) else as_matrix)(x, name, features=features)


def _checked(params: Params | CosineParams, x: Any) -> tuple[Tensor, Tensor, bool]:
    """The centres, the rows, and whether only their directions count."""
    spherical = isinstance(params, CosineParams)
    _checks.params_of("kmeans", params, CosineParams if spherical else Params)
    centers = as_matrix(params.centers, "params.centers")
    x = _matrix(x, features=centers.shape[1])
    if is_sparse(x) and not _checks.untransformed(centers := centers.detach()):
        raise ValueError("`x` is sparse, so this cannot run under vmap or grad; call it for each of the params")
    return _directions(centers, "params.centers") if spherical else centers, x, spherical


def _directions(centers: Tensor, name: str) -> Tensor:
    if _checks.anywhere(~centers.any(-1)):
        raise ValueError(f"`{name}` has a centre that is all zeros, so it has no direction; use another one")
    return _sphere.as_centers(centers)


def _refuse_cosine(params: Any, name: str, spherical: bool) -> None:
    if isinstance(params, CosineParams) and not spherical:
        raise ValueError(f'`{name}` is from the cosine form; pass metric="cosine", or kmeans.Params({name}.centers)')


def _given_starts(init: Any, x: Tensor, k: int, spherical: bool) -> Tensor:
    if isinstance(init, list) and init:
        return torch.cat([_given_starts(own, x, k, spherical) for own in init])
    _refuse_cosine(init, "init", spherical)
    starts = init.centers if isinstance(init, Params | CosineParams) else init
    starts = as_csr(starts, "init").to_dense() if is_sparse(starts) else as_array(starts, "init")
    if starts.ndim > 3 or starts.shape[-2:] != (k, x.shape[1]):
        raise ValueError(
            f"`init` must be [k, features] = {[k, x.shape[1]]}, or a stack of those, not {list(starts.shape)}"
        )
    starts = starts.detach().to(x.device, float_dtype(x)).reshape(-1, k, x.shape[1])
    return _directions(starts, "init") if spherical else starts


def _starting(key: Key, x: Tensor, k: int, params: Any, metric: str) -> Params | CosineParams:
    _checks.one_array("data", x)
    if params is None:
        return plus_plus(key, x, k, metric=metric)
    _refuse_cosine(params, "params", spherical := _is_cosine(metric))
    _checks.params_of("kmeans", params, CosineParams if isinstance(params, CosineParams) else Params)
    if params.centers.shape != (k, *x.shape[1:]) or x.ndim != 2:
        raise ValueError(
            f"`params` and `data` must be [{k}, features] and [rows, features], "
            f"not {list(params.centers.shape)} and {list(x.shape)}"
        )
    centers = widen(params.centers)
    return CosineParams(_directions(centers, "params").to(centers.dtype)) if spherical else Params(centers)


# The stages of `fit`. They take the steps of `algorithm` and `split_merge` in a loop of their own, because a `Tally`
# changes in place, and as a carry it would cost more to copy than it saves.


class _Effort(NamedTuple):
    horizon: float  # times the steps so far, in which a restart must be able to catch the best one at its present pace
    proposals: int  # at most; with more clusters each one is larger, so they need no more


# On texts, the order of the restarts is clear after a few steps, and the search never runs out of tiny gains.
_THOROUGH, _BRISK = _Effort(10, 24), _Effort(1, 10)
_AGREEMENT = 3  # restarts that end at the best J, after which the search has not been seen to gain
_ROUNDING = 1e-12  # relative differences below this must not decide anything


class _Result(NamedTuple):
    centers: Tensor  # in float64
    before: Tensor  # the centres before the last step
    cost: float
    converged: bool
    tally: Tally


def _seeds(key: Key, data: Data, k: int, restarts: int) -> Iterable[Tensor]:
    """The centres that a sweep of `algorithm` would start from, for each group of runs that train together."""
    restarts, x = _checks.count("restarts", restarts), data.rows
    each = 8 * k * (x.shape[1] + 1) + 1024  # a run's centres and sums, and its labels for the smallest block
    needed = min(restarts, data.together(k)) * each + restarts * 8 * k
    check_room(needed, x.device, f"a fit with {restarts:,} restarts", "lower `restarts`")
    keys = torch.func.vmap(lambda seed: run_keys(random.key(seed)).init)(random.split(key, restarts))
    if isinstance(x, Tensor):
        return [torch.func.vmap(lambda own: new_centers(own, x, k, data.weights))(keys)]
    groups = sparse_choices(keys, x, k, data.weights).split(data.together(k))
    return (x[rows.flatten()].view(*rows.shape, -1) for rows in groups)


@torch.inference_mode()
def _lloyd(
    tally: Tally,
    centers: Tensor,
    *,
    steps: int,
    tol: float,
    bar: Progress,
    spherical: bool,
    horizon: float | None,
    best: _Result | None = None,
    ended: Sequence[float] = (),
) -> tuple[_Result | None, list[float]]:
    """The best of the runs from `centers`, [runs, k, features], and the J at which each of them ended.

    With a `horizon`, a run also ends when it has no hope of catching the best one.
    `best` and `ended` are the results of any earlier runs.
    """
    ended = list(ended)
    last = [(math.inf, math.inf)] * len(centers)  # each run's J before and after its centres last moved
    for step in range(steps + 1):  # the last pass only measures J
        own = tally(centers)
        gains: list[float | None] = [None] * len(centers)
        if step < steps:
            previous, (centers, gains) = centers, _stepped(centers, own, tally, spherical)
        now = [(j, j - (gain or 0)) for j, gain in zip(own.cost.tolist(), gains, strict=True)]
        lowest = min([*(after for _, after in now if math.isfinite(after)), *ended], default=math.inf)
        going, won = [], []
        for run, ((j, after), (last_j, last_after)) in enumerate(zip(now, last, strict=True)):
            if not math.isfinite(after):
                continue
            # Centres that stay put would repeat J at the next step.
            at_rest = step + 1 < steps and (gain := gains[run]) is not None and gain <= _ROUNDING**2 * j
            converged = at_rest or (step < steps and j + tol * j >= last_j)
            pace = max(0, last_after - after)
            hopeless = horizon is not None and step > 0 and _is_hopeless(after, pace, lowest, horizon * step)
            if not (converged or hopeless or step == steps):
                going.append(run)
                continue
            ended.append(after)
            if (converged or not hopeless) and (best is None or after < (1 - _ROUNDING) * best.cost):
                best, won = _Result(centers[run], previous[run], after, converged, tally), [run]
        if len(going) < len(centers):
            (tally, winner), centers, previous = tally.split(going, won), centers[going], previous[going]
            best = best._replace(tally=winner) if best and won else best
        if not going:
            break
        last = [now[run] for run in going]
        bar.add(1)
    return best, ended


def _is_hopeless(j: float, pace: float, lowest: float, steps: float) -> bool:
    """Whether a run is too slow to catch the best one, or is creeping into the same minimum behind it."""
    gap, close = j - lowest, SEARCH_STOP.tol * lowest
    return gap > steps * pace or (0 < gap < close and pace < close / 10)


def _stepped(centers: Tensor, own: Statistics, tally: Tally, spherical: bool) -> tuple[Tensor, list[float | None]]:
    """The M-step of several runs, and what it takes off each J with the labels fixed; None if a cluster is empty."""
    new = moved(centers, own.residuals, own.counts)
    emptied = [run for run, fewest in enumerate(own.counts.amin(1).tolist()) if not fewest]
    for run in emptied:
        new[run] = _refilled(centers[run], Statistics(*(part[run] for part in own)), tally)
    if spherical:
        new, lengths = _sphere.directions(new, centers)
        gains = (own.counts * lengths * torch.linalg.vector_norm(new - centers, dim=2).square_()).sum(1)
    else:
        gains = tally.gains(centers, new, own)
    return new, [None if run in emptied else gain for run, gain in enumerate(gains.tolist())]


def _refilled(centers: Tensor, own: Statistics, tally: Tally) -> Tensor:
    """`_m_step` for a run with an empty cluster. A row with a whole weight stands for that many, and moves by ones."""
    rows, donors = farthest_of(tally.nearest(centers), centers)
    amounts = None
    if tally.weights is not None and are_whole(tally.weights):
        copies = tally.weights[rows].clamp(max=len(rows)).long()
        rows, donors = (part.repeat_interleave(copies)[: len(centers)] for part in (rows, donors))
    elif tally.weights is not None:
        amounts = tally.weights[rows]
    centers, after = _taken(centers, own, own.counts == 0, tally.x[rows].double(), donors, amounts)
    # What is left of a cluster that gave away all its weight is rounding.
    return moved(centers, after.residuals, after.counts * (after.counts > _ROUNDING * own.counts))


@torch.inference_mode()
def _searched(key: Key, start: _Result, steps: int, bar: Progress, spherical: bool) -> Tensor | None:
    """Better centres, if any are found. Proposals start large, and shrink to those of `split_merge` as they fail."""

    def tally(centers: Tensor) -> Statistics:
        return Statistics(*(part[0] for part in start.tally(centers[None])))

    centers, j, failures, k = start.centers, start.cost, 0, len(start.centers)
    fewest, count = _splits(k), max(k // 6, min(k, 3 * math.isqrt(k)))
    for own_key in random.split(key, steps):
        drawn = draw_from(own_key, start.tally.nearest(centers), max(fewest, count), start.tally.weights)
        new = proposal(centers, start.tally.x, drawn, tally, spherical)
        after = float(tally(new).cost)
        if (1 + SEARCH_STOP.tol) * after < j:
            failures = 0
        else:
            failures, count = failures + (count <= fewest), count // 2
        if after < (1 - _ROUNDING) * j:
            centers, j = new, after
        bar.add(1)
        if failures == SEARCH_STOP.patience:
            break
    return None if centers is start.centers else centers


# The E-step and the M-step


def _e_step(centers: Tensor, key: Key, x: Tensor) -> tuple[Statistics, Info]:
    return statistics(centers, x), {}


def _m_step(centers: Tensor, own: Statistics, x: Tensor, running: Any, share: float) -> tuple[Tensor, Any, Info]:
    centers, own = _relocated(centers, x, own, own.counts == 0)
    return moved(centers, own.residuals, own.counts), running, {"cost": own.cost}


class _Seen(NamedTuple):
    """What minibatch k-means remembers of earlier batches."""

    weights: Tensor  # [k]: the running average of each centre's number of rows
    idle: Tensor  # [k]: the rows that have passed since each centre last won one
    patience: Tensor  # two epochs of rows, which is the shortest stretch that is sure to hold every row


def _no_rows_seen(centers: Tensor, x: Tensor) -> _Seen:
    zeros = torch.zeros(len(centers), dtype=torch.int64, device=x.device)
    return _Seen(zeros.double(), zeros, zeros[0] + 2 * len(x))


def _online_m_step(
    centers: Tensor, own: Statistics, x: Tensor, seen: _Seen, share: Tensor
) -> tuple[Tensor, _Seen, Info]:
    """A centre is already the mean of its earlier rows, so their residuals are zero and only their weight is kept."""
    idle = torch.where(own.counts > 0, 0, seen.idle + _collectives.total_rows(len(x)))
    empty = idle >= seen.patience
    centers, own = _relocated(centers, x, own, empty)
    weights = torch.where(empty, 0, (1 - share) * seen.weights) + share * own.counts
    seen = seen._replace(weights=weights, idle=torch.where(own.counts > 0, 0, idle))
    return moved(centers, share * own.residuals, weights), seen, {"cost": own.cost}


def _cosine_e_step(centers: Tensor, key: Key, batch: tuple[Tensor, Tensor]) -> tuple[Statistics, Info]:
    return _sphere.statistics_without(centers, *batch), {}


def _cosine_m_step(
    m_step: Callable[..., Any], centers: Tensor, own: Statistics, batch: tuple[Tensor, Tensor], seen: Any, share: Any
) -> tuple[Tensor, Any, Info]:
    """A running mean loses its length here, so its weight takes that over."""
    means, seen, info = m_step(centers, own, batch[0], seen, share)
    centers, lengths = _sphere.directions(means, centers)
    return centers, seen and seen._replace(weights=seen.weights * lengths), {"cost": info["cost"] / 2}


def _relocated(centers: Tensor, x: Tensor, own: Statistics, empty: Tensor) -> tuple[Tensor, Statistics]:
    """Each `empty` centre moves to one of the rows farthest from their centres, and takes it from its cluster."""
    if _checks.readable() and not _checks.plain(empty).any():
        return centers, own  # the rest would change nothing
    rows, donors = farthest(centers, x, empty.any())
    return _taken(centers, own, empty, *_of_all_ranks(centers, x[rows].double(), donors))


def _taken(
    centers: Tensor, own: Statistics, empty: Tensor, points: Tensor, donors: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, Statistics]:
    """The `empty` centres take the `points` in turn from the clusters `donors`."""
    turn = (empty.cumsum(0) - 1).clamp(min=0)
    points, donors, moves = points[turn], donors[turn].clamp(min=0), (empty & (donors[turn] >= 0))[:, None]
    taken = moves.double() if weights is None else moves * weights[turn, None]
    counts = own.counts + (taken - sum_by(donors, taken, len(centers)))[:, 0]
    residuals = own.residuals - sum_by(donors, taken * (points - centers[donors]), len(centers))
    return torch.where(moves, points, centers), Statistics(counts, residuals, own.cost)


def _of_all_ranks(centers: Tensor, points: Tensor, donors: Tensor) -> tuple[Tensor, Tensor]:
    """The k farthest rows and their labels, of those that each rank has found in its slice."""
    if not _collectives.is_shared():
        return points, donors
    k = len(centers)
    with _collectives.resized(lambda rows: k):
        points, donors = _collectives.all_gather(points), _collectives.all_gather(donors)
    distances = torch.where(donors >= 0, (points - centers[donors.clamp(min=0)]).square().sum(1), -1)
    best = distances.argsort(stable=True, descending=True)[:k]
    return points[best], donors[best]
