"""Starts for NMF. As in `_updates`, `w` is [k, rows] and `h` is [k, features]."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fnunsup import random
from fnunsup.data.sparse import Sparse
from fnunsup.models._shared.spectra import rough_svd
from fnunsup.models.nmf._updates import TINY
from fnunsup.random import Key

EXACT = 1e-7  # the share by which a start may exceed the error of the SVD, and still count as a global minimum
_CLOSE = 0.05  # the same for a start that needs no rivals, if its components stand out from the rest
_GAP = 1.3  # the ratio of two singular values, from which the choice of components needs no search
_SAMPLE = 2048  # rows and features, on which a rotation is sought first

Factors: TypeAlias = tuple[Tensor, Tensor]


class Start(NamedTuple):
    """A start from the SVD, and how good it is. There are no factors if the rank of the data is below k."""

    factors: Factors | None
    unexplained: float  # the share of the sum of squares that k singular vectors leave
    excess: float  # the share by which the error of the factors exceeds that of those singular vectors
    clear: bool  # whether they fit so nearly as well that random starts can be skipped


def random_start(key: Key, x: Tensor | Sparse, k: int) -> Factors:
    draws = random.uniform(key, (k, sum(x.shape)), dtype=torch.float64) * 2 * (x.mean() / k).sqrt()
    return draws[:, : len(x)], draws[:, len(x) :]


def svd_start(key: Key, x: Tensor | Sparse, k: int, loss: str) -> Start:
    """A start from the truncated SVD, rotated to be as little negative as possible.

    Where components are much alike, the updates would take thousands of steps to reach the span that it gives at once.
    """
    row_scales = column_scales = torch.ones(1, dtype=x.dtype, device=x.device)
    if loss == "kl":  # near a good fit it is a squared error, weighted by one over the expected values
        row_scales, column_scales = (x.mean(axis).clamp(min=TINY).sqrt() for axis in (1, 0))
        if isinstance(x, Sparse):
            x = x.scaled(1 / row_scales, 1 / column_scales)
        else:
            x = (x / row_scales[:, None]).div_(column_scales)
    svd_key, *turn_keys = random.split(key, 4)
    start = _rotated(turn_keys, rough_svd(svd_key, x, k + 1), x.norm(), k, thin=False)
    if start.factors is None or loss != "kl":
        return start
    # A multiplicative update is slow to leave zero.
    w, h = (torch.maximum(own, 1e-3 * own.mean(1, keepdim=True)) for own in start.factors)
    return start._replace(factors=(w * row_scales, h * column_scales))


def thin_starts(key: Key, x: Tensor | Sparse, k: int) -> tuple[Start, Factors | None]:
    """The start for the squared error, and one with spare components, unless a gap in the spectrum follows the k-th."""
    (svd_key, *turn_keys), more = random.split(key, 4), k + k // 2 + 1
    values, _, _ = svd = rough_svd(svd_key, x, more + 1)
    start = _rotated(turn_keys, svd, x.norm(), k, thin=True)
    if len(values) <= more or values[k - 1] > _GAP * values[k]:
        return start, None
    return start, _rotated(turn_keys, svd, x.norm(), more, thin=True).factors


def pruned(w: Tensor, h: Tensor, k: int) -> Factors:
    """The `k` components that are left if, one at a time, that is dropped which the others can best make up for."""
    grams = torch.stack([own @ own.T for own in (w, h)]).double()
    mixes = torch.eye(len(w), dtype=torch.float64, device=w.device).repeat(2, 1, 1)  # of the first rows of `w` and `h`
    while (count := mixes.shape[1]) > k:
        now = mixes @ grams @ mixes.mT
        squares = now.diagonal(0, 1, 2)
        inverses = (now + torch.diag_embed(1e-5 * squares + TINY)).inverse()
        # What is lost is the part of a row outside the span of the others, times its partner in the other factor.
        side, dropped = divmod(int((squares.flip(0) / inverses.diagonal(0, 1, 2)).argmin()), count)
        regression = -inverses[side, dropped] / inverses[side, dropped, dropped]
        mixes[1 - side] += regression[:, None] * mixes[1 - side, dropped]
        mixes = mixes[:, torch.arange(count, device=w.device) != dropped]
    return (mixes[0].to(w.dtype) @ w).relu(), (mixes[1].to(h.dtype) @ h).relu()


def filled(w: Tensor, h: Tensor) -> Factors:
    """With no entry near zero, which multiplicative updates are slow to leave."""
    return w + 3 * w.mean(1, keepdim=True), h + 3 * h.mean(1, keepdim=True)


def _rotated(keys: list[Key], svd: tuple[Tensor, Tensor, Tensor], norm: Tensor, k: int, thin: bool) -> Start:
    values, left, right = svd
    if k > len(values) or not values[k - 1] > 1e-7 * values[0]:
        return Start(None, 0, math.inf, False)
    shares, unit = values[:k] / values[0], values[0].sqrt()
    unexplained = max(float((norm / values[0]).square() - shares.square().sum()), 1e-10)
    scales = shares.sqrt()[:, None] * torch.where(left[:k].sum(1, keepdim=True) < 0, -1, 1)
    stand_out = bool((2 * values[k:] < values[k - 1]).all())
    w, h, enough = scales * left[:k], scales * right[:k], _CLOSE if stand_out else EXACT
    a, b, squares = (own.cpu().numpy() for own in (w, h, shares))
    sample, tries = (_sample(a, thin), _sample(b, thin)), []
    for key in keys if stand_out else keys[:1]:
        tries.append(_least_negative(_even_rotation(key, k), *sample, squares))
        if tries[-1][1] <= EXACT * unexplained:
            break
    turn, clipped = min(tries, key=lambda found: found[1])
    if max(a.shape[1], b.shape[1]) > _SAMPLE and clipped <= enough * unexplained:
        turn, clipped = _least_negative(turn, a, b, squares)
    w, h = (w.new_tensor(turn) @ w).relu(), torch.linalg.solve(w.new_tensor(turn).T, h).relu()
    excess, left_over = clipped / unexplained, unexplained / (unexplained + float(shares.square().sum()))
    return Start((w * unit, h * unit), left_over, excess, excess <= enough)


def _sample(factor: np.ndarray, thin: bool) -> np.ndarray:
    """At most `_SAMPLE` columns, scaled to about the same sums of squares.

    They are spaced by the golden ratio, since even steps could fall in with a period of the data. In thin data a few
    columns hold most of the squares, so there they are drawn by their size.
    """
    if (size := factor.shape[1]) <= _SAMPLE:
        return factor
    odds = np.einsum("ij,ij->j", factor, factor) if thin else np.ones(size)
    drawn = odds.cumsum().searchsorted(np.arange(_SAMPLE) * (5**0.5 - 1) / 2 % 1 * odds.sum(), side="right")
    return factor.take(drawn, 1) * np.sqrt(odds.sum() / (_SAMPLE * odds[drawn]))


def _even_rotation(key: Key, k: int) -> np.ndarray:
    """A random rotation in which every row has an equal share of the first singular vector, which is positive."""
    draws = random.normal(key, (k, k), dtype=torch.float64).cpu().numpy()
    rotation, triangle = np.linalg.qr(np.c_[np.ones(k), draws[:, 1:]])
    return rotation * np.sign(triangle[0, 0])


def _least_negative(first: np.ndarray, a: np.ndarray, b: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, float]:
    """The matrix T with the least squared error from clipping T·a and T⁻ᵀ·b at 0, by L-BFGS, and that error.

    The rows of `a` must be orthogonal, and so must those of `b`. Both have the squared lengths `squares`.
    """
    from scipy.optimize import minimize

    k, unit = len(first), 1e-20  # the solver's tolerance is relative only for values above 1

    def error_and_slope(flat: Any) -> tuple[float, Any]:
        turn = flat.reshape(k, k)
        back = np.linalg.inv(turn).T
        below_a, below_b = np.minimum(turn @ a, 0), np.minimum(back @ b, 0)
        # What is clipped from a row counts by the length of its partner in the other factor.
        lost_a, lost_b = (np.einsum("ij,ij->i", own, own)[:, None] for own in (below_a, below_b))
        size_a, size_b = ((own * own @ squares)[:, None] for own in (turn, back))
        by_turn = size_b * (below_a @ a.T) + lost_b * turn * squares
        by_back = size_a * (below_b @ b.T) + lost_a * back * squares
        error = (lost_a * size_b + lost_b * size_a).sum()
        return error / unit, 2 / unit * (by_turn - back @ by_back.T @ back).ravel()

    options = {"maxfun": 300, "ftol": 1e-4, "gtol": 0}
    found = minimize(error_and_slope, first.ravel(), jac=True, method="L-BFGS-B", options=options)
    return found.x.reshape(k, k), found.fun * unit
