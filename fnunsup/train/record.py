"""The facts of how a run was made, as plain data, for an audit."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fnunsup import tree
from fnunsup.data._features import CONDITION, FEATURES
from fnunsup.data.arrays import fingerprint
from fnunsup.train import python_state
from fnunsup.train.inputs import Inputs
from fnunsup.train.labels import label
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, Plan
from fnunsup.train.protocol import Algorithm
from fnunsup.version import __version__


def records(
    chunk: Chunk, plan: Plan, inputs: list[Inputs], options: Options, ranks: int, per_run: list[str]
) -> list[dict[str, Any]]:
    """One for each run of the plan. `per_run` names the inputs that were functions."""
    start = None if "params" in per_run else inputs[0].params
    shared = {
        "shapes": {path: list(x.shape[1:]) for path, x in tree.paths(plan.states.params).items()},
        "per_run": per_run,
        "start": None if start is None else _digest(map(fingerprint, tree.leaves(start))),
        "steps": int(options.steps),
        **options.settings(),
        **_source(),
        "versions": versions(),
        "hardware": _hardware(plan.seats.keys.init.device) | {"ranks": ranks},
    }
    by_setting: dict[Hashable, dict[str, str]] = {}

    def described(position: int) -> dict[str, str]:
        config = chunk.configs[plan.members[position]]
        if (setting := tuple(id(config[name]) for name in plan.seats.grid)) not in by_setting:
            algorithm = chunk.family.algorithm(tree.take(plan.seats.grid, position))
            by_setting[setting] = {"algorithm": algorithm.description, "constants": _constants(algorithm, plan.moved)}
        return by_setting[setting]

    return [
        {
            "seed": chunk.configs[member]["seed"],
            "config": {name: label(value) for name, value in chunk.configs[member].items()},
            **described(position),
            "data_shapes": _shapes({"data": inputs[member].data, "held_out": inputs[member].held_out}),
            "fingerprints": inputs[member].fingerprints,
            "columns": list(inputs[member].columns.get(FEATURES, ())) or None,
            "condition_columns": list(inputs[member].columns.get(CONDITION, ())) or None,
            **shared,
        }
        for position, member in enumerate(plan.members)
    ]


def _constants(algorithm: Algorithm, moved: Collection[str]) -> str:
    """A hash of the names that the algorithm's functions close over, and one of the numbers that they stand for."""
    found = python_state.snapshot(algorithm._replace(description=""), constants_only=True).items()
    fixed = {name: own.value for name, own in found if own.kind == "value" and name[0] not in moved}
    # Text may be a description, with an address in it.
    return f"{_digest(fixed)}:{_digest(x for x in fixed.values() if '0x' not in str(x))}"


def _digest(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:12]


def _shapes(arrays: dict[str, Any]) -> dict[str, list[int]]:
    return {path: list(x.shape) for path, x in tree.paths(arrays).items() if x is not None}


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
