"""Factor analysis by EM (Rubin and Thayer, 1982), and probabilistic PCA (Tipping and Bishop, 1999).

x = μ + Λ·z + ε, with z ~ N(0, I) and ε ~ N(0, Ψ) for a diagonal Ψ, so x ~ N(μ, Λ·Λᵀ + Ψ).
NaN in `x` is a missing value, and is integrated out. Params are always float64.

>>> params = Params(torch.zeros(2), torch.ones(2, 1), torch.ones(2))
>>> impute(params, torch.tensor([[4.0, torch.nan]]))
tensor([[4., 2.]])
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random, tree
from fnunsup._numerics import Scalar, cholesky, concatenated, float_dtype, map_rows, numeric
from fnunsup._sizes import check_draw, check_room
from fnunsup.data.arrays import as_matrix, as_weights, to_tensor, with_columns
from fnunsup.data.sparse import take_rows
from fnunsup.models import pca
from fnunsup.models._shared import racing
from fnunsup.models._shared.axes import restore, signs
from fnunsup.models._shared.restarts import all_restarts, refuse_transforms, warn_caller, warn_unless_converged
from fnunsup.models._shared.spectra import rough_svd
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import Tree, summarized

FLOOR = 1e-6
_LEAPS = (0.0, 0.4, 1.2, 4.0)  # the extrapolations to try, in multiples of the last two steps' movement
_VARIMAX_SWEEPS = 200
_COPIES = 18  # arrays of the data's size that a step holds, if it forms residuals
_LARGE = 1 << 11  # min(rows, features) × features, from which `fit` saves on restarts and on residuals


@summarized
class Params(NamedTuple):
    """μ, Λ, and the diagonal of Ψ."""

    mean: Float[Tensor, " features"]
    loadings: Float[Tensor, "features k"]
    noise_variances: Float[Tensor, " features"]


class HeywoodWarning(UserWarning):
    """The likelihood is highest where some column has no noise of its own."""


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row, of its known values.

    Args:
        x: Rows, [rows, features], with NaN for a missing value.
    """
    data = _as_data(x)
    return _like(data, _infer(params, data, lambda q: q.log_prob))


@_columns.matched("params", "x")
def transform(params: Params, x: Any, *, method: str = "regression") -> Tensor:
    """Each row's factor scores.

    Args:
        x: Rows, [rows, features], with NaN for a missing value.
        method: "regression" gives the posterior mean, which is shrunk, and "bartlett" the unbiased estimate.
    """
    _checks.choice("method", method, ("regression", "bartlett"))

    def unshrunk(q: _Posterior) -> Tensor:
        shrinkage = torch.eye(q.means.shape[1], dtype=torch.float64, device=q.means.device) - q.covariance
        # A row may have too few known values to determine every factor.
        return (q.means[:, None] @ torch.linalg.pinv(shrinkage, atol=1e-9, hermitian=True))[:, 0]

    data = _as_data(x)
    return _like(data, _infer(params, data, unshrunk if method == "bartlett" else lambda q: q.means))


def inverse_transform(params: Params, z: Any) -> Tensor:
    """The mean of x given the factors.

    Args:
        z: Factor scores, [rows, k].
    """
    return restore(z, params.mean, params.loadings.T)


@_columns.matched("params", "x")
def impute(params: Params, x: Any) -> Tensor:
    """`x` with each missing value replaced by its mean given the rest of its row.

    Args:
        x: Rows, [rows, features], with NaN for a missing value.
    """
    data = masked(x)
    expected = params.mean + _infer(params, data, lambda q: q.means) @ params.loadings.double().T
    return _like(data, torch.where(data["observed"], data["values"], expected))


def sample(params: Params, key: Key, n: int) -> Tensor:
    """Rows drawn from the model.

    Args:
        n: The number of rows.
    """
    key, n, (features, k) = on_device_of(key, params), _checks.count("n", n, 0), params.loadings.shape
    check_draw(n, k + 2 * features, key.device)
    factors, noise = random.normal(key, (n, k + features), dtype=params.mean.dtype).split([k, features], 1)
    return params.mean + factors @ params.loadings.T + noise * params.noise_variances.sqrt()


def covariance(params: Params) -> Tensor:
    """The covariance of x under the model, Λ·Λᵀ + Ψ."""
    what = f"the covariance of {params.mean.shape[-1]:,} features"
    remedy = "work with the loadings and noise variances, or take the params of fewer features"
    check_room(3 * params.mean.numel() * params.mean.shape[-1], params.mean.device, what, remedy)
    return params.loadings @ params.loadings.mT + torch.diag_embed(params.noise_variances)


def uniquenesses(params: Params) -> Tensor:
    """The share of each column's variance that the factors leave unexplained."""
    return params.noise_variances / _variances(params)


def varimax(params: Params, *, normalize: bool = True) -> Params:
    """The same model, rotated so that each factor loads on few columns. The strongest factor comes first.

    The criterion is taken on standardised loadings.

    Args:
        normalize: Use Kaiser's normalisation, with which every column counts alike.
    """
    standard = _standardised(params)
    lengths = standard.norm(dim=1, keepdim=True)
    rotation = _varimax_rotation(torch.where(lengths > 1e-8, standard / lengths if normalize else standard, 0))
    order = (standard @ rotation).square().sum(0).argsort(descending=True, stable=True)
    return _signed(params._replace(loadings=params.loadings @ rotation.index_select(1, order)))


def masked(x: Any) -> Tree:
    """Data with gaps in the finite form that `fu.fit` and `fu.sweep` need: a dict of "values" and "observed".

    Args:
        x: Rows with NaN for a missing value, or a NumPy masked array.
    """
    if isinstance(x, dict):
        if set(x) != {"values", "observed"}:
            raise ValueError(f"data with gaps must come from factor_analysis.masked(x), not have the keys {list(x)}")
        values, observed = as_matrix(x["values"], "values"), as_matrix(x["observed"], "observed")
        _checks.same_shape(values=values, observed=observed)
        return {"values": values, "observed": observed.bool()}
    table, x = x, to_tensor(np.ma.filled(x.astype(np.float64), np.nan) if np.ma.isMaskedArray(x) else x, "x")
    gaps = x.isnan()
    values = as_matrix(x.masked_fill(gaps, 0) if x.is_floating_point() else x)
    return {
        name: with_columns(own, _columns.names_of(table)) for name, own in (("values", values), ("observed", ~gaps))
    }


def algorithm(k: int, *, noise: str = "diagonal", floor: Scalar = FLOOR, resample: bool = False) -> Algorithm:
    """EM on a matrix, or on `masked(x)`. The metric "log_likelihood" is per row, and never falls.

    Plain EM crawls where a noise variance is small. So a step takes the most likely of the
    parameter-expanded EM update (Liu, Rubin and Wu, 1998), the same with Fisher scoring for the noise,
    and a few extrapolations of that.

    Args:
        k: The number of factors.
        noise: "diagonal", or "isotropic" for probabilistic PCA.
        floor: The least noise variance, as a share of its column's variance.
        resample: Fit a bootstrap resample of the rows, drawn from the run's key.

    >>> import fnunsup as fu
    >>> x = fu.random.normal(fu.random.key(0), (50, 4))
    >>> x[0, 0] = torch.nan
    >>> run = fu.fit(fu.random.key(1), algorithm(1), masked(x), steps=3, progress=False)
    >>> bool((run.history["log_likelihood"].diff() >= 0).all())
    True
    """
    return _algorithm(k, noise, floor, resample)


def _algorithm(
    k: int,
    noise: str,
    floor: Scalar,
    resample: bool = False,
    weights: Tensor | None = None,
    moments: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Algorithm:
    """Given the `_known_moments` of complete rows, it takes a root of their covariance as its data."""
    k = _checks.count("k", k)
    _checks.choice("noise", noise, ("diagonal", "isotropic"))
    _checks.within("floor", floor, 1e-12, 1)

    draws = 0 if weights is None else round(float(weights.sum()))  # the rows of a resample

    def pooled(values: Tensor, shares: Tensor) -> Tensor:
        return values if noise == "diagonal" else ((values * shares).sum() / shares.sum()).expand_as(values)

    def init(key: Key, data: Tree, params: Params | None = None) -> State:
        data = masked(data) if isinstance(data, dict) else as_matrix(data, "data")
        values, (start_key, rows_key) = _values_of(data), random.split(key)
        rows, features = values.shape
        if moments is None:
            _check_size(data, k)
        counts = torch.ones(rows, dtype=torch.float64, device=values.device)
        if weights is not None:
            counts = _resampled(rows_key, weights, draws) if resample else weights
            counts = counts * (rows / counts.sum())
        elif resample:
            counts = torch.zeros_like(counts).scatter_add(0, random.randint(rows_key, rows, 0, rows), counts)
        mean, variances, shares = moments or _known_moments(data, counts / rows)
        scales = _scales(variances)
        least = floor * scales
        if noise == "isotropic":
            least = torch.maximum(least.min(), 1e-13 * scales.max()).expand_as(least)
        if params is None:
            loadings = random.normal(start_key, (features, k), dtype=torch.float64) * (variances[:, None] / k).sqrt()
            params = Params(mean, loadings, scales)
        params = Params(*tree.map(Tensor.double, params))
        if params.loadings.shape != (features, k):
            raise ValueError(f"`params` must have loadings of shape {(features, k)}, not {params.loadings.shape}")
        params = params._replace(noise_variances=pooled(params.noise_variances, shares).maximum(least))
        dtype = values.dtype if values.dtype.is_signed else torch.uint8  # torch cannot index wider unsigned ones
        carry = {"least": least, "shares": shares, "rows": values.new_empty(rows, 0, dtype=dtype)}
        if not isinstance(data, dict):
            params = params._replace(mean=mean)
        if moments is not None:
            carry["squares"] = torch.einsum("ij,ij->j", values, values)
        elif isinstance(data, dict) or rows <= features:
            carry["weights"] = counts / rows
        else:  # no step then depends on the number of rows
            carry["root"] = _covariance_root(values, mean, counts / rows, scales)
        return State(params, carry | {"before": params})

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params, carry = state
        _checks.all_rows(tree.rows(batch), len(carry["rows"]))
        sample: _Complete | _Large | _Incomplete
        if isinstance(batch, dict):
            sample = _Incomplete(batch["values"], batch["observed"].bool(), carry["weights"])
        elif moments is not None:
            sample = _Large(batch, carry["squares"])
        else:
            sample = _Complete(
                carry["root"] if "root" in carry else (numeric(batch) - params.mean) * carry["weights"].sqrt()[:, None]
            )
        log_likelihood, safe, slope, curvature = sample.update(params)
        old, shares = params.noise_variances, carry["shares"]
        bold = safe._replace(noise_variances=old + pooled(slope / curvature.clamp(min=1e-300), curvature))
        safe = safe._replace(noise_variances=pooled(safe.noise_variances, shares))
        leaps = old.new_tensor(_LEAPS)

        def candidates(safe: Tensor, bold: Tensor, before: Tensor) -> Tensor:
            return torch.cat([safe[None], bold + leaps.view(-1, *[1] * bold.ndim) * (bold - before)])

        trials = Params(*map(candidates, safe, bold, carry["before"]))
        # A variance that drops to the floor at once can trap a factor on its column.
        lowest = torch.minimum(old / 4, safe.noise_variances).maximum(carry["least"])
        trials = trials._replace(noise_variances=trials.noise_variances.maximum(lowest))
        best = torch.func.vmap(sample.log_likelihood)(trials).nan_to_num(-torch.inf).argmax()[None]
        new = Params(*(x.index_select(0, best)[0] for x in trials))
        return State(new, carry | {"before": params}), {"log_likelihood": log_likelihood}

    def evaluate(params: Params, key: Key, data: Tree) -> Info:
        return {"log_likelihood": _infer(params, data, lambda q: q.log_prob)}

    description = _describe.call("factor_analysis", k, noise=noise, floor=floor, resample=resample or None)
    return Algorithm(init, step, evaluate, description)


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    noise: str = "diagonal",
    floor: float = FLOOR,
    weights: Any = None,
    restarts: int = 8,
    steps: int = 2000,
    tol: float = 1e-10,
) -> Params:
    """The most likely of all restarts.

    The factors are rotated so that Λᵀ·Ψ⁻¹·Λ is diagonal and falling. Each one's largest standardised
    loading is positive. A constant column gets no loadings.

    Args:
        x: Rows, [rows, features], with NaN for a missing value.
        k, noise, floor: As in `algorithm`.
        weights: How many times each row counts. Only their ratios matter.
        restarts: The number of starts. For larger data with no gaps, the first is from PCA, and is enough if k
            principal components stand out from the rest. A run that follows a better one is dropped, and on still
            larger data so is one that lags behind.
        steps: The most steps of a run.
        tol: A run has converged when two steps in a row gain no more than this many nats per row.

    >>> true = Params(torch.zeros(3), torch.tensor([[1.0], [2.0], [3.0]]), torch.ones(3))
    >>> fit(random.key(1), sample(true, random.key(0), 1000), 1).loadings.flatten().round().tolist()
    [1.0, 2.0, 3.0]
    """
    data, counts = _counted(tree.map(Tensor.detach, _as_data(x)), weights)
    refuse_transforms((key, data))
    method, rows = _algorithm(k, noise, floor, weights=counts), tree.rows(data)
    key, restarts = on_device_of(key, data), _checks.count("restarts", restarts)
    stop, given, horizon, copies = plateau("log_likelihood", "max", tol=tol, patience=2), [], math.inf, _COPIES
    weights = torch.full((rows,), 1 / rows, dtype=torch.float64, device=_values_of(data).device)
    weights = weights if counts is None else counts / counts.sum()
    mean, variances, _ = moments = _known_moments(data, weights)
    scales = _scales(variances)
    if not isinstance(data, dict) and min(data.shape) * data.shape[1] >= _LARGE:
        _check_size(data, k, copies=3)
        if rows > 2 * len(mean):
            root = _covariance_root(data, mean, weights, scales)
        else:
            root = data.to(torch.float64, copy=True).sub_(mean).mul_(weights.sqrt()[:, None])
        first, enough = _principal_start(key, data, counts, root, mean, variances, k, noise)
        least = floor if noise == "diagonal" else first.noise_variances[0] / scales.max()
        if least >= 1e-7:  # `_Large` then loses too few digits to matter
            method, data, copies = _algorithm(k, noise, floor, moments=moments), root, 0
        given, restarts = [method.init(key, data, first)], 0 if enough else restarts - 1
        horizon = 10 if root.numel() >= 16 * _LARGE else horizon

    def shares(states: State) -> Tensor:
        """The noise of up to 32 columns, by which the race sees that two runs are at the same optimum."""
        own = (states.params.noise_variances / scales)[:, :: 1 + len(mean) // 32]
        return own / own.sum(1, keepdim=True)

    rules = racing.rules_of(method, data, "log_likelihood", _check_size(data, k, copies))
    rules = rules._replace(shares=shares, horizon=horizon, close=1e-5 * max(100, len(mean)))
    params = racing.winner(key, rules, restarts=restarts, steps=steps, stop=stop, given=given)
    if noise != "isotropic":
        _warn_if_improper(params, variances, floor)
    axes = torch.linalg.svd(params.loadings / params.noise_variances.sqrt()[:, None], full_matrices=False).Vh
    return _signed(params._replace(loadings=params.loadings @ axes.T))


@_columns.matched("params", "x")
@_columns.fitted_on("x")
def bootstrap(
    key: Key,
    params: Params,
    x: Any,
    *,
    noise: str | None = None,
    floor: float = FLOOR,
    weights: Any = None,
    resamples: int = 200,
    steps: int = 2000,
    tol: float = 1e-8,
) -> Params:
    """Fits to resamples of the rows, stacked along a first axis. Each starts from `params` and is rotated to match it.

    Args:
        x: The rows that `params` was fitted to.
        noise: As in `algorithm`. By default it is "isotropic" if `params` has one noise variance.
        floor: The one that `params` was fitted with.
        weights: How many times each row counts. A resample has as many rows as they add up to.
        resamples: The number of fits.
        steps, tol: As in `fit`.
    """
    (data, weights), k = _counted(_as_data(x), weights), params.loadings.shape[1]
    rows = tree.rows(data) if weights is None else round(float(weights.sum()))
    if weights is not None:
        if rows <= k + 1:
            raise ValueError(f"`weights` add up to {rows} rows, too few to resample; scale them to the rows observed")
        check_room(4 * rows, weights.device, f"a resample of {rows:,} rows", "scale `weights` to the rows observed")
    if noise is None:
        noise = (
            "isotropic" if params.noise_variances.max() <= (1 + 1e-12) * params.noise_variances.min() else "diagonal"
        )
    runs = all_restarts(
        key,
        _algorithm(k, noise, floor, resample=True, weights=weights),
        data,
        restarts=_checks.count("resamples", resamples),
        params=params,
        steps=steps,
        stop=plateau("log_likelihood", "max", tol=tol, patience=2),
        chunk=max(1, (1 << 22) // max(rows, _values_of(data).numel())),
        memory=math.inf,  # the chunks bound it
    )
    if failed := sum(run.status == "diverged" for run in runs):
        raise ValueError(f"{failed} resamples have no fit; drop the columns of `x` that have very few values")
    warn_unless_converged(*runs)
    fits = Params(*map(torch.stack, zip(*(run.params for run in runs), strict=True)))
    scales = _variances(params).sqrt()[:, None]
    return fits._replace(
        loadings=fits.loadings @ _procrustes_rotation(fits.loadings / scales, params.loadings / scales)
    )


def _principal_start(
    key: Key, x: Tensor, weights: Tensor | None, root: Tensor, mean: Tensor, variances: Tensor, k: int, noise: str
) -> tuple[Params, bool]:
    """A start from the principal components, and whether it leaves other starts nothing to find."""
    if noise == "isotropic":  # the maximum has this closed form
        _, components, values = pca.fit(x, k, weights=None if weights is None else weights / weights.mean())
        values = values * (1 - 1 / len(x))
        rest = (variances.sum() - values.sum()).clamp(min=0) / (len(mean) - k)
        return Params(mean, components.T * (values - rest).clamp(min=0).sqrt(), rest.expand_as(mean)), True
    units = _scales(variances).sqrt()
    values, _, components = rough_svd(random.checked(key).to(x.device), root / units, k + 1)
    loadings = components[:k].T * values[:k]
    unexplained = (1 - loadings.square().sum(1)).clamp(min=0.01)
    # Local maxima are rival choices of factors. None is close if the next component has a quarter of the variance.
    return Params(mean, loadings * units[:, None], unexplained * units.square()), bool(values[k - 1] > 2 * values[k])


# The E-step and the M-step. They factorise only k × k matrices, so wide data is cheap.


class _Posterior(NamedTuple):
    """The posterior of the factors. The covariance and the normaliser are per row only if values are missing."""

    means: Float[Tensor, "rows k"]
    covariance: Float[Tensor, "*rows k k"]
    residuals: Float[Tensor, "rows features"]
    distances: Float[Tensor, " rows"]  # squared, Mahalanobis
    normaliser: Float[Tensor, "*rows"]  # log det 2πC

    @property
    def log_prob(self) -> Tensor:
        return -0.5 * (self.distances + self.normaliser)


def _posterior(params: Params, centered: Tensor, observed: Tensor | None = None) -> _Posterior:
    """The posterior for centred rows. `observed` is 1 where a value is known. Elsewhere it and `centered` are 0."""
    _, loadings, noise = params
    scaled, k = loadings / noise[:, None], loadings.shape[1]
    identity, logs = torch.eye(k, dtype=noise.dtype, device=noise.device), (2 * math.pi * noise).log()
    if observed is None:
        factor, logs = cholesky(identity + loadings.T @ scaled), logs.sum()
    else:
        factor = cholesky(identity + (observed @ _outer(loadings, scaled).flatten(1)).unflatten(1, (k, k)))
        logs = observed @ logs
    root = torch.linalg.solve_triangular(factor, identity, upper=False)
    covariance, evidence = root.mT @ root, centered @ scaled
    means = evidence @ covariance if observed is None else (evidence[:, :, None] * covariance).sum(1)
    residuals = centered - means @ loadings.T
    residuals = residuals if observed is None else residuals * observed
    # A sum of squares. Woodbury's difference would cancel when a noise variance is tiny.
    distances = (residuals.square() / noise).sum(1) + means.square().sum(1)
    return _Posterior(means, covariance, residuals, distances, logs + 2 * factor.diagonal(0, -2, -1).log().sum(-1))


def _infer(params: Params, data: Tree, read: Callable[[_Posterior], Tensor]) -> Tensor:
    """`read(posterior)` for all rows, a block at a time."""
    _checks.params_of("factor_analysis", params, Params)
    params, values = tree.map(Tensor.double, params), _values_of(data)
    if values.shape[1] != len(params.mean):
        raise ValueError(f"`x` has {values.shape[1]} features, but the model has {len(params.mean)}")
    if isinstance(data, dict):
        blocks = _Incomplete(values, data["observed"], values[:, 0]).blocks(params.loadings.shape[1])
        return concatenated((read(block.infer(params)) for block in blocks), len(values))
    size = (1 << 20) // values.shape[1]
    return map_rows(lambda block: read(_posterior(params, block.double() - params.mean)), values, size)


class _Update(NamedTuple):
    log_likelihood: Tensor  # per row, before the update
    params: Params  # after the EM update
    slope: Tensor  # twice the log-likelihood's derivative by each noise variance
    curvature: Tensor  # twice the Fisher information of each


class _Complete(NamedTuple):
    """Data with no gaps, as any matrix for which rootᵀ·root is its covariance."""

    root: Tensor

    def log_likelihood(self, params: Params) -> Tensor:
        q = _posterior(params, self.root)
        return -0.5 * (q.distances.sum() + q.normaliser)

    def update(self, params: Params) -> _Update:
        q, (mean, loadings, noise) = _posterior(params, self.root), params
        # Regress on the factors, then absorb their fitted covariance, which is the parameter expansion.
        factor = cholesky(q.means.T @ q.means + q.covariance)
        new = torch.linalg.solve_triangular(factor, q.means.T @ self.root, upper=False).T
        precisions = _precisions(loadings, noise, q.covariance)
        return _Update(
            -0.5 * (q.distances.sum() + q.normaliser),
            Params(mean, new, self.root.square().sum(0) - new.square().sum(1)),
            (q.residuals / noise).square().sum(0) - precisions,
            precisions.square(),
        )


class _Large(NamedTuple):
    """`_Complete` with its sums of squares expanded, so that no run forms residuals the size of the data.

    That loses as many digits as a noise variance is smaller than its column's variance.
    """

    root: Tensor
    squares: Tensor  # of each column of `root`

    def log_likelihood(self, params: Params) -> Tensor:
        return self._whitened(params)[0]

    def update(self, params: Params) -> _Update:
        (log_likelihood, inverse, evidence), (mean, loadings, noise) = self._whitened(params), params
        means, covariance = inverse.T @ evidence, inverse.T @ inverse
        moments, cross = means @ means.T, means @ self.root
        new = torch.linalg.solve_triangular(cholesky(moments + covariance), cross, upper=False).T
        residuals = self.squares + (loadings * (loadings @ moments - 2 * cross.T)).sum(1)
        precisions = _precisions(loadings, noise, covariance)
        params = Params(mean, new, self.squares - new.square().sum(1))
        return _Update(log_likelihood, params, residuals / noise.square() - precisions, precisions.square())

    def _whitened(self, params: Params) -> tuple[Tensor, Tensor, Tensor]:
        """The log-likelihood, L⁻¹ where L·Lᵀ is the posterior precision, and L⁻¹·Λᵀ·Ψ⁻¹·rootᵀ."""
        _, loadings, noise = params
        scaled, identity = (
            loadings.T.contiguous() / noise,
            torch.eye(loadings.shape[1], dtype=noise.dtype, device=noise.device),
        )
        factor = cholesky(identity + scaled @ loadings)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        evidence = inverse @ (scaled @ self.root.T)
        by_column = (self.squares / noise + (2 * math.pi * noise).log()).sum()
        return 0.5 * (evidence.square().sum() - by_column) - factor.diagonal().log().sum(), inverse, evidence


def _precisions(loadings: Tensor, noise: Tensor, covariance: Tensor) -> Tensor:
    """The diagonal of the inverse of Λ·Λᵀ + Ψ, from the posterior's covariance."""
    return (1 - ((loadings @ covariance) * loadings).sum(1) / noise) / noise


class _Incomplete(NamedTuple):
    """Data with gaps, which are integrated out. The rows' weights sum to 1."""

    values: Tensor
    observed: Tensor
    weights: Tensor

    def blocks(self, k: int) -> list["_Incomplete"]:
        size = max(64, (1 << 17) // (self.values.shape[1] + k * k))
        return [_Incomplete(*parts) for parts in zip(*(x.split(size) for x in self), strict=True)]

    def infer(self, params: Params) -> _Posterior:
        return _posterior(params, self._centered(params.mean), self.observed.double())

    def log_likelihood(self, params: Params) -> Tensor:
        blocks = self.blocks(params.loadings.shape[1])
        return torch.stack([(block.weights * block.infer(params).log_prob).sum() for block in blocks]).sum()

    def update(self, params: Params) -> _Update:
        first, *others = self.blocks(params.loadings.shape[1])
        sums = first._sums(params)
        for block in others:
            sums = tree.map(torch.add, sums, block._sums(params))
        log_likelihood, overall, moments, cross, squares, slope, curvature = sums
        # Each column is regressed on (1, factors) over the rows that have it.
        factor = cholesky(moments)
        half = torch.linalg.solve_triangular(factor, cross[:, :, None], upper=False)
        coefficients = torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, :, 0] @ cholesky(overall)
        noise = (squares - half.square().sum((1, 2))) / moments[:, 0, 0]
        new = Params(params.mean + coefficients[:, 0], coefficients[:, 1:], noise)
        return _Update(log_likelihood, new, slope, curvature)

    def _centered(self, mean: Tensor) -> Tensor:
        return torch.where(self.observed, numeric(self.values) - mean, 0)

    def _sums(self, params: Params) -> tuple[Tensor, ...]:
        q, (mean, loadings, noise) = self.infer(params), params
        centered, shares = self._centered(mean), self.observed * self.weights[:, None]
        means = torch.cat([torch.ones_like(q.means[:, :1]), q.means], 1)
        moments = _outer(means, means) + torch.nn.functional.pad(q.covariance, (1, 0, 1, 0))
        precisions = (1 - q.covariance.flatten(1) @ _outer(loadings, loadings).flatten(1).T / noise) / noise
        return (
            (self.weights * q.log_prob).sum(),
            (self.weights[:, None, None] * moments).sum(0),
            (shares.T @ moments.flatten(1)).unflatten(1, moments.shape[1:]),
            (shares * centered).T @ means,
            (shares * centered.square()).sum(0),
            (shares * ((q.residuals / noise).square() - precisions)).sum(0),
            (shares * precisions.square()).sum(0),
        )


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return a[:, :, None] * b[:, None, :]


def _known_moments(data: Tree, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and variance of each column's known values, and their total weight."""
    values = _values_of(data)
    known = data["observed"] if isinstance(data, dict) else values.new_ones(1, 1, dtype=torch.bool).expand_as(values)
    # About a known value, so that a constant column has a variance of exactly zero.
    origin = values[known.byte().argmax(0), torch.arange(values.shape[1], device=values.device)].double()
    size, sums = max(1, (1 << 18) // values.shape[1]), origin.new_zeros(3, len(origin))
    for x, mask, w in zip(values.split(size), known.split(size), weights.split(size), strict=True):
        x = torch.where(mask, x.double() - origin, 0)
        sums = sums + torch.stack([w @ mask.double(), w @ x, w @ x.square()])
    shift = sums[1] / sums[0]
    return origin + shift, (sums[2] / sums[0] - shift.square()).clamp(min=0), sums[0]


def _scales(variances: Tensor) -> Tensor:
    """A constant column borrows its scale from the others, so that its floor is above zero."""
    return torch.where(variances > 0, variances, torch.where(variances.sum() > 0, variances.mean(), 1))


def _covariance_root(x: Tensor, mean: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    size, covariance = max(256, (1 << 18) // x.shape[1]), torch.diag_embed(1e-12 * scales)  # the rank may be low
    for block, w in zip(x.split(size), weights.split(size), strict=True):
        centered = block.double() - mean
        covariance = covariance + (centered.T * w) @ centered
    return cholesky(covariance).T


def _varimax_rotation(loadings: Tensor) -> Tensor:
    """The orthogonal matrix that maximises the variance of each column's squares (Kaiser, 1958).

    Each pair of columns is turned by its best angle, which has a closed form, so it cannot stall at a saddle.
    """
    rows, k = loadings.shape
    own = torch.arange(k, device=loadings.device)
    both = torch.cat([loadings, torch.eye(k, dtype=loadings.dtype, device=loadings.device)])
    present = (loadings != 0).any(1).sum().clamp(min=1)  # a constant column does not count
    for _ in range(_VARIMAX_SWEEPS):
        turned = both.new_zeros(())
        for total in range(k):  # disjoint pairs turn together, and k rounds meet every pair
            partner = (total - own) % k
            a, b = both[:rows], both[:rows, partner]
            u, v = a * a - b * b, 2 * a * b
            sine = 2 * ((u * v).sum(0) - u.sum(0) * v.sum(0) / present)
            cosine = (u * u - v * v).sum(0) - (u.sum(0).square() - v.sum(0).square()) / present
            angles = torch.where(own < partner, torch.atan2(sine, cosine) / 4, 0)
            angles = angles - angles[partner]
            both, turned = both * angles.cos() + both[:, partner] * angles.sin(), turned + angles.abs().sum()
        if _checks.readable() and not (_checks.plain(turned) > 1e-10).any():
            break
    return both[rows:]


def _procrustes_rotation(loadings: Tensor, target: Tensor) -> Tensor:
    """The orthogonal matrix that brings `loadings` closest to `target`."""
    left, _, right = torch.linalg.svd(loadings.mT @ target)
    return left @ right


def _variances(params: Params) -> Tensor:
    return params.loadings.square().sum(-1) + params.noise_variances


def _standardised(params: Params) -> Tensor:
    return params.loadings / _variances(params).sqrt()[:, None]


def _signed(params: Params) -> Params:
    return params._replace(loadings=params.loadings * signs(_standardised(params).T).T)


def _as_data(x: Any) -> Tree:
    """A checked matrix, or the result of `masked` if values are missing."""
    if not isinstance(x, dict) and not np.ma.isMaskedArray(x):
        x = to_tensor(x, "x")
        if _checks.readable() and not _checks.plain(x).isnan().any():
            return as_matrix(x)
    return masked(x)


def _counted(data: Tree, weights: Any) -> tuple[Tree, Tensor | None]:
    """The rows that count, and their checked weights."""
    if (weights := as_weights(weights, tree.rows(data), _values_of(data).device)) is None:
        return data, None
    refuse_transforms(weights)
    kept = weights > 0
    return data if kept.all() else tree.map(lambda x: take_rows(x, kept), data), weights.detach()[kept]


def _resampled(key: Key, weights: Tensor, draws: int) -> Tensor:
    """How often each row is drawn. With whole weights, the draws are those from the repeated rows."""
    within = random.uniform(random.split(key)[1], (draws,), dtype=torch.float64)
    places = (random.randint(key, draws, 0, draws) + within) * (weights.sum() / draws)
    rows = torch.searchsorted(weights.cumsum(0)[:-1], places, right=True)
    return torch.zeros_like(weights).scatter_add(0, rows, torch.ones_like(places))


def _values_of(data: Tree) -> Tensor:
    return data["values"] if isinstance(data, dict) else data


def _like(data: Tree, result: Tensor) -> Tensor:
    return result.to(float_dtype(_values_of(data)))


def _check_size(data: Tree, k: int, copies: int = _COPIES) -> int:
    """Refuse a fit that cannot work, and return about how many numbers one of its steps works on."""
    rows, features = _values_of(data).shape
    if k >= min(rows, features):
        raise ValueError(f"`k` is {k}, but must be below both the {rows} rows and the {features} features; lower it")
    what, device = f"a fit of {k:,} factors to {features:,} features", _values_of(data).device
    if isinstance(data, dict):
        remedy = "lower `k`, or drop or fill in the missing values"
        size = 6 * (features + 320) * k * k
        check_room(size, device, f"with missing values, {what}", remedy)
        size += copies * min(rows * features, max(64 * features, 1 << 17))
    else:
        size = copies * min(rows, features) * features + 40 * features * k
        check_room(size, device, what, "fit fewer rows or features")
    if isinstance(data, dict) and _checks.anywhere(unseen := ~data["observed"].any(0)):
        empty = _checks.plain(unseen).nonzero()[:, -1].unique().tolist()
        raise ValueError(f"columns {empty} of the data have no values at all; drop them")
    return size


def _warn_if_improper(params: Params, variances: Tensor, floor: float) -> None:
    features, k = params.loadings.shape
    if (features - k) ** 2 < features + k:
        message = f"{features} features cannot determine {k} factors: other loadings fit equally well; lower `k`"
        warn_caller(message, UserWarning)
    if columns := (params.noise_variances <= 1.001 * floor * variances).nonzero()[:, 0].tolist():
        message = (
            f"the noise variances of columns {columns} are at the floor (a Heywood case), so the factors "
            "reproduce those columns exactly; look for near-copies among them, or lower `k`"
        )
        warn_caller(message, HeywoodWarning)
