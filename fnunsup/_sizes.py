"""Refuse an array that cannot fit in memory, before any of it is made."""

import os

import psutil
import torch

from fnunsup import _cgroups

_SMALL = 1 << 26  # bytes, for which it is not worth asking the system


def check_room(numbers: float, device: torch.device, what: str, remedy: str) -> None:
    """`what` holds about this many float64 `numbers` at its peak."""
    if (needed := 8 * numbers) > _SMALL and needed > (free := free_bytes(device)):
        raise MemoryError(f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free; {remedy}")


def check_draw(n: int, numbers: float, device: torch.device) -> None:
    """Each of `n` random rows takes at least this many float64 `numbers`."""
    check_room(n * numbers, device, f"a draw of {n:,} rows", "lower `n`")


def free_bytes(device: torch.device, ranks: int = 1) -> float:
    """What each of `ranks` processes can still allocate, under the limits of its machine, its job and its own."""
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    shared = min([psutil.virtual_memory().available, *_cgroups.free_bytes()])
    process, free = psutil.Process(), [shared / _on_this_machine(ranks)]
    if psutil.LINUX:
        used = process.memory_info()
        for kind, taken in (psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
    return max(0, min(free))


def _on_this_machine(ranks: int) -> int:
    """How many of the ranks, by the word of torchrun, Open MPI or Slurm, or by the address at which they meet."""
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE":
        if (count := os.environ.get(name, "")).isdigit():
            return min(ranks, max(1, int(count)))
    return ranks if os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1") else 1
