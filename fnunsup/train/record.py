"""The facts of how a run was made, as plain data, for an audit."""

import functools
import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fnunsup import tree
from fnunsup.train.inputs import Inputs
from fnunsup.train.labels import label
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, Plan
from fnunsup.version import __version__


def records(chunk: Chunk, plan: Plan, inputs: list[Inputs], options: Options, ranks: int) -> list[dict[str, Any]]:
    """One for each run of the plan."""
    shared = {
        "shapes": {path: list(x.shape[1:]) for path, x in tree.paths(plan.states.params).items()},
        "steps": int(options.steps),
        **options.settings(),
        **_source(),
        "versions": versions(),
        "hardware": _hardware(plan.seats.keys.init.device) | {"ranks": ranks},
    }
    return [
        {
            "seed": chunk.configs[member]["seed"],
            "config": {name: label(value) for name, value in chunk.configs[member].items()},
            "algorithm": chunk.family.algorithm({name: x[i] for name, x in plan.seats.grid.items()}).description,
            "data_shapes": _shapes({"data": inputs[member].data, "held_out": inputs[member].held_out}),
            "fingerprints": inputs[member].fingerprints,
            "columns": list(inputs[member].columns or ()) or None,
            **shared,
        }
        for i, member in enumerate(plan.members)
    ]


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
