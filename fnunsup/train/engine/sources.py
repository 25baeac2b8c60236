"""The data, held-out data and starting params of each run. Equal arrays are held once."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fnunsup import _columns, tree
from fnunsup.data import as_tensors
from fnunsup.data._features import Columns, columns_of, fitted_columns, in_order
from fnunsup.data.arrays import fingerprint, to_tensor
from fnunsup.train.engine import python_state
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.datasets import InOrder, Rows, is_dataset
from fnunsup.train.engine.options import Options, check_device
from fnunsup.train.engine.streams import Pieces, Stream, is_stream
from fnunsup.tree import Tree

T = TypeVar("T")
Device: TypeAlias = torch.device | str | None


class RunData(NamedTuple):
    """What one run is given. Runs with equal arrays hold the very same tensors."""

    data: Tree
    held_out: Tree
    params: Tree
    fingerprints: dict[str, str]  # of the data and the held-out data, by path
    columns: Columns
    source: Stream | Rows | None = None  # of the batches, if `data` is only its first batch or a sample
    pieces: Pieces | None = None  # of all held-out rows, if `held_out` is only the first batch


class Window(NamedTuple):
    """Where a run's rows are in data that several runs share: their number, and the first in each leaf."""

    rows: Tensor
    starts: dict[str, Tensor]  # by path; a leaf that is not listed belongs to the run as a whole


class Sources:
    """A sweep's `data`, `held_out` and `params`, each a value or a function of a run's config."""

    def __init__(self, data: Any, held_out: Any, params: Any, options: Sequence[Options], *, hashed: bool) -> None:
        """`options` are those of each chunk."""
        self._given = {"data": data, "held_out": held_out, "params": params}
        self._device, self._workers = own_device(options[0].data_device), options[0].workers
        sizes = [own.batch_size or 0 for own in options]
        self._batch_size = max(sizes) if all(sizes) else None
        self.stream: Stream | None = None
        if is_stream(data) and not is_dataset(data):
            if any(sizes):
                raise ValueError(
                    f"`data` is a {type(data).__name__}, which gives whole batches; leave out `batch_size`. "
                    "If it gives single rows, pass DataLoader(data, batch_size) in its place"
                )
            if held_out is data and (isinstance(data, Iterator) or getattr(data, "persistent_workers", False)):
                raise ValueError("`data` and `held_out` share one iterator; give each its own")
            self.stream = Stream(data, hashed=options[0].checkpoint is not None)
        self._shared = _Store(self._device, hashed)
        self._first_settings = self._settings()
        self.fingerprints: dict[int, dict[str, str]] = {}  # of the runs that have been loaded
        self._fixed: dict[Hashable, _Stored] = {}  # by argument, and the order that its columns were put in

    @property
    def per_run(self) -> list[str]:
        """The arguments that are functions."""
        return [name for name, given in self._given.items() if is_function(given)]

    def settings(self) -> list[tuple[str, python_state.Noted]]:
        """The code of the functions and what it refers to, apart from what calling them changes, such as a buffer."""
        kept = [(name, x) for (name, i), x in self._settings().items() if self._first_settings.get((name, i)) == x]
        return [(f"{name} in the inputs".lstrip(), x) for name, x in kept if x.users and x.kind != "size"]

    def _settings(self) -> python_state.Snapshot:
        return python_state.snapshot({name: self._given[name] for name in self.per_run}, settings_only=True)

    def load(self, configs: dict[int, Config], *, again: bool = False) -> dict[int, RunData]:
        """For some runs, by their index in the sweep. Per-run arrays are freed when the result is dropped.

        Loaded `again`, they must be what the runs were started on.
        """
        store, loaded = _Store(self._device, copies=True), {}
        for index, config in configs.items():
            params = self._one("params", config, store, {})
            data = self._one("data", config, store, params.columns)
            held_out = self._one("held_out", config, store, params.columns | data.columns)
            if held_out.value is not None and not (held_out.pieces or self.stream):  # whose padding may differ
                store.check_alike(data, held_out)
            prints, columns = data.fingerprints | held_out.fingerprints, params.columns | data.columns
            if again and self.fingerprints[index] != prints:
                raise ValueError(
                    "`data` or `held_out` gave other values when called again with the same config; "
                    "draw any randomness in it from config['seed']"
                )
            self.fingerprints[index] = prints
            loaded[index] = RunData(
                data.value, held_out.value, params.value, prints, columns, data.source, held_out.pieces
            )
        store.check_maps()
        return loaded

    def _one(self, name: str, config: Config, store: "_Store", columns: Columns) -> "_Stored":
        """The argument `name` of one run, with its tables in the order of `columns`."""
        if not is_function(given := self._given[name]):
            if (order := (name, *columns.items())) not in self._fixed:
                self._fixed[order] = self._add(self._shared, name, given, columns)
            return self._fixed[order]
        try:
            return self._add(store, name, given(dict(config)), columns)
        except Exception as error:
            error.add_note(f"This is about the run with config {config}.")
            raise

    def _add(self, store: "_Store", name: str, value: Any, columns: Columns) -> "_Stored":
        value = list(value.tensors) if type(value) is TensorDataset else value
        if name == "params" or not (is_dataset(value) or is_stream(value)):
            return store.add(name, value, columns)
        if (name, id(value)) not in store.opened:
            if not is_dataset(value) and name in self.per_run:
                raise TypeError(f"all runs share one stream, so `{name}` must be it, and not a function that gives one")
            store.opened[name, id(value)] = value, self._opened(store, name, value, columns)
        return store.opened[name, id(value)][1]

    def _opened(self, store: "_Store", name: str, value: Any, columns: Columns) -> "_Stored":
        if name == "held_out":
            pieces = Pieces(InOrder(value, name, self._workers) if is_dataset(value) else value)
            first = store.add(name, pieces.first, columns)
            pieces.columns = first.columns
            if (whole := pieces.whole()) is None:
                return first._replace(pieces=pieces)
            return store.add(name, whole, {})._replace(columns=first.columns)
        if self.stream:
            first = _Store(self._device, copies=True).add(name, self.stream.first, columns)
            self.stream.start(first.value, first.columns)
            return first._replace(source=self.stream)
        rows = Rows(value, name, self._batch_size)
        sample = store.add(name, rows.sample, columns)
        if tree.rows(rows.sample) < rows.count:
            counted = {path: sha256(f"{x}{rows.count}".encode()).hexdigest() for path, x in sample.fingerprints.items()}
            sample = sample._replace(fingerprints=counted)
        return sample._replace(source=rows if self._batch_size else None)

    def own_bytes(self, given: Iterable[RunData]) -> int:
        """The size of the distinct arrays that were made for these runs."""
        made = [getattr(own, name) for own in given for name in self.per_run]
        return sum({id(x): x.nbytes for x in tree.leaves(made) if x is not None}.values())


class _Stored(NamedTuple):
    value: Tree
    fingerprints: dict[str, str]
    columns: Columns  # of the leaves that were DataFrames
    source: Stream | Rows | None = None
    pieces: Pieces | None = None


class _Store:
    """Checks arrays, and maps equal ones to one tensor. It `copies` those of a function, which may reuse a buffer."""

    def __init__(self, device: Device, hashed: bool = True, *, copies: bool = False) -> None:
        self._device, self._hashed, self._copies = device, hashed, copies
        self._originals: list[Tensor] = []  # kept, so that no other array takes their place in memory
        self._by_print: dict[str, Tensor] = {}
        self._print_at: dict[Hashable, str] = {}  # spares a pass over an array that is handed in again
        self._checked: set[Hashable] = set()
        self.opened: dict[Hashable, tuple[Any, _Stored]] = {}  # streams and data sets, by argument and id

    def add(self, name: str, value: Tree, order: Columns) -> _Stored:
        if value is None and name != "data":
            return _Stored(None, {}, {})
        labels = [f"{name}/{path}".rstrip("/") for path in tree.paths(value)]
        value = in_order(value, order, name, "params" if name == "data" else "data")
        columns = fitted_columns(value) if name == "params" else columns_of(value)
        leaves, rebuild = tree.flatten(_columns.named(value, None))  # the params get their names back in the `Run`
        prints = [self._print(x, label) for label, x in zip(labels, leaves, strict=True)]
        value = rebuild([self._by_print[digest] for digest in prints])
        if (name, *prints) not in self._checked:
            _check_params(value) if name == "params" else as_tensors(value, name)
            self._checked.add((name, *prints))
        return _Stored(value, dict(zip(labels, prints, strict=True)) if self._hashed else {}, columns)

    def check_maps(self) -> None:
        """A function may have written each run's rows to the same file, of which we hold no copy."""
        maps = [(x, self._print_at[_place(x, False)]) for x in self._originals]
        if len(maps) > 1 and any(fingerprint(x) != digest for x, digest in maps):
            raise ValueError("a function of the config wrote over a file that another run maps; give each its own file")

    def check_alike(self, data: _Stored, held_out: _Stored) -> None:
        if (pair := (identity(data.value), identity(held_out.value))) not in self._checked:
            _check_alike(data, held_out)
            self._checked.add(pair)

    def _print(self, array: Any, label: str) -> str:
        x = to_tensor(array, label).detach()
        if self._device is None:
            check_device(label, x.device)
        copy = self._copies and not (isinstance(array, np.memmap) and not array.flags.writeable)
        place = _place(x, copy)
        digest = self._print_at.get(place)
        if digest is None or (copy and not torch.equal(x.to(self._device), self._by_print[digest])):
            digest = self._print_at[place] = fingerprint(x) if self._hashed else str(place)
            self._originals += [] if copy else [x]
        if digest not in self._by_print:
            self._by_print[digest] = x.to(self._device, copy=copy)
        return digest


def is_function(given: Any) -> bool:
    return callable(given) and not (is_dataset(given) or is_stream(given))


def _place(x: Tensor, copied: bool) -> Hashable:
    return x.data_ptr(), x.shape, x.stride(), x.dtype, x.device, copied


def pool(datasets: Sequence[Tree]) -> tuple[Tree, Window]:
    """The distinct arrays of each leaf end to end, and every run's window on them."""
    device = tree.leaves(datasets[0])[0].device
    by_path = [tree.paths(data) for data in datasets]
    joined, starts = {}, {}
    for path in by_path[0]:
        distinct = {id(leaves[path]): leaves[path] for leaves in by_path}
        if len(distinct) > 1:
            lengths = torch.tensor([len(x) for x in distinct.values()])
            start_of = dict(zip(distinct, (lengths.cumsum(0) - lengths).tolist(), strict=True))
            joined[path] = torch.cat(list(distinct.values()))
            starts[path] = torch.tensor([start_of[id(leaves[path])] for leaves in by_path], device=device)
    rows = torch.tensor([tree.rows(data) for data in datasets], device=device)
    return tree.replace(datasets[0], joined), Window(rows, starts)


def identity(data: Tree) -> Hashable:
    """Equal for the inputs of runs that share every array."""
    return tuple(map(id, tree.leaves(data)))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def own_device(device: Device) -> Device:
    """Under torchrun, "cuda" is the GPU of this rank."""
    if str(device) == "cuda" and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count()))
    return device


def _check_params(params: Tree) -> None:
    if wrong := [path for path, x in tree.paths(params).items() if not x.isfinite().all()]:
        raise ValueError(f"`params` has NaN or infinite values at {wrong}; start from finite ones")


def _check_alike(data: _Stored, held_out: _Stored) -> None:
    train, held = ({path: tuple(x.shape[1:]) for path, x in tree.paths(d.value).items()} for d in (data, held_out))
    if any(train[path] != held[path] for path in train.keys() & held.keys()):
        raise ValueError(
            f"the rows of `held_out` have shape {list(held.values())}, but those of `data` {list(train.values())}; "
            "prepare both in the same way"
        )
