import math
import re
import resource

import numpy as np
import psutil
import pytest
import torch

import fnunsup as fu
from fnunsup.models import gmm, kmeans, vae
from fnunsup.train import cpu, memory
from fnunsup.train.meter import Meter
from tests.helpers import assert_close, mean_finder, normal, run_script

X = normal(0, 512, 16).sigmoid()


def wide_vae(hidden=256, features=16, **options):
    return vae.algorithm(vae.mlp(features, [hidden], 2, **options), fu.optim.adam())


def peak(make, data, **options):
    """Bytes in tensors, at the most, over a whole sweep."""
    with cpu.fast_products():  # what a process does once is not part of a sweep
        cpu.keep_freed_memory()
    with Meter() as meter:
        fu.sweep(make, data, **{"steps": 2, "progress": False, "memory": math.inf, **options})
    return meter.peak


def test_the_meter_counts_live_storage_under_vmap():
    def one(x):
        first = (x * 2).view(10, 100)
        del first
        return (x + 1).exp_().sum()

    x = torch.zeros(3, 1000)
    with Meter() as meter:
        torch.func.vmap(one)(x)
    assert meter.peak == x.nbytes + 3 * 4


def test_memory_grows_with_neither_runs_times_data_nor_steps(monkeypatch):
    monkeypatch.setattr("fnunsup.train.cohort._INDICES", 64 * 32)  # the bound on batches that are worked out ahead

    def used(rows, steps):
        return peak(mean_finder, torch.zeros(rows, 2), seeds=64, batch_size=32, steps=steps)

    assert used(200_000, 2) < used(100, 2) + 200_000 * 8  # one block of the data is copied to be hashed
    assert used(100, 30) < used(100, 2) + 3 * 30 * 64 * 4  # the history, in the ledger and in the runs


def test_batches_worked_out_ahead_take_under_50_mb():
    assert peak(mean_finder, torch.zeros(1_000_000, 2), seeds=64, batch_size=1024, steps=40) < 50e6


@pytest.mark.parametrize(
    "make", [lambda: kmeans.algorithm(3, rate=0.5), lambda: gmm.algorithm(3), lambda: wide_vae(8, 64, divide_by=255)]
)
def test_memory_mapped_uint8_trains_without_a_float_copy(make, tmp_path):
    path = tmp_path / "pixels.npy"
    np.save(path, np.random.default_rng(0).integers(256, size=(100_000, 64), dtype=np.uint8))
    pixels = np.load(path, mmap_mode="r")
    batch_size = None if "gmm" in make().description else 64
    assert peak(make, pixels, seeds=1, steps=1, batch_size=batch_size, held_out=pixels[:999]) < pixels.size * 4


def test_uint8_images_give_the_result_of_their_floats():
    pixels = (X * 255).to(torch.uint8)
    runs = [
        fu.fit(fu.random.key(0), wide_vae(8, **options), x, steps=5, batch_size=32, held_out=x, progress=False)
        for x, options in [(pixels, {"divide_by": 255}), (pixels / 255, {})]
    ]
    assert_close(*((run.params, run.evals) for run in runs))


def test_a_sweep_that_cannot_fit_is_refused_with_a_chunk_that_does():
    options = {"seeds": 24, "batch_size": 512}
    budget = peak(wide_vae, X, **options) / 2
    with pytest.raises(MemoryError, match=r"needs about \d+ MB.*pass chunk=\d+") as error:
        peak(wide_vae, X, memory=budget, **options)
    chunk = int(re.search(r"chunk=(\d+)", str(error.value))[1])
    assert budget / 3 < peak(wide_vae, X, memory=budget, chunk=chunk, **options) < budget
    assert peak(wide_vae, X, memory=3 * budget, **options) == pytest.approx(2 * budget)


def test_the_default_limit_is_the_free_memory():
    with pytest.raises(MemoryError, match="no `chunk` is small enough"):
        fu.sweep(wide_vae, X, seeds=1000, steps=10**10, batch_size=8)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces this limit")
def test_free_memory_respects_the_processes_own_limit():
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 10**8, limits[1]))
    try:
        free = memory.free_bytes(torch.device("cpu"))
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert free == pytest.approx(1e8, rel=0.1)


@pytest.mark.slow
def test_training_on_a_file_larger_than_the_heap(tmp_path):
    metrics = run_script("bench/larger_than_memory.py", tmp_path, "--quick")
    assert metrics["file_mb"] > 4 * metrics["room_mb"]
    assert metrics["kmeans/10x/objective"] == pytest.approx(metrics["kmeans/1x/objective"], rel=0.1)
    assert metrics["vae/10x/objective"] > metrics["vae/1x/objective"]
