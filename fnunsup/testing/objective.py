"""`check_objective`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.testing import _calculus
from fnunsup.testing._float64 import Float64
from fnunsup.testing._keys import keys_used_once
from fnunsup.testing._purity import copied, require_pure
from fnunsup.testing._subject import Subject, first, in_float64, named
from fnunsup.testing._verdicts import Names, difference, must_run, names, require_close, run_checks


def check_objective(
    objective: Callable[..., Any],
    *inputs: Any,
    reference: Callable[..., Any] | None = None,
    invariant: Mapping[str, Callable[..., Any]] | None = None,
    shared: Names = (),
    fixed: Names = (),
    coupled: bool = False,
    scalar: bool = False,
    skip: Names = (),
) -> None:
    """Raise an AssertionError that says what is wrong with `objective(*inputs)`, if anything is.

    Args:
        objective: Gives one value per example, or a tuple that starts with those.
        inputs: A few examples. Arrays, trees of them and modules are varied; the rest is passed as it is.
        reference: The same value computed another way. It gets the inputs in float64.
        invariant: Changes that leave the value alone, by name. Each maps the inputs to new ones.
        shared: Inputs that belong to no example, though they happen to have as many rows.
        fixed: Inputs that are not differentiated or pushed to extremes, such as a stop-gradient's target.
        coupled: An example's value depends on the other examples, as in a contrastive loss.
        scalar: There is only one value, for the whole batch.
        skip: Checks to leave out, by the name that starts their message.

    >>> check_objective(lambda x: x.square().sum(1), torch.randn(5, 3), invariant={"negating": lambda x: -x})
    """
    if not callable(objective):
        raise TypeError(f"`objective` must be a function of the inputs, not a {type(objective).__name__}")
    if not isinstance(invariant, Mapping | None):
        raise TypeError("`invariant` must be a dict from names to functions, such as {'negating': lambda x: -x}")
    given = copied(named(objective, inputs))
    if not any(isinstance(x, Tensor) for x in tree.leaves(given)):
        raise ValueError("`inputs` has no array; pass example inputs after the objective: check_objective(f, x, y)")
    shared, fixed = names("shared", shared, given), names("fixed", fixed, given)
    subject = Subject(objective, given, in_float64(given), reference, invariant or {}, shared, fixed, coupled, scalar)
    run_checks(_CHECKS, subject, skip)


def _pure(subject: Subject) -> None:
    require_pure("The objective", subject.objective, subject.inputs)


def _keys(subject: Subject) -> None:
    with keys_used_once("The objective"):
        subject({})


def _shape(subject: Subject) -> None:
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


def _examples(subject: Subject) -> None:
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


def _reference(subject: Subject) -> None:
    if subject.reference is None:
        return
    got = subject.exact_value
    with Float64():
        wanted = first(subject.reference(*subject.arguments({}, exact=True)))
    wanted = torch.as_tensor(wanted, dtype=torch.float64, device=got.device).detach()
    if found := difference(got, wanted, **subject.exact):
        raise AssertionError(f"The objective differs from the reference{_pattern(subject, got, wanted)}.\n{found}")


def _pattern(subject: Subject, got: Tensor, wanted: Tensor) -> str:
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


def _invariances(subject: Subject) -> None:
    for name, change in subject.invariant.items():
        wanted = subject.exact_value
        with Float64():
            changed = change(*subject.arguments({}, exact=True))
            changed = changed if len(subject.inputs) > 1 or type(changed) is tuple else [changed]
            got = first(subject.objective(*changed))
        require_close(got, wanted, f"The objective is declared invariant to {name}, but is not.", **subject.exact)


def _precision(subject: Subject) -> None:
    problem = (
        "The objective loses digits: in float64 the same inputs give another value. "
        "Look for a difference of large, nearly equal terms, such as x² − 2xy + y² for (x − y)²."
    )
    require_close(subject.value, subject.exact_value, problem, **subject.rounding)


def _vmap(subject: Subject) -> None:
    runs = [subject.tensors, {**subject.tensors, **{path: 0.75 * x for path, x in subject.floats.items()}}]
    with must_run(
        "The objective does not batch under vmap, as a sweep needs. Look for `.item()`, an `if` on a tensor, a boolean "
        "mask, or an operation with no batching rule; `torch.where` does the work of most."
    ):
        got = torch.func.vmap(subject)(tree.stack(runs))
    wanted = torch.stack([subject(run) for run in runs])
    require_close(got, wanted, "The objective gives other values under vmap than in a loop.", **subject.rounding)


_CHECKS = {
    "pure": _pure,
    "keys": _keys,
    "shape": _shape,
    "examples": _examples,
    "reference": _reference,
    "invariances": _invariances,
    "precision": _precision,
    "vmap": _vmap,
    "gradients": _calculus.gradients,
    "extremes": _calculus.extremes,
}
