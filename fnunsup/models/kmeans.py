"""k-means: minimise J = Σᵢ min_c ‖xᵢ − c‖². The metric "j" is J per row, before the step.

`algorithm` is Lloyd's, `online` is MacQueen's, and `split_merge` leaves their local minima. All start
from greedy k-means++ (Arthur and Vassilvitskii, 2007).

>>> x = torch.tensor([[0.0], [1.0], [10.0], [11.0]])
>>> float(cost(fit(random.key(0), x, 2), x))
1.0
"""

import functools
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, _describe, objectives, random
from fnunsup._numerics import float_dtype, row_blocks, running_sum, widen
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_array
from fnunsup.models import _kmeans_moves as moves
from fnunsup.models._kmeans_seeding import new_centers
from fnunsup.models._kmeans_tally import tally
from fnunsup.models._shared.restarts import all_restarts, best_of, in_one_order, warn_unless_converged
from fnunsup.optim.schedules import Rate, Schedule, value_at
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Run, Runs
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    centers: Float[Tensor, "k features"]


@_columns.matched("params", "x")
def assign(params: Params, x: Any) -> Tensor:
    """The index of each row's nearest centre."""
    centers = _centers(params)
    return objectives.nearest_center(centers, as_matrix(x, features=centers.shape[1]))


@_columns.matched("params", "x")
def cost(params: Params, x: Any) -> Tensor:
    """J, in float64."""
    centers = _centers(params).double()
    x = as_matrix(x, features=centers.shape[1])
    return running_sum(objectives.kmeans_j(centers, block).sum() for block in row_blocks(x, 1 << 19))


@_columns.fitted_on("x")
def plus_plus(key: Key, x: Tensor, k: int) -> Params:
    """`k` rows, each the best of 2 + ln k that are drawn in proportion to their squared distance from those before.

    Of many rows, a keyed sample takes part, and any that it leaves far from every centre.
    """
    x = as_matrix(x, "data")
    return Params(widen(new_centers(key, x, x[:0], _checks.count_up_to("k", k, len(x)))))


def algorithm(k: int, *, rate: Rate | None = None) -> Algorithm:
    """Lloyd's algorithm: each centre moves to the mean of its rows, or if it has none, to a row that is served worst.

    Minibatches need a `rate` in (0, 1], a number or a schedule: the share of the newest batch in the running
    mean of each centre's rows. A centre then counts as empty only after two epochs without a row.
    """
    k = _checks.count("k", k)
    _checks.rate(rate)

    def init(key: Key, x: Tensor, params: Params | None = None) -> State:
        params = _starting(key, x, k, params)
        # "rounding" is what the params' dtype drops from the centres. At an offset, that can be a whole step.
        carry = {"rounding": torch.zeros_like(params.centers, dtype=torch.float64)}
        if rate is None:  # the row count is kept as a shape, so that `step` can check it without reading a value
            return State(params, {**carry, "rows": torch.empty(len(x), 0, device=x.device)})
        zeros = torch.zeros(k, dtype=torch.int64, device=x.device)
        counters = {"rows": zeros[0] + len(x), "count": zeros[0].clone(), "idle": zeros, "weights": zeros.double()}
        return State(params, {**carry, **counters})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        carry, dtype = state.carry, state.params.centers.dtype
        centers = state.params.centers.double() + carry["rounding"]
        own, size = _collectives.psum(tally(centers, x)), _collectives.total_rows(len(x))
        if rate is None:
            _checks.all_rows(size, len(carry["rows"]), "use `kmeans.online`, or give `kmeans.algorithm` a `rate`")
            centers, own = moves.repaired(centers, x, own, own.counts == 0)
            centers = moves.pulled(centers, own.pulls, own.counts)
        else:
            idle = torch.where(own.counts > 0, 0, carry["idle"] + size)
            empty = idle >= 2 * carry["rows"]  # that many rows in turn take in a whole epoch
            centers, own = moves.repaired(centers, x, own, empty)
            count = carry["count"]
            share = torch.where(count == 0, 1, value_at(rate, count) * torch.ones_like(count, dtype=torch.float64))
            weights = torch.where(empty, 0, (1 - share) * carry["weights"]) + share * own.counts
            centers = moves.pulled(centers, share * own.pulls, weights)
            carry = {**carry, "count": count + 1, "idle": torch.where(own.counts > 0, 0, idle), "weights": weights}
        params = Params(centers.to(dtype))
        return State(params, {**carry, "rounding": centers - params.centers}), {"j": own.cost / size}

    return Algorithm(init, step, _evaluate, _describe.call("kmeans", k, rate=rate))


def online(k: int) -> Algorithm:
    """Each centre is the mean of all rows that it has ever won.

    With `batch_size=1` this is MacQueen's rule (1967), and with more it is mini-batch k-means (Sculley, 2010).
    """
    return algorithm(k, rate=Schedule(lambda count: 1 / (count.double() + 1), "1 / (count + 1)"))


def split_merge(k: int) -> Algorithm:
    """A search on all rows: a step splits some clusters, merges as many, and keeps the result if J is lower.

    A step costs about ten of Lloyd's, so start it from centres that those have settled.
    """
    k = _checks.count("k", k)

    def init(key: Key, x: Tensor, params: Params | None = None) -> State:
        return State(_starting(key, x, k, params), {"rows": torch.empty(len(x), 0, device=x.device)})

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        _collectives.refuse("the split-merge search")
        _checks.all_rows(len(x), len(state.carry["rows"]))
        old = state.params.centers
        new = moves.proposal(key, old.double(), x).to(old.dtype)
        before, after = tally(old, x).cost, tally(new, x).cost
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

    Args:
        init: Where to start, in place of the restarts: `Params` or centres, or a list or stack with those of each run.
        steps: The most steps of each of the three stages.
        tol: Lloyd's algorithm has converged when a step lowers J by no more than this share.
        search: Whether to go on after the first stage. By default it does, unless `init` is given.
    """
    x, init, names = in_one_order(x, init)
    x, lloyd, stop = as_matrix(x).detach(), algorithm(k), plateau("j", "min", tol=tol, relative=True)
    _checks.count_up_to("k", k, len(x))
    starts = None if init is None else _given_starts(init, x, k)
    best = _lowest(all_restarts(key, lloyd, x, restarts=restarts, starts=starts, steps=steps, stop=stop), x)
    if search or (search is None and init is None):
        train = functools.partial(api.fit, data=x, steps=steps, progress=False)
        found = train(random.fold_in(key, 0), split_merge(k), params=best.params, stop=moves.SEARCH_STOP).params
        if not torch.equal(found.centers, best.params.centers):
            best = train(key, lloyd, params=found, stop=stop)
    warn_unless_converged(best)
    return _columns.named(best.params, names)


def _lowest(runs: Runs, x: Tensor) -> Run:
    """The history is a step behind the params, so J is taken afresh, in one pass for all runs."""
    if len(runs) == 1:
        return best_of(runs, "j", "min")
    costs = torch.func.vmap(lambda centers: tally(centers, x).cost)(torch.stack([run.params.centers for run in runs]))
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
