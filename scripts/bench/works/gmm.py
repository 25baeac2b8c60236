"""A full Gaussian mixture: 10 components, 20 features, 4 restarts of 50 steps from the same starts."""

import warnings
from functools import partial

import numpy as np

from works import Work

K, FEATURES, RESTARTS, STEPS = 10, 20, 4, 50


def load(rows):
    """Clusters that overlap, so that EM is still moving at its last step."""
    rng = np.random.default_rng(0)
    means = 0.5 * rng.normal(size=(K, FEATURES))
    mixing = np.eye(FEATURES) + 0.05 * rng.normal(size=(K, FEATURES, FEATURES))
    labels, x = rng.integers(K, size=rows), rng.normal(size=(rows, FEATURES))
    for i in range(K):
        x[labels == i] = means[i] + x[labels == i] @ mixing[i]
    starts = [
        (np.full(K, 1 / K), x[own], np.tile(np.eye(FEATURES), (K, 1, 1)))
        for own in np.arange(RESTARTS * K).reshape(-1, K)
    ]
    return x.astype(np.float32), starts


def ours(loaded):
    import fnunsup as fu
    from fnunsup.models import gmm

    x, starts = loaded
    warnings.filterwarnings("ignore", "not converged")

    def run():
        params = gmm.fit(fu.random.key(0), x, K, init=[gmm.Params(*start) for start in starts], steps=STEPS, tol=0)
        return [leaf.numpy() for leaf in params]

    return run


def scikit_learn(loaded, dtype):
    from sklearn.mixture import GaussianMixture
    from threadpoolctl import threadpool_limits

    x, starts = loaded[0].astype(dtype), [[leaf.astype(dtype) for leaf in start] for start in loaded[1]]
    warnings.filterwarnings("ignore", "Best performing initialization did not converge")
    threadpool_limits(1)  # its products are small, and a second thread makes it several times slower
    # Its default start runs k-means, even when all params are given.
    mixture = partial(GaussianMixture, K, max_iter=STEPS, tol=0, init_params="random_from_data")

    def run():
        fits = [mixture(weights_init=w, means_init=m, precisions_init=c).fit(x) for w, m, c in starts]
        best = max(fits, key=lambda fit: fit.lower_bound_)
        return best.weights_, best.means_, best.covariances_

    return run


def score(loaded, params):
    from scipy.special import logsumexp
    from scipy.stats import multivariate_normal

    return logsumexp(
        [np.log(w) + multivariate_normal(m, c).logpdf(loaded[0]) for w, m, c in zip(*params, strict=True)], 0
    ).mean()


CONTENDERS = {
    "fnunsup": ours,
    "sklearn-float64": partial(scikit_learn, dtype=np.float64),
    "sklearn-float32": partial(scikit_learn, dtype=np.float32),
}
WORKS = [Work("gmm", 20_000, load, CONTENDERS, score)]
