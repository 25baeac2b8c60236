"""The training loop behind `fit` and `sweep`."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train.backends import compilation, cpu, hints, turns
from fnunsup.train.distributed import agreement, sharing
from fnunsup.train.distributed.ranks import Team
from fnunsup.train.engine import failures, signals
from fnunsup.train.engine.cohort import Cohort
from fnunsup.train.engine.configs import Config
from fnunsup.train.engine.drift import Guard
from fnunsup.train.engine.inputs import Device, Inputs, Sources, own_device
from fnunsup.train.engine.ledger import Ledger
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.planning import Chunk, Plan, check_pure, plan
from fnunsup.train.engine.progress import Progress
from fnunsup.train.engine.salvage import Salvage
from fnunsup.train.results.record import constants, records
from fnunsup.train.results.run import Run
from fnunsup.train.storage import checkpoints, identity
from fnunsup.train.storage.saving import storable


@torch.no_grad()  # torch.func.grad is unaffected, and closed-over modules build no graph
def train(chunks: Sequence[Chunk], sources: Sources, options: Options, team: Team, salvage: Salvage) -> list[Run]:
    """Check and start every run, then train this rank's cohorts one after another."""
    cpu.keep_freed_memory()
    plans, fingerprints, identities = [], [], []
    verdicts: dict[int, dict[str, Any]] = {}  # for each family
    for chunk in chunks:
        inputs = sources.load(chunk.configs)
        with turns.exclusive():
            plans.append(plan(chunk, inputs, options))
            for own in plans[-1]:
                if not own.errors and id(chunk.family) not in verdicts:
                    as_python = check_pure(chunk, own, inputs, options, max(len(chunks), len(plans[-1])))
                    algorithm = chunk.family.algorithm(tree.take(own.seats.grid, own.tried))
                    found = constants(algorithm, own.seats.grid, own.moved, sources)
                    verdicts[id(chunk.family)] = {"as_python": as_python, "constants": found}
            if options.checkpoint is not None:
                identities += [identity.of_cohort(chunk, own, inputs, options) for own in plans[-1]]
        fingerprints += [own.fingerprints for own in inputs]
        team.beat()
    if not verdicts:  # no run can take a step
        raise plans[0][0].errors[0]
    if options.compile and tree.leaves(inputs[0].data)[0].is_cpu and not compilation.has_compiler():
        hints.say_once(f"`compile=True` needs {compilation.missing_tool()}, and found none; running eagerly")
        options = dataclasses.replace(options, compile=False)
    call = identity.of_call(chunks, fingerprints, identities, options)
    agreement.check_same_call(team, call, options)

    configs = [config for chunk in chunks for config in chunk.configs]
    sizes = [len(own.members) for owns in plans for own in owns]
    with contextlib.ExitStack() as stack:
        if options.folder and team.rank == 0:
            stack.enter_context(checkpoints.opened(options.folder, call))
        trainer = stack.enter_context(contextlib.closing(_Trainer(configs, sizes, options, team, sources.per_run)))
        salvage.so_far = trainer.results.so_far
        first = 0
        for chunk, waiting in zip(chunks, plans, strict=True):
            if len(chunks) > 1:  # only one chunk's own inputs are held at a time
                inputs = sources.reload(chunk.configs, fingerprints[first : first + len(chunk.configs)])
            while waiting:  # a plan's states are freed once it has trained
                trainer.train(chunk, waiting.pop(0)._replace(**verdicts.get(id(chunk.family), {})), inputs, first)
            first += len(chunk.configs)
        return trainer.results.collect()


class _Trainer:
    """Trains this rank's pieces of plans with `sizes` runs, which it must be given in that order."""

    def __init__(
        self, configs: list[Config], sizes: list[int], options: Options, team: Team, per_run: list[str]
    ) -> None:
        self.options, self.team, self.per_run = options, team, per_run
        self.configs, self.stored_configs = configs, storable(configs)
        dealt = sharing.deal(sizes, team, options.folder, options.shares_batches)
        self.dealt = enumerate(dealt)
        self.results = sharing.Results(configs, Team() if options.shares_batches else team)
        share = sum(len(piece.runs) for pieces in dealt for piece in pieces if piece.mine)
        self.waiting = share  # the runs that this rank has yet to start
        self.progress = Progress(share, options, shown=team.rank == 0)

    def train(self, chunk: Chunk, whole: Plan, inputs: list[Inputs], first: int) -> None:
        """`first` is the place of the chunk's first run in the sweep."""
        options, team, (number, pieces) = self.options, self.team, next(self.dealt)
        # A single fit shows an error where it happens, and an error in one rank's rows is not one in the others'.
        isolated = chunk.family.batched and not options.shares_batches and not whole.errors
        control = tree.take((whole.seats.grid, whole.states), whole.tried) if isolated else None
        if options.shares_batches:
            agreement.check_same_step(team, chunk.family, whole, inputs, options)
            whole, inputs = _moved(whole, inputs, options.device)
        for piece in pieces:
            own = whole.part(piece.runs)
            places, own_inputs = [first + i for i in own.members], [inputs[i] for i in own.members]
            if not piece.mine:
                self.results.expect(places, Ledger(options, *own.metrics, own.states))
                continue
            with turns.exclusive():
                notes = records(chunk, own, inputs, options, team.size, self.per_run)
            shard = team.shard(options.batch_size or tree.rows(own_inputs[0].data)) if options.shares_batches else None
            cohort = Cohort(chunk.family, own.seats, own.states, own_inputs, options, own.metrics, shard, control)
            if own.errors:
                cohort.fail({i: failures.raised("the trial step", error) for i, error in own.errors.items()})
            if own.as_python:
                cohort.run_as_python()
            who = {"places": places, "configs": [self.stored_configs[place] for place in places], "records": notes}
            slot = checkpoints.Slot(options.folder, number, piece.runs, who) if options.folder else None
            if slot:
                slot.resume(cohort)
            try:
                self.waiting -= len(places)
                probe = functools.partial(whole.probe, chunk.family, inputs, options)
                guard = Guard(cohort, probe, counts=bool(own.moved), last=not self.waiting)
                _run(cohort, [self.configs[place] for place in places], self.progress, slot, team, guard)
                self.results.offer(places, cohort.ledger, notes)
            except BaseException:
                cohort.standing()
                self.results.offer(places, cohort.ledger, notes)
                raise

    def close(self) -> None:
        self.progress.close()


def _moved(plan: Plan, inputs: list[Inputs], device: Device) -> tuple[Plan, list[Inputs]]:
    """All but the training data on `device`."""
    move = functools.cache(lambda x: x if x is None else x.to(own_device(device)))
    seats, states, metrics = tree.map(move, (plan.seats, plan.states, plan.metrics))
    inputs = [own._replace(held_out=tree.map(move, own.held_out)) for own in inputs]
    return plan._replace(seats=seats, states=states, metrics=metrics), inputs


def _run(
    cohort: Cohort, configs: list[Config], progress: Progress, slot: checkpoints.Slot | None, team: Team, guard: Guard
) -> None:
    """Train a cohort to its end. With a `slot`, save to it."""
    options = cohort.options
    together = options.shares_batches and team.size > 1
    progress.skip(cohort.steps * len(configs))
    if together and team.rank:  # rank 0 has the same results, and speaks for all
        slot, configs = None, []
    with signals.Deferred() if slot else contextlib.nullcontext() as held:
        while not cohort.done:
            with turns.exclusive():
                before, read = cohort.steps, cohort.advance()
            progress.add((cohort.steps - before) * len(configs))
            if together and (cohort.steps == 1 or cohort.steps % options.save_interval == 0 or cohort.done):
                agreement.check_same_state(team, cohort.states)
            interrupted = held and held.waiting
            if slot and (interrupted or (cohort.steps > before and cohort.steps % options.save_interval == 0)):
                guard.before_save()
                slot.save(cohort)
            if _report(cohort, configs, read):
                guard.after_callback()
            if held and interrupted:
                held.deliver()
            team.beat()
        # A longer call goes on from before the closing reading, which it would not have taken.
        resume = tree.map(torch.clone, cohort.standing()) if slot else None
        with turns.exclusive():
            read = cohort.close()
        if slot:
            guard.before_save()
            slot.save(cohort, resume)
        _report(cohort, configs, read)
    guard.at_end()
    progress.skip((options.steps - cohort.steps) * len(configs))


def _report(cohort: Cohort, configs: list[Config], read: Tensor | None) -> bool:
    """Hand the latest reading of the runs in `read` to the callback, and say if it was called."""
    callback, ledger = cohort.options.callback, cohort.ledger
    if not (callback and configs and read is not None and len(read)):
        return False
    readings = {name: ledger.reading(name, cohort.steps).tolist() for names in ledger.series for name in names}
    with torch.enable_grad():  # a callback may train a probe
        for run in read.tolist():
            callback(dict(configs[run]), cohort.steps, {name: values[run] for name, values in readings.items()})
    return True
