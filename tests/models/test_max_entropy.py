import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

import fnunsup as fu
from fnunsup.models import max_entropy
from fnunsup.models.max_entropy import NoSolutionError, continuous, discrete


def powers(n):
    return lambda x: [x**k for k in range(1, n + 1)]


DIE = discrete(powers(1), torch.arange(1, 7))
KNOWN = {
    "normal": (continuous(powers(2)), [1, 5], stats.norm(1, 2), 1e-8),
    "tiny normal": (continuous(powers(2)), [1e-9, 5e-18], stats.norm(1e-9, 2e-9), 1e-8),
    "huge normal": (continuous(powers(2)), [1e9, 5e18], stats.norm(1e9, 2e9), 1e-8),
    "offset normal": (continuous(powers(2)), [1e4, 1e8 + 1], stats.norm(1e4, 1), 1e-5),
    "normal by four moments": (continuous(powers(4)), [0, 1, 0, 3], stats.norm(), 1e-6),
    "redundant normal": (continuous(lambda x: [x, 2 * x, x**2]), [1, 2, 5], stats.norm(1, 2), 1e-8),
    "uniform": (continuous(low=2, high=7), None, stats.uniform(2, 5), 1e-8),
    "uniform by its mean": (continuous(powers(1), 2, 7), pd.Series([4.5]), stats.uniform(2, 5), 1e-8),
    "exponential": (continuous(lambda x: x, low=0), 3, stats.expon(0, 3), 1e-8),
    "tiny exponential": (continuous(powers(1), low=0), [1e-9], stats.expon(0, 1e-9), 1e-8),
    "reflected exponential": (continuous(powers(1), high=5), [3], stats.weibull_max(1, 5, 2), 1e-8),
    "gamma": (continuous(lambda x: [x, x.log()], 0), [0.5, special.digamma(0.5)], stats.gamma(0.5), 1e-8),
    "arcsine": (continuous(lambda x: [x.log(), (-x).log1p()], 0, 1), [-math.log(4)] * 2, stats.beta(0.5, 0.5), 1e-5),
    "strong pole": (continuous(lambda x: [x, x.log()], 0), [0.05, special.digamma(0.05)], stats.gamma(0.05), 1e-6),
    "step": (continuous(lambda x: x > 0.3, 0, 1), [0.7], stats.uniform(), 3e-3),
    "laplace": (continuous(torch.abs), [2], stats.laplace(0, 2), 1e-5),
    "cauchy": (continuous(lambda x: x.square().log1p()), [math.log(4)], stats.cauchy(), 1e-8),
}


@pytest.mark.parametrize("name", KNOWN)
def test_known_distributions(name):
    model, moments, truth, tolerance = KNOWN[name]
    params = max_entropy.fit(model, moments)
    x = truth.ppf(np.linspace(0.001, 0.999, 21))
    np.testing.assert_allclose(max_entropy.log_prob(model, params, x), truth.logpdf(x), atol=tolerance, rtol=0)
    assert float(params.entropy) == pytest.approx(truth.entropy(), abs=tolerance)
    assert stats.kstest(max_entropy.sample(model, params, fu.random.key(0), 20_000), truth.cdf).pvalue > 0.001


def test_two_modes_have_their_moments_by_another_quadrature():
    model, moments = continuous(powers(4)), [0, 1, 0.2, 1.3]
    x = torch.linspace(-5, 5, 4001, dtype=torch.float64)
    density = max_entropy.log_prob(model, max_entropy.fit(model, moments), x).exp()
    np.testing.assert_allclose([torch.trapezoid(density * x**k, x) for k in range(5)], [1, *moments], atol=1e-8)


def test_jaynes_die():
    params = max_entropy.fit(DIE, [4.5])
    p = max_entropy.log_prob(DIE, params, torch.tensor([1, 2, 3, 4, 5, 6, 7, 2.5])).exp()
    root = max(np.roots(np.arange(6, 0, -1) - 4.5).real)  # p(k) ∝ rootᵏ, and Σ (k − 4.5)·rootᵏ = 0
    np.testing.assert_allclose(p, [*(root ** np.arange(6) / (root ** np.arange(6)).sum()), 0, 0], atol=1e-10)
    draws = max_entropy.sample(DIE, params, fu.random.key(0), 20_000)
    assert stats.chisquare(draws.long().bincount()[1:], 20_000 * p[:6]).pvalue > 0.001


def test_points_that_are_rows_are_independent_given_only_their_means():
    points = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
    model = discrete(lambda x: x, points)
    p = max_entropy.log_prob(model, max_entropy.fit(model, [0.2, 0.7]), points).exp()
    np.testing.assert_allclose(p, [0.24, 0.56, 0.06, 0.14], atol=1e-10)


def test_no_density_outside_the_support():
    model = continuous(powers(1), low=0)
    values = max_entropy.log_prob(model, max_entropy.fit(model, [1]), pd.DataFrame({"x": [-1.0, 0, 900]}))
    np.testing.assert_allclose(values, [-np.inf, 0, -900], atol=1e-7)


def test_a_multiplier_that_is_only_rounding_does_not_lift_the_far_tail():
    model = continuous(powers(3))
    x = torch.tensor([-1e18, 1e18], dtype=torch.float64)
    np.testing.assert_allclose(max_entropy.log_prob(model, max_entropy.fit(model, [0, 1, 0]), x), -(x**2) / 2, 1e-6)


IMPOSSIBLE = {
    "negative variance": (continuous(powers(2)), [2, 3]),
    "zero variance": (continuous(powers(2)), [2, 4]),
    "mean outside": (continuous(powers(1), 0, 1), [1.5]),
    "negative mean": (continuous(powers(1), 0), [-1]),
    "contradiction": (continuous(lambda x: [x, 2 * x], 0, 1), [0.5, 0.9]),
    "die": (DIE, [6.0001]),
    "unconstrained line": (continuous(), None),
    "only a mean on the line": (continuous(powers(1)), [0]),
    "slight skew on the line": (continuous(powers(3)), [0, 1, 0.01]),
    "heavier than the normal": (continuous(powers(4)), [0, 1, 0, 4]),
    "wider than the exponential": (continuous(powers(2), 0), [1, 3]),
}


LONG = "negative variance", "heavier than the normal"


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n in LONG else n for n in IMPOSSIBLE])
def test_no_solution_is_reported(name):
    with pytest.raises(NoSolutionError):
        max_entropy.fit(*IMPOSSIBLE[name])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: continuous(powers(1), 1, 0), "`low` must be below"),
        (lambda: discrete(None, torch.tensor([1, 1])), "repeats"),
        (lambda: max_entropy.fit(continuous(powers(2)), [1]), "2 values, but `moments` has 1"),
        (lambda: max_entropy.fit(continuous(powers(2))), "both or neither"),
        (lambda: max_entropy.fit(continuous(torch.log), [0]), "NaN on the support"),
        (lambda: torch.func.vmap(lambda mean: max_entropy.fit(DIE, mean))(torch.ones(2, 1) * 3), "fu.sweep"),
        (lambda: max_entropy.fit(DIE, [math.nan]), "`moments` has NaN"),
        (lambda: max_entropy.algorithm(continuous(powers(1), 0)).init(None, torch.ones(1, 1)), "unbounded"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
