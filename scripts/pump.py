"""Anomaly detection on SKAB's pump rig, or on your own files: the monitor, an autoencoder and simple baselines.

Each file gets models fitted on its first rows, and is scored on the rest. Its settings and threshold are chosen on
the other groups of files: the other subfolders, or the other files if there is only one folder.
A file without the label column is taken to be free of faults. If no file has it, only the monitor runs.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from _experiment import DATA, make_parser, print_metrics, training_on, write_metrics
from _pump import choosing, detectors, monitoring
from _pump.detectors import MAIN
from _pump.logs import Setting, as_logs, read_tables

from fnunsup import anomaly

parser = make_parser(__doc__, quick="at most two seeds, one setting, a few steps and two timelines")
parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
option = parser.add_argument
option("--data", type=Path, default=DATA / "skab", help="a CSV or TSV file, or a folder of them")
option("--time", default="datetime", help="the column of timestamps")
option("--time-format", help="a strptime format, or s, ms or excel for numbers")
option("--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is in February")
option("--decimal", choices=".,", help="the decimal mark, for numbers such as 1,234")
option("--skip", nargs="*", type=int, default=[], help="lines to leave out, from 1, such as a line of units")
option("--totals", choices=["refuse", "keep"], default="refuse", help="rows that are sums or means of others")
option("--first-year", type=int, help="the first of the hundred years that two digits stand for")
option("--label", default="anomaly", help="the column that is 1 in a fault and 0 otherwise")
option("--ignore", nargs="*", default=[], help="columns that are not sensors, besides SKAB's changepoint")
option("--train-rows", type=int, help="rows at the start of each file to fit on: 400, or without labels the first half")
option("--trust-history", action="store_true", help="without labels, accept training rows that are few or trending")
option("--target", nargs=2, type=float, default=[0.81, 0.135], metavar=("F1", "RATE"), help="F1 and false-alarm rate")
option("--seeds", type=int, default=5, help="autoencoders for each file and setting")
args = parser.parse_args()
_, sweep = training_on(args.device)
settings = [Setting(*values) for values in itertools.product([1, 4], [20, 10, 40], [False, True])]
settings, seeds, steps = (settings[:1], min(args.seeds, 2), 10) if args.quick else (settings, args.seeds, 200)

parts = {}  # each sensor's part of the scores, by (method, seed), then setting, then file
try:
    tables = read_tables(args)
    if not any(args.label in table for table in tables.values()):
        print(f"No file has the --label column {args.label!r}, so the monitor runs alone, with its defaults.")
        watched = {file: monitoring.unlabelled(file, table, args) for file, table in tables.items()}
        monitoring.report(watched, {}, args)
        print_metrics(metrics := {f"alarm_rate/{file}": own.result.alarm.mean() for file, own in watched.items()})
        write_metrics(args.out, metrics)
        parser.exit()
    args.train_rows = 400 if args.train_rows is None else args.train_rows
    logs = as_logs(tables, args)
    defaults, watched = monitoring.labelled(logs, args.time, args.target)
    scored = (
        detectors.autoencoders(sweep, logs, settings, seeds, steps),
        detectors.baselines(sweep, logs, settings, min(steps, 30)),
    )
    for method, seed, setting, file, own in itertools.chain(*scored):
        parts.setdefault((method, seed), {}).setdefault(setting, {})[file] = own
except ValueError as error:
    parser.exit(1, f"{error}\n")
decisions = {(method, seed): choosing.decide(logs, method, own, args.target) for (method, seed), own in parts.items()}
alarms = {
    (method, 0): {file: torch.tensor(result.alarm.to_numpy()) for file, (result, _) in own.items()}
    for method, own in {"monitor": watched, "monitor, defaults": defaults}.items()
}
alarms |= {
    name: {file: anomaly.alarms(d.scores.values, d.threshold, missing="quiet") for file, d in own.items()}
    for name, own in decisions.items()
}
if all((len(log.sensors), log.start) == (8, 400) for log in logs.values()):  # the sizes that its limit is for
    alarms["T², leaderboard", 0] = {file: detectors.leaderboard_t_squared(log) for file, log in logs.items()}
alarms["always alarm", 0] = {file: torch.ones(len(log.time), dtype=torch.bool) for file, log in logs.items()}

group = choosing.groups_of(logs)  # of the labelled files only
rows = pd.concat(pd.DataFrame({"file": f, "time": logs[f].time, "label": logs[f].labels}) for f in group)


def measured(own, by=None):
    """The measures of one method's alarms, which `own` has by file."""
    on = torch.cat([own[file] for file in group])
    events = anomaly.eventwise(on, rows.label, rows.time, machine=rows.file, by=by)
    table = anomaly.pointwise(on, rows.label, by=by).join(events[["recall", "chance_recall", "delay", "false_per_day"]])
    if by is None and (free := [own[file].double() for file in logs if file not in group]):
        table["fault_free"] = float(torch.cat(free).mean())
        # Only as far from the training rows as the labelled files go
        table["fault_free_early"] = float(torch.cat([on[: len(rows) // len(group)] for on in free]).mean())
    return table


results = pd.concat({name: measured(own) for name, own in alarms.items()}).droplevel(2)
means = results.groupby(level=0, sort=False).mean()
by_group = measured(alarms["monitor", 0], rows.file.map(group))
for title, table in {"Means": means, "The monitor by group": by_group, "The autoencoder": results.loc[MAIN]}.items():
    print(f"\n{title}:\n{table.round(4).to_string()}")
unscored = sum(int(decisions[MAIN, 0][file].scores.values.isnan().sum()) for file in group)
print(f"\n{unscored} rows lack a reading or a whole window. The autoencoder raises no alarm in them.")
if choosing.can_choose(logs):
    margins = choosing.margin(args.target, means.tp, means.fp, means.fn, means.tn)
    print("These meet the target:", list(means.index[margins >= 0]))
else:
    print("Fewer than two groups have faults to choose on. The monitor keeps its defaults, and the other thresholds")
    print("are mean + 5σ of each file's training scores.")
drifts = {file: choosing.drift(d, args.train_rows) for file, d in decisions[MAIN, 0].items() if file not in group}
if drifts := {file: drift for file, drift in drifts.items() if drift}:
    print(f"\nDrift in the fault-free files after their first {args.train_rows} scores, for seed 0:")
    print(pd.DataFrame(drifts.values(), list(drifts)).round(3).to_string())

metrics = {f"{method}/{name}": value for (method, name), value in means.stack().dropna().items()}
metrics |= {"unscored_rows": unscored} | {f"stale/{file}": int(drift.stale) for file, drift in drifts.items()}
write_metrics(args.out, metrics)
for method, name in {"monitor": "predictions", MAIN: "autoencoder_predictions"}.items():
    predictions = pd.concat(
        pd.DataFrame(
            {"file": file, "row": args.train_rows + np.arange(len(on)), "seed": seed, "alarm": on.int().numpy()}
        )
        for seed in range(seeds)
        for file, on in alarms[method, seed if method == MAIN else 0].items()  # the monitor's seeds are all alike
    )
    monitoring.write_csv(predictions[predictions.file.isin(group)], args.out / f"{name}.csv")
    monitoring.write_csv(predictions[~predictions.file.isin(group)], args.out / f"{name}_fault_free.csv")
choices = [
    {"method": method, "seed": seed, "file": file, **d.choice, "threshold": d.threshold}
    for (method, seed), own in decisions.items()
    for file, d in own.items()
] + [
    {"method": "monitor", "seed": 0, "file": file, "threshold": threshold, "tolerance": share, "hold": hold}
    for file, (_, ((share, hold), threshold, _)) in watched.items()
]
monitoring.write_csv(pd.DataFrame(choices).convert_dtypes(), args.out / "choices.csv")
monitoring.report(watched, {file: log.labels for file, log in logs.items()}, args)
