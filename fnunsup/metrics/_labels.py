"""Users' labels as codes, and the table of how two labelings overlap."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Coded(NamedTuple):
    names: np.ndarray  # the distinct labels, sorted
    codes: np.ndarray  # each row's index into `names`


def encode(labels: Any, name: str, rows: int | None = None) -> Coded:
    """Labels that are whole numbers or text, in a tensor, array, Series or list."""
    import pandas

    if isinstance(labels, Tensor):
        labels = (labels.double() if labels.is_floating_point() else labels).numpy(force=True)
    # As objects, so that NumPy does not turn a NaN among text into the label "nan".
    values = np.asarray(labels, dtype=object if isinstance(labels, list | tuple) else None)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"`{name}` must hold one label for each row, not have shape {values.shape}; pass a flat array")
    if rows is not None and len(values) != rows:
        raise ValueError(f"`{name}` has {len(values)} labels for {rows} rows; pass one for each row")
    codes, names = pandas.factorize(values.astype(float) if values.dtype == np.float16 else values, sort=True)
    if np.ma.is_masked(labels) or (codes < 0).any():
        raise ValueError(f"`{name}` has missing labels; drop those rows, or give them a label of their own")
    if names.dtype == object:
        if any(isinstance(label, Tensor) for label in names):
            raise TypeError(f"`{name}` is a list of tensors; join them with torch.stack")
        names = pandas.Series(names).infer_objects().to_numpy()
    if names.dtype.kind == "f" and not (np.isfinite(names) & (names == names.round())).all():
        raise ValueError(f"`{name}` has values that are not whole numbers; pass labels, not scores or probabilities")
    return Coded(names, codes.astype(np.int64))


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
