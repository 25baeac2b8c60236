"""Gradients through `unroll`, against central differences in float64."""

import pytest
import torch

import fnunsup as fu
from fnunsup import per_example
from fnunsup.models import vae
from tests.helpers import assert_close, blobs
from tests.per_example.losses import KEY

X = blobs(24, 3, spread=1.0)[0].double()


def check(outcome, *values):
    point = torch.tensor(values, dtype=torch.float64)
    steps = 1e-6 * point.diag()
    above, below = torch.func.vmap(outcome)(torch.cat([point + steps, point - steps])).chunk(2)
    wanted = (above - below) / (2e-6 * point)
    assert wanted.abs().min() > 1e-5
    assert_close(torch.func.grad(outcome)(point), wanted, rtol=1e-5, atol=1e-8)


def vae_elbo(optimizer, x=X, **options):
    model = vae.mlp(3, [5], 2, likelihood="gaussian", activation=fu.nn.tanh, dtype=torch.float64)
    state, _ = fu.unroll(KEY, vae.algorithm(model, optimizer, **options), x, steps=5, batch_size=8)
    return vae.evaluate(model, state.params, KEY, X)["elbo"].mean()


def test_adam():
    def outcome(h):
        return vae_elbo(fu.optim.adamw(h[0], b1=h[1], b2=h[2], weight_decay=h[3]), X * h[4], beta=h[5])

    check(outcome, 0.03, 0.8, 0.9, 0.1, 1.5, 0.5)


def test_adam_where_a_gradient_is_always_zero():
    blank = X * torch.tensor([1, 1, 0])
    check(lambda h: vae_elbo(fu.optim.adam(h[0]), blank, beta=h[1]), 0.03, 0.5)


@pytest.mark.parametrize("method", ["dense", "general"])
def test_adam_with_clipping_and_noise(method):
    def outcome(h):
        return vae_elbo(fu.optim.adam(h[0]), gradient=per_example.clipped(h[1], noise=h[2], method=method))

    check(outcome, 0.03, 4.0, 0.2)


@pytest.mark.parametrize("stepwise", [False, True])
def test_em(stepwise):
    """The means of a mixture of spherical Gaussians, shrunk towards zero."""

    def outcome(h):
        variance, shrinkage, scale, *rate = h

        def log_joint(means, x):
            return -0.5 * (x[:, None] - means).square().sum(2) / variance

        def e_step(means, key, x):
            shares = log_joint(means, x).softmax(1)
            return (shares.sum(0), shares.T @ x), {}

        def m_step(means, statistics, rows):
            return statistics[1] / (statistics[0][:, None] + shrinkage)

        algorithm = fu.em(lambda key, x: x[:3], e_step, m_step, rate=rate[0] if rate else None, block=5)
        state, _ = fu.unroll(KEY, algorithm, X * scale, steps=5, batch_size=8 if stepwise else None)
        return log_joint(state.params, X).logsumexp(1).mean()

    check(outcome, 0.8, 0.5, 1.2, *[0.4] * stepwise)
