import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_one_seed_and_eight_are_timed_and_judged(tmp_path, fashion_folder):
    metrics = run_script("bench/umap_learn.py", tmp_path, "--quick")
    assert min(metrics[f"{name}/trustworthiness"] for name in ("fnunsup", "fnunsup, 8 seeds")) > 0.93
