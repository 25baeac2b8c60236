"""The restarts of mixtures and hidden Markov models, in which a collapsed Gaussian must not win."""

import functools
from collections.abc import Callable, Sequence

from fnunsup.models._shared.restarts import all_restarts, best_of, warn_caller, warn_unless_converged
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm
from fnunsup.train.results.runs import Run
from fnunsup.train.stopping import plateau
from fnunsup.tree import Tree


class CollapseWarning(UserWarning):
    """In every restart a Gaussian shrank onto rows that do not vary in some direction."""


def likeliest(
    key: Key,
    algorithm: Algorithm,
    data: Tree,
    metric: str,
    *,
    restarts: int,
    init: Tree | list[Tree],
    steps: int,
    tol: float,
    collapse: Callable[[Tree], float],
) -> Run:
    """The run whose `metric` ends highest, of those with no `collapse` if there are any.

    `collapse(params)` is the part of the metric that is owed to the floor under the variances, and does not count.
    `init` is None, or the params of the only restart, or a list with those of each.
    """
    starts = [init] if hasattr(init, "_fields") else init
    if starts is not None and not (
        isinstance(starts, Sequence) and starts and all(hasattr(s, "_fields") for s in starts)
    ):
        raise TypeError(f"`init` must be Params, or a list of them, not {type(init).__name__}")
    stop = plateau(metric, "max", tol=tol, patience=1 if tol else steps)
    runs = all_restarts(key, algorithm, data, restarts=restarts, starts=starts, steps=steps, stop=stop)
    owed = functools.cache(lambda run: collapse(run.params))
    return best_of(
        runs,
        lambda run: float(run.history[metric][-1]) - owed(run),
        "max",
        prefer=lambda run: owed(run) == 0,
        failure="no restart has a finite likelihood; check that `init` gives every row a positive probability "
        "and has positive definite covariances, and that the squares of `x` do not overflow",
    )


def warn_of_faults(run: Run, *, collapsed: bool, remedy: str = "") -> None:
    warn_unless_converged(run)
    if collapsed:
        message = "in every restart a Gaussian has no spread in some direction, so its likelihood is arbitrary"
        warn_caller(f"{message}; {remedy}", CollapseWarning)
