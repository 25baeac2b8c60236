"""UMAP (McInnes, Healy and Melville, 2018): a map that keeps each row's neighbours near it, and can place new rows.

The rows become a weighted graph of nearest neighbours, and points at distance d have the similarity
q = 1 / (1 + a·d²ᵇ). Stochastic gradient descent lowers the metric "loss": the mean of −log q over edges, drawn by
their weights, plus 2.5 times the mean of −log(1 − q) over random pairs. All points move at once, each by one of its
edges and a few random points, so a move is a few passes over whole columns.

>>> x = random.normal(random.key(0), (30, 5))
>>> params = fit(random.key(1), x, steps=20)
>>> params.embedding.shape, transform(params, x[:4] + 0.1).shape
(torch.Size([30, 2]), torch.Size([4, 2]))
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import Scalar, float_dtype, map_rows
from fnunsup._operators import per_run
from fnunsup.data import as_matrix
from fnunsup.models import pca
from fnunsup.models._shared import fuzzy_graph, manifolds, neighbor_search
from fnunsup.models._shared.axes import fix_signs
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.models.umap import _edges
from fnunsup.random import Key
from fnunsup.train import api
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

__all__ = ["Params", "algorithm", "fit", "transform"]

_INITS = ("pca", "spectral", "random")
_MOVES = 16  # in a step, which then pulls at a point about as often as an epoch of umap-learn
_NEGATIVES = 3  # random points in a move
_PUSH = 2.5  # umap-learn draws five random points for an edge, which pulls at both its ends
_LONGEST = 4.0  # of one force along one axis
_WIDTH = 10.0  # of the start
_PCA_ROWS = 2048


@summarized
class Params(NamedTuple):
    """A point for each row, and what `transform` needs. In the params of `algorithm`, `points` has no rows."""

    embedding: Float[Tensor, "rows k"]
    points: Float[Tensor, "rows features"]  # the training rows
    distinct: Bool[Tensor, " rows"]  # the first of each set of equal rows
    checksum: Int[Tensor, "4"]  # of the training rows
    neighbors: Int[Tensor, ""]
    cosine: Bool[Tensor, ""]


@_columns.matched("params", "training", "x")
def transform(params: Params, x: Any, *, training: Any = None) -> Tensor:
    """The places of new rows, each where the pulls of its nearest training rows balance. The map stays as it is.

    A row that equals a training row gets that row's place.

    Args:
        x: Rows, [rows, features].
        training: The rows that a run of `algorithm` trained on, since it holds no copy of them. `fit` keeps one.

    >>> x = random.normal(random.key(0), (30, 5))
    >>> params = api.fit(random.key(1), algorithm(epochs=10), x, steps=10, progress=False).params
    >>> transform(params, x[:4], training=x).equal(params.embedding[:4])
    True
    """
    _checks.params_of("umap", params, Params)
    points, embedding = _training_rows(params, training), params.embedding
    if not params.distinct.all():  # or the copies of one row could be all of a new row's neighbours
        points, embedding = points[params.distinct], embedding[params.distinct]
    metric = "cosine" if params.cosine else "euclidean"
    x = as_matrix(x, features=points.shape[1]).detach()
    points, queries = (fuzzy_graph.points_of(own, metric) for own in (points, x))
    indices, squares = neighbor_search.search_for(points, queries, min(int(params.neighbors), len(points)))

    def placed(block: tuple[Tensor, Tensor]) -> Tensor:
        near, squares = embedding[block[0]].double(), block[1]
        y = _balanced(near, fuzzy_graph.memberships(squares, metric))
        return torch.where(squares[:, :1] == 0, near[:, 0], y)

    size = (1 << 20) // (indices.shape[1] ** 2 * embedding.shape[1])
    return map_rows(placed, (indices, squares), size).to(float_dtype(x))


def algorithm(
    k: int = 2,
    *,
    neighbors: int = 15,
    metric: str = "euclidean",
    min_dist: Scalar = 0.1,
    repulsion: Scalar = 1.0,
    lr: Scalar = 1.0,
    epochs: int = 200,
    init: str = "pca",
) -> Algorithm:
    """Train it on all rows for `epochs` steps. Runs on the same rows share one graph, which is built once.

    Args:
        k: The number of coordinates.
        neighbors: How many other rows each row is joined to, or all of them if there are fewer.
        metric: "euclidean" or "cosine".
        min_dist: The distance in the map below which neighbours hardly pull, from 0 to 1.
        repulsion: A factor on the push between random pairs.
        lr: The size of the first moves.
        epochs: The steps over which that size falls to almost nothing.
        init: "pca"; "spectral", the graph's eigenvectors, or "pca" if the graph is in pieces; or "random".

    >>> import fnunsup as fu
    >>> x = fu.random.normal(fu.random.key(0), (30, 5))
    >>> runs = fu.sweep(lambda: algorithm(epochs=10), x, seeds=3, steps=10, progress=False)
    >>> runs[2].params.embedding.shape
    torch.Size([30, 2])
    """
    k, neighbors, epochs = map(_checks.count, ("k", "neighbors", "epochs"), (k, neighbors, epochs))
    _checks.choice("metric", metric, fuzzy_graph.METRICS)
    _checks.share("min_dist", min_dist)
    _checks.within("repulsion", repulsion, 0)
    _checks.within("lr", lr, 0, open_low=True)
    _checks.choice("init", init, _INITS)

    def start(key: Key, x: Tensor, params: Params | None = None) -> State:
        x = as_matrix(x, "data").detach()
        settings = torch.tensor([neighbors, fuzzy_graph.METRICS.index(metric)], device=x.device)
        graph, distinct = _named_graph(x, settings)
        if params is not None:
            y = manifolds.checked_embedding(params.embedding, len(x), k, "params").float()
        elif init == "random":
            y = random.uniform(key, (len(x), k), low=-_WIDTH / 2, high=_WIDTH / 2, dtype=torch.float32)
        else:  # the noise fills directions that the data lacks
            (y,) = _first_points(x, graph, settings.new_full((k,), init == "spectral"))
            y = y + 1e-3 * random.normal(key, y.shape, dtype=torch.float32)
        params = Params(y, x.new_empty(0, x.shape[1]), distinct, graph[2:].clone(), settings[0], settings[1].bool())
        return State(params, _Carry(graph, settings.new_zeros(())))

    def step(key: Key, state: State, x: Tensor) -> tuple[State, Info]:
        params, (graph, steps) = state
        _checks.all_rows(len(x), len(y := params.embedding))
        numbers = [own.float() if isinstance(own, Tensor) else y.new_full((), own) for own in (min_dist, repulsion, lr)]
        left = (epochs - steps).clamp(min=1).float() / epochs
        y, loss = _epoch(y, x.detach(), graph, key, numbers[0], numbers[1], numbers[2] * left)
        return State(params._replace(embedding=y), _Carry(graph, steps + 1)), {"loss": loss}

    settings = {"neighbors": neighbors, "metric": metric, "min_dist": min_dist, "repulsion": repulsion, "lr": lr}
    return Algorithm(start, step, description=_describe.call("umap", k, **settings, epochs=epochs, init=init))


@_columns.fitted_on("x")
def fit(key: Key, x: Any, k: int = 2, *, steps: int = 200, **options: Any) -> Params:
    """Embed the rows. Equal rows get the same place. The params hold a copy of `x`, for `transform`.

    Args:
        x: Rows, [rows, features].
        k: The number of coordinates.
        steps: The number of steps, which is the `epochs` of `algorithm`.
        **options: The other options of `algorithm`, such as `neighbors`, `min_dist` and `metric`.

    >>> x = random.normal(random.key(0), (30, 5))
    >>> fit(random.key(1), x, 3, neighbors=5, metric="cosine", steps=20).embedding.shape
    torch.Size([30, 3])
    """
    options.setdefault("epochs", _checks.count("steps", steps))
    x, method = as_matrix(x), algorithm(k, **options)
    refuse_transforms((key, x))
    params = api.fit(key, method, x, steps=steps, progress="delayed").params
    return params._replace(embedding=params.embedding.to(float_dtype(x)), points=x.detach().clone())


class _Carry(NamedTuple):
    graph: Tensor  # its name in `_edges`
    steps: Tensor


def _training_rows(params: Params, training: Any) -> Tensor:
    if training is None:
        if not len(params.points):
            raise ValueError(
                "the `params` of a run hold no copy of the rows that it trained on; pass those as `training`"
            )
        return params.points
    points = as_matrix(training, "training").detach()
    if not _edges.checksum(points).equal(params.checksum.to(points.device)):
        raise ValueError(
            f"`training` is not the {len(params.embedding):,} rows that `params` trained on; pass the same values, in "
            "the same order and dtype"
        )
    return points


def _take_epoch(
    y: Tensor, x: Tensor, graph: Tensor, key: Key, min_dist: Tensor, repulsion: Tensor, lr: Tensor
) -> list[Tensor]:
    """The points after `_MOVES` moves, and the loss on the pairs of the last."""
    edges, (a, b) = _edges.edges_of(x, graph), _curve(float(min_dist))
    rate, push = float(lr), _PUSH * float(repulsion)
    (slots, size), k = edges.ends.shape, y.shape[1]
    # A plane for each coordinate, twice over, so that any shift of the nodes is a slice.
    twice = y.index_select(0, edges.rows).T.repeat(1, 2)
    axes, gaps = twice[:, :size], y.new_empty(k, 1 + _NEGATIVES, size)
    squares, odds = y.new_empty(2, 1 + _NEGATIVES, size)
    for slot, *shifts in (random.bits(key, (_MOVES, 1 + _NEGATIVES)) >> 1).tolist():
        for axis, gap in zip(axes, gaps, strict=True):
            torch.index_select(axis, 0, edges.ends[slot % slots], out=gap[0])
        gaps[:, 0].sub_(axes)
        for i, shift in enumerate(shifts, 1):
            torch.sub(axes, twice.narrow(1, 1 + shift % max(1, size - 1), size), out=gaps[:, i])
        squares.fill_(1e-12)
        for gap in gaps:
            squares.addcmul_(gap, gap)
        torch.log(squares, out=odds).mul_(b).exp_().mul_(a)  # a·d²ᵇ, several times as fast as by `pow`
        # Along its gap, an edge pulls by 2b·(1 − q) / d², and a random point pushes by 2b·q / d².
        squares[1:].add_(1e-3)
        strengths = squares.addcmul_(squares, odds).reciprocal_().mul_(2 * b)
        strengths[0].mul_(odds[0])
        gaps.mul_(strengths).clamp_(-_LONGEST, _LONGEST)
        axes.add_(gaps[:, 0], alpha=rate).add_(gaps[:, 1:].sum(1), alpha=rate * push / _NEGATIVES)
        twice[:, size:] = axes
    loss = odds[0].add_(1).log_().mean() + push * odds[1:].reciprocal_().add_(1).log_().mean()
    return [axes.T.contiguous().index_select(0, edges.nodes), loss]


@functools.lru_cache(256)
def _curve(min_dist: float) -> tuple[float, float]:
    """The a and b with which q comes closest to min(1, exp(min_dist − d))."""
    from scipy.optimize import least_squares

    d = np.linspace(0, 3, 300)
    a, b = least_squares(lambda p: 1 / (1 + p[0] * d ** (2 * p[1])) - np.exp(min_dist - d).clip(max=1), [1.0, 1.0]).x
    return float(a), float(b)


def _balanced(near: Tensor, weights: Tensor) -> Tensor:
    """For each row, a minimum of Σⱼ wⱼ·log(1 + ‖y − nearⱼ‖²), by reweighted means from the best of its `near` points.

    Their plain mean could lie in the void between two clusters.
    """
    costs = ((near[:, :, None] - near[:, None]).square().sum(3).log1p() * weights[:, None]).sum(2)
    y = near.take_along_dim(costs.argmin(1)[:, None, None], 1)
    for _ in range(20):
        pulls = weights[..., None] / (1 + (near - y).square().sum(2, keepdim=True))
        y = (pulls * near).sum(1, keepdim=True) / pulls.sum(1, keepdim=True)
    return y[:, 0]


def _name_graph(x: Tensor, settings: Tensor) -> list[Tensor]:
    """The name of the graph, which is built now, and which rows are its nodes."""
    name = torch.cat([settings, _edges.checksum(x)])
    rows = _edges.edges_of(x, name, tidy=True).rows
    return [name, x.new_zeros(len(x), dtype=torch.bool).index_fill_(0, rows, True)]


def _lay_first_points(x: Tensor, name: Tensor, spectral: Tensor) -> list[Tensor]:
    """`spectral` has an entry for each coordinate."""
    edges, k = _edges.edges_of(x, name), len(spectral)
    graph = edges.graph
    if len(graph.rows) == 1:
        return [x.new_zeros(len(x), k, dtype=torch.float32)]
    if spectral[0] and fuzzy_graph.pieces(graph.weights)[0] == 1:
        vectors = fuzzy_graph.eigenmap(graph.weights, min(k + 1, len(graph.rows)))[1]
        y = fix_signs(torch.as_tensor(vectors[:, 1:], device=x.device).T).T[graph.nodes]
    else:
        points = fuzzy_graph.points_of(x, fuzzy_graph.METRICS[int(name[1])])
        move = neighbor_search.frame(points)
        sample = move(points[edges.rows[:_PCA_ROWS]])
        axes = pca.fit_randomized(random.key(-1), sample, min(k, len(sample) - 1, x.shape[1]))
        y = map_rows(lambda rows: pca.transform(axes, move(rows)), points, (1 << 18) // x.shape[1])
    # By quantiles, so that a far outlier does not squeeze the rest into a point.
    ranked = y[edges.rows].sort(0).values
    low, high = ranked[len(ranked) // 100], ranked[-1 - len(ranked) // 100]
    y = ((y - (low + high) / 2) * (_WIDTH / (high - low).max())).nan_to_num(0).clamp(-_WIDTH, _WIDTH)
    return [torch.nn.functional.pad(y.float(), (0, k - y.shape[1])).contiguous()]


_epoch = per_run("umap_epoch", _take_epoch, lambda y, *_: [y.new_empty(y.shape), y.new_empty(())], what="UMAP")
_named_graph = per_run(
    "umap_graph",
    _name_graph,
    lambda x, settings: [settings.new_empty(6), x.new_empty(len(x), dtype=torch.bool)],
    what="UMAP",
)
_first_points = per_run(
    "umap_start",
    _lay_first_points,
    lambda x, name, spectral: [x.new_empty(len(x), len(spectral), dtype=torch.float32)],
    what="UMAP",
)
