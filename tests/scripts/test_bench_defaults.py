import importlib
import inspect
import pkgutil
import runpy

import pytest

import fnunsup as fu
from tests.helpers import ROOT, run_script


def public_calls():
    """The names of all fits, transforms, metrics and probes, as the benchmark's rows have them."""
    names = {"fit", "data.read_table"}
    for package in fu.metrics, fu.evaluate:
        names |= {name for name in package.__all__ if inspect.isfunction(getattr(package, name))}
    for found in pkgutil.walk_packages(fu.__path__, "fnunsup."):
        if "._" not in found.name and found.name.split(".")[1] in ("models", "data", "anomaly", "stats"):
            short = found.name.removeprefix("fnunsup.").removeprefix("models.")
            functions = inspect.getmembers(importlib.import_module(found.name), inspect.isfunction)
            own = [name for name, function in functions if function.__module__ == found.name or name == "transform"]
            names |= {f"{short}.{name}" for name in own if name.split("_")[0] in ("fit", "transform")}
    return names - {"model_card", "diffusion.standard_units.fit"}  # text, and a part of diffusion.algorithm


def test_every_public_fit_transform_metric_and_probe_has_a_row_with_a_large_input():
    table = runpy.run_path(ROOT / "scripts/bench/calls.py")
    assert {"kmeans.fit", "ica.transform", "silhouette", "linear_probe"} < public_calls()
    assert public_calls() - {case.name for case in table["CASES"]} == set()
    assert [case.name for case in table["CASES"] if not set() < set(case.inputs.split()) <= set(table["SHAPES"])] == []


@pytest.mark.slow
def test_every_row_runs_and_the_metrics_have_their_peers_values(tmp_path):
    metrics = run_script("bench/defaults.py", tmp_path, "--quick")
    assert {f"{name}/iris/ours_ms" for name in public_calls()} <= metrics.keys()
    for name in "kmeans.fit", "pca.fit", "adjusted_rand", "silhouette", "frechet_distance":
        assert metrics[f"{name}/iris/ours_quality"] == pytest.approx(metrics[f"{name}/iris/peer_quality"], rel=1e-4)
