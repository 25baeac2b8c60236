"""A mixture of Gaussians, fitted by EM (Dempster, Laird and Rubin, 1977) or by variational Bayes.

p(x) = Σₖ wₖ·N(x | μₖ, Σₖ). Params are always float64, and the shape of Σ tells its kind.
NaN in `x` is a missing value, and is integrated out.

>>> x = torch.tensor([[0.0], [1.0], [2.0], [100.0], [102.0]])
>>> fit(random.key(0), x, 2).means.flatten().sort().values.round().tolist()
[1.0, 101.0]
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, _operators, random, tree
from fnunsup._numerics import Scalar, cholesky, concatenated, float_dtype, widen
from fnunsup._sizes import check_draw
from fnunsup.data.arrays import (
    as_matrix,
    as_tensors,
    as_weights,
    check_matrix_shape,
    check_no_empty_column,
    has_missing,
)
from fnunsup.data.rows import counted
from fnunsup.models._shared import gaussian_fitting as fitting
from fnunsup.models._shared import gaussians, racing
from fnunsup.models._shared.gaussian_fitting import CollapseWarning, Rows, weighted
from fnunsup.models._shared.gaussians import LOG_2PI, RIDGE, Gaussian, Moments, Summary, each, outer, pool
from fnunsup.models._shared.incomplete import Block, Marginal, groups_of
from fnunsup.models._shared.restarts import in_one_order, refuse_transforms, warn_unless_converged
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.stats.densities import in_float64
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Run
from fnunsup.tree import Tree, summarized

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
    "impute",
    "log_prob",
    "responsibilities",
    "sample",
]


@summarized
class Params(NamedTuple):
    """`covariances` is full [k, d, d], tied [1, d, d], diagonal [k, d] or spherical [k, 1]."""

    weights: Float[Tensor, " k"]
    means: Float[Tensor, "k features"]
    covariances: Tensor


class Prior(NamedTuple):
    """w ~ Dirichlet(concentration), Σₖ ~ InverseWishart(scale, degrees), μₖ ~ N(mean, Σₖ / shrinkage).

    What is left as None is weak and follows the data. `scale` is a number, a diagonal or a matrix.
    """

    concentration: Scalar | None = None
    mean: Any = None
    shrinkage: Scalar | None = None
    scale: Any = None
    degrees: Scalar | None = None


@_columns.matched("params", "x")
def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row, of its known values. With none it is 0.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
    """
    x = as_matrix(x, missing=True)
    return _log_marginal(*_valid(params), x).to(float_dtype(x))


@_columns.matched("params", "x")
def responsibilities(params: Params, x: Any) -> Float[Tensor, "rows k"]:
    """p(component | x) for each row.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
    """
    x = as_matrix(x, missing=True)
    return _over_log_joint(*_valid(params), x, lambda log_joint: log_joint.softmax(0).T.to(float_dtype(x)))


@_columns.matched("params", "x")
def assign(params: Params, x: Any) -> Tensor:
    """The most probable component of each row.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
    """
    return _over_log_joint(*_valid(params), as_matrix(x, missing=True), lambda log_joint: log_joint.max(0).indices)


@_columns.matched("params", "x")
def impute(params: Params, x: Any) -> Tensor:
    """`x` with each missing value replaced by its mean given the rest of its row.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.

    >>> params = Params(torch.ones(1), torch.zeros(1, 2), torch.tensor([[[2.0, 1.0], [1.0, 2.0]]]))
    >>> impute(params, torch.tensor([[4.0, torch.nan]]))
    tensor([[4., 2.]])
    """
    weights, gaussian = _valid(params)
    x = as_matrix(x, features=gaussian.means.shape[1], missing=True)
    if not has_missing(x):
        return x.to(float_dtype(x), copy=True)

    def expected(log_joint: Tensor, block: Block) -> Tensor:
        return (log_joint.softmax(0)[:, None] * (gaussian.means[:, :, None] + block.gaps)).sum(0).T.to(float_dtype(x))

    return torch.where(x.isnan(), _over_incomplete(weights, gaussian, x, expected), x)


def sample(params: Params, key: Key, n: int) -> Tensor:
    """Rows drawn from the mixture.

    Args:
        n: The number of rows.
    """
    weights, gaussian = _valid(params)
    check_draw(n := _checks.count("n", n, 0), 2 * gaussian.means.shape[1], weights.device)
    component_key, noise_key = random.split(on_device_of(key, weights))
    components = random.categorical(component_key, weights.log(), n)
    return gaussians.draw(gaussian, noise_key, components)


def covariance_matrices(params: Params) -> Float[Tensor, "k features features"]:
    """Covariances of any kind as one matrix for each component."""
    return gaussians.as_matrices(_checked(params)[1])


def free_parameters(params: Params) -> int:
    """The number of free weights, means and covariances, as `bic` and `aic` count them."""
    weights, gaussian = _checked(params)
    return len(weights) - 1 + gaussians.free_parameters(gaussian)


@_columns.matched("params", "x")
def bic(params: Params, x: Any, *, weights: Any = None) -> Tensor:
    """−2·log L + free parameters·log(rows), in float64. Lower is better.

    A collapsed direction counts as having the columns' local variance, or a collapse would win every comparison.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
        weights: How many times each row counts. Their sum is then the number of rows.
    """
    rows = _as_rows(x, weights)
    return _deviance(params, rows) + free_parameters(params) * math.log(rows.total)


@_columns.matched("params", "x")
def aic(params: Params, x: Any, *, weights: Any = None) -> Tensor:
    """−2·log L + 2·free parameters, in float64. Lower is better.

    A collapsed direction counts as having the columns' local variance, or a collapse would win every comparison.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
        weights: How many times each row counts.
    """
    return _deviance(params, _as_rows(x, weights)) + 2 * free_parameters(params)


def algorithm(
    k: int,
    *,
    covariance: str = "full",
    prior: Prior | None = None,
    variational: bool = False,
    ridge: Scalar | None = None,
    rate: Rate | None = None,
    expand: bool = False,
) -> Algorithm:
    """EM from k-means++ seeds. Its metrics, in nats per row, are "log_likelihood" and "bound".

    The first is of the params that a step starts from. The second is the EM bound after the M-step,
    with the log-prior if there is one, or the variational bound on the evidence. It never falls.

    Its data is a matrix. `fu.fit` and `fu.sweep` refuse NaN, so give them `factor_analysis.masked(x)` in its place.

    Args:
        k: The number of components.
        covariance: "full", "tied", "diagonal" or "spherical".
        prior: A `Prior`, which gives the MAP estimate in place of the most likely one.
        variational: Variational Bayes, which leaves unused components with a weight near 0.
        ridge: The share of a column's variance within clusters that is added to each of its variances.
            By default what is added is too little to widen a cluster.
        rate: Gives stepwise EM for minibatches, as in `fu.em`. It has no "bound".
        expand: Several times faster on many rows, but it widens a cluster that is over 10,000 of its
            own widths from the centre of the data. `fit` uses it, and checks the result.

    >>> import fnunsup as fu
    >>> x = torch.tensor([[0.0], [1.0], [2.0], [100.0], [102.0]])
    >>> run = fu.fit(random.key(0), algorithm(2), x, steps=5, progress=False)
    >>> sorted(run.params.weights.round(decimals=2).tolist())
    [0.4, 0.6]
    """
    k, kind = _checks.count("k", k), gaussians.kind_of(covariance)
    fitting.check_ridge(ridge)
    if not isinstance(prior, Prior | None):
        raise TypeError(f"`prior` must be a gmm.Prior, such as gmm.Prior(), not {type(prior).__name__}")
    prior = Prior() if variational and prior is None else prior

    def constants(params: Params, data: Tree) -> dict[str, Any]:
        rows = _unpacked(data)
        scales = fitting.column_scales(rows)
        # A prior does the floor's work, except in constant columns.
        floor = fitting.variance_floor(rows, kind, scales, RIDGE if ridge is None and prior is not None else ridge)
        fixed: dict[str, Any] = {
            "floor": floor if prior is None else floor * scales.constant,
            "anchors": params.means,  # a running average of moments must be about points that stay put
            "rows": params.means.new_full((), len(rows.x), dtype=torch.int64),
        }
        if rows.weights is not None:
            fixed["rows"] = rows.weights.sum()
        if prior is not None:
            fixed["prior"] = _resolved(prior, k, kind, scales, floor, variational=variational)
        return fixed

    def e_step(params: Params, key: Key, batch: Tree, fixed: dict[str, Any]) -> tuple[tuple[Any, ...], Info]:
        """The moments of each component's rows, the entropy of the posterior, and the count of any missing values."""
        (weights, means, covariances), rows = params, _unpacked(batch)
        density = None if rows.incomplete else gaussians.passes(Gaussian(means, covariances), rows.x, expand)
        log_weights = weights.log()
        if variational:
            log_weights = _expected_log_weights(fixed["prior"], kind, weights * fixed["rows"])
        if density is None:
            repeats = weights.new_ones(len(rows.x)) if rows.weights is None else rows.weights
            counts, first, second, entropy, likelihood, *unknown = _marginal_sums(rows.x, repeats, log_weights, *params)
            moments = Moments(counts, first, second)
        else:
            sums, entropy, likelihood = _sums(density, rows, log_weights, weights, variational=variational)
            moments, unknown = density.moments(sums), []
        moments = moments if rate is None else moments.moved(fixed["anchors"] - means)
        total = len(rows.x) if rows.weights is None else rows.weights.sum()
        return (moments, entropy, *unknown), {"log_likelihood": likelihood / total}

    def m_step(params: Params, statistics: tuple[Any, ...], rows: Tensor, fixed: dict[str, Any]) -> tuple[Params, Info]:
        moments, entropy, *unknown = statistics
        summary = moments.summary(params.means if rate is None else fixed["anchors"])
        if unknown:
            fixed = fixed | {"floor": _floor_of_known(fixed["floor"], summary, *unknown)}
        params, expected = _maximized(summary, kind, fixed, variational=variational)
        bound = (expected + entropy) / (fixed["rows"] if fixed["rows"].is_floating_point() else rows)
        return params, {"bound": bound} if rate is None else {}

    method = em(None, e_step, m_step, rate=rate, block=None, has_info=True, constants=constants)

    def init(key: Key, data: Tree, params: Params | None = None) -> State:
        data = _checked_data(data, None if params is None else _checked(params, k, kind)[1].means.shape[1])
        if (rows := _unpacked(data)).incomplete:
            check_no_empty_column(rows.x, None, "data")
        _checks.count_up_to("k", k, rows.count)
        gaussians.check_size(rows.x, k, kind, "k", regularized=prior is not None or ridge is not None)
        if params is None:
            params = _starting_params(key, rows, k, kind)
        return method.init(key, data, Params(*in_float64(params)))

    def evaluate(params: Params, key: Key, data: Tree) -> Info:
        weights, gaussian = _checked(params)
        rows = _unpacked(_checked_data(data, gaussian.means.shape[1]))
        if rows.incomplete:
            return {"log_likelihood": _marginal_log_prob(rows.x, weights, *gaussian)[0]}
        return {"log_likelihood": _log_marginal(weights, gaussian, rows.x)}

    shown = prior and _describe.call("Prior", **prior._asdict())
    settings = {"covariance": kind, "prior": shown, "variational": variational or None, "ridge": ridge, "rate": rate}
    return Algorithm(init, method.step, evaluate, _describe.call("gmm", k, **settings, expand=expand or None))


def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    weights: Any = None,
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

    If every restart has a collapse it warns, and each flat direction gets 1e-7 of the local variance, which is that
    of a column within a cluster. Restarts that do not fit in memory together run in turn.

    Args:
        x: The rows, [rows, features], with NaN for a missing value.
        k: The number of components. With `variational` it is an upper limit, and only those in use are returned.
        weights: How many times each row counts. They need not be whole. Their scale matters only beside a prior.
        covariance, prior, variational, ridge: As in `algorithm`.
        restarts: The number of runs, each from its own starting point. Those that cannot win stop early.
        init: Where to start, in place of the restarts: `Params`, or a list with those of each run. If they were
            fitted on a DataFrame, they set the order of the columns.
        steps: The most steps of a run.
        tol: A run has converged when a step gains no more than this many nats per row. With 0 it takes all `steps`.

    >>> x = torch.tensor([[0.0], [1.0], [2.0], [100.0], [102.0]])
    >>> assign(fit(random.key(0), x, 2), x).bincount().sort().values.tolist()
    [2, 3]
    """
    _columns.check_row_order(x, weights)
    x, init, names = in_one_order(x, init)
    rows = _rows_to_fit(x, weights, names, any_scale=prior is None and not variational)
    x, data, kind = rows.x, _packed(rows), gaussians.kind_of(covariance)
    prior = _in_column_order(prior, names) if isinstance(prior, Prior) else prior
    fitting.check_ridge(ridge)
    regularized = prior is not None or variational or ridge is not None
    gaussians.check_size(x, _checks.count_up_to("k", k, rows.count), kind, "k", regularized=regularized)
    collapse = fitting.Collapse(rows, kind, ridge)
    plain = not regularized and init is None and tol != 0

    def owed(params: Params) -> float:
        if prior is not None or variational:
            return 0
        weights, gaussian = _checked(params)
        return collapse.gain(gaussian, weights)

    def train(expand: bool) -> Run:
        method = algorithm(k, covariance=kind, prior=prior, variational=variational, ridge=ridge, expand=expand)
        rules = _plain_rules(rows, k, kind, collapse, expand)
        if not plain:
            start, step = racing.start_and_step(method, data, "bound")
            rules = rules._replace(start=start, step=step, size=gaussians.step_size(x, k, kind))
        best = functools.partial(
            fitting.likeliest,
            key,
            method,
            data,
            "bound",
            restarts=restarts,
            collapse=owed,
            rules=None if variational else rules,
        )
        return _pruned(best, init, rows.total, steps, tol) if variational else best(init=init, steps=steps, tol=tol)

    expand = not rows.incomplete and (gaussians.can_expand(kind, x) if plain else gaussians.expanding_pays(kind, x))
    run = train(expand)
    if expand and not gaussians.expanding_is_accurate(_checked(run.params)[1], x):
        run = train(False)
    warn_unless_converged(run)
    weights, means, covariances = run.params
    if owed(run.params) > 0:
        _, covariances = collapse.warn_and_widen(Gaussian(means, covariances), "lower `k`, or pass prior=gmm.Prior()")
    if variational:
        used = _in_use(weights, rows.total)
        weights, means = weights[used] / weights[used].sum(), means[used]
        covariances = covariances if kind == "tied" else covariances[used]
    return _columns.named(Params(weights, means, covariances), names)


def _checked(params: Params, k: int | None = None, kind: str | None = None) -> tuple[Tensor, Gaussian]:
    _checks.params_of("gmm", params, Params)
    weights, means, covariances = in_float64(params)
    _checks.probabilities("weights", weights, (k or weights.numel(),))
    gaussians.check_shapes(Gaussian(means, covariances), len(weights), kind)
    return weights, Gaussian(means, covariances)


def _valid(params: Params) -> tuple[Tensor, Gaussian]:
    """As `_checked`, and with the values of the covariances checked too, which a step must not do."""
    weights, gaussian = _checked(params)
    gaussians.check_covariances(gaussian.covariances)
    return weights, gaussian


def _as_rows(x: Any, weights: Any) -> Rows:
    """Without the rows that say nothing, having no weight or no values, unless all are such."""
    x = as_matrix(x, missing=True)
    x, weights = counted(x, as_weights(weights, len(x), x.device))
    if has_missing(x) and _checks.untransformed(empty := x.isnan().all(1)) and 0 < empty.sum() < len(x):
        x, weights = x[~empty], None if weights is None else weights[~empty]
    return Rows(x, weights, has_missing(x))


def _rows_to_fit(x: Any, weights: Any, names: _columns.Names | None, *, any_scale: bool) -> Rows:
    """With `any_scale` the weights get one at which none of their sums vanishes."""
    rows = _as_rows(x, weights)
    x, weights = rows.x.detach(), None if rows.weights is None else rows.weights.detach()
    refuse_transforms((x, weights))
    if rows.incomplete:
        check_no_empty_column(x, names)
    if any_scale and weights is not None:
        weights = weights * (rows.count / rows.total)
    return Rows(x, weights, rows.incomplete)


def _packed(rows: Rows) -> Tree:
    """As the finite arrays that a sweep needs."""
    parts = {"values": rows.x.nan_to_num(0), "observed": ~rows.x.isnan()} if rows.incomplete else {"values": rows.x}
    parts |= {} if rows.weights is None else {"weights": rows.weights}
    return parts if len(parts) > 1 else rows.x


def _unpacked(data: Tree) -> Rows:
    if not isinstance(data, dict):
        return Rows(data)
    x = torch.where(data["observed"].bool(), widen(data["values"]), torch.nan) if "observed" in data else data["values"]
    return Rows(x, data.get("weights"), "observed" in data)


def _checked_data(data: Any, features: int | None) -> Tree:
    if not (isinstance(data, dict) and {"values"} < set(data) <= {"values", "observed", "weights"}):
        return as_matrix(data, "data", features=features)
    data = as_tensors(data)
    check_matrix_shape(tuple(data["values"].shape), "data", features)
    _checks.same_shape(values=data["values"], observed=data.get("observed", data["values"]))
    return data | ({"weights": data["weights"].double()} if "weights" in data else {})


def _over_log_joint(weights: Tensor, gaussian: Gaussian, x: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`reduce` of log p(x, z), [k, rows], a block of rows at a time."""
    check_matrix_shape(tuple(x.shape), "x", gaussian.means.shape[1])
    if has_missing(x):
        return _over_incomplete(weights, gaussian, x, lambda log_joint, block: reduce(log_joint))
    density = gaussians.Centered(gaussian)
    log_joints = (weights.log()[:, None] + density.log_density(block) for block in density.blocks(x))
    return concatenated(map(reduce, log_joints), len(x))


def _over_incomplete(
    weights: Tensor, gaussian: Gaussian, x: Tensor, reduce: Callable[[Tensor, Block], Tensor]
) -> Tensor:
    """As `_over_log_joint`, of the known values. `reduce` also gets the completed rows."""
    density, log_weights = Marginal(gaussian), weights.log()[:, None]
    parts = ((reduce(log_weights + density.log_density(block), block), block.rows) for block in density.blocks(x))
    results, order = concatenated(parts, len(x))
    return results[order.argsort()]


def _log_marginal(weights: Tensor, gaussian: Gaussian, x: Tensor) -> Tensor:
    log_p = _over_log_joint(weights, gaussian, x, lambda log_joint: log_joint.logsumexp(0))
    return log_p.masked_fill(x.isnan().all(1), 0) if has_missing(x) else log_p  # the weights sum to 1 only roughly


def _deviance(params: Params, rows: Rows) -> Tensor:
    weights, gaussian = _valid(params)
    total = weighted(_log_marginal(weights, gaussian, rows.x), rows.weights).sum()
    local = fitting.column_scales(rows).local
    if rows.incomplete:  # new rows may lack a column altogether
        local = torch.where(local.isnan(), gaussians.diagonal(gaussian.covariances).amax(0), local)
    return -2 * (total - rows.total * fitting.owed_to_floor(gaussian, weights, rows, local))


def _sums(
    density: Any, rows: Rows, log_weights: Tensor, weights: Tensor, *, variational: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The totals of `density.sums`, of the entropy of the posterior, and of the log-likelihood."""
    sums: Any = 0
    entropy = likelihood = torch.zeros_like(weights[0])
    for block, repeats in rows.blocks(density):
        log_density = density.log_density(block)
        q, log_totals, own_entropy = _responsibilities(log_weights[:, None] + log_density, repeats)
        if variational:  # then `log_weights` are not the logarithms of `weights`
            log_totals = (weights.log()[:, None] + log_density).logsumexp(0)
        if rows.incomplete:
            own_entropy = own_entropy + (q * density.entropies(block)).sum()
        sums, entropy = sums + density.sums(block, q), entropy + own_entropy
        likelihood = likelihood + weighted(log_totals, repeats).sum()
    return sums, entropy, likelihood


def _sum_marginally(
    x: Tensor, repeats: Tensor, log_weights: Tensor, weights: Tensor, means: Tensor, covariances: Tensor
) -> list[Tensor]:
    density = Marginal(Gaussian(means, covariances))
    sums, *totals = _sums(density, Rows(x, repeats, True), log_weights, weights, variational=True)
    results = *density.moments(sums), *totals, density.parts(sums)[2]
    return [own.clone(memory_format=torch.contiguous_format) for own in results]


def _shapes_of_sums(*inputs: Tensor) -> list[Tensor]:
    (k, d), matrices = inputs[4].shape, inputs[5].ndim == 3
    return [inputs[4].new_empty(shape) for shape in [(k,), (k, d), (k, d, d) if matrices else (k, d), (), (), (k, d)]]


# Operators, because the values decide how rows with missing values are batched.
_marginal_sums = _operators.per_run("marginal_sums", _sum_marginally, _shapes_of_sums, what="EM with missing values")
_marginal_log_prob = _operators.per_run(
    "marginal_log_prob",
    lambda x, weights, means, covariances: [_log_marginal(weights, Gaussian(means, covariances), x)],
    lambda x, weights, means, covariances: [weights.new_empty(len(x))],
    what="`evaluate` with missing values",
)


def _floor_of_known(floor: Tensor, summary: Summary, unknown: Tensor) -> Tensor:
    """The variance of a missing value holds the floor already, which would pile up if it were added again."""
    return floor * (1 - unknown / summary.counts[:, None]).clamp(min=0)


def _responsibilities(log_joint: Tensor, repeats: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The posterior over components times `repeats`, [k, rows], each row's log-normaliser, and the total entropy."""
    highest = log_joint.detach().amax(0)
    # In bits, since exp2 takes a third of the time of exp. The clamp avoids denormal numbers, which are slow.
    bits = (log_joint - highest).mul_(1 / math.log(2)).clamp_min_(-300)
    odds = bits.exp2()
    totals = odds.sum(0)
    q, log_totals = weighted(odds / totals, repeats), totals.log()
    return q, highest + log_totals, weighted(log_totals, repeats).sum() - math.log(2) * (q * bits).sum()


def _maximized(summary: Summary, kind: str, fixed: dict[str, Any], *, variational: bool) -> tuple[Params, Tensor]:
    """The params of the M-step, and their bound less the entropy of the responsibilities."""
    counts, floor, prior = summary.counts, fixed["floor"], fixed.get("prior")
    weights, log_prior = counts / counts.sum(), torch.zeros_like(counts[0])
    if prior is None:
        gaussian = gaussians.most_likely(kind, summary, floor)
    else:
        scatter = gaussians.plus_diagonal(summary.scatter, counts[:, None] * floor)
        posterior = _posterior(prior, kind, summary._replace(scatter=scatter))
        if variational:
            params = Params(weights, posterior.mean, posterior.scale / posterior.degrees)
            return params, _log_evidence(prior, posterior, fixed["rows"])
        weights, gaussian = _mode(posterior, kind, counts, prior)
        log_prior = _log_prior(prior, weights, gaussian)
    expected = (counts * weights.log()).sum() + gaussians.total_log_density(gaussian, summary)
    return Params(weights, *gaussian), expected + log_prior


def _plain_rules(rows: Rows, k: int, kind: str, collapse: fitting.Collapse, expand: bool) -> racing.Rules:
    """Without a prior or a ridge. The Gaussians of all runs go through the rows as one set, which beats vmap."""
    x, d, matrices = rows.x, rows.x.shape[1], kind in ("full", "tied")
    kept: list[tuple[Tensor, Tensor | None]] = []  # the features of `Expanded`, which are the same at every step
    patterns = functools.cache(lambda: groups_of(x) if matrices else None)

    def start(keys: Key) -> Params:
        def of_one(key: Key) -> Params:
            return _starting_params(key, rows, k, kind, collapse.scales())

        groups = keys.split(max(1, (1 << 19) // (min(rows.count, 4096) * d)))  # each run has its own scaled rows
        return tree.map(lambda *xs: torch.cat(xs), *(racing.each(of_one, own) for own in groups))

    def step(params: Params) -> tuple[Params, Tensor]:
        weights, means, covariances = params
        gaussian = Gaussian(means.flatten(0, 1), covariances.expand(-1, k, *covariances.shape[2:]).flatten(0, 1))
        density: Any
        if rows.incomplete:
            one_tied = kind == "tied" and len(weights) == 1  # its components share their inverses
            density = Marginal(
                Gaussian(gaussian.means, covariances.flatten(0, 1)) if one_tied else gaussian, patterns()
            )
        else:
            density = gaussians.fastest_passes(gaussian, x, expand)
        reuse = isinstance(density, gaussians.Expanded) and density.coefficients.shape[1] * len(x) <= 1 << 24
        if reuse and not kept:
            kept.extend(rows.blocks(density))
        log_weights, sums, entropy = weights.log()[:, :, None], weights.new_zeros(()), weights.new_zeros(())
        for block, repeats in kept if reuse else rows.blocks(density):
            log_joint = density.log_density(block).view(*weights.shape, -1).add_(log_weights)
            # As in `_responsibilities`, but in place.
            bits = log_joint.sub_(log_joint.amax(1, keepdim=True)).mul_(1 / math.log(2)).clamp_min_(-300)
            q = bits.exp2()
            totals = q.sum(1, keepdim=True)
            sums = sums + density.sums(block, q.mul_(weighted(totals.reciprocal(), repeats)).flatten(0, 1))
            entropy = entropy + weighted(totals.log_(), repeats).sum((1, 2)) - math.log(2) * bits.mul_(q).sum((1, 2))
            if rows.incomplete:
                entropy = entropy + q.mul_(density.entropies(block).reshape_as(q)).sum((1, 2))
        summary, floor = density.moments(sums).summary(gaussian.means), collapse.floor()
        floor = _floor_of_known(floor, summary, density.parts(sums)[2]) if rows.incomplete else floor
        new = gaussians.most_likely(kind, summary, floor, len(weights))
        counts = summary.counts.view_as(weights)
        weights, means, covariances = counts / rows.total, *(own.unflatten(0, (len(weights), -1)) for own in new)
        # At the maximum, a row is on average one variance from its mean in each direction.
        log_joints = weights.log() + gaussians.log_peaks(new).view(len(weights), -1) - 0.5 * d
        return Params(weights, means, covariances), (weights * log_joints).sum(1) + entropy / rows.total

    # Only `Expanded` gains from many runs at a time. Otherwise few are better, because they stay in the cache.
    size = k * (12 * d ** (1 + matrices) + 512) if expand else 8 * gaussians.step_size(x, k, kind)
    cheap = rows.count * k * d ** (1 + matrices) < 5e6  # then patience with the stragglers costs little
    return racing.Rules(start, step, _onward, lambda params: params.weights, size, horizon=100 if cheap else 10)


def _starting_params(key: Key, rows: Rows, k: int, kind: str, scales: fitting.Scales | None = None) -> Params:
    start = fitting.starting_gaussians(key, rows, k, kind, scales)
    return Params(start.means.new_full((k,), 1 / k), *start)


def _onward(now: Params, before: Params, momenta: Tensor) -> Params:
    weights = racing.onward_probabilities(now.weights, before.weights, momenta)
    return Params(weights, *(racing.onward(*pair, momenta) for pair in zip(now[1:], before[1:], strict=True)))


def _pruned(best: Callable[..., Run], init: Any, rows: float, steps: int, tol: float) -> Run:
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


def _in_use(weights: Tensor, rows: float) -> Tensor:
    return ((weights * rows >= 0.5) | (weights == weights.max())).nonzero()[:, 0]


# The conjugate prior, its posterior given responsibilities, and their integrals (Bishop, 2006, section 10.2).
# Each covariance matrix is inverse-Wishart. So is each variance of the diagonal and spherical kinds, as a matrix of
# size 1, which lets one set of equations serve all four kinds.


class Belief(NamedTuple):
    """A prior or posterior with tensors throughout. `scale` is shaped like the covariances."""

    concentration: Tensor
    mean: Tensor
    shrinkage: Tensor
    scale: Tensor
    degrees: Tensor


def _in_column_order(prior: Prior, names: _columns.Names | None) -> Prior:
    """`prior` with any Series or square DataFrame in the order of the columns of the data."""

    def ordered(name: str) -> Any:
        if not hasattr(value := getattr(prior, name), "iloc"):
            return value
        table = _columns.aligned(value.to_frame().T if value.ndim == 1 else value.T, names, f"prior.{name}", "x")
        return table.iloc[0] if value.ndim == 1 else _columns.aligned(table.T, names, f"prior.{name}", "x")

    return prior._replace(mean=ordered("mean"), scale=ordered("scale"))


def _resolved(prior: Prior, k: int, kind: str, scales: fitting.Scales, floor: Tensor, *, variational: bool) -> Belief:
    """`prior` checked, and with its defaults filled in."""
    d, matrices = len(scales.mean), kind in ("full", "tied")
    size = d if matrices else 1

    def given(name: str, default: Any, *shapes: tuple[int, ...], above: float | None = None) -> Tensor:
        value = getattr(prior, name)
        value = default if value is None else value.to_numpy(copy=True) if hasattr(value, "iloc") else value
        value = torch.as_tensor(value, dtype=torch.float64, device=scales.mean.device)
        if value.shape not in ((), *shapes):
            raise ValueError(f"`prior.{name}` must have a shape in {[(), *shapes]}, not {tuple(value.shape)}")
        if above is not None:
            _checks.within(f"prior.{name}", value.diagonal() if value.ndim == 2 else value, above, open_low=True)
        return value

    concentration = given("concentration", 1e-3 if variational else 1, above=0)
    if not variational:
        _checks.within("prior.concentration", concentration, 1)  # below 1 the posterior has no mode
    # The further clusters lie apart, for their width, the less their means may be pulled together.
    shrinkage = given("shrinkage", 0.01 * (scales.local / scales.variances).min(), above=0)
    # A constant column keeps the variance `floor` in a component of any size, or it would favour large ones.
    scale = given(
        "scale", torch.where(scales.constant, (size + 2) * floor, scales.local / k ** (2 / d)), (d,), (d, d), above=0
    )
    if scale.ndim == 2:
        scale = scale if matrices else scale.diagonal()
    else:
        scale = torch.diag_embed(scale.expand(d)) if matrices else scale.expand(d)
    scale = torch.div(*pool(kind, scale.expand(k, *scale.shape), torch.ones_like(shrinkage).expand(k)))
    degrees = each(given("degrees", size + 2, above=size - 1).expand(len(scale)), scale)
    return Belief(
        concentration.expand(k), given("mean", scales.mean, (d,)).expand(k, d), shrinkage.expand(k), scale, degrees
    )


def _posterior(prior: Belief, kind: str, summary: Summary) -> Belief:
    counts, means, scatter = summary
    shrinkage, gaps = prior.shrinkage + counts, means - prior.mean
    pull = (prior.shrinkage / shrinkage)[:, None] * gaps
    scatter, terms = pool(
        kind, scatter + each(counts * prior.shrinkage / shrinkage, scatter) * outer(gaps, gaps, scatter), counts
    )
    return Belief(prior.concentration + counts, means - pull, shrinkage, prior.scale + scatter, prior.degrees + terms)


def _mode(belief: Belief, kind: str, counts: Tensor, prior: Belief) -> tuple[Tensor, Gaussian]:
    """The most probable weights and Gaussians of a posterior."""
    weights = counts + (prior.concentration - 1)  # in this order a tiny count is not rounded away
    _, means_per_covariance = pool(
        kind, belief.mean[:, :, None] if kind in ("full", "tied") else belief.mean, torch.ones_like(counts)
    )
    terms = belief.degrees + _blocks(belief.scale).shape[-1] + 1 + means_per_covariance
    return weights / weights.sum(), Gaussian(belief.mean, belief.scale / terms)


def _log_prior(belief: Belief, weights: Tensor, gaussian: Gaussian) -> Tensor:
    precision, peaks = gaussians.precisions(gaussian)
    gaps, covariances = gaussian.means - belief.mean, _blocks(gaussian.covariances)
    distances = (precision * outer(belief.shrinkage[:, None] * gaps, gaps, precision)).sum()
    traces = (precision * belief.scale if precision.ndim == 3 else belief.scale / gaussian.covariances).sum()
    volumes = ((belief.degrees.flatten(1) + covariances.shape[-1] + 1) * _log_det(covariances)).sum()
    kernel = torch.xlogy(belief.concentration - 1, weights).sum() - 0.5 * (distances + traces + volumes)
    return kernel + peaks.expand_as(weights).sum() - _log_normalizer(belief)


def _log_evidence(prior: Belief, posterior: Belief, rows: Tensor) -> Tensor:
    """The variational bound, less the entropy of the responsibilities that gave `posterior`."""
    return _log_normalizer(posterior) - _log_normalizer(prior) - 0.5 * LOG_2PI * prior.mean.shape[1] * rows.double()


def _expected_log_weights(prior: Belief, kind: str, counts: Tensor) -> Tensor:
    """E[log wₖ + log N(x | μₖ, Σₖ)] under the posterior, less log N(x | E μₖ, (E Σₖ⁻¹)⁻¹). It is free of x."""
    d, size = prior.mean.shape[1], _blocks(prior.scale).shape[-1]
    _, terms = pool(kind, prior.mean[:, :, None] if kind in ("full", "tied") else prior.mean, counts)
    halves = 0.5 * (prior.degrees + terms).flatten(1)
    volumes = (halves - 0.5 * torch.arange(size, device=counts.device)).digamma() - halves.log()
    concentration = prior.concentration + counts
    return (
        concentration.digamma()
        - concentration.sum().digamma()
        + 0.5 * d * (volumes.mean(1) - 1 / (prior.shrinkage + counts))
    )


def _log_normalizer(belief: Belief) -> Tensor:
    scale, halves = _blocks(belief.scale), 0.5 * belief.degrees.flatten(1)
    size = scale.shape[-1]
    gammas = (halves - 0.5 * torch.arange(size, device=scale.device)).lgamma().sum(1, keepdim=True)
    wishart = gammas + 0.25 * size * (size - 1) * math.log(math.pi) + halves * (size * math.log(2) - _log_det(scale))
    dirichlet = belief.concentration.lgamma().sum() - belief.concentration.sum().lgamma()
    return wishart.sum() + dirichlet - 0.5 * belief.mean.shape[1] * belief.shrinkage.log().sum()


def _blocks(covariances: Tensor) -> Tensor:
    """As [k, blocks, size, size]."""
    return covariances[:, None] if covariances.ndim == 3 else covariances[:, :, None, None]


def _log_det(blocks: Tensor) -> Tensor:
    return 2 * cholesky(blocks).diagonal(dim1=2, dim2=3).log().sum(2)
