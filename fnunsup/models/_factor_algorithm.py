"""Factor analysis as an `Algorithm`: accelerated EM on a summary of the data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, _columns, _describe, random, tree
from fnunsup._numerics import Scalar, cholesky, concatenated, numeric, row_blocks
from fnunsup._sizes import check_room
from fnunsup.data.arrays import as_matrix, to_tensor, with_columns
from fnunsup.models._factor_em import Complete, Incomplete, Params, Posterior, posterior
from fnunsup.random import Key
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree

FLOOR = 1e-6
_LEAPS = (0.0, 0.4, 1.2, 4.0)  # how far to go on, in multiples of the last two steps' movement


def masked(x: Any) -> Tree:
    """`x`, with NaN for a missing value, as finite data for `fu.fit` and `fu.sweep`: "values" and "observed"."""
    if isinstance(x, dict):
        if set(x) != {"values", "observed"}:
            raise ValueError(f"data with gaps must come from factor_analysis.masked(x), not have the keys {list(x)}")
        values, observed = as_matrix(x["values"], "values"), as_matrix(x["observed"], "observed")
        _checks.same_shape(values=values, observed=observed)
        return {"values": values, "observed": observed.bool()}
    table, x = x, to_tensor(np.ma.filled(x.astype(np.float64), np.nan) if np.ma.isMaskedArray(x) else x, "x")
    gaps = x.isnan()
    values = as_matrix(x.masked_fill(gaps, 0) if x.is_floating_point() else x)
    return {
        name: with_columns(own, _columns.names_of(table)) for name, own in (("values", values), ("observed", ~gaps))
    }


def as_data(x: Any) -> Tree:
    """A checked matrix, or the result of `masked` if values are missing."""
    if not isinstance(x, dict) and not np.ma.isMaskedArray(x):
        x = to_tensor(x, "x")
        if _checks.readable() and not _checks.plain(x).isnan().any():
            return as_matrix(x)
    return masked(x)


def values_of(data: Tree) -> Tensor:
    return data["values"] if isinstance(data, dict) else data


def infer(params: Params, data: Tree, read: Callable[[Posterior], Tensor]) -> Tensor:
    """`read(posterior)` for all rows, a block at a time."""
    _checks.params_of("factor_analysis", params, Params)
    params, values = tree.map(Tensor.double, params), values_of(data)
    if values.shape[1] != len(params.mean):
        raise ValueError(f"`x` has {values.shape[1]} features, but the model has {len(params.mean)}")
    if isinstance(data, dict):
        blocks = Incomplete(values, data["observed"], values[:, 0]).blocks(params.loadings.shape[1])
        return concatenated((read(block.infer(params)) for block in blocks), len(values))
    return concatenated(
        (read(posterior(params, block.double() - params.mean)) for block in row_blocks(values)), len(values)
    )


def algorithm(k: int, *, noise: str = "diagonal", floor: Scalar = FLOOR, resample: bool = False) -> Algorithm:
    """EM on a matrix, or on `masked(x)`. The metric "log_likelihood" is per row, and never falls.

    Plain EM crawls where a noise variance is small. So a step takes the most likely of the
    parameter-expanded EM update (Liu, Rubin and Wu, 1998), the same with Fisher scoring for the noise,
    and a few extrapolations of that.

    Args:
        noise: "diagonal", or "isotropic" for probabilistic PCA.
        floor: The least noise variance, as a share of its column's variance.
        resample: Fit a bootstrap resample of the rows, drawn from the run's key.
    """
    k = _checks.count("k", k)
    _checks.choice("noise", noise, ("diagonal", "isotropic"))
    _checks.within("floor", floor, 1e-12, 1)

    def pooled(values: Tensor, weights: Tensor) -> Tensor:
        return values if noise == "diagonal" else ((values * weights).sum() / weights.sum()).expand_as(values)

    def init(key: Key, data: Tree, params: Params | None = None) -> State:
        data = masked(data) if isinstance(data, dict) else as_matrix(data, "data")
        values, (start_key, rows_key) = values_of(data), random.split(key)
        rows, features = values.shape
        _check_size(data, k)
        counts = torch.ones(rows, dtype=torch.float64, device=values.device)
        if resample:
            counts = torch.zeros_like(counts).scatter_add(0, random.randint(rows_key, rows, 0, rows), counts)
        mean, variances, shares = known_moments(data, counts / rows)
        # A constant column borrows its scale from the others, so that its floor is above zero.
        scales = torch.where(variances > 0, variances, torch.where(variances.sum() > 0, variances.mean(), 1))
        least = floor * scales
        if noise == "isotropic":
            least = torch.maximum(least.min(), 1e-13 * scales.max()).expand_as(least)
        if params is None:
            loadings = random.normal(start_key, (features, k), dtype=torch.float64) * (variances[:, None] / k).sqrt()
            params = Params(mean, loadings, scales)
        params = Params(*tree.map(Tensor.double, params))
        if params.loadings.shape != (features, k):
            raise ValueError(f"`params` must have loadings of shape {(features, k)}, not {params.loadings.shape}")
        params = params._replace(noise_variances=pooled(params.noise_variances, shares).maximum(least))
        dtype = values.dtype if values.dtype.is_signed else torch.uint8  # torch cannot index wider unsigned ones
        carry = {"least": least, "shares": shares, "rows": values.new_empty(rows, 0, dtype=dtype)}
        if not isinstance(data, dict):
            params = params._replace(mean=mean)
        if isinstance(data, dict) or rows <= features:
            carry["weights"] = counts / rows
        else:  # no step then depends on the number of rows
            carry["root"] = _covariance_root(values, mean, counts / rows, scales)
        return State(params, carry | {"before": params})

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        params, carry = state
        _checks.all_rows(tree.rows(batch), len(carry["rows"]))
        sample: Complete | Incomplete
        if isinstance(batch, dict):
            sample = Incomplete(batch["values"], batch["observed"].bool(), carry["weights"])
        else:
            sample = Complete(
                carry["root"] if "root" in carry else (numeric(batch) - params.mean) * carry["weights"].sqrt()[:, None]
            )
        log_likelihood, safe, slope, curvature = sample.update(params)
        old, shares = params.noise_variances, carry["shares"]
        bold = safe._replace(noise_variances=old + pooled(slope / curvature.clamp(min=1e-300), curvature))
        safe = safe._replace(noise_variances=pooled(safe.noise_variances, shares))
        leaps = old.new_tensor(_LEAPS)

        def candidates(safe: Tensor, bold: Tensor, before: Tensor) -> Tensor:
            return torch.cat([safe[None], bold + leaps.view(-1, *[1] * bold.ndim) * (bold - before)])

        trials = Params(*map(candidates, safe, bold, carry["before"]))
        # A variance that drops to the floor at once can trap a factor on its column.
        lowest = torch.minimum(old / 4, safe.noise_variances).maximum(carry["least"])
        trials = trials._replace(noise_variances=trials.noise_variances.maximum(lowest))
        best = torch.func.vmap(sample.log_likelihood)(trials).nan_to_num(-torch.inf).argmax()[None]
        new = Params(*(x.index_select(0, best)[0] for x in trials))
        return State(new, carry | {"before": params}), {"log_likelihood": log_likelihood}

    def evaluate(params: Params, key: Key, data: Tree) -> Info:
        return {"log_likelihood": infer(params, data, lambda q: q.log_prob)}

    description = _describe.call("factor_analysis", k, noise=noise, floor=floor, resample=resample or None)
    return Algorithm(init, step, evaluate, description)


def known_moments(data: Tree, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and variance of each column's known values, and their total weight."""
    values = values_of(data)
    known = data["observed"] if isinstance(data, dict) else values.new_ones(1, 1, dtype=torch.bool).expand_as(values)
    # About a known value, so that a constant column has a variance of exactly zero.
    origin = values[known.byte().argmax(0), torch.arange(values.shape[1], device=values.device)].double()
    size, sums = max(1, (1 << 18) // values.shape[1]), origin.new_zeros(3, len(origin))
    for x, mask, w in zip(values.split(size), known.split(size), weights.split(size), strict=True):
        x = torch.where(mask, x.double() - origin, 0)
        sums = sums + torch.stack([w @ mask.double(), w @ x, w @ x.square()])
    shift = sums[1] / sums[0]
    return origin + shift, (sums[2] / sums[0] - shift.square()).clamp(min=0), sums[0]


def _covariance_root(x: Tensor, mean: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    size, covariance = max(256, (1 << 18) // x.shape[1]), torch.diag_embed(1e-12 * scales)  # the rank may be low
    for block, w in zip(x.split(size), weights.split(size), strict=True):
        centered = block.double() - mean
        covariance = covariance + (centered.T * w) @ centered
    return cholesky(covariance).T


def _check_size(data: Tree, k: int) -> None:
    rows, features = values_of(data).shape
    if k >= min(rows, features):
        raise ValueError(f"`k` is {k}, but must be below both the {rows} rows and the {features} features; lower it")
    what, device = f"a fit of {k:,} factors to {features:,} features", values_of(data).device
    if isinstance(data, dict):
        remedy = "lower `k`, or drop or fill in the missing values"
        check_room(6 * (features + 320) * k * k, device, f"with missing values, {what}", remedy)
    else:
        check_room(18 * min(rows, features) * features + 40 * features * k, device, what, "fit fewer rows or features")
    if isinstance(data, dict) and _checks.anywhere(unseen := ~data["observed"].any(0)):
        empty = _checks.plain(unseen).nonzero()[:, -1].unique().tolist()
        raise ValueError(f"columns {empty} of the data have no values at all; drop them")
