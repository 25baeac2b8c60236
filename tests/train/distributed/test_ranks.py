"""Jobs of several processes. Starting one takes seconds, so each does many things, which the tests then look at."""

import json
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import fnunsup as fu
from fnunsup.data import augment
from fnunsup.models import gmm, kmeans, simclr, vae
from fnunsup.train.distributed import group
from fnunsup.train.results.run import Run
from tests.helpers import assert_close, assert_equal, blobs, mean_finder, normal
from tests.train.job import calling, finish, job

X = blobs(61, 4)[0].double()
RATES = {"lr": [0.1, 0.02]}


def ablation(steps=12, **options):
    """It has programs of two sizes, data for each run, and runs that converge and diverge."""
    return fu.sweep(
        lambda lr, noise: mean_finder(lr, noise()),
        lambda config: X[config["seed"] :].float(),
        held_out=X[:9].float(),
        seeds=3,
        grid={"lr": [0.9, 0.05, 1e12]},
        static={"noise": [lambda: 0.0, lambda: 1.0]},
        chunk=8,
        steps=steps,
        batch_size=16,
        every=2,
        keep_best=("val/loss", "min"),
        stop=fu.plateau("val/loss", "min", tol=0.01),
        progress=False,
        **options,
    )


def assert_same_runs(runs, expected):
    def facts(run):
        return run.status, run.record["steps_taken"], run.record["config"]

    assert runs.map(facts) == expected.map(facts)
    assert_close(*(own.map(lambda r: (r.state, r.history, r.evals, r.best_params or ())) for own in (runs, expected)))


def sgd(lr):
    return fu.optim.sgd(lr, momentum=0.5)


def contrast(lr):
    float64 = {"dtype": torch.float64}
    encoder = fu.nn.sequential(fu.nn.linear(4, 6, **float64), fu.nn.batch_norm(6, **float64), fu.nn.dropout(0.2))
    return simclr.algorithm(simclr.Model(encoder, fu.nn.linear(6, 3, **float64)), sgd(lr), augment.jitter(0.3))


def variational(lr):
    return vae.algorithm(vae.mlp(4, [8], 2, likelihood="gaussian", dropout_rate=0.1, dtype=torch.float64), sgd(lr / 20))


STRANDED = kmeans.Params(torch.cat([X[:2], X[:2] + 1000]))
SHARED_BATCHES = {
    "k-means": (lambda: kmeans.algorithm(3), {}),
    "k-means with empty clusters": (lambda: kmeans.algorithm(4), {"params": STRANDED}),
    "k-means in batches": (lambda: kmeans.online(3), {"batch_size": 15}),
    "gmm": (lambda: gmm.algorithm(3), {}),
    "gmm in batches": (lambda: gmm.algorithm(2, rate=0.5), {"batch_size": 31}),
    "vae": (variational, {"batch_size": 15, "grid": RATES}),
    "simclr": (contrast, {"batch_size": 15, "grid": RATES}),
}


def on_batches(name, **more):
    make, options = SHARED_BATCHES[name]
    return fu.sweep(make, X, seeds=2, steps=6, held_out=X[:20], progress=False, **options, **more)


def on_source(name, **options):
    """A halving search on a data set or on a stream, whose last batch is short."""
    rows = torch.utils.data.Subset(X, range(len(X)))
    data = {"data": rows, "batch_size": 15} if name == "dataset" else {"data": DataLoader(rows, 15, shuffle=True)}
    search = {"grid": {"lr": [0.01, 0.3, 0.1, 0.03]}, "stop": fu.halving("val/loss", "min", after=2, keep=0.5)}
    options |= {"seeds": 3, "steps": 9, "held_out": DataLoader(X, 20), "workers": 0, "progress": False}
    return fu.sweep(mean_finder, **data, **search, **options)


SOURCES = [(name, distribute) for name in ("dataset", "stream") for distribute in ("runs", "batches")]


def rows_seen():
    seen = []

    def loss(params, key, x):
        seen.append(x.tolist())
        return (x - params).square(), {}

    algorithm = fu.descend(loss, lambda key, x: torch.zeros(()), fu.optim.sgd(0.1))
    options = {"steps": 3, "batch_size": 7, "progress": False, "distribute": "batches"}
    run = fu.fit(fu.random.key(0), algorithm, torch.arange(20.0), **options)
    return seen[-3:], float(run.params)


def fails_on_rank_one(config, step, metrics):
    if fu.rank() == 1:
        raise KeyError("planted")


def refusals():
    own_rows = fu.map_params(lambda params, key, x: {"mean": x.mean(0)})
    whole = fu.descend(lambda p, key, x: ((x - p).square().mean(), {}), lambda key, x: x[0], fu.optim.sgd(0.1))
    coupled = fu.descend(lambda p, key, x: ((x - x.mean(0) - p).square().sum(1), {}), lambda key, x: x[0], sgd(0.1))
    batches = {"steps": 2, "distribute": "batches", "progress": False}
    calls = {
        "own rows": lambda: fu.fit(fu.random.key(0), own_rows, X, params={"mean": X[0]}, **batches),
        "scalar": lambda: fu.fit(fu.random.key(0), whole, X, **batches),
        "coupled": lambda: fu.fit(fu.random.key(0), coupled, X, **batches),
        "other data": lambda: fu.sweep(mean_finder, X + fu.rank(), seeds=2, steps=2, progress=False),
        "callback": lambda: ablation(callback=fails_on_rank_one, timeout=60),
    }
    messages = {}
    for name, call in calls.items():
        with pytest.raises((ValueError, KeyError, fu.RankError)) as caught:
            call()
        messages[name] = str(caught.value)
    return messages


def message(rank):
    """Rank 1's is sent in several parts."""
    return {rank: [range(rank, 3), (None, "é")], "state": fu.State(normal(rank, 1 + 5000 * rank), ())}


def exchanged():
    with mock.patch.object(group, "_PART_BYTES", 4096), group.joined(True, 60) as ranks:
        return ranks.exchange(message(fu.rank()))


def forbid_pickles():
    def audit(event, arguments):
        assert event != "pickle.find_class", arguments

    sys.addaudithook(audit)


def two_ranks(folder):
    own, seeds = Path(folder) / str(fu.rank()), []
    forbid_pickles()
    fu.save(own / "exchanged", exchanged())
    with pytest.raises(AssertionError, match="range"):
        pickle.loads(pickle.dumps(range(3)))

    def note(config, step, metrics):
        seeds.append(config["seed"])
        fu.sweep(mean_finder, X, seeds=1 + fu.rank(), steps=1, progress=False)  # this rank's alone

    fu.sweep(mean_finder, X, seeds=4, steps=1, progress=False, callback=note)
    if fu.rank() == 0:
        kmeans.fit(fu.random.key(0), X, 3)  # so are restarts
    messages = refusals()
    fu.save(own / "ablation", ablation())
    ablation(checkpoint=Path(folder) / "from one")
    ablation(steps=5, checkpoint=Path(folder) / "from two")
    for name in SHARED_BATCHES:
        fu.save(own / name, on_batches(name, distribute="batches"))
    on_batches("vae", distribute="batches", checkpoint=Path(folder) / "batches")
    for name, distribute in SOURCES:
        fu.save(own / f"{name} {distribute}", on_source(name, distribute=distribute))
    on_source("stream", checkpoint=Path(folder) / "search")
    (own / "facts.json").write_text(json.dumps({"seeds": seeds, "rows": rows_seen(), **messages}))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    ablation(steps=5, checkpoint=folder / "from one")
    finish(2, two_ranks, folder)
    return folder


def facts(done, name):
    return [json.loads((done / rank / "facts.json").read_text())[name] for rank in "01"]


# One test, so that parallel workers do not each start the job.
def test_a_job_of_two_ranks(done, subtests):
    alone = ablation()
    assert {run.status for run in alone} == {"finished", "converged", "diverged"}

    with subtests.test("each rank trains its share, and all get every run"):
        assert facts(done, "seeds") == [[0, 1], [2, 3]]
        for rank in "01":
            assert_same_runs(fu.load(done / rank / "ablation"), alone)

    with subtests.test("values of any size travel without pickles"):
        for rank in "01":
            for received, sent in zip(fu.load(done / rank / "exchanged"), map(message, range(2)), strict=True):
                assert_equal(received.pop("state"), sent.pop("state"))
                assert received == sent

    with subtests.test("a checkpoint resumes with another number of ranks"):
        assert_same_runs(fu.load(done / "from one"), alone)
        assert_same_runs(ablation(checkpoint=done / "from two"), alone)
        assert_same_runs(on_batches("vae", checkpoint=done / "batches"), on_batches("vae"))

    with subtests.test("a rank sees only its slice of each batch"):
        (first, mean), (second, other_mean) = facts(done, "rows")
        batches, expected = rows_seen()
        assert [len(rows) for rows in first] == [3, 3, 3]
        assert [a + b for a, b in zip(first, second, strict=True)] == batches
        assert mean == other_mean == pytest.approx(expected)

    for name in SHARED_BATCHES:
        with subtests.test(f"{name} on two ranks equals one process"):
            both = [fu.load(done / rank / name) for rank in "01"]
            first, second, expected = (own.map(outcome) for own in (*both, on_batches(name)))
            assert_equal(first, second)
            assert_close(first, expected, rtol=1e-7, atol=1e-9)

    with subtests.test("halving ranks the settings of all ranks, on a data set and on a stream"):
        searches = {name: on_source(name) for name in ("dataset", "stream")}
        assert [run.status for run in searches["stream"]].count("pruned") == 9
        for name, distribute in SOURCES:
            assert_same_runs(fu.load(done / "1" / f"{name} {distribute}"), searches[name])
        assert_same_runs(fu.load(done / "search"), searches["stream"])

    with subtests.test("what cannot be shared is refused"):
        assert all("disagree on ['params/mean']" in message for message in facts(done, "own rows"))
        assert all("a loss of the whole batch" in message for message in facts(done, "scalar"))
        assert all("so it couples rows" in message for message in facts(done, "coupled"))
        assert all("another call than rank 0" in message for message in facts(done, "other data"))
        assert facts(done, "callback") == ["rank 1 failed with KeyError: 'planted'", "'planted'"]


def outcome(run: Run):
    assert run.status == "finished"
    return run.state, run.history, run.evals


def long_job(folder, distribute, **options):
    options = {"steps": 40, "every": 5, "batch_size": 8, "progress": False, "distribute": distribute, **options}
    return fu.sweep(mean_finder, normal(0, 30, 2), seeds=4, checkpoint=folder, **options)


def loses_a_rank(folder, distribute, signal_name):
    def strike(config, step, metrics):
        if step == 20 and fu.rank() == 0:
            os.kill(os.getpid(), getattr(signal, signal_name))

    long_job(None, distribute)  # both ranks are under way before the short timeout applies
    started = time.monotonic()
    with pytest.raises(fu.RankError, match=r"has died, or has been silent for `timeout`=5 s"):
        long_job(folder, distribute, callback=strike, timeout=5)
    print("noticed after", time.monotonic() - started, flush=True)
    os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize("distribute", ["runs", "batches"])
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP"])
def test_a_lost_rank_ends_the_job_and_a_restart_loses_one_interval(distribute, signal_name, tmp_path):
    with job(2, *calling(loses_a_rank, tmp_path, distribute, signal_name)) as (_, survivor):
        output = survivor.communicate(timeout=300)[0]
    assert "noticed after" in output, output
    assert min(fu.load(tmp_path).map(lambda run: run.record["steps_taken"])) == 20
    assert_same_runs(long_job(tmp_path, None), long_job(None, None))


def start_again():
    """As after a restart by torchrun: new addresses, the old store, and either rank the later one."""
    for late in None, 0, 1:
        time.sleep(0.5 * (fu.rank() == late))
        assert len(fu.sweep(mean_finder, X.float(), seeds=2, steps=1, timeout=30, progress=False)) == 2
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_a_job_starts_again_on_the_same_store():
    finish(2, start_again)


def test_options_are_checked():
    with pytest.raises(ValueError, match="`distribute` must be one of"):
        ablation(distribute="data")
    with pytest.raises(ValueError, match="leave out `compile`"):
        ablation(distribute="batches", compile=True)
