"""An objective with its example inputs, in a form that the checks can vary."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.data.arrays import to_tensor
from fnunsup.testing._float64 import Float64
from fnunsup.testing._purity import copied
from fnunsup.testing._verdicts import must_run
from fnunsup.tree import Tree


@dataclass(frozen=True)
class Subject:
    objective: Callable[..., Any]
    inputs: dict[str, Tree]  # by the objective's own names, in order
    exact_inputs: dict[str, Tree]  # the same in float64; a module cannot be converted inside `grad`
    reference: Callable[..., Any] | None
    invariant: Mapping[str, Callable[..., Any]]
    shared: list[str]
    fixed: list[str]
    coupled: bool
    scalar: bool

    def arguments(self, changes: Mapping[str, Tensor], *, exact: bool = False) -> list[Tree]:
        """Fresh inputs, in float64 if `exact`, with the tensors at some paths changed."""
        inputs = tree.replace(self.exact_inputs if exact else self.inputs, changes)
        return list(tree.map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs).values())

    def __call__(self, changes: Mapping[str, Tensor], *, exact: bool = False) -> Tensor:
        arguments = self.arguments(changes, exact=exact)
        with Float64() if exact else contextlib.nullcontext():
            return first(self.objective(*arguments))

    @cached_property
    def value(self) -> Tensor:
        return self({}).detach()

    @cached_property
    def exact_value(self) -> Tensor:
        problem = (
            "The objective does not compute in float64, which this check needs. Look for half precision in what it "
            "closes over or casts to, and for an operation that takes only float32."
        )
        with must_run(problem):
            value = self({}, exact=True).detach()
        if value.dtype != torch.float64 and self.floats:
            raise AssertionError(problem)
        return value

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {path: x.detach() for path, x in tree.paths(self.inputs).items() if isinstance(x, Tensor)}

    @cached_property
    def floats(self) -> dict[str, Tensor]:
        """The tensors that the checks may move."""
        return {path: x for path, x in self.tensors.items() if x.is_floating_point() and _name(path) not in self.fixed}

    @cached_property
    def per_example(self) -> dict[str, Tensor]:
        """The tensors of those inputs that have a row for each value."""
        others = {_name(path) for path, x in self.tensors.items() if not x.ndim or x.shape[:1] != self.value.shape}
        return {path: x for path, x in self.tensors.items() if _name(path) not in {*others, *self.shared}}

    @property
    def rounding(self) -> dict[str, float]:
        """The tolerances of the least precise input: about four digits for float32."""
        dtypes = [x.dtype for x in (*self.tensors.values(), self.value) if x.is_floating_point()]
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        return {"rtol": max(eps**0.5, 1e-7), "atol": 10 * eps * self._unit}

    @property
    def exact(self) -> dict[str, float]:
        """The tolerances of float64, with room for a constant that was rounded to float32."""
        return {"rtol": 1e-6, "atol": 1e-12 * self._unit}

    @cached_property
    def _unit(self) -> float:
        """Below 1 if all inputs are tiny, for a fixed absolute tolerance would then excuse any value."""
        sizes = [x.nan_to_num(0, 0, 0).abs().max() for x in self.floats.values() if x.numel()]
        return min(1, 10 * max(map(float, sizes), default=0) or 1) ** 2


def named(objective: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Tree]:
    """The inputs under the names of the objective's parameters, with arrays as tensors."""
    try:
        signature = inspect.signature(getattr(objective, "forward", objective))
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:  # one of torch's built-in functions
        names = []
    names += [f"input{i}" for i in range(len(names), len(inputs))]
    return {
        name: tree.map(lambda x, n=name: to_tensor(x, n) if isinstance(x, np.ndarray) or hasattr(x, "iloc") else x, own)
        for name, own in zip(names, inputs, strict=False)
    }


def first(result: Any) -> Any:
    """The value in a result such as `(losses, info)`."""
    return result[0] if isinstance(result, tuple) else result


def in_float64(inputs: Tree) -> Tree:
    def one(x: Any) -> Any:
        return x.double() if isinstance(x, torch.nn.Module) or (isinstance(x, Tensor) and x.is_floating_point()) else x

    return tree.map(one, copied(inputs))


def _name(path: str) -> str:
    return path.split("/")[0]
