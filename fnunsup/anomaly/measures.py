"""How good alarms are, row by row and fault by fault. A measure with nothing to count is NaN.

Each function gives a table with one row, or with `by` a row for each group. `by` is a column, such as the
machine or the regime, or a DataFrame or dict of several.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fnunsup import _checks
from fnunsup.anomaly import _series
from fnunsup.data.times import Span, longest_step_in_hindsight, span, ticks

if TYPE_CHECKING:
    from pandas import DataFrame

_DAY = 86_400


def pointwise(alarms: Any, labels: Any, *, by: Any = None) -> "DataFrame":
    """Counts of rows, F1, and the rates of false alarms and misses. One alarm earns one row: no point adjustment.

    The three measures are the columns "f1", "false_alarm_rate" and "miss_rate".

    Args:
        alarms, labels: Whether each row has an alarm, and whether it is a fault.
        by: Each row's group, for a row of results for each group.
    """
    import pandas

    on = _series.flags(alarms, "alarms")
    faulty = _series.flags(labels, "labels", len(on))
    codes, index = _series.groups(by, len(on))
    kinds = {"tp": on & faulty, "fp": on & ~faulty, "fn": ~on & faulty, "tn": ~on & ~faulty}
    t = pandas.DataFrame({name: np.bincount(codes[rows], minlength=len(index)) for name, rows in kinds.items()}, index)
    return t.assign(
        f1=2 * t.tp / (2 * t.tp + t.fp + t.fn), false_alarm_rate=t.fp / (t.fp + t.tn), miss_rate=t.fn / (t.tp + t.fn)
    )


def eventwise(
    alarms: Any,
    labels: Any,
    time: Any,
    *,
    machine: Any = None,
    by: Any = None,
    early: Span = 0,
    join: int = 0,
    max_gap: Span | None = None,
) -> "DataFrame":
    """Event recall, false alarms per machine-day, and the median delay and lead time in seconds.

    A fault is a run of labelled rows on one machine. Any alarm from `early` before its first row to its
    last detects it. `delay` runs from its first row to the first such alarm, and `lead` from there to its last row.
    A false alarm is a run of alarms, bridging `join` quiet rows, that starts outside all those spans.
    `days` is the time outside them, and `false_time` the share of it under alarm, which exposes an alarm that never
    ends. `chance_recall` is the recall to expect if each machine's runs of alarms came at random rows.
    A step above `max_gap`, by default five times the median of a machine's first 100, is downtime, and counts as
    one usual step.
    A fault or false alarm belongs to the group of its first row. `time` holds timestamps or seconds.

    Args:
        alarms, labels: Whether each row has an alarm, and whether it is a fault.
        machine: Each row's machine, if there are several.
        by: Each row's group, for a row of results for each group.
    """
    import pandas

    on = _series.flags(alarms, "alarms")
    faulty, (clock, per_second) = _series.flags(labels, "labels", len(on)), ticks(time, len(on))
    warning = span(early, "early", per_second)
    (codes, index), (order, age) = _series.groups(by, len(on)), _series.timeline(machine, len(on), "machine")
    starts = age == 0
    _series.check_forward(clock, order, starts)
    on, faulty, clock, codes = on[order], faulty[order], (clock[order] - clock.min()).astype(float), codes[order]

    first, last = _series.stretches(faulty, starts)
    normal, caught, widths = np.ones(len(on), bool), np.full(len(first), math.nan), np.zeros_like(first)
    for i, (a, b) in enumerate(zip(first, last, strict=True)):
        earliest = max(a - age[a], last[i - 1] + 1 if i else 0)  # an alarm in one fault is no warning of the next
        opens = earliest + np.searchsorted(clock[earliest:a], clock[a] - warning)
        normal[opens : b + 1], widths[i] = False, b + 1 - opens
        if on[opens : b + 1].any():
            caught[i] = clock[opens + on[opens : b + 1].argmax()]
    onsets, ends = _series.stretches(on, starts, _checks.count("join", join, 0))
    owner = starts.cumsum() - 1
    rows = np.bincount(owner)
    runs, alarmed = (np.bincount(owner[onsets], weights, len(rows)) for weights in (None, ends + 1 - onsets))
    chances = _chance_of_a_hit(widths, *(count[owner[first]] for count in (rows, runs, alarmed)))
    spent = _durations(clock, starts, max_gap, per_second) * normal / per_second

    def total(rows: Any, weights: Any = None) -> Any:
        return pandas.Series(np.bincount(codes[rows], weights, len(index)), index)

    def median(values: np.ndarray) -> np.ndarray:
        return pandas.Series(values / per_second).groupby(codes[first]).median().reindex(range(len(index))).to_numpy()

    faults, detected = total(first), total(first[~np.isnan(caught)])
    false, seconds = total(onsets[normal[onsets]]), total(slice(None), spent)
    return pandas.DataFrame(
        {
            "faults": faults,
            "detected": detected,
            "recall": detected / faults,
            "delay": median(caught - clock[first]),
            "lead": median(clock[last] - caught),
            "false_alarms": false,
            "days": seconds / _DAY,
            "false_per_day": false / seconds * _DAY,
            "false_time": total(on, spent[on]) / seconds,
            "chance_recall": total(first, chances) / faults,
        }
    )


def _chance_of_a_hit(width: np.ndarray, rows: np.ndarray, runs: np.ndarray, alarmed: np.ndarray) -> np.ndarray:
    """That `width` rows hold an alarm, if the runs and the quiet rows are shuffled around a circle of `rows`.

    For a miss the first row is quiet, and so are the next `width` − 1 of the other runs and quiet rows.
    For runs of one row that is C(rows − width, runs) / C(rows, runs).
    """
    from scipy.special import gammaln

    quiet = rows - alarmed
    others, spare = np.maximum(quiet, 1), np.maximum(quiet - width, 0) + 1
    log_rest = (gammaln(others) - gammaln(others + runs)) - (gammaln(spare) - gammaln(spare + runs))
    return np.where(quiet < width, 1, 1 - quiet / rows * np.exp(log_rest))


def _durations(clock: np.ndarray, starts: np.ndarray, max_gap: Span | None, per_second: float) -> np.ndarray:
    """The ticks that each row stands for. Machines may log at different rates, so each has its own usual step."""
    spans = []
    for own in np.split(clock, np.flatnonzero(starts)[1:]):
        steps = np.diff(own)
        usual = np.median(steps[steps > 0]) if steps.any() else 0.0
        gaps = steps > longest_step_in_hindsight(steps, max_gap, per_second)
        spans.append(np.r_[np.where(gaps, usual, steps), usual])
    return np.concatenate(spans)
