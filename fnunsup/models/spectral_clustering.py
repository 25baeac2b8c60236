"""Spectral clustering (Shi and Malik, 2000): clusters of any shape, between which few neighbours are cut.

W has the edges of UMAP's graph of nearest neighbours, and D its row sums. The k solutions of (D − W)·u = λ·D·u with
the least λ are nearly constant on each cluster, and k-means on them gives the labels. All of a row's neighbours weigh
the same, since UMAP's weights, which favour the nearest few, more often cut a long cluster across. It is a direct
method, so it has no `algorithm`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._distances import squared_tile
from fnunsup.data import as_matrix
from fnunsup.models import kmeans
from fnunsup.models._shared import fuzzy_graph, neighbor_search
from fnunsup.models._shared.restarts import refuse_transforms
from fnunsup.random import Key

_SAMPLE = 4096  # rows, among which the gaps between pieces are measured


def fit(key: Key, x: Any, k: int, *, neighbors: int = 10, metric: str = "euclidean", restarts: int = 10) -> Tensor:
    """Each row's cluster, numbered in order of first row. Equal rows count as one.

    If the graph is in `k` pieces or more, no piece is cut, and small or close ones are merged until `k` are left.

    Args:
        x: Rows, [rows, features].
        k: The number of clusters.
        neighbors: How many other rows each row is joined to, or all of them if there are fewer.
        metric: "euclidean" or "cosine".
        restarts: Those of k-means.

    >>> x = torch.tensor([[0.0], [1.0], [2.0], [7.0], [8.0], [9.0]])
    >>> fit(random.key(0), x, 2, neighbors=3).tolist()
    [0, 0, 0, 1, 1, 1]
    """
    key, x = random.checked(key), as_matrix(x)
    refuse_transforms((key, x))
    _checks.count_up_to("k", k, len(x))
    _checks.count("restarts", restarts)
    points = fuzzy_graph.points_of(x.detach(), metric)
    weights, rows, nodes = fuzzy_graph.build(points, neighbors, metric, fuzzy=False)
    _checks.count_up_to("k", k, len(rows), "distinct rows")
    count, labels = fuzzy_graph.pieces(weights)
    members = np.split(labels.argsort(stable=True), np.bincount(labels).cumsum()[:-1])
    if count < k:
        coordinates = torch.as_tensor(_coordinates(weights, members, k), device=x.device)
        labels = kmeans.assign(kmeans.fit(key, coordinates, k, restarts=restarts), coordinates).cpu().numpy()
    elif count > k:
        labels = _merged(points, [rows[own] for own in members], k)[labels]
    _, first, labels = np.unique(labels, return_index=True, return_inverse=True)
    return torch.as_tensor(first.argsort().argsort()[labels], device=x.device)[nodes]


def _coordinates(weights: Any, members: list[np.ndarray], k: int) -> np.ndarray:
    """The k eigenvectors. Each piece is solved alone, since a solver can miss a repeated eigenvalue."""
    found = []
    for own in members:
        part = weights if len(members) == 1 else weights[own][:, own]
        values, vectors = fuzzy_graph.eigenmap(part, min(len(own), k - len(members) + 1))
        values[0] = -1  # so that rounding cannot leave a piece without its constant vector
        found += [(value, own, vector) for value, vector in zip(values, vectors.T, strict=True)]
    coordinates = np.zeros((weights.shape[0], k))
    for column, (_, own, vector) in enumerate(sorted(found, key=lambda entry: entry[0])[:k]):
        coordinates[own, column] = vector
    return coordinates


def _merged(x: Tensor, pieces: list[Tensor], k: int) -> np.ndarray:
    """A cluster for each piece, given its rows. Merging a and b rows across a gap g costs g²·a·b / (a + b).

    That is Ward's cost with the gap in place of the distance between means, which a ring shares with its inside.
    """
    sizes, labels = np.array([len(own) for own in pieces], float), np.arange(len(pieces))
    ends, squares = _spanning_tree(x, pieces)
    for _ in range(len(pieces) - k):
        a, b = labels[ends]
        best = np.where(a == b, np.inf, squares / (1 / sizes[a] + 1 / sizes[b])).argmin()
        sizes[a[best]] += sizes[b[best]]
        labels[labels == b[best]] = a[best]
    return labels


def _spanning_tree(x: Tensor, pieces: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """The shortest links that join all pieces, by Prim's method: their ends, [2, links], and squared lengths."""
    samples = [own[:: 1 + len(own) * len(pieces) // _SAMPLE] for own in pieces]
    z = neighbor_search.rescaled(x, torch.cat(samples))
    owners = np.arange(len(pieces)).repeat([len(own) for own in samples])
    gaps, sources, left = np.full(len(z), np.inf), np.zeros_like(owners), owners > 0
    piece, ends, squares = 0, [], []
    while left.any():
        own = squared_tile(z, z[owners == piece]).amin(1).cpu().numpy()
        sources[own < gaps], gaps = piece, np.minimum(own, gaps)
        row = np.where(left, gaps, np.inf).argmin()
        piece, left = owners[row], left & (owners != owners[row])
        ends.append((sources[row], piece))
        squares.append(gaps[row])
    return np.array(ends).T, np.array(squares)
