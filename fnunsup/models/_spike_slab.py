"""Sparse factors: each entry is 0, or with probability `share` drawn from N(0, slab)."""

from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import random
from fnunsup.random import Key

_TINY = 1e-9


class Prior(NamedTuple):
    """One value for each of the k factors."""

    share: Tensor
    slab: Tensor


class Posterior(NamedTuple):
    """Independent entries, [items, k]: with probability `active` each is N(center, spread), and otherwise 0."""

    active: Tensor
    center: Tensor
    spread: Tensor

    @property
    def mean(self) -> Tensor:
        return self.active * self.center

    @property
    def variance(self) -> Tensor:
        return self.active * (self.spread + (1 - self.active) * self.center.square())


def updated(
    means: Tensor, projections: Tensor, gram: Tensor, uncertainty: Tensor, prior: Prior, precision: Tensor | float = 1.0
) -> Posterior:
    """One pass of coordinate ascent from `means`, a factor at a time, for a regression on the other side.

    That side enters by the data's `projections` on its means, their `gram` matrix, and the sum of its
    variances, `uncertainty`. `precision` is that of each item's noise.
    """
    fields, ones = [], torch.ones_like(means[:, 0])
    for i, chosen in enumerate(torch.eye(len(gram), dtype=torch.bool, device=gram.device)):
        pull = precision * (projections[:, i] - means @ gram[i] + means[:, i] * gram[i, i])
        spread = ones / (precision * (gram[i, i] + uncertainty[i]) + 1 / prior.slab[i])
        evidence = 0.5 * (pull.square() * spread + (spread / prior.slab[i]).log())
        active = (evidence + prior.share[i].log() - (-prior.share[i]).log1p()).sigmoid()
        fields.append((active, pull * spread, spread))
        means = torch.where(chosen, (active * pull * spread)[:, None], means)
    return Posterior(*(torch.stack(field, 1) for field in zip(*fields, strict=True)))


def best_prior(q: Posterior) -> Prior:
    weights = q.active + 1e-300
    slab = (weights * (q.center.square() + q.spread)).sum(0) / weights.sum(0)
    return Prior(q.active.mean(0).clamp(_TINY, 1 - _TINY), slab)


def divergence(q: Posterior, prior: Prior) -> Tensor:
    """KL(q ‖ prior) of each item."""
    gaussian = 0.5 * ((q.center.square() + q.spread) / prior.slab - 1 - (q.spread / prior.slab).log())
    on, off = q.active, 1 - q.active
    return (on * gaussian + on.xlogy(on / prior.share) + off.xlogy(off / (1 - prior.share))).sum(1)


def sparse_start(key: Key, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sparse scores and loadings whose product is near `x`, by thresholded power iteration, a pair at a time.

    Where noise is low every entry of a dense start looks significant, and EM would never make it sparse.
    """

    def thinned(v: Tensor, cut: float, soft: bool) -> Tensor:
        limit = cut * v.abs().max()
        return v - v.clamp(-limit, limit) if soft else torch.where(v.abs() >= limit, v, 0)

    scores, loadings = x.new_zeros(len(x), 0), x.new_zeros(x.shape[1], 0)
    for loading in random.normal(key, (k, x.shape[1]), dtype=x.dtype):
        # Plain steps find the signal, soft cuts pick one of several equal biclusters, and hard ones size it.
        for cut, soft in [(0.0, True)] * 4 + [(0.4, True)] * 10 + [(0.25, False)] * 3:
            score = x @ loading - scores @ (loading @ loadings)
            score = thinned(score - score.median(), cut, soft)
            score = score / score.norm().clamp(min=1e-100)
            loading = thinned(score @ x - loadings @ (score @ scores), cut, soft)
        scores, loadings = torch.cat([scores, score[:, None]], 1), torch.cat([loadings, loading[:, None]], 1)
    return scores, loadings
