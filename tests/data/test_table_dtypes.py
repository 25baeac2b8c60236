"""Bool, whole and half-precision tables give the result of the same values in float64."""

import pytest
import torch

import fnunsup as fu
from fnunsup import evaluate, metrics
from fnunsup.data import standardize
from fnunsup.models import (
    agglomerative,
    dbscan,
    ica,
    isomap,
    kernel_pca,
    lle,
    mds,
    nmf,
    pca,
    projection_pursuit,
    random_projection,
    som,
    spectral_biclustering,
    tsne,
)

KEY, Y = fu.random.key(0), torch.arange(40) % 2
VALUES = (120 * fu.random.uniform(KEY, (40, 7))).floor()


def one_step(algorithm, x):
    return fu.fit(KEY, algorithm, x, steps=1, progress=False).params


def scaled(x):
    distances = torch.cdist(x[:, :1].double(), x[:, :1].double()).to(x.dtype)
    return mds.transform(mds.classical(distances, 1), distances, distances[:3])


CALLS = {
    "pca": lambda x: pca.transform(pca.fit(x, 2), x),
    "kernel_pca": lambda x: kernel_pca.transform(kernel_pca.fit(x, 2), x),
    "random_projection": lambda x: random_projection.transform(random_projection.fit(KEY, x, 2), x),
    "ica": lambda x: one_step(ica.algorithm(7), x),
    "projection_pursuit": lambda x: one_step(projection_pursuit.algorithm(), x),
    "nmf": lambda x: nmf.cost(one_step(nmf.algorithm(2), x), x),
    "som": lambda x: som.distortion(one_step(som.algorithm((2, 2)), x), x),
    "tsne": lambda x: one_step(tsne.algorithm(perplexity=5), x),
    "mds": scaled,
    "isomap": lambda x: isomap.transform(isomap.fit(x), x),
    "lle": lambda x: lle.transform(lle.fit(x), x),
    "agglomerative": lambda x: agglomerative.hierarchy(x),
    "dbscan": lambda x: (dbscan.k_distances(x), dbscan.fit(x, 90.5)),
    "spectral_biclustering": lambda x: spectral_biclustering.fit(KEY, x, 2, restarts=1),
    "standardize": lambda x: standardize.transform(standardize.fit(x), x),
    "windows": lambda x: fu.data.windows(x, 3, rows=list(range(20))),
    "moments": lambda x: (metrics.cumulants(x), metrics.negentropy(x, method="logcosh"), metrics.effective_rank(x)),
    "silhouette": lambda x: metrics.silhouette(x, Y),
    "judge_samples": lambda x: torch.tensor(evaluate.judge_samples(KEY, x[:20], x[20:])[:8]),
    "linear_probe": lambda x: evaluate.linear_probe(KEY, (x, Y), (x, Y)).probabilities(x),
    "knn_probe": lambda x: evaluate.knn_probe(KEY, (x, Y), (x, Y)).probabilities(x),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.int64, torch.float16, torch.bfloat16])
def test_the_result_is_that_of_float64(name, dtype):
    x = VALUES > 50 if dtype == torch.bool else VALUES.to(dtype)
    found, wanted = (fu.tree.leaves(CALLS[name](own)) for own in (x, x.double()))
    torch.testing.assert_close(found, wanted, check_dtype=False, rtol=1e-3, atol=1e-3)
