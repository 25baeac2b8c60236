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
