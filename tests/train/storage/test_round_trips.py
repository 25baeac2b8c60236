"""Whatever `fu.save` takes comes back as it was, however it is stacked and packed in the file."""

import collections
import dataclasses
import gc
import math
import pickle
import threading
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fnunsup as fu
from fnunsup import _columns
from fnunsup.models import kmeans
from fnunsup.train.backends import turns
from fnunsup.train.storage import codec, files
from tests.helpers import blobs, mean_finder, normal


class Pair(NamedTuple):
    left: Any
    right: Any


def exactly(value):
    """Equal only for values with the same types, order and bits."""
    if isinstance(value, torch.Tensor):
        flat = value.new_empty(value.numel()).copy_(value.flatten())
        return value.dtype, value.shape, flat.view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, fu.Run):
        return exactly(vars(value))
    if isinstance(value, dict | list | tuple | fu.Runs):
        items = value.items() if isinstance(value, dict) else value
        return _columns.declared(value), _columns.names_of(value), [exactly(item) for item in items]
    return type(value), hex(value) if type(value) is int else repr(value)


def tensor(dtype, shape, seed):
    bits = np.random.default_rng(seed).integers(2 if dtype == torch.bool else 256, size=(*shape, dtype.itemsize))
    whole = torch.zeros(math.prod(shape), dtype=dtype)
    whole.view(torch.uint8).copy_(torch.from_numpy(bits).flatten())
    return whole.view(shape).permute(*reversed(range(len(shape)))) if shape else whole[0]


DTYPES = [torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.complex128, torch.uint16, torch.float8_e5m2]
NUMPY_DTYPES = st.sampled_from(["f2", "f8", "u8", "i1", "?", "c16", "M8[ns]", "m8[s]"]).map(np.dtype)
SHAPES = st.lists(st.integers(0, 2), max_size=2).map(tuple)
KEYS = st.sampled_from([0, False, 0.0, -0.0, 1, True, None, "", "a", "a/b", "*", "__metadata__", "\ud800", (1,)])
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.integers(),
    st.text(max_size=3),
    st.sampled_from([range(3), range(0, 3, 2), *DTYPES]),
    st.builds(pow, st.just(-7), st.sampled_from([23, 6001])),
    NUMPY_DTYPES,
    NUMPY_DTYPES.flatmap(arrays.from_dtype),
    arrays.arrays(NUMPY_DTYPES | st.just(np.dtype("U2")), SHAPES),
    st.builds(tensor, st.sampled_from(DTYPES), SHAPES, st.integers(0, 9)),
)


def containers(items):
    lists, dicts, pairs = (
        st.lists(items, max_size=4),
        st.dictionaries(KEYS, items, max_size=4),
        st.builds(Pair, items, items),
    )
    named = st.builds(_columns.named, pairs, st.sampled_from([("a", 1), (1, "a")]))
    return st.one_of(lists, lists.map(tuple), dicts, dicts.map(collections.OrderedDict), pairs, named)


TREES = st.recursive(LEAVES, containers, max_leaves=12)


@settings(max_examples=150)
@given(st.lists(TREES, min_size=1, max_size=4), st.lists(st.integers(0, 3), max_size=6), st.booleans(), st.booleans())
def test_any_tree_comes_back_exactly(trees, repeats, long, packed):
    value = trees + [trees[i % len(trees)] for i in repeats]
    lengths = {"_LONGEST_LIST": 1 if long else 100, "_LONGEST_DICT": 2 if long else 100}
    with mock.patch.multiple(codec, **lengths), mock.patch.object(files, "_LONGEST_CONTENT", 0 if packed else 10**6):
        data = files.to_bytes("tree", value)
    assert exactly(files.from_bytes(data, "the test")[1]) == exactly(value)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def again(value, path):
    fu.save(path, value)
    return fu.load(path)


def header_bytes(path):
    with path.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


@pytest.mark.parametrize(
    "alike",
    [
        [0, 0.0, -0.0, False],
        [{1: "a"}, {True: "a"}, {1.0: "a"}],
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
        [Pair(1, 2), _columns.named(Pair(1, 2), "ab"), _columns.named(Pair(1, 2), "ba"), (1, 2), [1, 2]],
        [torch.ones(2), torch.ones(2).double(), torch.ones(1, 2), np.ones(2, "f4"), torch.tensor([1j, 2]).conj()],
        [range(0), range(1, 1)],
    ],
)
def test_values_that_are_equal_but_not_the_same_stay_apart(alike, path):
    assert exactly(again(alike * 60, path)) == exactly(alike * 60)


@pytest.fixture(scope="module")
def unlike_runs():
    """They differ in shape, length of history, status and settings."""
    options = {"seeds": 1, "grid": {"lr": [0.1, 1e30]}, "keep_best": ("loss", "min"), "progress": False}
    return [run for size in (2, 3) for run in fu.sweep(mean_finder, normal(0, 9, size), steps=size, **options)]


def many(runs, count):
    return fu.Runs(
        dataclasses.replace(run, config=run.config | {"seed": seed}, record=run.record | {"seed": seed})
        for seed in range(count)
        for run in [runs[seed % len(runs)]]
    )


def test_many_runs_take_room_in_proportion_and_none_in_the_header(unlike_runs, path):
    sizes = []
    for count in 5_000, 10_000:
        runs = many(unlike_runs, count)
        loaded = again(runs, path)
        assert len(loaded) == count
        assert exactly(loaded[::101]) == exactly(runs[::101])
        sizes.append(path.stat().st_size / count)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.05)
    assert sizes[1] < 1000
    assert header_bytes(path) < 1000


@pytest.mark.slow
def test_a_hundred_thousand_runs_and_their_checkpoint_open(unlike_runs, path):
    runs = many(unlike_runs, 100_000)
    assert exactly(again(runs, path)[::997]) == exactly(runs[::997])
    who = {"configs": runs.map(lambda run: run.config), "records": runs.map(lambda run: run.record)}
    files.write(path, "cohort", who)
    assert files.read(path) == ("cohort", who)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {f"layer {i}": torch.full((i % 3,), i) for i in range(10_001)},
        lambda: {str(i) * 1000: [torch.tensor(j) for j in range(20)] for i in range(100)},
        lambda: "x" * 2_000_000,
    ],
)
def test_a_large_tree_leaves_the_header_small(make, path):
    assert exactly(again(value := make(), path)) == exactly(value)
    assert header_bytes(path) < 500_000


def test_stacked_tensors_are_named_by_their_paths(unlike_runs, path):
    fu.save(path, many(unlike_runs[:1], 101))
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("*/state/params/mean"), unlike_runs[0].params["mean"].expand(101, 2))


def test_loaded_runs_are_independent(unlike_runs, path):
    original = many(unlike_runs[:1], 500)
    first, *others = again(original, path)
    assert len(pickle.dumps(first)) < 2 * len(pickle.dumps(original[0]))
    assert exactly(again(first, path)) == exactly(original[0])
    assert path.stat().st_size < 5000
    first.params["mean"].zero_()
    first.record["shapes"]["mean"].append(0)
    for mutable in first.record["versions"], first.config, first.history, first.evals:
        mutable["new"] = 1
    assert exactly(others) == exactly(list(original[1:]))


def test_column_names_come_back(path):
    frame = pd.DataFrame(blobs()[0].numpy(), columns=["c", 7, "a"])
    options = {"steps": 2, "keep_best": ("j", "min"), "progress": False}
    runs = fu.sweep(lambda: kmeans.algorithm(3), frame, seeds=2, checkpoint=path.parent / "folder", **options)
    params = runs[0].params
    found = [
        again(params, path),
        again({"nested": [Pair(params, 1)]}, path)["nested"][0].left,
        again(runs[0], path).best_params,
        again(runs, path)[1].params,
        again(many(runs, 200), path)[150].params,
        fu.load(path.parent / "folder")[1].params,
    ]
    assert [(_columns.declared(own), _columns.names_of(own)) for own in found] == [(kmeans.Params, ("c", 7, "a"))] * 6


STATIC = [
    math.nan,
    None,
    (1, (2.5, "a")),
    [np.float32(0.1), np.int64(3)],
    {"weights": torch.arange(3.0)},
    np.array(["a", "bc"]),
    torch.bfloat16,
    np.dtype("float32"),
    10**30,
    range(3),
]


@pytest.mark.parametrize("value", STATIC, ids=str)
def test_a_static_value_comes_back(value, path):
    options = {"seeds": 2, "static": {"choice": [value]}, "steps": 1, "progress": False}
    runs = fu.sweep(lambda choice: mean_finder(), normal(0, 9, 2), **options)
    assert exactly(loaded := again(runs, path)) == exactly(runs)
    assert loaded.summary("loss").runs.tolist() == [2]


def test_a_static_value_that_no_file_holds_is_saved_as_its_label(unlike_runs, path):
    values = [math.sin, "sin", np.array([math.cos]), {1}]
    runs = fu.Runs(dataclasses.replace(unlike_runs[0], config={"choice": value}) for value in values)
    assert again(runs, path).map(lambda run: run.config["choice"]) == ["sin #1", "sin", "[cos]", "{1}"]


def test_what_could_not_be_read_is_not_written(path):
    nested, cycle = 1, []
    for _ in range(99):
        nested = {"a": nested}
    cycle.append(cycle)
    assert again([nested] * 101, path) == [nested] * 101
    for value in [[nested]], cycle:
        with pytest.raises(ValueError, match="contains itself, or is nested more than 100 deep"):
            fu.save(path, value)
    with pytest.raises(TypeError, match="cannot save the Tensor at 'x'; only dense"):
        fu.save(path, {"x": torch.eye(2).to_sparse()})
    assert fu.load(path) == [nested] * 101


def test_the_collector_is_left_as_it_was_found(path):
    entered, leave = threading.Event(), threading.Event()

    def pause():
        with turns.uncollected():
            entered.set()
            leave.wait()

    (other := threading.Thread(target=pause)).start()
    entered.wait()
    with turns.uncollected():
        leave.set()
        other.join()
    with pytest.raises(FileNotFoundError):
        fu.load(path)
    assert gc.isenabled()
    gc.disable()
    try:
        again(1, path)
        assert not gc.isenabled()
    finally:
        gc.enable()
