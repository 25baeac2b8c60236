import math
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fnunsup as fu
from fnunsup import metrics
from tests.helpers import assert_close, normal

REAL = normal(0, 12, 3)
MEASURES = [
    *(partial(measure, REAL) for measure in (metrics.pairwise_distances, metrics.alignment, metrics.precision_recall)),
    *(partial(measure, REAL) for measure in (metrics.frechet_distance, metrics.kernel_distance, metrics.mmd)),
    *(partial(measure, REAL) for measure in (metrics.trustworthiness, metrics.continuity, metrics.recall_at_k)),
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


@pytest.mark.parametrize("measure", [metrics.mmd, metrics.kernel_distance, metrics.membership_auc])
def test_the_reference_may_fail_as_a_whole(measure):
    runs, other = normal(1, 2, 12, 3), REAL
    if measure is metrics.membership_auc:
        runs, other = runs[..., 0], other[:, 0]
    runs[0] = math.nan
    failed, sound = torch.func.vmap(measure, (0, None))(runs, other)
    assert failed.isnan()
    assert_close(sound, measure(runs[1], other))


@pytest.mark.parametrize("measure", [metrics.negentropy, metrics.effective_rank])
def test_a_traced_measure_gives_nan_too(measure):
    runs = normal(1, 2, 12, 3)
    traced = make_fx(torch.func.vmap(lambda x: measure(x)))(runs)
    runs[0, 2, 1] = math.nan
    failed, sound = traced(runs)
    assert failed.isnan().all()
    assert_close(sound, measure(runs[1]))


def test_a_loss_made_of_distances_lets_a_run_fail_alone():
    def loss(centers, key, x):
        return metrics.pairwise_distances(x, centers).amin(1), {}

    fu.testing.check_algorithm(fu.descend(loss, lambda key, x: x[:2] + 0.5, fu.optim.sgd(0.1)), REAL, steps=4)
