"""Which rows lie within a radius of which, found one bounded tile at a time.

A list of all neighbours can hold n² entries, so none is ever built. The rows are sorted into the leaves
of a k-d tree, and a leaf is compared only with those whose bounding boxes are in reach. A tile is one
matrix product, which also serves in many dimensions, where boxes rule out little.
"""

from collections.abc import Iterator

import numpy as np

_LEAF = 512  # most rows in a leaf
_GROUP = 8  # most leaves that one is compared with at once
_BOX_FEATURES = 16  # beyond this, testing single rows against a box costs more than it saves
_SLACK = 1 + 1e-9  # so that rounding never rules out a row at exactly the radius


class Neighborhoods:
    """Rows are numbered by their place in `x[order]`."""

    def __init__(self, x: np.ndarray, radius: float) -> None:
        parts = list(_split(x, np.arange(len(x))))
        self.order = np.concatenate(parts)
        self.radius = radius
        self._points = x.T.take(self.order, 1)  # features first, or NumPy's inner loops would be a few numbers long
        self.starts = np.cumsum([0] + [len(part) for part in parts[:-1]])
        self.leaves = np.split(np.arange(len(x)), self.starts[1:])
        self._low = np.minimum.reduceat(self._points, self.starts, 1).astype(float)
        self._high = np.maximum.reduceat(self._points, self.starts, 1).astype(float)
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
            if len(self._points) <= _BOX_FEATURES:
                points = self._points.take(rows, 1)
                rows = rows[self._gaps(leaf, points, points) <= self._reach]
            yield rows

    def adjacent(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """A boolean tile: whether each of `rows` is within the radius of each of `columns`."""
        from scipy.spatial.distance import cdist

        if not len(rows) or not len(columns):
            return np.zeros((len(rows), len(columns)), bool)
        x, y = self._points.take(rows, 1), self._points.take(columns, 1)
        origin = x[:, len(rows) // 2, None].astype(float)
        left, right = _lifted(x, origin), _lifted(y, origin)
        error = (len(x) + 4) * 2.0**-49 * (left[-1].max() + right[-1].max())
        left[:-2] *= -2
        left[-2], left[-1] = left[-1], 1
        squares = left.T @ right
        # The product decides all pairs but those within its rounding error of the radius.
        near = squares <= self.radius * self.radius + error
        sure = squares <= self.radius * self.radius - error
        if np.count_nonzero(near) > np.count_nonzero(sure):
            doubtful = near != sure
            i, j = doubtful.any(1), doubtful.any(0)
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


def _lifted(points: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The points about `origin` in float64, over a line of ones and a line of their squared norms."""
    lifted = np.empty((len(points) + 2, points.shape[1]))
    lifted[-2], lifted[-1] = 1, _squares(np.subtract(points, origin, out=lifted[:-2]))
    return lifted


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", x, x)
