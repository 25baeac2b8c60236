"""How unusual each row is under a model of normal rows, and which sensors make it so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import row_blocks
from fnunsup.anomaly import _series
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_array
from fnunsup.models import gmm, pca


class Scores(NamedTuple):
    """In float64. Higher is more unusual. A row's `shares` are at least 0 and sum to 1, or are all 0."""

    values: Float[Tensor, " rows"]
    shares: Float[Tensor, "rows sensors"]


def t_squared(params: pca.Params, x: Any) -> Scores:
    """Hotelling's T² = Σ y²/λ over the components. With all of them it is the squared Mahalanobis distance.

    A component with no variance, such as a sensor that never moved, is left to `q_residual`.
    """
    components, variances = _varying(params)
    return _from_squares(params, x, components.T * variances.rsqrt() @ components)


def q_residual(params: pca.Params, x: Any) -> Scores:
    """Q: the squared distance from the plane of the components."""
    components, _ = _varying(params)
    identity = torch.eye(len(params.mean), dtype=torch.float64, device=components.device)
    return _from_squares(params, x, identity - components.T @ components)


def mixture(params: gmm.Params, x: Any) -> Scores:
    """−log p(x). The shares divide the squared Mahalanobis distance from the responsible components."""
    x = as_matrix(x, features=params.means.shape[1]).double()
    covariances = gmm.covariance_matrices(params)
    spreads = covariances.diagonal(dim1=1, dim2=2).sqrt()
    # The symmetric root of the correlations keeps each axis nearest to its sensor, whatever the units.
    values, vectors = torch.linalg.eigh(covariances / spreads[:, :, None] / spreads[:, None])
    roots = vectors * values.clamp(min=1e-15).rsqrt()[:, None] @ vectors.mT
    parts = torch.zeros_like(x)
    for weight, mean, spread, root in zip(gmm.responsibilities(params, x).T, params.means, spreads, roots, strict=True):
        parts += weight[:, None] * ((x - mean) / spread @ root).square()
    return Scores(-gmm.log_prob(params, x), _shares(parts))


def reconstruction(reconstruct: Callable[[Tensor], Tensor], x: Any) -> Scores:
    """The mean squared error of `reconstruct` on rows [n, sensors] or windows [n, sensors, time], in chunks."""
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"`x` must be [rows, sensors] or [rows, sensors, time], not {tuple(x.shape)}")

    def errors(block: Tensor) -> Tensor:
        rebuilt = reconstruct(block).detach()
        _checks.same_shape(x=block, reconstruction=rebuilt)
        return (rebuilt.double() - block.double()).square().reshape(*block.shape[:2], -1).mean(2)

    parts = torch.cat([errors(block) for block in row_blocks(x, 1 << 18)])
    return Scores(parts.mean(1), _shares(parts))


def at_rows(scores: Scores, last: Any, rows: int) -> Scores:
    """The scores of windows, each put at its `last` row. The other of the `rows` are NaN: they have no score."""
    last = torch.as_tensor(_series.numbers(last, "last", len(scores.values)), device=scores.values.device).long()
    if last.min() < 0 or last.max() >= _checks.count("rows", rows):
        raise ValueError(
            f"`last` must hold row numbers from 0 to {rows - 1}, not {int(last.min())} to {int(last.max())}"
        )
    return Scores(*(x.new_full((rows, *x.shape[1:]), torch.nan).index_copy(0, last, x) for x in scores))


def _varying(params: pca.Params) -> tuple[Tensor, Tensor]:
    varies = params.variances > 0
    return params.components[varies].double(), params.variances[varies].double()


def _from_squares(params: pca.Params, x: Any, matrix: Tensor) -> Scores:
    x = as_matrix(x, features=len(params.mean))
    parts = torch.cat([((block.double() - params.mean) @ matrix).square() for block in row_blocks(x)])
    return Scores(parts.sum(1), _shares(parts))


def _shares(parts: Tensor) -> Tensor:
    total = parts.sum(1, keepdim=True)
    return parts / torch.where(total == 0, 1, total)
