import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, special, stats
from torch import distributions as dist

import fnunsup as fu
from fnunsup.models import ConvergenceWarning, likelihood
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error::fnunsup.models.ConvergenceWarning")
KEY = fu.random.key(0)
Z = normal(0, 201, dtype=torch.float64)
START = {"mean": 0, "log_scale": 0}
UNITS = [(1, 0), (1e9, 0), (1e-9, 0), (1, 1e6)]


def gaussian(params, x):
    return dist.Normal(params["mean"], params["log_scale"].exp()).log_prob(x)


def logistic(w, data):
    return dist.Bernoulli(logits=w[0] + data["x"] @ w[1:]).log_prob(data["y"])


@pytest.mark.parametrize(("unit", "offset"), UNITS)
def test_the_normal_in_any_units(unit, offset):
    x = (offset + unit * (3 + 2 * Z)).float()
    params = likelihood.fit(KEY, x, gaussian, START)
    assert abs(params["mean"] - x.double().mean()) < 1e-9 * unit
    assert abs(params["log_scale"] - x.double().std(correction=0).log()) < 1e-9


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_scale_that_a_step_can_make_negative(unit):
    x = unit * (3 + Z)
    params = likelihood.fit(KEY, x, lambda p, x: dist.Normal(*p).log_prob(x), (0, 1))
    assert_close(params, (x.mean(), x.std(correction=0)), rtol=1e-9, atol=0)
    assert dist.Distribution._validate_args


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_the_gamma_solves_its_score_equation(unit):
    x = unit * stats.gamma(2.5).rvs(200, random_state=0)
    shape = optimize.brentq(lambda a: math.log(a / x.mean()) - special.digamma(a) + np.log(x).mean(), 0.1, 50)
    logs = likelihood.fit(KEY, pd.Series(x), lambda p, x: dist.Gamma(*p.exp()).log_prob(x), torch.zeros(2))
    np.testing.assert_allclose(logs.exp(), [shape, shape / x.mean()], rtol=1e-9)


@pytest.mark.parametrize(("unit", "offset"), [(1e6, 0), (1e-6, 0), (1, 1e4)])
def test_students_t_is_not_lost_on_the_plateau_of_large_degrees_of_freedom(unit, offset):
    z = stats.t(4).rvs(300, random_state=1)
    df, loc, scale = stats.t.fit(z, optimizer=lambda f, x, args, disp: optimize.fmin(f, x, args, 1e-9, 1e-12, disp=0))

    def student(p, x):
        return dist.StudentT(p[0].exp(), p[1], p[2].exp()).log_prob(x)

    p = likelihood.fit(KEY, offset + unit * z, student, torch.zeros(3))
    np.testing.assert_allclose([p[0].exp(), (p[1] - offset) / unit, p[2].exp() / unit], [df, loc, scale], atol=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_laplace_has_kinks_and_gives_the_median(unit):
    x = unit * (5 + Z)
    p = likelihood.fit(KEY, x, lambda p, x: dist.Laplace(p[0], p[1].exp()).log_prob(x), torch.zeros(2))
    assert_close((p[0], p[1].exp()), (x.median(), (x - x.median()).abs().mean()), rtol=1e-6, atol=0)


def test_logistic_regression_with_columns_in_different_units():
    from sklearn.linear_model import LogisticRegression

    x, units = normal(1, 201, 2, dtype=torch.float64), torch.tensor([1e7, 1e-7], dtype=torch.float64)
    y = x[:, 0] - x[:, 1] + 2 * Z > 0.5
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-14).fit(x, y)
    w = likelihood.fit(KEY, {"x": (x + 1000) * units, "y": y}, logistic, torch.zeros(3))
    np.testing.assert_allclose(w[1:] * units, peer.coef_[0], rtol=1e-8)


def test_map_is_the_conjugate_mode_and_integers_do_not_wrap():
    counts = np.array([250, 255, 240], dtype=np.uint8)
    prior = dist.Gamma(torch.tensor(3.0).double(), 2.0).log_prob
    rate = likelihood.fit(KEY, counts, lambda rate, x: dist.Poisson(rate).log_prob(x), 1, log_prior=prior)
    assert float(rate) == pytest.approx((745 + 3 - 1) / (3 + 2), rel=1e-12)


def test_redundant_parameters_and_rows_that_all_agree():
    x = torch.tensor([0, 0, 0, 1, 2, 2])
    logits = likelihood.fit(KEY, x, lambda p, x: p.log_softmax(0)[x.long()], torch.zeros(3))
    np.testing.assert_allclose(logits.softmax(0), [3 / 6, 1 / 6, 2 / 6], rtol=1e-8)
    rate = likelihood.fit(KEY, torch.full((4,), 7), lambda p, x: dist.Poisson(p.exp()).log_prob(x), 0).exp()
    assert float(rate) == pytest.approx(7, rel=1e-12)


def test_a_start_on_a_saddle_is_left():
    x = Z + 10 * (torch.arange(201) % 2)
    means = likelihood.fit(KEY, x, lambda p, x: (-0.5 * (x[:, None] - p) ** 2).logsumexp(1), x.mean().repeat(2))
    np.testing.assert_allclose(means.sort().values, [x[::2].mean(), x[1::2].mean()], atol=1e-6)


@pytest.mark.parametrize("start", [(0.0, 0.0), (5.0, -3.0), (-40.0, 0.0)])
def test_the_gumbel_gets_scipys_estimate_though_long_steps_overflow(start):
    def gumbel(p, x):
        z = (x - p[0]) / p[1].exp()
        return -z - (-z).exp() - p[1]

    x = stats.gumbel_r(3, 0.4).rvs(500, random_state=0)
    with torch.no_grad():
        p = likelihood.fit(KEY, x, gumbel, torch.tensor(start))
    np.testing.assert_allclose([p[0], p[1].exp()], stats.gumbel_r.fit(x), rtol=1e-9)


def test_a_smooth_fit_needs_few_passes_and_keeps_no_graph():
    slope, calls = torch.ones((), requires_grad=True), []

    def counted(params, x):
        calls.append(None)
        return gaussian(params, slope * x)

    params = likelihood.fit(KEY, 3 + 2 * Z, counted, START)
    assert len(calls) < 25 and not params["mean"].requires_grad
    assert_close(params["mean"], (3 + 2 * Z).mean(), rtol=1e-12, atol=0)


def test_restarts_find_the_higher_mode():
    def cauchy(location, x):
        return -(x - location).square().log1p()

    x = torch.tensor([-20.0, -20, 20, 20, 20])
    assert likelihood.fit(KEY, x, cauchy, -20) < -19
    assert likelihood.fit(KEY, x, cauchy, lambda key, x: 20 * fu.random.normal(key), restarts=8) > 19


def test_it_warns_when_there_is_no_maximum_or_too_few_steps():
    with pytest.warns(ConvergenceWarning, match="log_prior"):
        likelihood.fit(KEY, {"x": Z[:, None], "y": Z > 0}, logistic, torch.zeros(2), steps=60)
    with pytest.warns(ConvergenceWarning, match="log_prior"):
        likelihood.fit(KEY, torch.ones(5), gaussian, START, steps=60)
    with pytest.warns(ConvergenceWarning, match="after 2 steps"):
        likelihood.fit(KEY, 100 * Z, gaussian, START, steps=2)


def test_a_maximum_at_the_edge_of_the_support_is_found_and_flagged():
    def shifted_exponential(p, x):
        return torch.where(x >= p[0], p[1] - p[1].exp() * (x - p[0]), -torch.inf)

    x = 3 + Z.abs()
    with pytest.warns(ConvergenceWarning, match="edge of the support"):
        p = likelihood.fit(KEY, x, shifted_exponential, torch.zeros(2))
    assert_close((p[0], (-p[1]).exp()), (x.min(), (x - x.min()).mean()), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_density": lambda p, x: gaussian(p, x).sum()}, "one value for each of the 201 rows"),
        ({"log_density": lambda p, x: (p["mean"] * x).log()}, "not finite at `init`"),
        ({"log_density": lambda p, x: dist.Exponential(p["mean"].exp()).log_prob(x)}, "support"),
        ({"log_prior": lambda p: p["mean"].repeat(2)}, "`log_prior` must give one number"),
        ({"restarts": 3}, "`restarts` would all start"),
        ({"init": {**START, "more": torch.zeros(2000)}}, "fu.descend"),
        ({"x": Z / 0}, "`x` has NaN or infinite"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        likelihood.fit(KEY, **{"x": Z, "log_density": gaussian, "init": START, **changes})


def test_minibatches_are_refused():
    with pytest.raises(ValueError, match="batch_size"):
        fu.fit(KEY, likelihood.algorithm(gaussian, START), Z, steps=1, batch_size=10, progress=False)


def test_a_probability_above_one_is_not_returned():
    def log_density(p, x):
        return torch.distributions.Bernoulli(p).log_prob(x)

    with pytest.raises(ValueError, match="left the params that the distribution allows"):
        likelihood.fit(fu.random.key(0), torch.ones(10), log_density, 0.5)
