"""k-means: minimise J = Σᵢ min_c ‖xᵢ − c‖². The metric "j" is J per row, before the step.

`algorithm` is Lloyd's, `online` is MacQueen's, and `split_merge` leaves their local minima. All start
from greedy k-means++ (Arthur and Vassilvitskii, 2007).

>>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
>>> float(cost(fit(random.key(0), x, 2), x))
1.0
"""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, _describe, objectives, random
from fnunsup._numerics import float_dtype, row_blocks, running_sum, sum_by, widen
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_array
from fnunsup.models._shared.restarts import in_one_order, refuse_transforms, warn_caller
from fnunsup.models.kmeans._passes import Statistics, farthest, moved, statistics
from fnunsup.models.kmeans._search import proposal
from fnunsup.models.kmeans._seeding import new_centers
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


@_columns.matched("params", "x")
def assign(params: Params, x: Any) -> Tensor:
    """The index of each row's nearest centre.

    Args:
        x: The rows, [rows, features].
    """
    centers = _centers(params)
    return objectives.nearest_center(centers, as_matrix(x, features=centers.shape[1]))


@_columns.matched("params", "x")
def cost(params: Params, x: Any) -> Tensor:
    """J, in float64.

    Args:
        x: The rows, [rows, features].
    """
    centers = _centers(params).double()
    x = as_matrix(x, features=centers.shape[1])
    return running_sum(objectives.kmeans_j(centers, block).sum() for block in row_blocks(x, 1 << 19))


@_columns.fitted_on("x")
def plus_plus(key: Key, x: Tensor, k: int) -> Params:
    """Starting centres by greedy k-means++.

    Each is the best of 2 + ln k rows that are drawn in proportion to their squared distance from the centres so far.
    On large data they are drawn from a random sample, together with any rows that it leaves far from every centre.
    The sample has 16,384 rows, or fewer above 128 features, but at least 8·k.

    Args:
        x: The rows, [rows, features].
        k: The number of centres.
    """
    x = as_matrix(x, "data")
    return Params(widen(new_centers(key, x, _checks.count_up_to("k", k, len(x)))))


def algorithm(k: int, *, rate: Rate | None = None) -> Algorithm:
    """Lloyd's algorithm, which is EM with hard assignments: each centre moves to the mean of its rows.

    A centre that has no rows moves to one of the rows that are farthest from their centres.

    Args:
        k: The number of clusters.
        rate: Needed for minibatches: a number in (0, 1], or a schedule. It is the share of the newest batch in
            the running mean of each centre's rows. A centre then counts as empty only after two epochs without a row.

    >>> import fnunsup as fu
    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> run = fu.fit(random.key(0), algorithm(2), x, steps=3, progress=False)
    >>> sorted(run.params.centers.flatten().tolist())
    [0.5, 10.5]
    """
    k = _checks.count("k", k)
    m_step, running = (_m_step, lambda centers, x: ()) if rate is None else (_online_m_step, _no_rows_seen)
    lloyd = em(None, _e_step, m_step, rate=rate, block=None, has_info=True, running=running)

    # EM works on float64 centres. The carry keeps what the params' dtype rounds off, since in data with a large
    # offset that can be a whole step.
    def init(key: Key, x: Tensor, params: Params | None = None) -> State:
        params = _starting(key, x, k, params)
        centers = params.centers.double()
        return State(params, {"rounding": torch.zeros_like(centers), **lloyd.init(key, x, centers).carry})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        size = _collectives.total_rows(len(x))
        if rate is None:
            _checks.all_rows(size, len(state.carry["rows"]), "use `kmeans.online`, or give `kmeans.algorithm` a `rate`")
        centers = state.params.centers.double() + state.carry["rounding"]
        (centers, carry), info = lloyd.step(key, State(centers, state.carry), x)
        params = Params(centers.to(state.params.centers.dtype))
        return State(params, {**carry, "rounding": centers - params.centers}), {"j": info["cost"] / size}

    return Algorithm(init, step, _evaluate, _describe.call("kmeans", k, rate=rate))


def online(k: int) -> Algorithm:
    """Each centre is the mean of all rows that it has ever won.

    With `batch_size=1` this is MacQueen's rule (1967), and with more it is mini-batch k-means (Sculley, 2010).

    Args:
        k: The number of clusters.
    """
    return algorithm(k, rate=Schedule(lambda count: 1 / (count.double() + 1), "1 / (count + 1)"))


def split_merge(k: int) -> Algorithm:
    """A search on all rows: a step splits some clusters, merges as many, and keeps the result if J is lower.

    A step costs about ten of Lloyd's, so start it from centres that those have settled.

    Args:
        k: The number of clusters.
    """
    k = _checks.count("k", k)

    def init(key: Key, x: Tensor, params: Params | None = None) -> State:
        return State(_starting(key, x, k, params), {"rows": torch.empty(len(x), 0, device=x.device)})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        _collectives.refuse("the split-merge search")
        _checks.all_rows(len(x), len(state.carry["rows"]))
        old = state.params.centers
        new = proposal(key, old.double(), x, _splits(k), lambda centers: statistics(centers, x)).to(old.dtype)
        before, after = statistics(old, x).cost, statistics(new, x).cost
        return State(Params(torch.where(after < before, new, old)), state.carry), {"j": before / len(x)}

    return Algorithm(init, step, _evaluate, _describe.call("kmeans.split_merge", k))


def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    restarts: int = 10,
    init: Any = None,
    steps: int = 300,
    tol: float = 1e-9,
    search: bool | None = None,
) -> Params:
    """The best of `restarts` runs of Lloyd's algorithm, improved by `split_merge` and settled by Lloyd's again.

    The centres are float32, unless the data is float64 or has integers of 32 or 64 bits.

    Args:
        x: The rows, [rows, features].
        k: The number of clusters.
        restarts: The number of runs, each from its own k-means++ centres. Unless `search` is False, those that
            fall far behind end early.
        init: Where to start, in place of the restarts: `Params` or centres, or a list or stack with those of each run.
            A DataFrame of centres is matched to `x` by its column names.
        steps: The most steps of each of the three stages.
        tol: Lloyd's algorithm has converged when a step lowers J by no more than this share.
        search: Whether to go on after the first stage. By default it does, unless `init` is given or three restarts
            end within 0.01% of the best J.

    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> sorted(fit(random.key(0), x, 2).centers.flatten().tolist())
    [0.5, 10.5]
    """
    x, init, names = in_one_order(x, init)
    x = as_matrix(x).detach()
    refuse_transforms((key, x))
    _checks.count_up_to("k", k, len(x))
    _checks.count("steps", steps)
    _checks.within("tol", tol, 0)
    random.checked(key)
    cpu.keep_freed_memory()
    stages = 3 if search or (search is None and init is None) else 1
    with contextlib.closing(Progress(1, Options(steps=stages * steps, progress="delayed"))) as bar:
        starts = _seeds(key, x, k, restarts) if init is None else _given_starts(init, x, k)
        race = init is None and stages > 1  # it can cost a slow starter its win, which the search tends to make up for
        best, costs = _lloyd(Tally(x, len(starts), k), starts.double(), steps, tol, bar, race=race)
        agreed = sum(j <= (1 + SEARCH_STOP.tol) * best.cost for j in costs) >= _AGREEMENT
        if stages > 1 and k > 1 and best.cost > 0 and (search or not agreed):
            found = _searched(random.fold_in(key, 0).to(x.device), best, steps, bar)
            best = best if found is None else _lloyd(best.tally, found[None], steps, tol, bar, race=False)[0]
        bar.complete()
    if not best.converged:
        warn_caller(f"not converged after {steps} steps; raise `steps`")
    # Coarse sums hold the rounding of every step, so the last one is then taken afresh.
    centers = _m_step(best.before, statistics(best.before, x), x, (), 1)[0] if best.tally.coarse else best.centers
    return _columns.named(Params(centers.to(float_dtype(x), copy=True)), names)


def _splits(k: int) -> int:
    return min(k, 2 * math.isqrt(k))


def _evaluate(params: Params, key: Key, x: Tensor) -> Info:
    return {"j": objectives.kmeans_j(params.centers.double(), x)}


def _centers(params: Params) -> Tensor:
    _checks.params_of("kmeans", params, Params)
    return as_matrix(params.centers, "params.centers")


def _given_starts(init: Any, x: Tensor, k: int) -> Tensor:
    if isinstance(init, list) and init:
        return torch.cat([_given_starts(own, x, k) for own in init])
    starts = as_array(init.centers if isinstance(init, Params) else init, "init")
    if starts.ndim > 3 or starts.shape[-2:] != (k, x.shape[1]):
        raise ValueError(
            f"`init` must be [k, features] = {[k, x.shape[1]]}, or a stack of those, not {list(starts.shape)}"
        )
    return starts.detach().to(x.device, float_dtype(x)).reshape(-1, k, x.shape[1])


def _starting(key: Key, x: Tensor, k: int, params: Params | None) -> Params:
    _checks.one_array("data", x)
    if params is None:
        return plus_plus(key, x, k)
    _checks.params_of("kmeans", params, Params)
    if params.centers.shape != (k, *x.shape[1:]) or x.ndim != 2:
        raise ValueError(
            f"`params` and `data` must be [{k}, features] and [rows, features], "
            f"not {list(params.centers.shape)} and {list(x.shape)}"
        )
    return Params(widen(params.centers))


# The stages of `fit`. They take the steps of `algorithm` and `split_merge` in a loop of their own, because a `Tally`
# changes in place, and as a carry it would cost more to copy than it saves.

_HORIZON = 10  # times the steps so far, in which a restart must be able to catch the best one at its present pace
_AGREEMENT = 3  # restarts that end at the best J, after which the search has not been seen to gain
_PROPOSALS = 24  # at most; with more clusters each one is larger, so they need no more
_ROUNDING = 1e-12  # relative differences below this must not decide anything


class _Result(NamedTuple):
    centers: Tensor  # in float64
    before: Tensor  # the centres before the last step
    cost: float
    converged: bool
    tally: Tally


def _seeds(key: Key, x: Tensor, k: int, restarts: int) -> Tensor:
    """The centres that a sweep of `algorithm` would start from."""
    restarts = _checks.count("restarts", restarts)
    each = 8 * k * (x.shape[1] + 1) + 1024  # a run's centres and sums, and its labels for the smallest block
    check_room(restarts * each, x.device, f"a fit with {restarts:,} restarts", "lower `restarts`")
    seeds = random.split(key, restarts)
    return torch.func.vmap(lambda seed: new_centers(run_keys(random.key(seed)).init, x, k))(seeds)


@torch.inference_mode()
def _lloyd(
    tally: Tally, centers: Tensor, steps: int, tol: float, bar: Progress, *, race: bool
) -> tuple[_Result, list[float]]:
    """The best of the runs from `centers`, [runs, k, features], and the J at which each of them ended.

    In a `race`, a run also ends when it has no hope of catching the best one.
    """
    best: _Result | None = None
    ended: list[float] = []
    last = [(math.inf, math.inf)] * len(centers)  # each run's J before and after its centres last moved
    for step in range(steps + 1):  # the last pass only measures J
        own = tally(centers)
        gains: list[float | None] = [None] * len(centers)
        if step < steps:
            previous, (centers, gains) = centers, _stepped(centers, own, tally.x)
        now = [(j, j - (gain or 0)) for j, gain in zip(own.cost.tolist(), gains, strict=True)]
        lowest = min([*(after for _, after in now if math.isfinite(after)), *ended], default=math.inf)
        going, won = [], []
        for run, ((j, after), (last_j, last_after)) in enumerate(zip(now, last, strict=True)):
            if not math.isfinite(after):
                continue
            # Centres that stay put would repeat J at the next step.
            at_rest = step + 1 < steps and (gain := gains[run]) is not None and gain <= _ROUNDING**2 * j
            converged = at_rest or (step < steps and j + tol * j >= last_j)
            hopeless = race and step > 0 and _is_hopeless(after, max(0, last_after - after), lowest, step)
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
    if best is None:
        raise ValueError("J is not finite, because the squares of `x` overflow; scale it down")
    return best, ended


def _is_hopeless(j: float, pace: float, lowest: float, step: int) -> bool:
    """Whether a run is too slow to catch the best one, or is creeping into the same minimum behind it."""
    gap, close = j - lowest, SEARCH_STOP.tol * lowest
    return gap > _HORIZON * step * pace or (0 < gap < close and pace < close / 10)


def _stepped(centers: Tensor, own: Statistics, x: Tensor) -> tuple[Tensor, list[float | None]]:
    """The M-step of several runs, and what it takes off each J with the labels fixed; None if a cluster is empty."""
    new = moved(centers, own.residuals, own.counts)
    gains = (new - centers).mul_(own.residuals).sum((1, 2)).tolist()
    for run, fewest in enumerate(own.counts.amin(1).tolist()):
        if not fewest:
            new[run] = _m_step(centers[run], Statistics(*(part[run] for part in own)), x, (), 1)[0]
            gains[run] = None
    return new, gains


@torch.inference_mode()
def _searched(key: Key, start: _Result, steps: int, bar: Progress) -> Tensor | None:
    """Better centres, if any are found. Proposals start large, and shrink to those of `split_merge` as they fail."""

    def tally(centers: Tensor) -> Statistics:
        return Statistics(*(part[0] for part in start.tally(centers[None])))

    centers, j, failures, k = start.centers, start.cost, 0, len(start.centers)
    fewest, count = _splits(k), max(k // 6, min(k, 3 * math.isqrt(k)))
    for own_key in random.split(key, min(steps, _PROPOSALS)):
        new = proposal(own_key, centers, start.tally.x, max(fewest, count), tally)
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


def _relocated(centers: Tensor, x: Tensor, own: Statistics, empty: Tensor) -> tuple[Tensor, Statistics]:
    """Each `empty` centre moves to one of the rows farthest from their centres, and takes it from its cluster."""
    if _checks.readable() and not _checks.plain(empty).any():
        return centers, own  # the rest would change nothing
    rows, donors = farthest(centers, x, empty.any())
    points, donors = _of_all_ranks(centers, x[rows].double(), donors)
    turn = (empty.cumsum(0) - 1).clamp(min=0)
    points, donors, moves = points[turn], donors[turn].clamp(min=0), (empty & (donors[turn] >= 0))[:, None]
    taken = moves.double()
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
