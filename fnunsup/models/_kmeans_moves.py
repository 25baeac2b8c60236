"""The moves of k-means other than to the mean: repair of empty clusters, and splits followed by merges."""

import math

import torch
from torch import Tensor

from fnunsup import _checks, _collectives
from fnunsup._numerics import sum_by
from fnunsup.models._kmeans_seeding import new_centers
from fnunsup.models._kmeans_tally import Tally, farthest, tally
from fnunsup.random import Key
from fnunsup.train.stopping import plateau

# The search ends after four proposals in a row that fail to lower J by this share.
SEARCH_STOP = plateau("j", "min", tol=1e-4, patience=4, relative=True)
_NEIGHBOURS = 3  # that a centre may merge with
_STEPS_SPLIT, _STEPS_MERGED = 4, 3  # of Lloyd's algorithm, to let a proposal settle


def repaired(centers: Tensor, x: Tensor, own: Tally, empty: Tensor) -> tuple[Tensor, Tally]:
    """Each `empty` centre moves to one of the rows farthest from their centres, and takes it from its cluster."""
    if _checks.readable() and not _checks.plain(empty).any():
        return centers, own  # as the rest would, but sooner
    rows, donors = farthest(centers, x, empty.any())
    points, donors = _of_all_ranks(centers, x[rows].double(), donors)
    turn = (empty.cumsum(0) - 1).clamp(min=0)
    points, donors, moves = points[turn], donors[turn].clamp(min=0), (empty & (donors[turn] >= 0))[:, None]
    taken = moves.double()
    counts = own.counts + (taken - sum_by(donors, taken, len(centers)))[:, 0]
    pulls = own.pulls - sum_by(donors, taken * (points - centers[donors]), len(centers))
    return torch.where(moves, points, centers), Tally(counts, pulls, own.cost)


def _of_all_ranks(centers: Tensor, points: Tensor, donors: Tensor) -> tuple[Tensor, Tensor]:
    """The k farthest rows and their labels, of those that each rank has found in its slice."""
    if not _collectives.is_shared():
        return points, donors
    k = len(centers)
    with _collectives.resized(lambda rows: k):
        points, donors = _collectives.all_gather(points), _collectives.all_gather(donors)
    distances = torch.where(donors >= 0, (points - centers[donors.clamp(min=0)]).square().sum(1), -1)
    best = distances.argsort(stable=True, descending=True)[:k]
    return points[best], donors[best]


def pulled(centers: Tensor, pulls: Tensor, weights: Tensor) -> Tensor:
    """`centers + pulls / weights`. A centre with no weight stays put."""
    weights = weights[:, None]
    return torch.where(weights > 0, centers + pulls / torch.where(weights > 0, weights, 1), centers)


def proposal(key: Key, centers: Tensor, x: Tensor) -> Tensor:
    """Add about √k centres where rows are served worst, then merge as many pairs where that costs least."""
    k = len(centers)
    drawn = new_centers(key, x, centers, math.isqrt(k))
    # The draws come from a sample, which can miss a rare cluster. This row comes from all of them.
    stray = x[farthest(centers, x, torch.ones((), dtype=torch.bool, device=x.device))[0][:1]]
    more, counts = _settled(torch.cat([centers, drawn.double(), stray.double()]), x, _STEPS_SPLIT)
    return _settled(_merged(more, counts, k), x, _STEPS_MERGED)[0]


def _settled(centers: Tensor, x: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    for _ in range(steps):
        counts, pulls, _ = tally(centers, x)
        centers = pulled(centers, pulls, counts)
    return centers, counts


def _merged(centers: Tensor, counts: Tensor, k: int) -> Tensor:
    """Down to `k` centres, each time merging the neighbours that raise J least, as in Ward's linkage."""
    index, near = torch.arange(len(centers), device=centers.device), min(len(centers), _NEIGHBOURS + 1)
    fixed = centers.detach()
    neighbours = [
        torch.cdist(block, fixed, compute_mode="donot_use_mm_for_euclid_dist").topk(near, largest=False).indices
        for block in fixed.split(256)
    ]
    pairs = torch.stack([index.repeat_interleave(near), torch.cat(neighbours).flatten()])
    gone = torch.zeros_like(index)
    for _ in range(len(centers) - k):
        sizes, gaps = counts[pairs], centers[pairs[1]] - centers[pairs[0]]
        shares = sizes[1] / sizes.sum(0).clamp(min=1)
        best = torch.where(pairs[0] == pairs[1], math.inf, sizes[0] * shares * gaps.square().sum(1)).argmin()[None]
        kept, lost = pairs[:, best]
        centers = torch.where((index == kept)[:, None], centers + shares[best] * gaps[best], centers)
        counts = torch.where(index == kept, counts + counts[lost], counts)
        pairs, gone = torch.where(pairs == lost, kept, pairs), gone + (index == lost)
    return centers[gone.argsort(stable=True)[:k]]
