"""The graph of a data set, laid out for sampling, and held once for all the runs on that data.

A sweep copies the state for each run, and calls `init` again for each chunk and to estimate its memory. So the carry
holds only a name for the graph: its settings and a hash of the data. The graph is a pure function of those, and the
latest ones are kept here. One that is too large to keep goes when its data is freed.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from fnunsup import random
from fnunsup.data.arrays import fingerprint
from fnunsup.models._shared import fuzzy_graph
from fnunsup.models._shared.fuzzy_graph import Graph

_KEPT_BYTES = 64 << 20  # of graphs that may be out of use
_SLOTS = 4  # for each neighbour

_kept: dict[tuple[Any, ...], "Edges"] = {}  # the latest comes last


class Edges(NamedTuple):
    """The nodes are in a random order here, so that shifting them pairs each with an unrelated one."""

    graph: Graph
    ends: Int[Tensor, "slots nodes"]  # a node's neighbours, each in a share of the slots that follows its weight
    rows: Int[Tensor, " nodes"]  # the first row of each node
    nodes: Int[Tensor, " rows"]  # the node of each row

    @property
    def nbytes(self) -> int:
        return self.ends.nbytes + 2 * self.graph.weights.data.nbytes


def checksum(x: Tensor) -> Int[Tensor, "4"]:
    return torch.tensor(np.frombuffer(bytes.fromhex(fingerprint(x)), np.int64).tolist(), device=x.device)


def edges_of(x: Tensor, name: Tensor, *, tidy: bool = False) -> Edges:
    """`name` has the number of neighbours, the place of the metric in `METRICS`, and the `checksum` of `x`.

    Only a start may `tidy` older graphs away, or else runs on several data sets would rebuild theirs at each step.
    """
    (neighbors, place), entry = name[:2].tolist(), (*name.tolist(), x.device)
    if (edges := _kept.get(entry)) is None:
        if not tidy and not name[2:].equal(checksum(x)):
            raise ValueError("a step got other rows than `init`; to place new rows, use `umap.transform`")
        metric = fuzzy_graph.METRICS[place]
        edges = _laid_out(fuzzy_graph.build(fuzzy_graph.points_of(x, metric), neighbors, metric), neighbors)
        _kept[entry] = edges
    if tidy:
        total = edges.nbytes
        if total > _KEPT_BYTES:
            weakref.finalize(x.untyped_storage(), _kept.pop, entry, None)
        for other, own in reversed(_kept.copy().items()):
            if other != entry and (total := total + own.nbytes) > _KEPT_BYTES:
                _kept.pop(other, None)
    return edges


def _laid_out(graph: Graph, neighbors: int) -> Edges:
    weights, size = graph.weights, len(graph.rows)
    order_key, phase_key, turn_key = random.split(random.key(0, device="cpu"), 3)
    slots, order = _SLOTS * min(max(8, neighbors), 64), random.permutation(order_key, size)
    # Systematic sampling: evenly spaced marks along the weights of each node's edges, laid end to end.
    totals = np.concatenate([[0], weights.data.cumsum()])
    low, high = totals[weights.indptr[:-1], None], totals[weights.indptr[1:], None]
    phases = random.uniform(phase_key, (size, 1), low=0.001, high=0.999, dtype=torch.float64).numpy()
    marks = low + (high - low) / slots * (np.arange(slots) + phases)
    ends = torch.as_tensor(weights.indices[totals.searchsorted(marks) - 1])
    # Each node starts at a slot of its own, or else one slot would join every node to its lowest-numbered neighbour.
    turned = (torch.arange(slots, device="cpu") + random.randint(turn_key, (size, 1), 0, slots)) % slots
    places, device = order.argsort(), graph.rows.device
    ends = places.int()[ends.gather(1, turned)[order]].T.contiguous()
    return Edges(graph, ends.to(device), graph.rows[order.to(device)], places.to(device)[graph.nodes])
