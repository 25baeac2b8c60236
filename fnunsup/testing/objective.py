"""`check_objective`, and a check for each property of an objective. `_CHECKS`, at the end, gives their order."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnunsup import random, tree
from fnunsup.data.arrays import to_tensor
from fnunsup.testing._shared import (
    Names,
    copied,
    difference,
    keys_used_once,
    must_run,
    names,
    require_close,
    require_pure,
    run_checks,
)
from fnunsup.tree import Tree

_DIRECTIONS = 3
_LARGE = 200  # its exponential overflows float32, but not float64


def check_objective(
    objective: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    invariant: Mapping[str, Callable[..., Any]] | None = None,
    shared: Names = (),
    fixed: Names = (),
    surrogate: Names = (),
    coupled: bool = False,
    scalar: bool = False,
    skip: Names = (),
) -> None:
    """Raise an AssertionError that says what is wrong with `objective(*inputs)`, if anything is.

    The "extremes" check sets an input to zero, scales it to 200 with its signs kept, or makes all examples equal. An
    input in [0, 1] is rounded to 0 and 1. The checks in float64 also widen the float32 tensors and modules that the
    objective closes over, and ignore its casts to float32.

    Args:
        objective: Gives one value per example, or a tuple that starts with those.
        inputs: A few examples. Arrays, trees of them and modules are varied; the rest is passed as it is.
        reference: The same value computed another way. It gets the inputs in float64.
        invariant: Changes that leave the value alone, by name. Each maps the inputs to new ones.
        shared: Inputs that belong to no example, though they happen to have as many rows.
        fixed: Inputs that are not differentiated or pushed to extremes, such as a stop-gradient's target. A part of
            a tree is named by its path, such as "params/target".
        surrogate: Inputs, or parts of them, whose gradient is meant to differ from the value's, such as those before a
            straight-through estimator. It must still be finite, and is not compared with finite differences.
        coupled: An example's value depends on the other examples, as in a contrastive loss.
        scalar: There is only one value, for the whole batch.
        skip: Checks to leave out, by the name that starts their message.

    >>> check_objective(lambda x: x.square().sum(1), torch.randn(5, 3), invariant={"negating": lambda x: -x})
    """
    if not callable(objective):
        raise TypeError(f"`objective` must be a function of the inputs, not a {type(objective).__name__}")
    if not isinstance(invariant, Mapping | None):
        raise TypeError("`invariant` must be a dict from names to functions, such as {'negating': lambda x: -x}")
    given = copied(_named(objective, inputs))
    if not any(isinstance(x, Tensor) for x in tree.leaves(given)):
        raise ValueError("`inputs` has no array; pass example inputs after the objective: check_objective(f, x, y)")
    exempt = names("shared", shared, given), _leaves("fixed", fixed, given), _leaves("surrogate", surrogate, given)
    subject = _Subject(objective, given, _in_float64(given), reference, invariant or {}, *exempt, coupled, scalar)
    run_checks(_CHECKS, subject, skip)


@dataclass(frozen=True)
class _Subject:
    objective: Callable[..., Any]
    inputs: dict[str, Tree]  # by the objective's own names, in order
    exact_inputs: dict[str, Tree]  # the same in float64; a module cannot be converted inside `grad`
    reference: Callable[..., Any] | None
    invariant: Mapping[str, Callable[..., Any]]
    shared: list[str]
    fixed: list[str]  # the paths of leaves
    surrogate: list[str]
    coupled: bool
    scalar: bool

    def arguments(self, changes: Mapping[str, Tensor], *, exact: bool = False) -> list[Tree]:
        """Fresh inputs, in float64 if `exact`, with the tensors at some paths changed."""
        inputs = tree.replace(self.exact_inputs if exact else self.inputs, changes)
        return list(tree.map(lambda x: x.clone() if isinstance(x, Tensor) else x, inputs).values())

    def __call__(self, changes: Mapping[str, Tensor], *, exact: bool = False) -> Tensor:
        arguments = self.arguments(changes, exact=exact)
        with _Float64() if exact else contextlib.nullcontext():
            return _value_of(self.objective(*arguments))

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
        return {path: x for path, x in self.tensors.items() if x.is_floating_point() and path not in self.fixed}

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


def _named(objective: Callable[..., Any], inputs: Sequence[Any]) -> dict[str, Tree]:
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


def _leaves(argument: str, parts: Names, inputs: dict[str, Tree]) -> list[str]:
    """The paths in the named inputs or parts of inputs."""
    paths = [path.split("/") for path in tree.paths(inputs)]
    known = dict.fromkeys([*inputs, *("/".join(path[:end]) for path in paths for end in range(2, len(path) + 1))])
    prefixes = tuple(f"{part}/" for part in names(argument, parts, known))
    return [path for path in tree.paths(inputs) if f"{path}/".startswith(prefixes)]


def _value_of(result: Any) -> Any:
    """The value in a result such as `(losses, info)`."""
    return result[0] if isinstance(result, tuple) else result


def _name(path: str) -> str:
    return path.split("/")[0]


def _in_float64(inputs: Tree) -> Tree:
    def one(x: Any) -> Any:
        return x.double() if isinstance(x, torch.nn.Module) or (isinstance(x, Tensor) and x.is_floating_point()) else x

    return tree.map(one, copied(inputs))


class _Float64(TorchFunctionMode):
    """Each operation gets float64 copies of its float32 tensors, so a closed-over module is left as it is."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = Tensor.double if func is Tensor.float else func
        result = func(*_widened(args), **{name: _widened(x) for name, x in (kwargs or {}).items()})
        # A new tensor too, or a later write in place would go to a copy.
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.double() if x.dtype == torch.float32 else x
    if type(x) in (list, tuple):
        return type(x)(map(_widened, x))
    return torch.float64 if x is torch.float32 else x


def _pure(subject: _Subject) -> None:
    require_pure("The objective", subject.objective, subject.inputs)


def _keys(subject: _Subject) -> None:
    with keys_used_once("The objective"):
        subject({})


def _shape(subject: _Subject) -> None:
    if not isinstance(value := subject({}), Tensor) or not value.is_floating_point():
        kind = getattr(value, "dtype", type(value).__name__)
        raise AssertionError(f"The objective must give a floating-point tensor, not {kind}.")
    shapes = {path: tuple(x.shape) for path, x in subject.tensors.items()}
    found = f"gives shape {tuple(value.shape)} for inputs of shapes {shapes}"
    if subject.scalar and value.ndim:
        raise AssertionError(f"The objective is declared `scalar`, but {found}.")
    if not subject.scalar and not subject.per_example:
        remedy = {
            0: "Leave the mean over examples to the caller; if only a whole batch has a value, pass scalar=True.",
            1: "Sum over the features, not over the examples.",
        }.get(value.ndim, "Sum over the features, and look for accidental broadcasting, as of [rows, 1] with [rows].")
        raise AssertionError(f"The objective must give one value per example, but {found}. {remedy}")
    if not value.isfinite().all():
        raise AssertionError(f"The objective is NaN or infinite on the inputs as given: {value}.")


def _examples(subject: _Subject) -> None:
    if subject.scalar:
        return
    value, rows = subject.value, len(subject.value)
    if rows < 3:
        raise ValueError(f"`inputs` has {rows} examples, too few to tell them apart; pass at least 3")
    everyone, half = torch.arange(rows), rows // 2
    hint = f"If one of {list(subject.per_example)} has no row for each example, name it in `shared`."
    # Noise that is drawn from a key belongs to a position in the batch, not to an example.
    keyed = any(x.dtype == torch.int64 and not x.ndim for x in subject.tensors.values())

    def on(index: Tensor) -> Tensor:
        with must_run(f"The objective fails on a batch of {len(index)}. {hint}"):
            got = subject({path: x[index] for path, x in subject.per_example.items()})
        if got.shape != index.shape:
            raise AssertionError(
                f"The objective gives shape {tuple(got.shape)} for a batch of {len(index)}. "
                f"Look for `.squeeze()`, or a sum over the wrong axis. {hint}"
            )
        return got

    mixed = (
        "An example's value depends on the rest of the batch. Look for accidental broadcasting, as of [rows, 1] with "
        f"[rows], or a mean or maximum over examples. If that is meant, pass coupled=True. {hint}"
    )
    for size in (2 if subject.coupled else 1), rows - 1:
        got = on(everyone[:size])
        if not (subject.coupled or keyed):
            require_close(got, value[:size], mixed, **subject.rounding)
    if not subject.coupled:
        require_close(on(everyone.clamp(max=half))[:half], value[:half], mixed, **subject.rounding)
        require_close(on(everyone.clamp(min=half))[half:], value[half:], mixed, **subject.rounding)
    if not keyed:
        problem = f"An example's value depends on its position in the batch. {hint}"
        require_close(on(everyone.roll(1)), value.roll(1), problem, **subject.rounding)


def _reference(subject: _Subject) -> None:
    if subject.reference is None:
        return
    got = subject.exact_value
    with _Float64():
        wanted = _value_of(subject.reference(*subject.arguments({}, exact=True)))
    wanted = torch.as_tensor(wanted, dtype=torch.float64, device=got.device).detach()
    if found := difference(got, wanted, **subject.exact):
        raise AssertionError(f"The objective differs from the reference{_pattern(subject, got, wanted)}.\n{found}")


def _pattern(subject: _Subject, got: Tensor, wanted: Tensor) -> str:
    """The likely slip, from how the values differ."""
    if got.shape != wanted.shape:
        return ""
    if not difference(-got, wanted, **subject.exact):
        return ": its sign is flipped"
    sizes = {n for x in subject.tensors.values() for n in (*x.shape, math.prod(x.shape[1:]), x.numel())}
    for n in sorted(sizes):
        if not difference(got * n, wanted, **subject.exact):
            return f": it is {n} times too small, as from a mean in place of a sum"
        if not difference(got, wanted * n, **subject.exact):
            return f": it is {n} times too large, as from a sum in place of a mean"
    if got.numel() < 2:
        return ""
    ratio, gap = (got / wanted).nanmedian(), (got - wanted).median()
    if not difference(got, wanted * ratio, **subject.exact):
        return f" by a factor of {ratio:.6g}"
    if not difference(got - gap, wanted, **subject.exact):
        return f" by a constant, {gap:.6g}"
    if (got > wanted).all() or (got < wanted).all():
        return f": it is always too {'high' if gap > 0 else 'low'}, as if one term were missing or had the wrong sign"
    return ""


def _invariances(subject: _Subject) -> None:
    for name, change in subject.invariant.items():
        wanted = subject.exact_value
        with _Float64():
            changed = change(*subject.arguments({}, exact=True))
            changed = changed if len(subject.inputs) > 1 or type(changed) is tuple else [changed]
            got = _value_of(subject.objective(*changed))
        require_close(got, wanted, f"The objective is declared invariant to {name}, but is not.", **subject.exact)


def _precision(subject: _Subject) -> None:
    problem = (
        "The objective loses digits: in float64 the same inputs give another value. "
        "Look for a difference of large, nearly equal terms, such as x² − 2xy + y² for (x − y)²."
    )
    require_close(subject.value, subject.exact_value, problem, **subject.rounding)


def _vmap(subject: _Subject) -> None:
    runs = [subject.tensors, {**subject.tensors, **{path: 0.75 * x for path, x in subject.floats.items()}}]
    with must_run(
        "The objective does not batch under vmap, as a sweep needs. Look for `.item()`, an `if` on a tensor, a boolean "
        "mask, or an operation with no batching rule; `torch.where` does the work of most."
    ):
        got = torch.func.vmap(subject)(tree.stack(runs))
    wanted = torch.stack([subject(run) for run in runs])
    require_close(got, wanted, "The objective gives other values under vmap than in a loop.", **subject.rounding)


def _gradients(subject: _Subject) -> None:
    """Slopes along random directions: a fault in any entry shows, at a cost that does not grow with the input."""
    if not subject.floats:
        return
    weights = random.uniform(random.key(0), subject.exact_value.shape, low=0.5, high=1.5, dtype=torch.float64)
    weights = weights.to(subject.value.device)
    point = {path: x.double() for path, x in subject.floats.items()}

    def total(changes: Mapping[str, Tensor]) -> Tensor:
        return (weights * subject(changes, exact=True)).sum()

    with must_run("torch.func.grad cannot differentiate the objective."):
        grads = torch.func.grad(total)(point)
    rounding = 1e-13 * float(subject.exact_value.abs().sum())
    for path, x in point.items():
        if path in subject.surrogate:
            continue
        size = 1e-6 * (_spread(x) or 1)
        for key in random.split(random.key(1, device=x.device), _DIRECTIONS):
            step = size * random.normal(key, x.shape, dtype=torch.float64)
            up, down = x + step, x - step
            measured = float((total({path: up}) - total({path: down})).detach())
            claimed = float((grads[path] * (up - down)).sum().detach())
            if not abs(measured - claimed) <= 1e-4 * abs(measured) + rounding:
                raise AssertionError(
                    f"The gradient with respect to `{path}` is wrong: along a random direction it gives a slope of "
                    f"{claimed / (2 * size):.6g}, and finite differences give {measured / (2 * size):.6g}. Look for "
                    "`.detach()`, a wrong `backward`, or an input at a kink or at the edge of its domain. "
                    "If the gradient is stopped on purpose, name the input or a part of it in `fixed`, and if it is "
                    "replaced, as by a straight-through estimator, in `surrogate`."
                )


def _extremes(subject: _Subject) -> None:
    for situation, changes in _extreme_inputs(subject):
        try:
            results = _value_and_gradients(subject, changes, exact=False)
        except ValueError:  # a refusal is a right answer
            continue
        broken = [name for name, x in results.items() if not x.isfinite().all()]
        if broken and not _out_of_range(subject, changes):
            raise AssertionError(
                f"{broken[0]} is NaN or infinite when {situation}. Look for log(sigmoid), log(sum(exp)), a square "
                "root or a norm at 0, or a division by 0. If the input cannot take such values, name it in `fixed`."
            )


def _extreme_inputs(subject: _Subject) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Inputs keep their signs, and those in [0, 1] stay there, so that each stays in its likely domain."""
    zeros = {}
    for path, x in subject.floats.items():
        if ((x >= 0) & (x <= 1)).all():
            yield f"`{path}` is rounded to 0 and 1", {path: x.round()}
        else:
            yield f"`{path}` is scaled to reach {_LARGE}", {path: x / x.nan_to_num(0, 0, 0).abs().max() * _LARGE}
        if (x < 0).any():
            zeros[path] = torch.zeros_like(x)
            yield f"`{path}` is zero", {path: zeros[path]}
    if len(zeros) > 1:
        yield f"{list(zeros)} are all zero", zeros
    if subject.per_example:
        yield "all examples are the same", {path: x[:1].expand_as(x) for path, x in subject.per_example.items()}


def _value_and_gradients(subject: _Subject, changes: Mapping[str, Tensor], *, exact: bool) -> dict[str, Tensor]:
    def total(point: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        value = subject({**changes, **point}, exact=exact)
        return value.sum(), value

    changes = _in_float64(changes) if exact else changes
    point = {path: changes.get(path, x.double() if exact else x) for path, x in subject.floats.items()}
    grads, value = torch.func.grad(total, has_aux=True)(point) if point else ({}, total({})[1])
    return {"The value": value, **{f"The gradient with respect to `{path}`": x for path, x in grads.items()}}


def _out_of_range(subject: _Subject, changes: Mapping[str, Tensor]) -> bool:
    """Whether the right answer is itself too large for the dtype, as is exp(200) for float32."""
    limit = min(torch.finfo(x.dtype).max for x in (subject.value, *subject.floats.values()))
    results = _value_and_gradients(subject, changes, exact=True).values()
    return all(x.isfinite().all() for x in results) and any((x.abs() > limit).any() for x in results)


def _spread(x: Tensor) -> float:
    """How far the entries are from each other, so that a step suits data at an offset or in tiny units."""
    finite = x[x.isfinite()]
    return float(finite.std(correction=0) or finite.abs().max()) if len(finite) else 0


_CHECKS = {
    "pure": _pure,
    "keys": _keys,
    "shape": _shape,
    "examples": _examples,
    "reference": _reference,
    "invariances": _invariances,
    "precision": _precision,
    "vmap": _vmap,
    "gradients": _gradients,
    "extremes": _extremes,
}
