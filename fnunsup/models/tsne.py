"""t-SNE (van der Maaten and Hinton, 2008): a map that keeps each row's neighbours near it.

It minimises KL(P ‖ Q), the metric "kl". P joins Gaussians over each row's nearest neighbours, and
qᵢⱼ ∝ 1 / (1 + ‖yᵢ − yⱼ‖²). The params are the points y themselves, so there is no `transform`.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _describe, random
from fnunsup._numerics import Scalar, float_dtype, safe_sqrt, sum_by
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.models import pca
from fnunsup.models._embedding import oriented, start_from
from fnunsup.models._shared.restarts import ConvergenceWarning, all_restarts
from fnunsup.models._tsne_affinities import Affinities, affinities
from fnunsup.models._tsne_repulsion import repulsion
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

MAX_ROWS = 100_000  # the search for neighbours takes time n²
_START = 1e-4  # the spread of the first points
_MOMENTUM = 0.8
_LONGEST_MOVE = 5.0
_SETTLED = 0.05  # nats of KL gained in 50 steps


@summarized
class Params(NamedTuple):
    embedding: Float[Tensor, "rows k"]


class _Carry(NamedTuple):
    affinities: Affinities
    velocity: Float[Tensor, "rows k"]
    gains: Float[Tensor, "rows k"]
    steps: Tensor


def kl(params: Params, x: Any, *, perplexity: Scalar = 30.0, neighbors: int | None = None) -> Tensor:
    """KL(P ‖ Q) in nats, in float64."""
    x = as_matrix(x)
    y = start_from(params.embedding, len(x), params.embedding.shape[-1], "params")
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
        perplexity: The effective number of neighbours of a row.
        neighbors: How many get any weight: by default three times the perplexity.
        exaggeration: The factor on attraction in the first `exaggerated_steps`, while clusters form.
        lr: By default rows / (4 × the present exaggeration), after Belkina et al. (2019).
        init: "pca", with 1% of noise, which keeps the large-scale layout; or "random".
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
        given = None if params is None else start_from(params.embedding, len(x), k, "params")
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
    """The embedding with the lowest KL of all restarts, on its principal axes. `options` are those of `algorithm`."""
    x, method = as_matrix(x), algorithm(k, perplexity=perplexity, exaggerated_steps=exaggerated_steps, **options)
    runs = all_restarts(key, method, x, restarts=restarts, steps=steps)
    best = runs.best(lambda run: _kl_and_gradient(run.params.embedding, run.state.carry.affinities, 1.0)[0], "min")
    recent = best.history["kl"][-50:]
    if steps < exaggerated_steps + 50 or recent[0] - recent[-1] > _SETTLED:
        warnings.warn(f"not converged after {steps} steps; raise `steps`", ConvergenceWarning, stacklevel=2)
    return Params(oriented(best.params.embedding).to(float_dtype(x)))


def _affinities(x: Tensor, perplexity: Scalar, neighbors: int | None) -> Affinities:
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
    return affinities(x, perplexity, neighbors)


def _first_points(key: Key, x: Tensor, k: int, init: str) -> Tensor:
    noise = random.normal(key, (len(x), k), dtype=torch.float64)
    if init == "random":
        return _START * noise
    x = x.double()  # so that float32 data starts, and so ends, exactly where its float64 copy does
    scores = pca.transform(pca.fit(x, min(k, *x.shape)), x)
    spread = scores[:, 0].std()
    scores = torch.nn.functional.pad(scores / torch.where(spread > 0, spread, 1), (0, k - scores.shape[1]))
    return _START * (scores + 0.01 * noise)  # the noise parts equal rows, and fills directions that the data lacks


def _kl_and_gradient(y: Tensor, p: Affinities, exaggeration: Scalar) -> tuple[Tensor, Tensor]:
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
