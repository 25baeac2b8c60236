"""The training loop behind `fit` and `sweep`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train import compilation, cpu, sharing, signals
from fnunsup.train.cohort import Cohort
from fnunsup.train.configs import Config
from fnunsup.train.inputs import Sources
from fnunsup.train.labels import storable
from fnunsup.train.ledger import Ledger
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, plan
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
        plans.append(plan(chunk, inputs, options))
        fingerprints += [own.fingerprints for own in inputs]
        if options.checkpoint is not None:
            identities += [identity.of_cohort(chunk, own, inputs, options) for own in plans[-1]]
        team.beat()
    if options.compile and tree.leaves(inputs[0].data)[0].is_cpu and not compilation.has_compiler():
        compilation.say_once("`compile=True` needs a C++ compiler, such as g++, and found none; running eagerly")
        options = dataclasses.replace(options, compile=False)

    configs = [config for chunk in chunks for config in chunk.configs]
    stored_configs, call = storable(configs), identity.of_call(chunks, fingerprints, identities, options)
    sharing.check_same_call(team, call, options)
    folder = None if options.checkpoint is None else Path(options.checkpoint).expanduser().resolve()
    together = options.distribute == "batches"
    results = sharing.Results(configs, Team() if together else team)
    with contextlib.ExitStack() as stack:
        if folder and team.rank == 0:
            stack.enter_context(checkpoints.opened(folder, call))
        dealt = sharing.deal([len(own.members) for owns in plans for own in owns], team, folder, together)
        share = sum(len(piece.runs) for pieces in dealt for piece in pieces if piece.mine)
        progress = stack.enter_context(contextlib.closing(Progress(share, options, shown=team.rank == 0)))
        numbered, first = enumerate(dealt), 0
        for chunk, waiting in zip(chunks, plans, strict=True):
            if len(chunks) > 1:  # only one chunk's own inputs are held at a time
                inputs = sources.reload(chunk.configs, fingerprints[first : first + len(chunk.configs)])
            while waiting:
                whole, (number, pieces) = waiting.pop(0), next(numbered)
                if together:
                    sharing.check_same_step(team, chunk.family, whole, inputs, options)
                    whole, placed = sharing.moved(whole, inputs, options.device)
                for piece in pieces:
                    own = sharing.part(whole, piece.runs)
                    places = [first + i for i in own.members]
                    if not piece.mine:
                        results.expect(places, Ledger(options, *own.metrics, own.states))
                        continue
                    own_inputs = [(placed if together else inputs)[i] for i in own.members]
                    notes = records(chunk, own, inputs, options, team.size)
                    shard = team.shard(options.batch_size or tree.rows(own_inputs[0].data)) if together else None
                    cohort = Cohort(chunk.family, own.seats, own.states, own_inputs, options, own.metrics, shard)
                    who = {"places": places, "configs": [stored_configs[place] for place in places], "records": notes}
                    slot = checkpoints.Slot(folder, number, piece.runs, who) if folder else None
                    _run(cohort, [configs[place] for place in places], progress, slot, team)
                    results.offer(places, cohort.ledger, notes)
            first += len(chunk.configs)
        return results.collect()


def _run(cohort: Cohort, configs: list[Config], progress: Progress, slot: checkpoints.Slot | None, team: Team) -> None:
    """Train a cohort to its end. With a `slot`, resume from it and save to it."""
    options = cohort.options
    together = options.distribute == "batches" and team.size > 1
    if slot:
        slot.resume(cohort)
        progress.skip(cohort.steps * len(configs))
    if together and team.rank:  # rank 0 has the same results, and speaks for all
        slot, configs = None, []
    with signals.Deferred() if slot else contextlib.nullcontext() as held:
        while not cohort.done:
            before, read = cohort.steps, cohort.advance()
            progress.add((cohort.steps - before) * len(configs))
            if together and (cohort.steps == 1 or cohort.steps % options.save_interval == 0 or cohort.done):
                sharing.check_same_state(team, cohort.states)
            interrupted = held and held.waiting
            if slot and (interrupted or (cohort.steps > before and cohort.steps % options.save_interval == 0)):
                slot.save(cohort)
            _report(cohort, configs, read)
            if held and interrupted:
                held.deliver()
            team.beat()
        # A longer call goes on from before the closing reading, which it would not have taken.
        resume = tree.map(torch.clone, cohort.standing()) if slot else None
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
