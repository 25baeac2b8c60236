"""The conjugate prior of a Gaussian mixture, its posterior given responsibilities, and their integrals.

Each covariance matrix is inverse-Wishart. So is each variance of the diagonal and spherical kinds, as a
matrix of size 1, which lets one set of equations serve all four kinds (Bishop, 2006, section 10.2).
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import Scalar, cholesky
from fnunsup.models import _gaussians
from fnunsup.models._gaussian_start import Scales
from fnunsup.models._gaussians import LOG_2PI, Gaussian, Summary, each, outer, pool


class Prior(NamedTuple):
    """w ~ Dirichlet(concentration), Σₖ ~ InverseWishart(scale, degrees), μₖ ~ N(mean, Σₖ / shrinkage).

    What is left as None is weak and follows the data. `scale` is a number, a diagonal or a matrix.
    """

    concentration: Scalar | None = None
    mean: Any = None
    shrinkage: Scalar | None = None
    scale: Any = None
    degrees: Scalar | None = None


class Belief(NamedTuple):
    """A prior or posterior with tensors throughout. `scale` is shaped like the covariances."""

    concentration: Tensor
    mean: Tensor
    shrinkage: Tensor
    scale: Tensor
    degrees: Tensor


def in_order(prior: Prior, names: _columns.Names | None) -> Prior:
    """`prior` with any Series or square DataFrame in the order of the columns of the data."""

    def ordered(name: str) -> Any:
        if not hasattr(value := getattr(prior, name), "iloc"):
            return value
        table = _columns.aligned(value.to_frame().T if value.ndim == 1 else value.T, names, f"prior.{name}", "x")
        return table.iloc[0] if value.ndim == 1 else _columns.aligned(table.T, names, f"prior.{name}", "x")

    return prior._replace(mean=ordered("mean"), scale=ordered("scale"))


def resolve(prior: Prior, k: int, kind: str, scales: Scales, floor: Tensor, *, variational: bool) -> Belief:
    """`prior` checked, and with its defaults filled in."""
    d, matrices = len(scales.mean), kind in ("full", "tied")
    size = d if matrices else 1

    def given(name: str, default: Any, *shapes: tuple[int, ...], above: float | None = None) -> Tensor:
        value = getattr(prior, name)
        value = default if value is None else value.to_numpy(copy=True) if hasattr(value, "iloc") else value
        value = torch.as_tensor(value, dtype=torch.float64, device=scales.mean.device)
        if value.shape not in ((), *shapes):
            raise ValueError(f"`prior.{name}` must have a shape in {[(), *shapes]}, not {tuple(value.shape)}")
        if above is not None:
            _checks.within(f"prior.{name}", value.diagonal() if value.ndim == 2 else value, above, open_low=True)
        return value

    concentration = given("concentration", 1e-3 if variational else 1, above=0)
    if not variational:
        _checks.within("prior.concentration", concentration, 1)  # below 1 the posterior has no mode
    # The further clusters lie apart, for their width, the less their means may be pulled together.
    shrinkage = given("shrinkage", 0.01 * (scales.local / scales.variances).min(), above=0)
    # A constant column keeps the variance `floor` in a component of any size, or it would favour large ones.
    scale = given(
        "scale", torch.where(scales.constant, (size + 2) * floor, scales.local / k ** (2 / d)), (d,), (d, d), above=0
    )
    if scale.ndim == 2:
        scale = scale if matrices else scale.diagonal()
    else:
        scale = torch.diag_embed(scale.expand(d)) if matrices else scale.expand(d)
    scale = torch.div(*pool(kind, scale.expand(k, *scale.shape), torch.ones_like(shrinkage).expand(k)))
    degrees = each(given("degrees", size + 2, above=size - 1).expand(len(scale)), scale)
    return Belief(
        concentration.expand(k), given("mean", scales.mean, (d,)).expand(k, d), shrinkage.expand(k), scale, degrees
    )


def posterior(prior: Belief, kind: str, summary: Summary) -> Belief:
    counts, means, scatter = summary
    shrinkage, gaps = prior.shrinkage + counts, means - prior.mean
    pull = (prior.shrinkage / shrinkage)[:, None] * gaps
    scatter, terms = pool(
        kind, scatter + each(counts * prior.shrinkage / shrinkage, scatter) * outer(gaps, gaps, scatter), counts
    )
    return Belief(prior.concentration + counts, means - pull, shrinkage, prior.scale + scatter, prior.degrees + terms)


def mode(belief: Belief, kind: str, counts: Tensor, prior: Belief) -> tuple[Tensor, Gaussian]:
    """The most probable weights and Gaussians of a posterior."""
    weights = counts + (prior.concentration - 1)  # in this order a tiny count is not rounded away
    _, means_per_covariance = pool(
        kind, belief.mean[:, :, None] if kind in ("full", "tied") else belief.mean, torch.ones_like(counts)
    )
    terms = belief.degrees + _blocks(belief.scale).shape[-1] + 1 + means_per_covariance
    return weights / weights.sum(), Gaussian(belief.mean, belief.scale / terms)


def log_density(belief: Belief, weights: Tensor, gaussian: Gaussian) -> Tensor:
    precision, peaks = _gaussians.precisions(gaussian)
    gaps, covariances = gaussian.means - belief.mean, _blocks(gaussian.covariances)
    distances = (precision * outer(belief.shrinkage[:, None] * gaps, gaps, precision)).sum()
    traces = (precision * belief.scale if precision.ndim == 3 else belief.scale / gaussian.covariances).sum()
    volumes = ((belief.degrees.flatten(1) + covariances.shape[-1] + 1) * _log_det(covariances)).sum()
    kernel = torch.xlogy(belief.concentration - 1, weights).sum() - 0.5 * (distances + traces + volumes)
    return kernel + peaks.expand_as(weights).sum() - _log_normalizer(belief)


def log_evidence(prior: Belief, posterior: Belief, rows: Tensor) -> Tensor:
    """The variational bound, less the entropy of the responsibilities that gave `posterior`."""
    return _log_normalizer(posterior) - _log_normalizer(prior) - 0.5 * LOG_2PI * prior.mean.shape[1] * rows.double()


def expected_log_weights(prior: Belief, kind: str, counts: Tensor) -> Tensor:
    """E[log wₖ + log N(x | μₖ, Σₖ)] under the posterior, less log N(x | E μₖ, (E Σₖ⁻¹)⁻¹). It is free of x."""
    d, size = prior.mean.shape[1], _blocks(prior.scale).shape[-1]
    _, terms = pool(kind, prior.mean[:, :, None] if kind in ("full", "tied") else prior.mean, counts)
    halves = 0.5 * (prior.degrees + terms).flatten(1)
    volumes = (halves - 0.5 * torch.arange(size, device=counts.device)).digamma() - halves.log()
    concentration = prior.concentration + counts
    return (
        concentration.digamma()
        - concentration.sum().digamma()
        + 0.5 * d * (volumes.mean(1) - 1 / (prior.shrinkage + counts))
    )


def _log_normalizer(belief: Belief) -> Tensor:
    scale, halves = _blocks(belief.scale), 0.5 * belief.degrees.flatten(1)
    size = scale.shape[-1]
    gammas = (halves - 0.5 * torch.arange(size, device=scale.device)).lgamma().sum(1, keepdim=True)
    wishart = gammas + 0.25 * size * (size - 1) * math.log(math.pi) + halves * (size * math.log(2) - _log_det(scale))
    dirichlet = belief.concentration.lgamma().sum() - belief.concentration.sum().lgamma()
    return wishart.sum() + dirichlet - 0.5 * belief.mean.shape[1] * belief.shrinkage.log().sum()


def _blocks(covariances: Tensor) -> Tensor:
    """As [k, blocks, size, size]."""
    return covariances[:, None] if covariances.ndim == 3 else covariances[:, :, None, None]


def _log_det(blocks: Tensor) -> Tensor:
    return 2 * cholesky(blocks).diagonal(dim1=2, dim2=3).log().sum(2)
