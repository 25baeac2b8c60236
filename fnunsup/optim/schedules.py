"""Schedules: functions from the number of steps already taken to a value. A phase of no steps is skipped."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from fnunsup import _checks, _describe
from fnunsup._numerics import Scalar

Rate: TypeAlias = Scalar | Callable[[Tensor], Scalar]


@dataclass(frozen=True)
class Schedule:
    """A function of the count, with a description for the run's record. Plain functions work too."""

    fn: Callable[[Tensor], Tensor]
    description: str
    start: Scalar | None = None  # what a warm-up rises to, where an empty phase may hide it from count 0

    def __call__(self, count: int | Tensor) -> Tensor:
        return self.fn(torch.as_tensor(count))


def value_at(rate: Rate, count: Tensor) -> Scalar:
    return rate(count) if callable(rate) else rate


def linear(start: Scalar, end: Scalar, steps: Scalar) -> Schedule:
    """From `start` at count 0 to `end` at count `steps`, and constant after.

    >>> linear(0, 1, steps=4)(torch.arange(6)).tolist()
    [0.0, 0.25, 0.5, 0.75, 1.0, 1.0]
    """
    _checks.within("steps", steps, 0)
    return Schedule(
        lambda count: start + (end - start) * _progress(count, steps),
        _describe.call("linear", start=start, end=end, steps=steps),
        start if _may_be_empty(steps) else None,
    )


def cosine(peak: Scalar, steps: Scalar, *, end: Scalar = 0.0) -> Schedule:
    """Half a cosine from `peak` at count 0 to `end` at count `steps`, and constant after."""
    _checks.within("steps", steps, 0)
    return Schedule(
        lambda count: end + (peak - end) * 0.5 * (1 + (math.pi * _progress(count, steps)).cos()),
        _describe.call("cosine", peak=peak, steps=steps, end=end),
        peak if _may_be_empty(steps) else None,
    )


def warmup(rate: Rate, steps: Scalar) -> Schedule:
    """Rise linearly from 0 to the start of `rate` for `steps`, then follow `rate` from its own count 0."""
    _checks.within("steps", steps, 0)
    start = rate.start if isinstance(rate, Schedule) else None

    def full_rate(count: Tensor) -> Scalar:
        value = value_at(rate, (count - steps).clamp(min=0))
        return value if start is None else torch.where(count < steps, start, value)

    return Schedule(
        lambda count: _progress(count, steps) * full_rate(count),
        _describe.call("warmup", rate=rate, steps=steps),
        None if start is None else start * (steps == 0),
    )


def warmup_cosine(peak: Scalar, warmup_steps: Scalar, steps: Scalar, *, end: Scalar = 0.0) -> Schedule:
    """Rise to `peak` at `warmup_steps`, then fall along a cosine to `end` at `steps`."""
    _checks.within("steps - warmup_steps", steps - warmup_steps, 0)
    return warmup(cosine(peak, steps - warmup_steps, end=end), warmup_steps)


def _may_be_empty(steps: Scalar) -> bool:
    return isinstance(steps, Tensor) or steps == 0


def _progress(count: Tensor, steps: Scalar) -> Tensor:
    return torch.where(count >= steps, 1, count.double() / steps)
