"""A checkpoint folder grows: a call trains only what it lacks, and gives what it would have given without it."""

import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_close, mean_finder
from tests.train.storage.test_checkpoints import (
    CALL,
    Crash,
    X,
    contents,
    crashing_at,
    experiment,
    sweep,
)


def trained_by(**options):
    """The runs, and the steps at which each was evaluated while it trained."""
    seen = {}
    runs = sweep(callback=lambda config, step, _: seen.setdefault(tuple(config.values()), []).append(step), **options)
    return runs, seen


def assert_alike(got, wanted):
    assert [(run.config, run.status) for run in got] == [(run.config, run.status) for run in wanted]
    assert_close(*([(run.state, run.history, run.evals) for run in runs] for runs in (got, wanted)))


FIRST = {"grid": {"lr": [0.1, 0.02]}, "static": {"noise": [0.1]}, "seeds": 2, "held_out": X[:9]}


@pytest.mark.parametrize(
    ("change", "lacking"),
    [
        ({"seeds": 3}, [(0.1, 0.1, 2), (0.1, 0.02, 2)]),
        ({"seeds": [5]}, [(0.1, 0.1, 5), (0.1, 0.02, 5)]),
        ({"grid": [{"lr": 0.3}, {"lr": 0.1}]}, [(0.1, 0.3, 0), (0.1, 0.3, 1)]),
        ({"static": {"noise": [0.0, 0.1]}, "seeds": [1]}, [(0.0, 0.1, 1), (0.0, 0.02, 1)]),
        ({"static": {"noise": [0.5]}, "seeds": 1}, [(0.5, 0.1, 0), (0.5, 0.02, 0)]),
        ({"grid": {"lr": [0.02, 0.1]}, "seeds": [1]}, []),
    ],
)
def test_only_what_is_lacking_is_trained(change, lacking, tmp_path):
    first = sweep(checkpoint=tmp_path, **FIRST)
    before = contents(tmp_path)
    runs, seen = trained_by(checkpoint=tmp_path, **FIRST | change)
    assert seen == {config: [3, 6, 7] for config in lacking}
    assert_alike(runs, sweep(**FIRST | change))
    assert before.items() <= contents(tmp_path).items()
    loaded = fu.load(tmp_path)
    assert [run.status for run in loaded] == ["finished"] * (4 + len(lacking))
    for run in [*first, *runs]:
        assert_alike(loaded.select(**run.config), [run])


def test_a_subset_goes_further_and_the_rest_catch_up(tmp_path):
    sweep(checkpoint=tmp_path, **FIRST)
    _, seen = trained_by(checkpoint=tmp_path, **FIRST | {"seeds": [1], "steps": 10})
    assert seen == {(0.1, lr, 1): [9, 10] for lr in (0.1, 0.02)}
    assert fu.load(tmp_path).to_frame()[["status", "steps"]].values.tolist() == [["finished", 7], ["finished", 10]] * 2
    with pytest.raises(ValueError, match=r"has reached step 10 with the run .*'seed': 1"):
        sweep(checkpoint=tmp_path, **FIRST)
    longer = FIRST | {"seeds": 3, "steps": 12}
    with pytest.raises(Crash):
        sweep(checkpoint=tmp_path, callback=crashing_at(12), **longer)
    runs, seen = trained_by(checkpoint=tmp_path, **longer)
    assert seen[0.1, 0.1, 2] == [3, 6, 9, 12] and seen[0.1, 0.1, 1] == [12]
    assert_alike(runs, wanted := sweep(**longer))
    assert_alike(fu.load(tmp_path), wanted)


@pytest.mark.parametrize("runs", [{"seeds": 3}, {"seeds": [7]}, {"grid": {"scale": [5.0]}}])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": X.flip(0)}, "- data: was"),
        ({"make": experiment(power=4)}, "- the training step"),
        ({"make": experiment(spread=2.0)}, "- starting params"),
        ({"batch_size": 9}, "- batch_size"),
    ],
)
def test_other_runs_do_not_excuse_a_change(runs, change, message, saved):
    before = contents(saved)
    with pytest.raises(ValueError, match=message):
        sweep(checkpoint=saved, **CALL | runs | change)
    assert contents(saved) == before


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    sweep(checkpoint=(folder := tmp_path_factory.mktemp("checkpoint")), **CALL)
    return folder


def test_a_changed_loss_is_seen_with_only_new_static_values(tmp_path):
    sweep(experiment(), static={"scale": [1.0]}, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="- the training step"):
        sweep(experiment(power=4), static={"scale": [2.0]}, checkpoint=tmp_path)


def test_objects_are_known_again_by_their_names(tmp_path):
    class Scale:  # it prints with its address
        def __init__(self, value):
            self.value = value

    def call(*values):
        static = {"scale": [Scale(value) for value in values], "fn": [torch.abs]}
        return trained_by(make=lambda scale, fn: experiment()(scale.value), static=static, seeds=1, checkpoint=tmp_path)

    kept = call(1.0)
    assert [config[0].value for config in call(1.0, 2.0)[1]] == [2.0] and len(kept[1]) == 1
    with pytest.raises(ValueError, match="- the training step"):
        call(2.0, 1.0)


def test_data_for_each_run_grows_too(tmp_path):
    call = {"data": lambda config: X[config["seed"] :], "grid": {"lr": [0.1, 0.02]}}
    sweep(checkpoint=tmp_path, **call)
    runs, seen = trained_by(checkpoint=tmp_path, seeds=[1, 2], **call)
    assert set(seen) == {(0.1, 2), (0.02, 2)}
    assert_alike(runs, sweep(seeds=[1, 2], **call))
    with pytest.raises(ValueError, match="- data: was"):
        sweep(checkpoint=tmp_path, seeds=[3], **call | {"data": lambda config: X[: 30 + config["seed"]]})


def test_the_folder_of_a_fit_is_for_its_key(tmp_path):
    fu.fit(fu.random.key(0), mean_finder(), X, steps=1, checkpoint=tmp_path, progress=False)
    with pytest.raises(ValueError, match="- seed: was 0, is now 1"):
        fu.fit(fu.random.key(1), mean_finder(), X, steps=1, checkpoint=tmp_path, progress=False)


def test_the_seeds_of_an_object_load_as_one_setting(tmp_path):
    rates = [lambda: 0.1, lambda: 0.2]
    for count in 1, 2:
        sweep(lambda rate: mean_finder(rate()), static={"rate": rates[:count]}, seeds=count, checkpoint=tmp_path)
    assert [len(runs) for _, runs in fu.load(tmp_path).by_setting()] == [2, 2]


def test_a_batch_size_is_a_setting_under_any_name(tmp_path):
    for size in 4, 8:
        sweep(grid={"size": [size]}, seeds=1, batch_size=lambda config: config["size"], checkpoint=tmp_path)
    assert [run.record["batch_size"] for run in fu.load(tmp_path)] == [4, 8]
