"""Which rank trains which runs, and how all get the results."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from fnunsup import tree
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.history import History, Series, as_runs
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import Device, RunData, own_device
from fnunsup.train.results.run import Run
from fnunsup.train.storage import checkpoints


def deal(sizes: Sequence[int], group: ProcessGroup, options: Options) -> list[dict[range, bool]]:
    """Cut batches of `sizes` runs into ranges of rows, and say of each range whether this rank trains it.

    Every rank gets an even share of each batch, or all of it if the ranks share the rows of data instead.
    The cuts in a checkpoint stay, since the runs on their two sides may stand at different steps.
    """
    folder, together = options.folder, options.shares_batches
    saved = [list(checkpoints.saved_rows(folder, i)) if folder and not group.rank else [] for i in range(len(sizes))]
    saved = group.exchange(saved)[0]
    if folder:
        checkpoints.check_visible(folder)
    dealt, turn = [], 0
    for size, earlier in zip(sizes, saved, strict=True):
        shares = 1 if together else min(size, group.size)
        starts = [i * size // shares for i in range(shares)]
        cuts = sorted({*starts, *(end for rows in earlier for end in (rows.start, rows.stop)), size})
        owners = {
            range(start, stop): (turn + bisect.bisect(starts, start) - 1) % group.size
            for start, stop in itertools.pairwise(cuts)
        }
        dealt.append({rows: together or owner == group.rank for rows, owner in owners.items()})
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

    def __init__(self, configs: Sequence[Config], group: ProcessGroup) -> None:
        self._configs, self._group = configs, group
        self._runs: dict[int, Run] = {}  # by index in the sweep
        self._sent: dict[int, Any] = {}  # by the index of a batch's first run
        self._expected: list[tuple[list[int], History]] = []

    def offer(self, batch: RunBatch, history: History, records: list[dict[str, Any]]) -> None:
        """Add runs that this rank has trained."""
        indices, records = list(batch.configs), history.with_failures(records)
        self._add(indices, history, records)
        if self._group.size > 1:
            tensors = tuple(history.so_far()), tree.paths(history.status)
            self._sent[indices[0]] = *tree.map(lambda x: x.to("cpu", copy=True), tensors), records

    def expect(self, batch: RunBatch, options: Options) -> None:
        """Leave room for runs that another rank trains."""
        self._expected.append((list(batch.configs), History(batch, options)))

    def so_far(self) -> list[Run]:
        return [self._runs[index] for index in sorted(self._runs)]

    def collect(self) -> list[Run]:
        received = {index: own for sent in self._group.exchange(self._sent) for index, own in sent.items()}
        while self._expected:
            indices, history = self._expected.pop()
            series, status, records = received.pop(indices[0])
            history.restore(Series(*series), tree.replace(history.status, status))
            self._add(indices, history, records)
        return self.so_far()

    def _add(self, indices: list[int], history: History, records: list[dict[str, Any]]) -> None:
        configs = [self._configs[index] for index in indices]
        self._runs.update(zip(indices, as_runs(history.series, history.status, configs, records), strict=True))
