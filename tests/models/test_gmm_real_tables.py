"""Gaussian mixtures on weighted rows, and on rows with missing values."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, special, stats

import fnunsup as fu
from fnunsup.models import factor_analysis, gmm
from tests.helpers import assert_close, assert_equal, blobs, normal
from tests.memory import largest_tensor

KEY = fu.random.key(0)
X, LABELS = blobs(120, features=3, k=2, spread=2.5)
X = X.double() @ torch.tensor([[1.0, 0.8, 0.0], [0.0, 2.0, 0.5], [0.0, 0.0, 0.5]]).double()
WEIGHTS = fu.random.randint(KEY, 120, 0, 4)

each_kind = pytest.mark.parametrize("kind", ["full", "tied", "diagonal", "spherical"])
unconverged = pytest.mark.filterwarnings("ignore::fnunsup.models.ConvergenceWarning")
pytestmark = pytest.mark.filterwarnings("error::fnunsup.models.gmm.CollapseWarning")


def with_gaps(x, share=0.25, seed=1):
    return x.masked_fill(fu.random.uniform(fu.random.key(seed), x.shape) < share, torch.nan)


GAPPY = with_gaps(X)


def mixture(kind, d=3, k=2):
    roots = normal(2, 1 if kind == "tied" else k, d, 2 * d).double()
    matrices = roots @ roots.mT / d
    covariances = {"diagonal": matrices.diagonal(dim1=1, dim2=2), "spherical": matrices[:, 0, :1]}.get(kind, matrices)
    return gmm.Params(normal(3, k).double().softmax(0), normal(4, k, d).double(), covariances)


def by_hand(params, x):
    """Row by row, from the covariance of the known values: log p(x, z), and the mean and covariance of x given z."""
    log_joints, means, covariances = [], [], []
    for weight, mean, matrix in zip(*map(np.asarray, (*params[:2], gmm.covariance_matrices(params))), strict=True):
        for row in x.numpy():
            known = ~np.isnan(row)
            block, gap = matrix[known][:, known], (row - mean)[known]
            slopes = np.linalg.solve(block, matrix[known]).T
            log_joints.append(math.log(weight) + (stats.multivariate_normal.logpdf(gap, cov=block) if len(gap) else 0))
            means.append(mean + slopes @ gap)
            covariances.append(matrix - slopes @ matrix[known])
    return (torch.tensor(np.array(own)).unflatten(0, (-1, len(x))) for own in (log_joints, means, covariances))


def many_patterns(d):
    """Complete rows, an empty one, a common pattern, and rare ones with few and with many values missing."""
    x = normal(5, 140, d).double()
    x[4], x[5:25, 1 : 2 + d // 2] = torch.nan, torch.nan
    x[25:] = with_gaps(x[25:], 0.03)
    x[-8:] = with_gaps(x[-8:], 0.8)
    return x[fu.random.permutation(KEY, len(x))]


# Weights


@each_kind
@pytest.mark.parametrize("x", [X, GAPPY], ids=["complete", "gappy"])
def test_weights_give_the_fit_and_the_criteria_of_repeated_rows(kind, x):
    repeated = x.repeat_interleave(WEIGHTS, 0)
    x = x.index_fill(0, WEIGHTS.argmin(), 1e200)
    params = gmm.fit(KEY, x, 2, weights=WEIGHTS, covariance=kind, restarts=3)
    assert_close(params, gmm.fit(KEY, repeated, 2, covariance=kind, restarts=3), rtol=1e-8, atol=1e-10)
    for criterion in gmm.bic, gmm.aic:
        assert_close(criterion(params, x, weights=WEIGHTS), criterion(params, repeated), rtol=1e-12, atol=0)


@unconverged
@pytest.mark.parametrize("x", [X, GAPPY], ids=["complete", "gappy"])
@pytest.mark.parametrize(
    "options",
    [{"ridge": 0.1}, {"prior": gmm.Prior(), "covariance": "tied"}, {"variational": True}, {"init": mixture("full")}],
    ids=lambda options: next(iter(options)),
)
def test_every_way_to_fit_starts_and_steps_as_on_repeated_rows(x, options):
    options = {"restarts": 2, "steps": 2, **options}
    wanted = gmm.fit(KEY, x.repeat_interleave(WEIGHTS, 0), 2, **options)
    assert_close(gmm.fit(KEY, x, 2, weights=WEIGHTS.numpy(), **options), wanted, rtol=1e-8, atol=1e-10)


@unconverged
@pytest.mark.parametrize("features", [3, 32])
def test_weights_hold_where_the_start_takes_a_sample_and_rows_come_in_blocks(features):
    x = normal(0, 4500, features)
    x[:, 1], x[:, 2], weights = (x[:, 1] > 0).float(), 2 * x[:, 0], 1 + torch.arange(4500) % 2
    found, wanted = (
        gmm.fit(KEY, rows, 2, weights=own, restarts=1, steps=1)
        for rows, own in ((x, weights), (x.repeat_interleave(weights, 0), None))
    )
    assert_close(found, wanted, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-250, 1 / 170, 0.37, 1e30])
def test_without_a_prior_the_scale_of_the_weights_does_not_matter(scale):
    found, wanted = (gmm.fit(KEY, X, 2, weights=own * WEIGHTS.double(), tol=1e-13) for own in (scale, 1))
    assert_close(gmm.log_prob(found, X), gmm.log_prob(wanted, X), rtol=0, atol=1e-5)


@unconverged
def test_beside_a_prior_two_halves_of_a_row_are_that_row():
    options = {"prior": gmm.Prior(2.0, 0.0, 1.0, 1.0), "init": mixture("full"), "steps": 3}
    halves = gmm.fit(KEY, X.repeat(2, 1), 2, weights=[0.5] * 240, **options)
    assert_close(halves, gmm.fit(KEY, X, 2, **options), rtol=1e-10, atol=0)


# Missing values


@each_kind
@pytest.mark.parametrize("d", [3, 48])
def test_rows_are_scored_and_imputed_by_their_known_values(kind, d):
    params, x = mixture(kind, d), many_patterns(d)
    log_joint, means, _ = by_hand(params, x)
    log_p, q = log_joint.logsumexp(0), log_joint.softmax(0)
    wanted = log_p, q.T, q.argmax(0), (q[:, :, None] * means).sum(0)
    wanted += (-2 * log_p.sum() + gmm.free_parameters(params) * math.log((~x.isnan()).any(1).sum()),)
    found = tuple(fn(params, x) for fn in (gmm.log_prob, gmm.responsibilities, gmm.assign, gmm.impute, gmm.bic))
    assert_close(found, wanted, rtol=1e-9, atol=1e-11)
    assert_equal(found[3][~x.isnan()], x[~x.isnan()])
    assert found[0][x.isnan().all(1)].unique().tolist() == [0]


@each_kind
@pytest.mark.parametrize("d", [3, 48])
def test_a_step_is_the_exact_step_of_em_and_its_bound_lies_between_the_likelihoods(kind, d):
    params, x = mixture(kind, d), many_patterns(d)
    log_joint, completed, doubts = by_hand(params, x)
    q = log_joint.softmax(0)
    shares, weights = q / q.sum(1, keepdim=True), q.mean(1)
    gaps = completed - (means := torch.einsum("kn,knd->kd", shares, completed))[:, None]
    full = torch.einsum("kn,knij->kij", shares, doubts + gaps[..., None] * gaps[:, :, None])
    variances = full.diagonal(dim1=1, dim2=2)
    kinds = {"full": full, "tied": torch.tensordot(weights, full, 1)[None], "spherical": variances.mean(1, True)}
    algorithm = gmm.algorithm(2, covariance=kind, ridge=1e-14)
    state, history = fu.unroll(KEY, algorithm, factor_analysis.masked(x), steps=1, params=params)
    assert_close(state.params, gmm.Params(weights, means, kinds.get(kind, variances)), rtol=1e-8, atol=1e-10)
    assert_close(history["log_likelihood"][0], log_joint.logsumexp(0).mean())
    assert history["log_likelihood"][0] < history["bound"][0] < gmm.log_prob(state.params, x).mean()


@each_kind
def test_the_fit_is_the_maximum_that_an_optimiser_finds(kind):
    x, weights = GAPPY.numpy(), (0.2 + normal(6, 120).abs()).double().numpy()
    patterns, which = np.unique(~np.isnan(x), axis=0, return_inverse=True)
    rows, columns = np.tril_indices(3)

    def unpacked(v):
        roots = np.zeros((2, 3, 3))
        roots[:, rows, columns] = v[7:].reshape(2, 6)
        simpler = {"tied": roots[[0, 0]], "diagonal": roots * np.eye(3), "spherical": roots[:, :1, :1] * np.eye(3)}
        roots = simpler.get(kind, roots)
        return special.expit([v[0], -v[0]]), v[1:7].reshape(2, 3), roots @ roots.transpose(0, 2, 1)

    def loss(v):
        (shares, means, matrices), total = unpacked(v), 0
        for i, known in enumerate(patterns):
            gaps, blocks = (x[which == i] - means[:, None])[:, :, known], matrices[:, known][:, :, known]
            costs = (gaps @ np.linalg.inv(blocks) * gaps).sum(2) + np.linalg.slogdet(2 * np.pi * blocks)[1][:, None]
            total -= weights[which == i] @ np.logaddexp(*(np.log(shares)[:, None] - costs / 2))
        return total / weights.sum()

    start = np.concatenate([[0], *(X[i == LABELS].mean(0) for i in range(2)), *[np.eye(3)[rows, columns]] * 2])
    best = optimize.minimize(loss, start, method="BFGS")
    params = gmm.fit(KEY, x, 2, weights=weights, covariance=kind, restarts=4, tol=1e-12)
    assert -weights @ gmm.log_prob(params, x).numpy() / weights.sum() == pytest.approx(best.fun, abs=1e-7)
    order = (params.means - torch.tensor(start[1:4])).norm(dim=1).argsort()
    for found, wanted in zip((*params[:2], gmm.covariance_matrices(params)), unpacked(best.x), strict=True):
        np.testing.assert_allclose(found[order], wanted, atol=2e-3)


def test_a_monotone_pattern_has_the_closed_form_of_anderson():
    """The first column is whole, and the second is regressed on it. It is missing where the first is large."""
    a, b = X[:, :2].T
    known = a < a.quantile(0.7)
    (spread, joint), (_, own) = torch.stack([a[known], b[known]]).cov(correction=0)
    slope, variance = joint / spread, a.var(correction=0)
    mean = b[known].mean() + slope * (a.mean() - a[known].mean())
    covariance = [[variance, slope * variance], [slope * variance, own + slope**2 * (variance - spread)]]
    params = gmm.fit(KEY, torch.stack([a, b.where(known, torch.nan)], 1), 1, restarts=1, tol=1e-15)
    assert_close(params[1:], (torch.tensor([[a.mean(), mean]]), torch.tensor([covariance])), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["full", "diagonal"])
@pytest.mark.parametrize("options", [{"prior": gmm.Prior()}, {"variational": True}], ids=["map", "variational"])
def test_the_bound_never_falls_beside_a_prior(kind, options):
    algorithm = gmm.algorithm(3, covariance=kind, **options)
    bounds = fu.unroll(KEY, algorithm, factor_analysis.masked(GAPPY), steps=20)[1]["bound"]
    assert bounds.diff().min() > -1e-12 and bounds[-1] > bounds[0]


def test_float32_at_a_large_offset_gets_the_float64_answer():
    x = (GAPPY + 1e6).float()
    near = x.double() - 1e6
    found, wanted = (gmm.fit(KEY, own, 2, restarts=2) for own in (x, near))
    assert_close(found._replace(means=found.means - 1e6), wanted, rtol=1e-5, atol=1e-6)
    assert_close(gmm.log_prob(found, x), gmm.log_prob(wanted, near).float())
    assert_close(gmm.impute(found, x), (gmm.impute(wanted, near) + 1e6).float(), rtol=1e-7, atol=0)


def test_an_empty_row_changes_no_fit_and_an_empty_column_is_refused_by_name():
    table = pd.DataFrame(GAPPY.numpy(), columns=list("abc")).astype("Float64")
    params = gmm.fit(KEY, table.reindex(range(130)), 2, restarts=1)
    assert_equal(params, gmm.fit(KEY, GAPPY, 2, restarts=1))
    with pytest.raises(ValueError, match=r"columns \['b'\] of `x` have no values"):
        gmm.fit(KEY, table, 2, weights=table["b"].isna())
    with pytest.raises(ValueError, match=r"columns \[1\] of `data` have no values"):
        fu.unroll(KEY, gmm.algorithm(2), factor_analysis.masked(table.assign(b=np.nan)), steps=1)
    assert gmm.bic(params, table.assign(b=np.nan)).isfinite()


def test_a_total_is_imputed_from_its_parts_and_neither_it_nor_a_constant_is_a_collapse():
    whole = torch.cat([X, X.sum(1, keepdim=True), torch.full((120, 1), 0.1)], 1)
    x = with_gaps(whole, 0.2)
    params, determined = gmm.fit(KEY, x, 2, restarts=2), x[:, :4].isnan().sum(1) <= 1
    assert_close(gmm.impute(params, x)[determined], whole[determined], rtol=0, atol=1e-4)
    assert_close(gmm.log_prob(params, x), next(by_hand(params, x)).logsumexp(0), rtol=0, atol=1e-6)
    assert_close(gmm.aic(params, x), 2 * (gmm.free_parameters(params) - gmm.log_prob(params, x).sum()))


@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_a_collapse_is_found_through_the_gaps(kind):
    x = with_gaps(torch.cat([X[LABELS == 0], torch.full((30, 3), 40.0)]), 0.2)
    with pytest.warns(gmm.CollapseWarning):
        params = gmm.fit(KEY, x, 2, covariance=kind, restarts=2)
    assert gmm.aic(params, x) > 200 - 2 * gmm.log_prob(params, x).sum()


@unconverged
def test_a_ridge_is_added_once_however_much_is_missing():
    x = with_gaps(X, 0.6)
    variances = [
        gmm.fit(KEY, x, 1, covariance="diag", ridge=own, tol=0, steps=40, restarts=1).covariances for own in (1e-12, 1)
    ]
    added = variances[1] - variances[0]  # the local variance, which is at most the whole
    assert (added > 0).all() and (added < 1.001 * variances[0]).all()


def test_gaps_do_not_lead_the_start_between_the_clusters():
    centers = 20 * torch.tensor([[0.0, 0], [1, 3], [2, 1], [3, 4], [4, 2]])
    x = with_gaps(centers.repeat(60, 1) + normal(0, 300, 2), 0.3)
    assert torch.cdist(centers.double(), gmm.fit(KEY, x, 5).means).amin(1).max() < 0.6


def test_log_prob_has_gradients_and_maps_over_params():
    params, x = mixture("full"), many_patterns(3)[:60]

    def total(means):
        return gmm.log_prob(params._replace(means=means), x).sum()

    assert torch.autograd.gradcheck(total, params.means.clone().requires_grad_(), fast_mode=True)
    both = torch.stack([params.means, -params.means])
    assert_close(torch.func.vmap(total)(both), torch.stack([*map(total, both)]))
    with pytest.raises(ValueError, match="rows with NaN cannot be mapped over"):
        torch.func.vmap(lambda x: gmm.log_prob(params, x))(x.view(2, 30, 3))


def test_memory_does_not_follow_the_patterns():
    x, params = with_gaps(normal(0, 3000, 60), 0.3), mixture("full", 60, 3)
    assert largest_tensor(lambda: gmm.impute(params, x))[1] < 2 * x.numel()


def test_the_training_loop_points_to_the_one_line_fit():
    with pytest.raises(ValueError, match=r"`data` has NaN.*`gmm\.fit`"):
        fu.fit(KEY, gmm.algorithm(2), GAPPY, steps=1)


def test_rows_with_no_values_are_not_counted_by_bic():
    params = gmm.Params(torch.ones(1), torch.zeros(1, 1), torch.ones(1, 1, 1))
    x = torch.tensor([[-1.0], [torch.nan], [0.0], [torch.nan], [2.0]])
    expected = 3 * np.log(2 * np.pi) + 5 + 2 * np.log(3)
    assert gmm.bic(params, x).item() == pytest.approx(expected)
    assert gmm.bic(params, x, weights=[1, 7, 1, 9, 1]).item() == pytest.approx(expected)
