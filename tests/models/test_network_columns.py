"""The network methods take a DataFrame's columns by name."""

import functools
from functools import partial

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup import per_example
from fnunsup.models import autoencoder, classifier, dec, diffusion, gan, latent_diffusion, masked_tokens, moco, vae
from tests.helpers import assert_equal, normal

KEY, SGD, NAMES = fu.random.key(0), fu.optim.sgd(0.01), list("dacb")
TABLE, Y = pd.DataFrame(normal(0, 8, 4).numpy(), columns=NAMES), torch.arange(8) % 2
HIDDEN = normal(1, 8, 4) > 0
PLAIN, GAUSSIAN = autoencoder.mlp(4, [], 2), vae.mlp(4, [], 2, likelihood="gaussian")
MODELS = {
    autoencoder: PLAIN,
    vae: GAUSSIAN,
    gan: gan.mlp(4, [], 2, classes=2),
    diffusion: diffusion.mlp(4, [4], classes=2),
    latent_diffusion: latent_diffusion.Model(lambda x: x[:, :2], torch.clone, diffusion.mlp(2, [4])),
    classifier: classifier.with_head(PLAIN.encoder, 2, 2),
    moco: moco.with_head(PLAIN.encoder, 2, hidden=4, width=2, queue=4),
    masked_tokens: masked_tokens.cnn(2, 3, [1]),
}


def tokens(table):
    return (table > 0).astype(int)


def data_of(method, table):
    return (table, Y) if method in (gan, diffusion, classifier) else tokens(table) if method is masked_tokens else table


@functools.cache
def fitted(method):
    algorithm = method.algorithm(MODELS[method], SGD, *([fu.data.augment.jitter(0.1)] if method is moco else []))
    return fu.fit(KEY, algorithm, data_of(method, TABLE), steps=1, progress=False).params


def on(method, name, *before):
    return lambda x: getattr(method, name)(MODELS[method], fitted(method), *before, data_of(method, x))


def on_rows(method, name):
    return lambda x: getattr(method, name)(MODELS[method], fitted(method), x)


def masked(fn):
    hidden = pd.DataFrame(HIDDEN.numpy(), columns=NAMES).iloc[:, ::-1]
    return lambda x: fn(MODELS[masked_tokens], fitted(masked_tokens), tokens(x), hidden)


def clustered(x=TABLE):
    return dec.init(PLAIN, KEY, fitted(autoencoder), x, 2, restarts=1)


def latent_codes(x):
    encode = partial(vae.encode, GAUSSIAN, fitted(vae))
    return latent_diffusion.encode(MODELS[latent_diffusion]._replace(encode=encode), x)


CALLS = {
    **{f"autoencoder.{name}": on(autoencoder, name) for name in ("encode", "reconstruct", "error")},
    **{f"vae.{name}": on(vae, name) for name in ("encode", "traverse", "usage")},
    **{f"classifier.{name}": on_rows(classifier, name) for name in ("logits", "probabilities", "predict")},
    **{f"{m.__name__.split('.')[-1]}.evaluate": on(m, "evaluate", KEY) for m in MODELS if m is not moco},
    "vae.log_prob": lambda x: vae.log_prob(GAUSSIAN, fitted(vae), KEY, x, samples=2),
    "vae.interpolate": lambda x: vae.interpolate(GAUSSIAN, fitted(vae), x, x.iloc[::-1, ::-1]),
    "moco.encode": on(moco, "encode"),
    "masked_tokens.encode": on(masked_tokens, "encode"),
    "masked_tokens.logits": masked(masked_tokens.logits),
    "masked_tokens.fill": masked(masked_tokens.fill),
    "diffusion.standardize": lambda x: diffusion.standardize(fitted(diffusion), x),
    "diffusion.init": lambda x: diffusion.standardize(diffusion.init(MODELS[diffusion], KEY, (TABLE, Y)), x),
    "latent_diffusion.encode": latent_codes,
    "dec.init": lambda x: clustered(x).centers,
    "dec.probabilities": lambda x: dec.probabilities(PLAIN, clustered(), x),
    "classifier.init": lambda x: classifier.logits(
        MODELS[classifier], classifier.init(MODELS[classifier], KEY, fitted(autoencoder)), x
    ),
    "norms": lambda x: per_example.norms(partial(autoencoder.loss, PLAIN), fitted(autoencoder), KEY, x),
    "self_influence": lambda x: per_example.self_influence(
        partial(autoencoder.loss, PLAIN), [fitted(autoencoder)], KEY, x
    ),
}


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=3)
@given(order=st.permutations(NAMES).filter(lambda order: order != NAMES))
def test_any_order_of_columns_gives_the_same_result(name, order):
    assert_equal(CALLS[name](TABLE[order]), CALLS[name](TABLE))


@pytest.mark.parametrize("name", CALLS)
def test_other_columns_are_refused(name):
    with pytest.raises(ValueError, match=r"lacks \['a'\]"):
        CALLS[name](TABLE.rename(columns={"a": "z"}))


CONDITIONAL = {
    vae: vae.mlp(4, [], 2, likelihood="gaussian", condition_size=3),
    gan: gan.mlp(4, [], 2, condition_size=3),
    diffusion: diffusion.mlp(4, [4], condition_size=3),
}


@pytest.mark.parametrize("x", [TABLE, TABLE.to_numpy()], ids=["named features", "plain features"])
@pytest.mark.parametrize("method", CONDITIONAL, ids=lambda method: method.__name__)
def test_a_condition_is_matched_by_name(method, x, tmp_path):
    model, condition = CONDITIONAL[method], pd.DataFrame(normal(2, 8, 3).numpy(), columns=list("pqr"))
    fit = partial(fu.fit, KEY, method.algorithm(model, fu.optim.sgd(0.1)), steps=3, progress=False)
    fu.save(tmp_path / "params", fit((x, condition)).params)
    params = fu.load(tmp_path / "params")

    def results(condition):
        rows = [method.sample(model, params, KEY, 8, own) for own in (condition, condition.iloc[0])]
        return rows, method.evaluate(model, params, KEY, (x, condition)), fit((x, condition), params=params).params

    assert_equal(results(condition[list("rpq")]), results(condition))
    with pytest.raises(ValueError, match=r"`condition` must have the columns.*lacks \['p'\]"):
        method.sample(model, params, KEY, 8, condition.rename(columns={"p": "z"}))
