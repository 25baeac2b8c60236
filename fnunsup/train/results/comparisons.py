"""Which settings a comparison sets against each other, with their scores lined up by seed."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from fnunsup.train.engine.configs import Config, same
from fnunsup.train.results.labels import Labels


class Contrast(NamedTuple):
    setting: Config
    versus: str  # the other setting, where it differs
    scores: list[float]  # for each seed that both have; NaN for a run that failed
    baseline: list[float]


class Side(NamedTuple):
    setting: Config
    scores: dict[int, float]  # by seed


def contrasts(sides: list[Side], controls: list[Side] | None, free: Collection[str], labels: Labels) -> list[Contrast]:
    """Each side against the control that is like it but for the `free` names. Without `controls`, all pairs."""
    if controls is None:
        meetings = [(later, earlier) for earlier, later in itertools.combinations(sides, 2)]
    else:
        meetings = [(side, _counterpart(side, controls, set(free))) for side in sides]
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


def _counterpart(side: Side, controls: list[Side], free: set[str]) -> Side:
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
