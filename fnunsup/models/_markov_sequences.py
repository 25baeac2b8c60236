"""Sequences in any accepted form as one line of steps, and results in the form that they came in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fnunsup import _checks, _columns
from fnunsup._numerics import sum_by
from fnunsup.data import as_tensors
from fnunsup.data.arrays import to_tensor


class Packed(NamedTuple):
    """Sequences end to end, with each step's place in its own sequence. Nothing is padded."""

    values: Shaped[Tensor, "steps features"]
    positions: Int[Tensor, " steps"]


class Line(NamedTuple):
    """`shape` is that of the steps in the array that was given, or None for a list."""

    packed: Packed
    lengths: list[int]
    shape: tuple[int, ...] | None

    @property
    def period(self) -> int | None:
        return self.lengths[0] if len(set(self.lengths)) == 1 else None

    def restore(self, values: Tensor) -> Any:
        """A value for each step, arranged as the input was."""
        return list(values.split(self.lengths)) if self.shape is None else values.unflatten(0, self.shape)

    def totals(self, values: Tensor) -> Tensor:
        """The sum over each sequence."""
        if self.period:
            return values.reshape(-1, self.period).sum(1)
        return sum_by(self.owners(), values, len(self.lengths))

    def owners(self) -> Tensor:
        return (self.packed.positions == 0).cumsum(0) - 1


def pack(x: Any) -> Packed:
    """One sequence, or several of any lengths, as data for `fu.fit` and `fu.sweep`. It keeps column names."""
    packed, parts = as_line(x).packed, x if type(x) in (list, tuple) else [x]
    return _columns.named(packed, next(filter(None, map(_columns.names_of, parts)), None))


def as_line(x: Any, name: str = "x", *, finite: bool = True) -> Line:
    """From [sequences, time, features], a list of sequences, or one: [time, features] or [time]."""
    if isinstance(x, Packed):
        check_order(x.positions)
        starts = (x.positions[1:] == 0).nonzero()[:, 0] + 1
        x = x.values.tensor_split(starts.tolist())

    def converted(array: Any, label: str, most_axes: int) -> Tensor:
        array = to_tensor(array, label)
        if not 1 <= array.ndim <= most_axes or array.numel() == 0:
            wanted = "[sequences, time, features] or " * (most_axes == 3) + "[time, features]"
            raise ValueError(f"`{label}` must be {wanted} and not empty, but has shape {tuple(array.shape)}")
        return as_tensors(array, label) if finite else array

    if isinstance(x, Sequence):
        parts = [converted(part, f"{name}[{i}]", 2) for i, part in enumerate(x)]
        parts = [part.reshape(len(part), -1) for part in parts]
        if len(widths := {part.shape[1] for part in parts}) != 1:
            raise ValueError(f"`{name}` must hold sequences with one number of features, not {sorted(widths)}")
        if len(columns := {tuple(part.columns) for part in x if hasattr(part, "columns")}) > 1:
            raise ValueError(
                f"`{name}` holds DataFrames with different columns, {columns}; give all the same, in order"
            )
        if len({part.dtype for part in parts}) > 1:
            parts = [part.double() for part in parts]  # torch would round large integers to float32
        positions = torch.cat([torch.arange(len(part), device=part.device) for part in parts])
        return Line(Packed(torch.cat(parts), positions), [len(part) for part in parts], None)
    x = converted(x, name, 3)
    shape = tuple(x.shape[:2] if x.ndim == 3 else x.shape[:1])
    sequences = len(x) if x.ndim == 3 else 1
    positions = torch.arange(shape[-1], device=x.device).repeat(sequences)
    return Line(Packed(x.reshape(len(positions), -1), positions), [shape[-1]] * sequences, shape)


def in_order(positions: Tensor) -> Tensor:
    return ((positions[1:] == 0) | (positions.diff() == 1)).all()


def check_order(positions: Tensor) -> None:
    if _checks.anywhere(~in_order(positions)):
        raise ValueError("the steps of packed sequences are out of order; do not shuffle them or give a `batch_size`")
