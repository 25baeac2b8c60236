import math

import numpy as np
import pytest

import fnunsup as fu
from fnunsup.plot.experiments import curves, differences, sensitivity
from tests.stats import made_up


def legend(ax):
    return [text.get_text() for text in ax.get_legend().texts]


@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_curves_hold_a_converged_run_and_leave_out_a_diverged_one(statistic):
    histories = [([5, 3, 1], "finished"), ([9, 4, 3], "finished"), ([4, 2], "converged"), ([99], "diverged")]
    runs = fu.Runs(made_up.run({"k": 1, "seed": i}, x, status=status) for i, (x, status) in enumerate(histories))
    ax = curves(runs, "score", statistic=statistic)
    center, low, high = fu.stats.estimate([[5, 3, 1], [9, 4, 3], [4, 2, 2]], statistic)
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [[1, 2, 3], center])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {*low, *high}
    assert (legend(ax), ax.get_xlabel(), ax.get_ylabel()) == (["k=1 (1 of 4 diverged)"], "step", "score")


def test_curves_refuse_to_average_different_steps():
    runs = fu.Runs(made_up.run({"seed": i}, [1, 2, 3, 4], every=i) for i in (1, 2))
    with pytest.raises(ValueError, match="different steps"):
        curves(runs, "score")


def test_a_seed_that_two_joined_sweeps_share_never_counts_twice():
    runs = made_up.runs(({"k": 1}, [1.0, 2, 4]), ({"k": 2}, [3.0, 5, 6]))
    joined = fu.Runs([*runs, runs[1]])
    for use in fu.Runs.summary, curves, lambda *given: sensitivity(*given, "k"):
        with pytest.raises(ValueError, match=r"\{'k': 1\} repeat the seed 1"):
            use(joined, "score")
    assert repr(joined) == "Runs(7 runs, 2 settings, 0 diverged)"


def test_sensitivity_draws_the_summary():
    runs = made_up.runs(*(({"lr": lr, "k": k}, [k, k + lr, math.nan]) for k in (1, 2) for lr in (1, 0.01, 0.1)))
    ax = sensitivity(runs, "score", "lr")
    table = runs.select(k=2).summary("score").sort_values("lr")
    line, _, (bars,) = ax.containers[1]
    np.testing.assert_allclose(line.get_xydata(), table[["lr", "mean"]])
    np.testing.assert_allclose(np.array(bars.get_segments())[:, :, 1], table[["low", "high"]])
    assert (ax.get_xscale(), legend(ax)) == ("log", ["k=1 (3 of 9 failed)", "k=2 (3 of 9 failed)"])
    assert sensitivity(made_up.runs(*(({"k": k}, [1]) for k in (1, 2, 3))), "score", "k").get_xscale() == "linear"
    with pytest.raises(ValueError, match=r"names are \['lr', 'k'\]"):
        sensitivity(runs, "score", "beta")


def test_differences_draw_the_comparison():
    runs = made_up.runs(({"k": 1}, [1.0, 5, 9]), ({"k": 2}, [2.0, 7, 13]), ({"k": 3}, [0.0, math.nan, 7]))
    ax = differences(runs, "score", "max", baseline={"k": 1})
    intervals = [bars.get_segments()[0][:, 0] for _, _, (bars,) in ax.containers]
    np.testing.assert_allclose(intervals, runs.compare("score", "max", baseline={"k": 1})[["low", "high"]])
    assert ax.collections[0].get_offsets()[:, 0].tolist() == [1, 2, 4]
    assert [text.get_text() for text in ax.get_yticklabels()] == ["k=2\nvs k=1", "k=3\nvs k=1 (1 of 3 pairs failed)"]


def test_awkward_labels_one_seed_and_total_failure_all_draw():
    runs = made_up.runs(({"_f": r"$\oops$"}, [1.0]), ({"_f": lambda: 1}, [math.nan]), ({"_f": lambda: 2}, [2.0, 3]))
    lines, points, gaps = curves(runs, "score"), sensitivity(runs, "score", "_f"), differences(runs, "score", "min")
    for ax in lines, points, gaps:
        ax.figure.canvas.draw()
    assert legend(lines) == [r"_f=\$\oops\$", "_f=<lambda> #1 (1 of 1 diverged)", "_f=<lambda> #2"]
    assert [text.get_text() for text in points.get_xticklabels()] == [r"\$\oops\$", "<lambda> #1", "<lambda> #2"]


def test_pruned_settings_stay_out_of_means():
    ax = curves(made_up.search(), "score")
    assert legend(ax) == ["k=4", "k=5", "3 pruned"]
    assert [line.get_ydata().round(2).tolist() for line in ax.lines[2:]] == [[0.1], [9, 0.4], [8, 5]]
    ax = sensitivity(made_up.search(), "score", "k")
    np.testing.assert_allclose(ax.containers[0][0].get_ydata().astype(float), [math.nan] * 3 + [4.1, 2.05])
    assert legend(ax) == ["mean (7 of 15 pruned)"]
    assert len(differences(made_up.search(), "score", "min").containers) == 1


def test_the_worst_settings_of_a_search_do_not_hide_the_survivors():
    wild = made_up.run({"k": 6, "seed": 0}, [1e9], status="pruned")
    ax = curves(fu.Runs([*made_up.search(), wild, made_up.run({"k": 7, "seed": 0}, math.nan)]), "score")
    assert legend(ax) == ["k=4", "k=5", "4 pruned, 1 diverged"]
    assert ax.get_ylim() == pytest.approx((0.1, 9), abs=0.5)
