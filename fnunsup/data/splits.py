"""Training and test rows that share no group, or no stretch of time.

>>> by_time(torch.arange(10), test=0.3, gap=2)
Split(train=tensor([0, 1, 2, 3, 4]), test=tensor([7, 8, 9]))
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnunsup import _checks, random
from fnunsup._sizes import check_room
from fnunsup.data.columns import group_column
from fnunsup.data.times import Span, span, ticks
from fnunsup.random import Key


class Split(NamedTuple):
    """Row numbers, in the order of the data."""

    train: Tensor
    test: Tensor


def by_group(key: Key, groups: Any, *, test: float = 0.25) -> Split:
    """A random share `test` of the groups, such as machines or patients, is held out whole."""
    _checks.within("test", test, 0, 1, open_low=True)
    codes, names = _codes(groups)
    count = min(max(1, round(test * len(names))), len(names) - 1)
    held_out = np.isin(codes, random.permutation(key, len(names))[:count].cpu().numpy())
    return _split(~held_out, held_out)


def by_time(time: Any, *, gap: Span, test: float = 0.25) -> Split:
    """The latest share `test` of the rows is held out, and training ends more than `gap` before the first of them.

    The cut is at one moment for all machines, and rows need not be sorted. Make `gap` as long as
    neighbouring rows stay alike.
    """
    _checks.within("test", test, 0, 1, open_low=True)
    times, per_second = ticks(time)
    cut = np.sort(times)[-max(1, round(test * len(times)))]
    train = cut - times > span(gap, "gap", per_second)
    if not train.any():
        raise ValueError(f"no training rows are left by `test`={test} and `gap`={gap!r}; lower one of them")
    return _split(train, times >= cut)


def leave_one_group_out(groups: Any) -> dict[Hashable, Split]:
    """For each group, the split that holds it out."""
    codes, names = _codes(groups)
    what, remedy = f"a split for each of {len(names):,} groups", "hold out several at once, with by_group"
    check_room(len(names) * len(codes), torch.device("cpu"), what, remedy)
    return {name: _split(codes != i, codes == i) for i, name in enumerate(names)}


def _codes(groups: Any) -> tuple[np.ndarray, list[Hashable]]:
    codes, names = group_column(groups).factorize(sort=True)
    if len(names) < 2:
        raise ValueError(f"`groups` has only {names.tolist()[0]!r}, so no group can be held out; split by time instead")
    return codes, names.tolist()


def _split(train: np.ndarray, test: np.ndarray) -> Split:
    return Split(torch.from_numpy(np.flatnonzero(train)), torch.from_numpy(np.flatnonzero(test)))
