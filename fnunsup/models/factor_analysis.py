"""Factor analysis by EM (Rubin and Thayer, 1982), and probabilistic PCA (Tipping and Bishop, 1999).

x = μ + Λ·z + ε, with z ~ N(0, I) and ε ~ N(0, Ψ) for a diagonal Ψ, so x ~ N(μ, Λ·Λᵀ + Ψ).
NaN in `x` is a missing value, and is integrated out. Params are always float64.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fnunsup import _checks, _columns, random, tree
from fnunsup._numerics import float_dtype
from fnunsup._sizes import check_draw, check_room
from fnunsup.models._factor_algorithm import FLOOR, algorithm, as_data, infer, known_moments, masked, values_of
from fnunsup.models._factor_em import Params, Posterior
from fnunsup.models._factor_rotation import procrustes_rotation, varimax_rotation
from fnunsup.models._shared.axes import restore, signs
from fnunsup.models._shared.restarts import all_restarts, best_restart, warn_caller, warn_unless_converged
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.stopping import plateau
from fnunsup.tree import Tree

__all__ = [
    "HeywoodWarning",
    "Params",
    "algorithm",
    "bootstrap",
    "covariance",
    "fit",
    "impute",
    "inverse_transform",
    "log_prob",
    "masked",
    "sample",
    "transform",
    "uniquenesses",
    "varimax",
]


class HeywoodWarning(UserWarning):
    """The likelihood is highest where some column has no noise of its own."""


def covariance(params: Params) -> Tensor:
    """Λ·Λᵀ + Ψ."""
    what = f"the covariance of {params.mean.shape[-1]:,} features"
    remedy = "work with the loadings and noise variances, or take the params of fewer features"
    check_room(3 * params.mean.numel() * params.mean.shape[-1], params.mean.device, what, remedy)
    return params.loadings @ params.loadings.mT + torch.diag_embed(params.noise_variances)


def uniquenesses(params: Params) -> Tensor:
    """The share of each column's variance that the factors leave unexplained."""
    return params.noise_variances / _variances(params)


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row, of its known values."""
    data = as_data(x)
    return _like(data, infer(params, data, lambda q: q.log_prob))


@_columns.matched("params", "x")
def transform(params: Params, x: Any, *, method: str = "regression") -> Tensor:
    """Factor scores. "regression" gives the posterior mean, which is shrunk; "bartlett" the unbiased estimate."""
    _checks.choice("method", method, ("regression", "bartlett"))

    def unshrunk(q: Posterior) -> Tensor:
        shrinkage = torch.eye(q.means.shape[1], dtype=torch.float64, device=q.means.device) - q.covariance
        # A row may have too few known values to determine every factor.
        return (q.means[:, None] @ torch.linalg.pinv(shrinkage, atol=1e-9, hermitian=True))[:, 0]

    data = as_data(x)
    return _like(data, infer(params, data, unshrunk if method == "bartlett" else lambda q: q.means))


def inverse_transform(params: Params, z: Any) -> Tensor:
    """The mean of x given the factors `z`."""
    return restore(z, params.mean, params.loadings.T)


@_columns.matched("params", "x")
def impute(params: Params, x: Any) -> Tensor:
    """`x` with each missing value replaced by its mean given the rest of its row."""
    data = masked(x)
    expected = params.mean + infer(params, data, lambda q: q.means) @ params.loadings.double().T
    return _like(data, torch.where(data["observed"], data["values"], expected))


def sample(params: Params, key: Key, n: int) -> Tensor:
    """`n` rows from the model."""
    key, n, (features, k) = on_device_of(key, params), _checks.count("n", n, 0), params.loadings.shape
    check_draw(n, k + 2 * features, key.device)
    factors, noise = random.normal(key, (n, k + features), dtype=params.mean.dtype).split([k, features], 1)
    return params.mean + factors @ params.loadings.T + noise * params.noise_variances.sqrt()


def varimax(params: Params, *, normalize: bool = True) -> Params:
    """The same model, rotated so that each factor loads on few columns; the strongest factor comes first.

    The criterion is taken on standardised loadings. With `normalize`, Kaiser's, every column counts alike.
    """
    standard = _standardised(params)
    lengths = standard.norm(dim=1, keepdim=True)
    rotation = varimax_rotation(torch.where(lengths > 1e-8, standard / lengths if normalize else standard, 0))
    order = (standard @ rotation).square().sum(0).argsort(descending=True, stable=True)
    return _signed(params._replace(loadings=params.loadings @ rotation.index_select(1, order)))


@_columns.fitted_on("x")
def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    noise: str = "diagonal",
    floor: float = FLOOR,
    restarts: int = 8,
    steps: int = 2000,
    tol: float = 1e-10,
) -> Params:
    """The most likely of all restarts. `tol` is in nats per row, and the other options are those of `algorithm`.

    The factors are rotated so that Λᵀ·Ψ⁻¹·Λ is diagonal and falling. Each one's largest standardised
    loading is positive.
    """
    data = tree.map(Tensor.detach, as_data(x))
    params = best_restart(
        key,
        algorithm(k, noise=noise, floor=floor),
        data,
        restarts=restarts,
        steps=steps,
        stop=plateau("log_likelihood", "max", tol=tol, patience=2),
        score=lambda params: infer(params, data, lambda q: q.log_prob).sum(),
    )
    if noise != "isotropic":
        _warn_if_improper(params, data, floor)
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
    resamples: int = 200,
    steps: int = 2000,
    tol: float = 1e-8,
) -> Params:
    """Fits to resamples of the rows, stacked. Each starts from `params` and is rotated to match it.

    Pass the `floor` that `params` was fitted with. `noise` is by default "isotropic" if it has one noise variance.
    """
    data, k = as_data(x), params.loadings.shape[1]
    if noise is None:
        noise = (
            "isotropic" if params.noise_variances.max() <= (1 + 1e-12) * params.noise_variances.min() else "diagonal"
        )
    runs = all_restarts(
        key,
        algorithm(k, noise=noise, floor=floor, resample=True),
        data,
        restarts=_checks.count("resamples", resamples),
        params=params,
        steps=steps,
        stop=plateau("log_likelihood", "max", tol=tol, patience=2),
        chunk=max(1, (1 << 22) // values_of(data).numel()),
        memory=math.inf,  # the chunks bound it
    )
    if failed := sum(run.status == "diverged" for run in runs):
        raise ValueError(f"{failed} resamples have no fit; drop the columns of `x` that have very few values")
    warn_unless_converged(*runs)
    fits = Params(*map(torch.stack, zip(*(run.params for run in runs), strict=True)))
    scales = _variances(params).sqrt()[:, None]
    return fits._replace(loadings=fits.loadings @ procrustes_rotation(fits.loadings / scales, params.loadings / scales))


def _warn_if_improper(params: Params, data: Tree, floor: float) -> None:
    features, k = params.loadings.shape
    if (features - k) ** 2 < features + k:
        message = f"{features} features cannot determine {k} factors: other loadings fit equally well; lower `k`"
        warn_caller(message, UserWarning)
    variances = known_moments(data, params.mean.new_ones(tree.rows(data)))[1]
    if columns := (params.noise_variances <= 1.001 * floor * variances).nonzero()[:, 0].tolist():
        message = (
            f"the noise variances of columns {columns} are at the floor (a Heywood case), so the factors "
            "reproduce those columns exactly; look for near-copies among them, or lower `k`"
        )
        warn_caller(message, HeywoodWarning)


def _variances(params: Params) -> Tensor:
    return params.loadings.square().sum(-1) + params.noise_variances


def _standardised(params: Params) -> Tensor:
    return params.loadings / _variances(params).sqrt()[:, None]


def _signed(params: Params) -> Params:
    return params._replace(loadings=params.loadings * signs(_standardised(params).T).T)


def _like(data: Tree, result: Tensor) -> Tensor:
    return result.to(float_dtype(values_of(data)))
