"""Distances between the distributions behind two sets of rows.

`x` is the reference, such as real data, and `y` the set to judge; their sizes may differ. Results are float64 and
have no gradient. Each works under `vmap`, and takes the rows in blocks.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import centered_blocks, concatenated, running_sum
from fnunsup.data.rows import column_moments, mean_about
from fnunsup.metrics._arguments import checked, nan_for_failed_runs
from fnunsup.metrics.distances import TILE, pairwise_distances
from fnunsup.objectives.discrepancy import Bandwidth, radial_kernel
from fnunsup.random import Key


@_columns.matched("x", "y")
@nan_for_failed_runs
def frechet_distance(x: Any, y: Any) -> Float[Tensor, ""]:
    """‖μx − μy‖² + tr(Σx + Σy − 2·(Σx·Σy)^½), with covariances over n − 1 (Dowson and Landau, 1982).

    It is the squared 2-Wasserstein distance between Gaussians fitted to the sets, and is FID only on Inception's
    features. The covariances may be singular. Its bias grows as the sets shrink, so compare sets of one size.

    >>> round(frechet_distance(torch.tensor([[0.0], [2.0]]), torch.tensor([[2.0], [6.0]])).item(), 9)
    11.0
    """
    x, y = checked(2, x=x, y=y)
    origin = x[0].double()
    (x_mean, a), (y_mean, b) = _gaussian(x, origin), _gaussian(y, origin)
    a, b = (torch.nn.functional.pad(root, (0, 0, 0, max(len(a), len(b)) - len(root))) for root in (a, b))
    # The trace is the least ‖a − rotation·b‖². That needs no root of an eigenvalue near 0, and is never negative.
    left, _, right = torch.linalg.svd(a @ b.T)
    return (x_mean - y_mean).square().sum() + (a - left @ right @ b).square().sum()


@_columns.matched("x", "y")
@nan_for_failed_runs
def kernel_distance(x: Any, y: Any, *, standardize: bool = True) -> Float[Tensor, ""]:
    """The unbiased squared MMD with the kernel (a·b / features + 1)³ (Bińkowski et al., 2018), over all pairs.

    That kernel depends on the origin and the units, so both sets are first shifted and scaled to give `x` mean 0 and
    mean square 1. With `standardize=False` on Inception's features it is KID. It can be a little below 0.
    """
    x, y = checked(2, x=x, y=y)
    origin, scale = x.new_zeros(x.shape[1], dtype=torch.float64), x.new_ones((), dtype=torch.float64)
    if standardize:
        origin, variances = column_moments(x)
        scale = variances.mean().sqrt()
        _check_spread(scale, "standardize=False")

    def cubic(a: Tensor, b: Tensor) -> Tensor:
        s = ((a - origin) / scale) @ ((b - origin) / scale).T / x.shape[1]
        return s * (3 + s * (3 + s))  # without the constant, which cancels

    return _squared_mmd(cubic, x, y, unbiased=True)


@_columns.matched("x", "y")
@nan_for_failed_runs
def mmd(
    x: Any, y: Any, bandwidth: Bandwidth | None = None, *, kernel: str = "gaussian", unbiased: bool = True
) -> Float[Tensor, ""]:
    """The squared maximum mean discrepancy, as `fu.objectives.mmd` defines it, for sets of any size.

    The default `bandwidth` is the median distance between unequal rows of `x` (of 1,024 of them, if it has more). It
    does not depend on `y`, so all sets that are judged against one `x` meet the same kernel.
    """
    x, y = checked(1 + unbiased, x=x, y=y)
    similarity = radial_kernel(kernel, _median_distance(x) if bandwidth is None else bandwidth)
    return _squared_mmd(lambda a, b: similarity(pairwise_distances(a, b, squared=True)), x, y, unbiased)


@_columns.matched("x", "y")
@nan_for_failed_runs
def sliced_wasserstein(key: Key, x: Any, y: Any, *, projections: int = 256, p: float = 2) -> Float[Tensor, ""]:
    """The p-th root of the mean of Wₚᵖ over random directions (Rabin et al., 2011), in the units of the data.

    Along each direction the transport is exact, whatever the two sizes. Use one key for all sets that you compare.

    Args:
        x, y: Two sets of rows with the same columns.
        projections: The number of random directions.
        p: The order of the Wasserstein distance.
    """
    x, y = checked(1, x=x, y=y)
    _checks.count("projections", projections)
    _checks.within("p", p, 1, 1e6)
    key, origin, n, m = random.checked(key).to(x.device), x[0].double(), len(x), len(y)
    # Both quantile functions are flat between these levels, which are in units of 1 / (n·m).
    levels = torch.cat([torch.arange(n + 1, device=x.device) * m, torch.arange(m, device=x.device) * n]).sort().values
    starts, log_widths = levels[:-1], (levels.diff().double() / (n * m)).log()

    def log_costs(keys: Key) -> Tensor:
        directions = torch.func.vmap(lambda key: random.normal(key, x.shape[1], dtype=torch.float64))(keys)
        directions = directions / directions.norm(dim=1, keepdim=True)
        a, b = (
            concatenated((directions @ block.T for block in centered_blocks(rows, origin)), len(rows), 1).sort().values
            for rows in (x, y)
        )
        return (p * (a[:, starts // m] - b[:, starts // n]).abs().log() + log_widths).logsumexp(1)

    blocks = random.split(key, projections).split(max(1, (1 << 21) // (n + m + x.shape[1])))
    logs = concatenated(map(log_costs, blocks), projections)
    return ((logs.logsumexp(0) - math.log(projections)) / p).exp()  # in logs, as a power can overflow


def _gaussian(x: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
    """The mean less `origin`, and a factor R of the covariance RᵀR, with no more rows than `x` has rows or columns."""
    mean = mean_about(x, origin)
    root = mean[None][:0]
    for block in x.split(max(4 * x.shape[1], (1 << 20) // x.shape[1])):
        root = torch.linalg.qr(torch.cat([root, block.double() - origin - mean]), mode="r").R
    return mean, root / math.sqrt(len(x) - 1)


def _squared_mmd(kernel: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, unbiased: bool) -> Tensor:
    def sums_among(rows: Tensor) -> Iterator[Tensor]:
        tiles = rows.split(TILE)
        for i, tile in enumerate(tiles):
            a = tile.double()
            own = kernel(a, a)
            yield own.sum() - unbiased * own.diagonal().sum()
            yield from (2 * kernel(a, b.double()).sum() for b in tiles[:i])

    among_x, among_y = (running_sum(sums_among(rows)) / (len(rows) * (len(rows) - unbiased)) for rows in (x, y))
    across = running_sum(kernel(a.double(), b.double()).sum() for a in x.split(TILE) for b in y.split(TILE))
    return among_x + among_y - 2 * across / (len(x) * len(y))


def _median_distance(x: Tensor) -> Tensor:
    # Drawn with a fixed key: every n-th row could be all of one class.
    rows = x[random.permutation(random.key(0x6D6D64, device=x.device), len(x))[:TILE]]
    distances = pairwise_distances(rows.double()).flatten()
    median = torch.where(distances > 0, distances, torch.nan).nanmedian(0).values
    _check_spread(median, "a `bandwidth`")
    return median


def _check_spread(scale: Tensor, remedy: str) -> None:
    if _checks.anywhere(~(scale > 0)):
        raise ValueError(f"the rows of `x` are all equal, so they give the kernel no scale; pass {remedy}")
