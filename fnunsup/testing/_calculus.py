"""An objective's gradients: against finite differences, and at extreme inputs."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fnunsup import random
from fnunsup.testing._subject import Subject, in_float64
from fnunsup.testing._verdicts import must_run

_DIRECTIONS = 3
_LARGE = 200  # its exponential overflows float32, but not float64


def gradients(subject: Subject) -> None:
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
                    "If the gradient is stopped on purpose, name the input in `fixed`."
                )


def extremes(subject: Subject) -> None:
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


def _extreme_inputs(subject: Subject) -> Iterator[tuple[str, dict[str, Tensor]]]:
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


def _value_and_gradients(subject: Subject, changes: Mapping[str, Tensor], *, exact: bool) -> dict[str, Tensor]:
    def total(point: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        value = subject({**changes, **point}, exact=exact)
        return value.sum(), value

    changes = in_float64(changes) if exact else changes
    point = {path: changes.get(path, x.double() if exact else x) for path, x in subject.floats.items()}
    grads, value = torch.func.grad(total, has_aux=True)(point) if point else ({}, total({})[1])
    return {"The value": value, **{f"The gradient with respect to `{path}`": x for path, x in grads.items()}}


def _out_of_range(subject: Subject, changes: Mapping[str, Tensor]) -> bool:
    """Whether the right answer is itself too large for the dtype, as is exp(200) for float32."""
    limit = min(torch.finfo(x.dtype).max for x in (subject.value, *subject.floats.values()))
    results = _value_and_gradients(subject, changes, exact=True).values()
    return all(x.isfinite().all() for x in results) and any((x.abs() > limit).any() for x in results)


def _spread(x: Tensor) -> float:
    """How far the entries are from each other, so that a step suits data at an offset or in tiny units."""
    finite = x[x.isfinite()]
    return float(finite.std(correction=0) or finite.abs().max()) if len(finite) else 0
