"""Calls behave as if alone: beside other threads, in a forked child, and towards the settings of the process."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import fnunsup as fu
from fnunsup.testing import check_objective
from fnunsup.train.backends import cpu, cuda, turns
from fnunsup.train.engine import generators, interruption
from tests.helpers import ROOT, assert_equal, mean_finder, normal
from tests.train.company import meanwhile, together

forks = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch does not survive a fork")
X = normal(0, 64, 64)


@pytest.mark.parametrize(
    "scene",
    [
        "threads",
        pytest.param("strangers", marks=pytest.mark.slow),
        pytest.param("fork_after", marks=forks),
        pytest.param("fork_during", marks=[forks, pytest.mark.slow]),
        pytest.param("inductor", marks=[forks, pytest.mark.slow]),
    ],
)
def test_each_call_gives_the_bits_that_it_gives_alone(scene, tmp_path):
    command = [sys.executable, "-m", "tests.train.company", scene, tmp_path]
    # Threads that spin would starve the other tests, and code from an earlier test would spare the compiler's threads.
    variables = {
        "OMP_WAIT_POLICY": "passive",
        "TORCHINDUCTOR_COMPILE_THREADS": "2",
        "TORCHINDUCTOR_CACHE_DIR": tmp_path,
    }
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | variables, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as program:
        try:
            errors = program.communicate(timeout=900)[1]
        except subprocess.TimeoutExpired:
            os.killpg(program.pid, signal.SIGKILL)
            raise
    assert program.returncode == 0, errors


def exit_code(target, then=lambda child: None):
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    child.start()
    then(child)
    child.join(60)
    code = child.exitcode
    child.kill()
    return code


@forks
def test_a_fork_that_a_step_waits_for_goes_ahead_with_the_usual_settings(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE", 1)
    inside, forked, before = threading.Event(), threading.Event(), torch.backends.mkldnn.matmul.fp32_precision

    def step():
        with cpu._onednn():
            inside.set()
            assert forked.wait(120)

    def child():
        with turns.exclusive():
            assert torch.backends.mkldnn.matmul.fp32_precision == before

    stepping = threading.Thread(target=step)
    stepping.start()
    inside.wait()
    code = exit_code(child, lambda _: forked.set())
    stepping.join()
    assert code == 0


@forks
def test_a_child_does_not_put_off_its_termination():
    started = multiprocessing.get_context("fork").Event()
    with interruption.DeferredSignals(), interruption.DeferredSignals():
        code = exit_code(
            lambda: (started.set(), threading.Event().wait()), lambda c: started.wait(60) and c.terminate()
        )
    assert code == -signal.SIGTERM


def test_one_thread_for_a_while_is_not_inherited_by_new_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with cpu.single_thread(True):
            assert [torch.get_num_threads(), *together(torch.get_num_threads)] == [1, 3]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def precisions():
    backends = torch.backends
    parts = backends.mkldnn.matmul, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return [part.fp32_precision for part in parts]


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
@pytest.mark.parametrize("kernels", [cpu._onednn, cuda.exact_kernels])
def test_the_usual_ways_to_read_the_precision_work_while_ours_is_set(kernels, precision):
    original = precisions()
    torch.set_float32_matmul_precision(precision)
    try:
        before = precisions()
        with kernels():
            assert torch.get_float32_matmul_precision() == precision
            assert torch.backends.cuda.matmul.allow_tf32 == (precision != "highest")
            with torch.backends.cudnn.flags(enabled=True), torch.backends.mkldnn.flags(enabled=True, allow_tf32=None):
                pass
            if kernels is cuda.exact_kernels:
                assert not torch.backends.cudnn.allow_tf32
                assert torch.backends.cudnn.conv.fp32_precision != "tf32"
        assert (precisions(), torch.backends.cudnn.allow_tf32) == (before, True)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision = original[:2]


def test_exact_kernels_take_settings_that_mix_torchs_two_ways(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    before = precisions()
    with cuda.exact_kernels():
        assert precisions()[2:] == ["ieee", "ieee"]
    assert (precisions(), torch.are_deterministic_algorithms_enabled()) == (before, False)


def test_a_precision_that_followed_the_general_one_goes_on_following_it():
    with torch.backends.flags(fp32_precision="ieee"), cpu._onednn():
        pass
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_loss_may_read_the_precision_at_no_cost_to_its_products():
    def fit(reads):
        def loss(params, key, x):
            if reads:
                assert torch.get_float32_matmul_precision() == "highest"
                with torch.backends.cudnn.flags(enabled=False):
                    pass
            seen.append(torch.backends.mkldnn.matmul.fp32_precision)
            return (x @ params).square().sum(1), {}

        seen = []
        large = X[:1, :1] * torch.eye(200)  # small products keep torch's default kernels
        algorithm = fu.descend(loss, None, fu.optim.adam())
        run = fu.fit(fu.random.key(0), algorithm, large, params=large, steps=3, progress=False)
        assert seen[-1] == ("bf16" if cpu._onednn_keeps_float32() else "none")
        return run.params

    assert_equal(fit(True), fit(False))


DRAWS = {"torch": lambda: torch.rand(()), "NumPy": np.random.rand, "Python": random.random}


@pytest.mark.parametrize("library", DRAWS)
def test_a_draw_is_blamed_on_the_thread_that_made_it(library):
    with meanwhile(DRAWS[library]) as drawn:

        def until_the_other_has_drawn():
            count = len(drawn)
            while len(drawn) < count + 2:
                threading.Event().wait(0.001)
            return "result"

        assert generators.watched(until_the_other_has_drawn) == ("result", None)
    with meanwhile(lambda: None):
        assert generators.watched(DRAWS[library])[1] == library


def test_another_threads_draws_do_not_make_a_saved_sweep_impure(tmp_path):
    def params(**options):
        return [run.params for run in fu.sweep(mean_finder, X, seeds=2, steps=2, progress=False, **options)]

    with meanwhile(lambda: torch.rand(1000)):
        beside = params(checkpoint=tmp_path)
    assert_equal(beside, params())


def test_a_make_that_draws_is_refused_beside_other_threads():
    with meanwhile(lambda: None), pytest.raises(ValueError, match="global random"):
        fu.sweep(lambda: mean_finder(np.random.rand()), X, seeds=2, steps=1)


def test_checks_in_two_threads_see_only_their_own_keys():
    key, x = fu.random.key(1), X[:5, :3]

    def sound(key, x):
        return (x + fu.random.normal(key, x.shape)).square().sum(1)

    def faulty():
        with pytest.raises(AssertionError, match=r"^\[keys\]"):
            check_objective(lambda key, x: sound(key, x + fu.random.normal(key, x.shape)), key, x)

    bits = fu.random.bits
    with meanwhile(lambda: (fu.random.normal(key, 3), torch.rand(()))):
        together(faulty, lambda: check_objective(sound, key, x), lambda: check_objective(sound, key, x))
    assert fu.random.bits is bits
