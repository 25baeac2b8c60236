"""An estimator's bias, variance and mean squared error, from many simulated data sets at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, random, tree
from fnunsup.random import Key
from fnunsup.stats.densities import in_float64
from fnunsup.tree import Tree


class Quality(NamedTuple):
    """Trees like the estimate, in float64, with mse = bias² + variance."""

    bias: Tree
    variance: Tree
    mse: Tree
    bias_error: Tree  # standard errors of the simulation itself
    mse_error: Tree
    failures: int  # trials whose estimate was not finite, which are left out


def estimator_quality(
    key: Key,
    estimator: Callable[[Tree], Tree],
    sample: Callable[[Key], Tree],
    truth: Tree,
    *,
    trials: int = 10_000,
    chunk: int | None = None,
) -> Quality:
    """How far `estimator(sample(key))` is from `truth`, over `trials` keys, under vmap.

    One `key` gives every estimator the same data sets. `chunk` is the most trials at once, by default
    about a million numbers' worth; it bounds memory and does not change the draws.
    """
    keys = random.split(key, _checks.count("trials", trials, minimum=2))
    _check_follows_key(sample, keys[:2])
    if chunk is None:
        chunk = max(1, (1 << 20) // max(1, sum(x.numel() for x in tree.leaves(sample(keys[0])))))
    estimates = torch.func.vmap(lambda key: estimator(sample(key)), chunk_size=_checks.count("chunk", chunk))(keys)
    found, rebuild = tree.paths(estimates), tree.flatten(estimates)[1]
    true = tree.paths(in_float64(truth, key.device))
    shapes = {path: tuple(x.shape[1:]) for path, x in found.items()}
    if shapes != (wanted := {path: tuple(x.shape) for path, x in true.items()}):
        raise ValueError(f"`truth` must be shaped like the estimate, {shapes}, not {wanted}")
    if not all(x.isfinite().all() for x in true.values()):
        raise ValueError("`truth` has NaN or infinite values; pass the values that `sample` draws from")

    errors = [x.double() - true[path] for path, x in found.items()]
    finite = torch.stack([x.isfinite().reshape(trials, -1).all(1) for x in errors]).all(0)
    kept = int(finite.sum())
    if kept < 2:
        raise ValueError(
            f"`estimator` gave NaN or infinity in {trials - kept} of {trials} trials; try it on one sample"
        )

    def over_trials(statistic: Callable[[Tensor], Tensor]) -> Tree:
        return rebuild([statistic(x[finite]) for x in errors])

    return Quality(
        bias=over_trials(lambda x: x.mean(0)),
        variance=over_trials(lambda x: x.var(0, correction=0)),
        mse=over_trials(lambda x: x.square().mean(0)),
        bias_error=over_trials(lambda x: x.std(0) / math.sqrt(kept)),
        mse_error=over_trials(lambda x: x.square().std(0) / math.sqrt(kept)),
        failures=trials - kept,
    )


def _check_follows_key(sample: Callable[[Key], Tree], keys: Key) -> None:
    """Under vmap other randomness is drawn once for all trials, which would report no variance."""
    first, second = (tree.leaves(torch.func.vmap(sample)(keys)) for _ in range(2))
    ignores_key = all(x.stride(0) == 0 for x in first)  # vmap only expands what does not depend on its input
    if ignores_key or not all(a.isclose(b, 0, 0, equal_nan=True).all() for a, b in zip(first, second, strict=True)):
        raise ValueError("`sample` must draw from the key that it is given, with fu.random, and from nothing else")
