"""PCA in the feature space of a kernel (Schölkopf, Smola and Müller, 1998).

A row's coordinates are z = k(x, points)·weights − offsets. The centring is that of the training rows,
so a row gets the same coordinates whatever comes with it. On each component, the training row that
lies farthest out is positive. A component with no variance is zero. Params are always float64.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import Scalar, concatenated, epsilon, float_dtype
from fnunsup.data import as_matrix
from fnunsup.models import _gram, _pca_summary
from fnunsup.models import _kernel_pca_kernels as kernels
from fnunsup.models._kernel_pca_kernels import RBF as RBF
from fnunsup.models._kernel_pca_kernels import Kernel
from fnunsup.models._kernel_pca_kernels import Polynomial as Polynomial
from fnunsup.models._shared.axes import signs
from fnunsup.random import Key
from fnunsup.tree import summarized

MAX_ROWS = 10_000  # their kernel matrix takes 800 MB


@summarized
class Params(NamedTuple):
    kernel: Kernel
    points: Float[Tensor, "points features"]
    weights: Float[Tensor, "points k"]
    offsets: Float[Tensor, " k"]
    variances: Float[Tensor, " k"]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """Each row's coordinates along the components."""
    x = as_matrix(x, features=params.points.shape[1])
    blocks = _blocks(params.kernel, x, params.points)
    return concatenated((block.double() @ params.weights - params.offsets for block in blocks), len(x)).to(
        float_dtype(x)
    )


@_columns.fitted_on("x")
def fit(
    x: Any,
    k: int,
    *,
    kernel: str | Kernel = "rbf",
    gamma: Scalar | None = None,
    degree: int | None = None,
    constant: Scalar | None = None,
    max_rows: int = MAX_ROWS,
) -> Params:
    """Exact kernel PCA, which holds a rows × rows matrix.

    Args:
        kernel: "rbf", exp(−γ‖a − b‖²); "polynomial", (γ·a·b + constant)^degree; "linear"; or a symmetric
            function from float64 tensors [n, features] and [m, features] to [n, m].
        gamma: By default 1 over the total variance for "rbf", and 1 over the mean of ‖x‖² for "polynomial".
        degree: By default 3.
        constant: By default 1.
    """
    x = as_matrix(x)
    _checks.row_limit("x", len(x), max_rows, "use fit_nystrom")
    _check_count(k, len(x), "rows")
    function, points = kernels.make(kernel, x, gamma, degree, constant), x.to(torch.float64, copy=True)
    means, values, vectors = _axes(function, points, k)
    weights = _weights(values, vectors) * signs(vectors.T).T
    return Params(function, points, weights, means @ weights, values / (len(x) - 1))


@_columns.fitted_on("x")
def fit_nystrom(
    key: Key,
    x: Any,
    k: int,
    *,
    landmarks: int = 500,
    kernel: str | Kernel = "rbf",
    gamma: Scalar | None = None,
    degree: int | None = None,
    constant: Scalar | None = None,
) -> Params:
    """PCA of all rows within the span of `landmarks` random ones (Williams and Seeger, 2001), in linear time."""
    x = as_matrix(x)
    landmarks = min(_checks.count("landmarks", landmarks), len(x))
    if landmarks > MAX_ROWS:
        raise ValueError(f"`landmarks` must be at most {MAX_ROWS}, for they make a square matrix; not {landmarks}")
    _check_count(k, landmarks, "landmarks")
    function = kernels.make(kernel, x, gamma, degree, constant)
    points = x[random.permutation(key, len(x))[:landmarks].to(x.device)].double()
    basis = _weights(*_axes(function, points, landmarks)[1:])
    inside = _pca_summary.summarize(block.double() @ basis for block in _blocks(function, x, points))
    _, values, directions = torch.linalg.svd(inside.root, full_matrices=False)
    variances = values[:k].square() / (len(x) - 1)
    real = variances > 1e-20 * variances[0]
    directions = directions[:k].T * real
    params = Params(function, points, basis @ directions, inside.mean @ directions, variances * real)
    flips = signs(transform(params, x).T)[:, 0]
    return params._replace(weights=params.weights * flips, offsets=params.offsets * flips)


def _blocks(kernel: Kernel, x: Tensor, points: Tensor) -> Iterator[Tensor]:
    return (kernels.matrix(kernel, block, points) for block in x.split(max(1, (1 << 21) // max(points.shape))))


def _axes(kernel: Kernel, points: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel matrix's column means, and the `k` leading eigenvalues and eigenvectors once it is centred."""
    gram, row = None, 0
    for block in _blocks(kernel, points, points):  # filled in place, so that there is one matrix of this size
        gram = block.new_empty(len(points), len(points), dtype=torch.float64) if gram is None else gram
        gram[row : row + len(block)], row = block, row + len(block)
    assert gram is not None
    size, plain = torch.linalg.matrix_norm(gram.detach()), _checks.untransformed(gram)
    if plain and (gram[:256] - gram[:, :256].T).norm() > 1e-5 * size:
        raise ValueError("`kernel` must be symmetric, but kernel(a, b) differs from kernel(b, a).T")
    means = gram.mean(0)
    values, vectors = _gram.leading(gram.sub_(means).sub_((means - means.mean())[:, None]), k, dense=not plain)
    return means, torch.where(values > 16 * epsilon(block) * size, values, 0), vectors


def _weights(values: Tensor, vectors: Tensor) -> Tensor:
    """Of unit directions in feature space. Each column sums to zero, which centres a new row's kernel values."""
    return (vectors - vectors.mean(0)) * torch.where(values > 0, torch.where(values > 0, values, 1).rsqrt(), 0)


def _check_count(k: int, points: int, name: str) -> None:
    if points < 2:
        raise ValueError(f"kernel PCA needs at least two {name}")
    if _checks.count("k", k) > points:
        raise ValueError(f"`k` is {k}, but there are only {points} {name}; lower `k`")
