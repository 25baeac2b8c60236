import importlib
import math

import pytest

from tests.helpers import ROOT, run_script


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    return importlib.import_module("gpu")


def test_the_parts_have_under_nine_minutes(script):
    assert sum(script.PARTS.values()) < 9 * 60


def test_a_part_that_hangs_is_ended_and_keeps_its_results(script, tmp_path, monkeypatch):
    monkeypatch.setattr(script, "GRACE", 0.1)
    program = """import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
print('{"first_call_s": 1, "ms_per_step": 2}'); signal.pause()"""
    assert script.run(["-S", "-c", program], tmp_path / "log", 2) == "out of time"
    results = script.results("vae/default", (tmp_path / "log").read_text(), {"vae/loop/ms_per_step": 6})
    assert results == {"first_call_s": 1, "ms_per_step": 2, "against_loop": 3}
    assert script.run(["-S", "-c", "1 / 0"], tmp_path / "log", 60) == "failed"
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()


def test_tests_are_counted_once_with_and_without_xdist(script):
    log = "[gw3] [ 9%] PASSED t.py::a[x]\n[gw1] [10%] FAILED t.py::b\nt.py::c PASSED [11%]\nFAILED t.py::b - Error\n"
    assert script.results("tests", log, {}) == {"passed": 2, "failed": 1, "error": 0, "skipped": 0}


@pytest.mark.slow
def test_every_part_runs_and_the_contenders_agree(tmp_path):
    metrics = run_script("bench/gpu.py", tmp_path, "--device", "cpu", "--quick", "--seconds", "3000")
    assert metrics["tests/passed"] == 1
    assert metrics["kmeans/default/objective"] == pytest.approx(metrics["kmeans/torch/objective"], rel=1e-3)
    for way in "default", "compiled":
        assert metrics[f"vae/{way}/objective"] == pytest.approx(metrics["vae/loop/objective"], rel=0.1)
        assert metrics[f"resnet/{way}/objective"] == pytest.approx(metrics["resnet/loop/objective"], rel=0.3)
        assert math.isfinite(metrics[f"resnet/{way}/against_loop"])
