import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_script_probes_the_features_beside_its_baselines(fashion_folder, tmp_path):
    metrics = run_script("contrastive.py", tmp_path, "--quick", "--data", fashion_folder)
    for name in "probe", "untrained", "uncalibrated", "pixel":
        assert 0.65 < metrics[f"{name}_accuracy"] == metrics[f"{name}_accuracy_600"] < 0.9
    assert (tmp_path / "accuracy.png").exists() and (tmp_path / "views.png").exists()


@pytest.mark.slow
def test_the_five_methods_are_compared_in_pairs(fashion_folder, tmp_path):
    metrics = run_script("compare_pretraining.py", tmp_path, "--quick", "--data", fashion_folder)
    for method in "moco", "byol", "vicreg", "barlow_twins":
        assert 0.6 < metrics[f"{method}_accuracy"] < 0.9
        gap = metrics[f"{method}_accuracy"] - metrics["simclr_accuracy"]
        assert metrics[f"{method}_gap"] == pytest.approx(gap, abs=1e-6)
        assert metrics[f"{method}_gap_low"] <= metrics[f"{method}_gap"] <= metrics[f"{method}_gap_high"]
