import torch
from torch.func import grad, hessian, jvp, vmap

from fnunsup._masks import zero_where
from tests.helpers import assert_close, normal


def test_it_is_where_also_for_values_that_are_not_finite():
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, -2.0, 3.0]).repeat(2, 8)
    hidden = torch.tensor([[True], [False]])
    torch.testing.assert_close(zero_where(hidden, x), torch.where(hidden, 0, x), rtol=0, atol=0, equal_nan=True)


def test_a_mask_in_another_layout_hides_the_same_elements():
    x, hidden = normal(0, 3, 4, 5), normal(1, 3, 5, 4) > 0
    assert vmap(zero_where)(hidden, x.mT).equal(torch.where(hidden, 0, x.mT))
    assert vmap(zero_where, (0, None))(hidden, x[0].T).equal(torch.where(hidden, 0, x[0].T))


def test_its_derivatives_are_those_of_where():
    x, hidden = normal(0, 3, 5), normal(1, 3, 5) > 0

    def derivatives(mask):
        def f(x, hidden):
            return mask(hidden, x).exp().sum()

        return vmap(grad(f), (None, 0))(x[0], hidden), hessian(f)(x, hidden), jvp(lambda x: f(x, hidden), (x,), (x,))

    assert_close(derivatives(zero_where), derivatives(lambda hidden, x: torch.where(hidden, 0, x)))
