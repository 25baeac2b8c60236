"""The restarts of `fit`, as a race. Its steps are those of `_updates`, for a stack of runs that share each product.

`w` is [runs, k, rows] and `h` is [runs, k, features], both in the dtype of `x`, which has no more features than rows.
A step reads `x` once, a block of rows at a time, so that its temporaries stay in the cache.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fnunsup import _distances
from fnunsup._numerics import row_blocks, row_slices, running_sum
from fnunsup.models._shared import racing
from fnunsup.models.nmf._starts import Factors, random_start, svd_start
from fnunsup.models.nmf._updates import TINY
from fnunsup.random import Key
from fnunsup.train.backends import cpu
from fnunsup.train.stopping import plateau

_ROUGH_FROM = {"frobenius": 1 << 15, "kl": 1 << 12}  # entries, from which a race in float32 pays
_NOISY = 0.01  # the unexplained share, below which float32 cannot tell the squared errors of two runs apart
_LARGE_PRODUCT = 1 << 23  # multiplications, from which oneDNN repays its set-up
_BLOCK = 1 << 18  # numbers in a temporary
_HORIZON = {"frobenius": 1000, "kl": 100}  # steps; long, since a run often stalls and then overtakes


def best_factors(
    key: Key, x: Tensor, k: int, loss: str, restarts: int, steps: int, tol: float, patience: int
) -> Factors:
    """The best fit to float64 `x`. On larger data the race is in float32, and its winner goes on alone in float64."""
    start, unexplained, exact, clear = svd_start(key, x, k, loss)
    if wide := len(x) < x.shape[1]:
        x, start = x.T, start and (start[1], start[0])
    # From an exact start only the SVD's own error is left, which falls quickly.
    stop = plateau("fit", "max", tol=tol, patience=2 if exact and loss == "frobenius" else patience)
    options: dict[str, Any] = {"restarts": 0 if clear else restarts, "steps": steps, "stop": stop}
    given = [start] if start else []
    pays = x.numel() >= _ROUGH_FROM[loss] and (loss == "kl" or (unexplained > _NOISY and not clear))
    if pays and _distances.exact_products(x.device):
        unit = x.mean().clamp(min=TINY).sqrt()  # of each factor, so that nothing overflows
        rough = torch.div(x, unit.square(), out=x.new_empty(x.shape, dtype=torch.float32))
        given = [((w / unit).float(), (h / unit).float()) for w, h in given]
        w, h = racing.winner(key, _rules(rough, k, loss), given=given, warn=False, **options)
        given, options["restarts"] = [(w.double() * unit, h.double() * unit)], 0
    w, h = racing.winner(key, _rules(x, k, loss), given=given, **options)
    return (h, w) if wide else (w, h)


def _rules(x: Tensor, k: int, loss: str) -> racing.Rules:
    """The metric is minus the logarithm of the loss, so that its gains are shares."""
    x = x.T.contiguous().T if loss == "kl" else x  # BLAS is faster where the long side is contiguous
    power = 1 if loss == "kl" else 2
    total = float(running_sum(block.double().pow(power).sum() for block in row_blocks(x, _BLOCK)))
    floor = 1e-15 * total + TINY**2  # below which a loss is rounding

    def start(keys: Key) -> Factors:
        w, h = racing.each(lambda key: random_start(key, x, k), keys)
        return w.to(x.dtype), h.to(x.dtype)

    def step(factors: Factors) -> tuple[Factors, Tensor]:
        w, h, value = (_kl_step if loss == "kl" else _frobenius_step)(x, total, *factors)
        return (w, h), -value.clamp_min(floor).log()

    onward = _kl_onward if loss == "kl" else _frobenius_onward
    return racing.Rules(start, step, onward, _shares, 2 * k * sum(x.shape), _HORIZON[loss])


def _shares(factors: Factors) -> Tensor:
    """Each component's share of the sum of WH, by which the race sees that two runs are at the same optimum."""
    sizes = factors[0].sum(2) * factors[1].sum(2)
    return sizes / sizes.sum(1, keepdim=True)


def _frobenius_step(x: Tensor, squares: float, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinate descent on `w` and then on `h`, and the loss after it."""
    (runs, k, _), w = w.shape, w.clone()
    couplings, divisors = _couplings(h.bmm(h.mT))
    scaled = (h / divisors).view(runs * k, -1)
    products = gram = x.new_zeros(())  # W·X and W·Wᵀ, summed over the blocks
    for rows in row_slices(len(x), max(2048, _BLOCK // (runs * k))):
        block, own = x[rows], w[:, :, rows]
        _sweep(own, couplings, _product(scaled, block.T).view(runs, k, -1))
        products, gram = products + _product(own.flatten(0, 1), block).view_as(h), gram + own.bmm(own.mT).double()
    (couplings, divisors), h = _couplings(gram.to(x.dtype)), h.clone()
    _sweep(h, couplings, products / divisors, passes=2)  # a second pass needs no data
    exact = h.double()  # ‖X − WH‖² expanded is a small difference of large terms
    return w, h, 0.5 * squares + (exact * torch.baddbmm(products.double(), gram, exact, beta=-1, alpha=0.5)).sum((1, 2))


def _product(a: Tensor, b: Tensor) -> Tensor:
    with cpu.fast_products() if len(a) * b.numel() >= _LARGE_PRODUCT else contextlib.nullcontext():
        return a.mm(b)


def _couplings(gram: Tensor) -> tuple[Tensor, Tensor]:
    """How the best value of each row depends on the others, and its curvature. A row with no effect is kept."""
    divisors = gram.diagonal(0, 1, 2).clamp_min(torch.finfo(gram.dtype).tiny ** 0.9).unsqueeze(2)
    return (torch.diag_embed(divisors.squeeze(2)) - gram) / divisors, divisors


def _sweep(factor: Tensor, couplings: Tensor, targets: Tensor, passes: int = 1) -> None:
    """Set each row of `factor` in turn to its best non-negative value, in place."""
    rows = list(zip(*(own[:, :, None].unbind(1) for own in (factor, couplings, targets)), strict=True))
    for row, coupling, target in rows * passes:
        torch.clamp_min(torch.baddbmm(target, coupling, factor), 0, out=row)


def _frobenius_onward(now: Factors, before: Factors, momenta: Tensor) -> Factors:
    return now[0], racing.onward(now[1], before[1], momenta.to(now[1].dtype))


def _kl_step(x: Tensor, total: float, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Multiplicative updates of `w` and then of `h`, and the loss between the two."""
    w, h = _positive(w), _positive(h)
    scaled, least = h / h.sum(2, keepdim=True), torch.finfo(x.dtype).eps - 1
    products = logs = x.new_zeros(())  # W·(X / model) and Σ x·log(x / model), summed over the blocks
    for rows in row_slices(len(x), max(64, _BLOCK // h[:, 0].numel())):
        block, own = x[rows].T, w[:, :, rows]
        model = h.mT.bmm(own)
        own.copy_(_positive(scaled.bmm(torch.div(block, model, out=model)).mul_(own)))
        ratios = torch.div(block, torch.bmm(h.mT, own, out=model), out=model)
        products = products + own.bmm(ratios.mT)
        logs = logs + ratios.sub_(1).clamp_min_(least).log1p_().mul_(block).sum((1, 2)).double()
    sums = w.double().sum(2, keepdim=True)
    return w, h * products / sums.to(x.dtype), logs + (sums * h).sum((1, 2)) - total


def _kl_onward(now: Factors, before: Factors, momenta: Tensor) -> Factors:
    """Momentum that repeats part of each entry's last change as a factor, so that no entry turns negative."""
    push = racing.per_run(momenta.to(now[0].dtype), now[0])
    w, h = (
        own.lerp((own / old).nan_to_num_(1).clamp_(0.5, 2).mul_(own), push)
        for own, old in zip(now, before, strict=True)
    )
    return w, h


def _positive(factor: Tensor) -> Tensor:
    """With the floor of `_updates`. In float32 it is higher, so that an entry takes fewer steps to come back."""
    share, least = (1e-16, TINY) if factor.dtype == torch.float64 else (1e-6, 1e-15)
    return torch.maximum(factor, factor.amax(1, keepdim=True).mul_(share).add_(least))
