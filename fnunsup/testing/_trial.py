"""An algorithm with its example data, and the one sweep that the checks compare against."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fnunsup import random, tree
from fnunsup.random import Key
from fnunsup.testing._purity import copied
from fnunsup.testing._verdicts import must_run
from fnunsup.train.api import sweep
from fnunsup.train.engine.step import on_device_of
from fnunsup.train.protocol import Algorithm, State
from fnunsup.train.results.run import Run
from fnunsup.train.results.runs import Runs
from fnunsup.tree import Tree

SEEDS = [3, 7]
ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


@dataclass(frozen=True)
class Trial:
    make: Callable[..., Algorithm]
    data: Tree
    grid: dict[str, list[Any]]
    batch_size: int | None
    steps: int
    rises: str | None
    falls: str | None
    offset_free: str | None
    unit_free: str | None
    compile: bool

    @cached_property
    def algorithm(self) -> Algorithm:
        """At the first setting of the grid."""
        algorithm = self.make(**{name: values[0] for name, values in self.grid.items()})
        if not isinstance(algorithm, Algorithm):
            raise TypeError(f"`algorithm` must give an Algorithm, such as fu.descend(...), not {algorithm!r}")
        return algorithm

    def key(self, seed: int) -> Key:
        return on_device_of(random.key(seed), self.data)

    def start(self) -> State:
        return State(*self.algorithm.init(self.key(0), copied(self.data)))

    def batch(self) -> Tree:
        return copied(tree.take(self.data, slice(self.batch_size)))

    @property
    def options(self) -> dict[str, Any]:
        """Those that `fit` and `sweep` share."""
        steps, held_out = self.steps, self.data if self.algorithm.evaluate else None
        return {"steps": steps, "every": steps, "batch_size": self.batch_size, "held_out": held_out, "progress": False}

    def sweep(self, **changes: Any) -> Runs:
        return sweep(
            distribute=None,
            **{"make": self.make, "data": self.data, "seeds": SEEDS, "grid": self.grid} | self.options | changes,
        )

    @cached_property
    def runs(self) -> Runs:
        with must_run(
            "The algorithm does not batch under vmap, as a sweep needs. Look for `.item()`, an `if` on a tensor, a "
            "boolean mask, or an operation with no batching rule; `torch.where` does the work of most."
        ):
            runs = self.sweep()
        for run in runs:
            if run.status != "finished":
                raise AssertionError(
                    f"The run with {run.config} became NaN or infinite, in its state or its loss, after "
                    f"{run.record['steps_taken']} sound steps. If its step size is merely too large, lower it."
                )
        return runs


def outcome(run: Run) -> Tree:
    return {"history": run.history, "evals": run.evals, "state": run.state}
