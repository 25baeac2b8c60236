"""The files in which a batch of runs is saved as it trains, and all the runs in a folder of them."""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fnunsup import tree
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.history import STATUSES, Series, Snapshot, Status, as_runs, failures_in, with_failures
from fnunsup.train.engine.sources import grouped
from fnunsup.train.engine.streams import Stream
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.storage import files

# The history is sealed into files of this many rows, so that a save does not slow down as it grows.
_SEGMENT = 1000
# The fields of a `Status` as files name them. They call a batch of runs a cohort.
_STATUS_FIELDS = "states", "status", "steps", "readings", "best_params", "best_cost", "plateau_cost", "stale"


class Checkpoint:
    """The file of some runs. `configs` has them by their place: their number among all the runs of the folder.

    They train up to step `until`. The call trains all the runs at the first `covers` places equally far.
    """

    def __init__(
        self,
        path: Path,
        configs: dict[int, Config],
        records: list[dict[str, Any]],
        until: int,
        covers: int,
        stream: Stream | None,
    ) -> None:
        self._path, self._configs, self._records = path, configs, records
        self._until, self._covers, self._stream = until, covers, stream
        self._sealed = {"history": 0, "evals": 0}
        self.is_outdated = False  # whether what it has read was written by a shorter call, and is to be saved again

    def save(self, snapshot: Snapshot) -> None:
        tails = {}
        for name, columns in snapshot.series._asdict().items():
            # The last row is never sealed: if it is a closing evaluation, a longer call replaces it.
            while columns and (start := self._sealed[name] * _SEGMENT) + _SEGMENT < tree.rows(columns):
                rows = tree.take(columns, slice(start, start + _SEGMENT))
                files.write(_segment(self._path, name, self._sealed[name]), "rows", rows)
                self._sealed[name] += 1
            tails[name] = tree.take(columns, slice(self._sealed[name] * _SEGMENT, None))
        content = {
            "standing": dict(zip(_STATUS_FIELDS, snapshot.status, strict=True)),
            "resume": snapshot.resume and dict(zip(_STATUS_FIELDS, snapshot.resume, strict=True)),
            "sealed": self._sealed,
            "tails": tails,
            "places": list(self._configs),
            "until": self._until,
            "covers": self._covers,
            "stream": self._stream and self._stream.hash_at(int(snapshot.status.steps.max())),
            "configs": list(self._configs.values()),
            "records": with_failures(self._records, snapshot),
        }
        files.write(self._path, "cohort", content)

    def read(self, name: str) -> Snapshot:
        """These runs as the file of that name holds them. It may hold others too."""
        saved, series = _read(source := self._path.with_name(name))
        if self._stream and saved.get("stream") and (reached := int(saved["standing"]["steps"].max())) <= self._until:
            self._stream.expect(reached, saved["stream"])
        if source == self._path:
            self._sealed = saved["sealed"]
        # The end of a shorter call may now be a rung, which needs a file that no later stage writes over.
        steps = saved["records"][0]["steps"]
        self.is_outdated = steps < self._records[0]["steps"] and (source == self._path or steps == self._until)
        resume = saved["resume"] and _status(saved["resume"])._replace(states=())
        rows = {place: row for row, place in enumerate(saved["places"])}
        whole = Snapshot(series, _status(saved["standing"]), failures_in(saved["records"]), resume)
        return whole.take([rows[place] for place in self._configs])


class Position(NamedTuple):
    """Where a file has a run. Of all the files that hold the run, the latest has the greatest."""

    step: float  # with a half for a step that failed, since up to that step the run was sound
    furthest: int  # of all the runs in the file
    fewness: int  # of those runs


def positions(saved: dict[str, Any]) -> list[Position]:
    """Of the runs in one file."""
    steps, codes = (saved["standing"][name].tolist() for name in ("steps", "status"))
    until, furthest = saved.get("until", saved["records"][0].get("steps", 0)), max(steps)
    return [
        Position(own + 0.5 * (code == STATUSES.index("diverged") and own < until), furthest, -len(steps))
        for own, code in zip(steps, codes, strict=True)
    ]


def load(folder: Path) -> Runs:
    """The runs that have been saved, in the order in which their settings were first asked for."""
    latest: dict[int, tuple[Any, Run]] = {}
    reached: dict[float, int] = {}  # the most steps of the calls that cover so many places
    for path in sorted(folder.glob("cohort-*.safetensors")):
        saved, series = _read(path)
        with files.blaming(path):
            runs = as_runs(series, _status(saved["standing"]), saved["configs"], saved["records"])
            steps, covers = [run.record["steps_taken"] for run in runs], saved.get("covers", math.inf)
            reached[covers] = max(reached.get(covers, 0), *steps)
            for place, run, position in zip(saved["places"], runs, positions(saved), strict=True):
                preference = position, run.status != "unfinished"
                if place not in latest or latest[place][0] < preference:
                    latest[place] = preference, run
    if not latest:
        raise FileNotFoundError(f"{folder} holds no saved runs")
    notes = [part(path, "pruned") for path in folder.glob("pruned-*.safetensors")]
    pruned = {(place, note["step"]) for note in notes for place in note["places"]}

    def status(place: int, run: Run) -> str:
        # A longer call has not reached every run, if it pruned some or was cut short.
        behind = (place < covers and run.record["steps"] < steps for covers, steps in reached.items())
        if run.status == "unfinished" or (run.status == "finished" and any(behind)):
            return "pruned" if (place, run.record["steps_taken"]) in pruned else "unfinished"
        return run.status

    in_order = Runs(dataclasses.replace(run, status=status(place, run)) for place, (_, run) in sorted(latest.items()))
    settings = grouped(in_order, lambda run: frozenset(in_order.labels.cells(run.config | {"seed": 0}).items()))
    return Runs(run for runs in settings for run in runs)


def _status(saved: dict[str, Any]) -> Status:
    return Status(*(saved[name] for name in _STATUS_FIELDS))


def _read(path: Path) -> tuple[dict[str, Any], Series]:
    saved, series = part(path, "cohort"), {}
    with files.blaming(path):
        _check_sizes(saved, path.stat().st_size)
        for name, tail in saved["tails"].items():
            segments = [part(_segment(path, name, i), "rows") for i in range(saved["sealed"][name])]
            series[name] = tree.map(lambda *parts: torch.cat(parts), *segments, tail)
        return saved, Series(**series)


def part(path: Path, kind: str) -> Any:
    found, value = files.read(path)
    if found != kind:
        raise files.UnreadableError(f"{path} is damaged: it is not a file of the kind {kind!r}")
    return value


def _check_sizes(saved: dict[str, Any], file_bytes: int) -> None:
    """An empty tensor takes no room in a file, whatever its shape, but a row or a copy of it does in memory."""
    runs, standing = len(saved["configs"]), saved["standing"]
    counts = [x for name, x in standing.items() if name not in ("states", "best_params")]
    leaves = tree.leaves((standing, saved["tails"]))
    if any(x.shape != (runs,) for x in counts) or runs * len(leaves) > 4 * file_bytes:
        raise ValueError("its tensors do not fit the number of its runs")


def _segment(path: Path, name: str, index: int) -> Path:
    return path.with_stem(f"{path.stem.replace('cohort', name)}-{index}")
