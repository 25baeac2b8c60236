"""How unusual each row is under a model of normal rows, and which sensors make it so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import row_blocks
from fnunsup.anomaly import _series
from fnunsup.data import as_matrix
from fnunsup.data.arrays import as_array, with_columns
from fnunsup.models import gmm, pca


class Scores(NamedTuple):
    """In float64. Higher is more unusual. A row's `shares` are at least 0 and sum to 1, or are all 0.

    Their columns are in the order that the model was fitted in.
    """

    values: Float[Tensor, " rows"]
    shares: Float[Tensor, "rows sensors"]


@_columns.matched("params", "x")
def t_squared(params: pca.Params, x: Any) -> Scores:
    """Hotelling's T² = Σ y²/λ over the components. With all of them it is the squared Mahalanobis distance.

    A component with no variance, such as a sensor that never moved, is left to `q_residual`.
    """
    components, variances = _varying(params)
    return _from_squares(params, x, components.T * variances.rsqrt() @ components)


@_columns.matched("params", "x")
def q_residual(params: pca.Params, x: Any) -> Scores:
    """Q: the squared distance from the plane of the components."""
    components, _ = _varying(params)
    identity = torch.eye(len(params.mean), dtype=torch.float64, device=components.device)
    return _from_squares(params, x, identity - components.T @ components)


@_columns.matched("params", "x")
def mixture(params: gmm.Params, x: Any) -> Scores:
    """−log p(x). The shares divide the squared Mahalanobis distance from the responsible components."""
    x = as_matrix(x, features=params.means.shape[1]).double()
    covariances = gmm.covariance_matrices(params)
    spreads = covariances.diagonal(dim1=1, dim2=2).sqrt()
    # The symmetric root of the correlations keeps each axis nearest to its sensor, whatever the units.
    values, vectors = torch.linalg.eigh(covariances / spreads[:, :, None] / spreads[:, None])
    roots = vectors * values.clamp(min=1e-15).rsqrt()[:, None] @ vectors.mT
    parts = torch.zeros_like(x)
    for weight, mean, spread, root in zip(gmm.responsibilities(params, x).T, params.means, spreads, roots, strict=True):
        parts += weight[:, None] * ((x - mean) / spread @ root).square()
    return Scores(-gmm.log_prob(params, x), _shares(parts, _columns.names_of(params)))


def reconstruction(reconstruct: Callable[[Tensor], Tensor], x: Any) -> Scores:
    """The mean squared error of `reconstruct` on rows [n, sensors] or windows [n, sensors, time], in chunks.

    A DataFrame is refused if its columns are in another order than that of the fitted model inside `reconstruct`.
    """
    names, x = _columns.names_of(x), as_array(x)
    if x.ndim < 2:
        raise ValueError(f"`x` must be [rows, sensors] or [rows, sensors, time], not {tuple(x.shape)}")
    if names:
        _check_order(reconstruct, x[:2], names)

    def errors(block: Tensor) -> Tensor:
        rebuilt = reconstruct(block).detach()
        _checks.same_shape(x=block, reconstruction=rebuilt)
        return (rebuilt.double() - block.double()).square().reshape(*block.shape[:2], -1).mean(2)

    parts, done = x.new_empty(x.shape[:2], dtype=torch.float64), 0
    for block in row_blocks(x, 1 << 18):  # a list of small results would pin the freed blocks
        parts[done : done + len(block)] = errors(block)
        done += len(block)
    return Scores(parts.mean(1), _shares(parts, names))


def at_rows(scores: Scores, last: Any, rows: int) -> Scores:
    """The scores of windows, each put at its `last` row. The other of the `rows` are NaN: they have no score."""
    last = torch.as_tensor(_series.numbers(last, "last", len(scores.values)), device=scores.values.device).long()
    if last.min() < 0 or last.max() >= _checks.count("rows", rows):
        raise ValueError(
            f"`last` must hold row numbers from 0 to {rows - 1}, not {int(last.min())} to {int(last.max())}"
        )
    values, shares = (x.new_full((rows, *x.shape[1:]), torch.nan).index_copy(0, last, x) for x in scores)
    return Scores(values, _with_sensors(shares, sensors_of(scores.shares)))


def sensors_of(shares: Any) -> _columns.Names | None:
    """The names of the columns, if `shares` is a DataFrame or came from one."""
    return _columns.names_of(shares) or getattr(shares, "sensors", None)


def _with_sensors(shares: Tensor, names: _columns.Names | None) -> Tensor:
    if names:
        shares.sensors = names  # type: ignore[attr-defined]
    return shares


def _check_order(reconstruct: Callable[[Tensor], Tensor], x: Tensor, names: _columns.Names) -> None:
    """A model within `reconstruct` answers in its own order of columns, which must be that of `x` to subtract them."""
    by_name, by_position, again = (reconstruct(own) for own in (with_columns(x, names), x, x))
    if torch.equal(by_position, again) and not torch.allclose(by_name, by_position):  # noise would prove nothing
        raise ValueError(
            "`reconstruct` gives another result when the columns of `x` are matched by name; put them in the order "
            "that its model was fitted in, or pass x.to_numpy() to match them by position"
        )


def _varying(params: pca.Params) -> tuple[Tensor, Tensor]:
    varies = params.variances > 0
    return params.components[varies].double(), params.variances[varies].double()


def _from_squares(params: pca.Params, x: Any, matrix: Tensor) -> Scores:
    x = as_matrix(x, features=len(params.mean))
    parts = torch.cat([((block.double() - params.mean) @ matrix).square() for block in row_blocks(x)])
    return Scores(parts.sum(1), _shares(parts, _columns.names_of(params)))


def _shares(parts: Tensor, names: _columns.Names | None) -> Tensor:
    total = parts.sum(1, keepdim=True)
    return _with_sensors(parts / torch.where(total == 0, 1, total), names)
