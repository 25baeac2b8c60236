"""What EM needs around its steps to fit Gaussians, in a mixture or in a hidden Markov model.

That is a starting point, a floor under the variances, and restarts. A Gaussian that shrinks onto rows with no
spread has collapsed: it owes its likelihood to the floor, and must not win among the restarts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, _operators, objectives, random
from fnunsup._numerics import Scalar, centered_blocks, concatenated, row_blocks, running_sum
from fnunsup.data.rows import column_means, column_moments, known_values
from fnunsup.models import kmeans
from fnunsup.models._shared.gaussians import (
    RIDGE,
    ROUNDING,
    Centered,
    Expanded,
    Gaussian,
    diagonal,
    each,
    outer,
    plus_diagonal,
    pool,
    precisions,
    whitening,
)
from fnunsup.models._shared.incomplete import Marginal, filled_from_neighbors
from fnunsup.models._shared.racing import Rules, race
from fnunsup.models._shared.restarts import all_restarts, best_of, refuse_transforms, warn_caller
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm
from fnunsup.train.results.runs import Run, Runs
from fnunsup.train.stopping import plateau
from fnunsup.tree import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The data of a fit. If it is `incomplete`, NaN in `x` is a missing value. No weight is 0."""

    x: Tensor
    weights: Tensor | None = None
    incomplete: bool = False

    @functools.cached_property
    def total(self) -> float:
        return len(self.x) if self.weights is None else float(self.weights.sum())

    @property
    def count(self) -> int:
        """The number of rows with their repeats, or without them if the weights are so small that this is more."""
        return max(len(self.x), round(min(self.total, 2**47)))

    def sample(self, key: Key, most: int) -> Tensor:
        """All rows or `most` random ones, in float64. Whole weights give the very sample of the repeated rows."""
        x, count = self.x, self.count
        if self.weights is None:
            return (x if count <= most else x[random.randint(key, most, 0, count)]).double()
        places = torch.arange(count, device=x.device) if count <= most else random.randint(key, most, 0, count)
        ends = self.weights.cumsum(0) / self.total * count
        return x[torch.searchsorted(ends[:-1], places.double() + 0.5)].double()

    def blocks(self, density: Centered | Expanded | Marginal) -> Iterator[tuple[Any, Tensor | None]]:
        """The blocks of `density`, each with the weights of its rows."""
        if self.weights is None:
            return zip(density.blocks(self.x), itertools.repeat(None))
        if isinstance(density, Marginal):
            return ((block, self.weights[block.rows]) for block in density.blocks(self.x))
        return zip(density.blocks(self.x), self.weights.split(density.rows), strict=True)


def weighted(values: Tensor, weights: Tensor | None) -> Tensor:
    return values if weights is None else values * weights


# The starting point


class Scales(NamedTuple):
    """Statistics of each column. `local` is a variance that the gaps between clusters, and outliers, do not inflate."""

    mean: Tensor
    variances: Tensor
    local: Tensor
    constant: Tensor


def column_scales(rows: Rows) -> Scales:
    mean, variances = column_moments(rows.x, rows.weights, missing=rows.incomplete)
    # A constant column borrows the least variance of the others, so that the ridge is never zero.
    constant = variances == 0
    least = torch.where(constant, torch.inf, variances).min()
    variances = torch.where(constant, torch.where(least.isfinite(), least, 1), variances)
    return Scales(mean, variances, torch.minimum(variances, _densest_variance(rows)), constant)


def _densest_variance(rows: Rows) -> Tensor:
    """The variance of a Gaussian whose peak is as dense as the densest hundredth of the column, ignoring ties."""
    values = _sorted(rows.sample(random.key(0, device=rows.x.device), 2048).T.contiguous()).T
    span = min(len(values) - 1, max(8, len(values) // 100))
    widths = values[span:] - values[: len(values) - span]
    narrowest = torch.where(widths > 0, widths, torch.inf).amin(0)
    known = (~values.isnan()).sum(0).clamp(min=1)
    return (narrowest * known / max(span, 1)).square() / (2 * math.pi)


def starting_gaussians(key: Key, rows: Rows, k: int, kind: str, scales: Scales | None = None) -> Gaussian:
    """The means of k-means cells, all with the variances within those cells.

    Two coin tosses make the restarts differ. One decides whether distance is measured in the units of the data,
    which suits pixels, or in each column's own scale, which suits columns in different units. The other decides
    whether the k-means++ seeds stay where they are, or move by some steps of Lloyd's algorithm.
    """
    scales = scales or column_scales(rows)
    rows_key, coins_key, seeds_key = random.split(key, 3)
    own_scales, refine = random.bernoulli(coins_key, shape=2)
    units = torch.where(own_scales, scales.local, scales.local.mean()).sqrt()
    z = (rows.sample(rows_key, max(4096, 20 * k)) - scales.mean) / units
    z = filled_from_neighbors(z, max(256, 8 * k)) if rows.incomplete else z
    seeds = kmeans.plus_plus(seeds_key, z, k).centers
    centers, labels = _lloyd(z.detach(), seeds.detach(), refine)
    means = _cell_means(torch.where(refine, centers, seeds), *_cell_totals(labels, z, k))
    variances = ((z - means[labels]).square().mean(0) * units**2 + 1e-3 * scales.local).expand(k, -1)
    scatter = torch.diag_embed(variances) if kind in ("full", "tied") else variances
    return Gaussian(scales.mean + means * units, torch.div(*pool(kind, scatter, torch.ones_like(means[:, 0]))))


def _lloyd_steps(z: Tensor, centers: Tensor, refine: Tensor) -> list[Tensor]:
    """The centres after nine steps of Lloyd's algorithm, or after none without `refine`, and each row's nearest."""
    largest = torch.linalg.vector_norm(z, dim=1).max().square()  # no centre is further out
    rounding = 16 * z.shape[1] * torch.finfo(z.dtype).eps * largest

    def nearest(centers: Tensor) -> Tensor:
        """One product, unless its rounding leaves some row in doubt."""
        if len(z) * len(centers) <= 1 << 22:
            costs = torch.addmm(centers.square().sum(1), z, centers.T, alpha=-2)
            least, labels = costs.min(1)
            if (costs <= (least + rounding)[:, None]).count_nonzero() == len(z):
                return labels
        return objectives.nearest_center(centers, z)

    labels, settled = nearest(centers), False
    for _ in range(9 if refine else 0):
        if not settled:
            totals = _cell_totals(labels, z, len(centers))
        centers = _cell_means(centers, *totals)
        if not settled:
            before, labels = labels, nearest(centers)
            settled = torch.equal(before, labels)
    return [centers.clone(), labels]


_lloyd = _operators.per_run(
    "starting_cells",
    _lloyd_steps,
    lambda z, centers, refine: [torch.empty_like(centers), z.new_empty(len(z), dtype=torch.int64)],
    what="the start of a Gaussian",
)


def _cell_means(centers: Tensor, sums: Tensor, sizes: Tensor) -> Tensor:
    return (centers + sums) / (1 + sizes)  # an empty cell stays put


def _cell_totals(labels: Tensor, z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The sum and the number of the rows in each cell."""

    def totals(cells: Tensor) -> tuple[Tensor, Tensor]:
        members = (labels == cells[:, None]).double()
        return members @ z, members.sum(1, keepdim=True)

    pieces = torch.arange(k, device=z.device).split(max(1, (1 << 22) // len(z)))
    return totals(pieces[0]) if len(pieces) == 1 else concatenated(map(totals, pieces), k)


# The floor under the variances, which gives a density even to a Gaussian on rows with no spread

_LEVELS = 256  # the most values of a discrete column
_SPAN = 8  # the number of neighbouring values over which a column's density is measured


def check_ridge(ridge: Scalar | None) -> None:
    if ridge is not None:
        _checks.within("ridge", ridge, 0, open_low=True)


def variance_floor(rows: Rows, kind: str, scales: Scales, ridge: Scalar | None) -> Tensor:
    """For each column, `ridge` times its local variance. Without a `ridge` it is too little to widen any cluster.

    That is no more than rounding, except in the columns where Gaussians are bound to be flat. There all
    must share one variance well above rounding, or rounding would decide between them.
    """
    if ridge is not None:
        return ridge * scales.local
    x, matrices = rows.x.detach(), kind in ("full", "tied")
    blocks: Iterable[Tensor] = x.split(max(1, (1 << 17) // len(x)), 1)
    if rows.incomplete:  # repeats of a value change nothing in the survey
        blocks = (torch.where(block.isnan(), known_values(block), block) for block in blocks)
    levels, densest, largest = concatenated(map(_survey, blocks), x.shape[1])
    local = torch.where(scales.constant, scales.local, scales.local.minimum(densest))
    rounding = (ROUNDING * largest).square().clamp(min=torch.finfo(torch.float64).tiny).minimum(RIDGE * local)
    flat = discrete = scales.constant | (levels <= min(_LEVELS, rows.count // 4))
    if matrices:  # a continuous column can follow a discrete one as closely as it likes
        flat = scales.constant | discrete.all() | _dependent(rows, scales)
    floor = torch.where(flat, RIDGE * local, torch.where(discrete, ROUNDING * local, rounding))
    return floor.min().expand_as(floor) if kind == "spherical" else floor


def _survey(columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each column: its number of distinct values, the variance of a Gaussian that is as dense as those are at
    their densest, and its largest magnitude.
    """
    values = _sorted((columns if columns.dtype == torch.float32 else columns.double()).T.contiguous())
    largest = values[:, [0, -1]].double().abs().amax(1)
    repeats = values.diff() <= values[:, 1:].abs().mul_(ROUNDING)
    levels = len(columns) - repeats.sum(1)
    values[:, 1:].masked_fill_(repeats, torch.inf)
    distinct = torch.nn.functional.pad(_sorted(values), (0, _SPAN), value=torch.inf).double()
    narrowest = (distinct[:, _SPAN:] - distinct[:, :-_SPAN]).nan_to_num_(torch.inf, torch.inf).amin(1)
    return levels, (narrowest * levels / _SPAN).square() / (2 * math.pi), largest


def _sorted(x: Tensor) -> Tensor:
    if x.is_cpu and _checks.untransformed(x):  # NumPy's is vectorised, and ten times as fast
        return torch.from_numpy(np.sort(x.numpy()))
    return x.sort().values


def _dependent(rows: Rows, scales: Scales) -> Tensor:
    """The columns that others determine to within rounding, such as a total and its parts.

    Only complete rows can tell. With no more of those than columns, all columns seem to be such.
    """
    x, weights, mean = rows.x.detach(), rows.weights, scales.mean
    if rows.incomplete:
        x, weights = x.nan_to_num(0), weighted((~x.isnan().any(1)).double(), weights)
        mean = column_means(x, weights)
    if weights is None:
        covariance = running_sum(block.T @ block for block in centered_blocks(x, mean)) / len(x)
    else:
        shares = (weights / weights.sum()).split([len(block) for block in row_blocks(x)])
        parts = zip(centered_blocks(x, mean), shares, strict=True)
        covariance = running_sum(block.T * own @ block for block, own in parts)
    # By the values and not the dtype, so that widening float32 data changes nothing.
    inexact = running_sum((block != block.float()).sum(0) for block in map(Tensor.double, row_blocks(x)))
    half_unit = torch.finfo(torch.float32).eps / 2 * (inexact == 0)
    rounding = ROUNDING * scales.variances + half_unit**2 * (scales.variances + scales.mean.square())
    blurred = Gaussian(scales.mean[None], (covariance + torch.diag_embed(rounding))[None])
    shares = rounding * diagonal(precisions(blurred)[0])[0]  # a flat direction shares 1 among its columns
    return ~(shares < 0.25 / x.shape[1])


# Restarts and collapse


class CollapseWarning(UserWarning):
    """In every restart a Gaussian shrank onto rows that do not vary in some direction."""


def likeliest(
    key: Key,
    algorithm: Algorithm,
    data: Tree,
    metric: str,
    *,
    restarts: int,
    init: Tree | list[Tree],
    steps: int,
    tol: float,
    collapse: Callable[[Tree], float],
    rules: Rules | None,
) -> Run:
    """The run whose `metric` ends highest, of those with no `collapse` if there are any.

    `collapse(params)` is the part of the metric that is owed to the floor under the variances, and does not count.
    `init` is None, or the params of the only restart, or a list with those of each. Restarts from random points
    race each other by the `rules`, if there are any and a run can converge.
    """
    starts = [init] if hasattr(init, "_fields") else init
    if starts is not None and not (
        isinstance(starts, Sequence) and starts and all(hasattr(s, "_fields") for s in starts)
    ):
        raise TypeError(f"`init` must be Params, or a list of them, not {type(init).__name__}")
    stop = plateau(metric, "max", tol=tol, patience=1 if tol else steps)
    owed = functools.cache(lambda run: collapse(run.params))
    if rules and starts is None and tol:
        refuse_transforms((key, data))
        options: dict[str, Any] = {"restarts": _checks.count("restarts", restarts), "steps": steps, "stop": stop}
        runs = Runs(race(on_device_of(key, data), rules, **options, counts=lambda run: not owed(run)))
    else:
        runs = all_restarts(key, algorithm, data, restarts=restarts, starts=starts, steps=steps, stop=stop)
    return best_of(
        runs,
        lambda run: float(run.history[metric][-1]) - owed(run),
        "max",
        prefer=lambda run: owed(run) == 0,
        failure="no restart has a finite likelihood; check that `init` gives every row a positive probability "
        "and has positive definite covariances, and that the squares of `x` do not overflow",
    )


class Collapse:
    """Finds and mends the collapsed Gaussians of a fit to `rows`. It reads them only when it has to."""

    def __init__(self, rows: Rows, kind: str, ridge: float | None) -> None:
        self._rows, self._ridge = rows, ridge
        self.scales = functools.cache(lambda: column_scales(rows))
        self.floor = functools.cache(lambda: variance_floor(rows, kind, self.scales(), ridge))

    def gain(self, gaussian: Gaussian, weights: Tensor) -> float:
        """The nats per row that are owed to the floor. It is 0 if no Gaussian has collapsed."""
        return float(owed_to_floor(gaussian, weights, self._rows, self.scales().local, self._ridge, self.floor))

    def warn_and_widen(self, gaussian: Gaussian, remedy: str) -> Gaussian:
        """Unless the fit had a `ridge`, the flat directions get enough variance to outlast rounding."""
        message = "in every restart a Gaussian has no spread in some direction, so its likelihood is arbitrary"
        warn_caller(f"{message}; {remedy}", CollapseWarning)
        if self._ridge is not None:
            return gaussian
        floor, local = (_like_variances(own, gaussian.covariances) for own in (self.floor(), self.scales().local))
        added = diagonal(_added(gaussian.covariances, floor))
        # A flat direction shares 1 among its columns.
        shares = (added * diagonal(precisions(gaussian)[0]))[:, : len(floor)]
        more = torch.where(shares > 0.25 / len(floor), (RIDGE * local - floor).clamp(min=0), 0)
        return gaussian._replace(covariances=plus_diagonal(gaussian.covariances, more))


def owed_to_floor(
    gaussian: Gaussian,
    weights: Tensor,
    rows: Rows,
    local: Tensor,
    ridge: float | None = None,
    floor: Callable[[], Tensor] | None = None,
) -> Tensor:
    """The nats per row that collapsed directions gain over having the variances `local`. It is 0 without any.

    A direction has collapsed if it is narrow, the Gaussian's own rows have no spread in it, and the data has
    some. `floor()` is what the fit added to the variances; without it, that is what the rows do not account for.
    """
    means, covariances = gaussian
    local = _like_variances(local, covariances)
    own, overall = _directions(gaussian, weights, _added(covariances, (ridge or RIDGE) * local))
    if _checks.readable() and not _checks.anywhere(own > overall):
        return weights.new_zeros(())

    counts, spread, doubt = _spread(gaussian, weights, rows)
    added = covariances - spread - doubt if floor is None else _added(spread, _like_variances(floor(), covariances))
    flat, flat_overall = _directions(Gaussian(means, spread + added), weights, added)
    # With no row to spare, a narrow Gaussian is a coincidence, not a tight cluster.
    few = counts * (rows.count / rows.total) < (means.shape[1] if covariances.ndim == 3 else 1) + 1.5
    if rows.incomplete:  # a flat direction through missing values ends above the floor, so `overall` may lack it
        overall = overall.fmax(flat_overall)
    own, overall = torch.where(few, own, own.fmin(flat)), overall.fmin(flat_overall)
    gains = _gain(gaussian, local, own) - _gain(_merged(gaussian, weights), local, overall)
    return (weights * torch.where(own > overall, gains.clamp(min=0), 0)).sum()


def _like_variances(values: Tensor, covariances: Tensor) -> Tensor:
    return values.mean(0, keepdim=True) if covariances.shape[1] < len(values) else values


def _added(covariances: Tensor, floor: Tensor) -> Tensor:
    return plus_diagonal(torch.zeros_like(covariances), floor + ROUNDING * diagonal(covariances))


def _directions(gaussian: Gaussian, weights: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
    """In how many directions `added` is most of the variance: of each Gaussian, and of the mixture."""

    def count(gaussian: Gaussian, added: Tensor) -> Tensor:
        # Each adds nearly 1 to tr(added·Σ⁻¹), and any other direction nearly 0.
        return (precisions(gaussian)[0] * added).flatten(1).sum(1).round().clamp(0, gaussian.means.shape[1])

    merged, pooled = _merged(gaussian, weights), (each(weights, added) * added).sum(0, keepdim=True)
    return count(gaussian, added), count(merged, plus_diagonal(pooled, ROUNDING * diagonal(merged.covariances)))


def _merged(gaussian: Gaussian, weights: Tensor) -> Gaussian:
    """One Gaussian with the covariance of the mixture."""
    means, covariances = gaussian
    gaps = means - weights @ means
    whole = (each(weights, covariances) * (covariances + outer(gaps, gaps, covariances))).sum(0, keepdim=True)
    whole = whole.mean(1, keepdim=True) if covariances.shape[1] < means.shape[1] else whole
    return Gaussian(means[:1], plus_diagonal(whole, ROUNDING * diagonal(whole)))


def _spread(gaussian: Gaussian, weights: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """The number of rows behind each covariance, and their own covariance of that kind, with nothing added.

    Missing values count as their expectations. The last result is what the doubt about them adds.
    """
    density, covariances = (Marginal if rows.incomplete else Centered)(gaussian), gaussian.covariances
    sums = running_sum(
        density.sums(block, weighted((weights.log()[:, None] + density.log_density(block)).softmax(0), own))
        for block, own in rows.blocks(density)
    )
    if isinstance(density, Marginal):
        (counts, first, second), doubt, _ = density.parts(sums)
    else:
        counts, first, second = density.moments(sums)
        doubt = torch.zeros_like(second)
    counts = counts + 1e-200
    both = torch.stack([second - outer(first, first / counts[:, None], second), doubt])
    if len(covariances) < len(counts):
        counts, both = counts.sum(0, keepdim=True), both.sum(1, keepdim=True)
    scatter, doubt = both.mean(2, keepdim=True) if covariances.shape[1] < rows.x.shape[1] else both
    return counts, scatter / each(counts, scatter), doubt / each(counts, doubt)


def _gain(gaussian: Gaussian, local: Tensor, directions: Tensor) -> Tensor:
    """The log-density that each Gaussian would lose if its narrowest `directions` had the variances `local` added."""
    scaled = (whitening(gaussian)[0] * local.sqrt()).nan_to_num(0, 0, 0)
    ratios = torch.linalg.svdvals(scaled) if scaled.ndim == 3 else scaled.sort(descending=True).values
    narrowest = torch.arange(ratios.shape[1], device=ratios.device) < directions[:, None]
    return 0.5 * (ratios.square().log1p() * narrowest).sum(1)
