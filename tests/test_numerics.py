import weakref

import pytest
import torch
from torch.func import grad, jacfwd, vmap

from fnunsup import _checks
from fnunsup._numerics import concatenated, sum_by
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


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize("axis", [0, 1])
def test_concatenated_blocks_are_those_of_cat_under_any_transform(size, axis):
    def ours(x):
        return concatenated(({"sine": block.sin()} for block in x.split(size, axis)), 7, axis)["sine"]

    def gradient_over_runs(fn):
        return grad(lambda x: vmap(fn)(x).square().sum())

    x = normal(0, 3, 7, 7)
    for transform in vmap, gradient_over_runs, lambda fn: vmap(jacfwd(fn)), lambda fn: vmap(torch.func.jacrev(fn)):
        assert_close(transform(ours)(x), transform(torch.sin)(x))


def test_concatenated_blocks_are_not_kept():
    made, alive = [], []

    def block(i):
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(result := torch.full((2,), i)))
        return result

    assert concatenated(map(block, range(50)), 100).tolist() == [i // 2 for i in range(100)]
    assert max(alive) <= 2


def test_a_rate_may_be_one_but_not_zero():
    for rate in None, 1, torch.tensor([0.1, 1.0]), lambda count: 0.5:
        _checks.rate(rate)
    for rate in 0, 1.01, torch.tensor([0.5, 2.0]):
        with pytest.raises(ValueError, match=r"`rate` must be in \(0, 1\]"):
            _checks.rate(rate)
