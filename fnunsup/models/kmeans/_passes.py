"""The passes over the rows: one for all runs, in memory that does not grow with the rows.

The `x` of an operator's kernel is [sets, rows, features]. Its other arguments are [sets, runs, ...], where the runs of
a set share its data.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fnunsup import _checks, _distances, objectives
from fnunsup._numerics import row_slices, sum_by
from fnunsup._operators import over_runs
from fnunsup.train.backends import cpu

Nearest: TypeAlias = Iterable[tuple[Tensor, Tensor]]  # for each block of rows, their squared distances and labels


class Statistics(NamedTuple):
    """In float64. A cluster's mean is its centre plus `residuals / counts`."""

    counts: Tensor  # [k]
    residuals: Tensor  # [k, features]: Σ (x − c) over each centre's rows
    cost: Tensor  # J


def moved(centers: Tensor, residuals: Tensor, weights: Tensor) -> Tensor:
    """`centers + residuals / weights`. A centre with no weight stays put."""
    weights = weights[..., None]
    if _checks.untransformed(centers, residuals, weights):  # the same in one pass
        return torch.addcdiv(centers, residuals, torch.where(weights > 0, weights, torch.inf))
    return torch.where(weights > 0, centers + residuals / torch.where(weights > 0, weights, 1), centers)


def statistics(centers: Tensor, x: Tensor) -> Statistics:
    # Under vmap an autograd.Function costs a millisecond, which the training loop need not pay.
    differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return Statistics(*(_DifferentiableStatistics.apply if differentiated else _statistics_op)(x, centers.double()))


@cpu.fast_products()
def statistics_all(x: Tensor, centers: Tensor) -> list[Tensor]:
    counts, residuals, cost = (result.zero_() for result in _statistics_shapes(x, centers))
    _, runs, k, _ = centers.shape
    sizes, sums = torch.zeros_like(counts), torch.zeros_like(residuals)  # of the rows that can be added up as shifted
    for block in _distances.nearest_blocks(x, centers):
        for pairs, gaps in _distances.differences(block, centers):
            clusters = (pairs[0] * runs + pairs[1]) * k + block.labels[pairs]
            residuals += sum_by(clusters, gaps, counts.numel()).view_as(residuals)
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
    bias_errors, weight_errors = shifted.square().sum(3) - biases[..., 0], 2 * shifted + weights
    rounding = sizes * bias_errors - (sums * weight_errors).sum(3)
    cost += torch.where(sizes > 0, rounding, 0).sum(2)
    return [counts + sizes, residuals + (sums - sizes[..., None] * shifted), cost]


def weighted_statistics(x: Tensor, weights: Tensor, centers: Tensor) -> Statistics:
    """Those of one run, [k, features], by float64 differences."""
    own = [result[0, 0].zero_() for result in _statistics_shapes(x, centers[None, None])]
    labels = objectives.nearest_center(centers, x)
    for rows in row_slices(len(x), max(len(centers), (1 << 17) * _distances.device_scale(x) // x.shape[1])):
        gaps = x[rows].double() - centers[labels[rows]]
        own[0] += sum_by(labels[rows], weights[rows], len(centers))
        own[1] += sum_by(labels[rows], pulls := weights[rows, None] * gaps, len(centers))
        own[2] += pulls.mul_(gaps).sum()
    return Statistics(*own)


def _statistics_shapes(x: Tensor, centers: Tensor) -> list[Tensor]:
    return [centers.new_empty(centers.shape[:axes]) for axes in (3, 4, 2)]


# The names of operators are part of what a checkpoint is recognised by.
_statistics_op = over_runs("kmeans_tally", statistics_all, _statistics_shapes)


def stable_order(labels: Tensor, count: int) -> Tensor:
    """The stable `argsort` of labels below `count`."""
    if labels.is_cpu:  # NumPy sorts short integers by radix, ten times as fast as torch does at this length
        return torch.from_numpy(labels.numpy().astype(np.min_scalar_type(count)).argsort(kind="stable"))
    return labels.argsort(stable=True)


def _sums_by_label(shifted: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each run's number and sum of rows with each label. It reads a row once for each run, whatever the `count`."""
    sets, runs, rows = labels.shape
    order = stable_order(labels, count)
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


class _DifferentiableStatistics(torch.autograd.Function):
    """The labels are constant almost everywhere, and with them fixed the statistics are a function of x − c."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, centers: Tensor) -> tuple[Tensor, ...]:
        return tuple(_statistics_op(x, centers))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, _: Tensor, by_residuals: Tensor, by_cost: Tensor) -> tuple[Tensor | None, Tensor]:
        x, centers = ctx.saved_tensors
        labels = objectives.nearest_center(centers, x)
        by_gaps = by_residuals[labels] + 2 * by_cost * (x - centers[labels])
        return by_gaps.to(x.dtype) if x.is_floating_point() else None, -sum_by(labels, by_gaps, len(centers))

    @staticmethod
    def jvp(ctx: Any, of_x: Tensor | None, of_centers: Tensor) -> tuple[Tensor, ...]:
        x, centers = ctx.saved_tensors
        labels = objectives.nearest_center(centers, x)
        of_gaps = (0 if of_x is None else of_x) - of_centers[labels]
        of_cost = 2 * (of_gaps * (x - centers[labels])).sum()
        return torch.zeros_like(centers[:, 0]), sum_by(labels, of_gaps, len(centers)), of_cost


def farthest(centers: Tensor, x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the k rows that are farthest from their centres, in that order, and their labels.

    A label is −1 if the row lies on its centre. Unless `wanted`, there is no pass, and all labels are −1.
    """
    rows, labels = _farthest_op(x, centers.double(), wanted)
    return rows, labels


def _farthest_all(x: Tensor, centers: Tensor, wanted: Tensor) -> list[Tensor]:
    blocks = exact_blocks(x, centers) if wanted.any() else ()
    rows, labels = farthest_of(((block.distances, block.labels) for block in blocks), centers)
    return [rows, torch.where(wanted[..., None], labels, -1)]


def farthest_of(nearest: Nearest, centers: Tensor) -> tuple[Tensor, Tensor]:
    """`farthest`, from the distances and labels. They may have the same leading axes as `centers`."""
    largest, k, start = centers.new_zeros(centers.shape[:-1]), centers.shape[-2], 0
    rows, labels = largest.long(), largest.long()
    for distances, own in nearest:
        index = torch.arange(start, start := start + own.shape[-1], device=own.device).expand_as(own)
        largest, order = torch.cat([largest, distances], -1).sort(stable=True, descending=True)
        largest, order = largest[..., :k], order[..., :k]
        rows, labels = (torch.cat(both, -1).gather(-1, order) for both in ((rows, index), (labels, own)))
    return rows, torch.where(largest > 0, labels, -1)


def _farthest_shapes(x: Tensor, centers: Tensor, wanted: Tensor) -> list[Tensor]:
    return [centers.new_empty(centers.shape[:3], dtype=torch.int64) for _ in range(2)]


_farthest_op = over_runs("kmeans_farthest", _farthest_all, _farthest_shapes)


def exact_blocks(x: Tensor, centers: Tensor) -> Iterator[_distances.Block]:
    """Blocks of rows with their nearest centres, in which the distances that cancelled have been taken again."""
    for block in _distances.nearest_blocks(x, centers):
        for pairs, gaps in _distances.differences(block, centers):
            block.distances[pairs] = gaps.square_().sum(1)
        yield block


def nearest(x: Tensor, centers: Tensor) -> Nearest:
    """For the rows, [rows, features], and the centres of one run."""
    return ((block.distances[0, 0], block.labels[0, 0]) for block in exact_blocks(x[None], centers[None, None]))
