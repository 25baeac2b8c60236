"""The E-step and M-step of factor analysis. They factorise only k × k matrices, so wide data is cheap."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import tree
from fnunsup._numerics import cholesky, numeric
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    mean: Float[Tensor, " features"]
    loadings: Float[Tensor, "features k"]
    noise_variances: Float[Tensor, " features"]


class Posterior(NamedTuple):
    """Of the factors. The covariance and the normaliser are per row only if values are missing."""

    means: Float[Tensor, "rows k"]
    covariance: Float[Tensor, "*rows k k"]
    residuals: Float[Tensor, "rows features"]
    distances: Float[Tensor, " rows"]  # squared, Mahalanobis
    normaliser: Float[Tensor, "*rows"]  # log det 2πC

    @property
    def log_prob(self) -> Tensor:
        return -0.5 * (self.distances + self.normaliser)


class Update(NamedTuple):
    log_likelihood: Tensor  # per row, before the update
    params: Params  # EM's
    slope: Tensor  # twice the log-likelihood's derivative by each noise variance
    curvature: Tensor  # twice the Fisher information of each


def posterior(params: Params, centered: Tensor, observed: Tensor | None = None) -> Posterior:
    """`observed` is 1 where a value is known, and elsewhere 0, as `centered` must be."""
    _, loadings, noise = params
    scaled, k = loadings / noise[:, None], loadings.shape[1]
    identity, logs = torch.eye(k, dtype=noise.dtype, device=noise.device), (2 * math.pi * noise).log()
    if observed is None:
        factor, logs = cholesky(identity + loadings.T @ scaled), logs.sum()
    else:
        factor = cholesky(identity + (observed @ _outer(loadings, scaled).flatten(1)).unflatten(1, (k, k)))
        logs = observed @ logs
    root = torch.linalg.solve_triangular(factor, identity, upper=False)
    covariance, evidence = root.mT @ root, centered @ scaled
    means = evidence @ covariance if observed is None else (evidence[:, :, None] * covariance).sum(1)
    residuals = centered - means @ loadings.T
    residuals = residuals if observed is None else residuals * observed
    # A sum of squares. Woodbury's difference would cancel when a noise variance is tiny.
    distances = (residuals.square() / noise).sum(1) + means.square().sum(1)
    return Posterior(means, covariance, residuals, distances, logs + 2 * factor.diagonal(0, -2, -1).log().sum(-1))


class Complete(NamedTuple):
    """Data with no gaps, as any matrix for which rootᵀ·root is its covariance."""

    root: Tensor

    def log_likelihood(self, params: Params) -> Tensor:
        q = posterior(params, self.root)
        return -0.5 * (q.distances.sum() + q.normaliser)

    def update(self, params: Params) -> Update:
        q, (mean, loadings, noise) = posterior(params, self.root), params
        # Regress on the factors, then absorb their fitted covariance, which is the parameter expansion.
        factor = cholesky(q.means.T @ q.means + q.covariance)
        new = torch.linalg.solve_triangular(factor, q.means.T @ self.root, upper=False).T
        precisions = (1 - ((loadings @ q.covariance) * loadings).sum(1) / noise) / noise
        return Update(
            -0.5 * (q.distances.sum() + q.normaliser),
            Params(mean, new, self.root.square().sum(0) - new.square().sum(1)),
            (q.residuals / noise).square().sum(0) - precisions,
            precisions.square(),
        )


class Incomplete(NamedTuple):
    """Data with gaps, which are integrated out. The rows' weights sum to 1."""

    values: Tensor
    observed: Tensor
    weights: Tensor

    def blocks(self, k: int) -> list["Incomplete"]:
        size = max(64, (1 << 17) // (self.values.shape[1] + k * k))
        return [Incomplete(*parts) for parts in zip(*(x.split(size) for x in self), strict=True)]

    def infer(self, params: Params) -> Posterior:
        return posterior(params, self._centered(params.mean), self.observed.double())

    def log_likelihood(self, params: Params) -> Tensor:
        blocks = self.blocks(params.loadings.shape[1])
        return torch.stack([(block.weights * block.infer(params).log_prob).sum() for block in blocks]).sum()

    def update(self, params: Params) -> Update:
        first, *others = self.blocks(params.loadings.shape[1])
        sums = first._sums(params)
        for block in others:
            sums = tree.map(torch.add, sums, block._sums(params))
        log_likelihood, overall, moments, cross, squares, slope, curvature = sums
        # Each column is regressed on (1, factors) over the rows that have it.
        factor = cholesky(moments)
        half = torch.linalg.solve_triangular(factor, cross[:, :, None], upper=False)
        coefficients = torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, :, 0] @ cholesky(overall)
        noise = (squares - half.square().sum((1, 2))) / moments[:, 0, 0]
        new = Params(params.mean + coefficients[:, 0], coefficients[:, 1:], noise)
        return Update(log_likelihood, new, slope, curvature)

    def _centered(self, mean: Tensor) -> Tensor:
        return torch.where(self.observed, numeric(self.values) - mean, 0)

    def _sums(self, params: Params) -> tuple[Tensor, ...]:
        q, (mean, loadings, noise) = self.infer(params), params
        centered, shares = self._centered(mean), self.observed * self.weights[:, None]
        means = torch.cat([torch.ones_like(q.means[:, :1]), q.means], 1)
        moments = _outer(means, means) + torch.nn.functional.pad(q.covariance, (1, 0, 1, 0))
        precisions = (1 - q.covariance.flatten(1) @ _outer(loadings, loadings).flatten(1).T / noise) / noise
        return (
            (self.weights * q.log_prob).sum(),
            (self.weights[:, None, None] * moments).sum(0),
            (shares.T @ moments.flatten(1)).unflatten(1, moments.shape[1:]),
            (shares * centered).T @ means,
            (shares * centered.square()).sum(0),
            (shares * ((q.residuals / noise).square() - precisions)).sum(0),
            (shares * precisions.square()).sum(0),
        )


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, :, None] * b[:, None, :]
