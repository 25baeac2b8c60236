import math

import numpy as np
import pytest
import torch
from torch import distributions as dist

import fnunsup as fu
from fnunsup import stats
from fnunsup.models import likelihood
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(10)


def gaussian(p, x):
    return dist.Normal(p["mean"], p["scale"]).log_prob(x)


def sample(key):
    return 1 + 2 * fu.random.normal(key, (10,))


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("scale", [1e-9, 2, 1e9])
def test_the_normal_by_quadrature(scale, observed):
    arguments, options = (
        (gaussian, {"mean": 0, "scale": scale}, scale * NODES),
        {"weights": WEIGHTS, "observed": observed},
    )
    np.testing.assert_allclose(stats.fisher_information(*arguments, **options) * scale**2, np.diag([1, 2]), atol=1e-12)
    np.testing.assert_allclose(stats.cramer_rao(*arguments, n=5, **options) / scale**2, np.diag([0.2, 0.1]), atol=1e-12)
    variance = stats.cramer_rao(*arguments, n=5, of=lambda p: p["scale"] ** 2, **options)
    np.testing.assert_allclose(variance, [[2 * scale**4 / 5]])


def test_linear_regression_has_the_least_squares_covariance():
    x = normal(0, 50, 3, dtype=torch.float64) @ normal(1, 3, 3, dtype=torch.float64)
    data = {"x": x, "y": normal(2, 50)}
    bound = stats.cramer_rao(lambda w, d: -0.5 * (d["y"] - d["x"] @ w) ** 2, torch.ones(3), data, n=50, observed=True)
    torch.testing.assert_close(bound, (x.T @ x).inverse())


def test_the_default_is_right_at_a_kink():
    information = stats.fisher_information(lambda mean, x: -(x - mean).abs() / 2, 0, normal(0, 10))
    assert float(information) == pytest.approx(1 / 4)


def test_the_bound_batches_over_params():
    def bound(p):
        outcomes, weights = torch.tensor([0, 1]), torch.stack([1 - p, p])
        return stats.cramer_rao(lambda p, x: x * p.log() + (1 - x) * (-p).log1p(), p, outcomes, n=1, weights=weights)

    p = torch.tensor([0.1, 0.5], dtype=torch.float64)
    torch.testing.assert_close(torch.func.vmap(bound)(p).flatten(), p * (1 - p))


def test_the_two_variance_estimators():
    def estimator(x):
        return {"ml": x.var(correction=0), "unbiased": x.var()}

    found = stats.estimator_quality(KEY, estimator, sample, {"unbiased": 4, "ml": 4}, trials=40_000)
    for name, bias, variance in ("ml", -0.4, 2 * 16 * 9 / 100), ("unbiased", 0, 2 * 16 / 9):
        assert abs(found.bias[name] - bias) < 3 * found.bias_error[name]
        assert abs(found.mse[name] - bias**2 - variance) < 3 * found.mse_error[name] < 0.15
        assert found.bias_error[name] == pytest.approx((variance / 40_000) ** 0.5, rel=0.03)
        assert found.mse[name] == pytest.approx(found.bias[name] ** 2 + found.variance[name])


def test_chunks_change_nothing_and_failures_are_counted():
    def estimator(x):
        return x[:2].sqrt()

    looped = torch.stack([estimator(sample(key)) for key in fu.random.split(KEY, 50)]).double()
    good = looped[looped.isfinite().all(1)]
    for chunk in None, 7:
        found = stats.estimator_quality(KEY, estimator, sample, torch.ones(2), trials=50, chunk=chunk)
        assert found.failures == 50 - len(good) > 0
        assert_close(found.mse, (good - 1).square().mean(0))


def test_an_iterative_estimator_under_vmap_equals_its_closed_form():
    def iterative(x):
        return fu.unroll(KEY, likelihood.algorithm(gaussian, {"mean": 0, "scale": 1}), x, steps=12)[0].params

    def direct(x):
        return {"mean": x.mean(), "scale": x.std(correction=0)}

    found = [stats.estimator_quality(KEY, f, sample, {"mean": 1, "scale": 2}, trials=50) for f in (iterative, direct)]
    assert_close(*found)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.cramer_rao(lambda p, x: -((x - p.sum()) ** 2), torch.ones(2), NODES, n=1), "singular"),
        (lambda: stats.cramer_rao(lambda p, x: -((x - p[0]) ** 2), torch.ones(2), NODES, n=1), "singular"),
        (lambda: stats.fisher_information(lambda p, x: (p * x).sqrt(), 1, NODES), "no finite derivatives"),
        (lambda: stats.fisher_information(lambda p, x: p * x[:, None] - x, 1, NODES), "broadcasting"),
        (lambda: stats.fisher_information(torch.mul, 1, NODES, weights=-WEIGHTS), "`weights`"),
        (lambda: stats.fisher_information(torch.mul, 1, NODES, weights=WEIGHTS[1:]), "`weights`"),
        (lambda: stats.estimator_quality(KEY, lambda x: x[:2], sample, 1, trials=5), "shaped like the estimate"),
        (lambda: stats.estimator_quality(KEY, lambda x: x[0] / 0, sample, 1, trials=5), "5 of 5 trials"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_sample_that_does_not_follow_its_key_is_refused():
    key, generator = fu.random.key(0), np.random.default_rng(0)
    for sample in (
        lambda own: fu.random.normal(key, (9,)),
        lambda own: fu.random.normal(own, (9,)) + generator.normal(),
    ):
        with pytest.raises(ValueError, match="`sample` must draw from the key"):
            fu.stats.estimator_quality(key, torch.mean, sample, 0, trials=10)


def test_a_parameter_that_leaves_torch_is_refused():
    with pytest.raises(ValueError, match="not math's"):
        fu.stats.fisher_information(lambda p, x: p * x - math.exp(p), 0.5, torch.arange(4.0))
