import functools
import math

import numpy as np
import pytest
import torch
from scipy import stats as peer

import fnunsup as fu
from tests.helpers import mean_finder, normal
from tests.stats import made_up

X, NAN = normal(0, 12, 2), math.nan
RATES = [lambda lr: lr, lambda lr: lr / 2]


@pytest.fixture(scope="module")
def swept():
    """Its largest rate diverges."""
    return fu.sweep(
        lambda lr, hidden, rate: mean_finder(rate(lr) / len(hidden)),
        X,
        held_out=X[:4],
        seeds=[5, 2, 9],
        grid={"lr": [0.1, 1e20]},
        static={"hidden": [[8], [8, 8]], "rate": RATES},
        steps=5,
        every=2,
        progress=False,
    )


def test_a_runs_evaluations(swept):
    run, loss = swept[0], swept[0].history["loss"].double()
    steps, evaluations = run.curve("loss")
    assert steps.tolist() == run.eval_steps.tolist() == run.curve("val/loss")[0].tolist() == [2, 4, 5]
    torch.testing.assert_close(evaluations, torch.stack([loss[:2].mean(), loss[2:4].mean(), loss[3:].mean()]))
    assert run.final("loss") == evaluations[-1]
    assert run.final("val/loss") == pytest.approx(float((X[:4] - run.params["mean"]).square().sum(1).mean() / 2))
    assert run.metrics == ["loss", "val/loss"]
    assert "finished after 5 steps" in repr(run)
    with pytest.raises(ValueError, match=r"unknown metric 'los'.*val/loss"):
        run.curve("los")


@pytest.mark.parametrize("history", [[], [1.0]])
def test_a_run_that_diverged_at_once(history):
    run = made_up.run({}, history, status="diverged", every=100)
    assert [x.tolist() for x in run.curve("score")] == [history, history]
    assert math.isnan(run.final("score"))
    assert "diverged" in repr(run)


def test_a_sequence_in_order(swept):
    assert repr(swept) == "Runs(24 runs, 8 settings, 12 diverged)"
    assert isinstance(swept[1:4], fu.Runs)
    assert swept[1:4].map(lambda run: (run.config["lr"], run.config["seed"])) == [(0.1, 2), (0.1, 9), (1e20, 5)]
    assert swept[-1] is list(swept)[23]


def test_select_by_list_function_or_label(swept):
    assert list(swept.select(hidden=[8, 8], rate=RATES[1], lr=0.1)) == list(swept[18:21])
    assert list(swept.select(hidden="[8, 8]", rate="<lambda> #2", lr=0.1)) == list(swept[18:21])
    assert len(swept.select(hidden=(8,), seed=9)) == 4
    with pytest.raises(ValueError, match=r"values are \['<lambda> #1', '<lambda> #2'\]"):
        swept.select(rate=lambda lr: lr)
    with pytest.raises(ValueError, match=r"names are .*'lr'"):
        swept.select(beta=1)


def test_two_lambdas_are_two_settings_whose_labels_survive_selection(swept):
    table = swept.select(lr=0.1, hidden=[8]).summary("loss")
    assert table.rate.tolist() == ["<lambda> #1", "<lambda> #2"]
    assert table["mean"].tolist() == pytest.approx([np.mean(swept[i : i + 3].scores("loss")) for i in (0, 6)])
    assert set(swept.select(rate=RATES[1]).to_frame().rate) == {"<lambda> #2"}


def test_labels_of_every_kind_of_value():
    values = [None, "None", torch.tensor([0.1, 2]), [torch.relu], functools.partial(round, ndigits=2), {"a": 1}, 3]
    runs = made_up.runs(*(({"v": value}, [i]) for i, value in enumerate(values)))
    labels = ["None #1", "None #2", "[0.1, 2.0]", "[relu]", "round(ndigits=2)", "{a: 1}", 3]
    assert runs.summary("score").v.tolist() == labels
    for i, wanted in enumerate(zip(values, labels, strict=True)):
        assert [runs.select(v=either).scores("score") for either in wanted] == [[i], [i]]


def test_a_float32_grid_value_is_selected_as_written():
    runs = fu.sweep(mean_finder, X, seeds=1, grid={"lr": torch.tensor([0.1, 0.3])}, steps=1, progress=False)
    assert list(runs.select(lr=0.3)) == [runs[1]]


def test_best_leaves_out_failures():
    runs = made_up.runs(({}, [2.0, NAN, 1.0, 3.0]))
    assert (runs.best("score", "min"), runs.best("score", "max")) == (runs[2], runs[3])
    assert runs.best(lambda run: -run.history["score"][0], "min") is runs[3]
    with pytest.raises(ValueError, match="none is best"):
        runs[1:2].best("score", "max")
    for method in runs.best, runs.compare:
        with pytest.raises(TypeError, match="mode"):
            method("score")


@pytest.mark.parametrize(("statistic", "value"), [("mean", 22), ("median", 2), ("iqm", 3)])
def test_summary(statistic, value):
    scores = [0.0, 1, 2, 6, 101]
    runs = made_up.runs(({"k": 1}, [NAN, *scores]), ({"k": 2}, [4.0, NAN]), ({"k": 3}, [NAN]))
    table = runs.summary("score", statistic=statistic, level=0.9)
    assert list(table) == ["k", statistic, "low", "high", "runs", "failures"]
    _, low, high = fu.stats.estimate(scores, statistic, level=0.9)
    np.testing.assert_allclose(table, [[1, value, low, high, 6, 1], [2, 4, NAN, NAN, 2, 1], [3, NAN, NAN, NAN, 1, 1]])


def test_to_frame(swept):
    frame = swept.to_frame()
    assert list(frame) == ["hidden", "rate", "lr", "seed", "status", "steps", "loss", "val/loss", "failure"]
    assert frame.iloc[1, :7].tolist() == ["[8]", "<lambda> #1", 0.1, 2, "finished", 5, swept[1].final("loss")]
    assert frame.loss.isna().tolist() == (frame.status == "diverged").tolist() == (frame.lr > 1).tolist()


def test_a_config_name_never_hides_a_measured_column():
    runs = made_up.runs(({"mean": 7}, [1.0]), ({"score": 8}, [2.0]))
    assert runs.summary("score")["mean_"].tolist() == runs.to_frame()["score_"].tolist() == [1, 2]


def test_compare_pairs_by_seed_and_counts_failures():
    a, b = [10.0, 21, NAN, 43, 50, 7], [11.0, 23, 30, 42, NAN]
    runs = made_up.runs(({"k": 1}, a), ({"k": 2}, b))
    (row,) = fu.Runs([*runs[:6], *runs[6:][::-1]]).compare("score", "max").itertuples()
    t = peer.ttest_rel([11, 23, 42], [10, 21, 43])
    assert (row.k, row.versus, row.pairs, row.failures) == (2, "k=1", 3, 2)
    wanted = (2 / 3, *t.confidence_interval(), t.pvalue, 2 / 3)
    assert (row.difference, row.low, row.high, row.p_value, row.improvement) == pytest.approx(wanted)


def test_a_baseline_holds_the_other_values_equal():
    runs = made_up.runs(*(({"k": k, "lr": lr}, [k * lr, k * lr + 1]) for k in (1, 2, 3) for lr in (10, 100)))
    table = runs.compare("score", "min", baseline={"k": 1})
    assert (table.difference.tolist(), set(table.versus)) == ([10, 100, 20, 200], {"k=1"})
    assert runs.compare("score", "min", baseline={"k": 1, "lr": 10}).difference.tolist() == [90, 10, 190, 20, 290]
    assert len(runs.compare("score", "min")) == 15
    other = made_up.runs(({"lr": 100}, [0, 1]), ({"lr": 10}, [5, 6]))
    table = runs.select(k=1).compare("score", "min", baseline=other)
    assert (table.difference.tolist(), set(table.versus)) == ([5, 100], {"baseline"})


def test_compare_on_a_real_sweep(swept):
    table = swept.select(hidden=[8]).compare("val/loss", "min", baseline={"rate": RATES[0]})
    assert table[["versus", "pairs", "failures"]].values.tolist() == [["rate=<lambda> #1", n, 3 - n] for n in (3, 0)]
    halved, full = (np.array(swept[i : i + 3].scores("val/loss")) for i in (6, 0))
    assert (table.difference[0], table.improvement[0]) == pytest.approx(
        [np.mean(halved - full), np.mean(halved < full)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("baseline", [None, {"k": 0}])
def test_family_wise_error(baseline):
    """Five equal settings, with an effect of the seed that they share."""
    rng, families = np.random.default_rng(0), 4000
    runs = made_up.runs(*(({"k": k}, [0.0] * 5) for k in range(5)))
    false_alarms = uncorrected = 0
    for scores in rng.normal(size=(families, 5, 5)) + 10 * rng.normal(size=(families, 1, 5)):
        table = runs.compare(dict(zip(runs, scores.flat, strict=True)).get, "max", baseline=baseline)
        p_values, low, high = (table[name].to_numpy() for name in ("p_value", "low", "high"))
        assert np.array_equal(p_values < 0.05, (low > 0) | (high < 0))
        false_alarms += p_values.min() < 0.05
        uncorrected += p_values.min() / len(table) < 0.05
    print(f"{len(table)} comparisons: {false_alarms / families:.1%}, uncorrected {uncorrected / families:.1%}")
    assert 0.025 < false_alarms / families < 0.06 < 0.12 < uncorrected / families


def test_what_cannot_be_compared():
    runs = made_up.runs(({"k": 1}, [1.0, 2]), ({"k": 2}, [3.0, 4]))
    for wrong, baseline, message in [
        (runs[:2], None, "only one setting"),
        (runs[1:3], None, "share no seed"),
        (fu.Runs([*runs, *runs]), None, "repeat the seed 0"),
        (made_up.runs(({"k": 3}, [1.0])), runs, "0 settings of `baseline` match"),
    ]:
        with pytest.raises(ValueError, match=message):
            wrong.compare("score", "max", baseline=baseline)
    with pytest.raises(TypeError, match="`baseline` must be a setting"):
        runs.compare("score", "max", baseline="k")
