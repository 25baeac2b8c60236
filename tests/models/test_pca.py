import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from torch.func import grad, vmap
from torch.utils.flop_counter import FlopCounterMode

import fnunsup as fu
from fnunsup.models import ica, pca, random_projection
from fnunsup.models._shared.axes import fix_signs
from tests.helpers import assert_close, normal

KEY = fu.random.key(0)
X = (normal(0, 300, 6) * torch.tensor([8, 5, 3, 1.5, 0.7, 0.2])) @ torch.linalg.qr(normal(1, 6, 6)).Q + 3
FITS = {
    "exact": pca.fit,
    "randomized": lambda x, k: pca.fit_randomized(KEY, x, k),
    "streaming": lambda x, k: pca.fit(pca.summarize(iter(x.split(7))), k),
}
every_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)


def oracle(x, k):
    peer = PCA(k, svd_solver="full").fit(x.double().numpy())
    return pca.Params(*map(torch.tensor, (peer.mean_, peer.components_.copy(), peer.explained_variance_)))


def assert_same(a, b, tol=1e-4):
    assert_close((a.mean, a.variances), (b.mean, b.variances), rtol=tol, atol=0)
    assert_close(a.components, b.components, rtol=0, atol=tol)


@every_fit
@pytest.mark.parametrize(
    "x",
    [X, X + 30000, X * 1e-25, X * 1e25, normal(2, 12, 80), X * torch.logspace(5, -4, 6), (X + 100).to(torch.uint8)],
    ids=["plain", "offset", "tiny", "huge", "wide", "mixed units", "uint8"],
)
def test_it_gives_the_float64_answer(fit, x):
    assert_same(fit(x, 6), oracle(x, 6))


@every_fit
def test_projections_are_centred_and_uncorrelated_and_their_variances_are_the_eigenvalues(fit):
    params = fit(X, 4)
    z, eigenvalues = pca.transform(params, X.double()), torch.linalg.eigvalsh(X.double().T.cov()).flip(0)
    assert z.mean(0).abs().max() < 1e-12
    assert_close(z.T.cov(), eigenvalues[:4].diag(), atol=1e-10)
    assert_close(pca.explained(params, X), eigenvalues[:4] / eigenvalues.sum())
    assert_close(pca.explained(params, pca.summarize([X])), eigenvalues[:4] / eigenvalues.sum())
    white = pca.transform(params, X, whiten=True)
    assert_close(white.T.cov(), torch.eye(4))
    assert_close(pca.inverse_transform(params, white, whiten=True), pca.inverse_transform(params, z).float())


def test_no_other_projection_of_that_rank_reconstructs_better():
    x, best = X.double(), pca.fit(X, 2)

    def error(components):
        params = best._replace(components=torch.linalg.qr(components.T).Q.T)
        return (x - pca.inverse_transform(params, pca.transform(params, x))).square().sum() / 299

    rivals = best.components + normal(3, 200, 2, 6) * torch.logspace(-3, 1, 200)[:, None, None]
    assert vmap(error)(rivals).min() > error(best.components)
    assert_close(error(best.components), torch.linalg.eigvalsh(x.T.cov())[:4].sum())


@every_fit
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 10])
def test_whitening_leaves_a_null_direction_at_zero(fit, dtype, offset):
    v = normal(0, 100, dtype=dtype) + offset
    x = torch.stack([v, v**2, v + v**2, torch.full_like(v, 0.1)], 1)
    z = pca.transform(fit(x, 4), x, whiten=True)
    assert_close(z[:, :2].var(0), torch.ones(2, dtype=dtype))
    assert not z[:, 2:].any()


@every_fit
def test_constant_data_has_no_variance(fit):
    x = torch.full((3, 2), 0.1)
    params = fit(x, 2)
    assert not torch.cat([params.variances, pca.explained(params, x), *pca.transform(params, x, whiten=True)]).any()


def test_components_are_rows():
    axes = torch.tensor([2.0, 1, 5]).diag()
    assert_close(pca.fit(torch.cat([axes, -axes]), 2).components, torch.eye(3).double()[[2, 0]])


def test_rounding_does_not_decide_a_sign():
    rows = torch.tensor([[-1, 1.000001], [-1.000001, 1], [1, -2], [0, 0]])
    assert fix_signs(rows).sign().tolist() == [[1, -1], [1, -1], [-1, 1], [0, 0]]


@pytest.mark.parametrize("share", [0.1, 0.7, 0.95, 0.9999])
def test_k_by_share(share):
    assert len(pca.fit(X, share=share).variances) == PCA(share, svd_solver="full").fit(X.double()).n_components_


def test_all_of_the_variance_takes_the_rank():
    assert len(pca.fit(torch.cat([X, X], 1), share=1).variances) == 6
    assert len(pca.fit(LARGE[:, :40].repeat(1, 2), share=1).variances) == 40


def test_a_summary_can_be_continued_and_stays_small():
    first = pca.summarize([X[:1].numpy(), X[:0], pd.DataFrame(X[1:100].numpy())])
    summary = pca.summarize(X[100:].split(1), first)
    assert summary.root.shape == (6, 6)
    assert_same(pca.fit(summary), oracle(X, 6), tol=1e-9)


LARGE = normal(4, 8000, 120) * 0.9 ** torch.arange(120) @ torch.linalg.qr(normal(5, 120, 120)).Q


def spectrum(rows, features, values):
    """Rows whose singular values are `values`, up to their mean."""
    left, right = (torch.linalg.qr(normal(i, n, len(values)).double()).Q for i, n in enumerate((rows, features)))
    return (left * values @ right.T).float()


@pytest.mark.parametrize(
    ("make", "k"),
    [
        (lambda: LARGE + 1000, 10),
        (lambda: (LARGE > 0.4).float(), 3),
        (lambda: LARGE[LARGE[:, 0].argsort()], 10),
        (lambda: LARGE, 60),
        (lambda: LARGE, 120),
        (lambda: LARGE * 1e-22, 10),
        (lambda: LARGE * 1e22, 10),
        (lambda: LARGE[:500, :50] * torch.logspace(4, -4, 50), 50),
        (lambda: LARGE.T + 1000, 10),
        (lambda: LARGE.T * 1e22, 10),
        (lambda: LARGE[:2000].T.double(), 100),
        (lambda: normal(6, 500, 400), 4),
        (lambda: spectrum(2000, 120, torch.tensor([9, 5.00001, 5, 2, 1])), 2),
    ],
)
def test_larger_data_gets_the_float64_answer(make, k):
    got, wanted = pca.fit(x := make(), k), oracle(x, k)
    assert_close(got.mean, wanted.mean, rtol=0, atol=1e-6 * float(wanted.variances[0].sqrt()))
    assert_same(got._replace(mean=wanted.mean), wanted)
    assert_close(got.components @ got.components.T, torch.eye(k).double(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [(1100, 1010), (1010, 1100)])
def test_a_few_components_of_many_need_no_covariance(shape):
    x = spectrum(*shape, 1 / torch.arange(1.0, 101)) + 0.01
    with FlopCounterMode(display=False) as counter:
        got = pca.fit(x, 4)
    assert_close(got, pca.fit(pca.summarize([x]), 4), rtol=1e-4, atol=1e-6)
    assert counter.get_total_flops() < x.numel() * min(shape) / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1100, 1010), (500, 600)])
def test_a_few_components_may_reach_beyond_the_rank(shape, dtype):
    left, right = normal(8, shape[0], 3).double(), normal(9, 3, shape[1]).double()
    got = pca.fit((left @ right).to(dtype), 6)
    wanted = torch.linalg.eigvals(left.T.cov() @ right @ right.T).real.sort(descending=True).values
    assert_close(got.variances, torch.cat([wanted, torch.zeros(3)]), atol=0)
    assert_close(got.components @ got.components.T, torch.eye(6).double(), rtol=0, atol=1e-8)


def test_tall_data_that_float32_resolves_is_multiplied_once():
    with FlopCounterMode(display=False) as counter:
        pca.fit(LARGE + 1000, 10)
    assert round(counter.get_total_flops() / (2 * 8000 * 120**2)) == 1


def test_more_tied_variances_than_a_block_has_rows_are_all_found():
    x = torch.eye(500).repeat(2, 1) * torch.cat([torch.full((40,), 2.0), torch.linspace(1, 0.1, 460)])
    assert_close(pca.fit(x, 20).variances, oracle(x, 20).variances, rtol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("wide", [False, True])
def test_larger_data_has_no_variance_beyond_its_rank(wide, dtype):
    part = normal(7, 2000, 40, dtype=dtype)
    x = torch.cat([part, part[:, :3] + part[:, 3:6], torch.ones(2000, 2)], 1)
    params = pca.fit(x.T if wide else x)
    assert params.variances.count_nonzero() == (41 if wide else 40)
    assert_close(params.components @ params.components.T, torch.eye(45).double(), rtol=0, atol=1e-8)


def test_large_data_by_share_and_randomized():
    wanted = oracle(LARGE, 0.9)
    assert_close(pca.fit(LARGE, share=0.9), wanted, atol=1e-4)
    assert_close(pca.fit_randomized(KEY, LARGE, len(wanted.variances)), wanted)


@every_fit
def test_fits_batch_and_differentiate(fit):
    sets = X.view(3, 100, 6)
    assert_close(vmap(lambda x: fit(x, 2))(sets), fu.tree.stack([fit(x, 2) for x in sets]))
    x = X.double()
    params = fit(x, 1)
    wanted = 2 * pca.transform(params, x) @ params.components / 299
    assert_close(grad(lambda x: fit(x, 1).variances[0])(x), wanted)


def test_ojas_rule_finds_the_components_in_order():
    runs = fu.sweep(lambda: pca.algorithm(3), X + 1000, seeds=3, steps=400, batch_size=50, progress=False)
    for run in runs:
        assert_same(run.params, oracle(X + 1000, 3), tol=0.05)


def test_ojas_rule_gives_a_null_direction_no_variance():
    x = torch.stack([X[:, 0], X[:, 1], X[:, 0] + X[:, 1]], 1)
    params = fu.fit(KEY, pca.algorithm(3), x, steps=300, batch_size=50, progress=False).params
    assert (params.variances > 0).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pca.fit(X, 7), "lower `k`"),
        (lambda: pca.fit(X, 0.9), "share=0.9"),
        (lambda: pca.fit(X, 2, share=0.9), "not both"),
        (lambda: pca.fit(X, share=95), "`share` must be in"),
        (lambda: pca.fit(X[:1], 1), "one row"),
        (lambda: pca.fit(np.full((3, 2), np.nan), 1), "NaN"),
        (lambda: vmap(lambda x: pca.fit(x, share=0.5))(X[None]), "pass `k`"),
        (lambda: pca.summarize(X), r"pass \[x\]"),
        (lambda: pca.summarize([]), "no rows"),
        (lambda: pca.summarize([X, X[:, :2]]), r"chunks\[1\]` has 2 features"),
        (lambda: pca.transform(pca.fit(X, 2), X[:, :2]), "2 features"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
def test_wide_gene_data(real_data):
    x = torch.tensor(fu.data.read_table(real_data / "tables/golub.csv").to_numpy().T).float()
    assert x.shape == (38, 3051)
    assert_close(pca.fit(x, 37), oracle(x, 37))
    assert pca.fit(x).variances[-1] == 0


def test_components_of_other_methods_have_no_shares():
    for params in random_projection.fit(KEY, X, 2), ica.algorithm(2).init(KEY, X).params:
        with pytest.raises(TypeError, match="must come from PCA"):
            pca.explained(params, X)


def assert_as_the_svd(params, x, tol):
    exact = oracle(x, len(params.components))
    assert_close(params.variances, exact.variances, rtol=tol, atol=0)
    assert (params.components - fix_signs(exact.components)).norm(dim=1).max() < tol


def test_an_outlier_in_the_first_row_costs_float32_products_no_digits():
    x = normal(0, 820_000, 5).float()
    x[0] = 1e8 * torch.tensor([1, 0.7, 0.9, 1.1, -0.8])
    assert_as_the_svd(pca.fit(x, 1), x, 1e-6)


def test_a_strong_common_factor_does_not_blur_the_weak_components():
    weak = normal(0, 1000, 3) * torch.tensor([0.2, 0.16, 0.1]) @ normal(1, 3, 400)
    x = (30 * normal(2, 1000, 1) + weak + 0.1 * normal(3, 1000, 400)).float()
    assert_as_the_svd(pca.fit(x, 4), x, 1e-4)


def test_autocast_does_not_round_the_products():
    x = (normal(0, 2000, 100) * torch.linspace(3, 0.1, 100) ** 4).float()
    with torch.autocast("cpu"):
        params = pca.fit(x, 2)
    assert_as_the_svd(params, x, 1e-5)


def test_transform_of_many_rows_at_an_offset_leaves_them_as_they_are():
    x = normal(0, 20_000, 16).double() + 1e6
    params, before = pca.fit(x, 3), x.clone()
    assert_close(pca.transform(params, x), (x - params.mean) @ params.components.T, atol=1e-12)
    assert torch.equal(x, before)


@pytest.mark.parametrize("shape", [(8200, 16), (30_011, 7), (1000, 32), (20, 2600)], ids=str)
def test_data_with_a_short_side_has_the_variances_of_the_svd(shape):
    x = (normal(0, *shape) * torch.linspace(1, 3, shape[1]) + 1000).double()
    wanted = torch.linalg.svdvals(x - x.mean(0))[:5].square() / (len(x) - 1)
    assert_close(pca.fit(x, 5).variances, wanted, rtol=1e-10)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_narrow_float32_data_in_extreme_units_gets_no_complaint_from_numpy(unit):
    x = normal(0, 20_000, 32) * torch.linspace(1, 5, 32) * unit
    wanted = torch.linalg.svdvals(x.double() - x.double().mean(0))[:3].square() / (len(x) - 1)
    with np.errstate(all="raise"):
        assert_close(pca.fit(x, 3).variances / wanted, torch.ones_like(wanted))
