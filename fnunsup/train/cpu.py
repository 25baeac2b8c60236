"""Ways to make steps faster on a CPU that cost no precision."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fnunsup import random

_GROUP_BYTES = 8 << 20  # that a step of one group allocates


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Float32 matrix products by oneDNN, which with AVX-512 on AMD's CPUs is twice as fast as the default."""
    with _onednn() if _onednn_keeps_float32() else contextlib.nullcontext():
        yield


def narrow_product(a: Tensor, b: Tensor) -> Any:
    """A rewrite of `torch.bmm` where the result has few columns: MKL takes half as long for its transpose."""
    if a.is_cpu and b.shape[2] < min(a.shape[1], 16):
        return torch.bmm(b.mT, a.mT).mT.contiguous()  # the compiler makes no such copy
    return NotImplemented


def layout(runs: int, step_bytes: int) -> tuple[int, int]:
    """The threads that take groups of runs, and the runs in a group. With too few runs, kernels use the threads."""
    threads = torch.get_num_threads()
    if runs < threads or (runs % threads and runs < 4 * threads):
        return 1, runs
    rounds = -(-runs // (threads * max(1, _GROUP_BYTES // max(1, step_bytes))))
    return threads, -(-runs // (threads * rounds))


@functools.cache
def workers(threads: int) -> Callable[..., Iterator[Any]]:
    """A `map` over that many threads, in each of which torch uses just the one."""
    if threads == 1:
        return map
    pool, started = ThreadPoolExecutor(threads, "fnunsup"), threading.Barrier(threads)
    with single_thread(True):  # a thread keeps the setting that it first sees
        list(pool.map(lambda _: (torch.get_num_threads(), started.wait()), range(threads)))
    return pool.map


@contextlib.contextmanager
def single_thread(wanted: bool) -> Iterator[None]:
    before = torch.get_num_threads()
    if wanted:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if wanted:
            torch.set_num_threads(before)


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
