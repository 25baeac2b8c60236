import math

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.stats
import torch
from scipy.spatial.distance import cdist, pdist

import fnunsup as fu
from fnunsup.metrics import (
    frechet_distance,
    kernel_distance,
    mmd,
    precision_recall,
    sliced_wasserstein,
)
from tests.helpers import normal
from tests.memory import largest_tensor

KEY = fu.random.key(0)
X, Y = normal(0, 70, 4) @ normal(1, 4, 4), normal(2, 45, 4) @ normal(3, 4, 4) + 0.5
LONG_X, LONG_Y = normal(4, 1040, 4) @ normal(1, 4, 4), normal(5, 1030, 4) @ normal(3, 4, 4) + 0.5  # two tiles each
# Each measure, and the power of the data's unit that it carries.
MEASURES = {
    "frechet": (frechet_distance, 2),
    "kernel": (kernel_distance, 0),
    "mmd": (mmd, 0),
    "sliced": (lambda x, y: sliced_wasserstein(KEY, x, y, projections=16), 1),
    "support": (lambda x, y: torch.stack(precision_recall(x, y)), 0),
}
each_measure = pytest.mark.parametrize(("measure", "power"), MEASURES.values(), ids=MEASURES)


def close(a, b, rtol=1e-9):
    np.testing.assert_allclose(a, b, rtol=rtol)


def brute_mmd(kernel, x, y, unbiased=True):
    def among(a):
        return kernel(a, a)[~np.eye(len(a), dtype=bool)].mean() if unbiased else kernel(a, a).mean()

    x, y = x.double().numpy(), y.double().numpy()
    return among(x) + among(y) - 2 * kernel(x, y).mean()


def test_frechet_distance_is_scipys():
    a, b = np.cov(X.double().T), np.cov(Y.double().T)
    gap = (X.double().mean(0) - Y.double().mean(0)).square().sum()
    close(frechet_distance(X, Y), gap + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real))
    close(frechet_distance(Y, X), frechet_distance(X, Y))


@pytest.mark.parametrize("shape", [(5, 40), (3000, 400), (30, 1)])
def test_frechet_distance_to_a_stretched_copy_with_a_singular_covariance(shape):
    x = normal(0, shape[0], 3, dtype=torch.float64) @ normal(1, 3, shape[1], dtype=torch.float64)
    x = x - x.mean(0)
    close(frechet_distance(x, 3 * x + 2), 4 * shape[1] + 4 * x.var(0).sum())
    assert 0 <= frechet_distance(x, x.flip(0)) < 1e-20


def test_frechet_distance_between_lines_and_points():
    a, b = torch.tensor([[-1.0, 0], [1, 0]]), torch.tensor([[-1.0, -1], [0, 0], [1, 1]])
    close(frechet_distance(a, b), 2 + 2 - 2 * math.sqrt(2))
    close(frechet_distance(a, torch.full((7, 2), 3.0)), 18 + 2)
    close(frechet_distance(torch.zeros(2, 2), torch.ones(3, 2)), 2)


def test_frechet_distance_of_unequal_sets_with_fewer_rows_than_features():
    x, y = normal(0, 4, 30).double(), normal(1, 9, 30).double()
    cross = np.linalg.norm((x - x.mean(0)) @ (y - y.mean(0)).T, "nuc") / math.sqrt(3 * 8)
    close(frechet_distance(x, y), (x.mean(0) - y.mean(0)).square().sum() + x.var(0).sum() + y.var(0).sum() - 2 * cross)


def test_kernel_distance_is_the_sum_over_pairs():
    def cubic(a, b):
        return (a @ b.T / 4 + 1) ** 3

    close(kernel_distance(LONG_X, LONG_Y, standardize=False), brute_mmd(cubic, LONG_X, LONG_Y))
    mean, scale = LONG_X.double().mean(0), LONG_X.double().var(0, correction=0).mean().sqrt()
    close(kernel_distance(LONG_X, LONG_Y), brute_mmd(cubic, (LONG_X - mean) / scale, (LONG_Y - mean) / scale))


@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize("estimate", [mmd, fu.objectives.mmd])
def test_mmd_is_the_sum_over_pairs(estimate, unbiased):
    def gaussians(a, b):
        return (np.exp(-cdist(a, b, "sqeuclidean") / 2) + np.exp(-cdist(a, b, "sqeuclidean") / 18)) / 2

    x, y = LONG_X.double(), LONG_Y.double()
    close(estimate(x, y, [1, 3], unbiased=unbiased), brute_mmd(gaussians, x, y, unbiased))
    close(
        estimate(x, y, 2.0, kernel="inverse_quadratic", unbiased=unbiased),
        brute_mmd(lambda a, b: 8 / (8 + cdist(a, b, "sqeuclidean")), x, y, unbiased),
    )


def test_mmd_of_small_sets_averages_to_the_closed_form_for_gaussians():
    x, y = normal(0, 4000, 3, 2), normal(1, 4000, 5, 2) + torch.tensor([1.0, 0])
    estimates = torch.func.vmap(lambda x, y: mmd(x, y, 1.0))(x, y)
    assert abs(estimates.mean() - 2 / 3 * (1 - math.exp(-1 / 6))) < 3 * estimates.std() / math.sqrt(4000) < 0.02


def test_default_bandwidth_is_the_median_distance_between_unequal_rows():
    x = torch.cat([X[:6], X[:1].expand(30, -1)])
    distances = np.sort(pdist(x.double()))
    distances = distances[distances > 0]
    close(mmd(x, Y), mmd(x, Y, distances[(len(distances) - 1) // 2]))


def test_the_mmd_objective_passes_the_checks():
    shift = {"shifting": lambda x, y, bandwidth: (x + 5, y + 5, bandwidth)}
    options = {"scalar": True, "fixed": "bandwidth", "invariant": shift}
    fu.testing.check_objective(fu.objectives.mmd, X[:7] + 3e4, Y[:7] + 3e4, 2.0, **options)


def test_the_mmd_objective_takes_images_and_a_bandwidth_for_each_run():
    values = torch.func.vmap(lambda width: fu.objectives.mmd(X.view(-1, 1, 2, 2), Y.view(-1, 1, 2, 2), width))
    close(values(torch.tensor([1.0, 4.0])), [mmd(X, Y, 1.0), mmd(X, Y, 4.0)], 1e-6)
    assert fu.objectives.mmd(X, Y, 1.0).dtype == torch.float32


def test_sliced_wasserstein_on_a_line_is_the_exact_transport():
    x, y = X[:, :1].double(), Y[:, :1].double()
    close(sliced_wasserstein(KEY, x, y, p=1), scipy.stats.wasserstein_distance(x[:, 0], y[:, 0]))
    gaps = np.sort(np.repeat(x.numpy(), len(y))) - np.sort(np.repeat(y.numpy(), len(x)))
    close(sliced_wasserstein(KEY, x, y), np.sqrt(np.mean(gaps**2)))


def test_sliced_wasserstein_of_a_shift_is_its_length_over_the_root_of_the_features():
    close(sliced_wasserstein(KEY, X, X + torch.tensor([3.0, 0, 4, 0]), projections=5000), 5 / 2, 0.02)
    assert sliced_wasserstein(KEY, X, X.repeat(2, 1)) < 1e-14


def test_precision_and_the_rest_by_brute_force():
    across = cdist(LONG_X, LONG_Y)
    radii, sample_radii = (np.sort(cdist(rows, rows))[:, 3] for rows in (LONG_X, LONG_Y))
    inside = across < radii[:, None]
    expected = [inside.any(0), (across < sample_radii).any(1), inside.sum(0) / 3, inside.any(1)]
    close(precision_recall(LONG_X, LONG_Y, 3), [values.mean() for values in expected])


@pytest.mark.parametrize(("n", "m"), [(1500, 300), (300, 1500)])
def test_density_and_coverage_of_equal_distributions(n, m):
    found = precision_recall(normal(0, n, 3), normal(1, m, 3), 2)
    assert found.density == pytest.approx(1, abs=0.08)
    assert found.coverage == pytest.approx(1 - (n - 1) * (n - 2) / ((n + m - 1) * (n + m - 2)), abs=0.04)


def test_repeated_rows_are_inside_and_do_not_inflate_density():
    real, samples = torch.eye(4).repeat(50, 1), torch.eye(4).repeat(20, 1)
    close(precision_recall(real, samples), [1, 1, 50 / 49, 1])
    close(precision_recall(real, samples[::4]), [1, 0.25, 50 / 49, 0.25])


@each_measure
def test_offsets_and_units_change_nothing(measure, power):
    x, y = (X * 16).round() / 16, (Y * 16).round() / 16  # so that float32 holds the shifted values exactly
    expected = measure(x.double(), y.double())
    close(measure(x + 500_000, y + 500_000), expected)
    for unit in 2.0**-80, 2.0**80:
        close(measure(x * unit, y * unit), expected * unit**power)


@each_measure
def test_uint8_arrays_and_tables(measure, power):
    x, y = fu.random.randint(KEY, (2, 30, 3), 0, 256)
    close(measure(x.byte().numpy(), pd.DataFrame(y[:20].byte().numpy())), measure(x.double(), y[:20].double()))


@each_measure
def test_batches_over_runs(measure, power):
    runs = torch.stack([Y, 2 * Y, X[:45]])
    close(torch.func.vmap(lambda y: measure(X, y))(runs), torch.stack([measure(X, y) for y in runs]))
    close(torch.func.vmap(lambda x: measure(x, X))(runs), torch.stack([measure(x, X) for x in runs]))


@each_measure
def test_no_matrix_of_all_pairs_or_of_all_features(measure, power):
    assert largest_tensor(lambda: measure(normal(0, 2100, 2), normal(1, 2100, 2)))[1] <= 1024 * 2100
    assert largest_tensor(lambda: measure(normal(0, 8, 3000), normal(1, 8, 3000)))[1] <= 16 * 3002


@each_measure
def test_bad_sets_are_refused(measure, power):
    with pytest.raises(ValueError, match="same features"):
        measure(X, Y[:, :3])
    with pytest.raises(ValueError, match="NaN"):
        measure(X, Y.log())
    with pytest.raises(ValueError, match="reshape"):
        measure(X.view(-1, 2, 2), Y.view(-1, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: frechet_distance(X, Y[:1]), "`y` needs at least 2 rows"),
        (lambda: mmd(torch.ones(5, 4), Y), "all equal"),
        (lambda: kernel_distance(torch.full((5, 4), 0.1), Y), "all equal"),
        (lambda: mmd(X, Y, 0), "bandwidth"),
        (lambda: mmd(X, Y, []), "bandwidth"),
        (lambda: fu.objectives.mmd(X, Y[:1], 1.0), "2 or more rows"),
        (lambda: fu.objectives.mmd(X, Y.view(-1, 2, 2), 1.0), "one shape"),
        (lambda: sliced_wasserstein(KEY, X, Y, p=0.5), "`p`"),
        (lambda: precision_recall(X, Y[:5]), "`neighbors`"),
    ],
)
def test_settings_that_mean_nothing_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
