"""How far two labelings of the same rows agree, whatever their clusters are called.

Labels are whole numbers or text. Every distinct label is a cluster, DBSCAN's −1 too.
"""

from typing import Any

import numpy as np

from fnunsup.data.columns import encode
from fnunsup.metrics._overlap import Overlap, overlap, partners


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


def _table(a: Any, b: Any) -> Overlap:
    codes = encode(a, "a").codes
    return overlap(codes, encode(b, "b", len(codes)).codes)
