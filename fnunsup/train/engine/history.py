"""What has been measured for a batch of runs, and the status of each."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup import _columns, tree
from fnunsup.train.backends import turns
from fnunsup.train.engine import failures
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.failures import Failure
from fnunsup.train.engine.run_batch import RunBatch, as_index
from fnunsup.train.protocol import Info, State
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import Plateau, sign
from fnunsup.tree import Tree

STATUSES = ("unfinished", "finished", "converged", "diverged", "pruned")


class Series(NamedTuple):
    history: Info  # [steps, runs]
    evals: Info  # [evaluations, runs]


class Status(NamedTuple):
    """Where each run stands. Every tensor has a row for each run."""

    states: Any  # a State
    code: Tensor  # an index into STATUSES
    steps: Tensor
    evaluations: Tensor
    best_params: Tree  # () without `keep_best`
    best_cost: Tensor
    plateau_cost: Tensor
    stale: Tensor


class Snapshot(NamedTuple):
    """A history as plain data: for a file, for another rank, or to go on from."""

    series: Series
    status: Status
    failures: list[Failure | None]
    # Once the runs have been closed: the status from before the closing evaluation, which a longer call would not
    # have made. It has no states, as they are the same.
    resume: Status | None

    def take(self, rows: Sequence[int]) -> "Snapshot":
        index = as_index(rows)
        series, status = tree.map(lambda x: x[:, index], self.series), tree.take(self.status, index)
        return Snapshot(
            series, status, [self.failures[row] for row in rows], self.resume and tree.take(self.resume, index)
        )

    def reopened(self) -> "Snapshot":
        status = self.resume._replace(states=self.status.states) if self.resume else self.status
        return self._replace(status=status, resume=None)

    def is_closed_at(self, steps: int) -> bool:
        return self.resume is not None and bool((self.resume.steps[self.resume.code == 0] == steps).all())


class History:
    """In its methods, `runs` are rows of the batch, and `at` says where each of them is in `params` or `states`."""

    def __init__(self, batch: RunBatch) -> None:
        options = batch.options
        states, metrics = batch.inputs.states, Series(batch.trial.metrics, batch.trial.held_out_metrics)
        self.options = options
        self.series = tree.map(lambda x: x.new_empty(0, len(batch)), metrics)
        self.failures: dict[int, Failure] = {}
        self.resume: Status | None = None
        # One step's training metric describes the params from before that step.
        watched = options.keep_best and options.keep_best[0]
        self.keeps_before_step = watched in metrics.history and options.interval == 1
        zeros = torch.zeros(len(batch), dtype=torch.int64, device=batch.device)
        worst = torch.full_like(zeros, torch.inf, dtype=torch.float64)
        best_params = states.params if options.keep_best else ()
        self.status = tree.map(torch.clone, Status(states, zeros, zeros, zeros, best_params, worst, worst, zeros))

    def runs_that_are(self, *statuses: str) -> Tensor:
        return functools.reduce(torch.logical_or, (self.status.code == STATUSES.index(own) for own in statuses))

    def add_steps(self, first: int, runs: Tensor, metrics: Info) -> None:
        """Note steps that lie between the same two evaluations."""
        for name, rows in metrics.items():
            self._room(self.series.history, name, first + len(rows))[first : first + len(rows), runs] = rows

    def add_evaluation(self, steps: int, runs: Tensor, evals: Info, params: Tree, at: Tensor) -> Tensor:
        """Note the evaluation after `steps` steps, and say which of the runs have converged."""
        options, status, count = self.options, self.status, self._evaluations(steps)
        for name, values in evals.items():
            self._room(self.series.evals, name, count)[count - 1, runs] = values
        status.evaluations[runs] += 1
        if options.keep_best and not self.keeps_before_step:
            self.keep_best(steps, runs, params, at)
        if not isinstance(options.stop, Plateau) or steps % options.interval:
            return torch.zeros_like(runs, dtype=torch.bool)
        status.plateau_cost[runs], status.stale[runs] = options.stop.update(
            status.plateau_cost[runs], status.stale[runs], self.value(options.stop.metric, steps)[runs], steps
        )
        return status.stale[runs] >= options.stop.patience

    def keep_best(self, steps: int, runs: Tensor, params: Tree, at: Tensor) -> None:
        assert self.options.keep_best
        metric, mode = self.options.keep_best
        cost = sign(mode) * self.value(metric, steps)[runs]
        better = cost.isfinite() & (cost < self.status.best_cost[runs])
        self.status.best_cost[runs[better]] = cost[better]
        # A new tree, so that an interruption cannot leave the leaves of two evaluations side by side.
        if len(at := at[better]):
            kept = tree.map(lambda old, x: old.index_copy(0, runs[better], x[at]), self.status.best_params, params)
            self.status = self.status._replace(best_params=kept)

    def value(self, metric: str, steps: int) -> Tensor:
        """For every run, `metric` at the evaluation after `steps` steps."""
        if metric in self.series.evals:
            return self.series.evals[metric][self._evaluations(steps) - 1]
        history = self.series.history
        return failures.window_mean(history, history[metric][max(0, steps - self.options.interval) : steps], 0)

    def set_status(self, runs: Tensor, status: str, steps: int, states: State, at: Tensor) -> None:
        tree.map(lambda into, x: into.index_copy_(0, runs, x[at]), self.status.states, states)
        self.status.steps[runs] = steps
        self.status.code[runs] = STATUSES.index(status)  # last: after an interruption, an ended run is whole

    def snapshot(self) -> Snapshot:
        """It shares the tensors of this history."""
        failed = self.runs_that_are("diverged").tolist()
        known = [self.failures.get(run) if failed[run] else None for run in range(len(failed))]
        return Snapshot(_as_far_as(self.series, self.status), self.status, known, self.resume)

    def restore(self, saved: Snapshot, runs: Sequence[int]) -> None:
        """Leaves are matched by path, so a class that has moved since the save does not matter."""
        index = as_index(runs)
        if saved.resume:
            self.resume = self.resume or tree.map(torch.clone, self.status._replace(states=()))
        for into, source in (self.status, saved.status), (self.resume, saved.resume):
            by_path = tree.paths(source)
            for path, own in tree.paths(into).items() if source else ():
                own[index] = by_path[path].to(own)
        for columns, saved_columns in zip(self.series, _as_far_as(saved.series, saved.status), strict=True):
            for name, rows in saved_columns.items():
                self._room(columns, name, len(rows))[: len(rows), index] = rows.to(columns[name])
        self.failures |= {run: failure for run, failure in zip(runs, saved.failures, strict=True) if failure}

    def close(self, steps: int) -> None:
        """The runs that are still going have had their last evaluation, after `steps` steps."""
        status = "finished" if steps == self.options.steps else "unfinished"
        self.status.code[self.runs_that_are("unfinished", "finished")] = STATUSES.index(status)

    def _room(self, columns: Info, name: str, rows: int) -> Tensor:
        """The column, with at least that many rows. It grows as needed, since `stop` may end the runs early."""
        if (old := columns[name]).shape[0] < rows:
            most = self.options.steps if columns is self.series.history else self._evaluations(self.options.steps)
            new = old.new_full((max(rows, min(most, 2 * len(old) + 256)), old.shape[1]), torch.nan)
            new[: len(old)] = old
            columns[name] = new
        return columns[name]

    def _evaluations(self, steps: int) -> int:
        return -(-steps // self.options.interval)


def _as_far_as(series: Series, status: Status) -> Series:
    steps, evaluations = int(status.steps.max()), int(status.evaluations.max())
    return Series(tree.take(series.history, slice(steps)), tree.take(series.evals, slice(evaluations)))


def with_failures(records: Sequence[dict[str, Any]], snapshot: Snapshot) -> list[dict[str, Any]]:
    return [record | {"failure": own and own._asdict()} for record, own in zip(records, snapshot.failures, strict=True)]


def failures_in(records: Sequence[dict[str, Any]]) -> list[Failure | None]:
    return [Failure(**own) if (own := record.get("failure")) else None for record in records]


@turns.uncollected()  # the collector would search the new objects again and again, in vain
def as_runs(series: Series, status: Status, configs: Sequence[Config], records: Sequence[Any]) -> list[Run]:
    leaves, rebuild = tree.flatten((status.states, status.best_params))
    steps, evaluations, codes = status.steps.tolist(), status.evaluations.tolist(), status.code.tolist()
    has_best = status.best_cost.isfinite().tolist()

    def one(run: int) -> Run:
        state, best_params = rebuild([x[run].clone() for x in leaves])
        history = {name: x[: steps[run], run].clone() for name, x in series.history.items()}
        evals = {name: x[: evaluations[run], run].clone() for name, x in series.evals.items()}
        record = tree.map(lambda x: x, records[run]) | {"steps_taken": steps[run]}  # its lists are its own
        best_params = best_params if record["keep_best"] and has_best[run] else None
        if any(columns := (record.get("columns"), record.get("condition_columns"))):
            params, best_params = (_columns.named(own, *columns) for own in (state.params, best_params))
            state = State(params, state.carry)
        return Run(state, best_params, history, evals, STATUSES[codes[run]], configs[run], record)

    return [one(run) for run in range(len(configs))]
