"""The restarts behind each classical method's one-line `fit`."""

import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns, random, tree
from fnunsup.random import Key
from fnunsup.train.api import fit, sweep
from fnunsup.train.engine.memory import SweepTooLarge
from fnunsup.train.protocol import Algorithm, State
from fnunsup.train.results.runs import Run, Runs
from fnunsup.train.stopping import Plateau, sign
from fnunsup.tree import Tree

_SMALL = 1 << 15  # values in the data of all runs, for which estimating the memory would take longer than the fit


class ConvergenceWarning(UserWarning):
    """A method ended before it had converged. The message says what to change."""


class Heat(NamedTuple):
    """A short first stage for all restarts. Of those that have not converged in it, only the `keep` best go on.

    They are ranked by the last value of the metric of `stop`, or by `score` in the same mode. They go on from their
    whole state, but `stop` starts afresh, and the keys of their steps repeat those of the heat.
    """

    steps: int
    keep: int
    score: Callable[[Run], Tensor | float] | None = None


def best_restart(
    key: Key,
    algorithm: Algorithm,
    data: Tree,
    *,
    restarts: int,
    steps: int,
    stop: Plateau,
    score: str | Callable[[Tree], Tensor],
    **options: Any,
) -> Tree:
    """The params of the best restart, in the mode of `stop`, with a warning if it has not converged.

    `score` is a function of the params, or the name of a metric, whose last value is from before the last step.
    """
    runs = all_restarts(key, algorithm, data, restarts=restarts, steps=steps, stop=stop, **options)
    best = best_of(runs, score if isinstance(score, str) else lambda run: score(run.params), stop.mode)
    warn_unless_converged(best)
    return best.params


def best_of(
    runs: Runs,
    score: str | Callable[[Run], Tensor | float],
    mode: str,
    *,
    prefer: Callable[[Run], bool] = lambda run: True,
    failure: str | None = None,
) -> Run:
    """The best of the restarts that did not diverge and have a finite score. Of equal ones it is the first.

    Args:
        score: A function of a run, or the name of a metric.
        mode: Whether "min" or "max" is better.
        prefer: A run for which this holds beats every run for which it does not, whatever their scores.
        failure: The message of the ValueError that is raised if no restart qualifies.
    """
    scores = {run: value for run, value in zip(runs, runs.scores(score), strict=True) if math.isfinite(value)}
    if not scores:
        raise ValueError(failure or f"all {len(runs)} runs diverged or have no finite score, so none is best")
    return min(scores, key=lambda run: (not prefer(run), sign(mode) * scores[run]))


def all_restarts(
    key: Key,
    algorithm: Algorithm,
    data: Tree,
    *,
    restarts: int,
    starts: Sequence[Tree] | None = None,
    heats: Sequence[Heat] = (),
    alone: bool = False,
    **options: Any,
) -> Runs:
    """A sweep of `restarts` runs, or in their place one run from each of the params in `starts`.

    The runs that drop out in one of the `heats` are not among the results. Each heat costs one more call of `sweep`.
    With `alone` a single restart goes without `vmap`, which halves a small step, and it fails as in `fu.fit`.
    """
    refuse_transforms((key, data))
    seeds = random.split(key, _checks.count("restarts", restarts) if starts is None else len(starts)).tolist()
    if starts is not None:
        options["params"] = lambda config: starts[seeds.index(config["seed"])]
    steps = _checks.count("steps", options.pop("steps"))
    if alone and len(seeds) == 1:
        return Runs([fit(random.key(seeds[0]), algorithm, data, steps=steps, progress="delayed", **options)])

    def train(runs: Sequence[Run], until: int) -> list[Run]:
        """`runs`, or without any the new ones, after `until` steps in all."""
        own = {"fingerprint": False, "steps": until, **options}
        if runs:
            return _continued(runs, algorithm, data, **own)
        return list(sweep_that_fits(algorithm, data, seeds, "`restarts`", **own))

    going: list[Run] = []
    ended: list[Run] = []
    dropped: list[list[Run]] = []
    for heat, taken in zip(heats, itertools.accumulate(heat.steps for heat in heats), strict=True):
        if taken >= steps or len(going or seeds) <= heat.keep:
            continue
        runs = train(going, taken)
        ended += [run for run in runs if run.status != "finished"]
        ranked = _ranked([run for run in runs if run.status == "finished"], heat, options["stop"])
        going, dropped = ranked[: heat.keep], [*dropped, ranked[heat.keep :]]
        if not going:
            break
    else:
        ended += train(going, steps)
    for reserves in filter(None, reversed(dropped)):
        if all(run.status == "diverged" for run in ended):
            ended += train(reserves, steps)
    return Runs(sorted(ended, key=lambda run: seeds.index(run.config["seed"])))


def _ranked(runs: list[Run], heat: Heat, stop: Plateau) -> list[Run]:
    def cost(run: Run) -> float:
        value = sign(stop.mode) * float(heat.score(run) if heat.score else run.final(stop.metric))
        return value if math.isfinite(value) else math.inf

    return sorted(runs, key=cost)


def _continued(
    runs: Sequence[Run], algorithm: Algorithm, data: Tree, *, steps: int, stop: Plateau, **options: Any
) -> list[Run]:
    """`runs`, which have taken equally many steps, after `steps` in all, with their whole history."""
    seeds, taken = [run.config["seed"] for run in runs], runs[0].record["steps_taken"]
    states = tree.stack([run.state for run in runs])

    # `params` cannot hold a carry, so each run gets its row of `states` in their place.
    def init(key: Key, data: Tree, row: Tensor) -> State:
        return tree.map(lambda leaf: leaf[row][0], states)

    options["params"] = lambda config: torch.tensor([seeds.index(config["seed"])])
    options |= {"steps": steps - taken, "stop": stop._replace(after=max(0, stop.after - taken))}
    later = sweep_that_fits(algorithm._replace(init=init), data, seeds, "`restarts`", **options)
    return [
        dataclasses.replace(
            run,
            history={name: torch.cat([x, run.history.get(name, x[:0])]) for name, x in before.history.items()},
            record=run.record | {"steps": steps, "steps_taken": taken + run.record["steps_taken"]},
        )
        for before, run in zip(runs, later, strict=True)
    ]


def sweep_that_fits(algorithm: Algorithm, data: Any, seeds: list[int], repeats: str, **options: Any) -> Runs:
    """A sweep for a caller who has no `chunk` to pass, in chunks that are cut until they fit in memory.

    `repeats` is the caller's argument that sets the number of runs.
    """
    options = {"progress": "delayed", "distribute": None, **options}
    values = [x.numel() if isinstance(x, Tensor) else math.inf for x in tree.leaves(data)]
    if len(seeds) * sum(values) <= _SMALL:
        options.setdefault("memory", math.inf)
    while True:
        try:
            return sweep(lambda: algorithm, data, seeds=seeds, **options)
        except SweepTooLarge as error:
            shortage = error.args[0]
        if (size := min(options.get("chunk") or len(seeds), len(seeds))) == 1:
            raise MemoryError(
                f"even with one run at a time, {shortage}; lower {repeats}, or use a smaller model or less data"
            )
        options["chunk"] = max(1, size // 4)


def in_one_order(x: Any, init: Any, name: str = "init") -> tuple[Any, Any, _columns.Names | None]:
    """`x` and `init`, each of which may be a list, with their tables in one order of columns, and that order.

    As in `fu.fit`, params that have names set it.
    """
    tables, starts = (
        own if isinstance(own, list | tuple) and not hasattr(own, "_fields") else [own] for own in (x, init)
    )
    fitted = {_columns.names_of(start) for start in starts if hasattr(start, "_fields")} - {None}
    if len(fitted) > 1:
        raise ValueError("`init` holds params with different columns; fit them all on the same columns, in one order")
    names = next(filter(None, [*fitted, *map(_columns.names_of, tables)]), None)

    if any(hasattr(own, "_fields") and _columns.names_of(own) not in (None, names) for own in tables):
        raise ValueError(f"`x` must be packed from the columns of `{name}`, in their order; or pass its DataFrames")

    def ordered(value: Any, parts: Sequence[Any], argument: str, source: str) -> Any:
        own = [_columns.aligned(part, names, argument, source) for part in parts]
        return own if parts is value else own[0]

    return ordered(x, tables, "x", name if fitted else "x[0]"), ordered(init, starts, name, "x"), names


def refuse_transforms(inputs: Tree) -> None:
    if any(_checks.plain(x) is not x for x in tree.leaves(inputs) if isinstance(x, Tensor)):
        raise ValueError("`fit` cannot run under vmap or grad; pass the method's `algorithm` to fu.sweep or fu.unroll")


def warn_unless_converged(*runs: Run) -> None:
    if slow := sum(run.status != "converged" for run in runs):
        share = f"{slow} of {len(runs)} runs " if len(runs) > 1 else ""
        warn_caller(f"{share}not converged after {max(run.record['steps'] for run in runs)} steps; raise `steps`")


def warn_caller(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn at the line that called the library, however many of its functions and decorators lie between."""
    frame = inspect.currentframe()
    for level in itertools.count(1):
        if frame is None or not frame.f_globals.get("__name__", "").startswith("fnunsup."):
            return warnings.warn(message, category, stacklevel=level)
        frame = frame.f_back
