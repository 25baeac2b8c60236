"""A set of k Gaussians, as mixtures and hidden Markov models use it: checks, estimates, draws, and the E-step.

The shape of the covariances tells their kind: full [k, d, d], tied [1, d, d], diagonal [k, d] and
spherical [k, 1]. So three axes mean matrices, and two mean their diagonals.
"""

import math
from collections.abc import Iterator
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
_WIDEST_SINGULAR = 1000  # the most features at which a singular covariance matrix is left to the floor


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
    """A step must not call this, since one run would fail all. NaN passes, because it marks a failed run."""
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


def step_size(x: Tensor, k: int, kind: str) -> int:
    """About how many numbers a run works on at a time, at its start or in a step."""
    rows, d = x.shape
    return (3 * min(rows, 128) + 12 + 12 * d * (kind in ("full", "tied"))) * k * d + min(rows, 4096) * (d + k)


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


def log_peaks(gaussian: Gaussian) -> Tensor:
    """The log-density at the mean, for each covariance."""
    means, covariances = gaussian
    spreads = diagonal(cholesky(covariances)) if covariances.ndim == 3 else covariances.expand_as(means).sqrt()
    return -spreads.log().sum(1) - 0.5 * means.shape[1] * LOG_2PI


def precisions(gaussian: Gaussian) -> tuple[Tensor, Tensor]:
    """Σ⁻¹, and the log-density at the mean."""
    inverse, peaks = whitening(gaussian)
    return inverse.mT @ inverse if inverse.ndim == 3 else inverse.square(), peaks


def pool(kind: str, scatter: Tensor, counts: Tensor, sets: int = 1) -> tuple[Tensor, Tensor]:
    """The sum of squares behind each covariance of `kind`, and the number of its terms.

    The components may be several equal `sets`, one after another, each with its own tied covariance.
    """
    if kind == "tied" and sets > 1:
        scatter, counts = scatter.unflatten(0, (sets, -1)).sum(1), counts.view(sets, -1).sum(1)
    elif kind == "tied":
        scatter, counts = scatter.sum(0, keepdim=True), counts.sum(0, keepdim=True)
    elif kind == "spherical":
        scatter, counts = scatter.sum(1, keepdim=True), counts * scatter.shape[1]
    return scatter, each(counts, scatter)


def most_likely(kind: str, summary: Summary, floor: Tensor, sets: int = 1) -> Gaussian:
    """The maximum-likelihood estimate, with `floor` added to the variances."""
    counts, means, scatter = summary
    return Gaussian(means, torch.div(*pool(kind, plus_diagonal(scatter, counts[:, None] * floor), counts, sets)))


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


# An E-step makes two passes over the rows, for the log-densities and for the weighted moments. They come in two forms.
# `Centered` subtracts each mean from each row, and is right at any scale. `Expanded` multiplies out the square, so
# that each pass is one matrix product with features that all components and runs share. It is several times faster,
# but loses digits as (distance from the centre of the data / width)² grows.


class Moments(NamedTuple):
    """Σq, Σq·(x − a) and Σq·(x − a)(x − a)ᵀ for each component, about an anchor a. They add over rows."""

    counts: Tensor
    first: Tensor
    second: Tensor

    def moved(self, by: Tensor) -> "Moments":
        """The moments about the anchors a + `by`. If those are far nearer to the rows, the terms cancel."""
        counts, first, second = self.guarded()
        new = first - counts[:, None] * by
        return Moments(counts, new, second - outer(by, first, second) - outer(new, by, second))

    def guarded(self) -> "Moments":
        """With the squares raised by their rounding error, so that no variance comes out negative."""
        return self._replace(second=plus_diagonal(self.second, ROUNDING * diagonal(self.second)))

    def summary(self, anchors: Tensor) -> Summary:
        counts = self.counts + 1e-200  # a component with no rows stays at its anchor
        shift = self.first / counts[:, None]
        scatter = self.guarded().second - outer(self.first, shift, self.second)
        return Summary(counts, anchors + shift, 0.5 * (scatter + scatter.mT) if scatter.ndim == 3 else scatter)


class Centered:
    """`blocks` prepares the rows for `log_density`, [k, rows], and for `sums`, given responsibilities [k, rows]."""

    def __init__(self, gaussian: Gaussian) -> None:
        self.means, self.matrices = gaussian.means, gaussian.covariances.ndim == 3
        self.inverse, self.peaks = whitening(gaussian)
        self.rows = max(128, (1 << 17) // self.means.numel())

    def blocks(self, x: Tensor) -> Iterator[Tensor]:
        for block in x.split(self.rows):
            yield block.T.contiguous().double() - self.means[:, :, None]

    def log_density(self, gaps: Tensor) -> Tensor:
        whitened = self.inverse @ gaps if self.matrices else self.inverse[:, :, None] * gaps
        return self.peaks[:, None] - 0.5 * whitened.square().sum(1)

    def sums(self, gaps: Tensor, q: Tensor) -> Tensor:
        weighted = q[:, None, :] * gaps
        second = (weighted @ gaps.mT).flatten(1) if self.matrices else (weighted * gaps).sum(2)
        return torch.cat([q.sum(1, keepdim=True), weighted.sum(2), second], 1)

    def moments(self, sums: Tensor) -> Moments:
        """The moments about the means, from the total of `sums` over all blocks."""
        d = self.means.shape[1]
        second = sums[:, 1 + d :]
        return Moments(sums[:, 0], sums[:, 1 : 1 + d], second.reshape(-1, d, d) if self.matrices else second)


class OneByOne(Centered):
    """As `Centered`, for matrices of many features, outside `vmap` and traces.

    The components take turns, and each sums only the rows that it has a share in. In many dimensions those are few.
    """

    def __init__(self, gaussian: Gaussian) -> None:
        means, covariances = gaussian
        is_diagonal = covariances.count_nonzero() == diagonal(covariances).count_nonzero()  # as at the start
        super().__init__(Gaussian(means, diagonal(covariances) if is_diagonal else covariances))
        self.matrices, self.rows = True, max(1024, (1 << 17) // means.shape[1])

    def blocks(self, x: Tensor) -> Iterator[Tensor]:
        return map(Tensor.double, x.split(self.rows))

    def log_density(self, rows: Tensor) -> Tensor:
        half = rows.shape[1] // 2

        def distances(mean: Tensor, inverse: Tensor) -> Tensor:
            gaps = (rows - mean).T
            if inverse.ndim == 1:
                return inverse.square() @ gaps.square_()
            parts = inverse[:half, :half] @ gaps[:half], inverse[half:] @ gaps  # the rest of a triangle is zeros
            return parts[0].square_().sum(0) + parts[1].square_().sum(0)

        return self.peaks[:, None] - 0.5 * torch.stack([*map(distances, self.means, self.inverse)])

    def sums(self, rows: Tensor, q: Tensor) -> Tensor:
        def of_one(mean: Tensor, q: Tensor, matters: Tensor) -> Tensor:
            own = matters.nonzero()[:, 0]
            gaps = rows.index_select(0, own).sub_(mean)
            weighted = q[own, None] * gaps
            return torch.cat([q.sum(0, keepdim=True), weighted.sum(0), (weighted.T @ gaps).flatten()])

        return torch.stack([*map(of_one, self.means, q, q > 1e-9 * q.amax(1, keepdim=True))])


class Expanded:
    """As `Centered`, with products of the entries of z = (1, x − the centre of `x`) as features.

    For matrices they are zᵢ·zᵢ₊ₛ, around the end, for shifts s up to half the length of z. That gives every
    pair from a single multiplication. Otherwise they are z and z².
    """

    def __init__(self, gaussian: Gaussian, x: Tensor) -> None:
        # The centre comes from the rows, not from a run's state, so that under vmap the features stay shared.
        self.center, self.matrices = _center(x), gaussian.covariances.ndim == 3
        self.offsets = gaussian.means - self.center
        precision, peaks = precisions(gaussian)
        linear = (precision @ self.offsets[:, :, None])[:, :, 0] if self.matrices else precision * self.offsets
        top = torch.cat([peaks[:, None] - 0.5 * (linear * self.offsets).sum(1, keepdim=True), linear], 1)
        if self.matrices:
            size = top.shape[1]
            i = torch.arange(size, device=x.device)
            # For each place in z·zᵀ, the first feature that holds it or its mirror image.
            shifts = (i - i[:, None]) % size
            self.features = torch.minimum(shifts * size + i[:, None], shifts.T * size + i).flatten()
            rest = torch.nn.functional.pad(-0.5 * precision, (1, 0)).expand(len(top), -1, -1)
            form = torch.cat([top[:, None], rest], 1).flatten(1)  # the log-density is zᵀ·form·z
            self.coefficients = torch.zeros_like(form[:, : (size // 2 + 1) * size]).index_add(1, self.features, form)
        else:
            self.coefficients = torch.cat([top, -0.5 * precision], 1)
        self.rows = max(128, (1 << 19) // (self.coefficients.shape[1] + 2 * len(linear)))

    def blocks(self, x: Tensor) -> Iterator[Tensor]:
        for block in x.split(self.rows):
            gaps = block.T.contiguous().double() - self.center[:, None]
            ones, size = torch.ones_like(gaps[:1]), len(gaps) + 1
            if self.matrices:
                twice = torch.cat([ones, gaps, ones, gaps])
                shifted = twice.flatten().unfold(0, size * len(block), len(block))[: size // 2 + 1]
                yield (shifted * shifted[0]).view(-1, len(block))
            else:
                yield torch.cat([ones, gaps, gaps.square()])

    def log_density(self, features: Tensor) -> Tensor:
        return self.coefficients @ features

    def sums(self, features: Tensor, q: Tensor) -> Tensor:
        return q @ features.T

    def moments(self, sums: Tensor) -> Moments:
        """The moments about the means, from the total of `sums` over all blocks."""
        size = len(self.center) + 1
        if self.matrices:
            products = sums[:, self.features].unflatten(1, (size, size))
            sums, second = products[:, 0], products[:, 1:, 1:]
        else:
            second = sums[:, size:]
        return Moments(sums[:, 0], sums[:, 1:size], second).moved(self.offsets)


def passes(gaussian: Gaussian, x: Tensor, expand: bool) -> Centered | Expanded:
    return Expanded(gaussian, x) if expand else Centered(gaussian)


def fastest_passes(gaussian: Gaussian, x: Tensor, expand: bool) -> Centered | Expanded:
    """Outside `vmap` and traces. The pairs of many features pay only if many Gaussians share them."""
    wide = gaussian.covariances.ndim == 3 and x.shape[1] >= 32
    return OneByOne(gaussian) if wide and (len(gaussian.means) < 16 or not expand) else passes(gaussian, x, expand)


def expanding_pays(kind: str, x: Tensor) -> bool:
    """Few rows gain nothing, and the pairs of many features cost more than they save."""
    return len(x) >= 1000 and can_expand(kind, x)


def can_expand(kind: str, x: Tensor) -> bool:
    return x.shape[1] <= 100 or kind in ("diagonal", "spherical")


def expanding_is_accurate(gaussian: Gaussian, x: Tensor) -> bool:
    """Whether `Expanded` keeps five digits of every variance."""
    squares = diagonal(gaussian.covariances) + (gaussian.means - _center(x)).square()
    return bool((diagonal(precisions(gaussian)[0]) * squares).max() * ROUNDING < 1e-5)


def _center(x: Tensor) -> Tensor:
    return x[:: 1 + len(x) // 256].double().mean(0)
