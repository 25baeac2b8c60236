import pytest
import torch

import fnunsup as fu
from fnunsup.models import vae
from fnunsup.train.backends.tracing import trace
from tests.helpers import normal

KEY = fu.random.key(0)


def test_products_are_bfloat16_and_all_else_float32():
    exact = fu.nn.sequential(fu.nn.linear(8, 16), fu.nn.batch_norm(16), torch.tanh, fu.nn.linear(16, 4))
    params, x = torch.func.vmap(exact.init)(fu.random.split(KEY)), normal(0, 32, 8)

    def gradients(net):
        def loss(params):
            y, new = fu.nn.forward(net, params, x, KEY)
            return y.square().mean(), (y, new)

        return torch.func.vmap(torch.func.grad(loss, has_aux=True))

    mixed = gradients(fu.nn.mixed_precision(exact))
    products = [node for node in trace(mixed, params).graph.graph.nodes if "mm" in str(node.target)]
    assert {node.meta["val"].dtype for node in products} == {torch.bfloat16}
    torch.testing.assert_close(mixed(params), gradients(exact)(params), rtol=0.02, atol=0.02)
    assert not torch.is_autocast_enabled("cpu")


def test_a_vae_reaches_the_same_elbo():
    def make(wrap):
        model = vae.mlp(64, [16], 4)
        return vae.algorithm(
            model._replace(encoder=wrap(model.encoder), decoder=wrap(model.decoder)), fu.optim.adam(1e-2)
        )

    wraps = {"wrap": [lambda net: net, fu.nn.mixed_precision]}
    runs = fu.sweep(make, fu.data.digits().x, seeds=1, static=wraps, steps=40, batch_size=32, progress=False)
    exact, mixed = runs.scores("elbo")
    assert 0 < abs(exact - mixed) < 0.05


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d(4), torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(4)], ids=str)
def test_a_modules_norms_sweep_in_mixed_precision(norm):
    exact = fu.nn.from_module(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), norm))

    def losses(net):
        def loss(params, key, x):
            y, params = fu.nn.forward(net, params, x, key)
            return (y - x[:, :1, 1:-1, 1:-1]).square().mean((1, 2, 3)), {}, params

        algorithm = fu.descend(loss, lambda key, x: net.init(key), fu.optim.sgd(0.1))
        runs = fu.sweep(lambda: algorithm, normal(0, 8, 3, 6, 6), seeds=2, steps=3, progress=False)
        return [run.history["loss"] for run in runs]

    torch.testing.assert_close(losses(fu.nn.mixed_precision(exact)), losses(exact), rtol=0.02, atol=0)
