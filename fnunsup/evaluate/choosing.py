"""Compare numbers of clusters by four criteria that fail in different ways."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from fnunsup import _checks, metrics, random, stats
from fnunsup.data import as_matrix
from fnunsup.data.columns import encode
from fnunsup.evaluate.resampling import cluster_all, resample_size, stability
from fnunsup.models import gmm
from fnunsup.models._shared import gaussians
from fnunsup.random import Key

if TYPE_CHECKING:
    from pandas import DataFrame, Series

# Each criterion, and its column of the table.
COLUMNS = {"elbow": "within_squares", "silhouette": "silhouette", "bic": "bic", "stability": "stability"}
_BEND = 2.0  # how much steeper the curve must have been before an elbow than it typically is after
_TIED = 0.1  # stabilities within this over k count as equal; one cluster in k can move the index by about 1 / k


class KComparison(NamedTuple):
    table: "DataFrame"  # indexed by k
    best: dict[str, int | None]  # each criterion's choice, or None if it makes none
    labels: dict[int, Any]  # the clustering at each k

    def __repr__(self) -> str:
        return f"KComparison(best={self.best})\n{self.table.to_string(float_format='{:.4g}'.format)}"


def choose_k(
    key: Key,
    x: Any,
    ks: Iterable[int],
    *,
    method: str | Callable[[Key, Tensor, int], Any] = "kmeans",
    criteria: Sequence[str] = tuple(COLUMNS),
    covariance: str = "full",
    resamples: int = 10,
    fraction: float = 0.8,
    noise: float = 0.0,
    silhouette_rows: int = 10_000,
) -> KComparison:
    """Cluster `x` with each number of clusters in `ks`, and score the results. `plot.k_comparison` draws them.

    Args:
        x: The rows, [rows, features].
        ks: The numbers of clusters to compare, such as `range(1, 11)`.
        method: "kmeans", "gmm", or a function `(key, x, k) -> labels`.
        criteria: Any of "elbow", "silhouette", "bic" and "stability". BIC needs a likelihood, so it is
            always that of a Gaussian mixture.
        covariance: That of the Gaussian mixtures, as in `gmm.algorithm`.
        resamples, fraction, noise: As in `stability`.
        silhouette_rows: Above this many rows, the silhouette is that of a random sample, the same for each k.

    >>> x = np.array([[0.0], [1.0], [10.0], [11.0], [20.0], [21.0]])
    >>> choose_k(random.key(0), x, [2, 3], criteria=["silhouette"]).best
    {'silhouette': 3}
    """
    import pandas

    x = as_matrix(x).detach()
    key = random.checked(key).to(x.device)
    if not callable(method):
        _checks.choice("method", method, ("kmeans", "gmm"))
    if isinstance(criteria, str) or not criteria:
        raise ValueError(f"`criteria` must be a list of one or more of {list(COLUMNS)}, not {criteria!r}")
    for criterion in criteria:
        _checks.choice("criteria", criterion, COLUMNS)
    ks = _sorted_ks(ks, resample_size(len(x), resamples, fraction, noise) if "stability" in criteria else len(x))
    if method == "gmm" or "bic" in criteria:
        kind, otherwise = gaussians.kind_of(covariance), "reduce the features with pca"
        gaussians.check_enough_rows(x, kind, otherwise if method == "gmm" else 'leave "bic" out of `criteria`')
        gaussians.check_size(x, ks[-1], kind, "ks", regularized=False)
    sample_key, key = random.split(key)
    sample = random.permutation(sample_key, len(x))[: _checks.count("silhouette_rows", silhouette_rows, 2)]
    settings: dict[str, Any] = {"resamples": resamples, "fraction": fraction, "noise": noise, "covariance": covariance}

    rows, labels, unfilled = [], {}, []
    for k in ks:
        fit_key, mixture_key, resample_key = random.split(random.fold_in(key, k), 3)
        own = method if isinstance(method, str) else functools.partial(_with_k, method, k)
        if method == "gmm" or "bic" in criteria:
            mixture = gmm.fit(mixture_key, x, k, covariance=covariance)
        labels[k] = gmm.assign(mixture, x) if method == "gmm" else cluster_all(fit_key, x, k, own, covariance)
        clusters = encode(labels[k], "method(key, x, k)", len(x)).codes
        if clusters.max() + 1 < k:
            unfilled.append(k)
        row: dict[str, float] = {}
        if "elbow" in criteria:
            row["within_squares"] = metrics.within_squares(x, clusters)
        if "silhouette" in criteria:
            drawn = clusters[sample.cpu().numpy()]
            row["silhouette"] = float(metrics.silhouette(x[sample], drawn).mean()) if np.ptp(drawn) else math.nan
        if "bic" in criteria:
            row["bic"] = float(gmm.bic(mixture, x))
        if "stability" in criteria:
            scores, failures = [], 0
            if np.ptp(clusters):  # one cluster always comes back, which says nothing
                own_k = k if own is method else None
                result = stability(resample_key, x, own_k, method=own, labels=labels[k], **settings)
                scores, failures = result.adjusted_rand.tolist(), result.failures
            mean, low, high = stats.mean(scores)
            row |= {"stability": mean, "stability_low": low, "stability_high": high, "failures": failures}
        rows.append(row)

    table = pandas.DataFrame(rows, pandas.Index(ks, name="k"))
    scored = {name: table[COLUMNS[name]].dropna() for name in criteria}
    if "stability" in scored:  # a k that gave fewer clusters repeats a smaller one, and would win the tie
        scored["stability"] = scored["stability"].drop(unfilled, errors="ignore")
    return KComparison(table, {name: _best(name, scores, x) for name, scores in scored.items()}, labels)


def _with_k(method: Callable[[Key, Tensor, int], Any], k: int, key: Key, x: Tensor) -> Any:
    return method(key, x, k)


def _sorted_ks(ks: Any, rows: int) -> list[int]:
    ks = ks.tolist() if isinstance(ks, Tensor) else ks
    if not isinstance(ks, Iterable):
        raise TypeError(f"`ks` must list the numbers of clusters to compare, such as range(1, 11), not be {ks!r}")
    ks = sorted({_checks.count("ks", k) for k in ks})
    if not ks or ks[-1] > rows:
        raise ValueError(f"`ks` must list numbers of clusters from 1 to {rows}, the rows of the smallest fit")
    return ks


def _best(criterion: str, scores: "Series", x: Tensor) -> int | None:
    if scores.empty:
        return None
    if criterion == "elbow":
        return _elbow({1: metrics.within_squares(x, np.zeros(len(x), int)), **scores.to_dict()})
    if criterion == "stability":  # unions of true clusters are stable too, so take the finest
        return int(scores.index[scores >= scores.max() - _TIED / scores.index].max())
    return int(scores.idxmin() if criterion == "bic" else scores.idxmax())


def _elbow(costs: dict[int, float]) -> int | None:
    """The k whose gain most exceeds all later gains, as slopes of log J against log k.

    Without clusters J falls as a power of k. That is a straight line here, though it has a bend on plain axes.
    """
    if len(costs) < 3 or not costs[1]:
        return None
    ks = list(costs)
    slopes = -np.diff(np.log(np.maximum(list(costs.values()), 1e-12 * costs[1]))) / np.diff(np.log(ks))
    if slopes.max() <= 0:
        return None
    later = np.maximum.accumulate(slopes[::-1])[::-1][1:]
    ratios = slopes[:-1] / np.maximum(later, slopes.max() / 20)  # a slope near 0 must not make a bend of noise
    bend = 1 + ratios.argmax()
    return ks[bend] if slopes[:bend].max() >= _BEND * np.median(slopes[bend:]) else None
