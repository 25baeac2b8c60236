"""Copies of a module. A worker is a copy that runs one call at a time, each from the same Python state."""

import contextlib
import copy
import itertools
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from numbers import Number
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor
from torch.nn import Module, Parameter

from fnunsup import _checks, _draws, tree
from fnunsup.nn.modules import _checkpointing
from fnunsup.nn.modules._errors import name_the_layer
from fnunsup.nn.modules._ops import PATCHES, Guard, PureOps, cannot_change
from fnunsup.tree import Tree

Call: TypeAlias = Callable[["Worker", Any], Tree]  # of a worker and an input

_OPAQUE = np.ndarray, np.random.Generator, np.random.RandomState, random.Random


class Workers:
    """Calls that overlap, as in two threads, get a worker each."""

    def __init__(self, module: Module) -> None:
        self.module, parts = copy_with(module)
        self.tensors = [x for x in parts if isinstance(x, Tensor)]
        self._idle: dict[bool, list[Worker]] = {True: [], False: []}

    def run(self, call: Call, x: Any, training: bool) -> Tree:
        try:
            worker = self._idle[training].pop()
        except IndexError:
            worker = Worker(self.module, self.tensors, training)
        result = call(worker, x)  # a worker that fails is dropped
        worker.forget(call, x)
        self._idle[training].append(worker)
        return result


class Worker:
    def __init__(self, original: Module, shared: list[Tensor], training: bool) -> None:
        self.module, parts = copy_with(original, others=shared)
        own = tensors(self.module)
        names = {id(x): name for name, x in (unregistered(self.module) | own).items()}
        self.shared = [(names.get(id(x), "a tensor in a list or a dict"), x) for x in shared]
        self._slots = [
            (holder, name, dotted(prefix, name), names[id(x)], x)
            for prefix, layer in self.module.named_modules()
            for holder in (layer._parameters, layer._buffers)
            for name, x in holder.items()
            if x is not None
        ]
        self._held_in_eval = [layer for layer in self.module.modules() if self.module.training and not layer.training]
        self._training = training
        self._train(training)
        self._state, self._harmless = _Snapshot(parts), set[frozenset[Any]]()
        opaque = [x for x in parts if isinstance(x, _OPAQUE)]
        self._unchecked = [(x, pickle.dumps(x)) for x in opaque]

    def call(
        self, values: Mapping[str, Tensor], carried: Mapping[str, Any], ops: PureOps, args: Any, kwargs: Any
    ) -> tuple[Any, dict[str, Tensor]]:
        """The module's result with `values` for its tensors, and what it left in the `carried` ones."""
        for holder, name, _, first_name, _ in self._slots:
            holder[name] = values[first_name]
        try:
            with PATCHES.applied(), _draws.PATCHES.applied(), _checkpointing.PATCHES.applied(), ops:
                result = self.module(*args, **kwargs)
        except Exception as error:
            name_the_layer(error, self.module)
            raise
        finally:
            left = {full_name: holder.get(name) for holder, name, full_name, _, _ in self._slots}
            for holder, name, _, _, x in self._slots:
                holder[name] = x
        for _, _, name, first_name, _ in self._slots:
            if left[name] is not values[first_name] and (name not in carried or left[name] is None):
                raise ValueError(cannot_change(name))
        return result, {name: ops.latest(left[name]) for name in carried}

    def forget(self, call: Call, x: Any) -> None:
        """Undo what a call did to plain attributes. That is right for a cache or a record, and refused for state."""
        while self._unchecked:
            part, before = self._unchecked.pop()
            if pickle.dumps(part) != before:
                raise ValueError(_kept_state(self._attributes({id(part)})))
        if not (changes := frozenset(self._state.changes())):
            return
        self._state.restore()
        if changes not in self._harmless and _checks.readable():
            if self._remembers(call, x):
                raise ValueError(_kept_state(self._attributes({*changes, *(holder for holder, _ in changes)})))
            self._harmless.add(changes)

    def _remembers(self, call: Call, x: Any) -> bool:
        """Whether a call on `x` changes what a later call gives, or what that leaves behind."""
        other = tree.map(lambda x: x / 2 + 0.25 if isinstance(x, Tensor) and x.is_floating_point() else x, x)

        def later(training: bool, after_x: bool) -> Tree:
            with self._state.restored():
                if after_x:
                    call(self, x)
                try:
                    if training == self._training:
                        return call(self, other), self._state.changes()
                    self._train(training)
                    return call(self, other)
                except Exception as error:  # the module need not work on that input, or in that mode
                    return type(error).__name__

        return any(_differ(later(mode, True), later(mode, False)) for mode in {self._training, False})

    def _train(self, training: bool) -> None:
        with PureOps(None, Guard({}, self.shared)):
            self.module.train(training)
        for layer in self._held_in_eval:
            layer.training = False

    def _attributes(self, places: set[Any]) -> list[str]:
        layers = {id(vars(layer)): prefix for prefix, layer in self.module.named_modules()}
        assigned = [dotted(layers[at[0]], at[1]) for at in places if isinstance(at, tuple) and at[0] in layers]
        return sorted(assigned) + [
            dotted(prefix, name)
            for prefix, layer in self.module.named_modules()
            for name, x in vars(layer).items()
            if id(x) in places
        ]


def _kept_state(names: list[str]) -> str:
    return (
        f"the module keeps state between calls in plain attributes {names[:3]}, which params cannot carry; "
        "keep it in a tensor from `register_buffer`, draw with torch.rand or torch.randn, or remove a mere log"
    )


class _Snapshot:
    """What the containers among `parts` hold."""

    def __init__(self, parts: list[Any]) -> None:
        self._saved = [(x, _entries(x)) for x in parts if isinstance(x, dict | list | set | deque)]
        self._views = [x.values() if isinstance(x, dict) else x for x, _ in self._saved]
        self._held = list(chain.from_iterable(self._views))

    def changes(self) -> dict[tuple[int, Any], Any]:
        """The new entries, by the `id` of their container and their place in it. One that has gone is None."""
        now = list(chain.from_iterable(self._views))
        if len(now) == len(self._held) and all(map(operator.is_, now, self._held)):
            return {}
        return {
            (id(x), place): new.get(place)
            for x, old in self._saved
            if x or old
            for new in [_entries(x)]
            for place in old | new
            if old.get(place, self) is not new.get(place, self)
        }

    def restore(self) -> None:
        changed = {container for container, _ in self.changes()}
        for x, old in (saved for saved in self._saved if id(saved[0]) in changed):
            x.clear()
            if isinstance(x, dict):
                for place, value in old.items():
                    x[place] = value
            else:
                (x.update if isinstance(x, set) else x.extend)(old.values())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _differ(first: Tree, second: Tree) -> bool:
    def leaves_differ(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return a.shape != b.shape or _checks.anywhere((a != b) & ~(a.isnan() & b.isnan()))
        return a != b if isinstance(a, Number | str) and isinstance(b, Number | str) else type(a) is not type(b)

    old, new = tree.leaves(first), tree.leaves(second)
    return len(old) != len(new) or any(map(leaves_differ, old, new))


class Copy(NamedTuple):
    module: Module
    parts: list[Any]  # every object in it that can change: layers, containers, tensors


def tensors(module: Module) -> dict[str, Tensor]:
    """The parameters and buffers, a tied one under its first name."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def unregistered(module: Module) -> dict[str, Tensor]:
    """The tensors that are plain attributes."""
    return {
        dotted(prefix, name): x
        for prefix, layer in module.named_modules()
        for name, x in vars(layer).items()
        if isinstance(x, Tensor)
    }


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def copy_with(module: Module, change: Callable[[Tensor], Tensor] = lambda x: x, others: Iterable[Tensor] = ()) -> Copy:
    """New layers around `change` of each tensor, and of `others`, which lie deeper. Ties hold."""
    memo: dict[Any, Any] = {
        id(x): change(x) for x in (*unregistered(module).values(), *tensors(module).values(), *others)
    }
    new = copy.deepcopy(module, memo)
    del memo[id(memo)]  # the originals
    memo.pop("torch", None)
    # An object's own dict is filled from a copy, so `memo` does not have it.
    parts = [*memo.values(), *(vars(x) for x in memo.values() if hasattr(x, "__dict__") and not isinstance(x, Tensor))]
    for part in parts:
        if isinstance(part, dict | list):
            for place, x in list(part.items() if isinstance(part, dict) else enumerate(part)):
                if isinstance(x, FunctionType) and x.__closure__:
                    part[place] = _rebound(x, memo)
    return Copy(new, parts)


def cloned(x: Tensor, device: str | None = None) -> Tensor:
    data = x.detach().to(device=device, copy=True)
    return Parameter(data, x.requires_grad) if isinstance(x, Parameter) else data


def _rebound(fn: FunctionType, copies: dict[Any, Any]) -> FunctionType:
    """A lambda or hook from a constructor would go on using the original's `self`, with its mode and its state."""

    def own(name: str, cell: CellType) -> CellType:
        if cell == CellType() or id(x := cell.cell_contents) not in copies:
            return cell
        has_weights = isinstance(x, Module) and any(weight.requires_grad for weight in x.parameters(recurse=False))
        return cell if has_weights and name != "self" else CellType(copies[id(x)])  # `Guard` refuses such weights

    cells = tuple(map(own, fn.__code__.co_freevars, fn.__closure__ or ()))
    new = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
    new.__kwdefaults__, new.__dict__ = fn.__kwdefaults__, fn.__dict__
    return new
