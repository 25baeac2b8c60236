"""Files and checkpoints that the last release of format 1 wrote. format_1/write.py made them."""

import shutil
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fnunsup as fu
from tests.helpers import assert_close, assert_equal
from tests.train.format_1 import methods
from tests.train.storage.test_stored_names import named_tuples_in

METHODS = methods.TRAINED | methods.FITTED


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format 1")
    with tarfile.open(Path(methods.__file__).with_name("files.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def contents(run):
    return run.state, run.history, run.evals


def assert_gives_the_stored_results(name, params, root):
    results = {f"/{path}": x for path, x in fu.tree.paths(METHODS[name].use(params)).items()}
    assert_close(results, safetensors.torch.load_file(root / name / "results"))


@pytest.mark.parametrize("name", METHODS)
def test_params_give_what_they_gave_also_when_saved_again(name, root, tmp_path):
    params = fu.load(root / name / "params")
    assert_gives_the_stored_results(name, params, root)
    fu.save(tmp_path / "again", params)
    again = fu.load(tmp_path / "again")
    assert named_tuples_in(again) == named_tuples_in(params)
    assert_gives_the_stored_results(name, again, root)


@pytest.mark.parametrize("name", methods.TRAINED)
def test_runs_and_checkpoints_open_whole(name, root):
    run, runs, finished, unfinished = (
        fu.load(root / name / kind) for kind in ("run", "runs", "finished", "unfinished")
    )
    parts = [{"state": own.state, "history": own.history, "evals": own.evals} for own in runs]
    assert_equal(parts, safetensors.torch.load_file(root / name / "runs"))
    assert_equal(contents(run), contents(runs[0]))
    assert [kind for kind in named_tuples_in(run.state) if not hasattr(kind, "__orig_bases__")] == []  # no stand-in
    for own, status in (runs, "finished"), (finished, "finished"), (unfinished, "unfinished"):
        assert_equal(own.map(contents), runs.map(contents))
        assert own.to_frame()[["seed", "status", "steps"]].values.tolist() == [[0, status, 4], [1, status, 4]]
        assert own.summary(run.metrics[0]).failures.tolist() == [2 * (status == "unfinished")]
        assert_gives_the_stored_results(name, own[0].params, root)


@pytest.mark.parametrize("name", methods.LONG)
def test_sealed_history_opens(name, root):
    runs, finished, unfinished = (fu.load(root / name / f"long {kind}") for kind in ("runs", "finished", "unfinished"))
    assert {path.name.split("-")[0] for path in (root / name / "long unfinished").iterdir()} >= {"history", "evals"}
    assert_equal(finished.map(contents), runs.map(contents))
    for run, whole in zip(unfinished, runs, strict=True):
        assert (run.status, run.record["steps_taken"]) == ("unfinished", 1002)
        assert_equal((run.history, run.evals), fu.tree.take((whole.history, whole.evals), slice(1002)))


@pytest.mark.parametrize("name", methods.LONG)
def test_a_checkpoint_resumes(name, root, tmp_path):
    expected, steps = fu.load(root / name / "long runs"), []
    if not torch.__version__.startswith(version := expected[0].record["versions"]["torch"].split("+")[0]):
        pytest.skip(f"a step is recognised by its trace, which is that of torch {version}")
    shutil.copytree(root / name / "long unfinished", tmp_path, dirs_exist_ok=True)
    start = fu.load(root / name / "params")
    runs = methods.long_sweep(name, start, checkpoint=tmp_path, callback=lambda config, step, _: steps.append(step))
    assert min(steps) == 1003
    assert_close(runs.map(contents), expected.map(contents))
    assert_equal(fu.load(tmp_path).map(contents), runs.map(contents))  # from files of both formats


def test_a_checkpoint_grows(root, tmp_path):
    expected, seeds = fu.load(root / "kmeans" / "long runs"), set()
    if not torch.__version__.startswith(version := expected[0].record["versions"]["torch"].split("+")[0]):
        pytest.skip(f"a step is recognised by its trace, which is that of torch {version}")
    shutil.copytree(root / "kmeans" / "long finished", tmp_path, dirs_exist_ok=True)
    options = {"seeds": [1, 2], "checkpoint": tmp_path, "callback": lambda config, *_: seeds.add(config["seed"])}
    runs = methods.long_sweep("kmeans", fu.load(root / "kmeans" / "params"), **options)
    assert seeds == {2}
    assert_equal(fu.load(tmp_path).map(contents), [*expected.map(contents), contents(runs[1])])
    assert_equal(contents(runs[0]), contents(expected[1]))
