"""The rows that `fit` works on: dense or sparse, of length 1 for the cosine form, and only those that count."""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import map_rows
from fnunsup.data.arrays import is_sparse
from fnunsup.models.kmeans import _sphere
from fnunsup.models.kmeans._sparse import Rows, SparseRows, View
from fnunsup.models.kmeans._tally import DenseTally, SparseTally, Tally

# Up to these sizes, rows with whole weights are repeated, so that even the random draws are those of repeated rows.
_REPEATED_ROWS, _REPEATED_VALUES = 1 << 14, 1 << 21
_SMALL = 1 << 19  # places in a sparse matrix, up to which it is fitted just as its dense form would be
_CENTER_VALUES = 1 << 21  # of the sparse runs that train together, which should stay in the cache


class Data(NamedTuple):
    rows: Rows
    weights: Tensor | None  # all positive
    view: View | None  # of sparse rows
    left_out: bool  # whether any rows were

    def checked(self, k: int) -> int:
        if self.left_out and _checks.count("k", k) > len(self.rows):
            raise ValueError(
                f"`k` is {k}, but only {len(self.rows)} rows count; those of weight 0 do not, "
                f'nor do rows of zeros with metric="cosine"'
            )
        return _checks.count_up_to("k", k, len(self.rows))

    def is_large_and_sparse(self) -> bool:
        return self.view is not None and len(self.rows) * self.rows.shape[1] > _SMALL

    def together(self, k: int) -> int:
        """How many runs train at once."""
        return 2**40 if self.view is None else max(1, _CENTER_VALUES // (k * self.rows.shape[1]))

    def tally(self, runs: int, k: int) -> Tally:
        if isinstance(self.rows, SparseRows):
            return SparseTally(self.rows, runs, k, self.weights)
        return DenseTally(self.rows, runs, k, self.weights)

    def inward(self, centers: Tensor) -> Tensor:
        return centers if self.view is None else self.view.inward(centers)

    def outward(self, centers: Tensor) -> Tensor:
        return centers if self.view is None else self.view.outward(centers)


def prepared(x: Tensor, weights: Tensor | None, starts: Tensor | None, spherical: bool) -> Data:
    """From checked rows, their weights, and any centres to start from."""
    view = View(x, starts, spherical) if is_sparse(x) else None
    rows = x if view is None else view.rows
    if weights is None and not spherical:
        return Data(rows, None, view, False)
    weights = torch.ones(len(x), dtype=torch.float64, device=x.device) if weights is None else weights.detach()
    if spherical:
        weights = weights * (view.rows.norms > 0 if view else map_rows(lambda own: own.ne(0).any(1), x, 4096))
        if not weights.any():
            raise ValueError("all rows of `x` that have any weight are zero, so they have no direction")
    if not are_whole(weights):
        weights = weights / weights.max()
    each = x.shape[1] if view is None else len(view.rows.values) / len(x)
    left_out, total = not weights.all(), float(weights.sum())
    repeat = are_whole(weights) and total <= _REPEATED_ROWS and total * each <= _REPEATED_VALUES
    if left_out or repeat:
        index = torch.repeat_interleave(weights.long() if repeat else (weights > 0).long())
        rows = rows.select(index) if isinstance(rows, SparseRows) else rows[index]
        weights = weights[index]
    if spherical and isinstance(rows, Tensor):
        rows = _sphere.unit_copy(rows)
    return Data(rows, None if repeat or (weights == 1).all() else weights, view, left_out)


def are_whole(weights: Tensor) -> bool:
    """Whether they can be numbers of rows."""
    return bool((weights == weights.round()).all() and weights.max() <= 2**32)
