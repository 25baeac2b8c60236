import numpy as np
import pytest
import torch

import fnunsup as fu
from fnunsup.models import projection_pursuit as pursuit
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
GROUPS = (torch.arange(500) % 2).double()
HIDDEN = torch.cat([(GROUPS + 0.1 * normal(0, 500))[:, None], 5 * normal(1, 500, 4)], 1)
X = HIDDEN @ normal(2, 5, 5).double()


def correlation(a, b):
    return np.corrcoef(a.flatten(), b.flatten())[0, 1]


def skewness(y):
    return y.pow(3).mean(0)


@pytest.mark.parametrize("index", [pursuit.non_gaussianity, pursuit.holes])
def test_finds_clusters_in_the_direction_of_least_variance(index):
    params = pursuit.fit(KEY, X, index=index)
    assert abs(correlation(pursuit.transform(params, X), GROUPS)) > 0.97
    assert params.mixing.max() == params.mixing.abs().max()
    assert_close(pursuit.fit(fu.random.key(1), X, index=index), params)


def test_a_quadratic_index_gives_least_squares():
    target = X[:, 0].sin() + GROUPS
    params = pursuit.fit(KEY, X, index=lambda y: (y[:, 0] * target).mean().square(), restarts=2)
    fitted = X.numpy() @ np.linalg.lstsq((X - X.mean(0)).numpy(), target.numpy(), rcond=None)[0]
    assert abs(correlation(pursuit.transform(params, X), fitted)) == pytest.approx(1, abs=1e-9)


def test_restarts_reach_the_maximum_of_a_search_over_angles_and_keep_a_sign_that_matters():
    x = -normal(3, 300, 2, dtype=torch.float64).exp()
    angles = torch.linspace(0, 2 * torch.pi, 20_000, dtype=torch.float64)
    views = (x - x.mean(0)) @ torch.stack([angles.cos(), angles.sin()])
    found = skewness(pursuit.transform(pursuit.fit(KEY, x, index=skewness), x))
    assert found.item() == pytest.approx(skewness(views / views.std(0, correction=0)).max().item(), rel=1e-6)


def test_a_plane_is_white_ordered_and_inverted_by_least_squares():
    params = pursuit.fit(KEY, X, 2)
    y = pursuit.transform(params, X)
    assert_close(y.T @ y / len(y), torch.eye(2).double())
    assert abs(correlation(y[:, 0], GROUPS)) > 0.97
    assert_close((X - pursuit.inverse_transform(params, y)).T @ y, torch.zeros(5, 2).double(), atol=1e-7)


def test_offsets_null_directions_and_wide_data():
    x = (torch.cat([X, X[:, :1] - X[:, 1:2], torch.full((500, 1), 0.1)], 1) + 1000).float()
    wanted = pursuit.transform(pursuit.fit(KEY, X), X)
    assert abs(correlation(pursuit.transform(pursuit.fit(KEY, x), x), wanted)) > 0.9999
    run = fu.fit(KEY, pursuit.algorithm(2), x, steps=20, progress=False)
    assert_close(pursuit.transform(run.params, x).var(0, correction=0), torch.ones(2))
    wide = HIDDEN[:200] @ normal(4, 5, 250).double()
    assert abs(correlation(pursuit.transform(pursuit.fit(KEY, wide, dimensions=5), wide), GROUPS[:200])) > 0.97
    with pytest.raises(ValueError, match="set `dimensions`"):
        pursuit.fit(KEY, wide)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 6}, "only 5 directions"),
        ({"index": lambda y: y[:, 0]}, "average over"),
        ({"index": lambda y: 1.0}, "torch"),
        ({"index": lambda y: (y > 0).double().mean()}, "no gradient"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        pursuit.fit(KEY, X, **options)


def test_an_index_of_nan_fails_its_run_though_its_gradient_is_finite():
    def make(shift):
        return fu.models.projection_pursuit.algorithm(index=lambda y: (y.pow(4).mean() + shift).log())

    runs = fu.sweep(make, normal(0, 50, 3), seeds=1, grid={"shift": [0.0, -100.0]}, steps=3, progress=False)
    assert [run.status for run in runs] == ["finished", "diverged"]


@pytest.mark.parametrize("k", [1, 2])
def test_the_closed_form_of_the_default_index_takes_the_steps_of_its_gradient(k):
    with pytest.warns(fu.models.ConvergenceWarning):
        got, wanted = (
            pursuit.fit(KEY, X, k, index=index, restarts=3, steps=4)
            for index in (pursuit.non_gaussianity, lambda y: pursuit.non_gaussianity(y))
        )
    assert_close(got, wanted, atol=1e-8)


def test_fit_fails_if_the_index_is_never_finite():
    with pytest.raises(ValueError, match="no finite score"):
        pursuit.fit(KEY, X, index=lambda y: (y.pow(4).mean() - 1e9).log(), restarts=2)
