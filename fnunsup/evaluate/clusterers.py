"""Clustering methods in the form that lets many data sets be clustered as one batched program."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fnunsup import _checks, random
from fnunsup.models import gmm, kmeans
from fnunsup.models._shared.restarts import best_of, sweep_that_fits
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm
from fnunsup.train.stopping import Plateau, plateau
from fnunsup.tree import Tree

_ELEMENTS = 1 << 25  # of data in one sweep, where each run works on a copy of its own
_FEW_CLUSTERS = 8  # with more, restarts of k-means often miss one, which would pass for instability


class Clusterer(NamedTuple):
    """An iterative clustering method, in the form that lets `stability` fit all resamples as one sweep."""

    algorithm: Algorithm
    assign: Callable[[Tree, Tensor], Tensor]  # (params, x) -> labels
    cost: Callable[[Tree, Tensor], Tensor]  # (params, x) -> a scalar; the restart with the lowest is kept
    steps: int = 300
    stop: Plateau | None = None
    restarts: int = 4


def named(method: str, k: Any, covariance: str) -> list[Clusterer]:
    """The stages of a built-in method. They stop early, since labels settle before params do."""
    _checks.choice("method", method, ("kmeans", "gmm"))
    if method == "gmm":  # BIC ranks restarts as the likelihood does, but gives nothing for collapse
        stop = plateau("log_likelihood", "max", tol=1e-5)
        return [Clusterer(gmm.algorithm(k, covariance=covariance), gmm.assign, gmm.bic, stop=stop)]
    stop = plateau("j", "min", tol=1e-6, relative=True)
    lloyd = Clusterer(kmeans.algorithm(k), kmeans.assign, kmeans.cost, stop=stop)
    if k <= _FEW_CLUSTERS:
        return [lloyd]
    search = lloyd._replace(algorithm=kmeans.split_merge(k), stop=kmeans.SEARCH_STOP, restarts=1)
    return [lloyd, search, lloyd._replace(restarts=1)]


def cluster_each(
    stages: Sequence[Clusterer], keys: Sequence[Key], load: Callable[[int], Tensor]
) -> list[Tensor | None]:
    """The labels of each data set `load(i)`, or None where all restarts diverged. Each stage goes on from the last."""
    load, best = functools.lru_cache(1)(load), dict.fromkeys(range(len(keys)))
    for stage in stages:
        best = _best_params(stage, keys, load, best) if best else best
    return [stages[-1].assign(best[i], load(i)) if i in best else None for i in range(len(keys))]


def _best_params(
    clusterer: Clusterer, keys: Sequence[Key], load: Callable[[int], Tensor], starts: dict[int, Tree]
) -> dict[int, Tree]:
    """The params of the best restart on each data set in `starts`. A set on which all diverged is left out."""
    restarts = _checks.count("restarts", clusterer.restarts)
    set_of_seed = {seed: i for i in starts for seed in random.split(keys[i], restarts).tolist()}
    runs = sweep_that_fits(
        clusterer.algorithm,
        lambda config: load(set_of_seed[config["seed"]]),
        list(set_of_seed),
        "`resamples`",
        params=lambda config: starts[set_of_seed[config["seed"]]],
        # Whole sets of restarts, which share their data.
        chunk=restarts * max(1, _ELEMENTS // (restarts * load(0).numel())),
        steps=clusterer.steps,
        stop=clusterer.stop,
    )
    best = {}
    for n, i in enumerate(starts):
        own = runs[n * restarts : (n + 1) * restarts]
        cost = functools.cache(lambda run, i=i: clusterer.cost(run.params, load(i)))
        if any(map(math.isfinite, own.scores(cost))):
            best[i] = best_of(own, cost, "min").params
    return best
