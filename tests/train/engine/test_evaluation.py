"""Held-out evaluation, stopping, the best params and divergence."""

import pytest
import torch

import fnunsup as fu
from fnunsup.models import vae
from fnunsup.train.engine import evaluation
from tests.helpers import assert_close, assert_equal, mean_finder, normal

KEY = fu.random.key(0)
X = normal(0, 40, 2)


def scripted(values, evaluate=None):
    """An algorithm whose params count its steps, and whose metric "m" is read from a list."""

    def step(key, state, batch):
        return fu.State(state.params + 1, ()), {"m": torch.tensor(values)[state.params[None].long()][0]}

    return fu.Algorithm(lambda key, data, params=None: fu.State(torch.zeros(()), ()), step, evaluate)


def fit(algorithm, **options):
    return fu.fit(KEY, algorithm, X, progress=False, **options)


@pytest.mark.parametrize("batch_size", [None, 1, 7, 40])
def test_every_held_out_row_counts_once_and_a_whole_set_measure_gets_the_whole_set(batch_size):
    def evaluate(params, key, x):
        return {"first": x[:, 0] + params, "spread": x.std()}

    held_out = normal(1, 101, 2)
    options = {"steps": 5, "every": 2, "batch_size": batch_size, "held_out": held_out, "progress": False}
    run = fu.sweep(lambda: scripted([0.0] * 5, evaluate), X, seeds=2, **options)[1]
    assert run.eval_steps.tolist() == [2, 4, 5]
    assert_close(run.evals["val/first"], held_out[:, 0].double().mean() + run.eval_steps)
    assert run.final("val/spread") == pytest.approx(held_out.std())


@pytest.mark.parametrize("reduce", [lambda x: x, torch.mean], ids=["per row", "scalar"])
def test_a_loss_that_couples_rows_is_evaluated_at_the_training_batch_size(reduce):
    def loss(params, key, x):
        return reduce(0 * params + fu.objectives.nt_xent(x, x, 0.5)), {}

    algorithm = fu.descend(loss, lambda key, x: torch.zeros(()), fu.optim.sgd(0.1))
    run = fit(algorithm, steps=1, batch_size=8, held_out=torch.ones(101, 2))
    assert run.final("val/loss") == pytest.approx(torch.tensor(15.0).log())


def test_sorted_held_out_rows_are_mixed_as_training_rows_are():
    algorithm = scripted([0.0], lambda params, key, x: {"spread": x.var().expand(len(x))})
    run = fit(algorithm, steps=1, batch_size=20, held_out=torch.arange(400.0)[:, None].expand(-1, 2) // 200)
    assert run.final("val/spread") == pytest.approx(0.25, abs=0.02)


def test_a_split_batch_is_evaluated_split():
    algorithm = scripted([0.0] * 4, lambda params, key, x: {"rows": torch.full((len(x),), len(x)), "all": len(x)})
    run = fit(fu.repeat(algorithm, 4, split=True), steps=1, batch_size=20, held_out=X)
    assert (run.final("val/rows"), run.final("val/all")) == (5, 40)


def test_em_evaluates_in_blocks():
    algorithm = fu.em(lambda key, x: X[0], lambda p, key, x: (x.sum(0), {"rows": len(x)}), lambda p, s, n: s, block=8)
    assert fit(algorithm, steps=1, held_out=X).final("val/rows") == 8


def test_a_measure_of_each_feature_is_not_taken_for_one_of_each_row():
    run = fit(scripted([0.0], lambda params, key, x: {"top": x.amax(0)}), steps=1, batch_size=2, held_out=X)
    assert run.final("val/top") == pytest.approx(X.amax(0).mean().item())


def test_the_best_params_by_the_loss_of_a_step_have_that_loss():
    algorithm = fu.descend(
        lambda w, key, x: (w * w, {}), lambda key, x: torch.ones(()), fu.optim.sgd(0.1, momentum=0.9)
    )
    run = fit(algorithm, steps=20, keep_best=("loss", "min"))
    assert run.best_params**2 == run.history["loss"].min()


def test_a_fit_that_fails_at_once_warns_and_has_no_best_params():
    with pytest.warns(RuntimeWarning, match="diverged after 0 steps"):
        assert fit(mean_finder(noise=torch.nan), steps=1, keep_best=("loss", "min")).best_params is None


def test_how_many_rows_are_evaluated_at_once_changes_no_figure(monkeypatch):
    def figures():
        options = {"steps": 1, "batch_size": 4, "held_out": X[:31], "progress": False}
        return fu.sweep(lambda: mean_finder(noise=1.0), X, seeds=2, **options).scores("val/loss")

    wanted = figures()
    for rows in 1, 24:
        monkeypatch.setattr(evaluation, "_ROWS_AT_ONCE", rows)
        assert figures() == pytest.approx(wanted)


def test_a_training_metric_is_its_mean_over_the_last_steps():
    run = fit(scripted([1.0, 2, 3, 4, 5, 6, 70]), steps=7, every=3, keep_best=("m", "max"))
    steps, evaluations = run.curve("m")
    assert (steps.tolist(), evaluations.tolist()) == ([3, 6, 7], [2, 5, 27])
    assert run.best_params == 7


def test_best_params_are_those_of_the_best_evaluation():
    def evaluate(params, key, x):
        return {"gap": (params - 3.4).abs().expand(len(x))}

    algorithm = scripted([0.0] * 9, evaluate)
    run = fit(algorithm, steps=9, every=2, held_out=X, keep_best=("val/gap", "min"))
    assert (run.best_params, run.params) == (4, 9)
    assert fit(algorithm, steps=1).best_params is None


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        ({"tol": 0.0}, 4),
        ({"tol": 0.1}, 3),
        ({"tol": 0.1, "patience": 2}, 4),
        ({"tol": 0.1, "patience": 3}, 8),
        ({"tol": 0.1, "after": 4}, 6),
        ({"tol": 0.5, "relative": True}, 2),
    ],
)
@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau(rule, steps, mode):
    values = [(1 if mode == "min" else -1) * v for v in [9.0, 8, 7.95, 7.95, 5, 5, 6, 5, 1, 0]]
    run = fit(scripted(values), steps=10, stop=fu.plateau("m", mode, **rule))
    assert (run.status, run.params, len(run.history["m"])) == ("converged", steps, steps)


@pytest.mark.filterwarnings("ignore:the run diverged")
def test_runs_stop_one_by_one_just_as_they_would_alone():
    options = {"steps": 25, "held_out": X[:9], "keep_best": ("val/loss", "min"), "progress": False}
    options["stop"] = fu.plateau("loss", "min", tol=1e-3, patience=2)
    runs = fu.sweep(mean_finder, X, seeds=2, grid={"lr": [0.9, 1e12, 0.01, 0.3]}, **options)
    assert [run.status for run in runs[::2]] == ["converged", "diverged", "finished", "converged"]
    for run in runs:
        alone = fu.fit(fu.random.key(run.config["seed"]), mean_finder(run.config["lr"]), X, **options)
        assert alone.status == run.status
        assert_close(*((r.state, r.history, r.evals, r.best_params) for r in (run, alone)))


def test_a_diverged_run_keeps_its_last_finite_state_and_is_counted():
    def train(lr):
        return fu.sweep(mean_finder, X, seeds=3, grid={"lr": [lr, 0.1]}, steps=60, batch_size=8, progress=False)

    runs = train(50.0)
    for run in runs[:3]:
        assert run.status == "diverged"
        assert 1e15 < run.params["mean"].abs().max() < torch.inf
        assert run.history["loss"].isfinite().all()
        assert len(run.history["loss"]) == run.state.carry["count"] < 60
    assert_equal(*([(run.state, run.history) for run in sweep[3:]] for sweep in (runs, train(0.2))))
    assert runs.summary("loss")[["runs", "failures"]].to_numpy().tolist() == [[3, 3], [3, 0]]
    assert runs.best("loss", "max").config["lr"] == 0.1


def test_a_failure_leaves_the_bits_of_the_others_held_out_metrics():
    def train(lr):
        def make(lr):
            return vae.algorithm(vae.mlp(2, [], 2, likelihood="gaussian"), fu.optim.sgd(lr))

        return fu.sweep(
            make, X, seeds=1, grid={"lr": [lr, 0.01]}, steps=6, every=2, batch_size=8, held_out=X, progress=False
        )

    failed, survivor = train(1e20)
    assert failed.status == "diverged"
    assert_equal(survivor.evals, train(0.02)[1].evals)


def test_large_finite_values_are_not_divergence():
    assert fit(fu.map_params(lambda p, key, x: p), steps=2, params=torch.full((8,), 3e38)).status == "finished"


def test_a_held_out_loss_that_is_not_finite_fails_the_run():
    def make(limit):
        return scripted([0.0] * 4, lambda params, key, x: {"loss": (limit - params).log().expand(len(x))})

    failed, sound = fu.sweep(make, X, seeds=1, grid={"limit": [2.5, 9]}, steps=4, held_out=X, progress=False)
    assert (failed.status, failed.eval_steps.tolist(), sound.status) == ("diverged", [1, 2], "finished")
    assert failed.failure == (3, "the metric 'val/loss' was not finite")


@pytest.mark.parametrize("limit", [0.0, 3.0])
def test_a_singular_matrix_fails_only_its_own_run(limit):
    def make(limit):
        return fu.map_params(lambda p, key, x: p + 1 + 0 * torch.linalg.cholesky(torch.eye(2) * (limit - p)).sum())

    runs = fu.sweep(make, X, seeds=1, grid={"limit": [limit, 99]}, steps=5, params=torch.zeros(()), progress=False)
    assert [(run.status, run.params) for run in runs] == [("diverged", limit), ("finished", 5)]
