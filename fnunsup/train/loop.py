"""The training loop behind `fit` and `sweep`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fnunsup import tree
from fnunsup.train import compilation, cpu, signals
from fnunsup.train.cohort import Cohort
from fnunsup.train.configs import Config
from fnunsup.train.inputs import Sources
from fnunsup.train.labels import storable
from fnunsup.train.ledger import as_runs
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, plan
from fnunsup.train.progress import Progress
from fnunsup.train.record import records
from fnunsup.train.run import Run
from fnunsup.train.storage import checkpoints, identity


@torch.no_grad()  # torch.func.grad is unaffected, and closed-over modules build no graph
def train(chunks: Sequence[Chunk], sources: Sources, options: Options) -> list[Run]:
    """Check and start every run, then train one cohort after another."""
    cpu.keep_freed_memory()
    plans, fingerprints, identities = [], [], []
    for chunk in chunks:
        inputs = sources.load(chunk.configs)
        plans.append(plan(chunk, inputs, options))
        fingerprints += [own.fingerprints for own in inputs]
        if options.checkpoint is not None:
            identities += [identity.of_cohort(chunk, own, inputs, options) for own in plans[-1]]
    if options.compile and tree.leaves(inputs[0].data)[0].is_cpu and not compilation.has_compiler():
        compilation.say_once("`compile=True` needs a C++ compiler, such as g++, and found none; running eagerly")
        options = dataclasses.replace(options, compile=False)

    configs = [config for chunk in chunks for config in chunk.configs]
    stored_configs = storable(configs)
    folder = None if options.checkpoint is None else Path(options.checkpoint).expanduser().resolve()
    runs: dict[int, Run] = {}
    with contextlib.ExitStack() as stack:
        if folder:
            stack.enter_context(checkpoints.opened(folder, identity.of_call(chunks, fingerprints, identities, options)))
        progress, number = stack.enter_context(contextlib.closing(Progress(len(configs), options))), 0
        for chunk, waiting in zip(chunks, plans, strict=True):
            first = len(runs)
            if len(chunks) > 1:  # only one chunk's own inputs are held at a time
                inputs = sources.reload(chunk.configs, fingerprints[first : first + len(chunk.configs)])
            while waiting:
                own = waiting.pop(0)
                cohort = Cohort(
                    chunk.family, own.seats, own.states, [inputs[i] for i in own.members], options, own.metrics
                )
                places, notes = [first + i for i in own.members], records(chunk, own, inputs, options)
                own_configs = [configs[place] for place in places]
                who = {"places": places, "configs": [stored_configs[place] for place in places], "records": notes}
                _run(cohort, own_configs, progress, checkpoints.Slot(folder, number, who) if folder else None)
                runs.update(
                    zip(places, as_runs(cohort.ledger.series, cohort.standing(), own_configs, notes), strict=True)
                )
                number += 1
    return [runs[place] for place in range(len(runs))]


def _run(cohort: Cohort, configs: list[Config], progress: Progress, slot: checkpoints.Slot | None) -> None:
    """Train a cohort to its end. With a `slot`, resume from it and save to it."""
    options = cohort.options
    if slot:
        slot.resume(cohort)
        progress.skip(cohort.steps * len(configs))
    with signals.Deferred() if slot else contextlib.nullcontext() as held:
        while not cohort.done:
            before, read = cohort.steps, cohort.advance()
            progress.add((cohort.steps - before) * len(configs))
            interrupted = held and held.waiting
            if slot and (interrupted or cohort.steps % options.save_interval == 0):
                slot.save(cohort)
            _report(cohort, configs, read)
            if held and interrupted:
                held.deliver()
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
    if callback and read is not None:
        readings = {name: ledger.reading(name, cohort.steps).tolist() for names in ledger.series for name in names}
        for run in read.tolist():
            callback(dict(configs[run]), cohort.steps, {name: values[run] for name, values in readings.items()})
