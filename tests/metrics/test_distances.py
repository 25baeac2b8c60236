import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from torch.func import grad, jacfwd, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from fnunsup.metrics import pairwise_distances
from tests.helpers import normal


def direct(x, y):
    return (x[:, None] - y).square().sum(2).sqrt()


def test_an_offset_does_not_cancel():
    x = (torch.arange(30.0) + 30000)[:, None]
    assert pairwise_distances(x)[0].tolist() == list(range(30))


@pytest.mark.parametrize("groups", [2, 20])  # few groups redo a whole block, and many redo single pairs
@pytest.mark.parametrize(("dtype", "apart"), [(torch.float32, 1e6), (torch.float64, 1e12)])
def test_tight_groups_far_apart_which_no_centring_helps(groups, dtype, apart):
    x = apart * normal(0, groups, 5, dtype=dtype).repeat(300 // groups, 1) + normal(1, 300, 5, dtype=dtype)
    rtol = 1e-6 if dtype == torch.float32 else 1e-8
    np.testing.assert_allclose(pairwise_distances(x), cdist(x, x), rtol=rtol)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_units_whose_squares_leave_float32(unit):
    x = unit * normal(0, 20, 3)
    np.testing.assert_allclose(pairwise_distances(x), cdist(x, x), rtol=1e-6)


def test_unsigned_integers_do_not_wrap():
    x = np.array([[10], [30]], np.uint8)
    assert pairwise_distances(x, squared=True).tolist() == [[0, 400], [400, 0]]


def test_several_blocks_against_other_rows():
    x, y = normal(0, 600, 4), normal(1, 5000, 4)
    np.testing.assert_allclose(pairwise_distances(x, y), cdist(x, y), rtol=1e-6)


@pytest.mark.parametrize("offset", [0, 30000])
def test_gradient_at_zero_distance(offset):
    x = torch.tensor([[1.0, 2], [1, 2], [4, 6]]) + offset
    expected = torch.tensor([[-1.2, -1.6], [-1.2, -1.6], [2.4, 3.2]])
    torch.testing.assert_close(grad(lambda x: pairwise_distances(x).sum())(x), expected)
    pairwise_distances(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize(("outer", "inner"), [(jacrev, jacrev), (jacfwd, jacrev), (jacfwd, jacfwd)])
def test_second_derivatives(outer, inner):
    x, y = normal(0, 3, 2, dtype=torch.float64), normal(1, 4, 2, dtype=torch.float64)
    ours = outer(inner(lambda x: pairwise_distances(x, y).sum()))(x)
    torch.testing.assert_close(ours, outer(inner(lambda x: direct(x, y).sum()))(x))


def test_under_vmap_and_tracing():
    xs = 1e4 * normal(0, 3, 40, 2)
    xs[:, 1] = xs[:, 0] + 0.01
    y = xs[0]
    torch.testing.assert_close(vmap(pairwise_distances)(xs), vmap(direct)(xs, xs))
    torch.testing.assert_close(vmap(lambda x: pairwise_distances(x, y))(xs), vmap(lambda x: direct(x, y))(xs))
    gradient = grad(lambda x: pairwise_distances(x).sum())
    expected = torch.stack([gradient(x) for x in xs])
    torch.testing.assert_close(vmap(gradient)(xs), expected)
    torch.testing.assert_close(make_fx(vmap(gradient))(normal(1, 3, 40, 2))(xs), expected)


def test_refusals():
    with pytest.raises(ValueError, match="max_pairs"):
        pairwise_distances(torch.zeros(20_001, 1))
    with pytest.raises(ValueError, match="`y` has 3"):
        pairwise_distances(torch.zeros(2, 2), torch.zeros(2, 3))
