"""What the methods that give each row a point of its own share."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks
from fnunsup.data import as_matrix
from fnunsup.models._axes import fix_signs

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class DisconnectedGraphError(ValueError):
    """The neighbour graph is in pieces, whose places relative to each other are undefined.

    `labels` has the piece of each row, or −1 for a row between pieces.
    """

    labels: Tensor


def oriented(y: Tensor) -> Tensor:
    """`y` centred and turned to its principal axes, each with its farthest point on the positive side."""
    y = y - y.mean(0)
    return fix_signs(torch.linalg.eigh(y.T @ y).eigenvectors.flip(1).T @ y.T).T.contiguous()


def points_of(given: Any, name: str) -> Tensor:
    """The `embedding` of params, or bare coordinates."""
    return as_matrix(given.embedding if isinstance(given, tuple) and hasattr(given, "embedding") else given, name)


def start_from(embedding: Any, rows: int, k: int, name: str) -> Tensor:
    y = as_matrix(embedding, name)
    if y.shape != (rows, k):
        raise ValueError(f"`{name}` has shape {tuple(y.shape)}; it needs {k} coordinates for each of the {rows} rows")
    return y.double()


def check_all_rows(batch: Tensor, embedding: Tensor) -> None:
    if len(batch) != len(embedding):
        raise ValueError("this method has params for each row, so each step needs all rows; leave out `batch_size`")


def check_size(name: str, rows: int, max_rows: int) -> None:
    if rows > _checks.count("max_rows", max_rows):
        raise ValueError(
            f"`{name}` has {rows:,} rows, above `max_rows`, {max_rows:,}: memory grows as n², and one such matrix "
            f"takes {8 * rows**2 / 1e9:.2g} GB; fit a sample, or raise `max_rows`"
        )


def neighbor_graph(indices: Tensor, values: Tensor) -> "csr_array":
    """The sparse matrix with `values[i]` in the columns `indices[i]` of row i. A zero is still an edge."""
    from scipy.sparse import csr_array

    rows, neighbors = indices.shape
    columns, starts = indices.flatten().int().cpu().numpy(), neighbors * np.arange(rows + 1, dtype=np.int32)
    return csr_array((values.detach().flatten().cpu().numpy(), columns, starts), shape=(rows, rows), copy=True)


def check_connected(graph: "csr_array", *, directed: bool) -> None:
    """Refuse a graph with several pieces. If `directed`, a piece is a group that no edge leaves."""
    from scipy.sparse.csgraph import connected_components

    neighbors = int(graph.indptr[1])
    count, labels = connected_components(graph, directed=directed, connection="strong")
    sources = labels.repeat(neighbors)
    closed = np.setdiff1d(np.arange(count), sources[sources != labels[graph.indices]])
    if len(closed) > 1:
        sizes = sorted(np.bincount(labels)[closed].tolist(), reverse=True)
        listed = ", ".join(map(str, sizes[:5])) + (", …" if len(sizes) > 5 else "")
        error = DisconnectedGraphError(
            f"the graph of {neighbors} nearest neighbours is disconnected: {len(closed)} groups, of {listed} rows, "
            "have no neighbour outside themselves; raise `neighbors`, drop repeated rows, or embed each group alone"
        )
        error.labels = torch.as_tensor(np.where(np.isin(labels, closed), closed.searchsorted(labels), -1))
        raise error
