"""Time contenders fairly: each in a process of its own, taking turns, so that a slow spell hits all alike."""

import argparse
import contextlib
import gc
import gzip
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FASHION = Path(os.environ.get("FNUNSUP_FASHION", "/usr/share/datasets/fashion-mnist"))


class Timing(NamedTuple):
    seconds: float
    result: Any
    peak_mb: float  # of the whole process so far, with its libraries and data


def make_parser(description: str, name: str, *, quick: str, device: str | None = "cpu") -> argparse.ArgumentParser:
    """A parser with `--out`, `--quick`, whose help is `quick`, and `--device` unless the benchmark is about the CPU."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help=f"a trial run: {quick}")
    parser.add_argument("--out", type=Path, default=Path(f"out/bench-{name}"), help="default: %(default)s")
    if device:
        parser.add_argument("--device", default=device, help="such as cuda (default: %(default)s)")
    return parser


def fashion_images(rows: int = 60_000) -> np.ndarray:
    """Fashion-MNIST's first training images, as float32 rows in [0, 1]."""
    with gzip.open(FASHION / "train-images-idx3-ubyte.gz") as file:
        pixels = np.frombuffer(file.read(16 + rows * 784), np.uint8, offset=16)
    return pixels.reshape(-1, 784).astype(np.float32) / 255


def use_best_blas_kernels() -> None:
    """For the processes started later. The OpenBLAS inside faiss takes a CPU newer than itself for an ancient one."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    flags = Path("/proc/cpuinfo").read_text().split()
    if "avx2" in flags:
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512vl" in flags else "Haswell"


@contextlib.contextmanager
def workers(contenders: dict[str, Callable[[], Callable]]) -> Iterator[Callable[..., Timing]]:
    """Give `call(name, *arguments)`, which times the function that `contenders[name]()` made in its process."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for started in [pools[name].submit(_set_up, make) for name, make in contenders.items()]:
            started.result()
        yield lambda name, *arguments: pools[name].submit(_timed, *arguments).result()


def write_metrics(folder: Path, metrics: dict[str, float]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=2))


_contender = None


def _set_up(make: Callable[[], Callable]) -> None:
    global _contender
    _contender = make()


def _timed(*arguments: Any) -> Timing:
    gc.collect()  # or one call in a few pays for the garbage of all
    start = time.perf_counter()
    result = _contender(*arguments)
    seconds = time.perf_counter() - start
    # Not ru_maxrss, which a new process inherits from its parent.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return Timing(seconds, result, int(peak.split()[1]) / 1024)
