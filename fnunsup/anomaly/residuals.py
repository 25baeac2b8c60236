"""Residuals: what each sensor's own past does not predict.

With u = x − mean, the residual is r[t] = (u[t] − Σₖ wₖ·u[t − k]) / scale, by least squares for each sensor.
A lasting shift reaches r times 1 − Σw. A sensor that drifts in training gets Σw ≈ 1, so mostly its changes count.
A steady one gets w ≈ 0, so its level counts, and so does any drift that starts later.

>>> x = torch.tensor([[1.0], [-1.0], [1.0], [-1.0], [1.0], [1.0], [-1.0], [-1.0]])
>>> transform(fit(x), x).shape
torch.Size([8, 1])
"""

import math
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import float_dtype
from fnunsup.anomaly import _lags, _series
from fnunsup.data import as_matrix, standardize
from fnunsup.tree import summarized


@summarized
class Params(NamedTuple):
    mean: Float[Tensor, " sensors"]
    weights: Float[Tensor, "order sensors"]
    scale: Float[Tensor, " sensors"]


@_columns.fitted_on("x")
def fit(x: Any, order: int = 1, *, segments: Any = None) -> Params:
    """An autoregression on the last `order` rows, which never reach into another of the `segments`."""
    x, order = as_matrix(x), _checks.count("order", order)
    (mean, spread), (rows, age) = standardize.fit(x), _timeline(segments, x)
    u, now = (x[rows].double() - mean) / spread, (age >= order).nonzero()[:, 0]
    if len(now) < 2 * order + 2:
        raise ValueError(
            f"only {len(now)} rows of `x` have {order} before them in their segment, but `order`={order} "
            f"needs {2 * order + 2}; pass more rows, or lower `order`"
        )
    past = torch.stack([u[now - lag] for lag in range(1, order + 1)])
    gram, target = torch.einsum("ins,jns->sij", past, past), torch.einsum("ins,ns->si", past, u[now])
    weights = torch.einsum("sij,sj->is", torch.linalg.pinv(gram, hermitian=True), target)
    scale = (u[now] - (past * weights[:, None]).sum(0)).square().mean(0).sqrt()
    # A sensor that is constant, or predicted exactly, would have its rounding scaled up to a signal.
    return Params(mean, weights, spread * torch.where(scale > 1e-6, scale, 1))


@_columns.matched("params", "x")
def transform(params: Params, x: Any, *, length: int = 1, clip: float = math.inf, segments: Any = None) -> Tensor:
    """Σr / √n over the last n ≤ `length` rows of the segment, with each r limited to ±`clip`.

    That has variance 1 on white noise for any n, and grows with √n under a lasting shift. Clipping keeps a
    spike, or a fault that has ended, from filling the sum. A segment's first row has no past, so its r is 0.
    """
    x, length = as_matrix(x, features=len(params.mean)), _checks.count("length", length)
    _checks.within("clip", clip, 0, open_low=True)
    rows, age = _timeline(segments, x)
    r = _lags.prediction_errors(params.weights, x[rows].double() - params.mean, age[:, None]) / params.scale
    total = _lags.trailing_sums(r.clamp(-clip, clip), length, age[:, None])
    smoothed = total / (age[:, None] + 1).clamp(max=length).double().sqrt()
    return smoothed[rows.argsort()].to(float_dtype(x))


def _timeline(segments: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    rows, age = _series.timeline(segments, len(x))
    return torch.as_tensor(rows, device=x.device), torch.as_tensor(age, device=x.device)
