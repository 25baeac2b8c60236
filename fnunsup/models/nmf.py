"""Non-negative matrix factorisation: X ≈ codes · components, with no negative entry in either.

The "frobenius" loss, ½‖X − WH‖², is minimised one component at a time (Cichocki and Phan, 2009), and
"kl", Σ x·log(x / m) − x + m with m = WH, by multiplicative updates (Lee and Seung, 2001). Both get
momentum, after Ang and Gillis (2019). The metric "loss" is per row. Params are always float64.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random
from fnunsup._numerics import float_dtype
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.models._nmf_updates import LOSSES
from fnunsup.models._shared.axes import restore
from fnunsup.models._shared.restarts import best_restart
from fnunsup.random import Key
from fnunsup.train.engine.step import unroll
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.train.stopping import plateau
from fnunsup.tree import summarized

_PATIENCE = 10  # a step that is turned down makes no progress
_HELD_OUT_UPDATES = 50


@summarized
class Params(NamedTuple):
    codes: Float[Tensor, "rows k"]
    components: Float[Tensor, "k features"]


@summarized
class KLParams(NamedTuple):
    """`Params` that were fitted with the "kl" loss. The type tells `transform` and `cost` which loss to use."""

    codes: Float[Tensor, "rows k"]
    components: Float[Tensor, "k features"]


class _Carry(NamedTuple):
    before: tuple[Tensor, Tensor]  # the factors that get momentum, a step ago
    streak: Tensor  # it grows while steps succeed, and sets the momentum
    loss: Tensor


@_columns.matched("params", "x")
def transform(params: Params | KLParams, x: Any, *, steps: int = 1000) -> Tensor:
    """The best codes of new rows, for fixed components. Under `vmap` or `grad` it takes all `steps`."""
    x = _non_negative(x, "x", params.components.shape[1])
    rows, h, key = x.double(), params.components.double(), random.key(0)
    method, start = _algorithm(len(h), _loss_of(params), learn=False), Params(_first_codes(rows, h).T, h)
    if _checks.untransformed(rows, h):
        stop = plateau("loss", "min", tol=1e-10, patience=_PATIENCE, relative=True)
        found = best_restart(
            key, method, rows, restarts=1, steps=steps, stop=stop, score=lambda own: cost(own, rows), params=start
        )
    else:
        found = unroll(key, method, rows, steps=steps, params=start)[0].params
    return found.codes.to(float_dtype(x))


def inverse_transform(params: Params | KLParams, z: Any) -> Tensor:
    """The rows that the codes `z` stand for."""
    return restore(z, 0, params.components)


@_columns.matched("params", "x")
def cost(params: Params | KLParams, x: Any) -> Tensor:
    """The loss, summed over the rows `x` that the codes belong to."""
    x = _non_negative(x, "x", params.components.shape[1])
    if len(x) != len(params.codes):
        raise ValueError(f"`x` has {len(x)} rows, but there are {len(params.codes)} codes; `transform` finds new ones")
    return LOSSES[_loss_of(params)].per_row(x.double(), params.codes.double().T, params.components.double()).sum()


def algorithm(k: int, *, loss: str = "frobenius") -> Algorithm:
    """Updates of both factors on all rows, from a random start. The loss never rises.

    Held-out rows get codes from 50 updates, so their loss is an upper bound.
    """
    _checks.choice("loss", loss, LOSSES)
    return _algorithm(_checks.count("k", k), loss, learn=True)


@_columns.fitted_on("x")
def fit(
    key: Key, x: Any, k: int, *, loss: str = "frobenius", restarts: int = 4, steps: int = 2000, tol: float = 1e-6
) -> Params | KLParams:
    """The best of all restarts, with components of unit length, ordered by the length of their codes."""
    x = _non_negative(x, "x").detach().double()
    stop = plateau("loss", "min", tol=tol, patience=_PATIENCE, relative=True)
    best = best_restart(
        key, algorithm(k, loss=loss), x, restarts=restarts, steps=steps, stop=stop, score=lambda own: cost(own, x)
    )
    lengths = best.components.norm(dim=1)
    codes, components = best.codes * lengths, best.components / torch.where(lengths > 0, lengths, 1)[:, None]
    order = codes.norm(dim=0).argsort(descending=True, stable=True)
    return type(best)(codes[:, order], components[order])


def _algorithm(k: int, loss: str, *, learn: bool) -> Algorithm:
    rule, kind = LOSSES[loss], KLParams if loss == "kl" else Params
    push_codes = loss == "kl" or not learn  # coordinate descent on the codes keeps up with the components unaided

    def factors(w: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return w if push_codes else w[:0], h

    def init(key: Key, data: Tensor, params: Any = None) -> State:
        x = _non_negative(data, "data").double()
        check_room(3 * k**2 + 6 * k * sum(x.shape), x.device, f"NMF with {k:,} components", "lower `k`")
        if params is None:
            draws = random.uniform(key, (k, sum(x.shape)), dtype=torch.float64) * 2 * (x.mean() / k).sqrt()
            params = draws[:, : len(x)].T, draws[:, len(x) :]
        codes, h = (_non_negative(factor, "params").double() for factor in params)
        if (codes.shape, h.shape) != ((len(x), k), (k, x.shape[1])):
            raise ValueError(f"`params` must have codes of shape {(len(x), k)} and components of {(k, x.shape[1])}")
        w = codes.T.contiguous()
        return State(kind(w.T, h), _Carry(factors(w, h), x.new_zeros(()), x.new_full((), 1e300)))

    def step(key: Key, state: State, batch: Tensor) -> tuple[State, Info]:
        (codes, h), carry, x = state.params, state.carry, batch.double()
        _checks.all_rows(len(x), len(codes))
        w, momentum = codes.T, carry.streak / (carry.streak + 3)
        new_h = rule.ahead(carry.before[1], h, momentum) if learn else h
        new_w = rule.codes(x, rule.ahead(carry.before[0], w, momentum) if push_codes else w, new_h)
        new_h, total = rule.components(x, new_w, new_h) if learn else (h, rule.per_row(x, new_w, h).sum())
        # A step that overshoots is turned down, and the next has no momentum. NaN passes, to be noticed.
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


def _first_codes(x: Tensor, h: Tensor) -> Float[Tensor, "k rows"]:
    """Least squares, kept above zero. It is the answer already where that constraint does not bind."""
    lengths = h.norm(dim=1, keepdim=True)
    lengths = torch.where(lengths > 0, lengths, 1)
    unit = h / lengths
    ridge = 1e-12 * torch.eye(len(h), dtype=h.dtype, device=h.device)
    w = torch.linalg.solve_ex(unit @ unit.T + ridge, unit @ x.T).result
    size = x.norm(dim=1)  # no code of a unit component is much above it
    return torch.where(w > 0, torch.minimum(w, size), 0.01 * size / len(h)) / lengths


def _loss_of(params: Params | KLParams) -> str:
    return "kl" if isinstance(params, KLParams) else "frobenius"


def _non_negative(x: Any, name: str, features: int | None = None) -> Tensor:
    x = as_matrix(x, name, features=features)
    if x.dtype.is_signed and _checks.readable() and (lowest := _checks.plain(x).min()) < 0:
        raise ValueError(f"`{name}` has negative values, down to {lowest:g}; shift or clip them, or use PCA")
    return x
