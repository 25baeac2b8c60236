"""`top_k_errors` and its gradient on a CPU, without multiplying by the zeros of the latents.

The kernels take the runs in turn and see plain tensors, so each run pays for its own k and its own dead latents.
Of the six products of a dense step, one is left. Second derivatives are those of the dense form.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _operators
from fnunsup._numerics import row_slices

_ROWS_AT_ONCE, _GROUP = 512, 8
_ARRAYS, _INPUTS = 5, 8  # x and the four weights; then `dead`, `k` and `aux_k`
_SHORTEST = 1e-12  # as in F.normalize


def sparsely(dense: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `dense(*inputs)` gives."""
    return _Errors.apply(dense, *inputs)[:3]


def _errors_of_run(inputs: list[Tensor], results: list[Tensor]) -> None:
    x, encoder, encoder_bias, decoder, bias, dead, k, aux_k = inputs
    error, auxiliary, fired, residuals, *chosen = results
    dead, (values, index), (aux_values, aux_index) = _in_use(len(x), dead, k, aux_k, *chosen)
    lengths, dead_directions = decoder.norm(dim=1).clamp(min=_SHORTEST), F.normalize(decoder[dead])
    for rows in row_slices(len(x), _ROWS_AT_ONCE):
        centered = x[rows] - bias
        activations = torch.addmm(encoder_bias, centered, encoder.T)
        values[rows], index[rows] = _top(activations, index.shape[1])
        weights = values[rows].relu_() / lengths[index[rows]]
        output = F.embedding_bag(index[rows], decoder, per_sample_weights=weights, mode="sum")
        torch.sub(centered, output, out=residuals[0, rows])
        if len(dead):
            # A row uses so many of the dead latents that dense products over those are the faster ones.
            aux_values[rows], aux_index[rows] = _top(activations.index_select(1, dead), aux_index.shape[1])
            z = _scattered(aux_values[rows], aux_index[rows], len(dead))
            torch.sub(residuals[0, rows], z @ dead_directions, out=residuals[1, rows])
    error.copy_(residuals[0].norm(dim=1).square() / x.shape[1])
    auxiliary.copy_(residuals[1].norm(dim=1).square() / x.shape[1] if len(dead) else error.new_zeros(()))
    fired.zero_().index_fill_(0, index[values > 0], True)


def _gradients_of_run(inputs: list[Tensor], results: list[Tensor]) -> None:
    x, encoder, _, decoder, bias, dead, k, aux_k, error_slopes, aux_slopes, residuals, *chosen = inputs
    d_encoder, d_encoder_bias, d_decoder, d_bias = results
    dead, (values, index), (aux_values, aux_index) = _in_use(len(x), dead, k, aux_k, *chosen)
    centered, lengths = x - bias, decoder.norm(dim=1).clamp(min=_SHORTEST)
    d_output = residuals[0] * (-2 / x.shape[1] * error_slopes[:, None])

    # Each use of a latent by a row, in the order of the latents.
    latents, order = index.flatten().sort(stable=True)
    users, values, counts = order // index.shape[1], values.flatten()[order], latents.bincount(minlength=len(decoder))
    starts = counts.cumsum(0) - counts
    # For each use, decoder[latent] · d_output[user], with no copy of either.
    dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(decoder, d_output, users, starts, latents, 0)
    d_values = torch.where(values > 0, dots / lengths[latents], 0)

    def summed(weights: Tensor, table: Tensor) -> Tensor:
        """For each latent, the weighted sum of the rows of `table` that use it."""
        return F.embedding_bag(users, table, starts, per_sample_weights=weights, mode="sum")

    d_encoder.copy_(summed(d_values, centered))
    d_encoder_bias.zero_().index_add_(0, latents, d_values)
    d_rows = summed(values / lengths[latents], d_output)
    # The gradient of a direction along itself, which its unit length takes away.
    along = torch.zeros_like(lengths).index_add_(0, latents, values * d_values)
    if len(dead):
        d_left = residuals[1] * (-2 / x.shape[1] * aux_slopes[:, None])
        z = _scattered(aux_values, aux_index, len(dead))
        d_z = _scattered((d_left @ F.normalize(decoder[dead]).T).gather(1, aux_index), aux_index, len(dead))
        d_encoder.index_add_(0, dead, d_z.T @ centered)
        d_encoder_bias.index_add_(0, dead, d_z.sum(0))
        d_rows.index_add_(0, dead, z.T @ d_left / lengths[dead, None])
        along.index_add_(0, dead, (z * d_z).sum(0))
    torch.addcmul(d_rows, decoder, (along / lengths / lengths)[:, None], value=-1, out=d_decoder)
    d_bias.copy_(d_output.sum(0) - d_encoder_bias @ encoder)


def _in_use(rows: int, dead: Tensor, k: Tensor, aux_k: Tensor, values: Tensor, index: Tensor) -> tuple[Any, ...]:
    """The numbers of the dead latents, and the values and indices of the chosen latents and of the chosen dead ones.

    Shapes cannot depend on k, so `values` and `index` have room for the largest. Only their starts are ever touched.
    """
    dead = dead.nonzero()[:, 0]
    widths = int(k), min(int(aux_k), len(dead))
    return dead, *([own[i, : rows * n].view(rows, n) for own in (values, index)] for i, n in enumerate(widths))


def _top(activations: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of each row, and their columns. Torch's `topk` is slow on long rows."""
    rows, width = activations.shape
    if width < 2 * _GROUP * k:
        return activations.topk(k, sorted=False)
    # At least k entries reach the k-th largest of the groups' maxima, and seldom many more. NaN counts as largest.
    maxima = activations[:, : width - width % _GROUP].unflatten(1, (_GROUP, -1)).amax(1)
    floors = np.partition(maxima.numpy(), -k)[:, -k, None]
    places = np.flatnonzero(~(activations.numpy() < floors))
    counts = np.bincount(places // width, minlength=rows)
    taken = np.arange(counts.max()) < counts[:, None]
    candidates, columns = np.full(taken.shape, -np.inf, floors.dtype), np.zeros(taken.shape, np.int64)
    candidates[taken], columns[taken] = activations.numpy().ravel()[places], places % width
    values, index = torch.from_numpy(candidates).topk(k, sorted=False)
    return values, torch.from_numpy(columns).gather(1, index)


def _scattered(values: Tensor, index: Tensor, width: int) -> Tensor:
    return values.new_zeros(len(values), width).scatter_(1, index, values)


def _empty_errors(x: Tensor, encoder: Tensor, *others: Tensor) -> list[Tensor]:
    (*runs, latents, features), rows = encoder.shape, x.shape[1]
    room = rows * min(latents, features)
    return [
        x.new_empty(*runs, rows),
        x.new_empty(*runs, rows),
        x.new_empty(*runs, latents, dtype=torch.bool),
        x.new_empty(*runs, 2, rows, features),
        x.new_empty(*runs, 2, room),
        x.new_empty(*runs, 2, room, dtype=torch.int64),
    ]


def _empty_gradients(x: Tensor, *others: Tensor) -> list[Tensor]:
    return [weight.new_empty(weight.shape) for weight in others[: _ARRAYS - 1]]


def _operator(name: str, of_run: Callable[..., None], empty: _operators.Kernel, arguments: int) -> _operators.Kernel:
    def kernel(x: Tensor, *others: Tensor) -> list[Tensor]:
        results = empty(x, *others)
        with torch.autocast("cpu", enabled=False):
            for run in itertools.product(*map(range, others[0].shape[:2])):
                of_run([x[run[0]], *(own[run] for own in others)], [own[run] for own in results])
        return results

    names = [inspect.Parameter(f"x{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(arguments)]
    kernel.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]  # the operator's schema follows it
    return _operators.over_runs(name, kernel, empty)


_errors = _operator("top_k_errors", _errors_of_run, _empty_errors, _INPUTS)
_gradients = _operator("top_k_gradients", _gradients_of_run, _empty_gradients, _INPUTS + 5)


class _Errors(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(dense: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_errors(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.dense = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, kept = ctx.saved_tensors[:_INPUTS], ctx.saved_tensors[_INPUTS:]
        both = [inputs[0].new_zeros(len(inputs[0])) if own is None else own for own in slopes[:2]]
        if ctx.needs_input_grad[1]:  # of x, which the kernel leaves out
            return None, *_dense_gradients(ctx.dense, inputs, *both), None, None, None
        return None, None, *_Gradients.apply(ctx.dense, *inputs, *both, *kept), None, None, None


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(dense: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_gradients(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.dense = inputs[0]
        ctx.save_for_backward(*inputs[1 : _INPUTS + 3])

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, error_slopes, aux_slopes = ctx.saved_tensors

        def gradients(*varied: Tensor) -> tuple[Tensor, ...]:
            return _dense_gradients(ctx.dense, [*varied[:_ARRAYS], *inputs[_ARRAYS:]], *varied[_ARRAYS:])[1:]

        found = torch.func.vjp(gradients, *inputs[:_ARRAYS], error_slopes, aux_slopes)[1](slopes)
        return None, *found[:_ARRAYS], None, None, None, *found[_ARRAYS:], None, None, None


def _dense_gradients(dense: Callable[..., Any], inputs: Sequence[Tensor], *slopes: Tensor) -> tuple[Tensor, ...]:
    return torch.func.vjp(lambda *arrays: dense(*arrays, *inputs[_ARRAYS:])[:2], *inputs[:_ARRAYS])[1](slopes)
