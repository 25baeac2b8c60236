"""The training loop behind `fit` and `sweep`."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train import agreement, compilation, cpu, hints, sharing, signals, turns
from fnunsup.train.cohort import Cohort
from fnunsup.train.configs import Config
from fnunsup.train.inputs import Device, Inputs, Sources, own_device
from fnunsup.train.labels import storable
from fnunsup.train.ledger import Ledger
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, Plan, plan
from fnunsup.train.progress import Progress
from fnunsup.train.ranks import Team
from fnunsup.train.record import records
from fnunsup.train.run import Run
from fnunsup.train.storage import checkpoints, identity


@torch.no_grad()  # torch.func.grad is unaffected, and closed-over modules build no graph
def train(chunks: Sequence[Chunk], sources: Sources, options: Options, team: Team) -> list[Run]:
    """Check and start every run, then train this rank's cohorts one after another."""
    cpu.keep_freed_memory()
    plans, fingerprints, identities = [], [], []
    for chunk in chunks:
        inputs = sources.load(chunk.configs)
        with turns.exclusive():
            plans.append(plan(chunk, inputs, options))
            if options.checkpoint is not None:
                identities += [identity.of_cohort(chunk, own, inputs, options) for own in plans[-1]]
        fingerprints += [own.fingerprints for own in inputs]
        team.beat()
    if options.compile and tree.leaves(inputs[0].data)[0].is_cpu and not compilation.has_compiler():
        hints.say_once("`compile=True` needs a C++ compiler, such as g++, and found none; running eagerly")
        options = dataclasses.replace(options, compile=False)
    call = identity.of_call(chunks, fingerprints, identities, options)
    agreement.check_same_call(team, call, options)

    configs = [config for chunk in chunks for config in chunk.configs]
    sizes = [len(own.members) for owns in plans for own in owns]
    with contextlib.ExitStack() as stack:
        if options.folder and team.rank == 0:
            stack.enter_context(checkpoints.opened(options.folder, call))
        trainer = stack.enter_context(contextlib.closing(_Trainer(configs, sizes, options, team)))
        first = 0
        for chunk, waiting in zip(chunks, plans, strict=True):
            if len(chunks) > 1:  # only one chunk's own inputs are held at a time
                inputs = sources.reload(chunk.configs, fingerprints[first : first + len(chunk.configs)])
            while waiting:  # a plan's states are freed once it has trained
                trainer.train(chunk, waiting.pop(0), inputs, first)
            first += len(chunk.configs)
        return trainer.results.collect()


class _Trainer:
    """Trains this rank's pieces of plans with `sizes` runs, which it must be given in that order."""

    def __init__(self, configs: list[Config], sizes: list[int], options: Options, team: Team) -> None:
        self.options, self.team = options, team
        self.configs, self.stored_configs = configs, storable(configs)
        dealt = sharing.deal(sizes, team, options.folder, options.shares_batches)
        self.dealt = enumerate(dealt)
        self.results = sharing.Results(configs, Team() if options.shares_batches else team)
        share = sum(len(piece.runs) for pieces in dealt for piece in pieces if piece.mine)
        self.progress = Progress(share, options, shown=team.rank == 0)

    def train(self, chunk: Chunk, whole: Plan, inputs: list[Inputs], first: int) -> None:
        """`first` is the place of the chunk's first run in the sweep."""
        options, team, (number, pieces) = self.options, self.team, next(self.dealt)
        if options.shares_batches:
            agreement.check_same_step(team, chunk.family, whole, inputs, options)
            whole, inputs = _moved(whole, inputs, options.device)
        for piece in pieces:
            own = whole.part(piece.runs)
            places, own_inputs = [first + i for i in own.members], [inputs[i] for i in own.members]
            if not piece.mine:
                self.results.expect(places, Ledger(options, *own.metrics, own.states))
                continue
            notes = records(chunk, own, inputs, options, team.size)
            shard = team.shard(options.batch_size or tree.rows(own_inputs[0].data)) if options.shares_batches else None
            cohort = Cohort(chunk.family, own.seats, own.states, own_inputs, options, own.metrics, shard)
            who = {"places": places, "configs": [self.stored_configs[place] for place in places], "records": notes}
            slot = checkpoints.Slot(options.folder, number, piece.runs, who) if options.folder else None
            _run(cohort, [self.configs[place] for place in places], self.progress, slot, team)
            self.results.offer(places, cohort.ledger, notes)

    def close(self) -> None:
        self.progress.close()


def _moved(plan: Plan, inputs: list[Inputs], device: Device) -> tuple[Plan, list[Inputs]]:
    """All but the training data on `device`."""
    move = functools.cache(lambda x: x if x is None else x.to(own_device(device)))
    seats, states, metrics = tree.map(move, (plan.seats, plan.states, plan.metrics))
    inputs = [own._replace(held_out=tree.map(move, own.held_out)) for own in inputs]
    return plan._replace(seats=seats, states=states, metrics=metrics), inputs


def _run(cohort: Cohort, configs: list[Config], progress: Progress, slot: checkpoints.Slot | None, team: Team) -> None:
    """Train a cohort to its end. With a `slot`, resume from it and save to it."""
    options = cohort.options
    together = options.shares_batches and team.size > 1
    if slot:
        slot.resume(cohort)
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
                slot.save(cohort)
            _report(cohort, configs, read)
            if held and interrupted:
                held.deliver()
            team.beat()
        # A longer call goes on from before the closing reading, which it would not have taken.
        resume = tree.map(torch.clone, cohort.standing()) if slot else None
        with turns.exclusive():
            read = cohort.close()
        if slot:
            slot.save(cohort, resume)
        _report(cohort, configs, read)
    progress.skip((options.steps - cohort.steps) * len(configs))


@torch.enable_grad()  # a callback may train a probe
def _report(cohort: Cohort, configs: list[Config], read: Tensor | None) -> None:
    """Hand the latest reading of the runs in `read` to the callback."""
    callback, ledger = cohort.options.callback, cohort.ledger
    if callback and configs and read is not None:
        readings = {name: ledger.reading(name, cohort.steps).tolist() for names in ledger.series for name in names}
        for run in read.tolist():
            callback(dict(configs[run]), cohort.steps, {name: values[run] for name, values in readings.items()})
