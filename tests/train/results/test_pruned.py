import math

import numpy as np
import pytest

import fnunsup as fu
from tests.helpers import mean_finder, normal
from tests.stats import made_up

NAN = math.nan
RUNS = made_up.search()


def test_a_pruned_run_has_its_last_value_and_no_score():
    assert repr(RUNS) == "Runs(15 runs, 5 settings, 0 diverged, 7 pruned)"
    assert (RUNS[3].final("score"), RUNS[3].failure) == (0.3, None)
    for metric in "score", lambda run: run.final("score"):
        assert np.isnan(RUNS.scores(metric)).tolist() == [run.status == "pruned" for run in RUNS]
        assert RUNS.best(metric, "min") is RUNS[12]
    assert RUNS.to_frame().loc[3, ["status", "steps"]].tolist() == ["pruned", 2]
    for method in fu.Runs.best, fu.Runs.best_settings:
        with pytest.raises(ValueError, match=r"pruned.*none is best"):
            method(RUNS[:6], "score", "min")


def test_a_setting_with_any_pruned_seed_has_no_mean():
    np.testing.assert_allclose(
        RUNS.summary("score")[["mean", "runs", "failures", "pruned", "pruned_at"]],
        [[NAN, 3, 0, 3, 1], [NAN, 3, 0, 3, 2], [NAN, 3, 0, 1, 2], [4.1, 3, 0, 0, NAN], [2.05, 3, 0, 0, NAN]],
    )
    wanted = ["pruned at 1", "pruned at 2", "1 of 3 pruned at 2", "4.10 ± 0.25", "**2.05 ± 0.37**"]
    assert RUNS.table("score", "min", format="dataframe").score.tolist() == wanted
    assert RUNS.table("score", "min", format="dataframe", top=4).k.tolist() == [5, 4, 2, 3]


def test_comparisons_leave_out_pruned_settings():
    for baseline in None, {"k": 4}:
        assert RUNS.compare("score", "min", baseline=baseline).equals(RUNS[9:].compare("score", "min"))
    with pytest.raises(ValueError, match="pruned settings have no final score"):
        RUNS.compare("score", "min", baseline={"k": 3})


def test_the_best_settings_go_by_the_mean_and_put_failures_last():
    assert RUNS.best_settings("score", "min", 3) == [{"k": 5}, {"k": 4}]
    runs = made_up.runs(({"k": 1}, [9.0, NAN]), ({"k": 2}, [0.0, 8]), ({"k": 3}, [5.0, 5]), ({"k": 4}, [NAN, NAN]))
    assert runs.best_settings("score", "max", 9) == [{"k": 3}, {"k": 2}, {"k": 1}]


def test_many_settings_are_not_compared_with_each_other():
    compared = []

    class Value(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(self)
            return str.__eq__(self, other)

    def comparisons(n):
        compared.clear()
        runs = made_up.runs(*(({"v": [Value(i)], "k": k}, [1.0, 2 + k]) for i in range(n) for k in (0, 1)))
        assert len(runs.compare("score", "min", baseline={"k": 0})) == n
        assert len(runs.table("score", "min", pivot="k", format="dataframe")) == n
        return len(compared)

    assert comparisons(80) < 4.5 * comparisons(20)


def test_a_survivor_pools_with_later_seeds_that_had_no_halving(tmp_path):
    def sweep(grid, seeds, **options):
        return fu.sweep(
            mean_finder, normal(0, 12, 2), grid=grid, seeds=seeds, steps=8, every=4, progress=False, **options
        )

    search = sweep({"lr": [0.01, 0.03, 0.3]}, 2, stop=fu.halving("loss", "min", after=3), checkpoint=tmp_path)
    winners = search.best_settings("loss", "min", 3)
    assert winners == [{"lr": 0.3}]
    later = sweep(winners, [2, 3], checkpoint=tmp_path)
    wanted = ["pruned at 3", "pruned at 3", *sweep(winners, 4).table("loss", format="dataframe").loss]
    for runs in fu.Runs([*search, *later]), fu.load(tmp_path):
        assert runs.table("loss", format="dataframe").loss.tolist() == wanted
    fu.plot.curves(fu.Runs([*search, *sweep([{"lr": 0.01}], [2])]), "loss")  # a rung is not among its evaluations
