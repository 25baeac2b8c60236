"""Sparse matrices of SciPy and torch, checked and in one form, for the methods whose cost follows the non-zeros."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fnunsup._numerics import concatenated
from fnunsup.data.arrays import IMPUTE, as_matrix, check_matrix_shape, is_sparse, to_tensor

_STRIP = 16  # columns of a float64 product at a time, so that the rows that it gathers stay in the cache


class Sparse:
    """A CSR tensor with the operations of a dense one that cost no more than its non-zeros, such as `v @ x`.

    Its transpose is made on first use and kept, since only a product by rows is fast.
    """

    def __init__(self, matrix: Tensor, transposed: Tensor | None = None) -> None:
        self.csr, self._transposed = matrix, transposed
        self.starts, self.columns, self.values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        self.shape, self.dtype, self.device = matrix.shape, matrix.dtype, matrix.device

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> "Sparse":
        if self._transposed is None:
            self._transposed = _from_scipy(self._scipy().T.tocsr(), self.device).csr
        return Sparse(self._transposed, self.csr)

    def with_values(self, values: Tensor) -> "Sparse":
        """Other values in the same places."""
        return Sparse(csr(self.starts, self.columns, values, self.shape))

    def map(self, fn: Callable[[Tensor], Tensor]) -> "Sparse":
        """With `fn` of each value that is stored."""
        other = None if self._transposed is None else Sparse(self._transposed).map(fn).csr
        return Sparse(self.with_values(fn(self.values)).csr, other)

    def to(self, dtype: torch.dtype) -> "Sparse":
        return self.map(lambda values: values.to(dtype))

    def __truediv__(self, divisor: Tensor) -> "Sparse":
        return self.map(lambda values: values / divisor)

    def double(self) -> "Sparse":
        return self.to(torch.float64)

    def scaled(self, rows: Tensor, columns: Tensor | None = None) -> "Sparse":
        """With each row, and each column, multiplied by its own factor."""
        values = rows.repeat_interleave(self.starts.diff(), output_size=len(self.values)).mul_(self.values)
        return self.with_values(values if columns is None else values.mul_(columns.index_select(0, self.columns)))

    def __matmul__(self, dense: Tensor) -> Tensor:
        if self.dtype == torch.float32 and dense.is_cpu:  # its kernel is several times faster than that of CSR
            bags = self.columns, packed(dense), self.starts
            return torch.nn.functional.embedding_bag(
                *bags, mode="sum", per_sample_weights=self.values, include_last_offset=True
            )
        strips = dense.split(_STRIP, 1) if dense.is_cpu else [dense]
        return concatenated((self.csr @ packed(strip) for strip in strips), dense.shape[1], 1)

    def __rmatmul__(self, dense: Tensor) -> Tensor:
        return (self.T @ dense.T).T

    def sampled(self, left: Tensor, right: Tensor) -> Tensor:
        """left·rightᵀ, only in the places of `values`."""
        return torch.sparse.sampled_addmm(self.csr, packed(left), packed(right).T, beta=0).values()

    def gram(self) -> Tensor:
        """xᵀ·x, which is dense."""
        return torch.from_numpy((self.T._scipy() @ self._scipy()).toarray()).to(self.device)

    def sum(self, axis: int) -> Tensor:
        own = self if axis else self.T
        return torch.segment_reduce(own.values, "sum", offsets=own.starts, unsafe=True)

    def mean(self, axis: int | None = None) -> Tensor:
        return self.values.sum() / self.shape.numel() if axis is None else self.sum(axis) / self.shape[axis]

    def norm(self, dim: int | None = None) -> Tensor:
        return self.values.norm() if dim is None else self.map(torch.square).sum(dim).sqrt()

    def _scipy(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(tuple(own.cpu().numpy() for own in (self.values, self.columns, self.starts)), self.shape)


class Centered(NamedTuple):
    """x − left·rightᵀ, which is dense, as its sparse and its rank-one part."""

    x: Sparse
    left: Tensor
    right: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def T(self) -> "Centered":
        return Centered(self.x.T, self.right, self.left)

    def to(self, dtype: torch.dtype) -> "Centered":
        return Centered(self.x.to(dtype), self.left.to(dtype), self.right.to(dtype))

    def __truediv__(self, divisor: Tensor) -> "Centered":
        return Centered(self.x / divisor, self.left, self.right / divisor)

    def __matmul__(self, dense: Tensor) -> Tensor:
        return (self.x @ dense).addmm_(self.left[:, None], self.right[None] @ dense, alpha=-1)

    def gram(self) -> Tensor:
        cross = (self.left[None] @ self.x)[0] - self.left.square().sum() / 2 * self.right
        return self.x.gram().addr_(cross, self.right, alpha=-1).addr_(self.right, cross, alpha=-1)


Matrix: TypeAlias = Tensor | Sparse | Centered


def as_rows(x: Any, name: str = "x", *, features: int | None = None) -> Tensor | Sparse:
    """A checked matrix in the dtype that it came in, which stays sparse if it is."""
    if not is_sparse(x):
        return as_matrix(x, name, features=features)
    matrix = Sparse(as_csr(x, name, features=features))
    index = torch.int32 if max(len(matrix.values), *matrix.shape) < 2**31 else torch.int64  # MKL's own
    return Sparse(csr(matrix.starts.to(index), matrix.columns.to(index), matrix.values, matrix.shape))


def stored(x: Tensor | Sparse) -> Tensor:
    """The values that `x` stores. Any others are zero."""
    return x.values if isinstance(x, Sparse) else x


def packed(matrix: Tensor) -> Tensor:
    """`matrix.contiguous()`, by torch's general copy, which is several times faster than the one for a transpose."""
    return matrix[None].contiguous()[0]


def take_rows(x: Tensor | Sparse, mask: Tensor) -> Tensor | Sparse:
    if isinstance(x, Tensor):
        return x[mask] if x.dtype.is_signed or x.dtype.itemsize == 1 else x.double()[mask]  # torch indexes no others
    return _from_scipy(x.double()._scipy()[mask.cpu().numpy()], x.device).to(x.dtype)


def centered(x: Sparse, shares: Tensor, center: bool) -> tuple[Sparse | Centered, Tensor, Tensor]:
    """√shares·(x − mean) for float64 `x`, the mean, and each column's variance. Without `center` the mean is zero.

    Products would lose the digits by which a column's mean exceeds its spread. Such a column has hardly any zeros,
    so it is moved to the origin outright.
    """
    roots = shares.sqrt()

    def moments(x: Sparse) -> tuple[Sparse, Tensor, Tensor]:
        root = x.scaled(roots)
        columns = root.T
        mean = (columns @ roots[:, None])[:, 0] if center else roots.new_zeros(len(columns))
        return root, mean, columns.with_values(columns.values.square()).sum(1) - mean.square()

    root, mean, squares = moments(x)
    origin = torch.zeros_like(mean)
    if (far := mean.square() > 16 * squares).any():
        from scipy.sparse import csr_array

        # A value of the data leaves a constant column at exactly zero.
        first = mean.new_tensor(x._scipy()[[int(shares.argmax())]].toarray()[0])
        origin = torch.where((first - mean).abs() < 1e-9 * mean.abs(), first, mean) * far
        offsets = csr_array(np.ones((len(x), 1))) @ csr_array(origin[None].cpu().numpy())
        root, mean, squares = moments(_from_scipy(x._scipy() - offsets, x.device))
    return Centered(root, roots, mean) if center else root, origin + mean, squares.clamp(min=0)


def as_csr(x: Any, name: str = "x", *, features: int | None = None) -> Tensor:
    """A sparse [rows, features] matrix as a finite CSR tensor with no place given twice, on its own device.

    It keeps the dtype that it came in, and shares the memory of a matrix that has this form already.
    """
    check_matrix_shape(tuple(x.shape), name, features)
    if 0 in x.shape:
        raise ValueError(f"`{name}` is empty or has no rows (shape {tuple(x.shape)}); pass [rows, ...] values")
    if isinstance(x, Tensor):
        starts, columns, values = _sorted_parts(x.detach(), name)
    else:
        if not (x := x.tocsr()).has_canonical_format:
            x = x.tocsc().tocsr()  # a sorted copy, sooner than by sorting
            x.sum_duplicates()
        index = np.promote_types(x.indptr.dtype, x.indices.dtype)
        starts, columns = (to_tensor(own.astype(index, copy=False), name) for own in (x.indptr, x.indices))
        values = to_tensor(x.data, name)
    if values.is_complex():
        raise TypeError(f"`{name}` must hold one real number in each place, not {values.dtype}")
    if not (finite := values.isfinite()).all():
        row = torch.searchsorted(starts.long(), (~finite).nonzero()[0], right=True).item() - 1
        raise ValueError(f"`{name}` has NaN or infinite values, first in row {row}; {IMPUTE}")
    return csr(starts, columns, values, tuple(x.shape))


def csr(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The CSR tensor of these parts, which must be valid."""
    _spend_beta_warning()
    return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)


def _from_scipy(x: Any, device: torch.device) -> Sparse:
    starts, columns, values = (torch.from_numpy(own).to(device) for own in (x.indptr, x.indices, x.data))
    return Sparse(csr(starts, columns, values, x.shape))


def _sorted_parts(x: Tensor, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The row starts, columns and values. torch takes it on trust that a CSR tensor gives each place once."""
    if x.dense_dim():
        raise TypeError(f"`{name}` must hold one real number in each place, not whole rows; pass {name}.to_dense()")
    if x.layout == torch.sparse_csr:
        starts, columns = x.crow_indices(), x.col_indices()
        if torch.isin((columns.diff() <= 0).nonzero() + 1, starts).all():  # the columns fall only between rows
            return starts, columns, x.values()
    if x.layout != torch.sparse_coo:
        x = x.to_sparse_coo()._coalesced_(False)
    rows, columns = (x := x.coalesce()).indices()
    return torch.searchsorted(rows, torch.arange(len(x) + 1, device=x.device)), columns, x.values()


@functools.cache
def _spend_beta_warning() -> None:
    """torch warns once in a process that CSR is in beta, which a user who passed SciPy's matrix cannot act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        torch.zeros(1, 1).to_sparse_csr()
