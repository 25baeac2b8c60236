"""Which settings a comparison sets against each other, with their scores lined up by seed."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from fnunsup.train.engine.configs import Config, same

if TYPE_CHECKING:
    from fnunsup.train.results.runs import Metric, Runs


class Contrast(NamedTuple):
    setting: Config
    versus: str  # the other setting, where it differs
    scores: list[float]  # for each seed that both have; NaN for a run that failed
    baseline: list[float]


class _Side(NamedTuple):
    setting: Config
    scores: dict[int, float]  # by seed


def contrasts(runs: "Runs", metric: "Metric", baseline: "Config | Runs | None") -> list[Contrast]:
    """The comparisons that `Runs.compare` describes."""
    labels = runs.labels
    if baseline is None:
        meetings = [(later, earlier) for earlier, later in itertools.combinations(_sides(runs, metric), 2)]
    else:
        if isinstance(baseline, Mapping) and "seed" not in baseline:
            controls, free = runs.select(**baseline), set(baseline)
        elif isinstance(baseline, type(runs)):
            controls, free, labels = baseline, set(), baseline.labels
        else:
            raise TypeError(f"`baseline` must be a setting, such as {{'beta': 1}}, or other Runs, not {baseline!r}")
        taken = set(controls)
        others = _sides(type(runs)(run for run in runs if run not in taken), metric)
        candidates = _sides(controls, metric)
        meetings = [(side, _counterpart(side, candidates, free)) for side in others]
    if not meetings:
        raise ValueError("there is only one setting, so nothing to compare; sweep over more, or pass other Runs")

    family = []
    for ours, theirs in meetings:
        differing = {name: value for name, value in theirs.setting.items() if not _has(ours.setting, name, value)}
        versus = labels.text(differing) or "baseline"
        seeds = [seed for seed in ours.scores if seed in theirs.scores]
        if not seeds:
            raise ValueError(f"{ours.setting} and {versus} share no seed, so nothing pairs; sweep the same `seeds`")
        family.append(Contrast(ours.setting, versus, *([side.scores[s] for s in seeds] for side in (ours, theirs))))
    return family


def _sides(runs: "Runs", metric: "Metric") -> list[_Side]:
    sides = []
    for setting, group in runs.by_setting():
        if not all("seed" in run.config for run in group):
            raise ValueError(f"runs are paired by seed, but one of those of {setting} has no 'seed' in its config")
        seeds = [run.config["seed"] for run in group]
        sides.append(_Side(setting, dict(zip(seeds, group.scores(metric), strict=True))))
    return sides


def _counterpart(side: _Side, controls: list[_Side], free: set[str]) -> _Side:
    """The only control, or the one that agrees with `side` on every name that they share, except the `free` ones."""
    alike = [
        control
        for control in controls
        if all(_has(side.setting, name, x) for name, x in control.setting.items() if name in side.setting.keys() - free)
    ]
    if len(controls) > 1 and len(alike) != 1:
        raise ValueError(f"{len(alike)} settings of `baseline` match {side.setting}; narrow `baseline` to one")
    return (alike or controls)[0]


def _has(setting: Config, name: str, value: object) -> bool:
    return name in setting and same(setting[name], value)
