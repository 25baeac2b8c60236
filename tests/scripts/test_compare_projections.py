import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_comparison_ranks_methods_as_theory_does(tmp_path):
    metrics = run_script("compare_projections.py", tmp_path, "--quick")
    trust = {name.split("/")[0]: value for name, value in metrics.items() if name.endswith("/trustworthiness")}
    assert len(trust) == 13
    assert trust["t-SNE"] > trust["PCA"] > trust["random projection"]
    assert trust["classical scaling"] == pytest.approx(trust["PCA"], abs=1e-3)
    assert metrics["PCA/continuity/low"] < metrics["PCA/continuity"] < metrics["PCA/continuity/high"]
    assert (tmp_path / "maps.png").exists()
