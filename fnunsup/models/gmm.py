"""A mixture of Gaussians, fitted by EM (Dempster, Laird and Rubin, 1977) or by variational Bayes.

p(x) = Σₖ wₖ·N(x | μₖ, Σₖ). Params are always float64, and the shape of Σ tells its kind.

>>> import torch
>>> x = torch.tensor([[0.0], [1.0], [2.0], [100.0], [102.0]])
>>> fit(random.key(0), x, 2).means.flatten().sort().values.round().tolist()
[1.0, 101.0]
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import float_dtype
from fnunsup._sizes import check_draw
from fnunsup.data import as_matrix
from fnunsup.models import _gaussians
from fnunsup.models._gaussian_collapse import owed_to_floor, widened
from fnunsup.models._gaussian_floor import check_ridge, variance_floor
from fnunsup.models._gaussian_passes import expanding_is_accurate, expanding_pays
from fnunsup.models._gaussian_restarts import CollapseWarning, likeliest, warn_of_faults
from fnunsup.models._gaussian_start import measure
from fnunsup.models._gmm_algorithm import Params, algorithm, checked, log_marginal, over_log_joint
from fnunsup.models._gmm_priors import Prior, in_order
from fnunsup.models._shared.restarts import in_one_order
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.results.runs import Run

__all__ = [
    "CollapseWarning",
    "Params",
    "Prior",
    "aic",
    "algorithm",
    "assign",
    "bic",
    "covariance_matrices",
    "fit",
    "free_parameters",
    "log_prob",
    "responsibilities",
    "sample",
]


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row."""
    x = as_matrix(x)
    return log_marginal(*_valid(params), x).to(float_dtype(x))


@_columns.matched("params", "x")
def responsibilities(params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """p(component | x) for each row."""
    x = as_matrix(x)
    return over_log_joint(*_valid(params), x, lambda log_joint: log_joint.softmax(0).T.to(float_dtype(x)))


@_columns.matched("params", "x")
def assign(params: Params, x: Any) -> Tensor:
    """The most probable component of each row."""
    return over_log_joint(*_valid(params), x, lambda log_joint: log_joint.max(0).indices)


def sample(params: Params, key: Key, n: int) -> Tensor:
    """`n` rows from the mixture."""
    weights, gaussian = _valid(params)
    check_draw(n := _checks.count("n", n, 0), 2 * gaussian.means.shape[1], weights.device)
    component_key, noise_key = random.split(on_device_of(key, weights))
    components = random.categorical(component_key, weights.log(), n)
    return _gaussians.draw(gaussian, noise_key, components)


def covariance_matrices(params: Params) -> Float[Tensor, "k features features"]:
    """Covariances of any kind as one matrix for each component."""
    return _gaussians.as_matrices(checked(params)[1])


def free_parameters(params: Params) -> int:
    weights, gaussian = checked(params)
    return len(weights) - 1 + _gaussians.free_parameters(gaussian)


@_columns.matched("params", "x")
def bic(params: Params, x: Any) -> Tensor:
    """−2·log L + free parameters·log(rows), in float64. Lower is better. Collapse earns no likelihood."""
    x = as_matrix(x)
    return _deviance(params, x) + free_parameters(params) * math.log(len(x))


@_columns.matched("params", "x")
def aic(params: Params, x: Any) -> Tensor:
    """−2·log L + 2·free parameters, in float64. Lower is better. Collapse earns no likelihood."""
    return _deviance(params, x) + 2 * free_parameters(params)


def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    covariance: str = "full",
    prior: Prior | None = None,
    variational: bool = False,
    ridge: float | None = None,
    restarts: int = 10,
    init: Params | list[Params] | None = None,
    steps: int = 1000,
    tol: float = 1e-7,
) -> Params:
    """The restart with the highest bound, of those in which no component has collapsed.

    With `variational`, `k` is an upper limit, and only the components in use are returned. `init` is
    where to start, or a list with a start for each restart. `tol` is in nats per row, and 0 takes all
    `steps`. The other options are those of `algorithm`.
    """
    x, init, names = in_one_order(x, init)
    x, kind = as_matrix(x).detach(), _gaussians.kind_of(covariance)
    prior = in_order(prior, names) if isinstance(prior, Prior) else prior
    check_ridge(ridge)
    regularized = prior is not None or variational or ridge is not None
    _gaussians.check_size(x, _checks.count_up_to("k", k, len(x)), kind, "k", regularized=regularized)
    scales = measure(x)
    floor = functools.cache(lambda: variance_floor(x, kind, scales, ridge))

    def collapse(params: Params) -> float:
        if prior is not None or variational:
            return 0
        weights, gaussian = checked(params)
        return float(owed_to_floor(gaussian, weights, x, scales.local, ridge, floor))

    def train(expand: bool) -> Run:
        method = algorithm(k, covariance=kind, prior=prior, variational=variational, ridge=ridge, expand=expand)
        best = functools.partial(likeliest, key, method, x, "bound", restarts=restarts, collapse=collapse)
        return _pruned(best, init, len(x), steps, tol) if variational else best(init=init, steps=steps, tol=tol)

    expand = expanding_pays(kind, x)
    run = train(expand)
    if expand and not expanding_is_accurate(checked(run.params)[1], x):
        run = train(False)
    weights, means, covariances = run.params
    collapsed = collapse(run.params) > 0
    warn_of_faults(run, collapsed=collapsed, remedy="lower `k`, or pass prior=gmm.Prior()")
    if collapsed and ridge is None:
        covariances = widened(_gaussians.Gaussian(means, covariances), floor(), scales.local).covariances
    if variational:
        used = _in_use(weights, len(x))
        weights, means = weights[used] / weights[used].sum(), means[used]
        covariances = covariances if kind == "tied" else covariances[used]
    return _columns.named(Params(weights, means, covariances), names)


def _valid(params: Params) -> tuple[Tensor, _gaussians.Gaussian]:
    weights, gaussian = checked(params)
    _gaussians.check_covariances(gaussian.covariances)
    return weights, gaussian


def _deviance(params: Params, x: Any) -> Tensor:
    """A collapsed component is counted as if it had the data's spread, or it would win every comparison."""
    x, (weights, gaussian) = as_matrix(x), _valid(params)
    total = log_marginal(weights, gaussian, x).sum()
    return -2 * (total - len(x) * owed_to_floor(gaussian, weights, x, measure(x).local))


def _pruned(best: Callable[..., Run], init: Any, rows: int, steps: int, tol: float) -> Run:
    """Variational Bayes, deleting components for as long as that raises the bound.

    Left alone, two components that share a cluster take a number of steps to merge that grows with the
    rows. So each round tries every deletion as a run of its own, beside one that deletes nothing.
    """
    roughly = {"steps": min(steps, 100), "tol": max(tol, 1e-5)}
    params = best(init=init, **roughly).params
    while len(used := _in_use(params.weights, rows)) > 1:
        rests = [params.weights.index_fill(0, i, 0) for i in used]
        params = best(init=[params, *(params._replace(weights=w / w.sum()) for w in rests)], **roughly).params
        if len(_in_use(params.weights, rows)) >= len(used):
            break
    return best(init=params, steps=steps, tol=tol)


def _in_use(weights: Tensor, rows: int) -> Tensor:
    return (weights * rows >= 0.5).nonzero()[:, 0]
