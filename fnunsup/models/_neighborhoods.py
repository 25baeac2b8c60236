"""Which rows lie within a radius of which, found one bounded tile at a time.

A list of all neighbours can hold n² entries, so none is ever built. The rows are sorted into the leaves
of a k-d tree, and a leaf is compared only with those whose bounding boxes are in reach. A tile is one
matrix product, which also serves in many dimensions, where boxes rule out little.
"""

from collections.abc import Iterator

import numpy as np

_LEAF = 512  # most rows in a leaf
_GROUP = 8  # most leaves that one is compared with at once
_SLACK = 1 + 1e-9  # so that rounding never rules out a row at exactly the radius


class Neighborhoods:
    """Rows are numbered by their place in `points`, which is `x[order]`."""

    def __init__(self, x: np.ndarray, radius: float) -> None:
        parts = list(_split(x, np.arange(len(x))))
        self.order = np.concatenate(parts)
        self.points, self.radius = x[self.order], radius
        self.starts = np.cumsum([0] + [len(part) for part in parts[:-1]])
        self.leaves = np.split(np.arange(len(x)), self.starts[1:])
        self._low = np.minimum.reduceat(self.points, self.starts).astype(float)
        self._high = np.maximum.reduceat(self.points, self.starts).astype(float)
        self._reach = radius * radius * _SLACK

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
            points = self.points.take(rows, 0)
            yield rows[self._gaps(leaf, points, points) <= self._reach]

    def adjacent(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A boolean tile: whether each of `rows` is within the radius of each of `columns`."""
        from scipy.spatial.distance import cdist

        if not len(rows) or not len(columns):
            return np.zeros((len(rows), len(columns)), bool)
        x, y = self.points.take(rows, 0), self.points.take(columns, 0)
        origin = x[len(x) // 2].astype(float)
        left, right = x - origin, y - origin
        left_norms, right_norms = _squares(left), _squares(right)
        ones = np.ones(max(len(x), len(y)))
        squares = np.c_[-2 * left, left_norms, ones[: len(x)]] @ np.c_[right, ones[: len(y)], right_norms].T
        # The product decides all pairs but those within its rounding error of the radius.
        error = (x.shape[1] + 4) * 2.0**-49 * (left_norms.max() + right_norms.max())
        near = squares <= self.radius * self.radius + error
        sure = squares <= self.radius * self.radius - error
        if np.count_nonzero(near) > np.count_nonzero(sure):
            doubtful = near != sure
            i, j = doubtful.any(1), doubtful.any(0)
            near[np.ix_(i, j)] = cdist(x[i], y[j]) <= self.radius
        return near

    def _gaps(self, leaf: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Squared distances from the leaf's box to other boxes."""
        return _squares(np.maximum(np.maximum(low - self._high[leaf], self._low[leaf] - high), 0))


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


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x, x)
