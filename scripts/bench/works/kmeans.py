"""k-means on Fashion-MNIST: 20 of Lloyd's steps from each of the same starts, and the best of the results."""

import functools
import warnings

import harness
import numpy as np

from works import Work

STEPS = 20


def load(rows, *, k, restarts, components=None):
    x = harness.fashion_images(rows)
    if components:
        x -= x.mean(0)
        x = x @ np.linalg.eigh((x.T @ x).astype(np.float64))[1][:, : -components - 1 : -1].astype(np.float32)
    return x, x[np.random.default_rng(0).choice(rows, (restarts, k), replace=False)]


def score(loaded, centers):
    """J in float64, by the same arithmetic for all."""
    centers = centers.astype(np.float64)
    blocks = (block.astype(np.float64) for block in np.array_split(loaded[0], 20))
    return sum((np.square(x).sum() + (np.square(centers).sum(1) - 2 * x @ centers.T).min(1).sum()) for x in blocks)


def ours(loaded):
    import fnunsup as fu
    from fnunsup.models import kmeans

    x, starts = loaded
    warnings.filterwarnings("ignore", "not converged")
    return lambda: kmeans.fit(fu.random.key(0), x, starts.shape[1], init=starts, steps=STEPS).centers.numpy()


def scikit_learn(loaded, algorithm):
    from sklearn.cluster import KMeans

    x, starts = loaded
    mean = x.mean(0)

    def run():
        # One call with all restarts, so that it checks and centres the data once. It hands the centred data to `init`.
        turns = iter(starts)
        model = KMeans(
            starts.shape[1],
            init=lambda *_, **__: next(turns) - mean,
            n_init=len(starts),
            max_iter=STEPS,
            tol=0,
            copy_x=False,
            algorithm=algorithm,
        )
        return model.fit(x).cluster_centers_

    return run


def faiss(loaded):
    import faiss

    x, starts = loaded

    def run():
        results = []
        for start in starts:
            # By default it would train on a sample of 256 rows for each centre.
            model = faiss.Kmeans(
                x.shape[1], len(start), niter=STEPS, max_points_per_centroid=len(x), min_points_per_centroid=1
            )
            results.append((model.train(x, init_centroids=start), model.centroids))
        return min(results, key=lambda result: result[0])[1]

    return run


CONTENDERS = {
    "fnunsup": ours,
    "scikit-learn lloyd": functools.partial(scikit_learn, algorithm="lloyd"),
    "scikit-learn elkan": functools.partial(scikit_learn, algorithm="elkan"),
    "faiss": faiss,
}
WORKS = [
    Work("kmeans-pixels", 60_000, functools.partial(load, k=10, restarts=10), CONTENDERS, score),
    Work("kmeans-components", 60_000, functools.partial(load, k=100, restarts=4, components=50), CONTENDERS, score),
]
