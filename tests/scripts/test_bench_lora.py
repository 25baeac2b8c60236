import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_sweep_and_the_loop_reach_about_the_same_loss(tmp_path):
    metrics = run_script("bench/lora.py", tmp_path, "--quick")
    assert metrics["last_loss/sweep"] == pytest.approx(metrics["last_loss/loop"], rel=0.15)
    assert {"speedup", "memory_ratio"} <= metrics.keys()
