import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fnunsup as fu
from fnunsup.models import hmm
from tests.helpers import assert_close, assert_equal, normal

KEY = fu.random.key(0)


def double(values):
    return torch.tensor(values, dtype=torch.float64)


EMISSIONS = {
    "categorical": hmm.Categorical(double([[0.7, 0.25, 0.05], [0.05, 0.15, 0.8]])),
    "poisson": hmm.Poisson(double([[0.5, 9.0], [4.0, 5.0]])),
    "gaussian": hmm.Gaussian(double([[0, 0], [2, -1]]), double([[[1, 0.5], [0.5, 1]], [[0.5, 0], [0, 2]]])),
}
each_emission = pytest.mark.parametrize("emission", EMISSIONS)


def model(emission):
    return hmm.Params(double([0.3, 0.7]), double([[0.9, 0.1], [0.2, 0.8]]), EMISSIONS[emission])


def one_step(params, data, **options):
    state, history = fu.unroll(KEY, hmm.algorithm(len(params.initial), **options), data, steps=1, params=params)
    return state.params, history["log_likelihood"][0]


def enumerated(params, x):
    """Every path as indicators [paths, time, states], and its log-joint, by SciPy's densities."""
    match params.emissions:
        case hmm.Categorical(probabilities):
            values = probabilities.log()[:, x[:, 0]]
        case hmm.Poisson(rates):
            values = double(stats.poisson(rates[:, None].numpy()).logpmf(x).sum(2))
        case hmm.Gaussian(means, covariances):
            values = double(
                np.stack([stats.multivariate_normal(*own).logpdf(x) for own in zip(means, covariances, strict=True)])
            ).view(2, -1)
    paths = torch.tensor(list(itertools.product(range(2), repeat=len(x))))
    joint = params.initial.log()[paths[:, 0]] + params.transitions.log()[paths[:, :-1], paths[:, 1:]].sum(1)
    return torch.eye(2).double()[paths], joint + values[paths, torch.arange(len(x))].sum(1)


@pytest.mark.parametrize(("emission", "expand"), [*((name, False) for name in EMISSIONS), ("gaussian", True)])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("lengths", [[8, 1, 5, 3], [7, 7, 7], [3] * 6])
def test_inference_and_a_step_against_enumeration(emission, expand, sparse, lengths):
    params = model(emission)
    x = hmm.sample(params, KEY, 1, sum(lengths))[0]
    if sparse:
        params = params._replace(transitions=double([[1, 0], [0.2, 0.8]]))
    sequences = list(x.split(lengths))
    joints = [enumerated(params, own) for own in sequences]
    totals = torch.stack([joint.logsumexp(0) for _, joint in joints])
    q = [torch.einsum("p,pti->ti", joint.softmax(0), at) for at, joint in joints]
    assert_close(hmm.log_prob(params, sequences), totals, rtol=1e-10, atol=0)
    assert_close(hmm.posterior(params, sequences).smoothed, q)
    assert_equal(hmm.viterbi(params, sequences), [at[joint.argmax()].argmax(1) for at, joint in joints])

    moves = sum(torch.einsum("p,pti,ptj->ij", joint.softmax(0), at[:, :-1], at[:, 1:]) for at, joint in joints)
    shares = (torch.cat(q) / torch.cat(q).sum(0)).T
    means = shares @ (torch.eye(3)[x[:, 0]] if emission == "categorical" else x).double()
    spreads = [torch.stack([x.T.cov(correction=0, aweights=w) for w in shares])] if emission == "gaussian" else []
    wanted = torch.stack([own[0] for own in q]).mean(0), moves / moves.sum(1, keepdim=True), means, *spreads
    data = torch.stack(sequences) if len(set(lengths)) == 1 else hmm.pack(sequences)
    got, likelihood = one_step(params, data, emission=emission, expand=expand, ridge=1e-14)
    assert_close([*fu.tree.leaves(got), likelihood], [*wanted, totals.sum() / len(x)], rtol=1e-8, atol=1e-10)
    assert (got.transitions[0, 1] == 0) == sparse


@each_emission
def test_fit_recovers_the_model_that_was_sampled(emission):
    truth = model(emission)
    x = hmm.sample(truth, KEY, 4, 1500)
    sequences = [own[: 1500 - 100 * i] for i, own in enumerate(x)]
    got = hmm.fit(KEY, sequences, 2, emission=emission, restarts=2, tol=1e-6)
    assert hmm.log_prob(got, sequences).sum() > hmm.log_prob(truth, sequences).sum()
    order = got.transitions.diagonal().argsort(descending=True)
    assert_close(got.transitions[order][:, order], truth.transitions, atol=0.04)
    assert_close(fu.tree.take(got.emissions, order), truth.emissions, rtol=0.1, atol=0.06)


@pytest.mark.filterwarnings("ignore:not converged")
@each_emission
@pytest.mark.parametrize("lengths", [[64], [1, 30, 2, 32]], ids=str)
def test_a_short_fit_takes_the_steps_of_the_algorithm(emission, lengths):
    x = list(hmm.sample(model(emission), KEY, 1, sum(lengths))[0].split(lengths))
    key = fu.random.key(fu.random.split(KEY, 1)[0])
    wanted = fu.fit(key, hmm.algorithm(2, emission=emission), hmm.pack(x), steps=2, progress=False).params
    assert_close(hmm.fit(KEY, x, 2, emission=emission, restarts=1, steps=2), wanted, rtol=1e-9, atol=1e-12)


def test_simulated_states_follow_the_chain():
    x, states = hmm.simulate(model("categorical"), KEY, 20_000, 3)
    a = model("categorical").transitions
    wanted = model("categorical").initial[:, None, None] * a[:, :, None] * a
    assert_close((states @ torch.tensor([4, 2, 1])).bincount().double() / 20_000, wanted.flatten(), atol=0.01)
    assert_close(x[states == 1][:, 0].bincount().double() / states.sum(), double([0.05, 0.15, 0.8]), atol=0.01)


@pytest.mark.parametrize("rate", [0, 0.3, 40, 1e6])
def test_poisson_draws_have_the_right_distribution(rate):
    x = hmm.sample(hmm.Params(double([1]), double([[1]]), hmm.Poisson(double([[rate]]))), KEY, 1, 5000).flatten()
    for level in x.double().quantile(double([0.1, 0.5, 0.9]), interpolation="lower"):
        assert (x <= level).double().mean() == pytest.approx(stats.poisson(rate).cdf(level), abs=0.025)


@each_emission
def test_sampling_under_vmap(emission):
    keys = fu.random.split(KEY)
    together = torch.func.vmap(lambda key: hmm.sample(model(emission), key, 2, 5))(keys)
    assert_close(together, torch.stack([hmm.sample(model(emission), key, 2, 5) for key in keys]))


@pytest.mark.parametrize("transitions", [[[0.5, 0.5], [0.5, 0.5]], [[1, 0], [0.5, 0.5]]])
@pytest.mark.parametrize(
    ("emission", "emissions", "x"),
    [
        ("gaussian", hmm.Gaussian(double([[0], [1000]]), double([[[1]], [[1]]])), [0, 1, -1, 0]),
        ("poisson", hmm.Poisson(double([[1], [1000]])), [0, 1, 2, 0]),
        ("categorical", hmm.Categorical(double([[0.5, 0.5, 0], [0, 0, 1]])), [0, 1, 1, 0]),
    ],
)
def test_an_unvisited_state_keeps_its_params(transitions, emission, emissions, x):
    before = hmm.Params(double([0.5, 0.5]), double(transitions), emissions)
    after, _ = one_step(before, torch.tensor(x).float().view(1, 4, 1), emission=emission)
    assert_close(after.transitions, double([[1, 0], [0.5, 0.5]]), rtol=1e-12, atol=1e-12)
    assert_equal(fu.tree.take(after.emissions, 1), fu.tree.take(emissions, 1))
    assert all(leaf.isfinite().all() for leaf in after.emissions)


def test_zero_transitions():
    transitions = torch.tensor([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
    emissions = hmm.Categorical(torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]]))
    got = hmm.posterior(hmm.Params(torch.eye(3)[0], transitions, emissions), torch.tensor([[[0], [1]]]))
    assert got.log_prob.item() == pytest.approx(-0.903868, abs=1e-6)
    assert_close(got.smoothed[0, -1], double([1 / 9, 8 / 9, 0]), rtol=1e-6, atol=0)


def test_no_drift_on_a_long_sequence():
    params = hmm.Params(
        torch.ones(2) / 2, torch.ones(2, 2) / 2, hmm.Categorical(torch.tensor([[0.6, 0.4], [0.4, 0.6]]))
    )
    assert hmm.log_prob(params, torch.zeros(1, 100_000, 1)).item() == pytest.approx(-69314.718, abs=1e-3)


@pytest.mark.parametrize("kind", ["full", "tied", "diagonal", "spherical"])
def test_tight_states_far_apart_keep_their_variances(kind):
    states = torch.arange(1200) // 50 % 2
    x = (1e6 * states.double() + 1e-3 * normal(0, 1200).double())[:, None]
    params = hmm.fit(KEY, x, 2, covariance=kind, restarts=2)
    wanted = torch.stack([x[states == i].var(correction=0) for i in range(2)]).sort().values
    wanted = wanted.mean(0, keepdim=True) if kind == "tied" else wanted
    assert_close(params.emissions.covariances.flatten().sort().values, wanted, rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_a_rare_tight_state_keeps_its_variance(kind):
    x, tight = normal(0, 1500).double(), 20 + 1e-5 * normal(1, 10).double()
    params = hmm.fit(KEY, torch.cat([x[:700], tight, x[700:]]), 2, covariance=kind, restarts=2)
    assert params.emissions.covariances.min() == pytest.approx(tight.var(correction=0).item(), rel=1e-4)


def test_a_start_under_which_the_data_is_impossible_diverges():
    start = hmm.Params(double([0.5, 0.5]), double([[0.5, 0.5]] * 2), hmm.Categorical(double([[1, 0]] * 2)))
    algorithm, x = hmm.algorithm(2, emission="categorical"), torch.tensor([[[0], [1], [0]]])
    state, _ = fu.unroll(KEY, algorithm, x, steps=1, params=start)
    assert not all(leaf.isfinite().all() for leaf in fu.tree.leaves(state))


def test_a_collapsed_state_does_not_win():
    x = torch.cat([normal(0, 40), torch.zeros(20), 5 + normal(1, 40)])
    sound = model("gaussian")._replace(emissions=hmm.Gaussian(double([[0], [5]]), double([[[1]], [[1]]])))
    trap = sound._replace(emissions=hmm.Gaussian(double([[0], [3]]), double([[[1e-6]], [[9]]])))
    with pytest.warns(hmm.CollapseWarning):
        collapsed = hmm.fit(KEY, x, 2, init=trap)
    winner = hmm.fit(KEY, x, 2, init=[trap, sound])
    assert hmm.log_prob(collapsed, x) > hmm.log_prob(winner, x)
    assert winner.emissions.covariances.min() > 0.1


def test_every_form_of_input_agrees():
    params = model("poisson")
    x = hmm.sample(params, KEY, 2, 9)
    totals, paths = hmm.log_prob(params, x), hmm.viterbi(params, x)
    assert paths.shape == (2, 9)
    for form in x.numpy(), x.to(torch.uint8), x.float(), list(x), [pd.DataFrame(own.numpy()) for own in x], hmm.pack(x):
        assert_close(hmm.log_prob(params, form), totals, rtol=1e-12)
        assert_equal(list(hmm.viterbi(params, form)), list(paths))
    assert_equal(hmm.viterbi(params, pd.DataFrame(x[0].numpy())), paths[0])


@pytest.mark.parametrize("packed", [False, True])
def test_held_out_sequences_get_their_likelihood_per_step(packed):
    x = hmm.sample(model("gaussian"), KEY, 7, 11)
    train, held_out = (hmm.pack(x[0]), hmm.pack([x[1, :4], x[2:].flatten(0, 1)])) if packed else (x[:2], x[2:])
    run = fu.fit(KEY, hmm.algorithm(2), train, held_out=held_out, steps=1, progress=False)
    wanted = hmm.log_prob(run.params, held_out).sum() / (59 if packed else 55)
    assert_close(run.evals["val/log_likelihood"][-1], wanted, rtol=1e-10)


def test_stepwise_em_reaches_the_batch_estimate():
    x = 1e4 + hmm.sample(model("gaussian"), KEY, 40, 30)
    wanted = hmm.fit(KEY, x, 2, restarts=2)
    algorithm = hmm.algorithm(2, rate=lambda count: (count + 1.0) ** -0.8)
    start = wanted._replace(emissions=wanted.emissions._replace(means=wanted.emissions.means + 0.3))
    state, _ = fu.unroll(KEY, algorithm, x, steps=24, batch_size=10, params=start)
    assert_close(state.params, wanted, atol=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"emission": "binomial"}, "`emission` must be one of"),
        ({"states": 7}, "only 6 steps"),
        ({"x": []}, "one number of features"),
        ({"x": [torch.zeros(3, 1), torch.zeros(3, 2)]}, "one number of features"),
        ({"x": [0, 1, 2]}, "torch.tensor"),
        ({"x": torch.tensor([0, math.nan])}, "NaN"),
        ({"x": torch.tensor([0, 0.5]), "emission": "poisson"}, "whole numbers"),
        ({"x": torch.tensor([0, -1]), "emission": "categorical"}, "whole numbers"),
        ({"x": torch.tensor([0, 10**12]), "emission": "categorical"}, "number them from 0"),
        ({"x": torch.zeros(4, 9), "emission": "categorical"}, "1 feature"),
        ({"emission": "categorical", "symbols": 3}, "the symbol 5"),
        ({"symbols": 6}, "`symbols` is for categorical"),
        ({"init": model("poisson")}, "agree with `emission`"),
        ({"init": model("gaussian")}, "1 features, but the model has 2"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hmm.fit(KEY, **{"x": torch.arange(6), "states": 2, **options})


def test_steps_of_time_are_never_shuffled():
    x = normal(0, 12, 1)
    for data, options, batch_size, message in [
        (x, {}, None, "hmm.pack"),
        (fu.tree.take(hmm.pack(x), fu.random.permutation(KEY, 12)), {}, None, "out of order"),
        (hmm.pack(x), {"rate": 0.5}, 4, "whole sequences"),
    ]:
        with pytest.raises(ValueError, match=message):
            fu.fit(KEY, hmm.algorithm(2, **options), data, steps=1, batch_size=batch_size, progress=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", range(3))
def test_earthquakes(real_data, seed):
    counts = pd.read_csv(real_data / "tables/earthquakes.csv")["count"]
    for states, published in enumerate([391.9189, 341.8787, 328.5275], 1):
        params = hmm.fit(fu.random.key(seed), counts, states, emission="poisson")
        assert -hmm.log_prob(params, counts).item() == pytest.approx(published, abs=5e-5)
    assert params.emissions.rates.flatten().sort().values.tolist() == pytest.approx([13.134, 19.713, 29.710], abs=2e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_packed_held_out_data_may_be_longer_than_the_training_data(packed):
    x = normal(0, 4, 12, 1)
    train, held_out = hmm.pack(x[0]) if packed else x[:3], hmm.pack([x[1, :5], x[2], x[3]])
    for run in fu.sweep(lambda: hmm.algorithm(2), train, held_out=held_out, seeds=2, steps=1, progress=False):
        assert_close(run.evals["val/log_likelihood"][-1], hmm.log_prob(run.params, held_out).sum() / 29)
    backwards = hmm.Packed(*(leaf.flip(0) for leaf in held_out))
    assert hmm.algorithm(2).evaluate(run.params, KEY, backwards)["log_likelihood"].isnan()


def test_hand_built_params_are_checked():
    params = model("gaussian")._replace(emissions=hmm.Gaussian(torch.zeros(2, 2), torch.ones(2, 2, 2).tril()))
    with pytest.raises(ValueError, match="symmetric"):
        hmm.log_prob(params, torch.zeros(3, 2))
    with pytest.raises(ValueError, match="symmetric"):
        hmm.sample(params, KEY, 1, 3)
    with pytest.raises(TypeError, match=r"hmm\.Params"):
        hmm.log_prob(params.emissions, torch.zeros(3, 2))


def test_the_sequences_of_a_list_keep_their_values_and_columns():
    assert hmm.pack([torch.tensor([2**24 + 1]), torch.ones(1)]).values.tolist() == [[2**24 + 1], [1]]
    table = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.raises(ValueError, match="different columns"):
        hmm.pack([table, table[["b", "a"]]])
