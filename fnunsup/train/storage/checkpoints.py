"""A folder in which a call saves its cohorts as they train, and from which the same call resumes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fnunsup import tree
from fnunsup.train.engine.cohort import Cohort
from fnunsup.train.engine.failures import Failure
from fnunsup.train.engine.ledger import Series, Standing, as_runs
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.storage import files, identity, lock

_CALL = "call.safetensors"
# The history is sealed into files of this many rows, so that a save does not slow down as it grows.
_SEGMENT = 1000


@contextlib.contextmanager
def opened(folder: Path, call: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for this call, or refuse it if another call uses it or has used it."""
    folder.mkdir(parents=True, exist_ok=True)
    with lock.held(folder):
        if (folder / _CALL).exists():
            if differences := identity.differences(files.read(folder / _CALL)[1], call):
                listed = "".join(f"\n- {difference}" for difference in differences)
                raise ValueError(
                    f"`checkpoint` {folder} belongs to a different call, and was left as it is. Use another folder, "
                    f"or undo these changes:{listed}"
                )
        elif any(folder.glob("cohort-*.safetensors")):
            raise ValueError(f"`checkpoint` {folder} has runs but no {_CALL} to say whose; use another folder")
        else:
            files.write(folder / _CALL, "call", call)
        for left_over in folder.glob(f".*{files.PARTIAL}"):
            left_over.unlink()
        yield


def pieces(folder: Path, number: int) -> dict[range, Path]:
    """The files of plan `number`, by the runs in them. A job with more ranks leaves pieces within pieces."""
    paths = folder.glob(f"cohort-{number}-*.safetensors")
    return {range(*map(int, path.stem.split("-")[2:])): path for path in paths}


def check_visible(folder: Path) -> None:
    if not (folder / _CALL).exists():
        raise ValueError(f"`checkpoint` {folder} must be one folder that all ranks see, on a shared file system")


class Slot:
    """The files of one cohort: `runs` of plan `number`. `who` gives their places in the sweep, configs and records."""

    def __init__(self, folder: Path, number: int, runs: range, who: dict[str, Any]) -> None:
        self._path, self._who = folder / f"cohort-{number}-{runs.start}-{runs.stop}.safetensors", who
        self._runs, self._saved = runs, pieces(folder, number)
        self._sealed = {"history": 0, "evals": 0}

    def save(self, cohort: Cohort, resume: Standing | None = None) -> None:
        """`resume` is the standing to go on from, if that is not the present one."""
        standings, tails = {"standing": cohort.standing()._asdict(), "resume": resume and resume._asdict()}, {}
        for name, columns in cohort.ledger.so_far()._asdict().items():
            # The last row is never sealed: if it is a closing reading, a longer call replaces it.
            while columns and (start := self._sealed[name] * _SEGMENT) + _SEGMENT < tree.rows(columns):
                rows = tree.take(columns, slice(start, start + _SEGMENT))
                files.write(_segment(self._path, name, self._sealed[name]), "rows", rows)
                self._sealed[name] += 1
            tails[name] = tree.take(columns, slice(self._sealed[name] * _SEGMENT, None))
        who = self._who | {"records": cohort.ledger.with_failures(self._who["records"])}
        files.write(self._path, "cohort", {**standings, "sealed": self._sealed, "tails": tails, **who})

    def resume(self, cohort: Cohort) -> None:
        """Bring a new cohort to where it was saved, if it was."""
        around = [runs for runs in self._saved if runs.start <= self._runs.start and self._runs.stop <= runs.stop]
        if not around:
            return
        source = min(around, key=len)
        saved, series = _read(self._saved[source])
        own = slice(self._runs.start - source.start, self._runs.stop - source.start)
        standing, steps = tree.take(Standing(**(saved["resume"] or saved["standing"])), own), cohort.options.steps
        if (reached := int(standing.steps.max())) > steps:
            raise ValueError(f"`steps` is {steps}, but `checkpoint` has reached step {reached}; ask for at least that")
        if source == self._runs:
            self._sealed = saved["sealed"]
        failed = {run: record.get("failure") for run, record in enumerate(saved["records"][own])}
        cohort.ledger.failures = {run: Failure(**failure) for run, failure in failed.items() if failure}
        history = tree.map(lambda x: x[:reached, own], series.history)
        cohort.restore(
            Series(history, tree.map(lambda x: x[: int(standing.readings.max()), own], series.evals)), standing
        )


def load(folder: Path) -> Runs:
    """The runs that have been saved, in the order of their sweep."""
    placed: dict[int, Run] = {}
    for runs in sorted(map(_runs_in, folder.glob("cohort-*.safetensors")), key=len, reverse=True):
        placed.update(runs)  # a smaller piece is newer
    if not placed:
        raise FileNotFoundError(f"{folder} holds no saved runs")
    # A longer call that was cut short has not reached every cohort.
    steps = max(run.record["steps_taken"] for run in placed.values())
    return Runs(
        dataclasses.replace(run, status="unfinished")
        if run.status == "finished" and run.record["steps"] < steps
        else run
        for _, run in sorted(placed.items())
    )


def _runs_in(path: Path) -> dict[int, Run]:
    saved, series = _read(path)
    with files.blaming(path):
        runs = as_runs(series, Standing(**saved["standing"]), saved["configs"], saved["records"])
        return dict(zip(saved["places"], runs, strict=True))


def _read(path: Path) -> tuple[dict[str, Any], Series]:
    saved, series = _part(path, "cohort"), {}
    with files.blaming(path):
        _check_sizes(saved, path.stat().st_size)
        for name, tail in saved["tails"].items():
            segments = [_part(_segment(path, name, i), "rows") for i in range(saved["sealed"][name])]
            series[name] = tree.map(lambda *parts: torch.cat(parts), *segments, tail)
        return saved, Series(**series)


def _part(path: Path, kind: str) -> Any:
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
