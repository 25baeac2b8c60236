"""Put one run's clusters or components in the order of another's, so that they can be compared or averaged."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import widen
from fnunsup.data import as_matrix
from fnunsup.data.columns import encode
from fnunsup.data.rows import unit_rows
from fnunsup.metrics.agreement import overlap, partners
from fnunsup.metrics.distances import MAX_PAIRS, pairwise_distances


class Matching(NamedTuple):
    components: Float[Tensor, "k features"]  # signs[:, None] * original[order]
    order: Int[Tensor, " k"]
    signs: Float[Tensor, " k"]
    distances: Float[Tensor, " k"]  # from each row of the reference to its partner


def align_labels(labels: Any, reference: Any) -> Tensor:
    """`labels` with its clusters renumbered to agree with `reference` on as many rows as possible.

    Clusters are never merged: one without a partner gets a number above those of `reference`. The label −1
    is noise, which stays −1 and is no cluster's partner.

    >>> align_labels([1, 1, 0, 2, -1], [5, 5, 3, 5, 3])
    tensor([ 5,  5,  3,  6, -1])
    """
    own = encode(labels, "labels")
    other = encode(reference, "reference", len(own.codes))
    if other.names.dtype.kind not in "biuf":
        raise TypeError("`reference` must hold numbers, which the result takes over; encode it with pandas.factorize")
    numbers, noise = other.names.astype(np.int64), own.names == -1
    clustered = ~noise[own.codes] & (numbers[other.codes] != -1)
    renamed, alone = np.full(len(own.names), -1), ~noise
    if clustered.any():
        chosen = partners(overlap(own.codes[clustered], other.codes[clustered]))
        paired = np.flatnonzero(chosen >= 0)
        renamed[paired], alone[paired] = numbers[chosen[paired]], False
    # Clusters that share no row may still take the reference's unused numbers.
    unused = np.setdiff1d(numbers, np.append(renamed, -1))
    fresh = max(numbers.max(), -1) + 1 + np.arange(alone.sum())
    renamed[alone] = np.concatenate([unused, fresh])[: alone.sum()]
    return torch.as_tensor(renamed[own.codes], device=labels.device if isinstance(labels, Tensor) else None)


@_columns.matched("reference", "components")
def align_components(components: Any, reference: Any, *, by: str) -> Matching:
    """For each row of `reference`, its own row of `components`, such that the pairs are closest in all.

    Args:
        by: "position" for centres and means, which minimises the sum of squared distances. "direction" for
            vectors with an arbitrary sign and length, as in PCA and ICA: that minimises the sum of
            1 − |cosine|, and flips signs to match.
    """
    from scipy.optimize import linear_sum_assignment

    _checks.choice("by", by, ("position", "direction"))
    components, reference = widen(as_matrix(components, "components")), as_matrix(reference, "reference")
    if components.shape[1] != reference.shape[1] or len(components) < len(reference):
        raise ValueError(
            f"`components` is {tuple(components.shape)} and `reference` is {tuple(reference.shape)}; "
            "pass one component in each row, and the set with fewer rows as `reference`"
        )
    if len(components) * len(reference) > MAX_PAIRS:
        raise ValueError(f"`components` and `reference` make more than {MAX_PAIRS:,} pairs; align fewer rows")
    own, other = components.detach().double(), reference.detach().to(components.device, torch.float64)
    if by == "position":
        costs = pairwise_distances(other, own, squared=True)
    else:
        cosines = unit_rows(other, "reference") @ unit_rows(own, "components").T
        costs = (1 - cosines.abs()).clamp(min=0)
    rows, order = (torch.as_tensor(i, device=own.device) for i in linear_sum_assignment(costs.cpu().numpy()))
    signs, distances = components.new_ones(len(order)), costs[rows, order]
    if by == "position":
        distances = distances.sqrt()
    else:
        signs[cosines[rows, order] < 0] = -1
    return Matching(signs[:, None] * components[order], order, signs, distances.to(components.dtype))
