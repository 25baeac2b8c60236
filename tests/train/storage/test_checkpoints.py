import errno
import multiprocessing
import os
import random
import signal
import time

import pytest

import fnunsup as fu
from fnunsup.train.storage import checkpoints
from tests.helpers import assert_equal, mean_finder, normal

X = normal(0, 40, 2)


def sweep(make=mean_finder, data=X, **options):
    return fu.sweep(make, data, **{"seeds": 2, "steps": 7, "batch_size": 8, "every": 3, "progress": False, **options})


def assert_same_runs(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        assert (a.status, a.config, a.record) == (b.status, b.config, b.record)
        assert_equal(*((run.state, run.history, run.evals, run.best_params or ()) for run in (a, b)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


class Crash(Exception):
    pass


def crashing_at(last):
    def callback(config, step, metrics):
        if step == last:
            raise Crash

    return callback


EVERYTHING = {
    "grid": {"lr": [0.7, 300.0, 0.02]},  # runs that converge, diverge and finish
    "static": {"noise": [0.1]},
    "held_out": X[:11],
    "keep_best": ("val/loss", "min"),
    "stop": fu.plateau("val/loss", "min", tol=1e-3, patience=2),
}


@pytest.mark.parametrize("chunk", [None, 4])
def test_resuming_and_extending_give_the_bits_of_one_long_call(chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SEGMENT", 2)
    options = {**EVERYTHING, "chunk": chunk}
    with pytest.raises(Crash):
        sweep(steps=20, checkpoint=tmp_path, callback=crashing_at(3), **options)
    assert {(run.status, len(run.history["loss"])) for run in fu.load(tmp_path)} == {("unfinished", 3)}
    assert_same_runs(sweep(steps=5, checkpoint=tmp_path, **options), sweep(steps=5, **options))
    sweep(steps=13, checkpoint=tmp_path, **options)
    wanted = sweep(steps=20, **options)
    assert {run.status for run in wanted} == {"converged", "diverged", "finished"}
    assert_same_runs(sweep(steps=20, checkpoint=tmp_path, **options), wanted)
    assert_same_runs(fu.load(tmp_path), wanted)
    assert_same_runs(sweep(steps=20, checkpoint=tmp_path, callback=crashing_at(18), **options), wanted)


def test_an_interrupted_extension_is_not_averaged_with_the_shorter_runs(tmp_path):
    def crash(config, step, metrics):
        if config["seed"] == 1:
            raise Crash

    sweep(seeds=3, chunk=1, steps=3, checkpoint=tmp_path)
    with pytest.raises(Crash):
        sweep(seeds=3, chunk=1, steps=9, checkpoint=tmp_path, callback=crash)
    runs = fu.load(tmp_path)
    assert [run.status for run in runs] == ["finished", "unfinished", "unfinished"]
    assert runs.summary("loss")["mean"][0] == runs[0].final("loss")


def test_a_compiled_sweep_resumes(tmp_path):
    options = {"grid": {"lr": [0.7, 300.0, 0.02]}, "stop": fu.plateau("loss", "min", tol=0.01), "compile": True}
    sweep(steps=10, checkpoint=tmp_path, **options)
    assert_same_runs(sweep(steps=20, checkpoint=tmp_path, **options), sweep(steps=20, **options))


def test_fit_resumes_a_model(tmp_path):
    def fit(steps, **options):
        algorithm = fu.models.vae.algorithm(fu.models.vae.mlp(2, [4], 2, dropout_rate=0.1), fu.optim.adam(), anneal=4)
        return fu.fit(
            fu.random.key(3), algorithm, X.sigmoid(), steps=steps, held_out=X.sigmoid(), progress=False, **options
        )

    fit(2, checkpoint=str(tmp_path))
    assert_same_runs([fit(6, checkpoint=tmp_path)], [fit(6)])


def experiment(lr=0.1, power=2, target=X[0], width=2, spread=1.0, offset=0):
    def make(scale):
        def loss(params, key, x):
            return (scale * (x + target - params[:2]) ** power).sum(1), {}

        def evaluate(params, key, x):
            return {"gap": x[:, 0] - params[0] + offset}

        return fu.descend(
            loss, lambda key, x: spread * fu.random.normal(key, width), fu.optim.adam(lr), evaluate=evaluate
        )

    return make


CALL = {"make": experiment(), "grid": {"scale": [1.0, 2.0]}, "held_out": X[:5]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    sweep(checkpoint=folder, **CALL)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": X.flip(0)}, "- data: was"),
        ({"held_out": X[:6]}, "- held_out: was"),
        ({"grid": None, "static": {"scale": [1.0]}}, "- names in `grid`: was .'scale'., is now .."),
        ({"batch_size": 9}, "- batch_size: was 8, is now 9"),
        ({"every": 2}, "- every: was 3, is now 2"),
        ({"compile": True}, "- compile: was False, is now True"),
        ({"chunk": 2}, "- chunk: is now 2, but 4 of the saved runs train together"),
        ({"stop": fu.plateau("loss", "min", tol=0)}, "- stop: was None"),
        ({"make": experiment(width=3)}, r"- model shapes: was .*\[2\].*is now .*\[3\]"),
        ({"make": experiment(lr=0.2)}, r"(?s)lr=0.1.*lr=0.2.*- the training step"),
        ({"make": experiment(power=4)}, r"- the training step .*pow.*, 2\)`, is now .*pow.*, 4\)"),
        ({"make": experiment(target=X[1])}, "- the tensors that the training step closes over"),
        ({"make": experiment(spread=2.0)}, "- starting params"),
        ({"make": experiment(offset=1)}, "- the evaluation"),
        ({"steps": 6}, "`steps` is 6, but `checkpoint` has reached step 7"),
    ],
)
def test_a_different_call_is_refused_with_what_differs(change, message, saved):
    before = contents(saved)
    with pytest.raises(ValueError, match=message):
        sweep(checkpoint=saved, **{**CALL, **change})
    assert contents(saved) == before


def test_new_function_objects_and_equal_arrays_are_the_same_call(saved):
    make = experiment(target=X[0].clone())
    call = {**CALL, "make": lambda scale: make(scale), "data": X.numpy().copy()}
    assert_same_runs(sweep(checkpoint=saved, callback=crashing_at(3), **call), sweep(**CALL))


def test_a_step_that_cannot_be_traced_is_refused(tmp_path):
    algorithm = fu.map_params(lambda p, key, x: p + x.sum().item())
    with pytest.raises(ValueError, match="`checkpoint` trace the step"):
        fu.fit(fu.random.key(0), algorithm, X, params=X[0], steps=1, checkpoint=tmp_path)


def test_a_second_writer_is_refused_and_the_first_goes_on(tmp_path):
    def second_writer(config, step, metrics):
        with pytest.raises(RuntimeError, match="in use by another run"):
            sweep(seeds=1, checkpoint=tmp_path)

    sweep(seeds=1, steps=4, checkpoint=tmp_path, callback=second_writer)
    assert_same_runs(sweep(seeds=1, checkpoint=tmp_path), sweep(seeds=1))


def test_a_full_disk_loses_only_the_last_interval(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match="No space left"):
        sweep(checkpoint=tmp_path, callback=lambda *_: monkeypatch.setattr(os, "fsync", full))
    monkeypatch.undo()
    assert len(fu.load(tmp_path)[0].history["loss"]) == 3
    assert_same_runs(sweep(checkpoint=tmp_path), sweep())


@pytest.mark.parametrize("name", ["call.safetensors", "cohort-0-0-2.safetensors"])
def test_a_truncated_file_is_named_and_nothing_is_overwritten(name, tmp_path):
    sweep(checkpoint=tmp_path)
    os.truncate(tmp_path / name, 300)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        sweep(checkpoint=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(number, error, tmp_path):
    def usual(number, frame):
        raise error

    def interrupt(config, step, metrics):
        if step == 3:
            signal.raise_signal(number)

    before = signal.signal(number, usual)
    try:
        with pytest.raises(error):
            sweep(seeds=1, checkpoint=tmp_path, save_every=1000, callback=interrupt)
        assert signal.getsignal(number) is usual
    finally:
        signal.signal(number, before)
    assert len(fu.load(tmp_path)[0].history["loss"]) == 3
    assert_same_runs(sweep(seeds=1, checkpoint=tmp_path), sweep(seeds=1))


def train_until_killed(folder, reported):
    def report(config, step, metrics):
        reported.value = step

    checkpoints._SEGMENT = 16
    sweep(steps=10**5, checkpoint=folder, callback=report)


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_at_most_an_interval(tmp_path, monkeypatch):
    context, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["torch._dynamo", __name__])
    reported = context.RawValue("i", 0)
    for number in [signal.SIGKILL] * 20 + [signal.SIGTERM]:
        before, child = reported.value, context.Process(target=train_until_killed, args=(tmp_path, reported))
        child.start()
        while reported.value == before and child.is_alive():
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.1))
        os.kill(child.pid, number)
        child.join()
        assert child.exitcode == -number
        assert len(fu.load(tmp_path)[0].history["loss"]) >= reported.value > before
    monkeypatch.setattr(checkpoints, "_SEGMENT", 16)
    steps = reported.value + 10
    assert_same_runs(sweep(steps=steps, checkpoint=tmp_path), sweep(steps=steps))
    assert not list(tmp_path.glob(".*"))
