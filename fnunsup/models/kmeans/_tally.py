"""The statistics of step after step on the same rows, for which only the rows that change cluster are added up."""

import abc
import contextlib
import copy
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from fnunsup import _distances, tree
from fnunsup._numerics import float_dtype, row_slices
from fnunsup.models.kmeans._passes import (
    Nearest,
    Statistics,
    nearest,
    stable_order,
    statistics_all,
    weighted_statistics,
)
from fnunsup.models.kmeans._sparse import Rows, SparseRows
from fnunsup.train.backends import cpu

_KEPT_ELEMENTS = 1 << 23  # of data that is small enough to keep in the form that the product takes
_KEPT_LABELS = 1 << 25  # of all runs; with more, each pass starts afresh
_LARGE_PRODUCT = 1 << 22  # multiplications, from which oneDNN repays its setting up
_WIDE = 128  # features, from which adding up rows in float64 would take as long as labelling them
_LIGHT = 2.0**-20  # a sum that has shrunk to this share of its terms has lost too many digits


class Tally(abc.ABC):
    """Remembers each run's labels, and the float64 sum of each cluster's rows. Any centres may follow any others."""

    coarse = False  # whether the sums hold the rounding of float32

    def __init__(self, x: Rows, runs: int, k: int, weights: Tensor | None) -> None:
        self.x, self.weights = x, weights
        self._labels: list[Tensor] = []  # [runs, rows] for each block
        # The last column has the weight of the rows, or their number.
        self._sums = torch.zeros(runs, k, x.shape[1] + 1, dtype=torch.float64, device=x.device)
        self._heaviest = self._sums[..., -1].clone()  # that each cluster has been

    @abc.abstractmethod
    def __call__(self, centers: Tensor) -> Statistics:
        """`centers` is [runs, k, features] in float64, and the results have that first axis too."""

    @abc.abstractmethod
    def nearest(self, centers: Tensor) -> Nearest:
        """For the centres of one run."""

    def gains(self, centers: Tensor, means: Tensor, own: Statistics) -> Tensor:
        """What each run takes off J by moving its `centers` to the `means` of their rows."""
        return (means - centers).mul_(own.residuals).sum((1, 2))

    def cleaned(self, centers: Tensor, before: Tensor) -> Tensor:
        """The final `centers` of a run, whose last step started from `before`."""
        return centers

    def split(self, *groups: list[int]) -> list["Tally"]:
        """A tally for each group of runs. They take over the labels, so this one is spent."""
        order, parts, end = [run for runs in groups for run in runs], [], 0
        for labels in self._labels:
            labels[: len(order)] = labels[order]
        for runs in groups:
            own, rows = copy.copy(self), slice(end, end := end + len(runs))
            own._labels, own._sums = [labels[rows] for labels in self._labels], self._sums[runs]
            own._heaviest = self._heaviest[runs]
            parts.append(own)
        return parts

    def _update(self, k: int, relabel: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """The counts and sums of `k` clusters, after `relabel` has moved rows between them."""
        if (more := k - self._sums.shape[1]) > 0:
            self._sums, self._heaviest = pad(self._sums, (0, 0, 0, more)), pad(self._heaviest, (0, more))
        relabel()
        if self.weights is not None:
            # Rows that leave a cluster leave their rounding, which must neither swamp the rest nor pass for a row.
            self._sums[:, k:], self._heaviest[:, k:] = 0, 0
            if (self._sums[..., -1] < _LIGHT * self._heaviest).any():
                self._labels, self._sums, self._heaviest = [], self._sums.zero_(), self._heaviest.zero_()
                relabel()
            self._heaviest = self._heaviest.maximum(self._sums[..., -1])
        return self._sums[:, :k, -1].clone(), self._sums[:, :k, :-1]


class DenseTally(Tally):
    """If it is `coarse`, the rows that move together are first added up in float32."""

    x: Tensor

    def __init__(self, x: Tensor, runs: int, k: int, weights: Tensor | None = None) -> None:
        super().__init__(x, runs, k, weights)
        self._origin = _distances.origin_of(x[None], float_dtype(x))
        self._zero, self._is_shifted = self._origin[0].double(), bool(self._origin.any())
        # Only the labels come from the product, and close calls are checked, so float32 does for any data.
        self._dtype = torch.float32 if _distances.exact_products(x.device) else torch.float64
        small = x.numel() <= _KEPT_ELEMENTS
        copied = not small and (self._is_shifted or x.dtype != self._dtype or not x.is_contiguous())
        self._block_size = _distances.block_size(x[None], runs, copied=copied)
        self._norms = x.new_empty(1, 1, len(x) if len(x) <= _KEPT_LABELS else 0, dtype=self._dtype)
        self._squares = 0.0
        for own in row_slices(self._norms.shape[2], self._piece_size()):
            norms = _distances.squared_norms(self._widened(x[own])[None, :, :-1])
            self._norms[..., own] = norms
            self._squares += float(norms.sum() if weights is None else norms @ weights[own])
        self._rows = _distances.with_ones(next(self._shifted(len(x))), runs * k) if small else None
        self._wide_rows = self._widened(x) if 4 * x.numel() <= _KEPT_ELEMENTS else None
        wide = self._wide_rows is None and x.shape[1] >= _WIDE
        self.coarse = wide and weights is None and float_dtype(x) == self._dtype == torch.float32
        self._least = self._squares * (2.0**-8 if self.coarse else _LIGHT)  # a lower J has lost too many digits

    def __call__(self, centers: Tensor) -> Statistics:
        runs, k, _ = centers.shape
        if runs * len(self.x) > _KEPT_LABELS:
            return self._afresh(centers)
        with cpu.fast_products() if runs * k * self.x.numel() > _LARGE_PRODUCT else contextlib.nullcontext():
            counts, sums = self._update(k, lambda: self._relabel(centers))
        shifted = centers - self._zero
        residuals = torch.addcmul(sums, counts.unsqueeze(2), shifted, value=-1)
        result = Statistics(counts, residuals, self._squares - (sums + residuals).mul_(shifted).sum((1, 2)))
        if cancelled := [run for run, j in enumerate(result.cost.tolist()) if not j > self._least]:
            for own, exact in zip(result, self._afresh(centers[cancelled]), strict=True):
                own[cancelled] = exact
        return result

    def nearest(self, centers: Tensor) -> Nearest:
        return nearest(self.x, centers)

    def _afresh(self, centers: Tensor) -> Statistics:
        if self.weights is None:
            return Statistics(*(own[0] for own in statistics_all(self.x[None], centers[None])))
        return tree.stack([weighted_statistics(self.x, self.weights, own) for own in centers])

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
            if self.weights is not None:
                values *= self.weights[block][rows[own], None]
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
        bags = embedding_bag(rows, shifted, sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=signs)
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


class SparseTally(Tally):
    """Its work on the centres costs as much as that on the rows, so it makes few passes over them."""

    x: SparseRows

    def __init__(self, x: SparseRows, runs: int, k: int, weights: Tensor | None = None) -> None:
        super().__init__(x, runs, k, weights)
        self._squares = self._total(x.norms)

    def __call__(self, centers: Tensor) -> Statistics:
        sizes = torch.linalg.vector_norm(centers, dim=2).square_()
        labels = self.x.labels(centers, sizes)
        counts, sums = self._update(centers.shape[1], lambda: self._move_to(labels))
        residuals = torch.addcmul(sums, counts.unsqueeze(2), centers, value=-1)
        pulls = torch.stack([own.flatten() @ other.flatten() for own, other in zip(centers, residuals, strict=True)])
        cost = self._squares - (counts * sizes).sum(1) - 2 * pulls
        for run, j in enumerate(cost.tolist()):
            if not j > _LIGHT * self._squares:  # it has lost too many digits
                cost[run] = self._total(self.x.nearest(centers[run], labels[run])[0])
        return Statistics(counts, residuals, cost)

    def nearest(self, centers: Tensor) -> Nearest:
        return [self.x.nearest(centers)]

    def gains(self, centers: Tensor, means: Tensor, own: Statistics) -> Tensor:
        return (torch.linalg.vector_norm(own.residuals, dim=2).square_() / own.counts).sum(1)

    def cleaned(self, centers: Tensor, before: Tensor) -> Tensor:
        """Exact zeros in the columns that only rows which have left a cluster had."""
        labels = self.x.labels(before[None])[0]
        kept = (labels.bincount(minlength=len(centers)) == 0).repeat_interleave(centers.shape[1])
        return centers.where(kept.index_fill_(0, self.x.spots(labels), True).view_as(centers), 0)

    def _total(self, values: Tensor) -> float:
        return float(values.sum() if self.weights is None else values @ self.weights)

    def _move_to(self, labels: Tensor) -> None:
        for run, (sums, own) in enumerate(zip(self._sums, labels, strict=True)):
            changed = _distances.where("not_equal", own, self._labels[0][run]) if self._labels else own
            if 4 * len(changed) > len(own):  # adding up all rows is then less work
                self._add_rows(sums.zero_(), slice(None), slice(None), [own])
            elif len(changed):
                self._add_rows(sums, changed, self.x.places(changed)[0], [own, self._labels[0][run]])
        self._labels = [labels]

    def _add_rows(self, sums: Tensor, rows: Tensor | slice, places: Tensor | slice, labels: list[Tensor]) -> None:
        """Add these `rows` to the clusters of the first `labels`, and take them from those of any second."""
        lengths, columns, values = self.x.lengths[rows], self.x.columns[places], self.x.values[places]
        weights = values.new_ones(len(lengths)) if self.weights is None else self.weights[rows]
        if self.weights is not None:
            values = values * weights.repeat_interleave(lengths)
        for leaving, own in enumerate(labels):
            firsts = own[rows] * sums.shape[1]
            _add(sums.view(-1), firsts.repeat_interleave(lengths).add_(columns), -values if leaving else values)
            _add(sums.view(-1), firsts + self.x.shape[1], -weights if leaving else weights)


def _add(sums: Tensor, labels: Tensor, values: Tensor) -> None:
    """As `sum_by` does, but in place, so that the cost does not grow with the number of sums."""
    if sums.is_cpu:
        sums.scatter_add_(0, labels[:, None].expand_as(values) if values.ndim > 1 else labels, values)
    else:
        sums.index_put_((labels,), values, accumulate=True)
