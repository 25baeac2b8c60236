"""Tensors, NumPy arrays and DataFrames as checked tensors, without a copy where possible."""

import hashlib
import reprlib
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, _columns, tree
from fnunsup._columns import Names
from fnunsup._numerics import concatenated, row_blocks, widen
from fnunsup.tree import Tree

IMPUTE = (
    "drop those rows, or fill in NaN with `gmm.impute` or `factor_analysis.impute`, after `gmm.fit` or "
    "`factor_analysis.fit`, which take NaN for a missing value"
)


def as_tensors(data: Tree, name: str = "data", *, missing: bool = False) -> Tree:
    """`data` with tensors for leaves, all finite and with one row count.

    Args:
        data: An array, or a tree of them.
        name: What errors call it.
        missing: Whether NaN may stand for a missing value.
    """
    converted = {_label(name, path): to_tensor(leaf, _label(name, path)) for path, leaf in tree.paths(data).items()}
    if not converted:
        raise ValueError(f"`{name}` is empty; pass an array with at least one row")
    for label, x in converted.items():
        if x.ndim == 0 or x.numel() == 0:
            raise ValueError(f"`{label}` is empty or has no rows (shape {tuple(x.shape)}); pass [rows, ...] values")
        _check_finite(x, label, missing)
    counts = {label: len(x) for label, x in converted.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the arrays in `{name}` have different row counts, {counts}; give each one row per example")
    return tree.flatten(data)[1](list(converted.values()))


def as_array(x: Any, name: str = "x", *, missing: bool = False) -> Tensor:
    """One checked tensor, with rows of any shape."""
    return as_tensors(to_tensor(x, name), name, missing=missing)


def as_vector(x: Any, name: str, rows: int | None = None) -> Tensor:
    """One finite number for each row, in float64."""
    vector = to_tensor(x, name)
    check_one_per_row(vector.shape, name, rows)
    return as_array(vector, name).double()


def as_weights(weights: Any, rows: int, device: torch.device, name: str = "weights") -> Tensor | None:
    """How many times each row counts, in float64, or None if none are given. They need not be whole."""
    if weights is None:
        return None
    weights = to_tensor(np.asarray(weights) if isinstance(weights, list | tuple | range) else weights, name)
    check_one_per_row(weights.shape, name, rows)
    if _checks.anywhere(~weights.isfinite()):
        raise ValueError(f"`{name}` has NaN or infinite values; give each row a weight, which is 0 to leave it out")
    weights = as_vector(weights, name)
    if _checks.anywhere(weights < 0):
        raise ValueError(f"`{name}` has negative values; a weight is the number of times that its row counts")
    if _checks.anywhere((total := weights.sum()) == 0):
        raise ValueError(f"`{name}` are all zero, so no row counts; give at least one row a positive weight")
    if _checks.anywhere(total.log10().abs() > 280):  # their products with the data would overflow or vanish
        raise ValueError(f"`{name}` must add up to between 1e-280 and 1e280; divide them by the largest one")
    return weights.to(device)


def as_matrix(x: Any, name: str = "x", *, features: int | None = None, missing: bool = False) -> Tensor:
    """One checked [rows, features] tensor, in the dtype that it came in.

    Args:
        x: A tensor, an array or a DataFrame.
        name: What errors call it.
        features: The number of columns that it must have, if that is known.
        missing: Whether NaN may stand for a missing value.
    """
    matrix = as_array(x, name, missing=missing)
    check_matrix_shape(tuple(matrix.shape), name, features)
    return matrix


def check_matrix_shape(shape: tuple[int, ...], name: str, features: int | None) -> None:
    if len(shape) != 2:
        raise ValueError(f"`{name}` must be [rows, features], not {shape}; use {name}.reshape(len({name}), -1)")
    if features is not None and shape[1] != features:
        raise ValueError(f"`{name}` has {shape[1]} features, but the model has {features}")


def has_missing(x: Tensor) -> bool:
    """Whether any value is NaN, in any run. None is while a step is being traced."""
    return x.is_floating_point() and _checks.readable() and _checks.anywhere(x.detach().amax().isnan())


def check_no_empty_column(x: Tensor, names: Names | None, name: str = "x") -> None:
    """Refuse a matrix in which some column is all NaN. The error gives its name, or without `names` its number."""
    empty = torch.stack([block.isnan().all(0) for block in row_blocks(x)]).all(0)
    if _checks.anywhere(empty):
        places = _checks.plain(empty).nonzero()[:, -1].unique().tolist()
        columns = reprlib.repr([names[i] for i in places] if names else places)
        raise ValueError(f"columns {columns} of `{name}` have no values in any row that counts; drop them")


def is_sparse(x: Any) -> bool:
    """Whether `x` is a sparse matrix of SciPy's or torch's."""
    return x.layout != torch.strided if isinstance(x, Tensor) else hasattr(x, "tocsr")


def refuse_sparse(x: Any, name: object) -> None:
    if is_sparse(x):
        dense = "to_dense" if isinstance(x, Tensor) else "toarray"
        raise TypeError(
            f"`{name}` is sparse, but must be dense here; convert it with `.{dense}()`, or reduce it first with "
            "`pca.fit` and `pca.transform`, which take sparse rows, as do `nmf.fit` and `kmeans.fit`"
        )


def column_order(own: Names | None, wanted: Names | None, argument: str, source: str) -> Any:
    """The index that puts values for the columns `own`, those of `argument`, in the order of `source`'s."""
    if own is None or wanted is None or own == wanted:
        return slice(None)
    import pandas

    numbers = pandas.DataFrame([range(len(own))], columns=own)
    return _columns.aligned(numbers, wanted, argument, source).iloc[0].tolist()


def with_columns(x: Tensor, names: Names | None) -> Tensor:
    """Rows of a DataFrame for a function that takes tensors. A fitted model within it still matches them by name.

    The result has the two attributes by which a DataFrame is matched, and what is computed from it has neither.
    """
    if names is None or x.shape[1:] != (len(names),):
        return x
    rows = x.view_as(x)
    vars(rows).update(columns=names, iloc=x)
    return rows


def rows_as_columns(table: Any) -> Any:
    """A square DataFrame whose rows and columns have the same labels, with its columns in the order of its rows."""
    if (columns := _columns.names_of(table)) and len(set(columns)) == len(table) and set(table) == set(table.index):
        return table[table.index]
    return table


def to_tensor(x: Any, name: str) -> Tensor:
    """One array as a tensor, with its values unchecked."""
    refuse_sparse(x, name)
    if isinstance(x, Tensor):
        return x
    if hasattr(x, "iloc"):
        x = _from_pandas(x, name)
    if not isinstance(x, np.ndarray):
        loads = isinstance(x, torch.utils.data.DataLoader | torch.utils.data.Dataset)
        remedy = "only `fit` and `sweep` take those" if loads else "turn a list of numbers into one with torch.tensor"
        raise TypeError(f"`{name}` must be a tensor, a NumPy array or a DataFrame, not {type(x).__name__}; {remedy}")
    if x.dtype.kind not in "biuf":
        raise TypeError(f"`{name}` has dtype {x.dtype}; convert it to real numbers")
    if np.ma.is_masked(x):
        raise ValueError(f"`{name}` has masked values; drop those rows, or make them NaN with `.filled(np.nan)`")
    if not x.dtype.isnative or any(stride < 0 or stride % x.itemsize for stride in x.strides):
        x = x.astype(x.dtype.newbyteorder("="), order="C")  # layouts that torch cannot view
    if x.flags.writeable:  # the filters below belong to all threads
        return torch.from_numpy(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to data
        return torch.from_numpy(x)


def to_numpy(x: Any) -> np.ndarray:
    """A tensor on any device, or anything else that NumPy takes, unchecked. Half precision becomes float32."""
    if isinstance(x, Tensor):
        return (widen(x) if x.is_floating_point() else x).numpy(force=True)
    return np.asarray(x)


def check_one_per_row(shape: tuple[int, ...], name: str, rows: int | None = None) -> None:
    if len(shape) != 1 or not shape[0] or rows not in (None, shape[0]):
        wanted = "each row" if rows is None else f"each of the {rows} rows"
        raise ValueError(f"`{name}` must have one value for {wanted}, not shape {tuple(shape)}")


def fingerprint(x: Tensor) -> str:
    """A SHA-256 of the dtype, shape and values."""
    digest = hashlib.sha256(f"{x.dtype}{tuple(x.shape)}".encode())
    for block in row_blocks(torch.atleast_1d(x.detach())) if x.numel() else ():
        digest.update(block.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _from_pandas(table: Any, name: str) -> np.ndarray:
    dtypes = list(table.dtypes.items()) if table.ndim == 2 else [(table.name, table.dtype)]
    if any(dtype.kind == "O" for _, dtype in dtypes) and table.isna().to_numpy().any():
        table = table.where(table.notna(), np.nan).infer_objects()  # a pd.NA or None turns numbers into objects
        dtypes = list(table.dtypes.items()) if table.ndim == 2 else [(table.name, table.dtype)]
    if wrong := {column: str(dtype) for column, dtype in dtypes if dtype.kind not in "biuf"}:
        raise TypeError(f"`{name}` has columns that are not numeric, {wrong}; convert or drop them")
    nullable = any(not isinstance(dtype, np.dtype) for _, dtype in dtypes)
    if table.size == 0 or (nullable and table.isna().to_numpy().any()):
        return table.to_numpy(np.float64, na_value=np.nan)
    common = np.result_type(*(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for _, dtype in dtypes))
    return np.ascontiguousarray(table.to_numpy(common))


def _check_finite(x: Tensor, name: str, missing: bool) -> None:
    if x.is_complex():
        raise TypeError(f"`{name}` has dtype {x.dtype}; convert it to real numbers")
    if not x.is_floating_point() or not _checks.readable():
        return
    values = _checks.plain(x)
    if all(bound.isfinite() for block in row_blocks(values) for bound in block.aminmax()):
        return
    wrong = (block.isinf() if missing else ~block.isfinite() for block in row_blocks(values))
    if not len(rows := concatenated((own.reshape(len(own), -1).any(1) for own in wrong), len(values)).nonzero()):
        return
    where = f", first in row {rows[0].item()}" if values.shape == x.shape else ""
    if missing:
        raise ValueError(f"`{name}` has infinite values{where}; drop those rows, or mark the values as missing by NaN")
    raise ValueError(f"`{name}` has NaN or infinite values{where}; {IMPUTE}")


def _label(name: str, path: str) -> str:
    return f"{name}/{path}" if path else name
