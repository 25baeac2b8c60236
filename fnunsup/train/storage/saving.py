"""`save` and `load`."""

import dataclasses
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from fnunsup.train.backends import turns
from fnunsup.train.engine.configs import Config
from fnunsup.train.results.labels import Labels
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.train.storage import checkpoints, codec, files


@turns.uncollected()  # the collector would search millions of new objects again and again, in vain
def save(path: str | PathLike[str], value: Any) -> None:
    """Write params, a `Run` or `Runs` to one file, atomically.

    Args:
        path: The file, such as "runs.safetensors". Its folder is made if it is missing.
        value: What to write. A static value that is not plain data, such as a function, is saved as its name.
    """
    if not isinstance(path, str | PathLike):
        raise TypeError(f"`path` comes first, as in fu.save('runs.safetensors', runs), but is a {type(path).__name__}")
    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(value, Run | Runs):
        files.write(path, "tree", value)
        return
    files.write(path, *(("run", as_stored([value])[0]) if isinstance(value, Run) else ("runs", as_stored(value))))


@turns.uncollected()  # the collector would search millions of new objects again and again, in vain
def load(path: str | PathLike[str]) -> Any:
    """What `save` wrote, on the CPU; or the `Runs` in a checkpoint folder, as far as they have come.

    Nothing in the file is executed. One that cannot be read raises a `ValueError` with its name.
    """
    path = Path(path).expanduser()
    with files.blaming(path):
        if path.is_dir():
            return _load_folder(path)
        match files.read(path):
            case "tree", value:
                return value
            case "run", dict(run):
                return Run(**run)
            case "runs", list(runs):
                return Runs(Run(**run) for run in runs)
            case "call" | "cohort" | "rows" | "pruned", _:
                raise files.UnreadableError(f"{path} is one part of a checkpoint; load its folder")
        raise ValueError("it holds neither params nor runs")


def as_stored(runs: Sequence[Run]) -> list[dict[str, Any]]:
    fields = [field.name for field in dataclasses.fields(Run)]
    return [
        {name: getattr(run, name) for name in fields} | {"config": config}
        for run, config in zip(runs, storable([run.config for run in runs]), strict=True)
    ]


def storable(configs: Sequence[Config]) -> list[Config]:
    """The configs with each value that a file cannot hold, such as a function, replaced by its label."""
    values = {id(x): x for config in configs for x in config.values() if not isinstance(x, int | float | str)}
    objects = {key for key, x in values.items() if not codec.can_encode(x)}
    names = {name for config in configs for name, x in config.items() if id(x) in objects}
    labels = Labels({name: x for name, x in config.items() if name in names} for config in configs)
    return [{name: labels.of(name, x) if id(x) in objects else x for name, x in config.items()} for config in configs]


def _load_folder(folder: Path) -> Runs:
    try:
        return checkpoints.load(folder)
    except OSError as error:
        if not (error.filename and isinstance(error, FileNotFoundError | IsADirectoryError)):
            raise
        raise ValueError(f"it lacks the file {Path(error.filename).name}") from None
