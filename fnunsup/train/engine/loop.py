"""The training loop behind `fit` and `sweep`.

`train` starts all runs, and takes them through one stage, or with halving through a stage for each rung. In a stage
each batch is cut into parts, by the rank that trains them and by where they were saved. `_to_the_end` is the loop over
a part's steps, and `_Training.advance` is one pass of it, with its save and callbacks.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnunsup.train.backends import compilation, cpu, hints, programs, turns
from fnunsup.train.distributed import agreement, sharing
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine import purity, setup
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.history import Snapshot
from fnunsup.train.engine.interruption import DeferredSignals, Salvage
from fnunsup.train.engine.progress import Progress
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, Sources, grouped
from fnunsup.train.engine.trainer import Trainer
from fnunsup.train.results import record
from fnunsup.train.results.run import Run
from fnunsup.train.stopping import Halving
from fnunsup.train.storage.folder import Folder


@torch.no_grad()  # torch.func.grad is unaffected, and closed-over modules build no graph
@cpu.reused_memory()
def train(
    chunks: Sequence[RunBatch], sources: Sources, group: ProcessGroup, salvage: Salvage, chunk: int | None
) -> list[Run]:
    """Check and start every run, then train this rank's share of them. One chunk's data is held at a time."""
    options = max((own.options for own in chunks), key=lambda own: own.steps)
    folder = Folder(options.folder, chunks, chunk, group) if options.folder else None
    batches, given = setup.start_all(folder.chunks if folder else chunks, sources, group)
    if options.compile and batches[0].device.type == "cpu" and not compilation.has_compiler():
        hints.say_once(f"`compile=True` needs {compilation.missing_tool()}, and found none; running eagerly")
        batches = [replace(batch, options=replace(batch.options, compile=False)) for batch in batches]
    agreement.check_same_call(group, chunks, batches, sources)

    configs = {index: config for batch in batches for index, config in batch.configs.items()}
    results = sharing.Results(configs, ProcessGroup() if options.shares_batches else group)
    salvage.so_far = results.so_far
    with contextlib.ExitStack() as stack:
        if folder:
            batches = stack.enter_context(folder.opened(batches, sources))
        progress = Progress(sum(map(len, batches)), options, shown=group.rank == 0)
        call = _Call(configs, sources, given, group, folder, results, stack.enter_context(contextlib.closing(progress)))
        rungs = options.halving.rungs(options.steps) if options.halving else []
        for first, last in zip([0, *rungs], [*rungs, options.steps], strict=True):
            going = list(batches) if last in rungs else []
            _stage(call, batches, first, last, final=last not in rungs)
            if options.halving and last in rungs:
                batches = _halved(call, going, options.halving, last)
        return results.so_far()


@dataclass
class _Call:
    """What all parts of a call share."""

    configs: Mapping[int, Config]
    sources: Sources
    given: dict[int, RunData] | None  # if all runs' data is held at once
    group: ProcessGroup
    folder: Folder | None
    results: sharing.Results
    progress: Progress
    tracers: dict[tuple[int, int], programs.Traced] = field(default_factory=dict)

    def tracer(self, batch: RunBatch, runs: int) -> programs.Traced:
        """One for a batch and for all that is left of it, so that later stages compile nothing new."""
        new = programs.Traced(runs, compile=batch.options.compile)
        return self.tracers.setdefault((batch.trial.run, batch.options.steps), new)


class _Part(NamedTuple):
    """Some `rows` of a batch, which train together up to step `until`."""

    batch: RunBatch
    rows: Sequence[int]
    until: int
    file: str | None  # from which they go on, in place of the stage before
    tracer: programs.Traced


def _stage(call: _Call, batches: list[RunBatch], first: int, last: int, *, final: bool) -> None:
    """Take all runs from step `first` to step `last`. It empties `batches`, to free first states as they train."""
    parts = list(_own_parts(call, batches, first, last))
    batches.clear()
    call.progress.begin(first, last, sum(len(part.rows) * (part.until - first) for part in parts))
    if stream := call.sources.stream:  # which is read once, so all parts go along with it together
        _to_the_end([_Training(call, part, first, last=final and len(parts) == 1) for part in parts], call.group)
        stream.check_expected()
    while parts and not stream:
        _to_the_end([_Training(call, parts.pop(0), first, last=final and not parts)], call.group)
    call.results.collect()


def _own_parts(call: _Call, batches: Sequence[RunBatch], first: int, last: int) -> Iterator[_Part]:
    """Those that this rank trains. For the others it leaves room in the results."""
    ranks = ProcessGroup() if batches and batches[0].options.shares_batches else call.group
    for batch, shares in zip(batches, sharing.deal([len(batch) for batch in batches], ranks), strict=True):
        until, tracer = min(last, batch.options.steps), call.tracer(batch, max(map(len, shares)))
        files = [call.folder.furthest(index, first, until) if call.folder else None for index in batch.configs]
        for share, mine in shares.items():
            for rows in grouped(share, files.__getitem__):
                if mine:
                    yield _Part(batch, rows, until, files[rows[0]], tracer)
                else:
                    call.results.expect(batch.take(rows))


def _to_the_end(trainings: Sequence["_Training"], group: ProcessGroup) -> None:
    """The one that is furthest behind takes the next steps."""

    def keep_runs() -> None:
        for own in trainings:
            if not own.has_ended:
                own.end(own.trainer.snapshot())

    try:
        with DeferredSignals() if any(own.checkpoint for own in trainings) else contextlib.nullcontext() as signals:
            while going := [own for own in trainings if not own.has_ended]:
                training = min(going, key=lambda own: own.trainer.steps)
                if training.trainer.done:
                    training.finish()
                else:
                    training.advance(signals)
                if signals and signals.waiting:
                    for own in going:
                        own.save()
                    signals.deliver()
                group.beat()
    except BaseException:  # which may also come while the results are put together
        try:
            keep_runs()
        finally:  # torch reports a dead worker from a signal handler, which may cut into the first attempt
            keep_runs()
        raise


class _Training:
    """A part on its way through a stage that starts at step `first`. It may be the `last` of the call to train."""

    def __init__(self, call: _Call, part: _Part, first: int, *, last: bool) -> None:
        batch, group, options = part.batch.take(part.rows), call.group, part.batch.options
        tried = {batch.trial.run: call.configs[batch.trial.run]}
        given = call.given or call.sources.load(batch.configs | tried, again=True)
        if options.shares_batches:
            agreement.check_same_step(group, batch, given)
            batch, given = sharing.on_own_device(batch, given, options.device)
        with turns.exclusive():
            self._records = record.records(batch, given, group.size, call.sources.per_run)
        self._call, self._tracer, self._saved_at, self.has_ended = call, part.tracer, -1, False
        self.trainer = trainer = Trainer(batch, given, group, part.until, self._tracer)
        checkpoint = call.folder and call.folder.checkpoint(batch, part.until, self._records, call.sources.stream)
        speaks = not (options.shares_batches and group.rank)  # rank 0 has the same results, and speaks for all
        self.checkpoint, self._callback = (checkpoint, options.callback) if speaks else (None, None)

        saved, rows = checkpoint.read(part.file) if checkpoint and part.file else None, range(len(batch))
        if saved and saved.is_closed_at(part.until):
            trainer.history.restore(saved, rows)
            trainer.history.close(part.until)
            if self.checkpoint and self.checkpoint.is_outdated:
                self.checkpoint.save(trainer.history.snapshot())
            call.progress.skip(len(batch) * (part.until - first))
            self.end(trainer.history.snapshot())
            return
        for own_rows, snapshot in [(rows, saved)] if saved else call.results.at_last_rung(batch):
            trainer.history.restore(snapshot.reopened(), own_rows)
        if saved or first:
            trainer.resume()
        call.progress.skip(max(0, trainer.steps - first) * len(batch))
        self._guard = _drift_guard(trainer, given, resumed=bool(saved), last=last)

    def advance(self, signals: DeferredSignals | None) -> None:
        trainer, options, progress = self.trainer, self.trainer.options, self._call.progress
        with turns.exclusive(), progress.compiling() if trainer.will_compile else contextlib.nullcontext():
            before, evaluated = trainer.steps, trainer.advance()
        progress.add((trainer.steps - before) * len(trainer.batch))
        if callable(options.stop) and any(answers := list(map(bool, _ask(options.stop, trainer, evaluated)))):
            with turns.exclusive():
                trainer.end(trainer.live.new_tensor(answers, dtype=torch.bool), "pruned")
        due = trainer.steps % options.save_interval == 0 and trainer.steps > before
        if options.shares_batches and trainer.steps > before and (trainer.steps == 1 or due or trainer.done):
            agreement.check_same_state(self._call.group, trainer.inputs.states)
        if due or (signals and signals.waiting):
            self.save()
        _ask(self._callback, trainer, evaluated)
        if options.calls_user and evaluated is not None:
            trainer.after_callback(self._guard)

    def finish(self) -> None:
        trainer = self.trainer
        with turns.exclusive():
            evaluated = trainer.finish()
        self._saved_at = -1
        self.save()
        _ask(self._callback, trainer, evaluated)
        self._guard.at_end()
        self._call.progress.skip((trainer.until - trainer.steps) * len(trainer.batch))
        self.end(trainer.history.snapshot())

    def save(self) -> None:
        if self.checkpoint and self._saved_at != self.trainer.steps:
            self._guard.before_save()
            self.checkpoint.save(self.trainer.snapshot())
            self._saved_at = self.trainer.steps

    def end(self, snapshot: Snapshot) -> None:
        self._call.results.offer(self.trainer.batch, snapshot, self._records)
        self.has_ended = True
        self.trainer.close()
        if self._call.sources.per_run or self.trainer.batch.device.type != "cpu":  # it would hold on to their memory
            self._tracer.release()


def _ask(fn: Any, trainer: Trainer, evaluated: Tensor | None) -> list[Any]:
    """What a function of the user's, if there is one, says to the latest evaluation of each of those runs."""
    if fn is None or evaluated is None or not len(evaluated):
        return []
    history, configs, step = trainer.history, list(trainer.batch.configs.values()), trainer.steps
    values = {name: history.value(name, step).tolist() for names in history.series for name in names}
    with torch.enable_grad():  # a callback may train a probe
        return [
            fn(dict(configs[run]), step, {name: x[run] for name, x in values.items()}) for run in evaluated.tolist()
        ]


def _drift_guard(trainer: Trainer, given: Mapping[int, RunData], *, resumed: bool, last: bool) -> purity.DriftGuard:
    batch, probe = trainer.batch, None
    if (trainer.traced or resumed or not last) and not trainer.done and (batch.changed or trainer.options.calls_user):
        with turns.exclusive():
            probe = purity.Probe(batch.algorithm, batch.trial, given[batch.trial.run].data)
    return purity.DriftGuard(probe, resumed=resumed, last=last)


def _halved(call: _Call, batches: Sequence[RunBatch], rule: Halving, rung: int) -> list[RunBatch]:
    """Prune the worse settings of all batches and ranks, and give the runs that go on."""
    results = call.results
    racing = {index for batch in batches if batch.options.steps > rung for index in batch.configs}
    # The seeds of a setting share its very values. Seeds that diverged at earlier rungs still count against it.
    setting = {
        index: tuple(id(x) for name, x in run.config.items() if name != "seed") for index, run in results.items()
    }
    racing_settings = {setting[index] for index in racing}
    settings = grouped((index for index in setting if setting[index] in racing_settings), setting.get)
    kept = rule.survivors([[results[index].final(rule.metric) for index in own] for own in settings])
    live = {index for index in racing if results[index].status == "unfinished"}
    survivors = live & {index for number in kept for index in settings[number]}
    results.prune(live - survivors)
    if call.folder:
        call.folder.note_pruned(live - survivors, rung)
    return [batch.take(rows) for batch in batches if (rows := batch.among(survivors))]
