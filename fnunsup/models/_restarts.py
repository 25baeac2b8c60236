"""The restarts behind each classical method's one-line `fit`."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fnunsup import _checks, random
from fnunsup.random import Key
from fnunsup.train.api import sweep
from fnunsup.train.protocol import Algorithm
from fnunsup.train.stopping import Plateau
from fnunsup.tree import Tree


class ConvergenceWarning(UserWarning):
    """The best restart was still improving when it ran out of steps."""


def best_restart(
    key: Key,
    algorithm: Algorithm,
    data: Tree,
    *,
    restarts: int,
    steps: int,
    stop: Plateau,
    score: Callable[[Tree], Tensor],
    **options: Any,
) -> Tree:
    """The params with the best `score`, in the mode of `stop`, of restarts that train as one sweep.

    The history is half a step behind the params, so the score is taken afresh.
    """
    seeds = random.split(key, _checks.count("restarts", restarts)).tolist()
    runs = sweep(lambda: algorithm, data, seeds=seeds, steps=steps, stop=stop, **{"progress": False, **options})
    best = runs.best(lambda run: score(run.params), stop.mode)
    if best.status != "converged":
        warnings.warn(f"not converged after {steps} steps; raise `steps`", ConvergenceWarning, stacklevel=3)
    return best.params
