"""Restarts of EM that take their steps side by side, and only for as long as they can still win.

EM spends most of its steps on a crawl towards an optimum, and most restarts end at a poor optimum or at one that
another restart has too. So a run rests while it is too far behind the leader for its pace, or follows a better run to
the same place, and a run that crawls gets Nesterov's momentum, with the restarts of O'Donoghue and Candès (2015).
A sweep cannot do this, because its runs must not depend on each other.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import random, tree
from fnunsup._sizes import check_room, free_bytes
from fnunsup.random import Key
from fnunsup.train.backends import cpu
from fnunsup.train.backends.programs import all_finite
from fnunsup.train.engine.options import Options, check_device
from fnunsup.train.engine.progress import Progress
from fnunsup.train.engine.step import run_keys
from fnunsup.train.protocol import Algorithm, State
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import Plateau
from fnunsup.tree import Tree

# A run rests unless its present pace would bring it level with the leader within a number of steps. That is this many
# for the second, a quarter for the third, and so on, down to the `horizon` of the rules.
_HORIZON = 1000
_SLOW = 0.2  # a run crawls if each step gains more than this share of the step before
_SAME_VALUE, _SAME_SHARES = 1e-3, 0.01  # in nats per row, and relative to an even share
_TOGETHER = 1 << 23  # the most numbers that the runs of one call of the step may work on


class Rules(NamedTuple):
    """What a race must know of a method. The functions take and give the params of several runs, stacked."""

    start: Callable[[Key], Tree]  # from a key for each run
    step: Callable[[Tree], tuple[Tree, Tensor]]  # gives also each run's metric, which is NaN for params that failed
    onward: Callable[[Tree, Tree, Tensor], Tree]  # (params, those before them, how far to go on in that direction)
    shares: Callable[[Tree], Tensor]  # [runs, components]: probabilities that tell one optimum from another
    size: int  # about how many numbers a run works on in a step
    horizon: int = 10  # raise it where runs often stall and then leap


@dataclasses.dataclass
class _Runner:
    value: float = -math.inf  # of the metric
    gain: float = math.inf  # in the last step
    pace: float = math.inf  # the larger of the last two gains
    steps: int = 0
    streak: int = 0  # of slow steps that gained
    plain: bool = True  # whether `value` comes from a step without momentum
    status: str = "unfinished"

    @property
    def momentum(self) -> float:
        return max(0, (self.streak - 1) / (self.streak + 2))

    def update(self, value: float, tol: float, steps: int) -> bool:
        """Note a step that ended at `value`, and say whether it stands. One with momentum must have gained."""
        plain, gain = not self.momentum, value - self.value
        stands = math.isfinite(value) and (plain or gain > 0)
        self.steps += 1
        if plain and not stands:
            self.status = "diverged"
        elif plain and self.plain and gain <= tol:
            self.status = "converged"
        elif self.steps == steps:
            self.status = "finished"
        crawls = gain > tol and (not plain or gain > _SLOW * self.gain)
        self.streak = self.streak + 1 if stands and crawls else 0
        if stands:
            self.pace = max(gain, self.gain) if self.steps > 2 else gain
            self.value, self.gain, self.plain = value, gain, plain
        return stands


@torch.no_grad()
def race(
    key: Key, rules: Rules, *, restarts: int, steps: int, stop: Plateau, counts: Callable[[Run], bool]
) -> list[Run]:
    """The runs that were the best at their end, each with only the last value in its history.

    A run has converged when a plain step of EM raises the metric of `stop` by no more than its `tol`. If
    `counts(run)` is false for the best, it leaves the race, and the runs that rested on its account go on.
    """
    check_device("x", key.device)
    cpu.keep_freed_memory()
    options, together = Options(steps=steps, stop=stop, progress="delayed"), max(1, _TOGETHER // rules.size)
    if not (together := min(together, int(free_bytes(key.device) // (8 * rules.size)))):
        needed = f"the fit needs about {8e-6 * rules.size:,.1f} MB, which are not free"
        raise MemoryError(f"even with one run at a time, {needed}; use a smaller model or less data")
    seeds = [random.key(seed, device=key.device) for seed in random.split(key, restarts).tolist()]
    keys = torch.vmap(lambda key: run_keys(key).init)(torch.stack(seeds))  # as in `all_restarts`
    first = rules.start(keys[:together])
    numbers = 3 * restarts * sum(x[0].numel() for x in tree.leaves(first))
    check_room(numbers, key.device, f"a fit with {restarts:,} restarts", "lower `restarts`")
    params = tree.map(lambda *xs: torch.cat(xs), first, *map(rules.start, keys.split(together)[1:]))
    earlier = tree.map(torch.clone, params)

    def advance(rows: list[int]) -> None:
        index, momenta = keys.new_tensor(rows), [runners[row].momentum for row in rows]
        start = now = tree.map(lambda x: x.index_select(0, index), params)
        if any(momenta):
            start = rules.onward(
                now,
                tree.map(lambda x: x.index_select(0, index), earlier),
                keys.new_tensor(momenta, dtype=torch.float64),
            )
        new, values = rules.step(start)
        stands = [runners[row].update(value, stop.tol, steps) for row, value in zip(rows, values.tolist(), strict=True)]
        if not all(stands):
            index, now, new = tree.map(lambda x: x[keys.new_tensor(stands, dtype=torch.bool)], (index, now, new))
        tree.map(lambda whole, part: whole.index_copy_(0, index, part), (earlier, params), (now, new))

    def result(row: int) -> Run:
        state, own = State(tree.map(lambda x: x[row].clone(), params), ()), runners[row]
        history = {stop.metric: torch.tensor([own.value], dtype=torch.float64)}
        return Run(state, None, history, {}, own.status, {"restart": row}, {"steps": steps, "steps_taken": own.steps})

    runners, ranked = [_Runner() for _ in range(restarts)], list(range(restarts))
    winners: list[Run] = []
    with contextlib.closing(Progress(1, options)) as progress:
        while ranked := sorted((i for i in ranked if runners[i].status != "diverged"), key=lambda i: -runners[i].value):
            if going := _hopeful(ranked, runners, rules.shares(params), rules.horizon):
                for i in range(0, len(going), together):
                    advance(going[i : i + together])
                progress.add(1)
            else:
                winners.append(result(ranked.pop(0)))
                if counts(winners[-1]):
                    break
    return winners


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
    if tree.rows(stacked) > 1:
        return torch.vmap(fn)(stacked)
    return tree.map(lambda x: x[None], fn(tree.take(stacked, 0)))


def onward(now: Tensor, before: Tensor, momenta: Tensor) -> Tensor:
    """`now`, moved on by a share of the way from `before`. Each run has its own share."""
    return torch.addcmul(now, momenta.view(-1, *[1] * (now.ndim - 1)), now - before)


def onward_by_factor(now: Tensor, before: Tensor, momenta: Tensor) -> Tensor:
    """As `onward`, in logarithms, for values that must not turn negative."""
    return now * (now / before).nan_to_num(1, 1) ** momenta.view(-1, *[1] * (now.ndim - 1))


def onward_probabilities(now: Tensor, before: Tensor, momenta: Tensor) -> Tensor:
    odds = onward_by_factor(now, before, momenta)
    return odds / odds.sum(-1, keepdim=True)


def _hopeful(ranked: list[int], runners: list[_Runner], shares: Tensor, horizon: int) -> list[int]:
    """Which of the `ranked` runs, the best first, take the next step."""
    ordered, limit = shares.sort().values.tolist(), _SAME_SHARES / shares.shape[1]

    def are_alike(row: int, other: int) -> bool:
        return all(abs(a - b) < limit for a, b in zip(ordered[row], ordered[other], strict=True))

    def is_hopeful(place: int, row: int) -> bool:
        own = runners[row]
        behind = runners[ranked[0]].value - own.value
        if own.status != "unfinished" or behind > max(horizon, _HORIZON / max(place, 1) ** 2) * max(own.pace, 0):
            return False
        ahead = (ranked[i] for i in reversed(range(place)))
        close = itertools.takewhile(lambda other: runners[other].value - own.value < _SAME_VALUE, ahead)
        return not any(are_alike(row, other) for other in close)

    return sorted(row for place, row in enumerate(ranked) if is_hopeful(place, row))
