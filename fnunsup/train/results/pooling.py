"""Whether runs with one config are seeds of one experiment, so that a table may pool them."""

import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fnunsup.train.engine.configs import Config
from fnunsup.train.results.run import Run

_NUMBER = re.compile(r"0x[0-9a-f]+|(\d+\.?\d*(?:e[-+]?\d+)?)")


def check_alike(setting: Config, runs: Sequence[Run]) -> None:
    """Refuse runs whose records show other data, other training or another algorithm."""
    values: dict[tuple[str, str], dict[str, Any]] = {}
    for run in runs:
        for fact, value in _facts(run.record):
            values.setdefault(fact, {}).setdefault(str(value), value)
    lengths = [run.record["steps_taken"] for run in runs if run.status == "finished" and "steps" in run.record]
    if lengths and min(lengths) < (longest := max(run.record["steps_taken"] for run in runs)):
        values["`steps`", ""] = {"": min(lengths), "longest": longest}
    differences = {name: shown for (name, _), own in values.items() if (shown := _differing(name, own.values()))}
    if differences:
        listed = "".join(f"\n- {name}: {shown}" for name, shown in differences.items())
        raise ValueError(
            f"the runs of {setting} are not seeds of one experiment, so they cannot be pooled. Summarise each sweep "
            "alone, or pass one as the `baseline` of `compare`. For data that depends on the seed, give `sweep` a "
            f"function; to pool them all the same, take fu.stats.mean(runs.scores(metric)). They differ in:{listed}"
        )


def _facts(record: dict[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """Values that must agree between all runs that have a value of the same name and scope."""
    if "keep" in (record.get("stop") or ()):  # halving, whose survivors are the runs that they would be without it
        record = record | {"stop": None}
    for name in ("batch_size", "keep_best", "stop", "algorithm"):
        if name in record:
            yield (f"`{name}`", ""), record[name]
    if record.get("keep_best") or record.get("stop"):
        yield ("`every`", ""), record["every"]
    if "per_run" not in record:  # a record of format 1 does not say which inputs may differ by seed
        return
    for name, value in (constants := record["constants"] or {}).items():
        if name:
            yield (f"the code or value of {name}", constants[""]), value
    if "data" not in record["per_run"]:
        yield ("the shapes of the params", ""), record["shapes"]
    yield ("the starting `params`", ""), "for each run" if "params" in record["per_run"] else record["start"]
    for name in ("data", "held_out"):
        shapes, prints = (
            {path: x for path, x in record[key].items() if path.partition("/")[0] == name}
            for key in ("data_shapes", "fingerprints")
        )
        if name in record["per_run"]:
            yield (f"`{name}`", ""), "for each run"
            continue
        yield (f"`{name}`", ""), sorted(shapes.values())
        if prints:
            yield (f"the values of `{name}`", ""), sorted(digest[:8] for digest in prints.values())


def _differing(name: str, values: Iterable[Any]) -> str:
    if name == "`algorithm`":  # without addresses, and to the digits that a grid keeps
        values = {_NUMBER.sub(lambda found: f"{float(found[1] or 0):.5g}", text): text for text in values}.values()
    brief = reprlib.Repr()
    brief.maxstring = 300
    first, *others = map(brief.repr, values)
    return f"{first} against {others[0]}" if others else ""
