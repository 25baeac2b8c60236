"""Refuse an array that cannot fit in memory, before any of it is made."""

import psutil
import torch

_SMALL = 1 << 26  # bytes, for which it is not worth asking the system


def check_room(numbers: float, device: torch.device, what: str, remedy: str) -> None:
    """`what` holds about this many float64 `numbers` at its peak."""
    if (needed := 8 * numbers) > _SMALL and needed > (free := _free_bytes(device)):
        raise MemoryError(f"{what} needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free; {remedy}")


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().available
