"""Anomaly detection on SKAB's pump rig, or on your own files: a denoising autoencoder beside simple baselines.

Each file gets models fitted on its first rows, and is scored on the rest. Its settings and threshold are chosen on
the other groups of files: the other subfolders, or the other files if there is only one folder.
A file without the label column is taken to be free of faults.
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _experiment import DATA, make_parser, training_on, write_metrics
from _pump import choosing, detectors
from _pump.detectors import MAIN
from _pump.logs import Setting, read_folder

import fnunsup as fu
from fnunsup import anomaly

parser = make_parser(__doc__, quick="at most two seeds, one setting, a few steps and two timelines")
parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
option = parser.add_argument
option("--data", type=Path, default=DATA / "skab", help="folder of CSV or TSV files")
option("--time", default="datetime", help="the column of timestamps")
option("--time-format", help="a strptime format, or s, ms or excel for numbers")
option("--dayfirst", action=argparse.BooleanOptionalAction, help="whether 01/02/2024 is in February")
option("--decimal", choices=".,", help="the decimal mark, for numbers such as 1,234")
option("--skip", nargs="*", type=int, default=[], help="lines to leave out, from 1, such as a line of units")
option("--totals", choices=["refuse", "keep"], default="refuse", help="rows that are sums or means of others")
option("--first-year", type=int, help="the first of the hundred years that two digits stand for")
option("--label", default="anomaly", help="the column that is 1 in a fault and 0 otherwise")
option("--ignore", nargs="*", default=[], help="columns that are not sensors, besides SKAB's changepoint")
option("--train-rows", type=int, default=400, help="rows at the start of each file to fit on")
option("--target", nargs=2, type=float, default=[0.78, 0.135], metavar=("F1", "RATE"), help="F1 and false-alarm rate")
option("--seeds", type=int, default=5, help="autoencoders for each file and setting")
args = parser.parse_args()
_, sweep = training_on(args.device)
settings = [Setting(*values) for values in itertools.product([1, 4], [20, 10, 40], [False, True])]
settings, seeds, steps = (settings[:1], min(args.seeds, 2), 10) if args.quick else (settings, args.seeds, 200)

parts = {}  # each sensor's part of the scores, by (method, seed), then setting, then file
try:
    logs = read_folder(args)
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
by_group = sum(measured(alarms[MAIN, seed], rows.file.map(group)) for seed in range(seeds)) / seeds
for title, table in {"Means": means, "The autoencoder by seed": results.loc[MAIN], "And by group": by_group}.items():
    print(f"\n{title}:\n{table.round(4).to_string()}")
unscored = sum(int(decisions[MAIN, 0][file].scores.values.isnan().sum()) for file in group)
print(f"\n{unscored} rows lack a reading or a whole window. They have no score, and count as no alarm.")
if choosing.can_choose(logs):
    margins = choosing.margin(args.target, means.tp, means.fp, means.fn, means.tn)
    print(f"The autoencoder {'meets' if margins[MAIN] > 0 else 'misses'} the target.")
    print("Baselines that beat it, by their margin over the target:", list(means.index[margins > margins[MAIN]]))
else:
    print("Fewer than two groups have faults to choose on: thresholds are mean + 5σ of each file's training scores.")
drifts = {file: choosing.drift(d, args.train_rows) for file, d in decisions[MAIN, 0].items() if file not in group}
if drifts := {file: drift for file, drift in drifts.items() if drift}:
    print(f"\nDrift in the fault-free files after their first {args.train_rows} scores, for seed 0:")
    print(pd.DataFrame(drifts.values(), list(drifts)).round(3).to_string())

metrics = {f"{method}/{name}": value for (method, name), value in means.stack().dropna().items()}
metrics |= {"unscored_rows": unscored} | {f"stale/{file}": int(drift.stale) for file, drift in drifts.items()}
write_metrics(args.out, metrics)
predictions = pd.concat(
    pd.DataFrame({"file": file, "row": args.train_rows + np.arange(len(on)), "seed": seed, "alarm": on.int().numpy()})
    for seed in range(seeds)
    for file, on in alarms[MAIN, seed].items()
)
predictions[predictions.file.isin(group)].to_csv(args.out / "predictions.csv", index=False)
predictions[~predictions.file.isin(group)].to_csv(args.out / "predictions_fault_free.csv", index=False)
pd.DataFrame(
    {"method": method, "seed": seed, "file": file, **d.choice, "threshold": d.threshold}
    for (method, seed), own in decisions.items()
    for file, d in own.items()
).to_csv(args.out / "choices.csv", index=False)

for file in list(logs)[: 2 if args.quick else None]:
    log, decision = logs[file], decisions[MAIN, 0][file]
    (values, shares), threshold = decision.scores, decision.threshold
    figure, ax = plt.subplots(figsize=(11, 3.4), layout="constrained")
    fu.plot.timeline(values, threshold, time=log.time, labels=log.labels, shares=shares, sensors=log.sensors, ax=ax)
    ax.set_title(f"{file}: the autoencoder of seed 0", parse_math=False)
    if values.nan_to_num().max() > 10 * threshold > 0:
        ax.set_yscale("symlog", linthresh=threshold)
        ax.set_ylim(bottom=0)
    path = (args.out / "timelines" / file).with_suffix(".png")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    plt.close(figure)
