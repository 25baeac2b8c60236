"""Whether a clustering comes back when the data is resampled or perturbed (Hennig, 2007)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, metrics, random
from fnunsup._numerics import float_dtype
from fnunsup.data import as_matrix
from fnunsup.data.columns import Coded, encode
from fnunsup.data.rows import column_moments
from fnunsup.evaluate.clusterers import Clusterer, cluster_each, named
from fnunsup.metrics.agreement import overlap
from fnunsup.models import gmm, kmeans
from fnunsup.random import Key

Method: TypeAlias = str | Clusterer | Callable[[Key, Tensor], Any]


class Stability(NamedTuple):
    """Each resample's clustering against `labels`, on the rows that it holds."""

    labels: Int[Tensor, " rows"]  # of all rows, unperturbed
    adjusted_rand: Float[Tensor, " resamples"]
    # For each cluster in the order of `labels.unique()`, the mean Jaccard index with its likest cluster in a resample.
    jaccard: Float[Tensor, " clusters"]
    failures: int  # resamples whose every restart diverged, and which are left out

    def __repr__(self) -> str:
        jaccard = ", ".join(f"{value:.3f}" for value in self.jaccard.tolist())
        scores = f"mean adjusted_rand={self.adjusted_rand.mean():.3f} of {len(self.adjusted_rand)} resamples"
        return f"Stability({scores}, jaccard=[{jaccard}], failures={self.failures})"


def stability(
    key: Key,
    x: Any,
    k: int | None = None,
    *,
    method: Method = "kmeans",
    resamples: int = 20,
    fraction: float = 0.8,
    noise: float = 0.0,
    labels: Any = None,
    covariance: str = "full",
) -> Stability:
    """Cluster `resamples` altered copies of `x`, and compare each result with the clustering of `x` itself.

    If the method gives the label −1, as DBSCAN and HDBSCAN do, that marks noise. In the Rand index no two rows of noise
    are together, and in the Jaccard index noise is compared only with noise.

    Args:
        method: "kmeans" or "gmm" with `k` clusters, or a `Clusterer`: all resamples and restarts then train
            as one sweep. Or any function `(key, x) -> labels`, which is called for each resample.
        fraction: The share of rows in a resample. They are drawn without replacement, because repeated rows
            would look like dense clusters.
        noise: The size of the Gaussian noise added to a resample, in each column's standard deviations.
        labels: The clustering of `x` to compare with, if it is at hand.
        covariance: That of "gmm".
    """
    x = as_matrix(x).detach()
    key = random.checked(key).to(x.device)
    size = resample_size(len(x), resamples, fraction, noise)
    if isinstance(method, str):
        if _checks.count("k", k) > size:
            raise ValueError(f"`k` is {k}, but a resample has only {size} rows; lower `k` or raise `fraction`")
    elif k is not None:
        raise ValueError("`k` goes only with a named `method`; set it inside your own, and leave it out here")
    elif not isinstance(method, Clusterer) and not callable(method):
        raise TypeError(f"`method` must be a name, a Clusterer or a function (key, x) -> labels, not {method!r:.60}")
    stages: list[Any] = named(method, k, covariance) if isinstance(method, str) else [method]

    whole_key, *streams = random.split(key, 4)
    row_keys, noise_keys, fit_keys = (random.split(stream, resamples) for stream in streams)
    spread = noise * column_moments(x)[1].sqrt() if noise else None

    def rows(i: int) -> Tensor:
        return random.permutation(row_keys[i], len(x))[:size].sort().values

    def resample(i: int) -> Tensor:
        sample = x[rows(i)]
        if spread is None:
            return sample
        return (sample + spread * random.normal(noise_keys[i], sample.shape)).to(float_dtype(x))

    if labels is None:
        labels = cluster_all(whole_key, x, k, method, covariance)
    reference = encode(labels, "labels", len(x))
    if len(reference.names) == 1 and k != 1:
        raise ValueError("all rows of `x` got one label, which would be trivially stable; change `method`'s settings")
    if isinstance(stages[0], Clusterer):
        results = cluster_each(stages, list(fit_keys), resample)
        found = [None if own is None else encode(own, "assign(params, x)", size) for own in results]
    else:
        found = [encode(stages[0](own, resample(i)), "method(key, x)", size) for i, own in enumerate(fit_keys)]

    # Beside a method that knows no noise, −1 in `labels` is a class like any other.
    gives_noise = any(own is not None and _is_noise(own).any() for own in found)
    compared = reference if gives_noise else reference._replace(names=np.arange(len(reference.names)))
    pairs = [
        (compared._replace(codes=reference.codes[rows(i).cpu().numpy()]), own)
        for i, own in enumerate(found)
        if own is not None
    ]
    rands = [metrics.adjusted_rand(*map(_noise_apart, pair)) for pair in pairs]
    scores = torch.tensor(rands, dtype=torch.float64, device=x.device)
    jaccards = np.reshape([_jaccard(*pair) for pair in pairs], (-1, len(reference.names)))
    numbers = reference.names[reference.codes] if reference.names.dtype.kind in "biuf" else reference.codes
    return Stability(
        torch.as_tensor(numbers.astype(np.int64), device=x.device),
        scores,
        torch.as_tensor(jaccards, device=x.device).nanmean(0),
        resamples - len(pairs),
    )


def resample_size(rows: int, resamples: int, fraction: float, noise: float) -> int:
    """The rows in a resample, after checking the settings."""
    _checks.count("resamples", resamples)
    _checks.within("noise", noise, 0)
    _checks.within("fraction", fraction, 0, open_low=True)
    if not math.isfinite(noise):
        raise ValueError(f"`noise` must be finite, not {noise}")
    if not fraction <= 1 or round(fraction * rows) < 2:
        raise ValueError(f"`fraction` must be at most 1 and keep two or more of the {rows} rows, not be {fraction}")
    return round(fraction * rows)


def cluster_all(key: Key, x: Tensor, k: Any, method: Method, covariance: str) -> Any:
    """The labels of all rows. A named method gives those of its own `fit`."""
    if method == "gmm":
        return gmm.assign(gmm.fit(key, x, k, covariance=covariance), x)
    if isinstance(method, str):
        return kmeans.assign(kmeans.fit(key, x, k), x)
    if not isinstance(method, Clusterer):
        return method(key, x)
    if (labels := cluster_each([method], [key], lambda _: x)[0]) is None:
        raise ValueError("every restart of `method` diverged on `x`, so there is no clustering to judge")
    return labels


def _is_noise(labels: Coded) -> np.ndarray:
    """For each distinct label."""
    return np.array([name == -1 for name in labels.names.tolist()])


def _noise_apart(labels: Coded) -> np.ndarray:
    """The codes, with one of its own for each row of noise."""
    return np.where(_is_noise(labels)[labels.codes], -1 - np.arange(len(labels.codes)), labels.codes)


def _jaccard(reference: Coded, found: Coded) -> np.ndarray:
    """For each cluster of the reference, its best intersection over union; NaN if none of its rows was drawn."""
    table = overlap(reference.codes, found.codes)
    best, alike = np.full(len(reference.names), np.nan), _is_noise(reference)[table.a] == _is_noise(found)[table.b]
    np.fmax.at(best, table.a, alike * table.counts / (table.a_sizes[table.a] + table.b_sizes[table.b] - table.counts))
    return best
