"""Custom operators, in which code sees plain tensors: it may read them, loop over blocks of rows or call SciPy.

To `vmap`, tracing and compilation each is a single node.
"""

import functools
import inspect
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeAlias

import torch
from torch import Tensor

Kernel: TypeAlias = Callable[..., list[Tensor]]

per_run_seconds = 0.0  # spent so far inside the operators of `per_run`, which no compiler can shorten


def per_run(name: str, kernel: Kernel, shapes: Kernel, *, what: str) -> Kernel:
    """`kernel` as an operator in which the runs take turns, for work whose shapes depend on the values.

    `shapes` gives empty results, and `what` names the work in errors.
    """

    @functools.wraps(kernel)
    def timed(*args: Tensor) -> list[Tensor]:
        global per_run_seconds
        start, results = monotonic(), kernel(*args)
        per_run_seconds += monotonic() - start
        return results

    operator = defined(name, timed, shapes)

    def call(*args: Tensor) -> list[Tensor]:
        if torch.is_grad_enabled() and any(x.requires_grad for x in args):
            raise ValueError(f"{what} has no derivative; detach its inputs, or call it outside `grad`")
        return operator(*args)

    def batched(info: Any, axes: tuple[int | None, ...], *args: Tensor) -> tuple[list[Tensor], list[int]]:
        runs = [
            call(*(x if axis is None else x.select(axis, run) for x, axis in zip(args, axes, strict=True)))
            for run in range(info.batch_size)
        ]
        return [torch.stack(results) for results in zip(*runs, strict=True)], [0] * len(runs[0])

    torch.library.register_vmap(operator, batched)
    return call


def over_runs(name: str, kernel: Kernel, shapes: Kernel) -> Kernel:
    """A function of one run's `(x, *others)`, without gradients, which `kernel` computes for all runs.

    The kernel's `x` has a first axis of data sets. Its other arguments and its results have two, of data
    sets and of the runs that share each, so shared data is never copied. `shapes` gives empty results.
    """
    operator = defined(name, kernel, shapes)

    def batched(info: Any, axes: tuple[int | None, ...], *args: Tensor) -> tuple[list[Tensor], list[int]]:
        size, into = info.batch_size, 1 if axes[0] is None else 0

        def merged(arg: Tensor, axis: int | None) -> Tensor:
            if axis is None:
                arg, axis = arg.expand(size, *arg.shape), 0
            return arg.movedim(axis, into).flatten(into, into + 1)

        x = args[0] if axes[0] is None else merged(args[0], axes[0])
        results = operator(x, *map(merged, args[1:], axes[1:]))
        return [result.unflatten(into, (size, -1)) for result in results], [into] * len(results)

    def one_run(x: Tensor, *others: Tensor) -> list[Tensor]:
        return [result[0, 0] for result in operator(x.detach()[None], *(y.detach()[None, None] for y in others))]

    torch.library.register_vmap(operator, batched)
    return one_run


def zero_after(x: Tensor) -> Tensor:
    """An integer 0 that a compiler cannot know before it has worked out all of `x`. What adds it has to wait."""
    return _zero_after(x.detach())[0]


def _zero(x: Tensor) -> list[Tensor]:
    return [x.new_zeros((), dtype=torch.int64)]


def defined(name: str, kernel: Kernel, shapes: Kernel) -> Any:
    """The bare operator, for a caller that has its own rules for `vmap` and gradients."""
    arguments = ", ".join(f"Tensor {argument}" for argument in inspect.signature(kernel).parameters)
    # Not torch.library.custom_op, whose first call spends a second on importing the compiler.
    torch.library.define(f"fnunsup::{name}", f"({arguments}) -> Tensor[]")
    torch.library.impl(f"fnunsup::{name}", "default", kernel)
    torch.library.register_fake(f"fnunsup::{name}", shapes)
    return getattr(torch.ops.fnunsup, name).default


_zero_after = defined("zero_after", _zero, _zero)
torch.library.register_vmap(_zero_after, lambda info, axes, x: (_zero_after(x), [None]))
