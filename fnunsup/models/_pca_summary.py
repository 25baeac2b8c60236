"""How rows spread about their mean: what PCA needs to know of the data, found without copying it."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import epsilon, row_blocks
from fnunsup._sizes import check_room
from fnunsup.data import as_matrix
from fnunsup.data.arrays import column_order
from fnunsup.data.rows import column_moments
from fnunsup.train.backends import cpu

_STRIP = 128  # columns of the covariance in one product


class Columns(NamedTuple):
    """Each column's mean and variance, and the variance that rounding to its dtype could account for."""

    mean: Tensor
    variances: Tensor
    rounding: Tensor


class Summary(NamedTuple):
    """All that PCA needs of some rows. `root.T @ root` is their covariance times `rows - 1`."""

    rows: Tensor
    mean: Float[Tensor, " features"]
    root: Float[Tensor, "rank features"]
    epsilon: Tensor  # of the coarsest dtype among them


def summarize(chunks: Iterable[Any], start: Summary | None = None) -> Summary:
    """One pass over arrays of rows, after those of `start`. It holds a few times features² numbers at most.

    The root is kept short by QR, which unlike a covariance does not square the condition number.
    """
    if hasattr(chunks, "shape"):
        raise TypeError("`chunks` must be a list or generator of arrays, not one array; pass [x]")
    rows, mean, parts, coarsest = 0, None, [], 0.0
    if start is not None:
        rows, mean, parts, coarsest = int(start.rows), start.mean, [start.root], float(start.epsilon)
    held, names, source = sum(map(len, parts)), _columns.names_of(start), "start"
    for i, chunk in enumerate(chunks):
        if getattr(chunk, "shape", ())[:1] == (0,):
            continue
        if names is None:
            names, source = _columns.names_of(chunk), f"chunks[{i}]"
        chunk = as_matrix(_columns.aligned(chunk, names, f"chunks[{i}]", source), f"chunks[{i}]")
        if mean is None:
            mean = chunk[0].double()
        if chunk.shape[1] != len(mean):
            raise ValueError(f"`chunks[{i}]` has {chunk.shape[1]} features, but earlier rows have {len(mean)}")
        coarsest = max(coarsest, epsilon(chunk))
        for block in row_blocks(chunk):
            # The merge of Chan, Golub and LeVeque, with the term between the two means spread over the new rows.
            moved, total = block.double() - mean, rows + len(block)
            shift = moved.mean(0)
            parts.append(moved - (1 - math.sqrt(rows / total)) * shift)
            rows, mean, held = total, mean + shift * (len(block) / total), held + len(block)
            what = f"the summary of {rows:,} rows and {len(mean):,} features"
            check_room(2 * held * len(mean), mean.device, what, "use pca.fit_randomized, or pca.algorithm on batches")
            if held > 4 * len(mean):
                parts, held = [_shortened(parts)], len(mean)
    if mean is None:
        raise ValueError("`chunks` has no rows; a generator can be read only once")
    root = _shortened(parts) if held > len(mean) else torch.cat(parts)
    counts = torch.tensor([rows, coarsest], dtype=torch.float64, device=mean.device)
    return _columns.named(Summary(counts[0].long(), mean, root, counts[1]), names)


def aligned(summary: Summary, names: _columns.Names | None) -> Summary:
    """With its columns in the order of `names`."""
    order = column_order(_columns.names_of(summary), names, "x", "params")
    return Summary(summary.rows, summary.mean[order], summary.root[:, order], summary.epsilon)


def columns(x: Tensor | Summary) -> Columns:
    if isinstance(x, Summary):
        return _with_rounding(x.mean, x.root.square().sum(0) / (x.rows - 1), x.epsilon)
    mean, variances = column_moments(x)
    return _with_rounding(mean, variances * len(x) / (len(x) - 1), epsilon(x))


def without_noise(variances: Tensor, components: Tensor, own: Columns) -> Tensor:
    """`variances`, with zero where columns cancel down to their rounding, which whitening would magnify."""
    floor = components.square() @ torch.minimum(own.rounding, 1e-4 * own.variances)
    return torch.where(variances <= floor + 1e-27 * own.variances.sum(), 0, variances)


def covariance(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Columns]:
    """The covariance, from products in `dtype` of centred blocks, summed in float64. Not for `vmap` or `grad`."""
    rows, features = x.shape
    origin = columns(x[:: max(1, rows // 256)]).mean.to(dtype)
    # A last column of ones makes the products give the sums too.
    buffer = x.new_ones(min(rows, 2048), features + 1, dtype=dtype)
    upper = x.new_zeros(features, features + 1, dtype=torch.float64)
    with cpu.fast_products():
        for block in x.split(len(buffer)):
            moved = buffer[: len(block)]
            torch.sub(block.to(dtype), origin, out=moved[:, :features])
            for i in range(0, features, _STRIP):  # the upper triangle is half the work
                upper[i : i + _STRIP, i:] += moved[:, i : min(i + _STRIP, features)].T @ moved[:, i:]
    shift, upper = upper[:, -1] / rows, upper[:, :-1].triu()
    matrix = (upper + upper.triu(1).T - rows * shift.outer(shift)) / (rows - 1)
    return matrix, _with_rounding(origin + shift, matrix.diagonal(), epsilon(x))


def _with_rounding(mean: Tensor, variances: Tensor, epsilon: float | Tensor) -> Columns:
    return Columns(mean, variances, (2 * epsilon) ** 2 * (mean.square() + variances))


def _shortened(parts: list[Tensor]) -> Tensor:
    stacked = torch.cat(parts)
    return torch.linalg.qr(stacked, mode="r" if _checks.untransformed(stacked) else "reduced").R  # grad needs Q
