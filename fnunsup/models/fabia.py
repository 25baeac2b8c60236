"""Biclusters as sparse factors, in the manner of FABIA (Hochreiter et al., 2010), by variational EM.

    x = μ + Σₖ zₖ·λₖ + ε,    ε ~ N(0, diag ψ)

Bicluster k is the rows whose score zₖ is not zero, and the columns whose loading λₖ is not zero, so
biclusters may overlap. FABIA has Laplace priors with a set strength. Here both priors are a spike at zero
and a normal slab, which are learned, so there is no sparsity to tune. The metric "bound" is a lower
bound on the log-likelihood per row, with the loadings integrated out. Params are always float64.
"""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random, tree
from fnunsup._numerics import concatenated, float_dtype, lower_median, numeric, row_blocks
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_moments
from fnunsup.models import _fabia_spike_slab as spike_slab
from fnunsup.models._fabia_spike_slab import Posterior, Prior
from fnunsup.models._shared.restarts import all_restarts, warn_unless_converged
from fnunsup.models.spectral_biclustering import Biclusters
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

MAX_EXACT_FACTORS = 12
_NOISE_FLOOR = 1e-4  # as a share of each column's variance
_PASSES = 30


@summarized
class Params(NamedTuple):
    """`uncertainty` is the loadings' variance. A score is 0, or with probability `prior.share` has mean square 1.

    `evidence` is what the bound on all rows would lose without each factor, less BIC's price for its priors.
    """

    mean: Float[Tensor, " features"]
    loadings: Float[Tensor, "features k"]
    uncertainty: Float[Tensor, "features k"]
    noise_variances: Float[Tensor, " features"]
    prior: Prior
    evidence: Float[Tensor, " k"]


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """The posterior mean of each row's scores."""
    x = as_matrix(x)
    return _infer(params, x).mean.to(float_dtype(x))


@_columns.matched("params", "x")
@_columns.fitted_on("x")
def biclusters(params: Params, x: Any, *, threshold: float = 0.3) -> Biclusters:
    """The rows of `x` and the columns in each bicluster. One without positive evidence is empty.

    A member's score or loading is probably not zero, and is at least `threshold` times the root mean square
    of the members'. Loadings are measured against their column's spread, so units do not matter.
    """
    _checks.within("threshold", threshold, 0, 1)

    def members(squares: Tensor, clear: Tensor) -> Tensor:
        for _ in range(_PASSES):  # dropping small values raises the bar for the rest
            clear = clear & (squares * clear.sum(0) >= threshold**2 * (squares * clear).sum(0))
        return clear.T & (params.evidence > 0)[:, None]

    z, loadings = _infer(params, x), params.loadings.square()
    variances = params.noise_variances + loadings @ params.prior.share
    columns = members(loadings / variances[:, None], loadings > params.uncertainty)
    return Biclusters(members(z.mean.square(), z.active > 0.5), columns)


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row, given the loadings: a sum over the 2ᵏ sets of biclusters that it may be in."""
    x, k = as_matrix(x, features=len(params.mean)), params.loadings.shape[1]
    if k > MAX_EXACT_FACTORS:
        raise ValueError(f"`log_prob` takes at most {MAX_EXACT_FACTORS} biclusters, not {k}; compare by 'val/bound'")
    weighted = params.loadings / params.noise_variances[:, None]
    gain = spike_slab.marginal_gain(params.loadings.T @ weighted, params.prior)
    blocks = map(Tensor.double, x.split(max(1, (1 << 20) // max(k << k, x.shape[1]))))
    values = (_log_noise(params, block) + gain((block - params.mean) @ weighted) for block in blocks)
    return concatenated(values, len(x)).to(float_dtype(x))


def sample(params: Params, key: Key, n: int) -> Tensor:
    """`n` rows from the model."""
    member_key, score_key, noise_key = random.split(on_device_of(key, params), 3)
    shape, dtype = (_checks.count("n", n), params.loadings.shape[1]), params.mean.dtype
    slab = params.prior.center + params.prior.spread.sqrt() * random.normal(score_key, shape, dtype=dtype)
    scores = random.bernoulli(member_key, params.prior.share, shape) * slab
    noise = random.normal(noise_key, (n, len(params.mean)), dtype=dtype) * params.noise_variances.sqrt()
    return params.mean + scores @ params.loadings.T + noise


def algorithm(k: int) -> Algorithm:
    """Variational EM for up to `k` biclusters, on all rows at once: the carry holds their scores."""
    k = _checks.count("k", k)

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x = as_matrix(data, "data").double()
        if k >= min(x.shape):
            raise ValueError(f"`k` is {k}; it must be below both sides of the data, {tuple(x.shape)}")
        if params is None:
            params, scores = _start(key, x, k)
        elif params.loadings.shape != (x.shape[1], k):
            raise ValueError(f"`params` has loadings {tuple(params.loadings.shape)}, not {(x.shape[1], k)}")
        else:
            params = tree.map(Tensor.double, params)
            scores = transform(params, x)
        squares = params.loadings.square() / _standardized(x)[2][:, None].square()
        slab = (squares.square().sum(0) + 1e-200) / (squares.sum(0) + 1e-100)  # the typical large square
        return State(params, (scores, Prior((squares.mean(0) / slab).clamp(0.01, 0.5), torch.zeros_like(slab), slab)))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        params, (scores, loading_prior) = state
        _checks.all_rows(len(batch), len(scores))
        x, origin, unit = _standardized(numeric(batch))
        state, bound = _updated(_in_units(params, -origin / unit, 1 / unit), x, scores, loading_prior)
        return State(_in_units(state.params, origin, unit), state.carry), {"bound": bound - unit.log().sum()}

    return Algorithm(init, step, lambda params, key, x: {"bound": _bound(params, x)}, _describe.call("fabia", k))


@_columns.fitted_on("x")
def fit(key: Key, x: Any, k: int, *, restarts: int = 8, steps: int = 1000, tol: float = 1e-6) -> Params:
    """The restart with the highest bound, biclusters in order of evidence. `tol` is in nats per entry of `x`."""
    x = as_matrix(x).detach()
    _checks.within("tol", tol, 0)
    stop = plateau("bound", "max", tol=tol * x.shape[1])
    # The bound needs the carry, so restarts are compared by their history, not by their params.
    best = all_restarts(key, algorithm(k), x, restarts=restarts, steps=steps, stop=stop).best("bound", "max")
    warn_unless_converged(best)
    params = best.params
    order, signs = params.evidence.argsort(descending=True, stable=True), torch.where(params.prior.center < 0, -1, 1)
    by_factor = params.loadings * signs, params.uncertainty, params.prior.times(signs), params.evidence
    loadings, uncertainty, prior, evidence = tree.map(lambda leaf: leaf[..., order], by_factor)
    return Params(params.mean, loadings, uncertainty, params.noise_variances, prior, evidence)


def _start(key: Key, x: Tensor, k: int) -> tuple[Params, Tensor]:
    # Medians and absolute deviations describe the background, which the biclusters would inflate.
    median = lower_median(x, 0)[0]
    deviation = (x - median).abs().mean(0)
    unit = torch.where(deviation > 0, deviation, 1)
    x = (x - median) / unit
    scores, loadings = spike_slab.sparse_start(key, x, k)
    members = (scores != 0).double().sum(0).clamp(min=1)
    scores, loadings = scores * members.sqrt(), loadings / members.sqrt()
    mean, shares = x.mean(0) - loadings @ scores.mean(0), (members / len(x)).clamp(max=0.5)
    prior = Prior(shares, torch.zeros_like(shares), torch.ones_like(shares))
    noise = x.var(0).clamp(min=_NOISE_FLOOR)
    params = Params(mean, loadings, torch.zeros_like(loadings), noise, prior, torch.zeros_like(shares))
    return _in_units(params, median, unit), scores


def _updated(params: Params, x: Tensor, scores: Tensor, loading_prior: Prior) -> tuple[State, Tensor]:
    """A step on standardised rows, and the bound after it: first the scores, then the loadings, then the rest."""
    z, rows = _scores_updated(params, x, scores), len(x)
    score_prior = spike_slab.best_prior(z)
    scores, gram, uncertainty = z.mean, z.mean.T @ z.mean, z.variance.sum(0)

    products = x.T @ scores
    projections = products - params.mean[:, None] * scores.sum(0)
    w = spike_slab.updated(params.loadings, projections, gram, uncertainty, loading_prior, 1 / params.noise_variances)
    loading_prior = spike_slab.best_prior(w)

    mean = -w.mean @ scores.mean(0)  # the columns of x have mean 0
    covariance = gram / rows - scores.mean(0) * scores.mean(0)[:, None]
    left = products / rows - w.mean @ covariance  # the covariance of the residuals with the scores
    doubts = (w.mean.square() * uncertainty + w.variance * (gram.diagonal() + uncertainty)) / rows
    errors = x.square().mean(0) + (doubts - w.mean * (products / rows + left)).sum(1)
    errors_without = errors[:, None] - doubts + w.mean * (2 * left + w.mean * covariance.diagonal())
    prices = spike_slab.divergence(z, score_prior).sum(0) + spike_slab.divergence(w, loading_prior).sum(0)
    evidence = rows * (_best_fit(errors) - _best_fit(errors_without)) - prices - 2.5 * math.log(rows)

    # Moving the scale of the scores into the loadings leaves the bound alone, and saves a slow drift.
    scale, noise = score_prior.square.sqrt(), errors.clamp(min=_NOISE_FLOOR)
    params = Params(mean, w.mean * scale, w.variance * scale**2, noise, score_prior.times(1 / scale), evidence)
    return State(params, (scores / scale, loading_prior.times(scale))), _best_fit(errors) - prices.sum() / rows


def _best_fit(errors: Tensor) -> Tensor:
    """The log-likelihood per row of columns with these mean squared errors, at their best noise variances."""
    noise = errors.clamp(min=_NOISE_FLOOR)
    return -0.5 * (errors / noise + (2 * math.pi * noise).log()).sum(0)


def _standardized(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 in each column that varies, and the origin and unit that undo it."""
    origin, variances = column_moments(x)
    unit = torch.where(variances > 0, variances, 1).sqrt()
    return (x - origin) / unit, origin, unit


def _in_units(params: Params, origin: Tensor, unit: Tensor) -> Params:
    """The model of origin + unit·x."""
    mean, loadings, uncertainty, noise, prior, evidence = params
    column = unit[:, None]
    return Params(origin + unit * mean, column * loadings, column**2 * uncertainty, unit**2 * noise, prior, evidence)


def _scores_updated(params: Params, x: Tensor, scores: Tensor | None, passes: int = 1) -> Posterior:
    weighted = params.loadings / params.noise_variances[:, None]
    projections, gram = x @ weighted - params.mean @ weighted, params.loadings.T @ weighted
    uncertainty = (1 / params.noise_variances) @ params.uncertainty
    if scores is None:
        scores = projections @ torch.linalg.inv_ex(gram + torch.diag_embed(1 + uncertainty)).inverse
    for _ in range(passes):
        q = spike_slab.updated(scores, projections, gram, uncertainty, params.prior)
        scores = q.mean
    return q


def _infer(params: Params, x: Any) -> Posterior:
    x = as_matrix(x, features=len(params.mean))
    return concatenated((_scores_updated(params, block.double(), None, _PASSES) for block in row_blocks(x)), len(x))


def _log_noise(params: Params, x: Tensor) -> Tensor:
    """log N(x | μ, ψ)."""
    variances = params.noise_variances
    return -0.5 * ((x - params.mean).square() / variances + (2 * math.pi * variances).log()).sum(1)


def _bound(params: Params, x: Tensor) -> Tensor:
    """A lower bound on each row's log-likelihood, averaged over the posterior of the loadings."""
    z, precisions = _infer(params, x), 1 / params.noise_variances
    doubt = z.variance @ (precisions @ params.loadings.square())
    doubt = doubt + (z.variance + z.mean.square()) @ (precisions @ params.uncertainty)
    fitted = _log_noise(params, x.double() - z.mean @ params.loadings.T)
    return fitted - 0.5 * doubt - spike_slab.divergence(z, params.prior).sum(1)
