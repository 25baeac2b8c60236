"""Principal component analysis: the orthonormal directions of most variance (Pearson, 1901).

They are the leading eigenvectors of the covariance, Cv = λv, and the variances are the λ, over n − 1.
With weights, n is their sum. Without centring, C holds the products of the rows themselves: a truncated SVD.
Each component's largest entry is positive, and of entries that tie within 1e-4, the first. Params are always float64.

>>> x = torch.tensor([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
>>> transform(fit(x, 1), x).flatten().tolist()
[-2.0, 0.0, 2.0]
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, _distances, random, tree
from fnunsup._numerics import (
    cached_rows,
    centered_blocks,
    epsilon,
    float_dtype,
    lower_median,
    map_rows,
    row_blocks,
    running_sum,
    safe_sqrt,
)
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_weights, column_order, is_sparse
from fnunsup.data.rows import column_means, column_moments, row_mean
from fnunsup.data.sparse import Matrix, Sparse, as_rows, centered, take_rows
from fnunsup.models._shared import spectra
from fnunsup.models._shared.axes import fix_signs, project, restore
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.backends import cpu
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

_MEDIUM = 10**6  # rows × features × the lesser of them, from which `fit` tries products before the SVD
_LARGE = 2 * 10**7  # the same, from which it tries them in float32 first
_NARROW = 32  # columns, up to which NumPy has a faster product of a matrix with itself
_TWO_ROWS = 2 - 1e-9  # the sum of weights from which they are counts
_LOST = 1e-22  # the share of a variance that the rounding of long sums may leave where columns cancel
_STRIP = 128  # columns of the covariance in one product


@summarized
class Params(NamedTuple):
    """The mean, the orthonormal components, and the variance along each."""

    mean: Float[Tensor, " features"]
    components: Float[Tensor, "k features"]
    variances: Float[Tensor, " k"]


class Summary(NamedTuple):
    """All that PCA needs of some rows. `root.T @ root` is their covariance times `rows - 1`."""

    rows: Tensor
    mean: Float[Tensor, " features"]
    root: Float[Tensor, "rank features"]
    epsilon: Tensor  # of the coarsest dtype among them


class Columns(NamedTuple):
    """Each column's mean and variance, and the variance that rounding alone could cause. `algorithm` carries them."""

    mean: Tensor
    variances: Tensor
    rounding: Tensor


@_columns.matched("params", "x")
def transform(params: Params, x: Any, *, whiten: bool = False) -> Tensor:
    """Each row's coordinates along the components.

    Args:
        x: Rows, [rows, features], dense or sparse.
        whiten: Scale the coordinates to variance 1. Along a component with no variance they are 0.
    """
    components, variances = params.components.double(), params.variances[:, None]
    if whiten:
        null = variances == 0
        components = components * torch.where(null, 0, torch.where(null, 1, variances).rsqrt())
    return project(x, params.mean, components)


def inverse_transform(params: Params, z: Any, *, whiten: bool = False) -> Tensor:
    """The rows that have the given coordinates.

    Args:
        z: Coordinates, [rows, k].
        whiten: Whether `z` was whitened by `transform`.
    """
    basis = params.components * params.variances.sqrt()[:, None] if whiten else params.components
    return restore(z, params.mean, basis)


@_columns.matched("params", "x")
def explained(params: Params, x: Any, *, weights: Any = None) -> Tensor:
    """Each component's share of the total variance of `x` about its own mean.

    Args:
        x: The training rows or held-out rows, dense or sparse, or a `Summary`.
        weights: As in `fit`.
    """
    if getattr(params, "_fields", None) != Params._fields:
        raise TypeError("`params` must come from PCA: only orthonormal components divide the variance into shares")
    x, weights, (rows, _) = _checked(x, weights, len(params.mean))
    if isinstance(x, Sparse) or weights is not None:
        root, _ = _root(x, weights, center=True)
        return torch.cat([(root @ part.T).square().sum(0) for part in params.components.double().split(32)])
    if isinstance(x, Summary):
        order = column_order(_columns.names_of(x), _columns.names_of(params), "x", "params")
        x = Summary(x.rows, x.mean[order], x.root[:, order], x.epsilon)
    own = _columns_of(x)
    blocks = [x.root] if isinstance(x, Summary) else centered_blocks(x, own.mean)
    squares = sum((block @ params.components.double().T).square().sum(0) for block in blocks)
    total = own.variances.sum() * (rows - 1)
    return squares / torch.where(total > 0, total, 1)


def summarize(chunks: Iterable[Any], start: Summary | None = None) -> Summary:
    """A `Summary` for `fit`, from one pass over data that need not fit in memory.

    It holds a few times features² numbers at most. The root is kept short by QR, which unlike a covariance does
    not square the condition number.

    Args:
        chunks: A list or generator of arrays of rows.
        start: The summary of earlier rows, to which these are added.
    """
    if hasattr(chunks, "shape"):
        raise TypeError("`chunks` must be a list or generator of arrays, not one array; pass [x]")
    rows, mean, parts, coarsest = 0, None, [], 0.0
    if start is not None:
        rows, mean, parts, coarsest = int(start.rows), start.mean, [start.root], float(start.epsilon)
    held, names, source = sum(map(len, parts)), _columns.names_of(start), "start"
    for i, chunk in enumerate(chunks):
        if getattr(chunk, "shape", ())[:1] == (0,):
            continue
        if names is None:
            names, source = _columns.names_of(chunk), f"chunks[{i}]"
        chunk = as_matrix(_columns.aligned(chunk, names, f"chunks[{i}]", source), f"chunks[{i}]")
        if mean is None:
            mean = chunk[0].double()
        if chunk.shape[1] != len(mean):
            raise ValueError(f"`chunks[{i}]` has {chunk.shape[1]} features, but earlier rows have {len(mean)}")
        coarsest = max(coarsest, epsilon(chunk))
        for block in row_blocks(chunk):
            # The merge of Chan, Golub and LeVeque, with the term between the two means spread over the new rows.
            moved, total = block.double() - mean, rows + len(block)
            shift = moved.mean(0)
            parts.append(moved - (1 - math.sqrt(rows / total)) * shift)
            rows, mean, held = total, mean + shift * (len(block) / total), held + len(block)
            what = f"the summary of {rows:,} rows and {len(mean):,} features"
            check_room(2 * held * len(mean), mean.device, what, "use pca.fit_randomized, or pca.algorithm on batches")
            if held > 4 * len(mean):
                parts, held = [_shortened(parts)], len(mean)
    if mean is None:
        raise ValueError("`chunks` has no rows; a generator can be read only once")
    root = _shortened(parts) if held > len(mean) else torch.cat(parts)
    counts = torch.tensor([rows, coarsest], dtype=torch.float64, device=mean.device)
    return _columns.named(Summary(counts[0].long(), mean, root, counts[1]), names)


def algorithm(k: int, *, rate: Rate | None = None) -> Algorithm:
    """Oja's rule (1982) for minibatches: w ← w + rate·mean(y·x)/λ with y = w·x, then Gram-Schmidt.

    The metric "error" is a row's squared distance from its reconstruction.

    Args:
        k: The number of components.
        rate: A number in (0, 1] or a schedule, by default 10 / (10 + step). It has no units, because λ is the
            running variance of y.

    >>> import fnunsup as fu
    >>> x = fu.random.normal(fu.random.key(0), (200, 3)) * torch.tensor([1.0, 5.0, 1.0])
    >>> run = fu.fit(fu.random.key(1), algorithm(1), x, steps=20, batch_size=50, progress=False)
    >>> int(run.params.components.argmax())
    1
    """
    k = _checks.count("k", k)
    _checks.rate(rate)

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x, _, (rows, features) = _checked(as_matrix(data, "data"))
        own, count = _columns_of(x), torch.zeros((), dtype=torch.int64, device=x.device)
        if params is None:
            start = torch.linalg.qr(random.normal(key, (features, _count(k, rows, features)), dtype=torch.float64))
            params = Params(own.mean, fix_signs(start.Q.T), start.Q.T.square() @ own.variances)
        elif params.components.shape != (k, features):
            raise ValueError(f"`params` must have components of shape {(k, features)}, for this `k` and data")
        return State(tree.map(Tensor.double, params), (own, count + rows, count))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (mean, components, variances), (own, rows, count) = state
        size = 10 / (10 + count.double()) if rate is None else value_at(rate, count)
        x = batch.double() - mean
        y = x @ components.T
        variances = (1 - size) * variances + size * y.square().mean(0) * rows / (rows - 1)
        pull = y.T @ x / (len(x) * torch.where(variances > 0, variances, 1)[:, None])
        moved = fix_signs(torch.linalg.qr((components + size * pull).T).Q.T)
        params = Params(mean, moved, _without_noise(variances, components, own))
        return State(params, (own, rows, count + 1)), evaluate(state.params, key, batch)

    def evaluate(params: Params, key: Key, data: Tensor) -> Info:
        x = data.double() - params.mean
        return {"error": (x - x @ params.components.T @ params.components).square().sum(1)}

    return Algorithm(init, step, evaluate, _describe.call("pca", k, rate=rate))


@_columns.fitted_on("x")
def fit(
    x: Any, k: int | None = None, *, share: float | None = None, center: bool = True, weights: Any = None
) -> Params:
    """Exact PCA. With neither `k` nor `share`, it gives all the components.

    It takes the SVD of the centred rows. For larger data on a CPU, it first tries the faster eigenvectors of the
    covariance, or of the rows' Gram matrix. It keeps them only if their errors are 10,000 times smaller than the gaps
    between the variances, or a million times for float64 data. A sparse matrix is never made dense: its
    components come from products with it, to about four digits, or six for float64 data.

    Args:
        x: Rows, dense or sparse, or the result of `summarize`.
        k: The number of components.
        share: In place of `k`, keep the fewest components that have this share of the variance.
        center: Whether to subtract the mean. Without that it is the truncated SVD, or latent semantic analysis: the
            `mean` is zero, and the variances and `share` are about zero too.
        weights: How many times each row counts. If they sum to less than 2 they are taken as shares, and the variances
            are divided by Σw − Σw²/Σw in place of Σw − 1, so that equal shares give the unweighted fit.

    >>> x = torch.tensor([[-3.0, 0.0], [3.0, 0.0], [0.0, -0.1], [0.0, 0.1]])
    >>> len(fit(x, share=0.95).components)
    1
    """
    x, weights, (rows, features) = _checked(x, weights)
    if share is None:
        k = _count(min(rows, features) if k is None else k, rows, features)
    elif k is not None:
        raise ValueError("give `k` or `share`, not both")
    elif not 0 < share <= 1:
        raise ValueError(f"`share` must be in (0, 1], such as 0.95, not {share}")
    if isinstance(x, Summary) and not center:
        x = Summary(x.rows, 0 * x.mean, torch.cat([x.root, math.sqrt(rows) * x.mean[None]]), x.epsilon)
    if not isinstance(x, Summary) and (isinstance(x, Sparse) or weights is not None or not center):
        return _from_root(*_root(x, weights, center), k, share, _tolerance(x))
    if isinstance(x, Tensor):
        what = f"exact PCA of {rows:,} rows and {features:,} features"
        check_room(4 * min(rows, features) * features, x.device, what, "reduce them with pca.fit_randomized")
        for dtype in _dtypes_to_try(x, k):
            cpu.keep_freed_memory()
            with cpu.fast_products():
                if params := _by_products(x, k, share, dtype):
                    return params
        x = summarize([x])
    params = _tidy(*_principal_axes(x.root, rows), _columns_of(x))
    return _first(params, k or _enough(params.variances, share))


@_columns.fitted_on("x")
def fit_randomized(key: Key, x: Any, k: int, *, extra: int | None = None, passes: int = 8) -> Params:
    """Approximate PCA by subspace iteration (Halko, Martinsson and Tropp, 2011), with no features² matrix.

    Args:
        x: Rows, [rows, features], dense or sparse.
        k: The number of components.
        extra: How many more directions to follow, for accuracy. By default it is k + 10.
        passes: The number of products with the covariance, each of which reads all rows.
    """
    x, _, (rows, features) = _checked(x if is_sparse(x) else as_matrix(x))
    k = _count(k, rows, features)
    width = min(k + (k + 10 if extra is None else _checks.count("extra", extra, 0)), rows, features)
    key, passes = random.checked(key).to(x.device), _checks.count("passes", passes)
    if isinstance(x, Sparse):
        root, own = _root(x, None, center=True)
        basis = spectra.subspace_iteration(key, spectra.gram_product(root), width, features, passes)
        shares, directions = _principal_axes(root @ basis.T, 2)
        return _first(_tidy(shares * own.variances.sum(), directions @ basis, own), k)
    own, elements = _columns_of(x), max(1 << 20, features * width)

    def product(basis: Tensor) -> Tensor:
        return running_sum(basis @ block.T @ block for block in centered_blocks(x, own.mean, elements))

    basis = spectra.subspace_iteration(key, product, width, features, passes)
    return _first(_tidy(*_within(basis, x, own.mean), own), k)


def _principal_axes(root: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The variances and components of this many rows, from the root of their `Summary`."""
    wide = len(root) < root.shape[1]  # LAPACK is faster on its transpose
    left, values, right = torch.linalg.svd(root.T if wide else root, full_matrices=False)
    return values.square() / (rows - 1), left.T if wide else right


def _within(basis: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """The variances and components of `x` within the span of the orthonormal rows of `basis`."""
    inside = summarize((basis @ block.T).T for block in centered_blocks(x, mean, max(1 << 18, 4 * basis.numel())))
    variances, directions = _principal_axes(inside.root, len(x))
    return variances, directions @ basis


# Sparse, weighted or uncentred rows, as a matrix whose singular vectors are the components.


def _root(x: Tensor | Sparse, weights: Tensor | None, center: bool) -> tuple[Matrix, Columns]:
    """A matrix for which rootᵀ·root is the covariance over the total variance, and the columns."""
    weights = torch.ones(len(x), dtype=torch.float64, device=x.device) if weights is None else weights
    total = weights.sum()
    shares = weights / total
    correction = 1 - torch.where(total < _TWO_ROWS, shares.square().sum(), 1 / total)
    if isinstance(x, Sparse):
        root, mean, squares = centered(x.double(), shares, center)
        return root / _norm(squares), _with_rounding(mean, squares / correction, epsilon(x))
    check_room(1.5 * x.numel(), x.device, "PCA of a float64 copy of `x`", "fit fewer rows")
    mean = column_means(x, shares) if center else shares.new_zeros(x.shape[1])
    squares = row_mean(lambda block: (block.double() - mean).square(), x, shares)
    scales = safe_sqrt(shares)[:, None] / _norm(squares)
    rows = map_rows(lambda block: (block[0].double() - mean) * block[1], (x, scales), cached_rows(x))
    return rows, _with_rounding(mean, squares / correction, epsilon(x))


def _norm(squares: Tensor) -> Tensor:
    return torch.where(squares.any(), squares.sum(), 1).sqrt()


def _from_root(root: Matrix, own: Columns, k: int | None, share: Any, tol: float) -> Params:
    (rows, features), size, total = root.shape, min(root.shape), own.variances.sum()
    if isinstance(root, Tensor) and not _dtypes_to_try(root, k):
        shares, components = _principal_axes(root, 2)
        params = _tidy(shares * total, components, own)
        return _first(params, k or _enough(params.variances, share))
    count, tall = k or min(16, size), root.T if rows < features else root
    cpu.keep_freed_memory()
    while True:
        what = f"PCA of {rows:,} rows and {features:,} features, with {count:,} components,"
        check_room(4 * count * (features + min(size, 12 * count)), root.device, what, "pass a lower `k`")
        shares, vectors = spectra.gram_eigenpairs(tall, count, tol)
        complete = len(shares) == size or shares[-1] < _LOST
        if k or complete or (missing := share - float(shares.sum())) <= 0:
            break
        count = min(size, max(2 * len(shares), len(shares) + int(1.5 * missing / shares[-1])))
    k = k or (_enough(shares, share) if complete else _enough(shares, share / float(shares.sum())))
    components = torch.linalg.qr(tall @ vectors[:k].T if rows < features else vectors[:k].T).Q.T
    return _tidy(shares[:k] * total, components, own._replace(rounding=own.rounding + _LOST * own.variances))


# The faster way to the exact answer. Values choose its course, so it is not for `vmap` or `grad`.


def _dtypes_to_try(x: Tensor, k: int | None) -> list[torch.dtype]:
    work = x.numel() * min(x.shape)
    if work < _MEDIUM or not x.is_cpu or not _checks.untransformed(x):
        return []
    few = k is None or 3 * k <= min(x.shape)  # float32 seldom tells the small variances apart
    rough = work >= _LARGE and few and float_dtype(x) == torch.float32 and _distances.exact_products(x.device)
    return [torch.float32] * rough + [torch.float64]


def _tolerance(x: Tensor | Sparse) -> float:
    return 1e-4 if float_dtype(x) == torch.float32 else 1e-6


def _by_products(x: Tensor, k: int | None, share: float | None, dtype: torch.dtype) -> Params | None:
    """PCA from products of `x` with itself in `dtype`, or None if they are not accurate enough.

    Components that rounding may have mixed with their neighbours are told apart by a second pass in float64.
    """
    tol, wide = _tolerance(x), len(x) < x.shape[1]
    if not (found := _eigenpairs(x, k, share, dtype, tol)):
        return None
    k, values, vectors, noise, own = found
    noise += 1e-15 * float(values[0])
    if share and (1 - share) * own.variances.sum() <= min(x.shape) * noise:  # rounding would decide `k`
        return None
    # Beyond the rank any direction will do, unless a whole column is lost in rounding.
    beyond_rank = values[k - 1] <= noise and not ((own.variances > 0) & (own.variances * tol <= noise)).any()
    if len(values) < min(x.shape) and (values[k - 1] - values[-1]) * tol <= noise and not beyond_rank:
        return None  # one that was not found may belong among the first k
    # A factor common to all columns makes every entry large, and their errors add up along a weak component.
    summed = 2 * torch.finfo(dtype).eps * values[0] / min(x.shape) ** 0.5
    if dtype == torch.float32 and values[k - 1] * tol <= summed and not beyond_rank:
        return None
    close = -torch.cat([values, values.new_zeros(1)]).diff() * tol <= noise  # to the next
    end = k + int(close[k - 1 : -1].cumprod(0).sum())
    mixed = (close | torch.cat([close.new_zeros(1), close[:-1]]))[:end]
    values, vectors = values[:end], vectors[:end]
    if mixed.sum() > max(min(x.shape) // 3, 16):
        return None
    if wide:
        mixed |= dtype == torch.float32  # or the components would be orthogonal only to seven digits
        values[mixed], vectors = _from_scores(vectors, mixed, x, own.mean)
        if ((vectors[mixed] @ vectors[~mixed].T).abs() > 1e-9).any():
            return None
    elif mixed.any():
        values[mixed], vectors[mixed] = _within(vectors[mixed], x, own.mean)
    params = _first(_tidy(values, vectors, own), k)
    return params if ((params.variances == 0) | (params.variances > noise)).all() else None


def _from_scores(scores: Tensor, mixed: Tensor, x: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """The variances of those `scores` that are `mixed`, once they are told apart, and the components of all."""
    width = max(1, (1 << 19) // len(x))
    parts = zip(x.split(width, 1), mean.split(width), strict=True)
    components = torch.cat([scores @ (block.double() - own) for block, own in parts], 1)
    components[~mixed] = clear = torch.nn.functional.normalize(components[~mixed], dim=1, eps=0)
    variances, components[mixed] = _principal_axes(components[mixed] - components[mixed] @ clear.T @ clear, len(x))
    return variances, components


def _eigenpairs(
    x: Tensor, k: int | None, share: float | None, dtype: torch.dtype, tol: float
) -> tuple[int, Tensor, Tensor, float, Columns] | None:
    """`k`, a few more than `k` variances with their vectors, the size of the rounding errors, and the columns.

    The vectors are those of the covariance, or for wide data of the Gram matrix, which is smaller.
    """
    from scipy.linalg import eigh

    (rows, features), size, info = x.shape, min(x.shape), torch.finfo(dtype)
    # For few components of many, products with the rows are cheaper than the matrix. They need a centred copy.
    if k and size > max(1000, 4 * spectra.lanczos_sizes(k)[2]) and (rows <= 4 * features or x.numel() <= 1 << 27):
        moved, own, diagonal = _centered(x, dtype)
        noise, tall = info.eps * float(diagonal.max()) + info.tiny, moved.T if rows < features else moved
        found = spectra.block_lanczos(lambda v: v.to(dtype) @ tall.T @ tall / (rows - 1), k, size, tol, noise)
        if found or dtype == torch.float32:
            return None if found is None else (k, *found, noise, own)
    if rows < features:
        moved, own, _ = _centered(x, dtype)
        upper = x.new_zeros(rows, rows, dtype=torch.float64)
        for block in moved.split(2048, 1):
            _add_products(upper, block.T)
        matrix = _mirrored(upper).div_(rows - 1)
    else:
        matrix, own = _covariance(x, dtype)
    if not matrix.sum().isfinite():
        return None
    k = k or _enough(torch.linalg.eigvalsh(matrix).flip(0), share)
    (count, _, most), noise = spectra.lanczos_sizes(k), info.eps * float(matrix.diagonal().max()) + info.tiny
    if size > 3 * most:
        rounded = matrix.to(dtype)
        if found := spectra.block_lanczos(lambda v: v.to(dtype) @ rounded, k, size, tol, noise):
            return k, *found, noise, own
    if size > max(4 * count, 128):
        values, vectors = map(torch.from_numpy, eigh(matrix.numpy(), subset_by_index=(size - count, size - 1)))
    else:
        values, vectors = torch.linalg.eigh(matrix)
    return k, values.flip(0), vectors.T.flip(0), noise, own


def _centered(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Columns, Tensor]:
    """A centred copy of `x` in `dtype`, its columns, and the diagonal of the matrix of `_eigenpairs`."""
    origin = _origin(x, dtype)
    moved = x.to(dtype, copy=True).sub_(origin)
    shift = moved.mean(0)
    moved -= shift
    squares = running_sum(block.square().sum(0) for block in row_blocks(moved, 1 << 17)).double() / (len(x) - 1)
    diagonal = moved.norm(dim=1).square() / (len(x) - 1) if len(x) < x.shape[1] else squares
    return moved, _with_rounding(origin.double() + shift, squares, epsilon(x)), diagonal


def _origin(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The median of a sample of the rows, which no outlier drags away. It is exact for a constant column."""
    return lower_median(x[:: -(-len(x) // 32)].to(dtype), 0)[0]


def _add_products(upper: Tensor, x: Tensor) -> None:
    """Add xᵀ·x to the upper triangle of `upper`, which is half the work."""
    if len(upper) <= _NARROW:
        # In pieces that are too small to wake NumPy's threads, which would then spin beside torch's.
        rows, size = x.numpy(), 50_000 // len(upper) ** 2
        rest, pieces = rows[: len(x) % size], rows[len(x) % size :].reshape(-1, size, len(upper))
        with np.errstate(all="ignore"):  # if float32 overflows, `fit` sees that and goes on in float64
            upper += torch.from_numpy((pieces.transpose(0, 2, 1) @ pieces).sum(0) + rest.T @ rest)
        return
    for i in range(0, len(upper), _STRIP):
        upper[i : i + _STRIP, i:] += x[:, i : i + _STRIP].T @ x[:, i:]


def _mirrored(upper: Tensor) -> Tensor:
    return torch.where(torch.ones_like(upper, dtype=torch.bool).triu_(), upper, upper.T)


def _covariance(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Columns]:
    """The covariance, from products in `dtype` of centred blocks, summed in float64."""
    (rows, features), origin = x.shape, _origin(x, dtype)
    size = 2048 if dtype == torch.float32 else max(2048, (1 << 17) // features)  # float32 must not sum many rows
    buffer = x.new_empty(min(rows, size), features, dtype=dtype)
    upper, sums = (x.new_zeros(shape, dtype=torch.float64) for shape in ((features, features), features))
    for block in x.split(size):
        moved = buffer[: len(block)].copy_(block).sub_(origin)
        sums += moved.sum(0)
        _add_products(upper, moved)
    shift = sums / rows
    matrix = _mirrored(upper).addr_(shift, shift, alpha=-rows).div_(rows - 1)
    return matrix, _with_rounding(origin + shift, matrix.diagonal(), epsilon(x))


def _tidy(variances: Tensor, components: Tensor, own: Columns) -> Params:
    """Params with the variances in falling order, those that are only rounding set to zero, and the usual signs."""
    variances, order = _without_noise(variances, components, own).sort(descending=True, stable=True)
    return Params(own.mean, fix_signs(components[order]), variances)


def _first(params: Params, k: int) -> Params:
    return Params(params.mean, params.components[:k].clone(), params.variances[:k].clone())


def _enough(variances: Tensor, share: Any) -> int:
    """The fewest of the descending `variances` that add up to `share` of them all."""
    if _checks.plain(variances).shape != variances.shape:
        raise ValueError("`share` makes shapes depend on the data, which vmap cannot do; pass `k`")
    totals = variances.cumsum(0)
    return int((totals < share * totals[-1] * (1 - 1e-14)).sum()) + 1


def _columns_of(x: Tensor | Summary) -> Columns:
    if isinstance(x, Summary):
        return _with_rounding(x.mean, x.root.square().sum(0) / (x.rows - 1), x.epsilon)
    mean, variances = column_moments(x)
    return _with_rounding(mean, variances * len(x) / (len(x) - 1), epsilon(x))


def _with_rounding(mean: Tensor, variances: Tensor, epsilon: float | Tensor) -> Columns:
    return Columns(mean, variances, (2 * epsilon) ** 2 * (mean.square() + variances))


def _without_noise(variances: Tensor, components: Tensor, own: Columns) -> Tensor:
    """`variances`, with zero where columns cancel down to their rounding, which whitening would magnify."""
    floor = components.square() @ torch.minimum(own.rounding, 1e-4 * own.variances)
    return torch.where(variances <= floor + 1e-27 * own.variances.sum(), 0, variances)


def _shortened(parts: list[Tensor]) -> Tensor:
    """A root of the same covariance as the stacked `parts`, with no more rows than columns."""
    stacked = torch.cat(parts)
    return torch.linalg.qr(stacked, mode="r" if _checks.untransformed(stacked) else "reduced").R  # grad needs Q


def _checked(x: Any, weights: Any = None, features: int | None = None) -> tuple[Any, Tensor | None, tuple[int, int]]:
    """`x` as a matrix or a `Summary`, the weights, and the shape. Rows of weight 0 are dropped."""
    if isinstance(x, Summary):
        if weights is not None:
            raise ValueError("`weights` need the rows themselves, and `x` is a summary of them; pass the rows")
        shape = int(x.rows), as_matrix(x.root, features=features).shape[1]
    else:
        x = as_rows(x, features=features)
        weights = as_weights(weights, len(x), x.device)
        if weights is not None and _checks.untransformed(weights) and not weights.all():
            x, weights = take_rows(x, weights > 0), weights[weights > 0]
        shape = len(x), x.shape[1]
    if shape[0] < 2 and (weights is None or _checks.anywhere(weights.sum() < _TWO_ROWS)):
        raise ValueError(
            f"`x` has one row{'' if weights is None else ' that counts'}, and a variance needs at least two"
        )
    return x, weights, shape


def _count(k: Any, rows: int, features: int) -> int:
    if isinstance(k, float) and 0 < k < 1:
        raise TypeError(f"`k` is a number of components; for a share of the variance, use fit(x, share={k})")
    if _checks.count("k", k) > min(rows, features):
        raise ValueError(f"`k` is {k}, but the data has only {rows} rows and {features} features; lower `k`")
    return int(k)
