"""Runs that differ only in tensors, as functions of all of them at once."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fnunsup import _checks, tree
from fnunsup.train.backends import cuda
from fnunsup.train.engine import generators
from fnunsup.train.engine.evaluation import evaluate
from fnunsup.train.engine.inputs import grouped
from fnunsup.train.engine.step import Keys, Window, take_step
from fnunsup.train.protocol import Algorithm, Info, State
from fnunsup.tree import Tree

T = TypeVar("T")

GLOBAL_RANDOMNESS = (
    "the algorithm uses global random numbers; draw from its key with fu.random instead, "
    "and construct any nn.Module outside `make`"
)


class Seats(NamedTuple):
    """What tells runs apart, stacked: their keys and their grid values."""

    keys: Keys
    grid: dict[str, Tensor]


class Trial(NamedTuple):
    """The arguments of `Family.step` for the first step of one run, alone."""

    seat: Seats
    state: State
    window: Window
    step: Tensor
    data: Tree


@dataclass(frozen=True)
class Family:
    """`make(**grid)` gives a run's algorithm. Arguments and results have a first axis of runs, except data."""

    make: Callable[..., Algorithm]
    batched: bool = True  # `fit` runs without vmap, so that print and a debugger see plain tensors

    @functools.cached_property
    def _only_algorithm(self) -> Algorithm:
        return keyed(self.make)

    def algorithm(self, grid: dict[str, Tensor]) -> Algorithm:
        algorithm = self.make(**grid) if grid else self._only_algorithm
        if not isinstance(algorithm, Algorithm):
            raise TypeError(f"expected an Algorithm, such as fu.descend(...), not {type(algorithm).__name__}")
        return algorithm

    def wrapped(self, wrap: Callable[[Algorithm], Algorithm]) -> "Family":
        return Family(lambda **grid: wrap(self.algorithm(grid)), self.batched)

    def code(self, seats: Seats) -> Any:
        """What runs in each step: with a grid that is `make`, and else only the algorithm that it gave."""
        return self.make if seats.grid else self.algorithm({})

    def init(self, seats: Seats, data: Tree, params: Tree) -> State:
        def one(seat: Seats, *params: Tree) -> State:
            return _only_tensors(State(*self.algorithm(seat.grid).init(seat.keys.init, data, *params or [None])))

        states = self._over_runs(one, seats, *([] if params is None else [params]))
        # A leaf that stayed on the host, such as a counter, would stand still in a CUDA graph.
        return tree.map(lambda x: x.to(seats.keys.init.device), states)

    def step(
        self,
        seats: Seats,
        states: State,
        windows: Window,
        step: Tensor,
        data: Tree,
        *index: Tensor,
        size: int,
        shuffle: bool,
    ) -> tuple[State, Info, Tensor]:
        """The new states, the metrics, and for each run a sum that is finite if all of those are."""

        def one(seat: Seats, state: State, window: Window, *index: Tensor) -> tuple[State, Info]:
            take = functools.partial(take_step, size=size, shuffle=shuffle)
            return _only_tensors(take(self.algorithm(seat.grid), seat.keys, state, step, data, window, *index))

        stepped, info = self._over_runs(one, seats, states, windows, *index)
        (old, replaced), new = tree.edit(states), tree.paths(stepped)
        _check_stable(old, new)
        floats = [x for x in (*new.values(), *info.values()) if x.is_floating_point()]
        if not _checks.readable():  # compiled, a leaf and its moments can be added up in one loop
            floats = [sum(alike[1:], alike[0]) for alike in grouped(floats, lambda x: (x.shape, x.dtype))]
        sums = [x.sum(tuple(range(1, x.ndim))) if x.ndim > 1 else x for x in floats]
        # In the old structure: a compiled step is fed its leaves by position, and a step may reorder a dict.
        return replaced(new), info, sum(sums, start=torch.zeros_like(windows.rows))

    def evaluate(self, seats: Seats, params: Tree, held_out: Tree, *, size: int) -> Info:
        def one(seat: Seats, params: Tree) -> Info:
            measure = self.algorithm(seat.grid).evaluate
            if measure is None:
                raise ValueError("`held_out` was given, but the algorithm has no `evaluate`; pass one to `descend`")
            return evaluate(measure, params, seat.keys.evaluation, held_out, size=size, runs=tree.rows(seats))

        return {f"val/{name}": value for name, value in self._over_runs(one, seats, params).items()}

    def _over_runs(self, fn: Callable[..., Any], seats: Seats, *args: Tree) -> Any:
        with cuda.exact_kernels() if seats.keys.init.is_cuda else contextlib.nullcontext():
            if self.batched:
                return torch.func.vmap(fn)(seats, *args)
            return tree.map(lambda x: x[None], fn(*tree.take((seats, *args), 0)))


def keyed(fn: Callable[[], T]) -> T:
    """The result of `fn`, which must leave the global random numbers alone."""
    result, library = generators.watched(fn)
    if library:
        raise ValueError(GLOBAL_RANDOMNESS)
    return result


def _check_stable(old: dict[str, Tensor], new: dict[str, Tensor]) -> None:
    for path in old | new:
        before, after = ((own[path].shape[1:], own[path].dtype) if path in own else None for own in (old, new))
        if before != after:
            raise ValueError(
                f"a step changed {path!r} in the state from {before} to {after}; "
                "`init` (or `params`) must give each leaf the shape and dtype that `step` returns"
            )


def _only_tensors(state: Tree) -> Tree:
    if not all(isinstance(x, Tensor) for x in tree.leaves(state)):
        wrong = {path: x for path, x in tree.paths(state).items() if not isinstance(x, Tensor)}
        raise TypeError(f"a State must hold only tensors, but has {wrong}; use () for an empty carry")
    return state
