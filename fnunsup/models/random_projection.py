"""Random linear maps that nearly keep distances (Johnson and Lindenstrauss, 1984).

z = (x − mean)·Rᵀ, with R scaled so that each squared distance is right on average. Params are always float64.

>>> x = torch.eye(1000)[:2]  # two rows at a distance of √2
>>> z = transform(fit(random.key(0), x, 400), x)
>>> round(float(z[0].dist(z[1])), 1)
1.4
"""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_means
from fnunsup.models._shared.axes import project, restore
from fnunsup.random import Key
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    """The mean of the training rows, and the random matrix R."""

    mean: Float[Tensor, " features"]
    components: Float[Tensor, "k features"]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """Each row's coordinates.

    Args:
        x: Rows, [rows, features].
    """
    return project(x, params.mean, params.components)


def inverse_transform(params: Params, z: Any) -> Tensor:
    """Of all rows that project to the given coordinates, those nearest the mean.

    Args:
        z: Coordinates, [rows, k].
    """
    return restore(z, params.mean, torch.linalg.pinv(params.components).T)


def components_needed(rows: int, distortion: float) -> int:
    """A `k` at which a projection can keep all squared distances within 1 ± `distortion`.

    This is the bound of Dasgupta and Gupta (2003): each pair fails with probability 2 / rows² at most.

    Args:
        rows: The number of points.
        distortion: The relative error to allow, between 0 and 1.

    >>> components_needed(1_000_000, 0.5)
    664
    """
    _checks.within("distortion", distortion, 0, 1, open_low=True)
    return math.ceil(4 * math.log(_checks.count("rows", rows, 2)) / (distortion**2 / 2 - distortion**3 / 3))


@_columns.fitted_on("x")
def fit(key: Key, x: Any, k: int, *, kind: str = "gaussian") -> Params:
    """Draw a projection.

    Args:
        x: Rows, [rows, features]. Only their mean is used, so that an offset costs no digits.
        k: The number of dimensions to project to.
        kind: "gaussian"; "sparse", with two thirds zeros (Achlioptas, 2003); or "orthogonal", which distorts least.

    >>> fit(random.key(0), torch.eye(10), 3, kind="sparse").components.unique().tolist()
    [-1.0, 0.0, 1.0]
    """
    x = as_matrix(x)
    _checks.choice("kind", kind, ("gaussian", "sparse", "orthogonal"))
    key, shape = random.checked(key).to(x.device), (_checks.count("k", k), x.shape[1])
    check_room(3 * math.prod(shape), x.device, f"a projection of {x.shape[1]:,} features to {k:,}", "lower `k`")
    if kind == "sparse":
        die = random.randint(key, shape, 0, 6)
        components = ((die == 0).double() - (die == 1).double()) * math.sqrt(3 / k)
    else:
        components = random.normal(key, shape, dtype=torch.float64).div_(math.sqrt(k))
    if kind == "orthogonal":
        _checks.count_up_to("k", k, x.shape[1], "features")
        q, r = torch.linalg.qr(components.T)
        components = (q * r.diagonal().sign()).T * math.sqrt(x.shape[1] / k)  # the signs make it uniform
    return Params(column_means(x), components)
