"""Principal component analysis: the orthonormal directions of most variance (Pearson, 1901).

They are the leading eigenvectors of the covariance, Cv = λv, and the variances are the λ, over n − 1.
Each component's largest entry is positive. Params are always float64.

>>> x = torch.tensor([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]])
>>> transform(fit(x, 1), x).flatten().tolist()
[-2.0, 0.0, 2.0]
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random, tree
from fnunsup._numerics import centered_blocks, float_dtype
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.models import _pca_summary
from fnunsup.models._pca_summary import Columns, Summary, columns, summarize, without_noise
from fnunsup.models._shared.axes import fix_signs, project, restore
from fnunsup.optim.schedules import Rate, value_at
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

_WORTH_A_SHORTCUT = 10**8  # rows × features²


@summarized
class Params(NamedTuple):
    mean: Float[Tensor, " features"]
    components: Float[Tensor, "k features"]
    variances: Float[Tensor, " k"]


@_columns.matched("params", "x")
def transform(params: Params, x: Any, *, whiten: bool = False) -> Tensor:
    """Each row's coordinates. With `whiten` they have variance 1, or are 0 along a component with no variance."""
    components, variances = params.components.double(), params.variances[:, None]
    if whiten:
        null = variances == 0
        components = components * torch.where(null, 0, torch.where(null, 1, variances).rsqrt())
    return project(x, params.mean, components)


def inverse_transform(params: Params, z: Any, *, whiten: bool = False) -> Tensor:
    """The rows that have the coordinates `z`."""
    basis = params.components * params.variances.sqrt()[:, None] if whiten else params.components
    return restore(z, params.mean, basis)


@_columns.matched("params", "x")
def explained(params: Params, x: Any) -> Tensor:
    """Each component's share of the total variance of `x`, which may be held-out rows or a `Summary`."""
    if getattr(params, "_fields", None) != Params._fields:
        raise TypeError("`params` must come from PCA: only orthonormal components divide the variance into shares")
    x, (rows, _) = _checked(x, features=len(params.mean))
    if isinstance(x, Summary):
        x = _pca_summary.aligned(x, _columns.names_of(params))
    own = columns(x)
    blocks = [x.root] if isinstance(x, Summary) else centered_blocks(x, own.mean)
    squares = sum((block @ params.components.double().T).square().sum(0) for block in blocks)
    total = own.variances.sum() * (rows - 1)
    return squares / torch.where(total > 0, total, 1)


def algorithm(k: int, *, rate: Rate | None = None) -> Algorithm:
    """Oja's rule (1982) for minibatches: w ← w + rate·mean(y·x)/λ with y = w·x, then Gram-Schmidt.

    λ is the running variance of y, so `rate` has no units. By default it is 10 / (10 + step).
    The metric "error" is a row's squared distance from its reconstruction.
    """
    k = _checks.count("k", k)
    _checks.rate(rate)

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x, (rows, features) = _checked(as_matrix(data, "data"))
        own, count = columns(x), torch.zeros((), dtype=torch.int64, device=x.device)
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
        params = Params(mean, moved, without_noise(variances, components, own))
        return State(params, (own, rows, count + 1)), evaluate(state.params, key, batch)

    def evaluate(params: Params, key: Key, data: Tensor) -> Info:
        x = data.double() - params.mean
        return {"error": (x - x @ params.components.T @ params.components).square().sum(1)}

    return Algorithm(init, step, evaluate, _describe.call("pca", k, rate=rate))


@_columns.fitted_on("x")
def fit(x: Any, k: int | None = None, *, share: float | None = None) -> Params:
    """Exact PCA of rows, or of `summarize(chunks)`: `k` components, or the fewest with a `share` of the variance.

    With neither, it gives all of them.
    """
    x, (rows, features) = _checked(x)
    if share is None:
        k = _count(min(rows, features) if k is None else k, rows, features)
    elif k is not None:
        raise ValueError("give `k` or `share`, not both")
    elif not 0 < share <= 1:
        raise ValueError(f"`share` must be in (0, 1], such as 0.95, not {share}")
    if isinstance(x, Tensor):
        what = f"exact PCA of {rows:,} rows and {features:,} features"
        check_room(4 * min(rows, features) * features, x.device, what, "reduce them with pca.fit_randomized")
        large = rows >= features and rows * features**2 >= _WORTH_A_SHORTCUT
        if large and x.is_cpu and _checks.untransformed(x) and (params := _by_covariance(x, k, share)):
            return params
        x = summarize([x])
    _, values, directions = torch.linalg.svd(x.root, full_matrices=False)
    params = _tidy(values.square() / (rows - 1), directions, columns(x))
    return _first(params, k or _enough(params.variances, share))


@_columns.fitted_on("x")
def fit_randomized(key: Key, x: Any, k: int, *, extra: int | None = None, passes: int = 8) -> Params:
    """Approximate PCA by subspace iteration (Halko, Martinsson and Tropp, 2011), with no features² matrix.

    It follows `k + extra` directions, by default 2k + 10, for `passes` products with the covariance.
    """
    x, (rows, features) = _checked(as_matrix(x))
    k = _count(k, rows, features)
    width = min(k + (k + 10 if extra is None else _checks.count("extra", extra, 0)), rows, features)
    own, elements = columns(x), max(1 << 20, features * width)
    basis = random.normal(random.checked(key).to(x.device), (features, width), dtype=torch.float64)
    for _ in range(_checks.count("passes", passes)):
        basis = torch.linalg.qr(sum(block.T @ (block @ basis) for block in centered_blocks(x, own.mean, elements))).Q
    inside = summarize(block @ basis for block in centered_blocks(x, own.mean))
    _, values, directions = torch.linalg.svd(inside.root, full_matrices=False)
    return _first(_tidy(values.square() / (rows - 1), directions @ basis.T, own), k)


def _by_covariance(x: Tensor, k: int | None, share: float | None) -> Params | None:
    """PCA from the coarsest products whose rounding is far below every gap between the variances, if any are."""
    from scipy.linalg import eigh

    for dtype in dict.fromkeys([float_dtype(x), torch.float64]):
        matrix, own = _pca_summary.covariance(x, dtype)
        if not matrix.isfinite().all():
            continue
        count = k or _enough(torch.linalg.eigvalsh(matrix).flip(0), share)
        wanted = max(0, len(matrix) - count - 1), len(matrix) - 1  # one more, for the last gap
        values, vectors = (torch.from_numpy(a).flip(-1) for a in eigh(matrix.numpy(), subset_by_index=wanted))
        gaps = -torch.cat([values, values.new_zeros(1)]).diff()[:count]
        noise = torch.finfo(dtype).eps * own.variances.max() + torch.finfo(dtype).tiny
        if len(values) >= count and noise < 1e-4 * gaps.min() and 1e-11 * values[0] < gaps.min():
            return _first(_tidy(values, vectors.T, own), count)
    return None


def _tidy(variances: Tensor, components: Tensor, own: Columns) -> Params:
    variances, order = without_noise(variances, components, own).sort(descending=True, stable=True)
    return Params(own.mean, fix_signs(components[order]), variances)


def _first(params: Params, k: int) -> Params:
    return Params(params.mean, params.components[:k].clone(), params.variances[:k].clone())


def _enough(variances: Tensor, share: Any) -> int:
    """The fewest of the descending `variances` that add up to `share` of them all."""
    if _checks.plain(variances).shape != variances.shape:
        raise ValueError("`share` makes shapes depend on the data, which vmap cannot do; pass `k`")
    totals = variances.cumsum(0)
    return int((totals < share * totals[-1] * (1 - 1e-14)).sum()) + 1


def _checked(x: Any, features: int | None = None) -> tuple[Any, tuple[int, int]]:
    """`x` as a tensor or a `Summary`, and the shape of its rows."""
    if isinstance(x, Summary):
        shape = int(x.rows), as_matrix(x.root, features=features).shape[1]
    else:
        x = as_matrix(x, features=features)
        shape = len(x), x.shape[1]
    if shape[0] < 2:
        raise ValueError("`x` has one row, and a variance needs at least two")
    return x, shape


def _count(k: Any, rows: int, features: int) -> int:
    if isinstance(k, float) and 0 < k < 1:
        raise TypeError(f"`k` is a number of components; for a share of the variance, use fit(x, share={k})")
    if _checks.count("k", k) > min(rows, features):
        raise ValueError(f"`k` is {k}, but the data has only {rows} rows and {features} features; lower `k`")
    return int(k)
