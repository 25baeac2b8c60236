"""The proposals of the split-merge search."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fnunsup import _distances, random
from fnunsup._numerics import row_blocks, sum_by
from fnunsup._operators import per_run
from fnunsup.models.kmeans import _sphere
from fnunsup.models.kmeans._passes import Nearest, Statistics, moved, nearest
from fnunsup.models.kmeans._sparse import Rows, SparseRows
from fnunsup.random import Key

_NEIGHBOURS = 3  # that a centre may merge with
_STEPS_SPLIT, _STEPS_MERGED = 4, 3  # of Lloyd's algorithm, to let a proposal settle
_OVERSHOOT = 1.8  # any factor below 2 lowers J, and centres that have far to go get there sooner
_NUDGE = 0.1  # of the way from a centre to a row
_TINY = np.finfo(float).tiny  # in place of the weight of an empty cluster


def proposal(
    centers: Tensor, x: Rows, drawn: list[Tensor], tally: Callable[[Tensor], Statistics], spherical: bool
) -> Tensor:
    """Add a centre for each of the `drawn` rows, then merge as many pairs where that costs least."""
    rows, labels = drawn
    # A centre on a row wins an outlying group. One beside the row's centre halves the cluster, even in many dimensions.
    shares = torch.where(torch.arange(len(rows), device=x.device) % 2 == 0, 1, _NUDGE).to(centers.dtype)
    new = torch.lerp(centers[labels], x[rows].double(), shares[:, None])
    more, counts = _settled(torch.cat([centers, new]), tally, _STEPS_SPLIT, spherical)
    return _settled(_merged(more, counts, len(centers), isinstance(x, SparseRows)), tally, _STEPS_MERGED, spherical)[0]


def _settled(
    centers: Tensor, tally: Callable[[Tensor], Statistics], steps: int, spherical: bool
) -> tuple[Tensor, Tensor]:
    if spherical:
        centers = _sphere.directions(centers, centers[:1])[0]
    for left in reversed(range(steps)):
        counts, residuals, _ = tally(centers)
        if spherical:  # a cluster then weighs as much as the sum of its rows is long
            means = moved(centers, residuals, counts)
            ahead, lengths = _sphere.directions(means, centers)
            centers = _sphere.directions(centers.lerp(ahead, _OVERSHOOT), centers)[0] if left else ahead
            counts = counts * lengths
        else:
            centers = moved(centers, residuals * _OVERSHOOT if left else residuals, counts)
    return centers, counts


def draw(key: Key, centers: Tensor, x: Tensor, count: int) -> list[Tensor]:
    """`draw_from` the rows `x`, as an operator."""
    return _draw_op(x.detach(), centers.detach(), key, centers.detach()[:count, 0])


def draw_from(key: Key, blocks: Nearest, count: int, weights: Tensor | None = None) -> list[Tensor]:
    """The indices and labels of the farthest row, and of `count` that are drawn by what they add to J."""
    nothing = torch.empty(0, dtype=torch.int64, device=key.device)
    kept: list[tuple[Tensor, ...]] = [(nothing.double(), nothing, nothing)] * 2  # scores, indices and labels
    start = 0
    for distances, labels in blocks:
        # The first of exponential clocks to ring are a draw without replacement (Efraimidis and Spirakis).
        waits = random.uniform(random.fold_in(key, start), len(labels), dtype=torch.float64).log_().neg_()
        index = torch.arange(start, start := start + len(labels), device=key.device)
        rates = distances if weights is None else distances * weights[index]
        for i, (scores, most) in enumerate([(distances, 1), (rates / waits, count)]):
            both = [torch.cat(own) for own in zip(kept[i], (scores, index, labels), strict=True)]
            top = both[0].topk(min(most, start)).indices
            kept[i] = tuple(own[top] for own in both)
    return [torch.cat(own) for own in zip(*kept, strict=True)][1:]


def _draw(x: Tensor, centers: Tensor, key: Key, places: Tensor) -> list[Tensor]:
    return draw_from(key, nearest(x, centers), len(places))


def _draw_shapes(x: Tensor, centers: Tensor, key: Key, places: Tensor) -> list[Tensor]:
    return [places.new_empty(len(places) + 1, dtype=torch.int64) for _ in range(2)]


_draw_op = per_run("kmeans_splits", _draw, _draw_shapes, what="the choice of clusters to split")


def _merged(centers: Tensor, counts: Tensor, k: int, wide: bool = False) -> Tensor:
    """Down to `k` centres, each the mean of those that it stands for."""
    groups, kept = _ward_op(_in_their_span(centers) if wide else centers.detach(), counts.detach(), counts.detach()[:k])
    residuals = sum_by(groups, counts[:, None] * (centers - centers[kept][groups]), k)
    return moved(centers[kept], residuals, sum_by(groups, counts, k))


def _in_their_span(centers: Tensor) -> Tensor:
    """Points at the same distances from each other, with no more coordinates than there are points."""
    if centers.shape[1] < 4 * len(centers):
        return centers
    gaps = centers - centers[0]
    values, vectors = torch.linalg.eigh(gaps @ gaps.T)
    return vectors * values.clamp_(min=0).sqrt_()


def _ward(centers: Tensor, counts: Tensor, places: Tensor) -> list[Tensor]:
    """Each centre's group and a centre of each group, from merging the neighbours that raise J least, as Ward does.

    There are as many groups as `places`. A centre that is left keeps its index if it can, so that few labels change.
    """
    total, k, near = len(centers), len(places), min(len(centers), _NEIGHBOURS + 1)
    blocks = row_blocks(centers, (1 << 18) * centers.shape[1] // total)
    neighbours = [_distances.squared_tile(block, centers).topk(near, largest=False).indices for block in blocks]
    left, right = np.arange(total).repeat(near), torch.cat(neighbours).flatten().cpu().numpy()
    means, sizes, groups = centers.cpu().numpy().copy(), counts.cpu().numpy().copy(), np.arange(total)

    def rises(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        values = sizes[a] * sizes[b] / np.maximum(sizes[a] + sizes[b], _TINY) * np.square(means[a] - means[b]).sum(1)
        return np.where(a == b, math.inf, np.fmin(values, np.finfo(float).max))

    with np.errstate(all="ignore"):  # a run that has failed must fail alone
        costs = rises(left, right)
        for _ in range(total - k):
            best = costs.argmin()
            kept, lost = sorted((left[best], right[best]))
            sizes[kept] += sizes[lost]
            means[kept] += sizes[lost] / max(sizes[kept], _TINY) * (means[lost] - means[kept])
            for own in left, right, groups:
                own[own == lost] = kept
            touched = np.flatnonzero((left == kept) | (right == kept))
            costs[touched] = rises(left[touched], right[touched])
    index, is_left = np.arange(total), groups == np.arange(total)
    vacant, moving = np.flatnonzero(~is_left[:k]), k + np.flatnonzero(is_left[k:])
    index[vacant], index[moving] = moving, vacant
    return [torch.as_tensor(own, device=centers.device) for own in (index[groups], index[:k].copy())]


def _ward_shapes(centers: Tensor, counts: Tensor, places: Tensor) -> list[Tensor]:
    return [own.new_empty(own.shape, dtype=torch.int64) for own in (counts, places)]


_ward_op = per_run("kmeans_merges", _ward, _ward_shapes, what="the choice of clusters to merge")
