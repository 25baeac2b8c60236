"""Ways to make steps faster on a CPU that cost no precision."""

import contextlib
import ctypes
import functools
import os
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fnunsup import random
from fnunsup.train.backends import turns

_GROUP_BYTES = 4 << 20  # that a step of one group allocates
_SMALL_STEP_BYTES = 2 << 20
_OMP_PAUSE_SOFT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for them
_LARGEST_USUAL, _LARGEST_REUSED = 32 << 20, 256 << 20  # bytes in a block of its heap

_reusing = threading.Lock()  # held by the call that has changed glibc's settings
_read_precision = torch._C._get_float32_matmul_precision


@contextlib.contextmanager
def fast_products() -> Iterator[None]:
    """Float32 matrix products by oneDNN, which with AVX-512 on AMD's CPUs is twice as fast as the default."""
    with _onednn() if not turns.is_worker() and _onednn_keeps_float32() else contextlib.nullcontext():
        yield


def layout(runs: int, step_bytes: int) -> tuple[int, int]:
    """The threads that take groups of runs, and the runs in a group. With too few runs, kernels use the threads."""
    threads = torch.get_num_threads()
    uneven = runs % threads and runs < 4 * threads  # that wastes less than sharing out small kernels would
    if runs < threads or (uneven and step_bytes > _SMALL_STEP_BYTES):
        return 1, runs
    rounds = -(-runs // (threads * max(1, _GROUP_BYTES // max(1, step_bytes))))
    return threads, -(-runs // (threads * rounds))


@functools.cache
def workers(threads: int) -> Callable[..., Iterator[Any]]:
    """A `map` over that many threads, in each of which torch uses just the one."""
    if threads == 1:
        return map
    pool = ThreadPoolExecutor(threads, turns.WORKER)
    started, one_by_one = threading.Barrier(threads), threading.Lock()

    def start(_: int) -> None:
        with one_by_one:
            _set_own_threads(1)
        started.wait()

    list(pool.map(start, range(threads)))
    return pool.map


@contextlib.contextmanager
def single_thread(wanted: bool) -> Iterator[None]:
    before = _set_own_threads(1) if wanted else None
    try:
        yield
    finally:
        if before:
            _set_own_threads(before)


def _set_own_threads(count: int) -> int:
    """Gives the count before. Torch also sets the count that new threads start with, so a new one puts that back."""
    before = torch.get_num_threads()
    with ThreadPoolExecutor(1) as new:
        usual = new.submit(torch.get_num_threads).result()
        torch.set_num_threads(count)
        new.submit(torch.set_num_threads, usual).result()
    return before


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's temporaries to the system, only to fault them in again.

    It raises its thresholds for that to the size of the largest block freed so far, up to 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def reused_memory() -> Iterator[None]:
    """Make glibc keep freed blocks of up to 256 MiB for the next step, and give them back when the context ends.

    Getting memory anew from the system costs as much as ten passes over it. The settings hold for the whole process,
    so a call within another, such as a `fit` in a callback, leaves them to the outer one.
    """
    keep_freed_memory()
    if not (libc := _untuned_glibc()) or not _reusing.acquire(blocking=False):
        yield
        return
    start = libc.sbrk(0)
    try:
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_USUAL)  # the most that it takes before version 2.35
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_USUAL)  # as `keep_freed_memory` leaves them
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_USUAL)
        _reusing.release()
        if libc.sbrk(0) - start > 2 * _LARGEST_USUAL:
            libc.malloc_trim(0)


@functools.cache
def _untuned_glibc() -> ctypes.CDLL | None:
    """None under another C library, or if the user has given its allocator settings."""
    is_tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ)
    if is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_ssize_t
    return libc


@contextlib.contextmanager
def _onednn() -> Iterator[None]:
    # Permitting bf16 is the only switch that selects oneDNN for float32 products.
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with (
        turns.setting(torch._C, "_get_float32_matmul_precision", _matmul_precision),
        turns.setting(settings, "fp32_precision", "bf16"),
    ):
        yield


def _matmul_precision() -> str:
    """What the user has set. Torch raises at a permission for oneDNN alone, though no product takes it up."""
    try:
        return _read_precision()
    except RuntimeError:
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


@functools.cache
def _onednn_keeps_float32() -> bool:
    """It takes up that permission on CPUs with AMX. Those are ruled out by name, and any others by trial."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or torch.cpu._is_amx_tile_supported():
        return False
    x = random.normal(random.key(0, device="cpu"), (2, 256, 256), dtype=torch.float32)
    with _onednn():
        return bool((x @ x - x.double() @ x.double()).abs().max() < 1e-3)  # bf16 would be off by 0.1


def _end_openmp_threads() -> None:
    """A child of GNU OpenMP waits for ever for its parent's threads. With none left, each process starts its own."""
    with contextlib.suppress(AttributeError):  # torch is built without it, or with one that is older than GCC 9
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)


turns.at_fork(before=_end_openmp_threads, after_in_child=workers.cache_clear)
