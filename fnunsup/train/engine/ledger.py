"""What has been measured for runs that train together, and where each one stands."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _columns, tree
from fnunsup.train.engine import failures
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.failures import Failure
from fnunsup.train.engine.options import Options
from fnunsup.train.protocol import Info, State
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import sign
from fnunsup.tree import Tree

STATUSES = ("unfinished", "finished", "converged", "diverged")


class Series(NamedTuple):
    history: Info  # [steps, runs]
    evals: Info  # [readings, runs]


class Standing(NamedTuple):
    """Every tensor has a first axis of runs."""

    states: State
    status: Tensor  # an index into STATUSES
    steps: Tensor
    readings: Tensor
    best_params: Tree  # () without `keep_best`
    best_cost: Tensor
    plateau_cost: Tensor
    stale: Tensor


class Ledger:
    """The `runs` argument of a method says which runs the rows of its other arguments belong to."""

    def __init__(self, options: Options, metrics: Info, held_out_metrics: Info, states: State) -> None:
        count, self.options = tree.rows(states), options
        self.series = tree.map(lambda x: x.new_empty(0, count), Series(metrics, held_out_metrics))
        self.failures: dict[int, Failure] = {}
        # A reading of one step's training metric describes the params from before that step.
        self.keeps_before_step = options.keep_best and options.keep_best[0] in metrics and options.interval == 1
        zeros = torch.zeros(count, dtype=torch.int64, device=tree.leaves(states)[0].device)
        worst = torch.full_like(zeros, torch.inf, dtype=torch.float64)
        best_params = states.params if options.keep_best else ()
        self.standing = tree.map(torch.clone, Standing(states, zeros, zeros, zeros, best_params, worst, worst, zeros))

    def runs_that_are(self, status: str) -> Tensor:
        return self.standing.status == STATUSES.index(status)

    def add_steps(self, first: int, runs: Tensor, history: Info) -> None:
        """Note steps that lie between the same two readings."""
        for name, rows in history.items():
            self._room(self.series.history, name, first + len(rows))[first : first + len(rows), runs] = rows

    def add_reading(self, steps: int, runs: Tensor, evals: Info, params: Tree, seats: Tensor) -> Tensor:
        """Note the reading after `steps` steps, and say which runs have converged. They are at `seats` in `params`."""
        options, standing = self.options, self.standing
        for name, values in evals.items():
            self._room(self.series.evals, name, self._readings(steps))[self._readings(steps) - 1, runs] = values
        standing.readings[runs] += 1
        if options.keep_best and not self.keeps_before_step:
            self.keep_best(steps, runs, params, seats)
        if options.stop is None or steps % options.interval:
            return torch.zeros_like(runs, dtype=torch.bool)
        standing.plateau_cost[runs], standing.stale[runs] = options.stop.update(
            standing.plateau_cost[runs], standing.stale[runs], self.reading(options.stop.metric, steps)[runs], steps
        )
        return standing.stale[runs] >= options.stop.patience

    def keep_best(self, steps: int, runs: Tensor, params: Tree, seats: Tensor) -> None:
        assert self.options.keep_best
        metric, mode = self.options.keep_best
        cost = sign(mode) * self.reading(metric, steps)[runs]
        better = cost.isfinite() & (cost < self.standing.best_cost[runs])
        self.standing.best_cost[runs[better]] = cost[better]
        # A new tree, so that an interruption cannot leave the leaves of two readings side by side.
        if len(seats := seats[better]):
            kept = tree.map(lambda old, x: old.index_copy(0, runs[better], x[seats]), self.standing.best_params, params)
            self.standing = self.standing._replace(best_params=kept)

    def reading(self, metric: str, steps: int) -> Tensor:
        """Of every run, after `steps` steps."""
        if metric in self.series.evals:
            return self.series.evals[metric][self._readings(steps) - 1]
        history = self.series.history
        return failures.reading(history, history[metric][max(0, steps - self.options.interval) : steps], 0)

    def set(self, runs: Tensor, status: str, steps: int, states: State, seats: Tensor) -> None:
        """Note where `runs` stand. They are at `seats` in `states`."""
        tree.map(lambda into, x: into.index_copy_(0, runs, x[seats]), self.standing.states, states)
        self.standing.steps[runs] = steps
        self.standing.status[runs] = STATUSES.index(status)  # last: after an interruption, an ended run is whole

    def with_failures(self, records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        failed = self.runs_that_are("diverged").tolist()
        known = {run: failure._asdict() for run, failure in self.failures.items() if failed[run]}
        return [record | {"failure": known.get(run)} for run, record in enumerate(records)]

    def so_far(self) -> Series:
        steps, readings = int(self.standing.steps.max()), int(self.standing.readings.max())
        return Series(tree.take(self.series.history, slice(steps)), tree.take(self.series.evals, slice(readings)))

    def restore(self, series: Series, standing: Standing) -> None:
        """Leaves are matched by path, so a class that has moved since the save does not matter."""
        saved = tree.paths(standing)
        for path, own in tree.paths(self.standing).items():
            own.copy_(saved[path])
        for columns, saved_columns in zip(self.series, series, strict=True):
            for name, rows in saved_columns.items():
                self._room(columns, name, len(rows))[: len(rows)] = rows

    def _room(self, columns: Info, name: str, rows: int) -> Tensor:
        """The column, with at least that many rows. It grows as needed, since `stop` may end the runs early."""
        if (old := columns[name]).shape[0] < rows:
            most = self.options.steps if columns is self.series.history else self._readings(self.options.steps)
            new = old.new_full((max(rows, min(most, 2 * len(old) + 256)), old.shape[1]), torch.nan)
            new[: len(old)] = old
            columns[name] = new
        return columns[name]

    def _readings(self, steps: int) -> int:
        return -(-steps // self.options.interval)


def as_runs(series: Series, standing: Standing, configs: Sequence[Config], records: Sequence[Any]) -> list[Run]:
    leaves, rebuild = tree.flatten((standing.states, standing.best_params))
    steps, readings, status = standing.steps.tolist(), standing.readings.tolist(), standing.status.tolist()
    has_best = standing.best_cost.isfinite().tolist()

    def one(run: int) -> Run:
        state, best_params = rebuild([x[run].clone() for x in leaves])
        history = {name: x[: steps[run], run].clone() for name, x in series.history.items()}
        evals = {name: x[: readings[run], run].clone() for name, x in series.evals.items()}
        record = copy.deepcopy(records[run]) | {"steps_taken": steps[run]}
        best_params = best_params if record["keep_best"] and has_best[run] else None
        if any(columns := (record.get("columns"), record.get("condition_columns"))):
            params, best_params = (_columns.named(own, *columns) for own in (state.params, best_params))
            state = State(params, state.carry)
        return Run(state, best_params, history, evals, STATUSES[status[run]], configs[run], record)

    return [one(run) for run in range(len(configs))]
