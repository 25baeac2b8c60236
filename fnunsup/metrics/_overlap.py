"""The table of how two labelings overlap, and the best pairing of their clusters."""

from typing import NamedTuple

import numpy as np


class Overlap(NamedTuple):
    """The cells of a contingency table that are not empty, so at most one for each row of the data."""

    a: np.ndarray
    b: np.ndarray
    counts: np.ndarray
    a_sizes: np.ndarray
    b_sizes: np.ndarray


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
