"""What makes two calls the same: all that decides their results, apart from the number of steps."""

import functools
import itertools
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnunsup import tree
from fnunsup.data.arrays import fingerprint
from fnunsup.train.backends import tracing
from fnunsup.train.engine.configs import Config, is_plain
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData
from fnunsup.train.engine.streams import Stream
from fnunsup.train.results.labels import label
from fnunsup.train.results.record import digest
from fnunsup.tree import Tree


def of_batch(batch: RunBatch, given: Mapping[int, RunData]) -> dict[str, Any]:
    """The step and the evaluation count by their traced graphs and the tensors in them, never by a name."""
    algorithm, trial, states, own = batch.algorithm, batch.trial, batch.inputs.states, given[batch.trial.run]
    size = batch.options.batch_size or tree.rows(own.data)
    facts: dict[str, Any] = {
        "model shapes": {path: list(x.shape[1:]) for path, x in tree.paths(states.params).items()},
        "starting params": digest(map(fingerprint, tree.leaves(states.params))),
        "starting carry": digest(map(fingerprint, tree.leaves(states.carry))),
        "metrics": [*trial.metrics, *trial.held_out_metrics],
    }
    if isinstance(own.source, Stream):
        facts["data as a stream"] = True
    if not batch.errors:
        step = functools.partial(algorithm.step, size=size, shuffle=trial.shuffle)
        facts |= _program("training step", step, trial.inputs, trial.first_step, own.data)
    if own.held_out is not None and not batch.errors:
        evaluate = functools.partial(algorithm.evaluate, size=size)
        facts |= _program("evaluation", evaluate, trial.inputs.for_evaluation(), tree.take(own.held_out, slice(size)))
    return {"facts": facts, "algorithm": algorithm.algorithm(tree.take(trial.inputs.grid, 0)).description}


def of_runs(chunks: Sequence[RunBatch]) -> dict[str, Any]:
    """The seeds and settings of a call, in short."""
    configs, grid = [config for chunk in chunks for config in chunk.configs.values()], chunks[0].inputs.grid
    static = [name for name in configs[0] if name != "seed" and name not in grid]
    return {
        "seeds": _distinct(configs, "seed"),
        "grid": {name: _distinct(configs, name) for name in grid},
        "order of the grid": list(grid),
        "static": {name: _distinct(configs, name) for name in static},
        "number of runs": len(configs),
    }


def of_inputs(fingerprints: Mapping[str, str]) -> dict[str, str]:
    """A hash of one run's data, and one of its held-out data."""
    return {
        name: digest(x for path, x in fingerprints.items() if path.startswith(name)) for name in ("data", "held_out")
    }


def _program(name: str, fn: Callable[..., Tree], *args: Tree) -> dict[str, Any]:
    graph, constants, _ = tracing.trace(fn, *args)
    code = re.sub(r", index=\d+\)", ")", tracing.source(graph))  # the same on any GPU
    return {
        f"the {name} (its loss, a rate or the model)": code,
        f"the tensors that the {name} closes over": digest(map(fingerprint, constants)),
    }


def _distinct(configs: Sequence[Config], name: str) -> list[str]:
    return list(dict.fromkeys(str(label(c[name])) if is_plain(c[name]) else "<object>" for c in configs))


def compared(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """How two sets of facts differ, in words."""
    return [
        f"{name}: was {old}, is now {new}"
        for name in before | after
        if before.get(name) != after.get(name)
        for old, new in [_shown(before.get(name), after.get(name))]
    ]


def _shown(old: Any, new: Any) -> tuple[str, str]:
    if not isinstance(old, str) or not isinstance(new, str):
        brief = reprlib.Repr()
        brief.maxlist = brief.maxdict = 20
        return brief.repr(old), brief.repr(new)
    pairs = itertools.zip_longest(old.splitlines(), new.splitlines(), fillvalue="")
    lines = next(pair for pair in pairs if pair[0] != pair[1])
    first, second = (f"`{line.split(';')[0].strip()[:300]}`" for line in lines)
    return first, second
