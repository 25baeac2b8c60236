"""What happens to each torch function that a module calls.

`Guard` checks its operands. `PureOps` replaces the functions that draw random numbers, write state or batch badly,
and `PATCHES` those that it cannot see.
"""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch.autograd_function import custom_function_call

from fnunsup import _checks, random
from fnunsup._draws import Draws, storage
from fnunsup._masks import zero_where
from fnunsup._numerics import widen
from fnunsup._patches import Patches
from fnunsup.nn import _functional, _kernels, _layout
from fnunsup.nn._arguments import in_bounds
from fnunsup.nn._standardize import OverGroups, affine, layer_norm, standardize
from fnunsup.nn.modules import _recurrent
from fnunsup.nn.norms import with_own_statistics, with_statistics
from fnunsup.nn.transformers import attention_scores
from fnunsup.random import Key

_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__set__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|.shift)__")
_RESHAPING = {"squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"}
_CASTS = {Tensor.to, Tensor.type_as}
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
}


class NeedsUsualLayout(BaseException):
    """The module can tell that its images lie with their channels last. Its own `except` should not catch this."""


class Guard:
    """Refuses the reads and writes of tensors that params would not follow."""

    def __init__(self, stale: Mapping[int, str], read_only: Iterable[tuple[str, Tensor]]) -> None:
        """`stale` says, by a tensor's `id`, why it cannot be read. `read_only` is gone through at the first write."""
        self._stale, self._read_only = stale, read_only
        self.parted: set[Any] = set()  # storages where a write would have another effect in the usual layout

    def check(self, func: Any, args: Any, kwargs: Mapping[str, Any], operands: list[Tensor]) -> None:
        for x in operands:
            if id(x) in self._stale and func not in _DESCRIBING and (x is operands[0] or func not in _CASTS):
                raise ValueError(self._stale[id(x)])
        if kwargs.get("out") is not None:
            self.check_write(*tensors_in([kwargs["out"]]))
        elif (kwargs.get("inplace") or writes(getattr(func, "__name__", ""))) and not _changes_nothing(func, args):
            self.check_write(*(tensors_in(args[:1]) or operands[:1]))

    def check_write(self, *targets: Tensor) -> None:
        for x in targets:
            if storage(x) in self.parted:
                raise NeedsUsualLayout
            if name := self._names.get(storage(x)):
                raise ValueError(cannot_change(name))

    @functools.cached_property
    def _names(self) -> dict[torch.UntypedStorage | None, str]:
        return {place: name for name, x in self._read_only if (place := storage(x)) is not None}


def cannot_change(name: str) -> str:
    return (
        f"the module changes {name!r}, but only a buffer that is in the params can change; compute a new tensor, "
        "as in `self.weight * self.mask`, keep state in a finite buffer, or constrain weights with fu.map_params"
    )


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    """Also those in a list, as `torch.cat` takes them."""
    found = []
    for x in arguments:
        if isinstance(x, Tensor):
            found.append(x)
        elif type(x) in (list, tuple):
            found += tensors_in(x)
    return found


@functools.cache
def writes(name: str) -> bool:
    return bool(_IN_PLACE.fullmatch(name)) and name not in _RESHAPING


def _changes_nothing(func: Any, args: Any) -> bool:
    """As when a `train` method freezes what is frozen already."""
    if func in (Tensor.requires_grad_, Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
        return args[0].requires_grad == (*args, True)[1]
    return func == Tensor.grad.__set__  # type: ignore[union-attr]


class PureOps(Draws):
    """Active during one call of a module."""

    def __init__(self, key: Key | None, guard: Guard) -> None:
        super().__init__(key)
        self._guard = guard
        self._buffers: set[int] = set()
        self._coin: Tensor | None = None  # the latest uniform draw of one number
        self.met_own_backward = False
        self.tape: Callable[..., Any] | None = None  # within a checkpointed function, it gets each call first

    def redirect(self, originals: Mapping[Tensor, Tensor], buffers: Iterable[Tensor]) -> None:
        """Give the module's untrained tensors their values for this call, and say which of those are buffers."""
        self._moved |= {id(old): (old, new) for old, new in originals.items() if old is not new}
        self._buffers = set(map(id, buffers))

    def is_buffer(self, x: Tensor) -> bool:
        return id(x) in self._buffers

    def detach_statistic(self, buffer: Tensor) -> None:
        """Or a batch norm's new statistics would hold on to the activations that they came from."""
        if id(buffer) in self._moved:
            self._moved[id(buffer)] = buffer, self.read(buffer)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (tape := self.tape) is None:
            return self.run(func, args, kwargs or {})
        self.tape = None  # for the calls that this one is made of
        try:
            return tape(func, args, kwargs or {})
        finally:
            self.tape = tape

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((*args, *kwargs.values()))
        if (self._outdated or not self._moved.keys().isdisjoint(map(id, operands))) and func not in _BATCH_NORMS:
            args, kwargs = self.current(args, kwargs)
        self._guard.check(func, args, kwargs, operands)
        self.met_own_backward |= _is_autograd_function(func)
        if _layout.in_use() and func in _WITH_CHANNELS_LAST:
            return _WITH_CHANNELS_LAST[func](self, func, *args, **kwargs)
        if func in _STAND_INS:
            return _STAND_INS[func](self, *args, **kwargs)
        if func in _MADE_OF_OTHERS:
            with self:
                return _MADE_OF_OTHERS[func](*args, **kwargs)
        return self.call(func, args, kwargs)

    def read(self, x: Tensor) -> Tensor:
        """As the module sees it: no gradient goes through a batch norm's running statistics."""
        return self.latest(x).detach() if id(x) in self._moved and id(x) in self._buffers else self.latest(x)

    def write(self, target: Tensor, value: Tensor) -> Tensor:
        self._guard.check_write(target)
        return super().write(target, value)

    def reshaped(self, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """What gives a view in one layout may give a copy in the other. Only a write could tell them apart."""
        try:
            result = func(input, *args, **kwargs)
        except RuntimeError:
            result = func(_layout.usual(input), *args, **kwargs)
        may_hide_copy = input.ndim > 2 and func not in (Tensor.view, Tensor.view_as)
        if may_hide_copy or storage(result) is not storage(input):
            self._guard.parted |= {storage(result), storage(input)}
        return result

    def resized(self, func: Any, input: Tensor, *args: Any, **options: Any) -> Tensor:
        def resize(x: Tensor) -> Tensor:
            return func(x, *args, **options)

        if input.ndim != 4:  # one image has its channels first
            return resize(input)
        if func is F.adaptive_avg_pool2d and [*args, *options.values()] in ([1], [(1, 1)], [[1, 1]]):
            return _functional.spatial_mean(input)[..., None, None]
        if func is F.interpolate:  # torch does not keep its input for the gradient, as the kernel does
            self._guard.parted.add(storage(input))
        return _functional.channelwise(resize, input, 4 if func is F.interpolate else 1)

    def dropout(self, input: Tensor, p: float, train: bool = True, *, by_channel: bool = False) -> Tensor:
        _checks.share("p", p)
        if not train or p == 0:
            return input
        shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if by_channel else input.shape
        return zero_where(random.bernoulli(self.key(), p, shape), input / ((1 - p) or 1))

    def dropout_(self, input: Tensor, p: float, train: bool, *, by_channel: bool = False) -> Tensor:
        result = self.dropout(input, p, train, by_channel=by_channel)
        return input if result is input else self.write(input, result)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if query.dtype.itemsize < 4 and not torch.is_autocast_enabled(query.device.type):
            wide = widen(query), widen(key), widen(value)  # as torch does, since the scores overflow
            return self.attention(*wide, attn_mask, dropout_p, is_causal, scale, enable_gqa).to(query.dtype)
        if type(attn_mask).__name__ == "CausalBias":  # a tensor whose values mean nothing
            attn_mask = attn_mask._materialize(query.device)  # type: ignore[union-attr]
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scores = attention_scores(query, key, is_causal, scale)
        if attn_mask is None:
            return _functional.product(self.dropout(scores.softmax(-1), dropout_p), value)
        if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
            raise TypeError(f"`attn_mask` must be bool or floating-point, not {attn_mask.dtype}")
        attn_mask.expand(scores.shape)  # raises for a mask that would enlarge the result
        if _kernels.pay(scores) and not is_causal:  # the same, with the slow passes over the mask alone
            bias = torch.where(attn_mask, 0, -math.inf).to(scores.dtype) if attn_mask.dtype == torch.bool else attn_mask
            blind = bias.isneginf().all(-1, keepdim=True)
            weights = (scores + bias.masked_fill(blind, 0)).softmax(-1)
            return _functional.product(self.dropout(weights, dropout_p), value) * (~blind).to(value.dtype)
        scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        blind = scores.isneginf().all(-1, keepdim=True)  # a query that may see nothing gives 0, not NaN
        return self.dropout(scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0), dropout_p) @ value

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        input, weight, bias = map(self.read, (input, *affine(input, weight, bias)))
        if not training:
            y = with_statistics(input, self.read(running_mean), self.read(running_var), weight, bias, eps)
            return y.to(input.dtype)
        y, batch = with_own_statistics(input, weight, bias, eps)
        if running_mean is not None:
            for buffer, new in (running_mean, batch["mean"]), (running_var, batch["variance"]):
                old = self.latest(buffer)
                new = (old + momentum * (new - old)).to(old.dtype)
                self._guard.check_write(old)
                if id(buffer) in self._buffers:
                    self._moved[id(buffer)] = buffer, new
                else:  # such as a slice of one
                    self.write(old, new.detach())
        return y

    def group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if input.shape[1] % num_groups:
            raise ValueError(f"`num_groups` must divide the {input.shape[1]} channels, but is {num_groups}")
        return standardize(OverGroups(eps, input.shape[1] // num_groups), input, *affine(input, weight, bias))[0]

    def layer_norm(
        self, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Under vmap, torch's backward pass fails on a half-precision input with float32 weights."""
        if weight is None or not input.is_cpu:  # a GPU's autocast widens the input itself
            return F.layer_norm(input, normalized_shape, weight, *args, **kwargs)
        wide = input.to(torch.promote_types(input.dtype, weight.dtype))
        return layer_norm(wide, normalized_shape, weight, *args, **kwargs).to(input.dtype)

    def embedding(
        self,
        weight: Tensor,
        indices: Tensor,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        if indices.is_floating_point() or indices.dtype == torch.bool:
            raise TypeError(f"an embedding takes integers, not {indices.dtype}")
        if sparse:
            raise ValueError("`sparse` does not work under torch.func; leave it out")
        return torch.embedding(weight, in_bounds(indices, len(weight)), padding_idx, scale_grad_by_freq)

    def lstm_cell(
        self, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        entry, forget, new, output = (F.linear(hx[0], w_hh, b_hh) + F.linear(input, w_ih, b_ih)).chunk(4, 1)
        cell = forget.sigmoid() * hx[1] + entry.sigmoid() * new.tanh()
        return output.sigmoid() * cell.tanh(), cell

    def weight_norm(self, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
        wide = widen(v)
        return (wide * (g / wide.square().sum_to_size(g.shape).sqrt())).to(v.dtype)

    def rand(self, *args: Any, **options: Any) -> Tensor:
        result = self.call(torch.rand, args, options)
        self._coin = None if result.ndim else result
        return result

    def less(self, input: Tensor, other: Any) -> Tensor | bool:
        """LayerDrop asks `if torch.rand([]) < rate`. At the usual rate of 0 the answer needs no value."""
        return False if input is self._coin and type(other) in (int, float) and other <= 0 else input < other


def _is_autograd_function(func: Any) -> bool:
    """Under torch.func, a mode sees it as one call. Elsewhere it sees the calls inside, where forward mode is off."""
    return func is custom_function_call or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _convolution(name: str) -> Callable[..., Tensor]:
    middle = ["output_padding", "groups", "dilation"] if "transpose" in name else ["dilation", "groups"]

    def stand_in(ops: PureOps, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **options: Any) -> Tensor:
        options |= zip(["stride", "padding", *middle], args, strict=False)
        return _functional.convolution(name, input, weight, bias, **options)

    return stand_in


def _linear(ops: PureOps, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Unless the rows are one block, torch takes a product with a frozen weight for each run and each sequence."""
    is_frozen = not weight.requires_grad and _checks.readable()
    return F.linear(input.contiguous() if is_frozen and input.ndim > 2 else input, weight, bias)


def _silu(ops: PureOps, input: Tensor, inplace: bool = False) -> Tensor:
    return F.silu(input, inplace) if inplace else _functional.silu(input)


def _requires_grad_(ops: PureOps, input: Tensor, requires_grad: bool = True) -> Tensor:
    """Checkpointing asks it of a first activation. torch.func refuses it, and tracks what is needed anyway."""
    if requires_grad and torch._C._are_functorch_transforms_active():
        return input
    return input.requires_grad_(requires_grad)


def _concatenated(ops: PureOps, func: Any, tensors: Any, *args: Any, **options: Any) -> Tensor:
    by_channels = (args, options) in (((1,), {}), ((), {"dim": 1}))
    return _functional.concatenated(tensors) if by_channels else func(tensors, *args, **options)


def _by_strides(*args: Any, **options: Any) -> Tensor:
    raise NeedsUsualLayout


def _native_batch_norm(
    ops: PureOps, input: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, *options: Any
) -> Tensor:
    return ops.batch_norm(input, running_mean, running_var, weight, bias, *options[:3])


def _body(func: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to a mode, though the calls in it do.

    Torch's own way to do this, `overrides.redispatch_function`, is not in 2.11.
    """
    checks = dict.fromkeys(
        ["has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"], lambda *_: False
    )
    return FunctionType(func.__code__, func.__globals__ | checks, argdefs=func.__defaults__)


PATCHES = Patches(
    {
        "torch.nn.modules.rnn:RNNBase.flatten_parameters": lambda self: None,  # it reads their addresses on a GPU
        # Told that no value can be read, transformers does not look whether a mask hides anything.
        "transformers.utils.import_utils:is_cuda_stream_capturing": lambda: True,
        # GPT-2 spells it out in eight passes, which for many runs leave the cache. A compiler fuses them itself.
        "transformers.activations:NewGELUActivation.forward": lambda self, input: (
            F.gelu(input, approximate="tanh") if _checks.readable() else NotImplemented
        ),
    }
)
_BATCH_NORMS = {F.batch_norm, torch.batch_norm}
_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.dropout: PureOps.dropout,
    torch.dropout_: PureOps.dropout_,
    torch.feature_dropout: functools.partial(PureOps.dropout, by_channel=True),
    torch.feature_dropout_: functools.partial(PureOps.dropout_, by_channel=True),
    F.scaled_dot_product_attention: PureOps.attention,
    **{getattr(F, name): _convolution(name) for axes in "123" for name in (f"conv{axes}d", f"conv_transpose{axes}d")},
    F.linear: _linear,
    F.silu: _silu,
    F.batch_norm: PureOps.batch_norm,
    torch.batch_norm: _native_batch_norm,
    F.layer_norm: PureOps.layer_norm,
    F.group_norm: PureOps.group_norm,
    torch.embedding: PureOps.embedding,
    torch.lstm_cell: PureOps.lstm_cell,
    torch._weight_norm: PureOps.weight_norm,
    torch.lstm: functools.partial(_recurrent.layers, _recurrent.lstm),
    torch.gru: functools.partial(_recurrent.layers, _recurrent.gru),
    torch.rnn_tanh: functools.partial(_recurrent.layers, _recurrent.elman(torch.tanh)),
    torch.rnn_relu: functools.partial(_recurrent.layers, _recurrent.elman(torch.relu)),
    torch.rand: PureOps.rand,
    Tensor.lt: PureOps.less,
    Tensor.requires_grad_: _requires_grad_,
    Tensor.data.__get__: lambda ops, x: x.detach(),  # type: ignore[attr-defined]  # which vmap and tracing can follow
}
# These come first once a convolution has given its result in that layout. They also get the function.
_WITH_CHANNELS_LAST: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.interpolate], PureOps.resized),
    **dict.fromkeys([Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, torch.reshape], PureOps.reshaped),
    **dict.fromkeys([Tensor.flatten, torch.flatten, Tensor.ravel, torch.ravel, Tensor.contiguous], PureOps.reshaped),
    **dict.fromkeys([Tensor.stride, Tensor.as_strided, torch.as_strided], _by_strides),
    torch.cat: _concatenated,
}
# A mode sees only the outermost call, unless it looks inside these.
_MADE_OF_OTHERS = {
    func: _body(func)
    for func in (
        *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
        *(F.embedding, F.embedding_bag, F.multi_head_attention_forward),
    )
}
