"""DBSCAN (Ester, Kriegel, Sander and Xu, 1996), in memory linear in the rows whatever `eps` is.

A row is a core if at least `min_samples` rows, itself included, lie within `eps`. Cores within `eps` of
each other share a cluster. Any other row joins the lowest-numbered cluster that has a core within `eps`,
or is noise. Clusters are numbered in order of their first core, so the labels are scikit-learn's.

>>> x = torch.tensor([[0.0], [1.0], [5.0], [8.0], [9.0]])
>>> k_distances(x, 2).tolist()  # the middle row is noise for an `eps` below 3
[1.0, 1.0, 3.0, 1.0, 1.0]
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup._distances import squared_tile
from fnunsup._numerics import map_rows, widen
from fnunsup.data import as_matrix
from fnunsup.data.rows import unit_rows

NOISE = -1
_TREE_FEATURES = 8  # beyond this, products find nearest neighbours faster than a k-d tree
_LEAF = 512  # most rows in a leaf
_GROUP = 8  # most leaves that one is compared with at once
_BOX_FEATURES = 16  # beyond this, testing single rows against a box costs more than it saves
_FLOAT32_FEATURES = 1024  # beyond this, a float32 product leaves too many pairs in doubt
_SLACK = 1 + 1e-9  # so that rounding never rules out a row at exactly the radius


def fit(x: Any, eps: float, min_samples: int = 5, *, metric: str = "euclidean") -> Tensor:
    """Each row's cluster, or −1 for noise.

    Args:
        x: Rows, [rows, features].
        eps: The distance within which rows are neighbours. `plot.k_distances` helps to choose it.
        min_samples: The number of neighbours, itself included, that makes a row a core.
        metric: "euclidean" or "cosine".

    >>> fit(torch.tensor([[0.0], [1.0], [5.0], [8.0], [9.0]]), 1.0, 2)
    tensor([ 0,  0, -1,  1,  1])
    """
    _checks.within("eps", eps, 0, open_low=True)
    if math.isnan(eps := float(eps)):
        raise ValueError("`eps` is NaN; pass a distance, which plot.k_distances helps to choose")
    min_samples = _checks.count("min_samples", min_samples)
    x = _points(x, metric)
    space = _Neighborhoods(x.cpu().numpy(), math.sqrt(2 * eps) if metric == "cosine" else eps)

    counts = _count_neighbors(space, min_samples)
    core = counts >= min_samples
    components = _connect(space, core)
    first_core = np.full(len(x), len(x))
    np.minimum.at(first_core, components[core], space.order[core])
    labels = np.full(len(x), NOISE)
    labels[core] = np.unique(first_core[components[core]], return_inverse=True)[1]
    _attach_borders(space, labels, core, waiting=~core & (counts > 1))

    in_order = np.empty_like(labels)
    in_order[space.order] = labels
    return torch.as_tensor(in_order, device=x.device)


def k_distances(x: Any, min_samples: int = 5, *, metric: str = "euclidean") -> Tensor:
    """For each row, the least `eps` that makes it a core, in float64.

    That is the distance to its `min_samples`-th nearest row, counting itself.

    Args:
        x, min_samples, metric: As in `fit`.
    """
    from scipy.spatial import KDTree

    x = _points(x, metric)
    _checks.count_up_to("min_samples", min_samples, len(x))
    if x.shape[1] <= _TREE_FEATURES:
        # A tree cannot split equal rows, and more than `min_samples` copies change nothing.
        distinct, inverse, copies = np.unique(x.cpu().numpy(), axis=0, return_inverse=True, return_counts=True)
        search = KDTree(distinct.repeat(np.minimum(copies, min_samples), axis=0))
        found = search.query(distinct, [min_samples], workers=torch.get_num_threads())[0]
        distances = torch.as_tensor(found[inverse.ravel(), 0], device=x.device)
    else:
        distances = map_rows(lambda rows: _kth_square(rows, x, min_samples), x, 512).sqrt()
    return distances.square() / 2 if metric == "cosine" else distances


def _points(x: Any, metric: str) -> Tensor:
    """Rows to compare in Euclidean distance. Between unit rows, 1 − cosine is half its square."""
    _checks.choice("metric", metric, ("euclidean", "cosine"))
    x = as_matrix(x).detach()
    return unit_rows(x, "x") if metric == "cosine" else widen(x)


def _kth_square(rows: Tensor, x: Tensor, k: int) -> Tensor:
    """The squared distance from each of `rows` to its k-th nearest row of `x`."""
    nearest = rows.new_full((len(rows), k), math.inf, dtype=torch.float64)
    for others in x.split(max(k, 2048)):
        nearest = torch.cat([nearest, squared_tile(rows, others)], 1).topk(k, largest=False, sorted=False).values
    return nearest.amax(1)


def _count_neighbors(space: "_Neighborhoods", enough: int) -> np.ndarray:
    """Each row's neighbours, counted only until there are `enough`."""
    counts = np.zeros(len(space.order), np.int64)
    for leaf, rows in enumerate(space.leaves):
        columns: np.ndarray | None = rows
        further = space.candidates(leaf, space.around(leaf))
        while columns is not None:
            counts[rows] += space.adjacent(rows, columns).sum(1, dtype=np.uint16)
            rows = rows[counts[rows] < enough]
            columns = next(further, None) if len(rows) else None
    return counts


def _connect(space: "_Neighborhoods", core: np.ndarray) -> np.ndarray:
    """A number for each row, the same for cores that a chain of cores joins."""
    graph = _Components(space, core)
    cores = [rows[core[rows]] for rows in space.leaves]
    occupied = np.array([len(rows) > 0 for rows in cores])
    for leaf in np.flatnonzero(occupied).tolist():
        near = space.adjacent(cores[leaf], cores[leaf])
        # Following first neighbours joins most of a leaf, which leaves few edges to list.
        roots = near.argmax(1)
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
        graph.link(cores[leaf][roots], cores[leaf], near)
    graph.merge()
    for leaf in np.flatnonzero(occupied).tolist():
        rows, others = cores[leaf], space.around(leaf)
        others = others[(others > leaf) & occupied[others]]
        if graph.of_leaf[leaf] >= 0:  # nothing is to be learnt from leaves that are already joined to this one
            others = others[graph.of_leaf[others] != graph.of_leaf[leaf]]
        for columns in space.candidates(leaf, others):
            columns = columns[core[columns]]
            graph.link(graph.of_row[rows], columns, space.adjacent(rows, columns))
    graph.merge()
    return graph.of_row


def _attach_borders(space: "_Neighborhoods", labels: np.ndarray, core: np.ndarray, waiting: np.ndarray) -> None:
    """Give each `waiting` row, in place, the lowest label of a core within reach."""
    none = len(labels)
    for leaf, members in enumerate(space.leaves):
        if len(rows := members[waiting[members]]):
            lowest = np.full(len(rows), none)
            for columns in space.candidates(leaf, np.append(leaf, space.around(leaf))):
                columns = columns[core[columns]]
                i, j = np.divmod(np.flatnonzero(space.adjacent(rows, columns)), len(columns))
                np.minimum.at(lowest, i, labels[columns[j]])
            labels[rows] = np.where(lowest < none, lowest, NOISE)


class _Components:
    """Connected components of a graph whose edges are merged in, and forgotten, before they outnumber the rows.

    A component is named by one of its rows. `of_leaf` is the one that all cores of a leaf share, or −1.
    """

    def __init__(self, space: "_Neighborhoods", core: np.ndarray) -> None:
        self.of_row = np.arange(len(core))
        self.of_leaf = np.full(len(space.leaves), -1)
        self._starts, self._core = space.starts, core
        self._edges: list[np.ndarray] = []
        self._waiting = 0

    def link(self, rows: np.ndarray, columns: np.ndarray, near: np.ndarray) -> None:
        """Add the edges of a boolean tile. Where `rows` repeats, its lines of the tile count as one."""
        order = rows.argsort()
        distinct, starts = np.unique(rows[order], return_index=True)
        joined = np.bitwise_or.reduceat(np.packbits(near, axis=1)[order], starts)
        i, j = np.divmod(np.flatnonzero(np.unpackbits(joined, axis=1, count=len(columns))), len(columns))
        self._edges.append(np.stack([distinct[i], columns[j]]))
        self._waiting += len(i)
        if self._waiting > len(self.of_row) // 2:
            self.merge()

    def merge(self) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        if not self._edges:
            return
        rows, ends = len(self.of_row), self.of_row[np.concatenate(self._edges, axis=1)]
        graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(rows, rows))
        count, components = connected_components(graph, directed=False)
        names = np.full(count, rows)
        np.minimum.at(names, components, np.arange(rows))
        self.of_row = names[components[self.of_row]]
        low = np.minimum.reduceat(np.where(self._core, self.of_row, rows), self._starts)
        high = np.maximum.reduceat(np.where(self._core, self.of_row, -1), self._starts)
        self.of_leaf, self._edges, self._waiting = np.where(low == high, low, -1), [], 0


class _Neighborhoods:
    """Which rows lie within a radius of which, found one bounded tile at a time.

    A list of all neighbours can hold n² entries, so none is ever built. The rows are sorted into the leaves
    of a k-d tree, and a leaf is compared only with those whose bounding boxes are in reach. A tile is one
    matrix product, which also serves in many dimensions, where boxes rule out little.

    Rows are numbered by their place in `x[order]`.
    """

    def __init__(self, x: np.ndarray, radius: float) -> None:
        parts = list(_split(x, np.arange(len(x))))
        self.order = np.concatenate(parts)
        self.radius = radius
        # Narrow rows lie in memory features first, or NumPy's inner loops would be a few numbers long.
        self._narrow = x.shape[1] <= _BOX_FEATURES
        self._points = x.T.take(self.order, 1) if self._narrow else x[self.order].T
        self.starts = np.cumsum([0] + [len(part) for part in parts[:-1]])
        self.leaves = np.split(np.arange(len(x)), self.starts[1:])
        self._low = np.minimum.reduceat(self._points, self.starts, 1).astype(float)
        self._high = np.maximum.reduceat(self._points, self.starts, 1).astype(float)
        self._reach = radius * radius * _SLACK
        span = (self._high.max(1) - self._low.min(1)).max()
        rough = x.shape[1] <= _FLOAT32_FEATURES and radius > 1e-10 and span < 1e10
        self._dtype: type = np.float32 if rough else np.float64  # of the products, which changes no result

    def around(self, leaf: int) -> np.ndarray:
        """The other leaves that may hold a neighbour of this one's rows, nearest first."""
        gaps = self._gaps(leaf, self._low, self._high)
        near = np.flatnonzero(gaps <= self._reach)
        near = near[near != leaf]
        return near[gaps[near].argsort(kind="stable")]

    def candidates(self, leaf: int, others: np.ndarray) -> Iterator[np.ndarray]:
        """The rows of the `others` that are in reach of this leaf's box, a few leaves at a time."""
        for start in range(0, len(others), _GROUP):
            rows = np.concatenate([self.leaves[other] for other in others[start : start + _GROUP]])
            if self._narrow:
                points = self._points.take(rows, 1)
                rows = rows[self._gaps(leaf, points, points) <= self._reach]
            yield rows

    def adjacent(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A boolean tile: whether each of `rows` is within the radius of each of `columns`."""
        from scipy.spatial.distance import cdist

        if not len(rows) or not len(columns):
            return np.zeros((len(rows), len(columns)), bool)
        x, y = (self._points.take(own, 1) if self._narrow else self._points.T[own].T for own in (rows, columns))
        origin = x[:, len(rows) // 2, None].astype(np.promote_types(x.dtype, self._dtype))
        left, right = _lifted(x, origin, self._dtype), _lifted(y, origin, self._dtype)
        error = 4 * (len(x) + 4) * float(np.finfo(left.dtype).eps * (left[-1].max() + right[-1].max()))
        left[:-2] *= -2
        left[-2], left[-1] = left[-1], 1
        squares = left.T @ right
        # The product decides all pairs but those within its rounding error of the radius.
        limit = min(self.radius * self.radius, float(np.finfo(left.dtype).max) / 2)
        near, sure = squares <= limit + error, squares <= limit - error
        if np.count_nonzero(near) > np.count_nonzero(sure):
            doubtful = near != sure
            i, j = doubtful.any(1), doubtful.any(0)
            if self._dtype is np.float32 and i.sum() * j.sum() > max(near.size // 32, 1024):
                self._dtype = np.float64  # cheaper than so many direct distances
                return self.adjacent(rows, columns)
            near[np.ix_(i, j)] = cdist(x.T[i], y.T[j]) <= self.radius
        return near

    def _gaps(self, leaf: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Squared distances from the leaf's box to other boxes."""
        return _squares(np.maximum(np.maximum(low - self._high[:, leaf, None], self._low[:, leaf, None] - high), 0))


def _split(x: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Halve by count along the widest column. Unlike a split by value, that also divides equal rows."""
    if len(rows) <= _LEAF:
        yield rows
        return
    widest = x[rows[:: 1 + len(rows) // 64]].std(0, dtype=float).argmax()
    half = len(rows) // 2
    rows = rows[x[rows, widest].argpartition(half)]
    yield from _split(x, rows[:half])
    yield from _split(x, rows[half:])


def _lifted(points: np.ndarray, origin: np.ndarray, dtype: type) -> np.ndarray:
    """The points about `origin`, over a line of ones and a line of their squared norms."""
    lifted: np.ndarray = np.empty_like(points, dtype, shape=(len(points) + 2, points.shape[1]))
    lifted[-2], lifted[-1] = 1, _squares(np.subtract(points, origin, out=lifted[:-2]))
    return lifted


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", x, x)
