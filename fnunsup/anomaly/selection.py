"""A detector's settings and threshold, chosen for each group without its own labels."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fnunsup.anomaly import _series
from fnunsup.anomaly.thresholds import operating_points


class Choice(NamedTuple):
    setting: Any
    threshold: float
    merit: float  # on the rows that it was chosen on, so optimistic


def f1(tp: np.ndarray, fp: np.ndarray, fn: np.ndarray, tn: np.ndarray) -> np.ndarray:
    return 2 * tp / (2 * tp + fp + fn)


def choose(candidates: Mapping[Any, Any], labels: Any, *, merit: Callable[..., np.ndarray] = f1) -> Choice:
    """The setting and threshold with the highest `merit(tp, fp, fn, tn)`, which gets arrays of counts.

    `candidates` maps each setting to its scores. Ties go to the earlier setting and the lower threshold.
    """
    return _best(candidates, _series.flags(labels, "labels"), slice(None), merit)


def choose_on_others(
    candidates: Mapping[Any, Any], labels: Any, groups: Any, *, merit: Callable[..., np.ndarray] = f1
) -> dict[Hashable, Choice]:
    """For each of the `groups`, what `choose` gives on the rows of all the others."""
    faulty = _series.flags(labels, "labels")
    codes, names = _series.groups(groups, len(faulty), "groups")
    if len(names) < 2:
        raise ValueError(f"`groups` has only {names[0]!r}, so there are no others to choose on")
    chosen = {}
    for i, name in enumerate(names):
        try:
            chosen[name] = _best(candidates, faulty, codes != i, merit)
        except ValueError as error:
            raise ValueError(f"without the group {name!r}, {error}") from error
    return chosen


def _best(candidates: Mapping[Any, Any], labels: np.ndarray, rows: Any, merit: Callable[..., np.ndarray]) -> Choice:
    faulty, choices = labels[rows], []
    _series.check_both_kinds(faulty, "to choose on")
    if not candidates:
        raise ValueError("`candidates` is empty; map each setting to its scores")
    for setting, scores in candidates.items():
        values = _series.numbers(scores, f"candidates[{setting!r}]", len(labels))[rows]
        cuts, tp, fp = operating_points(values, faulty)
        merits = merit(tp, fp, faulty.sum() - tp, (~faulty).sum() - fp)
        choices.append(Choice(setting, float(cuts[np.nanargmax(merits)]), float(np.nanmax(merits))))
    return max(choices, key=lambda choice: choice.merit)
