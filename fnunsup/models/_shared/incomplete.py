"""The E-step of Gaussians on rows with missing values, which are integrated out (Ghahramani and Jordan, 1994).

With the precision P = Σ⁻¹, the missing values m of a row, given its known ones o, have the covariance C = (Pₘₘ)⁻¹ and
the mean μₘ − C·Pₘₒ·(xₒ − μₒ). The density of xₒ is that of the row completed by this mean, times √det(2π·C). So a row
costs the cube of its number of missing values, not of its known ones, and rows that lack equally many form a batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import cholesky, map_rows, sum_by
from fnunsup.models._shared.gaussians import LOG_2PI, Centered, Gaussian, Moments

_COMMON = 1 << 13  # rows × (missing values)², from which a pattern is worth a batch of its own
_WIDEST_SWEEP = 32  # the most missing values at which `_swept` beats LAPACK


class Group(NamedTuple):
    """Rows that lack equally many values."""

    rows: Tensor
    places: Tensor  # the columns that they lack: [missing, rows], or [missing, 1] if all lack the same


class Block(NamedTuple):
    """Some rows, as each Gaussian completes them."""

    rows: Tensor
    missing: Tensor  # [features, rows], 1 or 0
    gaps: Tensor  # from the means, [k, features, rows]
    volumes: Tensor  # log √det(2π·C), [k, rows]
    pairs: Tensor | None = None  # the place of each entry of C in a flattened matrix of all features
    covariances: Tensor | None = None  # C, [k, missing, missing, rows or 1]


def groups_of(x: Tensor) -> list[Group]:
    if _checks.plain(x).shape != x.shape:
        raise ValueError("rows with NaN cannot be mapped over by vmap; pass them all as one matrix")
    missing, d = x.isnan(), x.shape[1]
    # A hash of each pattern, with its count in the high bits. A clash would only cost time.
    codes = torch.from_numpy((1 << 44) + np.random.default_rng(0).integers((1 << 44) // d, size=d)).to(x.device)
    hashes = map_rows(lambda block: (block * codes).sum(1), missing, (1 << 17) // d)
    counts, (_, patterns, sizes) = hashes >> 44, hashes.unique(return_inverse=True, return_counts=True)
    labels, order = torch.where(sizes[patterns] * counts**2 >= _COMMON, d + 1 + patterns, counts).sort(stable=True)

    def group(rows: Tensor) -> Group:
        places = missing[rows].nonzero()[:, 1].view(len(rows), int(counts[rows[0]])).T
        return Group(rows, (places[:, :1] if (places == places[:, :1]).all() else places).contiguous())

    return [*map(group, order.split(labels.unique_consecutive(return_counts=True)[1].tolist()))]


class Marginal:
    """As `Centered`, for rows with NaN. Its blocks come in any order. `groups` are the `groups_of` the rows."""

    def __init__(self, gaussian: Gaussian, groups: list[Group] | None = None) -> None:
        self.complete, self.groups = Centered(gaussian), groups
        inverse = self.complete.inverse
        self.precisions = inverse.mT @ inverse if self.complete.matrices else inverse.square()

    def blocks(self, x: Tensor) -> Iterator[Block]:
        k, d = self.complete.means.shape
        if not self.complete.matrices:
            for rows in torch.arange(len(x), device=x.device).split(self.complete.rows):
                missing, gaps = self._known(x, rows)
                yield Block(rows, missing, gaps, 0.5 * (LOG_2PI - self.precisions.log()) @ missing)
            return
        for rows, places in self.groups or groups_of(x):
            shared = places.shape[1] == 1
            numbers = k * (d if shared else d + len(places) ** 2)  # of a row
            size = max((1 << 18) // numbers, min(128, (1 << 21) // numbers), 1)
            for i in range(0, len(rows), size):
                yield self._completed(x, rows[i : i + size], places if shared else places[:, i : i + size])

    def log_density(self, block: Block) -> Tensor:
        """Of the known values. With none it is exactly 0."""
        return (self.complete.log_density(block.gaps) + block.volumes) * (1 - block.missing.amin(0))

    def entropies(self, block: Block) -> Tensor:
        """Of each row's missing values under each Gaussian, [k, rows]."""
        return block.volumes + 0.5 * block.missing.sum(0)

    def sums(self, block: Block, q: Tensor) -> Tensor:
        """Those of the completed rows, of C, and of the missing values in each column."""
        (k, d), unknown = self.complete.means.shape, q @ block.missing.T
        if not self.complete.matrices:
            doubt = unknown / self.precisions
        elif block.pairs is None or block.covariances is None:
            doubt = q.new_zeros(k, d * d)
        else:
            shares = q.sum(1, keepdim=True) if block.covariances.shape[3] == 1 else q
            doubt = sum_by(block.pairs, (block.covariances * shares[:, None, None]).reshape(k, -1).T, d * d).T
        return torch.cat([self.complete.sums(block.gaps, q), doubt, unknown], 1)

    def parts(self, sums: Tensor) -> tuple[Moments, Tensor, Tensor]:
        """From the total of `sums`: the moments of the completed rows, Σq·C, and Σq of each column's missing values."""
        d, size = self.complete.means.shape[1], self.precisions[0].numel()
        completed, doubt, unknown = sums.split([1 + d + size, size, d], 1)
        moments = self.complete.moments(completed)
        return moments, doubt.reshape_as(moments.second), unknown

    def moments(self, sums: Tensor) -> Moments:
        """The expected moments about the means."""
        moments, doubt, _ = self.parts(sums)
        return moments._replace(second=moments.second + doubt)

    def _known(self, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where values are missing, and the gaps from the means, which are 0 there."""
        values = x.index_select(0, rows).T.contiguous().double()
        missing = values.isnan().double()
        return missing, (values.nan_to_num(0) - self.complete.means[:, :, None]).mul_(1 - missing)

    def _completed(self, x: Tensor, rows: Tensor, places: Tensor) -> Block:
        (missing, gaps), m, d = self._known(x, rows), len(places), x.shape[1]
        if not m:
            return Block(rows, missing, gaps, torch.zeros_like(gaps[:, 0]))
        index, pairs = places.expand(len(gaps), m, len(rows)), (places[:, None] * d + places).flatten()
        matrices = self.precisions.flatten(1).gather(1, pairs.expand(len(self.precisions), -1)).unflatten(1, (m, m, -1))
        pulls = (self.precisions @ gaps).gather(1, index)
        many = m <= _WIDEST_SWEEP and places.shape[1] > 1 and len(rows) * len(gaps) >= 64
        solve = _swept if many and x.is_cpu and _checks.untransformed(pulls) else _factored
        covariances, log_dets, shifts = solve(matrices, pulls)
        volumes = (0.5 * (m * LOG_2PI - log_dets)).expand(len(gaps), len(rows))
        return Block(rows, missing, gaps.scatter(1, index, -shifts), volumes, pairs, covariances)


def filled_from_neighbors(z: Tensor, donors: int) -> Tensor:
    """A rough guess for each NaN in centred rows, from the three nearest of about `donors` rows.

    The mean of the column would put the rows between the clusters, where k-means would then put centres.
    """
    pool = z[:: max(1, len(z) // donors)]
    has, values = (~pool.isnan()).double(), pool.nan_to_num(0)
    lacks = (1 - has) @ (2 * z.square().nanmean(0).nan_to_num(0))  # as much as a random value would be off

    def filled(block: Tensor) -> Tensor:
        known, own = ~block.isnan(), block.nan_to_num(0)
        costs = own.square() @ has.T - 2 * own @ values.T + known.double() @ values.square().T + lacks
        near = (costs <= costs.topk(min(3, len(pool)), largest=False).values[:, -1:]).double()
        return torch.where(known, block, near @ values / (near @ has).clamp(min=1))

    return map_rows(filled, z, (1 << 17) // len(pool))


# Both give A⁻¹, log det A and A⁻¹·b, for A of shape [k or 1, m, m, rows or 1] and b of shape [k, m, rows]. Neither
# multiplies b by the finished inverse, which would lose all digits where columns nearly determine each other.


def _factored(matrices: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    factors = cholesky(matrices.movedim(3, 1))
    roots = torch.linalg.solve_triangular(factors, torch.eye(b.shape[1], dtype=b.dtype, device=b.device), upper=False)
    columns = b.unflatten(2, (matrices.shape[3], -1)).transpose(1, 2)
    solutions = (roots.mT @ (roots @ columns)).transpose(1, 2).flatten(2)
    return (roots.mT @ roots).movedim(1, 3), 2 * factors.diagonal(dim1=2, dim2=3).log().sum(2), solutions


def _swept(matrices: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By the sweep operator (Goodnight, 1979), in place and on all matrices at once. LAPACK takes one at a time."""
    pivots = torch.empty_like(matrices[:, 0])
    for j in range(b.shape[1]):
        column = matrices[:, j].clone()
        pivots[:, j] = column[:, j]
        column[:, j] = -1
        scaled, solved = column / pivots[:, j, None], b[:, j, None].clone()
        matrices.addcmul_(column[:, :, None], scaled[:, None], value=-1)
        matrices[:, j] = matrices[:, :, j] = scaled
        b[:, j] = 0
        b.addcmul_(scaled, solved, value=-1)
    return matrices.neg_(), pivots.log_().sum(1), b
