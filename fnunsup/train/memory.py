"""Refuse a sweep that cannot fit in memory, before it takes any. Free memory never changes a result."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from fnunsup import _checks, tree
from fnunsup.train.cohort import Cohort
from fnunsup.train.inputs import Sources, grouped
from fnunsup.train.meter import Meter
from fnunsup.train.options import Options
from fnunsup.train.planning import Chunk, plan

_TENSOR = 500  # bytes that a tensor takes apart from its values
_HEADROOM = 0.6  # the share of free memory that a suggested chunk uses, as allocators waste some


class Need(NamedTuple):
    """In bytes."""

    working: int  # while the runs train
    kept: int  # for each run, until the sweep returns
    device: torch.device


@torch.no_grad()
def check_fits(chunks: Sequence[Chunk], sources: Sources, options: Options, memory: float | None, ranks: int) -> None:
    if memory is not None:
        _checks.within("memory", memory, 0, open_low=True)
    groups = grouped(chunks, lambda chunk: id(chunk.family))
    firsts, runs = [group[0] for group in groups], sum(len(chunk.configs) for chunk in groups[0])
    if memory == math.inf or runs * len(groups) == 1 or options.shares_batches:
        return
    try:
        needs = [_need(chunk, 1, sources, options) for chunk in firsts]
    except torch.linalg.LinAlgError:
        return  # a first run that fails at once cannot be measured, and must not stop the others
    free = free_bytes(needs[0].device) if memory is None else memory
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
        raise MemoryError(f"this sweep needs about {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free; {remedy}")


def free_bytes(device: torch.device) -> float:
    """What this process can still allocate, under the limits of the machine, its container and its own."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
        container = Path("/sys/fs/cgroup/memory.max")
        if container.exists() and (cap := container.read_text().strip()).isdigit():
            free.append(int(cap) - (used.rss - used.shared))
    return min(free)


def _need(chunk: Chunk, runs: int, sources: Sources, options: Options) -> Need:
    """Measured by starting the first `runs` runs and taking one step of them together."""
    few = Chunk(chunk.family, chunk.configs[:runs], tree.take(chunk.seats, slice(runs)))
    inputs = [own._replace(held_out=None) for own in sources.load(few.configs)]
    bare = Options(steps=1, batch_size=options.batch_size)
    with Meter() as meter:
        started = plan(few, inputs, bare)[0]  # which takes a step of one run
        if len(started.members) > 1:
            Cohort(few.family, started.seats, started.states, inputs, bare, started.metrics).advance()
    state = sum(x[0].nbytes + _TENSOR for x in tree.leaves(started.states))
    # A run that may stop early touches only part of the room for its history.
    history = 0 if options.stop else options.steps * sum(x[0].nbytes for x in started.metrics[0].values())
    copies = 6 if options.checkpoint else 2  # of the state: in the ledger, and on its way to the disk
    device = started.seats.keys.init.device
    copies += 3 * (device.type == "cuda")  # a graph's own state, its guarded result, and the copy that it hands back
    working = meter.peak + 2 * sources.own_bytes(inputs) + runs * (copies * state + history)
    return Need(working, (2 if options.keep_best else 1) * state + history, device)
