"""Gradient checkpointing that works under `torch.func`, which refuses the hooks of `torch.utils.checkpoint`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def recomputed(fn: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """`fn(*args)`, keeping only `args` for its derivatives. Every tensor that `fn` uses must be among them."""
    return _Recomputed.apply(lambda *args: (fn(*args),), *args)[0]


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(fn: Callable[..., tuple[Tensor, ...]], *args: Tensor) -> tuple[Tensor, ...]:
        return fn(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.fn, *args = inputs
        ctx.save_for_backward(*args)
        ctx.save_for_forward(*args)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        fn, args, wanted = ctx.fn, ctx.saved_tensors, ctx.needs_input_grad[1:]
        count = len(args)

        def pull_back(*both: Tensor) -> tuple[Tensor, ...]:
            partial, point = _of_some(fn, both[:count], wanted)
            return torch.func.vjp(partial, *point)[1](both[count:])

        # `torch.func.grad` records the backward pass too, which would keep all that was just recomputed.
        found = iter(_Recomputed.apply(pull_back, *args, *slopes))
        return None, *(next(found) if needed else None for needed in wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        args = ctx.saved_tensors
        wanted = tuple(t is not None and x.is_floating_point() for x, t in zip(args, tangents, strict=True))
        partial, point = _of_some(ctx.fn, args, wanted)
        # The pull-back is linear, and its own pull-back is the derivative. Forward mode cannot be nested here.
        output, pull_back = torch.func.vjp(partial, *point)[:2]
        return torch.func.vjp(pull_back, output)[1](tuple(t for t, on in zip(tangents, wanted, strict=True) if on))[0]


def _of_some(fn: Callable[..., Any], args: tuple[Tensor, ...], chosen: tuple[bool, ...]) -> tuple[Any, list[Tensor]]:
    """`fn` as a function of the `chosen` arguments alone, and their values."""

    def partial(*some: Tensor) -> Any:
        given = iter(some)
        return fn(*(next(given) if on else x for x, on in zip(args, chosen, strict=True)))

    return partial, [x for x, on in zip(args, chosen, strict=True) if on]
