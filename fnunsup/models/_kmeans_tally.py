"""What a k-means step needs from the rows, in one pass for all runs and in memory that does not grow with rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fnunsup import _distances
from fnunsup._numerics import sum_by
from fnunsup._operators import over_runs
from fnunsup.objectives import nearest_center
from fnunsup.train.backends import cpu


class Tally(NamedTuple):
    """In float64. A cluster's mean is its centre plus `pulls / counts`."""

    counts: Tensor  # [k]
    pulls: Tensor  # [k, features]: Σ (x − c) over each centre's rows
    cost: Tensor  # J


def tally(centers: Tensor, x: Tensor) -> Tally:
    # Under vmap an autograd.Function costs a millisecond, which the training loop need not pay.
    differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return Tally(*(_DifferentiableTally.apply if differentiated else _tally)(x, centers.double()))


def farthest(centers: Tensor, x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the k rows that are farthest from their centres, in that order, and their labels.

    The label is −1 where no row is left off a centre. Unless `wanted`, all are, and there is no pass.
    """
    rows, labels = _farthest(x, centers.double(), wanted)
    return rows, labels


@cpu.fast_products()
def _tally_all(x: Tensor, centers: Tensor) -> list[Tensor]:
    counts, pulls, cost = (result.zero_() for result in _tally_shapes(x, centers))
    _, runs, k, _ = centers.shape
    sizes, sums = torch.zeros_like(counts), torch.zeros_like(pulls)  # of the rows that can be added up as shifted
    for block in _distances.nearest_blocks(x, centers):
        for pairs, gaps in _distances.differences(block, centers):
            clusters = (pairs[0] * runs + pairs[1]) * k + block.labels[pairs]
            pulls += sum_by(clusters, gaps, counts.numel()).view_as(pulls)
            counts += clusters.bincount(minlength=counts.numel()).view_as(counts)
            block.distances[pairs] = gaps.square_().sum(1)
            block.labels[pairs] = k  # a spare label, since these are done
        new_sizes, new_sums = _sums_by_label(block.shifted, block.labels, k + 1)
        sizes += new_sizes[:, :, :k]
        sums += new_sums[:, :, :k]
        cost += block.distances.sum(2)
    origin, weights, biases = block.frame
    shifted = centers - origin[:, None]
    # Rounding a centre errs alike for all its rows. Left in J, that would hide the small gains near convergence.
    bias_errors, weight_errors = shifted.square().sum(3) - biases[..., 0], 2 * shifted + weights.view_as(sums)
    rounding = sizes * bias_errors - (sums * weight_errors).sum(3)
    cost += torch.where(sizes > 0, rounding, 0).sum(2)
    return [counts + sizes, pulls + (sums - sizes[..., None] * shifted), cost]


def _sums_by_label(shifted: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each run's number and sum of rows with each label. It reads a row once for each run, whatever the `count`."""
    sets, runs, rows = labels.shape
    if labels.is_cpu:  # NumPy sorts short integers by radix, ten times as fast as torch does at this length
        order = torch.from_numpy(labels.numpy().astype(np.min_scalar_type(count)).argsort(kind="stable"))
    else:
        order = labels.argsort(stable=True)
    if sets > 1:
        order += rows * torch.arange(sets, device=labels.device)[:, None, None]
    firsts = torch.arange(0, sets * runs * count, count, device=labels.device).view(sets, runs, 1)
    sizes = (labels + firsts).flatten().bincount(minlength=sets * runs * count)
    # A long float32 sum drifts, so each is cut into pieces, which hold about one number for each row.
    pieces = max(1, rows // (count * max(32, shifted.shape[2])))
    starts = (sizes.cumsum(0) - sizes)[:, None] + sizes[:, None] * torch.arange(pieces, device=sizes.device) // pieces
    sums = torch.nn.functional.embedding_bag(order.flatten(), shifted.flatten(0, 1), starts.flatten(), mode="sum")
    sums = sums.view(sets, runs, count, pieces, -1)
    return sizes.view(sets, runs, count), sums.double().sum(3) if pieces > 1 else sums[:, :, :, 0]


def _tally_shapes(x: Tensor, centers: Tensor) -> list[Tensor]:
    return [centers.new_empty(centers.shape[:axes]) for axes in (3, 4, 2)]


def _farthest_all(x: Tensor, centers: Tensor, wanted: Tensor) -> list[Tensor]:
    rows, labels = (result.zero_() for result in _farthest_shapes(x, centers, wanted))
    largest, start = centers.new_zeros(rows.shape), 0
    for block in _distances.nearest_blocks(x, centers) if wanted.any() else ():
        for pairs, gaps in _distances.differences(block, centers):
            block.distances[pairs] = gaps.square_().sum(1)
        index = torch.arange(start, start := start + block.x.shape[1], device=x.device).expand_as(block.labels)
        largest, order = torch.cat([largest, block.distances], 2).sort(stable=True, descending=True)
        largest, order = largest[..., : rows.shape[2]], order[..., : rows.shape[2]]
        rows, labels = (torch.cat(both, 2).gather(2, order) for both in ((rows, index), (labels, block.labels)))
    return [rows, torch.where(wanted[..., None] & (largest > 0), labels, -1)]


def _farthest_shapes(x: Tensor, centers: Tensor, wanted: Tensor) -> list[Tensor]:
    return [centers.new_empty(centers.shape[:3], dtype=torch.int64) for _ in range(2)]


_tally = over_runs("kmeans_tally", _tally_all, _tally_shapes)
_farthest = over_runs("kmeans_farthest", _farthest_all, _farthest_shapes)


class _DifferentiableTally(torch.autograd.Function):
    """The labels are constant almost everywhere, and with them fixed the tally is a function of x − c."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, centers: Tensor) -> tuple[Tensor, ...]:
        return tuple(_tally(x, centers))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor, by_pulls: Tensor, by_cost: Tensor) -> tuple[Tensor | None, Tensor]:
        x, centers = ctx.saved_tensors
        labels = nearest_center(centers, x)
        by_gaps = by_pulls[labels] + 2 * by_cost * (x - centers[labels])
        return by_gaps.to(x.dtype) if x.is_floating_point() else None, -sum_by(labels, by_gaps, len(centers))

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor | None, of_centers: Tensor) -> tuple[Tensor, ...]:
        x, centers = ctx.saved_tensors
        labels = nearest_center(centers, x)
        of_gaps = (0 if of_x is None else of_x) - of_centers[labels]
        of_cost = 2 * (of_gaps * (x - centers[labels])).sum()
        return torch.zeros_like(centers[:, 0]), sum_by(labels, of_gaps, len(centers)), of_cost
