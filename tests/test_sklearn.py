import inspect
import pickle

import numpy as np
import pandas
import pytest
import sklearn.cluster
import sklearn.decomposition
import sklearn.mixture
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import fnunsup as fu
from fnunsup.sklearn import ICA, PCA, FactorAnalysis, GaussianMixture, KMeans
from tests.helpers import assert_equal, blobs, normal

CHEAP = [
    KMeans(3, restarts=2, steps=5, search=False, random_state=0),
    GaussianMixture(2, restarts=1, steps=3, random_state=0),
    PCA(),
    ICA(restarts=1, steps=3, random_state=0),
    FactorAnalysis(restarts=1, steps=5, random_state=0),
]
X, LABELS = (values.numpy() for values in blobs(90, 5, spread=8.0))
X = X.astype(np.float64)

each = pytest.mark.parametrize("estimator", CHEAP, ids=lambda estimator: type(estimator).__name__)
# So few steps do not converge, and the checks' data has no factors.
pytestmark = pytest.mark.filterwarnings("ignore:.*(not converged|cannot determine|Heywood|collapsed)")


@pytest.mark.slow
@each
def test_scikit_learns_own_checks(estimator):
    results = estimator_checks.check_estimator(estimator, on_skip=None)
    assert len(results) > 30
    assert {result["check_name"] for result in results if result["status"] != "passed"} <= {"check_array_api_input"}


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


@pytest.mark.parametrize("kind", [KMeans, GaussianMixture, ICA, FactorAnalysis])
def test_the_options_and_defaults_are_those_of_fit(kind):
    own = inspect.signature(kind.module.fit).parameters.values()
    defaults = {option.name: option.default for option in own if option.kind is option.KEYWORD_ONLY}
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
