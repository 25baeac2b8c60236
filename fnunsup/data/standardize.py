"""Columns at mean 0 and variance 1: z = (x − mean) / scale.

Fit the params on the training rows alone, and transform every split with them.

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
from fnunsup.data.arrays import as_matrix
from fnunsup.data.rows import column_moments
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    mean: Float[Tensor, " features"]
    scale: Float[Tensor, " features"]


@_columns.fitted_on("x")
def fit(x: Any) -> Params:
    """Each column's mean and standard deviation (over n), in float64. A constant column gets scale 1."""
    mean, variances = column_moments(as_matrix(x))
    return Params(mean, torch.where(variances > 0, variances, 1).sqrt())


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """`x` in standard units. Float64 stays float64."""
    x = as_matrix(x, features=len(params.mean))
    dtype = float_dtype(x)
    return map_rows(lambda block: ((block.double() - params.mean) / params.scale).to(dtype), x, cached_rows(x))


@_columns.matched("params", "z")
def inverse(params: Params, z: Any) -> Tensor:
    """Standardised rows, such as centres or samples, back in the units of the data."""
    z = as_matrix(z, "z", features=len(params.mean))
    dtype = float_dtype(z)
    return map_rows(lambda block: (block.double() * params.scale + params.mean).to(dtype), z, cached_rows(z))
