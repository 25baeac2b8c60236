"""A set of k Gaussians, as mixtures and hidden Markov models use it: shapes, estimates and draws.

The shape of the covariances tells their kind: full [k, d, d], tied [1, d, d], diagonal [k, d] and
spherical [k, 1]. So three axes mean matrices, and two mean their diagonals.
"""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import cholesky
from fnunsup._sizes import check_room
from fnunsup.random import Key

LOG_2PI = math.log(2 * math.pi)
# The share of a sum of squares that is added to it, so that rounding cannot make a variance negative.
ROUNDING = 1e-13
RIDGE = 1e-7  # the share of a column's local variance below which a Gaussian may have collapsed
_WIDEST_SINGULAR = 1000  # features


class Gaussian(NamedTuple):
    means: Float[Tensor, "k features"]
    covariances: Float[Tensor, "#k features features"] | Float[Tensor, "k #features"]


class Summary(NamedTuple):
    """Of the rows that each component takes: their number, their mean, and their sum of squares about it."""

    counts: Tensor
    means: Tensor
    scatter: Tensor


def kind_of(covariance: Any) -> str:
    kind = "diagonal" if covariance == "diag" else covariance
    _checks.choice("covariance", kind, _shapes(1, 1))
    return kind


def check_shapes(gaussian: Gaussian, k: int, kind: str | None = None) -> None:
    means, covariances = (tuple(x.shape) for x in gaussian)
    if len(means) != 2 or means[0] != k:
        raise ValueError(f"`means` must be [{k}, features], not {means}")
    allowed = {name: shape for name, shape in _shapes(k, means[1]).items() if kind in (None, name)}
    if covariances not in allowed.values():
        raise ValueError(f"`covariances` has shape {covariances}; give it the shape of its kind, {allowed}")


def check_covariances(covariances: Tensor) -> None:
    """For the functions that users call, not for steps, where a run must fail alone. NaN passes, as a failed run."""
    values = covariances.detach()
    wrong = (diagonal(values) <= 0).any()
    if values.ndim == 3:
        spreads = diagonal(values).sqrt()
        lopsided = (values - values.mT).abs() > 1e-4 * outer(spreads, spreads, values)
        wrong = wrong | lopsided.any() | (cholesky(values).isnan().any() & values.isfinite().all())
    if _checks.anywhere(wrong):
        raise ValueError(
            "`covariances` must be symmetric and positive definite, or positive variances; "
            "for a Cholesky factor L, pass L @ L.mT"
        )


def check_size(x: Tensor, k: int, kind: str, count: str, *, regularized: bool) -> None:
    """Refuse to fit `k` Gaussians that cannot work. `count` is the argument that sets `k`."""
    rows, d = x.shape
    matrices = {"full": 12 * k, "tied": 6 * (k + 1)}.get(kind, 0)  # at the peak of a step
    blocks = (3 * min(rows, 128) + 12) * k * d
    what = f"a fit with `{count}` = {k:,} and {kind} covariances of {d:,} features"
    fewer = f"lower `{count}`, or reduce the features with pca first"
    check_room(blocks, x.device, what, fewer)
    check_room(blocks + matrices * d * d, x.device, what, 'pass covariance="diagonal", or reduce the features with pca')
    if not regularized and d > _WIDEST_SINGULAR:
        check_enough_rows(x, kind)


def check_enough_rows(x: Tensor, kind: str, otherwise: str = "reduce the features with pca") -> None:
    rows, features = x.shape
    if kind in ("full", "tied") and rows <= features:
        raise ValueError(
            f"{rows:,} rows cannot determine a {kind} `covariance` of {features:,} features; "
            f'pass covariance="diagonal", or {otherwise}'
        )


def _shapes(k: int, d: int) -> dict[str, tuple[int, ...]]:
    return {"full": (k, d, d), "tied": (1, d, d), "diagonal": (k, d), "spherical": (k, 1)}


def free_parameters(gaussian: Gaussian) -> int:
    means, covariances = gaussian
    d = means.shape[1]
    return means.numel() + (len(covariances) * d * (d + 1) // 2 if covariances.ndim == 3 else covariances.numel())


def as_matrices(gaussian: Gaussian) -> Float[Tensor, "k features features"]:
    means, covariances = gaussian
    if covariances.ndim == 3:
        return covariances.expand(len(means), -1, -1)
    k, d = means.shape
    check_room(k * d * d, means.device, f"a {d:,} × {d:,} matrix for each component", "use the variances in `params`")
    return torch.diag_embed(covariances.expand_as(means))


def diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=1, dim2=2) if x.ndim == 3 else x


def plus_diagonal(x: Tensor, values: Tensor) -> Tensor:
    return x + (torch.diag_embed(values) if x.ndim == 3 else values)


def outer(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """a·bᵀ for each component, or its diagonal, to match `like`."""
    return a[:, :, None] * b[:, None, :] if like.ndim == 3 else a * b


def each(values: Tensor, like: Tensor) -> Tensor:
    """One value for each component, ready to broadcast over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def whitening(gaussian: Gaussian) -> tuple[Tensor, Tensor]:
    """W with WᵀW = Σ⁻¹, and the log-density at the mean."""
    means, covariances = gaussian
    d = means.shape[1]
    if covariances.ndim == 3:
        identity = torch.eye(d, dtype=means.dtype, device=means.device)
        inverse = torch.linalg.solve_triangular(cholesky(covariances), identity, upper=False)
    else:
        inverse = covariances.expand_as(means).rsqrt()
    return inverse, diagonal(inverse).log().sum(1) - 0.5 * d * LOG_2PI


def precisions(gaussian: Gaussian) -> tuple[Tensor, Tensor]:
    """Σ⁻¹, and the log-density at the mean."""
    inverse, peaks = whitening(gaussian)
    return inverse.mT @ inverse if inverse.ndim == 3 else inverse.square(), peaks


def pool(kind: str, scatter: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of squares behind each covariance of `kind`, and the number of its terms."""
    if kind == "tied":
        scatter, counts = scatter.sum(0, keepdim=True), counts.sum(0, keepdim=True)
    elif kind == "spherical":
        scatter, counts = scatter.sum(1, keepdim=True), counts * scatter.shape[1]
    return scatter, each(counts, scatter)


def most_likely(kind: str, summary: Summary, floor: Tensor) -> Gaussian:
    """The maximum-likelihood estimate, with `floor` added to the variances."""
    counts, means, scatter = summary
    return Gaussian(means, torch.div(*pool(kind, plus_diagonal(scatter, counts[:, None] * floor), counts)))


def total_log_density(gaussian: Gaussian, summary: Summary) -> Tensor:
    """Σₖ Σᵢ qᵢₖ·log N(xᵢ | μₖ, Σₖ), for the responsibilities q behind `summary`."""
    counts, means, scatter = summary
    precision, peaks = precisions(gaussian)
    gaps = means - gaussian.means
    return (counts * peaks).sum() - 0.5 * (precision * (scatter + outer(counts[:, None] * gaps, gaps, scatter))).sum()


def draw(gaussian: Gaussian, key: Key, components: Tensor) -> Tensor:
    """A row from each of the listed components."""
    means, covariances = gaussian
    noise = random.normal(key, (len(components), means.shape[1]), dtype=means.dtype)
    if covariances.ndim == 2:
        return means[components] + covariances.sqrt()[components] * noise
    draws = means[components]
    for i, factor in enumerate(cholesky(covariances).expand(len(means), -1, -1)):
        draws = draws + (components == i)[:, None] * (noise @ factor.T)
    return draws
