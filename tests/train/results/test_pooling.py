"""Runs are pooled only as seeds of one experiment, however it was split, and ranked by the params that they kept."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import assert_close, mean_finder, normal

X = normal(0, 40, 2)
LINEAR = torch.nn.Linear(2, 2)
RATES = [0.1, 0.3, 1e30]


def sweep(make=mean_finder, data=X, **options):
    return fu.sweep(make, data, **{"seeds": 2, "steps": 3, "batch_size": 8, "progress": False, **options})


def resampling(x):
    return lambda config: x[config["seed"] :]


resampled = resampling(X)


@pytest.fixture(scope="module")
def whole():
    return {data: sweep(data=[X, resampled][data], seeds=4, grid={"lr": RATES}, held_out=X) for data in (0, 1)}


@settings(max_examples=8)
@given(st.permutations(range(4)), st.sets(st.integers(1, 3)), st.integers(1, 7), st.booleans(), st.integers(0, 1))
def test_any_split_into_chunks_and_joined_sweeps_gives_the_same_table(whole, seeds, cuts, chunk, static, data):
    parts = [
        sweep(data=[X, resampled][data], seeds=seeds[a:b], chunk=chunk, held_out=X, **{kind: {"lr": RATES}})
        for (a, b), kind in zip(
            itertools.pairwise([0, *sorted(cuts), 4]), itertools.cycle(["grid", "static" if static else "grid"])
        )
    ]
    joined = fu.Runs(itertools.chain(*parts))
    assert_close(*(torch.tensor(runs.summary("val/loss").to_numpy()).nan_to_num() for runs in (joined, whole[data])))
    for run in whole[data]:
        (own,) = joined.select(**run.config)
        assert (own.status, own.failure) == (run.status, run.failure)
        assert_close(own.history, run.history)


def weighted(beta):
    return fu.descend(lambda w, key, x: (beta * w * w, {}), lambda key, x: torch.ones(()), fu.optim.sgd(0.1))


def configured(config):
    return fu.descend(lambda w, key, x: (config["beta"] * w.mean(), {}), lambda key, x: torch.ones(()), fu.optim.sgd(1))


def scheduled(rate):
    return mean_finder(rate)


def gaussian(activation):
    return vae.algorithm(vae.mlp(2, [4], 2, likelihood="gaussian", activation=activation), fu.optim.adam())


def dropping(p):
    module = torch.nn.Sequential(copy.deepcopy(LINEAR), torch.nn.Dropout(p))
    net = fu.nn.from_module(module, pretrained=True)
    return fu.descend(
        lambda w, key, x: (net.apply(w, x, key).sum(1), {}), lambda key, x: net.init(key), fu.optim.sgd(1)
    )


@pytest.mark.parametrize(
    ("first", "second", "fact"),
    [
        ({}, {"data": X + 1}, "the values of `data`"),
        ({}, {"data": X[1:], "fingerprint": False}, "`data`"),
        ({}, {"data": resampled}, "`data`"),
        ({"held_out": X}, {"held_out": X + 1}, "the values of `held_out`"),
        ({"data": resampling(X)}, {"data": resampling(X + 1)}, "the code or value of x in the inputs"),
        ({}, {"steps": 4}, "`steps`: 3 against 4"),
        ({"data": resampled}, {"data": resampled, "batch_size": 4}, "`batch_size`"),
        ({}, {"stop": fu.plateau("loss", "min", tol=0)}, "`stop`"),
        ({}, {"params": {"mean": X[0]}}, "the starting `params`"),
        ({}, {"make": lambda: mean_finder(0.2)}, "`algorithm`"),
        ({"make": lambda: weighted(1)}, {"make": lambda: weighted(4)}, "the code or value of beta: '1' against '4'"),
        ({"make": lambda: configured({"beta": 1})}, {"make": lambda: configured({"beta": 4})}, r".*config\['beta'\]"),
        (
            {"make": lambda: scheduled(lambda t: 0.1)},
            {"make": lambda: scheduled(lambda t: 0.2)},
            "the code or value of ",
        ),
        ({"make": lambda: gaussian(torch.tanh)}, {"make": lambda: gaussian(fu.nn.silu)}, "the code or value of "),
        ({"make": lambda: dropping(0.1)}, {"make": lambda: dropping(0.9)}, "the code or value of "),
    ],
)
def test_unlike_runs_are_not_pooled(first, second, fact, tmp_path):
    a, b = sweep(**first), sweep(seeds=[2, 3], **second)
    fu.save(tmp_path / "joined", fu.Runs([*a, *b]))
    for use in fu.Runs.summary, fu.plot.curves:
        with pytest.raises(ValueError, match=f"(?s)not seeds of one experiment.*- {fact}"):
            use(fu.load(tmp_path / "joined"), "loss")


def test_fits_and_a_sweep_of_a_model_that_is_built_anew_are_pooled():
    def make():
        return gaussian(torch.tanh)

    fits = [fu.fit(fu.random.key(seed), make(), X, steps=3, batch_size=8, progress=False) for seed in (2, 3)]
    assert fu.Runs([*sweep(make), *fits]).summary("elbo").runs.tolist() == [4]


def test_values_that_the_algorithm_does_not_read_may_differ(monkeypatch):
    parts = []
    for seed, beta in enumerate([1, 1.0]):
        monkeypatch.setitem(globals(), "mean", seed)  # the name of a method that the loss calls
        algorithm = configured({"beta": beta, "seed": seed})
        parts.append(fu.fit(fu.random.key(seed), algorithm, X, steps=2, params=normal(seed), progress=False))
    assert fu.Runs(parts).summary("loss").runs.tolist() == [2]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("watched", ["val/gap", "gap"])
def test_best_ranks_by_the_kept_params(watched, every):
    def make(floor, slope):
        def gap(count):
            return floor + slope * (count - 4).abs()

        return fu.Algorithm(
            lambda key, x, params=None: fu.State(torch.zeros(()), ()),
            lambda key, state, x: (fu.State(state.params + 1, ()), {"gap": gap(state.params)}),
            lambda count, key, x: {"gap": gap(count), "count": count},
        )

    options = {"steps": 10, "every": every, "held_out": X, "keep_best": (watched, "min"), "seeds": 1}
    runs = sweep(make, grid={"floor": [0, 3], "slope": [0.1, 2]}, **options)
    runs = fu.Runs([runs[1], runs[2]])  # the first falls lower, and ends higher
    assert runs.best(watched, "min") is runs[0]
    assert runs.best(lambda run: run.final(watched), "min") is runs[1]
    assert [run.kept("val/count") for run in runs] == [run.best_params for run in runs]
