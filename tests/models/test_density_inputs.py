"""The mixtures, chains, factor models and machines take columns by name, and values of any dtype."""

import functools

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup.models import boltzmann, fabia, factor_analysis, gmm, hmm, kmeans, max_entropy, rbm
from tests.helpers import assert_close, assert_equal, normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KEY = fu.random.key(0)
BITS = normal(0, 60, 1) + normal(1, 60, 5) > torch.linspace(-1, 1, 5)
TABLE = pd.DataFrame(BITS.double().numpy(), columns=list("edcba"))
BRIEF = {"restarts": 1, "steps": 3}
orders = given(st.permutations(list(TABLE)))


def keyed(fn):
    return lambda params, x: fn(params, KEY, x)


def resampled(params, x):
    return factor_analysis.bootstrap(KEY, params, x, resamples=2, steps=2)


def rotated_scores(params, x):
    return factor_analysis.transform(factor_analysis.varimax(params), x)


# How to fit, and the functions of params and rows.
METHODS = {
    "gmm": (
        lambda x, **init: gmm.fit(KEY, x, 2, **BRIEF, **init),
        [gmm.log_prob, gmm.assign, gmm.responsibilities, gmm.bic, gmm.aic],
    ),
    "variational": (lambda x: gmm.fit(KEY, x, 2, variational=True, **BRIEF), [gmm.log_prob]),
    "hmm": (lambda x, **init: hmm.fit(KEY, x, 2, **BRIEF, **init), [hmm.log_prob, hmm.posterior, hmm.viterbi]),
    "poisson": (lambda x: hmm.fit(KEY, [x], 2, emission="poisson", **BRIEF), [lambda p, x: hmm.log_prob(p, [x, x])]),
    "kmeans": (lambda x, **init: kmeans.fit(KEY, x, 3, **BRIEF, **init), [kmeans.assign, kmeans.cost]),
    "plus_plus": (lambda x: kmeans.plus_plus(KEY, x, 3), [kmeans.assign]),
    "factor_analysis": (
        lambda x: factor_analysis.fit(KEY, x, 2, **BRIEF),
        [factor_analysis.log_prob, factor_analysis.transform, factor_analysis.impute, resampled, rotated_scores],
    ),
    "fabia": (lambda x: fabia.fit(KEY, x, 2, **BRIEF), [fabia.transform, fabia.log_prob, fabia.biclusters]),
    "boltzmann": (
        lambda x: boltzmann.fit(KEY, x, steps=3),
        [boltzmann.log_prob, boltzmann.energy, keyed(boltzmann.gibbs)],
    ),
    "hidden": (lambda x: boltzmann.fit(KEY, x, 1, **BRIEF), [boltzmann.transform]),
    "rbm": (
        lambda x: rbm.fit(KEY, x, 2, steps=3),
        [rbm.transform, rbm.free_energy, rbm.log_prob, keyed(rbm.gibbs), keyed(rbm.evaluate)],
    ),
    "gaussian_rbm": (lambda x: rbm.fit(KEY, x, 2, visible="gaussian", steps=3), [rbm.log_prob]),
}


@functools.cache
def fitted(name):
    return METHODS[name][0](TABLE)


@pytest.mark.parametrize("name", METHODS)
@settings(max_examples=4)
@orders
def test_columns_in_any_order_give_the_same_result(name, order):
    for fn in METHODS[name][1]:
        assert_close(fn(fitted(name), TABLE[order]), fn(fitted(name), TABLE.to_numpy()), rtol=1e-6, atol=1e-9)
        with pytest.raises(ValueError, match=r"lacks \['a'\]"):
            fn(fitted(name), TABLE[order].rename(columns={"a": "z"}))


@pytest.mark.parametrize("name", ["gmm", "hmm", "kmeans"])
@settings(max_examples=3)
@orders
def test_a_start_sets_the_order(name, order):
    fit, (fn, *_) = METHODS[name]
    wanted = fn(fit(TABLE, init=fitted(name)), TABLE)
    for init in fitted(name), [fitted(name)]:
        assert_equal(fn(fit(TABLE[order], init=init), TABLE[order]), wanted)
    with pytest.raises(ValueError, match="`init` holds params with different columns"):
        fit(TABLE, init=[fitted(name), fit(TABLE[sorted(TABLE)])])


@settings(max_examples=4)
@orders
def test_other_tables_of_the_features_are_matched(order):
    centers = TABLE.drop_duplicates()[:3]
    assert_equal(kmeans.fit(KEY, TABLE, 3, init=centers[order]), kmeans.fit(KEY, TABLE, 3, init=centers))

    priors = [gmm.Prior(mean=own.mean(), shrinkage=9, scale=own.cov()) for own in (TABLE, TABLE[order])]
    assert_close(*(gmm.fit(KEY, TABLE, 1, prior=prior, **BRIEF) for prior in priors), rtol=1e-12)

    states = [own.assign(h=1.0) for own in (TABLE[order], TABLE)]
    assert_equal(*(boltzmann.energy(fitted("hidden"), own) for own in states))

    model = max_entropy.discrete(lambda x: x[:, 0], TABLE.drop_duplicates())
    params = max_entropy.fit(model, [0.3])
    assert_equal(max_entropy.log_prob(model, params, TABLE[order]), max_entropy.log_prob(model, params, TABLE.values))


def test_packed_sequences_keep_their_columns():
    params, shuffled = METHODS["hmm"][0](hmm.pack([TABLE, TABLE[:9]])), TABLE[sorted(TABLE)]
    assert_equal(hmm.log_prob(params, shuffled), hmm.log_prob(params, hmm.pack(TABLE)))
    with pytest.raises(ValueError, match="must be packed from the columns of `params`"):
        hmm.log_prob(params, hmm.pack(shuffled))


@pytest.mark.parametrize("name", METHODS)
def test_every_dtype_gives_the_result_of_float32(name):
    fit, functions = METHODS[name]

    def results(x):
        params = fit(x)
        return fu.tree.map(torch.Tensor.double, [params, *(fn(params, x) for fn in functions)])

    wanted = results(BITS.float())
    for dtype in torch.bool, torch.uint8, torch.uint16, torch.bfloat16:
        assert_close(results(BITS.to(dtype)), wanted)


@pytest.mark.parametrize("form", [lambda x: x[:4], factor_analysis.masked], ids=["wide", "masked"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float16])
def test_every_path_of_factor_analysis_takes_any_dtype(form, dtype):
    fit = METHODS["factor_analysis"][0]
    assert_close(fit(form(BITS.to(dtype))), fit(form(BITS.float())))


def test_packed_sequences_keep_their_columns_in_the_loop():
    train = functools.partial(fu.fit, KEY, hmm.algorithm(2), hmm.pack(TABLE), steps=1, progress=False)
    params, shuffled = train(held_out=hmm.pack(TABLE[:9])).params, TABLE[sorted(TABLE)]
    assert_equal(hmm.log_prob(params, shuffled), hmm.log_prob(params, TABLE))
    with pytest.raises(ValueError, match="`held_out` must be packed from the columns of `data`"):
        train(held_out=hmm.pack(shuffled))


def test_a_table_with_gaps_keeps_its_columns_in_the_loop():
    gappy = TABLE.mask(normal(2, 60, 5).numpy() > 1)
    data, shuffled = factor_analysis.masked(gappy), factor_analysis.masked(gappy[sorted(gappy)])
    train = functools.partial(fu.fit, KEY, factor_analysis.algorithm(1), steps=2, progress=False)
    run = train(data, held_out=shuffled)
    assert_equal(run.evals, train(data, held_out=data).evals)
    assert_equal(train(shuffled, params=run.params).params, train(data, params=run.params).params)
    assert_equal(factor_analysis.impute(run.params, shuffled), factor_analysis.impute(run.params, gappy))


def test_packed_sequences_keep_the_names_of_any_table_among_them():
    table = pd.DataFrame(normal(0, 30, 2).numpy(), columns=["a", "b"])
    params, swapped = hmm.fit(KEY, table, 1, restarts=1), table[["b", "a"]]
    with pytest.raises(ValueError, match="packed from the columns of `params`"):
        hmm.log_prob(params, hmm.pack([swapped.to_numpy(), swapped]))
