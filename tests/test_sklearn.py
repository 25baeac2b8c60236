import inspect
import pickle

import numpy as np
import pandas
import pytest
import sklearn.cluster
import sklearn.decomposition
import sklearn.mixture
import sklearn.preprocessing
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks, get_tags
from sklearn.utils.validation import has_fit_parameter

import fnunsup as fu
from fnunsup.sklearn import (
    ICA,
    NMF,
    PCA,
    UMAP,
    FactorAnalysis,
    GaussianMixture,
    KMeans,
    SpectralClustering,
    StandardScaler,
)
from tests.helpers import assert_equal, blobs, normal

CHEAP = [
    KMeans(3, restarts=2, steps=5, search=False, random_state=0),
    GaussianMixture(2, restarts=1, steps=3, random_state=0),
    PCA(),
    ICA(restarts=1, steps=3, random_state=0),
    FactorAnalysis(restarts=1, steps=5, random_state=0),
]
OTHERS = [
    NMF(restarts=1, steps=20, random_state=0),
    UMAP(steps=2, random_state=0),
    SpectralClustering(3, restarts=1, random_state=0),
    StandardScaler(),
]
WEIGHTED = KMeans, GaussianMixture, PCA, FactorAnalysis, StandardScaler
WEIGHTS = np.arange(90) % 4
X, LABELS = (values.numpy() for values in blobs(90, 5, spread=8.0))
X = X.astype(np.float64)

each, every = (
    pytest.mark.parametrize("estimator", own, ids=lambda estimator: type(estimator).__name__)
    for own in (CHEAP, CHEAP + OTHERS)
)
# So few steps do not converge, and the checks' data has no factors.
pytestmark = pytest.mark.filterwarnings("ignore:.*(not converged|cannot determine|Heywood|collapsed)")


@pytest.mark.slow
@every
def test_scikit_learns_own_checks(estimator):
    results = estimator_checks.check_estimator(estimator, on_skip=None, on_fail=None)
    assert len(results) > 30
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] != "passed"}
    # The check of weights shuffles the rows, which moves a random start, and PCA() has as many components as rows.
    one_answer = {KMeans: KMeans(1), GaussianMixture: GaussianMixture(covariance="diag"), PCA: PCA(3)}
    for name in {name for name in failed if "sample_weight_equivalence" in name and type(estimator) in one_answer}:
        getattr(estimator_checks, name)(type(estimator).__name__, one_answer[type(estimator)])
        del failed[name]
    assert {name: error for name, error in failed.items() if name != "check_array_api_input"} == {}


def test_a_pipeline_finds_the_clusters_and_survives_pickling():
    table = pandas.DataFrame(X, columns=list("abcde"))
    pipeline = make_pipeline(StandardScaler(), PCA(2), KMeans(3, restarts=2, random_state=0))
    labels = pipeline.set_output(transform="pandas").fit_predict(table)
    assert fu.metrics.adjusted_rand(labels, LABELS) == 1
    assert list(pipeline[:2].transform(table)) == ["pca0", "pca1"]
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).predict(table), labels)
    assert_array_equal(clone(pipeline).fit(table).predict(table), labels)


@pytest.mark.slow
@each
def test_a_grid_search_scores_each_setting(estimator):
    size = "n_clusters" if isinstance(estimator, KMeans) else "n_components"
    scoring = None if hasattr(estimator, "score") else lambda fitted, x: -np.square(_rebuilt(fitted, x) - x).mean()
    search = GridSearchCV(estimator, {size: [1, 2]}, cv=2, scoring=scoring, error_score="raise")
    assert search.fit(X).best_params_ == {size: 2}


def _rebuilt(fitted, x):
    return fitted.inverse_transform(fitted.transform(x))


@pytest.mark.parametrize("kind", [KMeans, GaussianMixture, ICA, FactorAnalysis, NMF, SpectralClustering])
def test_the_options_and_defaults_are_those_of_fit(kind):
    own = inspect.signature(kind.module.fit).parameters.values()
    defaults = {option.name: option.default for option in own if option.kind is option.KEYWORD_ONLY}
    defaults.pop("weights", None)
    assert defaults.items() <= kind().get_params().items()


def test_an_integer_random_state_is_the_seed():
    fitted = ICA(2, restarts=1, steps=2, random_state=7).fit(X)
    assert_equal(fitted.params_, fu.models.ica.fit(fu.random.key(7), X, 2, restarts=1, steps=2))
    assert_allclose(fitted.transform(X), (X - fitted.mean_) @ fitted.components_.T)


@pytest.mark.parametrize("options", [{"n_components": 2, "whiten": True}, {"n_components": 0.9}, {}])
def test_pca_equals_scikit_learns(options):
    ours, theirs = PCA(**options).fit(X), sklearn.decomposition.PCA(**options).fit(X)
    for name in "mean_", "components_", "n_components_", "explained_variance_", "explained_variance_ratio_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-9)
    assert_allclose(_rebuilt(ours, X), _rebuilt(theirs, X), atol=1e-9)


def test_kmeans_equals_scikit_learns():
    ours, theirs = KMeans(3, init=X[:3]).fit(X), sklearn.cluster.KMeans(3, init=X[:3]).fit(X)
    for name in "cluster_centers_", "labels_", "inertia_":
        assert_allclose(getattr(ours, name), getattr(theirs, name))
    for name in "predict", "transform", "score":
        assert_allclose(getattr(ours, name)(X + 1), getattr(theirs, name)(X + 1))


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_a_mixture_equals_scikit_learns(covariance):
    ours = GaussianMixture(3, covariance=covariance, restarts=2, random_state=0).fit(X)
    theirs = sklearn.mixture.GaussianMixture(3, covariance_type=covariance, means_init=ours.means_, tol=1e-9)
    theirs.set_params(random_state=0).fit(X)
    for name in "weights_", "means_", "covariances_":
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, strict=True)
    for name in "predict", "predict_proba", "score_samples", "score", "bic", "aic":
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-3)


def test_factor_analysis_equals_scikit_learns_and_takes_missing_values():
    x = (normal(0, 200, 1) + 0.6 * normal(1, 200, 5)).double().numpy()
    ours = FactorAnalysis(restarts=1, random_state=0).fit(x)
    theirs = sklearn.decomposition.FactorAnalysis(1, tol=1e-10, svd_method="lapack").fit(x)
    assert_allclose(ours.components_, abs(theirs.components_), atol=1e-4)
    assert_allclose(ours.noise_variance_, theirs.noise_variance_, atol=1e-4)
    assert ours.score(x) == pytest.approx(theirs.score(x))
    assert_allclose(ours.transform(np.full((1, 5), np.nan)), [[0]])


def test_a_bad_size_is_refused_by_its_own_name():
    with pytest.raises(ValueError, match="`n_clusters` must be at least 1"):
        KMeans(0).fit(X)
    with pytest.raises(TypeError, match="`n_components` must be a Python int"):
        PCA("mle").fit(X)


@every
def test_sample_weight_counts_as_repeats_or_is_refused(estimator):
    estimator, x = clone(estimator), abs(X)
    assert has_fit_parameter(estimator, "sample_weight") == isinstance(estimator, WEIGHTED)
    if not isinstance(estimator, WEIGHTED):
        for name in {"fit", "fit_transform", "fit_predict"} & set(dir(estimator)):
            with pytest.raises(TypeError, match=f"{type(estimator).__name__} takes no `sample_weight`"):
                getattr(estimator, name)(x, sample_weight=WEIGHTS)
        return
    if isinstance(estimator, KMeans):
        estimator.set_params(init=x[:3])
    repeated = x.repeat(WEIGHTS, 0)
    wanted = clone(estimator).fit(repeated)
    for name in {"transform", "predict"} & set(dir(estimator)):
        found = getattr(estimator, f"fit_{name}")(x, sample_weight=WEIGHTS.tolist())
        assert_allclose(found, getattr(wanted, name)(x), atol=1e-6)
    for name in {name for name in vars(wanted) if name.endswith("_")} - {"params_", "labels_"}:
        assert_allclose(getattr(estimator, name), getattr(wanted, name), atol=1e-6)
    for name in {"score", "bic", "aic"} & set(dir(estimator)):
        assert getattr(estimator, name)(x, sample_weight=WEIGHTS) == pytest.approx(getattr(wanted, name)(repeated))
    with pytest.raises(ValueError, match="`sample_weight` has negative values"):
        estimator.fit(x, sample_weight=-WEIGHTS)


def test_sample_weight_goes_through_a_pipeline_by_name_or_by_routing():
    pipeline, repeated = make_pipeline(StandardScaler(), PCA(2), clone(CHEAP[1])), X.repeat(WEIGHTS, 0)
    wanted = clone(pipeline).fit(repeated).score(repeated)
    pipeline.fit(X, **{f"{name}__sample_weight": WEIGHTS for name in pipeline.named_steps})
    assert pipeline.score(X, sample_weight=WEIGHTS) == pytest.approx(wanted)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(*(clone(step).set_fit_request(sample_weight=True) for step in pipeline))
        pipeline[-1].set_score_request(sample_weight=True)
        labels = pipeline.fit_predict(X, sample_weight=WEIGHTS)
        assert pipeline.score(X, sample_weight=WEIGHTS) == pytest.approx(wanted)
        assert_array_equal(pipeline.predict(X), labels)
        assert not hasattr(ICA(), "set_fit_request")


@every
def test_the_tags_say_what_takes_sparse_rows_and_nan(estimator):
    estimator, tags, x = clone(estimator), get_tags(estimator).input_tags, X.clip(min=0)
    assert tags.sparse == isinstance(estimator, KMeans | PCA | NMF)
    assert tags.allow_nan == isinstance(estimator, GaussianMixture | FactorAnalysis | StandardScaler)
    if tags.sparse:
        assert_allclose(estimator.fit_transform(sparse.coo_array(x)), estimator.transform(x), atol=1e-4)
    else:
        with pytest.raises(TypeError, match="Sparse data was passed for X"):
            estimator.fit(sparse.csr_array(x))
    x[0, 0] = np.nan
    if tags.allow_nan:
        assert all(leaf.isfinite().all() for leaf in estimator.fit(x).params_)
    table = pandas.DataFrame(x, columns=list("abcde")).assign(c=np.nan)
    with pytest.raises(ValueError, match=r"columns \['c'\] of `X`" if tags.allow_nan else "X contains NaN"):
        estimator.fit(table)


@pytest.mark.parametrize("options", [{}, {"with_mean": False}, {"with_std": False}])
def test_the_scaler_equals_scikit_learns(options):
    x = np.where(X > 9, np.nan, X)
    both = StandardScaler, sklearn.preprocessing.StandardScaler
    ours, theirs = (kind(**options).fit(x, sample_weight=WEIGHTS) for kind in both)
    assert_allclose(ours.transform(x), theirs.transform(x))
    assert_allclose(_rebuilt(ours, x), x)


def test_latent_semantic_analysis_and_cosine_clusters_of_sparse_rows():
    x = sparse.csr_array(X.clip(min=0))
    peer = sklearn.decomposition.TruncatedSVD(2, algorithm="arpack", random_state=0)
    assert_allclose(PCA(2, center=False).fit_transform(x), peer.fit_transform(x), atol=1e-5)
    model = KMeans(3, metric="cosine", restarts=1, random_state=0).fit(x)
    distances = 1 - sklearn.preprocessing.normalize(x) @ model.cluster_centers_.T
    assert_allclose(model.transform(x), distances, atol=1e-12)


@pytest.mark.parametrize(("metric", "offset"), [("euclidean", 0), ("euclidean", 1e8), ("cosine", 0)])
def test_distances_of_sparse_rows_survive_an_offset_and_places_stored_twice(metric, offset):
    x = np.random.default_rng(0).poisson(1.0, (30, 4)) * (np.arange(30) > 0)[:, None] + np.array([offset, 0, 0, 0.0])
    once = sparse.csr_array(x)
    twice = sparse.csr_array((once.data.repeat(2) / 2, once.indices.repeat(2), 2 * once.indptr), x.shape)
    model = KMeans(3, metric=metric, restarts=1, random_state=0).fit(x)
    centers, lengths = model.cluster_centers_, np.linalg.norm(x, axis=1, keepdims=True).clip(1)
    expected = 1 - x / lengths @ centers.T if metric == "cosine" else np.linalg.norm(x[:, None] - centers, axis=2)
    np.testing.assert_allclose(model.transform(twice), expected, atol=1e-7)
    assert twice.nnz == 2 * once.nnz
