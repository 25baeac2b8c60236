"""A folder of sensor logs, each cut into rows to fit on and rows to score."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.data import standardize


class Setting(NamedTuple):
    order: int  # of each sensor's autoregression
    length: int  # rows over which its residuals are summed
    damped: bool  # whether to clip them, and to scale down a sensor that wanders in training


class Log(NamedTuple):
    table: pd.DataFrame
    sensors: list[str]
    start: int  # the first row to score
    time: pd.Series  # of the rows to score
    labels: np.ndarray | None  # of those too
    rows: torch.Tensor  # the rows that have every sensor, to which the next two belong
    x: torch.Tensor
    segments: torch.Tensor

    @property
    def train(self):
        return self.rows < self.start

    def inputs(self, setting):
        """The sensors' smoothed residuals, or without a setting the standardised sensors."""
        if setting is None:
            return standardize.transform(standardize.fit(self.x[self.train]), self.x)
        params = anomaly.residuals.fit(self.x[self.train], setting.order, segments=self.segments[self.train])
        clip = 3 if setting.damped else math.inf
        z = anomaly.residuals.transform(params, self.x, length=setting.length, clip=clip, segments=self.segments)
        return z / z[self.train].std(0).clamp(min=1) if setting.damped else z

    def parts(self, scores, last=slice(None)):
        """Each sensor's part of the scores, for every row of the file: NaN where there is none."""
        values, shares = anomaly.at_rows(scores, self.rows[last], self.start + len(self.time))
        return (values[:, None] * shares).float()


def read_tables(args):
    """The file `args.data`, or those in that folder, by their paths within it."""
    if args.data.is_file():
        return {args.data.name: read(args.data, args)}
    paths = [path for path in sorted(args.data.rglob("*")) if path.suffix.lower() in (".csv", ".tsv")]
    if args.data.resolve() in args.out.resolve().parents:
        paths = [path for path in paths if args.out.resolve() not in path.resolve().parents]
    if not paths:
        raise ValueError(f"there is no CSV or TSV file in --data {args.data}")
    return {path.relative_to(args.data).as_posix(): read(path, args) for path in paths}


def as_logs(tables, args):
    logs = {file: cut(file, table, args) for file, table in tables.items()}
    first, sensors = next((file, log.sensors) for file, log in logs.items())
    if odd := [file for file, log in logs.items() if set(log.sensors) != set(sensors)]:
        raise ValueError(f"{odd[0]} has the sensors {logs[odd[0]].sensors}, but {first} has {sensors}; see --ignore")
    return {
        file: log._replace(sensors=sensors, x=log.x[:, [log.sensors.index(name) for name in sensors]])
        for file, log in logs.items()
    }


def read(path, args):
    style = {
        name: getattr(args, name) for name in ("time_format", "dayfirst", "first_year", "decimal", "skip", "totals")
    }
    try:
        table = fu.data.read_table(path, time=args.time, text=args.ignore, **style).reset_index(drop=True)
    except ValueError as error:
        raise ValueError(f"{error}\nName the column of times in --time, and columns of text in --ignore.") from None
    return table.rename(columns=lambda name: args.label if name.lower() == args.label.lower() else name)


def cut(file, table, args):
    sensors = [name for name in table if name not in (args.time, args.label, "changepoint", *args.ignore)]
    whole, start = table[np.isfinite(table[sensors]).all(axis=1)], args.train_rows
    rows, labels = torch.tensor(whole.index), table[args.label][start:] if args.label in table else None
    try:
        if not sensors or min((rows < start).sum(), (rows >= start).sum()) < 20:
            raise ValueError(f"it needs 20 rows with all of the sensors {sensors} on each side of --train-rows {start}")
        if labels is not None and len(wrong := labels[~labels.isin([0, 1])]):
            raise ValueError(f"{args.label!r} must be 0 or 1, but is {wrong.iloc[0]} in row {wrong.index[0]}")
        fu.data.segments(table[args.time])  # for an error that has the file's own row number
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    segments = fu.data.segments(whole[args.time]) + (rows >= start)
    labels = None if labels is None else labels.to_numpy() == 1
    x = torch.tensor(whole[sensors].to_numpy())
    return Log(table, sensors, start, table[args.time][start:], labels, rows, x, segments)
