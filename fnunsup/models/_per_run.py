"""Operators for work whose shapes depend on the values, and so differ from run to run.

Inside one, code sees the plain tensors of one run, and may read them or call SciPy. To tracing and
compilation it is a single node, and under `vmap` the runs take turns.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Kernel: TypeAlias = Callable[..., list[Tensor]]


def per_run(name: str, kernel: Kernel, shapes: Kernel, *, what: str) -> Kernel:
    """`kernel` as an operator. `shapes` gives empty results, and `what` names the work in errors."""
    arguments = ", ".join(f"Tensor {argument}" for argument in inspect.signature(kernel).parameters)
    torch.library.define(f"fnunsup::{name}", f"({arguments}) -> Tensor[]")
    torch.library.impl(f"fnunsup::{name}", "default", kernel)
    torch.library.register_fake(f"fnunsup::{name}", shapes)
    operator = getattr(torch.ops.fnunsup, name).default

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

    torch.library.register_vmap(f"fnunsup::{name}", batched)
    return call
