"""Independent component analysis, by FastICA (Hyvärinen, 1999) or extended Infomax (Lee et al., 1999).

x = mean + mixing·s for independent sources s, at most one of them Gaussian. `Params` holds `mean`, `mixing`, and
the unmixing matrix `components`, always in float64. The sources have variance 1 on the training rows.

>>> x = random.uniform(random.key(0), (500, 2)) @ torch.tensor([[2.0, 1.0], [1.0, 1.0]])
>>> transform(fit(random.key(1), x), x).std(0, correction=0).round(decimals=3).tolist()
[1.0, 1.0]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random, tree
from fnunsup._numerics import float_dtype, widen
from fnunsup.data import as_matrix
from fnunsup.metrics.independence import negentropy
from fnunsup.metrics.matching import align_components
from fnunsup.models._shared import racing, whitening
from fnunsup.models._shared.axes import signs
from fnunsup.models._shared.restarts import all_restarts, best_of, in_one_order, warn_unless_converged
from fnunsup.models._shared.whitening import Params, inverse_transform, orthonormal, transform
from fnunsup.random import Key
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.results.runs import Runs
from fnunsup.train.stopping import Plateau, plateau

__all__ = ["Params", "Reliability", "algorithm", "fit", "inverse_transform", "reliability", "settled", "transform"]

_BLOCK = 1 << 16  # source values of one run at a time, so that a batch of runs stays in the cache
_MOMENTUM = 0.85
_LARGE = 1 << 17  # rows × k, from which `fit` tries the first start alone
_QUICK = 12  # steps, within which a run converges only if the sources are nearly independent


class Reliability(NamedTuple):
    """The result of `reliability`. A score near 1 means that every restart found that source."""

    params: Params  # of the best run
    correlations: Float[Tensor, "others k"]  # of each of its sources with its partner in every other run
    scores: Float[Tensor, " k"]  # the means of those correlations


def algorithm(k: int, *, method: str = "logcosh", white: bool = False) -> Algorithm:
    """ICA of the first `k` principal components, from a random rotation.

    The metric "change" is the largest angle by which a step would turn a source, and "travel" is its
    running sum. Held-out data gets the sources' summed "negentropy".

    Args:
        k: The number of sources.
        method: FastICA with the contrast "logcosh" or "kurtosis", or extended "infomax".
        white: The data is already `k` uncorrelated columns of mean 0 and variance 1, which is checked.
            Products can then be taken in its own dtype with no loss, which is faster for float32.

    >>> import fnunsup as fu
    >>> x = fu.random.uniform(fu.random.key(0), (500, 2))
    >>> fu.fit(fu.random.key(1), algorithm(2), x, steps=50, stop=settled(), progress=False).status
    'converged'
    """
    k = _checks.count("k", k)
    _checks.choice("method", method, ("logcosh", "kurtosis", "infomax"))

    def init(key: Key, data: Tensor, params: Params | None = None) -> State:
        x = as_matrix(data, "data")
        if params is None:
            frame = _white_frame(x, k) if white else whitening.whiten(x, k)
            rotation = orthonormal(random.normal(key, (k, k), dtype=torch.float64))
            params = Params(frame.mean, rotation @ frame.components, frame.mixing @ rotation.T)
        else:
            params = _refitted(params, x, k, white, decorrelate=method != "infomax")
        one = params.mean.new_ones(())
        pace = Pace(one, one.new_zeros(k, k), one.new_zeros(k, k))
        carry = {"pace": pace, "travel": 0 * one, "rows": x.new_empty(len(x), 0, dtype=float_dtype(x))}
        return State(params, carry | ({"scales": one.new_ones(k)} if method == "infomax" else {}))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (mean, components, mixing), carry = state
        _checks.all_rows(len(batch), len(carry["rows"]))
        x, pace = widen(batch) if white else whitening.centered(batch), carry["pace"]
        if method == "infomax":  # its source densities fix the scales, which the carry keeps
            move = _infomax_move(carry["scales"][:, None] * components, x, pace.damping)
            matrix, pace = _with_momentum(move, pace, orthogonal=False)
            matrix = matrix * carry["scales"]
            scales = (matrix @ components if white else matrix @ components @ x.T / len(x) ** 0.5).norm(dim=1)
            matrix, carry = matrix / scales[:, None], carry | {"scales": scales}
            inverse = torch.linalg.inv_ex(matrix)[0]
        else:
            move = _fastica_move(components, x, pace.damping, method)
            matrix, pace = _with_momentum(move, pace, orthogonal=True)
            inverse = matrix.T
        change = move.direction.norm(dim=1).max()
        info = {"change": change, "travel": carry["travel"] + change}
        carry = carry | {"pace": pace, "travel": info["travel"]}
        return State(Params(mean, matrix @ components, mixing @ inverse), carry), info

    def evaluate(params: Params, key: Key, x: Tensor) -> Info:
        return {"negentropy": _negentropy(params, x, method)}

    return Algorithm(init, step, evaluate, _describe.call("ica", k, method=method, white=white or None))


def settled(tol: float = 1e-5) -> Plateau:
    """The stopping rule for `algorithm`, to pass as `stop`.

    Args:
        tol: A run has converged when a step turns no source by more than this many radians.
    """
    return plateau("travel", "max", tol=tol)


def fit(
    key: Key,
    x: Any,
    k: int | None = None,
    *,
    method: str = "logcosh",
    restarts: int = 4,
    init: Params | list[Params] | None = None,
    steps: int = 1000,
    tol: float = 1e-5,
) -> Params:
    """The most independent sources of all restarts.

    They come in order of the variance that they explain, and each column of `mixing` has its largest
    entry positive.

    Args:
        x: The mixed signals, [rows, features].
        k: The number of sources. By default it is the rank of `x`.
        method: FastICA with the contrast "logcosh" or "kurtosis", or extended "infomax".
        restarts: The number of random starts. On large data the first is enough if it converges within 12 steps.
        init: Where to start, in place of the restarts: `Params`, or a list of them. Only their `components`
            count, so they may come from other rows.
        steps: The most steps of a run.
        tol: A run has converged when a step turns no source by more than this many radians.

    >>> x = random.uniform(random.key(0), (500, 2)) @ torch.tensor([[2.0, 1.0], [1.0, 1.0]])
    >>> mixing = fit(random.key(1), x).mixing
    >>> (mixing / mixing[1]).round().T.tolist()
    [[2.0, 1.0], [1.0, 1.0]]
    """
    x, given, names = in_one_order(x, init)
    frame, z = _whitened(x, k)
    unmixing, given = algorithm(z.shape[1], method=method, white=True), given if isinstance(given, list) else [given]
    rules = racing.rules_of(unmixing, z, "travel", size=4 * _BLOCK + 40 * z.shape[1] ** 2)
    key, restarts, steps = on_device_of(key, z), _checks.count("restarts", restarts), _checks.count("steps", steps)

    def train(steps: int, restarts: int, **options: Any) -> Runs:
        options |= {"stop": settled(tol), "counts": lambda run: False}  # the metric does not tell which is best
        runs = racing.race(key, rules, restarts=restarts, steps=steps, **options)
        return Runs(sorted(runs, key=lambda run: run.config["restart"]))

    if init is not None:
        runs = train(steps, 0, given=[unmixing.init(key, z, _given_start(own, frame)) for own in given or [init]])
    else:
        runs = train(_QUICK, 1) if z.numel() >= _LARGE and restarts > 1 and steps > _QUICK else Runs([])
        if not any(run.status == "converged" for run in runs):
            runs = train(steps, restarts)
    best = best_of(runs, lambda run: _independence(run.params, z, method) if len(runs) > 1 else 0.0, "max")
    warn_unless_converged(best)
    return _columns.named(_canonical(whitening.composed(best.params, frame)), names)


def reliability(
    key: Key,
    x: Any,
    k: int | None = None,
    *,
    method: str = "logcosh",
    seeds: int = 16,
    steps: int = 1000,
    tol: float = 1e-5,
) -> Reliability:
    """The result of `fit`, and how well the other restarts find each of its sources.

    Args:
        x, k, method, steps, tol: As in `fit`.
        seeds: The number of restarts, at least 2.
    """
    frame, z = _whitened(x, k)
    unmixing, seeds = algorithm(z.shape[1], method=method, white=True), _checks.count("seeds", seeds, 2)
    runs = all_restarts(key, unmixing, z, restarts=seeds, steps=steps, stop=settled(tol))
    warn_unless_converged(*runs)
    best = best_of(runs, lambda run: _independence(run.params, z, method), "max")
    params = _canonical(whitening.composed(best.params, frame))
    # In white coordinates, the cosine of two components is the correlation of their sources.
    reference = params.components @ frame.mixing
    others = [run.params.components for run in runs if run is not best]
    correlations = torch.stack([1 - align_components(own, reference, by="direction").distances for own in others])
    return Reliability(_columns.named(params, _columns.names_of(x)), correlations, correlations.mean(0))


class _Move(NamedTuple):
    """One update, as a matrix to apply to the present sources."""

    matrix: Tensor
    direction: Tensor  # of the move before damping, whose entries are angles


class Pace(NamedTuple):
    """The state of damping and momentum, which change the path but not the fixed points."""

    damping: Tensor
    direction: Tensor  # of the last move
    velocity: Tensor


def _fastica_move(components: Tensor, x: Tensor, damping: Tensor, contrast: str) -> _Move:
    """w ← E[y·g(wᵀy)] − E[g′(wᵀy)]·w for every source, then the nearest rotation (Hyvärinen, 1999)."""

    def sums(y: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        if contrast == "kurtosis":
            return (y * y * y) @ block, torch.full_like(y[:, 0], 3 * len(block))
        g = y.sigmoid_()  # tanh y = 2·sigmoid(2y) − 1, which torch computes several times faster
        return 2 * (g @ block) - block.sum(0), 4 * (g.sum(1) - torch.linalg.vector_norm(g, dim=1).square())

    products, slopes = _block_means(sums, components if contrast == "kurtosis" else 2 * components, x)
    update = products @ components.T - torch.diag_embed(slopes)
    update = torch.where(update.diagonal()[:, None] < 0, -update, update)  # so that no source flips each step
    identity = torch.eye(len(update), dtype=update.dtype, device=update.device)
    rotation = orthonormal(update * (damping + (1 - damping) * identity))
    return _Move(rotation, (rotation - identity) / damping)


def _infomax_move(components: Tensor, x: Tensor, damping: Tensor) -> _Move:
    """The natural gradient I − E[φ(y)·yᵀ], with φ(y) = y ± tanh y (Lee, Girolami and Sejnowski, 1999).

    It is divided by the curvature that independent sources would have, which leaves no rate to tune.
    """

    def sums(y: Tensor, block: Tensor) -> tuple[Tensor, ...]:
        g = 2 * (2 * y).sigmoid() - 1
        slope = 1 - g * g
        return y @ y.T, g @ y.T, slope.sum(1), (slope * y * y).sum(1)

    second, products, slopes, weighted = _block_means(sums, components, x)
    variances, identity = second.diagonal(), torch.eye(len(second), dtype=second.dtype, device=second.device)
    kinds = torch.where(slopes * variances < products.diagonal(), -1, 1)  # −1 for a sub-Gaussian source
    gradient = identity - second - kinds[:, None] * products
    # Entries (i, j) and (j, i) have the Hessian [[h_ij, 1], [1, h_ji]], here kept positive.
    h = (1 + kinds * slopes)[:, None] * variances
    h = h + (1e-3 - (h + h.T - ((h - h.T).square() + 4).sqrt()) / 2).clamp(min=0)
    pairs = (h.T * gradient - gradient.T) / (h * h.T - 1)
    direction = torch.where(identity == 1, gradient / (1 + variances + kinds * weighted), pairs)
    # Far from a solution that curvature is wrong. No row or column moves by more than a half.
    size = torch.maximum(direction.norm(dim=1, keepdim=True), direction.norm(dim=0, keepdim=True))
    direction = direction / (2 * size).clamp(min=1)
    return _Move(identity + damping * direction, direction)


def _with_momentum(move: _Move, pace: Pace, orthogonal: bool) -> tuple[Tensor, Pace]:
    """The move's matrix with momentum, and the next pace.

    Real sources are not quite independent, so the plain updates can cycle or creep. Damping stops a cycle, and
    momentum speeds up a creep. Neither acts while the moves shrink quickly.
    """
    matrix, direction = move
    size, before = direction.square().sum(), pace.direction.square().sum()
    cycles = (direction * pace.direction).sum() < -0.7 * before
    creeps = ((direction * pace.velocity).sum() > 0) & (size > 0.25 * before) & (direction.abs().max() < 0.1)
    push = torch.where(creeps, _MOMENTUM * pace.velocity, 0)
    push = (push - push.T) / 2 if orthogonal else push
    identity = torch.eye(len(push), dtype=push.dtype, device=push.device)
    # Cayley's transform, which is a rotation if `push` is skew.
    matrix = torch.linalg.inv_ex(identity - push / 2)[0] @ (identity + push / 2) @ matrix
    damping = torch.where(cycles, pace.damping / 2, pace.damping * 1.1).clamp(0.02, 1)
    return matrix, Pace(damping, direction, push + pace.damping * direction)


def _block_means(
    sums: Callable[[Tensor, Tensor], tuple[Tensor, ...]], components: Tensor, x: Tensor
) -> tuple[Tensor, ...]:
    """The means of `sums(sources, rows)`. A block of rows is summed in the dtype of `x`, and the blocks in float64."""
    components, total = components.to(x.dtype), None
    for block in x.split(max(256, _BLOCK // len(components))):
        own = sums(components @ block.T, block)
        total = [part.double() for part in own] if total is None else list(map(torch.add, total, own))
    return tuple(tree.map(lambda part: part / len(x), total))


def _whitened(x: Any, k: int | None) -> tuple[Params, Tensor]:
    x = as_matrix(x).detach()
    frame = whitening.without_null(whitening.whiten(x, k))
    return frame, transform(frame, x)


def _white_frame(x: Tensor, k: int) -> Params:
    identity = torch.eye(k, dtype=torch.float64, device=x.device)
    if x.shape[1] != k:
        raise ValueError(f"`white` data must have `k` = {k} columns, not {x.shape[1]}; leave out `white`")
    x = x.double()
    error = torch.maximum((x.T @ x / len(x) - identity).abs().max(), x.mean(0).abs().max())
    if _checks.anywhere(error > 1e-4):
        raise ValueError("`white` data must have mean 0 and the identity as its covariance, over n; leave out `white`")
    return Params(identity.new_zeros(k), identity, identity)


def _given_start(init: Any, frame: Params) -> Params:
    """`init` as a map of the whitened rows. `algorithm` then scales its sources and finds their mixing matrix."""
    _checks.params_of("ica", init, Params, "init")
    components, (k, features) = as_matrix(init.components, "init").to(frame.mixing), frame.components.shape
    if components.shape != (k, features):
        raise ValueError(
            f"`init` must have components of shape [k, features] = {[k, features]}, not {list(components.shape)}; "
            "set `k` to their number, and pass the columns that they were fitted on"
        )
    components = torch.nn.functional.normalize(components @ frame.mixing, dim=1, eps=1e-300)
    if (rank := int(torch.linalg.matrix_rank(components, rtol=1e-7))) < k:
        raise ValueError(f"the components of `init` span only {rank} of the {k} directions of `x`; pass distinct ones")
    return Params(components.new_zeros(k), components, components.T)


def _refitted(params: Params, x: Tensor, k: int, white: bool, decorrelate: bool) -> Params:
    """A given start, with its sources centred and scaled on `x`."""
    components = params.components.double()
    if components.shape != (k, x.shape[1]):
        raise ValueError(f"`params` must have components of shape {(k, x.shape[1])}, not {tuple(components.shape)}")
    if white:
        mean, cross = _white_frame(x, k).mean, components.T
    else:
        mean, rows = x.double().mean(0), whitening.centered(x)
        cross = rows.T @ (rows @ components.T) / len(x)
    second = components @ cross
    values, vectors = torch.linalg.eigh(second if decorrelate else torch.diag_embed(second.diagonal()))
    matrix = vectors / values.sqrt() @ vectors.T
    return Params(mean, matrix @ components, cross @ torch.linalg.inv(matrix @ second))


def _negentropy(params: Params, x: Tensor, method: str) -> Tensor:
    return negentropy(transform(params, x), method="cumulants" if method == "kurtosis" else "logcosh").double().sum()


def _independence(params: Params, z: Tensor, method: str) -> Tensor:
    """Minus the sources' mutual information, up to a constant, for white data `z`."""
    return _negentropy(params, z, method) + torch.linalg.slogdet(params.components)[1]


def _canonical(params: Params) -> Params:
    order = params.mixing.square().sum(0).argsort(descending=True, stable=True)
    return whitening.arranged(params, order, signs(params.mixing.T[order])[:, 0])
