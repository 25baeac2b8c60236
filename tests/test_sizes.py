"""Large inputs: memory stays bounded, wide tables work, and what cannot fit is refused before it is made."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

import fnunsup as fu
from fnunsup.models import ica, kernel_pca, nmf, pca, projection_pursuit, random_projection, som, tsne
from tests.helpers import normal
from tests.memory import largest_tensor, process_peak

KEY = fu.random.key(0)
WIDE, LONG = normal(0, 12, 4000), normal(1, 50_000, 2)
LABELS = torch.arange(12) % 2


def repeated(rows, features):
    return torch.ones(()).expand(rows, features)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
@pytest.mark.parametrize(("measure", "rows"), [("mmd", 20_000), ("kernel_distance", 50_000)])
def test_a_pass_over_all_pairs_does_not_grow_in_memory(measure, rows):
    data = f"x, y = fu.random.normal(fu.random.key(0), (2, {rows}, 8))"
    assert process_peak(f"{data}\nfu.metrics.{measure}(x, y)") - process_peak(data) < 0.4e9


def start_of(algorithm, params=None):
    return algorithm.init(KEY, WIDE, params).params


ON_WIDE_ROWS = {
    "pca": lambda: pca.fit(WIDE, 2),
    "streamed pca": lambda: pca.fit(pca.summarize(WIDE.split(5)), 2),
    "kernel pca": lambda: kernel_pca.fit(WIDE, 2),
    "ica from given params": lambda: start_of(ica.algorithm(2), start_of(ica.algorithm(2))),
    "projection pursuit": lambda: start_of(projection_pursuit.algorithm(dimensions=2)),
    "som": lambda: som.pca_start(WIDE, (2, 2)),
    "frechet distance": lambda: fu.metrics.frechet_distance(WIDE[:6], WIDE[6:]),
    "effective rank": lambda: fu.metrics.effective_rank(WIDE),
    "linear probe": lambda: fu.evaluate.linear_probe(KEY, (WIDE, LABELS), (WIDE, LABELS)),
}


@pytest.mark.parametrize("name", ON_WIDE_ROWS)
def test_wide_rows_make_no_matrix_of_features_by_features(name):
    assert largest_tensor(ON_WIDE_ROWS[name])[1] < 100 * WIDE.shape[1]


TOO_LARGE = {
    "fu.metrics.mmd": lambda: fu.objectives.mmd(LONG, LONG, 1.0),
    "lower `neighbors`": lambda: fu.metrics.nearest_neighbors(LONG, 40_000),
    "lower `perplexity`": lambda: tsne.fit(KEY, LONG, perplexity=10_000),
    "to 1,000,000 .* lower `k`": lambda: random_projection.fit(KEY, WIDE, 10**6),
    "NMF .* lower `k`": lambda: nmf.fit(KEY, WIDE.abs(), 10**5),
    "1,000 units .* `shape` smaller": lambda: som.fit(KEY, WIDE, (1000, 1000)),
    "100,000 units .* `shape` smaller": lambda: som.fit(KEY, LONG, (1, 100_000), init="random"),
    "exact PCA .*fit_randomized": lambda: pca.fit(repeated(2000, 5000)),
    "summary .*pca.algorithm": lambda: pca.summarize([repeated(200, 100_000)]),
    "raise `stride`": lambda: fu.data.windows(LONG, 25_000),
    "by_group": lambda: fu.data.splits.leave_one_group_out(torch.arange(50_000)),
    "knn_probe": lambda: fu.evaluate.linear_probe(KEY, *[(repeated(1000, 1000), torch.arange(1000))] * 2),
    "pool its features": lambda: fu.evaluate.features(lambda x: repeated(len(x), 10**6), LONG),
    "parts of `x`": lambda: fu.stats.fisher_information(lambda w, x: w.sum() * x[:, 0], torch.ones(2000), LONG),
}


@pytest.mark.parametrize("remedy", TOO_LARGE)
def test_what_cannot_fit_is_refused_with_a_remedy(remedy, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1e8))
    with pytest.raises(MemoryError, match=remedy):
        TOO_LARGE[remedy]()
