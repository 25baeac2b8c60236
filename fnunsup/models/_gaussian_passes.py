"""The two passes of EM over the rows, log-densities and weighted moments, in two forms.

`Centered` subtracts each mean from each row, and is right at any scale. `Expanded` multiplies out the
square, so that each pass is one matrix product with features that all components and runs share. It is
several times faster, but loses digits as (distance from the centre of the data / width)² grows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup.models._gaussians import ROUNDING, Gaussian, Summary, diagonal, outer, plus_diagonal, precisions, whitening


class Moments(NamedTuple):
    """Σq, Σq·(x − a) and Σq·(x − a)(x − a)ᵀ for each component, about an anchor a. They add over rows."""

    counts: Tensor
    first: Tensor
    second: Tensor

    def moved(self, by: Tensor) -> "Moments":
        """About the anchors a + `by`. Those may be far nearer to the rows, and then the terms cancel."""
        counts, first, second = self.guarded()
        new = first - counts[:, None] * by
        return Moments(counts, new, second - outer(by, first, second) - outer(new, by, second))

    def guarded(self) -> "Moments":
        return self._replace(second=plus_diagonal(self.second, ROUNDING * diagonal(self.second)))

    def summary(self, anchors: Tensor) -> Summary:
        counts = self.counts + 1e-200  # a component with no rows stays at its anchor
        shift = self.first / counts[:, None]
        scatter = self.guarded().second - outer(self.first, shift, self.second)
        return Summary(counts, anchors + shift, 0.5 * (scatter + scatter.mT) if scatter.ndim == 3 else scatter)


class Centered:
    """`blocks` prepares rows for `log_density`, [k, rows], and for `sums`. Those add up to the input of `moments`."""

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
        """About the means."""
        d = self.means.shape[1]
        second = sums[:, 1 + d :]
        return Moments(sums[:, 0], sums[:, 1 : 1 + d], second.reshape(-1, d, d) if self.matrices else second)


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
        """About the means."""
        size = len(self.center) + 1
        if self.matrices:
            products = sums[:, self.features].unflatten(1, (size, size))
            sums, second = products[:, 0], products[:, 1:, 1:]
        else:
            second = sums[:, size:]
        return Moments(sums[:, 0], sums[:, 1:size], second).moved(self.offsets)


def passes(gaussian: Gaussian, x: Tensor, expand: bool) -> Centered | Expanded:
    return Expanded(gaussian, x) if expand else Centered(gaussian)


def expanding_pays(kind: str, x: Tensor) -> bool:
    """Few rows gain nothing, and the pairs of many features cost more than they save."""
    return len(x) >= 1000 and (x.shape[1] <= 100 or kind in ("diagonal", "spherical"))


def expanding_is_accurate(gaussian: Gaussian, x: Tensor) -> bool:
    """Whether `Expanded` keeps five digits of every variance."""
    squares = diagonal(gaussian.covariances) + (gaussian.means - _center(x)).square()
    return bool((diagonal(precisions(gaussian)[0]) * squares).max() * ROUNDING < 1e-5)


def _center(x: Tensor) -> Tensor:
    return x[:: 1 + len(x) // 256].double().mean(0)
