"""How far two labelings of the same rows agree, whatever their clusters are called.

Labels are whole numbers or text. Every distinct label is a cluster, DBSCAN's −1 too.
"""

from typing import Any, NamedTuple

import numpy as np

from fnunsup.data.columns import encode


class Overlap(NamedTuple):
    """The cells of a contingency table that are not empty, so at most one for each row of the data."""

    a: np.ndarray
    b: np.ndarray
    counts: np.ndarray
    a_sizes: np.ndarray
    b_sizes: np.ndarray


def adjusted_rand(a: Any, b: Any) -> float:
    """Agreement on which pairs of rows belong together: 1 if complete, 0 by chance (Hubert and Arabie, 1985).

    >>> adjusted_rand([0, 0, 1, 1], ["b", "b", "a", "a"])
    1.0
    """
    table = _table(a, b)
    # Python's integers, because the products pass 2⁶³ at about 80,000 rows.
    both, in_a, in_b, every = (
        int((sizes * (sizes - 1) // 2).sum())
        for sizes in (table.counts, table.a_sizes, table.b_sizes, table.counts.sum())
    )
    if both == in_a == in_b:
        return 1.0
    return 2 * (both * every - in_a * in_b) / ((in_a + in_b) * every - 2 * in_a * in_b)


def normalized_mutual_info(a: Any, b: Any) -> float:
    """Mutual information over the mean of the two entropies, in [0, 1]. It is not corrected for chance."""
    table = _table(a, b)
    if len(table.counts) == len(table.a_sizes) == len(table.b_sizes):
        return 1.0
    rows = float(table.counts.sum())
    expected = table.a_sizes[table.a].astype(float) * table.b_sizes[table.b]
    information = (table.counts * np.log(table.counts * rows / expected)).sum()
    entropies = sum((sizes * np.log(rows / sizes)).sum() for sizes in (table.a_sizes, table.b_sizes))
    return max(0.0, float(2 * information / entropies))


def matched_accuracy(a: Any, b: Any) -> float:
    """The share of rows that agree under the best one-to-one pairing of clusters.

    The rows of a cluster that is left without a partner count as wrong.
    """
    table = _table(a, b)
    return float(table.counts[partners(table)[table.a] == table.b].sum() / table.counts.sum())


def overlap(a: np.ndarray, b: np.ndarray) -> Overlap:
    """Of two arrays of codes."""
    a_sizes, b_sizes = np.bincount(a), np.bincount(b)
    cells, counts = np.unique(a * len(b_sizes) + b, return_counts=True)
    return Overlap(cells // len(b_sizes), cells % len(b_sizes), counts, a_sizes, b_sizes)


def partners(table: Overlap) -> np.ndarray:
    """For each code of `a`, its code of `b` in the one-to-one pairing that shares most rows, or −1."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    chosen = np.full(len(table.a_sizes), -1)
    # The solver's time is quadratic in the clusters. A cell that outweighs all its rivals together needs none.
    sure = np.flatnonzero(3 * table.counts >= table.a_sizes[table.a] + table.b_sizes[table.b])
    sure = sure[np.unique(table.b[sure], return_index=True)[1]]
    chosen[table.a[sure]] = table.b[sure]
    left = (chosen[table.a] < 0) & ~np.isin(table.b, chosen)
    if left.any():
        a, rows = np.unique(table.a[left], return_inverse=True)
        own = np.arange(len(a))
        # Each code also gets a private stand-in, so that a full matching exists. Zero would mean no edge.
        weights = np.concatenate([table.counts[left] + 1.0, np.ones(len(a))])
        ends = np.concatenate([[rows, table.b[left]], [own, own + len(table.b_sizes)]], axis=1).astype(np.int32)
        _, b = min_weight_full_bipartite_matching(csr_array((weights, tuple(ends))), maximize=True)
        chosen[a] = np.where(b < len(table.b_sizes), b, -1)
    return chosen


def _table(a: Any, b: Any) -> Overlap:
    codes = encode(a, "a").codes
    return overlap(codes, encode(b, "b", len(codes)).codes)
