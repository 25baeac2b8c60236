import pytest

from tests.helpers import run_script


@pytest.mark.slow
@pytest.mark.parametrize(("script", "prefix"), [("lora", ""), ("recurrent", "GRU/4/")])
def test_the_sweep_and_the_loop_reach_about_the_same_loss(script, prefix, tmp_path):
    metrics = run_script(f"bench/{script}.py", tmp_path, "--quick")
    assert metrics[f"{prefix}last_loss/sweep"] == pytest.approx(metrics[f"{prefix}last_loss/loop"], rel=0.15)
    assert f"{prefix}speedup" in metrics
