"""Windows of consecutive rows that never cross a split, a machine or a gap in time."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from fnunsup import _checks
from fnunsup._sizes import check_room
from fnunsup.data.arrays import as_matrix, to_tensor
from fnunsup.data.columns import ages, changes, column, group_column
from fnunsup.data.times import Span, longest_step, ticks


class Windows(NamedTuple):
    """`last` is the row at which each window ends, and so the row that its score belongs to."""

    x: Shaped[Tensor, "windows channels length"]
    last: Int[Tensor, " windows"]


def segments(time: Any = None, groups: Any = None, max_gap: Span | None = None) -> Int[Tensor, " rows"]:
    """A number for each row, which rises where the group changes or time jumps by more than `max_gap`.

    Rows must be sorted by group, then time. `max_gap` is by default five times the median of the group's earlier
    steps, up to its first 100, so later rows change nothing.

    >>> segments([0, 1, 2, 60, 61, 0, 1], ["a", "a", "a", "a", "a", "b", "b"])
    tensor([0, 0, 0, 1, 1, 2, 2])
    """
    if time is None and (groups is None or max_gap is not None):
        raise ValueError("pass `time`, `groups` or both; `max_gap` needs `time`")
    rows = len(groups if time is None else time)
    starts = np.arange(rows) == 0 if groups is None else changes(group_column(groups, rows).factorize()[0])
    if time is not None:
        times, per_second = ticks(time)
        firsts = np.flatnonzero(starts)
        for first, own in zip(firsts, np.split(times, firsts[1:]), strict=True):
            steps = np.diff(own)
            if (steps < 0).any():
                raise ValueError(
                    f"`time` goes backwards at row {first + 1 + np.argmax(steps < 0)}; sort the rows by group and "
                    "then by time, or pass `groups`"
                )
            starts[first + 1 : first + len(own)] = steps > longest_step(steps, max_gap, per_second)
    return torch.from_numpy(starts.cumsum() - 1)


def windows(x: Any, length: int, *, stride: int = 1, segments: Any = None, rows: Any = None) -> Windows:
    """Every `stride`-th stretch of `length` rows of `x` that lies within one segment and within `rows`.

    `segments` is anything with a value for each row: a window ends before that changes. `rows` are row
    numbers or a mask, such as one side of a split; the other rows may hold anything, even NaN.

    >>> windows(torch.arange(6.0)[:, None], 2, segments=[0, 0, 0, 1, 1, 1], rows=[0, 1, 2, 3]).last
    tensor([1, 2])
    """
    length, stride, x = _checks.count("length", length), _checks.count("stride", stride), to_tensor(x, "x")
    numbers, kept = np.arange(len(x)), _mask(rows, len(x))
    if rows is not None and x.ndim == 2:
        x = x.where(torch.tensor(kept, device=x.device)[:, None], x.new_zeros(()))
    x = as_matrix(x)
    starts = changes(kept)
    if segments is not None:
        starts |= changes(column(segments, "segments", len(x)).factorize()[0])
    before = ages(starts)  # earlier rows of the same stretch
    last = numbers[kept & (before >= length - 1) & ((before - length + 1) % stride == 0)]
    if not len(last):
        raise ValueError(
            f"`length` is {length}, but the longest unbroken stretch has {(before + 1)[kept].max(initial=0)} rows; "
            "shorten it, raise `max_gap`, or sort the rows by group and then by time"
        )
    numbers_held = len(last) * length * x[0].nbytes / 8
    check_room(numbers_held, x.device, f"a copy of {len(last):,} windows", "raise `stride`, or pass fewer `rows`")
    ends = torch.as_tensor(last, device=x.device)
    return Windows(x.unfold(0, length, 1)[ends - length + 1].contiguous(), ends)


def _mask(rows: Any, count: int) -> np.ndarray:
    if rows is None:
        return np.ones(count, bool)
    chosen = column(rows, "rows").to_numpy()
    if chosen.dtype == bool and len(chosen) == count:
        return chosen
    if chosen.dtype.kind not in "iu" or chosen.min() < 0 or chosen.max() >= count:
        raise ValueError(f"`rows` must be row numbers below {count}, or a mask of that length")
    return np.isin(np.arange(count), chosen)
