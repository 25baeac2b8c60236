"""Which rank trains which runs, and how all get the results."""

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fnunsup import tree
from fnunsup.train.distributed.ranks import Team
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.ledger import Ledger, Series, as_runs
from fnunsup.train.results.run import Run
from fnunsup.train.storage import checkpoints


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
        records = ledger.with_failures(records)
        self.add(places, ledger, records)
        if self._team.size > 1:
            tensors = tuple(ledger.so_far()), tree.paths(ledger.standing)
            self._sent[places[0]] = *tree.map(lambda x: x.to("cpu", copy=True), tensors), records

    def expect(self, places: list[int], ledger: Ledger) -> None:
        """Leave room for runs that another rank trains."""
        self._expected.append((places, ledger))

    def so_far(self) -> list[Run]:
        return [self._runs[place] for place in sorted(self._runs)]

    def collect(self) -> list[Run]:
        received = {place: own for sent in self._team.exchange(self._sent) for place, own in sent.items()}
        while self._expected:
            places, ledger = self._expected.pop()
            series, standing, records = received.pop(places[0])
            ledger.restore(Series(*series), tree.replace(ledger.standing, standing))
            self.add(places, ledger, records)
        return self.so_far()
