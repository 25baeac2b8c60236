"""Files with a right checksum and wrong contents get an error that names them, at once."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch

import fnunsup as fu
from fnunsup.train.storage import files
from tests.helpers import mean_finder, normal

TENSORS = {"x": torch.zeros(2, 50_000), "empty": torch.empty(10**12, 0)}


def forge(path, content, tensors=TENSORS, version="2"):
    header = {"fnunsup_format": version, "content": content, "sha256": files._checksum(content, tensors)}
    safetensors.torch.save_file(tensors, path, header)


def tree(value, kind="tree"):
    return json.dumps({"kind": kind, "value": value})


def long(length, entries, which):
    return {"long": ["list", length, {"column": [entries, which]}]}


CONTENTS = {
    "no JSON": "{",
    "no object": "[]",
    "no value": '{"kind": "tree"}',
    "unknown kind": tree(1, "shrub"),
    "a run without fields": tree({"dict": []}, "run"),
    "endless runs": tree({"range": [0, 10**12, 1]}, "runs"),
    "deep JSON": tree("@").replace('"@"', "[" * 100_000 + "]" * 100_000),
    "deep tuples": tree("@").replace('"@"', '{"tuple":[' * 900 + "]}" * 900),  # Inductor raises the limit
    "a number of many digits": tree("@").replace('"@"', "9" * 100_000),
    "unknown entry": tree({"pickle": "x"}),
    "missing tensor": tree({"tensor": "y"}),
    "one tensor many times": tree([{"tensor": "x"}] * 10_000),
    "a list for a key": tree({"dict": [[[], 1]]}),
    "a huge count": tree(long(10**12, [0], [0, 0])),
    "a huge count without a column": tree({"long": ["list", 10**12, None]}),
    "a missing entry": tree(long(2, [0], [0, 1])),
    "a negative entry": tree(long(2, [0, 1], [0, -1])),
    "too few rows": tree(long(3, [{"tensor": "x"}], [0, 0, 0])),
    "endless empty rows": tree(long(2, [{"tensor": "empty"}], [0, 0])),
    "an array of pointers": tree({"array": ["x", "|O"]}),
    "a scalar pointer": tree({"scalar": ["|O", "00" * 8]}),
    "a function for a dtype": tree({"dtype": "load"}),
}


@pytest.mark.parametrize("version", "12")
@pytest.mark.parametrize("name", CONTENTS)
def test_wrong_contents_are_refused(name, version, tmp_path):
    forge(tmp_path / "forged", CONTENTS[name], version=version)
    with pytest.raises(ValueError, match=r"forged is damaged: .{1,300}$"):
        fu.load(tmp_path / "forged")


@pytest.mark.parametrize(
    "index",
    [
        [["x", "float32", [10**12], 0]],
        [["x", "float32", [4], 0], ["y", "float32", [4], 0]],
        [["x", "float32", [4], -16]],
        [["x", "float32", [-1], 0]],
        [["x", "Tensor", [4], 0]],
        [["x", "qint8", [4], 0]],
    ],
)
def test_a_wrong_index_is_refused(index, tmp_path):
    texts = {"content": tree({"tensor": "x"}), "index": json.dumps(index), "data": "0" * 32}
    forge(tmp_path / "forged", "", {name: torch.tensor(list(text.encode())).byte() for name, text in texts.items()})
    with pytest.raises(ValueError, match="forged is damaged"):
        fu.load(tmp_path / "forged")


def test_a_device_without_an_end_is_refused():
    with pytest.raises(ValueError, match="not a safetensors file"):
        fu.load("/dev/zero")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound")
    fu.sweep(mean_finder, normal(0, 4, 2), seeds=2, steps=1001, every=1001, checkpoint=path, progress=False)
    return path


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "folder")


COHORT, ROWS = "cohort-0-0-2.safetensors", "history-0-0-2-0.safetensors"


def test_a_missing_segment_is_named(folder):
    os.remove(folder / ROWS)
    with pytest.raises(ValueError, match=f"folder is damaged: it lacks the file {ROWS}"):
        fu.load(folder)


@pytest.mark.parametrize(("source", "target"), [(ROWS, COHORT), (COHORT, ROWS), ("call.safetensors", COHORT)])
def test_a_file_of_the_wrong_kind_is_refused(source, target, folder):
    shutil.copy(folder / source, folder / target)
    with pytest.raises(ValueError, match=f"{target} is damaged"):
        fu.load(folder)


@pytest.mark.parametrize(
    "change",
    [
        {"sealed": {"history": 10**12, "evals": 0}},
        {"places": range(10**12)},
        {"configs": range(10**12)},
        {"records": [None, None]},
        {"standing": {}},
        {"tails": []},
    ],
    ids=str,
)
def test_a_cohort_with_wrong_contents_is_refused(change, folder):
    files.write(folder / COHORT, "cohort", files.read(folder / COHORT)[1] | change)
    with pytest.raises(ValueError, match=r"folder.* is damaged"):
        fu.load(folder)


@pytest.mark.parametrize("name", ["status", "steps", "readings", "best_cost"])
def test_a_cohort_with_endless_empty_rows_is_refused(name, folder):
    saved = files.read(folder / COHORT)[1]
    saved["standing"][name] = torch.empty(2, 10**12, 0)
    files.write(folder / COHORT, "cohort", saved)
    with pytest.raises(ValueError, match=f"{COHORT} is damaged"):
        fu.load(folder)


def test_a_cohort_of_many_empty_leaves_for_many_runs_is_refused(folder):
    saved, runs = files.read(folder / COHORT)[1], 2000
    saved["standing"] = fu.tree.take(saved["standing"], torch.zeros(runs, dtype=torch.int64))
    saved["standing"]["best_params"] = {str(i): torch.empty(runs, 0) for i in range(5000)}
    files.write(folder / COHORT, "cohort", saved | {"configs": [{}] * runs})
    with pytest.raises(ValueError, match="do not fit the number of its runs"):
        fu.load(folder)
