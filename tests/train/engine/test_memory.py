import math
import re
import resource

import numpy as np
import psutil
import pytest
import torch

import fnunsup as fu
from fnunsup import _cgroups as cgroups
from fnunsup.models import gmm, kmeans, vae
from fnunsup.train.backends import cpu
from fnunsup.train.backends.meter import Meter
from fnunsup.train.engine import memory
from tests.helpers import assert_close, mean_finder, normal, run_script
from tests.memory import process_peak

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
    monkeypatch.setattr("fnunsup.train.engine.batches._INDICES", 64 * 32)  # the bound on those worked out ahead

    def used(rows, steps):
        return peak(mean_finder, torch.zeros(rows, 2), seeds=64, batch_size=32, steps=steps)

    assert used(200_000, 2) < used(100, 2) + 200_000 * 8  # one block of the data is copied to be hashed
    assert used(100, 30) < used(100, 2) + 3 * 30 * 64 * 4  # the history, in training and in the results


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


MB = 10**6


def v2(limit, used, cache=0):
    stat = f"file {used}\nactive_file {cache // 4}\ninactive_file {cache // 2}\nslab_reclaimable {cache // 4}"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


def v1(limit, used, cache=0):
    stat = f"cache {used}\ninactive_file 1\ntotal_active_file {cache // 2}\ntotal_inactive_file {cache // 2}"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out /proc/self/cgroup and the folders under /sys/fs/cgroup."""

    def lay_out(membership, groups):
        files = {f"sys/fs/cgroup/{group}/{name}": text for group, own in groups.items() for name, text in own.items()}
        for name, text in {**files, "proc/self/cgroup": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    for name in "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE", "MASTER_ADDR":
        monkeypatch.delenv(name, raising=False)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "groups", "free"),
    [
        ("0::/", {"": v2(90 * MB, 50 * MB, 20 * MB)}, 60),
        ("0::/job:7/step/task", {"job:7": v2(90 * MB, 70 * MB), "job:7/step/task": v2("max", MB)}, 20),
        ("0::/job/step", {"job": v2(90 * MB, 10 * MB), "job/step": v2(40 * MB, 10 * MB), "other": v2(MB, 0)}, 30),
        ("0::/job", {"job": v2(10 * MB, 11 * MB)}, 0),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/",
            {
                "memory/slurm/job": v1(90 * MB, 80 * MB, 40 * MB),
                "memory/slurm/job/step": v1(2**63 - 4096, MB),
                "memory/other": v1(MB, 0),
            },
            50,
        ),
        ("4:memory:/docker/unseen", {"memory": v1(90 * MB, 20 * MB)}, 70),
    ],
    ids=["container", "job", "tighter step", "over its limit", "job under v1", "container under v1"],
)
def test_free_memory_is_what_the_tightest_group_has_left(membership, groups, free, machine):
    machine(membership, groups)
    assert memory.free_bytes(torch.device("cpu")) == free * MB


def test_without_groups_the_machine_is_the_limit(machine):
    assert memory.free_bytes(torch.device("cpu")) == pytest.approx(psutil.virtual_memory().available, rel=0.5)


@pytest.mark.parametrize(
    ("variables", "ranks", "free"),
    [
        ({"LOCAL_WORLD_SIZE": "8", "SLURM_NTASKS_PER_NODE": "1"}, 64, 10),
        ({"SLURM_NTASKS_PER_NODE": "4"}, 64, 20),
        ({"MASTER_ADDR": "localhost"}, 2, 40),
        ({"LOCAL_WORLD_SIZE": "8"}, 1, 80),  # the call is this rank's alone
        ({}, 64, 80),
    ],
)
def test_the_ranks_of_a_machine_share_its_memory(variables, ranks, free, machine, monkeypatch):
    machine("0::/job", {"job": v2(90 * MB, 10 * MB)})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.free_bytes(torch.device("cpu"), ranks) == free * MB


def test_a_sweep_is_refused_under_the_limit_of_its_job(machine):
    machine("0::/job/step", {"job": v2(30 * MB, 10 * MB)})
    with pytest.raises(MemoryError, match="and 20 MB are free; pass chunk="):
        fu.sweep(wide_vae, X, seeds=24, steps=2, batch_size=512)


@pytest.mark.parametrize("options", [{"seeds": 1}, {"seeds": 3}, {"seeds": 3, "distribute": "batches"}])
def test_a_history_that_cannot_fit_is_refused_with_a_remedy(options):
    with pytest.raises(MemoryError, match="lower `steps`, or pass `stop`"):
        fu.sweep(mean_finder, X, steps=10**13, **options)


def test_a_fit_may_ask_for_endless_steps_only_with_a_rule_that_stops_it():
    with pytest.raises(MemoryError, match="lower `steps`, or pass `stop`"):
        fu.fit(fu.random.key(0), mean_finder(), X, steps=10**13)
    run = fu.fit(fu.random.key(0), mean_finder(1.0), X, steps=10**13, stop=fu.plateau("loss", "min", tol=1e-3))
    assert run.status == "converged"


def test_the_history_of_one_run_is_counted_in_the_ledger_and_in_the_run():
    with pytest.raises(MemoryError, match="1,000,000 steps needs about 8 MB, and 7 MB are free"):
        fu.sweep(mean_finder, X, seeds=1, steps=10**6, memory=7 * MB)


@pytest.mark.slow
def test_training_on_a_file_larger_than_the_heap(tmp_path):
    metrics = run_script("bench/larger_than_memory.py", tmp_path, "--quick")
    assert metrics["file_mb"] > 4 * metrics["room_mb"]
    assert metrics["kmeans/10x/objective"] == pytest.approx(metrics["kmeans/1x/objective"], rel=0.1)
    assert metrics["vae/10x/objective"] > metrics["vae/1x/objective"]


def test_the_estimate_survives_first_runs_that_all_fail():
    def make(sign):
        return fu.map_params(lambda params, key, x: torch.linalg.cholesky(sign * params))

    with pytest.raises(MemoryError, match="chunk"):
        fu.sweep(make, torch.ones(4), params=torch.eye(99), grid={"sign": [-1, 1]}, seeds=50, steps=1, memory=8e6)


@pytest.mark.slow
@pytest.mark.skipif(not cpu._untuned_glibc(), reason="is about glibc's allocator")
def test_large_steps_reuse_their_memory_and_give_it_back_at_the_end():
    process_peak("""
import resource
import torch

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

def step(key, state, batch):
    ones = sum([torch.ones(6 << 20) for _ in range(8)])  # 200 MB at once
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return state, {"loss": ones.mean()}

faults, algorithm = [], fu.Algorithm(lambda key, data, params: fu.State(torch.zeros(1), ()), step)
fu.fit(fu.random.key(0), algorithm, torch.zeros(4, 1), steps=1, progress=False)
before = resident()
fu.fit(fu.random.key(0), algorithm, torch.zeros(4, 1), steps=12, progress=False)
assert (faults[-1] - faults[-7]) * resource.getpagesize() < 200e6, faults
assert resident() < before + 100e6
""")
