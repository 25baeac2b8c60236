"""Successive halving, and the user's own rule for `stop`."""

import math

import pytest
import torch

import fnunsup as fu
from fnunsup.train.backends import compilation, cpu
from tests.helpers import assert_close, mean_finder
from tests.train.storage.test_checkpoints import Crash, X, assert_same_runs, crashing_at, sweep
from tests.train.storage.test_folder import assert_alike, trained_by

RATES = [0.002, 0.3, 0.01, 1e12, 0.05, 0.9, 0.1, 0.02, 0.6]
CALL = {"grid": {"lr": RATES}, "steps": 20, "every": 4, "held_out": X[:11], "keep_best": ("val/loss", "min")}
RULE = fu.halving("val/loss", "min", after=2)


@pytest.fixture(scope="module")
def halved():
    return sweep(stop=RULE, **CALL)


def test_it_is_halving_by_separate_sweeps(halved):
    """Each run is what a sweep of its length gives, and its length is what ranking such sweeps by hand gives."""
    racing, expected = RATES, {}
    for steps in 2, 6, 18, 20:
        runs = sweep(**CALL | {"steps": steps, "grid": {"lr": racing}})
        expected |= {(run.config["lr"], run.config["seed"]): run for run in runs}
        means = {lr: sum(runs.select(lr=lr).scores("val/loss")) for lr in racing}
        racing = sorted(racing, key=lambda lr: means[lr] if math.isfinite(means[lr]) else math.inf)
        racing = racing[: -(-len(racing) // 3)]
    assert (
        sorted(run.record["steps_taken"] for run in halved if run.config["lr"] < 1e12) == [2] * 10 + [6] * 4 + [20] * 2
    )
    for run, alone in zip(halved, expected.values(), strict=True):
        assert run.status == ("pruned" if alone.status == "finished" and alone.record["steps"] < 20 else alone.status)
        assert_close(*((own.state, own.history, own.evals, own.best_params or ()) for own in (run, alone)))


@pytest.mark.parametrize(
    "change", [{"chunk": 5}, {"grid": None, "static": {"lr": RATES}}, {"compile": True}], ids=lambda own: [*own][-1]
)
def test_the_ranking_is_that_of_the_whole_sweep(change, halved, uncompiled):
    assert_alike(sweep(stop=RULE, **CALL | change), halved)


def test_a_setting_with_a_diverged_seed_ranks_last():
    rule = fu.halving("score", "max", after=1, keep=0.5)
    assert rule.survivors([[9, math.nan], [1, 1], [0, 3], [1, 1]]) == {1, 2}
    assert rule.survivors([[math.nan, math.nan], [9, math.nan]]) == {1}
    assert fu.halving("score", "max", after=1, keep=0.9).rungs(5) == [1, 2, 3, 4]


def test_pruned_runs_leave_the_compiled_program_with_few_new_ones(uncompiled, monkeypatch):
    sizes, calls, build = [], [], compilation.compiled

    def counted(fn, inputs, *args, **options):
        sizes.append(len(inputs.keys.init))
        program = build(fn, inputs, *args, **options)
        return program._replace(flat=lambda *leaves: (calls.append(len(leaves[0])), program.flat(*leaves))[1])

    monkeypatch.setattr(cpu, "layout", lambda runs, step_bytes: (1, min(runs, 6)))
    monkeypatch.setattr(compilation, "compiled", counted)
    grid = {"lr": [0.01 * i for i in range(1, 55)]}
    sweep(grid=grid, seeds=1, steps=100, compile=True, stop=fu.halving("loss", "min", after=1))
    assert sizes == [6, 1]
    assert sum(calls) == 54 * 1 + 18 * 2 + 6 * 6 + 6 * 18 + 1 * 73


@pytest.mark.parametrize("crash", [2, 4, 6, 12, 20])
def test_a_resumed_call_gives_the_same_bits_and_trains_nothing_twice(crash, halved, tmp_path):
    with pytest.raises(Crash):
        sweep(stop=RULE, checkpoint=tmp_path, callback=crashing_at(crash), **CALL)
    runs, seen = trained_by(stop=RULE, checkpoint=tmp_path, **CALL)
    assert all(step > crash for steps in seen.values() for step in steps)
    assert_same_runs(runs, halved)
    assert_same_runs(fu.load(tmp_path), halved)


def test_a_search_grows_and_its_survivors_get_more_seeds(halved, tmp_path):
    small = sweep(stop=RULE, checkpoint=tmp_path, **CALL | {"grid": {"lr": RATES[:3]}})
    runs, seen = trained_by(stop=RULE, checkpoint=tmp_path, **CALL)
    assert_alike(runs, halved)
    taken = {(run.config["lr"], run.config["seed"]): run.record["steps_taken"] for run in small}
    assert all(min(steps) > taken.get(config, 0) for config, steps in seen.items())
    (winner,) = {run.config["lr"] for run in runs if run.status == "finished"}
    call = CALL | {"grid": [{"lr": winner}], "seeds": 3}
    more, seen = trained_by(checkpoint=tmp_path, **call)
    assert list(seen) == [(winner, 2)]
    assert_alike(more, sweep(**call))
    assert_alike(sweep(checkpoint=tmp_path, **CALL), sweep(**CALL))  # the pruned runs can go on after all


def test_a_run_that_diverges_right_after_a_rung_has_still_won_it_on_resuming(tmp_path):
    def make(loss):
        def step(key, state, batch):
            fails = (loss == 0) & (state.params == 2)
            return fu.State(state.params + 1, ()), {"loss": torch.where(fails, torch.nan, loss)}

        return fu.Algorithm(lambda key, data, params: fu.State(torch.zeros(()), ()), step)

    call = {"grid": {"loss": [0, 1, 2]}, "seeds": 1, "stop": fu.halving("loss", "min", after=2), "checkpoint": tmp_path}
    for _ in range(2):
        assert [run.status for run in sweep(make, **call)] == ["diverged", "pruned", "pruned"]


def test_the_end_of_a_search_becomes_a_rung_of_a_longer_one(tmp_path):
    call = CALL | {"stop": RULE, "checkpoint": tmp_path}
    sweep(**call | {"steps": 6})
    longer = sweep(**call)
    assert [run.status for run in fu.load(tmp_path)] == [run.status for run in longer]


def test_a_function_prunes_single_runs_for_good(tmp_path):
    def stop(config, step, metrics):
        return config["seed"] == 1 and metrics["loss"] > 0 and step == 6

    runs = sweep(steps=10, stop=stop, checkpoint=tmp_path)
    assert [(run.status, len(run.history["loss"])) for run in runs] == [("finished", 10), ("pruned", 6)]
    assert_close([run.state for run in runs], [sweep(steps=10)[0].state, sweep(steps=6)[1].state])
    assert_same_runs(sweep(steps=14, stop=stop, checkpoint=tmp_path), sweep(steps=14, stop=stop))
    with pytest.raises(ValueError, match="- stop: was"):
        sweep(steps=14, stop=lambda config, step, metrics: False, checkpoint=tmp_path)
    assert fu.fit(fu.random.key(1), mean_finder(), X, steps=9, stop=stop, progress=False).status == "pruned"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sweep(stop=fu.halving("loss", "min", after=8)), "first rung .* step 8, beyond `steps`=7"),
        (lambda: sweep(stop=fu.halving("lost", "min", after=2)), "unknown metric 'lost'"),
        (lambda: fu.halving("loss", "min", after=2, keep=1), "`keep` must be in"),
        (lambda: fu.halving("loss", "min", after=0), "`after`"),
        (lambda: sweep(stop=fu.halving), "`stop` must come from"),
        (lambda: fu.fit(fu.random.key(0), mean_finder(), X, steps=9, stop=RULE), "`fit` has one run"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
