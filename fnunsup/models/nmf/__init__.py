"""Non-negative matrix factorisation: X ≈ WH, with no negative entry in the codes W or the components H.

The "frobenius" loss, ½‖X − WH‖², is minimised one component at a time (Cichocki and Phan, 2009), and
"kl", Σ x·log(x / m) − x + m with m = WH, by multiplicative updates (Lee and Seung, 2001). Both get
momentum, after Ang and Gillis (2019). The metric "loss" is per row. Params are always float64.

>>> x = torch.tensor([[3.0, 4.0], [6.0, 8.0]])
>>> params = fit(random.key(0), x, 1)
>>> transform(params, torch.tensor([[9.0, 12.0]])).round()
tensor([[15.]])
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import float_dtype
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.sparse import Sparse, as_rows, stored
from fnunsup.models._shared.axes import restore
from fnunsup.models._shared.restarts import in_one_order, refuse_transforms, warn_unless_converged
from fnunsup.models.nmf._codes import first_codes, least_squares
from fnunsup.models.nmf._restarts import TOL, best_factors, race
from fnunsup.models.nmf._starts import random_start
from fnunsup.models.nmf._updates import LOSSES
from fnunsup.random import Key
from fnunsup.train.engine.step import unroll
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import summarized

_HELD_OUT_UPDATES = 50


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
        x: The rows that `params.codes` belong to, dense or sparse.
    """
    x = _non_negative(x, "x", params.components.shape[1], sparse=True)
    if len(x) != len(params.codes):
        raise ValueError(f"`x` has {len(x)} rows, but there are {len(params.codes)} codes; `transform` finds new ones")
    return LOSSES[_loss_of(params)].per_row(x.double(), params.codes.double().T, params.components.double()).sum()


@_columns.matched("params", "x")
def transform(params: Params | KLParams, x: Any, *, steps: int = 1000) -> Tensor:
    """The best codes of new rows, for fixed components.

    Args:
        x: Non-negative rows, [rows, features], dense or sparse.
        steps: The most updates of the codes. Under `vmap` or `grad`, all of them are taken.
    """
    x = _non_negative(x, "x", params.components.shape[1], sparse=True)
    h, steps = _non_negative(params.components, "params").to(x.device).double(), _checks.count("steps", steps)
    loss, direct = _loss_of(params), _checks.untransformed(stored(x), h)
    if isinstance(x, Sparse) and not direct:
        raise ValueError("`x` is sparse, and its codes cannot be found under vmap or grad; pass dense rows")
    if direct and loss == "frobenius":
        return least_squares(x, h, steps)
    rows, key = x.double(), random.key(0, device=x.device)
    if direct:
        run = race(key, rows, len(h), loss, [(first_codes(rows, h), h)], steps=steps, tol=1e-10, learn=False)
        warn_unless_converged(run)
        return run.params[0].T.to(float_dtype(x))
    method, start = _algorithm(len(h), loss, learn=False), Params(first_codes(rows, h).T, h)
    return unroll(key, method, rows, steps=steps, params=start)[0].params.codes.to(float_dtype(x))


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
    _checks.choice("loss", loss, LOSSES)
    return _algorithm(_checks.count("k", k), loss, learn=True)


def fit(
    key: Key,
    x: Any,
    k: int,
    *,
    loss: str = "frobenius",
    restarts: int | None = None,
    init: Params | KLParams | list[Params | KLParams] | None = None,
    steps: int = 2000,
    tol: float | None = None,
) -> Params | KLParams:
    """The best of all restarts, with components of unit length, ordered by the length of their codes.

    A restart is dropped if it is too slow to catch up, or follows a better one. Starts from `init` never are.
    Data is called thin below if it is large and at least nine tenths zeros, as text is, however it is stored.

    Args:
        x: Non-negative rows, [rows, features], dense or sparse.
        k: The number of components.
        loss: "frobenius", or "kl" for counts. It need not be the loss that `init` was fitted with.
        restarts: The number of random starts, beside one from a truncated SVD. They are skipped if that SVD has a
            rotation with no negative entry, or with few and its k components stand out from the rest, or if
            its run fits as well as the SVD. The default is 4. Thin data gets none, but a start with spare components.
        init: Where to start, in place of the restarts: `Params` with a code for each row of `x`, or a list of them.
        steps: The most steps of a run.
        tol: A run has converged when ten steps in a row lower the loss by no more than this share. Two are
            enough from a start that fits as well as the SVD. The default is 1e-6, or 1e-4 for "kl" on thin data.

    >>> fit(random.key(0), torch.tensor([[3.0, 4.0], [6.0, 8.0]]), 1).components
    tensor([[0.6000, 0.8000]], dtype=torch.float64)
    """
    x, given, names = in_one_order(x, init)
    x = _non_negative(x, "x", sparse=True).double()
    x = x if isinstance(x, Sparse) else x.detach()
    refuse_transforms((key, stored(x)))
    _checks.choice("loss", loss, LOSSES)
    key, k, steps = random.checked(key).to(x.device), _checks.count("k", k), _checks.count("steps", steps)
    restarts = None if restarts is None else _checks.count("restarts", restarts)
    _check_room(x, k)
    if init is not None:
        starts = [_given_start(own, x, k) for own in (given if isinstance(given, list) and given else [given])]
        tol = TOL if tol is None else tol
        runs = [race(key, x, k, loss, [(codes.T, h)], steps=steps, tol=tol) for codes, h in starts]
        run = min(runs, key=lambda run: float(LOSSES[loss].per_row(x, *run.params).sum()))
        warn_unless_converged(run)
        w, h = run.params
    else:
        w, h = best_factors(key, x, k, loss, restarts, steps, tol)
    best = (KLParams if loss == "kl" else Params)(w.T, h)
    lengths = best.components.norm(dim=1)
    codes, components = best.codes * lengths, best.components / torch.where(lengths > 0, lengths, 1)[:, None]
    order = codes.norm(dim=0).argsort(descending=True, stable=True)
    return _columns.named(type(best)(codes[:, order], components[order]), names)


class _Carry(NamedTuple):
    before: tuple[Tensor, Tensor]  # the factors that get momentum, a step ago
    streak: Tensor  # the number of accepted steps in a row, which sets the momentum
    loss: Tensor


def _algorithm(k: int, loss: str, *, learn: bool) -> Algorithm:
    """With `learn` off, it updates only the codes, of checked input."""
    rule, kind = LOSSES[loss], KLParams if loss == "kl" else Params
    # Coordinate descent on the codes keeps up with the components without momentum of its own.
    push_codes = loss == "kl" or not learn

    def factors(w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return w if push_codes else w[:0], h

    def init(key: Key, data: Tensor, params: Any = None) -> State:
        x = (_non_negative(data, "data") if learn else data).to(torch.float64)
        _check_room(x, k)
        if params is None:
            w, h = random_start(key, x, k)
            params = w.T, h
        codes, h = _checked_start(params, x, k, "params") if learn else params
        w = codes.T.contiguous()
        return State(kind(w.T, h), _Carry(factors(w, h), w.new_zeros(()), w.new_full((), 1e300)))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (codes, h), carry, x = state.params, state.carry, batch.to(torch.float64)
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
        w = first_codes(x, h)
        for _ in range(_HELD_OUT_UPDATES):
            w = rule.codes(x, w, h)
        return {"loss": rule.per_row(x, w, h)}

    return Algorithm(init, step, evaluate, _describe.call("nmf", k, loss=loss))


def _check_room(x: Tensor | Sparse, k: int) -> None:
    check_room(3 * k**2 + 6 * k * sum(x.shape), x.device, f"NMF with {k:,} components", "lower `k`")


def _checked_start(params: Any, x: Tensor | Sparse, k: int, name: str) -> Params:
    codes, h = (_non_negative(factor, name).to(x.device, torch.float64) for factor in params)
    if (codes.shape, h.shape) != ((len(x), k), (k, x.shape[1])):
        other_rows = f"; for other rows, pass {name}._replace(codes=nmf.transform({name}, x))"
        raise ValueError(
            f"`{name}` must have codes of shape {(len(x), k)} and components of {(k, x.shape[1])}, not "
            f"{tuple(codes.shape)} and {tuple(h.shape)}{other_rows if h.shape == (k, x.shape[1]) else ''}"
        )
    return Params(codes, h)


def _given_start(init: Any, x: Tensor | Sparse, k: int) -> Params:
    if not isinstance(init, KLParams):
        _checks.params_of("nmf", init, Params, "init")
    start = _checked_start(init, x, k, "init")
    if x.norm() and not (start.codes.any() or start.components.any()):
        raise ValueError("`init` is all zero, and no update can leave that; pass positive factors, or leave it out")
    return start


def _loss_of(params: Params | KLParams) -> str:
    return "kl" if isinstance(params, KLParams) else "frobenius"


def _non_negative(x: Any, name: str, features: int | None = None, *, sparse: bool = False) -> Any:
    x = (as_rows if sparse else as_matrix)(x, name, features=features)
    values = stored(x)
    if x.dtype.is_signed and len(values) and _checks.readable() and (lowest := _checks.plain(values).min()) < 0:
        raise ValueError(f"`{name}` has negative values, down to {lowest:g}; shift or clip them, or use PCA")
    return x
