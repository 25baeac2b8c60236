"""`anomaly.monitor` on each file, with its defaults and with settings chosen on the other groups, and its reports."""

import functools
import itertools
import math
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fnunsup as fu
from _pump import choosing
from fnunsup import anomaly
from fnunsup.anomaly import monitor
from fnunsup.stats.tables import spreadsheet_text

KEY = fu.random.key(0)
SHARES = [0, 0.005, 0.01, 0.015, 0.02, 0.03]  # the tolerance, as a share of each sensor's mean
HOLDS = [1, 15]  # the rows for which an alarm stays on
DEFAULT = anomaly.Choice((0, 1), 1.0, math.nan)


class Watched(NamedTuple):
    result: pd.DataFrame  # as `monitor.check` gives it
    choice: anomaly.Choice = DEFAULT


def unlabelled(file, table, args):
    """With the defaults, from a history that must be fit to set a threshold."""
    start = len(table) // 2 if args.train_rows is None else args.train_rows
    ignore = [name for name in (*args.ignore, "changepoint") if name in table]
    try:
        if not 0 < start < len(table):
            raise ValueError(f"--train-rows must leave some of its {len(table)} rows on each side")
        detector = monitor.fit(KEY, table[:start], time=args.time, ignore=ignore, trust_history=args.trust_history)
        return Watched(monitor.check(detector, table).iloc[start:])
    except ValueError as error:
        raise ValueError(f"{file}: {error}. See --train-rows, --ignore and --trust-history.") from None


def labelled(logs, time, target):
    """By file, with the defaults and with the chosen settings. The protocol fixes the history, so it is trusted."""
    results = {file: _candidates(log, time) for file, log in logs.items()}
    defaults = {file: Watched(own[DEFAULT.setting]) for file, own in results.items()}
    if not choosing.can_choose(logs):
        return defaults, defaults
    group, merit = choosing.groups_of(logs), functools.partial(choosing.margin, target)
    scores = {
        setting: pd.concat(results[file][setting].score for file in group).fillna(-math.inf)
        for setting in itertools.product(SHARES, HOLDS)
    }
    labels = np.concatenate([logs[file].labels for file in group])
    groups = np.repeat(list(group.values()), [len(logs[file].labels) for file in group])
    choices = anomaly.choose_on_others(scores, labels, groups, merit=merit)
    choices[None], chosen = anomaly.choose(scores, labels, merit=merit), {}  # for the files without labels
    for file, own in results.items():
        choice = choices[group.get(file)]
        choice = choice._replace(threshold=max(choice.threshold, 1.0))  # a lower score names no sensor
        result = own[choice.setting]
        chosen[file] = Watched(result.assign(alarm=result.score > choice.threshold), choice)
    return defaults, chosen


def report(watched, labels, args):
    """Write alarms.csv, and a timeline for each file. `labels` has those of the files that have any."""
    alarms = pd.concat(
        own.result[own.result.alarm].set_axis(["time", "score", "alarm", "sensor"], axis=1).assign(file=file)
        for file, own in watched.items()
    )
    alarms["sensor"] = alarms.sensor.map(functools.partial(spreadsheet_text, reversible=True))
    write_csv(alarms.reset_index(names="row")[["file", "row", "time", "score", "sensor"]], args.out / "alarms.csv")
    for file in list(watched)[: 2 if args.quick else None]:
        result, (_, threshold, _) = watched[file]
        figure, ax = plt.subplots(figsize=(11, 3.4), layout="constrained")
        time, shares = result.iloc[:, 0], pd.get_dummies(result.sensor)
        fu.plot.timeline(result.score, threshold, time=time, labels=labels.get(file), shares=shares, ax=ax)
        ax.set_title(f"{file}: the monitor", parse_math=False)
        if result.score.max() > 10 * threshold:
            ax.set_yscale("symlog", linthresh=threshold)
            ax.set_ylim(bottom=0)
        path = (args.out / "timelines" / file).with_suffix(".png")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100)
        plt.close(figure)


def write_csv(table, path):
    table.assign(file=table.file.map(spreadsheet_text)).to_csv(path, index=False)


def _candidates(log, time):
    detector = monitor.fit(KEY, log.table[: log.start], time=time, sensors=log.sensors, trust_history=True)
    found = {}
    for share in SHARES:
        result = monitor.check(detector._replace(tolerance=share * detector.mean.abs()), log.table).iloc[log.start :]
        sensor = result.sensor.where(result.alarm).ffill().fillna("")  # a held alarm keeps its name
        for hold in HOLDS:
            found[share, hold] = result.assign(score=anomaly.sustained(result.score, 1, hold).numpy(), sensor=sensor)
    return found
