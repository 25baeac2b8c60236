"""Sparse factors: each entry is 0, or with probability `share` drawn from a normal slab."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup import random
from fnunsup.models import _binary_states
from fnunsup.random import Key

_TINY = 1e-9


class Prior(NamedTuple):
    """One value for each of the k factors."""

    share: Tensor
    center: Tensor
    spread: Tensor  # the slab's variance

    @property
    def square(self) -> Tensor:
        """The mean square of an entry that is not 0."""
        return self.center.square() + self.spread

    def times(self, factor: Tensor) -> "Prior":
        return Prior(self.share, self.center * factor, self.spread * factor.square())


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
        weight, center, spread = ones * precision * (gram[i, i] + uncertainty[i]), prior.center[i], prior.spread[i]
        shrink, surprise = 1 / (1 + weight * spread), pull - weight * center
        evidence = 0.5 * (center * (pull + surprise) + surprise.square() * spread * shrink + shrink.log())
        active, value = (evidence + prior.share[i].logit()).sigmoid(), center + surprise * spread * shrink
        fields.append((active, value, spread * shrink))
        means = torch.where(chosen, (active * value)[:, None], means)
    return Posterior(*(torch.stack(field, 1) for field in zip(*fields, strict=True)))


def best_prior(q: Posterior) -> Prior:
    weights = (q.active + 1e-300) / (q.active + 1e-300).sum(0)
    center = (weights * q.center).sum(0)
    spread = (weights * ((q.center - center).square() + q.spread)).sum(0)
    return Prior(q.active.mean(0).clamp(_TINY, 1 - _TINY), center, spread)


def divergence(q: Posterior, prior: Prior) -> Tensor:
    """KL(q ‖ prior) of each entry."""
    gaussian = 0.5 * (
        ((q.center - prior.center).square() + q.spread) / prior.spread - 1 - (q.spread / prior.spread).log()
    )
    on, off = q.active, 1 - q.active
    return on * gaussian + on.xlogy(on / prior.share) + off.xlogy(off / (1 - prior.share))


def marginal_gain(gram: Tensor, prior: Prior) -> Callable[[Tensor], Tensor]:
    """The function p ↦ log E exp(p·z − ½·zᵀ·gram·z) under the prior: a Gaussian integral for each set of slabs."""
    on = _binary_states.every(len(gram), gram)
    centers, scales = on * prior.center, (on * prior.spread.sqrt())[:, :, None]
    precisions = scales * gram * scales.mT + torch.eye(len(gram), dtype=on.dtype, device=on.device)
    covariances = scales * torch.linalg.inv_ex(precisions).inverse * scales.mT
    weights = (on.xlogy(prior.share) + (1 - on).xlogy(1 - prior.share)).sum(1) - 0.5 * precisions.logdet()

    def gain(pulls: Tensor) -> Tensor:
        surprises = pulls - (centers @ gram)[:, None]  # [sets, rows, k]
        gains = 0.5 * (centers[:, None] * (pulls + surprises) + surprises @ covariances * surprises).sum(2)
        return (weights + gains.T).logsumexp(1)

    return gain


def sparse_start(key: Key, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sparse scores and loadings whose product is near `x`, by thresholded power iteration, a pair at a time.

    Where noise is low every entry of a dense start looks significant, and EM would never make it sparse.
    """

    def thinned(v: Tensor, cut: Tensor | float, soft: bool) -> Tensor:
        limit = cut * v.abs().max()
        return v - v.clamp(-limit, limit) if soft else torch.where(v.abs() >= limit, v, 0)

    scores, loadings = x.new_zeros(len(x), 0), x.new_zeros(x.shape[1], 0)
    start_key, cut_key = random.split(key)
    # No one cut suits all data, so restarts differ in it.
    levels = random.uniform(cut_key, k, low=0.25, high=0.75, dtype=x.dtype)
    for loading, level in zip(random.normal(start_key, (k, x.shape[1]), dtype=x.dtype), levels, strict=True):
        # Plain steps find the signal, soft cuts pick one of several equal biclusters, and hard ones size it.
        for cut, soft in [(0.0, True)] * 3 + [(level, True)] * 8 + [(0.7 * level, False)] * 3:
            score = x @ loading - scores @ (loading @ loadings)
            score = thinned(score - score.median(), cut, soft)
            score = score / score.norm().clamp(min=1e-100)
            loading = thinned(score @ x - loadings @ (score @ scores), cut, soft)
        scores, loadings = torch.cat([scores, score[:, None]], 1), torch.cat([loadings, loading[:, None]], 1)
    return scores, loadings
