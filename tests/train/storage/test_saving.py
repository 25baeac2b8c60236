import collections
import dataclasses
import errno
import hashlib
import json
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import fnunsup as fu
from fnunsup.models import vae
from fnunsup.train.storage import files
from tests.helpers import normal
from tests.train.storage.test_round_trips import exactly

X = normal(0, 20, 3).sigmoid()


class Mine(NamedTuple):
    weight: torch.Tensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def test_any_tree_comes_back_as_it_was(path):
    tensors = [X, X, X.T, X[:0], X[0, 0], X.bfloat16(), X > 0.5, torch.tensor(2**62), X.log() / 0]
    value = {"a/b": Mine(X), "a": {"b": {"weight": -X}}, 3: tensors, (1, "x"): collections.OrderedDict(z=(), y=[])}
    plain = {"tensor": "a", "floats": [float("inf"), 1e-300], "__metadata__": None, "naïve": True, "big": 2**70}
    fu.save(path, (value, plain, np.arange(3, dtype="u1")))
    loaded, loaded_plain, array = fu.load(path)
    assert repr(loaded) == repr(value)
    assert all(map(torch.equal, fu.tree.leaves(loaded), fu.tree.leaves(value)))
    assert type(loaded["a/b"]) is Mine
    assert loaded_plain == plain
    assert repr(array) == "array([0, 1, 2], dtype=uint8)"


def test_runs_come_back_whole(path):
    def make(lr, activation, hidden):
        return vae.algorithm(vae.mlp(3, hidden, 2, activation=activation), fu.optim.sgd(lr))

    static = {"activation": [lambda x: x.sin(), lambda x: x.cos()], "hidden": [[4]]}
    options = {"steps": 4, "held_out": X, "keep_best": ("val/elbo", "max"), "progress": False}
    runs = fu.sweep(make, X, seeds=2, grid={"lr": [0.1, 1e30]}, static=static, **options)
    fu.save(path, runs)
    loaded = fu.load(path)
    for before, after in zip(runs, loaded, strict=True):
        first, second = (exactly((run.state, run.best_params, run.history, run.evals)) for run in (before, after))
        assert first == second
        assert (after.status, after.record, type(after.params)) == (before.status, before.record, vae.Params)
    columns = ["lr", "mean", "low", "runs", "failures"]
    pd.testing.assert_frame_equal(loaded.summary("val/elbo")[columns], runs.summary("val/elbo")[columns])
    assert len(loaded.select(hidden=[4], activation="<lambda> #2")) == 4
    fu.save(path, runs[0])
    assert fu.load(path).final("val/elbo") == runs[0].final("val/elbo")


def test_other_tools_can_read_the_tensors(path):
    fu.save(path, {"encoder": [Mine(X)]})
    assert torch.equal(safetensors.torch.load_file(path)["encoder/0/weight"], X)


def write_version_1(path, kind, value, tensors):
    """Format 1 as docs/file-format.md gives it, without the library. Files like this must always open."""
    content = json.dumps({"kind": kind, "value": value})
    prints = [
        hashlib.sha256(f"{x.dtype}{tuple(x.shape)}".encode() + x.numpy().tobytes()).hexdigest()
        for _, x in sorted(tensors.items())
    ]
    checksum = hashlib.sha256((content + "".join(prints)).encode()).hexdigest()
    safetensors.torch.save_file(tensors, path, {"fnunsup_format": "1", "content": content, "sha256": checksum})


def entries(**items):
    return {"dict": list(items.items())}


STATE = {
    "namedtuple": [
        "fnunsup.train.protocol",
        "State",
        {
            "params": {"namedtuple": ["fnunsup.models.kmeans", "Params", {"centers": {"tensor": "c"}}]},
            "carry": {"tuple": []},
        },
    ]
}


def test_a_run_in_format_1_opens(path):
    run = entries(
        state=STATE,
        best_params=None,
        history=entries(j={"tensor": "j"}),
        evals=entries(),
        status="finished",
        config=entries(seed=4),
        record=entries(every=2, steps_taken=3),
    )
    write_version_1(path, "runs", [run], {"c": torch.eye(2), "j": torch.tensor([9.0, 4, 2])})
    (run,) = fu.load(path)
    assert (type(run.params), run.config, run.final("j")) == (fu.models.kmeans.Params, {"seed": 4}, 3)


def test_a_checkpoint_in_format_1_opens(tmp_path):
    counts = {name: {"tensor": name} for name in ("status", "steps", "readings")}
    costs = dict.fromkeys(("best_cost", "plateau_cost", "stale"), {"tensor": "readings"})  # noqa: RUF024
    cohort = entries(
        standing=entries(states=STATE, best_params={"tuple": []}, **counts, **costs),
        resume=None,
        sealed=entries(history=1, evals=0),
        tails=entries(history=entries(j={"tensor": "j"}), evals=entries()),
        places=[0],
        configs=[entries(seed=4)],
        records=[entries(every=2, keep_best=None)],
    )
    tensors = {name: torch.tensor([n]) for name, n in zip(counts, (2, 1001, 500), strict=True)}
    write_version_1(
        tmp_path / "cohort-0.safetensors", "cohort", cohort, {**tensors, "c": X[None], "j": torch.ones(1, 1)}
    )
    write_version_1(
        tmp_path / "history-0-0.safetensors", "rows", entries(j={"tensor": "j"}), {"j": torch.zeros(1000, 1)}
    )
    (run,) = fu.load(tmp_path)
    assert (run.status, run.final("j")) == ("converged", 0.5)
    assert torch.equal(run.params.centers, X)


@pytest.mark.parametrize(("module", "name"), [("planted", "Params"), ("builtins", "print")])
def test_loading_imports_and_calls_nothing(module, name, path, monkeypatch, capsys):
    path.with_name("planted.py").write_text("print('imported')")
    monkeypatch.syspath_prepend(path.parent)
    write_version_1(path, "tree", {"namedtuple": [module, name, {"end": "called"}]}, {})
    assert fu.load(path).end == "called"
    assert "planted" not in sys.modules
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:50],
        lambda b: b[:-1],
        lambda b: b[:-1] + b"\x7f",
        lambda b: b.replace(b"0.25", b"0.75"),
    ],
)
def test_a_damaged_file_is_named(damage, path):
    fu.save(path, {"x": X, "rate": 0.25})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"saved\.safetensors is (truncated|damaged)"):
        fu.load(path)


def test_foreign_and_newer_files_are_refused(path, monkeypatch):
    torch.save(X, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        fu.load(path)
    safetensors.torch.save_file({"x": X}, path)
    with pytest.raises(ValueError, match="not saved by fnunsup"):
        fu.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", 3)
        fu.save(path, X)
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        fu.load(path)


def test_a_failed_save_leaves_the_old_file(path):
    fu.save(path, X)
    with pytest.raises(TypeError, match="cannot save the Point at 'a/0'"):
        fu.save(path, {"a": [dataclasses.make_dataclass("Point", [])()]})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))  # the disk fills up halfway
    try:
        with pytest.raises(OSError, match="left as it was") as error:
            fu.save(path, torch.zeros(500_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert torch.equal(fu.load(path), X)
    assert os.listdir(path.parent) == [path.name]


def test_readers_see_one_whole_file_while_two_writers_race(path):
    def write_and_read(i):
        fu.save(path, torch.full((10_000 * (1 + i % 3),), i))
        return len(fu.load(path).unique())

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(write_and_read, range(60))) == {1}
