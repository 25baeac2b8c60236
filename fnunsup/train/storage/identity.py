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
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, Sources
from fnunsup.train.results.labels import label
from fnunsup.train.results.record import digest, versions
from fnunsup.tree import Tree


def of_batch(batch: RunBatch, given: Mapping[int, RunData], options: Options) -> dict[str, Any]:
    """The step and the evaluation count by their traced graphs and the tensors in them, never by a name."""
    algorithm, trial, states, own = batch.algorithm, batch.trial, batch.inputs.states, given[batch.trial.run]
    size = options.batch_size or tree.rows(own.data)
    facts = {
        "model shapes": {path: list(x.shape[1:]) for path, x in tree.paths(states.params).items()},
        "starting params": digest(map(fingerprint, tree.leaves(states.params))),
        "starting carry": digest(map(fingerprint, tree.leaves(states.carry))),
        "metrics": [*trial.metrics, *trial.held_out_metrics],
    }
    if not batch.errors:
        step = functools.partial(algorithm.step, size=size, shuffle=trial.shuffle)
        facts |= _program("training step", step, trial.inputs, trial.first_step, own.data)
    if own.held_out is not None and not batch.errors:
        evaluate = functools.partial(algorithm.evaluate, size=size)
        facts |= _program("evaluation", evaluate, trial.inputs.for_evaluation(), tree.take(own.held_out, slice(size)))
    return {"facts": facts, "algorithm": algorithm.algorithm(tree.take(trial.inputs.grid, 0)).description}


def of_call(
    chunks: Sequence[RunBatch], sources: Sources, batches: list[dict[str, Any]], options: Options
) -> dict[str, Any]:
    """`batches` has what `of_batch` gave for each."""
    configs, grid = [config for chunk in chunks for config in chunk.configs.values()], chunks[0].inputs.grid
    fingerprints = [own for _, own in sorted(sources.fingerprints.items())]
    static = [name for name in configs[0] if name != "seed" and name not in grid]
    runs = {
        "seeds": _distinct(configs, "seed"),
        "grid": {name: _distinct(configs, name) for name in grid},
        "order of the grid": list(grid),
        "static": {name: _distinct(configs, name) for name in static},
        "number of runs": len(configs),
    }
    inputs = {
        name: digest(x for own in fingerprints for path, x in own.items() if path.startswith(name))
        for name in ("data", "held_out")
    }
    chunked = len(chunks) > 1 and chunks[1].algorithm is chunks[0].algorithm
    settings = {"chunk": len(chunks[0].configs) if chunked else None, **options.settings()}
    return {"runs": runs, "inputs": inputs, "settings": settings, "cohorts": batches, "versions": versions()}


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """How `now` differs from the `saved` call, in words. What follows from an earlier difference is left out."""
    found = _compared(saved["runs"], now["runs"]) or _compared(saved["inputs"], now["inputs"])
    found += _compared(saved["settings"], now["settings"])
    for before, after in zip(saved["cohorts"], now["cohorts"], strict=False) if not found else ():
        if found := _compared(before["facts"], after["facts"]):
            # Descriptions and versions decide nothing, but they often explain a different graph.
            notes = [
                {"algorithm": own["algorithm"], "versions": call["versions"]}
                for own, call in ((before, saved), (after, now))
            ]
            return _compared(*notes) + found
    return found


def _program(name: str, fn: Callable[..., Tree], *args: Tree) -> dict[str, Any]:
    graph, constants, _ = tracing.trace(fn, *args)
    code = re.sub(r", index=\d+\)", ")", tracing.source(graph))  # the same on any GPU
    return {
        f"the {name} (its loss, a rate or the model)": code,
        f"the tensors that the {name} closes over": digest(map(fingerprint, constants)),
    }


def _distinct(configs: Sequence[Config], name: str) -> list[str]:
    return list(dict.fromkeys(str(label(c[name])) if is_plain(c[name]) else "<object>" for c in configs))


def _compared(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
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
