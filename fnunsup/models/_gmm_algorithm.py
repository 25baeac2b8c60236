"""The params and steps of `gmm`. Maximum likelihood, MAP and variational Bayes share their E-step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _describe
from fnunsup._numerics import Scalar, concatenated
from fnunsup.data import as_matrix
from fnunsup.models import _gaussians
from fnunsup.models import _gmm_priors as priors
from fnunsup.models._gaussian_floor import check_ridge, variance_floor
from fnunsup.models._gaussian_passes import Centered, Moments, passes
from fnunsup.models._gaussian_start import measure, seed
from fnunsup.models._gaussians import RIDGE, Gaussian, Summary
from fnunsup.models._gmm_priors import Belief, Prior
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.stats.densities import in_float64
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    """`covariances` is full [k, d, d], tied [1, d, d], diagonal [k, d] or spherical [k, 1]."""

    weights: Float[Tensor, " k"]
    means: Float[Tensor, "k features"]
    covariances: Tensor


def checked(params: Params, k: int | None = None, kind: str | None = None) -> tuple[Tensor, Gaussian]:
    _checks.params_of("gmm", params, Params)
    weights, means, covariances = in_float64(params)
    _checks.probabilities("weights", weights, (k or weights.numel(),))
    _gaussians.check_shapes(Gaussian(means, covariances), len(weights), kind)
    return weights, Gaussian(means, covariances)


def over_log_joint(weights: Tensor, gaussian: Gaussian, x: Any, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`reduce` of log p(x, z), [k, rows], a block of rows at a time."""
    x, reader = as_matrix(x, features=gaussian.means.shape[1]), Centered(gaussian)
    log_joints = (weights.log()[:, None] + reader.log_density(block) for block in reader.blocks(x))
    return concatenated(map(reduce, log_joints), len(x))


def log_marginal(weights: Tensor, gaussian: Gaussian, x: Any) -> Tensor:
    return over_log_joint(weights, gaussian, x, lambda log_joint: log_joint.logsumexp(0))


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

    Args:
        covariance: "full", "tied", "diagonal" or "spherical".
        prior: Gives the MAP estimate.
        variational: Variational Bayes, which leaves unused components with a weight near 0.
        ridge: The share of a column's variance within clusters that is added to each of its variances.
            By default what is added is too little to widen a cluster.
        rate: Gives stepwise EM for minibatches, which has no "bound".
        expand: Several times faster on many rows, but it widens a cluster that is over 10,000 of its
            own widths from the centre of the data. `fit` uses it, and checks the result.
    """
    k, kind = _checks.count("k", k), _gaussians.kind_of(covariance)
    check_ridge(ridge)
    if not isinstance(prior, Prior | None):
        raise TypeError(f"`prior` must be a gmm.Prior, such as gmm.Prior(), not {type(prior).__name__}")
    prior = Prior() if variational and prior is None else prior

    def update(summary: Summary, frame: dict[str, Any]) -> tuple[Params, Tensor]:
        """The M-step, and its bound less the entropy of the responsibilities."""
        counts, floor = summary.counts, frame["floor"]
        weights, log_prior = counts / counts.sum(), torch.zeros_like(counts[0])
        if prior is None:
            gaussian = _gaussians.most_likely(kind, summary, floor)
        else:
            belief: Belief = frame["prior"]
            scatter = _gaussians.plus_diagonal(summary.scatter, counts[:, None] * floor)
            posterior = priors.posterior(belief, kind, summary._replace(scatter=scatter))
            if variational:
                params = Params(weights, posterior.mean, posterior.scale / posterior.degrees)
                return params, priors.log_evidence(belief, posterior, frame["rows"])
            weights, gaussian = priors.mode(posterior, kind, counts, belief)
            log_prior = priors.log_density(belief, weights, gaussian)
        expected = (counts * weights.log()).sum() + _gaussians.total_log_density(gaussian, summary)
        return Params(weights, *gaussian), expected + log_prior

    def em_in(frame: dict[str, Any]) -> Algorithm:
        """EM on the pair of params and their bound."""

        def e_step(pair: tuple[Params, Tensor], key: Key, x: Tensor) -> tuple[tuple[Moments, Tensor], Info]:
            weights, means, covariances = pair[0]
            reader = passes(Gaussian(means, covariances), x, expand)
            log_weights = weights.log()
            if variational:
                log_weights = priors.expected_log_weights(frame["prior"], kind, weights * frame["rows"])
            sums: Any = 0
            entropy = likelihood = torch.zeros_like(weights[0])
            for block in reader.blocks(x):
                log_density = reader.log_density(block)
                q, log_totals, own_entropy = _responsibilities(log_weights[:, None] + log_density)
                if variational:
                    log_totals = (weights.log()[:, None] + log_density).logsumexp(0)
                sums, entropy = sums + reader.sums(block, q), entropy + own_entropy
                likelihood = likelihood + log_totals.sum()
            moments = reader.moments(sums)
            moments = moments if rate is None else moments.moved(frame["anchors"] - means)
            return (moments, entropy), {"log_likelihood": likelihood / len(x)}

        def m_step(pair: tuple[Params, Tensor], statistics: tuple[Moments, Tensor], rows: Tensor) -> Any:
            moments, entropy = statistics
            params, expected = update(moments.summary(pair[0].means if rate is None else frame["anchors"]), frame)
            return params, (expected + entropy) / rows

        return em(None, e_step, m_step, rate=rate, block=None)

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x = as_matrix(data, "data", features=None if params is None else checked(params, k, kind)[1].means.shape[1])
        _checks.count_up_to("k", k, len(x))
        _gaussians.check_size(x, k, kind, "k", regularized=prior is not None or ridge is not None)
        scales = measure(x)
        if params is None:
            params = Params(scales.mean.new_full((k,), 1 / k), *seed(key, x, k, kind, scales))
        params = Params(*in_float64(params))
        # A prior does the floor's work, except in constant columns.
        floor = variance_floor(x, kind, scales, RIDGE if ridge is None and prior is not None else ridge)
        # A running average of moments needs anchors that stay put.
        frame: dict[str, Any] = {
            "floor": floor if prior is None else floor * scales.constant,
            "anchors": params.means,
            "rows": key.new_full((), len(x)),
        }
        if prior is not None:
            frame["prior"] = priors.resolve(prior, k, kind, scales, floor, variational=variational)
        return State(params, (frame, em_in(frame).init(key, x, (params, ())).carry))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        frame, carry = state.carry
        ((params, bound), carry), info = em_in(frame).step(key, State((state.params, ()), carry), batch)
        return State(params, (frame, carry)), {**info, "bound": bound} if rate is None else info

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        return {"log_likelihood": log_marginal(*checked(params), x)}

    shown = prior and _describe.call("Prior", **prior._asdict())
    settings = {"covariance": kind, "prior": shown, "variational": variational or None, "ridge": ridge, "rate": rate}
    return Algorithm(init, step, evaluate, _describe.call("gmm", k, **settings, expand=expand or None))


def _responsibilities(log_joint: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The posterior over components, [k, rows], each row's log-normaliser, and the total entropy."""
    highest = log_joint.detach().amax(0)
    # In bits, since exp2 takes a third of the time of exp. Fewer would give denormal numbers, which are slow.
    bits = (log_joint - highest).mul_(1 / math.log(2)).clamp_min_(-300)
    odds = bits.exp2()
    totals = odds.sum(0)
    q, log_totals = odds / totals, totals.log()
    return q, highest + log_totals, log_totals.sum() - math.log(2) * (q * bits).sum()
