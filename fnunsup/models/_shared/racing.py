"""Restarts that take their steps side by side, and only for as long as they can still win.

Methods like EM spend most of their steps on a crawl towards an optimum, and most restarts end at a poor optimum or at
one that another restart has too. So a run rests while it is too far behind the leader for its pace, or follows a better
run to the same place, and a run that crawls gets Nesterov's momentum, with the restarts of O'Donoghue and Candès
(2015). A sweep cannot do this, because its runs must not depend on each other.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import random, tree
from fnunsup._sizes import check_room, free_bytes
from fnunsup.models._shared.restarts import refuse_transforms, warn_unless_converged
from fnunsup.random import Key
from fnunsup.train.backends import cpu
from fnunsup.train.backends.programs import all_finite
from fnunsup.train.engine.options import Options, check_device
from fnunsup.train.engine.progress import Progress
from fnunsup.train.engine.step import over_runs, run_keys
from fnunsup.train.protocol import Algorithm, State
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import Plateau
from fnunsup.tree import Tree

# A run rests unless its present pace would bring it level with the leader within a number of steps. That is this many
# for the second, a quarter for the third, and so on, down to the `horizon` of the rules.
_HORIZON = 1000
_SLOW = 0.2  # a run crawls if each step gains more than this share of the step before
_SAME_SHARES = 0.01  # relative to an even share
_TOGETHER = 1 << 23  # the most numbers that the runs of one call of the step may work on


class Rules(NamedTuple):
    """What a race must know of a method. The functions take and give the params, or the states, of stacked runs."""

    start: Callable[[Key], Tree]  # from a key for each run
    step: Callable[[Tree], tuple[Tree, Tensor]]  # gives also each run's metric, which is NaN for params that failed
    onward: Callable[[Tree, Tree, Tensor], Tree] | None  # (params, those before them, how far to go on that way)
    shares: Callable[[Tree], Tensor] | None  # [runs, components]: probabilities that tell one optimum from another
    size: int  # about how many numbers a run works on in a step
    horizon: float = 10  # raise it where runs often stall and then leap; if it is infinite, none rests for its pace
    close: float = 1e-3  # a run follows another if their metrics are this close, and their shares agree


@dataclasses.dataclass
class _Runner:
    value: float = -math.inf  # of the metric
    gain: float = math.inf  # in the last step
    pace: float = math.inf  # the larger of the last two gains
    steps: int = 0
    streak: int = 0  # of slow steps that gained
    plain: bool = True  # whether `value` comes from a step without momentum
    mark: float = -math.inf  # the value when it last rose by more than the tolerance
    stale: int = 0  # steps since then
    shares: list[float] | None = None  # in order of size
    status: str = "unfinished"

    @property
    def momentum(self) -> float:
        return max(0, (self.streak - 1) / (self.streak + 2))

    def update(self, value: float, plain: bool, stop: Plateau, steps: int) -> bool:
        """Note a step that ended at `value`, and say whether it stands. One with momentum must have gained."""
        gain, tol = value - self.value, stop.tol * (abs(value) if stop.relative else 1)
        stands = math.isfinite(value) and (plain or gain > 0)
        self.steps += 1
        if self.steps >= stop.after:
            self.mark, self.stale = (value, 0) if stands and value > self.mark + tol else (self.mark, self.stale + 1)
        patient = stop.patience > 1
        settled = (self.stale >= stop.patience) if patient else (plain and self.plain and gain <= tol)
        if plain and not stands:
            self.status = "diverged"
        elif settled:
            self.status = "converged"
        elif self.steps == steps:
            self.status = "finished"
        if patient:  # it needs no plain step to end on, so momentum starts at once
            self.streak = max(self.streak, 1) + 1 if stands else 0
        else:
            crawls = gain > tol and (not plain or gain > _SLOW * self.gain)
            self.streak = self.streak + 1 if stands and crawls else 0
        if stands:
            self.pace = max(gain, self.gain) if self.steps > 2 else gain
            self.value, self.gain, self.plain = value, gain, plain
        return stands


class _Field:
    """The params of all runs, and those of a step ago. While the same runs go on, nothing is copied."""

    def __init__(self, params: Tree) -> None:
        self._all, self.rebuild = tree.flatten(params)
        self._all_before = [x.clone() for x in self._all]
        self._rows: list[int] = []
        self.now: list[Tensor] = []  # the leaves of the selected runs
        self.before: list[Tensor] = []

    def select(self, rows: list[int]) -> None:
        if rows == self._rows:
            return
        old, new = (self._all[0].new_tensor(own, dtype=torch.int64) for own in (self._rows, rows))
        for whole, part in zip(self._all + self._all_before, self.now + self.before, strict=bool(self._rows)):
            whole.index_copy_(0, old, part)
        self.now, self.before = ([x.index_select(0, new) for x in own] for own in (self._all, self._all_before))
        self._rows = rows

    def move(self, params: Tree, stands: list[bool]) -> None:
        """A run whose step does not stand stays where it is."""
        self.before, self.now = self.now, tree.leaves(params)
        if not all(stands):
            mask = self._all[0].new_tensor(stands, dtype=torch.bool)
            self.now = [torch.where(per_run(mask, x), x, old) for x, old in zip(self.now, self.before, strict=True)]


@torch.no_grad()
def race(
    key: Key,
    rules: Rules,
    *,
    restarts: int,
    steps: int,
    stop: Plateau,
    counts: Callable[[Run], bool] = lambda run: True,
    given: Sequence[Tree] = (),
) -> list[Run]:
    """The runs that were the best at their end, each with only the last value in its history.

    Args:
        restarts: The number of random starts.
        stop: Its metric is maximised. With a patience of 1, a run has converged when a step without momentum gains no
            more than its `tol`. With a longer one, that many steps of any kind must gain no more in a row.
        counts: If it is false for the best run, that run leaves the race, and those that rested on its account go on.
        given: The params or states of further starts.
    """
    refuse_transforms((key, given))
    check_device("x", key.device)
    cpu.keep_freed_memory()
    options, together = Options(steps=steps, stop=stop, progress="delayed"), max(1, _TOGETHER // rules.size)
    if not (together := min(together, int(free_bytes(key.device) // (8 * rules.size)))):
        needed = f"the fit needs about {8e-6 * rules.size:,.1f} MB, which are not free"
        raise MemoryError(f"even with one run at a time, {needed}; use a smaller model or less data")
    field = _Field(_starts(key, rules, restarts, given, together))

    def advance(rows: list[int]) -> None:
        field.select(rows)
        start, momenta = field.rebuild(field.now), [runners[row].momentum if rules.onward else 0 for row in rows]
        if rules.onward and any(momenta):
            start = rules.onward(start, field.rebuild(field.before), key.new_tensor(momenta, dtype=torch.float64))
        new, values = rules.step(start)
        outcomes = zip(rows, values.tolist(), momenta, strict=True)
        field.move(new, [runners[row].update(value, not push, stop, steps) for row, value, push in outcomes])
        if rules.shares and len(runners) > 1:
            for row, shares in zip(rows, rules.shares(field.rebuild(field.now)).tolist(), strict=True):
                runners[row].shares = sorted(shares)

    def result(row: int) -> Run:
        field.select([row])
        found, own = field.rebuild([x[0].clone() for x in field.now]), runners[row]
        state = found if isinstance(found, State) else State(found, ())
        history = {stop.metric: torch.tensor([own.value], dtype=torch.float64)}
        return Run(state, None, history, {}, own.status, {"restart": row}, {"steps": steps, "steps_taken": own.steps})

    runners = [_Runner() for _ in range(restarts + len(given))]
    ranked = list(range(len(runners)))
    winners: list[Run] = []
    with contextlib.closing(Progress(1, options)) as progress:
        while ranked := sorted((i for i in ranked if runners[i].status != "diverged"), key=lambda i: -runners[i].value):
            if going := _hopeful(ranked, runners, rules):
                for i in range(0, len(going), together):
                    advance(going[i : i + together])
                progress.add(1)
            else:
                winners.append(result(ranked.pop(0)))
                if counts(winners[-1]):
                    break
    return winners


def winner(key: Key, rules: Rules, *, warn: bool = True, **options: Any) -> Tree:
    """The params of the best run of a `race`, by default with a warning if it has not converged."""
    if not (runs := race(key, rules, **options)):
        raise ValueError("all runs diverged or have no finite score, so none is best")
    if warn:
        warn_unless_converged(runs[0])
    return runs[0].params


def rules_of(algorithm: Algorithm, data: Tree, metric: str, size: int) -> Rules:
    """For an algorithm that draws nothing in its step. Each run keeps its own carry, and goes on to its end."""
    key = random.key(0, device=tree.leaves(data)[0].device)

    def start(keys: Key) -> State:
        return each(lambda key: algorithm.init(key, data), keys)

    def step(states: State) -> tuple[State, Tensor]:
        new, info = each(lambda state: algorithm.step(key, state, data), states)
        return new, torch.where(all_finite(new.params), info[metric], torch.nan)

    return Rules(start, step, None, None, size, horizon=math.inf)


def start_and_step(algorithm: Algorithm, data: Tree, metric: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Those of the `Rules` for an algorithm that draws nothing in its step, and whose carry is a constant."""
    shared: list[Any] = []

    def start(keys: Key) -> Tree:
        params, carry = each(lambda key: algorithm.init(key, data), keys)
        shared[:] = tree.take((keys, carry), 0)
        return params

    def step(params: Tree) -> tuple[Tree, Tensor]:
        state, info = algorithm.step(shared[0], State(params, shared[1]), data)
        return state.params, info[metric]

    def checked(params: Tree) -> tuple[Tree, Tensor]:
        new, values = each(step, params)
        return new, torch.where(all_finite(new), values, torch.nan)

    return start, checked


def each(fn: Callable[[Tree], Tree], stacked: Tree) -> Tree:
    """`vmap`, which a single run is faster without."""
    return over_runs(fn, stacked, vmapped=tree.rows(stacked) != 1)


def per_run(values: Tensor, like: Tensor) -> Tensor:
    """A value for each run, in a shape that broadcasts against the stacked `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def onward(now: Tensor, before: Tensor, momenta: Tensor) -> Tensor:
    """`now`, moved on by a share of the way from `before`. Each run has its own share."""
    return torch.addcmul(now, per_run(momenta, now), now - before)


def onward_by_factor(now: Tensor, before: Tensor, momenta: Tensor) -> Tensor:
    """As `onward`, in logarithms, for values that must not turn negative."""
    return now * (now / before).nan_to_num(1, 1) ** per_run(momenta, now)


def onward_probabilities(now: Tensor, before: Tensor, momenta: Tensor) -> Tensor:
    odds = onward_by_factor(now, before, momenta)
    return odds / odds.sum(-1, keepdim=True)


def _starts(key: Key, rules: Rules, restarts: int, given: Sequence[Tree], together: int) -> Tree:
    parts = [tree.stack(list(given))] if given else []
    if restarts:
        keys = each(lambda seed: run_keys(random.key(seed)).init, random.split(key, restarts))  # as in `all_restarts`
        first = rules.start(keys[:together])
        numbers = 5 * restarts * sum(x[0].numel() for x in tree.leaves(first))
        check_room(numbers, key.device, f"a fit with {restarts:,} restarts", "lower `restarts`")
        parts = [first, *map(rules.start, keys.split(together)[1:]), *parts]
    return tree.map(lambda *xs: torch.cat(xs), *parts)


def _hopeful(ranked: list[int], runners: list[_Runner], rules: Rules) -> list[int]:
    """Which of the `ranked` runs, the best first, take the next step."""

    def are_alike(row: int, other: int) -> bool:
        own, others = runners[row].shares or [], runners[other].shares or []
        return all(abs(a - b) < _SAME_SHARES / len(own) for a, b in zip(own, others, strict=True))

    def is_hopeful(place: int, row: int) -> bool:
        own = runners[row]
        behind, reach = runners[ranked[0]].value - own.value, max(rules.horizon, _HORIZON / max(place, 1) ** 2)
        if own.status != "unfinished" or (reach < math.inf and behind > reach * max(own.pace, 0)):
            return False
        ahead = (ranked[i] for i in reversed(range(place)))
        close = itertools.takewhile(lambda other: runners[other].value - own.value < rules.close, ahead)
        return own.shares is None or not any(are_alike(row, other) for other in close)

    return sorted(row for place, row in enumerate(ranked) if is_hopeful(place, row))
