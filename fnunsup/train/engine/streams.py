"""Data that comes as batches, such as a `DataLoader` or a generator. It is read once, for all runs."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.data._features import Columns, in_order
from fnunsup.data.arrays import IMPUTE, as_tensors, fingerprint, to_tensor
from fnunsup.train.backends import hints, turns
from fnunsup.train.engine import failures
from fnunsup.train.engine.batches import BLOCK_SECONDS, HELD_BYTES, Batches, buffer_like, steps_that_fit
from fnunsup.tree import Tree

_MOST_HELD = 100_000  # batches


def is_stream(value: Any) -> bool:
    """A list of arrays is not one: it is a tree, whose leaves share their rows."""
    is_array = (
        hasattr(value, "__array__") or hasattr(value, "dtype") or isinstance(value, str | bytes | range | Mapping)
    )
    return isinstance(value, Iterable) and not is_array and any(x is value for x in tree.leaves(value))


class Stream:
    """The batch of each step, of which the latest are held in `data`. No step may be asked for after a much later one.

    If it is `hashed` it keeps a hash of all that it has read, by which a resumed call knows it again.
    """

    def __init__(self, source: Iterable[Tree], *, hashed: bool) -> None:
        self._batches, self._hashed = _epochs(source), hashed
        with turns.exclusive():
            self.first = next(self._batches, None)
        if self.first is None:
            raise ValueError("`data` gave no batch; a generator that has been used up gives none")
        self._read = 0
        self._others: dict[int, Tree] = {}  # by step: the batches whose shapes are not those of the first
        self._hashes, self._expected = {0: ""}, dict[int, str]()
        self._error: Exception | None = None

    def start(self, first: Tree, columns: Columns) -> None:
        """`first` is the first batch as checked tensors, on the device of the data."""
        self.first, self._columns, self.size = first, columns, tree.rows(first)
        self._like, self._room = tree.paths(first), steps_that_fit(first, self.size)
        self.data = buffer_like(first, self._room * self.size)
        self._slots = [x.unflatten(0, (self._room, self.size)) for x in tree.leaves(self.data)]
        self._upcoming = itertools.chain([first], self._batches)

    def take(self, first: int, steps: int, runs: Tensor, part: Callable[[int], range]) -> Batches | None:
        """The batches of some of the `steps` steps from `first` on. None if it has yet to read its way there."""
        self._read_to(first + min(steps, self._room - first % self._room))
        if self._read <= first:
            if self._error:
                raise self._error
            return None
        if (other := self._others.get(first)) is not None:
            own = part(size := tree.rows(other))
            return Batches(torch.arange(own.start, own.stop, device=runs.device).expand(1, len(runs), -1), other, size)
        ends = (
            first + steps,
            first + self._room - first % self._room,
            self._read,
            *(s for s in self._others if s > first),
        )
        starts, own = (torch.arange(first, min(ends), device=runs.device) % self._room) * self.size, part(self.size)
        indices = starts[:, None, None] + torch.arange(own.start, own.stop, device=runs.device)
        return Batches(indices.expand(-1, len(runs), -1), self.data, self.size)

    def hash_at(self, step: int) -> str | None:
        return self._expected.get(step) or self._hashes.get(step)

    def expect(self, step: int, saved: str) -> None:
        """Saved runs have trained on `step` batches with this hash."""
        self._expected[step] = saved
        self._compare(step)

    def check_expected(self) -> None:
        """Read as far as any saved run has come, also if none of them has to train."""
        while self._read < (last := max(self._expected, default=0)):
            if self._error:
                raise self._error
            with turns.exclusive():
                self._read_to(last)

    def close(self) -> None:
        self._batches.close()

    def _read_to(self, last: int) -> None:
        """For a limited time. An error waits until the good batches before it have been used."""
        deadline = monotonic() + BLOCK_SECONDS
        while self._read < last and not self._error and monotonic() < deadline:
            start = self._read
            try:
                while self._read < min(last, start - start % self._room + self._room) and monotonic() < deadline:
                    self._hold(self._read)
                    self._read += 1
            except Exception as error:
                self._error = failures.deferred(
                    error, f"This is about batch {self._read:,} of `data`, counting from 0."
                )
            self._check_finite(start)
            for step in self._expected.keys() & range(start + 1, self._read + 1):
                self._compare(step)

    def _hold(self, step: int) -> None:
        if (batch := next(self._upcoming, None)) is None:
            raise ValueError(
                f"`data` ended after {step:,} batches, and an iterator cannot start again; lower `steps`, "
                "or pass something that can, such as a DataLoader"
            )
        batch = _like(in_order(batch, self._columns, "data"), self._like, "data")
        self._others.pop(step - self._room, None)
        if all(x.shape == like.shape for x, like in zip(batch, self._like.values(), strict=True)):
            for slots, x in zip(self._slots, batch, strict=True):
                slots[step % self._room] = x
        else:
            copies = [x.to(like.device, copy=True) for x, like in zip(batch, self._like.values(), strict=True)]
            self._others[step] = as_tensors(tree.flatten(self.first)[1](copies))
            for slots in self._slots:
                slots[step % self._room] = 0
            hints.say_once("batches of other shapes than the first are trained on in Python; pad all to one for speed")
        if self._hashed:
            self._hashes[step + 1] = hashlib.sha256(
                "".join([self._hashes[step], *map(fingerprint, batch)]).encode()
            ).hexdigest()
            self._hashes.pop(step - 2 * self._room, None)

    def _check_finite(self, start: int) -> None:
        """Of the batches from `start` on, all at once."""
        held = [x[start % self._room :][: self._read - start] for x in self._slots if x.is_floating_point()]
        for x in held if self._read > start else ():
            if not torch.stack(x.aminmax()).isfinite().all():
                step = start + int(x.flatten(1).isfinite().all(1).int().argmin())
                if step < self._read:
                    message = f"batch {step:,} of `data` has NaN or infinite values; {IMPUTE}"
                    self._read, self._error = step, ValueError(message)

    def _compare(self, step: int) -> None:
        if step <= self._read and self._hashes.get(step, self._expected[step]) != self._expected[step]:
            raise ValueError(
                f"the first {step:,} batches of `data` are not those that the runs in `checkpoint` have trained on, so "
                "they cannot resume. Pass a stream that repeats them, from its beginning, or use another folder. "
                "Any runs that this call has added to the folder were trained on the other stream"
            )


class Pieces:
    """Held-out batches, joined into a few large pieces. They are held if they are small, and else read each time."""

    def __init__(self, source: Iterable[Tree]) -> None:
        self._source = source
        self._held: list[Tree] | None = []
        self.columns: Columns = {}  # the order that tables are put in
        size = 0
        with turns.exclusive(), contextlib.closing(_one_pass(source, _generator(1))) as batches:
            for batch in batches:
                self._held.append(tree.map(_copy, batch))
                size += sum(to_tensor(x, "held_out").nbytes for x in tree.leaves(batch))
                if size > HELD_BYTES or len(self._held) > _MOST_HELD:
                    self.first, self._held = self._held[0], None
                    break
        if self._held is None and isinstance(source, Iterator):
            raise ValueError(
                f"`held_out` is an iterator, which can be read only once, and has more than {HELD_BYTES >> 20} MB or "
                f"{_MOST_HELD:,} batches; pass something that can start again, such as a DataLoader"
            )
        if self._held == []:
            raise ValueError("`held_out` gave no batch; a generator that has been used up gives none")
        self.first = self._held[0] if self._held else self.first

    def whole(self) -> Tree:
        """All rows as one tree, or None if they are too many or differ in shape."""
        pieces = list(self) if self._held else []
        return pieces[0] if len(pieces) == 1 else None

    def __iter__(self) -> Iterator[Tree]:
        like = tree.paths(first := as_tensors(in_order(self.first, self.columns, "held_out"), "held_out"))
        waiting: list[list[Tensor]] = []

        def joined(batches: list[list[Tensor]]) -> Tree:
            leaves = [torch.cat(xs) for xs in zip(*batches, strict=True)]
            return as_tensors(tree.flatten(first)[1](leaves), "held_out")

        size = 0
        for batch in self._held or _one_pass(self._source, _generator(1)):
            leaves = [x.clone() for x in _like(in_order(batch, self.columns, "held_out"), like, "held_out")]
            if waiting and any(x.shape[1:] != y.shape[1:] for x, y in zip(leaves, waiting[0], strict=True)):
                yield joined(waiting)
                waiting, size = [], 0
            elif size > HELD_BYTES and len(waiting) > 1:  # one batch stays, so that a short last one is not alone
                yield joined(waiting[:-1])
                waiting, size = waiting[-1:], 0
            waiting.append(leaves)
            size += sum(x.nbytes for x in leaves)
        yield joined(waiting)


def _epochs(source: Iterable[Tree]) -> Generator[Tree, None, None]:
    """Its batches, again and again if it can start again."""
    generator, before = _generator(0), None
    while True:
        count = 0
        with contextlib.closing(_one_pass(source, generator)) as batches:
            batch = next(batches, None)
            while batch is not None:
                count += 1
                if count > 1 and _is_short(batch, before):
                    batch, before = tree.map(_copy, batch), tree.map(_copy, before)
                    following = next(batches, None)
                    yield batch if following is not None else _completed(batch, before)
                    before, batch = batch, following
                else:
                    yield batch
                    before, batch = batch, next(batches, None)
        if not count or isinstance(source, Iterator):
            return


def _is_short(batch: Tree, before: Tree) -> bool:
    own, other = ([getattr(x, "shape", ()) for x in tree.leaves(x)] for x in (batch, before))
    pairs = zip(own, other, strict=True)
    return len(own) == len(other) and all(a and b and 0 < a[0] < b[0] and a[1:] == b[1:] for a, b in pairs)


def _completed(batch: Tree, before: Tree) -> Tree:
    """A short last batch, filled up with rows of the one before it. So no row is lost, and no step has too few."""

    def completed(x: Any, earlier: Any) -> Any:
        if hasattr(x, "iloc"):
            import pandas

            return pandas.concat([earlier.iloc[len(x) :], x])
        return torch.cat([to_tensor(earlier, "data")[len(x) :], to_tensor(x, "data")])

    return tree.map(completed, batch, before)


def _one_pass(source: Iterable[Tree], generator: torch.Generator) -> Generator[Tree, None, None]:
    """A source that can start again draws from `generator` in place of torch's global one, so a shuffle repeats."""
    own = contextlib.nullcontext if isinstance(source, Iterator) else lambda: _drawing_from(generator)
    end = object()
    with own():
        batches = iter(source)
    while True:
        with own():
            batch = next(batches, end)
        if batch is end:
            return
        if batch is None:
            raise TypeError("a batch must be an array or a tree of arrays, not None")
        yield _plain(batch)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(seed)


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    usual = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(usual)


def _plain(batch: Any) -> Tree:
    """With a dict in place of any other mapping, such as a tokenizer's result."""
    if isinstance(batch, Mapping):
        return {name: _plain(x) for name, x in batch.items()}
    return type(batch)(map(_plain, batch)) if type(batch) in (list, tuple) else batch


def _copy(x: Any) -> Any:
    """A source may write its next batch over this one."""
    return x.detach().clone() if isinstance(x, Tensor) else x.copy() if hasattr(x, "copy") else x


def _like(batch: Tree, first: Mapping[str, Tensor], name: str) -> list[Tensor]:
    """The leaves of a batch, in the order of those of the `first`."""
    leaves = {path: to_tensor(x, f"{name}/{path}".rstrip("/")) for path, x in tree.paths(batch).items()}
    if leaves.keys() != first.keys() or any(
        x.dtype != first[path].dtype or x.ndim != first[path].ndim for path, x in leaves.items()
    ):
        own, wanted = ({path: f"{x.dtype}{list(x.shape)}" for path, x in found.items()} for found in (leaves, first))
        raise ValueError(
            f"a batch of `{name}` has {own.get('', own)}, but the first had {wanted.get('', wanted)}; "
            "give all the same leaves, dtypes and axes"
        )
    return [leaves[path].detach() for path in first]
