"""Start every run and try one step, so that mistakes surface before any training."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fnunsup import tree
from fnunsup.train.backends import hints, recording, turns
from fnunsup.train.backends.replay import Watch
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine import failures, generators, purity, python_state
from fnunsup.train.engine.configs import grid_tensor
from fnunsup.train.engine.run_batch import RunBatch, Trial
from fnunsup.train.engine.sources import RunData, Sources, grouped, identity, pool
from fnunsup.train.engine.step import BatchedAlgorithm, check_batch_size, on_device_of, watched
from fnunsup.train.protocol import Info
from fnunsup.train.results import record
from fnunsup.train.stopping import check_metric
from fnunsup.train.storage.identity import of_batch

_SAMPLE = 8  # runs
_MISTAKES = TypeError, ValueError, RuntimeError, IndexError
_ONLY_THE_FIRST = (
    "Each batch is a list, as it is for a TensorDataset or for rows such as (x, label). To train on x alone, pass "
    "DataLoader(dataset, batch_size, shuffle=True, collate_fn=lambda rows: torch.stack([row[0] for row in rows]))."
)


def start_all(
    chunks: Sequence[RunBatch], sources: Sources, group: ProcessGroup
) -> tuple[list[RunBatch], dict[int, RunData] | None]:
    """The batches of all chunks and, if there is just one chunk, its data."""
    started = []
    findings: dict[int, dict[str, Any]] = {}  # for each algorithm, from its first batch that can take a step
    for chunk in chunks:
        given = sources.load(chunk.configs)
        with turns.exclusive():
            for batch in (batches := start(chunk, given)):
                if not batch.errors and id(batch.algorithm) not in findings:
                    alone = len(chunks) == len(batches) == 1 and not chunk.options.halving
                    findings[id(batch.algorithm)] = {
                        "traceable": _check_pure(batch, given, alone=alone),
                        "constants": record.constants(batch, sources),
                    }
            started += [replace(own, facts=of_batch(own, given)) if own.options.folder else own for own in batches]
        group.beat()
    if not findings:  # no run can take a step
        raise next(iter(started[0].errors.values()))
    started = [replace(batch, **findings.get(id(batch.algorithm), {})) for batch in started]
    return started, given if len(chunks) == 1 else None


def start(chunk: RunBatch, given: Mapping[int, RunData]) -> list[RunBatch]:
    """The runs at their initial states, in a batch for each shape of data and state."""
    for own in given.values():
        check_batch_size(chunk.options.batch_size, tree.rows(own.data))
    try:
        code = chunk.algorithm.code(chunk.inputs)
        before = python_state.snapshot(code)
        batches = generators.keyed(lambda: _started(chunk, given))
    except generators.GlobalRandomness:
        raise
    except _MISTAKES as error:
        if "randomness error mode" in str(error):  # from vmap
            raise generators.GlobalRandomness from error
        if names := _unbatchable(chunk, given):
            raise ValueError(
                f"{names} in `grid` cannot be batched: a grid value reaches `make` as a tensor, so it cannot set "
                "a shape or be used as a Python number, in `if` or in `range`; move it to `static`"
            ) from error
        if str(error).startswith("vmap"):
            error.add_note("A sweep runs the step under vmap; docs/vmap.md says what fails there, and what to write.")
        if isinstance(error, TypeError) and any(type(own.data) is list for own in given.values()):
            error.add_note(_ONLY_THE_FIRST)
        raise
    after = python_state.snapshot(code)
    if chunk.algorithm.vmapped and (names := python_state.changed(before, after, "generator")):
        raise ValueError(
            f"`make` or its algorithm is not pure: it draws from the generator {names[0]!r}, once for all runs, and "
            "again at each call. Draw from the key with fu.random, or draw the settings beforehand for `grid`"
        )
    return [replace(batch, changed=python_state.changed(before, after)) for batch in batches]


def _check_pure(batch: RunBatch, given: Mapping[int, RunData], *, alone: bool) -> bool:
    """Refuse Python state that the call would misread, and say whether the step may be traced.

    The batch is `alone` if no other trains before or after it.
    """
    options = batch.options
    traced = options.compile or (batch.device.type == "cuda" and not options.shares_batches)
    grid = batch.inputs.grid
    hazards = {
        "with a `grid`, `make` starts it afresh or shares it between the runs at every step": grid,
        "`compile` would freeze it at one value": options.compile,
        "a `checkpoint` would not hold it": options.checkpoint is not None,
        purity.SHARED: batch.changed and not alone,
    }
    because = next((text for text, applies in hazards.items() if applies), None)
    if not (because or traced):
        return True
    probe = purity.Probe(batch.algorithm, batch.trial, given[batch.trial.run].data)
    same, names, numbers = probe.repeats()
    # A number that lives inside `make` is no tally for the caller, so it is there to be read.
    if because and (not same or (grid and set(numbers) - set(batch.changed))):
        raise purity.refusal(names, because)
    if grid:
        probe.check_make()
    if traced and not options.compile and recording.is_debugged():
        return False
    if traced and not names and same and not recording.is_debugged():
        step = functools.partial(batch.trial.step, batch.algorithm, given[batch.trial.run].data)
        watch = Watch(batch.algorithm.code(batch.inputs), step)
        step()
        # Whoever asks to compile expects a print to go silent, and a large model to be taken on trust.
        excused = {None, *([python_state.TOO_MANY, *watch.effects] if options.compile else [])}
        names = [str(name) for name in (*watch.changed(), watch.unseen, *watch.effects) if name not in excused]
    if traced and (names or not same):
        hints.say_once(f"the step changes Python state, {names[:4]}, which a trace would freeze; it runs uncompiled")
        return False
    return True


def _started(chunk: RunBatch, given: Mapping[int, RunData]) -> list[RunBatch]:
    by_row = [given[index] for index in chunk.configs]
    device = on_device_of(chunk.inputs.keys.init[0], by_row[0].data).device
    chunk = replace(chunk, inputs=tree.map(lambda x: x.to(device), chunk.inputs))

    def sharing(row: int) -> Hashable:
        return identity(by_row[row].data), None if by_row[row].params is None else tree.signature(by_row[row].params)

    def initial(rows: list[int]) -> RunBatch:
        own, first = chunk.take(rows), by_row[rows[0]]
        params = None if first.params is None else tree.stack([by_row[row].params for row in rows])
        params = None if params is None else tree.map(lambda x: x.to(device), params)
        return replace(own, inputs=own.inputs._replace(states=own.algorithm.init(own.inputs, first.data, params)))

    def shapes(part: RunBatch) -> Hashable:
        own = given[next(iter(part.configs))]
        rows = slice(None if chunk.options.batch_size is None else 1)  # minibatches may come from sets of any length
        return tree.signature((tree.take(own.data, rows), tree.take(part.inputs.states, 0))), own.source is None

    batches = []
    # One call of `init` for each distinct data set, which it sees whole and uncopied.
    for parts in grouped(map(initial, grouped(range(len(chunk)), sharing)), shapes):
        configs = {index: config for part in parts for index, config in part.configs.items()}
        inputs = tree.map(lambda *xs: torch.cat(xs).contiguous(), *(part.inputs for part in parts))
        batches.append(_tried(replace(chunk, configs=configs, inputs=inputs), given))
    return batches


def _tried(batch: RunBatch, given: Mapping[int, RunData]) -> RunBatch:
    """With the trial of the first run whose step and evaluation work. If there is none, with the error of each run."""
    errors: list[tuple[int, Exception]] = []
    options = batch.options
    algorithm, runs = batch.algorithm.wrapped(watched), [given[index] for index in batch.configs]

    def untried(row: int, index: int) -> Trial:
        inputs = tree.take(batch.inputs, slice(row, row + 1))._replace(windows=pool([given[index].data])[1])
        return Trial(index, inputs, options.trial_size(tree.rows(given[index].data)), bool(options.batch_size), {}, {})

    for row, index in enumerate(batch.configs):
        # A mistake in the code fails for every run, so after the first, only a sample of them is tried.
        if errors and not failures.is_numerical(errors[0][1]) and row % -(-len(batch) // _SAMPLE):
            continue
        trial = untried(row, index)
        try:
            with purity.no_collectives():
                _, metrics, _ = trial.step(algorithm, given[index].data)
            held_out_metrics = _evaluated(algorithm, trial, runs)
        except failures.ERRORS as error:
            errors.append((index, error))
            continue
        if options.keep_best:
            check_metric("keep_best", options.keep_best[0], [*metrics, *held_out_metrics])
        if options.stop and not callable(options.stop):
            check_metric("stop", options.stop.metric, [*metrics, *held_out_metrics])
        return replace(batch, trial=trial._replace(metrics=metrics, held_out_metrics=held_out_metrics))
    if mistake := next((error for _, error in errors if not failures.is_numerical(error)), None):
        raise mistake
    return replace(batch, trial=untried(0, errors[0][0]), errors=dict(errors))


def _evaluated(algorithm: BatchedAlgorithm, trial: Trial, runs: list[RunData]) -> Info:
    """The trial's run is evaluated on each distinct held-out set."""
    metrics: Info = {}
    for first, *_ in grouped(runs, lambda own: identity(own.held_out)):
        if first.held_out is not None:
            metrics = algorithm.evaluate(trial.inputs, first.held_out, size=trial.size)
    if metrics and any(own.held_out is None for own in runs):
        raise ValueError("`held_out` gives None for some runs; give held-out data to all runs or to none")
    return metrics


def _unbatchable(chunk: RunBatch, given: Mapping[int, RunData]) -> list[str]:
    """The grid names that fail as tensors where plain values work."""
    first, names = chunk.take(range(1)), list(chunk.inputs.grid)
    (config,) = first.configs.values()

    def works(batched: list[str]) -> bool:
        make = functools.partial(chunk.algorithm.make, **{name: config[name] for name in names if name not in batched})
        inputs = first.inputs._replace(grid={name: grid_tensor(name, [config[name]]) for name in batched})
        try:
            _started(replace(first, algorithm=BatchedAlgorithm(make), inputs=inputs), given)
        except _MISTAKES:
            return False
        return True

    return [name for name in names if not works([name])] if names and works([]) else []
