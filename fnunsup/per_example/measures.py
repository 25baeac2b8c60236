"""Per-example gradients, their norms, the gradient noise scale and self-influence."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, random, tree
from fnunsup._numerics import Scalar, concatenated, row_slices, safe_sqrt, widen
from fnunsup.data import as_tensors
from fnunsup.data._features import in_fitted_order
from fnunsup.per_example._independence import check_rows_apart
from fnunsup.per_example._jacobian import Dense, General, Leaves, jacobian, squared_norm
from fnunsup.random import Key
from fnunsup.train.descent import Loss, trained_leaves
from fnunsup.train.engine.step import on_device_of
from fnunsup.tree import Tree

Paths: TypeAlias = str | Sequence[str] | None


class NoiseScale(NamedTuple):
    """`scale` is `variance / signal`. To pool batches, average those two and then divide."""

    scale: Tensor
    variance: Tensor  # the trace of the covariance of the examples' gradients
    signal: Tensor  # the squared norm of their expectation


def gradients(
    loss: Loss, params: Tree, key: Key, batch: Tree, *, wrt: Paths = None, method: str = "auto", chunk: int = 16
) -> Tree:
    """Row i of the Jacobian of the losses from `loss(params, key, batch)`, on a new first axis of each leaf.

    Leaves that `descend` would not train, with this `wrt`, get zeros.

    The "general" `method` is right for any loss. It costs a backward pass through the batch for each row,
    and holds `chunk` of them at once. "dense" costs one in all, and refuses a loss unless its graph shows that
    rows stay apart and params enter only as weights, scales and biases. "auto" takes "dense" where it can.

    The general method batches its backward passes with `vmap`, so torch warns of a slow fallback for a few
    operations, such as attention on 4-D tensors. That batching gives wrong gradients of `torch.cdist`, which are
    corrected here.

    >>> def loss(w, key, x):
    ...     return w * w * x, {}
    >>> gradients(loss, torch.tensor(3.0), random.key(0), torch.tensor([1.0, 2.0])).tolist()
    [6.0, 12.0]
    """
    slopes = _jacobian(loss, params, key, _rows(batch, params), wrt, method, chunk)
    zeros = tree.map(lambda x: x.new_zeros(()).expand(len(slopes.losses), *x.shape), params)
    return tree.replace(zeros, slopes.stacked())


def norms(
    loss: Loss, params: Tree, key: Key, batch: Tree, *, wrt: Paths = None, method: str = "auto", chunk: int = 16
) -> Tensor:
    """The Euclidean norm of each row's gradient, over all trained leaves. See `gradients` for the options."""
    slopes = _jacobian(loss, params, key, _rows(batch, params), wrt, method, chunk)
    return safe_sqrt(slopes.squared_norms()).to(widen(slopes.losses).dtype)


def noise_scale(
    loss: Loss, params: Tree, key: Key, batch: Tree, *, wrt: Paths = None, method: str = "auto", chunk: int = 16
) -> NoiseScale:
    """tr Σ / ‖G‖² (McCandlish et al., 2018): the batch size at which a gradient has as much noise as signal.

    Both parts are float64, and unbiased if the rows are independent draws. With too few rows to tell the signal
    from zero, its estimate can be negative, and the scale is then infinite. A loss that couples rows is refused.

    Args:
        loss, batch, wrt, method, chunk: As in `gradients`.
    """
    batch = _rows(batch, params)
    if (rows := tree.rows(batch)) < 2:
        raise ValueError("`batch` has one row, which has no variance; pass at least two")
    slopes = _jacobian(loss, params, key, batch, wrt, method, chunk)
    consequence = "their gradients are not independent, as `noise_scale` needs; compare those of whole batches"
    check_rows_apart(*_of_trained(loss, params, wrt), on_device_of(key, batch), batch, consequence)
    squares = slopes.squared_norms()
    square_of_mean = squared_norm(slopes.weighted_sum(torch.full_like(squares, 1 / rows)))
    variance = (squares.mean() - square_of_mean).clamp(min=0) * (rows / (rows - 1))
    signal = square_of_mean - variance / rows
    return NoiseScale(torch.where(signal <= 0, torch.inf, variance / signal), variance, signal)


def self_influence(
    loss: Loss,
    checkpoints: Sequence[Tree],
    key: Key,
    data: Tree,
    *,
    rates: Sequence[Scalar] | None = None,
    batch_size: int = 256,
    wrt: Paths = None,
    method: str = "auto",
    chunk: int = 16,
) -> Tensor:
    """Σ rate·‖gradient‖² over a list of params from one run, for each row: TracIn (Pruthi et al., 2020).

    It estimates how far training on a row lowered that row's own loss, so the rows that a model has to
    memorise score highest. `rates` are the learning rates at the checkpoints, 1 by default. Scores are float64.

    The loss sees `batch_size` consecutive rows at a time, with a new key for each batch and checkpoint. The last
    batch reaches back to be as large as the others, which matters if the loss couples rows.

    Args:
        loss, wrt, method, chunk: As in `gradients`.
        checkpoints: The params at several steps of one run.
        data: The rows to score.
    """
    if type(checkpoints) not in (list, tuple) or len({tree.signature(params) for params in checkpoints}) != 1:
        raise ValueError("`checkpoints` must be a list of one model's params; for one checkpoint, pass [params]")
    rates = [1.0] * len(checkpoints) if rates is None else rates
    if not hasattr(rates, "__len__") or len(rates) != len(checkpoints):
        raise ValueError(f"`rates` must list one learning rate for each of the {len(checkpoints)} checkpoints")
    for rate in rates:
        _checks.within("rates", rate, 0)
    data = _rows(data, checkpoints[0], "data")
    rows = tree.rows(data)
    size = min(_checks.count("batch_size", batch_size), rows)

    def scores(params: Tree, key: Key, start: int) -> Tensor:
        first = min(start, rows - size)
        batch = tree.take(data, slice(first, first + size))
        slopes = _jacobian(loss, params, random.fold_in(key, start), batch, wrt, method, chunk)
        return slopes.squared_norms()[start - first :]

    terms = [
        rate * concatenated((scores(params, own_key, block.start) for block in row_slices(rows, size)), rows)
        for params, rate, own_key in zip(checkpoints, rates, random.split(key, len(checkpoints)), strict=True)
    ]
    return torch.stack(terms).sum(0)


def _rows(data: Tree, params: Tree, name: str = "batch") -> Tree:
    return as_tensors(in_fitted_order(data, params, name), name)


def _jacobian(loss: Loss, params: Tree, key: Key, batch: Tree, wrt: Paths, method: str, chunk: int) -> General | Dense:
    return jacobian(*_of_trained(loss, params, wrt), on_device_of(key, batch), batch, method, chunk)[0]


def _of_trained(loss: Loss, params: Tree, wrt: Paths) -> tuple[Loss, Leaves]:
    """The loss as a function of the trained leaves, and those leaves."""
    leaves, replaced = tree.edit(params)
    return lambda trained, key, batch: loss(replaced(trained), key, batch), trained_leaves(leaves, wrt)
