"""t-SNE (van der Maaten and Hinton, 2008): a map that keeps each row's neighbours near it.

It minimises KL(P ‖ Q), the metric "kl". P joins Gaussians over each row's nearest neighbours, and
qᵢⱼ ∝ 1 / (1 + ‖yᵢ − yⱼ‖²). The params are the points y themselves, so there is no `transform`.

>>> x = random.normal(random.key(0), (30, 5))
>>> params = fit(random.key(1), x, perplexity=5, exaggerated_steps=50, steps=300)
>>> bool(kl(params, x, perplexity=5) < kl(Params(x[:, :2]), x, perplexity=5))
True
"""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _describe, random
from fnunsup._numerics import Scalar, float_dtype, safe_sqrt, sum_by
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.models import pca
from fnunsup.models._shared import manifolds
from fnunsup.models._shared.restarts import all_restarts, best_of, warn_caller
from fnunsup.models.tsne._repulsion import BATCHED_ROWS, repulsion
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

MAX_ROWS = 100_000  # the search for neighbours takes time n²
_START = 1e-4  # the spread of the first points
_MOMENTUM = 0.8
_LONGEST_MOVE = 5.0
_SETTLED = 0.05  # a run has converged if its last 50 steps lowered the KL by no more than this
_LOG_PRECISIONS = 64.0  # how far the bisection reaches on either side of the scale of a row's distances


@summarized
class Params(NamedTuple):
    """A point for each row."""

    embedding: Float[Tensor, "rows k"]


class Affinities(NamedTuple):
    """P = (C + Cᵀ) / 2, where row i of C has `weights[i]` in the columns `neighbors[i]`. It sums to 1."""

    neighbors: Int[Tensor, "rows neighbors"]
    weights: Float[Tensor, "rows neighbors"]
    entropy: Float[Tensor, ""]  # of P


def kl(params: Params, x: Any, *, perplexity: Scalar = 30.0, neighbors: int | None = None) -> Tensor:
    """KL(P ‖ Q) of an embedding, in nats and in float64.

    Args:
        x: The rows that the embedding belongs to.
        perplexity, neighbors: As in `algorithm`. They set P.
    """
    x = as_matrix(x)
    y = manifolds.checked_embedding(params.embedding, len(x), params.embedding.shape[-1], "params")
    return _kl_and_gradient(y, _affinities(x, perplexity, neighbors), 1.0)[0]


def algorithm(
    k: int = 2,
    *,
    perplexity: Scalar = 30.0,
    neighbors: int | None = None,
    exaggeration: Scalar = 12.0,
    exaggerated_steps: int = 250,
    lr: Scalar | None = None,
    init: str = "pca",
    max_rows: int = MAX_ROWS,
) -> Algorithm:
    """Gradient descent with momentum and a gain for each coordinate, on all rows. Its params are float64.

    Args:
        k: The number of coordinates.
        perplexity: The effective number of neighbours of a row.
        neighbors: How many neighbours get any weight: by default three times the perplexity.
        exaggeration, exaggerated_steps: The factor on attraction while clusters form, and for how many steps.
        lr: By default rows / (4 × the present exaggeration), after Belkina et al. (2019).
        init: "pca", with 1% of noise, which keeps the large-scale layout; or "random".
        max_rows: More rows than this are refused.

    >>> import fnunsup as fu
    >>> x = fu.random.normal(fu.random.key(0), (30, 5))
    >>> run = fu.fit(fu.random.key(1), algorithm(perplexity=5, exaggerated_steps=0), x, steps=30, progress=False)
    >>> bool(run.history["kl"][-1] < run.history["kl"][0])
    True
    """
    k = _checks.count("k", k)
    _checks.within("perplexity", perplexity, 1)
    _checks.within("exaggeration", exaggeration, 1)
    _checks.count("exaggerated_steps", exaggerated_steps, 0)
    _checks.choice("init", init, ("pca", "random"))
    if lr is not None:
        _checks.within("lr", lr, 0, open_low=True)

    def start(key: Key, x: Tensor, params: Params | None = None) -> State:
        x = as_matrix(x, "data")
        _checks.row_limit("data", len(x), max_rows, memory=False)
        given = None if params is None else manifolds.checked_embedding(params.embedding, len(x), k, "params")
        p = _affinities(x, perplexity, neighbors)
        y = _first_points(key, x, k, init) if given is None else given
        return State(Params(y), _Carry(p, torch.zeros_like(y), torch.ones_like(y), y.new_zeros((), dtype=torch.long)))

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        (y,), (p, velocity, gains, steps) = state
        _checks.all_rows(len(x), len(y))
        factor = torch.where(steps < exaggerated_steps, exaggeration, y.new_ones(()))
        divergence, gradient = _kl_and_gradient(y, p, factor)
        gains = torch.where(velocity * gradient < 0, gains + 0.2, gains * 0.8).clamp(min=0.01)
        velocity = _MOMENTUM * velocity - (len(y) / (4 * factor) if lr is None else lr) * gains * gradient
        velocity = velocity / (safe_sqrt(velocity.square().sum(1, keepdim=True)) / _LONGEST_MOVE).clamp(min=1)
        y = y + velocity
        return State(Params(y - y.mean(0)), _Carry(p, velocity, gains, steps + 1)), {"kl": divergence}

    settings = {"neighbors": neighbors, "exaggeration": exaggeration, "exaggerated_steps": exaggerated_steps, "lr": lr}
    return Algorithm(start, step, description=_describe.call("tsne", k, perplexity=perplexity, **settings, init=init))


def fit(
    key: Key,
    x: Any,
    k: int = 2,
    *,
    perplexity: float = 30.0,
    exaggerated_steps: int = 250,
    restarts: int = 1,
    steps: int = 1000,
    **options: Any,
) -> Params:
    """The embedding with the lowest KL of all restarts, on its principal axes.

    Each axis has the sign that makes its largest coordinate positive.

    Args:
        x: Rows, [rows, features].
        k, perplexity, exaggerated_steps: As in `algorithm`.
        restarts: The number of runs.
        steps: The steps of each run, which takes them all. It warns if the KL is still falling at the end.
        **options: The other options of `algorithm`.

    >>> x = random.normal(random.key(0), (30, 5))
    >>> fit(random.key(1), x, 3, perplexity=5, exaggerated_steps=0, steps=250).embedding.shape
    torch.Size([30, 3])
    """
    x, method = as_matrix(x), algorithm(k, perplexity=perplexity, exaggerated_steps=exaggerated_steps, **options)
    runs = all_restarts(key, method, x, restarts=restarts, steps=steps)
    best = best_of(runs, lambda run: _kl_and_gradient(run.params.embedding, run.state.carry.affinities, 1.0)[0], "min")
    recent = best.history["kl"][-50:]
    if steps < exaggerated_steps + 50 or recent[0] - recent[-1] > _SETTLED:
        warn_caller(f"not converged after {steps} steps; raise `steps`")
    return Params(manifolds.oriented(best.params.embedding).to(float_dtype(x)))


class _Carry(NamedTuple):
    affinities: Affinities
    velocity: Float[Tensor, "rows k"]
    gains: Float[Tensor, "rows k"]
    steps: Tensor


def _kl_and_gradient(y: Tensor, p: Affinities, exaggeration: Scalar) -> tuple[Tensor, Tensor]:
    """KL(P ‖ Q), and its gradient with the attraction multiplied by `exaggeration`."""
    total, push = repulsion(y)
    # One coordinate at a time, because torch gathers and scatters single numbers far faster than short rows.
    ends, axes = p.neighbors.flatten(), y.T.to(p.weights.dtype).contiguous()
    gaps = [axis[:, None] - axis.gather(0, ends).view_as(p.neighbors) for axis in axes]
    spans = axes.new_ones(())
    for gap in gaps:
        spans = torch.addcmul(spans, gap, gap)
    strengths, pulls = p.weights / spans, []
    for gap in gaps:
        pull = strengths * gap
        pulls.append(pull.sum(1) - sum_by(ends, pull.flatten(), len(y)))
    divergence = (p.weights * spans.log()).sum(1).double().sum() + total.log() - p.entropy
    return divergence, 2 * exaggeration * torch.stack(pulls, 1).double() - 4 * push / total


def _first_points(key: Key, x: Tensor, k: int, init: str) -> Tensor:
    noise = random.normal(key, (len(x), k), dtype=torch.float64)
    if init == "random":
        return _START * noise
    x = x.double()  # so that float32 data starts, and so ends, exactly where its float64 copy does
    scores = pca.transform(pca.fit(x, min(k, *x.shape)), x)
    spread = scores[:, 0].std()
    scores = torch.nn.functional.pad(scores / torch.where(spread > 0, spread, 1), (0, k - scores.shape[1]))
    return _START * (scores + 0.01 * noise)  # the noise separates equal rows, and fills directions that the data lacks


def _affinities(x: Tensor, perplexity: Scalar, neighbors: int | None) -> Affinities:
    """P, after checking that the settings suit the rows and that it fits in memory."""
    _checks.within("perplexity", perplexity, 1)
    largest = float(_checks.plain(perplexity).max() if isinstance(perplexity, Tensor) else perplexity)
    if largest >= len(x) - 1:  # at equality P is uniform, whatever the data
        raise ValueError(
            f"`perplexity` is {largest:g}, but each of {len(x)} rows has only {len(x) - 1} neighbours; "
            "lower it, to a third of the rows or less"
        )
    if neighbors is None:
        if isinstance(perplexity, Tensor):
            raise ValueError("with `perplexity` as a tensor, pass `neighbors`, such as three times its largest value")
        neighbors = min(len(x) - 1, math.ceil(3 * perplexity))
    if largest > _checks.count("neighbors", neighbors):
        raise ValueError(f"`perplexity` is {largest:g}, above the {neighbors} `neighbors`; give three times as many")
    what = f"t-SNE with {neighbors:,} neighbours for each of {len(x):,} rows"
    check_room(10 * len(x) * neighbors, x.device, what, "lower `perplexity` and `neighbors`, or fit a sample")

    indices, squares = nearest_neighbors(x, neighbors)
    indices, order = indices.sort()
    weights = _conditionals(squares.gather(1, order), perplexity) / len(x)
    rows = torch.arange(len(x), device=x.device)[:, None]
    edges, reverse = (rows * len(x) + indices).flatten(), indices * len(x) + rows
    found = torch.searchsorted(edges, reverse).clamp(max=len(edges) - 1)
    joint = (weights + torch.where(edges[found] == reverse, weights.flatten()[found], 0)) / 2
    entropy = -(weights * joint.clamp(min=1e-300).log()).sum()
    # Float32 halves the memory traffic of a step, and is finer than the grid that many rows use.
    return Affinities(indices, weights.float() if len(x) > BATCHED_ROWS else weights, entropy)


def _conditionals(squares: Tensor, perplexity: Scalar) -> Tensor:
    """For each row, the Gaussian over its neighbours that has the perplexity, or comes closest if ties forbid it."""
    gaps = squares - squares.amin(1, keepdim=True)
    scale = gaps.mean(1, keepdim=True)
    gaps = gaps / torch.where(scale > 0, scale, 1)
    target = perplexity.double().log() if isinstance(perplexity, Tensor) else math.log(perplexity)

    def weigh(log_precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        energies = (gaps * log_precision.exp()).clamp(max=50)  # arithmetic is slow near underflow
        weights = (-energies).exp()
        total = weights.sum(1, keepdim=True)
        weights = weights / total
        return weights, energies, (weights * energies).sum(1, keepdim=True) + total.log() - target

    log_precision, reach = torch.zeros_like(scale), _LOG_PRECISIONS
    with torch.no_grad():
        while (reach := reach / 2) > 1e-4:
            log_precision = log_precision + reach * weigh(log_precision)[2].sign()
    # A Newton step doubles the digits of the bisection, and carries the derivative of the root.
    weights, energies, surplus = weigh(log_precision)
    variance = (weights * (energies - (weights * energies).sum(1, keepdim=True)).square()).sum(1, keepdim=True)
    return weigh(log_precision + (surplus / variance.clamp(min=1e-12)).clamp(-1e-3, 1e-3))[0]
