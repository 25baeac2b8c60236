"""The facts of how a run was made."""

from typing import Any

import torch

from fnunsup import tree
from fnunsup.train.inputs import Inputs
from fnunsup.train.options import Options
from fnunsup.tree import Tree
from fnunsup.version import __version__


def record(description: str, inputs: Inputs, params: Tree, options: Options, steps_taken: int) -> dict[str, Any]:
    return {
        "algorithm": description,
        "fingerprints": dict(inputs.fingerprints),
        "shapes": {path: list(x.shape) for path, x in tree.paths(params).items()},
        "steps": options.steps,
        "steps_taken": steps_taken,
        "batch_size": options.batch_size,
        "every": options.interval,
        "keep_best": list(options.keep_best) if options.keep_best else None,
        "stop": options.stop._asdict() if options.stop else None,
        "compile": options.compile,
        "versions": {"fnunsup": __version__, "torch": str(torch.__version__)},
    }
