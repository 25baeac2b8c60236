"""Each file's setting, pooling of sensors and threshold, chosen on the other groups of files."""

import functools
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import fnunsup as fu
from _pump.detectors import MAIN, NO_MODEL, PLAIN
from fnunsup import anomaly

# The mean or the largest of the sensors' errors, and whether each is first divided by its usual size
POOLINGS = list(itertools.product(["mean", "max"], [False, True]))


class Decision(NamedTuple):
    choice: dict
    scores: anomaly.Scores  # of the rows after the training rows
    threshold: float


def groups_of(logs):
    """The group of each labelled file: its folder, or itself if all are in one."""
    folders = {file: Path(file).parent.as_posix() for file, log in logs.items() if log.labels is not None}
    return folders if len(set(folders.values())) > 1 else {file: file for file in folders}


def can_choose(logs):
    group = groups_of(logs)
    return all(len({group[file] for file in group if label in logs[file].labels}) > 1 for label in (False, True))


def margin(target, tp, fp, fn, tn):
    """The smaller of the margins over the target's F1 and its false-alarm rate."""
    return np.minimum(2 * tp / (2 * tp + fp + fn) - target[0], target[1] - fp / (fp + tn))


def decide(logs, method, parts, target):
    """A `Decision` for each file, from `parts[setting][file]`. All the groups choose for a file without labels."""
    group, chooses = groups_of(logs), can_choose(logs)
    poolings = {MAIN: POOLINGS, NO_MODEL: POOLINGS, PLAIN: POOLINGS[::2]}.get(method, POOLINGS[:1])

    @functools.cache
    def without(held_out):
        others = [file for file in group if group[file] != held_out]
        faulty, candidates, usual = np.concatenate([logs[file].labels for file in others]), {}, {}
        for setting, by_file in parts.items():
            joined = torch.cat([by_file[file][logs[file].start :] for file in others])
            usual[setting] = {False: 1, True: joined[~faulty].nanquantile(0.8, 0).clamp(min=1e-3)}
            for pool, weighed in poolings:
                values = pooled(joined / usual[setting][weighed], pool)
                candidates[setting, pool, weighed] = torch.where(values.isnan(), -math.inf, values)
        (setting, pool, weighed), cut, _ = anomaly.choose(candidates, faulty, merit=functools.partial(margin, target))
        return setting, pool, weighed, usual[setting][weighed], cut

    decisions, default = {}, (next(iter(parts)), *POOLINGS[0], 1, None)
    for file, log in logs.items():
        setting, pool, weighed, usual, threshold = without(group.get(file)) if chooses else default
        own = parts[setting][file] / usual
        scores = anomaly.Scores(pooled(own, pool), torch.nn.functional.normalize(own, 1))
        if threshold is None:
            trained = scores.values[: log.start]
            threshold = anomaly.thresholds.k_sigma(trained[~trained.isnan()], 5)
        choice = (setting._asdict() if setting else {}) | {"pool": pool, "weighed": weighed}
        decisions[file] = Decision(choice, fu.tree.take(scores, slice(log.start, None)), threshold)
    return decisions


def drift(decision, rows):
    """The first `rows` scores against the rest, or None if too few. Training scores would always look lower."""
    values = decision.scores.values[~decision.scores.values.isnan()]
    return anomaly.drift(values[:rows], values[rows:], decision.threshold) if 50 <= rows <= len(values) - 50 else None


def pooled(parts, pool):
    return parts.mean(1) if pool == "mean" else parts.amax(1)
