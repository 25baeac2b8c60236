"""An MLP GAN with the non-saturating loss, and one step of the critic for each of the generator."""

import torch
from torch import nn
from torch.nn.functional import softplus

from trainers import RATE, minimise

METRIC = "critic/loss"


def algorithm(case):
    import fnunsup as fu

    return fu.models.gan.algorithm(fu.models.gan.mlp(case.features, [case.hidden], case.latent), fu.optim.adam(RATE))


def modules(case, adam):
    generator, critic = (
        nn.Sequential(nn.Linear(inputs, case.hidden), nn.LeakyReLU(0.2), nn.Linear(case.hidden, outputs))
        for inputs, outputs in [(case.latent, case.features), (case.features, 1)]
    )
    of_generator, of_critic = adam(generator.parameters()), adam(critic.parameters())

    def step(batch):
        with torch.no_grad():
            fakes = generator(torch.randn(case.batch, case.latent, device=batch.device))
        loss = minimise(of_critic, (softplus(-critic(batch)) + softplus(critic(fakes))).mean())
        critic.requires_grad_(False)
        minimise(
            of_generator, softplus(-critic(generator(torch.randn(case.batch, case.latent, device=batch.device)))).mean()
        )
        critic.requires_grad_(True)
        return loss

    return step
