"""The two nets of `(x, vector)` that serve as denoisers."""

import pytest
import torch

import fnunsup as fu
from tests.helpers import assert_close, normal

KEY, VECTOR = fu.random.key(0), normal(0, 3, 5)
NETS = {
    "mlp": (lambda **options: fu.nn.modulated_mlp(6, [4, 4, 8], 5, **options), (6,)),
    "odd image": (lambda **options: fu.nn.unet(2, [4, 6, 8], 5, **options), (2, 7, 5)),
    "signal": (lambda **options: fu.nn.unet(2, [4, 8], 5, axes=1, **options), (2, 9)),
}


def disturbed(params):
    leaves, rebuild = fu.tree.flatten(params)
    return rebuild([leaf + 0.2 * normal(i, *leaf.shape) for i, leaf in enumerate(leaves)])


@pytest.mark.parametrize("name", NETS)
def test_it_starts_at_zero_uses_every_weight_and_keeps_rows_apart(name):
    net, x = NETS[name][0](), normal(1, 3, *NETS[name][1])
    assert torch.equal(net.apply(net.init(KEY), (x, VECTOR)), torch.zeros_like(x))
    params = disturbed(net.init(KEY))
    gradients = torch.func.grad(lambda params: net.apply(params, (x, VECTOR)).square().sum())(params)
    assert [path for path, gradient in fu.tree.paths(gradients).items() if gradient.abs().max() < 1e-4] == []
    alone = torch.func.vmap(lambda row, vector: net.apply(params, (row[None], vector[None]))[0])(x, VECTOR)
    assert_close(alone, net.apply(params, (x, VECTOR)))


@pytest.mark.parametrize("name", NETS)
def test_dropout_acts_only_with_a_key(name):
    make, pair = NETS[name][0], (normal(1, 3, *NETS[name][1]), VECTOR)
    params, net = disturbed(make().init(KEY)), make(dropout_rate=0.5)
    assert torch.equal(net.apply(params, pair), make().apply(params, pair, KEY))
    assert not torch.allclose(net.apply(params, pair, KEY), net.apply(params, pair))


def test_bad_input_is_refused():
    net = fu.nn.unet(1, [4], 5)
    with pytest.raises(TypeError, match=r"takes the pair \(x, vector\)"):
        net.apply(net.init(KEY), normal(0, 2, 1, 4, 4))
    with pytest.raises(ValueError, match="with the 2 rows of `x`"):
        net.apply(net.init(KEY), (normal(0, 2, 1, 4, 4), VECTOR))
    with pytest.raises(ValueError, match="`widths` must list"):
        fu.nn.unet(1, [], 5)
