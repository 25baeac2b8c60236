"""A folder in which a call saves its runs as they train, and from which the same call resumes."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fnunsup import tree
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.failures import Failure
from fnunsup.train.engine.history import History, Series, Status, as_runs
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.storage import files, identity, lock

_CALL = "call.safetensors"
# The history is sealed into files of this many rows, so that a save does not slow down as it grows.
_SEGMENT = 1000
# The fields of a `Status` as files name them. They call a batch of runs a cohort.
_STATUS_FIELDS = "states", "status", "steps", "readings", "best_params", "best_cost", "plateau_cost", "stale"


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


def saved_rows(folder: Path, number: int) -> dict[range, Path]:
    """The files of batch `number`, by the rows in them. A job with more ranks leaves ranges within ranges."""
    paths = folder.glob(f"cohort-{number}-*.safetensors")
    return {range(*map(int, path.stem.split("-")[2:])): path for path in paths}


def check_visible(folder: Path) -> None:
    if not (folder / _CALL).exists():
        raise ValueError(f"`checkpoint` {folder} must be one folder that all ranks see, on a shared file system")


class Checkpoint:
    """The files of some `rows` of batch `number`. `configs` has those runs by their index in the sweep."""

    def __init__(
        self, folder: Path, number: int, rows: range, configs: dict[int, Config], records: list[dict[str, Any]]
    ) -> None:
        self._path = folder / f"cohort-{number}-{rows.start}-{rows.stop}.safetensors"
        self._rows, self._configs, self._records = rows, configs, records
        self._saved = saved_rows(folder, number)
        self._sealed = {"history": 0, "evals": 0}

    def save(self, history: History, resume: Status | None = None) -> None:
        """`resume` is the status to go on from, if that is not the present one."""
        tails = {}
        for name, columns in history.so_far()._asdict().items():
            # The last row is never sealed: if it is a closing evaluation, a longer call replaces it.
            while columns and (start := self._sealed[name] * _SEGMENT) + _SEGMENT < tree.rows(columns):
                rows = tree.take(columns, slice(start, start + _SEGMENT))
                files.write(_segment(self._path, name, self._sealed[name]), "rows", rows)
                self._sealed[name] += 1
            tails[name] = tree.take(columns, slice(self._sealed[name] * _SEGMENT, None))
        content = {
            "standing": dict(zip(_STATUS_FIELDS, history.status, strict=True)),
            "resume": resume and dict(zip(_STATUS_FIELDS, resume, strict=True)),
            "sealed": self._sealed,
            "tails": tails,
            "places": list(self._configs),
            "configs": list(self._configs.values()),
            "records": history.with_failures(self._records),
        }
        files.write(self._path, "cohort", content)

    def restore(self, history: History) -> bool:
        """Bring a new history to where it was saved, and say whether it was."""
        around = [rows for rows in self._saved if rows.start <= self._rows.start and self._rows.stop <= rows.stop]
        if not around:
            return False
        source = min(around, key=len)
        saved, series = _read(self._saved[source])
        own = slice(self._rows.start - source.start, self._rows.stop - source.start)
        status, steps = tree.take(_status(saved["resume"] or saved["standing"]), own), history.options.steps
        if (reached := int(status.steps.max())) > steps:
            raise ValueError(f"`steps` is {steps}, but `checkpoint` has reached step {reached}; ask for at least that")
        if source == self._rows:
            self._sealed = saved["sealed"]
        failed = {run: record.get("failure") for run, record in enumerate(saved["records"][own])}
        history.failures = {run: Failure(**failure) for run, failure in failed.items() if failure}
        metrics = tree.map(lambda x: x[:reached, own], series.history)
        evals = tree.map(lambda x: x[: int(status.evaluations.max()), own], series.evals)
        history.restore(Series(metrics, evals), status)
        return True


def load(folder: Path) -> Runs:
    """The runs that have been saved, in the order of their sweep."""
    placed: dict[int, Run] = {}
    for runs in sorted(map(_runs_in, folder.glob("cohort-*.safetensors")), key=len, reverse=True):
        placed.update(runs)  # a file with fewer runs was written later
    if not placed:
        raise FileNotFoundError(f"{folder} holds no saved runs")
    # A longer call that was cut short has not reached every batch.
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
        runs = as_runs(series, _status(saved["standing"]), saved["configs"], saved["records"])
        return dict(zip(saved["places"], runs, strict=True))


def _status(saved: dict[str, Any]) -> Status:
    return Status(*(saved[name] for name in _STATUS_FIELDS))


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
