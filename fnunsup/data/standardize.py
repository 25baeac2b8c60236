"""Columns at mean 0 and variance 1: z = (x − mean) / scale.

Fit the params on the training rows alone, and transform every split with them. NaN is a missing value: `fit` leaves
it out, and `transform` and `inverse` pass it through.

>>> params = fit(torch.tensor([[1.0, 7.0], [3.0, 7.0]]))
>>> transform(params, torch.tensor([[4.0, 7.0]]))
tensor([[2., 0.]])
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _columns
from fnunsup._numerics import cached_rows, float_dtype, map_rows
from fnunsup.data.arrays import as_matrix, as_weights, check_no_empty_column, has_missing
from fnunsup.data.rows import column_moments, counted
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    mean: Float[Tensor, " features"]
    scale: Float[Tensor, " features"]


@_columns.fitted_on("x")
def fit(x: Any, *, weights: Any = None) -> Params:
    """Each column's mean and standard deviation (over n), in float64. A constant column gets scale 1.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
        weights: How many times each row counts. They need not be whole.

    >>> fit(torch.tensor([[1.0, torch.nan], [5.0, 7.0]]), weights=[3, 1]).mean.tolist()
    [2.0, 7.0]
    """
    names, x = _columns.names_of(x), as_matrix(x, missing=True)
    x, weights = counted(x, as_weights(weights, len(x), x.device))
    if missing := has_missing(x):
        check_no_empty_column(x, names)
    mean, variances = column_moments(x, weights, missing=missing)
    return Params(mean, torch.where(variances > 0, variances, 1).sqrt())


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """`x` in standard units. Float64 stays float64."""
    x = as_matrix(x, features=len(params.mean), missing=True)
    dtype = float_dtype(x)
    return map_rows(lambda block: ((block.double() - params.mean) / params.scale).to(dtype), x, cached_rows(x))


@_columns.matched("params", "z")
def inverse(params: Params, z: Any) -> Tensor:
    """Standardised rows, such as centres or samples, back in the units of the data."""
    z = as_matrix(z, "z", features=len(params.mean), missing=True)
    dtype = float_dtype(z)
    return map_rows(lambda block: (block.double() * params.scale + params.mean).to(dtype), z, cached_rows(z))
