"""The restarts behind each classical method's one-line `fit`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fnunsup import _checks, random, tree
from fnunsup.random import Key
from fnunsup.train.api import sweep
from fnunsup.train.protocol import Algorithm
from fnunsup.train.runs import Run, Runs
from fnunsup.train.stopping import Plateau
from fnunsup.tree import Tree


class ConvergenceWarning(UserWarning):
    """A method ended before it had converged. The message says what to change."""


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
    runs = all_restarts(key, algorithm, data, restarts=restarts, steps=steps, stop=stop, **options)
    best = runs.best(lambda run: score(run.params), stop.mode)
    warn_unless_converged(best, stacklevel=3)
    return best.params


def all_restarts(
    key: Key, algorithm: Algorithm, data: Tree, *, restarts: int, starts: Sequence[Tree] | None = None, **options: Any
) -> Runs:
    """One sweep of `restarts` runs, or in their place one run from each of the params in `starts`."""
    refuse_transforms((key, data))
    seeds = random.split(key, _checks.count("restarts", restarts) if starts is None else len(starts)).tolist()
    if starts is not None:
        options["params"] = lambda config: starts[seeds.index(config["seed"])]
    options = {"progress": False, "fingerprint": False, "distribute": None, **options}
    return sweep(lambda: algorithm, data, seeds=seeds, **options)


def refuse_transforms(inputs: Tree) -> None:
    if any(_checks.plain(x) is not x for x in tree.leaves(inputs) if isinstance(x, Tensor)):
        raise ValueError("`fit` cannot run under vmap or grad; pass the method's `algorithm` to fu.sweep or fu.unroll")


def warn_unless_converged(*runs: Run, stacklevel: int) -> None:
    if slow := sum(run.status != "converged" for run in runs):
        share = f"{slow} of {len(runs)} runs " if len(runs) > 1 else ""
        message = f"{share}not converged after {runs[0].record['steps']} steps; raise `steps`"
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel + 1)
