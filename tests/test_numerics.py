import pytest
import torch
from torch.func import grad, vmap

from fnunsup import _checks
from fnunsup._numerics import sum_by
from tests.helpers import assert_close, assert_equal, normal


@pytest.mark.parametrize("shape", [(), (3,)])
def test_sums_by_label_batch_differentiate_and_repeat(shape, second_device):
    labels, values = (normal(0, 2, 5000).abs() * 2).long().clamp(max=3), normal(1, 2, 5000, *shape).double()
    wanted = torch.einsum("srk,sr...->sk...", torch.eye(5).double()[labels], values)
    for place in "cpu", second_device:
        own = labels.to(place), values.to(place)
        got = vmap(sum_by, (0, 0, None))(*own, 5)
        assert_close(got.cpu(), wanted, 1e-12, 1e-12)
        assert_equal(vmap(sum_by, (0, 0, None))(*own, 5), got)
        assert_close(vmap(sum_by, (0, None, None))(own[0], own[1][0], 5)[0].cpu(), wanted[0])
    assert_equal(
        grad(lambda v: sum_by(labels[0], v, 5)[2].sum())(values[0]).bool().view(5000, -1)[:, 0], labels[0] == 2
    )


def test_a_rate_may_be_one_but_not_zero():
    for rate in None, 1, torch.tensor([0.1, 1.0]), lambda count: 0.5:
        _checks.rate(rate)
    for rate in 0, 1.01, torch.tensor([0.5, 2.0]):
        with pytest.raises(ValueError, match=r"`rate` must be in \(0, 1\]"):
            _checks.rate(rate)
