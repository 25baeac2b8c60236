"""Three everyday jobs, each a short program of public calls, and the script for the second."""

import re
import runpy

import pandas
import pytest

import fnunsup as fu
from tests.helpers import ROOT, blobs, run_script

JOBS = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/first-jobs.md").read_text())


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """Run one job alone, and give its variables."""
    monkeypatch.chdir(tmp_path)

    def run(index):
        (tmp_path / "job.py").write_text(JOBS[index])
        return runpy.run_path("job.py")

    return run


def test_each_job_takes_under_30_lines_and_no_private_name():
    assert [len(job.splitlines()) < 30 for job in JOBS] == [True] * 3
    assert re.findall(r"\b_[a-z]\w*", "".join(JOBS)) == []


@pytest.mark.slow
def test_a_robust_objective_beats_the_squared_error(run_job):
    assert run_job(0)["gains"].set_index("scale").high[1] < -0.2


@pytest.mark.slow
def test_the_wines_fall_into_their_three_cultivars(run_job):
    job = run_job(1)
    assert job["k"] == 3
    assert fu.metrics.adjusted_rand(job["stable"].labels, job["load_wine"]().target) > 0.85


@pytest.mark.slow
def test_pretraining_beats_pixels_and_the_untrained_module(run_job):
    accuracy = run_job(2)["accuracy"]
    assert accuracy["pretrained"] > max(accuracy["pixels"], accuracy["untrained"]) + 0.02


@pytest.mark.slow
def test_a_csv_with_names_gaps_and_mixed_units_is_clustered(tmp_path):
    x, labels = blobs(90, 3, spread=10.0)
    table = pandas.DataFrame(x.numpy() * [1, 1000, 0.001], columns=list("abc")).assign(name="pump")
    table.loc[4, "b"] = -999
    table.rename(lambda i: f"unit {i // 2}").to_csv(path := tmp_path / "table.csv")
    metrics = run_script("cluster_csv.py", tmp_path, path, "--text", "name", "--na-values", "-999", "--quick")
    assert metrics == {"k": 3, "rows": 89, "adjusted_rand": 1}
    clusters = pandas.read_csv(tmp_path / "clusters.csv", index_col="row")["cluster"]
    assert clusters.index[clusters.isna()].tolist() == ["unit 2"]
    assert fu.metrics.adjusted_rand(clusters.dropna(), pandas.Series(labels).drop(4)) == 1
