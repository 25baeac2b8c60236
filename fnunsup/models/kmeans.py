"""k-means: minimise J = Σᵢ min_c ‖xᵢ − c‖². The metric "j" is J per row, before the step.

`algorithm` is Lloyd's, `online` is MacQueen's, and `split_merge` leaves their local minima. All start
from greedy k-means++ (Arthur and Vassilvitskii, 2007).

>>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
>>> float(cost(fit(random.key(0), x, 2), x))
1.0
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from fnunsup import _checks, _collectives, _columns, _describe, _distances, objectives, random
from fnunsup._numerics import float_dtype, lower_median, row_blocks, running_sum, sum_by, widen
from fnunsup._operators import over_runs
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_array
from fnunsup.models._shared.restarts import all_restarts, best_of, in_one_order, warn_unless_converged
from fnunsup.optim.schedules import Rate, Schedule
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.backends import cpu
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Run, Runs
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
    return Params(widen(_new_centers(key, x, x[:0], _checks.count_up_to("k", k, len(x)))))


def algorithm(k: int, *, rate: Rate | None = None) -> Algorithm:
    """Lloyd's algorithm, which is EM with hard assignments: each centre moves to the mean of its rows.

    A centre that has no rows moves to one of the rows that are farthest from their centres.

    Args:
        k: The number of clusters.
        rate: Needed for minibatches: a number in (0, 1], or a schedule. It is the share of the newest batch in
            the running mean of each centre's rows. A centre then counts as empty only after two epochs without a row.

    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> run = api.fit(random.key(0), algorithm(2), x, steps=3, progress=False)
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
        new = _proposal(key, old.double(), x).to(old.dtype)
        before, after = _statistics(old, x).cost, _statistics(new, x).cost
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
        restarts: The number of runs, each from its own k-means++ centres.
        init: Where to start, in place of the restarts: `Params` or centres, or a list or stack with those of each run.
            A DataFrame of centres is matched to `x` by its column names.
        steps: The most steps of each of the three stages.
        tol: Lloyd's algorithm has converged when a step lowers J by no more than this share.
        search: Whether to go on after the first stage. By default it does, unless `init` is given.

    >>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
    >>> sorted(fit(random.key(0), x, 2).centers.flatten().tolist())
    [0.5, 10.5]
    """
    x, init, names = in_one_order(x, init)
    x, lloyd, stop = as_matrix(x).detach(), algorithm(k), plateau("j", "min", tol=tol, relative=True)
    _checks.count_up_to("k", k, len(x))
    starts = None if init is None else _given_starts(init, x, k)
    best = _lowest(all_restarts(key, lloyd, x, restarts=restarts, starts=starts, steps=steps, stop=stop), x)
    if search or (search is None and init is None):
        train = functools.partial(api.fit, data=x, steps=steps, progress=False)
        found = train(random.fold_in(key, 0), split_merge(k), params=best.params, stop=SEARCH_STOP).params
        if not torch.equal(found.centers, best.params.centers):
            best = train(key, lloyd, params=found, stop=stop)
    warn_unless_converged(best)
    return _columns.named(best.params, names)


def _lowest(runs: Runs, x: Tensor) -> Run:
    """The history is a step behind the params, so J is taken afresh, in one pass for all runs."""
    if len(runs) == 1:
        return best_of(runs, "j", "min")
    costs = torch.func.vmap(lambda centers: _statistics(centers, x).cost)(
        torch.stack([run.params.centers for run in runs])
    )
    return best_of(runs, dict(zip(runs, costs, strict=True)).__getitem__, "min")


def _evaluate(params: Params, key: Key, x: Tensor) -> Info:
    return {"j": objectives.kmeans_j(params.centers.double(), x)}


def _centers(params: Params) -> Tensor:
    _checks.params_of("kmeans", params, Params)
    return as_matrix(params.centers, "params.centers")


def _given_starts(init: Any, x: Tensor, k: int) -> list[Params]:
    if isinstance(init, list) and init:
        return [start for own in init for start in _given_starts(own, x, k)]
    starts = as_array(init.centers if isinstance(init, Params) else init, "init")
    if starts.ndim > 3 or starts.shape[-2:] != (k, x.shape[1]):
        raise ValueError(
            f"`init` must be [k, features] = {[k, x.shape[1]]}, or a stack of those, not {list(starts.shape)}"
        )
    return [Params(centers) for centers in starts.to(x.device, float_dtype(x)).reshape(-1, k, x.shape[1])]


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


# The E-step and the M-step


class _Statistics(NamedTuple):
    """In float64. A cluster's mean is its centre plus `residuals / counts`."""

    counts: Tensor  # [k]
    residuals: Tensor  # [k, features]: Σ (x − c) over each centre's rows
    cost: Tensor  # J


def _e_step(centers: Tensor, key: Key, x: Tensor) -> tuple[_Statistics, Info]:
    return _statistics(centers, x), {}


def _m_step(centers: Tensor, own: _Statistics, x: Tensor, running: Any, share: float) -> tuple[Tensor, Any, Info]:
    centers, own = _relocated(centers, x, own, own.counts == 0)
    return _moved(centers, own.residuals, own.counts), running, {"cost": own.cost}


class _Seen(NamedTuple):
    """What minibatch k-means remembers of earlier batches."""

    weights: Tensor  # [k]: the running average of each centre's number of rows
    idle: Tensor  # [k]: the rows that have passed since each centre last won one
    patience: Tensor  # two epochs of rows, which is the shortest stretch that is sure to hold every row


def _no_rows_seen(centers: Tensor, x: Tensor) -> _Seen:
    zeros = torch.zeros(len(centers), dtype=torch.int64, device=x.device)
    return _Seen(zeros.double(), zeros, zeros[0] + 2 * len(x))


def _online_m_step(
    centers: Tensor, own: _Statistics, x: Tensor, seen: _Seen, share: Tensor
) -> tuple[Tensor, _Seen, Info]:
    """A centre is already the mean of its earlier rows, so their residuals are zero and only their weight is kept."""
    idle = torch.where(own.counts > 0, 0, seen.idle + _collectives.total_rows(len(x)))
    empty = idle >= seen.patience
    centers, own = _relocated(centers, x, own, empty)
    weights = torch.where(empty, 0, (1 - share) * seen.weights) + share * own.counts
    seen = seen._replace(weights=weights, idle=torch.where(own.counts > 0, 0, idle))
    return _moved(centers, share * own.residuals, weights), seen, {"cost": own.cost}


def _moved(centers: Tensor, residuals: Tensor, weights: Tensor) -> Tensor:
    """`centers + residuals / weights`. A centre with no weight stays put."""
    weights = weights[:, None]
    return torch.where(weights > 0, centers + residuals / torch.where(weights > 0, weights, 1), centers)


def _relocated(centers: Tensor, x: Tensor, own: _Statistics, empty: Tensor) -> tuple[Tensor, _Statistics]:
    """Each `empty` centre moves to one of the rows farthest from their centres, and takes it from its cluster."""
    if _checks.readable() and not _checks.plain(empty).any():
        return centers, own  # the rest would change nothing
    rows, donors = _farthest(centers, x, empty.any())
    points, donors = _of_all_ranks(centers, x[rows].double(), donors)
    turn = (empty.cumsum(0) - 1).clamp(min=0)
    points, donors, moves = points[turn], donors[turn].clamp(min=0), (empty & (donors[turn] >= 0))[:, None]
    taken = moves.double()
    counts = own.counts + (taken - sum_by(donors, taken, len(centers)))[:, 0]
    residuals = own.residuals - sum_by(donors, taken * (points - centers[donors]), len(centers))
    return torch.where(moves, points, centers), _Statistics(counts, residuals, own.cost)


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


# The split-merge search

_NEIGHBOURS = 3  # that a centre may merge with
_STEPS_SPLIT, _STEPS_MERGED = 4, 3  # of Lloyd's algorithm, to let a proposal settle


def _proposal(key: Key, centers: Tensor, x: Tensor) -> Tensor:
    """Add about √k centres where rows are served worst, then merge as many pairs where that costs least."""
    k = len(centers)
    drawn = _new_centers(key, x, centers, math.isqrt(k))
    # The draws come from a sample, which can miss a rare cluster. This row comes from all of them.
    stray = x[_farthest(centers, x, torch.ones((), dtype=torch.bool, device=x.device))[0][:1]]
    more, counts = _settled(torch.cat([centers, drawn.double(), stray.double()]), x, _STEPS_SPLIT)
    return _settled(_merged(more, counts, k), x, _STEPS_MERGED)[0]


def _settled(centers: Tensor, x: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    for _ in range(steps):
        counts, residuals, _ = _statistics(centers, x)
        centers = _moved(centers, residuals, counts)
    return centers, counts


def _merged(centers: Tensor, counts: Tensor, k: int) -> Tensor:
    """Down to `k` centres, each time merging the neighbours that raise J least, as in Ward's linkage."""
    index, near = torch.arange(len(centers), device=centers.device), min(len(centers), _NEIGHBOURS + 1)
    fixed = centers.detach()
    neighbours = [
        torch.cdist(block, fixed, compute_mode="donot_use_mm_for_euclid_dist").topk(near, largest=False).indices
        for block in fixed.split(256)
    ]
    pairs = torch.stack([index.repeat_interleave(near), torch.cat(neighbours).flatten()])
    gone = torch.zeros_like(index)
    for _ in range(len(centers) - k):
        sizes, gaps = counts[pairs], centers[pairs[1]] - centers[pairs[0]]
        shares = sizes[1] / sizes.sum(0).clamp(min=1)
        best = torch.where(pairs[0] == pairs[1], math.inf, sizes[0] * shares * gaps.square().sum(1)).argmin()[None]
        kept, lost = pairs[:, best]
        centers = torch.where((index == kept)[:, None], centers + shares[best] * gaps[best], centers)
        counts = torch.where(index == kept, counts + counts[lost], counts)
        pairs, gone = torch.where(pairs == lost, kept, pairs), gone + (index == lost)
    return centers[gone.argsort(stable=True)[:k]]


# Greedy k-means++. Like the passes below, it is an operator that serves all runs of a sweep at once. Its `x` is
# [sets, rows, features], and its other arguments are [sets, runs, ...], where the runs of a set share its data.

_SAMPLE_ELEMENTS = 1 << 21  # of the samples that are held at once, in float64
_SAMPLE_ROWS = 1 << 14


def _new_centers(key: Key, x: Tensor, centers: Tensor, count: int) -> Tensor:
    """`count` rows of `x` to join `centers`, of which there may be none."""
    sample_key, draw_key = random.split(random.checked(key).to(x.device))
    trials = 2 + int(math.log(len(centers) + count))
    draws = random.uniform(draw_key, (count, trials), dtype=torch.float64)
    return x[_choose_op(x, centers.double(), sample_key, draws)[0]]


def _choose_all(x: Tensor, centers: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    """The indices of each run's new centres.

    Runs go a few at a time, each on its own sample, so that memory grows with neither the runs nor the rows.
    A run's `reach` is the largest squared distance that its centres leave in its sample.
    """
    (sets, runs, count, trials), (_, rows, features) = draws.shape, x.shape
    size = min(rows, max(8 * (centers.shape[2] + count), min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // features)))
    edges = torch.arange(size + 1, device=x.device) * rows // size
    (chosen,) = _choose_shapes(x, centers, keys, draws)
    together = max(1, _SAMPLE_ELEMENTS // (size * (features + 4 * trials)))
    reach = draws.new_empty(sets, runs)

    def sampled(key: Key) -> Tensor:  # one row from each of `size` stretches, so sorted data is covered evenly
        return random.randint(key, size, edges[:-1], edges[1:])

    for piece in torch.arange(sets * runs, device=x.device).split(together):
        group, run = piece // runs, piece % runs
        index = torch.stack([*map(sampled, keys[group, run])]) if size < rows else edges[:-1].expand(len(piece), -1)
        picks, reach[group, run] = _greedy(x[group[:, None], index].double(), centers[group, run], draws[group, run])
        chosen[group, run] = index.gather(1, picks)
    if size == rows or centers.shape[2]:
        return [chosen]

    # A sample can miss a rare cluster. Then the draws are made again, with the rows that it left farthest.
    seeds = x[torch.arange(sets, device=x.device)[:, None, None], chosen].double()
    for own, run in _missed_something(x, seeds, reach).nonzero().tolist():
        strays = _strays(x[own], seeds[own, run], reach[own, run], max(count, size // 8))
        index = torch.cat([sampled(keys[own, run]), strays])
        weights = torch.cat([reach.new_full((size,), rows / size), reach.new_ones(len(strays))])
        picks, _ = _greedy(x[None, own, index].double(), centers[None, own, run], draws[None, own, run], weights)
        chosen[own, run] = index[picks[0]]
    return [chosen]


def _choose_shapes(x: Tensor, centers: Tensor, keys: Tensor, draws: Tensor) -> list[Tensor]:
    return [keys.new_empty(draws.shape[:3])]


_choose_op = over_runs("kmeans_seeds", _choose_all, _choose_shapes)


def _greedy(sample: Tensor, centers: Tensor, draws: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The indices of the new centres in `sample`, [runs, rows, features], and the largest squared distance left.

    `sample` is centred in place. `weights` is the number of rows that each of its own stands for.
    """
    runs, rows, _ = sample.shape
    origin = lower_median(sample[:, :: -(-rows // 32)], 1)
    norms = torch.linalg.vector_norm(sample.sub_(origin), dim=2).square_()[:, None]
    each = torch.arange(runs, device=sample.device)
    distances = functools.partial(_distances.squared_to_rows, x=sample, norms=norms)
    nearest = torch.full_like(norms, math.inf)
    for points in (centers - origin).split(8, 1) if centers.shape[1] else ():
        nearest = nearest.minimum(distances(points).amin(1, keepdim=True))
    chosen = []
    for i, uniforms in enumerate(draws.unbind(1)):
        first = i == 0 and not centers.shape[1]
        totals = (nearest[:, 0] if weights is None else nearest[:, 0] * weights).cumsum(1)
        weighted = torch.searchsorted(totals, uniforms * totals[:, -1:]).clamp(max=rows - 1)
        # Uniform at first, and when every row is on a centre.
        candidates = torch.where(totals[:, -1:].nan_to_num(posinf=0) > 0, weighted, (uniforms * rows).long())
        candidates = candidates[:, :1] if first else candidates
        after = distances(sample[each[:, None], candidates]).clamp_(max=nearest)
        costs = after.sum(2) if weights is None else after @ weights
        # Two rows that help only each other gain the same. Rounding must not be what picks one.
        best = (costs <= costs.amin(1, keepdim=True) * (1 + 1e-9)).byte().argmax(1)
        nearest = after[each, best, None]
        chosen.append(candidates[each, best])
    return torch.stack(chosen, 1), nearest[:, 0].amax(1)


def _missed_something(x: Tensor, seeds: Tensor, reach: Tensor) -> Tensor:
    """Whether rows beyond the `reach` of a run's sample add half as much to J as its average cluster does."""
    cost, beyond = torch.zeros_like(reach), torch.zeros_like(reach)
    for block in _exact_blocks(x, seeds):
        cost += block.distances.sum(2)
        beyond += block.distances.sub_(reach[..., None]).clamp_(min=0).sum(2)
    return 2 * seeds.shape[2] * beyond > cost


def _strays(x: Tensor, seeds: Tensor, reach: Tensor, most: int) -> Tensor:
    """The indices of the `most` farthest rows that are beyond `reach`."""
    largest, rows, start = reach.new_empty(0), torch.empty(0, dtype=torch.int64, device=x.device), 0
    for block in _exact_blocks(x[None], seeds[None, None]):
        distances = block.distances[0, 0]
        far = (distances > reach).nonzero()[:, 0]
        largest, order = torch.cat([largest, distances[far]]).sort(stable=True, descending=True)
        largest, rows, start = largest[:most], torch.cat([rows, start + far])[order[:most]], start + len(distances)
    return rows


# The passes over the rows: one for all runs, in memory that does not grow with the rows.


def _statistics(centers: Tensor, x: Tensor) -> _Statistics:
    # Under vmap an autograd.Function costs a millisecond, which the training loop need not pay.
    differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return _Statistics(*(_DifferentiableStatistics.apply if differentiated else _statistics_op)(x, centers.double()))


@cpu.fast_products()
def _statistics_all(x: Tensor, centers: Tensor) -> list[Tensor]:
    counts, residuals, cost = (result.zero_() for result in _statistics_shapes(x, centers))
    _, runs, k, _ = centers.shape
    sizes, sums = torch.zeros_like(counts), torch.zeros_like(residuals)  # of the rows that can be added up as shifted
    for block in _distances.nearest_blocks(x, centers):
        for pairs, gaps in _distances.differences(block, centers):
            clusters = (pairs[0] * runs + pairs[1]) * k + block.labels[pairs]
            residuals += sum_by(clusters, gaps, counts.numel()).view_as(residuals)
            counts += clusters.bincount(minlength=counts.numel()).view_as(counts)
            block.distances[pairs] = gaps.square_().sum(1)
            block.labels[pairs] = k  # a spare label, since these are done
        new_sizes, new_sums = _sums_by_label(block.shifted, block.labels, k + 1)
        sizes += new_sizes[:, :, :k]
        sums += new_sums[:, :, :k]
        cost += block.distances.sum(2)
    origin, weights, biases = block.frame
    shifted = centers - origin[:, None]
    # Rounding a centre errs alike for all its rows. Left in J, that would hide the small gains near convergence.
    bias_errors, weight_errors = shifted.square().sum(3) - biases[..., 0], 2 * shifted + weights.view_as(sums)
    rounding = sizes * bias_errors - (sums * weight_errors).sum(3)
    cost += torch.where(sizes > 0, rounding, 0).sum(2)
    return [counts + sizes, residuals + (sums - sizes[..., None] * shifted), cost]


def _statistics_shapes(x: Tensor, centers: Tensor) -> list[Tensor]:
    return [centers.new_empty(centers.shape[:axes]) for axes in (3, 4, 2)]


# The names of operators are part of what a checkpoint is recognised by.
_statistics_op = over_runs("kmeans_tally", _statistics_all, _statistics_shapes)


def _sums_by_label(shifted: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each run's number and sum of rows with each label. It reads a row once for each run, whatever the `count`."""
    sets, runs, rows = labels.shape
    if labels.is_cpu:  # NumPy sorts short integers by radix, ten times as fast as torch does at this length
        order = torch.from_numpy(labels.numpy().astype(np.min_scalar_type(count)).argsort(kind="stable"))
    else:
        order = labels.argsort(stable=True)
    if sets > 1:
        order += rows * torch.arange(sets, device=labels.device)[:, None, None]
    firsts = torch.arange(0, sets * runs * count, count, device=labels.device).view(sets, runs, 1)
    sizes = (labels + firsts).flatten().bincount(minlength=sets * runs * count)
    # A long float32 sum drifts, so each is cut into pieces, which hold about one number for each row.
    pieces = max(1, rows // (count * max(32, shifted.shape[2])))
    starts = (sizes.cumsum(0) - sizes)[:, None] + sizes[:, None] * torch.arange(pieces, device=sizes.device) // pieces
    sums = torch.nn.functional.embedding_bag(order.flatten(), shifted.flatten(0, 1), starts.flatten(), mode="sum")
    sums = sums.view(sets, runs, count, pieces, -1)
    return sizes.view(sets, runs, count), sums.double().sum(3) if pieces > 1 else sums[:, :, :, 0]


class _DifferentiableStatistics(torch.autograd.Function):
    """The labels are constant almost everywhere, and with them fixed the statistics are a function of x − c."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, centers: Tensor) -> tuple[Tensor, ...]:
        return tuple(_statistics_op(x, centers))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor, by_residuals: Tensor, by_cost: Tensor) -> tuple[Tensor | None, Tensor]:
        x, centers = ctx.saved_tensors
        labels = objectives.nearest_center(centers, x)
        by_gaps = by_residuals[labels] + 2 * by_cost * (x - centers[labels])
        return by_gaps.to(x.dtype) if x.is_floating_point() else None, -sum_by(labels, by_gaps, len(centers))

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor | None, of_centers: Tensor) -> tuple[Tensor, ...]:
        x, centers = ctx.saved_tensors
        labels = objectives.nearest_center(centers, x)
        of_gaps = (0 if of_x is None else of_x) - of_centers[labels]
        of_cost = 2 * (of_gaps * (x - centers[labels])).sum()
        return torch.zeros_like(centers[:, 0]), sum_by(labels, of_gaps, len(centers)), of_cost


def _farthest(centers: Tensor, x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the k rows that are farthest from their centres, in that order, and their labels.

    A label is −1 if the row lies on its centre. Unless `wanted`, there is no pass, and all labels are −1.
    """
    rows, labels = _farthest_op(x, centers.double(), wanted)
    return rows, labels


def _farthest_all(x: Tensor, centers: Tensor, wanted: Tensor) -> list[Tensor]:
    rows, labels = (result.zero_() for result in _farthest_shapes(x, centers, wanted))
    largest, start = centers.new_zeros(rows.shape), 0
    for block in _exact_blocks(x, centers) if wanted.any() else ():
        index = torch.arange(start, start := start + block.x.shape[1], device=x.device).expand_as(block.labels)
        largest, order = torch.cat([largest, block.distances], 2).sort(stable=True, descending=True)
        largest, order = largest[..., : rows.shape[2]], order[..., : rows.shape[2]]
        rows, labels = (torch.cat(both, 2).gather(2, order) for both in ((rows, index), (labels, block.labels)))
    return [rows, torch.where(wanted[..., None] & (largest > 0), labels, -1)]


def _farthest_shapes(x: Tensor, centers: Tensor, wanted: Tensor) -> list[Tensor]:
    return [centers.new_empty(centers.shape[:3], dtype=torch.int64) for _ in range(2)]


_farthest_op = over_runs("kmeans_farthest", _farthest_all, _farthest_shapes)


def _exact_blocks(x: Tensor, centers: Tensor) -> Iterator[_distances.Block]:
    """Blocks of rows with their nearest centres, in which the distances that cancelled have been taken again."""
    for block in _distances.nearest_blocks(x, centers):
        for pairs, gaps in _distances.differences(block, centers):
            block.distances[pairs] = gaps.square_().sum(1)
        yield block
