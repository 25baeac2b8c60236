"""Checks that `make` and the step depend on their arguments alone, where training relies on that.

With a `grid`, `make` is called at every step. A traced step runs its Python once, and programs that train one after
another share any counter.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fnunsup import _checks, tree
from fnunsup.train.backends import hints, turns
from fnunsup.train.backends.meter import Observer, storages
from fnunsup.train.engine import python_state
from fnunsup.train.engine.run_batch import Trial
from fnunsup.train.engine.step import BatchedAlgorithm
from fnunsup.train.protocol import Algorithm
from fnunsup.tree import Tree

SHARED = "the runs that train later would not start from the same value"

_MAKES = 16  # so that a random choice between two values does not pass by chance
_VALUES = 1024  # of a tensor that the step closes over, by which it is told from another


class Probe:
    """One run's first step, which can be taken again to see if its Python still does the same."""

    def __init__(self, batched: BatchedAlgorithm, trial: Trial, data: Tree) -> None:
        self._batched, self._trial, self._data = batched, trial, data
        self._algorithm = self._make()
        self._code = batched.code(trial.inputs)
        self._seen = python_state.snapshot(self._code)
        self._first = self._operations(self._algorithm)

    def repeats(self) -> tuple[bool, list[str], list[str]]:
        """Whether a second step does what the first did, the variables that it changes, and the numbers among them."""
        second, names, _ = self._step_again()
        if second == self._first and not names:
            return True, [], []
        third, names, numbers = self._step_again()  # the first step may only have filled a cache
        return third == second and (second == self._first or not names), names, numbers

    def check_make(self) -> None:
        """Refuse a `make` that gives another algorithm when it gets the same values again."""
        made = [self._make() for _ in range(_MAKES)]
        first, *others = map(python_state.snapshot, made)
        suspects = [
            own
            for own, state in zip(made[1:], others, strict=True)
            if python_state.changed(first, state, "value", "code")
        ]
        if not suspects and self._operations(self._make()) == self._first:
            return
        # A value that differs may be one that only the start uses, or one that nothing does.
        self._whole(self._make())  # which fills any cache
        if self._whole(made[0]) != self._whole((suspects or made)[-1]):
            raise ValueError(
                "`make` is not pure: it gave different algorithms for the same values. With a `grid` it is called "
                "at every step, once for all runs; draw the settings beforehand and put them in `grid` or `static`"
            )

    def drift(self) -> list[str]:
        """If the step no longer does what it first did, the variables that have changed since it last did."""
        now = python_state.snapshot(self._code)
        if (names := python_state.changed(self._seen, now)) and self._operations(self._make()) != self._first:
            return names
        self._seen = now
        return []

    def _step_again(self) -> tuple[list[str], list[str], list[str]]:
        before, operations = python_state.snapshot(self._algorithm), self._operations(self._algorithm)
        after = python_state.snapshot(self._algorithm)
        numbers = python_state.changed(before, {key: after.get(key, x) for key, x in before.items()}, "value")
        return operations, python_state.changed(before, after, "value", "size", "generator"), numbers

    def _make(self) -> Algorithm:
        return self._batched.algorithm(tree.take(self._trial.inputs.grid, 0))

    def _operations(self, algorithm: Algorithm) -> list[str]:
        with _Recorder((self._trial.inputs, self._data)) as recorder:
            self._trial.step(BatchedAlgorithm(lambda **grid: algorithm, vmapped=False), self._data)
        return recorder.log

    def _whole(self, algorithm: Algorithm) -> list[str]:
        with _Recorder((self._trial.inputs, self._data)) as recorder:
            algorithm.init(self._trial.inputs.keys.init[0], self._data, None)
        return recorder.log + self._operations(algorithm)


class DriftGuard:
    """Notices when Python state comes to change what a step does: a counter, or a variable that a callback sets.

    A traced step can then go on as Python. A call that has `resumed`, or whose batch of runs is not the `last`, would
    give a wrong result, and is ended. Without a `probe` nothing is watched.
    """

    def __init__(self, probe: Probe | None, *, resumed: bool, last: bool) -> None:
        self._probe, self._resumed, self._last = probe, resumed, last

    def trace_is_stale(self) -> bool:
        """After a callback."""
        if names := self._drift():
            hints.say_once(f"`callback` sets {names[:4]}, which a trace would freeze; the step runs uncompiled")
            self._check(names, ended=False)
        return bool(names)

    def before_save(self) -> None:
        self._check(self._drift() if self._resumed else [], ended=False)

    def at_end(self) -> None:
        self._check(self._drift() if not self._last else [], ended=True)

    def _check(self, names: list[str], *, ended: bool) -> None:
        if names and self._resumed:
            raise refusal(names, "the `checkpoint` from which this call resumed did not hold it")
        if names and ended:
            raise refusal(names, SHARED)

    def _drift(self) -> list[str]:
        with turns.exclusive():
            return self._probe.drift() if self._probe else []


def refusal(names: Sequence[str], because: str) -> ValueError:
    which = f", such as {list(names)[:4]}" if names else ""
    return ValueError(
        f"the step is not pure: it depends on Python state that changes{which}, and {because}. "
        "Keep a counter in the carry or use `schedules`, and draw random numbers from the key with fu.random"
    )


class _Recorder(Observer):
    """The operations inside it, with their Python arguments and the values of tensors that come from outside."""

    def __init__(self, inputs: Tree) -> None:
        super().__init__()
        self.log: list[str] = []
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet(storages(inputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.log.append(f"{func}{[self._shown(x) for x in tree.leaves((args, kwargs))]}")
        self._own.update(set(storages(result)) - set(storages((args, kwargs))))
        return result

    def _shown(self, x: Any) -> object:
        if not isinstance(x, Tensor):
            return x if isinstance(x, int | float | complex | str | np.generic) else type(x)
        if all(storage in self._own for storage in storages(x)):
            return None
        return python_state.sample(x, _VALUES)


class _NoCollectives(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if str(getattr(func, "__module__", "")).startswith("torch.distributed.") and any(
            isinstance(x, Tensor) and _checks.plain(x) is not x for x in tree.leaves((args, kwargs))
        ):
            raise ValueError(
                f"the step calls torch.distributed.{func.__name__} under vmap or grad, where its sums and gradients "
                "are wrong; leave it out, and pass distribute='batches'"
            )
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_collectives() -> Iterator[None]:
    in_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    with _NoCollectives() if in_job else contextlib.nullcontext():
        yield
