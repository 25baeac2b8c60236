"""DataFrames are matched by the names of their columns, in every public function that could confuse them."""

import functools
import inspect
import itertools
import re
from fnmatch import fnmatch
from operator import attrgetter
from types import ModuleType

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import fnunsup as fu
from fnunsup import anomaly, evaluate, metrics, models, plot
from fnunsup.data import standardize
from fnunsup.models import (
    agglomerative,
    autoencoder,
    classifier,
    dec,
    diffusion,
    factor_analysis,
    gan,
    ica,
    kernel_pca,
    kmeans,
    latent_diffusion,
    masked_tokens,
    mds,
    pca,
    som,
    vae,
)
from fnunsup.sklearn import PCA, KMeans
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore::fnunsup.models.ConvergenceWarning")

KEY, SGD, NAMES, Y = fu.random.key(0), fu.optim.sgd(0.01), list("dacb"), torch.arange(24) % 2
A, B = (
    pd.DataFrame((normal(seed, 24, 4).abs() + Y[:, None] * torch.tensor([3, 2, 0, 0])).numpy(), columns=NAMES)
    for seed in (0, 1)
)
BRIEF = {"restarts": 1, "steps": 2}


def bits(table):
    return (table > 0.8).astype(int)


def distances(order):
    """Between four points with the names of the columns."""
    table = metrics.pairwise_distances(A.to_numpy().T).numpy()
    return pd.DataFrame(table, NAMES, NAMES).reindex(index=list(order), columns=list(order)).fillna(0)


PLAIN = autoencoder.mlp(4, [], 2)
VIEWS = {"barlow_twins", "byol", "moco", "simclr", "vicreg"}
NETS = {
    "autoencoder": PLAIN,
    "dec": PLAIN,
    "sparse_autoencoder": models.sparse_autoencoder.Model(4, 6, 2),
    "vae": vae.mlp(4, [], 2, likelihood="gaussian"),
    "gan": gan.mlp(4, [], 2),
    "diffusion": diffusion.mlp(4, [4]),
    "latent_diffusion": latent_diffusion.Model(lambda x: x[:, :2], torch.clone, diffusion.mlp(2, [4])),
    "classifier": classifier.with_head(PLAIN.encoder, 2, 2),
    "masked_tokens": masked_tokens.cnn(2, 3, [1]),
    "clip": models.clip.Model(PLAIN.encoder, PLAIN.encoder),
    **{name: getattr(models, name).with_head(PLAIN.encoder, 2, hidden=4, width=2) for name in VIEWS},
}
BINARY = {"boltzmann", "masked_tokens", "rbm"}
FITS = {
    **{name: lambda m: m.fit(A, 2) for name in ("pca", "kernel_pca", "isomap", "lle")},
    **{
        name: lambda m: m.fit(KEY, A, 2, **BRIEF)
        for name in ("fabia", "gmm", "hmm", "ica", "kmeans", "nmf", "projection_pursuit")
    },
    "factor_analysis": lambda m: m.fit(KEY, A, 1, **BRIEF),
    "random_projection": lambda m: m.fit(KEY, A, 2),
    "spectral_biclustering": lambda m: m.fit(KEY, A, 2, restarts=1),
    "som": lambda m: m.fit(KEY, A, (2, 3), steps=2),
    "umap": lambda m: m.fit(KEY, A, steps=2),
    "rbm": lambda m: m.fit(KEY, bits(A), 2, steps=2, batch_size=8),
    "boltzmann": lambda m: m.fit(KEY, bits(A), **BRIEF),
    "mds": lambda m: m.fit(KEY, distances(NAMES), 1, **BRIEF),
    "dec": lambda m: m.init(PLAIN, KEY, fitted("autoencoder"), A, 2, restarts=1),
    "max_entropy": lambda m: m.fit(ENTROPY, torch.tensor([0.2, 0.4, 0.6, 0.7])),
}
ENTROPY = models.max_entropy.discrete(lambda x: x, pd.DataFrame(itertools.product([0, 1], repeat=4), columns=NAMES))


def trained(algorithm, data):
    return fu.fit(KEY, algorithm, data, steps=1, progress=False).params


@functools.cache
def fitted(name):
    method = getattr(models, name)
    if name in FITS:
        return FITS[name](method)
    algorithm = method.algorithm(NETS[name], SGD, *([fu.data.augment.jitter(0.1)] if name in VIEWS else []))
    pairs = {"classifier": (A, Y), "clip": (A, B.iloc[:, ::-1])}
    return trained(algorithm, pairs.get(name, bits(A) if name in BINARY else A))


def with_params(method, function, **options):
    """A function of a fitted model and a table, whose other arguments go by their names."""
    fn = getattr(getattr(models, method), function)

    def call(x):
        x = bits(x) if method in BINARY else x
        known = {"model": NETS.get(method), "params": fitted(method), "key": KEY, "start": x, "end": x.iloc[::-1]}
        known |= {"data": {"classifier": (x, Y), "clip": (x, x)}.get(method, x), "hidden": normal(2, 24, 4) > 0}
        known |= dict.fromkeys(["x", "states", "tokens"], x)
        return fn(**{name: known[name] for name in inspect.signature(fn).parameters if name in known}, **options)

    return call


@functools.cache
def probe(name):
    return scored(name, B)


def scored(name, x, **options):
    options |= {"encoder": PLAIN.encoder, "steps": 2} if name == "fine_tune" else {}
    return getattr(evaluate, name)(KEY, (A, Y), (x, Y), **options)


def probed(name):
    def call(x):
        own = scored(name, x, validation=(x, Y))
        return own.predictions, own.params, probe(name).predict(x), probe(name).probabilities(x)

    return call


def projected(rows):
    return pca.transform(fitted("pca"), rows)


def drawn(ax):
    """The points and the texts of a figure."""
    points = [torch.tensor(np.asarray(own.get_offsets())) for own in ax.collections]
    texts = [(len(text.get_text()) and ord(text.get_text()), *text.get_position()) for text in ax.texts]
    bars = [bar.get_bbox().bounds for bar in ax.patches]
    plt.close(ax.figure)
    return points, texts, bars


def blocks_drawn(x):
    """The values that a heat map shows in each of its two blocks of columns."""
    values = torch.tensor(np.asarray(plot.biclusters(x, fitted("spectral_biclustering")).collections[0].get_array()))
    plt.close()
    return [own.sum() for own in values.tensor_split([int((fitted("spectral_biclustering")[1] == 0).sum())], 1)]


ON_TABLES = {
    "autoencoder": "encode error evaluate reconstruct",
    "boltzmann": "energy gibbs log_prob transform",
    "classifier": "encode evaluate logits predict probabilities",
    "clip": "encode evaluate",
    "dec": "assign probabilities",
    "diffusion": "evaluate standardize",
    "fabia": "biclusters log_prob transform",
    "factor_analysis": "impute log_prob transform",
    "gan": "evaluate",
    "gmm": "aic assign bic impute log_prob responsibilities",
    "hmm": "log_prob posterior viterbi",
    "ica": "transform",
    "isomap": "transform",
    "kernel_pca": "transform",
    "kmeans": "assign cost",
    "latent_diffusion": "evaluate",
    "lle": "transform",
    "masked_tokens": "encode evaluate fill logits",
    "nmf": "cost",
    "pca": "explained transform",
    "projection_pursuit": "transform",
    "random_projection": "transform",
    "rbm": "evaluate free_energy gibbs log_prob transform",
    "som": "assign distortion quantization_error topographic_error transform",
    "sparse_autoencoder": "encode error evaluate reconstruct",
    "umap": "transform",
    "vae": "encode evaluate interpolate log_prob traverse usage",
    **dict.fromkeys(sorted(VIEWS), "encode"),
}
TWO_SETS = "alignment frechet_distance kernel_distance mmd pairwise_distances precision_recall recall_at_k"

# Each takes `B` with its columns in any order. A name's first word is the public function that it covers.
CALLS = {
    **{f"models.{m}.{name}": with_params(m, name) for m, names in ON_TABLES.items() for name in names.split()},
    "models.clip.encode by the second tower": with_params("clip", "encode", tower="second"),
    "models.nmf.transform": with_params("nmf", "transform", steps=2),
    "models.factor_analysis.bootstrap": lambda x: (
        factor_analysis.bootstrap(KEY, fitted("factor_analysis"), x, resamples=2, steps=2),
    ),
    "models.max_entropy.log_prob": lambda x: models.max_entropy.log_prob(ENTROPY, fitted("max_entropy"), bits(x)),
    "models.dec.init": lambda x: dec.init(PLAIN, KEY, fitted("autoencoder"), x, 2, restarts=1),
    "models.kmeans.fit": lambda x: kmeans.fit(KEY, A, 2, init=x[:2], steps=1, search=False),
    "models.gmm.fit": lambda x: models.gmm.fit(KEY, x, 2, init=fitted("gmm"), steps=1),
    "models.ica.fit": lambda x: ica.fit(KEY, x, 2, init=fitted("ica"), steps=1),
    "models.nmf.fit": lambda x: models.nmf.fit(KEY, x, 2, init=fitted("nmf"), steps=1),
    "models.hmm.fit": lambda x: models.hmm.fit(KEY, [A, x], 2, **BRIEF),
    "models.pca.summarize": lambda x: pca.transform(pca.fit(pca.summarize([A, x]), 2), x),
    "models.pca.summarize after a start": lambda x: pca.fit(pca.summarize([x], pca.summarize([A])), 2),
    "models.pca.explained of a summary": lambda x: pca.explained(fitted("pca"), pca.summarize([x])),
    "models.pca.fit_randomized": lambda x: pca.transform(pca.fit_randomized(KEY, A, 2), x),
    "models.kernel_pca.fit_nystrom": lambda x: kernel_pca.transform(kernel_pca.fit_nystrom(KEY, A, 2), x),
    "models.ica.reliability": lambda x: ica.transform(ica.reliability(KEY, A, seeds=2, steps=2).params, x),
    "models.som.pca_start": lambda x: som.quantization_error(som.pca_start(A, (2, 2)), x),
    "models.mds.stress": lambda x: mds.stress(fitted("mds"), distances(x)),
    "models.mds.transform": lambda x: mds.transform(mds.classical(distances(NAMES), 2), distances(NAMES), x),
    **{f"metrics.{name}": functools.partial(getattr(metrics, name), A) for name in TWO_SETS.split()},
    "metrics.sliced_wasserstein": lambda x: metrics.sliced_wasserstein(KEY, A, x),
    "metrics.copying_score": lambda x: metrics.copying_score(A, x[:12], x[6:].iloc[:, ::-1]),
    "metrics.nearest_neighbors": lambda x: metrics.nearest_neighbors(A, 2, queries=x),
    "metrics.mode_coverage": lambda x: metrics.mode_coverage(x, A[:2], 1),
    "metrics.align_components": lambda x: metrics.align_components(x, A[:3], by="position"),
    "metrics.amari_index": lambda x: metrics.amari_index(x[:4], A[:4].T),
    **{f"evaluate.{name}": probed(name) for name in ("linear_probe", "knn_probe", "fine_tune")},
    "evaluate.label_curve": lambda x: evaluate.label_curve(KEY, (A, Y), (x, Y), [2], repeats=2).to_numpy(),
    "evaluate.sensitive_probe": lambda x: scored("sensitive_probe", x, permutations=1).accuracy.to_numpy(),
    "evaluate.robustness": lambda x: evaluate.robustness(KEY, probe("knn_probe").predict, (x, Y), {}).accuracy[0],
    "evaluate.features": lambda x: evaluate.features(projected, x, batch_size=10),
    "evaluate.judge_samples": lambda x: evaluate.judge_samples(KEY, A, x)[:8],
    "evaluate.judge_samples through a model": lambda x: evaluate.judge_samples(KEY, x, A, features=projected)[:8],
    "evaluate.memorization": lambda x: evaluate.memorization(KEY, A, x[:12], x[6:], significance=0.5)[1:3],
    "evaluate.utility": lambda x: evaluate.utility(KEY, (A, Y), (x, Y), validation=(x, Y)).probabilities(x),
    "data.standardize.transform": lambda x: standardize.transform(standardize.fit(A), x),
    "data.standardize.inverse": lambda x: standardize.inverse(standardize.fit(A), x),
    "anomaly.t_squared": lambda x: anomaly.t_squared(fitted("pca"), x),
    "anomaly.q_residual": lambda x: anomaly.q_residual(fitted("pca"), x),
    "anomaly.mixture": lambda x: anomaly.mixture(fitted("gmm"), x),
    "anomaly.residuals.transform": lambda x: anomaly.residuals.transform(anomaly.residuals.fit(A), x)[1:],
    "anomaly.outliers.score": lambda x: anomaly.outliers.score(anomaly.outliers.fit(KEY, A), x),
    "plot.scree": lambda x: drawn(plot.scree(fitted("pca"), x)),
    "plot.biplot": lambda x: drawn(plot.biplot(fitted("pca"), x)),
    "plot.u_matrix": lambda x: drawn(plot.u_matrix(fitted("som"), x)),
    "plot.biclusters": blocks_drawn,
}

NO_NEED = {
    "its second array holds codes or coordinates, not the fitted features": [
        "models.*.inverse_transform",
        "models.*.decode",
        "metrics.trustworthiness",
        "metrics.continuity",
    ],
    "it gives the same for any order of one table's columns": ["models.tsne.kl", "metrics.linear_cka"],
    "it runs within a step, on tensors that the loop has put in order": ["models.*.loss"],
    "it takes images, which no DataFrame holds": ["models.mae.*", "models.rotation.*", "plot.nearest_images"],
    "its other array is a condition, which the tests of the network methods shuffle": [
        "models.*.sample",
        "models.diffusion.denoiser",
    ],
    "its other arguments are no tables": ["models.likelihood.fit", "evaluate.model_card", "plot.heat_map"],
    "it picks its columns by name from a log that has others, which its own tests shuffle": ["anomaly.monitor.fit"],
    "it compares one value for each row": [
        "metrics.adjusted_rand",
        "metrics.matched_accuracy",
        "metrics.membership_auc",
        "metrics.normalized_mutual_info",
        "anomaly.drift",
    ],
    "its one table names the groups or sensors of rows, and the tests of anomalies shuffle those": [
        "anomaly.calibration.measure",
        "anomaly.events",
        "anomaly.*wise",
        "anomaly.review.next_thresholds",
        "anomaly.thresholds.*",
        "plot.timeline",
    ],
}


def result(name, x):
    return fu.tree.map(torch.as_tensor, CALLS[name](x))


@functools.cache
def in_fitted_order(name):
    return result(name, B)


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@example(order=NAMES[::-1])
@given(order=st.permutations(NAMES).filter(lambda order: order != NAMES))
def test_any_order_of_columns_gives_the_same_result(name, order):
    assert_close(result(name, B[order]), in_fitted_order(name))


@pytest.mark.parametrize("name", CALLS)
def test_other_columns_are_refused_by_name(name):
    with pytest.raises(ValueError, match=r"must have the columns .* \['[az]'\]"):
        CALLS[name](B.rename(columns={"a": "z"}))


def public_functions(module, path):
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    for name in getattr(module, "__all__", own):
        if isinstance(value := getattr(module, name), ModuleType):
            yield from public_functions(value, f"{path}.{name}")
        elif inspect.isfunction(value) and not name.startswith("_"):
            yield f"{path}.{name}", value


ONE_FOR_EACH_ROW = {"labels", "scores", "time", "groups", "segments", "rows", "names", "values", "options", "weights"}


def could_confuse_columns(fn):
    """Whether it takes two or more arguments that are params or may be tables, and one at least of the second kind."""
    kinds = [
        str(own.annotation) for name, own in inspect.signature(fn).parameters.items() if name not in ONE_FOR_EACH_ROW
    ]
    kinds = [kind for kind in kinds if "Callable" not in kind]
    tables = [kind for kind in kinds if re.search(r"\bAny\b|DataFrame", kind)]
    return bool(tables) and len(tables) + sum("Params" in kind for kind in kinds if kind not in tables) >= 2


def test_every_function_of_params_and_a_table_or_of_two_tables_is_covered_or_excused():
    parts = "models", "metrics", "evaluate", "data", "anomaly", "plot"
    functions = dict(pair for part in parts for pair in public_functions(getattr(fu, part), part))
    covered, excuses = {name.split()[0] for name in CALLS}, [own for patterns in NO_NEED.values() for own in patterns]
    left = [name for name, fn in functions.items() if could_confuse_columns(fn) and name not in covered]
    assert [name for name in left if not any(fnmatch(name, own) for own in excuses)] == []
    assert [own for own in excuses if not any(fnmatch(name, own) for name in left)] == []
    assert all(callable(attrgetter(name)(fu)) for name in covered)


WEIGHTED = {
    "data.standardize.fit": standardize.fit,
    "models.factor_analysis.bootstrap": lambda x, **own: factor_analysis.bootstrap(
        KEY, fitted("factor_analysis"), x, resamples=2, steps=2, **own
    ),
    "models.factor_analysis.fit": lambda x, **own: factor_analysis.fit(KEY, x, 1, **BRIEF, **own),
    "models.gmm.aic": lambda x, **own: models.gmm.aic(fitted("gmm"), x, **own),
    "models.gmm.bic": lambda x, **own: models.gmm.bic(fitted("gmm"), x, **own),
    "models.gmm.fit": lambda x, **own: models.gmm.fit(KEY, x, 2, **BRIEF, **own),
    "models.kmeans.cost": lambda x, **own: kmeans.cost(fitted("kmeans"), x, **own),
    "models.kmeans.fit": lambda x, **own: kmeans.fit(KEY, x, 2, **BRIEF, **own),
    "models.kmeans.plus_plus": lambda x, **own: kmeans.plus_plus(KEY, x, 2, **own),
    "models.pca.explained": lambda x, **own: pca.explained(fitted("pca"), x, **own),
    "models.pca.fit": pca.fit,
    "an estimator's fit": lambda x, weights: PCA(2).fit(x, sample_weight=weights).params_,
    "an estimator's score": lambda x, weights: KMeans(2, random_state=0).fit(A).score(x, sample_weight=weights),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_weights_go_by_position_and_are_refused_if_their_labels_say_otherwise(name):
    call, weights = WEIGHTED[name], pd.Series(1 + np.arange(len(A)) % 5, A.index)
    with pytest.raises(ValueError, match=r"weights?` has the row labels of the table in another order"):
        call(A, weights=weights[::-1])
    expected = call(A, weights=weights.to_numpy(copy=True))
    assert_close(call(A, weights=weights), expected)
    assert_close(call(A.set_axis(A.index[::-1] + 1), weights=weights), expected)


@given(st.permutations(NAMES))
def test_the_columns_of_a_table_of_distances_follow_its_rows(order):
    table = distances(NAMES)
    assert_close(mds.classical(table[order], 2), mds.classical(table.to_numpy(), 2))
    merges = (agglomerative.hierarchy(own, linkage="average", metric="precomputed") for own in (table[order], table))
    assert_close(*merges)


@given(st.permutations(NAMES))
def test_an_audit_compares_rows_by_name(order):
    found = fu.data.audit({"train": A, "test": pd.concat([B, A[:3]])[order]})
    assert found[["problem", "rows"]].values.tolist() == [["duplicate rows across splits", 3]]


@settings(max_examples=3)
@given(st.permutations(NAMES).filter(lambda order: order != NAMES))
def test_an_estimator_refuses_another_order_and_its_params_take_it(order):
    model = PCA(2).fit(A)
    with pytest.raises(ValueError, match="same order"):
        model.transform(B[order])
    np.testing.assert_allclose(pca.transform(model.params_, B[order]), model.transform(B))
    numbers = dict(zip(NAMES, [10, 30, 20, 40], strict=True))  # which scikit-learn does not take for names
    by_number = PCA(2).fit(A.rename(columns=numbers)).transform(B[order].rename(columns=numbers))
    np.testing.assert_allclose(by_number, model.transform(B))
    first, second = (
        KMeans(2, init=init, steps=1, search=False).fit(A).cluster_centers_ for init in (B[:2], B[order][:2])
    )
    np.testing.assert_array_equal(first, second)
    with pytest.raises(ValueError, match="`init` was fitted on other columns"):
        KMeans(2, init=fitted("kmeans")).fit(A[order])
