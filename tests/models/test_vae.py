import pytest
import torch
from torch.distributions import MultivariateNormal

import fnunsup as fu
from fnunsup.models import vae
from tests.helpers import normal

KEY = fu.random.key(0)


def test_a_linear_model_reaches_the_exact_log_likelihood():
    """Its best ELBO is the likelihood of probabilistic PCA with unit noise."""
    x = normal(0, 400, 3) * torch.tensor([3.0, 1, 1]) + 1
    variances, axes = torch.linalg.eigh(torch.cov(x.T, correction=0))
    covariance = torch.eye(3) + (variances[-1] - 1) * torch.outer(axes[:, -1], axes[:, -1])
    exact = MultivariateNormal(x.mean(0), covariance).log_prob(x).mean()
    algorithm = vae.algorithm(vae.mlp(3, [], 1, likelihood="gaussian"), fu.optim.adam(fu.optim.cosine(0.1, 300)))
    run = fu.fit(KEY, algorithm, x, steps=300, every=300, held_out=x.repeat(50, 1), progress=False)
    assert run.final("val/elbo") == pytest.approx(exact.item(), abs=0.03)


def test_annealing_weights_the_loss_and_leaves_the_reported_elbo_alone():
    def make(anneal):
        return vae.algorithm(vae.mlp(4, [8], 2), fu.optim.adam(), beta=2.0, anneal=anneal)

    runs = fu.sweep(make, normal(0, 30, 4).sigmoid(), seeds=1, grid={"anneal": [0, 4]}, steps=6, progress=False)
    for run, weights in zip(runs, [[2.0] * 6, [0, 0.5, 1, 1.5, 2, 2]], strict=True):
        reconstruction, kl = run.history["reconstruction"], run.history["kl"]
        torch.testing.assert_close(run.history["loss"], torch.tensor(weights) * kl - reconstruction)
        torch.testing.assert_close(run.history["elbo"], reconstruction - kl)


def test_the_networks_state_is_carried_in_training_and_evaluation_has_no_dropout():
    counter = fu.nn.Net(
        lambda key: {"buffers": torch.tensor(0)},
        lambda params, x, key=None: x,
        lambda params, x, key: (x, {"buffers": params["buffers"] + 1}),
    )
    plain, x = vae.mlp(4, [8], 2), normal(0, 30, 4).sigmoid()
    model = vae.Model(*(fu.nn.sequential(net, fu.nn.dropout(0.5), counter) for net in plain[:2]), 2)
    encoder, decoder = params = fu.fit(KEY, vae.algorithm(model, fu.optim.adam()), x, steps=3, progress=False).params
    assert encoder[2]["buffers"] == decoder[2]["buffers"] == 3
    torch.testing.assert_close(
        vae.evaluate(model, params, KEY, x), vae.evaluate(plain, vae.Params(encoder[0], decoder[0]), KEY, x)
    )


def test_samples_and_codes():
    model = vae.mlp(4, [8], 2)
    params = vae.init(model, KEY)
    samples = vae.sample(model, params, KEY, 5)
    torch.testing.assert_close(samples, model.decoder.apply(params.decoder, fu.random.normal(KEY, (5, 2))).sigmoid())
    code = torch.cat(vae.encode(model, params, samples.double().numpy()), 1)
    torch.testing.assert_close(code, model.encoder.apply(params.encoder, samples))
