import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.optimize import minimize, nnls
from scipy.special import kl_div
from sklearn.datasets import load_iris
from sklearn.decomposition import NMF, non_negative_factorization

import fnunsup as fu
from fnunsup.models import ConvergenceWarning, nmf
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error::fnunsup.models.ConvergenceWarning")
KEY = fu.random.key(0)
PARTS = torch.cat([torch.eye(3), normal(0, 3, 5).abs()], 1)
CLEAN = torch.cat([torch.eye(3), normal(1, 37, 3).abs()]) @ PARTS
X = CLEAN + 0.3 * normal(2, 40, 8).abs()
every_loss = pytest.mark.parametrize("loss", ["frobenius", "kl"])


def fit(x, k=3, **options):
    return nmf.fit(KEY, x, k, restarts=2, **options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("loss", "peer"), [("frobenius", {}), ("kl", {"solver": "mu", "beta_loss": 1})])
def test_the_first_step_and_the_optimum_are_scikit_learns(loss, peer):
    def theirs(steps):
        w, h = (factor.contiguous().numpy().copy() for factor in start)
        factors = non_negative_factorization(X.double().numpy(), w, h, 3, init="custom", max_iter=steps, tol=0, **peer)
        return type(start)(*map(torch.tensor, factors[:2]))

    algorithm = nmf.algorithm(3, loss=loss)
    start = algorithm.init(KEY, X).params
    run = fu.fit(KEY, algorithm, X, steps=1, params=start, progress=False)
    first = theirs(1)
    assert_close(run.params.codes, first.codes)
    if loss == "kl":
        assert_close(run.params.components, first.components)
    else:  # the components get a second sweep
        assert nmf.cost(run.params, X) < nmf.cost(first, X)
    model = run.params.codes @ run.params.components
    wanted = (
        torch.tensor(kl_div(X.double().numpy(), model.numpy()).sum())
        if loss == "kl"
        else (X - model).square().sum() / 2
    )
    assert_close([run.history["loss"][0] * 40, nmf.cost(run.params, X)], [wanted, wanted])
    assert nmf.cost(fit(X, loss=loss), X) < 1.001 * nmf.cost(theirs(3000), X)


@every_loss
def test_it_recovers_identifiable_parts(loss):
    params = fit(CLEAN, loss=loss)
    cosines = params.components.float() @ (PARTS / PARTS.norm(dim=1, keepdim=True)).T
    assert cosines.amax(0).min() > 0.9999
    assert (params.codes.norm(dim=0).diff() < 0).all()
    assert_close(nmf.inverse_transform(params, params.codes).float(), CLEAN, atol=2e-3)


@pytest.mark.parametrize("k", [2, 3])
def test_alike_components_reach_the_loss_of_the_svd_in_a_few_steps(k):
    x = torch.tensor(load_iris().data)
    assert_close(nmf.cost(nmf.fit(KEY, x, k, steps=5), x), torch.linalg.svdvals(x)[k:].square().sum() / 2, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("loss", "peer"), [("frobenius", {}), ("kl", {"solver": "mu", "beta_loss": 1})])
def test_larger_data_in_any_units_ends_where_scikit_learn_gains_no_more(loss, peer):
    x = (normal(6, 1100, 3).relu() @ normal(7, 3, 240).relu() + 0.5 * normal(8, 1100, 240)).relu().double()
    x[0], x[:, 0] = 0, 0
    params = fit(x * 1e-40, loss=loss)
    params = params._replace(codes=params.codes * 1e40)
    w, h = (factor.contiguous().numpy().copy() for factor in params)
    w, h, _ = non_negative_factorization(x.numpy(), w, h, 3, init="custom", max_iter=30, tol=0, **peer)
    assert_close(nmf.cost(params, x), nmf.cost(type(params)(torch.tensor(w), torch.tensor(h)), x), rtol=1e-5)


@pytest.mark.parametrize("offset", [0, 100])
def test_transform_is_non_negative_least_squares(offset):
    h, new = PARTS.double() + offset, normal(3, 10, 8).abs().double() + offset
    wanted = np.stack([nnls(h.T.numpy(), row)[0] for row in new.numpy()])
    assert_close(nmf.transform(nmf.Params(X[:, :3], h), new), torch.tensor(wanted), atol=1e-4)


def test_transform_keeps_to_the_kl_loss():
    params, new = fit(X, loss="kl"), normal(3, 4, 8).abs().double()
    h = params.components.numpy()
    for row, codes in zip(new.numpy(), nmf.transform(params, new), strict=True):
        best = minimize(lambda w, row=row: kl_div(row, w @ h).sum(), np.ones(3), bounds=[(1e-9, None)] * 3, tol=1e-13)
        assert_close(codes, torch.tensor(best.x), atol=1e-3)


def test_transform_batches():
    params, sets = nmf.Params(X[:, :3], PARTS), X.view(2, 20, 8)
    got = torch.func.vmap(lambda x: nmf.transform(params, x, steps=60))(sets)
    assert_close(got.flatten(0, 1), nmf.transform(params, X), atol=1e-3)


@every_loss
def test_units_do_not_matter(loss):
    plain, tiny = fit(X, loss=loss), fit(X * 2.0**-60, loss=loss)
    assert_close((tiny.codes * 2.0**60, tiny.components), tuple(plain), atol=1e-3)


@every_loss
@pytest.mark.parametrize(
    "x",
    [torch.zeros(4, 3), torch.ones(5, 4, dtype=torch.uint8), torch.block_diag(X[:2], torch.zeros(1, 1))],
    ids=["zeros", "rank one", "wide with a zero row and column"],
)
def test_degenerate_data_is_reconstructed(loss, x):
    params = fit(x, loss=loss)
    assert min(params.codes.min(), params.components.min()) >= 0
    assert_close(nmf.inverse_transform(params, nmf.transform(params, x)), x.float(), atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(X - 1), "negative values"),
        (lambda: fit(X, loss="l1"), "`loss` must be one of"),
        (lambda: fu.fit(KEY, nmf.algorithm(2), X, steps=1, batch_size=10), "leave out `batch_size`"),
        (lambda: fu.fit(KEY, nmf.algorithm(2), X, steps=1, params=nmf.Params(X, PARTS)), "codes of shape"),
        (lambda: nmf.cost(nmf.Params(X[:, :3], PARTS), X[:1]), "40 codes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


START = nmf.Params(normal(4, 40, 3).abs().double(), normal(5, 3, 8).abs().double())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("loss", "peer"), [("frobenius", {}), ("kl", {"solver": "mu", "beta_loss": 1})])
def test_from_init_it_ends_where_scikit_learn_does_from_the_same_start(loss, peer):
    w, h = (factor.numpy().copy() for factor in START)
    w, h, _ = non_negative_factorization(X.double().numpy(), w, h, 3, init="custom", max_iter=3000, tol=0, **peer)
    params = fit(X, loss=loss, init=START, tol=1e-10)
    assert type(params) is (nmf.KLParams if loss == "kl" else nmf.Params)
    assert_close(params.codes @ params.components, torch.tensor(w @ h), atol=1e-3)
    assert_close(nmf.fit(fu.random.key(1), X, 3, loss=loss, init=START, tol=1e-10), params, 0, 0)


def test_one_step_from_init_is_scikit_learns_and_the_best_of_a_list_wins():
    w, h = (factor.numpy().copy() for factor in START)
    peer = {"init": "custom", "solver": "mu", "beta_loss": 1, "max_iter": 1, "tol": 0}
    w, h, _ = non_negative_factorization(X.double().numpy(), w, h, 3, **peer)
    good = fit(X, loss="kl")
    with pytest.warns(ConvergenceWarning):
        params = fit(X, loss="kl", init=START, steps=1)
        best, alone = (fit(X, init=init, steps=1) for init in ([START, good, START], good))
    assert_close(params.codes @ params.components, torch.tensor(w @ h))
    assert_close(best, alone)


def test_init_sets_the_order_of_the_columns_and_can_be_moved_to_other_rows():
    table = pd.DataFrame(X.numpy(), columns=list("abcdefgh"))
    start, new = fit(table[:30]), table[30:]
    with pytest.raises(ValueError, match=r"`init` must have codes of shape \(10, 3\).*nmf.transform"):
        fit(new, init=start)
    start = start._replace(codes=nmf.transform(start, new))
    params = fit(new.iloc[:, ::-1], init=[start])
    assert_close(params, fit(new.to_numpy(), init=nmf.Params(*start)))
    assert nmf.cost(params, new.iloc[:, ::-1]) < nmf.cost(start, new)


@pytest.mark.parametrize(
    ("init", "error", "message"),
    [
        (PARTS, TypeError, "`init` must be nmf.Params"),
        ([], TypeError, "`init` must be nmf.Params"),
        (START._replace(components=PARTS[:2]), ValueError, r"`init` must have .* components of \(3, 8\)"),
        (nmf.Params(0 * START.codes, 0 * PARTS), ValueError, "`init` is all zero"),
        (START._replace(codes=-START.codes), ValueError, "`init` has negative values"),
        (START._replace(codes=START.codes * torch.nan), ValueError, "`init`.*NaN"),
    ],
)
def test_a_bad_init(init, error, message):
    with pytest.raises(error, match=message):
        fit(X, init=init)


def test_autocast_does_not_round_the_products():
    x = normal(0, 100, 2).abs() @ normal(1, 2, 45).abs() + normal(2, 100, 45).abs()
    with torch.autocast("cpu"):
        params = nmf.fit(KEY, x, 2, loss="kl", restarts=1)
    assert_close(params, nmf.fit(KEY, x, 2, loss="kl", restarts=1), atol=1e-2)


@pytest.mark.parametrize("rank", [3, 2])
def test_transform_of_wide_rows_has_the_least_error(rank):
    h = fu.random.uniform(fu.random.key(1), (3, 40), dtype=torch.float64)
    h[rank:] = h[0]
    x = fu.random.uniform(fu.random.key(2), (6, 40), dtype=torch.float64) ** 4
    codes = nmf.transform(nmf.Params(x[:, :3], h), x)
    assert codes.min() >= 0
    assert_close((x - codes @ h).norm(dim=1), torch.tensor([nnls(h.T.numpy(), row)[1] for row in x.numpy()]).double())


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-8)])
def test_transform_of_many_rows_is_exact_for_each_in_its_own_units(dtype, error):
    h = normal(0, 6, 14).abs().double() * torch.logspace(-3, 3, 6)[:, None]
    x = (normal(1, 12_000, 14).relu() ** 3 * torch.logspace(-15, 15, 12_000)[:, None]).to(dtype)
    x[0] = 0
    codes = nmf.transform(nmf.Params(x[:, :6], h), x)
    assert codes.dtype == dtype and not codes[0].any()
    for row, own in zip(x[1::397].double(), codes[1::397], strict=True):
        wanted = torch.tensor(nnls(h.T.numpy(), (row / row.norm()).numpy())[0])
        assert ((own / row.norm() - wanted) * h.norm(dim=1)).abs().max() < error


@every_loss
@pytest.mark.parametrize("shape", [(30, 1200), (1200, 30)], ids=["wide", "tall"])
def test_fit_is_as_good_as_a_sweep_of_the_algorithm_that_drops_no_run(loss, shape):
    x = (normal(0, shape[0], 4).relu() @ normal(1, 4, shape[1]).relu() + 0.5 * normal(2, *shape)).relu()
    runs = fu.sweep(lambda: nmf.algorithm(3, loss=loss), x, seeds=3, steps=60, progress=False)
    assert nmf.cost(nmf.fit(KEY, x, 3, loss=loss), x) < (1 + 1e-5) * min(nmf.cost(run.params, x) for run in runs)


def test_transform_is_exact_when_one_column_dwarfs_the_others():
    units = torch.tensor([1e9] + [1] * 7, dtype=torch.float64)
    h, codes = (PARTS.double() + 0.1) * units, normal(3, 30, 3).relu().double()
    assert_close(nmf.transform(nmf.Params(codes, h), codes @ h), codes, atol=1e-5)


def counts(rows, words, topics, length):
    """Of words in rows that each have one topic, with an empty row and an empty column."""
    rng = np.random.default_rng(0)
    odds = rng.dirichlet(np.full(words, 0.05), topics)[rng.integers(topics, size=rows)]
    x = rng.poisson(length * odds)
    x[0], x[:, 0] = 0, 0
    return x


@every_loss
@pytest.mark.parametrize("shape", [(60, 25), (25, 60), (500, 600)], ids=["tall", "wide", "thin"])
def test_sparse_rows_get_the_dense_answer(loss, shape):
    x = counts(*shape, 3, 30)
    stored, wanted = sparse.csr_array(x), nmf.fit(KEY, x, 3, loss=loss)
    params = nmf.fit(KEY, stored, 3, loss=loss)
    assert_close(params.components, wanted.components, atol=2e-3)
    assert_close(nmf.cost(params, stored), nmf.cost(params, x))
    assert_close(nmf.cost(params, x), nmf.cost(wanted, x), rtol=1e-4)
    assert_close(nmf.transform(params, stored[:20]), nmf.transform(params, x[:20]), atol=1e-3)
    start = params._replace(codes=params.codes + 1)
    assert_close(*(nmf.fit(KEY, own, 3, loss=loss, init=start, tol=1e-3) for own in (stored, x)), atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("loss", "k", "peer"), [("frobenius", 6, {}), ("frobenius", 36, {}), ("kl", 6, {"solver": "mu", "beta_loss": 1})]
)
def test_thin_data_is_fitted_as_well_as_by_scikit_learn(loss, k, peer):
    x = sparse.csr_array(counts(600, 800, k, 40))
    theirs = NMF(k, random_state=0, **peer).fit(x.astype(float)).reconstruction_err_ ** 2 / 2
    assert nmf.cost(nmf.fit(KEY, x, k, loss=loss), x) < 1.002 * theirs


@every_loss
@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize(
    "x",
    [torch.zeros(4, 3), torch.ones(1, 1), torch.eye(3).bool(), torch.block_diag(X[:2], torch.zeros(600, 600))],
    ids=["zeros", "one entry", "boolean", "thin and of rank two"],
)
def test_degenerate_sparse_data_is_reconstructed(loss, x):
    params = fit(x.to_sparse(), loss=loss)
    assert_close(nmf.inverse_transform(params, nmf.transform(params, x.to_sparse_csr())), x.float(), atol=1e-3)


@every_loss
def test_a_matrix_of_twenty_gigabytes_if_dense(loss):
    x = sparse.block_diag([CLEAN.numpy(), sparse.csr_array((50_000, 50_000))], format="csr")
    params = nmf.fit(KEY, x, 1, loss=loss)
    assert_close(params.components[:, :8], fit(CLEAN, 1, loss=loss).components, atol=1e-3)
    assert_close(nmf.transform(params, x), params.codes, atol=1e-3)


@every_loss
def test_autocast_does_not_round_the_products_of_sparse_rows(loss):
    x = sparse.csr_array(counts(500, 600, 5, 30))
    with torch.autocast("cpu"):
        params = nmf.fit(KEY, x, 3, loss=loss)
    assert_close(nmf.cost(params, x), nmf.cost(nmf.fit(KEY, x, 3, loss=loss), x), rtol=1e-3)


def test_bad_sparse_input():
    x = sparse.csr_array(X.numpy())
    with pytest.raises(ValueError, match="`x` has negative values"):
        fit(-x)
    with pytest.raises(ValueError, match="`x` is sparse, and its codes cannot be found under vmap"):
        torch.func.vmap(lambda h: nmf.transform(nmf.Params(X[:, :3], h), x))(PARTS[None])
