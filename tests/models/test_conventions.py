"""What one method teaches holds for the others: names, the order of arguments, their documentation, and behaviour.

Every module of `fu.models` belongs in one of the four tables below, and then gets the tests of its kind.
"""

import inspect
import pkgutil
import re
import warnings
from functools import partial

import pytest
import torch

import fnunsup as fu
from fnunsup import models as m
from fnunsup import nn
from tests.helpers import assert_close, assert_equal, normal

KEY, SGD = fu.random.key(0), fu.optim.sgd(0.1)
PIXELS, LABELS = fu.random.randint(KEY, (6, 1, 4, 4), 0, 256).byte(), torch.arange(6) % 2
X = (normal(0, 40, 2) @ normal(1, 2, 6) + normal(2, 40, 6)).abs()
BITS = (X > 1).float()
ENCODER = nn.sequential(nn.flatten, nn.linear(16, 3))
TWO_VIEWS = m.barlow_twins, m.byol, m.moco, m.simclr, m.vicreg

# Methods that train networks, each with a small `Model`.
NETWORKS = {
    m.autoencoder: m.autoencoder.mlp((1, 4, 4), [], 2, loss="cross_entropy"),
    m.classifier: m.classifier.with_head(ENCODER, 3, 2),
    m.clip: m.clip.Model(ENCODER, nn.embedding(2, 3)),
    m.dec: m.autoencoder.mlp((1, 4, 4), [], 2),
    m.diffusion: m.diffusion.mlp(3, [4]),
    m.gan: m.gan.cnn((1, 4, 4), [2], 2),
    m.latent_diffusion: m.latent_diffusion.Model(
        lambda x: x[:, :2], lambda z: z[:, [0, 1, 1]], m.diffusion.mlp(2, [4])
    ),
    m.mae: m.mae.vit((1, 4, 4), 2, 4, 1, 1),
    m.masked_tokens: m.masked_tokens.cnn(2, 3, [1]),
    m.rotation: m.rotation.with_head(ENCODER, 3),
    m.sparse_autoencoder: m.sparse_autoencoder.Model(16, 20, 2),
    m.vae: m.vae.cnn((1, 4, 4), [2], 2),
    **{method: method.with_head(ENCODER, 3, hidden=4, width=2) for method in TWO_VIEWS},
}
# Classical methods that keep the best of several restarts, each with the arguments of `fit` after the key.
ITERATIVE = {
    m.boltzmann: (BITS, 1),
    m.fabia: (X, 2),
    m.factor_analysis: (X, 1),
    m.gmm: (X, 2),
    m.hmm: (X[:, :1], 2),
    m.ica: (X,),
    m.kmeans: (X, 5),
    m.likelihood: (X, lambda mean, x: -(x - mean).square().sum(1), lambda key, x: x[0]),
    m.mds: (fu.metrics.pairwise_distances(X),),
    m.nmf: (X, 2),
    m.projection_pursuit: (X,),
    m.som: (X, (2, 2)),
    m.tsne: (X,),
}
# The other classical methods, each with a call of `fit`. One that draws nothing takes no key.
OTHER_FITS = {
    m.agglomerative: partial(m.agglomerative.fit, X, 2),
    m.dbscan: partial(m.dbscan.fit, X, 1.0),
    m.isomap: partial(m.isomap.fit, X),
    m.kernel_pca: partial(m.kernel_pca.fit, X, 2),
    m.lle: partial(m.lle.fit, X),
    m.max_entropy: partial(m.max_entropy.fit, m.max_entropy.discrete(lambda x: x, torch.eye(2)[:, :1]), [0.5]),
    m.pca: partial(m.pca.fit, X, 2),
    m.random_projection: partial(m.random_projection.fit, KEY, X, 2),
    m.rbm: partial(m.rbm.fit, KEY, BITS, 2, steps=2, batch_size=8),
    m.spectral_biclustering: partial(m.spectral_biclustering.fit, KEY, X, 2, restarts=1),
    m.spectral_clustering: partial(m.spectral_clustering.fit, KEY, X, 2),
    m.umap: partial(m.umap.fit, KEY, X, steps=2),
}
# Functions that methods are built from, with nothing to fit.
TOOLS = m.markov, m.noise_schedules, m.samplers

CLASSICAL = [*ITERATIVE, *OTHER_FITS]
MODULES = [*NETWORKS, *CLASSICAL, *TOOLS]

# How each signature starts. "a|b" allows either name.
NETWORK_SIGNATURES = {
    "init": "model key",
    "loss": "model params key batch",
    "evaluate": "model params key data",
    "encode": "model params x|tokens",
    "decode": "model params z",
    "sample": "model params key n condition",
    "algorithm": "model optimizer",
}
CLASSICAL_SIGNATURES = {
    "transform": "params x",
    "inverse_transform": "params z",
    "sample": "params key n",
}
EXCEPTIONS = {
    "latent_diffusion.encode": "model data",  # its autoencoder is frozen, so there are no params
    "max_entropy.fit": "model moments",  # it is fitted to moments, not to rows
    "max_entropy.sample": "model params key n",
    "mds.fit": "key distances",
    "mds.transform": "coordinates distances new",  # its rows are known by their distances alone
}
ABSENT = {
    m.latent_diffusion: {"init", "loss"},  # they are those of `diffusion`
    m.dbscan: {"Params"},  # it gives labels, and no model
    m.spectral_clustering: {"Params"},  # likewise
    m.likelihood: {"Params"},  # they are the user's own
}


def name_of(module):
    return module.__name__.removeprefix("fnunsup.models.")


def each(modules, but=()):
    return pytest.mark.parametrize("method", [module for module in modules if module not in but], ids=name_of)


def having(name, modules):
    return [module for module in modules if hasattr(module, name)]


def arguments(fn):
    return inspect.signature(fn).parameters


def public_functions(module):
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    offered = {name: getattr(module, name) for name in getattr(module, "__all__", defined) if name[0] != "_"}
    return {name: value for name, value in offered.items() if inspect.isfunction(value)}


# Names, signatures and docstrings


def test_every_module_is_exported_and_in_one_table():
    files = sorted(module.name for module in pkgutil.iter_modules(m.__path__) if module.name[0] != "_")
    assert sorted(map(name_of, MODULES)) == files
    assert sorted(name for name in m.__all__ if inspect.ismodule(getattr(m, name))) == files


@each([*NETWORKS, *CLASSICAL])
def test_a_method_has_the_names_of_its_kind(method):
    if method in NETWORKS:
        wanted = {"Model", "Params", "init", "loss", "algorithm"}
        assert hasattr(method, "encode") or hasattr(method, "sample") or hasattr(method, "assign")
    else:
        wanted = {"Params", "fit", "algorithm"} if method in ITERATIVE else {"Params", "fit"}
    offered = {name for name in getattr(method, "__all__", vars(method)) if name in wanted}
    assert wanted - offered == ABSENT.get(method, set())


@each([*NETWORKS, *CLASSICAL])
def test_arguments_have_the_usual_names_and_order(method):
    keyless = method in OTHER_FITS and OTHER_FITS[method].args[0] is not KEY
    usual = NETWORK_SIGNATURES if method in NETWORKS else {**CLASSICAL_SIGNATURES, "fit": "x" if keyless else "key x"}
    for name in usual.keys() & public_functions(method).keys():
        start = EXCEPTIONS.get(f"{name_of(method)}.{name}", usual[name]).split()
        found = list(arguments(getattr(method, name)))[: len(start)]
        assert len(found) == len(start) and all(map(re.fullmatch, start, found)), f"{name} starts with {found}"


@each(having("algorithm", MODULES))
def test_an_option_has_one_default_in_a_method(method):
    of_algorithm = arguments(method.algorithm)
    for name in {"fit", "loss", "evaluate"} & public_functions(method).keys():
        for option in arguments(getattr(method, name)).values():
            if option.kind is option.KEYWORD_ONLY and option.name in of_algorithm:
                assert option.default == of_algorithm[option.name].default, f"`{option.name}` of {name}"


@each(ITERATIVE)
def test_the_options_of_the_search_are_keywords_in_one_order(method):
    given = arguments(method.fit)
    keywords = [name for name, own in given.items() if own.kind is own.KEYWORD_ONLY]
    search = [name for name in ("restarts", "init", "steps", "tol") if name in keywords]
    assert {"restarts", "steps"} <= set(search)
    assert [name for name in keywords if name in search] == search


@each(MODULES)
def test_a_docstring_gives_every_argument_and_no_other(method):
    faults = {}
    for name, fn in public_functions(method).items():
        text = inspect.getdoc(fn) or ""
        section = re.search(r"(?m)^Args:\n((?:    .*\n?)+)", text)
        entries = re.findall(r"(?m)^    ([\w*, ]+):", section[1]) if section else []
        documented = set(re.findall(r"\w+", " ".join(entries)))
        wrong = (documented ^ arguments(fn).keys()) - ({"key", "params", "model"} & arguments(fn).keys())
        if wrong or not text:
            faults[name] = sorted(wrong) or "no docstring"
    assert faults == {}


@each([*NETWORKS, *CLASSICAL])
def test_the_main_entry_point_has_an_example(method):
    entry = method.algorithm if method in NETWORKS else method.fit
    assert ">>> " in entry.__doc__ or ">>> " in method.__doc__


# The behaviour of the network methods


def data_of(method, images=PIXELS / 255):
    special = {
        m.classifier: (images, LABELS),
        m.clip: (images, LABELS),
        m.diffusion: normal(0, 6, 3),
        m.latent_diffusion: normal(0, 6, 3),
        m.masked_tokens: (normal(0, 6, 9) > 0).long(),
        m.sparse_autoencoder: images.flatten(1),
    }
    return special.get(method, images)


def views_of(method):
    return {"augment": fu.data.augment.jitter(0.1)} if method in TWO_VIEWS else {}


def start_of(method):
    """DEC alone cannot start from nothing."""
    if method is not m.dec:
        return None
    return m.dec.Params(*m.autoencoder.init(NETWORKS[method], KEY), centers=normal(0, 2, 2))


def started(method):
    algorithm = method.algorithm(NETWORKS[method], SGD, **views_of(method))
    return algorithm, algorithm.init(KEY, data_of(method), start_of(method))


def history(method, model, images, **options):
    algorithm = method.algorithm(model, SGD, **views_of(method), **options)
    return fu.unroll(KEY, algorithm, data_of(method, images), steps=2, params=start_of(method))[1]


@each(NETWORKS)
def test_the_model_and_the_params_are_the_named_tuples_of_the_module(method):
    algorithm, state = started(method)
    assert type(NETWORKS[method]) is method.Model
    assert type(state.params) is type(algorithm.step(KEY, state, data_of(method))[0].params) is method.Params


@each(having("loss", NETWORKS))
def test_the_algorithm_descends_the_public_loss(method):
    def descent(wrt=None, **options):
        return fu.descend(partial(method.loss, NETWORKS[method], **views_of(method), **options), None, SGD, wrt=wrt)

    if method is m.gan:
        critic = fu.repeat(descent("critic", player="critic"), 1)
        own = fu.alternate(None, critic=critic, generator=descent("generator", player="generator"))
    elif method in (m.byol, m.clip, m.diffusion, m.moco):
        # The step of their moving average or clamp is left out, but takes its key.
        unchanged = fu.map_params(lambda params, key, batch: params)
        own = fu.alternate(None, descent=descent("net" if method is m.diffusion else None), b=unchanged, prefix=False)
    elif method is m.sparse_autoencoder:
        unit = fu.map_params(
            lambda params, key, x: params._replace(decoder=params.decoder / params.decoder.norm(dim=1)[:, None])
        )
        own = fu.alternate(None, descent=descent(), unit_length=unit, prefix=False)
    else:
        own = descent(("encoder", "centers") if method is m.dec else None)
    (algorithm, state), data = started(method), data_of(method)
    found, wanted = own.step(KEY, own.init(KEY, data, state.params), data), algorithm.step(KEY, state, data)
    if method in (m.byol, m.clip, m.diffusion, m.moco):
        averaged = {name: getattr(state.params, name) for name in ("average", "buffers") if hasattr(state.params, name)}
        found, wanted = ((after.params._replace(**averaged), info) for after, info in (found, wanted))
    assert_close(found, wanted)


@each(having("evaluate", NETWORKS))
def test_evaluate_is_that_of_the_algorithm_and_takes_arrays(method):
    (algorithm, state), data = started(method), data_of(method)
    arrays = fu.tree.map(torch.Tensor.numpy, data)
    found = method.evaluate(NETWORKS[method], state.params, KEY, arrays)
    assert_equal(found, algorithm.evaluate(state.params, KEY, data))


@each(having("encode", NETWORKS), but=[m.latent_diffusion])
def test_encode_treats_each_row_alone_and_takes_arrays(method):
    encode = partial(method.encode, NETWORKS[method], started(method)[1].params)
    x = fu.tree.leaves(data_of(method))[0]
    assert_close(encode(x[2:4].numpy()), fu.tree.take(encode(x), slice(2, 4)))


@each(having("sample", NETWORKS))
def test_samples_have_the_shape_of_the_data_and_follow_the_key(method):
    sample = partial(method.sample, NETWORKS[method], started(method)[1].params, n=3)
    assert sample(KEY).shape == (3, *data_of(method).shape[1:])
    assert_equal(sample(KEY), sample(KEY))
    assert not torch.equal(sample(KEY), sample(fu.random.key(1)))


@each(method for method, model in NETWORKS.items() if "divide_by" in model._fields)
def test_divide_by_scales_bytes_and_must_be_positive(method):
    model = NETWORKS[method]
    assert_equal(history(method, model._replace(divide_by=255), PIXELS), history(method, model, PIXELS / 255))
    with pytest.raises(ValueError, match="`divide_by` must be in"):
        history(method, model._replace(divide_by=0), PIXELS)


@each(NETWORKS, but=[m.barlow_twins, m.dec, m.gan, m.vicreg])
def test_gradient_replaces_the_mean_gradient_and_the_metric_is_loss(method):
    def broken(loss, params, key, batch):
        return fu.tree.map(lambda p: p * torch.nan, params), loss(params, key, batch)

    assert history(method, NETWORKS[method], PIXELS / 255, gradient=broken)["loss"].isnan().tolist() == [False, True]


@each(method for method in NETWORKS if "augment" in arguments(method.algorithm))
def test_an_augmentation_that_was_not_called_is_refused(method):
    with pytest.raises(
        TypeError, match="must be a function" if method in TWO_VIEWS else "`augment` must be a function"
    ):
        method.algorithm(NETWORKS[method], SGD, augment=fu.data.augment.flip)


@each([m.autoencoder, m.vae])
def test_rounding_just_outside_the_unit_range_is_allowed(method):
    assert history(method, NETWORKS[method], (PIXELS > 128) * (1 + 1e-6))["loss"].isfinite().all()


# The behaviour of the classical methods

unconverged = pytest.mark.filterwarnings("ignore::fnunsup.models.ConvergenceWarning")


def brief_fit(method, x):
    return method.fit(KEY, x, *ITERATIVE[method][1:], restarts=2, steps=1)


def fitted(method):
    return brief_fit(method, ITERATIVE[method][0]) if method in ITERATIVE else OTHER_FITS[method]()


@unconverged
@each(having("Params", CLASSICAL), but=[m.agglomerative])  # its `fit` gives labels, and its `hierarchy` the params
def test_fit_gives_the_params_of_the_module_and_the_same_ones_again(method):
    params = fitted(method)
    assert isinstance(params, method.Params)
    assert_equal(params, fitted(method))


@each(ITERATIVE)
def test_too_few_steps_warn_the_caller_and_the_params_hold_no_graph_of_the_data(method):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        params = brief_fit(method, ITERATIVE[method][0].clone().requires_grad_())
    ours = [(w.category, w.filename) for w in caught if issubclass(w.category, UserWarning)]
    assert ours == [(m.ConvergenceWarning, __file__)]
    assert not any(leaf.requires_grad for leaf in fu.tree.leaves(params))


@unconverged
@each([m.gmm, m.hmm, m.ica, m.kmeans, m.nmf])  # the `init` of the SOM names a rule, and that of `likelihood` is one
def test_init_is_where_the_fit_starts_whatever_the_key(method):
    options = {"search": False} if method is m.kmeans else {}

    def continued(start, seed):
        return method.fit(fu.random.key(seed), *ITERATIVE[method], init=start, steps=1, **options)

    first, second = (method.fit(fu.random.key(seed), *ITERATIVE[method], restarts=1, steps=1) for seed in (0, 1))
    second = second._replace(**{second._fields[-1]: fu.tree.map(lambda leaf: 2 * leaf, second[-1])})
    assert_close(continued(first, 0), continued(first, 1))
    with pytest.raises(AssertionError):
        assert_close(continued(first, 0), continued(second, 0))


@unconverged
@each(having("transform", CLASSICAL), but=[m.mds])
def test_transform_treats_each_row_alone_and_takes_arrays(method):
    params, x = fitted(method), BITS if method in (m.boltzmann, m.rbm) else X
    whole = method.transform(params, x)
    assert len(whole) == len(x)
    assert_close(method.transform(params, x[2:5].numpy()), whole[2:5], atol=1e-3)


@unconverged
@each([m.fabia, m.factor_analysis, m.gmm, m.ica, m.projection_pursuit])
def test_float64_params_answer_in_the_dtype_of_the_rows(method):
    params = fitted(method)
    functions = [getattr(method, name) for name in ("transform", "log_prob") if hasattr(method, name)]
    assert {leaf.dtype for leaf in fu.tree.leaves(params)} == {torch.float64}
    for x in X, X.double():
        assert {fn(params, x).dtype for fn in functions} == {x.dtype}


@each(ITERATIVE)
def test_under_vmap_the_error_names_the_alternative(method):
    with pytest.raises(ValueError, match=r"cannot run under vmap.*fu\.sweep"):
        torch.func.vmap(lambda x: brief_fit(method, x))(torch.stack([ITERATIVE[method][0]] * 2))
