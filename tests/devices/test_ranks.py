"""Jobs of several processes on GPUs."""

from pathlib import Path

import torch

import fnunsup as fu
from fnunsup.train.distributed import group
from tests.train.distributed.test_ranks import SHARED_BATCHES, ablation, assert_same_runs, on_batches
from tests.train.job import finish


def two_ranks(folder):
    if torch.cuda.device_count() < 2:  # NCCL refuses two ranks on one GPU
        usual = group._group
        group._group = lambda world, timeout, backend: usual(world, timeout, "gloo")
    own = Path(folder) / str(fu.rank())
    fu.save(own / "ablation", ablation(device="cuda"))
    for name in SHARED_BATCHES:
        fu.save(own / name, on_batches(name, distribute="batches", device="cuda"))


def test_two_ranks_equal_one_process_on_the_cpu(gpu, tmp_path):
    finish(2, two_ranks, tmp_path)
    for own in tmp_path / "0", tmp_path / "1":
        assert_same_runs(fu.load(own / "ablation"), ablation())
        for name in SHARED_BATCHES:
            assert_same_runs(fu.load(own / name), on_batches(name))


def sum_alone():
    x = torch.arange(4.0, device="cuda")
    assert group._Job(60).axis(4).add(x).equal(x)


def test_nccl_starts_and_sums(gpu):
    finish(1, sum_alone)
