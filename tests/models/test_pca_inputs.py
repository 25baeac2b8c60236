"""PCA of sparse, weighted and uncentred rows, against NumPy's SVD of the dense matrix in float64."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.func import grad, vmap

import fnunsup as fu
from fnunsup.models import pca
from fnunsup.models._shared.axes import fix_signs
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")


def words(rows, features, density=0.02):
    """Columns of falling size, with an empty row and an empty column."""
    x = sparse.random_array((rows, features), density=density, rng=0).toarray() / np.arange(1, features + 1) ** 0.3
    x[1], x[:, 1] = 0, 0
    return x


def one_hot(rows, *levels):
    rng = np.random.default_rng(0)
    return np.hstack([np.eye(n, dtype=np.int64)[rng.integers(n, size=rows)] for n in levels])


def with_column(x, column):
    return np.column_stack([column, x]).astype(x.dtype)


def oracle(x, k, center=True):
    x = np.asarray(x, np.float64)
    mean = x.mean(0) * center
    _, values, vectors = np.linalg.svd(x - mean, full_matrices=False)
    variances = torch.tensor(values[:k] ** 2 / (len(x) - 1))
    return pca.Params(torch.tensor(mean), fix_signs(torch.tensor(vectors[:k])), variances)


def assert_same(got, wanted, tol=1e-5):
    assert_close((got.mean, got.variances), (wanted.mean, wanted.variances), rtol=tol, atol=1e-18)
    real = wanted.variances > 1e-18
    assert_close(got.components[real], wanted.components[real], rtol=0, atol=tol)
    assert_close(got.components @ got.components.T, torch.eye(len(real), dtype=torch.float64), rtol=0, atol=1e-9)


def noise(rows):
    return normal(0, rows).double().numpy()


CASES = {
    "tiny": (lambda: np.array([[1.0, 0], [0, 2]]), 1),
    "one column": (lambda: np.array([[1], [0], [3]], np.uint8), 1),
    "all of tall": (lambda: words(60, 20, 0.3), 20),
    "all of wide": (lambda: words(20, 60, 0.3), 20),
    "tall": (lambda: words(700, 450), 5),
    "wide": (lambda: words(450, 700), 5),
    "counts": (lambda: (20 * words(450, 700)).astype(np.int32), 5),
    "float32 with an offset": (lambda: with_column(words(700, 450).astype(np.float32), 1e5 + noise(700) / 9), 5),
    "float64 with an offset": (lambda: with_column(words(40, 70, 0.2), 1e9 + noise(40)), 5),
    "mixed units": (lambda: words(60, 20, 0.3) * np.logspace(5, -4, 20), 20),
    "a huge column": (lambda: with_column(words(450, 700), 1e7 * noise(450).clip(0)), 5),
}


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("make", "k"), CASES.values(), ids=CASES)
def test_sparse_and_dense_rows_get_the_svd(make, k, center):
    x = make()
    wanted = oracle(x, k, center)
    tol = 1e-4 if x.dtype == np.float32 else 1e-5
    assert_same(pca.fit(sparse.csr_array(x), k, center=center), wanted, tol)
    assert_same(pca.fit(x, k, center=center), wanted, tol)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_units_of_float32_do_not_matter(scale):
    x = words(450, 500)
    got, wanted = (pca.fit(sparse.csr_array(own.astype(np.float32)), 3) for own in (x * scale, x))
    assert_same(pca.Params(got.mean / scale, got.components, got.variances / scale**2), wanted, 1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "diagonal",
    [[1.0] * 3000, [3.0] * 20 + [2, 1] * 1490, [1e9, 3, 2, 1] + [0] * 2996, [0.0] * 3000, np.arange(1, 3001) ** -4.0],
    ids=["all tie", "many tie", "low rank", "zeros", "steep"],
)
def test_large_matrices_with_hard_spectra(diagonal, transposed):
    x = sparse.diags_array(np.array(diagonal), shape=(3000, 3100))
    x = x.T if transposed else x
    params = pca.fit(x, 12, center=False)
    wanted = torch.tensor(sorted(diagonal, reverse=True)[:12], dtype=torch.float64) ** 2 / (x.shape[0] - 1)
    assert_close(params.variances, wanted, rtol=1e-6, atol=0)
    along = pca.transform(params, x).square().sum(0) / (x.shape[0] - 1)
    assert_close(along, wanted, rtol=1e-6, atol=1e-12 * float(wanted[3]))
    assert_close(params.components @ params.components.T, torch.eye(12, dtype=torch.float64), atol=1e-9)


def test_one_hot_columns_that_add_up_to_one_give_variances_of_exactly_zero():
    x = with_column(one_hot(3000, 2, 5, 30), np.full(3000, 7))
    params = pca.fit(sparse.csr_array(x))
    assert_same(params, oracle(x, 38))
    assert (params.variances == 0).sum() == 4
    assert not pca.fit(sparse.csr_array(np.full((9, 3), 0.1))).variances.any()


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("shape", "share"), [((480, 600), 0.35), ((480, 600), 0.05), ((40, 25), 0.9), ((25, 40), 1)])
def test_a_share_keeps_as_many_as_of_the_dense_matrix(shape, share, center):
    x = words(*shape, density=20 / shape[1])
    variances = oracle(x, None, center).variances
    k = int((variances.cumsum(0) < (share - 1e-12) * variances.sum()).sum()) + 1
    assert_same(pca.fit(sparse.csr_array(x), share=share, center=center), oracle(x, k, center))


@pytest.mark.parametrize(
    "form",
    [
        sparse.csc_matrix,
        sparse.coo_array,
        sparse.lil_array,
        lambda x: torch.tensor(x).to_sparse(),
        lambda x: torch.tensor(x).to_sparse_csr(),
        lambda x: torch.tensor(x).to_sparse_csc(),
    ],
)
def test_every_function_takes_every_format(form):
    x = words(40, 12, 0.4).astype(np.float32)
    params = pca.fit(form(x), 3)
    assert_same(params, oracle(x, 3))
    assert_same(pca.fit_randomized(fu.random.key(0), form(x), 3), params)
    assert_close(pca.transform(params, form(x), whiten=True), pca.transform(params, x, whiten=True))
    assert_close(pca.explained(params, form(x[:20])), pca.explained(params, x[:20]))
    with pytest.raises(ValueError, match="`x` has 11 features"):
        pca.transform(params, form(x[:, 1:]))


def test_sparse_rows_are_refused_under_vmap():
    params, x = pca.fit(words(9, 4, 1), 2), sparse.csr_array(words(9, 4, 1))
    with pytest.raises(ValueError, match="`x` is sparse"):
        vmap(lambda own: pca.transform(params._replace(components=own), x))(params.components[None])


def test_a_matrix_of_eighty_gigabytes_if_dense():
    x = sparse.diags_array(np.r_[[5.0, 4, 3], np.ones(100_000) / 10], format="csr")
    params = pca.fit(x, 2)
    assert params.components.argmax(1).tolist() == [0, 1]
    assert_close(pca.transform(params, x).var(0), params.variances)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(30, 8), (20, 50), (600, 450)])
def test_weights_equal_repeated_rows(shape, form, center):
    x = with_column(words(*shape, density=0.3), 1e4 * center + noise(shape[0]))
    counts = np.random.default_rng(0).integers(4, size=len(x))
    repeated, x = x.repeat(counts, 0), np.where(counts[:, None] == 0, 1e200, x)
    params = pca.fit(form(x), 4, weights=counts, center=center)
    assert_same(params, oracle(repeated, 4, center))
    assert_close(pca.explained(params, form(x), weights=counts), pca.explained(params, repeated))
    halves = pca.fit(form(np.vstack([x, x])), 4, weights=np.r_[0.3 * counts, 0.7 * counts], center=center)
    assert_same(halves, params)


@pytest.mark.parametrize("total", [1e-9, 1, 1.5])
def test_weights_too_small_to_be_counts_are_shares(total):
    x, weights = words(30, 4, 0.9), np.arange(30.0)
    wanted = np.linalg.eigvalsh(np.cov(x.T, aweights=weights))[::-1].copy()
    assert_close(pca.fit(x, weights=weights * total / weights.sum()).variances, torch.tensor(wanted))
    assert_same(pca.fit(x, weights=np.full(30, total / 30)), pca.fit(x))


def test_one_row_that_counts():
    x = words(3, 4, 1)
    for form in np.asarray, sparse.csr_array:
        assert pca.fit(form(x), weights=[0, 0, 5]).variances.tolist() == [0]
    with pytest.raises(ValueError, match="one row that counts"):
        pca.fit(x, weights=[0, 0, 1])


def test_a_summary_can_be_left_uncentred_but_takes_no_weights():
    x = words(30, 6, 0.9)
    assert_same(pca.fit(pca.summarize([x[:9], x[9:]]), center=False), oracle(x, 6, center=False))
    with pytest.raises(ValueError, match="`weights` need the rows"):
        pca.fit(pca.summarize([x]), weights=np.ones(30))


def test_weights_go_through_vmap_and_grad():
    x, counts = normal(0, 20, 3).double(), fu.random.randint(fu.random.key(0), (2, 20), 0, 3).double()

    def first(weights):
        return pca.fit(x, 1, weights=weights).variances[0]

    assert_close(vmap(first)(counts), torch.stack([first(own) for own in counts]))
    step = 1e-6 * torch.eye(20, dtype=torch.float64)[4]
    assert_close(grad(first)(counts[0] + 1)[4], (first(counts[0] + 1 + step) - first(counts[0] + 1 - step)) / 2e-6)
