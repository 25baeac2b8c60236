"""Which rank trains which runs, how all get the results, and the checks that they are making the same call."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fnunsup import _shards, tree
from fnunsup.train.configs import Config
from fnunsup.train.family import Family
from fnunsup.train.inputs import Device, Inputs, own_device, pool
from fnunsup.train.ledger import Ledger, Series, as_runs
from fnunsup.train.options import Options
from fnunsup.train.planning import Plan
from fnunsup.train.protocol import State
from fnunsup.train.ranks import Team
from fnunsup.train.run import Run
from fnunsup.train.storage import checkpoints, identity


class Piece(NamedTuple):
    """Runs of one plan that train as a cohort, on this rank or on another."""

    runs: range
    mine: bool


def deal(sizes: Sequence[int], team: Team, folder: Path | None, together: bool) -> list[list[Piece]]:
    """For plans with `sizes` runs, an even share of each for every rank; or if they train `together`, all.

    The cuts in a checkpoint stay, since the runs on their two sides may stand at different steps.
    """
    saved = [list(checkpoints.pieces(folder, i)) if folder and not team.rank else [] for i in range(len(sizes))]
    saved = team.exchange(saved)[0]
    if folder:
        checkpoints.check_visible(folder)
    dealt, turn = [], 0
    for size, earlier in zip(sizes, saved, strict=True):
        shares = 1 if together else min(size, team.size)
        starts = [i * size // shares for i in range(shares)]
        cuts = sorted({*starts, *(end for runs in earlier for end in (runs.start, runs.stop)), size})
        pieces = []
        for start, stop in itertools.pairwise(cuts):
            owner = (turn + bisect.bisect(starts, start) - 1) % team.size
            pieces.append(Piece(range(start, stop), together or owner == team.rank))
        dealt.append(pieces)
        turn += shares
    return dealt


class Results:
    """The runs of all ranks. Only tensors and records travel: classes and configs need not be picklable."""

    def __init__(self, configs: Sequence[Config], team: Team) -> None:
        self._configs, self._team = configs, team
        self._runs: dict[int, Run] = {}
        self._sent: dict[int, Any] = {}
        self._expected: list[tuple[list[int], Ledger]] = []

    def add(self, places: list[int], ledger: Ledger, records: list[dict[str, Any]]) -> None:
        configs = [self._configs[place] for place in places]
        self._runs.update(zip(places, as_runs(ledger.series, ledger.standing, configs, records), strict=True))

    def offer(self, places: list[int], ledger: Ledger, records: list[dict[str, Any]]) -> None:
        """Add runs that this rank has trained."""
        self.add(places, ledger, records)
        if self._team.size > 1:
            tensors = tuple(ledger.so_far()), tree.paths(ledger.standing)
            self._sent[places[0]] = *tree.map(lambda x: x.to("cpu", copy=True), tensors), records

    def expect(self, places: list[int], ledger: Ledger) -> None:
        """Leave room for runs that another rank trains."""
        self._expected.append((places, ledger))

    def collect(self) -> list[Run]:
        received = {place: own for sent in self._team.exchange(self._sent) for place, own in sent.items()}
        while self._expected:
            places, ledger = self._expected.pop()
            series, standing, records = received.pop(places[0])
            ledger.restore(Series(*series), tree.replace(ledger.standing, standing))
            self.add(places, ledger, records)
        return [self._runs[place] for place in range(len(self._configs))]


def part(plan: Plan, runs: range) -> Plan:
    rows = slice(runs.start, runs.stop)
    return plan._replace(
        members=plan.members[rows], seats=tree.take(plan.seats, rows), states=tree.take(plan.states, rows)
    )


def check_same_call(team: Team, call: dict[str, Any], options: Options) -> None:
    settings = {"steps": options.steps, "distribute": options.distribute, "checkpoint": bool(options.checkpoint)}
    first, *others = team.exchange(call | {"settings": call["settings"] | settings})
    for rank, other in enumerate(others, 1):
        if differences := identity.differences(first, other):
            listed = "".join(f"\n- {difference}" for difference in differences)
            raise ValueError(
                f"rank {rank} is making another call than rank 0. Give all ranks the same arguments and data, "
                f"or pass distribute=None. From rank 0 to rank {rank}:{listed}"
            )


def check_same_step(team: Team, family: Family, plan: Plan, inputs: Sequence[Inputs], options: Options) -> None:
    """The step that was tried on one rank must give the same metrics when the ranks share its rows."""
    seat, state = tree.take((plan.seats, plan.states), slice(plan.tried, plan.tried + 1))
    data, window = pool([inputs[plan.members[plan.tried]].data])
    size, step = options.trial_size(tree.rows(data)), torch.zeros_like(window.rows[0])
    with _shards.using(team.shard(size)):
        _, shared, _ = family.step(seat, state, window, step, data, size=size, shuffle=bool(options.batch_size))
    for name, alone in plan.metrics[0].items():
        if not torch.allclose(shared[name], alone, rtol=1e-3, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"this algorithm cannot use distribute='batches': its first {name!r} is {float(alone):g} on one rank "
                f"but {float(shared[name]):g} on {team.size}, so it couples rows, or draws noise outside its loss"
            )


def moved(plan: Plan, inputs: list[Inputs], device: Device) -> tuple[Plan, list[Inputs]]:
    """All but the training data on `device`."""
    move = functools.cache(lambda x: x if x is None else x.to(own_device(device)))
    seats, states, metrics = tree.map(move, (plan.seats, plan.states, plan.metrics))
    inputs = [own._replace(held_out=tree.map(move, own.held_out)) for own in inputs]
    return plan._replace(seats=seats, states=states, metrics=metrics), inputs


def check_same_state(team: Team, states: State) -> None:
    """Ranks that share batches compute the same bits, unless the step uses its rows without telling the others."""
    sums = {path: repr(x.double().sum().item()) for path, x in tree.paths(states).items()}
    gathered = team.exchange(sums)
    if paths := [path for path in sums if len({own[path] for own in gathered}) > 1]:
        raise ValueError(
            f"the ranks disagree on {paths[:5]}, so this algorithm cannot use distribute='batches': its state must "
            "depend on the batch only through the gradients of `descend` or the statistics of `em`"
        )
