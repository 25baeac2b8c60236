"""Restarts that race must end where EM ends when every restart runs to its end, in fewer steps."""

import math

import pytest
import torch
from sklearn.mixture import GaussianMixture

import fnunsup as fu
from fnunsup.models import gmm, hmm
from fnunsup.models._shared import racing
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
STOP = fu.plateau("value", "max", tol=1e-9)


def climbing(tops, rates, *, counts=lambda run: True):
    """Runs that each close a share of the gap to their top in a step. It gives the winners and each run's steps."""
    tops, rates, taken = torch.tensor(tops).double(), torch.tensor(rates).double(), [0] * len(tops)

    def step(params):
        runs, gaps = params
        for run in runs.tolist():
            taken[run] += 1
        gaps = gaps * (1 - rates[runs])
        return (runs, gaps), tops[runs] - gaps.square()

    rules = racing.Rules(
        lambda keys: (torch.arange(len(keys)), torch.ones(len(keys)).double()),
        step,
        lambda now, before, momenta: (now[0], racing.onward(now[1], before[1], momenta)),
        lambda params: tops.nan_to_num()[params[0], None],
        size=1,
    )
    return racing.race(KEY, rules, restarts=len(tops), steps=1000, stop=STOP, counts=counts), taken


def test_momentum_shortens_a_crawl():
    (run,), taken = climbing([0.0], [0.005])
    assert run.status == "converged" and run.history["value"][-1] > -1e-6
    assert taken[0] < math.log(1e-7) / math.log(0.995**2) / 5


def test_a_slow_run_with_a_higher_top_overtakes_and_a_hopeless_one_rests():
    (run,), taken = climbing([0.0, 0.1, -50], [0.9, 0.02, 0.02])
    assert run.config["restart"] == 1 and run.history["value"][-1] == pytest.approx(0.1, abs=1e-6)
    assert taken[2] < 5


def test_a_run_that_follows_another_mostly_rests():
    _, taken = climbing([0.0, 0.0], [0.1, 0.1])
    assert taken[1] < taken[0] / 2


def test_runs_go_on_when_the_leader_does_not_count_or_fails():
    runs, _ = climbing([50.0, 0.0, math.nan], [0.9, 0.02, 0.5], counts=lambda run: run.config["restart"] != 0)
    assert [run.config["restart"] for run in runs] == [0, 1]
    assert runs[1].history["value"][-1] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "features"), [("full", 3), ("tied", 3), ("diag", 3), ("spherical", 3), ("full", 40), ("tied", 110)]
)
def test_the_winner_is_a_fixed_point_of_the_em_of_scikit_learn(kind, features):
    x = normal(0, 400, features).double() + 4 / features**0.5 * (torch.arange(400) % 3 == 0)[:, None]
    params = gmm.fit(KEY, x, 2, covariance=kind, tol=1e-12)
    own = params.covariances.squeeze(0 if kind == "tied" else 1)
    peer = GaussianMixture(2, covariance_type=kind, reg_covar=0, tol=1e-3, init_params="random", random_state=0)
    precisions = own.inverse() if kind in ("full", "tied") else 1 / own
    peer.set_params(weights_init=params.weights.numpy(), means_init=params.means.numpy())
    peer.set_params(precisions_init=precisions.numpy()).fit(x.numpy())
    assert_close((params.means, own), (torch.tensor(peer.means_), torch.tensor(peer.covariances_)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("model", [gmm, hmm])
def test_a_race_ends_as_high_as_a_sweep_of_the_same_restarts(model):
    x = normal(1, 240, 2).double() + 2.5 * torch.tensor([[0, 0], [1, 0], [0, 1]])[torch.arange(240) // 10 % 3]
    data, seeds = hmm.pack(x) if model is hmm else x, fu.random.split(KEY, 4).tolist()
    stop = fu.plateau("log_likelihood", "max", tol=1e-8)
    runs = fu.sweep(lambda: model.algorithm(3), data, seeds=seeds, steps=500, stop=stop, progress=False)
    best = max(model.log_prob(run.params, x).sum() for run in runs)
    assert model.log_prob(model.fit(KEY, x, 3, restarts=4), x).sum() > best - 1e-3


def test_only_runs_with_close_values_are_compared():
    count = 200_000  # a table of all pairs would not fit in memory
    runners = [racing._Runner(value=-float(i // 2)) for i in range(count)]
    going = racing._hopeful(list(range(count)), runners, torch.full((count, 2), 0.5), horizon=10)
    assert going == list(range(0, count, 2))
