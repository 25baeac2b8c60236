"""From a healthy log to timestamped alarms that name their sensor.

Each sensor is a series of its own readings, so a missing one is simply left out of it. With u its distance from the
history's mean, and r the error of its autoregression, a reading has three signals and a count:

    level   |mean of the last `length` u|     a lasting step, or a slow drift
    change  |mean of the last `length` r|     a move that is unusual for its speed
    jump    |r|                               a spike
    run     equal readings in a row           a frozen sensor

Each is divided by a limit from the history. A row's score is the largest ratio, and it alarms above 1.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup.anomaly import _history, _lags, _logs, residuals, thresholds
from fnunsup.data import _repeats
from fnunsup.random import Key
from fnunsup.tree import summarized

if TYPE_CHECKING:
    from pandas import DataFrame

# A sensor whose mean differs between parts of the history will wander further than the history shows.
# So the limits of its level and change are widened by these multiples of the spread of those means.
_PARTS, _WANDER = 8, np.array([[6.0], [1.0]])
_GAP, _SILENCE = 1.5, 100  # usual steps in time that make a gap, and gaps that make a sensor silent
_BLOCK = 1 << 16  # readings at a time, which stay in the cache


@summarized
class Context(NamedTuple):
    """What the next rows need of the earlier ones."""

    readings: Float[Tensor, "length sensors"]  # each sensor's latest, after NaN if it has had fewer
    times: Float[Tensor, "length sensors"]
    runs: Float[Tensor, " sensors"]  # the equal readings that it ends with
    end: float  # the time of the last row
    advanced: bool  # whether it has moved on from the history


@summarized
class Detector(NamedTuple):
    """`mean`, `limits` and `tolerance` are in each sensor's units."""

    time: str | int
    clock: str  # the kind of times
    sensors: tuple[str | int, ...]
    mean: Float[Tensor, " sensors"]
    weights: Float[Tensor, "1 sensors"]
    max_gap: Float[Tensor, " sensors"]  # after a longer step in time, the last reading predicts the next less well
    limits: Float[Tensor, "3 sensors"]  # of the level, the change and the jump
    longest_run: Float[Tensor, " sensors"]
    tolerance: Float[Tensor, " sensors"]
    context: Context


def fit(
    key: Key,
    log: "DataFrame",
    *,
    time: str | int,
    rate: float = 0.01,
    tolerance: Mapping[Any, float] | None = None,
    sensors: Sequence[Any] | None = None,
    ignore: Sequence[Any] = (),
    length: int = 10,
    trust_history: bool = False,
) -> Detector:
    """A detector for one machine, ready for the rows that follow `log`. It draws nothing from `key`.

    Args:
        log: Healthy history, in order of time. Readings may be missing.
        time: The column of dates, numbers or ISO 8601 text. It serves only to order the rows and find gaps.
        rate: The share of healthy rows that may alarm.
        tolerance: The smallest deviation that matters, by sensor and in its units. A sensor that is within this of
            its mean in the history alarms only if it freezes, and a sudden move alarms only if it is larger.
        sensors: The columns to watch. By default they are all that hold numbers other than 0 and 1.
        ignore: Columns not to watch, such as labels.
        length: The readings to average. More find smaller shifts, but later.
        trust_history: Accept a history that is too short or still trending, for which `rate` will not hold, and do
            not warn of frozen or wild readings in it.

    >>> import pandas
    >>> from fnunsup import random
    >>> log = pandas.DataFrame({"t": range(1200), "flow": np.random.default_rng(0).normal(30, 1, 1200)})
    >>> log.loc[1100:, "flow"] -= 20
    >>> detector = fit(random.key(0), log[:1000], time="t")
    >>> check(detector, log[1000:]).loc[1100, ["t", "alarm", "sensor"]].to_dict()
    {'t': 1100, 'alarm': True, 'sensor': 'flow'}
    """
    _checks.within("rate", rate, 0, 1, open_low=True)
    rate, length = float(rate), _checks.count("length", length)
    names = _logs.sensors_of(log, time, sensors, ignore)
    x, (times, clock) = _logs.readings(log, names), _logs.times(log, time)
    known, smallest = ~np.isnan(x), _tolerances(tolerance, names)
    series = {name: x[known[:, i], i] for i, name in enumerate(names)}
    _history.check_length(series, rate, length, trust_history)
    if not trust_history:
        _history.check_trends(series, smallest)
        _history.warn_of_faults(series)

    described = np.array([_describe(series[name], times[known[:, i]]) for i, name in enumerate(names)]).T.copy()
    (mean, weight, max_gap, longest), (wander, spread) = torch.from_numpy(described[:4]), described[4:]
    unset, start = mean.new_ones(3, len(names)), _fresh(length, len(names))
    detector = Detector(
        time, clock, names, mean, weight[None], max_gap, unset, longest, torch.from_numpy(smallest), start
    )
    signals, context = _signals(detector, start, x, times)
    return detector._replace(limits=torch.from_numpy(_limits(signals[:3], wander, spread, rate)), context=context)


def check(detector: Detector, log: "DataFrame") -> "DataFrame":
    """A row for each of the log's, with its index: the time, the `score`, `alarm`, and the `sensor` that alarms.

    `sensor` is empty without an alarm, and `score` is NaN in a row that has no reading at all. The log continues the
    history, or the last log given to `advance`, so call that after each file or piece of a stream. A log that starts
    before the history's end is scored on its own.

    Args:
        detector: From `fit` or `advance`.
        log: Any number of rows in order of time, with the detector's columns in any order. Others are ignored.
    """
    import pandas

    score, leader, context = _scores(detector, log)
    if len(log):
        _warn_of_silence(detector, context, _logs.times(log.iloc[:1], detector.time)[0][0])
    alarm = score > 1
    sensor = pandas.Index([*detector.sensors, ""]).array.take(np.where(alarm, leader, len(detector.sensors)))
    results: dict[str | int, Any] = dict(zip(_logs.RESULTS, (score, alarm, sensor), strict=True))
    return pandas.DataFrame({detector.time: log[detector.time].array, **results}, log.index)


def advance(detector: Detector, log: "DataFrame") -> Detector:
    """The detector for the rows after `log`, which it then scores exactly as if they had come together.

    It remembers the last few readings, and learns nothing from them.

    Args:
        detector: The one that checked `log`.
        log: The rows to move past. Passing none says that nothing was logged between the history and the next log.
    """
    context = _scores(detector, log)[2]
    return detector._replace(context=context._replace(advanced=True))


def _scores(detector: Detector, log: "DataFrame") -> tuple[np.ndarray, np.ndarray, Context]:
    """Each row's score and leading sensor, and the context after the last."""
    _checks.params_of("monitor", detector, Detector, "detector")
    _logs.check_columns(log, [detector.time, *detector.sensors])
    score, leader, context = np.empty(len(log)), np.empty(len(log), np.int64), detector.context
    if not len(log):
        return score, leader, context
    x, (times, clock) = _logs.readings(log, detector.sensors), _logs.times(log, detector.time)
    if clock != detector.clock:
        raise ValueError(f"{detector.time!r} of `log` holds {clock}, but the history had {detector.clock}; convert it")
    if times[0] < context.end:
        if context.advanced:
            raise ValueError(
                "`log` starts before the last row that `detector` was advanced past; drop the rows that it has "
                "seen, or use the detector that `fit` gave"
            )
        context = _fresh(*context.readings.shape)
    step = max(_BLOCK // x.shape[1], len(context.readings))
    for rows in (slice(first, first + step) for first in range(0, len(x), step)):
        signals, context = _signals(detector, context, x[rows], times[rows])
        ratios = np.where(np.isnan(x[rows]), -1, _ratios(detector, signals))
        score[rows], leader[rows] = ratios.max(1), ratios.argmax(1)
    return np.where(score < 0, np.nan, score), leader, context


def _warn_of_silence(detector: Detector, after: Context, start: float) -> None:
    """Rows that the detector never saw, and sensors that no longer report, would otherwise pass for good health."""
    before, max_gap = detector.context, detector.max_gap.numpy()
    if not before.advanced and start - before.end > 2 * max_gap.min():
        warnings.warn(
            "`log` starts some time after the history ends, so its first rows are averaged with the history's last, "
            "and a fault in them can be missed; pass the rows in between to `detector = monitor.advance(detector, "
            "rows)`, or log[:0] if there were none",
            stacklevel=3,
        )
    quiet_for = after.end - np.nan_to_num(after.times[-1].numpy(), nan=start)
    if silent := [detector.sensors[i] for i in np.flatnonzero(quiet_for > _SILENCE * max_gap)]:
        warnings.warn(f"{silent} have stopped reporting, and a missing reading raises no alarm", stacklevel=3)


def _signals(detector: Detector, context: Context, x: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, Context]:
    """[5, rows, sensors]: each reading's level, change, jump, |u| and run, or NaN. Then the context after them."""
    length, missing = len(context.readings), np.isnan(x)
    order = np.argsort(missing, axis=0, kind="stable") if missing.any() else None  # each sensor's readings come first
    own, at = (x, np.broadcast_to(times[:, None], x.shape)) if order is None else (_take(x, order), times[order])
    own, at = np.concatenate([context.readings.numpy(), own]), np.concatenate([context.times.numpy(), at])

    u = (torch.from_numpy(own) - detector.mean).nan_to_num(0)
    age = torch.arange(len(u), device=u.device)[:, None]
    steps, r = torch.from_numpy(np.diff(at, axis=0, prepend=np.nan)), _lags.prediction_errors(detector.weights, u, age)
    follows = steps <= detector.max_gap
    level, change = (_lags.trailing_sums(v, length, age) / length for v in (u, r.where(follows, 0)))
    # Over a gap of k steps, errors add up to at most k times their size, and to 1 / (1 − |w|) times over any gap.
    jump = r.where(follows, r * torch.fmax(detector.max_gap / _GAP / steps, 1 - detector.weights.abs()))
    row = np.arange(len(own) - length + 1.0)[:, None]
    starts = np.where(own[length:] != own[length - 1 : -1], row[:-1], -np.inf)
    runs = row - np.maximum.accumulate(np.concatenate([-context.runs.numpy()[None], starts]))

    signals = np.abs([*(v[length:].numpy() for v in (level, change, jump, u)), runs[1:]])
    if order is not None:
        np.put_along_axis(signals, order[None], signals.copy(), 1)
        signals[:, missing] = np.nan
    latest = len(x) - missing.sum(0) + np.arange(length)[:, None]
    readings, stamps, run = (
        torch.from_numpy(v) for v in (_take(own, latest), _take(at, latest), _take(runs, latest[:1]))
    )
    return signals, Context(readings, stamps, run[0], float(times[-1]), context.advanced)


def _ratios(detector: Detector, signals: np.ndarray) -> np.ndarray:
    """Each reading's largest signal, in units of its limit, but no more than its deviation is of the tolerance."""
    with np.errstate(all="ignore"):  # a tolerance may be 0, and so are the limits of a constant sensor
        level, change, jump, distance, run = signals
        move = change * len(detector.context.readings)
        deviations = np.array([level, np.fmin(move, level), np.fmin(jump, distance)]) / detector.tolerance.numpy()
        ratios = np.fmax.reduce(np.fmin(signals[:3] / detector.limits.numpy()[:, None], deviations))
        frozen = run / detector.longest_run.numpy()
    return np.maximum(np.nan_to_num(ratios, nan=0, posinf=2), np.where(frozen > 1, frozen, 0))


def _limits(signals: np.ndarray, wander: np.ndarray, spread: np.ndarray, rate: float) -> np.ndarray:
    """Those of the level and the change are one multiple of their usual size, which `rate` of the rows exceed."""
    sizes = np.maximum(np.sqrt(np.nanmean(signals[:2] ** 2, 1)), 1e-6 * spread)  # rounding is no signal
    largest = np.fmax.reduce(signals[:2] / np.where(spread > 0, sizes, 1)[:, None], (0, 2))
    largest = largest[~np.isnan(largest)]
    # High scores come in bursts, so a history may show too few. No multiple is below that of Gaussian noise.
    multiple = -NormalDist().inv_cdf(rate / 2 / max(int(np.count_nonzero(spread)), 1))
    if len(largest) * rate >= 1:
        multiple = max(multiple, thresholds.by_rate(largest, rate))
    jumps = np.maximum(2 * np.nanmax(signals[2], 0), 1e-6 * spread)
    return np.vstack([np.hypot(multiple * sizes, _WANDER * wander), jumps])


def _describe(x: np.ndarray, times: np.ndarray) -> tuple[float, ...]:
    """One sensor's mean, weight, longest usual step, longest allowed run, wander and standard deviation."""
    steps = np.diff(times)
    max_gap = _GAP * float(np.quantile(steps[steps > 0], 0.9, method="higher")) if steps.any() else math.inf
    model = residuals.fit(x[:, None], segments=np.r_[0, np.cumsum(steps > max_gap)])
    mean, longest = float(model.mean), _repeats.longest_allowed(_repeats.run_lengths(x))
    wander = _history.block_means(x - mean, _PARTS).std()
    return mean, float(model.weights), max_gap, longest, wander, (x - mean).std()


def _tolerances(tolerance: Any, sensors: Sequence[Any]) -> np.ndarray:
    if tolerance is not None and not hasattr(tolerance, "items"):
        raise TypeError(f"`tolerance` must be a dict by sensor, such as {{{sensors[0]!r}: 0.5}}, not {tolerance!r}")
    given = {} if tolerance is None else dict(tolerance.items())
    if unknown := [name for name in given if name not in sensors]:
        raise ValueError(f"`tolerance` has {unknown}, but the sensors are {list(sensors)}")
    for name, value in given.items():
        _checks.within(f"tolerance[{name!r}]", value, 0)
    return np.array([abs(float(given.get(name, 0))) for name in sensors])


def _fresh(length: int, sensors: int) -> Context:
    readings, times = (torch.from_numpy(np.full((length, sensors), np.nan)) for _ in range(2))
    return Context(readings, times, torch.from_numpy(np.zeros(sensors)), -math.inf, False)


def _take(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.take_along_axis(x, rows, 0)
