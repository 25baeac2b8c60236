"""Labels and groups, with one value for each row, from a tensor, array, Series or list."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from fnunsup.data.arrays import check_one_per_row, refuse_sparse, to_numpy

if TYPE_CHECKING:
    from pandas import Series


class Coded(NamedTuple):
    names: np.ndarray  # the distinct labels, sorted
    codes: np.ndarray  # each row's index into `names`


def column(values: Any, name: str, rows: int | None = None) -> "Series":
    """The values as a Series indexed by row. None may be missing."""
    import pandas

    if isinstance(values, list | tuple) and any(isinstance(value, Tensor) for value in values):
        raise TypeError(f"`{name}` is a list of tensors; join them with torch.stack")  # equal ones would not group
    refuse_sparse(values, name)
    values = to_numpy(values) if isinstance(values, Tensor) else values
    check_one_per_row(np.shape(values), name, rows)
    series = pandas.Series(values).reset_index(drop=True).infer_objects()
    if (missing := series.isna()).any():
        raise ValueError(f"`{name}` is missing in row {missing.argmax()}; drop that row or fill it in")
    return series.astype(np.float32) if series.dtype == np.float16 else series  # which pandas cannot group by


def group_column(groups: Any, rows: int | None = None) -> "Series":
    """As `column`. An empty name is missing too: a spreadsheet's merged cell names only its first row."""
    series = column(groups, "groups", rows)
    return column(series.mask(series.isin([""])), "groups")


def by_name(columns: Any, default: str | None = None) -> dict[Any, Any]:
    """The columns of a DataFrame or dict, or else one column under its own name or `default`."""
    if isinstance(columns, Mapping) or hasattr(columns, "columns"):
        if not (named := dict(columns.items())):
            raise ValueError(f"the table of {default or 'group'}s has no columns; pass at least one")
        return named
    name = getattr(columns, "name", None)
    return {default if name is None else name: columns}


def encode(labels: Any, name: str, rows: int | None = None) -> Coded:
    """Labels that are whole numbers or text."""
    import pandas

    codes, names = pandas.factorize(column(labels, name, rows).to_numpy(), sort=True)
    if names.dtype.kind == "f" and not (np.isfinite(names) & (names == names.round())).all():
        raise ValueError(f"`{name}` has values that are not whole numbers; pass labels, not scores or probabilities")
    return Coded(names, codes.astype(np.int64))


def changes(values: np.ndarray) -> np.ndarray:
    """True at the first row, and at each that differs from the one before."""
    return np.concatenate([[True], values[1:] != values[:-1]])


def ages(starts: np.ndarray) -> np.ndarray:
    """The rows since the last True."""
    row = np.arange(len(starts))
    return row - np.maximum.accumulate(np.where(starts, row, 0))
