"""Refuse a call that cannot fit in memory, before it takes any. Free memory never changes a result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fnunsup import _checks, tree
from fnunsup._sizes import free_bytes
from fnunsup.train.backends import turns
from fnunsup.train.backends.meter import Meter
from fnunsup.train.engine import failures, setup
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.run_batch import RunBatch
from fnunsup.train.engine.sources import RunData, Sources, grouped
from fnunsup.train.engine.trainer import Trainer

_TENSOR = 500  # bytes that a tensor takes apart from its values
_HEADROOM = 0.6  # the share of free memory that a suggested chunk uses, as allocators waste some
_LONG = 10**6  # steps, beside which one more trial costs nothing
_FEWER_STEPS = "lower `steps`, or pass `stop`, with which the history grows only as far as a run gets"


class SweepTooLarge(MemoryError):
    """Raised before training, with the arguments `(shortage, remedy)`. A smaller `chunk` may fit."""

    def __str__(self) -> str:
        return "; ".join(self.args)


class Need(NamedTuple):
    """In bytes."""

    working: int  # while the runs train
    kept: int  # for each run, until the sweep returns
    history: int  # the part of that which grows with `steps`
    device: torch.device


@torch.no_grad()
def check_fits(chunks: Sequence[RunBatch], sources: Sources, memory: float | None, ranks: int) -> None:
    if memory is not None:
        _checks.within("memory", memory, 0, open_low=True)
    if memory == math.inf:
        return
    groups = grouped(chunks, lambda chunk: (id(chunk.algorithm), id(chunk.options)))
    firsts, counts = [group[0] for group in groups], [sum(map(len, group)) for group in groups]
    try:
        # Measuring one run takes all that it needs, apart from its history. A shared batch may fit no one rank.
        if sum(counts) == 1 or firsts[0].options.shares_batches:
            return _check_history(firsts, counts, sources, memory, ranks)
        needs = [_need(chunk, 1, sources) for chunk in firsts]
    except failures.ERRORS:
        return  # a first run that fails cannot be measured; `setup` tells a mistake from that run's own failure
    free = free_bytes(needs[0].device, ranks) if memory is None else memory
    kept = sum(runs * need.kept for runs, need in zip(counts, needs, strict=True))
    history = sum(runs * need.history for runs, need in zip(counts, needs, strict=True))
    fitting = []
    for chunk, one in zip(firsts, needs, strict=True):
        size = -(-len(chunk) // ranks)
        if kept + size * one.working > free:
            # Some of what one run needs is shared by all, which a second run reveals.
            each = max(1, _need(chunk, 2, sources).working - one.working) if 2 * one.working < free else one.working
            if (needed := kept + one.working + (size - 1) * each) > free:
                room = free - kept - one.working
                fitting.append((0 if room < 0 else ranks * (1 + int(_HEADROOM * room / each)), needed))
    if fitting:
        size, needed = min(fitting)
        remedy = (
            f"pass chunk={size}" if size else "no `chunk` is small enough; use fewer runs, or a smaller model or batch"
        )
        if not size and 2 * history > needed / 2:
            remedy = f"no `chunk` is small enough for the history of its metrics; {_FEWER_STEPS}"
        raise SweepTooLarge(f"this sweep {_shortage(needed, free)}", remedy)


def _check_history(
    firsts: Sequence[RunBatch], counts: Sequence[int], sources: Sources, memory: float | None, ranks: int
) -> None:
    """For `counts` runs like the first of each chunk."""
    steps = max(chunk.options.steps for chunk in firsts)
    if firsts[0].options.stop or steps * sum(counts) < _LONG:
        return
    sizes = []
    for chunk in firsts:
        few, given = _first_runs(chunk, 1, sources)
        with turns.exclusive():
            started = setup.start(few, given)[0]
        sizes.append(_history_bytes(started, chunk.options))
    # In the results, and for the batch in training.
    needed = sum(runs * size for runs, size in zip(counts, sizes, strict=True)) + len(firsts[0]) * max(sizes)
    free = free_bytes(started.device, ranks) if memory is None else memory
    if needed > free:
        raise MemoryError(f"the history of {steps:,} steps {_shortage(needed, free)}; {_FEWER_STEPS}")


def _shortage(needed: float, free: float) -> str:
    return f"needs about {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"


def _first_runs(chunk: RunBatch, runs: int, sources: Sources) -> tuple[RunBatch, dict[int, RunData]]:
    """With the options for one bare step."""
    bare = Options(steps=1, batch_size=chunk.options.batch_size, distribute=chunk.options.distribute)
    few = replace(chunk.take(range(min(runs, len(chunk)))), options=bare)
    return few, {
        index: own._replace(held_out=None, source=None, pieces=None) for index, own in sources.load(few.configs).items()
    }


def _history_bytes(batch: RunBatch, options: Options) -> int:
    """Of one run. Nobody knows how far one gets that may stop early."""
    return 0 if options.stop else int(options.steps) * sum(x[0].nbytes for x in batch.trial.metrics.values())


def _need(chunk: RunBatch, runs: int, sources: Sources) -> Need:
    """Measured by starting the first `runs` runs and taking one step of them together."""
    (few, given), options = _first_runs(chunk, runs, sources), chunk.options
    with Meter() as meter:
        batch = setup.start(few, given)[0]  # which takes a step of one run
        if len(batch) > 1 and not batch.errors:
            Trainer(batch, given).advance()
    state = sum(x[0].nbytes + _TENSOR for x in tree.leaves(batch.inputs.states))
    history = _history_bytes(batch, options)
    copies = 6 if options.checkpoint else 2  # of the state: in the history, and on its way to the disk
    copies += 3 * (batch.device.type == "cuda")  # a graph's own state, its guarded result, and the copy handed back
    working = meter.peak + 2 * sources.own_bytes(given.values()) + runs * (copies * state + history)
    kept = (2 if options.keep_best else 1) * state * (2 if options.halving else 1)  # a rung is held to go on from
    return Need(working, kept + history, history, batch.device)
