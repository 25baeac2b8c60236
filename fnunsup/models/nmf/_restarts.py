"""The restarts of `fit`, as a race. Its steps are those of `_updates`, for a stack of runs that share each product.

`w` is [runs, k, rows] and `h` is [runs, k, features], both in the dtype of `x`, which is best tall.
A step reads a dense `x` once, a block of rows at a time, so that its temporaries stay in the cache.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fnunsup import _distances, tree
from fnunsup._numerics import row_blocks, row_slices, running_sum
from fnunsup.data.sparse import Sparse, packed, stored
from fnunsup.models._shared import racing
from fnunsup.models._shared.restarts import warn_unless_converged
from fnunsup.models.nmf._starts import EXACT, Factors, filled, pruned, random_start, svd_start, thin_starts
from fnunsup.models.nmf._updates import TINY
from fnunsup.random import Key
from fnunsup.train.backends import cpu
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import plateau

TOL = 1e-6
_RESTARTS = 4
_PATIENCE = 10  # steps without progress before a run stops, since a rejected step makes none
_ROUGH_FROM = {"frobenius": 1 << 15, "kl": 1 << 12}  # entries, from which a race in float32 pays
_GROUP = 16  # components that coordinate descent updates between two matrix products
_NOISY = 0.01  # the unexplained share, below which float32 cannot tell the squared errors of two runs apart
_LARGE_PRODUCT = 1 << 23  # multiplications, from which oneDNN repays its set-up
_BLOCK = 1 << 18  # numbers in a temporary
_THIN, _THIN_FROM = 0.1, 1 << 18  # data is thin if at most this share of at least so many entries are not zero
_THIN_KL_TOL = 1e-4  # on thin data the KL loss creeps on for many hundreds of steps
_WARM_UP = 7  # steps that prepare a start for thin data
_LEVEL = 3e-3  # the share by which a loss may exceed that of the SVD, and leave random starts too little to gain
_HORIZON = {"frobenius": 1000, "kl": 100}  # steps; long, since a run often stalls and then overtakes


def best_factors(
    key: Key, x: Tensor | Sparse, k: int, loss: str, restarts: int | None, steps: int, tol: float | None
) -> Factors:
    """The best fit to float64 `x`. On larger data the race is in float32, and its winner goes on alone in float64."""
    entries, wide = x.shape.numel(), len(x) < x.shape[1]
    thin = entries >= _THIN_FROM and bool(stored(x).count_nonzero() <= _THIN * entries)
    if thin:
        (start, unexplained, excess, _), spare = thin_starts(key, x, k)
    if thin := thin and unexplained > _NOISY:  # what k components fit almost exactly is not like text
        clear, restarts = False, restarts or 0
    else:
        (start, unexplained, excess, clear), spare = svd_start(key, x, k, loss), None
        restarts = 0 if clear else restarts or _RESTARTS
    tol = (_THIN_KL_TOL if thin and loss == "kl" else TOL) if tol is None else tol
    given = [own[::-1] if wide else own for own in (start, spare) if own]
    x = rows = x.T if wide else x
    pays = entries >= _ROUGH_FROM[loss] and (loss == "kl" or (unexplained > _NOISY and not clear))
    if rough := pays and _distances.exact_products(x.device):
        unit = x.mean().clamp(min=TINY).sqrt()  # of each factor, so that nothing overflows
        rows = x.map(lambda values: _rounded(values, unit**2)) if isinstance(x, Sparse) else _rounded(x, unit**2)
        given = [((w / unit).float(), (h / unit).float()) for w, h in given]

    if thin:
        given = [_warmed_up(key, rows, given, k, loss)]
    elif restarts and loss == "frobenius" and excess <= 3 * _LEVEL:  # no rival can get below the SVD
        alone = race(key, rows, k, loss, given, steps=steps, tol=tol)
        reached, least = math.exp(-alone.history["fit"][-1]), 0.5 * unexplained * _total(rows, 2)
        given, restarts = [alone.params], 0 if reached <= (1 + _LEVEL) * least else restarts
    if rough:
        patience = _PATIENCE // 2 if thin and loss == "frobenius" else _PATIENCE
        w, h = race(key, rows, k, loss, given, restarts, steps=steps, tol=tol, patience=patience).params
        given, restarts = [(w.double() * unit, h.double() * unit)], 0
    # From an exact start only the SVD's own error is left, which falls quickly.
    quick = (excess <= EXACT and loss == "frobenius") or (thin and rough)
    best = race(key, x, k, loss, given, restarts, steps=steps, tol=tol, patience=2 if quick else _PATIENCE)
    warn_unless_converged(best)
    return best.params[::-1] if wide else best.params


def race(
    key: Key,
    x: Tensor | Sparse,
    k: int,
    loss: str,
    given: list[Factors],
    restarts: int = 0,
    *,
    steps: int,
    tol: float = TOL,
    patience: int = _PATIENCE,
    learn: bool = True,
) -> Run:
    """The best run from `given` and random starts. With `learn` off, the "kl" loss updates only the codes."""
    rules, stop = _rules(x, k, loss, learn), plateau("fit", "max", tol=tol, patience=patience)
    if not (runs := racing.race(key, rules, restarts=restarts, steps=steps, stop=stop, given=given)):
        raise ValueError("all runs diverged; scale `x` so that its squares fit in float64")
    return runs[0]


def _warmed_up(key: Key, x: Tensor | Sparse, starts: list[Factors], k: int, loss: str) -> Factors:
    """One start for data such as text, from those of `thin_starts`.

    Its local minima are choices of topics. Fitting too many and dropping the least useful chooses better than chance.
    """
    start, *spare = starts
    if spare:
        wider = race(key, x, len(spare[0][0]), "frobenius", spare, steps=_WARM_UP).params
        start = race(key, x, k, "frobenius", [start, pruned(wider[0], wider[1], k)], steps=2 * _WARM_UP).params
    return filled(*start) if loss == "kl" else start


def _rules(x: Tensor | Sparse, k: int, loss: str, learn: bool) -> racing.Rules:
    """The metric is minus the logarithm of the loss, so that its gains are shares."""
    total = _total(x, 1 if loss == "kl" else 2)
    update: Callable[..., tuple[Tensor, Tensor, Tensor]] = _frobenius_step
    if loss == "kl" and isinstance(x, Sparse):
        update = functools.partial(_sparse_kl_step, learn=learn)
    elif loss == "kl" and isinstance(x, Tensor):  # BLAS is faster where the long side is contiguous
        update, x = functools.partial(_kl_step, learn=learn), x.T.contiguous().T
    floor = 1e-15 * total + TINY**2  # below which a loss is rounding

    def start(keys: Key) -> Factors:
        w, h = racing.each(lambda key: random_start(key, x, k), keys)
        return w.to(x.dtype), h.to(x.dtype)

    def step(factors: Factors) -> tuple[Factors, Tensor]:
        w, h, value = update(x, total, *factors)
        return (w, h), -value.clamp_min(floor).log()

    onward = _kl_onward if loss == "kl" else _frobenius_onward
    return racing.Rules(start, step, onward, _shares, 2 * k * sum(x.shape), _HORIZON[loss])


def _rounded(values: Tensor, unit: Tensor) -> Tensor:
    return torch.div(values, unit, out=values.new_empty(values.shape, dtype=torch.float32))


def _total(x: Tensor | Sparse, power: int) -> float:
    blocks = x.values.split(_BLOCK) if isinstance(x, Sparse) else row_blocks(x, _BLOCK)
    return float(running_sum(block.double().pow(power).sum() for block in blocks))


def _shares(factors: Factors) -> Tensor:
    """Each component's share of the sum of WH, by which the race sees that two runs are at the same optimum."""
    sizes = factors[0].sum(2) * factors[1].sum(2)
    return sizes / sizes.sum(1, keepdim=True)


def _frobenius_step(x: Tensor | Sparse, squares: float, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinate descent on `w` and then on `h`, and the loss after it."""
    (runs, k, _), w = w.shape, w.clone()
    couplings, divisors = _couplings(h.bmm(h.mT))
    scaled = (h / divisors).view(runs * k, -1)
    products = gram = w.new_zeros(())  # W·X and W·Wᵀ, summed over the blocks
    size = max(2048, _BLOCK // (runs * k))
    for block, own in [(x, w)] if isinstance(x, Sparse) else zip(x.split(size), w.split(size, 2), strict=True):
        _sweep(own, couplings, _product(scaled, block.T).view(runs, k, -1))
        products, gram = products + _product(own.flatten(0, 1), block).view_as(h), gram + own.bmm(own.mT).double()
    (couplings, divisors), h = _couplings(gram.to(x.dtype)), h.clone()
    _sweep(h, couplings, products / divisors, passes=2)  # a second pass needs no data
    exact = h.double()  # ‖X − WH‖² expanded is a small difference of large terms
    return w, h, 0.5 * squares + (exact * torch.baddbmm(products.double(), gram, exact, beta=-1, alpha=0.5)).sum((1, 2))


def _product(a: Tensor, b: Tensor | Sparse) -> Tensor:
    with cpu.fast_products() if len(a) * b.shape.numel() >= _LARGE_PRODUCT else contextlib.nullcontext():
        return a.mm(b) if isinstance(b, Tensor) else packed((b.T @ a.T).T)


def _couplings(gram: Tensor) -> tuple[Tensor, Tensor]:
    """How the best value of each row depends on the others, and its curvature. A row with no effect is kept."""
    divisors = gram.diagonal(0, 1, 2).clamp_min(torch.finfo(gram.dtype).tiny ** 0.9).unsqueeze(2)
    return (torch.diag_embed(divisors.squeeze(2)) - gram) / divisors, divisors


def _sweep(factor: Tensor, couplings: Tensor, targets: Tensor, passes: int = 1) -> None:
    """Set each row of `factor` in turn to its best non-negative value, in place."""
    if (k := factor.shape[1]) > 2 * _GROUP:
        for group in row_slices(k, _GROUP) * passes:
            others = couplings[:, group].clone()
            others[:, :, group] = 0
            _sweep(factor[:, group], couplings[:, group, group], torch.baddbmm(targets[:, group], others, factor))
        return
    rows = list(zip(*(own[:, :, None].unbind(1) for own in (factor, couplings, targets)), strict=True))
    for row, coupling, target in rows * passes:
        torch.clamp_min(torch.baddbmm(target, coupling, factor), 0, out=row)


def _frobenius_onward(now: Factors, before: Factors, momenta: Tensor) -> Factors:
    return now[0], racing.onward(now[1], before[1], momenta.to(now[1].dtype))


def _kl_step(x: Tensor, total: float, w: Tensor, h: Tensor, learn: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Multiplicative updates of `w` and then of `h`, and the loss between the two."""
    w, h = _positive(w), _positive(h)
    scaled = h / h.sum(2, keepdim=True)
    products = logs = x.new_zeros(())  # W·(X / model) and Σ x·log(x / model), summed over the blocks
    for rows in row_slices(len(x), max(64, _BLOCK // h[:, 0].numel())):
        block, own = x[rows].T, w[:, :, rows]
        model = h.mT.bmm(own)
        own.copy_(_positive(scaled.bmm(torch.div(block, model, out=model)).mul_(own)))
        ratios = torch.div(block, torch.bmm(h.mT, own, out=model), out=model)
        products = products + own.bmm(ratios.mT) if learn else products
        logs = logs + _logs(ratios).mul_(block).sum((1, 2)).double()
    sums = w.double().sum(2, keepdim=True)
    return w, h * products / sums.to(x.dtype) if learn else h, logs + (sums * h).sum((1, 2)) - total


def _sparse_kl_step(x: Sparse, total: float, w: Tensor, h: Tensor, learn: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The same, with the model formed only where `x` is not zero, since X / model is zero elsewhere."""

    def update(x: Sparse, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """A better `own`, and the loss before it."""
        ratios, sums = x.values / x.sampled(own, other), other.sum(0)
        new = (x.with_values(ratios) @ other).mul_(own).div_(sums)
        return new, _logs(ratios).mul_(x.values).sum().double() + own.sum(0).double() @ sums.double() - total

    runs = []
    for codes, components in zip(*(_positive(own).mT.contiguous() for own in (w, h)), strict=True):
        new, value = update(x, codes, components)
        codes = _positive(new)
        if learn:
            components, value = update(x.T, components, codes)
        runs.append((codes.T, components.T, value))
    return tree.stack(runs)


def _logs(ratios: Tensor) -> Tensor:
    return ratios.sub_(1).clamp_min_(torch.finfo(ratios.dtype).eps - 1).log1p_()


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
