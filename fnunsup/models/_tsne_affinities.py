"""The sparse distribution over pairs of rows that t-SNE matches."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from fnunsup._numerics import Scalar
from fnunsup.metrics.neighborhoods import nearest_neighbors
from fnunsup.models._tsne_repulsion import BATCHED_ROWS

_LOG_PRECISIONS = 64.0  # the search spans this much on either side of the scale of a row's distances


class Affinities(NamedTuple):
    """P = (C + Cᵀ) / 2, where row i of C has `weights[i]` in the columns `neighbors[i]`. It sums to 1."""

    neighbors: Int[Tensor, "rows neighbors"]
    weights: Float[Tensor, "rows neighbors"]
    entropy: Float[Tensor, ""]  # of P


def affinities(x: Tensor, perplexity: Scalar, neighbors: int) -> Affinities:
    indices, squares = nearest_neighbors(x, neighbors)
    indices, order = indices.sort()
    weights = _conditionals(squares.gather(1, order), perplexity) / len(x)
    rows = torch.arange(len(x), device=x.device)[:, None]
    edges, reverse = (rows * len(x) + indices).flatten(), indices * len(x) + rows
    found = torch.searchsorted(edges, reverse).clamp(max=len(edges) - 1)
    joint = (weights + torch.where(edges[found] == reverse, weights.flatten()[found], 0)) / 2
    entropy = -(weights * joint.clamp(min=1e-300).log()).sum()
    # Float32 halves the memory traffic of a step, and is finer than the grid that many rows use.
    return Affinities(indices, weights.float() if len(x) > BATCHED_ROWS else weights, entropy)


def _conditionals(squares: Tensor, perplexity: Scalar) -> Tensor:
    """For each row, the Gaussian over its neighbours that has the perplexity, or comes closest if ties forbid it."""
    gaps = squares - squares.amin(1, keepdim=True)
    scale = gaps.mean(1, keepdim=True)
    gaps = gaps / torch.where(scale > 0, scale, 1)
    target = perplexity.double().log() if isinstance(perplexity, Tensor) else math.log(perplexity)

    def weigh(log_precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        energies = (gaps * log_precision.exp()).clamp(max=50)  # arithmetic is slow near underflow
        weights = (-energies).exp()
        total = weights.sum(1, keepdim=True)
        weights = weights / total
        return weights, energies, (weights * energies).sum(1, keepdim=True) + total.log() - target

    log_precision, reach = torch.zeros_like(scale), _LOG_PRECISIONS
    with torch.no_grad():
        while (reach := reach / 2) > 1e-4:
            log_precision = log_precision + reach * weigh(log_precision)[2].sign()
    # A Newton step doubles the digits of the bisection, and carries the derivative of the root.
    weights, energies, surplus = weigh(log_precision)
    variance = (weights * (energies - (weights * energies).sum(1, keepdim=True)).square()).sum(1, keepdim=True)
    return weigh(log_precision + (surplus / variance.clamp(min=1e-12)).clamp(-1e-3, 1e-3))[0]
