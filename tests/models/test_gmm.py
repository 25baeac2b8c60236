import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

import fnunsup as fu
from fnunsup.models import gmm
from tests.helpers import assert_close, assert_equal, blobs, normal

KEY = fu.random.key(0)
KINDS = ["full", "tied", "diagonal", "spherical"]
X = blobs(120, features=3, k=2, spread=1.5)[0].double() * torch.tensor([1.0, 2.0, 0.5])
PRIOR = gmm.Prior(concentration=3.0, mean=[1.0, 0.0, -1.0], shrinkage=2.0, scale=1.5, degrees=6.0)
each_kind = pytest.mark.parametrize("kind", KINDS)


def start(kind, k=2):
    shape = {"full": (k, 3, 3), "tied": (1, 3, 3), "diagonal": (k, 3), "spherical": (k, 1)}[kind]
    covariances = torch.eye(3).expand(shape) if len(shape) == 3 else torch.ones(shape)
    return gmm.Params(torch.full((k,), 1 / k).double(), X[:k], covariances.double())


def unroll(kind, steps, k=2, **options):
    state, history = fu.unroll(KEY, gmm.algorithm(k, covariance=kind, **options), X, steps=steps, params=start(kind, k))
    return state.params, history


def log_joint(params, x=X):
    parts = zip(params.weights, params.means, gmm.covariance_matrices(params), strict=True)
    return torch.tensor(np.stack([math.log(w) + stats.multivariate_normal(m, c).logpdf(x) for w, m, c in parts], 1))


def log_density(params, kind, concentration, mean, shrinkage, scale, degrees):
    """Of a conjugate prior with an isotropic or given scale, by SciPy."""
    total = stats.dirichlet([concentration] * len(params.weights)).logpdf(params.weights / params.weights.sum())
    for own, matrix in zip(params.means, gmm.covariance_matrices(params), strict=True):
        total += stats.multivariate_normal(mean, matrix / shrinkage).logpdf(own)
    if kind in ("full", "tied"):
        return total + sum(stats.invwishart(degrees, scale * np.eye(3)).logpdf(c.numpy()) for c in params.covariances)
    return total + stats.invgamma(degrees / 2, scale=scale / 2).logpdf(params.covariances).sum()


@each_kind
@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.filterwarnings("ignore:Best performing")
def test_em_and_its_criteria_agree_with_scikit_learn(kind, expand):
    params, _ = unroll(kind, 6, ridge=1e-14, expand=expand)
    first = start(kind)
    peer = GaussianMixture(2, covariance_type=kind.replace("diagonal", "diag"), reg_covar=0, max_iter=6, tol=0)
    peer.set_params(weights_init=first.weights.numpy(), means_init=first.means.numpy(), init_params="random")
    peer.set_params(precisions_init=first.covariances.squeeze().numpy().copy()).fit(X.numpy())
    got = [*params[:2], params.covariances.squeeze(), gmm.log_prob(params, X), gmm.responsibilities(params, X)]
    wanted = [peer.weights_, peer.means_, peer.covariances_, peer.score_samples(X), peer.predict_proba(X)]
    got += [gmm.assign(params, X), gmm.bic(params, X), gmm.aic(params, X)]
    wanted += [peer.predict(X), peer.bic(X.numpy()), peer.aic(X.numpy())]
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-10)


@each_kind
def test_the_bound_is_the_em_bound_and_lies_between_likelihoods(kind):
    params, history = unroll(kind, 1)
    wanted = fu.objectives.em_bound(log_joint(params), log_joint(start(kind)).softmax(1)).mean()
    assert_close(history["bound"][0], wanted, rtol=1e-10, atol=0)
    _, history = unroll(kind, 5)
    assert (torch.stack([history["log_likelihood"], history["bound"]], 1).flatten().diff() > 0).all()


@each_kind
def test_map_is_a_peak_of_the_posterior(kind):
    params = gmm.fit(KEY, X, 2, covariance=kind, prior=PRIOR, init=start(kind), tol=1e-13)

    def log_posterior(params):
        return log_joint(params).logsumexp(1).sum() + log_density(params, kind, *PRIOR)

    _, history = fu.unroll(KEY, gmm.algorithm(2, covariance=kind, prior=PRIOR), X, steps=1, params=params)
    peak = log_posterior(params)
    assert history["bound"][0] * len(X) == pytest.approx(peak.item(), abs=1e-6)
    for step in -1e-3, 1e-3:
        assert log_posterior(params._replace(weights=params.weights + torch.tensor([step, -step]).double())) < peak
        assert log_posterior(params._replace(means=params.means + step)) < peak
        assert log_posterior(params._replace(covariances=params.covariances * (1 + step))) < peak


@each_kind
def test_the_variational_bound_of_one_component_is_the_evidence(kind):
    """log p(x) = log-likelihood + log-prior − log-posterior, at any params."""
    params, history = unroll(kind, 1, k=1, prior=PRIOR, variational=True)
    degrees = PRIOR.degrees + len(X) * (3 if kind == "spherical" else 1)
    matrix = gmm.covariance_matrices(params)[0].numpy()

    def normal_inverse_wishart(mean, shrinkage, scale, degrees):
        total = stats.multivariate_normal(mean, matrix / shrinkage).logpdf(params.means[0])
        if kind in ("full", "tied"):
            return total + stats.invwishart(degrees, scale).logpdf(matrix)
        return total + stats.invgamma(degrees / 2, scale=scale / 2).logpdf(params.covariances[0]).sum()

    prior = normal_inverse_wishart(PRIOR.mean, 2.0, 1.5 * (np.eye(3) if kind in ("full", "tied") else 1), 6.0)
    posterior = normal_inverse_wishart(params.means[0], 2.0 + len(X), degrees * params.covariances[0].numpy(), degrees)
    assert history["bound"][0] * len(X) == pytest.approx(log_joint(params).sum().item() + prior - posterior, abs=1e-7)


@each_kind
def test_the_variational_bound_never_falls(kind):
    _, history = unroll(kind, 30, k=4, variational=True)
    assert history["bound"].diff().min() > -1e-12


def test_variational_bayes_agrees_with_scikit_learn():
    params = gmm.fit(KEY, X, 2, prior=PRIOR, variational=True, init=start("full"), tol=1e-14)
    peer = BayesianGaussianMixture(n_components=2, reg_covar=0, tol=1e-12, max_iter=2000, random_state=0)
    peer.set_params(weight_concentration_prior_type="dirichlet_distribution", weight_concentration_prior=3.0)
    peer.set_params(mean_prior=PRIOR.mean, mean_precision_prior=2.0, degrees_of_freedom_prior=6.0)
    peer.set_params(covariance_prior=1.5 * np.eye(3)).fit(X.numpy())
    ours, theirs = params.means[:, 0].argsort(), peer.means_[:, 0].argsort()
    np.testing.assert_allclose(params.means[ours], peer.means_[theirs], atol=1e-5)
    np.testing.assert_allclose(params.covariances[ours], peer.covariances_[theirs], atol=1e-5)


@pytest.mark.parametrize(("kind", "rows"), [("full", 3000), ("tied", 300), ("diagonal", 300), ("spherical", 300)])
def test_variational_bayes_keeps_only_the_true_components(kind, rows):
    labels = torch.arange(rows) % 3
    x = 8 * torch.eye(3)[labels, :2] + normal(1, rows, 2)
    params = gmm.fit(KEY, x, 7, covariance=kind, variational=True, restarts=2)
    assert_close(params.weights, torch.full((3,), 1 / 3).double(), atol=0.01)
    assert adjusted_rand_score(labels, gmm.assign(params, x)) > 0.99


@pytest.mark.parametrize(
    ("kind", "rows", "gap"), [*((kind, 300, 1e3) for kind in KINDS), ("full", 1200, 1e6), ("diagonal", 1200, 1e6)]
)
def test_tight_clusters_far_apart_keep_their_variances(kind, rows, gap):
    labels = torch.arange(rows) % 3
    x = gap * torch.eye(3).double()[labels, :2] + 1e-3 * normal(1, rows, 2).double()
    params = gmm.fit(KEY, x, 3, covariance=kind, restarts=2)
    wanted = torch.stack([x[labels == i].var(0, correction=0) for i in range(3)])
    wanted = {"tied": wanted.mean(0), "spherical": wanted.mean(1, keepdim=True)}.get(kind, wanted)
    got = gmm.covariance_matrices(params)[gmm.assign(params, x[:3])].diagonal(dim1=1, dim2=2)
    assert_close(got, wanted.expand(3, 2), rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"prior": gmm.Prior()}, {"variational": True}])
def test_a_tight_cluster_beside_a_wide_one_keeps_its_variance(options):
    tight, wide = 1e-4 * normal(0, 200, 1), 1000 + 100 * normal(1, 200, 1)
    variance = gmm.fit(KEY, torch.cat([tight, wide]), 2, restarts=2, **options).covariances.min()
    assert variance == pytest.approx(tight.var(correction=0).item(), rel=0.03 if options else 1e-5)


def assert_own_covariance(params, cluster, kind="full", rtol=1e-4):
    """The component that takes `cluster` has its covariance, in every direction."""
    matrix, wanted = gmm.covariance_matrices(params)[gmm.assign(params, cluster)[0]], cluster.T.cov(correction=0)
    variances = wanted.diag().mean().expand(2) if kind == "spherical" else wanted.diag()
    wanted = wanted if kind == "full" else variances.diag()
    assert_close(torch.linalg.eigvalsh(matrix), torch.linalg.eigvalsh(wanted), rtol=rtol, atol=0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["full", "diagonal", "spherical"])
@pytest.mark.parametrize(("rows", "few", "width"), [(2000, 10, 1e-4), (800, 5, 1e-7)])
def test_a_small_tight_cluster_keeps_its_covariance_and_its_likelihood(kind, rows, few, width):
    tight = 20 + width * normal(1, few, 2).double()
    x = torch.cat([normal(0, rows, 2).double(), tight])
    params = gmm.fit(KEY, x, 2, covariance=kind, restarts=2)
    assert_own_covariance(params, tight, kind)
    assert gmm.aic(params, x) == pytest.approx(2 * (gmm.free_parameters(params) - gmm.log_prob(params, x).sum()))
    run = fu.fit(KEY, gmm.algorithm(2, covariance=kind), x, steps=2, params=params, progress=False)
    assert_own_covariance(run.params, tight, kind)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("beside", [0, 1000])
@pytest.mark.parametrize("along", [normal(1, 400), torch.linspace(-2, 2, 400), torch.arange(400) % 5 - 2.0])
def test_a_thin_slanted_cluster_keeps_its_width(along, beside):
    thin = torch.stack([along.double(), 0.7 * along.double() + 1e-4 * normal(2, 400)], 1)
    params = gmm.fit(KEY, torch.cat([thin, 15 + normal(0, beside, 2)]), 2 if beside else 1, restarts=2)
    assert_own_covariance(params, thin)


def test_a_constant_column_widens_no_tight_cluster():
    tight = 20 + 1e-5 * normal(1, 8, 1).double()
    x = torch.nn.functional.pad(torch.cat([normal(0, 900, 1), tight]), (0, 1), value=3.0)
    variances = gmm.fit(KEY, x, 2, restarts=2).covariances[:, 0, 0]
    assert variances.min() == pytest.approx(tight.var(correction=0).item(), rel=1e-4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("offset", [0, 100])
def test_the_rounding_in_a_column_of_totals_favours_no_component(offset):
    x = offset + torch.cat([normal(0, 300, 2), 2.5 + 0.5 * normal(1, 300, 2)])
    plain, with_totals = (gmm.fit(KEY, own, 2, restarts=2) for own in (x, torch.cat([x, x.sum(1, keepdim=True)], 1)))
    assert_close(with_totals.weights.sort().values, plain.weights.sort().values, atol=2e-3)


def test_a_given_ridge_is_a_share_of_the_variance():
    x = torch.tensor([[0.0], [1], [2]])
    assert gmm.fit(KEY, x, 1, ridge=0.5, restarts=1).covariances.item() == pytest.approx(1.5 * 2 / 3)


def test_a_collapsed_component_outlasts_rounding_and_earns_no_bic():
    wide = normal(0, 100, 2).double()
    x = torch.cat([wide, torch.full((10, 2), 20.1, dtype=torch.float64)])
    with pytest.warns(gmm.CollapseWarning):
        params = gmm.fit(KEY, x, 2, restarts=2)
    assert_close(gmm.log_prob(params, x.float()).double(), gmm.log_prob(params, x), atol=1e-3)
    spike = (params.weights < 0.5)[:, None, None]
    narrower = params._replace(covariances=torch.where(spike, 1e-9 * params.covariances, params.covariances))
    assert gmm.bic(narrower, x) == pytest.approx(gmm.bic(params, x).item(), abs=1e-3)


@each_kind
def test_a_collapsed_component_does_not_win(kind):
    x = torch.cat([normal(0, 60, 2), 6 + normal(1, 60, 2), torch.full((12, 2), 2.0)]).double()
    unit = torch.eye(2).expand(2, 2, 2) if kind in ("full", "tied") else torch.ones(2, 2 if kind == "diagonal" else 1)
    if kind == "tied":  # one covariance collapses only if every component does
        x[:, 1], unit = torch.arange(132) % 2, unit[:1]
        sound = gmm.Params(torch.ones(2) / 2, torch.tensor([[0, 0.5], [6, 0.5]]), unit)
        trap = gmm.Params(torch.ones(2) / 2, torch.tensor([[3.0, 0], [3, 1]]), 0.01 * unit)
    else:
        sound = gmm.Params(torch.ones(2) / 2, torch.tensor([[0.0, 0], [6, 6]]), unit)
        trap = gmm.Params(torch.ones(2) / 2, torch.tensor([[2.0, 2], [3, 3]]), torch.stack([1e-4 * unit[0], unit[1]]))
    with pytest.warns(gmm.CollapseWarning):
        collapsed = gmm.fit(KEY, x, 2, covariance=kind, init=trap)
    winner = gmm.fit(KEY, x, 2, covariance=kind, init=[trap, sound])
    assert gmm.log_prob(collapsed, x).sum() > gmm.log_prob(winner, x).sum()
    assert gmm.bic(collapsed, x) > gmm.bic(winner, x)
    assert torch.linalg.eigvalsh(gmm.covariance_matrices(winner)).min() > 0.1


@each_kind
def test_variance_does_not_cancel_at_an_offset(kind):
    params = gmm.fit(KEY, torch.tensor([[7001.0], [7002.0], [7003.0]]), 1, covariance=kind, restarts=1)
    assert params.covariances.item() == pytest.approx(2 / 3, rel=1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("constant", [False, True])
def test_singular_data_is_finite_and_no_collapse(constant):
    x = torch.tensor([0.0, 100, 200, 300])[:, None] * torch.tensor([1.0, not constant]) + 0.5
    params = gmm.fit(KEY, x, 1, restarts=1)
    assert gmm.log_prob(params, x).isfinite().all()
    assert_equal(params, gmm.fit(KEY, x.double(), 1, restarts=1))
    assert_close(params.covariances[0], x.double().T.cov(correction=0), atol=0.01)


@pytest.mark.parametrize("options", [{}, {"prior": gmm.Prior()}, {"variational": True}])
def test_constant_columns_favour_no_component(options):
    x = torch.cat([normal(0, 300, 1), 3.5 + normal(1, 150, 1)])
    plain, padded = (
        gmm.fit(KEY, data, 2, covariance="diagonal", restarts=1, **options).weights.sort().values
        for data in (x, torch.cat([x, torch.full((450, 4), 0.1)], 1))
    )
    assert_close(padded, plain, atol=0.01)


def test_units_and_containers_change_nothing():
    x = (blobs(60, spread=3.0)[0] * 8 + 128).to(torch.uint8)
    wanted = gmm.fit(KEY, x.double(), 3, restarts=2)
    for data in x, x.numpy(), pd.DataFrame(x.numpy()):
        assert_equal(gmm.fit(KEY, data, 3, restarts=2), wanted)
        assert_equal(gmm.bic(wanted, data), gmm.bic(wanted, x.double()))
    tiny = gmm.fit(KEY, x.float() * 2.0**-90, 3, restarts=2)
    assert_close(tiny.covariances * 2.0**180, wanted.covariances)


@pytest.mark.parametrize("expand", [False, True])
def test_a_component_with_no_rows_stays_finite(expand):
    far = start("full")._replace(means=torch.tensor([[0.0, 0, 0], [1e3, 1e3, 1e3]]))
    run = fu.fit(KEY, gmm.algorithm(2, expand=expand), X, steps=3, params=far, progress=False)
    assert run.status == "finished"
    assert_close(run.params.means[0], X.mean(0))


@pytest.mark.parametrize("kind", ["full", "diagonal"])
@pytest.mark.parametrize("far", [1e3, 1e6])
def test_stepwise_em_outlasts_a_component_on_one_outlier(kind, far):
    x = torch.cat([normal(0, 300, 3), 6 + normal(1, 299, 3), torch.full((1, 3), far)]).double()
    method = gmm.algorithm(4, covariance=kind, rate=0.3)
    runs = fu.sweep(lambda: method, x, seeds=8, steps=30, batch_size=50, progress=False)
    assert {run.status for run in runs} == {"finished"}


def test_stepwise_em_reaches_the_batch_estimate():
    x = 1e4 + blobs(400, k=2, spread=6.0)[0]
    wanted = gmm.fit(KEY, x, 2, restarts=2)
    algorithm = gmm.algorithm(2, rate=lambda count: 1 / (count + 1.0))
    state, _ = fu.unroll(KEY, algorithm, x, steps=8, batch_size=100, params=wanted._replace(means=wanted.means + 0.5))
    assert_close(state.params, wanted, rtol=0, atol=1e-4)


@each_kind
def test_samples_have_the_moments_of_the_mixture(kind):
    params, _ = unroll(kind, 3)
    draws, mean = gmm.sample(params, KEY, 40_000), params.weights @ params.means
    gaps = params.means - mean
    matrices = gmm.covariance_matrices(params) + gaps[:, :, None] * gaps[:, None]
    assert_close(draws.mean(0), mean, atol=0.05)
    assert_close(draws.T.cov(), (params.weights[:, None, None] * matrices).sum(0), rtol=0.03, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 121}, "only 120 rows"),
        ({"covariance": "round"}, "`covariance` must be one of"),
        ({"ridge": 0}, "`ridge`"),
        ({"prior": {}}, "gmm.Prior"),
        ({"prior": gmm.Prior(concentration=0.5)}, "prior.concentration"),
        ({"prior": gmm.Prior(degrees=2)}, "prior.degrees"),
        ({"prior": gmm.Prior(mean=[0, 0])}, "prior.mean"),
        ({"prior": gmm.Prior(scale=-1)}, "prior.scale"),
        ({"init": X[:2]}, "`init` must be Params"),
        ({"init": start("tied")}, "`covariances` has shape"),
        ({"init": start("full")._replace(weights=torch.ones(2))}, "`weights` must hold probabilities"),
        ({"init": start("full")._replace(covariances=torch.zeros(2, 3, 3))}, "positive definite"),
        ({"x": X.abs().floor().log()}, "`x` has infinite values"),
        ({"weights": torch.ones(5)}, "`weights` must have one value for each of the 120 rows"),
        ({"weights": -torch.ones(120)}, "`weights` has negative"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gmm.fit(KEY, **{"x": X, "k": 2, **options})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_old_faithful(real_data, seed):
    x, key = pd.read_csv(real_data / "tables/faithful.csv"), fu.random.key(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        fits = [gmm.fit(key, x, k) for k in (1, 2, 3)]
        assert len(gmm.fit(key, x, 8, variational=True).weights) == 2
    assert gmm.log_prob(fits[1], x).sum() == pytest.approx(-1130.264, abs=5e-4)
    assert np.argmin([gmm.bic(params, x) for params in fits]) == 1


@pytest.mark.parametrize(
    "covariances",
    [torch.ones(2, 3, 3).tril(), 2 - torch.eye(3)[None], torch.tensor([[1.0], [0.0]])],
    ids=["factor", "indefinite", "zero"],
)
def test_what_is_no_covariance_is_refused(covariances):
    params = start("full")._replace(covariances=covariances)
    for function in (gmm.log_prob, gmm.assign, gmm.responsibilities, gmm.bic, lambda p, x: gmm.sample(p, KEY, 2)):
        with pytest.raises(ValueError, match="symmetric and positive definite"):
            function(params, X)


def test_params_of_another_model_are_named():
    with pytest.raises(TypeError, match=r"gmm\.Params.*centers"):
        gmm.fit(KEY, X, 2, init=fu.models.kmeans.Params(X[:2]))
