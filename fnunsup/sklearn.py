"""The classical methods as scikit-learn estimators. `import fnunsup` does not load this module.

Options have the names and defaults of each method's `fit`, but for scikit-learn's `n_clusters` or
`n_components` in place of `k`, `random_state` in place of the key, and `sample_weight` in place of `weights`.

>>> KMeans(2, restarts=1, random_state=0).fit([[0.0], [1.0], [10.0], [11.0]]).inertia_
1.0
"""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    DensityMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.metrics.pairwise import cosine_distances
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from fnunsup import _checks, _columns, random
from fnunsup.data import standardize
from fnunsup.data.arrays import as_weights, check_no_empty_column, is_sparse, to_tensor
from fnunsup.data.rows import counted, row_mean
from fnunsup.data.sparse import as_csr
from fnunsup.models import factor_analysis, gmm, ica, kmeans, nmf, pca, spectral_clustering, umap
from fnunsup.models.kmeans._sparse import View
from fnunsup.random import Key
from fnunsup.tree import Tree

__all__ = [
    "ICA",
    "NMF",
    "PCA",
    "UMAP",
    "Adapter",
    "FactorAnalysis",
    "GaussianMixture",
    "KMeans",
    "SpectralClustering",
    "StandardScaler",
]

_FLOATS = [np.float64, np.float32]


class Adapter(BaseEstimator):
    """An estimator from a `module` with `fit(key, x, k, **options) -> params`, which are kept as `params_`.

    A subclass declares its options as dataclass fields, and gives `attributes` and methods that use `call`.
    Its `fit` takes `sample_weight` if the module's takes `weights`. `allow_nan` and `allow_sparse` let those through.
    """

    module: ModuleType
    least_rows: ClassVar[int] = 2
    least_features: ClassVar[int] = 1
    allow_nan: ClassVar[bool] = False
    allow_sparse: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        # scikit-learn learns from the signature of `fit` whether it may pass `sample_weight`.
        if cls.fit is Adapter.fit and hasattr(cls, "module") and _takes(cls.module.fit, "weights"):
            cls.fit = _Weighted.fit  # type: ignore[method-assign, assignment]
        super().__init_subclass__(**options)

    def fit(self, X: Any, y: Any = None, **refused: Any) -> Self:
        if refused.pop("sample_weight", None) is not None:
            raise TypeError(f"{type(self).__name__} takes no `sample_weight`; repeat or resample the rows of `X`")
        if refused:
            raise TypeError(f"`fit` of {type(self).__name__} takes no {list(refused)}; options go in the constructor")
        return self._fitted(X, None)

    def _fitted(self, X: Any, sample_weight: Any) -> Self:
        x = self._checked(X, ensure_min_samples=self.least_rows, ensure_min_features=self.least_features)
        weights = _weights(sample_weight, X, x)
        names, options = _columns.names_of(X), self.get_params(deep=False)
        if self.allow_nan and not self.allow_sparse:  # here the columns still have their names
            check_no_empty_column(counted(to_tensor(x, "X"), weights.get("weights"))[0], names, "X")
        options = {name: _columns.aligned(value, names, name, "X") for name, value in options.items()}
        if names and isinstance(init := options.get("init"), tuple) and _columns.names_of(init) not in (None, names):
            raise ValueError("`init` was fitted on other columns than those of `X`, or in another order; reorder `X`")
        self.params_ = _columns.named(self._fit(x, **options, **weights), names)
        weights = weights if _takes(self.attributes, "weights") else {}
        for name, value in self.attributes(self.params_, x, **weights).items():
            setattr(self, name, value.numpy() if isinstance(value, Tensor) else value)
        return self

    def attributes(self, params: Tree, x: np.ndarray) -> dict[str, Any]:
        """The fitted attributes by name. By default they are the fields of the params, such as `mean_`."""
        return {f"{name}_": value for name, value in params._asdict().items()}

    def call(self, fn: Callable[..., Tensor], X: Any, sample_weight: Any = None, **options: Any) -> np.ndarray:
        """`fn(params_, X, **options)`, for rows with the fitted columns, and with any `sample_weight` as `weights`."""
        x = self._new_rows(X)
        return fn(self.params_, x, **options, **_weights(sample_weight, X, x)).numpy()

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
        sparse = self.allow_sparse and "csr"
        return validate_data(self, X, dtype=_FLOATS, ensure_all_finite=finite, accept_sparse=sparse, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = self.allow_nan, self.allow_sparse
        if tags.transformer_tags:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class _Weighted:
    """The `fit` of an `Adapter` whose module takes `weights`."""

    def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`sample_weight` is how many times each row counts."""
        return self._fitted(X, sample_weight)


def _takes(fn: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(fn).parameters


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

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood of the rows."""
        scores = torch.from_numpy(self.score_samples(X))
        return float(row_mean(Tensor.double, *counted(scores, _weights(sample_weight, X, scores).get("weights"))))


@dataclass(eq=False, repr=False)
class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Adapter):
    """`models.kmeans`, with `cluster_centers_`, `labels_` and `inertia_`."""

    n_clusters: int = 8
    _: KW_ONLY
    metric: str = "euclidean"
    restarts: int = 10
    init: Any = None
    steps: int = 300
    tol: float = 1e-9
    search: bool | None = None
    random_state: Any = None

    module = kmeans
    least_rows = 1
    allow_sparse = True

    def attributes(self, params: kmeans.Params, x: np.ndarray, weights: Any = None) -> dict[str, Any]:
        labels, cost = kmeans.assign(params, x), float(kmeans.cost(params, x, weights=weights))
        return {"cluster_centers_": params.centers, "labels_": labels, "inertia_": cost}

    def predict(self, X: Any) -> np.ndarray:
        return self.call(kmeans.assign, X)

    def transform(self, X: Any) -> np.ndarray:
        """Each row's distance from each centre. In the cosine form that is 1 − cos."""
        x, cosine = self._new_rows(X), isinstance(self.params_, kmeans.CosineParams)
        if is_sparse(x):  # scikit-learn's distances lose digits to an offset, and miscount a place that is stored twice
            view = View(as_csr(x), centers := self.params_.centers.double(), cosine)
            squares, is_zero = view.rows.squared_distances(view.inward(centers)), view.rows.norms[:, None] == 0
            distances = (torch.where(is_zero, 1, squares / 2) if cosine else squares.sqrt()).numpy()
        else:
            distances = (cosine_distances if cosine else cdist)(x, self.cluster_centers_)
        return distances.astype(x.dtype, copy=False)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the sum of squared distances from the nearest centres, or of 1 − cos."""
        return -float(self.call(kmeans.cost, X, sample_weight))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)


@dataclass(eq=False, repr=False)
class GaussianMixture(DensityMixin, _Likelihood):
    """`models.gmm`, with `weights_`, `means_` and `covariances_` in scikit-learn's shapes. NaN is a missing value."""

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
    allow_nan = True
    score = _Likelihood.score  # DensityMixin's gives None

    def attributes(self, params: gmm.Params, x: np.ndarray) -> dict[str, Any]:
        unit_axes = {"tied": 0, "spherical": 1}.get(self.covariance, ())
        return super().attributes(params, x) | {"covariances_": params.covariances.numpy().squeeze(unit_axes)}

    def predict(self, X: Any) -> np.ndarray:
        return self.call(gmm.assign, X)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.call(gmm.responsibilities, X)

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        return float(self.call(gmm.bic, X, sample_weight))

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        return float(self.call(gmm.aic, X, sample_weight))


@dataclass(eq=False, repr=False)
class PCA(_Projection):
    """`models.pca`. `n_components` is a count, a share of the variance between 0 and 1, or None for all.

    It has `mean_`, `components_`, `n_components_`, `explained_variance_` and `explained_variance_ratio_`.
    """

    n_components: int | float | None = None
    _: KW_ONLY
    center: bool = True
    whiten: bool = False

    module = pca
    allow_sparse = True

    def attributes(self, params: pca.Params, x: np.ndarray, weights: Any = None) -> dict[str, Any]:
        ratios = pca.explained(params, x, weights=weights)
        shares = {"explained_variance_": params.variances, "explained_variance_ratio_": ratios}
        return {"mean_": params.mean, "components_": params.components, "n_components_": len(params.variances)} | shares

    def _fit(self, x: np.ndarray, **options: Any) -> pca.Params:
        k, weights = self.n_components, options.get("weights")
        if isinstance(k, float) and 0 < k < 1:
            return pca.fit(x, share=k, center=self.center, weights=weights)
        return pca.fit(x, k if k is None else _checks.count("n_components", k), center=self.center, weights=weights)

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


@dataclass(eq=False, repr=False)
class NMF(_Projection):
    """`models.nmf`, with `components_`."""

    n_components: int = 2
    _: KW_ONLY
    loss: str = "frobenius"
    restarts: int | None = None
    init: Any = None
    steps: int = 2000
    tol: float | None = None
    random_state: Any = None

    module = nmf
    allow_sparse = True

    def attributes(self, params: nmf.Params, x: np.ndarray) -> dict[str, Any]:
        return {"components_": params.components}

    def _checked(self, X: Any, **options: Any) -> np.ndarray:
        return super()._checked(X, ensure_non_negative=True, **options)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags


@dataclass(eq=False, repr=False)
class UMAP(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Adapter):
    """`models.umap`, with `embedding_`."""

    n_components: int = 2
    _: KW_ONLY
    neighbors: int = 15
    min_dist: float = 0.1
    metric: str = "euclidean"
    steps: int = 200
    random_state: Any = None

    module = umap

    def attributes(self, params: umap.Params, x: np.ndarray) -> dict[str, Any]:
        return {"embedding_": params.embedding, "_n_features_out": params.embedding.shape[1]}

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> np.ndarray:
        return self.fit(X, **options).embedding_.copy()

    def transform(self, X: Any) -> np.ndarray:
        return self.call(umap.transform, X)


@dataclass(eq=False, repr=False)
class SpectralClustering(ClusterMixin, Adapter):
    """`models.spectral_clustering`, with `labels_`."""

    n_clusters: int = 8
    _: KW_ONLY
    neighbors: int = 10
    metric: str = "euclidean"
    restarts: int = 10
    random_state: Any = None

    module = spectral_clustering

    def attributes(self, params: Tensor, x: np.ndarray) -> dict[str, Any]:
        return {"labels_": params}


@dataclass(eq=False, repr=False)
class StandardScaler(OneToOneFeatureMixin, TransformerMixin, Adapter):
    """`data.standardize`, with `mean_` and `scale_`. NaN passes through.

    Without `with_mean` the mean counts as 0, and without `with_std` the scale as 1.
    """

    _: KW_ONLY
    with_mean: bool = True
    with_std: bool = True

    module = standardize
    least_rows = 1
    allow_nan = True

    def transform(self, X: Any) -> np.ndarray:
        return self.call(standardize.transform, X)

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "params_")
        z = _columns.aligned(X, _columns.names_of(self.params_), "X", "params_")
        return standardize.inverse(self.params_, check_array(z, dtype=_FLOATS, ensure_all_finite="allow-nan")).numpy()

    def _fit(self, x: np.ndarray, **options: Any) -> standardize.Params:
        mean, scale = standardize.fit(x, weights=options.get("weights"))
        return standardize.Params(mean if self.with_mean else 0 * mean, scale if self.with_std else scale**0)


def _weights(sample_weight: Any, X: Any, x: Any) -> dict[str, Tensor]:
    """The keyword for any weights of the table `X`, whose checked rows are `x`. One number is that of every row."""
    _columns.check_row_order(X, sample_weight, "sample_weight")
    if isinstance(sample_weight, Real):
        sample_weight = np.full(x.shape[0], sample_weight)
    elif sample_weight is not None:
        sample_weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    weights = as_weights(sample_weight, x.shape[0], torch.device("cpu"), "sample_weight")
    return {} if weights is None else {"weights": weights}


def _key(state: Any) -> Key:
    """An integer is the seed itself. None draws one from NumPy's global generator, as scikit-learn does."""
    return random.key(int(state if isinstance(state, Integral) else check_random_state(state).randint(2**31)))
