"""Grids, per-run inputs, chunks and the errors that come before training."""

import itertools
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fnunsup as fu
from fnunsup.models import gmm, kmeans, vae
from fnunsup.train.backends.meter import Meter
from tests.helpers import assert_close, assert_equal, mean_finder, normal

X = normal(0, 40, 2)
FRAME = pd.DataFrame(X.numpy(), columns=["a", "b"])


def sweep(make=mean_finder, data=X, **options):
    return fu.sweep(make, data, **{"seeds": 2, "steps": 3, "progress": False, **options})


def sweep_in_turns(*args, **options):
    """The runs, and the number of batches in which they trained: in each, the callback's steps start again."""
    steps = []
    runs = sweep(*args, every=1, callback=lambda config, step, metrics: steps.append(step), **options)
    return runs, 1 + sum(later < earlier for earlier, later in itertools.pairwise(steps))


def test_grid_values_arrive_as_tensors_and_static_ones_as_they_are():
    def make(lr, widths):
        assert isinstance(lr, torch.Tensor)
        return mean_finder(lr * len(widths))

    runs, batches = sweep_in_turns(
        make, seeds=[5, 2], grid={"lr": np.array([0.1, 0.2])}, static={"widths": [[8], [8, 8]]}
    )
    assert [tuple(run.config.values()) for run in runs[:5]] == [
        ([8], 0.1, 5),
        ([8], 0.1, 2),
        ([8], 0.2, 5),
        ([8], 0.2, 2),
        ([8, 8], 0.1, 5),
    ]
    assert_close(runs[2].params, runs[4].params)
    assert batches == 2


def test_whole_numbers_in_a_grid_do_pythons_arithmetic():
    runs = sweep(lambda exponent: mean_finder(10**exponent), grid={"exponent": [-2, -1]})
    assert_close(runs[-1].params, sweep(lambda: mean_finder(0.1))[-1].params)


def test_summary_is_students_interval():
    runs = sweep(seeds=5, grid={"lr": [0.1, 0.2]}, batch_size=8, steps=6, every=4)
    losses = [run.history["loss"][2:].double().mean() for run in runs.select(lr=0.2)]
    row = runs.summary("loss").iloc[1]
    assert (row.lr, row.runs, row.failures) == (0.2, 5, 0)
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp(losses, 0).confidence_interval())


def test_seeds_have_their_own_start_batches_and_noise():
    def step(key, state, batch):
        return state, {"start": state.params, "batch": batch[:, 0] @ torch.arange(8.0), "noise": fu.random.normal(key)}

    algorithm = fu.Algorithm(lambda key, data, params=None: fu.State(fu.random.normal(key), ()), step)
    history = fu.tree.stack([run.history for run in sweep(lambda: algorithm, seeds=4, steps=12, batch_size=8)])
    assert [len(history[name].unique()) for name in ("start", "batch", "noise")] == [4, 48, 48]


def rows_of(config):
    return X[config["seed"] : 20 + 5 * (config["seed"] // 2) + config["seed"]]  # lengths 20, 20, 25, 25


@pytest.mark.parametrize(("batch_size", "chunk", "programs"), [(6, None, 1), (None, None, 2), (6, 3, 3)])
def test_per_run_inputs_equal_separate_fits(batch_size, chunk, programs):
    inputs = {
        "held_out": lambda config: X[-3 - config["seed"] :],
        "params": lambda config: {"mean": torch.full((2,), config["lr"] * config["seed"])},
    }
    options = {"steps": 10, "batch_size": batch_size, "progress": False}
    runs, batches = sweep_in_turns(data=rows_of, seeds=4, grid={"lr": [0.1, 0.2]}, chunk=chunk, **inputs, **options)
    assert batches == programs
    for run in runs:
        own = {name: fn(run.config) for name, fn in inputs.items()}
        algorithm, key = mean_finder(run.config["lr"]), fu.random.key(run.config["seed"])
        alone = fu.fit(key, algorithm, rows_of(run.config), every=1, **own, **options)
        assert_close(*((r.params, r.history, r.evals) for r in (run, alone)))


def test_stepwise_em_scales_to_each_runs_own_row_count():
    def make():
        return fu.em(
            lambda key, x: torch.zeros(()),
            lambda p, key, x: (torch.ones(len(x)).sum(), {}),
            lambda p, s, n: s,
            rate=0.5,
        )

    assert sweep(make, rows_of, seeds=4, batch_size=5).map(lambda run: run.params.item()) == [20, 20, 25, 25]


def test_equal_arrays_are_held_once():
    def loss(params, key, batch):
        return (params * batch["weight"] * batch["x"][:, 0]), {}

    def make(lr):
        return fu.descend(loss, lambda key, data: torch.zeros(()), fu.optim.sgd(lr))

    def data(config):
        return {"x": wide, "weight": normal(config["seed"], 40)}

    wide = X.repeat(1, 50_000)
    with Meter() as meter:
        runs = sweep(make, data, seeds=3, grid={"lr": [1, 2]}, steps=1)
    assert meter.peak < 2 * wide.nbytes
    assert runs[-1].params == pytest.approx(-2 * (normal(2, 40) * X[:, 0]).mean())


def test_chunks_bound_the_per_run_data_in_memory():
    alive, most = weakref.WeakValueDictionary(), []

    def data(config):
        alive[len(most)] = x = np.full((5, 2), config["seed"], "f4")
        most.append(len(alive))
        return x

    sweep(data=data, seeds=12, chunk=2)
    assert max(most) <= 4


def test_tensors_arrays_and_frames_give_one_result():
    results = [sweep(data=x, batch_size=8).map(lambda run: run.params) for x in (X, X.numpy(), pd.DataFrame(X.numpy()))]
    assert_equal(results[1:], results[:1] * 2)


def test_tables_are_matched_by_name_with_each_other_and_with_the_starting_params(tmp_path):
    def make():
        return kmeans.algorithm(2)

    def train(data, **options):
        return sweep(make, data, seeds=1, **options)[0]

    turned, first = FRAME[["b", "a"]], train(FRAME, held_out=FRAME)
    assert_equal(train(FRAME, held_out=turned).evals, first.evals)
    train(FRAME, checkpoint=tmp_path)
    for params in first.params, fu.load(tmp_path)[0].params, fu.unroll(fu.random.key(0), make(), FRAME, steps=3)[0][0]:
        again = train(turned, params=params)
        assert again.record["columns"] == ["a", "b"]
        assert_close(again.params, train(X, params=first.params).params)


def test_the_bar_counts_steps(capsys):
    sweep(seeds=4, chunk=3, steps=7, progress=True)
    assert "7/7" in capsys.readouterr().err
    sweep()
    assert capsys.readouterr().err == ""


def test_what_vmap_refuses_points_to_the_manual():
    with pytest.raises(RuntimeError, match=r"docs/vmap\.md"):
        sweep(make=lambda: fu.map_params(lambda p, key, x: p + p.item()), params=X[0, 0])


def small_vae(latent=2, beta=1.0):
    return vae.algorithm(vae.mlp(2, [4], latent), fu.optim.adam(), beta=beta)


def branching(lr, wide):
    return mean_finder(lr, noise=1.0 if wide else 0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X / 0}, "`data` has NaN or infinite.*drop"),
        ({"held_out": X.log()}, "`held_out` has NaN or infinite.*drop"),
        ({"data": lambda config: X / (1 - config["seed"]), "chunk": 1}, "`data` has NaN"),
        ({"params": {"mean": X[0] / 0}}, r"`params` has NaN or infinite values at \['mean'\]"),
        ({"data": X[:0]}, "`data` is empty"),
        ({"data": X.tolist()}, "torch.tensor"),
        ({"data": {"x": X, "y": X[1:]}}, "`data` have different row counts"),
        ({"held_out": X[:, :1]}, "rows of `held_out` have shape"),
        ({"batch_size": 41}, "`batch_size` is 41, but the data has 40 rows; lower"),
        ({"data": rows_of, "seeds": [3, 0], "batch_size": 21, "chunk": 1}, "`batch_size` is 21"),
        ({"make": kmeans.algorithm, "static": {"k": [2, 41]}}, "`k` is 41, but the data has only 40 rows; lower"),
        ({"make": gmm.algorithm, "static": {"k": [41]}}, "`k` is 41"),
        ({"make": small_vae}, r"\[0, 1\], but `data`.*likelihood='gaussian'"),
        ({"make": small_vae, "data": X.sigmoid(), "held_out": X}, r"\[0, 1\], but `held_out`"),
        ({"grid": {"rate": [1]}}, r"`grid`.*make\(lr=0.1, noise=0.0\).*'rate'"),
        ({"make": branching, "grid": {"lr": [1]}}, "missing a required argument: 'wide'"),
        ({"grid": {"lr": [1]}, "static": {"lr": [1]}}, "both `grid` and `static`"),
        ({"grid": {"seed": [1]}}, "use `seeds`"),
        ({"grid": {"lr": 0.1}}, r"`grid\['lr'\]` must be a list"),
        ({"grid": {"lr": []}}, "is empty"),
        ({"grid": {"lr": ["high", "low"]}}, r"`grid\['lr'\]`.*move it to `static`"),
        ({"grid": {"lr": [[1], [1, 2]]}}, r"`grid\['lr'\]`.*move it to `static`"),
        (
            {"make": small_vae, "data": X.sigmoid(), "grid": {"beta": [1], "latent": [2, 4]}},
            r"\['latent'\] in `grid`.*`static`",
        ),
        ({"make": branching, "grid": {"lr": [1], "wide": [True, False]}}, r"\['wide'\] in `grid`.*`static`"),
        ({"keep_best": ("los", "min")}, r"`keep_best` names the unknown metric 'los'; use one of \['loss'\]"),
        ({"stop": fu.plateau("val/loss", "min", tol=0)}, "`stop` names.*pass `held_out`"),
        ({"keep_best": ("loss", "lowest")}, "`mode` must be one of"),
        ({"keep_best": "loss"}, r"`keep_best` must be \(metric, mode\)"),
        ({"make": lambda: mean_finder()._replace(evaluate=None), "held_out": X}, "no `evaluate`"),
        ({"make": mean_finder()}, "pass `lambda: algorithm`"),
        ({"make": lambda: None}, "expected an Algorithm"),
        ({"make": lambda: fu.map_params(lambda p, key, x: torch.rand(())), "params": X[0, 0]}, "fu.random"),
        ({"make": lambda lr: mean_finder(lr * np.random.rand()), "grid": {"lr": [1]}}, "fu.random"),
        ({"data": FRAME, "held_out": FRAME.rename(columns={"b": "c"})}, r"`held_out`.*lacks \['b'\].*has \['c'\]"),
        ({"make": small_vae, "data": np.full((4, 2), 300, "u2")}, "from 300 to 300"),
        ({"seeds": 0}, "`seeds` must be at least 1"),
        ({"seeds": [1, 1]}, "`seeds` repeats"),
        ({"steps": 1e3}, "`steps` must be a Python int"),
        ({"epochs": 2}, "`sweep` needs `steps`.*'batch_size'.*it got.*'epochs'"),
        ({"make": lambda: fu.descend(None, fu.nn.linear(2, 1).init, fu.optim.sgd(1))}, "lambda key, data: net.init"),
        ({"chunk": 0}, "`chunk` must be at least 1"),
        ({"data": lambda config: X + np.random.default_rng().random(), "chunk": 1}, r"config\['seed'\]"),
    ],
)
def test_bad_input_is_refused_before_any_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        sweep(**options)
    assert not any(run.record["steps_taken"] for run in caught.value.runs)
