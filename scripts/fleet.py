"""What SKAB cannot show, on a SIMULATED fleet: lead time, changes of regime, and learning from twelve faults."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from _experiment import make_parser, print_metrics, training_on, write_metrics

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import calibration, thresholds
from fnunsup.data import augment, standardize
from fnunsup.models import classifier, gmm, kmeans, pca, simclr

args = make_parser(__doc__, quick="three machines, one seed and a few steps").parse_args()
_, sweep = training_on(args.device)
machines, seeds, steps = (3, 1, 5) if args.quick else (6, 5, 300)
SENSORS = ["vibration", "temperature", "pressure", "flow", "current"]
TRAINING, VALIDATION, TEST = PERIODS = range(3)
FALSE_ALARM_RATE = 0.002

key = fu.random.key(0)
fleet = fu.data.fleet(key, machines=machines, days=40)
fleet["period"] = np.digitize((fleet.time - fleet.time[0]).dt.days, [10, 20])
segments = fu.data.segments(fleet.time, fleet.machine) * len(PERIODS) + torch.tensor(fleet.period.to_numpy())
valid, test = fleet[fleet.period == VALIDATION], fleet[fleet.period == TEST]
names = list(fleet.machine.unique())


def measured(alarms, by=None):
    """Of the test days, from the alarms of all rows."""
    on = alarms[test.index]
    table = anomaly.eventwise(on, test.fault, test.time, machine=test.machine, by=by, join=3)
    table = table.assign(lead_hours=table.lead / 3600, f1=anomaly.pointwise(on, test.fault, by=by).f1)
    return table[["faults", "recall", "chance_recall", "lead_hours", "false_per_day", "f1"]]


# 1. A mixture for each machine, under five rules for an alarm


def by_mixture(machine):
    """One machine's standardised sensors, their scores, and each sensor's share of those."""
    training = (machine.period == TRAINING).to_numpy(copy=True)
    z = standardize.transform(standardize.fit(machine[SENSORS][training]), machine[SENSORS])
    return z.float(), *anomaly.mixture(gmm.fit(key, z[training], 2, restarts=3), z)


def threshold(values):
    return thresholds.by_rate(values[valid.index], FALSE_ALARM_RATE)


z, scores, shares = map(torch.cat, zip(*(by_mixture(own) for _, own in fleet.groupby("machine")), strict=True))
persistent = anomaly.sustained(scores, 3, 4, segments=segments)
level = anomaly.sustained(scores, 3, 4, regime=fleet.regime, settle=6, segments=segments)
context = ["machine", "regime"]
limits = thresholds.per_group(thresholds.by_rate, valid[context], level[valid.index], rate=FALSE_ALARM_RATE)
alarms = {
    "single rows": anomaly.alarms(scores, threshold(scores)),
    "persistence": anomaly.alarms(persistent, threshold(persistent)),
    "persistence and context": anomaly.alarms(level, threshold(level)),
    "the same threshold without context": anomaly.alarms(persistent, threshold(level)),
    "context, by machine and regime": anomaly.alarms(level, thresholds.for_rows(limits, fleet[context])),
}
results = pd.DataFrame({rule: measured(on).iloc[0] for rule, on in alarms.items()}).T
for by in context:
    print(measured(alarms["persistence and context"], test[by]).round(2).to_string(), end="\n\n")

probabilities, tested = torch.empty(len(test), dtype=torch.float64), level[test.index]
for others, held in fu.data.splits.leave_one_group_out(test.machine).values():
    curve = calibration.fit(tested[others], test.fault.iloc[others])
    probabilities[held] = calibration.probability(curve, tested[held])
calibrated = calibration.measure(probabilities, test.fault).iloc[0]
metrics = {f"calibration/{name}": calibrated[name] for name in ("ece", "brier", "constant_brier")}

figure, axes = plt.subplots(machines, figsize=(12, 1.6 * machines), sharex=True, layout="constrained")
for ax, (name, own) in zip(axes, test.groupby("machine"), strict=True):
    details = {"time": own.time, "labels": own.fault, "shares": shares[own.index], "sensors": SENSORS}
    fu.plot.timeline(level[own.index], threshold(level), **details, ax=ax).set_title(f"{name}, simulated")
    ax.label_outer()
    ax.get_legend().remove()
legend = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
for handle in figure.legend(legend.values(), legend, loc="outside right upper").get_lines():
    handle.set_markeredgewidth(6)
figure.savefig(args.out / "timelines.png", dpi=100)

# 2. A temporal encoder: each fold pretrains on the other machines' windows, then learns from their labels

x, last = fu.data.windows(z, 16, segments=segments)
ends = fleet.iloc[last]  # the row at which each window ends
y = torch.tensor(ends.fault.to_numpy())
encoder = fu.nn.temporal_cnn([len(SENSORS), 16, 16, 16], causal=True, pool=fu.nn.global_avg_pool)
supervised = classifier.with_head(encoder, 16, 2)
views = augment.compose(augment.mask(0.15), augment.jitter(0.1))
contrastive = simclr.algorithm(simclr.with_head(encoder, 16, hidden=32, width=16), fu.optim.adam(5e-3), views)
weighted = classifier.algorithm(supervised, fu.optim.adam(5e-3), class_weights="balanced")
in_test = torch.tensor((ends.period == TEST).to_numpy())
left_out = [torch.tensor((ends.machine == name).to_numpy()) for name in names]  # the windows, by fold


def unlabelled(config):
    return x[~left_out[config["fold"]]]


def labelled(config):
    return fu.tree.take((x, y), ~left_out[config["fold"]] & in_test)


def start(config):
    learned = pretrained.select(fold=config["fold"], seed=config["seed"])[0].params.encoder
    return classifier.init(supervised, fu.random.key(config["seed"]), learned if config["pretrained"] else None)


def alarms_of(folds):
    """Each machine's test days, as judged by the run that never saw it."""
    fault = torch.full((len(fleet),), torch.nan)
    for run in folds:
        held = left_out[run.config["fold"]] & in_test
        fault[last[held]] = classifier.probabilities(supervised, run.params, x[held])[:, 1]
    return anomaly.alarms(anomaly.sustained(fault, 3, 4, segments=segments), 0.5, missing="quiet")


size, folds = {"seeds": seeds, "steps": steps, "batch_size": 64}, {"fold": range(machines)}
pretrained = sweep(lambda fold: contrastive, unlabelled, grid=folds, **size)
tuned = sweep(lambda fold, pretrained: weighted, labelled, params=start, grid=folds | {"pretrained": [0, 1]}, **size)
without, with_pretraining = (
    pd.concat(measured(alarms_of(tuned.select(pretrained=flag, seed=seed))) for seed in range(seeds)) for flag in (0, 1)
)
results.loc["encoder from scratch"], results.loc["encoder, pretrained"] = without.mean(), with_pretraining.mean()
gain, low, high = fu.stats.mean(with_pretraining.f1.to_numpy() - without.f1.to_numpy())
metrics |= {"pretraining/f1_gain": gain} | ({"pretraining/low": low, "pretraining/high": high} if seeds > 1 else {})

# 3. What the first fold's codes hold, on the machine that it never saw

held = left_out[0] & in_test
known = {name: ends[name].to_numpy()[held.numpy()] for name in ("regime", "kind")}
stages = {"pretrained": pretrained.select(fold=0)[0], "fine-tuned": tuned.select(fold=0, pretrained=1)[0]}
figure, axes = plt.subplots(2, 3, figsize=(14, 7), layout="constrained")
for row, (stage, run) in zip(axes, stages.items(), strict=True):
    codes = encoder.apply(run.params.encoder, x[held])
    clusters, points = kmeans.assign(kmeans.fit(key, codes, 4), codes), pca.transform(pca.fit(codes, 2), codes)
    for ax, (name, labels) in zip(row, {"cluster": clusters, **known}.items(), strict=True):
        fu.plot.embedding(points, labels, name=name, ax=ax).set_title(stage)
        ax.locator_params(nbins=4)
    for name, labels in known.items():
        metrics[f"{stage}/nmi_{name}"] = float(fu.metrics.normalized_mutual_info(clusters, labels))
figure.suptitle(f"Simulated: the encoder's codes for the held-out {names[0]}, on two principal components")
figure.savefig(args.out / "latent.png", dpi=100)

print("Simulated data", results.round(3).to_string(), sep="\n\n", end="\n\n")
print_metrics(metrics)
metrics |= {f"{method}/{name}": value for (method, name), value in results.stack().dropna().items()}
write_metrics(args.out, metrics)
