"""Three everyday jobs, each a short script of public calls."""

import re

import pandas
import pytest

import fnunsup as fu
from tests.helpers import ROOT, blobs, run_script


@pytest.mark.parametrize("name", ["own_objective.py", "cluster_csv.py", "own_module.py"])
def test_a_job_takes_under_30_lines_and_no_private_name(name):
    source = (ROOT / "scripts" / name).read_text()
    assert len([line for line in source.splitlines() if line]) < 30
    assert re.findall(r"\b_[a-z]\w*", source) == []


@pytest.mark.slow
def test_a_robust_objective_beats_the_squared_error(tmp_path):
    quick, errors = run_script("own_objective.py", tmp_path, "--quick"), run_script("own_objective.py", tmp_path)
    assert all(errors[scale] < quick[scale] for scale in errors)
    assert errors["scale=1"] < 0.85 * errors["scale=100"]


@pytest.mark.slow
def test_a_csv_with_names_gaps_and_mixed_units_is_clustered(tmp_path):
    x, labels = blobs(90, 3, spread=10.0)
    table = pandas.DataFrame(x.numpy() * [1, 1000, 0.001], columns=list("abc")).assign(name="pump")
    table.loc[4, "b"] = None
    table.to_csv(tmp_path / "table.csv", index=False)
    metrics = run_script("cluster_csv.py", tmp_path, tmp_path / "table.csv", "--text", "name", "--quick")
    assert metrics == {"k": 3, "rows": 89, "adjusted_rand": 1}
    clusters = pandas.read_csv(tmp_path / "clusters.csv", index_col="row")["cluster"]
    assert clusters.index[clusters.isna()].tolist() == [4]
    assert fu.metrics.adjusted_rand(clusters.dropna(), pandas.Series(labels).drop(4)) == 1


@pytest.mark.slow
def test_a_module_is_pretrained_and_probed(tmp_path):
    accuracies = run_script("own_module.py", tmp_path, "--quick")
    assert min(accuracies.values()) > 0.6
    assert accuracies["pretrained"] != accuracies["untrained"]
