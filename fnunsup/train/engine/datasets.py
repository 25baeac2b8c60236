"""Data whose rows are read by number, such as a `Dataset`. Each run gets the batches that a tensor would give it."""

import contextlib
import multiprocessing
import os
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from time import monotonic
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fnunsup import tree
from fnunsup._sizes import check_room
from fnunsup.data import as_tensors
from fnunsup.random import Key
from fnunsup.train.backends import turns
from fnunsup.train.engine import failures
from fnunsup.train.engine.batches import (
    BLOCK_SECONDS,
    HELD_BYTES,
    LONGEST_BLOCK,
    Batches,
    Lookahead,
    buffer_like,
    steps_that_fit,
)
from fnunsup.tree import Tree

_SAMPLE = 4096  # rows
_SENDING = 4e-9  # seconds that it costs to get a byte from a worker
_TASK = 256  # rows, or one batch if that is more, that a worker reads and sends at once

# For each of some batches: the number of its data set, a seed for what that draws, and its rows.
Task: TypeAlias = list[tuple[int, int, list[int]]]


def is_dataset(value: Any) -> bool:
    """A list or tuple is not one: it is a tree, whose leaves share their rows."""
    is_array = hasattr(value, "__array__") or hasattr(value, "dtype")
    is_other = isinstance(value, list | tuple | deque | str | bytes | range | Mapping | IterableDataset)
    return hasattr(value, "__getitem__") and hasattr(value, "__len__") and not (is_array or is_other)


class Rows:
    """A data set, with an evenly spaced `sample` of it for `init` and for the checks before training.

    The sample is all rows if there is no `batch_size`. Rows that never change are kept once they have been read, if
    all of them fit in `HELD_BYTES`.
    """

    def __init__(self, dataset: Any, name: str, batch_size: int | None) -> None:
        self.dataset, self.name, self.count = dataset, name, len(dataset)
        if not self.count:
            raise ValueError(f"`{name}` is empty; pass a data set with at least one row")
        with _seeded(0):
            self.row_bytes = sum(x.nbytes for x in tree.leaves(self.read([0])))
        size = min(self.count, max(batch_size or self.count, min(_SAMPLE, HELD_BYTES // 2 // self.row_bytes)))
        check_room(size * self.row_bytes / 4, torch.device("cpu"), f"a batch of {size:,} rows", "lower `batch_size`")
        rows = [i * self.count // size for i in range(size)]
        with _seeded(0):
            undisturbed = _draws()
        with _seeded(0):
            started = monotonic()
            self.sample, draws = self.read(rows), _draws()
            # It decides only where rows are read, which changes no result.
            self.is_quick = monotonic() - started < size * self.row_bytes * _SENDING
        with _seeded(1):
            again = tree.leaves(self.read(rows[:32]))
        self.is_fixed = draws == undisturbed and all(
            a.equal(b[:32]) for a, b in zip(again, tree.leaves(self.sample), strict=True)
        )
        self.is_kept = self.is_fixed and self.count * self.row_bytes <= HELD_BYTES
        self.kept: tuple[Tree, np.ndarray] | None = None  # room for all rows, and which of them have been read

    def read(self, rows: list[int]) -> Tree:
        several = getattr(self.dataset, "__getitems__", None)
        try:
            return as_tensors(_stacked(several(rows) if several else [self.dataset[row] for row in rows]), self.name)
        except Exception as error:
            if len(rows) == 1:
                error.add_note(f"This is about row {rows[0]:,} of `{self.name}`.")
            for row in rows if len(rows) > 1 else ():
                self.read([row])  # to name it
            raise


class InOrder:
    """All rows of a data set as a stream, with the same random transforms each time."""

    def __init__(self, dataset: Any, name: str, workers: int | None) -> None:
        self._rows, self._workers = Rows(dataset, name, 1), workers

    def __iter__(self) -> Iterator[Tree]:
        rows = self._rows
        if tree.rows(rows.sample) == rows.count:
            return iter([rows.sample])
        size = max(1, min(_TASK, HELD_BYTES // 8 // rows.row_bytes))
        tasks = (
            [(0, start, list(range(start, min(start + size, rows.count))))] for start in range(0, rows.count, size)
        )
        return _results([rows], tasks, self._workers)


class Reader:
    """Has worker processes read the batches of some runs ahead of their steps, and holds the latest in `data`.

    Each run has a data set and a key. A batch has `size` rows, of which this rank reads its `part`.
    """

    def __init__(
        self, sets: Sequence[Rows], keys: Key, like: Tree, size: int, part: range, last: int, workers: int | None
    ) -> None:
        # Runs with one seed and one data set have the same batches.
        pairs, distinct = list(zip(sets, keys.tolist(), strict=True)), dict[tuple[Rows, int], int]()
        self._columns = keys.new_tensor([distinct.setdefault(pair, len(distinct)) for pair in pairs])
        self._distinct, self._sets = list(distinct), list(dict.fromkeys(sets))
        self._size, self._part, self._last, self._workers = size, part, last, workers
        self._step_rows = len(distinct) * len(part)
        self._have: np.ndarray | None = None
        if len(self._sets) == 1 and (only := sets[0]).is_kept:
            only.kept = only.kept or (buffer_like(like, only.count), np.zeros(only.count, bool))
            (self.data, self._have), self._block = only.kept, LONGEST_BLOCK
            self._indices = self._lookahead()
        else:
            self._block = steps_that_fit(like, self._step_rows)
            self._room = (self._block + 1) * self._step_rows + _TASK  # a task may reach beyond the block
            self.data = buffer_like(like, self._room)
        self._results: Iterator[Tree] | None = None
        self._asked: deque[tuple[np.ndarray, int]] = deque()  # for each task: its slots, and the steps it completes
        self._ready = 0
        self._error: Exception | None = None

    def take(self, first: int, steps: int, runs: Tensor, part: Callable[[int], range]) -> Batches:
        """The batches of some of the `steps` steps from `first` on, for those of the runs."""
        last, deadline = first + min(steps, self._block), monotonic() + BLOCK_SECONDS
        if self._have is not None and self._results is None and self._have.all():
            self._ready = self._last
        while self._ready < last and not self._error and (self._ready <= first or monotonic() < deadline):
            try:
                self._receive(first)
            except Exception as error:  # it waits until the good batches before it have been used
                note = "This came from a worker that reads rows of `data`; pass workers=0 to debug it."
                self._error = failures.deferred(error, note)
                self.close()
        if self._error and self._ready <= first:
            raise self._error
        last = min(last, self._ready)
        if self._have is not None:
            indices = self._indices.take(first, last - first)
        else:
            slots = torch.arange(first * self._step_rows, last * self._step_rows, device=runs.device) % self._room
            indices = slots.view(last - first, len(self._distinct), -1)
        return Batches(indices[:, self._columns[runs]], self.data, self._size)

    def close(self) -> None:
        self._results = None

    def _receive(self, first: int) -> None:
        if self._results is None:
            self._results = _results(self._sets, self._tasks(first), self._workers)
        if (rows := next(self._results, None)) is None:
            self._ready = self._last
            return
        (slots, ready), found = self._asked.popleft(), tree.paths(rows)
        for path, held in tree.paths(self.data).items():
            if (x := found.get(path)) is None or (x.shape[1:], x.dtype) != (held.shape[1:], held.dtype):
                raise ValueError(f"the rows of `data` differ in shape or dtype: {tree.summary(rows)}")
            held[torch.from_numpy(slots).to(held.device)] = x.to(held.device)
        if self._have is not None:
            self._have[slots] = True
        self._ready = ready

    def _tasks(self, first: int) -> Iterator[Task]:
        lookahead, width = self._lookahead(), len(self._part)
        asked = None if self._have is None else self._have.copy()
        numbers = {own: number for number, own in enumerate(self._sets)}
        task, slots, step = Task(), [], first
        while step < self._last and (asked is None or not asked.all()):
            for batches in lookahead.take(step, min(64, self._last - step)).cpu().numpy():
                for column, ((own, key), rows) in enumerate(zip(self._distinct, batches, strict=True)):
                    if asked is not None:
                        asked[rows := rows[~asked[rows]]] = True
                    if len(rows):
                        start = step * self._step_rows + column * width
                        slots.append(np.arange(start, start + width) % self._room if asked is None else rows)
                        task.append((numbers[own], hash((key, step, self._part.start)), rows.tolist()))
                    if sum(map(len, slots)) + width > _TASK and task:
                        self._asked.append((np.concatenate(slots), step + (column + 1 == len(batches))))
                        yield task
                        task, slots = [], []
                step += 1
        if task:
            self._asked.append((np.concatenate(slots), self._last))
            yield task

    def _lookahead(self) -> Lookahead:
        keys, counts = (
            self._columns.new_tensor(own)
            for own in zip(*((key, own.count) for own, key in self._distinct), strict=True)
        )
        return Lookahead(keys, counts, self._size, self._part, self._last)


class _Worker(torch.utils.data.Dataset[Tree]):
    def __init__(self, sets: Sequence[Rows]) -> None:
        self._sets = sets

    def __getitem__(self, task: Task) -> Tree:
        parts = []
        for number, seed, rows in task:
            with contextlib.nullcontext() if self._sets[number].is_fixed else _seeded(seed):
                parts.append(self._sets[number].read(rows))
        return parts[0] if len(parts) == 1 else tree.map(lambda *xs: torch.cat(xs), *parts)


def _results(sets: Sequence[Rows], tasks: Iterator[Task], workers: int | None) -> Iterator[Tree]:
    """The rows of each task. The workers end when this is dropped."""
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        can_fork = not (multiprocessing.current_process().daemon or tree.leaves(sets[0].sample)[0].is_cuda)
        workers = min(4, cores) if can_fork and not all(own.is_quick for own in sets) else 0
    options: dict[str, Any] = {"batch_size": None, "collate_fn": _as_it_is, "generator": torch.Generator("cpu")}
    return iter(DataLoader(_Worker(sets), sampler=tasks, num_workers=workers, **options))


def _as_it_is(rows: Tree) -> Tree:
    return rows


def _stacked(rows: Sequence[Any], path: str = "") -> Tree:
    """As torch's own collation, which gives a list for a tuple. But a list of numbers, such as tokens, is one leaf."""
    first = rows[0]
    if isinstance(first, Mapping):
        return {name: _stacked([row[name] for row in rows], f"{path}[{name!r}]") for name in first}
    numbers = isinstance(first, list) and all(isinstance(x, Number) for x in tree.leaves(first))
    if isinstance(first, tuple | list) and not numbers:
        leaves = [_stacked(column, f"{path}[{i}]") for i, column in enumerate(zip(*rows, strict=True))]
        return type(first)(*leaves) if hasattr(first, "_fields") else leaves
    if not (numbers or isinstance(first, Tensor | np.ndarray | np.generic | Number)):
        raise TypeError(
            f"row{path} must be a tensor, an array or a number, not a {type(first).__name__}; convert or drop it"
        )
    try:
        if isinstance(first, Tensor):
            return torch.stack(list(rows)).detach()
        return np.stack(rows) if isinstance(first, np.ndarray | np.generic) else torch.tensor(rows, device="cpu")
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the rows differ in shape{path and f' at row{path}'} ({error}); pad them to one, or pass a DataLoader "
            "whose `collate_fn` does"
        ) from None


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Transforms draw from the global generators of torch, Python or NumPy."""
    with turns.exclusive():
        states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        torch.default_generator.manual_seed(seed := seed % 2**32)
        random.seed(seed)
        np.random.seed(seed ^ 1)  # or it would repeat torch's numbers
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            random.setstate(states[1])
            np.random.set_state(states[2])


def _draws() -> tuple[float, float, float]:
    return torch.rand((), device="cpu").item(), random.random(), np.random.random()
