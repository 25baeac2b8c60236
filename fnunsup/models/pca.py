"""Principal component analysis (Pearson, 1901). Params are always float64."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks
from fnunsup._numerics import row_blocks, widen
from fnunsup.data import as_matrix
from fnunsup.models._signs import fix_signs


class Params(NamedTuple):
    mean: Float[Tensor, " features"]
    components: Float[Tensor, "k features"]
    variances: Float[Tensor, " k"]


def transform(params: Params, x: Any) -> Tensor:
    """Each row's coordinates along the components."""
    x = as_matrix(x, features=len(params.mean))
    dtype = widen(x[:1]).dtype
    return torch.cat([((block.double() - params.mean) @ params.components.T).to(dtype) for block in row_blocks(x)])


def fit(x: Any, k: int) -> Params:
    """The `k` directions of most variance."""
    x = as_matrix(x).double()
    if _checks.count("k", k) > min(x.shape):
        raise ValueError(f"`k` is {k}, but the data has shape {tuple(x.shape)}; lower `k`")
    mean = x.mean(0)
    _, values, directions = torch.linalg.svd(x - mean, full_matrices=False)
    return Params(mean, fix_signs(directions[:k]), values[:k].square() / (len(x) - 1))
