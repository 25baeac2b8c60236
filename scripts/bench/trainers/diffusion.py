"""Noise prediction by an MLP with two hidden layers, which sees the time as `latent` cosines."""

import torch
from torch import nn

from trainers import BETAS, RATE, TIMES, minimise

METRIC = "loss"
ALPHA_BAR = (1 - torch.linspace(*BETAS, TIMES)).cumprod(0)


def cosines(case, t):
    return (t[:, None] / TIMES * torch.arange(1, case.latent + 1, device=t.device)).cos()


def denoising_algorithm(case, net):
    """For a net of `(x, cosines)`."""
    import fnunsup as fu

    def loss(params, key, x):
        time_key, noise_key = fu.random.split(key)
        t, noise = fu.random.randint(time_key, len(x), 0, TIMES), fu.random.normal(noise_key, x.shape)
        denoise = lambda x_t, t: net.apply(params, (x_t, cosines(case, t)))  # noqa: E731
        return fu.objectives.noise_prediction(denoise, x, t, ALPHA_BAR.to(x.device), noise), {}

    return fu.descend(loss, lambda key, x: net.init(key), fu.optim.adam(RATE))


def denoising_step(case, denoise, optimizer):
    alpha_bar = ALPHA_BAR.to(torch.get_default_device())

    def step(batch):
        t, noise = torch.randint(TIMES, (len(batch),), device=batch.device), torch.randn_like(batch)
        signal = alpha_bar[t].view(-1, *[1] * (batch.ndim - 1))
        x_t = signal.sqrt() * batch + (1 - signal).sqrt() * noise
        return minimise(optimizer, (denoise(x_t, cosines(case, t)) - noise).square().sum() / len(batch))

    return step


def algorithm(case):
    import fnunsup as fu

    net = fu.nn.mlp([case.features + case.latent, case.hidden, case.hidden, case.features])
    return denoising_algorithm(case, fu.nn.conditional(net))


def modules(case, adam):
    hidden = nn.Linear(case.features + case.latent, case.hidden), nn.ReLU(), nn.Linear(case.hidden, case.hidden)
    net = nn.Sequential(*hidden, nn.ReLU(), nn.Linear(case.hidden, case.features))
    return denoising_step(case, lambda *pair: net(torch.cat(pair, 1)), adam(net.parameters()))
