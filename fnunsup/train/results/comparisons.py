"""Which settings a comparison sets against each other, with their scores lined up by seed."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from fnunsup.train.engine.configs import Config, rough_hash, same
from fnunsup.train.results.labels import Labels
from fnunsup.train.results.outcomes import Outcome


class Contrast(NamedTuple):
    setting: Config
    versus: str  # the other setting, where it differs
    scores: list[float]  # for each seed that both have; NaN for a run that failed
    baseline: list[float]


def contrasts(
    sides: list[Outcome], controls: list[Outcome] | None, free: Collection[str], labels: Labels
) -> list[Contrast]:
    """Each side against the control that is like it but for the `free` names. Without `controls`, all pairs.

    A pruned setting meets none.
    """
    whole = [side for side in sides if not side.pruned]
    if controls is None:
        meetings = [(later, earlier) for earlier, later in itertools.combinations(whole, 2)]
    else:
        meetings = [pair for pair in _counterparts(whole, controls, set(free)) if not pair[1].pruned]
    if not meetings and any(side.pruned for side in [*sides, *(controls or [])]):
        raise ValueError(
            "pruned settings have no final score, and without them there is nothing to compare; "
            "sweep the settings that you want to compare without `stop`"
        )
    if not meetings:
        raise ValueError("there is only one setting, so nothing to compare; sweep over more, or pass other Runs")
    return [contrast(ours, theirs, labels) for ours, theirs in meetings]


def contrast(ours: Outcome, theirs: Outcome, labels: Labels) -> Contrast:
    differing = {name: value for name, value in theirs.setting.items() if not _has(ours.setting, name, value)}
    versus = labels.text(differing) or "baseline"
    scores, baseline = ours.by_seed, theirs.by_seed
    seeds = [seed for seed in scores if seed in baseline]
    if not seeds:
        raise ValueError(f"{ours.setting} and {versus} share no seed, so nothing pairs; sweep the same `seeds`")
    return Contrast(ours.setting, versus, [scores[seed] for seed in seeds], [baseline[seed] for seed in seeds])


def _counterparts(sides: list[Outcome], controls: list[Outcome], free: set[str]) -> list[tuple[Outcome, Outcome]]:
    """Each side with the only control, or with the one that agrees on every name that they share but the `free`."""
    if len(controls) == 1 or not sides:
        return [(side, controls[0]) for side in sides]
    common = set.intersection(*(set(side.setting) for side in sides + controls)) - free
    candidates: dict[int, list[Outcome]] = {}
    for control in controls:
        candidates.setdefault(rough_hash([control.setting[name] for name in common]), []).append(control)

    pairs = []
    for side in sides:
        own = {name: value for name, value in side.setting.items() if name not in free}
        alike = [
            control
            for control in candidates.get(rough_hash([own[name] for name in common]), [])
            if all(same(own[name], value) for name, value in control.setting.items() if name in own)
        ]
        if len(alike) != 1:
            raise ValueError(f"{len(alike)} settings of `baseline` match {side.setting}; narrow `baseline` to one")
        pairs.append((side, alike[0]))
    return pairs


def _has(setting: Config, name: str, value: object) -> bool:
    return name in setting and same(setting[name], value)
