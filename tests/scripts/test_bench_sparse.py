import pytest

from tests.helpers import run_script


@pytest.mark.slow
def test_the_quality_is_that_of_scikit_learn(tmp_path):
    metrics = run_script("bench/sparse.py", tmp_path, "--quick")
    ours = {name: value for name, value in metrics.items() if name.endswith("ours_quality")}
    assert ours
    for name, value in ours.items():
        assert value == pytest.approx(metrics[name.replace("ours", "theirs")], rel=0.02), name
