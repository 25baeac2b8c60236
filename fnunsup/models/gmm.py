"""A mixture of Gaussians, fitted by EM (Dempster, Laird and Rubin, 1977).

p(x) = Σₖ wₖ·N(x | μₖ, Σₖ). The metric "log_likelihood" is per row. Params are always float64.
"""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _describe, random, tree
from fnunsup._numerics import Scalar, row_blocks, widen
from fnunsup.data import as_matrix
from fnunsup.models import kmeans
from fnunsup.models._restarts import best_restart
from fnunsup.optim.schedules import Rate
from fnunsup.random import Key
from fnunsup.train.expectation import em
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau


class Params(NamedTuple):
    weights: Float[Tensor, " k"]
    means: Float[Tensor, "k features"]
    covariances: Float[Tensor, "k features features"]


def log_prob(params: Params, x: Any) -> Tensor:
    """log p(x) for each row."""
    x = as_matrix(x, features=params.means.shape[1])
    return torch.cat([_log_joint(params, block).logsumexp(1) for block in row_blocks(x)]).to(widen(x[:1]).dtype)


def assign(params: Params, x: Any) -> Tensor:
    """The most probable component of each row."""
    x = as_matrix(x, features=params.means.shape[1])
    return torch.cat([_log_joint(params, block).argmax(1) for block in row_blocks(x)])


def sample(params: Params, key: Key, n: int) -> Tensor:
    component_key, noise_key = random.split(key)
    components = random.categorical(component_key, params.weights.log(), (n,))
    noise = random.normal(noise_key, (n, params.means.shape[1]), dtype=params.means.dtype)
    draws = params.means[components]
    for i, factor in enumerate(_cholesky(params.covariances)):
        draws = draws + (components == i)[:, None] * (noise @ factor.T)
    return draws


def algorithm(k: int, *, covariance: str = "full", ridge: Scalar = 1e-6, rate: Rate | None = None) -> Algorithm:
    """EM from k-means++ means, or with a `rate` stepwise EM for minibatches.

    `ridge` times each column's variance is added to the covariances, so that none becomes singular.
    """
    k = _checks.count("k", k)
    _checks.choice("covariance", covariance, ("full",))
    _checks.within("ridge", ridge, 0)

    # Moments are taken about the mean of the data, so that no offset cancels. The carry holds that
    # mean and the columns' variances.
    def about(origin: Tensor, variances: Tensor) -> Algorithm:
        def init(key: Key, x: Tensor) -> Params:
            means = kmeans.plus_plus(key, x, k).centers.double()
            return Params(means.new_full((k,), 1 / k), means, torch.diag_embed(variances).expand(k, -1, -1) / k)

        def e_step(params: Params, key: Key, x: Tensor) -> tuple[tuple[Tensor, ...], Info]:
            log_joint, centered = _log_joint(params, x), x - origin
            q = log_joint.softmax(1).T
            second = (q[:, None, :] * centered.T) @ centered
            return (q.sum(1), q @ centered, second), {"log_likelihood": log_joint.logsumexp(1)}

        def m_step(params: Params, statistics: tuple[Tensor, ...], rows: Tensor) -> Params:
            counts, first, second = statistics
            counts = counts + 1e-15  # a component with no rows stays finite
            means = first / counts[:, None]
            spread = second / counts[:, None, None] - means[:, :, None] * means[:, None, :]
            covariances = 0.5 * (spread + spread.mT) + torch.diag_embed(ridge * variances)
            return Params(counts / counts.sum(), means + origin, covariances)

        return em(init, e_step, m_step, rate=rate)

    def start(key: Key, data: Tensor, params: Params | None = None) -> State:
        frame = _mean_and_variances(as_matrix(data, "data"))
        params, carry = about(*frame).init(key, data, params and tree.map(Tensor.double, params))
        return State(params, (frame, carry))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        frame, carry = state.carry
        (params, carry), info = about(*frame).step(key, State(state.params, carry), batch)
        return State(params, (frame, carry)), info

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        return {"log_likelihood": _log_joint(params, x).logsumexp(1)}

    return Algorithm(start, step, evaluate, _describe.call("gmm", k, covariance=covariance, ridge=ridge, rate=rate))


def fit(key: Key, x: Any, k: int, *, restarts: int = 4, steps: int = 500, tol: float = 1e-8, **options: Any) -> Params:
    """The most likely of all restarts. `tol` is in nats per row, and `options` are those of `algorithm`."""
    x = as_matrix(x)
    return best_restart(
        key,
        algorithm(k, **options),
        x,
        restarts=restarts,
        steps=steps,
        stop=plateau("log_likelihood", "max", tol=tol),
        score=lambda params: log_prob(params, x).sum(dtype=torch.float64),
    )


def _log_joint(params: Params, x: Tensor) -> Float[Tensor, "rows k"]:
    weights, means, covariances = tree.map(Tensor.double, params)
    factors = _cholesky(covariances)
    whitened = torch.linalg.solve_triangular(factors, (x - means[:, None, :]).mT, upper=False)
    log_scales = factors.diagonal(dim1=1, dim2=2).log().sum(1) + 0.5 * x.shape[1] * math.log(2 * math.pi)
    return weights.log() - log_scales - 0.5 * whitened.square().sum(1).T


def _cholesky(matrices: Tensor) -> Tensor:
    """NaN for a matrix that is not positive definite, where `cholesky` would raise for every run."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return torch.where(failed[:, None, None] == 0, factors, torch.nan)


def _mean_and_variances(x: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column. A constant column gets variance 1, so that the ridge is never zero."""
    first = x[0].double()
    mean = first + sum((block - first).sum(0) for block in row_blocks(x)) / len(x)
    variances = torch.stack([(block - mean).square().sum(0) for block in row_blocks(x)]).sum(0) / len(x)
    return mean, torch.where(variances > 0, variances, 1)
