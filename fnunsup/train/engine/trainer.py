"""The steps of one batch of runs, with its evaluations and the runs that end on the way."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, cast

import torch
from torch import Tensor
from torch.func import vmap

from fnunsup import _collectives, random, tree
from fnunsup.train.backends import cpu, cuda, programs
from fnunsup.train.backends.programs import Block, Program, all_finite
from fnunsup.train.backends.replay import Replayed
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine import failures, purity
from fnunsup.train.engine.batches import BLOCK_SECONDS, LONGEST_BLOCK, Batches, Lookahead
from fnunsup.train.engine.datasets import Reader, Rows
from fnunsup.train.engine.history import History, Snapshot
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, grouped, identity, pool
from fnunsup.train.engine.step import BatchedAlgorithm, StepInputs
from fnunsup.train.engine.streams import Pieces, Stream
from fnunsup.train.protocol import Info, State
from fnunsup.tree import Tree

_SMALL_STEP = 1 << 20  # values in the batches and states of all runs
_SMALL_PRODUCT = 1 << 22  # multiplications, below which the faster kernels cost more to call than they save
_STOPPED = "converged", "pruned"


class Trainer:
    """Takes the steps of a batch of runs, each of which can end on its own.

    `live` has the rows of the runs that still train, and `at` says where each is in `inputs`, which the step gets.
    When a run diverges, its state goes to the history and a copy of a live run stands in for it. The shapes then stay
    the same, no NaN stays in the program, and the other runs compute the very same bits. A run that `stop` ends frees
    its place instead. If the step is small it idles there: it steps on, unheeded.

    It trains up to step `until`, by default the last. `tracer` may have served other runs of the same algorithm.
    """

    def __init__(
        self,
        batch: RunBatch,
        given: Mapping[int, RunData],
        group: ProcessGroup | None = None,
        until: int | None = None,
        tracer: programs.Traced | None = None,
    ) -> None:
        runs, options = [given[index] for index in batch.configs], batch.options
        self.batch, self.options, self.history = batch, options, History(batch)
        self.until = until or options.steps
        self._tracer = tracer or programs.Traced(len(batch), compile=options.compile)
        self.data, windows = pool([own.data for own in runs])
        self._given = runs
        self.size = options.batch_size or tree.rows(runs[0].data)
        self._group = group if group and options.shares_batches else ProcessGroup()
        self._shares_rows = self._group.size > 1
        self._feed: Stream | Reader | None = None  # which fills `data` as the steps need it
        if isinstance(source := runs[0].source, Stream):
            self._feed = source
        elif source:
            sets, keys = [cast(Rows, own.source) for own in runs], batch.inputs.keys.batches
            self._feed = Reader(sets, keys, runs[0].data, self.size, self._part(self.size), self.until, options.workers)
        if self._feed:
            self.data, windows = self._feed.data, windows._replace(starts={})
        windows = tree.map(lambda x: x.to(batch.device), windows)  # data whose batches are shared stays on the host
        self.inputs = self._start = batch.inputs._replace(windows=windows)
        self.steps = 0
        self.live = self.at = self._occupants = torch.arange(len(batch), device=batch.device)
        # A compiled or captured program takes many steps at once.
        self.traced = batch.traceable and (bool(options.compile) or (self.live.is_cuda and not self._shares_rows))
        # In a small step a run costs less than a new recording would. A resumed call could not lay the runs out alike.
        values = len(batch) * self.size * sum(x[0].numel() for x in tree.leaves(self.data))
        values += sum(x.numel() for x in tree.leaves(batch.inputs.states))
        self._lets_runs_idle = values <= _SMALL_STEP and not (options.checkpoint or self.traced)
        self._kernels = _kernels(batch, self.data, self.size)
        self._program: Program | None = None
        self._evaluation: Replayed | None = None
        self._lookahead: Lookahead | None = None
        self._pace = 1  # the steps in the next block
        self._settle()
        if batch.errors:
            errors = [batch.errors[index] for index in batch.configs]
            self._fail({row: failures.raised("the trial step", error) for row, error in enumerate(errors)})

    @property
    def done(self) -> bool:
        return self.steps >= self.until or not len(self.live)

    @property
    def will_compile(self) -> bool:
        return bool(self.options.compile) and self.traced and not self._tracer.is_ready(self.inputs, self.data)

    def advance(self) -> Tensor | None:
        """A block of steps, up to the next evaluation or save. It gives the runs that were evaluated, if any."""
        if not (batches := self._batches(self._block_length())) or not (block := self._take_steps(batches)):
            return None
        self._record(block)
        if block.finite.all():
            self.inputs = self.inputs._replace(states=block.states)
        else:
            self._fail(self._diagnose(block, batches), then=block.states)
        self.steps += len(block.finite)
        self._settle()
        return self._evaluate() if self._evaluates and self.steps % self.options.interval == 0 else None

    def finish(self) -> Tensor | None:
        """Close the live runs, with an evaluation if they are between two. It gives the runs that were evaluated."""
        resume = tree.map(torch.clone, self.snapshot().status._replace(states=()))
        evaluated = self._evaluate() if self._evaluates and self.steps % self.options.interval else None
        self.history.resume = resume
        self.history.close(self.steps)
        return evaluated

    def end(self, which: Tensor, status: str, then: State | None = None) -> None:
        """End the live runs marked in `which` at their present state. The others go on from `then`, if given."""
        self.history.set_status(self.live[which], status, self.steps, self.inputs.states, self.at[which])
        self.live = self.live[~which]
        if status in _STOPPED and self._lets_runs_idle:
            self.at = self.at[~which]
        else:
            self._regroup(self.inputs.states if then is None else then, self.at[~which])

    def snapshot(self) -> Snapshot:
        """The history up to the last whole step of the live runs, wherever an exception has cut in since."""
        steps, runs, states, at = self._settled
        going = self.history.runs_that_are("unfinished")[runs]
        self.history.set_status(runs[going], "unfinished", steps, states, at[going])
        return self.history.snapshot()

    def resume(self) -> None:
        """Go on from a history that has been restored."""
        self.steps = int(self.history.status.steps.max())
        self.live = self.history.runs_that_are("unfinished").nonzero()[:, 0]
        self._regroup(self.history.status.states, self.live)
        self._settle()

    def close(self) -> None:
        if isinstance(self._feed, Reader):
            self._feed.close()

    def after_callback(self, guard: purity.DriftGuard) -> None:
        """It may have set something that the step reads."""
        if self.traced and guard.trace_is_stale():
            self.traced, self._program = False, None
        if isinstance(self._program, programs.Replaying):
            self._program.step.doubt(recheck=True)

    # The steps

    def _block_length(self) -> int:
        options = self.options
        if not self._takes_blocks:
            return 1
        marks = [options.interval] if self._evaluates else []
        marks += [options.save_interval] if options.checkpoint else []
        return min(self._pace, self.until - self.steps, *(mark - self.steps % mark for mark in marks))

    def _batches(self, steps: int) -> Batches | None:
        """Each run's batch in the next `steps` steps, or in fewer of them."""
        if self._feed:
            return self._feed.take(self.steps, steps, self._occupants, self._part)
        if self.options.batch_size is None:
            return Batches(self.live.new_empty(steps, len(self._occupants), 0), self.data, self.size)
        if self._lookahead is None:
            keys, rows = self.inputs.keys.batches, self.inputs.windows.rows
            self._lookahead = Lookahead(keys, rows, self.size, self._part(self.size), self.until)
        return Batches(self._lookahead.take(self.steps, steps), self.data, self.size)

    def _part(self, size: int) -> range:
        """This rank's rows in a batch of that size."""
        return axis.rows if (axis := self._group.axis(size)) else range(size)

    def _take_steps(self, batches: Batches) -> Block | None:
        """None if the steps must be taken again: one at a time, to close in on a failure, or without a failed run."""
        pace, self._pace, indices = self._pace, 1, batches.indices
        is_usual = batches.data is self.data  # a stream's batch may have other shapes than the program
        try:
            with self._stepping(batches.size):
                self._program = self._program or self._new_program()
                step = self._step(self.batch.algorithm, batches.size)
                started = monotonic()
                block = (self._program if is_usual else programs.eager(step, batches.data))(
                    self.inputs, self.steps, indices
                )
        except failures.ERRORS as error:
            if not is_usual:
                error.add_note(
                    f"Batch {self.steps:,} of `data` has other shapes than the first: {tree.summary(batches.data)}"
                )
            # One run's values, such as a singular matrix, make an operation raise for the whole batch.
            if len(indices) == 1 and not self._drop_idle_runs():
                self._fail_alone(error, "the step", functools.partial(self._step_again, self.batch.algorithm, batches))
            return None
        if not block.finite.all():
            return block if len(indices) == 1 and not self._drop_idle_runs() else None
        if not self._takes_blocks:
            self._evaluation = None
        else:
            # On a CPU, few enough steps that the bar moves and Ctrl-C is heard. Their number changes no result.
            in_time = 1 + int(BLOCK_SECONDS * len(block.finite) / (monotonic() - started + 1e-9))
            self._pace = min(4 * pace, LONGEST_BLOCK, LONGEST_BLOCK if self.live.is_cuda else in_time)
        return block

    def _new_program(self) -> Program:
        step, options = self._step(self.batch.algorithm, self.size), self.options
        if self.traced:
            return functools.partial(self._tracer, step, self.data)
        # After each callback one step is taken as Python, to see that the replay still holds.
        if self._shares_rows or not self.live.is_cpu or (options.calls_user and options.interval < 4):
            return programs.eager(step, self.data)
        may_stop = options.stops_runs and options.interval < programs.WORTH_RECORDING
        return programs.Replaying(step, self.inputs, self.data, self._code, self.until, may_stop)

    @property
    def _code(self) -> Any:
        return self.batch.algorithm.code(self.inputs)

    @property
    def _takes_blocks(self) -> bool:
        return self.traced or (isinstance(self._program, programs.Replaying) and bool(self._program.step.replay))

    def _step(self, algorithm: BatchedAlgorithm, size: int) -> programs.Step:
        return functools.partial(algorithm.step, size=size, shuffle=self.options.batch_size is not None)

    @contextlib.contextmanager
    def _stepping(self, size: int) -> Iterator[None]:
        with self._kernels(), _collectives.bound(self._group.axis(size)):
            yield

    def _record(self, block: Block) -> None:
        metrics = {name: x.index_select(1, self.at) for name, x in block.metrics.items()}
        self.history.add_steps(self.steps, self.live, metrics)
        if self.history.keeps_before_step:
            self.history.keep_best(self.steps + 1, self.live, self.inputs.states.params, self.at)

    def _settle(self) -> None:
        self._settled = self.steps, self.live, self.inputs.states, self.at

    def _drop_idle_runs(self) -> bool:
        """Take out the runs that have stopped but still step, as one may be what failed. False if there are none."""
        if idle := bool(self.history.runs_that_are(*_STOPPED)[self._occupants].any()):
            self._regroup(self.inputs.states, self.at)
        return idle

    def _regroup(self, states: State, at: Tensor) -> None:
        """Lay out `inputs` for the live runs, which are `at` those rows of `states`. Only the statuses decide how."""
        if not len(self.live):
            self.at = at
            return
        kept = (~self.history.runs_that_are(*_STOPPED)).nonzero()[:, 0]
        self.at = torch.searchsorted(kept, self.live)
        source = torch.zeros_like(kept)  # the first live run stands in for each one that has ended
        source[self.at] = torch.arange(len(self.live), device=source.device)
        self._occupants, self._lookahead = self.live[source], None
        self._program = self._evaluation = None
        states = tree.map(lambda x: x[at[source]].contiguous(), states)
        self.inputs = tree.take(self._start._replace(states=()), self._occupants)._replace(states=states)

    # Evaluation

    @property
    def _evaluates(self) -> bool:
        options = self.options
        wanted = self.history.series.evals or options.keep_best or options.stops_runs or options.callback
        return bool(wanted and len(self.live))

    def _evaluate(self) -> Tensor:
        evals = None
        while evals is None:
            try:
                evals = tree.take(self._all_held_out_metrics(), self.at)
            except failures.ERRORS as error:
                if not self._drop_idle_runs():
                    self._fail_alone(error, "`evaluate`", self._held_out_metrics)
                if not len(self.live):
                    return self.live
        if (losses := failures.losses(evals)) and not (finite := all_finite(losses)).all():
            causes = failures.causes({}, tree.take(losses, ~finite), ())
            self._fail(dict(zip(self.at[~finite].tolist(), causes, strict=True)))
            evals = tree.take(evals, finite)
        evaluated = self.live
        converged = self.history.add_evaluation(self.steps, evaluated, evals, self.inputs.states.params, self.at)
        if converged.any():
            self.end(converged, "converged")
        return evaluated

    def _all_held_out_metrics(self) -> Info:
        """By a replay if the steps are taken without Python too, so that nothing can have changed what it reads."""
        if not self.history.series.evals:
            return {}
        if self._evaluation is None:
            inputs, rows = self.inputs._replace(states=()), range(len(self._occupants))

            def of_params(params: Tree) -> Info:
                return self._held_out_metrics(inputs._replace(states=State(params, ())), rows)

            self._evaluation = Replayed(of_params, self._code, warm_up=2)
        quiet = (
            self._takes_blocks
            and self.live.is_cpu
            and not (self.options.calls_user or any(own.pieces for own in self._given))
        )
        worthwhile = quiet and self.until - self.steps >= programs.WORTH_RECORDING * self.options.interval
        metrics = self._evaluation(self.inputs.states.params, worthwhile=worthwhile)
        if not self._evaluation.was_replayed and isinstance(self._program, programs.Replaying):
            self._program.step.doubt(recheck=False)
        return metrics

    def _held_out_metrics(self, inputs: StepInputs, rows: Sequence[int]) -> Info:
        """Filled in for some `rows` of `inputs`, in one call for each distinct held-out set."""
        evals = {name: x.new_empty(len(self._occupants)) for name, x in self.history.series.evals.items()}
        given = [self._given[run] for run in self._occupants.tolist()] if evals else []
        for alike in grouped(rows if evals else (), lambda row: (identity(given[row].held_out), given[row].pieces)):
            own, first = tree.take(inputs.for_evaluation(), torch.tensor(alike)), given[alike[0]]
            for name, values in self._evaluated(own, first.held_out, first.pieces).items():
                evals[name][alike] = values
        return evals

    def _evaluated(self, inputs: StepInputs, held_out: Tree, pieces: Pieces | None) -> Info:
        if pieces is None:
            return self.batch.algorithm.evaluate(inputs, held_out, size=self.size)
        totals: Info = {}
        rows = 0
        for number, piece in enumerate(pieces):
            keys = inputs.keys._replace(evaluation=vmap(random.fold_in, (0, None))(inputs.keys.evaluation, number))
            means = self.batch.algorithm.evaluate(
                inputs._replace(keys=keys), tree.map(lambda x: x.to(self.batch.device), piece), size=self.size
            )
            totals = {name: totals.get(name, 0) + tree.rows(piece) * mean for name, mean in means.items()}
            rows += tree.rows(piece)
        return {name: total / rows for name, total in totals.items()}

    # Runs that fail

    def _fail(self, causes: dict[int, str], then: State | None = None) -> None:
        """End as diverged the runs at the rows of `inputs` that `causes` has."""
        runs = dict(zip(self.at.tolist(), self.live.tolist(), strict=True))
        self.history.failures |= {runs[row]: failures.Failure(self.steps, cause) for row, cause in causes.items()}
        self.end(self.live.new_tensor([row in causes for row in runs], dtype=torch.bool), "diverged", then)

    def _diagnose(self, block: Block, batches: Batches) -> dict[int, str]:
        """Why a single step failed for some runs. Training does not keep the gradients, so it is taken again."""
        rows, stages = self.at[~block.finite[0, self.at]], {}
        with contextlib.suppress(*failures.ERRORS):  # a check that the compiled step leaves out
            algorithm = self.batch.algorithm.wrapped(failures.diagnosing)
            stages = self._step_again(algorithm, batches, self.inputs, rows.tolist())
        metrics, states = tree.take((tree.take(block.metrics, 0), block.states), rows)
        return dict(zip(rows.tolist(), failures.causes(stages, metrics, states), strict=True))

    def _step_again(
        self, algorithm: BatchedAlgorithm, batches: Batches, inputs: StepInputs, rows: Sequence[int]
    ) -> Info:
        """The metrics of the next step of some rows, taken eagerly and then forgotten."""
        chosen = self.live.new_tensor(rows)
        with self._stepping(batches.size):
            program = programs.eager(self._step(algorithm, batches.size), batches.data)
            return tree.take(program(tree.take(inputs, chosen), self.steps, batches.indices[:, chosen]).metrics, 0)

    def _fail_alone(self, error: Exception, where: str, attempt: Callable[[StepInputs, Sequence[int]], object]) -> None:
        """End the runs for which `attempt` raises because of their own values, or else raise `error`."""
        control = None
        # A single fit shows an error where it happens, and an error in one rank's rows is not one in the others'.
        if self.batch.algorithm.vmapped and not self.options.shares_batches:
            sound = self.batch.trial.inputs
            grid, states = tree.map(lambda x: x.expand(len(self._occupants), *x.shape[1:]), (sound.grid, sound.states))
            control = functools.partial(attempt, self.inputs._replace(grid=grid, states=states))
        errors = failures.at_fault(error, functools.partial(attempt, self.inputs), control, self.at.tolist())
        self._fail({row: failures.raised(where, own) for row, own in errors.items()})


def _kernels(batch: RunBatch, data: Tree, size: int) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """The settings under which the steps are taken."""
    if batch.device.type == "cuda":
        return cuda.exact_kernels
    # On rows of numbers, a product is about as large as the batch times a weight. Tokens and images multiply that.
    largest = size * max((x.numel() for x in tree.leaves(batch.inputs.states.params)), default=0)
    is_table = any(x.ndim == 2 and x.is_floating_point() for x in tree.leaves(data))
    return contextlib.nullcontext if is_table and largest < _SMALL_PRODUCT else cpu.fast_products
