"""The two losses, and updates of one run that never raise them.

Both factors are float64 and have their components first: `w` is Wᵀ, [k, rows], and `h` is H, [k, features].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fnunsup.data.sparse import Sparse

TINY = 1e-150  # its square is still a normal number
_SWEEP_BLOCK = 8  # components that coordinate descent updates between two matrix products


class _Loss(NamedTuple):
    codes: Callable[[Tensor, Tensor, Tensor], Tensor]  # (x, w, h) -> a better w
    components: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # -> a better h, and the total loss then
    per_row: Callable[[Tensor | Sparse, Tensor, Tensor], Tensor]
    ahead: Callable[[Tensor, Tensor, Tensor], Tensor]  # (before, now, momentum) -> where the next update starts


def _frobenius(x: Tensor | Sparse, w: Tensor, h: Tensor) -> Tensor:
    if isinstance(x, Sparse):
        return (0.5 * x.norm(dim=1).square() + (w * (0.5 * h @ h.T @ w - h @ x.T)).sum(0)).clamp(min=0)
    return 0.5 * (x - w.T @ h).square().sum(1)


def _frobenius_codes(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    gram = h @ h.T
    return _coordinate_sweep(w, gram, h / _divisors(gram) @ x.T)


def _frobenius_components(x: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    gram, products = w @ w.T, w @ x
    targets = products / _divisors(gram)
    h = _coordinate_sweep(_coordinate_sweep(h, gram, targets), gram, targets)  # a second sweep needs no data
    # ‖X − WH‖² expanded, so that no run forms a matrix the size of the data.
    return h, (0.5 * x.norm().square() + (h * (0.5 * gram @ h - products)).sum()).clamp(min=0)


def _frobenius_ahead(before: Tensor, now: Tensor, momentum: Tensor) -> Tensor:
    return torch.lerp(now, before, -momentum)


def _coordinate_sweep(factor: Tensor, gram: Tensor, targets: Tensor) -> Tensor:
    """Minimise ½ tr(FᵀGF) − tr(Fᵀ·targets) over each row of F ≥ 0 in turn. `targets` come divided by G's diagonal."""
    unused = gram.diagonal() == 0  # such a row has no effect, and is kept so that its component can recover
    gram = gram / _divisors(gram)
    pending = targets + (torch.diag_embed(unused.double()) - gram.triu(1)) @ factor
    rows: list[Tensor] = []
    for start in range(0, len(gram), _SWEEP_BLOCK):
        # Rows within a block see each other one by one; later blocks see them all in one product.
        own, couplings = pending[start : start + _SWEEP_BLOCK], gram[start : start + _SWEEP_BLOCK]
        if rows:
            own = own - couplings[:, :start] @ torch.stack(rows)
        for j, column in enumerate(couplings.T[start : start + _SWEEP_BLOCK, :, None].unbind(), 1):
            rows.append(own[0].relu())
            if j < len(column):
                own = torch.addcmul(own[1:], column[j:], rows[-1], value=-1)
    return torch.stack(rows)


def _divisors(gram: Tensor) -> Tensor:
    diagonal = gram.diagonal()[:, None]
    return torch.where(diagonal == 0, 1, diagonal)


def _kl(x: Tensor | Sparse, w: Tensor, h: Tensor) -> Tensor:
    w, h = _positive(w), _positive(h)
    if isinstance(x, Sparse):
        terms = x.values * (x.values.clamp(min=TINY).log() - 1 - x.sampled(w.T, h.T).log())
        return (x.with_values(terms).sum(1) + h.sum(1) @ w).clamp(min=0)
    fixed = (x * (x.clamp(min=TINY).log() - 1)).sum(1)
    return (fixed - (x * (w.T @ h).log()).sum(1) + h.sum(1) @ w).clamp(min=0)


def _kl_codes(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    w, h = _positive(w), _positive(h)
    return _positive(w * (h @ (x / (w.T @ h)).T) / h.sum(1, keepdim=True))


def _kl_components(x: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    h = _positive(h)
    h = _positive(h * (w @ (x / (w.T @ h))) / w.sum(1, keepdim=True))
    return h, _kl(x, w, h).sum()


def _kl_ahead(before: Tensor, now: Tensor, momentum: Tensor) -> Tensor:
    return now * (_positive(now) / _positive(before)).clamp(0.5, 2) ** momentum


def _positive(factor: Tensor) -> Tensor:
    """The factor with a floor, because a multiplicative update can never leave zero and is slow on denormal numbers."""
    return torch.maximum(factor, 1e-16 * factor.amax(0, keepdim=True) + TINY)


LOSSES = {
    "frobenius": _Loss(_frobenius_codes, _frobenius_components, _frobenius, _frobenius_ahead),
    "kl": _Loss(_kl_codes, _kl_components, _kl, _kl_ahead),
}
