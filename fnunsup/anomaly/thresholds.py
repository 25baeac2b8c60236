"""Thresholds from validation scores. A score alarms when it is strictly above its threshold.

>>> round(k_sigma([0.08, 0.10, 0.12, 0.11, 0.09]), 3)
0.142
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup.anomaly import _series


def k_sigma(scores: Any, k: float = 3.0) -> float:
    """The mean of normal scores plus `k` standard deviations (over n). Rows at −∞, which cannot alarm, are left out."""
    _checks.within("k", k, 0)
    values = _series.numbers(scores, "scores")
    values = values[values > -math.inf]
    if len(values) < 2 or values.max() == math.inf:
        raise ValueError("`scores` must have at least two finite values and none at +∞, to have a standard deviation")
    return float(values[0] + (values - values[0]).mean() + k * (values - values[0]).std())


def by_rate(scores: Any, rate: float) -> float:
    """The lowest of the normal scores that a new one, drawn like them, exceeds with probability `rate` at most.

    That is the ⌈(n + 1)(1 − rate)⌉-th smallest of n.
    """
    _checks.within("rate", rate, 0, 1, open_low=True)
    values = _series.numbers(scores, "scores")
    rank = len(values) - math.floor((len(values) + 1) * float(rate) * (1 + 1e-12))
    if rank >= len(values):
        raise ValueError(
            f"{len(values)} scores cannot show a `rate` of {rate:g}; pass {math.ceil(1 / rate) - 1}, or raise it"
        )
    return float(np.partition(values, max(rank, 0))[max(rank, 0)])


def by_cost(scores: Any, labels: Any, *, miss: float, false_alarm: float) -> float:
    """The threshold with the least total cost on labelled scores, midway between two of them. Ties go to the lower.

    Args:
        scores: One for each row, higher for stranger rows.
        labels: Whether each row is a fault.
        miss, false_alarm: The cost of one faulty row without an alarm, and of one normal row with an alarm.
    """
    values = _series.numbers(scores, "scores")
    faulty = _series.flags(labels, "labels", len(values))
    _series.check_both_kinds(faulty, "to weigh; with normal rows only, use `by_rate`")
    return cheapest(values, faulty, miss, false_alarm)


def per_group(rule: Callable[..., float], by: Any, *columns: Any, **options: Any) -> dict[Hashable, float]:
    """`rule(*columns, **options)` on the rows of each machine or regime.

    `by` is a column, or a DataFrame or dict of several, which gives tuples for keys.

    >>> per_group(k_sigma, ["a", "a", "b", "b"], [0, 2, 10, 30], k=1)
    {'a': 2.0, 'b': 30.0}
    """
    if not columns:
        raise TypeError("`per_group` needs the scores after `by`, as in per_group(by_rate, machine, scores, rate=0.01)")
    arrays = [_series.numbers(columns[0], "scores")]
    arrays += [_series.numbers(other, "labels", len(arrays[0])) for other in columns[1:]]
    codes, names = _series.groups(by, len(arrays[0]))
    found: dict[Hashable, float] = {}
    if names.nlevels > 1:
        found = OrderedDict()  # it takes an attribute, and unlike a class of ours it is a tree and torch.load reads it
        vars(found)["columns"] = list(names.names)
    for name, rows in zip(names, _series.members(codes), strict=True):
        try:
            found[name] = rule(*(array[rows] for array in arrays), **options)
        except ValueError as error:
            raise ValueError(f"in the group {name!r}, {error}") from error
    return found


def for_rows(thresholds: Mapping[Any, float], by: Any) -> Tensor:
    """Each row's threshold, from those of `per_group`. A group that has none is refused."""
    if isinstance(by, Mapping) or hasattr(by, "columns"):
        by = {name: by[name] for name in in_key_order(thresholds, list(by))}
    first = next(iter(by.values()), ()) if isinstance(by, Mapping) else by
    codes, names = _series.groups(by, len(first))
    if unknown := [name for name in names if name not in thresholds]:
        raise ValueError(f"`by` has {unknown}, but there are thresholds only for {list(thresholds)}; add one for each")
    return torch.tensor([thresholds[name] for name in names], dtype=torch.float64)[codes]


def in_key_order(thresholds: Mapping[Any, float], columns: list[Any]) -> list[Any]:
    """`columns` in the order that `per_group` had them in, if they are the same ones."""
    own = getattr(thresholds, "columns", columns)
    return own if set(own) == set(columns) else columns


def cheapest(values: np.ndarray, faulty: np.ndarray, miss: float, false_alarm: float) -> float:
    _checks.within("miss", miss, 0, open_low=True)
    _checks.within("false_alarm", false_alarm, 0, open_low=True)
    if math.isinf(miss) or math.isinf(false_alarm):
        raise ValueError("`miss` and `false_alarm` must be finite costs")
    cuts, caught, false = operating_points(values, faulty)
    return float(cuts[np.argmin(miss * (faulty.sum() - caught) + false_alarm * false)])


def operating_points(values: np.ndarray, faulty: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every threshold that gives other alarms, rising from −∞, with its counts of true and false alarms."""
    order = np.argsort(np.r_[-math.inf, values])
    ranked, hits = np.r_[-math.inf, values][order], np.r_[False, faulty][order].cumsum()
    last = np.flatnonzero(np.r_[ranked[1:] != ranked[:-1], True])
    low, high = ranked[last], np.r_[ranked[last[1:]], math.inf]
    with np.errstate(invalid="ignore"):
        middle = low / 2 + high / 2
    caught = hits[-1] - hits[last]
    return np.where(middle < high, middle, low), caught, len(values) - last - caught
