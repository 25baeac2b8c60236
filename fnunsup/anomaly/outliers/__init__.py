"""How strange a row of a table is, given raw normal rows. Every method finds its own units for the columns.

- "knn": the distance to the k-th nearest training row (Ramaswamy et al., 2000).
- "lof": the local outlier factor, which is the density at a row's neighbours over its own (Breunig et al., 2000).
- "dte": the noise level that a network sees in the row; see `dte`.
- "combined": the larger of two scores, each over its median on the training rows. One is the mean distance to the
  nearest rows. The other is the Mahalanobis length of the row's residual, its difference from a weighted mean of its
  neighbours, under the covariance of the training rows' residuals. So a small step in a direction that normal rows
  never take counts for much.

>>> import fnunsup as fu
>>> key = fu.random.key(0)
>>> params = fit(key, fu.random.normal(key, (500, 3)))
>>> cut = fu.anomaly.thresholds.by_rate(normal_scores(params), 0.01)
>>> score(params, torch.tensor([[0.0, 0, 0], [0, 9, 0]])) > cut
tensor([False,  True])
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, optim, random, tree
from fnunsup._numerics import epsilon, lower_median, map_rows
from fnunsup.anomaly.outliers import dte
from fnunsup.anomaly.outliers._search import Index, index_of, leave_one_out, searcher
from fnunsup.data import as_matrix, standardize
from fnunsup.data.rows import column_moments
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.tree import Tree, summarized

__all__ = ["DTE", "KNN", "LOF", "Combined", "Index", "Params", "dte", "fit", "normal_scores", "score"]

METHODS = "combined", "knn", "lof", "dte"
_NEIGHBORS = {"combined": 30, "knn": 5, "lof": 20}
_NEAREST = 5  # of the neighbours of "combined", those whose distances are averaged
_MAX_ROWS = 50_000  # of "combined"
_STEPS, _BATCH, _RATE = 1000, 256, 1e-3  # of "dte"
_ROUNDING = 1e-9  # in standard units, a length below this is none
_FAR = 1e100  # in standard units; its square still fits in float64


@summarized
class KNN(NamedTuple):
    training: Index
    neighbors: Int[Tensor, ""]


@summarized
class LOF(NamedTuple):
    training: Index
    neighbors: Int[Tensor, ""]
    radii: Float[Tensor, " distinct"]  # to the last neighbour
    densities: Float[Tensor, " distinct"]
    scores: Float[Tensor, " rows"]


@summarized
class Combined(NamedTuple):
    training: Index
    neighbors: Int[Tensor, ""]
    rounding: Float[Tensor, ""]  # of the training values, relative to their size
    axes: Float[Tensor, "rank features"]  # a residual r has the squared length ‖r‖² − ‖axes·r‖²
    medians: Float[Tensor, " 2"]  # of the distance and of the residual's length
    scores: Float[Tensor, " rows"]


@summarized
class DTE(NamedTuple):
    net: Tree  # the params of a `dte.mlp`
    scores: Float[Tensor, " held_out"]


@summarized
class Params(NamedTuple):
    center: Float[Tensor, " features"]
    scale: Float[Tensor, " features"]  # for "combined", 0 in a constant column
    detector: Combined | KNN | LOF | DTE


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    *,
    method: str = "combined",
    neighbors: int | None = None,
    max_rows: int | None = None,
    steps: int | None = None,
) -> Params:
    """Learn what normal rows look like.

    Args:
        key: It draws the sample of `max_rows`, and all that is random in "dte".
        x: Normal rows in any units, [rows, features].
        method: "combined", "knn", "lof" or "dte".
        neighbors: By default 30 for "combined", 5 for "knn" and 20 for "lof", or all other rows if they are fewer.
        max_rows: Of more rows than this, a sample is used. By default it is 50,000 for "combined", and the other
            methods use all rows.
        steps: The steps of training for "dte", by default 1,000.

    >>> x = torch.tensor([[0.0], [1.0], [2.0], [3.0]])
    >>> score(fit(random.key(0), x, method="knn", neighbors=1), x[:2] - 1).round(decimals=2).tolist()
    [0.89, 0.0]
    """
    _checks.choice("method", method, METHODS)
    unused, value = ("neighbors", neighbors) if method == "dte" else ("steps", steps)
    if value is not None:
        raise ValueError(f"the method {method!r} takes no `{unused}`; leave it out, or choose another `method`")
    x = as_matrix(x).detach()
    if len(x) < 2:
        raise ValueError("`x` has one row, which cannot show how normal rows vary; pass at least two")
    sample_key, key = random.split(random.checked(key).to(x.device))
    if max_rows is None:
        max_rows = _MAX_ROWS if method == "combined" else len(x)
    if len(x) > _checks.count("max_rows", max_rows, 2):
        x = x[random.permutation(sample_key, len(x))[:max_rows].sort().values]

    center, scale = _robust_units(x) if method == "combined" else standardize.fit(x)
    z = _centered(x, center).div_(scale).masked_fill_(scale == 0, 0)
    if method == "dte":
        return Params(center, scale, _fit_dte(key, z, _STEPS if steps is None else _checks.count("steps", steps)))
    if neighbors is None:
        neighbors = min(_NEIGHBORS[method], len(x) - 1)
    k = torch.tensor(_checks.count_up_to("neighbors", neighbors, len(x) - 1, "other rows for each"), device=x.device)
    index = index_of(z)
    if method == "combined":
        return Params(center, scale, _fit_combined(index, k, int(scale.count_nonzero()), epsilon(x)))
    return Params(center, scale, KNN(index, k) if method == "knn" else _fit_lof(index, k))


@_columns.matched("params", "x")
def score(params: Params, x: Any) -> Float[Tensor, " rows"]:
    """Each row's score in float64, higher for stranger rows. It does not depend on the other rows of `x`.

    Args:
        x: New rows, in the units of the training rows. Those would find themselves, so use `normal_scores` for them.

    >>> x = torch.arange(20.0)[:, None]
    >>> score(fit(random.key(0), x), torch.tensor([[30.0], [9.5], [-99.0]])).argsort().tolist()
    [1, 0, 2]
    """
    _checks.params_of("outliers", params, Params)
    x, scorer = as_matrix(x, features=len(params.center)).detach(), _scorer(params.detector)
    return map_rows(lambda rows: scorer(_in_units(params, rows)), x, min(1 << 14, (1 << 22) // x.shape[1]))


def normal_scores(params: Params) -> Float[Tensor, " rows"]:
    """Scores like those of new normal rows, to give to `anomaly.thresholds`.

    Each training row is scored against the others, in their order. "dte" scores the tenth that it did not train on.

    >>> x = torch.tensor([[0.0], [1.0], [2.0], [9.0]])
    >>> normal_scores(fit(random.key(0), x, method="knn", neighbors=1)).round(decimals=2).tolist()
    [0.28, 0.28, 0.28, 1.98]
    """
    _checks.params_of("outliers", params, Params)
    if isinstance(own := params.detector, KNN):
        return leave_one_out(own.training, int(own.neighbors))[1][own.training.places, -1]
    return own.scores


def _scorer(own: Combined | KNN | LOF | DTE) -> Callable[[Tensor], Tensor]:
    """The function from rows in standard units to their scores."""
    if isinstance(own, DTE):
        weights = tree.map(Tensor.double, own.net)  # in float32, a row's rounding would depend on its batch
        sizes = [leaf.shape for leaf in tree.leaves(weights) if leaf.ndim == 2]
        net = dte.mlp(sizes[0][0], [size[0] for size in sizes[1:]], sizes[-1][1])
        return lambda z: dte.expected_bin(net, weights, z)
    search = searcher(own.training, int(own.neighbors))
    if isinstance(own, KNN):
        return lambda z: search(z)[1][:, -1]
    if isinstance(own, LOF):
        return lambda z: _outlier_factors(own.radii, own.densities, *search(z))

    def combined(z: Tensor) -> Tensor:
        distances, residuals = _departures(own.training.rows, z, *search(z))
        return torch.maximum(distances / own.medians[0], _squares(own.axes, residuals).sqrt() / own.medians[1])

    return combined


def _in_units(params: Params, x: Tensor) -> Tensor:
    z, constant = _centered(x, params.center), params.scale == 0
    if isinstance(own := params.detector, Combined):
        # A constant column has no units. One row of n that differs in it is √n deviations out, by however much.
        differs = z[:, constant].abs() > 2 * own.rounding.clamp(min=epsilon(x)) * params.center[constant].abs()
        z[:, constant] = differs.double() * math.sqrt(len(own.scores))
    return z.div_(params.scale.masked_fill(constant, 1)).clamp_(-_FAR, _FAR)


def _centered(x: Tensor, center: Tensor) -> Tensor:
    return x.to(torch.float64, memory_format=torch.contiguous_format, copy=True).sub_(center)


# The default


def _robust_units(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and its mean absolute deviation over the root of the share of rows off the median.

    A long tail inflates that less than a standard deviation, and for a rare flag the two agree.
    """

    def of_columns(columns: Tensor) -> tuple[Tensor, Tensor]:
        columns = columns.double().contiguous()
        medians = lower_median(columns, 1)
        gaps = (columns - medians).abs_()
        return medians[:, 0], gaps.sum(1) / (len(x) * gaps.count_nonzero(1)).double().sqrt()

    center, scale = map_rows(of_columns, x.T, (1 << 20) // len(x))
    return center, torch.where(column_moments(x)[1] > 0, scale, 0)


def _fit_combined(index: Index, k: Tensor, varying: int, rounding: float) -> Combined:
    n, copies = len(index.places), index.places.bincount()
    distances, residuals = _departures(index.rows, index.rows, *leave_one_out(index, int(k)))

    # The covariance is rootᵀ·root + ridge·I, inverted by Woodbury's identity, so that wide rows cost no more than tall.
    root = residuals * (copies.double() / n).sqrt()[:, None]
    root = torch.linalg.qr(root, mode="r").R if len(root) > root.shape[1] else root
    # The mean variance times √(features / rows) is the scale of the sampling error in a covariance's eigenvalues.
    ridge = root.square().sum() / math.sqrt(max(varying, 1) * n) + _ROUNDING**2
    gram = root @ root.T + ridge * torch.eye(len(root), dtype=root.dtype, device=root.device)
    axes = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), root, upper=False)

    # A row's own residual is taken out of the covariance by the formula of Sherman and Morrison.
    squares = _squares(axes, residuals)
    parts = torch.stack([distances, (squares / (1 - squares / (n * ridge))).sqrt()])[:, index.places]
    # Rows with many copies score 0, which gives no scale.
    medians = torch.stack([own[own > _ROUNDING].median().nan_to_num(1) for own in parts])
    return Combined(index, k, medians.new_tensor(rounding), axes, medians, (parts / medians[:, None]).amax(0))


def _departures(rows: Tensor, z: Tensor, indices: Tensor, distances: Tensor) -> tuple[Tensor, Tensor]:
    """The mean distance from each of `z` to its nearest `rows`, and its residual from its neighbours' mean."""
    # Epanechnikov's weights fall to 0 at the last neighbour, so it does not matter which of tied rows that is.
    squares = distances.square()
    weights = squares[:, -1:] * (1 + 1e-7) - squares + _ROUNDING**2
    weights /= weights.sum(1, keepdim=True)
    means = torch.nn.functional.embedding_bag(indices, rows, mode="sum", per_sample_weights=weights)
    return distances[:, :_NEAREST].mean(1), means.neg_().add_(z)


def _squares(axes: Tensor, residuals: Tensor) -> Tensor:
    """Squared Mahalanobis lengths, times the ridge."""
    whole, explained = (torch.linalg.vector_norm(own, dim=1).square() for own in (residuals, residuals @ axes.T))
    return (whole - explained).clamp(min=0)


# The local outlier factor


def _fit_lof(index: Index, k: Tensor) -> LOF:
    indices, distances = leave_one_out(index, int(k))
    radii = distances[:, -1].clone()
    densities = _densities(radii, indices, distances)
    return LOF(index, k, radii, densities, _outlier_factors(radii, densities, indices, distances)[index.places])


def _densities(radii: Tensor, indices: Tensor, distances: Tensor) -> Tensor:
    """One over the mean reachability distance. The constant, which keeps it finite among copies, is scikit-learn's."""
    return 1 / (torch.maximum(distances, radii[indices]).mean(1) + 1e-10)


def _outlier_factors(radii: Tensor, densities: Tensor, indices: Tensor, distances: Tensor) -> Tensor:
    return densities[indices].mean(1) / _densities(radii, indices, distances)


# Diffusion time estimation


def _fit_dte(key: Key, z: Tensor, steps: int) -> DTE:
    split_key, fit_key = random.split(key)
    held_out, kept = random.permutation(split_key, len(z)).tensor_split([-(-len(z) // 10)])
    kept = kept.repeat(-(-_BATCH // len(kept)))  # few rows still fill a batch, each time with other noise
    algorithm = dte.algorithm(dte.mlp(z.shape[1]), optim.adam(optim.cosine(_RATE, steps)))
    run = api.fit(fit_key, algorithm, z.float()[kept], steps=steps, batch_size=_BATCH, progress="delayed")
    trained = DTE(run.params, z.new_empty(0))
    return trained._replace(scores=map_rows(_scorer(trained), z[held_out], 1 << 14))
