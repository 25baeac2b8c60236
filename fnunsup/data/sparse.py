"""Sparse matrices of SciPy and torch, checked and in one form, for the methods whose cost follows the non-zeros."""

import functools
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup.data.arrays import IMPUTE, check_matrix_shape, to_tensor


def as_csr(x: Any, name: str = "x", *, features: int | None = None) -> Tensor:
    """A sparse [rows, features] matrix as a finite CSR tensor with no place given twice, on its own device.

    It keeps the dtype that it came in, and shares the memory of a matrix that has this form already.
    """
    check_matrix_shape(tuple(x.shape), name, features)
    if 0 in x.shape:
        raise ValueError(f"`{name}` is empty or has no rows (shape {tuple(x.shape)}); pass [rows, ...] values")
    if isinstance(x, Tensor):
        x = x.detach() if x.layout == torch.sparse_csr else x.detach().to_sparse_coo().coalesce()
        starts = x.crow_indices() if x.layout == torch.sparse_csr else _row_starts(x.indices()[0], len(x))
        columns, values = x.col_indices() if x.layout == torch.sparse_csr else x.indices()[1], x.values()
    else:
        if not (x := x.tocsr()).has_canonical_format:
            x = x.copy()  # the user's matrix stays as it is
            x.sum_duplicates()
        index = np.promote_types(x.indptr.dtype, x.indices.dtype)
        starts, columns = (to_tensor(own.astype(index, copy=False), name) for own in (x.indptr, x.indices))
        values = to_tensor(x.data, name)
    if values.is_complex() or values.ndim != 1:
        raise TypeError(f"`{name}` must hold one real number in each place, not {values.dtype} of {values.ndim} axes")
    if not (finite := values.isfinite()).all():
        row = torch.searchsorted(starts.long(), (~finite).nonzero()[0], right=True).item() - 1
        raise ValueError(f"`{name}` has NaN or infinite values, first in row {row}; {IMPUTE}")
    return csr(starts, columns, values, tuple(x.shape))


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The CSR tensor of these parts, which must be valid."""
    _spend_beta_warning()
    return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)


def _row_starts(rows: Tensor, count: int) -> Tensor:
    return torch.searchsorted(rows, torch.arange(count + 1, device=rows.device))


@functools.cache
def _spend_beta_warning() -> None:
    """torch warns once in a process that CSR is in beta, which a user who passed SciPy's matrix cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        torch.zeros(1, 1).to_sparse_csr()
