import json
import struct
from typing import NamedTuple

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fnunsup as fu
from tests.helpers import mean_finder, normal

X = normal(0, 12, 2)


def sweep(callback, steps=4, **options):
    grid = {"lr": [0.1, 0.25]}
    return fu.sweep(
        mean_finder, X, seeds=2, grid=grid, steps=steps, every=2, callback=callback, progress=False, **options
    )


def scalars(folder):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars("loss")]


def curve(run):
    return [(step, pytest.approx(value)) for step, value in zip(*(x.tolist() for x in run.curve("loss")), strict=True)]


def test_tensorboard_continues_a_resumed_sweep_and_replaces_repeated_steps(tmp_path):
    for steps in 4, 8:
        runs = sweep(fu.callbacks.tensorboard(tmp_path), steps, checkpoint=tmp_path / "checkpoint")
    for run in runs:
        assert scalars(tmp_path / "lr={lr}/seed={seed}".format(**run.config)) == curve(run)
    fu.callbacks.tensorboard(tmp_path)(runs[0].config, 6, {"loss": 7.0})
    assert scalars(tmp_path / "lr=0.1/seed=0") == [*curve(runs[0])[:2], (6, 7.0)]


def test_tensorboard_keeps_many_and_awkward_configs_apart_and_no_file_open(tmp_path):
    values = [*range(300), "../a", "x" * 300, "x" * 301, lambda: 1, lambda: 2, 0.123456789, 0.123456788, [1, 2]]
    log, before = fu.callbacks.tensorboard(tmp_path / "logs"), len(psutil.Process().open_files())
    for step in 1, 2:
        for i, value in enumerate(values):
            log({"v": value, "seed": 0}, step, {"loss": float(i)})
    assert len(psutil.Process().open_files()) <= before
    logged = sorted(scalars(folder) for folder in tmp_path.glob("logs/*/seed=0*"))
    assert logged == [[(1, i), (2, i)] for i in range(len(values))]


class Logged(NamedTuple):
    id: str
    name: str
    config: dict
    rows: list
    exit_code: int


def offline_runs(folder):
    """What wandb would upload. Its file is a header and then records, each after a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        data, at, records = path.read_bytes(), 7, {}
        while at < len(data):
            _, length, _ = struct.unpack_from("<IHB", data, at)
            record, at = Record.FromString(data[at + 7 : at + 7 + length]), at + 7 + length
            records.setdefault(kind := record.WhichOneof("record_type"), []).append(getattr(record, kind))
        run, (end,) = records["run"][0], records["exit"]
        config = {name: value for name, value in values(run.config.update).items() if name != "_wandb"}
        rows = [(row["_step"], row["loss"]) for row in (values(own.item) for own in records["history"])]
        yield Logged(run.run_id, run.display_name, config, rows, end.exit_code)


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    import wandb

    for name in "DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    yield wandb
    wandb.teardown()


@pytest.mark.slow
def test_wandb_gets_a_finished_run_for_each_config_with_few_open_at_once(wandb, tmp_path):
    with fu.callbacks.wandb("test", mode="offline", live=2, config={"data": "blobs"}) as log:
        runs = sweep(log)
        assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2
    wandb.teardown()
    logged = {own.name: own for own in offline_runs(tmp_path)}
    assert len(logged) == len({own.id for own in logged.values()}) == 4
    for run in runs:
        own = logged["lr={lr}, seed={seed}".format(**run.config)]
        assert own[2:] == (run.config | {"data": "blobs"}, curve(run), 0)


@pytest.mark.slow
def test_wandb_closes_after_an_error_and_only_a_resumed_sweep_shares_its_runs(wandb, tmp_path):
    def logged(folder, steps, **options):
        (tmp_path / folder).mkdir()
        callback = fu.callbacks.wandb("test", group="a", mode="offline", dir=tmp_path / folder, **options)
        with pytest.raises(KeyboardInterrupt), callback as log:
            for step in steps:
                log({"seed": 0}, step, {"loss": 1.0})
            raise KeyboardInterrupt
        wandb.teardown()
        return list(offline_runs(tmp_path / folder))

    (first,), (second,) = logged("1", [2, 4], resume=True), logged("2", [6, 6, 8], resume=True)
    assert (first.id, first.exit_code, second.rows) == (second.id, 1, [(6, 1), (8, 1)])
    assert len({own.id for own in [first, *logged("3", [2, 2])]}) == 3


@pytest.mark.slow
def test_wandb_refuses_what_would_merge_runs():
    for options, message in ({"resume": True}, "`group`"), ({"id": "a"}, "`id` is set"), ({"live": 0}, "`live`"):
        with pytest.raises(ValueError, match=message):
            fu.callbacks.wandb("test", **options)
