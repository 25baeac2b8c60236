import pytest
import torch

from fnunsup import tree
from fnunsup.objectives import _top_k, dictionary, top_k_errors
from fnunsup.testing import check_objective
from tests.helpers import assert_close, normal

SHAPES = (9, 6), (14, 6), (14,), (14, 6), (6,)
ARRAYS = tuple(normal(i, *shape, dtype=torch.float64) for i, shape in enumerate(SHAPES))
DEAD, WEIGHTS = torch.arange(14) % 3 == 0, normal(9, 2, 9, dtype=torch.float64)


def by_rows(x, encoder, encoder_bias, decoder, bias, k, dead=None, aux_k=3):
    """The paper's equations, one row and one latent at a time."""
    errors, auxiliary, fired = [], [], torch.zeros(len(decoder), dtype=torch.bool)
    for row in x:
        a = encoder @ (row - bias) + encoder_bias
        ranked = a.argsort(descending=True).tolist()
        active = [j for j in ranked[:k] if a[j] > 0]
        error = row - bias - sum(a[j] * decoder[j] / decoder[j].norm() for j in active)
        errors.append(error.square().mean())
        fired[active] = True
        if dead is not None and dead.any():
            revived = [j for j in ranked if dead[j]][:aux_k]
            left = error.detach() - sum(a[j] * decoder[j] / decoder[j].norm() for j in revived)
            auxiliary.append(left.square().mean())
    return torch.stack(errors), torch.stack(auxiliary) if auxiliary else x.new_zeros(len(x)), fired


def with_gradients(fn, *arrays, k, wrt=(1, 2, 3, 4), **options):
    def total(*arrays):
        result = fn(*arrays, k, **options)
        return (WEIGHTS * torch.stack(result[:2])).sum(), result

    return torch.func.grad(total, wrt, has_aux=True)(*arrays)


def test_it_passes_the_checks_of_an_objective():
    check_objective(top_k_errors, *(x.float() for x in ARRAYS), 3, reference=by_rows)


@pytest.mark.parametrize("wrt", [(1, 2, 3, 4), (0, 3)])
@pytest.mark.parametrize(
    "options",
    [{"k": 1}, {"k": 6, "dead": DEAD, "aux_k": 2}, {"k": 2, "dead": DEAD, "aux_k": 6}, {"k": 3, "dead": ~DEAD}],
)
def test_values_and_gradients_are_those_of_the_equations(options, wrt, monkeypatch):
    monkeypatch.setattr(_top_k, "_ROWS_AT_ONCE", 4)
    got, wanted = (with_gradients(fn, *ARRAYS, wrt=wrt, **options) for fn in (top_k_errors, by_rows))
    assert_close(got, wanted, rtol=1e-10, atol=1e-12)


def test_many_latents_give_the_same_and_a_failed_row_fails_alone():
    x, weights = (
        ARRAYS[0].clone(),
        [normal(i, *shape).double() for i, shape in enumerate([(99, 6), (99,), (99, 6), (6,)])],
    )
    weights[1][-1] = 9  # beyond the last whole group of columns
    got, wanted = (with_gradients(fn, x, *weights, k=4, dead=torch.arange(99) > 30) for fn in (top_k_errors, by_rows))
    assert_close(got, wanted, rtol=1e-10, atol=1e-12)
    x[0, 0] = torch.nan
    errors = top_k_errors(x, *weights, 4)[0]
    assert errors[0].isnan()
    assert_close(errors[1:], wanted[1][0][1:])


def densely(*inputs, dead):
    return dictionary._dense(*inputs[:5], dead, inputs[5], 3)


@pytest.mark.parametrize("fn", [top_k_errors, densely], ids=["cpu", "gpu"])
def test_each_run_has_its_own_k_and_dead_latents(fn):
    k, dead = torch.tensor([1, 4, 6]), torch.stack([DEAD, DEAD & False, ~DEAD])
    got = torch.func.vmap(lambda k, dead: with_gradients(fn, *ARRAYS, k=k, dead=dead))(k, dead)
    wanted = [with_gradients(by_rows, *ARRAYS, k=int(k), dead=dead) for k, dead in zip(k, dead, strict=True)]
    assert_close(got, tree.stack(wanted), rtol=1e-10, atol=1e-12)


def test_second_derivatives_are_those_of_the_equations():
    def curvature(fn):
        def steepness(*weights):
            return sum(g.square().sum() for g in with_gradients(fn, ARRAYS[0], *weights, k=2, dead=DEAD)[0])

        return torch.func.grad(steepness, (0, 1, 2, 3))(*ARRAYS[1:])

    assert_close(curvature(top_k_errors), curvature(by_rows), rtol=1e-10, atol=1e-12)


def test_backward_works_in_ordinary_torch():
    weights = [x.clone().requires_grad_() for x in ARRAYS[1:]]
    top_k_errors(ARRAYS[0], *weights, 2)[0].mean().backward()
    assert_close([x.grad for x in weights], torch.autograd.grad(by_rows(ARRAYS[0], *weights, 2)[0].mean(), weights))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 7}, ValueError, "`k` must be at least 1, and at most the 14 latents and 6 features"),
        ({"k": torch.tensor(0)}, ValueError, "`k` must be at least 1"),
        ({"k": torch.tensor(1.5)}, ValueError, "`k` must be one whole number"),
        ({"k": 2, "dead": DEAD[1:]}, ValueError, r"`dead` must have shape \[14\]"),
        ({"k": 2, "dead": DEAD.long()}, TypeError, "`dead` must be a boolean mask"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        top_k_errors(*ARRAYS, **options)
