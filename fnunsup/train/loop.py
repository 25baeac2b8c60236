"""The training loop behind `fit` and `sweep`."""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from fnunsup import tree
from fnunsup.train import compilation, cpu
from fnunsup.train.cohort import Cohort
from fnunsup.train.inputs import Inputs, Sources
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, Plan, plan
from fnunsup.train.progress import Progress
from fnunsup.train.record import record
from fnunsup.train.runs import Run


@torch.no_grad()  # torch.func.grad is unaffected, and closed-over modules build no graph
def train(chunks: Sequence[Chunk], sources: Sources, options: Options) -> list[Run]:
    """Check and start every run, then train one cohort after another."""
    planned = []
    for chunk in chunks:
        inputs = sources.load(chunk.configs)
        planned.append((chunk, plan(chunk, inputs, options), [own.fingerprints for own in inputs]))
    if options.compile and tree.leaves(inputs[0].data)[0].is_cpu and not compilation.has_compiler():
        compilation.say_once("`compile=True` needs a C++ compiler, such as g++, and found none; running eagerly")
        options = dataclasses.replace(options, compile=False)

    cpu.keep_freed_memory()
    runs: list[Run] = []
    with contextlib.closing(Progress(sum(len(chunk.configs) for chunk in chunks), options)) as progress:
        while planned:
            chunk, plans, fingerprints = planned.pop(0)
            if len(chunks) > 1:  # only one chunk's own inputs are held at a time
                inputs = sources.load(chunk.configs)
                if fingerprints != [own.fingerprints for own in inputs]:
                    raise ValueError(
                        "`data` or `held_out` gave other values when called again with the same config; "
                        "draw any randomness in it from config['seed']"
                    )
            done: dict[int, Run] = {}
            while plans:
                done.update(_train_cohort(chunk, plans.pop(0), inputs, options, progress))
            runs.extend(done[i] for i in range(len(done)))
    return runs


def _train_cohort(
    chunk: Chunk, plan: Plan, inputs: Sequence[Inputs], options: Options, progress: Progress
) -> dict[int, Run]:
    members = plan.members
    cohort = Cohort(chunk.family, plan.seats, plan.states, [inputs[i] for i in members], options, plan.metrics)
    description = chunk.family.algorithm(tree.take(plan.seats.grid, 0)).description
    while len(cohort.live):
        before = cohort.steps
        cohort.advance()
        progress.add((cohort.steps - before) * len(members))
    progress.add((options.steps - cohort.steps) * len(members))

    runs = {}
    for run, (status, steps, state) in cohort.endings.items():
        config, own = chunk.configs[members[run]], inputs[members[run]]
        history, evals, best_params = cohort.ledger.of_run(run, steps)
        notes = record(description, own, state.params, options, steps)
        runs[members[run]] = Run(state, best_params, history, evals, status, config, notes)
    return runs
