"""DBSCAN and the silhouette, against scikit-learn with the fastest `leaf_size` and `working_memory` that we found."""

import numpy as np

from works import Work

EPS, WIDE_EPS, MIN_SAMPLES = 0.05, 7.5, 10


def towns(rows):
    """Blobs of 5,000 rows over 5% noise, in a square that grows with the rows, so that the density stays the same."""
    rng = np.random.default_rng(0)
    side = 6 * (rows / 5000) ** 0.5
    centers = rng.uniform(0, side, (max(1, rows // 5000), 2))
    x = centers[rng.integers(len(centers), size=rows)] + rng.normal(0, 0.4, (rows, 2))
    return np.where(rng.random((rows, 1)) < 0.05, rng.uniform(0, side, (rows, 2)), x).astype(np.float32)


def our_dbscan(x):
    from fnunsup.models import dbscan

    return lambda: dbscan.fit(x, EPS, MIN_SAMPLES).numpy()


def sklearn_dbscan(x):
    from sklearn.cluster import DBSCAN

    return lambda: DBSCAN(EPS, min_samples=MIN_SAMPLES, algorithm="kd_tree", leaf_size=60, n_jobs=-1).fit_predict(x)


def our_wide_dbscan(data):
    from fnunsup.models import dbscan

    return lambda: dbscan.fit(data[0], WIDE_EPS, MIN_SAMPLES).numpy()


def sklearn_wide_dbscan(data):
    from sklearn.cluster import DBSCAN

    return lambda: DBSCAN(WIDE_EPS, min_samples=MIN_SAMPLES, algorithm="brute", n_jobs=-1).fit_predict(data[0])


def checksum(x, labels):
    """A number that changes if any row's label does."""
    return int((labels + 2) @ np.random.default_rng(1).integers(1, 1000, len(labels)))


def labelled_blobs(rows):
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=rows)
    return (rng.normal(size=(10, 50))[labels] + rng.normal(size=(rows, 50))).astype(np.float32), labels


def our_silhouette(data):
    from fnunsup.metrics import silhouette

    return lambda: silhouette(*data).mean().item()


def sklearn_silhouette(data):
    from sklearn import config_context
    from sklearn.metrics import silhouette_score

    return config_context(working_memory=64)(lambda: silhouette_score(*data))


WORKS = [
    Work("dbscan", 200_000, towns, {"fnunsup": our_dbscan, "scikit-learn": sklearn_dbscan}, checksum, tolerance=0),
    Work(
        "dbscan-wide",
        20_000,
        labelled_blobs,
        {"fnunsup": our_wide_dbscan, "scikit-learn": sklearn_wide_dbscan},
        checksum,
        tolerance=0,
    ),
    Work("silhouette", 20_000, labelled_blobs, {"fnunsup": our_silhouette, "scikit-learn": sklearn_silhouette}),
]
