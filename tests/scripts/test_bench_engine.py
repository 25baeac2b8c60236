import pytest

from tests.helpers import run_script

pytestmark = pytest.mark.slow


def test_halving_and_optuna_each_find_a_winner(tmp_path):
    metrics = run_script("bench/halving.py", tmp_path, "--quick")
    assert all(-50 < metrics[f"{name}/elbo"] < -20 for name in ("full search", "halving 0", "optuna 0"))


def test_every_source_is_timed(tmp_path):
    metrics = run_script("bench/streams.py", tmp_path, "--quick")
    assert {name.rpartition("/")[2] for name in metrics} == {"tensor", "generator", "DataLoader", "Dataset"}


def test_a_mixture_fills_gaps_better_than_the_means_do(tmp_path):
    metrics = run_script("bench/missing.py", tmp_path, "--quick")
    assert metrics["300x4/error/ours"] < metrics["300x4/error/means"]
