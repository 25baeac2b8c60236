"""The facts of how a run was made, as plain data, for an audit."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fnunsup import tree
from fnunsup.data._features import CONDITION, FEATURES
from fnunsup.data.arrays import fingerprint
from fnunsup.train.engine import python_state
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.datasets import Rows
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, Sources
from fnunsup.train.engine.streams import Stream
from fnunsup.train.results.labels import label
from fnunsup.version import __version__

_LISTED = 32  # constants


def records(batch: RunBatch, given: Mapping[int, RunData], ranks: int, per_run: list[str]) -> list[dict[str, Any]]:
    """One for each run of the batch. `per_run` names the arguments that were functions of the config."""
    start, options = given[batch.trial.run].params, batch.options
    if not batch.algorithm.vmapped and start is not None:
        per_run = ["params"]  # in a loop of fits, each seed may have its own start
    shared = {
        "shapes": {path: list(x.shape[1:]) for path, x in tree.paths(batch.inputs.states.params).items()},
        "constants": batch.constants,
        "per_run": per_run,
        "start": None if start is None or "params" in per_run else digest(map(fingerprint, tree.leaves(start))),
        "steps": int(options.steps),
        **options.settings(),
        **_source(),
        "versions": versions(),
        "hardware": _hardware(batch.device) | {"ranks": ranks},
    }
    by_setting: dict[Hashable, str] = {}

    def description(row: int, config: Config) -> str:
        if (setting := tuple(id(config[name]) for name in batch.inputs.grid)) not in by_setting:
            by_setting[setting] = batch.algorithm.algorithm(tree.take(batch.inputs.grid, row)).description
        return by_setting[setting]

    return [
        {
            "seed": config["seed"],
            "config": {name: label(value) for name, value in config.items()},
            "algorithm": description(row, config),
            "data_shapes": _shapes(given[index]),
            "shared_batches": isinstance(given[index].source, Stream),
            "fingerprints": given[index].fingerprints,
            "columns": list(given[index].columns.get(FEATURES, ())) or None,
            "condition_columns": list(given[index].columns.get(CONDITION, ())) or None,
            **shared,
        }
        for row, (index, config) in enumerate(batch.configs.items())
    ]


def constants(batch: RunBatch, sources: Sources) -> dict[str, str]:
    """The plain values and the code of an algorithm and of per-run inputs, by which a table tells it from another.

    Those that the user's functions refer to are listed, and the rest share one hash. They compare only within
    one scope, whose name is "", since a `grid` or another release of the library or of Python gives other closures.
    """
    grid = batch.trial.inputs.grid
    own: python_state.Snapshot = {}

    def look(values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        algorithm = batch.algorithm.algorithm(values)._replace(description="")
        own.update(python_state.snapshot(algorithm, settings_only=True))
        return values

    # The grid values are one run's, so tensors are left out, and under vmap no optimizer's description shows them.
    (torch.func.vmap(look, randomness="same") if grid else look)(grid)
    found = [(name, x) for (name, _), x in own.items() if x.kind in ("value", "code") and name not in batch.changed]
    by_name: dict[str, set[str]] = {}
    for name, (_, value, users) in [*found, *sources.settings()]:
        if users and (name in by_name or len(by_name) < _LISTED):
            by_name.setdefault(name, set()).add(str(value))
        elif " at 0x" not in str(value):  # the keys of a dict may be addresses too
            by_name.setdefault("other settings", set()).add(f"{name.partition('[')[0]}={value}")
    texts = {name: ", ".join(sorted(values)) for name, values in by_name.items()}
    scope = digest(map(str, [_library(), sys.version_info[:2], torch.__version__, sorted(grid)]))
    return {name: text if len(text) <= 24 else digest([text]) for name, text in texts.items()} | {"": scope}


@functools.cache
def _library() -> str:
    return digest(path.read_text("utf-8") for path in sorted(Path(__file__).parents[2].rglob("*.py")))


def digest(parts: Iterable[str]) -> str:
    """Checkpoints store these, so it must stay as it is."""
    return "#" + hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


def _shapes(own: RunData) -> dict[str, list[int]]:
    """Of a stream they are those of its first batch."""
    shapes = {path: list(x.shape) for path, x in tree.paths({"data": own.data}).items()}
    if isinstance(own.source, Rows):
        shapes = {path: [own.source.count, *shape[1:]] for path, shape in shapes.items()}
    return shapes | {path: list(x.shape) for path, x in tree.paths({"held_out": own.held_out}).items() if x is not None}


def versions() -> dict[str, str]:
    python = platform.python_version()
    return {"fnunsup": __version__, "torch": str(torch.__version__), "numpy": np.__version__, "python": python}


def _hardware(device: torch.device) -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }


@functools.cache  # the script that is running stays the same, even if its file is edited later
def _source() -> dict[str, Any]:
    """The main script, if there is one, and the commit that its folder, or else the current one, is at."""
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    script = {"name": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()} if path.is_file() else None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:
        commit = subprocess.run(command, cwd=path.parent, capture_output=True, text=True).stdout.strip()
    except OSError:  # git is not installed
        commit = ""
    return {"script": script, "git_commit": commit or None}
