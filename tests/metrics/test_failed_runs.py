import math
from functools import partial

import pytest
import torch

import fnunsup as fu
from fnunsup import metrics
from tests.helpers import assert_close, normal

REAL = normal(0, 12, 3)
MEASURES = [
    *(partial(measure, REAL) for measure in (metrics.pairwise_distances, metrics.alignment, metrics.precision_recall)),
    *(partial(measure, REAL) for measure in (metrics.frechet_distance, metrics.kernel_distance, metrics.mmd)),
    *(partial(measure, REAL) for measure in (metrics.trustworthiness, metrics.continuity)),
    *map(partial, (metrics.uniformity, metrics.effective_rank, metrics.negentropy, metrics.cumulants)),
    partial(metrics.sliced_wasserstein, fu.random.key(0), REAL, projections=4),
    partial(metrics.copying_score, REAL[:6], REAL[6:]),
    partial(metrics.amari_index, REAL.T),
]


@pytest.mark.parametrize("measure", MEASURES, ids=lambda measure: measure.func.__name__)
def test_one_runs_nan_is_its_own_result_and_alone_it_is_refused(measure):
    runs = normal(1, 3, 12, 3)
    runs[0, 2, 1], runs[1, 0, 0] = math.nan, math.inf
    results = torch.func.vmap(measure)(runs)
    assert all(values[:2].isnan().all() for values in fu.tree.leaves(results))
    assert_close(fu.tree.take(results, 2), measure(runs[2]))
    with pytest.raises(ValueError, match="NaN or infinite"):
        measure(runs[0])


def test_a_loss_made_of_distances_lets_a_run_fail_alone():
    def loss(centers, key, x):
        return metrics.pairwise_distances(x, centers).amin(1), {}

    fu.testing.check_algorithm(fu.descend(loss, lambda key, x: x[:2] + 0.5, fu.optim.sgd(0.1)), REAL, steps=4)
