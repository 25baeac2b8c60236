"""Functions that are computed again for their derivatives, whole or in blocks of rows, so that little is held.

This is gradient checkpointing for `torch.func`, which refuses the hooks of `torch.utils.checkpoint`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fnunsup._numerics import row_slices


def blockwise(fn: Callable[..., Tensor], size: int, by_row: Sequence[Tensor], shared: Sequence[Tensor]) -> Tensor:
    """`fn(*by_row, *shared)`, which treats each row alone, `size` rows at a time. `fn` must close over no tensor."""
    if len(by_row[0]) <= size:
        return fn(*by_row, *shared)
    plan = _Plan(lambda *args: (fn(*args),), size, [True] * len(by_row) + [False] * len(shared), [True])
    return _Blockwise.apply(plan, *by_row, *shared)[0]


def recomputed(fn: Callable[..., Any], args: Sequence[Tensor], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The `results` of `fn(*args)`, without the graph that led to them. `fn` must close over no tensor."""
    plan = _Plan(fn, 0, [False] * len(args), [False] * len(results))
    return _Blockwise.apply(plan, *args, *(x.detach() for x in results))


@dataclass
class _Plan:
    fn: Callable[..., tuple[Tensor, ...]]
    size: int
    split: list[bool]  # for each argument, whether it is cut into blocks; if any is, the first is
    joined: list[bool]  # for each result, whether the blocks' results are concatenated, or else summed


class _Blockwise(torch.autograd.Function):
    """Any tensors after the plan's arguments are its results, where those are known already."""

    generate_vmap_rule = True

    @staticmethod
    def forward(plan: _Plan, *args: Tensor) -> tuple[Tensor, ...]:
        if known := args[len(plan.split) :]:
            return tuple(x.clone() for x in known)
        if not any(plan.split):
            return plan.fn(*args)

        def block(rows: slice) -> tuple[Tensor, ...]:
            return plan.fn(*(x[rows] if cut else x for x, cut in zip(args, plan.split, strict=True)))

        # Joined at once: small results kept in a list would pin each freed block in glibc's heap.
        first, *others = row_slices(len(args[0]), plan.size)
        results = block(first)
        for rows in others:
            results = tuple(map(_combined, results, block(rows), plan.joined))
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.plan, args = inputs[0], inputs[1 : 1 + len(inputs[0].split)]
        ctx.save_for_backward(*args)
        ctx.save_for_forward(*args)

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        plan, wanted = ctx.plan, ctx.needs_input_grad[1 : 1 + len(ctx.plan.split)]

        def pull_back(*both: Tensor) -> tuple[Tensor, ...]:
            return _vjp(plan.fn, both[: len(wanted)], wanted)[1](both[len(wanted) :])

        # `torch.func.grad` records the backward pass too, so a plain loop here would keep every block.
        reverse = _Plan(pull_back, plan.size, plan.split + plan.joined, list(compress(plan.split, wanted)))
        found = iter(_Blockwise.apply(reverse, *ctx.saved_tensors, *slopes))
        return None, *(next(found) if needed else None for needed in ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        plan, args = ctx.plan, ctx.saved_tensors
        floats = [x.is_floating_point() for x in args]

        def push_forward(*both: Tensor) -> tuple[Tensor, ...]:
            # Forward mode cannot be nested here. The pull-back is linear, and its own pull-back is the derivative.
            results, pull_back = _vjp(plan.fn, both[: len(args)], floats)
            return torch.func.vjp(pull_back, results)[1](both[len(args) :])[0]

        ahead = _Plan(push_forward, plan.size, [*plan.split, *compress(plan.split, floats)], plan.joined)
        return _Blockwise.forward(ahead, *args, *compress(tangents, floats))


def _combined(old: Tensor, new: Tensor, joined: bool) -> Tensor:
    return torch.cat([old, new]) if joined else old + new


def _vjp(fn: Callable[..., Any], args: Sequence[Tensor], chosen: Sequence[bool]) -> Any:
    """`torch.func.vjp` with respect to the `chosen` arguments alone."""

    def partial(*some: Tensor) -> Any:
        given = iter(some)
        return fn(*(next(given) if on else x for x, on in zip(args, chosen, strict=True)))

    return torch.func.vjp(partial, *compress(args, chosen))
