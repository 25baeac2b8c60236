"""Which rank trains which runs, and how all get the results."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fnunsup import tree
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.history import History, Series, Snapshot, as_runs, failures_in, with_failures
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import Device, RunData, grouped, own_device
from fnunsup.train.results.run import Run


def deal(sizes: Sequence[int], group: ProcessGroup) -> list[dict[range, bool]]:
    """Cut batches of `sizes` runs into an even share of rows for each rank, and say which are this rank's."""
    dealt, turn = [], 0
    for size in sizes:
        shares = min(size, group.size)
        ranges = [range(i * size // shares, (i + 1) * size // shares) for i in range(shares)]
        dealt.append({rows: rank % group.size == group.rank for rank, rows in enumerate(ranges, turn)})
        turn += shares
    return dealt


def on_own_device(batch: RunBatch, given: dict[int, RunData], device: Device) -> tuple[RunBatch, dict[int, RunData]]:
    """Where ranks share the rows of each batch, all but the training data goes to this rank's `device`."""
    move = functools.cache(lambda x: x.to(own_device(device)) if hasattr(x, "to") else x)
    inputs, trial = tree.map(move, (batch.inputs, batch.trial))
    given = {index: own._replace(held_out=tree.map(move, own.held_out)) for index, own in given.items()}
    return dataclasses.replace(batch, inputs=inputs, trial=trial), given


class Results:
    """The runs of all ranks. Only tensors and records travel: classes and configs need not be picklable."""

    def __init__(self, configs: Mapping[int, Config], group: ProcessGroup) -> None:
        self._configs, self._group = configs, group
        self._runs: dict[int, Run] = {}  # by index in the sweep
        self._rung: dict[int, tuple[Snapshot, int]] = {}  # where each run is that may go on
        self._sent: dict[int, Any] = {}  # by the index of a batch's first run
        self._expected: list[tuple[list[int], History]] = []

    def __getitem__(self, index: int) -> Run:
        return self._runs[index]

    def items(self) -> list[tuple[int, Run]]:
        return sorted(self._runs.items())

    def so_far(self) -> list[Run]:
        return [run for _, run in self.items()]

    def offer(self, batch: RunBatch, snapshot: Snapshot, records: list[dict[str, Any]]) -> None:
        """Add runs that this rank has trained."""
        records = with_failures(records, snapshot)
        self._add(list(batch.configs), snapshot, records)
        if self._group.size > 1:
            tensors = tuple(snapshot.series), tree.paths(snapshot.status), tree.paths(snapshot.resume or ())
            self._sent[min(batch.configs)] = *tree.map(lambda x: x.to("cpu", copy=True), tensors), records

    def expect(self, batch: RunBatch) -> None:
        """Leave room for runs that another rank trains."""
        self._expected.append((list(batch.configs), History(batch)))

    def collect(self) -> None:
        """Wait for the other ranks, and get their runs."""
        received = {index: own for sent in self._group.exchange(self._sent) for index, own in sent.items()}
        self._sent = {}
        while self._expected:
            indices, history = self._expected.pop()
            series, status, resume, records = received.pop(min(indices))
            statuses = tree.replace(history.status, status), tree.replace(history.status._replace(states=()), resume)
            history.restore(
                Snapshot(Series(*series), statuses[0], failures_in(records), statuses[1]), range(len(indices))
            )
            self._add(indices, history.snapshot(), records)

    def prune(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._runs[index] = dataclasses.replace(self._runs[index], status="pruned")
            del self._rung[index]

    def at_last_rung(self, batch: RunBatch) -> list[tuple[list[int], Snapshot]]:
        """Rows of the batch, and how they stood at the end of the stage before, if there was one."""
        places = {row: self._rung[index] for row, index in enumerate(batch.configs) if index in self._rung}
        groups = grouped(places, lambda row: id(places[row][0]))
        return [(rows, places[rows[0]][0].take([places[row][1] for row in rows])) for rows in groups]

    def _add(self, indices: list[int], snapshot: Snapshot, records: list[dict[str, Any]]) -> None:
        runs = as_runs(snapshot.series, snapshot.status, [self._configs[index] for index in indices], records)
        for row, (index, run) in enumerate(zip(indices, runs, strict=True)):
            self._runs[index] = run
            self._rung.pop(index, None)
            if run.status == "unfinished":
                self._rung[index] = snapshot, row
