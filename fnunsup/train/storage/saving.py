"""`save` and `load`."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import Any

from fnunsup.train.labels import storable
from fnunsup.train.run import Run
from fnunsup.train.runs import Runs
from fnunsup.train.storage import checkpoints, files


def save(path: str | PathLike[str], value: Any) -> None:
    """Write params, a `Run` or `Runs` to one file, atomically.

    A static value that is not plain data, such as a function, is saved as its name.
    """
    if not isinstance(path, str | PathLike):
        raise TypeError(f"`path` comes first, as in fu.save('runs.safetensors', runs), but is a {type(path).__name__}")
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(value, Run | Runs):
        files.write(path, "tree", value)
        return
    runs = [value] if isinstance(value, Run) else value
    stored = [
        {field.name: getattr(run, field.name) for field in dataclasses.fields(run)} | {"config": config}
        for run, config in zip(runs, storable([run.config for run in runs]), strict=True)
    ]
    files.write(path, *(("run", stored[0]) if isinstance(value, Run) else ("runs", stored)))


def load(path: str | PathLike[str]) -> Any:
    """What `save` wrote, on the CPU; or the `Runs` in a checkpoint folder, as far as they have come.

    Nothing in the file is executed.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return checkpoints.load(path)
    kind, value = files.read(path)
    if kind == "run":
        return Run(**value)
    if kind == "runs":
        return Runs(Run(**run) for run in value)
    if kind == "tree":
        return value
    raise ValueError(f"{path} is one part of a checkpoint; load its folder")
