"""What EM takes from the data before its first step: the scales of the columns, and a starting point."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import objectives, random
from fnunsup._numerics import concatenated
from fnunsup.data.rows import column_moments
from fnunsup.models import kmeans
from fnunsup.models._gaussians import Gaussian, pool
from fnunsup.random import Key


class Scales(NamedTuple):
    """Of each column. `local` is a variance that the gaps between clusters, and outliers, do not inflate."""

    mean: Tensor
    variances: Tensor
    local: Tensor
    constant: Tensor


def measure(x: Tensor) -> Scales:
    mean, variances = column_moments(x)
    # A constant column borrows the least variance of the others, so that the ridge is never zero.
    constant = variances == 0
    least = torch.where(constant, torch.inf, variances).min()
    variances = torch.where(constant, torch.where(least.isfinite(), least, 1), variances)
    return Scales(mean, variances, torch.minimum(variances, _densest_variance(x)), constant)


def _densest_variance(x: Tensor) -> Tensor:
    """That of a Gaussian whose peak is as high as the densest hundredth of the column, ties apart."""
    values = _some_rows(random.key(0, device=x.device), x, 2048).sort(0).values
    span = min(len(values) - 1, max(8, len(values) // 100))
    widths = values[span:] - values[: len(values) - span]
    narrowest = torch.where(widths > 0, widths, torch.inf).amin(0)
    return (narrowest * len(values) / max(span, 1)).square() / (2 * math.pi)


def seed(key: Key, x: Tensor, k: int, kind: str, scales: Scales) -> Gaussian:
    """The means of k-means cells, all with the variances within those cells.

    Two coins keep restarts unlike. One measures distance in the units of the data, which suits pixels, or
    in each column's own scale, which suits columns in unlike units. The other leaves the k-means++ seeds
    where they are, or moves them by some steps of Lloyd's algorithm.
    """
    rows_key, coins_key, seeds_key = random.split(key, 3)
    own_scales, refine = random.bernoulli(coins_key, shape=2)
    units = torch.where(own_scales, scales.local, scales.local.mean()).sqrt()
    z = (_some_rows(rows_key, x, max(4096, 20 * k)) - scales.mean) / units
    means = centers = kmeans.plus_plus(seeds_key, z, k).centers
    for _ in range(10):
        centers = torch.where(refine, means, centers)
        labels = objectives.nearest_center(centers, z)
        sums, sizes = _cell_totals(labels, z, k)
        means = (centers + sums) / (1 + sizes)  # an empty cell stays put
    variances = ((z - means[labels]).square().mean(0) * units**2 + 1e-3 * scales.local).expand(k, -1)
    scatter = torch.diag_embed(variances) if kind in ("full", "tied") else variances
    return Gaussian(scales.mean + means * units, torch.div(*pool(kind, scatter, torch.ones_like(means[:, 0]))))


def _cell_totals(labels: Tensor, z: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The sum and the number of the rows in each cell."""
    cells = torch.arange(k, device=z.device).split(max(1, (1 << 22) // len(z)))
    members = ((labels == some[:, None]).double() for some in cells)
    return concatenated(((own @ z, own.sum(1, keepdim=True)) for own in members), k)


def _some_rows(key: Key, x: Tensor, most: int) -> Tensor:
    return (x if len(x) <= most else x[random.randint(key, most, 0, len(x))]).double()
