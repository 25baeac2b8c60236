"""Sparse rows and their distances from dense centres, at a cost that follows the non-zeros."""

import math
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fnunsup import _distances
from fnunsup._numerics import lower_median, row_slices

_SCORES = 1 << 18  # that are held at once, so that they stay in the cache
_DENSE = 1 << 18  # values of the few rows that are made dense at once, because their products have cancelled
_FEW_TIES = 1 << 23  # operations, for which ties may as well be broken by the arithmetic that dense rows get
_CANCELLED = 2.0**-22


class SparseRows:
    """A CSR matrix in float64. Indexing gives dense rows, as it does for a dense matrix."""

    def __init__(self, starts: Tensor, columns: Tensor, values: Tensor, features: int) -> None:
        self.starts, self.columns, self.values = starts.long(), columns.long(), values.double()
        self.shape, self.device, self.lengths = (len(starts) - 1, features), values.device, self.starts.diff()
        self.norms = self.row_sums(self.values.square())
        # Products in float32 are taken in these units, so that they neither overflow nor vanish.
        self.scale = 2.0 ** math.frexp(float(self.norms.max().sqrt()))[1]
        self._narrow, self._error = (self.values / self.scale).float(), self._errors(torch.float32).float()
        self._margins = self._error * (self.norms / self.scale / self.scale).float() + 1e-30

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        places, owners = self.places(rows)
        dense = self.values.new_zeros(len(rows), self.shape[1])
        return dense.index_put_((owners, self.columns[places]), self.values[places])

    def places(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where the values of these `rows` are stored, and for each the position of its row among them."""
        lengths = self.lengths.index_select(0, rows)
        owners, shifts = (
            torch.repeat_interleave(lengths),
            self.starts.index_select(0, rows) - lengths.cumsum(0) + lengths,
        )
        return shifts.index_select(0, owners).add_(torch.arange(len(owners), device=self.device)), owners

    def select(self, rows: Tensor) -> "SparseRows":
        places, starts = self.places(rows)[0], torch.nn.functional.pad(self.lengths[rows].cumsum(0), (1, 0))
        return SparseRows(starts, self.columns[places], self.values[places], self.shape[1])

    def row_sums(self, values: Tensor, reduce: str = "sum") -> Tensor:
        """Of a number for each stored value."""
        return torch.segment_reduce(values, reduce, offsets=self.starts, initial=0)

    def unit(self) -> "SparseRows":
        """The rows at length 1. A row of zeros stays as it is."""

        def divided(values: Tensor, sizes: Tensor) -> Tensor:
            return values / torch.where(sizes > 0, sizes, 1).repeat_interleave(self.lengths)

        values = divided(self.values, self.row_sums(self.values.abs(), "max"))  # or the squares could overflow
        values = divided(values, self.row_sums(values.square()).sqrt())
        return SparseRows(self.starts, self.columns, values, self.shape[1])

    def products(self, table: Tensor, rows: slice = slice(0, None)) -> Tensor:
        """`x[rows] @ table`. With a float32 table it is several times as fast, and `x` is in units of `scale`."""
        starts = self.starts[rows.start : None if rows.stop is None else rows.stop + 1]
        own = slice(int(starts[0]), int(starts[-1]))
        values = self._narrow if table.dtype == torch.float32 else self.values
        return embedding_bag(
            self.columns[own], table, starts[:-1] - own.start, mode="sum", per_sample_weights=values[own]
        )

    def labels(self, centers: Tensor, sizes: Tensor | None = None) -> Tensor:
        """Each row's nearest centre, [runs, rows], from `centers`, [runs, k, features], and their squared lengths.

        As with dense rows, float32 finds the contenders, and close calls are made again in float64.
        """
        runs, k, _ = centers.shape
        sizes = torch.linalg.vector_norm(centers, dim=2).square_() if sizes is None else sizes
        units = 1 if 2**-32 < self.scale < 2**32 else self.scale  # of the table, which takes a pass to change
        table = centers.new_empty(self.shape[1], runs * k, dtype=torch.float32)
        table.copy_((centers if units == 1 else centers / units).flatten(0, 1).T)
        biases = (sizes / self.scale / self.scale).float()[..., None]
        codes = torch.arange(k, 2 * k, dtype=torch.float32, device=self.device)[:, None]
        labels = biases.new_empty(runs, len(self))
        for own in row_slices(len(self), max(256, _SCORES * _distances.device_scale(centers) // (runs * k))):
            products = self.products(table, own).T.unflatten(0, (runs, k))
            scores = torch.add(biases, products, alpha=-2 * units / self.scale, out=table.new_empty(products.shape))
            lowest = scores.amin(1, keepdim=True)
            limits = lowest.addcmul_(lowest.abs(), self._error[own]).add_(self._margins[own])
            labels[:, own] = scores.le_(limits).mul_(codes).sum(1)  # `argmin` is not vectorised
        labels -= k
        tied = _distances.where("not_equal", labels, labels.clamp(0, k - 1))
        labels = labels.long()
        for run, rows in enumerate((tied % len(self)).split((tied // len(self)).bincount(minlength=runs).tolist())):
            for own in rows.split(max(1, 4 * _SCORES // k)) if len(rows) else ():
                labels[run, own] = self._settled(own, centers[run], sizes[run])
        return labels

    def nearest(self, centers: Tensor, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each row's squared distance from the nearest of `centers`, [k, features], and its label."""
        sizes = torch.linalg.vector_norm(centers, dim=1).square_()
        labels = self.labels(centers[None], sizes[None])[0] if labels is None else labels
        own = centers.reshape(-1).index_select(0, self.spots(labels))
        within, sizes = self.row_sums((self.values - own).square_()), sizes[labels]
        beyond = (sizes - self.row_sums(own.square())).clamp_(min=0)  # the centre's share in the row's zeros
        if (cancelled := within + beyond < _CANCELLED * sizes).any():
            # Usually the row is a copy of its centre, which then has nothing but rounding beyond the row's non-zeros.
            counted = centers.abs() > 2.0**-46 * torch.linalg.vector_norm(centers, dim=1, keepdim=True)
            covered = self.row_sums(counted.reshape(-1)[self.spots(labels)].double()) == counted.sum(1)[labels]
            beyond[cancelled] = 0
            for rows in (cancelled & ~covered).nonzero()[:, 0].split(max(1, _DENSE // self.shape[1])):
                within[rows] = self[rows].sub_(centers[labels[rows]]).square_().sum(1)
        return within + beyond, labels

    def squared_distances(self, centers: Tensor) -> Tensor:
        """From each of the float64 `centers`, [rows, k]."""
        products = self.products(centers.T.contiguous())
        return products.mul_(-2).add_(self.norms[:, None]).add_(centers.square().sum(1)).clamp_(min=0)

    def spots(self, labels: Tensor) -> Tensor:
        """For each stored value, its place in the flattened centres, given its row's label."""
        return (
            (labels * self.shape[1]).repeat_interleave(self.lengths, output_size=len(self.columns)).add_(self.columns)
        )

    def _errors(self, dtype: torch.dtype, rows: Tensor | slice = slice(None)) -> Tensor:
        """How far rounding may move a score that can win, relative to ‖x‖² + |score|. See `_distances.screen`."""
        return (self.lengths[rows].double().sqrt_() + 4) * (8 * torch.finfo(dtype).eps)

    def _settled(self, rows: Tensor, centers: Tensor, sizes: Tensor) -> Tensor:
        places, lengths = self.places(rows)[0], self.lengths[rows]
        starts, values = lengths.cumsum(0) - lengths, self.values[places]
        scores = embedding_bag(self.columns[places], centers.T, starts, mode="sum", per_sample_weights=values)
        lowest, labels = scores.mul_(-2).add_(sizes).min(1)
        margins = self._errors(torch.float64, rows) * (self.norms[rows] + lowest.abs())
        tied = (scores <= (lowest + margins)[:, None]).sum(1) > 1
        if int(tied.sum()) * centers.numel() > _FEW_TIES:  # then only where the wrong choice could raise J
            tied &= lowest + self.norms[rows] < _CANCELLED * self.norms[rows]
        for own in tied.nonzero()[:, 0].split(max(1, _DENSE // centers.numel())) if tied.any() else ():
            labels[own] = (centers - self[rows[own]][:, None]).square_().sum(2).argmin(1)
        return labels


Rows: TypeAlias = Tensor | SparseRows


class View:
    """The rows of a CSR tensor as k-means works on them, and the way of centres to and from those coordinates.

    If most columns are zero in all rows and in all given `centers`, as with hashed words, they are left out. For the
    cosine form the rows have length 1. Otherwise a column with no zeros and a large offset is taken about its median.
    """

    def __init__(self, x: Tensor, centers: Tensor | None, spherical: bool) -> None:
        columns, values, self._features = x.col_indices().long(), x.values().double(), x.shape[1]
        counts = columns.bincount(minlength=self._features)
        self._origin = values.new_zeros(self._features)
        if not spherical and (full := counts == len(x)).any():
            block = values[full[columns]].view(len(x), -1)
            medians = lower_median(block, 0)
            self._origin[full] = (medians * (medians.abs() > 16 * lower_median((block - medians).abs(), 0)))[0]
            values = values - self._origin[columns]
        used = counts > 0 if centers is None else (counts > 0) | centers.flatten(0, -2).any(0)
        self._kept = used.nonzero()[:, 0] if 0 < 2 * used.sum() < self._features else slice(None)
        if isinstance(self._kept, Tensor):
            columns, self._origin = (used.cumsum(0) - 1)[columns], self._origin[self._kept]
        rows = SparseRows(x.crow_indices(), columns, values, len(self._origin))
        self.rows = rows.unit() if spherical else rows

    def inward(self, centers: Tensor) -> Tensor:
        return centers[..., self._kept] - self._origin

    def outward(self, centers: Tensor) -> Tensor:
        whole = centers.new_zeros(len(centers), self._features)
        whole[:, self._kept] = centers + self._origin
        return whole
