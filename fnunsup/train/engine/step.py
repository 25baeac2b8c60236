"""The one training step, which `fit`, `sweep` and `unroll` share: for one run, and under `vmap` for many."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _checks, _collectives, _columns, _dropped, random, tree
from fnunsup.data import as_tensors
from fnunsup.data._features import CONDITION, FEATURES, columns_of, fitted_columns, in_fitted_order
from fnunsup.random import Key
from fnunsup.train.backends import cuda
from fnunsup.train.engine import generators
from fnunsup.train.engine.batches import batch_indices
from fnunsup.train.engine.evaluation import evaluate
from fnunsup.train.engine.sources import Window, grouped
from fnunsup.train.protocol import Algorithm, Info, State, averaged, on_device
from fnunsup.tree import Tree


class Keys(NamedTuple):
    """The four streams of a run."""

    init: Key
    batches: Key
    steps: Key
    evaluation: Key


def run_keys(key: Key) -> Keys:
    return Keys(*random.split(key, 4))


def take_step(
    algorithm: Algorithm,
    keys: Keys,
    state: State,
    step: Tensor,
    data: Tree,
    window: Window,
    index: Tensor | None = None,
    *,
    size: int,
    shuffle: bool,
) -> tuple[State, Info]:
    """Draw a run's batch of `size` rows for step number `step`, and train on it.

    `index` is the batch's `batch_indices`, if the caller has worked them out ahead.
    """
    (leaves, replaced), part = tree.edit(data), _collectives.own_rows(size)
    if shuffle:
        index = batch_indices(keys.batches, step, window.rows, size, part) if index is None else index
        batch = {path: x[(index + window.starts.get(path, 0)).to(x.device)] for path, x in leaves.items()}
    else:
        index = torch.arange(part.start, part.stop if window.starts else part.start, device=step.device)
        batch = {path: x[part.start : part.stop] if _collectives.is_shared() else x for path, x in leaves.items()}
        batch |= {path: leaves[path][(index + start).to(leaves[path].device)] for path, start in window.starts.items()}
    batch = replaced({path: x.to(step.device) for path, x in batch.items()})
    new_state, info = algorithm.step(random.fold_in(keys.steps, step), state, batch)
    info = on_device(averaged(info), step.device)
    return State(*new_state), _collectives.pmean(info)


class StepInputs(NamedTuple):
    """What tells runs apart. Every tensor has a row for each run. Before `init`, there are only keys and a grid."""

    keys: Keys
    grid: dict[str, Tensor]
    states: Any = ()  # a State
    windows: Any = ()  # a Window

    def for_evaluation(self) -> "StepInputs":
        return StepInputs(self.keys, self.grid, State(self.states.params, ()))


@dataclass(frozen=True)
class BatchedAlgorithm:
    """`make(**grid)` gives one run's algorithm, and these are its functions for many runs at once.

    Data is shared by the runs. All other arguments and results have a row for each.
    """

    make: Callable[..., Algorithm]
    vmapped: bool = True  # `fit` runs without vmap, so that print and a debugger see plain tensors

    def init(self, inputs: StepInputs, data: Tree, params: Tree) -> State:
        def one(run: StepInputs, *params: Tree) -> State:
            return _only_tensors(State(*self.algorithm(run.grid).init(run.keys.init, data, *params or [None])))

        states = self._over_runs(one, inputs, *([] if params is None else [params]))
        # A leaf that stayed on the host, such as a counter, would stand still in a CUDA graph.
        return tree.map(lambda x: x.to(inputs.keys.init.device), states)

    def step(
        self, inputs: StepInputs, step: Tensor, data: Tree, *index: Tensor, size: int, shuffle: bool
    ) -> tuple[State, Info, Tensor]:
        """The new states, the metrics, and for each run a sum that is finite if all of those are."""

        def one(run: StepInputs, *index: Tensor) -> tuple[State, Info]:
            take = functools.partial(take_step, size=size, shuffle=shuffle)
            return _only_tensors(take(self.algorithm(run.grid), run.keys, run.states, step, data, run.windows, *index))

        stepped, info = self._over_runs(one, inputs, *index)
        (old, replaced), new = tree.edit(inputs.states), tree.paths(stepped)
        _check_stable(old, new)
        floats = [x for x in (*new.values(), *info.values()) if x.is_floating_point()]
        if not _checks.readable():  # compiled, a leaf and its moments can be added up in one loop
            floats = [sum(alike[1:], alike[0]) for alike in grouped(floats, lambda x: (x.shape, x.dtype))]
        sums = [x.sum(tuple(range(1, x.ndim))) if x.ndim > 1 else x for x in floats]
        # In the old structure: a compiled step is fed its leaves by position, and a step may reorder a dict.
        return replaced(new), info, sum(sums, start=torch.zeros_like(inputs.windows.rows))

    def evaluate(self, inputs: StepInputs, held_out: Tree, *, size: int) -> Info:
        def one(run: StepInputs) -> Info:
            measure = self.algorithm(run.grid).evaluate
            if measure is None:
                raise ValueError("`held_out` was given, but the algorithm has no `evaluate`; pass one to `descend`")
            runs = len(inputs.keys.init)
            return evaluate(measure, run.states.params, run.keys.evaluation, held_out, size=size, runs=runs)

        return {f"val/{name}": value for name, value in self._over_runs(one, inputs.for_evaluation()).items()}

    def algorithm(self, grid: dict[str, Tensor]) -> Algorithm:
        """That of one run."""
        algorithm = self.make(**grid) if grid else self._only_algorithm
        if not isinstance(algorithm, Algorithm):
            raise TypeError(f"expected an Algorithm, such as fu.descend(...), not {type(algorithm).__name__}")
        return algorithm

    def wrapped(self, wrap: Callable[[Algorithm], Algorithm]) -> "BatchedAlgorithm":
        return BatchedAlgorithm(lambda **grid: wrap(self.algorithm(grid)), self.vmapped)

    def code(self, inputs: StepInputs) -> Any:
        """The Python that runs in each step: with a grid that is `make`, and else only the algorithm that it gave."""
        return self.make if inputs.grid else self.algorithm({})

    @functools.cached_property
    def _only_algorithm(self) -> Algorithm:
        return generators.keyed(self.make)

    def _over_runs(self, fn: Callable[..., Any], inputs: StepInputs, *args: Tree) -> Any:
        with cuda.exact_kernels() if inputs.keys.init.is_cuda else contextlib.nullcontext():
            return over_runs(fn, inputs, *args, vmapped=self.vmapped)


def over_runs(fn: Callable[..., Tree], *args: Tree, vmapped: bool) -> Tree:
    """`fn` for each run of stacked arguments. Unless it is `vmapped`, there is just one."""
    if not vmapped:
        return tree.map(lambda x: x[None], fn(*tree.take(args, 0)))
    (leaves, rebuild), rebuilders = tree.flatten(args), []

    def of_leaves(*leaves: Tensor) -> tuple[Tensor, ...]:  # vmap takes long over trees
        results, rebuild_results = tree.flatten(fn(*rebuild(leaves)))
        rebuilders.append(rebuild_results)
        return tuple(results)

    results = torch.func.vmap(of_leaves)(*leaves)
    return rebuilders[0](results)


def unroll(
    key: Key, algorithm: Algorithm, data: Tree, *, steps: int, batch_size: int | None = None, params: Tree = None
) -> tuple[State, Info]:
    """The final state and history of `fit`, as a function that works under `grad` and `vmap`.

    It does not evaluate, stop early or watch for divergence. The arguments are those of `fit`.
    """
    steps = _checks.count("steps", steps)
    columns = columns_of(data) | fitted_columns(params)
    data = as_tensors(in_fitted_order(data, params, "data"))
    rows = tree.rows(data)
    check_batch_size(batch_size, rows)
    key = on_device_of(key, data)
    keys, window = run_keys(key), Window(torch.full((), rows, device=key.device), {})
    state = State(*algorithm.init(keys.init, data, params))
    infos: list[Info] = []
    for step in torch.arange(steps, device=key.device):
        own = algorithm if infos else watched(algorithm)
        state, info = take_step(own, keys, state, step, data, window, size=batch_size or rows, shuffle=bool(batch_size))
        infos.append(info)
    params = _columns.named(state.params, columns.get(FEATURES), columns.get(CONDITION))
    return State(params, state.carry), tree.stack(infos)


def watched(algorithm: Algorithm) -> Algorithm:
    """`algorithm` with a step that refuses to drop a new value."""

    def step(key: Key, state: State, batch: Tree) -> tuple[State, Info]:
        with _dropped.watching(state.params) as watch:
            (params, carry), info = algorithm.step(key, state, batch)
            if watch:
                watch.check(params)
        return State(params, carry), info

    return algorithm._replace(step=step)


def check_batch_size(batch_size: int | None, rows: int) -> None:
    if batch_size is not None and _checks.count("batch_size", batch_size) > rows:
        raise ValueError(f"`batch_size` is {batch_size}, but the data has {rows} rows; lower it, or leave it out")


def on_device_of(key: Key, data: Tree) -> Key:
    return random.checked(key).to(next((x.device for x in tree.leaves(data)), None))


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
