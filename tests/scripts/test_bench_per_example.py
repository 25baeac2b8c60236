import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_contenders_agree(tmp_path):
    """The script fails if the clipped gradients of Opacus or of vmap(grad) differ from ours."""
    metrics = run_script("bench/per_example.py", tmp_path, "--quick")
    assert {"default/cost_over_plain", "default/speedup_over_vmap", "default/Opacus ghost/ms"} <= metrics.keys()
