"""Two ways to make steps faster on a CPU that cost no precision."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from fnunsup import random


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Float32 matrix products by oneDNN, which with AVX-512 on AMD's CPUs is twice as fast as the default."""
    with _onednn() if _onednn_keeps_float32() else contextlib.nullcontext():
        yield


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's temporaries to the system, only to fault them in again.

    It raises its thresholds for that to the size of the largest block freed so far, up to 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def _onednn() -> Iterator[None]:
    # Permitting bf16 is the only switch that selects oneDNN for float32 products.
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@functools.cache
def _onednn_keeps_float32() -> bool:
    """It takes up that permission on CPUs with AMX. Those are ruled out by name, and any others by trial."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_amx_tile_supported():
        return False
    x = random.normal(random.key(0, device="cpu"), (2, 256, 256), dtype=torch.float32)
    with _onednn():
        return bool((x @ x - x.double() @ x.double()).abs().max() < 1e-3)  # bf16 would be off by 0.1
