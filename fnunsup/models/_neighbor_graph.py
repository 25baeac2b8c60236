"""The graph of nearest neighbours that Isomap and LLE build on, as a SciPy matrix."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class DisconnectedGraphError(ValueError):
    """The neighbour graph is in pieces, whose places relative to each other are undefined.

    `labels` has the piece of each row, or −1 for a row between pieces.
    """

    labels: Tensor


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
