"""Points from the eigenvectors of a Gram matrix (Torgerson, 1952; Gower, 1968), for MDS, Isomap and kernel PCA."""

import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._numerics import safe_sqrt
from fnunsup._operators import per_run
from fnunsup.models._shared.axes import fix_signs

_DENSE_ROWS = 500
_NULL = 1e-12  # of the largest eigenvalue


def gram(distances: Tensor) -> Tensor:
    """−½·J·D²·J in float64, where J centres."""
    squares = distances.double().square()
    means = squares.mean(0)
    return (squares - means).sub_(means[:, None] - means.mean()).mul_(-0.5)


def leading(matrix: Tensor, k: int, *, dense: bool = False) -> tuple[Tensor, Tensor]:
    """The `k` largest eigenvalues, falling, and their vectors. Only the `dense` way, in time n³, has a derivative."""
    if dense or len(matrix) <= max(_DENSE_ROWS, 20 * k):
        values, vectors = torch.linalg.eigh(matrix)
    else:
        values, vectors = _lanczos(matrix, matrix.new_zeros(k))
    return values[-k:].flip(0), vectors[:, -k:].flip(1)


def coordinates(distances: Tensor, k: int, precision: float = 0.0) -> Tensor:
    """In float64. An axis is zero unless its eigenvalue is positive by more than rounding at `precision` explains."""
    rows = len(distances)
    if _checks.count("k", k) >= rows:
        raise ValueError(f"`k` is {k}, but {rows} points span at most {rows - 1} dimensions; lower `k`")
    values, vectors = leading(gram(distances), k)
    lengths = safe_sqrt(torch.where(values > max(_NULL, precision) * values[0].abs(), values, 0))
    return (fix_signs(vectors.T).T * lengths).contiguous()


def placed(y: Tensor, mean_squares: Tensor, distances: Tensor) -> Tensor:
    """New points from their `distances` to the points `y`, which have these mean squared distances to each other."""
    y = y.double() - y.double().mean(0)
    values = y.square().sum(0)
    products = mean_squares - distances.double().square()
    return (products - products.mean(1, keepdim=True)) @ y / (2 * torch.where(values > 0, values, 1))


def _largest(matrix: Tensor, slots: Tensor) -> list[Tensor]:
    """As many of the largest eigenvalues as `slots` has entries, rising, and their vectors, in time n²."""
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    scale = float(matrix.norm())  # the solver's tolerance has units, and it gives up on a zero matrix
    if scale == 0:
        return [x.zero_() for x in _shapes(matrix, slots)]
    operator = LinearOperator(
        matrix.shape, lambda v: (matrix @ matrix.new_tensor(v) / scale).cpu().numpy(), dtype=float
    )
    start = random.normal(random.key(0, device="cpu"), len(matrix), dtype=torch.float64).numpy()
    try:
        values, vectors = eigsh(operator, len(slots), which="LA", v0=start, rng=0)
    except ArpackError:
        return [x[..., -len(slots) :].contiguous() for x in torch.linalg.eigh(matrix)]
    return [scale * matrix.new_tensor(values), matrix.new_tensor(vectors).contiguous()]


def _shapes(matrix: Tensor, slots: Tensor) -> list[Tensor]:
    return [matrix.new_empty(len(slots)), matrix.new_empty(len(matrix), len(slots))]


_lanczos = per_run("largest_eigenpairs", _largest, _shapes, what=f"classical scaling of more than {_DENSE_ROWS} rows")
