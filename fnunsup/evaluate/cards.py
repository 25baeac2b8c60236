"""A model card (Mitchell et al., 2019) in Markdown, from a run's record and its evaluations."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fnunsup.stats.tables import markdown_text, to_markdown
from fnunsup.train.results.run import Run

_CLASSIFIER = ("params", "model", "run")  # what a probe's result carries beside its scores and predictions


def model_card(
    run: Run,
    *,
    title: str = "Model card",
    purpose: Any = None,
    data: Any = None,
    results: Any = None,
    subgroups: Any = None,
    shift: Any = None,
    memorization: Any = None,
    limits: Any = None,
) -> str:
    """What `run` is, what it was trained on and how it scored. A section that was not given says so.

    Each section takes text, a DataFrame, a dict or named tuple of figures, or a list of those. A dict
    of tables gives each its own heading. No text is read as Markdown or HTML, and an array appears only as its shape.

    Args:
        title: The heading of the card.
        purpose, data, limits: The sections on what the model is for, what it was trained on, and its limits.
        results: The section for its scores, such as a probe.
        subgroups, shift, memorization: The sections for the results of `by_subgroup`, `robustness` and `memorization`.
    """
    if not isinstance(run, Run):
        raise TypeError(f"`run` must be one Run, such as runs[0] or runs.best(...), not {type(run).__name__}")
    record = run.record
    model = {
        "algorithm": record["algorithm"],
        **{f"config: {name}": value for name, value in record["config"].items()},
        "numbers in params": sum(int(np.prod(shape)) for shape in record["shapes"].values()),
        "status": run.status,
        "steps": record["steps_taken"],
        "batch size": record["batch_size"] or "all rows",
    }
    arrays = {
        name: f"shape {tuple(shape)}" + (f", SHA-256 {digest}" if (digest := record["fingerprints"].get(name)) else "")
        for name, shape in record["data_shapes"].items()
    }
    provenance = {
        **{f"script {name}": value for name, value in (record["script"] or {}).items()},
        "git commit": record["git_commit"],
        **record["versions"],
        **record["hardware"],
    }
    finals = {name: run.final(name) for name in run.metrics if run.status != "diverged"}
    sections = {
        "Purpose": [purpose],
        "Model": [model],
        "Data": [arrays, data],
        "Results": [finals or None, results],
        "Subgroups": [subgroups],
        "Shift": [shift],
        "Memorisation": [memorization],
        "Limits": [_known_limits(run), limits],
        "Provenance": [provenance],
    }
    blocks = [f"# {markdown_text(title)}"]
    for name, content in sections.items():
        blocks += [f"## {name}", *(_blocks(content) or ["Not stated." if name == "Purpose" else "Not evaluated."])]
    return "\n\n".join(block.rstrip("\n") for block in blocks) + "\n"


def _known_limits(run: Run) -> list[str]:
    limits = ["This card describes one run. Other seeds give other figures."]
    if run.status in ("diverged", "pruned", "unfinished"):
        limits.append(f"The run is {run.status}: its params are not those of a trained model.")
    if not run.evals:
        limits.append("The run had no held-out data, so its own metrics are from training rows.")
    if run.best_params is not None:
        limits.append("The run's own metrics are those of its last params, not of its best ones.")
    return limits


def _blocks(content: Any, depth: int = 3) -> list[str]:
    import pandas

    content = _unpacked(content)
    if content is None:
        return []
    if isinstance(content, pandas.DataFrame):
        return [to_markdown(content.map(_cell)) if len(content) else "The table has no rows."]
    if isinstance(content, Mapping):
        tables = {name: value for name, value in content.items() if _has_table(value)}
        figures = [(name, _cell(value)) for name, value in content.items() if name not in tables and value is not None]
        blocks = [to_markdown(pandas.DataFrame(figures, columns=["name", "value"], dtype=object))] if figures else []
        for name, table in tables.items():
            blocks += [f"{'#' * min(depth, 6)} {markdown_text(str(name))}", *_blocks(table, depth + 1)]
        return blocks
    if isinstance(content, list | tuple):
        return [block for part in content for block in _blocks(part, depth)]
    return [markdown_text(str(_cell(content)))]


def _has_table(value: Any) -> bool:
    value = _unpacked(value)
    if isinstance(value, list | tuple):
        return any(map(_has_table, value))
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _unpacked(value: Any) -> Any:
    """Named tuples, dataclasses and Series as dicts."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif not (names := getattr(value, "_fields", [])):
        return value.to_dict() if hasattr(value, "iloc") and value.ndim == 1 else value
    return {name: getattr(value, name) for name in names if not ("predictions" in names and name in _CLASSIFIER)}


def _cell(value: Any) -> Any:
    """Arrays may hold rows of the data, which do not belong on a card."""
    if isinstance(value, Tensor | np.ndarray):
        return value.item() if value.ndim == 0 else f"array of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return ", ".join(str(_cell(part)) for part in value)
    return value
