"""The record of a run, and the callback."""

import hashlib
import json
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import mean_finder, normal, run_script

X = normal(0, 20, 3).sigmoid()


def test_the_record_holds_what_an_audit_needs():
    def make(lr):
        optimizer = fu.optim.chain(fu.optim.clip_by_value(1), fu.optim.adam(fu.optim.cosine(lr, 50)))
        return vae.algorithm(vae.mlp(3, [4], 2), optimizer, anneal=7)

    options = {"steps": 2, "batch_size": 5, "stop": fu.plateau("loss", "min", tol=0.5), "progress": False}
    record = fu.sweep(make, X, seeds=[9], grid={"lr": [0.1, 0.02]}, **options)[1].record
    assert json.loads(json.dumps(record)) == record
    assert (record["seed"], record["config"]) == (9, {"lr": 0.02, "seed": 9})
    assert record["fingerprints"] == {"data": hashlib.sha256(b"torch.float32(20, 3)" + X.numpy().tobytes()).hexdigest()}
    assert record["shapes"]["decoder/2/weight"] == [4, 3]
    assert "chain(clip_by_value(1), adam(lr=cosine(peak=0.02, steps=50, end=0.0)" in record["algorithm"]
    assert "beta: warmup(rate=1.0, steps=7)" in record["algorithm"]
    assert (record["batch_size"], record["stop"]["tol"], record["compile"]) == (5, 0.5, False)
    assert record["versions"]["torch"] == torch.__version__
    assert record["hardware"]["threads"] == torch.get_num_threads()


def test_hashing_can_be_skipped_but_not_for_a_checkpoint(tmp_path):
    options = {"seeds": 1, "steps": 1, "fingerprint": False, "progress": False}
    assert fu.sweep(mean_finder, X, **options)[0].record["fingerprints"] == {}
    assert list(fu.sweep(mean_finder, X, checkpoint=tmp_path, **options)[0].record["fingerprints"]) == ["data"]


def test_the_record_names_the_script_and_its_commit(tmp_path):
    script = tmp_path / "my experiment.py"
    script.write_text("""
import json, torch, fnunsup as fu
x = torch.ones(2)
print(json.dumps(fu.fit(fu.random.key(7), fu.map_params(lambda p, key, x: p), x, params=x, steps=1).record))
""")

    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in ["init"], ["add", "."], ["commit", "-m", "first"]:
        run(*git, *command)
    script.write_text(script.read_text() + "# edited\n")
    record = json.loads(run(sys.executable, script))
    assert record["seed"] == 7
    assert record["script"] == {"name": script.name, "sha256": hashlib.sha256(script.read_bytes()).hexdigest()}
    assert record["git_commit"] == run(*git, "rev-parse", "HEAD").strip() + "-dirty"


def test_the_callback_gets_every_reading_of_every_live_run_in_step_order():
    calls = []
    options = {"steps": 7, "every": 3, "held_out": X, "progress": False, "callback": lambda *call: calls.append(call)}
    runs = fu.sweep(mean_finder, X, seeds=2, grid={"lr": [1e30, 0.1]}, **options)
    assert [(config["seed"], step) for config, step, _ in calls] == [(0, 3), (1, 3), (0, 6), (1, 6), (0, 7), (1, 7)]
    for name in "loss", "val/loss":
        assert [metrics[name] for *_, metrics in calls[1::2]] == pytest.approx(runs[3].curve(name)[1].tolist())


@pytest.mark.slow
def test_tensorboard_shows_each_run(tmp_path):
    metrics = run_script("log_to_tensorboard.py", tmp_path, "--quick")
    events = EventAccumulator(str(tmp_path / "beta=4" / "seed=1")).Reload().Scalars("val/elbo")
    assert [event.step for event in events] == [10, 20]
    assert events[-1].value == pytest.approx(metrics["beta=4/seed=1"])
