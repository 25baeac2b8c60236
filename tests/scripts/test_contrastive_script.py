import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_script_probes_the_features_beside_its_baselines(fashion_folder, tmp_path):
    metrics = run_script("contrastive.py", tmp_path, "--quick", "--data", fashion_folder)
    for name in "probe", "untrained", "uncalibrated", "pixel":
        assert 0.65 < metrics[f"{name}_accuracy"] == metrics[f"{name}_accuracy_600"] < 0.9
    assert (tmp_path / "accuracy.png").exists() and (tmp_path / "views.png").exists()
