import pandas as pd
import pytest
import torch

from fnunsup.metrics import feature_recurrence, linear_cka, similarity
from tests.helpers import assert_close, normal


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(similarity, "_BLOCK", 7)


def hsic(x, y, debiased):
    """From the Gram matrices of the raw rows, as Gretton et al. (2005) and Song et al. (2012) define it."""
    a, b, n = x @ x.T, y @ y.T, len(x)
    if not debiased:
        centering = torch.eye(n).double() - 1 / n
        return (a @ centering @ b @ centering).trace()
    a, b = a.fill_diagonal_(0), b.fill_diagonal_(0)
    return (a @ b).trace() + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * (a @ b).sum() / (n - 2)


@pytest.mark.parametrize("debiased", [False, True])
@pytest.mark.parametrize("widths", [(3, 5), (50, 60)])
def test_cka_is_the_normalised_hsic_in_any_units(widths, debiased):
    x = normal(0, 20, widths[0])
    y = (x @ normal(1, *widths)).tanh() + normal(2, 20, widths[1])
    x, y = 1e30 * (x + 1e4), 1e-30 * y
    a, b = ((own.double() - own[0]) / own.double().std(0).mean() for own in (x, y))
    wanted = hsic(a, b, debiased) / (hsic(a, a, debiased) * hsic(b, b, debiased)).sqrt()
    assert_close(linear_cka(x, y, debiased=debiased), wanted, rtol=1e-9, atol=0)


def test_cka_under_vmap_is_zero_for_a_collapsed_run_and_nan_for_a_failed_one():
    x = normal(0, 20, 3)
    found = torch.func.vmap(lambda y: linear_cka(x, y))(torch.stack([-x, 0 * x + 0.1, x * torch.nan]))
    assert found.tolist() == pytest.approx([1, 0, torch.nan], nan_ok=True)


@pytest.mark.parametrize("signed", [True, False])
def test_recurrence_agrees_with_brute_force(signed):
    runs = normal(0, 3, 10, 4).double()
    runs[0, 0] = 0

    def closest(feature, run):
        cosines = torch.cosine_similarity(feature[None], run)
        return (cosines if signed else cosines.abs()).max().item()

    best = [[[closest(f, runs[j]) for j in range(3) if j != i] for f in runs[i]] for i in range(3)]
    best = torch.tensor(best, dtype=torch.float64)
    found = (best >= 0.8).double()
    got = feature_recurrence(runs, threshold=0.8, signed=signed)
    assert_close(tuple(got), (found.mean(), found.mean(2), best.mean(2)))
    assert 0 < got.share < 1


def test_copies_recur_in_any_order_of_rows_and_named_columns():
    table = pd.DataFrame(normal(0, 30, 4).numpy(), columns=list("abcd"))
    assert feature_recurrence([table, 2 * table.iloc[::-1, ::-1]], threshold=1).share == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: linear_cka(x, x[1:]), "must describe the same rows, but have 5 and 4"),
        (lambda x: feature_recurrence(x), "a matrix for each of two or more runs"),
        (lambda x: feature_recurrence([x, x[1:]]), r"`dictionaries\[1\]` is \(4, 3\)"),
        (lambda x: feature_recurrence([x, x * torch.nan]), r"dictionaries\[1\]"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(0, 5, 3))
