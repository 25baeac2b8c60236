"""How far columns are from Gaussian and from independent. Results are float64, and information is in nats."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup._numerics import widen
from fnunsup.data.arrays import as_matrix, to_numpy, to_tensor
from fnunsup.metrics._arguments import nan_for_failed_runs

# For a standard normal ν: the mean of log cosh ν, and its variance once a multiple of ν² is taken out.
LOGCOSH_MEAN, LOGCOSH_VARIANCE = 0.3745672074914380, 0.006327866991160
_MAX_SEARCH = 1 << 32  # of rows² × columns, for neighbour searches in too many dimensions for a tree


@nan_for_failed_runs
def cumulants(x: Any, order: int = 4) -> Float[Tensor, "order *columns"]:
    """Cumulants 1 to `order` of each column's values: the mean, the variance over n, and so on.

    >>> cumulants(torch.tensor([-1.0, 1.0])).tolist()
    [0.0, 1.0, 0.0, -2.0]
    """
    mean, centered = _centered(x)
    moments = [centered.pow(n).mean(0) for n in range(_checks.count("order", order) + 1)]
    found = {1: mean}
    for n in range(2, order + 1):
        found[n] = moments[n] - sum(math.comb(n - 1, m - 1) * found[m] * moments[n - m] for m in range(2, n - 1))
    return torch.stack(list(found.values()))


@nan_for_failed_runs
def negentropy(x: Any, *, method: str = "spacing") -> Float[Tensor, "*columns"]:
    """The entropy of a Gaussian with each column's variance, less the column's own. A constant column gets 0.

    Args:
        method: "spacing" estimates it from the gaps between sorted values (Vasicek, 1976), and is infinite
            if a value repeats about √rows times. "logcosh" (Hyvärinen, 1998) and "cumulants" (Jones and Sibson,
            1987) are smooth expansions about the Gaussian, to optimise; far from it they only rank columns.
    """
    _checks.choice("method", method, ("spacing", "logcosh", "cumulants"))
    centered = _centered(x)[1]
    variances = centered.square().mean(0)
    y = centered / torch.where(variances > 0, variances, 1).sqrt()
    if method == "logcosh":
        value = ((torch.logaddexp(y, -y).mean(0) - math.log(2)) - LOGCOSH_MEAN).square() / (2 * LOGCOSH_VARIANCE)
    elif method == "cumulants":
        value = y.pow(3).mean(0).square() / 12 + (y.square().square().mean(0) - 3).square() / 48
    else:
        stand_in = torch.ones_like(y).cumsum(0)  # for a constant column, whose gaps of zero would give NaN gradients
        value = 0.5 * math.log(2 * math.pi * math.e) - _spacing_entropy(torch.where(variances > 0, y, stand_in))
    return torch.where(variances > 0, value, 0)


def mutual_information(x: Any, *, neighbors: int = 5) -> Float[Tensor, ""]:
    """Σ H(column) − H(all columns), which is 0 only if they are independent. It can come out a little below.

    This is the estimator of Kraskov, Stögbauer and Grassberger (2004) on ranks, so a rising function of a
    column changes nothing, and columns may be discrete. A row that was repeated a few times, as by a bootstrap,
    counts once. It has no gradient and does not batch.
    """
    from scipy.spatial import KDTree
    from scipy.special import digamma

    x = as_matrix(x)
    values = _without_copies(to_numpy(x), _checks.count("neighbors", neighbors)).T
    columns, rows = values.shape
    if columns < 2 or rows <= neighbors:
        raise ValueError(
            f"`x` needs two or more columns, and more rows than `neighbors`, not shape {(rows, columns)} without copies"
        )
    if columns > 6 and rows * rows * columns > _MAX_SEARCH:
        most = math.isqrt(_MAX_SEARCH // columns)
        raise ValueError(f"with {columns} columns the time is quadratic in the rows; pass at most {most:,} rows of `x`")
    # Fixed noise breaks ties, first between equal values and then between equal distances.
    ties, jitter = random.uniform(random.key(0x6D69, device="cpu"), (2, columns, rows), dtype=torch.float64).numpy()
    ranks = np.lexsort((ties, values)).argsort(1) + jitter
    radii = KDTree(ranks.T).query(ranks.T, [neighbors + 1], p=np.inf)[0][:, 0] * (1 - 1e-9)
    total = digamma(neighbors) + (columns - 1) * digamma(rows)
    for own, line in zip(ranks, np.sort(ranks), strict=True):
        total -= digamma(line.searchsorted(own + radii, "right") - line.searchsorted(own - radii)).mean()
    return torch.tensor(total, device=x.device)


@nan_for_failed_runs
def amari_index(unmixing: Any, mixing: Any) -> Float[Tensor, ""]:
    """From 0, if `unmixing` undoes `mixing` up to order and scale, to 1 (Amari, Cichocki and Yang, 1996).

    >>> amari_index(torch.tensor([[0.0, -2.0], [3.0, 0.0]]), torch.eye(2)).item()
    0.0
    """
    if _columns.names_of(mixing):
        unmixing = _columns.aligned(unmixing, _columns.names_of(mixing.T), "unmixing", "mixing.T")
    unmixing, mixing = as_matrix(unmixing, "unmixing").double(), as_matrix(mixing, "mixing").double()
    if unmixing.shape != mixing.T.shape:
        raise ValueError(
            "`unmixing` must be [sources, features] and `mixing` [features, sources], "
            f"not {tuple(unmixing.shape)} and {tuple(mixing.shape)}"
        )
    gains, k = (unmixing @ mixing).abs(), len(unmixing)
    # A source that is lost altogether counts as the worst case.
    leaks = [torch.where(gains.amax(axis) > 0, gains.sum(axis) / gains.amax(axis), k) - 1 for axis in (0, 1)]
    return (leaks[0] + leaks[1]).sum() / max(1, 2 * k * (k - 1))


def _without_copies(x: np.ndarray, most: int) -> np.ndarray:
    """Copies of a row are neighbours in every column at once, which looks like dependence.

    Rows count as copies, not as draws of a discrete value, if at most `most` are equal and no other row has their
    value in some column.
    """
    tallies = (np.unique(column, return_inverse=True, return_counts=True) for column in x.T)
    rarest = np.min([counts[index] for _, index, counts in tallies], 0)
    suspects = np.flatnonzero((rarest > 1) & (rarest <= most))
    _, first, index, counts = np.unique(x[suspects], return_index=True, return_inverse=True, return_counts=True, axis=0)
    index = index.ravel()
    return np.delete(x, suspects[(counts[index] == rarest[suspects]) & (suspects != suspects[first[index]])], 0)


def _centered(x: Any) -> tuple[Tensor, Tensor]:
    """The mean, and `x` less it, exactly zero where constant. A vector stays a vector."""
    x = to_tensor(x, "x")
    as_matrix(x[:, None] if x.ndim == 1 else x)
    first = x[0].double()
    shift = (shifted := widen(x) - first[None]).mean(0)
    return first + shift, shifted - shift


def _spacing_entropy(y: Tensor) -> Tensor:
    """Exact in expectation for a uniform: a gap over m of n + 1 spacings has mean log ψ(m) − ψ(n + 1)."""
    rows, position = len(y), torch.arange(len(y), device=y.device)
    reach, line = max(1, round(rows**0.5 / 2)), y.sort(0).values
    above, below = (position + reach).clamp(max=rows - 1), (position - reach).clamp(min=0)
    expected = (above - below).double().digamma().mean() - y.new_tensor(rows + 1).digamma()
    return (line[above] - line[below]).log().mean(0) - expected
