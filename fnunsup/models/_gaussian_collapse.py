"""Gaussians that owe their likelihood to the floor under their variances, because their rows have no spread."""

from collections.abc import Callable

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import running_sum
from fnunsup.models._gaussian_passes import Centered
from fnunsup.models._gaussians import (
    RIDGE,
    ROUNDING,
    Gaussian,
    diagonal,
    each,
    outer,
    plus_diagonal,
    precisions,
    whitening,
)


def owed_to_floor(
    gaussian: Gaussian,
    weights: Tensor,
    x: Tensor,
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

    counts, spread = _spread(gaussian, weights, x)
    added = covariances - spread if floor is None else _added(spread, _like_variances(floor(), covariances))
    flat, flat_overall = _directions(Gaussian(means, spread + added), weights, added)
    # With no row to spare, a narrow Gaussian is a coincidence, not a tight cluster.
    few = counts < (means.shape[1] if covariances.ndim == 3 else 1) + 1.5
    own, overall = torch.where(few, own, own.fmin(flat)), overall.fmin(flat_overall)
    gains = _gain(gaussian, local, own) - _gain(_merged(gaussian, weights), local, overall)
    return (weights * torch.where(own > overall, gains.clamp(min=0), 0)).sum()


def widened(gaussian: Gaussian, floor: Tensor, local: Tensor) -> Gaussian:
    """With `floor` raised to a small share of `local` in the flat directions, so that they outlast rounding."""
    floor, local = (_like_variances(own, gaussian.covariances) for own in (floor, local))
    added = diagonal(_added(gaussian.covariances, floor))
    shares = (added * diagonal(precisions(gaussian)[0]))[:, : len(floor)]  # a flat direction shares 1 among its columns
    more = torch.where(shares > 0.25 / len(floor), (RIDGE * local - floor).clamp(min=0), 0)
    return gaussian._replace(covariances=plus_diagonal(gaussian.covariances, more))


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


def _spread(gaussian: Gaussian, weights: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The number of rows behind each covariance, and their own covariance of that kind, with nothing added."""
    reader, covariances = Centered(gaussian), gaussian.covariances
    counts, first, second = reader.moments(
        running_sum(
            reader.sums(block, (weights.log()[:, None] + reader.log_density(block)).softmax(0))
            for block in reader.blocks(x)
        )
    )
    counts = counts + 1e-200
    scatter = second - outer(first, first / counts[:, None], second)
    if len(covariances) < len(counts):
        counts, scatter = counts.sum(0, keepdim=True), scatter.sum(0, keepdim=True)
    scatter = scatter.mean(1, keepdim=True) if covariances.shape[1] < x.shape[1] else scatter
    return counts, scatter / each(counts, scatter)


def _gain(gaussian: Gaussian, local: Tensor, directions: Tensor) -> Tensor:
    """The log-density that each Gaussian would lose if its narrowest `directions` had the variances `local` added."""
    scaled = (whitening(gaussian)[0] * local.sqrt()).nan_to_num(0, 0, 0)
    ratios = torch.linalg.svdvals(scaled) if scaled.ndim == 3 else scaled.sort(descending=True).values
    narrowest = torch.arange(ratios.shape[1], device=ratios.device) < directions[:, None]
    return 0.5 * (ratios.square().log1p() * narrowest).sum(1)
