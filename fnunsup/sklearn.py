"""The classical methods as scikit-learn estimators. `import fnunsup` does not load this module.

Options have the names and defaults of each method's `fit`, but for scikit-learn's `n_clusters` or
`n_components` in place of `k`, and `random_state` in place of the key.

>>> KMeans(2, restarts=1, random_state=0).fit([[0.0], [1.0], [10.0], [11.0]]).inertia_
1.0
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, DensityMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup.models import factor_analysis, gmm, ica, kmeans, pca
from fnunsup.random import Key
from fnunsup.tree import Tree

__all__ = ["ICA", "PCA", "Adapter", "FactorAnalysis", "GaussianMixture", "KMeans"]

_FLOATS = [np.float64, np.float32]


class Adapter(BaseEstimator):
    """An estimator from a `module` with `fit(key, x, k, **options) -> params`, which are kept as `params_`.

    A subclass declares its options as dataclass fields, and gives `attributes` and methods that use `call`.
    """

    module: ModuleType
    least_rows: ClassVar[int] = 2
    least_features: ClassVar[int] = 1
    allow_nan: ClassVar[bool] = False

    def fit(self, X: Any, y: Any = None) -> Self:
        x = self._checked(X, ensure_min_samples=self.least_rows, ensure_min_features=self.least_features)
        names, options = _columns.names_of(X), self.get_params(deep=False)
        options = {name: _columns.aligned(value, names, name, "X") for name, value in options.items()}
        if names and isinstance(init := options.get("init"), tuple) and _columns.names_of(init) not in (None, names):
            raise ValueError("`init` was fitted on other columns than those of `X`, or in another order; reorder `X`")
        self.params_ = _columns.named(self._fit(x, **options), names)
        for name, value in self.attributes(self.params_, x).items():
            setattr(self, name, value.numpy() if isinstance(value, Tensor) else value)
        return self

    def attributes(self, params: Tree, x: np.ndarray) -> dict[str, Any]:
        """The fitted attributes by name. By default they are the fields of the params, such as `mean_`."""
        return {f"{name}_": value for name, value in params._asdict().items()}

    def call(self, fn: Callable[..., Tensor], X: Any, **options: Any) -> np.ndarray:
        """`fn(params_, X, **options)`, for rows with the columns that were fitted."""
        x = self._new_rows(X)
        return fn(self.params_, x, **options).numpy()

    def _fit(self, x: np.ndarray, **options: Any) -> Tree:
        size = "n_clusters" if "n_clusters" in options else "n_components"
        key, k = _key(options.pop("random_state")), options.pop(size)
        return self.module.fit(key, x, k if k is None else _checks.count(size, k), **options)

    def _new_rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "params_")
        if not hasattr(self, "feature_names_in_"):  # scikit-learn checks only names that are all text
            X = _columns.aligned(X, _columns.names_of(self.params_), "X", "params_")
        return self._checked(X, reset=False)

    def _checked(self, X: Any, **options: Any) -> np.ndarray:
        finite = "allow-nan" if self.allow_nan else True
        return validate_data(self, X, dtype=_FLOATS, ensure_all_finite=finite, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allow_nan
        if tags.transformer_tags:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class _Projection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Adapter):
    def transform(self, X: Any) -> np.ndarray:
        return self.call(self.module.transform, X, **self._scaling())

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "params_")
        return self.module.inverse_transform(self.params_, check_array(X, dtype=_FLOATS), **self._scaling()).numpy()

    def _scaling(self) -> dict[str, Any]:
        return {}

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)


class _Likelihood(Adapter):
    def score_samples(self, X: Any) -> np.ndarray:
        """log p(x) for each row."""
        return self.call(self.module.log_prob, X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the rows."""
        return float(self.score_samples(X).mean(dtype=np.float64))


@dataclass(eq=False, repr=False)
class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Adapter):
    """`models.kmeans`, with `cluster_centers_`, `labels_` and `inertia_`."""

    n_clusters: int = 8
    _: KW_ONLY
    restarts: int = 10
    init: Any = None
    steps: int = 300
    tol: float = 1e-9
    search: bool | None = None
    random_state: Any = None

    module = kmeans
    least_rows = 1

    def attributes(self, params: kmeans.Params, x: np.ndarray) -> dict[str, Any]:
        labels, cost = kmeans.assign(params, x), float(kmeans.cost(params, x))
        return {"cluster_centers_": params.centers, "labels_": labels, "inertia_": cost}

    def predict(self, X: Any) -> np.ndarray:
        return self.call(kmeans.assign, X)

    def transform(self, X: Any) -> np.ndarray:
        """Each row's distance from each centre."""
        x = self._new_rows(X)
        return cdist(x, self.cluster_centers_).astype(x.dtype, copy=False)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of squared distances from the nearest centres."""
        return -float(self.call(kmeans.cost, X))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)


@dataclass(eq=False, repr=False)
class GaussianMixture(DensityMixin, _Likelihood):
    """`models.gmm`, with `weights_`, `means_` and `covariances_` in scikit-learn's shapes."""

    n_components: int = 1
    _: KW_ONLY
    covariance: str = "full"
    prior: gmm.Prior | None = None
    variational: bool = False
    restarts: int = 10
    init: Any = None
    steps: int = 1000
    tol: float = 1e-7
    ridge: float | None = None
    random_state: Any = None

    module = gmm
    score = _Likelihood.score  # DensityMixin's gives None

    def attributes(self, params: gmm.Params, x: np.ndarray) -> dict[str, Any]:
        unit_axes = {"tied": 0, "spherical": 1}.get(self.covariance, ())
        return super().attributes(params, x) | {"covariances_": params.covariances.numpy().squeeze(unit_axes)}

    def predict(self, X: Any) -> np.ndarray:
        return self.call(gmm.assign, X)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        return self.fit(X).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.call(gmm.responsibilities, X)

    def bic(self, X: Any) -> float:
        return float(self.call(gmm.bic, X))

    def aic(self, X: Any) -> float:
        return float(self.call(gmm.aic, X))


@dataclass(eq=False, repr=False)
class PCA(_Projection):
    """`models.pca`. `n_components` is a count, a share of the variance between 0 and 1, or None for all.

    It has `mean_`, `components_`, `n_components_`, `explained_variance_` and `explained_variance_ratio_`.
    """

    n_components: int | float | None = None
    _: KW_ONLY
    whiten: bool = False

    module = pca

    def attributes(self, params: pca.Params, x: np.ndarray) -> dict[str, Any]:
        shares = {"explained_variance_": params.variances, "explained_variance_ratio_": pca.explained(params, x)}
        return {"mean_": params.mean, "components_": params.components, "n_components_": len(params.variances)} | shares

    def _fit(self, x: np.ndarray, **options: Any) -> pca.Params:
        k = self.n_components
        if isinstance(k, float) and 0 < k < 1:
            return pca.fit(x, share=k)
        return pca.fit(x, k if k is None else _checks.count("n_components", k))

    def _scaling(self) -> dict[str, Any]:
        return {"whiten": self.whiten}


@dataclass(eq=False, repr=False)
class ICA(_Projection):
    """`models.ica`, with `mean_`, `components_` and `mixing_`. By default it finds as many sources as the rank."""

    n_components: int | None = None
    _: KW_ONLY
    method: str = "logcosh"
    restarts: int = 4
    init: Any = None
    steps: int = 1000
    tol: float = 1e-5
    random_state: Any = None

    module = ica


@dataclass(eq=False, repr=False)
class FactorAnalysis(_Likelihood, _Projection):
    """`models.factor_analysis`, with `mean_`, `components_` and `noise_variance_`. NaN is a missing value."""

    n_components: int = 1
    _: KW_ONLY
    noise: str = "diagonal"
    floor: float = factor_analysis.FLOOR
    restarts: int = 8
    steps: int = 2000
    tol: float = 1e-10
    random_state: Any = None

    module = factor_analysis
    least_features = 2
    allow_nan = True

    def attributes(self, params: factor_analysis.Params, x: np.ndarray) -> dict[str, Any]:
        return {"mean_": params.mean, "components_": params.loadings.T, "noise_variance_": params.noise_variances}


def _key(state: Any) -> Key:
    """An integer is the seed itself. None draws one from NumPy's global generator, as scikit-learn does."""
    return random.key(int(state if isinstance(state, Integral) else check_random_state(state).randint(2**31)))
