"""Losses that make two views agree without negatives: BYOL, VICReg and Barlow Twins."""

from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._numerics import Scalar, cast
from fnunsup.objectives import _arguments


class VicregTerms(NamedTuple):
    invariance: Tensor
    variance: Tensor
    covariance: Tensor

    def weighted(self, invariance: Scalar, variance: Scalar, covariance: Scalar) -> Tensor:
        return (
            _weighted("invariance", invariance, self.invariance)
            + _weighted("variance", variance, self.variance)
            + _weighted("covariance", covariance, self.covariance)
        )


def byol(
    prediction: Float[Tensor, "rows width"], target: Float[Tensor, "rows width"], *, stop_gradient: bool = True
) -> Tensor:
    """2 − 2·cosine for each example, to be minimised (Grill et al., 2020). A zero row has cosine 0.

    `target` gets no gradient unless `stop_gradient` is off.
    """
    prediction, target = map(_arguments.unit_rows, _arguments.pair(prediction=prediction, target=target))
    return 2 - 2 * (prediction * (target.detach() if stop_gradient else target)).sum(1)


def vicreg(
    z1: Float[Tensor, "rows width"],
    z2: Float[Tensor, "rows width"],
    *,
    invariance: Scalar = 25.0,
    variance: Scalar = 25.0,
    covariance: Scalar = 1.0,
) -> Tensor:
    """The weighted sum of `vicreg_terms`: one number for the batch, to be minimised (Bardes et al., 2022).

    Args:
        z1, z2: The embeddings of the two views.
        invariance, variance, covariance: The weights of the three terms.
    """
    return vicreg_terms(z1, z2).weighted(invariance, variance, covariance)


def vicreg_terms(z1: Float[Tensor, "rows width"], z2: Float[Tensor, "rows width"]) -> VicregTerms:
    """Three numbers for the batch, scaled as in the authors' code, with moments over rows − 1.

    - invariance: the mean of (z1 − z2)² over rows and columns
    - variance: the mean of max(0, 1 − √(variance + 0.0001)) over the columns of both views
    - covariance: the squared covariances of distinct columns, summed over both views, over the width
    """
    z1, z2 = _batches(z1, z2)
    rows, width = z1.shape
    a, b = (_centered(z) / (rows - 1) ** 0.5 for z in (z1, z2))
    hinges = [(1 - (z.square().sum(0) + 1e-4).sqrt()).relu().mean() for z in (a, b)]
    covariance = (_off_diagonal(a, a) + _off_diagonal(b, b)) / width
    return VicregTerms((z1 - z2).square().mean(), 0.5 * (hinges[0] + hinges[1]), covariance)


def barlow_twins(
    z1: Float[Tensor, "rows width"], z2: Float[Tensor, "rows width"], *, redundancy: Scalar = 0.005
) -> Tensor:
    """Σᵢ (1 − Cᵢᵢ)² + redundancy·Σᵢ≠ⱼ Cᵢⱼ²: one number for the batch, to be minimised (Zbontar et al., 2021).

    C correlates the columns of `z1` with those of `z2`. As in batch norm, 0.00001 is added to each variance.
    """
    a, b = (z * (z.square().sum(0) + 1e-5 * len(z)).rsqrt() for z in map(_centered, _batches(z1, z2)))
    return (1 - (a * b).sum(0)).square().sum() + _weighted("redundancy", redundancy, _off_diagonal(a, b))


def _batches(z1: Tensor, z2: Tensor) -> tuple[Tensor, Tensor]:
    z1, z2 = map(_collectives.all_gather, _arguments.pair(z1=z1, z2=z2))
    if len(z1) < 2:
        raise ValueError("`z1` and `z2` have one row, which has no variance; use a batch of two or more")
    return z1, z2


def _centered(z: Tensor) -> Tensor:
    z = z - z[0]  # exact for nearby values, so that the mean loses no digits to an offset
    return z - z.mean(0)


def _off_diagonal(a: Tensor, b: Tensor) -> Tensor:
    """The sum of squares of aᵀb off its diagonal, from the smaller of a [width, width] and a [rows, rows] matrix."""
    dtype = a.dtype
    a, b = a.double(), b.double()  # the diagonal is subtracted, and may be most of the sum
    total = (a.T @ b).square().sum() if a.shape[1] <= len(a) else ((a @ a.T) * (b @ b.T)).sum()
    return (total - (a * b).sum(0).square().sum()).to(dtype)


def _weighted(name: str, weight: Scalar, term: Tensor) -> Tensor:
    _arguments.one_number(name, weight)
    _checks.within(name, weight, 0)
    return (cast(weight, term) * term).reshape(())
