import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import fnunsup as fu
from fnunsup import anomaly
from fnunsup.anomaly import residuals
from fnunsup.models import gmm, pca
from tests.helpers import assert_close, assert_equal, normal

X = normal(0, 500, 4) @ (torch.eye(4) + 0.3) + 3000


def test_t_squared_is_the_mahalanobis_distance():
    x = X.double().numpy()
    expected = cdist(x, x.mean(0)[None], "mahalanobis", VI=np.linalg.inv(np.cov(x.T)))[:, 0] ** 2
    np.testing.assert_allclose(anomaly.t_squared(pca.fit(X), X).values, expected, rtol=1e-6)


def test_t_squared_and_q_divide_a_row_between_them():
    params = pca.Params(torch.zeros(3).double(), torch.eye(3).double()[:2], torch.tensor([4.0, 1]).double())
    row = torch.tensor([[2.0, 3, 5], [0, 0, 0]])
    assert [x.tolist() for x in anomaly.t_squared(params, row)] == [[10, 0], [[0.1, 0.9, 0], [0, 0, 0]]]
    assert [x.tolist() for x in anomaly.q_residual(params, row)] == [[25, 0], [[0, 0, 1], [0, 0, 0]]]


def test_q_sees_a_sensor_that_never_moved_before():
    x = torch.cat([X, torch.ones(500, 1)], 1)
    params, moved = pca.fit(x), x[:1] + torch.tensor([0, 0, 0, 0, 2])
    assert anomaly.q_residual(params, moved).values.item() == pytest.approx(4)
    assert_close(anomaly.t_squared(params, moved).values, anomaly.t_squared(params, x[:1]).values)


def test_a_mixture_scores_by_density_and_blames_the_same_sensor_in_any_units():
    covariance = torch.eye(3).double() + 0.4
    params = gmm.Params(
        torch.tensor([0.25, 0.75]).double(), torch.tensor([[0.0] * 3, [20] * 3]), covariance.repeat(2, 1, 1)
    )
    x = torch.tensor([[6.0, 0, 0], [20, 20, 14]]).double()
    found = anomaly.mixture(params, x)
    density = sum(w.item() * multivariate_normal(m, covariance).pdf(x) for w, m in zip(*params[:2], strict=True))
    np.testing.assert_allclose(found.values, -np.log(density))
    assert found.shares[0, 0] > 0.9 and found.shares[1, 2] > 0.9
    units = torch.tensor([1e-3, 1, 1e3]).double()
    rescaled = gmm.Params(params.weights, params.means * units, params.covariances * units * units[:, None])
    assert_close(anomaly.mixture(rescaled, x * units).shares, found.shares)


def test_reconstruction_of_windows_lands_on_their_last_rows():
    x, last = fu.data.windows(torch.tensor([[1.0, 0], [1, 2], [3, 0], [1, 0]]), 2, segments=[0, 0, 1, 1])
    found = anomaly.at_rows(anomaly.reconstruction(torch.zeros_like, x), last, 4)
    assert found.values.isnan().tolist() == [True, False, True, False]
    assert found.values[last].tolist() == [1.5, 2.5]
    assert found.shares[last].tolist() == [[1 / 3, 2 / 3], [1, 0]]
    with pytest.raises(ValueError, match="shapes must match"):
        anomaly.reconstruction(lambda x: x[:, :1], x)


def test_residuals_recover_an_autoregression():
    noise = normal(0, 20_000).double()
    x = torch.tensor(lfilter([3], [1, -0.5, -0.3], noise))[:, None] + 1e4
    params = residuals.fit(x, 2)
    assert params.weights.flatten().tolist() == pytest.approx([0.5, 0.3], abs=0.02)
    assert (residuals.transform(params, x)[2:, 0] - noise[2:]).abs().mean() < 0.02
    assert residuals.transform(params, x, length=9).std() == pytest.approx(1, abs=0.05)


def test_residuals_by_hand():
    params = residuals.Params(torch.zeros(1).double(), torch.ones(1, 1).double(), torch.full((1,), 2.0).double())
    x = torch.tensor([[0.0], [2], [1e30], [50], [46], [46]])
    found = residuals.transform(params, x, length=2, clip=3, segments=[0, 0, 0, 1, 1, 1])
    assert (found[:, 0] * 2**0.5).tolist() == pytest.approx([0, 1, 4, 0, -2, -2])


def test_residuals_keep_segments_apart_and_constant_sensors_at_zero():
    x = torch.cat([X, torch.full((500, 1), 0.1)], 1)
    machine = torch.arange(500) % 2
    params = residuals.fit(x, 3, segments=machine)
    assert_close(params, residuals.fit(torch.cat([x[::2], x[1::2]]), 3, segments=machine.sort().values))
    found = residuals.transform(params, x, length=5, segments=machine)
    assert_equal(found[1::2], residuals.transform(params, x[1::2], length=5))
    assert not found[:, -1].any()
