"""The training loop behind `fit` and `sweep`.

`train` starts all runs and then trains their batches in turn. `_to_the_end` is the loop over one batch's steps, with
its saves and callbacks, and `Trainer.advance` is one pass of it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from fnunsup import _collectives, tree
from fnunsup.train.backends import compilation, cpu, cuda, hints, programs, turns
from fnunsup.train.backends.programs import Block, Program, all_finite
from fnunsup.train.backends.replay import Replayed
from fnunsup.train.distributed import agreement, sharing
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine import failures, purity, setup
from fnunsup.train.engine.batches import LONGEST_BLOCK, Lookahead
from fnunsup.train.engine.history import History, Status
from fnunsup.train.engine.interruption import DeferredSignals, Salvage
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.progress import Progress
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, Sources, grouped, identity, pool
from fnunsup.train.engine.step import BatchedAlgorithm, StepInputs
from fnunsup.train.protocol import Info, State
from fnunsup.train.results import record
from fnunsup.train.results.run import Run
from fnunsup.train.storage import checkpoints
from fnunsup.train.storage.identity import of_call
from fnunsup.train.storage.saving import storable
from fnunsup.tree import Tree

_BLOCK_SECONDS = 1.0
_SMALL_STEP = 1 << 20  # values in the batches and states of all runs
_SMALL_PRODUCT = 1 << 22  # multiplications, below which the faster kernels cost more to call than they save


@torch.no_grad()  # torch.func.grad is unaffected, and closed-over modules build no graph
def train(
    chunks: Sequence[RunBatch], sources: Sources, options: Options, group: ProcessGroup, salvage: Salvage
) -> list[Run]:
    """Check and start every run, then train this rank's share of them. One chunk's data is held at a time."""
    cpu.keep_freed_memory()
    started, facts, given = setup.start_all(chunks, sources, options, group)
    if options.compile and started[0][0].device.type == "cpu" and not compilation.has_compiler():
        hints.say_once(f"`compile=True` needs {compilation.missing_tool()}, and found none; running eagerly")
        options = replace(options, compile=False)
    call = of_call(chunks, sources, facts, options)
    agreement.check_same_call(group, call, options)

    configs = [config for chunk in chunks for config in chunk.configs.values()]
    stored_configs = storable(configs)
    results = sharing.Results(configs, ProcessGroup() if options.shares_batches else group)
    salvage.so_far = results.so_far
    with contextlib.ExitStack() as stack:
        if options.folder and group.rank == 0:
            stack.enter_context(checkpoints.opened(options.folder, call))
        shares = sharing.deal([len(batch) for batches in started for batch in batches], group, options)
        waiting = sum(len(rows) for share in shares for rows, mine in share.items() if mine)
        progress = stack.enter_context(contextlib.closing(Progress(waiting, options, shown=group.rank == 0)))

        def train_part(batch: RunBatch, given: Mapping[int, RunData], number: int, rows: range) -> None:
            with turns.exclusive():
                records = record.records(batch, given, options, group.size, sources.per_run)
            trainer, checkpoint = Trainer(batch, given, options, group), None
            if options.folder:
                own = {index: stored_configs[index] for index in batch.configs}
                checkpoint = checkpoints.Checkpoint(options.folder, number, rows, own, records)
                if checkpoint.restore(trainer.history):
                    trainer.resume()
            try:
                guard = _drift_guard(trainer, given, last=not waiting)
                _to_the_end(trainer, checkpoint, guard, progress, group)
                results.offer(batch, trainer.history, records)
            except BaseException:  # which may also come while the results are put together
                trainer.status()
                results.offer(batch, trainer.history, records)
                raise

        numbered = enumerate(shares)
        for chunk, batches in zip(chunks, started, strict=True):
            given = given if len(chunks) == 1 else sources.load(chunk.configs, again=True)
            while batches:  # a batch's first states are freed once it has trained
                batch, (number, share) = batches.pop(0), next(numbered)
                if options.shares_batches:
                    agreement.check_same_step(group, batch, given)
                    batch, given = sharing.on_own_device(batch, given, options.device)
                for rows, mine in share.items():
                    if mine:
                        waiting -= len(rows)
                        train_part(batch.take(rows), given, number, rows)
                    else:
                        results.expect(batch.take(rows), options)
        return results.collect()


def _to_the_end(
    trainer: "Trainer",
    checkpoint: checkpoints.Checkpoint | None,
    guard: purity.DriftGuard,
    progress: Progress,
    group: ProcessGroup,
) -> None:
    options = trainer.options
    together = options.shares_batches and group.size > 1
    speaks = not (together and group.rank)  # rank 0 has the same results, and speaks for all
    checkpoint, runs = (checkpoint, len(trainer.batch)) if speaks else (None, 0)

    def save(resume: Status | None = None) -> None:
        if checkpoint:
            guard.before_save()
            trainer.status()
            checkpoint.save(trainer.history, resume)

    progress.skip(trainer.steps * runs)
    with DeferredSignals() if checkpoint else contextlib.nullcontext() as signals:
        while not trainer.done:
            with turns.exclusive(), progress.compiling() if trainer.will_compile else contextlib.nullcontext():
                before, evaluated = trainer.steps, trainer.advance()
            progress.add((trainer.steps - before) * runs)
            due = trainer.steps % options.save_interval == 0
            if together and (trainer.steps == 1 or due or trainer.done):
                agreement.check_same_state(group, trainer.inputs.states)
            interrupted = signals and signals.waiting
            if interrupted or (due and trainer.steps > before):
                save()
            if speaks and _call_back(trainer, evaluated):
                trainer.after_callback(guard)
            if signals and interrupted:
                signals.deliver()
            group.beat()
        # A longer call goes on from before the closing evaluation, which it would not have made.
        resume = tree.map(torch.clone, trainer.status()) if checkpoint else None
        with turns.exclusive():
            evaluated = trainer.finish()
        save(resume)
        if speaks:
            _call_back(trainer, evaluated)
    guard.at_end()
    progress.skip((options.steps - trainer.steps) * runs)


class Trainer:
    """Takes the steps of a batch of runs, each of which can end on its own.

    `live` has the rows of the runs that still train, and `at` says where each is in `inputs`, which the step gets.
    When a run ends, its state goes to the history and a copy of a live run stands in for it. The shapes then stay
    the same, no NaN stays in the program, and the other runs compute the very same bits. A converged run frees its
    place instead, unless the program is fixed to one shape. If the step is small it idles there: it steps on, unheeded.
    """

    def __init__(
        self, batch: RunBatch, given: Mapping[int, RunData], options: Options, group: ProcessGroup | None = None
    ) -> None:
        runs = [given[index] for index in batch.configs]
        self.batch, self.options, self.history = batch, options, History(batch, options)
        self.data, windows = pool([own.data for own in runs])
        self.held_out = [own.held_out for own in runs]
        self.size = options.batch_size or tree.rows(runs[0].data)
        self._axis = group.axis(self.size) if group and options.shares_batches else None
        windows = tree.map(lambda x: x.to(batch.device), windows)  # data whose batches are shared stays on the host
        self.inputs = self._start = batch.inputs._replace(windows=windows)
        self.steps = 0
        self.live = self.at = self._occupants = torch.arange(len(batch), device=batch.device)
        # A compiled or captured program has one shape, and takes many steps at once.
        self.traced = batch.traceable and (bool(options.compile) or (self.live.is_cuda and not self._axis))
        # In a small step a run costs less than a new recording would. A resumed call could not lay the runs out alike.
        values = len(batch) * self.size * sum(x[0].numel() for x in tree.leaves(self.data))
        values += sum(x.numel() for x in tree.leaves(batch.inputs.states))
        self._lets_runs_idle = values <= _SMALL_STEP and not options.checkpoint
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
        return self.steps >= self.options.steps or not len(self.live)

    @property
    def will_compile(self) -> bool:
        return bool(self.options.compile) and self.traced and self._program is None

    def advance(self) -> Tensor | None:
        """A block of steps, up to the next evaluation or save. It gives the runs that were evaluated, if any."""
        indices = self._batches(self._block_length())
        if not (block := self._take_steps(indices)):
            return None
        self._record(block)
        if block.finite.all():
            self.inputs = self.inputs._replace(states=block.states)
        else:
            self._fail(self._diagnose(block, indices), then=block.states)
        self.steps += len(block.finite)
        self._settle()
        return self._evaluate() if self._evaluates and self.steps % self.options.interval == 0 else None

    def finish(self) -> Tensor | None:
        """End the live runs, with a last evaluation if they are between two. It gives the runs that were evaluated."""
        evaluated = self._evaluate() if self._evaluates and self.steps % self.options.interval else None
        self.end(torch.ones_like(self.live, dtype=torch.bool), "finished")
        return evaluated

    def end(self, which: Tensor, status: str, then: State | None = None) -> None:
        """End the live runs marked in `which` at their present state. The others go on from `then`, if given."""
        self.history.set_status(self.live[which], status, self.steps, self.inputs.states, self.at[which])
        self.live = self.live[~which]
        if status == "converged" and self._lets_runs_idle:
            self.at = self.at[~which]
        else:
            self._regroup(self.inputs.states if then is None else then, self.at[~which])

    def status(self) -> Status:
        """Bring the history up to the last whole step of the live runs, wherever an exception has cut in since."""
        steps, runs, states, at = self._settled
        going = self.history.runs_that_are("unfinished")[runs]
        self.history.set_status(runs[going], "unfinished", steps, states, at[going])
        return self.history.status

    def resume(self) -> None:
        """Go on from a history that has been restored."""
        self.steps = int(self.history.status.steps.max())
        self.live = self.history.runs_that_are("unfinished").nonzero()[:, 0]
        self._regroup(self.history.status.states, self.live)
        self._settle()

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
        return min(self._pace, options.steps - self.steps, *(mark - self.steps % mark for mark in marks))

    def _batches(self, steps: int) -> Tensor:
        """The indices of each run's batch in the next `steps` steps, or in fewer of them."""
        if self.options.batch_size is None:
            return self.live.new_empty(steps, len(self._occupants), 0)
        if self._lookahead is None:
            part, inputs = self._axis.rows if self._axis else range(self.size), self.inputs
            self._lookahead = Lookahead(inputs.keys.batches, inputs.windows.rows, self.size, part, self.options.steps)
        return self._lookahead.take(self.steps, steps)

    def _take_steps(self, indices: Tensor) -> Block | None:
        """None if the steps must be taken again: one at a time, to close in on a failure, or without a failed run."""
        pace, self._pace = self._pace, 1
        try:
            with self._stepping():
                self._program = self._program or self._new_program(indices[0])
                started = monotonic()
                block = self._program(self.inputs, self.steps, indices)
        except failures.ERRORS as error:
            # One run's values, such as a singular matrix, make an operation raise for the whole batch.
            if len(indices) == 1 and not self._drop_idle_runs():
                self._fail_alone(error, "the step", functools.partial(self._step_again, self.batch.algorithm, indices))
            return None
        if not block.finite.all():
            return block if len(indices) == 1 and not self._drop_idle_runs() else None
        if not self._takes_blocks:
            self._evaluation = None
        else:
            # On a CPU, few enough steps that the bar moves and Ctrl-C is heard. Their number changes no result.
            in_time = 1 + int(_BLOCK_SECONDS * len(block.finite) / (monotonic() - started + 1e-9))
            self._pace = min(4 * pace, LONGEST_BLOCK, LONGEST_BLOCK if self.live.is_cuda else in_time)
        return block

    def _new_program(self, index: Tensor) -> Program:
        step, options = self._step(self.batch.algorithm), self.options
        if self.traced:
            return programs.traced(step, self.inputs, self.data, index, compile=options.compile)
        # After each callback one step is taken as Python, to see that the replay still holds.
        if self._axis or not self.live.is_cpu or (options.callback and options.interval < 4):
            return programs.eager(step, self.data)
        may_stop = bool(options.stop) and options.interval < programs.WORTH_RECORDING
        return programs.Replaying(step, self.inputs, self.data, self._code, options.steps, may_stop)

    @property
    def _code(self) -> Any:
        return self.batch.algorithm.code(self.inputs)

    @property
    def _takes_blocks(self) -> bool:
        return self.traced or (isinstance(self._program, programs.Replaying) and bool(self._program.step.replay))

    def _step(self, algorithm: BatchedAlgorithm) -> programs.Step:
        return functools.partial(algorithm.step, size=self.size, shuffle=self.options.batch_size is not None)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with self._kernels(), _collectives.bound(self._axis):
            yield

    def _record(self, block: Block) -> None:
        metrics = {name: x.index_select(1, self.at) for name, x in block.metrics.items()}
        self.history.add_steps(self.steps, self.live, metrics)
        if self.history.keeps_before_step:
            self.history.keep_best(self.steps + 1, self.live, self.inputs.states.params, self.at)

    def _settle(self) -> None:
        self._settled = self.steps, self.live, self.inputs.states, self.at

    def _drop_idle_runs(self) -> bool:
        """Take out the runs that have converged but still step, as one may be what failed. False if there are none."""
        if idle := bool(self.history.runs_that_are("converged")[self._occupants].any()):
            self._regroup(self.inputs.states, self.at)
        return idle

    def _regroup(self, states: State, at: Tensor) -> None:
        """Lay out `inputs` for the live runs, which are `at` those rows of `states`. Only the statuses decide how."""
        if not len(self.live):
            self.at = at
            return
        kept = (~self.history.runs_that_are("converged") | self.traced).nonzero()[:, 0]
        self.at = torch.searchsorted(kept, self.live)
        source = torch.zeros_like(kept)  # the first live run stands in for each one that has ended
        source[self.at] = torch.arange(len(self.live), device=source.device)
        self._occupants, self._lookahead = self.live[source], None
        self._program, self._evaluation = self._program if self.traced else None, None
        states = tree.map(lambda x: x[at[source]].contiguous(), states)
        self.inputs = tree.take(self._start._replace(states=()), self._occupants)._replace(states=states)

    # Evaluation

    @property
    def _evaluates(self) -> bool:
        options = self.options
        wanted = self.history.series.evals or options.keep_best or options.stop or options.callback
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
        quiet = self._takes_blocks and self.live.is_cpu and not self.options.callback
        worthwhile = quiet and self.options.steps - self.steps >= programs.WORTH_RECORDING * self.options.interval
        metrics = self._evaluation(self.inputs.states.params, worthwhile=worthwhile)
        if not self._evaluation.was_replayed and isinstance(self._program, programs.Replaying):
            self._program.step.doubt(recheck=False)
        return metrics

    def _held_out_metrics(self, inputs: StepInputs, rows: Sequence[int]) -> Info:
        """Filled in for some `rows` of `inputs`, in one call for each distinct held-out set."""
        evals = {name: x.new_empty(len(self._occupants)) for name, x in self.history.series.evals.items()}
        held_out = [self.held_out[run] for run in self._occupants.tolist()] if evals else []
        for alike in grouped(rows if evals else (), lambda row: identity(held_out[row])):
            own = tree.take(inputs.for_evaluation(), torch.tensor(alike))
            for name, values in self.batch.algorithm.evaluate(own, held_out[alike[0]], size=self.size).items():
                evals[name][alike] = values
        return evals

    # Runs that fail

    def _fail(self, causes: dict[int, str], then: State | None = None) -> None:
        """End as diverged the runs at the rows of `inputs` that `causes` has."""
        runs = dict(zip(self.at.tolist(), self.live.tolist(), strict=True))
        self.history.failures |= {runs[row]: failures.Failure(self.steps, cause) for row, cause in causes.items()}
        self.end(self.live.new_tensor([row in causes for row in runs], dtype=torch.bool), "diverged", then)

    def _diagnose(self, block: Block, indices: Tensor) -> dict[int, str]:
        """Why a single step failed for some runs. Training does not keep the gradients, so it is taken again."""
        rows, stages = self.at[~block.finite[0, self.at]], {}
        with contextlib.suppress(*failures.ERRORS):  # a check that the compiled step leaves out
            algorithm = self.batch.algorithm.wrapped(failures.diagnosing)
            stages = self._step_again(algorithm, indices, self.inputs, rows.tolist())
        metrics, states = tree.take((tree.take(block.metrics, 0), block.states), rows)
        return dict(zip(rows.tolist(), failures.causes(stages, metrics, states), strict=True))

    def _step_again(
        self, algorithm: BatchedAlgorithm, indices: Tensor, inputs: StepInputs, rows: Sequence[int]
    ) -> Info:
        """The metrics of the next step of some rows, taken eagerly and then forgotten."""
        chosen = self.live.new_tensor(rows)
        with self._stepping():
            program = programs.eager(self._step(algorithm), self.data)
            return tree.take(program(tree.take(inputs, chosen), self.steps, indices[:, chosen]).metrics, 0)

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


def _drift_guard(trainer: Trainer, given: Mapping[int, RunData], *, last: bool) -> purity.DriftGuard:
    batch, resumed, probe = trainer.batch, trainer.steps > 0, None
    if (trainer.traced or resumed or not last) and not trainer.done and (batch.changed or trainer.options.callback):
        with turns.exclusive():
            probe = purity.Probe(batch.algorithm, batch.trial, given[batch.trial.run].data)
    return purity.DriftGuard(probe, resumed=resumed, last=last)


def _call_back(trainer: Trainer, evaluated: Tensor | None) -> bool:
    """Hand the latest evaluation of those runs to the callback, and say whether it was called."""
    callback, history, configs = trainer.options.callback, trainer.history, trainer.batch.configs
    if not (callback and evaluated is not None and len(evaluated)):
        return False
    values = {name: history.value(name, trainer.steps).tolist() for names in history.series for name in names}
    by_row = list(configs.values())
    with torch.enable_grad():  # a callback may train a probe
        for run in evaluated.tolist():
            callback(dict(by_row[run]), trainer.steps, {name: own[run] for name, own in values.items()})
    return True
