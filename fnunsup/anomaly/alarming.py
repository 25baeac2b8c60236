"""From scores to alarms, and from alarms to events. No alarm depends on a later row.

>>> level = sustained([0, 9, 0, 9, 9, 9, 0], 2)
>>> alarms(level, 5).int().tolist()
[0, 0, 0, 0, 1, 1, 0]
"""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import map_rows
from fnunsup.anomaly import _series
from fnunsup.anomaly.scoring import sensors_of
from fnunsup.data.arrays import to_tensor
from fnunsup.data.columns import ages, changes, column
from fnunsup.data.times import ticks

if TYPE_CHECKING:
    from pandas import DataFrame


def sustained(
    scores: Any, need: int = 1, of: int | None = None, *, regime: Any = None, settle: int = 0, segments: Any = None
) -> Tensor:
    """The level that `need` of the last `of` scores reach, so that it exceeds a threshold just when they all do.

    The first `settle` rows after a change of `regime` count as −∞: a known change raises no alarm, and a fault
    that outlasts it does. Counting starts anew in each of the `segments`. A NaN score stays NaN.
    """
    values, need = _series.numbers(scores, "scores", nan=True), _checks.count("need", need)
    of = need if of is None else _checks.count("of", of, need)
    if (_checks.count("settle", settle, 0) > 0) != (regime is not None):
        raise ValueError("`regime` and `settle` go together: each row's regime, and the rows that a change excuses")
    order, age = _series.timeline(segments, len(values))
    excused = np.isnan(values[order])
    if regime is not None:
        since = ages(changes(_series.groups(regime, len(values), "regime")[0][order]) | (age == 0))
        excused |= (since < settle) & (since < age)
    counted = torch.from_numpy(np.r_[np.full(of - 1, -math.inf), np.where(excused, -math.inf, values[order])])
    lags = torch.arange(of - 1, -1, -1)

    def level(block: tuple[Tensor, Tensor]) -> Tensor:
        windows, rows_before = block
        return torch.where(lags <= rows_before[:, None], windows, -math.inf).kthvalue(of - need + 1, 1).values

    levels = map_rows(level, (counted.unfold(0, of, 1), torch.from_numpy(age)), (1 << 20) // of)
    return torch.where(torch.from_numpy(np.isnan(values)), torch.nan, levels[np.argsort(order)])


def alarms(scores: Any, threshold: Any, *, missing: str = "error") -> Tensor:
    """Whether each score is above `threshold`, a number or one for each row.

    A NaN score is an error, unless `missing` says that it is an "alarm" or "quiet".
    """
    _checks.choice("missing", missing, ("error", "alarm", "quiet"))
    values = _series.numbers(scores, "scores", nan=True)
    unscored = np.isnan(values)
    if missing == "error" and unscored.any():
        raise ValueError(
            f"`scores` is NaN in {unscored.sum()} rows, first in row {unscored.argmax()}; "
            "say what that means with missing='alarm' or missing='quiet'"
        )
    return torch.from_numpy(np.where(unscored, missing == "alarm", values > limits(threshold, len(values))))


def events(
    scores: Any,
    threshold: Any,
    *,
    time: Any = None,
    machine: Any = None,
    regime: Any = None,
    shares: Any = None,
    sensors: Sequence[str] | None = None,
    join: int = 0,
    missing: str = "error",
) -> "DataFrame":
    """A row for each run of alarms on one machine, bridging up to `join` quiet rows.

    They are ranked by `excess`, the most by which a score passed its threshold; `peak`, `threshold` and `regime`
    are those of that row. With `shares`, `sensor` has the largest mean `share` over the alarms. An event
    made of NaN scores alone has no peak, and comes first.

    Args:
        scores: One for each row, higher for stranger rows.
        threshold, missing: As in `alarms`.
        time, machine, regime: A value for each row.
        shares: Each sensor's share of each row's score, as in `Scores`.
        sensors: The names of the columns of `shares`.
    """
    import pandas

    values = _series.numbers(scores, "scores", nan=True)
    on, cuts = alarms(values, threshold, missing=missing).numpy(), limits(threshold, len(values))
    order, age = _series.timeline(machine, len(values), "machine")
    spans = zip(*_series.stretches(on[order], age == 0, _checks.count("join", join, 0)), strict=True)
    members = [rows[on[rows]] for rows in (order[first : last + 1] for first, last in spans)]
    with np.errstate(invalid="ignore"):
        excess = values - cuts
    ranking = np.where(np.isnan(excess), -math.inf, excess)
    first, last, peak = np.array([(r[0], r[-1], r[ranking[r].argmax()]) for r in members], np.int64).reshape(-1, 3).T

    table: dict[str, Any] = {}
    for name, given in {"machine": machine, "regime": regime}.items():
        if given is not None:
            table[name] = column(given, name, len(values)).array[peak]
    if time is not None:
        _series.check_forward(ticks(time, len(values))[0], order, age == 0)
        times = column(time, "time").array
        table |= {"start": times[first], "end": times[last]}
    table |= {"first_row": first, "last_row": last, "alarms": np.array([len(rows) for rows in members], np.int64)}
    table |= {"peak": values[peak], "threshold": cuts[peak], "excess": excess[peak]}
    if shares is not None:
        table |= _leading(*named_shares(shares, sensors, len(values)), members)
    return pandas.DataFrame(table).sort_values(
        "excess", ascending=False, kind="stable", na_position="first", ignore_index=True
    )


def limits(threshold: Any, rows: int) -> np.ndarray:
    if isinstance(threshold, Mapping):
        raise TypeError("`threshold` is a dict; give each row its own with thresholds.for_rows(threshold, by)")
    if isinstance(threshold, Real) or getattr(threshold, "ndim", None) == 0:
        threshold = np.full(rows, float(threshold))
    return _series.numbers(threshold, "threshold", rows)


def named_shares(shares: Any, sensors: Sequence[str] | None, rows: int) -> tuple[Tensor, list[str]]:
    parts = to_tensor(shares, "shares").double().cpu()
    if parts.ndim != 2 or len(parts) != rows or (sensors is not None and len(sensors) != parts.shape[1]):
        wanted = "sensors" if sensors is None else len(sensors)
        raise ValueError(f"`shares` must be [{rows}, {wanted}] for these rows and `sensors`, not {tuple(parts.shape)}")
    own = [str(name) for name in sensors_of(shares) or range(parts.shape[1])]
    given = own if sensors is None else [str(name) for name in sensors]
    # The same names in another order are those of a table that was put in the model's order.
    return parts, own if sensors_of(shares) and sorted(own) == sorted(given) else given


def _leading(parts: Tensor, names: list[str], members: list[np.ndarray]) -> dict[str, Any]:
    tops = [parts[own].nanmean(0).max(0) for own in members]
    return {
        "sensor": [names[top.indices] if top.values > 0 else "" for top in tops],
        "share": np.array([float(top.values) for top in tops]),
    }
