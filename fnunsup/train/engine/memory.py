"""Refuse a call that cannot fit in memory, before it takes any. Free memory never changes a result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fnunsup import _checks, tree
from fnunsup._sizes import free_bytes
from fnunsup.train.backends import turns
from fnunsup.train.backends.meter import Meter
from fnunsup.train.engine import failures
from fnunsup.train.engine.cohort import Cohort
from fnunsup.train.engine.inputs import Inputs, Sources, grouped
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.planning import Chunk, Plan, plan

_TENSOR = 500  # bytes that a tensor takes apart from its values
_HEADROOM = 0.6  # the share of free memory that a suggested chunk uses, as allocators waste some
_LONG = 10**6  # steps, beside which one more trial costs nothing
_FEWER_STEPS = "lower `steps`, or pass `stop`, with which the history grows only as far as a run gets"


class Need(NamedTuple):
    """In bytes."""

    working: int  # while the runs train
    kept: int  # for each run, until the sweep returns
    history: int  # the part of that which grows with `steps`
    device: torch.device


@torch.no_grad()
def check_fits(chunks: Sequence[Chunk], sources: Sources, options: Options, memory: float | None, ranks: int) -> None:
    if memory is not None:
        _checks.within("memory", memory, 0, open_low=True)
    groups = grouped(chunks, lambda chunk: id(chunk.family))
    firsts, runs = [group[0] for group in groups], sum(len(chunk.configs) for chunk in groups[0])
    if memory == math.inf:
        return
    try:
        # Measuring one run takes all that it needs, apart from its history. A shared batch may fit no one rank.
        if runs * len(groups) == 1 or options.shares_batches:
            return _check_history(firsts, runs, sources, options, memory, ranks)
        needs = [_need(chunk, 1, sources, options) for chunk in firsts]
    except failures.ERRORS:
        return  # a first run that fails cannot be measured; planning tells a mistake from that run's own failure
    free = free_bytes(needs[0].device, ranks) if memory is None else memory
    kept = runs * sum(need.kept for need in needs)
    fitting = []
    for chunk, one in zip(firsts, needs, strict=True):
        size = -(-len(chunk.configs) // ranks)
        if kept + size * one.working > free:
            # Some of what one run needs is shared by all, which a second run reveals.
            each = (
                max(1, _need(chunk, 2, sources, options).working - one.working)
                if 2 * one.working < free
                else one.working
            )
            if (needed := kept + one.working + (size - 1) * each) > free:
                room = free - kept - one.working
                fitting.append((0 if room < 0 else ranks * (1 + int(_HEADROOM * room / each)), needed))
    if fitting:
        size, needed = min(fitting)
        remedy = (
            f"pass chunk={size}" if size else "no `chunk` is small enough; use fewer runs, or a smaller model or batch"
        )
        if not size and 2 * runs * sum(need.history for need in needs) > needed / 2:
            remedy = f"no `chunk` is small enough for the history of its metrics; {_FEWER_STEPS}"
        raise MemoryError(f"this sweep {_shortage(needed, free)}; {remedy}")


def _check_history(
    firsts: Sequence[Chunk], runs: int, sources: Sources, options: Options, memory: float | None, ranks: int
) -> None:
    """For `runs` runs like the first of each chunk."""
    if options.stop or options.steps * runs * len(firsts) < _LONG:
        return
    bare, sizes = Options(steps=1, batch_size=options.batch_size, distribute=options.distribute), []
    for chunk in firsts:
        few, inputs = _first_runs(chunk, 1, sources)
        with turns.exclusive():
            started = plan(few, inputs, bare)[0]
        sizes.append(_history_bytes(started, options))
    needed = runs * sum(sizes) + len(firsts[0].configs) * max(sizes)  # in the runs, and in one ledger
    free = free_bytes(started.seats.keys.init.device, ranks) if memory is None else memory
    if needed > free:
        raise MemoryError(f"the history of {options.steps:,} steps {_shortage(needed, free)}; {_FEWER_STEPS}")


def _shortage(needed: float, free: float) -> str:
    return f"needs about {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"


def _first_runs(chunk: Chunk, runs: int, sources: Sources) -> tuple[Chunk, list[Inputs]]:
    few = Chunk(chunk.family, chunk.configs[:runs], tree.take(chunk.seats, slice(runs)))
    return few, [own._replace(held_out=None) for own in sources.load(few.configs)]


def _history_bytes(started: Plan, options: Options) -> int:
    """Of one run. Nobody knows how far one gets that may stop early."""
    return 0 if options.stop else int(options.steps) * sum(x[0].nbytes for x in started.metrics[0].values())


def _need(chunk: Chunk, runs: int, sources: Sources, options: Options) -> Need:
    """Measured by starting the first `runs` runs and taking one step of them together."""
    few, inputs = _first_runs(chunk, runs, sources)
    bare = Options(steps=1, batch_size=options.batch_size)
    with Meter() as meter:
        started = plan(few, inputs, bare)[0]  # which takes a step of one run
        if len(started.members) > 1:
            Cohort(few.family, started.seats, started.states, inputs, bare, started.metrics).advance()
    state = sum(x[0].nbytes + _TENSOR for x in tree.leaves(started.states))
    history = _history_bytes(started, options)
    copies = 6 if options.checkpoint else 2  # of the state: in the ledger, and on its way to the disk
    device = started.seats.keys.init.device
    copies += 3 * (device.type == "cuda")  # a graph's own state, its guarded result, and the copy that it hands back
    working = meter.peak + 2 * sources.own_bytes(inputs) + runs * (copies * state + history)
    return Need(working, (2 if options.keep_best else 1) * state + history, history, device)
