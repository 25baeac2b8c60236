"""A size that cannot work is refused before training, and the remedy in the message works."""

from types import SimpleNamespace

import psutil
import pytest
import torch

import fnunsup as fu
from fnunsup import evaluate
from fnunsup.models import boltzmann, factor_analysis, gmm, hmm, likelihood, markov, nmf, rbm
from fnunsup.models._shared import chains
from tests.helpers import assert_close, normal
from tests.memory import largest_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEY = fu.random.key(0)
BRIEF = {"restarts": 1, "steps": 2}


def with_free(monkeypatch, size):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=size))


def through_fit(algorithm, data):
    return fu.fit(KEY, algorithm, data, steps=1, progress=False)


@pytest.mark.parametrize("kind", ["full", "tied"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, kind: gmm.fit(KEY, x, 2, covariance=kind, **BRIEF),
        lambda x, kind: gmm.fit(KEY, x, 2, covariance=kind, prior=gmm.Prior(), **BRIEF),
        lambda x, kind: hmm.fit(KEY, x, 2, covariance=kind, **BRIEF),
        lambda x, kind: through_fit(gmm.algorithm(2, covariance=kind), x),
        lambda x, kind: fu.sweep(lambda: hmm.algorithm(2, covariance=kind), x[None], seeds=2, steps=1, progress=False),
    ],
)
def test_matrices_of_twenty_thousand_features(call, kind, monkeypatch):
    with_free(monkeypatch, 16e9)
    x = normal(0, 12, 20_000)
    with pytest.raises(MemoryError, match='pass covariance="diagonal"'):
        call(x, kind)
    if kind == "full":
        assert largest_tensor(lambda: call(x, "diagonal"))[1] < 20_000**2 / 10


@pytest.mark.parametrize("model", [gmm, factor_analysis, rbm, boltzmann])
def test_a_draw_too_large_for_memory(model):
    params = model.fit(KEY, (normal(0, 50, 4) > 0).double(), 1, steps=2)
    with pytest.raises(MemoryError, match="lower `n`"):
        model.sample(params, KEY, 10**13)


def test_fewer_rows_than_features_determine_no_matrix():
    x = normal(0, 38, 1200) + 3 * (torch.arange(38) % 2)[:, None]
    for call in gmm.fit, hmm.fit, lambda *args: evaluate.stability(*args, method="gmm"):
        with pytest.raises((ValueError, MemoryError), match='pass covariance="diagonal"'):
            call(KEY, x, 2)
    with pytest.raises(ValueError, match=r'38 rows cannot .* covariance="diagonal", or leave "bic" out'):
        evaluate.choose_k(KEY, x, range(1, 4))
    assert evaluate.choose_k(KEY, x, range(1, 4), covariance="diagonal", resamples=2).best["bic"] == 2
    assert evaluate.choose_k(KEY, x, range(1, 4), criteria=["silhouette"]).best["silhouette"] == 2


def gappy(rows, features):
    return normal(0, rows, features).index_fill(0, torch.tensor([0]), torch.nan)


COUNTS = torch.arange(50_000) % 7


@pytest.mark.parametrize(
    ("call", "too_large", "small", "remedy"),
    [
        (lambda n: hmm.fit(KEY, COUNTS, n, emission="poisson", **BRIEF), 20_000, 3, "lower `states`"),
        (lambda n: hmm.fit(KEY, COUNTS, 2, emission="categorical", symbols=n, **BRIEF), 10**10, 7, "without gaps"),
        (lambda k: gmm.fit(KEY, normal(0, 4000, 500), k, covariance="diag", **BRIEF), 4000, 2, "lower `k`"),
        (lambda k: factor_analysis.fit(KEY, gappy(400, 2000), k, **BRIEF), 390, 2, "lower `k`"),
        (lambda n: rbm.fit(KEY, torch.eye(100), n, steps=1), 10**8, 2, "lower `hidden`"),
        (
            lambda rows: likelihood.fit(KEY, normal(0, rows), lambda p, x: -(x - p.sum()).square(), torch.ones(200)),
            3 * 10**6,
            10,
            "a sample of the rows",
        ),
    ],
)
def test_a_model_too_large_for_memory(call, too_large, small, remedy, monkeypatch):
    with_free(monkeypatch, 4e9)
    with pytest.raises(MemoryError, match=remedy):
        call(too_large)
    assert all(leaf.isfinite().all() for leaf in fu.tree.leaves(call(small)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: gmm.fit(KEY, x, 2, restarts=8, steps=3),
        lambda x: nmf.fit(KEY, x.abs(), 2, restarts=8, steps=3),
        lambda x: evaluate.stability(KEY, x, 2, resamples=3).adjusted_rand,
    ],
)
def test_restarts_that_do_not_fit_together_take_turns(call, monkeypatch):
    x = normal(0, 600, 10).double() + 4 * (torch.arange(600) % 2)[:, None]
    wanted, free, fitted = call(x), 2e6, 0
    refusal = ""
    while free > 1:  # down to where not even one run fits
        with_free(monkeypatch, free := free / 2)
        try:
            assert_close(call(x), wanted, rtol=1e-6, atol=1e-8)
            fitted += 1
        except MemoryError as error:
            refusal = str(error)
            break
    assert fitted and "one run at a time" in refusal and "chunk" not in refusal


def test_many_short_sequences_take_no_room_for_each_pair_of_states(monkeypatch):
    states, values = 30, normal(0, 200, 3, 30)
    transitions = (torch.eye(states) + torch.eye(states).roll(1, 1)) / 2

    def infer():
        arguments = torch.ones(states) / states, transitions, values
        return markov.forward_backward(*arguments), markov.viterbi(*arguments)

    wanted = infer()
    monkeypatch.setattr(chains, "_PAIRS", 10 * states**2)
    assert_close(infer(), wanted, rtol=1e-10, atol=1e-12)
    _, largest = largest_tensor(lambda: markov.forward_backward(torch.ones(states) / states, transitions, values))
    assert largest < 2 * values.numel()
