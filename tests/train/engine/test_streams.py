"""Data that is not one array: a `Dataset` against the same rows in a tensor, and streams against a loop by hand."""

import itertools
import multiprocessing
import os
import random
import tracemalloc
from collections import UserDict, UserList

import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info

import fnunsup as fu
from fnunsup.models import simclr
from fnunsup.train.engine import batches, datasets, streams
from tests.helpers import assert_close, assert_equal, mean_finder, normal
from tests.train.storage.test_checkpoints import Crash, assert_same_runs, contents, crashing_at

X = normal(0, 43, 2)
pytestmark = pytest.mark.filterwarnings("ignore:batches of other shapes")


class Rows(Dataset):
    def __init__(self, read=lambda i: X[i], count=43):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return self.read(i)


def sweep(data, make=mean_finder, **options):
    return fu.sweep(make, data, **{"seeds": 2, "steps": 12, "progress": False, **options})


def outcome(runs):
    return [(run.state, run.history, run.evals) for run in runs]


def by_hand(stream, steps, seed=0, lr=0.1):
    """The mean that `mean_finder` reaches on the first batches of a stream."""
    mean = fu.fit(fu.random.key(seed), mean_finder(0.0), X, steps=1, progress=False).params["mean"]
    for batch in itertools.islice(stream, steps):
        mean = mean + lr * (batch.mean(0) - mean)
    return mean


def noise(count=None):
    return (normal(i, 8, 2) for i in itertools.islice(itertools.count(), count))


@pytest.fixture
def little_room(monkeypatch):
    for module in batches, datasets, streams:
        monkeypatch.setattr(module, "HELD_BYTES", 300)
    monkeypatch.setattr(datasets, "_TASK", 20)


@pytest.mark.parametrize("room", ["kept", "little_room"])
@pytest.mark.parametrize("options", [{"workers": 0, "steps": 45}, {"compile": True}], ids=["replayed", "compiled"])
def test_a_dataset_gives_each_seed_the_batches_of_a_tensor(room, options, request, uncompiled):
    if room != "kept":
        request.getfixturevalue(room)
    options = options | {"batch_size": 8, "grid": {"lr": [0.1, 1e12]}, "every": 5}
    runs, wanted = sweep(Rows(), held_out=Rows(), **options), sweep(X, held_out=X, **options)
    assert_equal([run.state for run in runs], [run.state for run in wanted])
    assert_close(outcome(runs), outcome(wanted))
    assert runs[0].record["data_shapes"]["data"] == [43, 2] and not runs[0].record["shared_batches"]


def test_rows_may_be_trees_with_lists_and_numbers_and_differ_by_run():
    def make():
        return fu.map_params(lambda params, key, batch: params + (batch["x"][0] * batch["n"][:, None]).sum())

    rows, options = Rows(lambda i: {"x": (X[i].tolist(),), "n": i}), {"params": X[0, 0], "batch_size": 4, "workers": 0}
    whole = {"x": (X,), "n": torch.arange(43)}
    runs = sweep(lambda config: Subset(rows, range(config["seed"], 43)), make, **options)
    assert_equal(outcome(runs), outcome(sweep(lambda c: fu.tree.take(whole, slice(c["seed"], 43)), make, **options)))
    assert_equal(outcome(sweep(Rows())), outcome(sweep(X)))  # without `batch_size`


def test_workers_read_only_what_is_needed_and_one_that_dies_loses_no_runs():
    def make():
        return fu.map_params(lambda params, key, in_worker: params + in_worker.sum())

    options = {"params": torch.zeros(()), "batch_size": 128, "workers": 1}
    huge = Rows(lambda i: float(get_worker_info() is not None), 10**12)
    assert [float(run.params) for run in sweep(huge, make, steps=3, **options)] == [3 * 128] * 2
    reads, children = itertools.count(), set(multiprocessing.active_children())
    dying = Rows(lambda i: os._exit(1) if get_worker_info() and next(reads) == 3000 else 1.0, 10**12)
    with pytest.raises((RuntimeError, OSError, EOFError), match="worker") as caught:
        sweep(dying, make, steps=100, **options)
    assert [(run.status, float(run.params)) for run in caught.value.runs] == [
        ("unfinished", 128.0 * run.record["steps_taken"]) for run in caught.value.runs
    ]
    assert len(caught.value.runs) == 2
    assert not set(multiprocessing.active_children()) - children


def test_random_transforms_are_new_at_each_step_and_resume_exactly(tmp_path):
    rows = Rows(lambda i: X[i] + torch.rand(2) + random.random() + np.float32(np.random.rand()), 8)
    options, state = {"batch_size": 8, "every": 3, "make": lambda: mean_finder(1.0)}, torch.get_rng_state()
    wanted = sweep(rows, workers=0, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert len({*wanted[0].history["loss"].tolist(), *wanted[1].history["loss"].tolist()}) == 24
    with pytest.raises(Crash):
        sweep(rows, workers=0, checkpoint=tmp_path, callback=crashing_at(6), **options)
    assert_same_runs(sweep(rows, workers=1, checkpoint=tmp_path, **options), wanted)
    assert_close(outcome(sweep(rows, workers=0, **options | {"seeds": [1]})), outcome(wanted[1:]))


@pytest.mark.parametrize("compile", [False, True])
def test_all_runs_share_a_stream_that_is_read_once(compile, uncompiled, little_room):
    stream = noise()
    runs = sweep(stream, static={"lr": [0.1, 0.3]}, chunk=1, steps=40, compile=compile)
    assert_close([run.params["mean"] for run in runs], [by_hand(noise(), 40, **run.config) for run in runs])
    assert_equal(next(stream), normal(40, 8, 2))
    assert all(run.record["shared_batches"] and run.record["batch_size"] == 8 for run in runs)


def test_a_stream_that_reuses_its_buffer_is_replayed_right():
    def reusing():
        buffer = torch.empty(8, 2)
        for batch in noise():
            yield buffer.copy_(batch)

    run = fu.fit(fu.random.key(0), mean_finder(), reusing(), held_out=X, steps=150, every=30, progress=False)
    assert_close(run.params["mean"], by_hand(noise(), 150))


def test_a_loader_starts_again_and_its_short_last_batch_is_filled_up():
    epoch = [*X[:40].split(8), X[35:]]
    runs = sweep(DataLoader(X, 8), held_out=DataLoader(X, 5), steps=14)
    assert_close(runs[0].params["mean"], by_hand(itertools.cycle(epoch), 14))
    assert_close(runs[0].final("val/loss"), 0.5 * float((X - runs[0].params["mean"]).square().sum(1).mean()))


def test_batches_may_differ_in_shape_and_be_any_mapping(uncompiled):
    def padded(count):
        return (UserDict(x=normal(i, 4 + i % 2, 3 + i % 3)) for i in range(count))

    def step(key, state, batch):
        return fu.State(state.params + batch["x"].sum(), ()), {"loss": batch["x"].sum()}

    def evaluate(params, key, batch):
        return {"sum": batch["x"].sum(1)}

    algorithm = fu.Algorithm(lambda key, data, params: fu.State(torch.zeros(()), ()), step, evaluate)
    (run,) = sweep(padded(13), lambda: algorithm, seeds=1, held_out=padded(4), compile=True)
    assert_close(run.history["loss"], torch.stack([batch["x"].sum() for batch in padded(12)]))
    assert_close(run.final("val/sum"), float(torch.cat([batch["x"].sum(1) for batch in padded(4)]).mean()))


def test_tables_are_matched_by_column():
    tables = (pandas.DataFrame(x.numpy(), columns=["a", "b"]).iloc[:, :: (-1) ** i] for i, x in enumerate(noise()))
    assert_close(sweep(tables)[0].params["mean"], by_hand(noise(), 12))


def test_a_shuffled_loader_resumes_and_grows_exactly_and_another_stream_is_refused(tmp_path):
    def loader(x=X):
        return DataLoader(x, 8, shuffle=True)

    options = {"every": 3, "grid": {"lr": [0.1, 0.2, 0.3]}, "stop": fu.halving("loss", "min", after=4)}
    with pytest.raises(Crash):
        sweep(loader(), checkpoint=tmp_path, callback=crashing_at(9), **options)
    torch.rand(1)
    assert_same_runs(sweep(loader(), checkpoint=tmp_path, **options), sweep(loader(), **options))
    grown = options | {"seeds": 3, "steps": 15}
    assert_close(outcome(sweep(loader(), checkpoint=tmp_path, **grown)), outcome(sweep(loader(), **grown)))


@pytest.mark.parametrize("steps", [6, 12])
def test_a_stream_that_differs_anywhere_does_not_resume(steps, tmp_path):
    sweep(noise(), steps=6, checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="the first 6 batches of `data` are not those"):
        sweep((x + (i == 4) for i, x in enumerate(noise())), steps=steps, checkpoint=tmp_path)
    assert contents(tmp_path) == before


def failing():
    yield from noise(30)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (lambda: noise(30), "`data` ended after 30 batches"),
        (failing, "(?s)the disk is gone.*batch 30 of `data`"),
        (lambda: itertools.chain(noise(30), [X[:8] / 0], noise()), "batch 30 of `data` has NaN"),
        (lambda: itertools.chain(noise(30), [X[:8].long()]), "has torch.int64.8, 2., but the first had"),
        (lambda: itertools.chain(noise(30), [{"x": X[:8]}]), "but the first had"),
        (lambda: itertools.chain(noise(30), [None]), "not None"),
        (lambda: itertools.chain(noise(30), [normal(0, 8, 3)]), "Batch 30 of `data` has other shapes"),
    ],
)
def test_a_stream_that_goes_wrong_keeps_the_runs(stream, message, uncompiled):
    with pytest.raises(Exception, match=message) as caught:
        sweep(stream(), steps=50, compile=True)
    assert [(run.status, run.record["steps_taken"]) for run in caught.value.runs] == [("unfinished", 30)] * 2
    assert_close(caught.value.runs[1].params["mean"], by_hand(noise(), 30, seed=1))


def test_memory_does_not_grow_with_a_stream(little_room):
    class Long(IterableDataset):
        def __iter__(self):
            return (np.ones((8, 2 + i % 2), np.float32) for i in range(1000))

    stream = streams.Stream(Long(), hashed=True)
    stream.start(torch.ones(8, 2), {})
    tracemalloc.start()
    sizes = []
    for step in range(400):
        stream.take(step, 1, torch.zeros(1), range)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[100] < 300 * 64  # less than a batch for each step


def test_a_sequence_of_rows_is_a_dataset():
    """A column of a Hugging Face data set is one."""
    assert_equal(outcome(sweep(UserList(X.tolist()), batch_size=5, workers=0)), outcome(sweep(X, batch_size=5)))


def test_labels_do_not_become_groups_unasked():
    def make():
        model = simclr.with_head(fu.nn.linear(2, 2), 2, hidden=2, width=2)
        return simclr.algorithm(model, fu.optim.sgd(0.1), fu.data.augment.jitter(0.1))

    labelled = TensorDataset(X, torch.arange(43) % 3)
    for data, size in (labelled, 8), (Subset(labelled, range(40)), 8), (DataLoader(labelled, 8), None):
        with pytest.raises(TypeError, match=r"(?s)not this list.*To train on x alone"):
            sweep(data, make, batch_size=size)
    asked = DataLoader(labelled, 8, collate_fn=lambda rows: tuple(torch.utils.data.default_collate(rows)))
    assert [run.status for run in sweep(asked, make, steps=2)] == ["finished"] * 2


def test_a_tensor_dataset_is_its_tensors():
    algorithm = fu.map_params(lambda params, key, batch: params + batch[0].T @ batch[1])
    options = {"make": lambda: algorithm, "params": torch.zeros(2, 2), "batch_size": 5}
    assert_equal(outcome(sweep(TensorDataset(X, X + 1), **options)), outcome(sweep((X, X + 1), **options)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": DataLoader(X, 8), "batch_size": 8}, "DataLoader, which gives whole batches"),
        (dict.fromkeys(["data", "held_out"], DataLoader(X, 8, num_workers=1, persistent_workers=True)), "share one"),
        ({"data": noise(0)}, "`data` gave no batch"),
        ({"data": lambda config: noise()}, "all runs share one stream"),
        ({"data": X, "held_out": noise()}, "`held_out` is an iterator"),
        ({"data": Rows(count=0)}, "`data` is empty"),
        ({"data": Rows(), "batch_size": 50}, "the data has 43 rows"),
        ({"data": Rows(lambda i: (X[i], "a shirt"))}, r"row\[1\] must be .* not a str"),
        ({"data": Rows(lambda i: torch.ones(i + 1))}, "the rows differ in shape"),
        ({"data": Rows(lambda i: X[i] / (i != 7))}, "row 7 of `data`"),
    ],
)
def test_bad_input_is_refused(options, message, little_room):
    with pytest.raises((ValueError, TypeError), match=message):
        sweep(**options)
