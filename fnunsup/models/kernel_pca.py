"""PCA in the feature space of a kernel (Schölkopf, Smola and Müller, 1998).

A row's coordinates are z = k(x, points)·weights − offsets. The centring is that of the training rows,
so a row gets the same coordinates whatever comes with it. On each component, the training row that
lies farthest out is positive. A component with no variance is zero. Params are always float64.

>>> x = random.normal(random.key(0), (50, 3))
>>> transform(fit(x, 2), x[:5]).shape
torch.Size([5, 2])
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._distances import squared_by_product
from fnunsup._numerics import Scalar, concatenated, epsilon, float_dtype, row_slices
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_moments
from fnunsup.models import pca
from fnunsup.models._shared import manifolds
from fnunsup.models._shared.axes import signs
from fnunsup.random import Key
from fnunsup.tree import summarized

MAX_ROWS = 10_000  # their kernel matrix takes 800 MB
_KEPT = 1 << 24  # rows × landmarks, up to which `fit_nystrom` keeps the rows' features and needs no second pass


class Kernel(Protocol):
    """A symmetric function from float64 rows, [n, features] and [m, features], to their [n, m] similarities.

    The built-in kernels are named tuples of tensors, so params that hold one can be batched and saved.
    """

    def __call__(self, a: Tensor, b: Tensor, /) -> Tensor: ...


class RBF(NamedTuple):
    """exp(−γ‖a − b‖²), less the constant 1, which would swamp a wide kernel and which centring removes anyway."""

    gamma: Tensor
    origin: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        if not _checks.untransformed(a, b, *self):
            return (-self.gamma * squared_by_product(a, b, self.origin)).expm1()
        a, b = a - self.origin, b - self.origin
        exponents = (a @ (2 * self.gamma * b).T).sub_(self.gamma * b.square().sum(1))
        return exponents.sub_(self.gamma * a.square().sum(1, keepdim=True)).clamp_max_(0).expm1_()


class Polynomial(NamedTuple):
    """(γ·a·b + constant)^degree, with `a` and `b` measured from `origin`."""

    gamma: Tensor
    constant: Tensor
    degree: Tensor
    origin: Tensor

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return (self.gamma * ((a - self.origin) @ (b - self.origin).T) + self.constant) ** self.degree


@summarized
class Params(NamedTuple):
    """The kernel, the training rows or landmarks, the map from their kernel values to coordinates, and variances."""

    kernel: Kernel
    points: Float[Tensor, "points features"]
    weights: Float[Tensor, "points k"]
    offsets: Float[Tensor, " k"]
    variances: Float[Tensor, " k"]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Tensor:
    """Each row's coordinates along the components.

    Args:
        x: Rows, [rows, features].
    """
    x = as_matrix(x, features=params.points.shape[1])
    blocks = _kernel_blocks(params.kernel, x, params.points)
    z = concatenated((block.double() @ params.weights - params.offsets for block in blocks), len(x))
    return z.to(float_dtype(x))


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
        x: Rows, [rows, features].
        k: The number of components.
        kernel: "rbf", exp(−γ‖a − b‖²); "polynomial", (γ·a·b + constant)^degree; "linear"; or a symmetric
            function from float64 tensors [n, features] and [m, features] to [n, m].
        gamma: By default 1 over the total variance for "rbf", and 1 over the mean of ‖x‖² for "polynomial".
        degree: Of the polynomial, by default 3.
        constant: Of the polynomial, by default 1.
        max_rows: More rows than this are refused.

    >>> x = torch.tensor([[0.0], [1.0], [5.0]])
    >>> transform(fit(x, 1, kernel="linear"), x).flatten()
    tensor([-2., -1.,  3.])
    """
    x = as_matrix(x)
    _checks.row_limit("x", len(x), max_rows, "use fit_nystrom")
    _check_count(k, len(x), "rows")
    function, points = _make_kernel(kernel, x, gamma, degree, constant), x.to(torch.float64, copy=True)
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
    """Kernel PCA within the span of some random rows (Williams and Seeger, 2001), in time linear in the rows.

    Args:
        x, k, kernel, gamma, degree, constant: As in `fit`.
        landmarks: The number of random rows.
    """
    x = as_matrix(x)
    landmarks = min(_checks.count("landmarks", landmarks), len(x))
    if landmarks > MAX_ROWS:
        raise ValueError(f"`landmarks` must be at most {MAX_ROWS}, for they make a square matrix; not {landmarks}")
    _check_count(k, landmarks, "landmarks")
    function = _make_kernel(kernel, x, gamma, degree, constant)
    points = x[random.permutation(key, len(x))[:landmarks].to(x.device)].double()
    basis = _weights(*_axes(function, points, landmarks)[1:])
    blocks = (block.double() @ basis for block in _kernel_blocks(function, x, points))
    features = concatenated(blocks, len(x)) if len(x) * landmarks <= _KEPT else None
    mean, directions, variances = pca.fit(pca.summarize(blocks) if features is None else features, k)
    real = variances > 1e-20 * variances[0]
    directions = directions.T * real
    params = Params(function, points, basis @ directions, mean @ directions, variances * real)
    z = transform(params, x) if features is None else features @ directions - params.offsets
    flips = signs(z.T)[:, 0]
    return params._replace(weights=params.weights * flips, offsets=params.offsets * flips)


def _make_kernel(
    kernel: str | Kernel, x: Tensor, gamma: Scalar | None, degree: int | None, constant: Scalar | None
) -> Kernel:
    """The kernel of that name, with defaults that do not depend on the units of `x`."""
    if not callable(kernel):
        _checks.choice("kernel", kernel, ("rbf", "polynomial", "linear"))
    if kernel != "polynomial" and (degree is not None or constant is not None):
        raise ValueError("`degree` and `constant` belong to kernel='polynomial'; choose it, or leave them out")
    if gamma is not None:
        if kernel not in ("rbf", "polynomial"):
            raise ValueError("`gamma` belongs to the 'rbf' and 'polynomial' kernels; leave it out")
        _checks.within("gamma", gamma, 0, open_low=True)
    if callable(kernel):
        return kernel
    mean, variances = column_moments(x)
    variances, one = variances * len(x) / (len(x) - 1), torch.ones_like(mean[0])
    if kernel == "linear":
        return Polynomial(one, 0 * one, one, mean)
    size = variances.sum() if kernel == "rbf" else (variances + mean.square()).sum()
    gamma = 1 / torch.where(size > 0, size, 1) if gamma is None else gamma * one
    if kernel == "rbf":
        return RBF(gamma, mean)
    constant, degree = 1.0 if constant is None else constant, 3 if degree is None else degree
    _checks.within("constant", constant, 0)
    return Polynomial(gamma, constant * one, _checks.count("degree", degree) * one, torch.zeros_like(mean))


def _kernel_blocks(kernel: Kernel, x: Tensor, points: Tensor) -> Iterator[Tensor]:
    """The checked values of the kernel between `x` and `points`, for a block of the rows of `x` at a time."""
    # A block stays in the cache, unless it needs more rows to repay the kernel's work on `points` alone.
    size = min(1 << 21, max(1 << 18, 4 * points.numel())) // max(points.shape)
    for rows in row_slices(len(x), max(1, size)):
        values, shape = kernel(x[rows].double(), points.double()), (len(x[rows]), len(points))
        if not isinstance(values, Tensor) or values.shape != shape:
            got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"`kernel(a, b)` must give a tensor of shape [len(a), len(b)] = {shape}, not {got}")
        if _checks.untransformed(values) and not torch.stack(values.aminmax()).isfinite().all():
            raise ValueError("`kernel` gave NaN or infinite values; rescale the data, or lower `gamma` or `degree`")
        yield values


def _axes(kernel: Kernel, points: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel matrix's column means, and the `k` leading eigenvalues and eigenvectors once it is centred."""
    gram, row = None, 0
    for block in _kernel_blocks(kernel, points, points):  # filled in place, so that there is one matrix of this size
        gram = block.new_empty(len(points), len(points), dtype=torch.float64) if gram is None else gram
        gram[row : row + len(block)], row = block, row + len(block)
    assert gram is not None
    size, plain = torch.linalg.matrix_norm(gram.detach()), _checks.untransformed(gram)
    if plain and (gram[:256] - gram[:, :256].T).norm() > 1e-5 * size:
        raise ValueError("`kernel` must be symmetric, but kernel(a, b) differs from kernel(b, a).T")
    means = gram.mean(0)
    values, vectors = manifolds.leading_eigenpairs(
        gram.sub_(means).sub_((means - means.mean())[:, None]), k, dense=not plain
    )
    return means, torch.where(values > 16 * epsilon(block) * size, values, 0), vectors


def _weights(values: Tensor, vectors: Tensor) -> Tensor:
    """The weights of unit directions in feature space. Each column sums to zero, which centres a new row's values."""
    return (vectors - vectors.mean(0)) * torch.where(values > 0, torch.where(values > 0, values, 1).rsqrt(), 0)


def _check_count(k: int, points: int, name: str) -> None:
    if points < 2:
        raise ValueError(f"kernel PCA needs at least two {name}")
    if _checks.count("k", k) > points:
        raise ValueError(f"`k` is {k}, but there are only {points} {name}; lower `k`")
