"""What SKAB cannot show, on a SIMULATED fleet: lead time, changes of regime, and learning from twelve faults."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import calibration, thresholds
from fnunsup.data import augment, standardize
from fnunsup.models import classifier, gmm, kmeans, pca, simclr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="three machines, one seed and a few steps")
parser.add_argument("--out", type=Path, default=Path("out/fleet"), help="folder for the figures and metrics.json")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
machines, seeds, steps = (3, 1, 5) if args.quick else (6, 5, 300)

key = fu.random.key(0)
fleet = fu.data.fleet(key, machines=machines, days=40)
sensors = ["vibration", "temperature", "pressure", "flow", "current"]
period = np.digitize((fleet.time - fleet.time[0]).dt.days, [10, 20])  # training, validation, test
segments = fu.data.segments(fleet.time, fleet.machine) * 3 + torch.tensor(period)
valid, test = fleet[period == 1], fleet[period == 2]

z, found = [], []
for _, own in fleet.groupby("machine"):
    train = period[own.index] == 0
    z.append(standardize.transform(standardize.fit(own[sensors][train]), own[sensors]))
    found.append(anomaly.mixture(gmm.fit(key, z[-1][train], 2, restarts=3), z[-1]))
z, (scores, shares) = torch.cat(z).float(), map(torch.cat, zip(*found, strict=True))


def measured(on, by=None):
    table = anomaly.eventwise(on, test.fault, test.time, machine=test.machine, by=by, join=3)
    table = table.assign(lead_hours=table.lead / 3600, f1=anomaly.pointwise(on, test.fault, by=by).f1)
    return table[["faults", "recall", "lead_hours", "false_per_day", "f1"]]


# A mixture for each machine, with thresholds for a false-alarm rate on the validation days
persistent = anomaly.sustained(scores, 3, 4, segments=segments)
level = anomaly.sustained(scores, 3, 4, regime=fleet.regime, settle=6, segments=segments)
own = thresholds.per_group(thresholds.by_rate, valid[["machine", "regime"]], level[valid.index], rate=0.002)
limit = thresholds.for_rows(own, fleet[["machine", "regime"]])
rules = {
    "single rows": (scores, thresholds.by_rate(scores[valid.index], 0.002)),
    "persistence": (persistent, thresholds.by_rate(persistent[valid.index], 0.002)),
    "persistence and context": (level, thresholds.by_rate(level[valid.index], 0.002)),
    "the same threshold without context": (persistent, thresholds.by_rate(level[valid.index], 0.002)),
    "context, by machine and regime": (level, limit),
}
alarms = {name: anomaly.alarms(*rule)[test.index] for name, rule in rules.items()}
results = pd.DataFrame({name: measured(on).iloc[0] for name, on in alarms.items()}).T
for by in test.machine, test.regime:
    print(measured(alarms["persistence and context"], by).round(2).to_string(), end="\n\n")
folds = list(fu.data.splits.leave_one_group_out(test.machine).values())
p, tested = torch.empty(len(test), dtype=torch.float64), level[test.index]
for train, held in folds:
    p[held] = calibration.probability(calibration.fit(tested[train], test.fault.iloc[train]), tested[held])
calibrated = calibration.measure(p, test.fault).iloc[0]

# The temporal encoder: each fold pretrains on the other machines' windows, then learns from their labels
x, last = fu.data.windows(z, 16, segments=segments)
at = fleet.iloc[last].assign(period=period[last]).reset_index(names="row")
y, names = torch.tensor(at.fault.to_numpy()), list(fleet.machine.unique())
encoder = fu.nn.temporal_cnn([len(sensors), 16, 16, 16], causal=True, pool=fu.nn.global_avg_pool)
views, supervised = augment.compose(augment.mask(0.15), augment.jitter(0.1)), classifier.with_head(encoder, 16, 2)
contrastive = simclr.algorithm(simclr.with_head(encoder, 16, hidden=32, width=16), fu.optim.adam(5e-3), views)
weighted = classifier.algorithm(supervised, fu.optim.adam(5e-3), class_weights="balanced")


def among(config, held_out=False, periods=(2,)):
    return torch.tensor((((at.machine == names[config["fold"]]) == held_out) & at.period.isin(periods)).to_numpy())


def start(config):
    learned = pretrained.select(fold=config["fold"], seed=config["seed"])[0].params.encoder
    return classifier.init(supervised, fu.random.key(config["seed"]), learned if config["pretrained"] else None)


size, grid = {"seeds": seeds, "steps": steps, "batch_size": 64}, {"fold": range(machines)}
pretrained = fu.sweep(lambda fold: contrastive, lambda c: x[among(c, periods=(0, 1, 2))], grid=grid, **size)
grid["pretrained"] = [0, 1]
tuned = fu.sweep(
    lambda fold, pretrained: weighted, lambda c: (x[among(c)], y[among(c)]), params=start, grid=grid, **size
)
f1 = {}
for flag, name in enumerate(["encoder from scratch", "encoder, pretrained"]):
    by_seed = []
    for seed in range(seeds):
        p = torch.full((len(fleet),), torch.nan)
        for run in tuned.select(pretrained=flag, seed=seed):
            held = among(run.config, held_out=True)
            p[last[held]] = classifier.probabilities(supervised, run.params, x[held])[:, 1]
        on = anomaly.alarms(anomaly.sustained(p, 3, 4, segments=segments), 0.5, missing="quiet")
        by_seed.append(measured(on[test.index]))
    results.loc[name], f1[flag] = pd.concat(by_seed).mean(), [row.f1.item() for row in by_seed]
gain, low, high = fu.stats.estimate(np.subtract(f1[1], f1[0]).tolist())

# What does the latent space of the first fold hold, on the machine that it never saw?
held, metrics = among({"fold": 0}, held_out=True), {}
figure, axes = plt.subplots(2, 3, figsize=(14, 7), layout="constrained")
stages = {"pretrained": pretrained.select(fold=0)[0], "fine-tuned": tuned.select(fold=0, pretrained=1)[0]}
for row, (stage, run) in zip(axes, stages.items(), strict=True):
    codes = encoder.apply(run.params.encoder, x[held])
    clusters = kmeans.assign(kmeans.fit(key, codes, 4), codes)
    colours = {"cluster": clusters.numpy(), **{name: at[name][held.numpy()].to_numpy() for name in ("regime", "kind")}}
    for ax, (name, labels) in zip(row, colours.items(), strict=True):
        fu.plot.embedding(pca.transform(pca.fit(codes, 2), codes), labels, name=name, ax=ax).set_title(stage)
        if name != "cluster":
            metrics[f"{stage}/nmi_{name}"] = float(fu.metrics.normalized_mutual_info(clusters, pd.factorize(labels)[0]))
figure.suptitle(f"Simulated: the encoder's codes for the held-out {names[0]}, on two principal components")
figure.savefig(args.out / "latent.png", dpi=100)

figure, axes = plt.subplots(machines, figsize=(12, 1.6 * machines), sharex=True, layout="constrained")
threshold = rules["persistence and context"][1]
for ax, (name, own) in zip(axes, test.groupby("machine"), strict=True):
    context = {"time": own.time, "labels": own.fault, "shares": shares[own.index], "sensors": sensors}
    fu.plot.timeline(level[own.index], threshold, **context, ax=ax).set_title(f"{name}, simulated")
    ax.label_outer()
    ax.get_legend().remove()
legend = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
for handle in figure.legend(legend.values(), legend, loc="outside right upper").get_lines():
    handle.set_markeredgewidth(6)
figure.savefig(args.out / "timelines.png", dpi=100)

metrics |= {f"calibration/{name}": calibrated[name] for name in ("ece", "brier", "constant_brier")}
metrics |= {"pretraining/f1_gain": gain} | ({"pretraining/low": low, "pretraining/high": high} if seeds > 1 else {})
print("Simulated data", results.round(3).to_string(), pd.Series(metrics).round(3).to_string(), sep="\n\n")
metrics |= {f"{method}/{name}": value for (method, name), value in results.stack().dropna().items()}
(args.out / "metrics.json").write_text(json.dumps(metrics, indent=2))
print(f"Figures and metrics.json are in {args.out}")
