"""`nn.LSTM`, `nn.GRU` and `nn.RNN` for many runs at once. Torch's kernels for them have no batching rule.

One product gives the inputs' share of the gates at all times, so only the state's share is left to the loop over time.
For the LSTM and the GRU that loop is one operator, and its gradient another. On a CPU, an LSTM of any but the smallest
size is faster still by oneDNN's kernel, one run after another.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from fnunsup import _checks, _operators
from fnunsup._numerics import widen
from fnunsup.nn import _kernels
from fnunsup.nn._kernels import Tensors

# From the inputs [time, rows, features], the first state and the weights, it gives the outputs and the last state.
Loop: TypeAlias = Callable[..., Tensors]

_LSTM_MODE = 2  # among the kinds of recurrent layer in oneDNN
_FEW_RUNS, _LEAST_STATE = 8, 512  # the latter in values of one run at one time


def layers(loop: Loop, ops: Any, input: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any) -> Tensors:
    """As `torch.lstm`, `torch.gru` and `torch.rnn_tanh`."""
    if isinstance(weights, Tensor) or not isinstance(options[0], bool):
        raise ValueError("a PackedSequence has shapes that depend on the rows; pad the sequences, and mask the loss")
    biased, depth, dropout, train, bidirectional, batch_first = options
    states, directions = [hx] if isinstance(hx, Tensor) else hx, 1 + bidirectional
    each, lasts = len(weights) // (depth * directions), []
    x = input.transpose(0, 1) if batch_first else input
    for layer in range(depth):
        # With the rows first, by which ranks that share a batch tell their draws apart.
        x, outputs = ops.dropout(x.transpose(0, 1), dropout, train and layer > 0).transpose(0, 1).contiguous(), []
        for i in range(layer * directions, (layer + 1) * directions):
            of_input, of_state, *rest = weights[i * each : (i + 1) * each]
            biases = rest[:2] if biased else [of_state.new_zeros(len(of_state))] * 2
            backwards, projection = i % directions, rest[2 * biased :]
            first = [own[i] for own in states]
            arguments = x.flip(0) if backwards else x, *first, of_input, of_state, *biases, *projection
            with torch.autocast(x.device.type, enabled=False):
                y, *last = (own.to(input.dtype) for own in loop(*map(widen, arguments)))
            outputs.append(y.flip(0) if backwards else y)
            lasts.append([y[-1], *last])
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


def elman(activation: Callable[[Tensor], Tensor]) -> Loop:
    def loop(x: Tensor, h: Tensor, of_input: Tensor, weight: Tensor, bias: Tensor, own_bias: Tensor) -> Tensors:
        shares = F.linear(x, of_input, bias + own_bias)
        return (torch.stack([h := activation(share + h @ weight.T) for share in shares]),)

    return loop


def lstm(x: Tensor, h: Tensor, c: Tensor, of_input: Tensor, weight: Tensor, *rest: Tensor) -> Tensors:
    bias, projection = rest[0] + rest[1], rest[2:]
    if projection:
        return _lstm_steps(F.linear(x, of_input, bias), h, c, weight, *projection)
    if _onednn_pays(x, weight):
        (states,) = _by_kernels(_OneDnnLstm(), x, h, c, of_input, weight, bias)
    else:
        (states,) = _by_kernels(_Lstm(), F.linear(x, of_input), h, c, weight, bias)
    return states[:-1], states[-1]


def gru(x: Tensor, h: Tensor, of_input: Tensor, weight: Tensor, bias: Tensor, own_bias: Tensor) -> Tensors:
    return _by_kernels(_Gru(), F.linear(x, of_input), h, weight, bias, own_bias)


def _onednn_pays(x: Tensor, weight: Tensor) -> bool:
    """It takes one run at a time, at a cost for each call. A trace cannot know the size of what it keeps."""
    is_there = torch.backends.mkldnn.is_available() and torch._C._get_mkldnn_enabled()
    works = is_there and x.is_cpu and x.dtype == torch.float32 and _checks.readable()
    runs = max(map(_kernels.runs_of, (x, weight)))
    return works and x.numel() > 0 and (runs <= _FEW_RUNS or x.shape[1] * weight.shape[1] >= _LEAST_STATE)


def _by_kernels(operation: _kernels.Operation, *args: Tensor) -> Tensors:
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return operation.formula(*args) if has_tangents else _kernels.apply(operation, *args)


def _lstm_steps(shares: Tensor, h: Tensor, c: Tensor, weight: Tensor, projection: Tensor | None = None) -> Tensors:
    outputs = []
    for share in shares:
        entry, forget, new, output = (share + h @ weight.T).chunk(4, -1)
        c = forget.sigmoid() * c + entry.sigmoid() * new.tanh()
        h = output.sigmoid() * c.tanh()
        outputs.append(h := h if projection is None else h @ projection.T)
    return torch.stack(outputs), c


class _Recurrence(_kernels.Operation):
    """The operators take one axis of runs in front of every tensor. Here there are as many as levels of `vmap`."""

    argument_axes = (None,) * 6
    result_axes = (None,)

    def over_runs(self, operator: Any, shares: Tensor, *args: Tensor) -> Tensors:
        runs = shares.shape[:-3]
        results = operator(*(x.reshape(runs.numel(), *x.shape[len(runs) :]) for x in (shares, *args)))
        return tuple(y.view(runs + y.shape[1:]) for y in results)


class _Lstm(_Recurrence):
    """The result is the outputs, with the last cell state as one more time."""

    kept_axes = (None,) * 3

    def formula(self, shares: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
        outputs, c = _lstm_steps(shares + bias, h, c, weight)
        return (torch.cat([outputs, c[None]]),)

    def kernel(self, *args: Tensor) -> Tensors:
        return self.over_runs(_lstm_forward_operator, *args)

    def backward_kernel(self, slope: Tensor, *args: Tensor, needed: Sequence[bool]) -> Tensors:
        return self.over_runs(_lstm_backward_operator, slope, args[3], *args[5:])


class _OneDnnLstm(_Recurrence):
    """`_Lstm` with the inputs' product, by the kernel that torch itself has for one run."""

    kept_axes = (None,) * 2

    def formula(self, x: Tensor, h: Tensor, c: Tensor, of_input: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
        return _Lstm().formula(F.linear(x, of_input), h, c, weight, bias)

    def kernel(self, *args: Tensor) -> Tensors:
        """It keeps each run's workspace apart, since they are large, and the index of each run's among them."""
        workspaces: list[Tensor] = []

        def in_turn(*args: Tensor) -> Tensors:
            runs = [_onednn_forward_operator(*own) for own in zip(*args, strict=True)]
            workspaces.extend(run[1] for run in runs)
            return torch.stack([run[0] for run in runs]), torch.arange(len(runs))

        states, places = self.over_runs(in_turn, *args)
        return states, states.detach(), places, *workspaces

    def backward_kernel(self, *args: Tensor, needed: Sequence[bool]) -> Tensors:
        def in_turn(*own: Tensor) -> Tensors:
            runs = [_onednn_backward(*run, args[9 + int(place)]) for *run, place in zip(*own, strict=True)]
            return tuple(map(torch.stack, zip(*runs, strict=True)))

        return self.over_runs(in_turn, *args[:9])


class _Gru(_Recurrence):
    kept_axes = (None,) * 3

    def formula(self, shares: Tensor, h: Tensor, weight: Tensor, bias: Tensor, own_bias: Tensor) -> Tensors:
        outputs = []
        for share in shares + bias:
            given, own = share.chunk(3, -1), F.linear(h, weight, own_bias).chunk(3, -1)
            reset, kept = (given[0] + own[0]).sigmoid(), (given[1] + own[1]).sigmoid()
            new = (given[2] + reset * own[2]).tanh()
            outputs.append(h := new + kept * (h - new))
        return (torch.stack(outputs),)

    def kernel(self, *args: Tensor) -> Tensors:
        return self.over_runs(_gru_forward_operator, *args)

    def backward_kernel(self, slope: Tensor, *args: Tensor, needed: Sequence[bool]) -> Tensors:
        return self.over_runs(_gru_backward_operator, slope, args[2], *args[5:])


def _onednn_forward(x: Tensor, h: Tensor, c: Tensor, of_input: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    given = (own.detach().contiguous() for own in (x, of_input, weight, bias, torch.zeros_like(bias), h, c))
    with torch.enable_grad():  # or it gives no workspace
        y, _, last, workspace = torch.ops.aten.mkldnn_rnn_layer(
            *given, False, [], _LSTM_MODE, h.shape[1], 1, True, False, False, True
        )
    return [torch.cat([y, last[None]]), workspace]


def _onednn_backward(slope: Tensor, *args: Tensor) -> list[Tensor]:
    x, h, c, of_input, weight, bias, states, workspace = args
    given = x, of_input, weight, bias, torch.zeros_like(bias), h, c, states[:-1], states[-2], states[-1]
    tensors = (own.contiguous() for own in (*given, slope[:-1], torch.zeros_like(h), slope[-1]))
    options: tuple[Any, ...] = False, _LSTM_MODE, h.shape[1], 1, True, True, False, [], False
    of_x, *of_weights, _, of_h, of_c = torch.ops.aten.mkldnn_rnn_layer_backward(*tensors, *options, workspace)
    return [of_x, of_h.view_as(h), of_c.view_as(c), *of_weights]


# In the kernels below, every tensor is [runs, time, rows, features] or lacks the middle axes.

_sigmoid_slope, _tanh_slope = torch.ops.aten.sigmoid_backward.grad_input, torch.ops.aten.tanh_backward.grad_input


def _tanh(x: Tensor, out: Tensor) -> Tensor:
    """On some CPUs torch's takes twice as long. 2·sigmoid(2x) − 1 would lose the digits of a small x."""
    if not x.is_cpu:
        return torch.tanh(x, out=out)
    grown = torch.mul(x, 2, out=out).clamp_(max=40).expm1_()
    return grown.div_(grown + 2)


def _weight_gradient(slopes: Tensor, before: Tensor) -> Tensor:
    return slopes.flatten(1, 2).mT @ before.flatten(1, 2)


def _lstm_results(shares: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    runs, times = shares.shape[:2]
    states, cells = (h.new_empty(runs, times + 1, *h.shape[1:]) for _ in range(2))
    return [states, shares.new_empty(shares.shape), cells, h.new_empty(runs, times, *h.shape[1:])]


def _lstm_forward(shares: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The result, and then the gates, the cell states from the first on, and the state before each time."""
    states, gates, cells, before = results = _lstm_results(shares, h, c, weight, bias)
    weight, bias, spare = weight.mT.contiguous(), bias[:, None], h.new_empty(h.shape)
    before[:, 0], cells[:, 0] = h, c
    steps = shares, gates, *gates.chunk(4, -1), cells[:, 1:], states[:, :-1]
    for share, gate, entry, forget, new, output, cell, state in zip(*(x.unbind(1) for x in steps), strict=True):
        torch.add(torch.bmm(h, weight).add_(bias), share, out=gate)
        _tanh(new, out=spare)
        gate.sigmoid_()
        c = torch.mul(forget, c, out=cell).addcmul_(entry, new.copy_(spare))
        h = torch.mul(output, _tanh(c, out=spare), out=state)
    before[:, 1:], states[:, -1] = states[:, :-2], c
    return results


def _lstm_slopes(slope: Tensor, weight: Tensor, gates: Tensor, cells: Tensor, before: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (gates, cells[:, 0], cells[:, 0], weight, weight[..., 0])]


def _lstm_backward(slope: Tensor, weight: Tensor, gates: Tensor, cells: Tensor, before: Tensor) -> list[Tensor]:
    of_gates, weight = gates.new_empty(gates.shape), weight.contiguous()
    of_c = slope[:, -1].clone(memory_format=torch.contiguous_format)
    of_h, squashed, spare = torch.zeros_like(of_c), torch.empty_like(of_c), torch.empty_like(of_c)
    steps = slope[:, :-1], cells[:, :-1], cells[:, 1:], of_gates, *gates.chunk(4, -1), *of_gates.chunk(4, -1)
    for step in reversed([*zip(*(x.unbind(1) for x in steps), strict=True)]):
        of_state, old, cell, of_gate, entry, forget, new, output, of_entry, of_forget, of_new, of_output = step
        of_h += of_state
        _sigmoid_slope(torch.mul(of_h, _tanh(cell, out=squashed), out=spare), output, grad_input=of_output)
        of_c += _tanh_slope(of_h.mul_(output), squashed, grad_input=spare)
        _sigmoid_slope(torch.mul(of_c, new, out=spare), entry, grad_input=of_entry)
        _sigmoid_slope(torch.mul(of_c, old, out=spare), forget, grad_input=of_forget)
        _tanh_slope(torch.mul(of_c, entry, out=spare), new, grad_input=of_new)
        of_c *= forget
        of_h = torch.bmm(of_gate, weight)
    return [of_gates, of_h, of_c, _weight_gradient(of_gates, before), of_gates.sum((1, 2))]


def _gru_results(shares: Tensor, h: Tensor, weight: Tensor, bias: Tensor, own_bias: Tensor) -> list[Tensor]:
    states, recalled, before = (h.new_empty(*shares.shape[:2], *h.shape[1:]) for _ in range(3))
    return [states, shares.new_empty(shares.shape), recalled, before]


def _gru_forward(shares: Tensor, h: Tensor, weight: Tensor, bias: Tensor, own_bias: Tensor) -> list[Tensor]:
    """The result, and then the gates, the state's share of the new value, and the state before each time."""
    states, gates, recalled, before = results = _gru_results(shares, h, weight, bias, own_bias)
    weight, bias, own_bias, width = weight.mT.contiguous(), bias[:, None], own_bias[:, None], h.shape[-1]
    before[:, 0] = h
    steps = shares, gates, gates[..., : 2 * width], *gates.chunk(3, -1), recalled, states
    for share, gate, both, reset, kept, new, memory, state in zip(*(x.unbind(1) for x in steps), strict=True):
        own = torch.bmm(h, weight).add_(own_bias)
        torch.add(share, bias, out=gate)
        both.add_(own[..., : 2 * width]).sigmoid_()
        _tanh(new.addcmul_(reset, memory.copy_(own[..., 2 * width :])), out=new)
        h = torch.lerp(new, h, kept, out=state)
    before[:, 1:] = states[:, :-1]
    return results


def _gru_slopes(slope: Tensor, weight: Tensor, gates: Tensor, recalled: Tensor, before: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (gates, before[:, 0], weight, weight[..., 0], weight[..., 0])]


def _gru_backward(slope: Tensor, weight: Tensor, gates: Tensor, recalled: Tensor, before: Tensor) -> list[Tensor]:
    of_gates, of_news, weight = gates.new_empty(gates.shape), before.new_empty(before.shape), weight.contiguous()
    of_h, spare = (before.new_zeros(before[:, 0].shape) for _ in range(2))
    steps = slope, before, recalled, of_gates, of_news, *gates.chunk(3, -1), *of_gates.chunk(3, -1)
    for step in reversed([*zip(*(x.unbind(1) for x in steps), strict=True)]):
        of_state, old, memory, of_gate, of_new, reset, kept, new, of_reset, of_kept, of_memory = step
        of_h += of_state
        _sigmoid_slope(torch.sub(old, new, out=spare).mul_(of_h), kept, grad_input=of_kept)
        _tanh_slope(torch.addcmul(of_h, of_h, kept, value=-1, out=spare), new, grad_input=of_new)
        _sigmoid_slope(torch.mul(of_new, memory, out=spare), reset, grad_input=of_reset)
        torch.mul(of_new, reset, out=of_memory)
        of_h = torch.bmm(of_gate, weight).addcmul_(of_h, kept)
    of_weight, of_own_bias = _weight_gradient(of_gates, before), of_gates.sum((1, 2))
    of_gates[..., -of_h.shape[-1] :] = of_news  # so far it was that of the state's share
    return [of_gates, of_h, of_weight, of_gates.sum((1, 2)), of_own_bias]


_lstm_forward_operator = _operators.defined("lstm", _lstm_forward, _lstm_results)
_lstm_backward_operator = _operators.defined("lstm_backward", _lstm_backward, _lstm_slopes)
_onednn_forward_operator = _operators.defined("onednn_lstm", _onednn_forward, _onednn_forward)
_gru_forward_operator = _operators.defined("gru", _gru_forward, _gru_results)
_gru_backward_operator = _operators.defined("gru_backward", _gru_backward, _gru_slopes)
