"""Runs with chosen scores, which need no training."""

import math

import torch

import fnunsup as fu


def run(config, values, *, status=None, every=1):
    """A run whose "score" had these values. NaN stands for a run that diverged from a tempting score."""
    failed = isinstance(values, float) and math.isnan(values)
    history = torch.tensor(1e9 if failed else values, dtype=torch.float64).reshape(-1)
    record = {"every": every, "steps_taken": len(history)}
    status = status or ("diverged" if failed else "finished")
    return fu.Run(fu.State({}, ()), None, {"score": history}, {}, status, config, record)


def runs(*settings):
    """From pairs of a setting and its score for each seed."""
    return fu.Runs(run({**config, "seed": i}, x) for config, scores in settings for i, x in enumerate(scores))


def search():
    """Lower is better. k=1 and k=2 were pruned with tempting scores, k=3 lost a seed so, and k=4 and k=5 went on."""
    histories = {
        1: [[0.0], [0.2], [0.1]],
        2: [[9, 0.3], [9, 0.5], [9, 0.4]],
        3: [[9, 3, 2.0], [9, 3, 2.1], [6, 9]],
        4: [[9, 5, 4.0], [9, 5, 4.2], [9, 5, 4.1]],
        5: [[9, 5, 1.9], [9, 5, 2.2], [9, 5, 2.05]],
    }
    return fu.Runs(
        run({"k": k, "seed": seed}, values, status="pruned" if len(values) < 3 else "finished")
        for k, seeds in histories.items()
        for seed, values in enumerate(seeds)
    )
