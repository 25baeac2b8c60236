"""Clustering methods in the form that lets many data sets be clustered as one batched program."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup.models import gmm, kmeans
from fnunsup.models._restarts import sweep_that_fits
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm
from fnunsup.train.stopping import Plateau, plateau
from fnunsup.tree import Tree

_ELEMENTS = 1 << 25  # of data in one sweep, where each run works on a copy of its own


class Clusterer(NamedTuple):
    algorithm: Algorithm
    assign: Callable[[Tree, Tensor], Tensor]  # (params, x) -> labels
    cost: Callable[[Tree, Tensor], Tensor]  # (params, x) -> a scalar; the restart with the lowest is kept
    steps: int = 300
    stop: Plateau | None = None
    restarts: int = 4


def named(method: str, k: Any, covariance: str) -> Clusterer:
    """A built-in method. It stops early, since labels settle before params do."""
    _checks.choice("method", method, ("kmeans", "gmm"))
    if method == "kmeans":
        stop = plateau("j", "min", tol=1e-6, relative=True)
        return Clusterer(kmeans.algorithm(k), kmeans.assign, kmeans.cost, stop=stop)

    def surprise(params: gmm.Params, x: Tensor) -> Tensor:
        return -gmm.log_prob(params, x).sum(dtype=torch.float64)

    stop = plateau("log_likelihood", "max", tol=1e-5)
    return Clusterer(gmm.algorithm(k, covariance=covariance), gmm.assign, surprise, stop=stop)


def cluster_each(clusterer: Clusterer, keys: Sequence[Key], load: Callable[[int], Tensor]) -> list[Tensor | None]:
    """The labels of each data set `load(i)` by its best restart, or None where all restarts diverged."""
    restarts = _checks.count("restarts", clusterer.restarts)
    owners = {seed: i for i, key in enumerate(keys) for seed in random.split(key, restarts).tolist()}
    load = functools.lru_cache(1)(load)
    runs = sweep_that_fits(
        clusterer.algorithm,
        lambda config: load(owners[config["seed"]]),
        list(owners),
        "`resamples`",
        # Whole sets of restarts, which share their data.
        chunk=restarts * max(1, _ELEMENTS // (restarts * load(0).numel())),
        steps=clusterer.steps,
        stop=clusterer.stop,
    )
    labels: list[Tensor | None] = []
    for i in range(len(keys)):
        x, own = load(i), runs[i * restarts : (i + 1) * restarts]
        costs = [math.nan if run.status == "diverged" else float(clusterer.cost(run.params, x)) for run in own]
        ranked = sorted((cost, place) for place, cost in enumerate(costs) if math.isfinite(cost))
        labels.append(clusterer.assign(own[ranked[0][1]].params, x) if ranked else None)
    return labels
