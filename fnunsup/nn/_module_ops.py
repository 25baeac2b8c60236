"""Stand-ins for the torch functions that draw random numbers, write state or batch badly over runs."""

import functools
import math
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnunsup import random
from fnunsup.nn._arguments import in_bounds
from fnunsup.nn._standardize import OverGroups, standardize
from fnunsup.nn.norms import with_own_statistics, with_statistics
from fnunsup.nn.transformers import attention_scores
from fnunsup.random import Key


class PureOps(TorchFunctionMode):
    """Active during one call of a module. The stand-ins' arguments have torch's names, since callers use them."""

    def __init__(self, key: Key | None, originals: Mapping[int, str]) -> None:
        """`originals` names, by `id`, the module's own weights, which the call must not reach."""
        super().__init__()
        self._originals = originals
        self._key, self._draws = key, 0
        self._moved: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if stale := [self._originals[id(x)] for x in (*args, *kwargs.values()) if id(x) in self._originals]:
            raise ValueError(
                f"the module reaches {stale[0]!r} through a closure or a list, where params cannot replace it; "
                "read it from `self` in `forward`"
            )
        if func in _STAND_INS:
            return _STAND_INS[func](self, *args, **kwargs)
        if func in _MADE_OF_OTHERS:
            with self:
                return _MADE_OF_OTHERS[func](*args, **kwargs)
        if _is_random(name := getattr(func, "__name__", "")):
            raise ValueError(f"`{name}` would use torch's global random numbers, and `from_module` has no keyed form")
        return func(*args, **kwargs)

    def latest(self, statistic: Tensor) -> Tensor:
        """A batch norm's buffer after the batches that it has seen in this call."""
        return self._moved.get(statistic, statistic)

    def key(self) -> Key:
        if self._key is None:
            raise ValueError(
                "the module draws random numbers even in inference; pass `apply` a key, "
                "or give its F.dropout `training=self.training`"
            )
        self._draws += 1
        return random.fold_in(self._key, self._draws)

    def dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, shared_axes: int = 0
    ) -> Tensor:
        if not training or p == 0:
            return input
        shape = (*input.shape[: input.ndim - shared_axes], *[1] * shared_axes)
        return torch.where(random.bernoulli(self.key(), p, shape), 0, input / ((1 - p) or 1))

    def dropout2d(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.dropout(input, *args, **kwargs, shared_axes=input.ndim - 2)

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
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        scores = attention_scores(query, key, is_causal, scale)
        if attn_mask is None:
            return self.dropout(scores.softmax(-1), dropout_p) @ value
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
        weight, bias = _affine(input, weight, bias)
        if not training:
            y = with_statistics(input, self.latest(running_mean), self.latest(running_var), weight, bias, eps)
            return y.to(input.dtype)
        y, batch = with_own_statistics(input, weight, bias, eps)
        if running_mean is not None:
            for buffer, new in (running_mean, batch["mean"]), (running_var, batch["variance"]):
                old = self.latest(buffer)
                self._moved[buffer] = (old + momentum * (new - old)).to(old.dtype)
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
        return standardize(OverGroups(input.shape[1] // num_groups, eps), input, *_affine(input, weight, bias))[0]

    def embedding(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return F.embedding(in_bounds(input, len(weight)), weight, *args, **kwargs)

    def weight_norm(self, v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
        return v * (g / v.square().sum_to_size(g.shape).sqrt())

    def bernoulli(self, input: Tensor, p: float | Tensor | None = None) -> Tensor:
        return random.bernoulli(self.key(), input if p is None else p, input.shape).to(input.dtype)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """A norm's scale and bias, with neutral ones for those that it lacks."""
    if scale is None:
        scale = torch.ones(x.shape[1], dtype=x.dtype if bias is None else bias.dtype, device=x.device)
    return scale, torch.zeros_like(scale) if bias is None else bias


def _sized(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def stand_in(ops: PureOps, *shape: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Tensor:
        shape = size or (shape[0] if len(shape) == 1 else shape)
        return draw(ops.key(), shape, dtype=dtype).to(device=device)

    return stand_in


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def stand_in(ops: PureOps, input: Tensor, *, dtype: Any = None, device: Any = None) -> Tensor:
        return draw(ops.key(), input.shape, dtype=dtype or input.dtype).to(device or input.device)

    return stand_in


def _body(func: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that does not hand itself to a mode, though the calls in it do.

    Torch's own way to do this, `overrides.redispatch_function`, is not in 2.11.
    """
    checks = dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    return FunctionType(func.__code__, func.__globals__ | checks, argdefs=func.__defaults__)


@functools.cache
def _is_random(name: str) -> bool:
    if name.startswith("_") or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags for overload in overloads)


_STAND_INS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.dropout: PureOps.dropout,
    F.dropout1d: functools.partial(PureOps.dropout, shared_axes=1),
    F.dropout2d: PureOps.dropout2d,
    F.dropout3d: functools.partial(PureOps.dropout, shared_axes=3),
    torch.dropout: lambda ops, input, p, train: ops.dropout(input, p, train),
    F.scaled_dot_product_attention: PureOps.attention,
    F.batch_norm: PureOps.batch_norm,
    F.group_norm: PureOps.group_norm,
    F.embedding: PureOps.embedding,
    torch._weight_norm: PureOps.weight_norm,
    torch.rand: _sized(random.uniform),
    torch.randn: _sized(random.normal),
    torch.rand_like: _like(random.uniform),
    torch.randn_like: _like(random.normal),
    torch.bernoulli: PureOps.bernoulli,
    Tensor.bernoulli: PureOps.bernoulli,
    Tensor.bernoulli_: lambda ops, x, p=0.5: x.copy_(ops.bernoulli(x, p)),
}
# A mode sees only the outermost call, unless it looks inside these.
_MADE_OF_OTHERS = {func: _body(func) for func in (F.multi_head_attention_forward, F.gumbel_softmax)}
