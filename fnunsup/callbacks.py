"""Callbacks for `fit` and `sweep` that log each config as a run of TensorBoard or of Weights & Biases.

Each needs its own package, `tensorboard` or `wandb`.
"""

import atexit
import contextlib
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fnunsup import _checks
from fnunsup.stats.rounding import shortened
from fnunsup.train.engine.configs import Config, rough_hash, same
from fnunsup.train.engine.options import Callback
from fnunsup.train.results.labels import label
from fnunsup.train.results.record import digest

__all__ = ["Wandb", "tensorboard", "wandb"]


def tensorboard(folder: str | PathLike[str]) -> Callback:
    """A callback that writes each config's metrics to a subfolder, such as "beta=4/seed=1", for `tensorboard --logdir`.

    It holds no file open, so it suits any number of runs and needs no closing. Steps that are logged again, as after
    resuming from a checkpoint, replace the earlier ones.

    Args:
        folder: Where the subfolders go.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tensorboard(folder)({"lr": 0.1, "seed": 0}, 100, {"loss": 0.5})
    ...     Path(folder, "lr=0.1", "seed=0").is_dir()
    True
    """
    # A SummaryWriter would keep a thread and an open file for each run.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    root, names = Path(folder).expanduser().resolve(), _Names()
    root.mkdir(parents=True, exist_ok=True)
    file_name = f"events.out.tfevents.{time.time():.6f}"  # TensorBoard reads a folder's files in the order of names
    latest: dict[Path, int] = {}

    def log(config: Config, step: int, metrics: dict[str, float]) -> None:
        own = root.joinpath(*map(_folder_name, names.parts(config)))
        events = [] if own in latest else [Event(file_version="brain.Event:2")]
        if step <= latest.get(own, step):  # which tells TensorBoard to forget what it has from this step on
            events.append(Event(step=step, session_log=SessionLog(status=SessionLog.START)))
        values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        events.append(Event(step=step, summary=Summary(value=values)))
        latest[own] = step
        own.mkdir(parents=True, exist_ok=True)
        with (own / file_name).open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())

    return log


def wandb(project: str, *, group: str | None = None, resume: bool = False, live: int = 32, **options: Any) -> "Wandb":
    """A callback that logs each config as a run of Weights & Biases. Use it in a `with` block, which finishes the runs.

    The runs share one process, so none captures the console or the machine's statistics unless `settings` say so.

    Args:
        project: The project that the runs go to.
        group: A name for this sweep within the project.
        resume: Continue the runs that `group` already has for the same configs, as a sweep with a `checkpoint` needs.
            Steps that they have are not logged again. Values are known by their labels, so give functions names.
        live: The most runs to keep open and log as they train. The others' metrics are held, and logged at the end.
        options: For `wandb.init`, such as `mode="offline"`, `entity`, `tags`, or a `config` that all runs share.

    >>> with wandb("vae", group="first-search", mode="offline") as log:
    ...     callable(log)  # pass it to `sweep` as `callback`
    True
    """
    import wandb as client  # noqa: F401  (so that a missing package shows before any training)

    if resume and not group:
        raise ValueError("`resume` finds the runs of a sweep by its `group`; give that a name")
    if taken := sorted(options.keys() & {"id", "name", "reinit"}):
        raise ValueError(f"`{taken[0]}` is set for each run, from its config; to name the sweep, use `group`")
    return Wandb({"project": project, "group": group, **options}, resume, _checks.count("live", live))


@dataclass
class _Log:
    name: str
    config: Config
    step: int = -1  # the latest
    waiting: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    run: Any = None
    first: int = 0  # the step from which the run takes metrics


class Wandb(contextlib.AbstractContextManager["Wandb"]):
    """What `wandb` gives: a callback that is also a context manager."""

    def __init__(self, options: dict[str, Any], resume: bool, live: int) -> None:
        self._options, self._resume, self._live, self._names = options, resume, live, _Names()
        self._logs: list[_Log] = []
        self._by_name: dict[str, _Log] = {}

    def __call__(self, config: Config, step: int, metrics: dict[str, float]) -> None:
        log = self._by_name.get(name := ", ".join(self._names.parts(config)))
        if log is None or (step <= log.step and not self._resume):  # a config that is trained again is another run
            log = self._by_name[name] = _Log(name, config)
            self._logs.append(log)
            if len(self._logs) <= self._live:
                self._open(log)
            if len(self._logs) == 1:  # now, so that it comes before the exit hook that wandb has just set
                atexit.register(self.close)
        log.step = step
        log.waiting.append((step, dict(metrics)))
        if log.run is not None:
            self._send(log)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.close(failed=error is not None)

    def close(self, *, failed: bool = False) -> None:
        """Log what was held, and finish every run. The end of the `with` block, or else of the program, calls it."""
        atexit.unregister(self.close)
        logs, self._logs, self._by_name = self._logs, [], {}
        with contextlib.ExitStack() as stack:  # which goes on to the other open runs if one raises
            for run in (log.run for log in logs if log.run is not None):
                stack.callback(run.finish, exit_code=int(failed))
        for log in (log for log in logs if log.run is None):
            self._open(log)
            self._send(log)
            log.run.finish(exit_code=int(failed))

    def _open(self, log: _Log) -> None:
        import wandb as client

        options = dict(self._options)
        given = options.get("settings") or {}
        options["settings"] = _SHARING | (given if isinstance(given, dict) else given.model_dump(exclude_unset=True))
        options["config"] = {**(options.get("config") or {}), **{name: label(x) for name, x in log.config.items()}}
        # An id is always given, since one in the environment would otherwise be that of every run.
        options["id"] = digest([options["group"], "\n", log.name])[1:] if self._resume else uuid.uuid4().hex[:16]
        log.run = client.init(**options, name=log.name, reinit="create_new", resume="allow" if self._resume else None)
        log.first = log.run.step if self._resume else 0

    def _send(self, log: _Log) -> None:
        for step, metrics in log.waiting:
            if step >= log.first:
                log.run.log(metrics, step=step, commit=True)
                log.first = step + 1
        log.waiting.clear()


_SHARING = {
    "console": "off",
    "silent": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class _Names:
    """The "name=value" parts of each config. A config that would read like an earlier one is numbered."""

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[Config, list[str]]]] = {}
        self._counts = Counter[tuple[str, ...]]()

    def parts(self, config: Config) -> list[str]:
        known = self._known.setdefault(rough_hash(config), [])
        if found := next((parts for other, parts in known if same(config, other)), None):
            return found
        cells = {name: shortened([x], 6).get(x, x) if isinstance(x, float) else label(x) for name, x in config.items()}
        parts = [f"{name}={cell}" for name, cell in cells.items()]
        self._counts[text := tuple(parts)] += 1
        if self._counts[text] > 1:
            parts[-1] += f" #{self._counts[text]}"
        known.append((config, parts))
        return parts


def _folder_name(text: str) -> str:
    name = quote(text, safe="=,+[]()# ")
    return name if len(name) <= 100 else f"{name[:80]}~{digest([text])[1:]}"
