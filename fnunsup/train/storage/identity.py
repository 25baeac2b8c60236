"""What makes two calls the same: all that decides their results, apart from the number of steps."""

import functools
import hashlib
import itertools
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fnunsup import tree
from fnunsup.data.arrays import fingerprint
from fnunsup.train.backends import tracing
from fnunsup.train.engine.configs import Config, is_plain
from fnunsup.train.engine.inputs import Inputs
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.planning import Chunk, Plan
from fnunsup.train.results.labels import label
from fnunsup.train.results.record import versions
from fnunsup.tree import Tree


def of_cohort(chunk: Chunk, plan: Plan, inputs: Sequence[Inputs], options: Options) -> dict[str, Any]:
    """The step and the evaluation count by their traced graphs and the tensors in them, never by a name."""
    family, own, trial = chunk.family, inputs[plan.members[plan.tried]], plan.trial(inputs)
    seat, state = trial.seat, trial.state
    size = options.batch_size or tree.rows(own.data)
    step = functools.partial(family.step, size=size, shuffle=options.batch_size is not None)
    facts = {
        "model shapes": {path: list(x.shape[1:]) for path, x in tree.paths(state.params).items()},
        "starting params": _digest(map(fingerprint, tree.leaves(plan.states.params))),
        "starting carry": _digest(map(fingerprint, tree.leaves(plan.states.carry))),
        "metrics": [name for metrics in plan.metrics for name in metrics],
        **({} if plan.errors else _program("training step", step, *trial)),
    }
    if own.held_out is not None and not plan.errors:
        evaluate = functools.partial(family.evaluate, size=size)
        facts |= _program("evaluation", evaluate, seat, state.params, tree.take(own.held_out, slice(size)))
    return {"facts": facts, "algorithm": family.algorithm(tree.take(seat.grid, 0)).description}


def of_call(
    chunks: Sequence[Chunk], fingerprints: Sequence[dict[str, str]], cohorts: list[dict[str, Any]], options: Options
) -> dict[str, Any]:
    configs, grid = [config for chunk in chunks for config in chunk.configs], chunks[0].seats.grid
    static = [name for name in configs[0] if name != "seed" and name not in grid]
    runs = {
        "seeds": _distinct(configs, "seed"),
        "grid": {name: _distinct(configs, name) for name in grid},
        "order of the grid": list(grid),
        "static": {name: _distinct(configs, name) for name in static},
        "number of runs": len(configs),
    }
    inputs = {
        name: _digest(digest for own in fingerprints for path, digest in own.items() if path.startswith(name))
        for name in ("data", "held_out")
    }
    chunked = len(chunks) > 1 and chunks[1].family is chunks[0].family
    settings = {"chunk": len(chunks[0].configs) if chunked else None, **options.settings()}
    return {"runs": runs, "inputs": inputs, "settings": settings, "cohorts": cohorts, "versions": versions()}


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
        f"the tensors that the {name} closes over": _digest(map(fingerprint, constants)),
    }


def _distinct(configs: Sequence[Config], name: str) -> list[str]:
    return list(dict.fromkeys(str(label(c[name])) if is_plain(c[name]) else "<object>" for c in configs))


def _digest(parts: Iterable[str]) -> str:
    return "#" + hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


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
