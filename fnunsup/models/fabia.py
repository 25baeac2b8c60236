"""Biclusters as sparse factors, in the manner of FABIA (Hochreiter et al., 2010), by variational EM.

    x = μ + Σₖ zₖ·λₖ + ε,    ε ~ N(0, diag ψ)

Bicluster k is the rows whose score zₖ is not zero, and the columns whose loading λₖ is not zero, so
biclusters may overlap. FABIA has Laplace priors with a set strength. Here both priors are a spike at zero
and a normal slab, which are learned, so there is no sparsity to tune. The metric "bound" is a lower
bound on the log-likelihood per row, with the loadings integrated out. Params are always float64.

>>> x = random.normal(random.key(0), (60, 20))
>>> x[:10, :4] += 6
>>> found = biclusters(fit(random.key(1), x, 1, restarts=2), x)
>>> int(found.rows.sum()), int(found.columns.sum())
(10, 4)
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random, tree
from fnunsup._numerics import float_dtype, lower_median, map_rows, numeric
from fnunsup.data import as_matrix
from fnunsup.data.rows import column_moments
from fnunsup.models._shared import binary_states, racing
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.models.spectral_biclustering import Biclusters
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

MAX_EXACT_FACTORS = 12
_NOISE_FLOOR = 1e-4  # as a share of each column's variance
_PASSES = 30
_LEAST_SHARE = 1e-9


class Prior(NamedTuple):
    """A spike and slab for each factor: an entry is 0, or with probability `share` is drawn from N(center, spread)."""

    share: Tensor
    center: Tensor
    spread: Tensor  # the slab's variance

    @property
    def square(self) -> Tensor:
        """The mean square of an entry that is not 0."""
        return self.center.square() + self.spread

    def times(self, factor: Tensor) -> "Prior":
        return Prior(self.share, self.center * factor, self.spread * factor.square())


@summarized
class Params(NamedTuple):
    """The model. `uncertainty` is the posterior variance of the loadings, and `prior` is that of the scores.

    A score that is not 0 has mean square 1. `evidence` is what the bound on all rows would lose without each factor,
    less BIC's penalty for the factor's priors.
    """

    mean: Float[Tensor, " features"]
    loadings: Float[Tensor, "features k"]
    uncertainty: Float[Tensor, "features k"]
    noise_variances: Float[Tensor, " features"]
    prior: Prior
    evidence: Float[Tensor, " k"]


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row, given the loadings: a sum over the 2ᵏ sets of biclusters that it may be in.

    Args:
        x: Rows, [rows, features].
    """
    x, k = as_matrix(x, features=len(params.mean)), params.loadings.shape[1]
    if k > MAX_EXACT_FACTORS:
        raise ValueError(f"`log_prob` takes at most {MAX_EXACT_FACTORS} biclusters, not {k}; compare by 'val/bound'")
    weighted = params.loadings / params.noise_variances[:, None]
    gain = _marginal_gain(params.loadings.T @ weighted, params.prior)

    def log_probs(block: Tensor) -> Tensor:
        block = block.double()
        return _log_noise(params, block) + gain((block - params.mean) @ weighted)

    return map_rows(log_probs, x, (1 << 20) // max(k << k, x.shape[1])).to(float_dtype(x))


@_columns.matched("params", "x")
def transform(params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """The posterior mean of each row's scores.

    Args:
        x: Rows, [rows, features].
    """
    x = as_matrix(x)
    return _infer(params, x).mean.to(float_dtype(x))


@_columns.matched("params", "x")
@_columns.fitted_on("x")
def biclusters(params: Params, x: Any, *, threshold: float = 0.3) -> Biclusters:
    """The rows and the columns in each bicluster. A bicluster without positive evidence is empty.

    A member's score or loading is probably not zero. Loadings are measured against their column's spread, so units
    do not matter.

    Args:
        x: Rows, [rows, features].
        threshold: A member's value must also be at least this share of the root mean square of all members' values.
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


def sample(params: Params, key: Key, n: int) -> Tensor:
    """Rows drawn from the model.

    Args:
        n: The number of rows.
    """
    member_key, score_key, noise_key = random.split(on_device_of(key, params), 3)
    shape, dtype = (_checks.count("n", n), params.loadings.shape[1]), params.mean.dtype
    slab = params.prior.center + params.prior.spread.sqrt() * random.normal(score_key, shape, dtype=dtype)
    scores = random.bernoulli(member_key, params.prior.share, shape) * slab
    noise = random.normal(noise_key, (n, len(params.mean)), dtype=dtype) * params.noise_variances.sqrt()
    return params.mean + scores @ params.loadings.T + noise


def algorithm(k: int) -> Algorithm:
    """Variational EM on all rows at once, whose scores the carry holds.

    Args:
        k: The most biclusters.

    >>> import fnunsup as fu
    >>> x = fu.random.normal(fu.random.key(0), (30, 8))
    >>> bound = fu.fit(fu.random.key(1), algorithm(2), x, steps=5, progress=False).history["bound"]
    >>> bool((bound.diff() >= 0).all())
    True
    """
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
        state, bound = _em_step(_in_units(params, -origin / unit, 1 / unit), x, scores, loading_prior)
        return State(_in_units(state.params, origin, unit), state.carry), {"bound": bound - unit.log().sum()}

    return Algorithm(init, step, lambda params, key, x: {"bound": _bound(params, x)}, _describe.call("fabia", k))


@_columns.fitted_on("x")
def fit(key: Key, x: Any, k: int, *, restarts: int = 8, steps: int = 1000, tol: float = 1e-6) -> Params:
    """The restart with the highest bound, with its biclusters in order of evidence.

    A restart is dropped if it is too slow to catch up, or follows a better one.

    Args:
        x: Rows, [rows, features].
        k: The most biclusters. Those that the data does not support get no positive `evidence`.
        restarts: The number of random starts.
        steps: The most steps of a run.
        tol: A run has converged when a step gains no more than this many nats for each entry of `x`.

    >>> x = random.normal(random.key(0), (60, 20))
    >>> x[:10, :4] += 6
    >>> (fit(random.key(1), x, 2, restarts=2, tol=1e-4).evidence > 0).tolist()
    [True, False]
    """
    x = as_matrix(x).detach()
    _checks.within("tol", tol, 0)
    stop = plateau("bound", "max", tol=tol * x.shape[1])
    refuse_transforms(x)
    x, origin, unit = _standardized(numeric(x))
    key, restarts = on_device_of(key, x), _checks.count("restarts", restarts)
    params = _in_units(racing.winner(key, _rules(x, k), restarts=restarts, steps=steps, stop=stop), origin, unit)
    order, signs = params.evidence.argsort(descending=True, stable=True), torch.where(params.prior.center < 0, -1, 1)
    by_factor = params.loadings * signs, params.uncertainty, params.prior.times(signs), params.evidence
    loadings, uncertainty, prior, evidence = tree.map(lambda leaf: leaf[..., order], by_factor)
    return Params(params.mean, loadings, uncertainty, params.noise_variances, prior, evidence)


def _rules(x: Tensor, k: int) -> racing.Rules:
    """For a race on rows that are standardised already, which spares each step that work."""

    def step(states: State) -> tuple[State, Tensor]:
        return racing.each(lambda state: _em_step(state.params, x, *state.carry), states)

    def shares(states: State) -> Tensor:
        sizes = states.params.loadings.square().sum(1) * states.params.prior.share
        return sizes / sizes.sum(1, keepdim=True)

    rules = racing.rules_of(algorithm(k), x, "bound", 30 * k * sum(x.shape) + 2 * x.numel())
    return rules._replace(step=step, onward=_onward, shares=shares, horizon=100)


def _onward(now: State, before: State, momenta: Tensor) -> State:
    """Both states are stacked. Shares move in logits, and variances by a factor."""
    straight, scaled = (partial(rule, momenta=momenta) for rule in (racing.onward, racing.onward_by_factor))

    def prior(new: Prior, old: Prior) -> Prior:
        share = straight(new.share.logit(), old.share.logit()).sigmoid().clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)
        return Prior(share, straight(new.center, old.center), scaled(new.spread, old.spread))

    (new, (scores, loading_prior)), (old, (old_scores, old_loading_prior)) = now, before
    params = new._replace(
        mean=straight(new.mean, old.mean),
        loadings=straight(new.loadings, old.loadings),
        uncertainty=scaled(new.uncertainty, old.uncertainty),
        noise_variances=scaled(new.noise_variances, old.noise_variances).clamp(min=_NOISE_FLOOR),
        prior=prior(new.prior, old.prior),
    )
    return State(params, (straight(scores, old_scores), prior(loading_prior, old_loading_prior)))


class _Posterior(NamedTuple):
    """Independent entries, [items, k]: with probability `active` each is N(center, spread), and otherwise 0."""

    active: Tensor
    center: Tensor
    spread: Tensor

    @property
    def mean(self) -> Tensor:
        return self.active * self.center

    @property
    def variance(self) -> Tensor:
        return self.active * (self.spread + (1 - self.active) * self.center.square())


def _em_step(params: Params, x: Tensor, scores: Tensor, loading_prior: Prior) -> tuple[State, Tensor]:
    """A step on standardised rows, and the bound after it: first the scores, then the loadings, then the rest."""
    z, rows = _score_posterior(params, x, scores), len(x)
    score_prior = _best_prior(z)
    scores, gram, uncertainty = z.mean, z.mean.T @ z.mean, z.variance.sum(0)

    products = x.T @ scores
    projections = products - params.mean[:, None] * scores.sum(0)
    w = _coordinate_ascent(params.loadings, projections, gram, uncertainty, loading_prior, 1 / params.noise_variances)
    loading_prior = _best_prior(w)

    mean = -w.mean @ scores.mean(0)  # the columns of x have mean 0
    covariance = gram / rows - scores.mean(0) * scores.mean(0)[:, None]
    left = products / rows - w.mean @ covariance  # the covariance of the residuals with the scores
    extra_errors = (w.mean.square() * uncertainty + w.variance * (gram.diagonal() + uncertainty)) / rows
    errors = x.square().mean(0) + (extra_errors - w.mean * (products / rows + left)).sum(1)
    errors_without = errors[:, None] - extra_errors + w.mean * (2 * left + w.mean * covariance.diagonal())
    penalties = _divergence(z, score_prior).sum(0) + _divergence(w, loading_prior).sum(0)
    evidence = rows * (_best_fit(errors) - _best_fit(errors_without)) - penalties - 2.5 * math.log(rows)

    # Moving the scale of the scores into the loadings leaves the bound alone, and saves a slow drift.
    scale, noise = score_prior.square.sqrt(), errors.clamp(min=_NOISE_FLOOR)
    params = Params(mean, w.mean * scale, w.variance * scale**2, noise, score_prior.times(1 / scale), evidence)
    return State(params, (scores / scale, loading_prior.times(scale))), _best_fit(errors) - penalties.sum() / rows


def _score_posterior(params: Params, x: Tensor, scores: Tensor | None, passes: int = 1) -> _Posterior:
    """The posterior of the scores after `passes` of coordinate ascent, from `scores` or else from ridge regression."""
    weighted = params.loadings / params.noise_variances[:, None]
    projections, gram = x @ weighted - params.mean @ weighted, params.loadings.T @ weighted
    uncertainty = (1 / params.noise_variances) @ params.uncertainty
    if scores is None:
        scores = projections @ torch.linalg.inv_ex(gram + torch.diag_embed(1 + uncertainty)).inverse
    for _ in range(passes):
        q = _coordinate_ascent(scores, projections, gram, uncertainty, params.prior)
        scores = q.mean
    return q


def _coordinate_ascent(
    means: Tensor, projections: Tensor, gram: Tensor, uncertainty: Tensor, prior: Prior, precision: Tensor | float = 1.0
) -> _Posterior:
    """One pass of coordinate ascent from `means`, a factor at a time: of scores given loadings, or the reverse.

    The fixed side enters by the data's `projections` on its means, their `gram` matrix, and the sum of its
    variances, `uncertainty`. `precision` is that of each item's noise.
    """
    fields, ones = [], torch.ones_like(means[:, 0])
    for i, chosen in enumerate(torch.eye(len(gram), dtype=torch.bool, device=gram.device)):
        pull = precision * (projections[:, i] - means @ gram[i] + means[:, i] * gram[i, i])
        weight, center, spread = ones * precision * (gram[i, i] + uncertainty[i]), prior.center[i], prior.spread[i]
        shrink, surprise = 1 / (1 + weight * spread), pull - weight * center
        evidence = 0.5 * (center * (pull + surprise) + surprise.square() * spread * shrink + shrink.log())
        active, value = (evidence + prior.share[i].logit()).sigmoid(), center + surprise * spread * shrink
        fields.append((active, value, spread * shrink))
        means = torch.where(chosen, (active * value)[:, None], means)
    return _Posterior(*(torch.stack(field, 1) for field in zip(*fields, strict=True)))


def _best_prior(q: _Posterior) -> Prior:
    """The prior that maximises the bound for the posterior `q`."""
    weights = (q.active + 1e-300) / (q.active + 1e-300).sum(0)
    center = (weights * q.center).sum(0)
    spread = (weights * ((q.center - center).square() + q.spread)).sum(0)
    return Prior(q.active.mean(0).clamp(_LEAST_SHARE, 1 - _LEAST_SHARE), center, spread)


def _divergence(q: _Posterior, prior: Prior) -> Tensor:
    """KL(q ‖ prior) of each entry."""
    gaussian = 0.5 * (
        ((q.center - prior.center).square() + q.spread) / prior.spread - 1 - (q.spread / prior.spread).log()
    )
    on, off = q.active, 1 - q.active
    return on * gaussian + on.xlogy(on / prior.share) + off.xlogy(off / (1 - prior.share))


def _best_fit(errors: Tensor) -> Tensor:
    """The log-likelihood per row of columns with these mean squared errors, at their best noise variances."""
    noise = errors.clamp(min=_NOISE_FLOOR)
    return -0.5 * (errors / noise + (2 * math.pi * noise).log()).sum(0)


def _start(key: Key, x: Tensor, k: int) -> tuple[Params, Tensor]:
    # Medians and absolute deviations describe the background, which the biclusters would inflate.
    median = lower_median(x, 0)[0]
    deviation = (x - median).abs().mean(0)
    unit = torch.where(deviation > 0, deviation, 1)
    x = (x - median) / unit
    scores, loadings = _sparse_start(key, x, k)
    members = (scores != 0).double().sum(0).clamp(min=1)
    scores, loadings = scores * members.sqrt(), loadings / members.sqrt()
    mean, shares = x.mean(0) - loadings @ scores.mean(0), (members / len(x)).clamp(max=0.5)
    prior = Prior(shares, torch.zeros_like(shares), torch.ones_like(shares))
    noise = x.var(0).clamp(min=_NOISE_FLOOR)
    params = Params(mean, loadings, torch.zeros_like(loadings), noise, prior, torch.zeros_like(shares))
    return _in_units(params, median, unit), scores


def _sparse_start(key: Key, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sparse scores and loadings whose product is near `x`, by thresholded power iteration, a pair at a time.

    Where noise is low every entry of a dense start looks significant, and EM would never make it sparse.
    """

    def thinned(v: Tensor, cut: Tensor | float, soft: bool) -> Tensor:
        limit = cut * v.abs().max()
        return v - v.clamp(-limit, limit) if soft else torch.where(v.abs() >= limit, v, 0)

    scores, loadings = x.new_zeros(len(x), 0), x.new_zeros(x.shape[1], 0)
    start_key, cut_key = random.split(key)
    # No one cut suits all data, so restarts differ in it.
    levels = random.uniform(cut_key, k, low=0.25, high=0.75, dtype=x.dtype)
    for loading, level in zip(random.normal(start_key, (k, x.shape[1]), dtype=x.dtype), levels, strict=True):
        # Plain steps find the signal, soft cuts pick one of several equal biclusters, and hard ones size it.
        for cut, soft in [(0.0, True)] * 3 + [(level, True)] * 8 + [(0.7 * level, False)] * 3:
            score = x @ loading - scores @ (loading @ loadings)
            score = thinned(score - score.median(), cut, soft)
            score = score / score.norm().clamp(min=1e-100)
            loading = thinned(score @ x - loadings @ (score @ scores), cut, soft)
        scores, loadings = torch.cat([scores, score[:, None]], 1), torch.cat([loadings, loading[:, None]], 1)
    return scores, loadings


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


def _infer(params: Params, x: Any) -> _Posterior:
    x = as_matrix(x, features=len(params.mean))
    return map_rows(lambda block: _score_posterior(params, block.double(), None, _PASSES), x, (1 << 20) // x.shape[1])


def _bound(params: Params, x: Tensor) -> Tensor:
    """A lower bound on each row's log-likelihood, averaged over the posterior of the loadings."""
    z, precisions = _infer(params, x), 1 / params.noise_variances
    extra_error = z.variance @ (precisions @ params.loadings.square())
    extra_error = extra_error + (z.variance + z.mean.square()) @ (precisions @ params.uncertainty)
    fitted = _log_noise(params, x.double() - z.mean @ params.loadings.T)
    return fitted - 0.5 * extra_error - _divergence(z, params.prior).sum(1)


def _log_noise(params: Params, x: Tensor) -> Tensor:
    """log N(x | μ, ψ)."""
    variances = params.noise_variances
    return -0.5 * ((x - params.mean).square() / variances + (2 * math.pi * variances).log()).sum(1)


def _marginal_gain(gram: Tensor, prior: Prior) -> Callable[[Tensor], Tensor]:
    """The function p ↦ log E exp(p·z − ½·zᵀ·gram·z) under the prior: a Gaussian integral for each set of slabs."""
    on = binary_states.all_states(len(gram), gram)
    centers, scales = on * prior.center, (on * prior.spread.sqrt())[:, :, None]
    precisions = scales * gram * scales.mT + torch.eye(len(gram), dtype=on.dtype, device=on.device)
    covariances = scales * torch.linalg.inv_ex(precisions).inverse * scales.mT
    weights = (on.xlogy(prior.share) + (1 - on).xlogy(1 - prior.share)).sum(1) - 0.5 * precisions.logdet()

    def gain(pulls: Tensor) -> Tensor:
        surprises = pulls - (centers @ gram)[:, None]  # [sets, rows, k]
        gains = 0.5 * (centers[:, None] * (pulls + surprises) + surprises @ covariances * surprises).sum(2)
        return (weights + gains.T).logsumexp(1)

    return gain
