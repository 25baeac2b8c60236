"""Operators that get all runs at once, as plain tensors.

Inside one, code may branch on values and loop over blocks of rows. To `vmap`, tracing and
compilation it is a single node.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Results: TypeAlias = list[Tensor]


def over_runs(name: str, kernel: Callable[..., Results], shapes: Callable[..., Results]) -> Callable[..., Results]:
    """A function of one run's `(x, *others)`, without gradients, which `kernel` computes for all runs.

    The kernel's `x` has a first axis of data sets. Its other arguments and its results have two, of data
    sets and of the runs that share each, so shared data is never copied. `shapes` gives empty results.
    """
    arguments = ", ".join(f"Tensor {argument}" for argument in inspect.signature(kernel).parameters)
    # Not torch.library.custom_op, whose first call spends a second on importing the compiler.
    torch.library.define(f"fnunsup::{name}", f"({arguments}) -> Tensor[]")
    torch.library.impl(f"fnunsup::{name}", "default", kernel)
    torch.library.register_fake(f"fnunsup::{name}", shapes)
    operator = getattr(torch.ops.fnunsup, name).default

    def batched(info: Any, axes: tuple[int | None, ...], *args: Tensor) -> tuple[Results, list[int]]:
        size, into = info.batch_size, 1 if axes[0] is None else 0

        def merged(arg: Tensor, axis: int | None) -> Tensor:
            if axis is None:
                arg, axis = arg.expand(size, *arg.shape), 0
            return arg.movedim(axis, into).flatten(into, into + 1)

        x = args[0] if axes[0] is None else merged(args[0], axes[0])
        results = operator(x, *map(merged, args[1:], axes[1:]))
        return [result.unflatten(into, (size, -1)) for result in results], [into] * len(results)

    def one_run(x: Tensor, *others: Tensor) -> Results:
        return [result[0, 0] for result in operator(x.detach()[None], *(y.detach()[None, None] for y in others))]

    torch.library.register_vmap(f"fnunsup::{name}", batched)
    return one_run
