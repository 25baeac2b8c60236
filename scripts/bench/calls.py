"""The inputs and the table of calls that `defaults.py` times."""

import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
import torch
from scipy import optimize, stats
from scipy.spatial.distance import cdist, pdist
from sklearn import cluster, decomposition, manifold, metrics, mixture, neighbors
from sklearn.datasets import load_iris
from sklearn.feature_selection import mutual_info_regression
from sklearn.isotonic import IsotonicRegression
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import GaussianRandomProjection

import fnunsup as fu
from fnunsup import evaluate, models

KEY = fu.random.key(0)
RESTARTS = 10  # the default of our k-means, GMM and HMM
# Rows, features and clusters. The last three are for the methods whose cost grows faster than their input.
SHAPES = {
    "tall": (50_000, 16, 8),
    "wide": (300, 5_000, 5),
    "square": (1_500, 1_500, 10),
    "medium": (4_000, 50, 6),
    "broad": (1_000, 150, 3),
    "short": (1_000, 10, 4),
}
MAIN = "tall wide square"


class Input:
    """Iris, or overlapping clusters near a subspace that follow a Markov chain, in each form that a call takes."""

    def __init__(self, name: str) -> None:
        rng = np.random.default_rng(0)
        if name == "iris":
            (x, self.labels), self.k = load_iris(return_X_y=True), 3
        else:
            rows, features, k = SHAPES[name]
            self.labels, self.k = np.cumsum(rng.random(rows) < 0.1) % k, k
            sources = 1.5 * rng.normal(size=(k, k))[self.labels] + rng.laplace(scale=0.7, size=(rows, k))
            x = sources @ rng.normal(size=(k, features)) / k**0.5 + rng.normal(size=(rows, features))
        self.x = x = x.astype(np.float32)
        self.positive = x if name == "iris" else np.logaddexp(0, x)
        self.binary = (x > np.median(x, 0)).astype(np.float32)
        self.noisy = x + 0.5 * x.std(0) * rng.standard_normal(x.shape, np.float32)
        self.map = x @ rng.standard_normal((x.shape[1], 2), np.float32)
        self.guesses = np.where(rng.random(len(x)) < 0.2, rng.permutation(self.labels), self.labels)
        self.train, self.test = ((x[i::2].copy(), self.labels[i::2].copy()) for i in range(2))
        self.fake = self.noisy[::2].copy(), self.train[1]
        self.eps = float(np.median(np.sort(cdist(x[:: len(x) // 50], x))[:, 5]))
        self.neighbors = 30 if name == "iris" else 10  # fewer leave one species unconnected
        self.distinct = np.unique(x, axis=0)
        self.distances = cdist(x, x) if name in ("iris", "short") else None
        self.folder = tempfile.TemporaryDirectory()
        self.csv = Path(self.folder.name, "table.csv")
        if name in ("iris", "tall"):
            pandas.DataFrame(x).add_prefix("x").to_csv(self.csv, index=False)

    def to(self, device: str) -> "Input":
        """With every array as a tensor on `device`."""
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray | tuple):
                setattr(moved, name, fu.tree.map(lambda x: torch.as_tensor(x).to(device), value))
        return moved


class Quality(NamedTuple):
    """Functions of the input and of each side's result."""

    name: str
    ours: Callable[[Input, Any], Any]
    peer: Callable[[Input, Any], Any] | None = None  # by default the same


class Case(NamedTuple):
    name: str
    inputs: str  # besides iris
    ours: Callable[..., Any]
    peer: Callable[..., Any] | None = None
    quality: Quality | None = None
    after: str | None = None  # the case whose result each side takes as a second argument


def transform(name, inputs, form="x", peer=True):
    """The row of a model's `transform`, on the rows that it was fitted to."""
    ours = functools.reduce(getattr, name.split("."), models if "." not in name else fu).transform
    theirs = (lambda d, fitted: fitted.transform(getattr(d, form))) if peer else None
    return Case(f"{name}.transform", inputs, lambda d, p: ours(p, getattr(d, form)), theirs, after=f"{name}.fit")


def metric(name, inputs, arguments, peer=None):
    """The row of a metric. Where a peer takes the same `arguments`, both values are shown."""
    ours, value = getattr(fu.metrics, name), Quality("value", lambda d, result: np.mean(np.asarray(result)))
    return Case(name, inputs, lambda d: ours(*arguments(d)), peer and (lambda d: peer(*arguments(d))), peer and value)


def hmmlearn(d):
    from hmmlearn.hmm import GaussianHMM

    fits = [GaussianHMM(d.k, "full", random_state=seed).fit(d.x) for seed in range(RESTARTS)]
    return max(fits, key=lambda fit: fit.monitor_.history[-1])


def gumbel(params, x):
    z = (x - params[0]) / params[1].exp()
    return -z - (-z).exp() - params[1]


def autoencoder(d):
    algorithm = models.autoencoder.algorithm(models.autoencoder.mlp(d.x.shape[1], [64], d.k), fu.optim.adam(1e-3))
    return fu.fit(KEY, algorithm, d.x, steps=500, batch_size=64, progress=False)


def autoencoder_loop(d):
    x, nn = torch.from_numpy(d.x), torch.nn
    halves = [(nn.Linear(a, 64), nn.ReLU(), nn.Linear(64, b)) for a, b in ((x.shape[1], d.k), (d.k, x.shape[1]))]
    net = nn.Sequential(*halves[0], *halves[1])
    optimizer = torch.optim.Adam(net.parameters())
    for rows in torch.randint(len(x), (500, 64)):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(batch := x[rows]), batch).backward()
        optimizer.step()


def recall_at_1(x, y):
    similarity, partners = metrics.pairwise.cosine_similarity(x, y), np.arange(len(x))
    return [np.mean(similarity.argmax(axis) == partners) for axis in (1, 0)]


def linear_cka(x, y):
    x, y = (own - own.mean(0, dtype=np.float64) for own in (x, y))
    return np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y)


def frechet(x, y):
    a, b = np.cov(x.T), np.cov(y.T)
    roots = np.sqrt(np.linalg.eigvals(a @ b).real.clip(0))
    return np.square(x.mean(0) - y.mean(0)).sum() + np.trace(a + b) - 2 * roots.sum()


def matched_accuracy(a, b):
    table = metrics.cluster.contingency_matrix(a, b)
    return table[optimize.linear_sum_assignment(table, maximize=True)].sum() / len(a)


def kept(d, components):
    return (d.x @ np.asarray(components, np.float32).T).var(0).sum() / d.x.var(0).sum()


def tails(d, sources):
    """What FastICA maximises."""
    z = stats.zscore(np.asarray(sources, np.float64))
    return np.abs(np.logaddexp(z, -z).mean(0) - np.log(2) - 0.3745672075).sum()


def stress(d, points):
    return np.square(pdist(np.asarray(points)) - (given := pdist(d.x))).sum() / np.square(given).sum()


def trust(d, points):
    return fu.metrics.trustworthiness(d.x, points)


def log_likelihood(module, peer):
    return Quality("log p per row ↑", lambda d, p: module.log_prob(p, d.x).sum() / len(d.x), peer)


def factor_score(d, fitted):
    """`score` would invert a matrix of features²."""
    leaves = fitted.mean_, fitted.components_.T, fitted.noise_variance_
    params = models.factor_analysis.Params(*(torch.tensor(leaf).double() for leaf in leaves))
    return models.factor_analysis.log_prob(params, d.x).mean()


def rbm_params(fitted):
    leaves = fitted.components_.T, fitted.intercept_visible_, fitted.intercept_hidden_
    return models.rbm.Params(*map(torch.tensor, leaves))


def log(d):
    return pandas.DataFrame(fu.data.arrays.to_numpy(d.x)).assign(t=range(len(d.x)))


def first_feature(x):
    return (x[:, 0] > 0).long()


J = Quality("J ↓", lambda d, p: models.kmeans.cost(p, d.x), lambda d, fitted: fitted.inertia_)
KEPT = Quality("variance kept ↑", lambda d, p: kept(d, p.components), lambda d, fitted: kept(d, fitted.components_))
TAILS = Quality(
    "contrast ↑", lambda d, p: tails(d, models.ica.transform(p, d.x)), lambda d, f: tails(d, f.transform(d.x))
)
LOSS = Quality("loss ↓", lambda d, p: models.nmf.cost(p, d.positive), lambda d, f: f.reconstruction_err_**2 / 2)
STRESS = Quality("stress ↓", lambda d, p: stress(d, p.embedding), lambda d, fitted: stress(d, fitted.embedding_))
TRUST = Quality("trustworthiness ↑", lambda d, p: trust(d, p.embedding), lambda d, f: trust(d, f.embedding_))
RAND = Quality("adjusted Rand ↑", lambda d, labels: fu.metrics.adjusted_rand(labels, d.labels))
ROWS = Quality(RAND.name, lambda d, p: RAND.ours(d, p.row_labels), lambda d, f: RAND.ours(d, f.row_labels_))
ACCURACY = Quality("accuracy ↑", lambda d, probe: probe.accuracy, lambda d, accuracy: accuracy)
KS = {"n_neighbors": [1, 3, 5, 10, 20, 50]}  # the values that our probe chooses from

# fmt: off
CASES = [
    Case("kmeans.fit", MAIN, lambda d: models.kmeans.fit(KEY, d.x, d.k),
         lambda d: cluster.KMeans(d.k, n_init=RESTARTS).fit(d.x), J),
    Case("gmm.fit", "tall medium broad", lambda d: models.gmm.fit(KEY, d.x, d.k),
         lambda d: mixture.GaussianMixture(d.k, n_init=RESTARTS).fit(d.x),
         log_likelihood(models.gmm, lambda d, fitted: fitted.score(d.x))),
    Case("hmm.fit", "medium broad short", lambda d: models.hmm.fit(KEY, d.x, d.k), hmmlearn,
         log_likelihood(models.hmm, lambda d, fitted: fitted.score(d.x) / len(d.x))),
    Case("pca.fit", MAIN, lambda d: models.pca.fit(d.x, d.k), lambda d: decomposition.PCA(d.k).fit(d.x), KEPT),
    Case("pca.fit_randomized", MAIN, lambda d: models.pca.fit_randomized(KEY, d.x, d.k),
         lambda d: decomposition.PCA(d.k, svd_solver="randomized").fit(d.x), KEPT),
    transform("pca", MAIN),
    Case("factor_analysis.fit", MAIN, lambda d: models.factor_analysis.fit(KEY, d.x, d.k - 2),
         lambda d: decomposition.FactorAnalysis(d.k - 2).fit(d.x),
         log_likelihood(models.factor_analysis, factor_score)),
    transform("factor_analysis", MAIN),
    Case("ica.fit", MAIN, lambda d: models.ica.fit(KEY, d.x, d.k),
         lambda d: decomposition.FastICA(d.k).fit(d.x), TAILS),
    transform("ica", "tall"),
    Case("nmf.fit", MAIN, lambda d: models.nmf.fit(KEY, d.positive, d.k),
         lambda d: decomposition.NMF(d.k).fit(d.positive), LOSS),
    Case("nmf.fit kl", "medium", lambda d: models.nmf.fit(KEY, d.positive, d.k, loss="kl"),
         lambda d: decomposition.NMF(d.k, solver="mu", beta_loss="kullback-leibler").fit(d.positive), LOSS),
    transform("nmf", MAIN, "positive"),
    Case("fabia.fit", "medium", lambda d: models.fabia.fit(KEY, d.x, d.k)),
    transform("fabia", "medium", peer=False),
    Case("projection_pursuit.fit", "medium", lambda d: models.projection_pursuit.fit(KEY, d.x)),
    transform("projection_pursuit", "medium", peer=False),
    Case("som.fit", "medium", lambda d: models.som.fit(KEY, d.x, (8, 8))),
    transform("som", "medium", peer=False),
    Case("random_projection.fit", MAIN, lambda d: models.random_projection.fit(KEY, d.x, d.x.shape[1] // 4),
         lambda d: GaussianRandomProjection(d.x.shape[1] // 4).fit(d.x)),
    transform("random_projection", MAIN),
    Case("kernel_pca.fit", "medium wide", lambda d: models.kernel_pca.fit(d.x, d.k),
         lambda d: decomposition.KernelPCA(d.k, kernel="rbf").fit(d.x)),
    Case("kernel_pca.fit_nystrom", "tall", lambda d: models.kernel_pca.fit_nystrom(KEY, d.x, d.k, landmarks=100),
         lambda d: make_pipeline(Nystroem(), decomposition.PCA(d.k)).fit(d.x)),
    transform("kernel_pca", "medium wide"),
    Case("dbscan.fit", f"{MAIN} medium", lambda d: models.dbscan.fit(d.x, d.eps),
         lambda d: cluster.DBSCAN(d.eps).fit_predict(d.x), RAND),
    Case("agglomerative.fit", "medium wide", lambda d: models.agglomerative.fit(d.x, d.k),
         lambda d: cluster.AgglomerativeClustering(d.k).fit_predict(d.x), RAND),
    Case("spectral_biclustering.fit", "medium square", lambda d: models.spectral_biclustering.fit(KEY, d.positive, d.k),
         lambda d: cluster.SpectralBiclustering(d.k).fit(d.positive), ROWS),
    Case("spectral_clustering.fit", "medium short", lambda d: models.spectral_clustering.fit(KEY, d.x, d.k),
         lambda d: cluster.SpectralClustering(d.k, affinity="nearest_neighbors").fit_predict(d.x), RAND),
    Case("isomap.fit", "short wide", lambda d: models.isomap.fit(d.x, neighbors=d.neighbors),
         lambda d: manifold.Isomap(n_neighbors=d.neighbors).fit(d.x), TRUST),
    transform("isomap", "short wide"),
    Case("lle.fit", "short wide", lambda d: models.lle.fit(d.x, neighbors=d.neighbors),
         lambda d: manifold.LocallyLinearEmbedding(n_neighbors=d.neighbors).fit(d.x), TRUST),
    transform("lle", "short wide"),
    Case("mds.fit", "short", lambda d: models.mds.fit(KEY, d.distances),
         lambda d: manifold.MDS(metric="precomputed").fit(d.distances), STRESS),
    Case("mds.classical", "short", lambda d: models.mds.classical(d.distances, 2),
         lambda d: manifold.ClassicalMDS(metric="precomputed").fit(d.distances)),
    Case("mds.transform", "short", lambda d, points: models.mds.transform(points, d.distances, d.distances),
         after="mds.classical"),
    Case("tsne.fit", "short", lambda d: models.tsne.fit(KEY, d.x), lambda d: manifold.TSNE().fit(d.x), TRUST),
    Case("umap.fit", "medium", lambda d: models.umap.fit(KEY, d.x)),  # umap_learn.py has its peer
    transform("umap", "medium", peer=False),
    Case("rbm.fit", "medium", lambda d: models.rbm.fit(KEY, d.binary, 12), lambda d: BernoulliRBM(12).fit(d.binary),
         Quality("log p per row ↑", lambda d, p: models.rbm.log_prob(p, d.binary).mean(),
                 lambda d, fitted: models.rbm.log_prob(rbm_params(fitted), d.binary).mean())),
    Case("rbm.fit 64 units", "medium", lambda d: models.rbm.fit(KEY, d.binary, 64),  # too many for the exact gradient
         lambda d: BernoulliRBM(64).fit(d.binary)),
    transform("rbm", "medium", "binary"),
    Case("boltzmann.fit", "short", lambda d: models.boltzmann.fit(KEY, d.binary)),
    transform("boltzmann", "short", "binary", peer=False),
    Case("likelihood.fit", "tall", lambda d: models.likelihood.fit(KEY, d.x[:, 0], gumbel, np.zeros(2)),
         lambda d: optimize.minimize(lambda p: stats.gumbel_r.nnlf((p[0], np.exp(p[1])), d.x[:, 0]), np.zeros(2)).x,
         Quality("log p per row ↑", lambda d, p: gumbel(torch.as_tensor(p), torch.tensor(d.x[:, 0]).double()).mean())),
    Case("max_entropy.fit", "tall", lambda d: models.max_entropy.fit(
        models.max_entropy.discrete(lambda x: x, d.distinct), d.train[0].mean(0))),
    Case("fit", "tall", autoencoder, autoencoder_loop),

    Case("data.standardize.fit", MAIN, lambda d: fu.data.standardize.fit(d.x), lambda d: StandardScaler().fit(d.x)),
    transform("data.standardize", MAIN),
    Case("data.read_table", "tall", lambda d: fu.data.read_table(d.csv), lambda d: pandas.read_csv(d.csv)),
    Case("anomaly.residuals.fit", "tall", lambda d: fu.anomaly.residuals.fit(d.x)),
    transform("anomaly.residuals", "tall", peer=False),
    Case("anomaly.monitor.fit", "tall", lambda d: fu.anomaly.monitor.fit(KEY, log(d), time="t", trust_history=True)),
    Case("anomaly.monitor.check", "tall", lambda d, p: fu.anomaly.monitor.check(p, log(d)),
         after="anomaly.monitor.fit"),
    Case("anomaly.outliers.fit", "medium wide square", lambda d: fu.anomaly.outliers.fit(KEY, d.x, method="lof"),
         lambda d: make_pipeline(StandardScaler(), neighbors.LocalOutlierFactor(novelty=True)).fit(d.x)),
    Case("anomaly.calibration.fit", "tall", lambda d: fu.anomaly.calibration.fit(d.x[:, 0], d.labels == 0),
         lambda d: IsotonicRegression().fit(d.x[:, 0], d.labels == 0)),

    metric("adjusted_rand", "tall", lambda d: (d.labels, d.guesses), metrics.adjusted_rand_score),
    metric("normalized_mutual_info", "tall", lambda d: (d.labels, d.guesses), metrics.normalized_mutual_info_score),
    metric("matched_accuracy", "tall", lambda d: (d.labels, d.guesses), matched_accuracy),
    metric("align_labels", "tall", lambda d: (d.labels, d.guesses)),
    metric("silhouette", "medium wide", lambda d: (d.x, d.labels), metrics.silhouette_score),
    metric("davies_bouldin", MAIN, lambda d: (d.x, d.labels), metrics.davies_bouldin_score),
    metric("calinski_harabasz", MAIN, lambda d: (d.x, d.labels), metrics.calinski_harabasz_score),
    metric("within_squares", "tall", lambda d: (d.x, d.labels)),
    metric("pairwise_distances", "medium wide", lambda d: (d.x, d.noisy), metrics.pairwise_distances),
    metric("trustworthiness", "medium", lambda d: (d.x, d.map), manifold.trustworthiness),
    metric("continuity", "medium", lambda d: (d.x, d.map), lambda x, points: manifold.trustworthiness(points, x)),
    metric("neighbor_agreement", "tall", lambda d: ([d.map, d.x[:, :2]],)),
    Case("nearest_neighbors", "medium wide short", lambda d: fu.metrics.nearest_neighbors(d.x, 5),
         lambda d: neighbors.NearestNeighbors().fit(d.x).kneighbors()),
    Case("membership_auc", "tall", lambda d: fu.metrics.membership_auc(d.train[0][:, 0], d.test[0][:, 0]),
         lambda d: metrics.roc_auc_score(np.arange(len(d.x)) % 2, d.x[:, 0])),
    Case("cumulants", "tall", lambda d: fu.metrics.cumulants(d.x), lambda d: stats.describe(d.x)),
    Case("negentropy", "tall", lambda d: fu.metrics.negentropy(d.x), lambda d: stats.differential_entropy(d.x)),
    Case("mutual_information", "tall", lambda d: fu.metrics.mutual_information(d.x[:, :2]),
         lambda d: mutual_info_regression(d.x[:, :1], d.x[:, 1])),
    Case("align_components", "broad", lambda d: fu.metrics.align_components(d.noisy, d.x, by="position"),
         lambda d: optimize.linear_sum_assignment(metrics.euclidean_distances(d.x, d.noisy, squared=True))),
    metric("recall_at_k", "medium broad", lambda d: (d.x, d.noisy), recall_at_1),
    metric("linear_cka", "tall broad", lambda d: (d.x, d.noisy), linear_cka),
    metric("feature_recurrence", "medium broad", lambda d: ([d.x, d.noisy],)),
    metric("frechet_distance", "tall broad", lambda d: (d.x, d.noisy), frechet),
    metric("kernel_distance", "medium", lambda d: (d.x, d.noisy)),
    metric("mmd", "medium", lambda d: (d.x, d.noisy)),
    metric("sliced_wasserstein", "medium", lambda d: (KEY, d.x, d.noisy)),
    metric("precision_recall", "medium", lambda d: (d.x, d.noisy)),
    metric("copying_score", "medium", lambda d: (d.train[0], d.test[0], d.fake[0])),
    metric("mode_coverage", "tall", lambda d: (d.x, d.x[:25], 1.0)),
    metric("amari_index", "square", lambda d: (d.x.T, d.noisy)),
    metric("alignment", "tall", lambda d: (d.x, d.noisy)),
    metric("uniformity", "medium", lambda d: (d.x,)),
    metric("effective_rank", "tall square", lambda d: (d.x,)),

    Case("linear_probe", "tall medium wide", lambda d: evaluate.linear_probe(KEY, d.train, d.test),
         lambda d: make_pipeline(StandardScaler(), LogisticRegressionCV()).fit(*d.train).score(*d.test), ACCURACY),
    Case("knn_probe", "medium wide", lambda d: evaluate.knn_probe(KEY, d.train, d.test),
         lambda d: GridSearchCV(neighbors.KNeighborsClassifier(), KS).fit(*d.train).score(*d.test), ACCURACY),
    Case("sensitive_probe", "medium", lambda d: evaluate.sensitive_probe(KEY, d.train, d.test)),
    Case("label_curve", "medium", lambda d: evaluate.label_curve(KEY, d.train, d.test, [5 * d.k, 20 * d.k])),
    Case("fine_tune", "medium",
         lambda d: evaluate.fine_tune(KEY, d.train, d.test, encoder=fu.nn.mlp([d.x.shape[1], 32]))),
    Case("utility", "medium", lambda d: evaluate.utility(KEY, d.test, d.fake)),
    Case("judge_samples", "medium", lambda d: evaluate.judge_samples(KEY, d.test[0], d.fake[0])),
    Case("memorization", "medium", lambda d: evaluate.memorization(KEY, d.train[0], d.test[0], d.fake[0])),
    Case("by_subgroup", "tall", lambda d: evaluate.by_subgroup(d.labels, d.guesses, d.binary[:, 0])),
    Case("robustness", "tall", lambda d: evaluate.robustness(KEY, first_feature, d.test, {"flip": lambda key, x: -x})),
    Case("features", "tall", lambda d: evaluate.features(torch.tanh, d.x)),
    Case("stratified_rows", "tall", lambda d: evaluate.stratified_rows(KEY, d.labels, len(d.x) // 5)),
    Case("stability", "short", lambda d: evaluate.stability(KEY, d.x, d.k)),
    Case("choose_k", "short", lambda d: evaluate.choose_k(KEY, d.x, range(2, 6))),
]
# fmt: on
