import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, stats
from scipy.spatial.transform import Rotation
from sklearn.decomposition import FactorAnalysis

import fnunsup as fu
from fnunsup.models import factor_analysis as fa
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
TRUE = fa.Params(normal(0, 7).double(), normal(1, 7, 2).double(), torch.linspace(0.4, 1.2, 7).double())
X = fa.sample(TRUE, KEY, 400)
GAPPY = X.masked_fill(normal(2, 400, 7) > 0.8, math.nan)


@pytest.fixture(scope="module")
def fitted():
    return fa.fit(KEY, X, 2)


def test_agrees_with_scikit_learn(fitted):
    peer = FactorAnalysis(2, tol=1e-11, max_iter=50_000, svd_method="lapack").fit(X.numpy())
    assert_close(fitted.noise_variances, torch.tensor(peer.noise_variance_))
    assert_close(fitted.loadings.abs(), torch.tensor(peer.components_.T).abs(), atol=1e-4)
    assert_close(fa.transform(fitted, X).abs(), torch.tensor(peer.transform(X.numpy())).abs(), atol=3e-4)
    assert_close(fa.fit(fu.random.key(1), X, 2), fitted, atol=1e-4)


def test_samples_have_the_models_moments():
    draws = fa.sample(TRUE, KEY, 100_000)
    assert_close((draws.mean(0), draws.T.cov()), (TRUE.mean, fa.covariance(TRUE)), rtol=0.02, atol=0.04)


def test_density_scores_and_imputation_are_the_gaussians_conditionals():
    x = torch.cat([GAPPY[:12], X[:1]])
    mean, loadings, noise = (p.numpy() for p in TRUE)
    covariance = loadings @ loadings.T + np.diag(noise)
    got = fa.log_prob(TRUE, x), fa.transform(TRUE, x), fa.impute(TRUE, x), fa.transform(TRUE, x, method="bartlett")
    for row, density, scores, filled, unbiased in zip(x.numpy(), *got, strict=True):
        seen = ~np.isnan(row)
        own, offset, scales = covariance[seen][:, seen], (row - mean)[seen], noise[seen] ** 0.5
        assert density.item() == pytest.approx(stats.multivariate_normal(cov=own).logpdf(offset))
        np.testing.assert_allclose(scores, loadings[seen].T @ np.linalg.solve(own, offset))
        np.testing.assert_allclose(filled, mean + covariance[:, seen] @ np.linalg.solve(own, offset))
        np.testing.assert_allclose(unbiased, np.linalg.lstsq(loadings[seen] / scales[:, None], offset / scales)[0])
    assert_close(fa.log_prob(TRUE, X[:1]), got[0][-1:])
    nothing = torch.full((1, 7), math.nan)
    assert fa.log_prob(TRUE, nothing) == fa.transform(TRUE, nothing, method="bartlett").abs().sum() == 0
    assert_close(fa.transform(TRUE, fa.inverse_transform(TRUE, X[:, :2]), method="bartlett"), X[:, :2])


@pytest.mark.parametrize(
    "x",
    [X, X[:6], X * torch.logspace(-2, 3, 7), X.view(56, 50), X.view(56, 50) * torch.logspace(-2, 3, 50)],
    ids=["tall", "wide", "units", "larger", "larger in units"],
)
def test_isotropic_noise_gives_the_closed_form_of_probabilistic_pca(x):
    values, vectors = torch.linalg.eigh(x.T.cov(correction=0))
    noise = values[:-2].mean()
    params = fa.fit(KEY, x, 2, noise="isotropic", restarts=2)
    assert_close(params.noise_variances, noise.expand(x.shape[1]))
    wanted = (vectors[:, -2:] * (values[-2:] - noise).sqrt()).flip(1)
    assert_close(params.loadings.abs(), wanted.abs(), atol=1e-4 * wanted.abs().max())


@pytest.mark.parametrize("noise", ["diagonal", "isotropic"])
def test_missing_values_give_a_stationary_point_of_the_marginal_likelihood(noise):
    params = fa.fit(KEY, pd.DataFrame(GAPPY.numpy()), 2, noise=noise, restarts=2)
    slopes = torch.func.grad(lambda p: fa.log_prob(p, GAPPY).mean())(params)
    if noise == "isotropic":
        slopes = slopes._replace(noise_variances=slopes.noise_variances.sum())
    assert max(slope.abs().max() for slope in slopes) < 1e-4


def larger(rows, features):
    x = normal(7, rows, 3).double() @ normal(8, 3, features).double() + normal(9, rows, features)
    return (x + 1000) * torch.logspace(-3, 3, features)


@pytest.mark.parametrize(("rows", "features", "k"), [(400, 60, 3), (400, 60, 2), (60, 600, 3), (60, 600, 2)])
def test_larger_data_is_fitted_as_well_as_by_random_starts_of_the_algorithm(rows, features, k):
    x = larger(rows, features)
    params = fa.fit(KEY, x, k)
    runs = fu.sweep(lambda: fa.algorithm(k), x, seeds=2, steps=15, progress=False)
    assert fa.log_prob(params, x).mean() > max(run.final("log_likelihood") for run in runs) - 1e-8
    slopes = torch.func.grad(lambda p: fa.log_prob(p, x).mean())(params)
    assert (slopes.noise_variances * params.noise_variances).abs().max() < 1e-4
    assert (slopes.loadings * x.std(0)[:, None]).abs().max() < 1e-3


@pytest.mark.parametrize("floor", [1e-6, 1e-10])
def test_larger_data_with_a_copied_and_a_constant_column(floor):
    x = larger(400, 60)
    x[:, 1], x[:, 2] = x[:, 0], 0.1
    with pytest.warns(fa.HeywoodWarning, match=r"columns \[0, 1\]"):
        assert not fa.fit(KEY, x, 4, floor=floor, restarts=2, tol=1e-7).loadings[2].abs().max() > 1e-6


def test_a_full_mask_changes_nothing_and_blocks_add_up(fitted):
    assert_close(fa.fit(KEY, fa.masked(X), 2, restarts=2), fitted, atol=1e-4)
    once, often = (fu.unroll(KEY, fa.algorithm(2), fa.masked(GAPPY.repeat(n, 1)), steps=3) for n in (1, 40))
    assert_close(often[0].params, once[0].params)
    assert_close(fa.log_prob(TRUE, np.ma.masked_invalid(GAPPY.numpy())), fa.log_prob(TRUE, GAPPY))


def test_a_heywood_case_converges_to_the_boundary_solution_and_warns():
    wanted = torch.tensor([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]]).double()  # needs a loading² of 1.4
    z = torch.linalg.qr(X[:, :3] - X[:, :3].mean(0))[0] * 20
    with pytest.warns(fa.HeywoodWarning, match=r"columns \[0\]") as caught:
        params = fa.fit(KEY, z @ torch.linalg.cholesky(wanted).T, 1, steps=100)
    assert len(caught) == 1
    assert_close((params.loadings[:, 0], params.noise_variances), (wanted[0], 1 - wanted[0] ** 2))


def test_small_noise_is_no_heywood_case():
    true = TRUE._replace(noise_variances=TRUE.noise_variances * 1e-4)
    params = fa.fit(KEY, fa.sample(true, KEY, 4000), 2)
    assert_close(params.noise_variances, true.noise_variances, rtol=0.2, atol=0)


@pytest.mark.parametrize("x", [X, GAPPY], ids=["complete", "missing"])
def test_offsets_units_and_a_constant_column_change_nothing(x):
    units = torch.logspace(-9, 6, 7).double()
    shifted = ((x + 1000) * units).float()
    wanted = fa.fit(KEY, shifted.double() / units - 1000, 2, restarts=2)
    got = fa.fit(KEY, torch.cat([shifted, torch.full((400, 1), 0.1)], 1), 2, restarts=2)
    assert_close(got.loadings[:7] / units[:, None], wanted.loadings, atol=2e-4)
    assert_close(fa.varimax(got).loadings[:7] / units[:, None], fa.varimax(wanted).loadings, atol=2e-4)
    assert fa.uniquenesses(got)[7] == pytest.approx(1)


def test_copied_columns_and_wide_data():
    with pytest.warns(fa.HeywoodWarning, match=r"columns \[0, 7\]"):
        assert fa.fit(KEY, torch.cat([X, X[:, :1]], 1), 2).loadings.isfinite().all()
    x = normal(3, 30, 2).double() @ normal(4, 2, 200).double() + normal(5, 30, 200)
    peer = FactorAnalysis(2, tol=1e-9, svd_method="lapack").fit(x.numpy())
    assert_close(fa.fit(KEY, x, 2, restarts=2).noise_variances, torch.tensor(peer.noise_variance_))


@pytest.mark.parametrize("normalize", [True, False])
def test_varimax_reaches_the_maximum_of_a_general_optimiser(normalize):
    params = TRUE._replace(loadings=normal(6, 7, 3).double())

    def criterion(loadings):
        scales = loadings.norm(dim=1) if normalize else fa.covariance(params).diagonal().sqrt()
        return (loadings / scales[:, None]).square().var(0).sum().item()

    def cost(angles):
        return -criterion(params.loadings @ torch.tensor(Rotation.from_rotvec(angles).as_matrix()))

    rotated = fa.varimax(params, normalize=normalize)
    best = -min(optimize.minimize(cost, start).fun for start in np.eye(3))
    assert criterion(rotated.loadings) == pytest.approx(best, rel=1e-6)
    assert_close(fa.covariance(rotated), fa.covariance(params))
    batched = torch.func.vmap(lambda p: fa.varimax(p, normalize=normalize))(fu.tree.stack([params, rotated]))
    assert_close(batched, fu.tree.stack([rotated, rotated]))


def test_varimax_leaves_a_symmetric_minimum():
    loadings = torch.tensor([[1, 1], [1, 1], [1, -1], [1, -1]]).double()
    rotated = fa.varimax(fa.Params(torch.zeros(4), loadings, torch.ones(4)))
    assert rotated.loadings.abs().amin(1).max() < 1e-9


@pytest.mark.parametrize("x", [X, GAPPY], ids=["complete", "missing"])
def test_a_resampling_run_fits_the_rows_that_it_draws(x):
    rows = fu.random.randint(fu.random.split(fu.random.split(KEY, 4)[0])[1], 400, 0, 400)
    prepare = fa.masked if x is GAPPY else torch.clone
    got = fu.unroll(KEY, fa.algorithm(2, resample=True), prepare(x), steps=4)[0]
    assert_close(got.params, fu.unroll(KEY, fa.algorithm(2), prepare(x[rows]), steps=4)[0].params)


def test_bootstrap_errors_match_those_of_fresh_samples(fitted):
    target = fa.varimax(fitted)
    fits = fa.bootstrap(KEY, target, X, resamples=100)
    assert_close(fits.mean.std(0), X.std(0) / 20, rtol=0.25)
    assert_close(fits.loadings.mean(0), target.loadings, atol=0.04)
    fresh = fu.sweep(
        lambda: fa.algorithm(2), lambda c: fa.sample(fitted, fu.random.key(c["seed"]), 400), seeds=100, steps=25
    )
    spread = torch.stack(fresh.map(lambda run: run.params.noise_variances)).std(0)
    assert_close(fits.noise_variances.std(0), spread, rtol=0.35)


def test_bad_arguments_and_doubtful_fits(fitted):
    with pytest.warns(UserWarning, match="cannot determine"):
        fa.fit(KEY, X[:, :2], 1)
    for call, message in [
        (lambda: fa.fit(KEY, X, 7), "`k` is 7"),
        (lambda: fa.fit(KEY, X.index_fill(1, torch.tensor(3), math.nan), 2), r"columns \[3\]"),
        (lambda: fa.fit(KEY, GAPPY.nan_to_num(math.inf), 2), "infinite"),
        (lambda: fa.log_prob(fitted, X[:, :3]), "3 features"),
        (lambda: fu.fit(KEY, fa.algorithm(2), X, steps=1, batch_size=9), "batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_params_of_pca_are_not_read_as_factors():
    with pytest.raises(TypeError, match=r"factor_analysis\.Params.*components"):
        fa.log_prob(fu.models.pca.fit(X), X)  # all three fields have shapes that would do


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_holzinger_and_swineford(real_data, seed):
    x = pd.read_csv(real_data / "tables" / "hs1939.csv").filter(regex=r"^x\d")
    published = [0.513, 0.749, 0.543, 0.279, 0.243, 0.305, 0.502, 0.469, 0.543]
    standard = fa.fit(fu.random.key(seed), ((x - x.mean()) / x.std(ddof=0)).astype("float32"), 3)
    assert standard.noise_variances.tolist() == pytest.approx(published, abs=6e-4)
    raw = fa.varimax(fa.fit(fu.random.key(seed), x, 3))
    assert fa.uniquenesses(raw).tolist() == pytest.approx(published, abs=6e-4)
    assert raw.loadings.argmax(1).tolist() == [1, 1, 1, 0, 0, 0, 2, 2, 2]  # visual, verbal and speed tests


def test_a_bootstrap_of_probabilistic_pca_keeps_that_model():
    params = fa.fit(KEY, X, 2, noise="isotropic", restarts=1)
    fits = fa.bootstrap(KEY, params, X, resamples=3)
    assert_close(fits, fa.bootstrap(KEY, params, X, resamples=3, noise="isotropic"))
    assert_close(fits.noise_variances, fits.noise_variances[:, :1].expand(3, 7))
    assert fa.bootstrap(KEY, params, X, resamples=3, noise="diagonal").noise_variances.std(1).min() > 0.05


COUNTS = fu.random.randint(fu.random.key(7), 120, 0, 4)


def counted_rows(features, gaps=False):
    x = normal(8, 120, 2)[:, torch.arange(features) % 2] * (1 + torch.arange(features) % 2)
    x = x + 0.7 * normal(10, 120, features) + 5
    return x.masked_fill(normal(11, 120, features) > 1.3, torch.nan) if gaps else x


@pytest.mark.parametrize(
    ("features", "gaps", "noise"),
    [(7, False, "diagonal"), (7, True, "diagonal"), (50, False, "diagonal"), (50, False, "isotropic")],
)
def test_weights_equal_repeated_rows_at_any_scale(features, gaps, noise):
    x, key = counted_rows(features, gaps), fu.random.key(0)
    wanted = fa.fit(key, x.repeat_interleave(COUNTS, 0), 2, noise=noise, restarts=2)
    x[COUNTS == 0] = 1e20
    for weights in COUNTS, COUNTS.double() / 1e4:
        assert_close(fa.fit(key, x, 2, noise=noise, restarts=2, weights=weights), wanted, atol=1e-3)


def test_a_weighted_bootstrap_resamples_the_repeated_rows():
    x, key = counted_rows(7), fu.random.key(0)
    params = fa.fit(key, x, 2, weights=COUNTS, restarts=2)
    wanted = fa.bootstrap(key, params, x.repeat_interleave(COUNTS, 0), resamples=3)
    assert_close(fa.bootstrap(key, params, x, weights=COUNTS, resamples=3), wanted, atol=1e-3)
    with pytest.raises(ValueError, match="`weights` add up to 1 rows"):
        fa.bootstrap(key, params, x, weights=COUNTS / COUNTS.sum())
