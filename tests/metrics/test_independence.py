import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fnunsup as fu
from fnunsup.metrics.independence import amari_index, cumulants, mutual_information, negentropy
from tests.helpers import assert_close, normal

METHODS = ["spacing", "logcosh", "cumulants"]
QUANTILES = (np.arange(200_000) + 0.5) / 200_000


def test_cumulants_of_a_coin_follow_their_recurrence():
    p = np.polynomial.Polynomial([0, 1])
    wanted = [p]
    for _ in range(5):
        wanted.append(p * (1 - p) * wanted[-1].deriv())
    x = torch.tensor([1, 0, 0, 0], dtype=torch.uint8)
    assert cumulants(x, 6).tolist() == pytest.approx([k(0.25) for k in wanted])
    assert_close(
        cumulants(torch.stack([x + 30000.0, 0 * x + 0.1], 1), 6)[1:], cumulants(x, 6)[1:, None] * torch.tensor([1, 0])
    )


@pytest.mark.parametrize("law", [stats.norm, stats.uniform, stats.laplace, stats.expon], ids=lambda law: law.name)
def test_negentropy_matches_the_closed_form(law):
    wanted = stats.norm(scale=law.std()).entropy() - law.entropy()
    assert negentropy(law.rvs(size=50_000, random_state=0)).item() == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("method", ["logcosh", "cumulants"])
def test_expansions_are_right_near_the_gaussian(method):
    law = stats.gennorm(2.1) if method == "logcosh" else stats.gamma(200)
    wanted = stats.norm(scale=law.std()).entropy() - law.entropy()
    assert negentropy(law.ppf(QUANTILES), method=method).item() == pytest.approx(wanted, rel=0.05)
    assert negentropy(stats.norm.ppf(QUANTILES), method=method) < 1e-7


@pytest.mark.parametrize("method", METHODS)
def test_negentropy_ignores_units_and_has_a_gradient_at_a_constant_column(method):
    x = torch.cat([(normal(0, 99, 1).exp() * 1024).round() / 1024, torch.full((99, 1), 0.125)], 1)
    assert_close(negentropy((x + 4096) * 2.0**-30, method=method), negentropy(x, method=method))
    assert negentropy(x, method=method)[1] == 0
    assert torch.func.grad(lambda x: negentropy(x, method=method).sum())(x).isfinite().all()
    assert_close(torch.func.vmap(lambda x: negentropy(x, method=method))(x.T), negentropy(x, method=method))


@pytest.mark.parametrize(("columns", "rho"), [(2, 0), (2, 0.9), (3, 0.5), (4, 0)])
def test_mutual_information_of_gaussians_under_any_rising_map(columns, rho):
    covariance = rho + (1 - rho) * np.eye(columns)
    x = np.random.default_rng(0).multivariate_normal(np.zeros(columns), covariance, 5000)
    assert mutual_information(x).item() == pytest.approx(-0.5 * np.linalg.slogdet(covariance)[1], abs=0.04)
    assert mutual_information(pd.DataFrame(np.exp(x))) == mutual_information(x)


def test_mutual_information_of_discrete_and_of_uncorrelated_columns():
    i = torch.arange(4000)
    assert mutual_information(torch.stack([i % 2, i % 2], 1)).item() == pytest.approx(math.log(2), abs=0.04)
    assert mutual_information(torch.stack([i % 2, i // 2 % 2, 0 * i], 1)).item() == pytest.approx(0, abs=0.04)
    z = normal(0, 4000, 2)
    assert mutual_information(torch.stack([z[:, 0], z[:, 0] ** 2 + 0.3 * z[:, 1]], 1)) > 0.8


def test_amari_index():
    mixing = normal(0, 3, 3, dtype=torch.float64)
    assert amari_index(torch.tensor([[-2.0], [1], [5]]) * mixing.inverse()[[2, 0, 1]], mixing) < 1e-12
    assert amari_index(torch.ones(3, 3), torch.eye(3)) == amari_index(torch.zeros(3, 3), torch.eye(3)) == 1
    assert amari_index(torch.tensor([[1, 0.5], [0, 2]]), torch.eye(2)) == (0.5 + 0.25) / 4


def test_bad_arguments():
    for call, message in [
        (lambda: amari_index(torch.ones(2, 3), torch.ones(2, 3)), "features, sources"),
        (lambda: mutual_information(torch.ones(9, 1)), "two or more columns"),
        (lambda: mutual_information(torch.ones(30_000, 10)), "at most 20,724 rows"),
        (lambda: negentropy(torch.tensor([1, math.nan])), "NaN"),
        (lambda: cumulants(torch.ones(3), 0), "`order`"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("correlation", [0.0, 0.6])
def test_repeated_rows_are_not_dependence(correlation):
    a, b = fu.random.normal(fu.random.key(5), (2, 2000))
    x, truth = torch.stack([a, correlation * a + (1 - correlation**2) ** 0.5 * b], 1), -math.log(1 - correlation**2) / 2
    assert mutual_information(x.repeat(3, 1)) == mutual_information(x)
    resample = x[fu.random.randint(fu.random.key(6), 2000, 0, 2000)]
    assert mutual_information(resample).item() == pytest.approx(truth, abs=0.05)
