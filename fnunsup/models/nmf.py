"""Non-negative matrix factorisation: X ≈ WH, with no negative entry in the codes W or the components H.

The "frobenius" loss, ½‖X − WH‖², is minimised one component at a time (Cichocki and Phan, 2009), and
"kl", Σ x·log(x / m) − x + m with m = WH, by multiplicative updates (Lee and Seung, 2001). Both get
momentum, after Ang and Gillis (2019). The metric "loss" is per row. Params are always float64.

>>> x = torch.tensor([[3.0, 4.0], [6.0, 8.0]])
>>> params = fit(random.key(0), x, 1)
>>> transform(params, torch.tensor([[9.0, 12.0]])).round()
tensor([[15.]])
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, _distances, random
from fnunsup._numerics import float_dtype
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.models._shared.axes import restore
from fnunsup.models._shared.restarts import Heat, all_restarts, best_of, best_restart, in_one_order, refuse_transforms
from fnunsup.models._shared.spectra import rough_svd
from fnunsup.random import Key
from fnunsup.train.engine.step import unroll
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

_PATIENCE = 10  # steps without progress before a run stops, since a rejected step makes none
_HELD_OUT_UPDATES = 50
_SWEEP_BLOCK = 8  # components that coordinate descent updates between two matrix products
# Frobenius runs have none, because they change places until shortly before they end.
_KL_HEATS = [Heat(100, keep=3), Heat(100, keep=1)]
_LARGE = 1 << 14  # entries, from which heats pay
_EXACT = 1e-7  # the share by which a start may exceed the error of the SVD, and still count as a global minimum
_TINY = 1e-150  # its square is still a normal number


@summarized
class Params(NamedTuple):
    """One non-negative code for each training row and component, and the components."""

    codes: Float[Tensor, "rows k"]
    components: Float[Tensor, "k features"]


@summarized
class KLParams(NamedTuple):
    """`Params` that were fitted with the "kl" loss. The type tells `transform` and `cost` which loss to use."""

    codes: Float[Tensor, "rows k"]
    components: Float[Tensor, "k features"]


@_columns.matched("params", "x")
def cost(params: Params | KLParams, x: Any) -> Tensor:
    """The loss of the params, summed over the rows.

    Args:
        x: The rows that `params.codes` belong to.
    """
    x = _non_negative(x, "x", params.components.shape[1])
    if len(x) != len(params.codes):
        raise ValueError(f"`x` has {len(x)} rows, but there are {len(params.codes)} codes; `transform` finds new ones")
    return _LOSSES[_loss_of(params)].per_row(x.double(), params.codes.double().T, params.components.double()).sum()


@_columns.matched("params", "x")
def transform(params: Params | KLParams, x: Any, *, steps: int = 1000) -> Tensor:
    """The best codes of new rows, for fixed components.

    Args:
        x: Non-negative rows, [rows, features].
        steps: The most updates of the codes. Under `vmap` or `grad`, all of them are taken.
    """
    x = _non_negative(x, "x", params.components.shape[1])
    rows, h, key = x.double(), _non_negative(params.components, "params").to(x.device).double(), random.key(0)
    method, start = _algorithm(len(h), _loss_of(params), learn=False), Params(_first_codes(rows, h).T, h)
    if _checks.untransformed(rows, h):
        stop = plateau("loss", "min", tol=1e-10, patience=_PATIENCE, relative=True)
        if _loss_of(params) == "frobenius" and h.shape[1] > 2 * len(h):
            rows, h = _in_span(rows, h)
        start = start._replace(components=h)
        found = best_restart(key, method, rows, restarts=1, steps=steps, stop=stop, score="loss", params=start)
    else:
        found = unroll(key, method, rows, steps=steps, params=start)[0].params
    return found.codes.to(float_dtype(x))


def inverse_transform(params: Params | KLParams, z: Any) -> Tensor:
    """The rows that codes stand for.

    Args:
        z: Codes, [rows, k].
    """
    return restore(z, 0, params.components)


def algorithm(k: int, *, loss: str = "frobenius") -> Algorithm:
    """Updates of both factors on all rows, from a random start. The loss never rises.

    Held-out rows get codes from 50 updates, so their loss is an upper bound.

    Args:
        k: The number of components.
        loss: "frobenius", or "kl" for counts.

    >>> import fnunsup as fu
    >>> run = fu.fit(fu.random.key(0), algorithm(2), torch.eye(3), steps=20, progress=False)
    >>> round(float(cost(run.params, torch.eye(3))), 2)
    0.5
    """
    _checks.choice("loss", loss, _LOSSES)
    return _algorithm(_checks.count("k", k), loss, learn=True)


def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    loss: str = "frobenius",
    restarts: int = 4,
    init: Params | KLParams | list[Params | KLParams] | None = None,
    steps: int = 2000,
    tol: float = 1e-6,
) -> Params | KLParams:
    """The best of all restarts, with components of unit length, ordered by the length of their codes.

    With "kl" on larger data, the restarts that lag behind are dropped. Starts from `init` never are.

    Args:
        x: Non-negative rows, [rows, features].
        k: The number of components.
        loss: "frobenius", or "kl" for counts. It need not be the loss that `init` was fitted with.
        restarts: The number of random starts, beside one from a truncated SVD. They are skipped if that SVD has a
            rotation with no negative entry, or with few and its k components stand out from the rest.
        init: Where to start, in place of the restarts: `Params` with a code for each row of `x`, or a list of them.
        steps: The most steps of a run.
        tol: A run has converged when ten steps in a row lower the loss by no more than this share. Two are
            enough from a start that fits as well as the SVD.

    >>> fit(random.key(0), torch.tensor([[3.0, 4.0], [6.0, 8.0]]), 1).components
    tensor([[0.6000, 0.8000]], dtype=torch.float64)
    """
    x, given, names = in_one_order(x, init)
    x, method = _non_negative(x, "x").detach().double(), algorithm(k, loss=loss)
    stop = plateau("loss", "min", tol=tol, patience=_PATIENCE, relative=True)
    options: dict[str, Any] = {"restarts": _checks.count("restarts", restarts), "steps": steps, "stop": stop}
    starts: list[Any]
    if init is not None:
        starts = [_given_start(own, x, k) for own in (given if isinstance(given, list) and given else [given])]
    else:
        start, excess, clear = _svd_start(key, x, k, loss)
        starts = [start] if clear else [None] * restarts + [start] * bool(start)
        options["heats"] = _KL_HEATS if loss == "kl" and x.numel() >= _LARGE else []
        rough = x.numel() >= _LOSSES[loss].rough_from and _distances.exact_products(x.device)
        if excess <= _EXACT and loss == "frobenius":  # only the SVD's own error is left, which falls quickly
            options["stop"] = stop._replace(patience=2)
        elif rough and not (clear and loss == "frobenius"):  # that takes few steps
            starts = [_rough_fit(key, x, k, loss, starts, **options)]
    best = best_restart(key, method, x, starts=starts, score=lambda own: cost(own, x), **options)
    lengths = best.components.norm(dim=1)
    codes, components = best.codes * lengths, best.components / torch.where(lengths > 0, lengths, 1)[:, None]
    order = codes.norm(dim=0).argsort(descending=True, stable=True)
    return _columns.named(type(best)(codes[:, order], components[order]), names)


class _Carry(NamedTuple):
    before: tuple[Tensor, Tensor]  # the factors that get momentum, a step ago
    streak: Tensor  # the number of accepted steps in a row, which sets the momentum
    loss: Tensor


def _rough_fit(key: Key, x: Tensor, k: int, loss: str, starts: list[Any], **options: Any) -> Params:
    """The best restart, as far as float32 products can take it. Steps in float64 then finish it."""
    unit = x.mean().clamp(min=_TINY).sqrt()  # of each factor, so that nothing overflows
    starts = [start and Params(*(factor / unit for factor in start)) for start in starts]
    method, x = _algorithm(k, loss, learn=True, dtype=torch.float32), (x / unit.square()).float()
    runs = all_restarts(key, method, x, starts=starts, **options)
    return Params(*(factor * unit for factor in best_of(runs, "loss", "min").params))


def _algorithm(k: int, loss: str, *, learn: bool, dtype: torch.dtype = torch.float64) -> Algorithm:
    """With `learn` off, it updates only the codes, of checked input. `dtype` is that of the products with the data."""
    rule, kind = _LOSSES[loss], KLParams if loss == "kl" else Params
    # Coordinate descent on the codes keeps up with the components without momentum of its own.
    push_codes = loss == "kl" or not learn

    def factors(w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return w if push_codes else w[:0], h

    def init(key: Key, data: Tensor, params: Any = None) -> State:
        x = (_non_negative(data, "data") if learn else data).to(dtype)
        _check_room(x, k)
        if params is None:
            draws = random.uniform(key, (k, sum(x.shape)), dtype=torch.float64) * 2 * (x.mean() / k).sqrt()
            params = draws[:, : len(x)].T, draws[:, len(x) :]
        codes, h = _checked_start(params, x, k, "params") if learn else params
        w = codes.T.contiguous()
        return State(kind(w.T, h), _Carry(factors(w, h), w.new_zeros(()), w.new_full((), 1e300)))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (codes, h), carry, x = state.params, state.carry, batch.to(dtype)
        _checks.all_rows(len(x), len(codes))
        w, momentum = codes.T, carry.streak / (carry.streak + 3)
        new_h = rule.ahead(carry.before[1], h, momentum) if learn else h
        new_w = rule.codes(x, rule.ahead(carry.before[0], w, momentum) if push_codes else w, new_h)
        new_h, total = rule.components(x, new_w, new_h) if learn else (h, rule.per_row(x, new_w, h).sum())
        # A step that overshoots is rejected, and the next has no momentum. NaN is kept, so that the run fails.
        worse = total > carry.loss
        new_w, new_h = new_w.lerp(w, worse.double()), new_h.lerp(h, worse.double())  # a faster `where`
        total = torch.where(worse, carry.loss, total)
        carry = _Carry(factors(w, h), torch.where(worse, 0, carry.streak + 1), total)
        return State(kind(new_w.T, new_h), carry), {"loss": total / len(x)}

    def evaluate(params: Any, key: Key, data: Tensor) -> Info:
        x, h = _non_negative(data, "held_out").double(), params.components
        w = _first_codes(x, h)
        for _ in range(_HELD_OUT_UPDATES):
            w = rule.codes(x, w, h)
        return {"loss": rule.per_row(x, w, h)}

    return Algorithm(init, step, evaluate, _describe.call("nmf", k, loss=loss))


def _check_room(x: Tensor, k: int) -> None:
    check_room(3 * k**2 + 6 * k * sum(x.shape), x.device, f"NMF with {k:,} components", "lower `k`")


def _checked_start(params: Any, x: Tensor, k: int, name: str) -> Params:
    codes, h = (_non_negative(factor, name).to(x.device, torch.float64) for factor in params)
    if (codes.shape, h.shape) != ((len(x), k), (k, x.shape[1])):
        other_rows = f"; for other rows, pass {name}._replace(codes=nmf.transform({name}, x))"
        raise ValueError(
            f"`{name}` must have codes of shape {(len(x), k)} and components of {(k, x.shape[1])}, not "
            f"{tuple(codes.shape)} and {tuple(h.shape)}{other_rows if h.shape == (k, x.shape[1]) else ''}"
        )
    return Params(codes, h)


def _given_start(init: Any, x: Tensor, k: int) -> Params:
    if not isinstance(init, KLParams):
        _checks.params_of("nmf", init, Params, "init")
    start = _checked_start(init, x, k, "init")
    if x.any() and not (start.codes.any() or start.components.any()):
        raise ValueError("`init` is all zero, and no update can leave that; pass positive factors, or leave it out")
    return start


def _first_codes(x: Tensor, h: Tensor) -> Float[Tensor, "k rows"]:
    """Least-squares codes, kept above zero. They are already the answer where that constraint does not bind."""
    lengths = h.norm(dim=1, keepdim=True)
    lengths = torch.where(lengths > 0, lengths, 1)
    unit = h / lengths
    ridge = 1e-12 * torch.eye(len(h), dtype=h.dtype, device=h.device)
    w = torch.linalg.solve_ex(unit @ unit.T + ridge, unit @ x.T).result
    size = x.norm(dim=1)  # no code of a unit component is much above it
    return torch.where(w > 0, torch.minimum(w, size), 0.01 * size / len(h)) / lengths


def _in_span(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Both in k coordinates that span the components, and one for all the rest. Every code keeps its squared error."""
    basis, triangle = torch.linalg.qr(h.T)
    inside = x @ basis
    outside = (x.norm(dim=1).square() - inside.square().sum(1)).clamp(min=0).sqrt()
    return torch.column_stack([inside, outside]), torch.nn.functional.pad(triangle.T, (0, 1))


def _loss_of(params: Params | KLParams) -> str:
    return "kl" if isinstance(params, KLParams) else "frobenius"


def _non_negative(x: Any, name: str, features: int | None = None) -> Tensor:
    x = as_matrix(x, name, features=features)
    if x.dtype.is_signed and _checks.readable() and (lowest := _checks.plain(x).min()) < 0:
        raise ValueError(f"`{name}` has negative values, down to {lowest:g}; shift or clip them, or use PCA")
    return x


def _svd_start(key: Key, x: Tensor, k: int, loss: str) -> tuple[Params | None, float, bool]:
    """A start from the SVD, the share by which its error exceeds the SVD's, and whether others have nothing to find.

    Where components are much alike, the updates would take thousands of steps to reach the span that it gives at once.
    """
    refuse_transforms((key, x))
    _check_room(x, k)
    svd_key, *turn_keys = random.split(random.checked(key).to(x.device), 4)
    row_scales = column_scales = x.new_ones(1)
    if loss == "kl":  # near a good fit it is a squared error, weighted by one over the expected values
        row_scales, column_scales = (x.mean(axis).clamp(min=_TINY).sqrt() for axis in (1, 0))
        x = (x / row_scales[:, None]).div_(column_scales)
    values, left, right = rough_svd(svd_key, x, k + 1)
    if k > len(values) or not values[k - 1] > 1e-7 * values[0]:
        return None, math.inf, False
    shares, unit = values[:k] / values[0], values[0].sqrt()
    unexplained = max(float((x.norm() / values[0]).square() - shares.square().sum()), 1e-10)
    scales, tries = shares.sqrt()[:, None] * torch.where(left[:k].sum(1, keepdim=True) < 0, -1, 1), []
    stand_out = bool((2 * values[k:] < values[k - 1]).all())
    for turn_key in turn_keys if stand_out else turn_keys[:1]:
        tries.append(_least_negative(turn_key, scales * left[:k], scales * right[:k]))
        if tries[-1][2] <= _EXACT * unexplained:
            break
    w, h, clipped = min(tries, key=lambda found: found[2])
    if loss == "kl":  # a multiplicative update is slow to leave zero
        w, h = (torch.maximum(own, 1e-3 * own.mean(1, keepdim=True)) for own in (w, h))
    excess = clipped / unexplained
    return (
        Params((w * row_scales).T * unit, h * column_scales * unit),
        excess,
        excess <= (0.05 if stand_out else _EXACT),
    )


def _least_negative(key: Key, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, float]:
    """T·w and T⁻ᵀ·h, which have the same product, clipped at 0, and the squared error that the clipping causes.

    L-BFGS finds the matrix T that makes that error least. The rows of `w` must be orthogonal, and so must those of `h`,
    with the same lengths.
    """
    from scipy.optimize import minimize

    k, a, b = len(w), w.cpu().numpy(), h.cpu().numpy()
    squares, unit = np.square(a).sum(1), 1e-20  # the solver's tolerance is relative only for values above 1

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

    # A random rotation in which every row has an equal share of the first singular vector, which is positive.
    draws = random.normal(key, (k, k), dtype=torch.float64).cpu().numpy()
    rotation, triangle = np.linalg.qr(np.c_[np.ones(k), draws[:, 1:]])
    options = {"maxfun": 300, "ftol": 1e-4, "gtol": 0}
    first = (rotation * np.sign(triangle[0, 0])).ravel()
    found = minimize(error_and_slope, first, jac=True, method="L-BFGS-B", options=options)
    turn = w.new_tensor(found.x).view(k, k)
    return (turn @ w).relu(), torch.linalg.solve(turn.T, h).relu(), found.fun * unit


# The two losses, and updates that never raise them. Both factors are float64 and have their components first:
# `w` is Wᵀ, [k, rows], and `h` is H, [k, features]. Products with `x` are taken in its dtype.


class _Loss(NamedTuple):
    codes: Callable[[Tensor, Tensor, Tensor], Tensor]  # (x, w, h) -> a better w
    components: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # -> a better h, and the total loss then
    per_row: Callable[[Tensor, Tensor, Tensor], Tensor]
    ahead: Callable[[Tensor, Tensor, Tensor], Tensor]  # (before, now, momentum) -> where the next update starts
    rough_from: int  # entries, from which `_rough_fit` pays


def _times(factor: Tensor, x: Tensor) -> Tensor:
    return (factor.to(x.dtype) @ x).double()


def _frobenius(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    return 0.5 * (x - w.T @ h).square().sum(1)


def _frobenius_codes(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    gram = h @ h.T
    return _coordinate_sweep(w, gram, _times(h / _divisors(gram), x.T))


def _frobenius_components(x: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    gram, products = w @ w.T, _times(w, x)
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


def _kl(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    w, h = _positive(w), _positive(h)
    fixed = (x * (x.clamp(min=_TINY).log() - 1)).sum(1)
    return (fixed - (x * (w.T @ h).log()).sum(1) + h.sum(1) @ w).clamp(min=0)


def _kl_codes(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    w, h = _positive(w), _positive(h)
    return _positive(w * _times(h, (x / _model(x, w, h)).T) / h.sum(1, keepdim=True), x.dtype)


def _kl_components(x: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    h = _positive(h)
    h = _positive(h * _times(w, x / _model(x, w, h)) / w.sum(1, keepdim=True), x.dtype)
    if x.dtype == torch.float64:
        return h, _kl(x, w, h).sum()
    model = _model(x, w, h)
    errors = x - model  # in terms of which float32 keeps its digits, however good the fit
    terms = (errors / model).clamp_min_(1e-7 - 1).log1p_().mul_(x).sub_(errors)
    return h, terms.sum(1).double().sum().clamp(min=0)


def _model(x: Tensor, w: Tensor, h: Tensor) -> Tensor:
    """WH in the dtype of `x`."""
    if x.dtype == torch.float32:  # in which it must not underflow
        w, h = w.float().clamp(min=1e-15), h.float().clamp(min=1e-15)
    return w.T @ h


def _kl_ahead(before: Tensor, now: Tensor, momentum: Tensor) -> Tensor:
    return now * (_positive(now) / _positive(before)).clamp(0.5, 2) ** momentum


def _positive(factor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The factor with a floor, because a multiplicative update can never leave zero and is slow on denormal numbers.

    A rough fit has a higher floor, from which an entry takes fewer steps to come back.
    """
    return torch.maximum(factor, (1e-16 if dtype == torch.float64 else 1e-6) * factor.amax(0, keepdim=True) + _TINY)


_LOSSES = {
    "frobenius": _Loss(_frobenius_codes, _frobenius_components, _frobenius, _frobenius_ahead, 1 << 18),
    "kl": _Loss(_kl_codes, _kl_components, _kl, _kl_ahead, 1 << 12),
}
