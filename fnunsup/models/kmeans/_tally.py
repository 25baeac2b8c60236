"""The statistics of step after step on the same rows, for which only the rows that change cluster are added up."""

import contextlib
import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fnunsup import _distances
from fnunsup._numerics import float_dtype, row_slices
from fnunsup.models.kmeans._passes import Statistics, stable_order, statistics_all
from fnunsup.train.backends import cpu

_KEPT_ELEMENTS = 1 << 23  # of data that is small enough to keep in the form that the product takes
_KEPT_LABELS = 1 << 25  # of all runs; with more, each pass starts afresh
_LARGE_PRODUCT = 1 << 22  # multiplications, from which oneDNN repays its setting up
_WIDE = 128  # features, from which adding up rows in float64 would take as long as labelling them


class Tally:
    """Remembers each run's labels, and the float64 sum of each cluster's rows. Any centres may follow any others.

    If it is `coarse`, the rows that move together are first added up in float32, and that rounding stays in the sums.
    """

    def __init__(self, x: Tensor, runs: int, k: int) -> None:
        self.x, self._origin = x, _distances.origin_of(x[None], float_dtype(x))
        self._zero, self._is_shifted = self._origin[0].double(), bool(self._origin.any())
        # Only the labels come from the product, and close calls are checked, so float32 does for any data.
        self._dtype = torch.float32 if _distances.exact_products(x.device) else torch.float64
        small = x.numel() <= _KEPT_ELEMENTS
        copied = not small and (self._is_shifted or x.dtype != self._dtype or not x.is_contiguous())
        self._block_size = _distances.block_size(x[None], runs, copied=copied)
        self._labels: list[Tensor] = []  # [runs, rows] for each block, as floats
        self._sums = self._zero.new_zeros(runs, k, x.shape[1] + 1)  # the last column counts the rows
        self._norms = x.new_empty(1, 1, len(x) if len(x) <= _KEPT_LABELS else 0, dtype=self._dtype)
        self._squares = 0.0
        for own in row_slices(self._norms.shape[2], self._piece_size()):
            norms = _distances.squared_norms(self._widened(x[own])[None, :, :-1])
            self._norms[..., own] = norms
            self._squares += float(norms.sum())
        self._rows = _distances.with_ones(next(self._shifted(len(x))), runs * k) if small else None
        self._wide_rows = self._widened(x) if 4 * x.numel() <= _KEPT_ELEMENTS else None
        self.coarse = self._wide_rows is None and x.shape[1] >= _WIDE and float_dtype(x) == self._dtype == torch.float32
        self._least = self._squares * 2.0 ** (-8 if self.coarse else -20)  # a lower J has lost too many digits

    def __call__(self, centers: Tensor) -> Statistics:
        """`centers` is [runs, k, features] in float64, and the results have that first axis too."""
        runs, k, _ = centers.shape
        if runs * len(self.x) > _KEPT_LABELS:
            return Statistics(*(own[0] for own in statistics_all(self.x[None], centers[None])))
        if (more := k - self._sums.shape[1]) > 0:
            self._sums = torch.nn.functional.pad(self._sums, (0, 0, 0, more))
        with cpu.fast_products() if runs * k * self.x.numel() > _LARGE_PRODUCT else contextlib.nullcontext():
            self._relabel(centers)
        sums, counts, shifted = self._sums[:, :k, :-1], self._sums[:, :k, -1].clone(), centers - self._zero
        residuals = torch.addcmul(sums, counts.unsqueeze(2), shifted, value=-1)
        result = Statistics(counts, residuals, self._squares - (sums + residuals).mul_(shifted).sum((1, 2)))
        if cancelled := [run for run, j in enumerate(result.cost.tolist()) if not j > self._least]:
            for own, exact in zip(result, statistics_all(self.x[None], centers[None, cancelled]), strict=True):
                own[cancelled] = exact[0]
        return result

    def split(self, *groups: list[int]) -> list["Tally"]:
        """A tally for each group of runs. They take over the labels, so this one is spent."""
        order, parts, end = [run for runs in groups for run in runs], [], 0
        for labels in self._labels:
            labels[: len(order)] = labels[order]
        for runs in groups:
            own, rows = copy.copy(self), slice(end, end := end + len(runs))
            own._labels, own._sums = [labels[rows] for labels in self._labels], self._sums[runs]
            parts.append(own)
        return parts

    def _relabel(self, centers: Tensor) -> None:
        k, first = centers.shape[1], not self._labels
        frame = _distances.frame_of(centers[None], self._origin, self._dtype)
        blocks = row_slices(len(self.x), self._block_size)
        if first:  # before any block is copied: labels kept amid those copies would break up the heap
            self._labels = [self._norms.new_full((len(centers), len(self.x[own])), math.nan) for own in blocks]
        shifted = self._shifted(self._block_size) if self._rows is None else self._rows.split(self._block_size, 1)
        for own, before, rows in zip(blocks, self._labels, shifted, strict=True):
            # A close call must not look like a label from a time when there were more centres.
            labels = _distances.screen(frame, rows, self._norms[..., own])[1][0].clamp_(-0.5, k - 0.5)
            if not len(changed := _distances.where("not_equal", labels, before)):
                continue
            run = changed // labels.shape[1]
            row, new = changed.sub(run, alpha=labels.shape[1]), labels.take(changed)
            if len(tied := _distances.where("not_equal", new, new.floor())):
                pairs = torch.zeros_like(tied), run[tied], row[tied]
                new[tied] = _distances.settled(self.x[None, own], centers[None], *pairs, rescreen=True).to(new.dtype)
            run *= self._sums.shape[1]
            into, out_of = new.long().add_(run), None if first else before.take(changed).long().add_(run)
            before.put_(changed, new)
            if len(tied) and out_of is not None:
                # A close call that stays where it was must not leave its rounding in the sums, step after step.
                moves = _distances.where("not_equal", into, out_of)
                row, into, out_of = row[moves], into[moves], out_of[moves]
            if self.coarse:
                self._move_together(rows[0], row, into, out_of)
            else:
                self._move(own, row, into, out_of)

    def _move(self, block: slice, rows: Tensor, into: Tensor, out_of: Tensor | None) -> None:
        """Move these `rows` of a block between clusters, which are numbered through all runs."""
        sums, source = self._sums.flatten(0, 1), (self.x if self._wide_rows is None else self._wide_rows)[block]
        for own in row_slices(len(rows), self._piece_size()):
            values = source.index_select(0, rows[own])
            values = self._widened(values) if self._wide_rows is None else values
            _add(sums, into[own], values)
            if out_of is not None:
                _add(sums, out_of[own], values.neg_())

    def _move_together(self, shifted: Tensor, rows: Tensor, into: Tensor, out_of: Tensor | None) -> None:
        """One bag for each cluster, with the rows that join it and, negated, those that leave it."""
        sums, joining = self._sums.flatten(0, 1), len(rows)
        clusters = into if out_of is None else torch.cat([into, out_of])
        sizes, order = clusters.bincount(minlength=len(sums)), stable_order(clusters, len(sums))
        signs = None if out_of is None else torch.where(order < joining, 1.0, -1.0).to(shifted.dtype)
        rows = (rows if out_of is None else rows.repeat(2)).index_select(0, order)
        bags = torch.nn.functional.embedding_bag(
            rows, shifted, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=signs
        )
        sums[:, :-1].add_(bags[:, : self.x.shape[1]])
        sums[:, -1].add_(sizes if out_of is None else 2 * into.bincount(minlength=len(sums)) - sizes)

    def _piece_size(self) -> int:
        return max(1, (1 << (17 if self.x.is_cpu else 24)) // self.x.shape[1])

    def _shifted(self, size: int) -> Iterator[Tensor]:
        return _distances.shifted_blocks(self.x[None], self._origin, self._dtype, size)

    def _widened(self, rows: Tensor) -> Tensor:
        """Shifted in float64, with a column of ones."""
        wide = self._zero.new_empty(len(rows), rows.shape[1] + 1)
        values, wide[:, -1] = wide[:, :-1].copy_(rows), 1
        if self._is_shifted:
            values -= self._zero
        return wide


def _add(sums: Tensor, labels: Tensor, values: Tensor) -> None:
    """As `sum_by` does, but in place, so that the cost does not grow with the number of sums."""
    if sums.is_cpu:
        sums.scatter_add_(0, labels[:, None].expand_as(values), values)
    else:
        sums.index_put_((labels,), values, accumulate=True)
